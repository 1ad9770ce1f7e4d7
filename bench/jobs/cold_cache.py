"""Clustering under a memory limit, with and without the help of the page cache.

STREAMSVD_BENCH_CASE=G1 takes the smaller graph.
"""

import os
from functools import partial

import numpy as np

from bench import disk, graphs

GRAPH = "G1" if os.environ.get("STREAMSVD_BENCH_CASE") == "G1" else "G2"
TITLE = f"{GRAPH} from its store to 10 clusters, under a limit of 1 GB"


def prepare():
    graphs.store(GRAPH)


def cluster(cold):
    import streamsvd as ss
    from streamsvd.inference import SpectralClustering

    store = graphs.store(GRAPH)

    def fit():
        A = ss.open(store)
        found = SpectralClustering(graphs.N_BLOCKS, random_state=0).fit(A)
        return np.asarray(A.row_ids), np.asarray(found.labels_), found.n_passes_

    figures, (ids, labels, passes) = disk.measured(fit, "1GB", [store], cold)
    from sklearn.metrics import adjusted_rand_score  # only now, as it takes memory

    score = adjusted_rand_score(graphs.model(GRAPH).labels[ids], labels)
    return figures | {"passes": passes, "ARI": f"{score:.4f}"}


CONTENDERS = {
    "streamsvd": partial(cluster, cold=False),
    "streamsvd, cache dropped at every stage": partial(cluster, cold=True),
}

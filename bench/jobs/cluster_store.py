"""Clustering a graph that is already in a store."""

from functools import partial

import numpy as np

from bench import graphs
from bench.harness import best_of

TITLE = "G1 from its store to 10 clusters"
TARGETS = {"scikit-network Louvain": 8}


def prepare():
    graphs.store("G1")
    graphs.csr("G1")


def agreement(ids, labels):
    from sklearn.metrics import adjusted_rand_score

    return f"{adjusted_rand_score(graphs.model('G1').labels[ids], labels):.4f}"


def ours(n_clusters):
    import streamsvd as ss
    from streamsvd.inference import SpectralClustering

    def fit():
        A = ss.open(graphs.store("G1"))  # anew, so that no tile is cached
        return A, SpectralClustering(n_clusters, random_state=0).fit(A)

    seconds, (A, found) = best_of(3, fit)
    score = agreement(A.row_ids, found.labels_)
    return {"seconds": seconds, "passes": found.n_passes_, "ARI": score}


def louvain():
    """Timed after loading."""
    from scipy.sparse import csr_matrix
    from sknetwork.clustering import Louvain

    matrix = csr_matrix(graphs.csr("G1"))
    method = Louvain(random_state=0, return_probs=False, return_aggregate=False)
    seconds, labels = best_of(1, lambda: method.fit_predict(matrix))
    return {"seconds": seconds, "ARI": agreement(np.arange(len(labels)), labels)}


CONTENDERS = {
    "streamsvd": partial(ours, graphs.N_BLOCKS),
    "streamsvd, no number given": partial(ours, "auto"),
    "scikit-network Louvain": louvain,
}

"""Many communities of unknown number. The peers are timed with the graph already in memory."""

import numpy as np

from bench import graphs, lfr
from bench.harness import best_of

TITLE = "C1 from its store to communities, no number given"
TARGETS = {"NetworKit PLM": 2, "igraph Leiden": 10}
MODEL = lfr.MODELS["C1"]


def prepare():
    lfr.store("C1")


def figures(seconds, ids, labels, modularity):
    from sklearn.metrics import adjusted_rand_score

    return {
        "seconds": seconds,
        "communities": len(np.unique(labels)),
        "modularity": f"{modularity:.4f}",
        "ARI": f"{adjusted_rand_score(MODEL.labels[ids], labels):.4f}",
    }


def distinct_edges():
    import scipy.sparse as sp

    return sp.triu(graphs.adjacency(MODEL.edges(), MODEL.n_nodes)).coords


def ours():
    import streamsvd as ss
    from streamsvd.inference import SpectralClustering

    def fit():
        A = ss.open(lfr.store("C1"))  # anew, so that no tile is cached
        return A, SpectralClustering(random_state=0).fit(A)

    seconds, (A, found) = best_of(3, fit)
    return figures(seconds, A.row_ids, found.labels_, found.modularity_)


def plm():
    import networkit as nk

    graph = nk.Graph(MODEL.n_nodes)
    graph.addEdges(tuple(ends.astype(np.uint64) for ends in distinct_edges()))
    seconds, found = best_of(3, lambda: nk.community.PLM(graph, refine=True).run().getPartition())
    modularity = nk.community.Modularity().getQuality(found, graph)
    return figures(seconds, slice(None), found.getVector(), modularity)


def leiden():
    import igraph

    graph = igraph.Graph(MODEL.n_nodes, np.column_stack(distinct_edges()))
    seconds, found = best_of(1, lambda: graph.community_leiden("modularity"))
    return figures(seconds, slice(None), found.membership, found.modularity)


CONTENDERS = {"streamsvd": ours, "NetworKit PLM": plm, "igraph Leiden": leiden}

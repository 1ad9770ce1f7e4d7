"""A day's edges join G2, and the solve starts from the day before's."""

import shutil
import time

import numpy as np

from bench import graphs
from bench.harness import DATA

TITLE = "1% more edges for G2, with 0.5% more nodes whose ids shift every row"
GRAPH = "G2"


def new_edges(name):
    """Most stay within a block. The new nodes have negative ids, so they sort first."""
    path = DATA / f"{name}-new.txt"
    if not path.exists():
        (n_nodes, n_edges), rng = graphs.SIZES[name], np.random.default_rng(1)
        labels = graphs.model(name).labels
        members = np.argsort(labels, kind="stable")
        starts = np.searchsorted(labels[members], np.arange(graphs.N_BLOCKS + 1))
        sources = rng.integers(-n_nodes // 200, n_nodes, n_edges // 100)
        blocks = labels[sources]
        near = members[rng.integers(starts[blocks], starts[blocks + 1])]
        anywhere = rng.integers(n_nodes, size=len(near))
        targets = np.where(rng.random(len(near)) < 0.7, near, anywhere)
        np.savetxt(path, np.column_stack([sources, targets]), "%d", "\t")
    return path


def _ingest(edges, **options):
    import streamsvd as ss

    start = time.perf_counter()
    A = ss.read_edgelist(edges, store=DATA / f"{GRAPH}-grown.zarr", **options)
    stages = " + ".join(f"{stage} {seconds:.1f}" for stage, seconds in A.report["seconds"].items())
    return A, {"case": "ingest", "seconds": time.perf_counter() - start, "of_which": stages}


def _solve(A, start=None):
    """The leading eigenvectors of the regularised Laplacian, to the default tolerance."""
    import streamsvd as ss

    began, degrees = time.perf_counter(), A.sum(axis=1)
    scale = ((degrees + degrees.mean()) ** -0.5).astype(np.float32)
    found = ss.eigh(A.scale(scale, scale), graphs.N_BLOCKS, which="largest", rng=0, start=start)
    seconds = time.perf_counter() - began
    return found, {"case": "solve", "seconds": seconds, "passes": found.n_passes}


def grow():
    """One process gives all the rows, since each step needs what the last one left."""
    old, new = graphs.text_file(GRAPH), new_edges(GRAPH)
    earlier, _ = _solve(_ingest(old, overwrite=True)[0])
    A, appended = _ingest(new, append=True)
    warm, cold = _solve(A, earlier)[1], _solve(A)[1]
    del A, earlier
    whole = _ingest([old, new], overwrite=True, header=False)[1]
    shutil.rmtree(DATA / f"{GRAPH}-grown.zarr")
    afresh = {"contender": "streamsvd, from nothing"}
    return [appended, whole | afresh, warm, cold | afresh]


CONTENDERS = {"streamsvd": grow}


def prepare():
    graphs.text_file(GRAPH), new_edges(GRAPH)

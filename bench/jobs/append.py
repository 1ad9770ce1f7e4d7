"""A day's edges join G2, and the solve starts from the day before's."""

import os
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


def scattered_edges(name):
    """The same edges for a store whose ids are doubled. New nodes have odd ids, all over."""
    path = DATA / f"{name}-scattered.txt"
    if not path.exists():
        ids, n_nodes = np.loadtxt(new_edges(name), np.int64), graphs.SIZES[name][0]
        places = np.random.default_rng(2).permutation(n_nodes)
        np.savetxt(path, np.where(ids < 0, 2 * places[ids] + 1, 2 * ids), "%d", "\t")
    return path


def _append_scattered(A):
    doubled, store = 2 * A.row_ids, DATA / f"{GRAPH}-doubled.zarr"
    A.with_ids(doubled, doubled).to_zarr(store, overwrite=True)
    row = _ingest(scattered_edges(GRAPH), store, append=True)[1]
    shutil.rmtree(store)
    return row | {"contender": "streamsvd, new ids scattered"}


def _ingest(edges, store=None, **options):
    import streamsvd as ss

    os.sync()  # so that no step waits for the writes of the one before
    start = time.perf_counter()
    A = ss.read_edgelist(edges, store=store or DATA / f"{GRAPH}-grown.zarr", **options)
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
    A = _ingest(old, overwrite=True)[0]
    scattered, (earlier, _) = _append_scattered(A), _solve(A)
    A, appended = _ingest(new, append=True)
    warm, cold = _solve(A, earlier)[1], _solve(A)[1]
    del A, earlier
    whole = _ingest([old, new], overwrite=True, header=False)[1]
    shutil.rmtree(DATA / f"{GRAPH}-grown.zarr")
    afresh = {"contender": "streamsvd, from nothing"}
    return [appended, scattered, whole | afresh, warm, cold | afresh]


CONTENDERS = {"streamsvd": grow}


def prepare():
    graphs.text_file(GRAPH), scattered_edges(GRAPH)

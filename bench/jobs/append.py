"""A day's edges join G2, and the solve starts from the day before's."""

import shutil
import time

import numpy as np

from bench import graphs
from bench.harness import DATA

TITLE = "1% more edges for G2, with 0.5% more nodes whose ids shift every row"
TARGETS = {"one ingest": 3}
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


def _timed(edges, **options):
    import streamsvd as ss

    start = time.perf_counter()
    A = ss.read_edgelist(edges, store=DATA / f"{GRAPH}-grown.zarr", **options)
    stages = " + ".join(f"{stage} {seconds:.1f}" for stage, seconds in A.report["seconds"].items())
    return {"seconds": time.perf_counter() - start, "of_which": stages}


def grow():
    """The append, and then the ingest that would replace the store without it."""
    old, new = graphs.text_file(GRAPH), new_edges(GRAPH)
    _timed(old, overwrite=True)
    rows = [{"contender": "append"} | _timed(new, append=True)]
    rows.append({"contender": "one ingest"} | _timed([old, new], overwrite=True, header=False))
    shutil.rmtree(DATA / f"{GRAPH}-grown.zarr")
    return rows


CONTENDERS = {"append": grow}


def prepare():
    graphs.text_file(GRAPH), new_edges(GRAPH)

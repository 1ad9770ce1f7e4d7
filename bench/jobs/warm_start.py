"""A solve that starts from yesterday's result, beside one that starts from nothing."""

import os
import time

from bench import graphs
from bench.harness import DATA

GRAPH = os.environ.get("STREAMSVD_BENCH_CASE", "G1")
TITLE = f"{GRAPH}'s regularised Laplacian: 10 eigenvectors, after 1% more edges"
EARLIER = DATA / f"{GRAPH}-earlier-eigenvectors.zarr"


def solve(A, start=None):
    import streamsvd as ss

    degrees = A.row_sums().read(0, A.shape[0])
    scale = (degrees + degrees.mean()) ** -0.5
    return ss.eigh(A.scale(scale, scale), 10, start=start, rng=0)


def prepare():
    import streamsvd as ss

    graphs.store(GRAPH)
    if not EARLIER.exists():
        edges = graphs.model(GRAPH).edges(0, graphs.SIZES[GRAPH][1] * 100 // 101)
        solve(ss.read_edgelist(edges)).to_zarr(EARLIER)


def timed(warm):
    import streamsvd as ss

    A, times = ss.open(graphs.store(GRAPH)), []
    for _ in range(2):
        began = time.perf_counter()
        result = solve(A, ss.read_result(EARLIER) if warm else None)
        times.append(time.perf_counter() - began)
    return {"seconds": min(times), "passes": result.n_passes}


CONTENDERS = {"streamsvd, start": lambda: timed(True), "streamsvd, no start": lambda: timed(False)}

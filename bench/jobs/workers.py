"""The same solve on threads and on worker processes."""

import time

import numpy as np
import psutil

from bench import graphs

TITLE = "G2's regularised Laplacian: 10 eigenvectors, on two threads and on two worker processes"


def prepare():
    graphs.store("G2")


def solve():
    import streamsvd as ss
    from streamsvd.panels.sweeps import map_rows

    start = time.perf_counter()
    A = ss.open(graphs.store("G2"))
    mean_degree = A.nnz / A.shape[0]
    scale = map_rows("degrees", lambda d: np.float32(d + mean_degree) ** -0.5, A.row_sums())
    result = ss.eigh(A.scale(scale, scale), 10, tol=1e-3, rng=0)
    return {"seconds": time.perf_counter() - start, "passes": result.n_passes}


def threads():
    """The first solve also loads the kernels, reads the store from disk and faults in memory."""
    first = solve()
    return min(first, solve(), key=lambda run: run["seconds"]) | {"first_run": first["seconds"]}


def processes():
    from distributed import Client, LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="6GB", **loopback) as cluster,
        Client(cluster),
    ):
        figures = threads()
        return figures | {"client_MB": psutil.Process().memory_info().rss / 1e6}


CONTENDERS = {"streamsvd, threads": threads, "streamsvd, worker processes": processes}

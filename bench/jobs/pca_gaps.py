"""PCA of a dense matrix with gaps, three times the size of the memory limit."""

import time

import numpy as np

from bench import graphs
from bench.harness import DATA
from bench.jobs.dense_svd import EXACT, K, d1, write_zarr

TITLE = "D1 with 30% missing (3.2 GB in Zarr): 20 principal components, under a 1 GB limit"
STORE = DATA / "D1-gaps.zarr"


def write_with_gaps(complete, path):
    rng, step = np.random.default_rng(0), complete.chunks[0]

    def blocks():
        for start in range(0, complete.shape[0], step):
            rows = complete[start : start + step]
            rows[rng.random(rows.shape, np.float32) < 0.3] = np.nan
            yield slice(start, start + step), rows

    write_zarr(path, complete.shape, complete.chunks, blocks())


def prepare():
    import zarr

    complete = zarr.open(d1(), mode="r")
    if not STORE.exists():
        write_with_gaps(complete, STORE)


def ours(store=STORE, memory_limit="1GB"):
    """The error is against the complete matrix's singular vectors."""
    import streamsvd as ss
    from streamsvd.inference import PCA

    with ss.config(memory_limit=memory_limit):
        A, start = ss.open(store), time.perf_counter()
        fitted = PCA(K, random_state=0).fit(A)
        seconds = time.perf_counter() - start
        fitted.transform(A)
    figures = {"seconds": seconds, "transform_seconds": time.perf_counter() - start - seconds}
    error = graphs.subspace_error(fitted.components_.T, np.load(EXACT))
    return figures | {"passes": fitted.n_passes_, "error": error}


CONTENDERS = {"streamsvd": ours}

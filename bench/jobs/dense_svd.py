"""A dense matrix three times the size of the memory limit."""

import numpy as np

from bench import graphs
from bench.harness import DATA, best_of

TITLE = "D1 (3.2 GB in Zarr): 20 singular vectors to a subspace error of 5e-3, under a 1 GB limit"
TARGETS = {"Dask svd_compressed": 10}
SHAPE, CHUNK_ROWS, K = (200_000, 4_000), 5_000, 20
EXACT = DATA / "D1-right-vectors.npy"


def write_zarr(path, shape, chunks, blocks):
    """`blocks` yields (index, values). The array takes its name once it is whole."""
    import zarr

    unfinished = path.with_suffix(".partial")
    array = zarr.create_array(
        unfinished, shape=shape, chunks=chunks, dtype="f4", compressors=None, overwrite=True
    )
    for index, values in blocks:
        array[index] = values
    unfinished.rename(path)


def d1():
    """Gaussian rows whose singular values fall as j^-1/2, and the exact right vectors."""
    from scipy.linalg import eigh

    path, (n_rows, n_cols) = DATA / "D1.zarr", SHAPE
    if path.exists() and EXACT.exists():
        return path
    rng, gram = np.random.default_rng(0), np.zeros((n_cols, n_cols))
    # A Gaussian sketch is blind to rotation, so the spectrum may lie along the axes.
    spreads = rng.permutation(np.arange(1, n_cols + 1) ** -0.5).astype(np.float32)

    def blocks():
        for start in range(0, n_rows, CHUNK_ROWS):
            rows = rng.standard_normal((CHUNK_ROWS, n_cols), np.float32) * spreads
            gram[...] += rows.T @ rows
            yield slice(start, start + CHUNK_ROWS), rows

    if not path.exists():
        write_zarr(path, SHAPE, (CHUNK_ROWS, n_cols), blocks())
    else:
        for _ in blocks():
            pass
    np.save(EXACT, eigh(gram, subset_by_index=(n_cols - K, n_cols - 1))[1])
    return path


def d1_wide():
    """The transpose, in chunks of whole rows, as someone who had it that way would save it."""
    import zarr

    path, tall, step = DATA / "D1-wide.zarr", zarr.open(d1(), mode="r"), 1_000
    if not path.exists():
        bands = (slice(start, start + step) for start in range(0, SHAPE[1], step))
        write_zarr(path, SHAPE[::-1], (100, SHAPE[0]), ((at, tall[:, at].T) for at in bands))
    return path


def prepare():
    d1_wide()


def figures(seconds, vectors):
    return {"seconds": seconds, "error": graphs.subspace_error(vectors, np.load(EXACT))}


def ours(wide=False):
    import streamsvd as ss

    path = DATA / ("D1-wide.zarr" if wide else "D1.zarr")
    with ss.config(memory_limit="1GB"):
        seconds, result = best_of(2, lambda: ss.svd(ss.open(path), K, tol=2e-3, rng=0))
    return figures(seconds, result.U if wide else result.Vt.T) | {"passes": result.n_passes}


def dask_compressed():
    import dask
    import dask.array as da
    from threadpoolctl import threadpool_limits

    def solve():
        options = {"iterator": "QR", "n_power_iter": 14, "compute": True, "seed": 0}
        return dask.compute(*da.linalg.svd_compressed(da.from_zarr(str(d1())), K, **options))[2].T

    with threadpool_limits(1, "blas"):  # Dask supplies the threads
        return figures(*best_of(1, solve))


CONTENDERS = {
    "streamsvd": ours,
    "streamsvd, transposed": lambda: ours(wide=True),
    "Dask svd_compressed": dask_compressed,
}

"""The headline solve. Each peer has the cheapest setting found that reaches the accuracy."""

from importlib.util import find_spec

import numpy as np

from bench import graphs
from bench.harness import DATA, best_of

TITLE = "G1's regularised Laplacian: 10 eigenvectors to a subspace error of 1e-3"
TARGETS = {"SciPy eigsh": 2, "scikit-learn randomized_svd": 8, "Dask svd_compressed": 15}
K = 10
EXACT = DATA / "G1-eigenvectors.npy"


def laplacian():
    return graphs.regularised(graphs.csr("G1"))


def prepare():
    from scipy.sparse.linalg import eigsh

    graphs.store("G1")
    if not EXACT.exists():
        np.save(EXACT, eigsh(laplacian().astype(float), K, tol=1e-9, rng=0)[1])


def timed(solve, repeats=1, **figures):
    seconds, vectors = best_of(repeats, solve)
    return {"seconds": seconds, "error": graphs.subspace_error(vectors, np.load(EXACT))} | figures


def ours(solver=None):
    import streamsvd as ss

    results = []

    def solve():
        A = ss.open(graphs.store("G1"))
        degrees = A.row_sums().read(0, A.shape[0])
        scale = (degrees + degrees.mean()) ** -0.5
        results[:] = [ss.eigh(A.scale(scale, scale), K, tol=6e-4, solver=solver, rng=0)]
        return results[0].eigenvectors

    return timed(solve, repeats=3) | {"passes": results[0].n_passes}


def never_cached():
    from streamsvd.runtime.memory import pool

    pool.cached = lambda owner, index, load: load()
    return ours()


def rs_rsvd():
    import streamsvd as ss

    return ours(ss.RsRSVD(n_sketches=1, width=16))


def arpack():
    from scipy.sparse.linalg import eigsh

    L = laplacian()
    return timed(lambda: eigsh(L, K, tol=1e-3, rng=0)[1], repeats=2)


def propack():
    from scipy.sparse.linalg import svds

    L = laplacian()
    return timed(lambda: svds(L, K, tol=3e-2, solver="propack", maxiter=200, rng=0)[0])


def primme_lanczos():
    import primme

    L = laplacian()
    return timed(lambda: primme.eigsh(L, K, tol=3e-4, which="LA")[1])


def scikit_learn():
    from sklearn.utils.extmath import randomized_svd

    L = laplacian()
    return timed(lambda: randomized_svd(L, K, n_oversamples=6, n_iter=6, random_state=0)[0])


def dask_compressed():
    import dask
    import dask.array as da
    import scipy.sparse as sp

    L = sp.csr_matrix(laplacian())
    rows = L.shape[0] // 2
    blocks = [L[start : start + rows] for start in range(0, L.shape[0], rows)]
    lazy = da.concatenate(
        [da.from_delayed(dask.delayed(b), b.shape, meta=b[:0, :0]) for b in blocks]
    )
    options = {"iterator": "QR", "n_power_iter": 6, "n_oversamples": 6, "compute": True, "seed": 0}
    return timed(lambda: da.linalg.svd_compressed(lazy, K, **options)[0].compute())


CONTENDERS = {
    "streamsvd": ours,
    "streamsvd, never cached": never_cached,
    "streamsvd, RsRSVD": rs_rsvd,
    "SciPy eigsh": arpack,
    "SciPy PROPACK": propack,
    "PRIMME": primme_lanczos,
    "scikit-learn randomized_svd": scikit_learn,
    "Dask svd_compressed": dask_compressed,
}
if find_spec("primme") is None:
    del CONTENDERS["PRIMME"]

"""Inputs unlike the headline graph, from SciPy matrices in memory, so conversion is timed too.

Every solver is asked for the same relative residual, and the worst that it reached is shown.
"""

import os
import warnings
from functools import partial

import numpy as np
import scipy.sparse as sp

from bench import graphs
from bench.harness import DATA, best_of

TITLE = "Other shapes and spectra, from SciPy matrices in memory, to a relative residual of 1e-3"
TOL = 1e-3


def graph(n_nodes, degree, blocks=10, **options):
    from streamsvd.datasets import BlockModel

    edges = BlockModel(n_nodes, n_nodes * degree // 2, blocks, seed=1, **options).edges()
    return graphs.adjacency(edges, n_nodes)


def laplacian(*arguments, **options):
    return graphs.regularised(graph(*arguments, **options))


def weighted(n_rows, n_cols, nnz):
    from streamsvd.datasets import BlockModel

    rows, columns = BlockModel(max(n_rows, n_cols), nnz, seed=2).edges().T
    values = np.random.default_rng(0).exponential(size=nnz).astype(np.float32)
    return sp.csr_array((values, (rows % n_rows, columns % n_cols)), (n_rows, n_cols))


def slow(size):
    noise = weighted(size, size, 10 * size)
    return (
        sp.diags_array(np.arange(1, size + 1, dtype=np.float32) ** -0.2) + 1e-4 * (noise + noise.T)
    ).tocsr()


# Each case: how to make the matrix, k, and whether it is symmetric.
CASES = {
    "k = 2": (lambda: laplacian(500_000, 30, 2), 2, True),
    "k = 50": (lambda: laplacian(200_000, 40, 50), 50, True),
    "k = 200": (lambda: laplacian(100_000, 60, 200), 200, True),
    "k = 20, half in the noise": (lambda: laplacian(100_000, 30), 20, True),
    "float64": (lambda: laplacian(400_000, 30).astype(float), 10, True),
    "degree 4": (lambda: laplacian(300_000, 4, within=0.9), 10, True),
    "degree 400": (lambda: laplacian(100_000, 400), 10, True),
    "heavy hubs, adjacency": (lambda: graph(500_000, 30, tail=1.2), 10, True),
    "slow spectrum": (partial(slow, 300_000), 10, True),
    "directed, weighted": (partial(weighted, 400_000, 400_000, 12_000_000), 10, False),
    "2,000,000 x 5,000": (partial(weighted, 2_000_000, 5_000, 15_000_000), 10, False),
    "1,000 nodes": (lambda: laplacian(1_000, 20), 10, True),
    "20,000 nodes": (lambda: laplacian(20_000, 20), 10, True),
}


def file(case):
    return DATA / f"corner-{''.join(filter(str.isalnum, case))}.npz"


def prepare():
    for case, (make, _, _) in CASES.items():
        if not file(case).exists():
            sp.save_npz(file(case), make(), compressed=False)


def measure(eigenpairs, triplets):
    warnings.simplefilter("ignore")
    rows = []
    for case, (_, k, symmetric) in CASES.items():
        if os.environ.get("STREAMSVD_BENCH_CASE", "") not in case:
            continue
        A = sp.load_npz(file(case))
        solve = partial(eigenpairs if symmetric else triplets, A, k)
        seconds, found = best_of(1, solve)
        if seconds < 10:
            seconds = min(seconds, best_of(1 if seconds > 0.2 else 5, solve)[0])
        values, U, V = (
            (found[0], found[1], found[1]) if symmetric else (found[1], found[0], found[2].T)
        )
        misfits = (A @ V - U * values, A.T @ U - V * values)
        worst = max((np.linalg.norm(misfit, axis=0) / abs(values)).max() for misfit in misfits)
        rows.append({"case": case, "seconds": seconds, "residual": float(worst)})
    return rows


def ours():
    import streamsvd as ss

    return measure(
        lambda A, k: tuple(ss.eigh(A, k, tol=TOL, rng=0)),
        lambda A, k: tuple(ss.svd(A, k, tol=TOL, rng=0)),
    )


def arpack():
    from scipy.sparse.linalg import eigsh, svds

    # svds squares its tolerance before it passes it on.
    return measure(partial(eigsh, tol=TOL, rng=0), partial(svds, tol=TOL**0.5, rng=0))


CONTENDERS = {"streamsvd": ours, "SciPy ARPACK": arpack}

"""Laplacians with no gap after the last value wanted, from SciPy matrices in memory.

Both solvers are asked for the same relative residual. The worst that each reached is shown, and so
is its last value, which is too low if it has missed one. The public graphs that are marked as set
aside had no part in choosing the solver's settings. R-MAT takes minutes, so it runs only if
STREAMSVD_BENCH_CASE names it.
"""

import os
import warnings
from functools import partial

import numpy as np
import scipy.sparse as sp

from bench import graphs
from bench.harness import DATA, PUBLIC_DATA, best_of
from bench.jobs.corners import laplacian

TITLE = "Hard spectra: the largest eigenvalues of Laplacians, to a relative residual of 1e-4"
TARGETS = {"SciPy eigsh": 2}
TOL = 1e-4
PUBLIC = {
    "lastfm-asia": "lastfm-asia/lastfm_asia_edges.csv",
    "blogcatalog": "blogcatalog/edges.txt.gz",
    "dblp": "dblp/edges.txt.gz",
    "wiki-vote (set aside)": "wiki-vote/Wiki-Vote.txt",
    "pubmed (set aside)": "pubmed/edges.txt",
    "internet-as (set aside)": "internet-as/edges.txt.gz",
}


def plain_laplacian(matrix):
    scale = sp.diags_array(matrix.sum(axis=1) ** -0.5)
    return (scale @ matrix @ scale).tocsr().sorted_indices()


def nearest_neighbours(n_points=200_000, count=10):
    from scipy.spatial import KDTree

    points = np.random.default_rng(0).normal(size=(n_points, 5))
    nearest = KDTree(points).query(points, count + 1)[1][:, 1:]
    edges = np.repeat(np.arange(n_points), count), nearest.ravel()
    return plain_laplacian(graphs.adjacency(edges, n_points))


def mesh(side=400):
    path = sp.diags_array([1, 1], offsets=[1, -1], shape=(side, side), dtype=np.float32)
    return plain_laplacian(sp.kronsum(path, path).tocsr())


def rmat(scale=20, edges_a_node=16):
    """Graph500's generator: each bit of an edge's two ends falls in one of four quadrants."""
    rng, ends = np.random.default_rng(0), np.zeros((2, edges_a_node << scale), np.int32)
    for _ in range(scale):
        draws = rng.random(ends.shape[1], np.float32)
        lower = draws >= 0.76
        ends *= 2
        ends[0] += lower
        ends[1] += (draws >= 0.95) | (~lower & (draws >= 0.57))
    shuffled = rng.permutation(1 << scale).astype(np.int32)[ends]
    return graphs.regularised(graphs.adjacency(shuffled.T, 1 << scale))


def public(name):
    import streamsvd as ss

    edges = ss.read_edgelist(PUBLIC_DATA / PUBLIC[name], directed=False).to_scipy()
    return graphs.regularised(graphs.adjacency(edges.nonzero(), edges.shape[0]))


# Each matrix: how to make it, and the values of k.
MATRICES = {
    "nearest neighbours": (nearest_neighbours, [16]),
    "mesh": (mesh, [16]),
    "R-MAT": (rmat, [64]),
    "half in the noise": (partial(laplacian, 100_000, 30), [20]),
    "degree 4": (partial(laplacian, 300_000, 4, within=0.9), [16]),
} | {name: (partial(public, name), [16, 128]) for name in PUBLIC if PUBLIC_DATA.is_dir()}


def file(name):
    return DATA / f"hard-{''.join(filter(str.isalnum, name))}.npz"


def chosen():
    wanted = os.environ.get("STREAMSVD_BENCH_CASE", "")
    names = [name for name in MATRICES if (wanted in name if wanted else name != "R-MAT")]
    return {name: MATRICES[name] for name in names}


def prepare():
    for name, (make, _) in chosen().items():
        if not file(name).exists():
            sp.save_npz(file(name), make(), compressed=False)


def measure(eigenpairs):
    warnings.simplefilter("ignore")
    rows = []
    for name, (_, counts) in chosen().items():
        A = sp.load_npz(file(name))
        for k in counts:
            solve = partial(eigenpairs, A, k)
            seconds, (values, vectors) = best_of(1, solve)
            if seconds < 15:  # the first call may have compiled kernels
                seconds = min(seconds, best_of(1 if seconds > 0.3 else 5, solve)[0])
            residuals = np.linalg.norm(A @ vectors - vectors * values, axis=0) / abs(values)
            figures = {"residual": float(residuals.max()), "last_value": f"{values.min():.5f}"}
            rows.append({"case": f"{name}, k = {k}", "seconds": seconds} | figures)
    return rows


def ours():
    import streamsvd as ss

    return measure(lambda A, k: tuple(ss.eigh(A, k, which="largest", tol=TOL, rng=0)))


def arpack():
    from scipy.sparse.linalg import eigsh

    return measure(partial(eigsh, which="LA", tol=TOL, rng=0))


CONTENDERS = {"streamsvd": ours, "SciPy eigsh": arpack}

"""The generated graphs that the jobs share, and the forms in which peers take them."""

import os

import numpy as np

from bench.harness import DATA

SIZES = {
    "G1": (1_000_000, 20_000_000),
    "G2": (8_000_000, 200_000_000),
    "G3": (30_000_000, 1_100_000_000),
}
N_BLOCKS = 10


def model(name):
    from streamsvd.datasets import BlockModel

    return BlockModel(*SIZES[name], N_BLOCKS)


def text_file(name):
    path = DATA / f"{name}.txt"
    if not path.exists():
        model(name).write(path.with_suffix(".partial"))
        os.replace(path.with_suffix(".partial"), path)
    return path


def store(name):
    import streamsvd as ss

    path = DATA / f"{name}.zarr"
    if not path.exists():
        ss.read_edgelist(text_file(name), store=path)
    return path


def adjacency(edges, n_nodes):
    """The symmetric 0/1 float32 CSR matrix of an ``(n, 2)`` array, or a pair, of ids."""
    import scipy.sparse as sp

    first, second = edges.T if isinstance(edges, np.ndarray) else edges
    directed = sp.csr_array((np.ones(len(first), bool), (first, second)), (n_nodes, n_nodes))
    both = directed + directed.T
    return sp.csr_array((np.ones(both.nnz, np.float32), both.indices, both.indptr), both.shape)


def csr(name):
    import scipy.sparse as sp

    path = DATA / f"{name}.npz"
    if not path.exists():
        sp.save_npz(path, adjacency(model(name).edges(), SIZES[name][0]), compressed=False)
    return sp.load_npz(path)


def regularised(matrix):
    """Scale a 0/1 CSR matrix, in place, to its regularised Laplacian."""
    degrees = np.diff(matrix.indptr)
    scale = ((degrees + degrees.mean()) ** -0.5).astype(np.float32)
    matrix.data = np.repeat(scale, degrees)
    matrix.data *= scale[matrix.indices]
    return matrix


def subspace_error(found, exact):
    """The sine of the largest principal angle; `exact` is orthonormal."""
    basis = np.linalg.qr(np.asarray(found, np.float64))[0]
    outside = basis - exact @ (exact.T @ basis)
    return float(np.sqrt(np.linalg.eigvalsh(outside.T @ outside)[-1]))

"""Each vector kernel against plain NumPy or SciPy."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy import stats

import streamsvd as ss
from streamsvd.kernels import dense
from streamsvd.kernels.random import uniforms
from streamsvd.panels.algebra import gaussian


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("width", [1, 3, 8, 16, 41])
def test_sparse_product_matches_scipy(cramped, width, weighted, dtype):
    rng = np.random.default_rng(width)
    matrix = sp.random_array((700, 500), density=0.02, rng=rng, dtype=dtype).tolil()
    matrix[5], matrix[:, 9] = rng.random(500), rng.random((700, 1))  # hubs
    matrix = matrix.tocsr() if weighted else (matrix.tocsr() != 0).astype(dtype)
    X, Y = (rng.normal(size=(rows, width)).astype(dtype) for rows in (500, 700))
    with cramped(1 << 30):
        A = ss.as_operator(matrix)
    close = {"rtol": 0, "atol": 2000 * np.finfo(dtype).eps}
    assert_allclose(A @ X, matrix @ X, **close)
    assert_allclose(A.T @ Y, matrix.T @ Y, **close)
    assert_allclose(Y.T @ A, Y.T @ matrix, **close)
    assert (A @ X[:, 0]).shape == (700,)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_product_too_wide_for_a_whole_stripe(cramped, weighted):
    matrix = sp.random_array((300, 200), density=0.1, rng=0)
    matrix = matrix if weighted else (matrix != 0).astype(float)
    X = np.random.default_rng(0).normal(size=(300, 40))
    with cramped(1 << 30):
        A = ss.as_operator(matrix)
    with cramped(100_000):
        assert_allclose(A @ X[:200], matrix @ X[:200], atol=1e-12)
        assert_allclose(A.T @ X, matrix.T @ X, atol=1e-12)


def test_a_hub_is_summed_accurately_in_float32():
    hub = ss.as_operator(sp.csr_array(np.ones((1, 2_000_000), np.float32)))
    # One running float32 sum would be out by nearly 4%.
    assert_allclose(hub @ np.full(2_000_000, 0.1, np.float32), 200_000, rtol=1e-3)


@pytest.mark.parametrize("vector_bytes", [32, 64])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("left", "right"), [(16, 16), (8, 32), (5, 8), (16, 10)])
def test_thin_products_match_blas(monkeypatch, left, right, dtype, vector_bytes):
    monkeypatch.setattr(dense, "vector_bytes", lambda: vector_bytes)
    rng = np.random.default_rng(0)
    A, B = (rng.normal(size=(2500 + 3, width)).astype(dtype) for width in (left, right))
    W, eps = rng.normal(size=(left, right)), np.finfo(dtype).eps
    assert bool(dense._lanes(B)) == (right % 8 == 0)  # or this would compare BLAS with BLAS
    assert_allclose(dense.cross_product(A, B), A.T.astype(float) @ B, atol=3000 * eps)
    out = B.copy()
    dense.add_product(out, A, W)
    assert_allclose(out, B + A @ W, atol=100 * eps)
    dense.add_product(out, A, W, fresh=True)
    assert_allclose(out, A @ W, atol=100 * eps)
    joined, weights = np.hstack([A, B]).astype(float), rng.normal(size=(left + right, right))
    assert_allclose(dense.cross_products([A, B], B), joined.T @ B, atol=10_000 * eps)
    dense.set_product(out, [A, B], weights, onto=B)
    assert_allclose(out, B + joined @ weights, atol=200 * eps)


@pytest.mark.parametrize("n_rows", [100, 2503])
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_cross_products_of_float32_neither_vanish_nor_overflow(n_rows, scale):
    plain = np.random.default_rng(0).uniform(size=(n_rows, 16)).astype(np.float32)
    extreme = plain * np.float32(scale)
    expected = np.hstack([plain, extreme]).astype(float).T @ extreme
    with np.errstate(all="ignore"):
        assert_allclose(dense.cross_products([plain, extreme], extreme), expected, rtol=1e-5)


def test_random_numbers_follow_their_laws_and_ignore_blocks():
    panel = gaussian(20_000, 5, np.float64, seed=3)
    whole = panel.read(0, 20_000)
    assert (panel.read(777, 1001) == whole[777:1001]).all()
    assert stats.kstest(whole.ravel(), "norm").pvalue > 0.01
    other = gaussian(20_000, 5, np.float64, seed=4).read(0, 20_000)
    assert abs(np.corrcoef(np.hstack([whole, other]).T) - np.eye(10)).max() < 0.03
    assert stats.kstest(uniforms(3, 0, 50_000), "uniform").pvalue > 0.01

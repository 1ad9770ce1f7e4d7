"""Both solvers against LAPACK, with default settings."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import streamsvd as ss

pytestmark = pytest.mark.filterwarnings("ignore::streamsvd.TieWarning", "error::RuntimeWarning")

J = np.arange(1, 201.0)
SPECTRA = {
    "steep": 10.0 ** (1 - J.clip(max=40)),
    "moderate": 0.5**J,
    "slow": J**-0.5,
    "tied": np.repeat([3.0, 2.0, 1.0, 0.5], [4, 4, 12, 180]),
    "deficient": np.where(J <= 3, 1 / J, 0),
    "spike": np.where(J == 1, 1e6, J**-0.5),
}
DTYPES = [np.float32, np.float64]


def planted(values, n_rows, n_cols, dtype, seed=0):
    rng = np.random.default_rng(seed)
    left = np.linalg.qr(rng.normal(size=(n_rows, len(values))))[0]
    right = np.linalg.qr(rng.normal(size=(n_cols, len(values))))[0]
    return ((left * values) @ right.T).astype(dtype)


def planted_symmetric(values, dtype):
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(len(values),) * 2))[0]
    matrix = (basis * values) @ basis.T
    return ((matrix + matrix.T) / 2).astype(dtype)


def check_svd(matrix, result):
    U, s, Vt = (np.asarray(part, float) for part in result)
    dense = matrix.astype(float)
    expected = np.linalg.svd(dense, compute_uv=False)[: len(s)]
    eps = np.finfo(matrix.dtype).eps
    tol = 1e-4 if matrix.dtype == np.float32 else 1e-8
    assert result.converged
    assert result.U.dtype == result.s.dtype == matrix.dtype
    assert_allclose(s, expected, rtol=tol, atol=100 * eps * expected[0])
    assert_allclose(U.T @ U, np.eye(len(s)), atol=100 * eps)
    assert_allclose(Vt @ Vt.T, np.eye(len(s)), atol=100 * eps)
    true = np.maximum(
        np.linalg.norm(dense @ Vt.T - U * s, axis=0), np.linalg.norm(dense.T @ U - Vt.T * s, axis=0)
    )
    # The check's own products round too.
    assert (true <= result.residuals + 8 * eps * expected[0]).all()
    assert (result.residuals <= np.maximum(tol * s, 100 * eps * s[0]) * 1.001).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(500, 200), (200, 500)])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_svd_matches_lapack(spectrum, shape, dtype):
    matrix = planted(SPECTRA[spectrum], *shape, dtype)
    check_svd(matrix, ss.svd(matrix, k=10, rng=0))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("spectrum", ["steep", "moderate", "slow", "deficient"])
def test_rs_rsvd_chooses_a_power_that_matches_lapack(spectrum, dtype):
    matrix = planted(SPECTRA[spectrum], 300, 200, dtype)
    check_svd(matrix, ss.svd(matrix, k=4, solver=ss.RsRSVD(n_sketches=2), rng=0))


@pytest.mark.parametrize("spectrum", ["steep", "deficient"])
def test_residuals_are_bounds_from_any_start(spectrum):
    matrix = planted(SPECTRA[spectrum], 300, 200, np.float32)
    for seed in range(60):
        check_svd(matrix, ss.svd(matrix, k=5, rng=seed))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1e-25, 1e-12, 1e12, 1e25])
@pytest.mark.parametrize("spectrum", ["slow", "steep", "deficient"])
def test_svd_at_any_scale(spectrum, scale, dtype):
    matrix = planted(scale * SPECTRA[spectrum], 300, 200, dtype)
    check_svd(matrix, ss.svd(matrix, k=5, rng=0))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("solver", [None, ss.RsRSVD(n_sketches=2)])
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (7, 7), (40, 25), (150, 300)])
def test_every_value_of_a_matrix(shape, solver, dtype):
    matrix = np.random.default_rng(0).normal(size=shape).astype(dtype)
    check_svd(matrix, ss.svd(matrix, k=min(shape), solver=solver, rng=0))


@pytest.mark.parametrize("solver", [None, ss.RsRSVD(n_sketches=2)])
@pytest.mark.parametrize("size", [5, 300])
@pytest.mark.parametrize("entries", [0, 2])
def test_matrices_that_are_all_or_nearly_all_zero(entries, size, solver):
    matrix = np.zeros((size, size), np.float32)
    matrix[range(entries), range(entries)] = [3, -2][:entries]
    check_svd(matrix, ss.svd(sp.csr_array(matrix), k=3, solver=solver, rng=0))
    values, vectors = ss.eigh(matrix, k=3, solver=solver, rng=0)
    assert_allclose(values, [3, -2, 0] if entries else 0, atol=1e-5)
    assert_allclose(vectors.T @ vectors, np.eye(3), atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("which", ["magnitude", "largest"])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_eigh_matches_lapack(spectrum, which, dtype):
    matrix = planted_symmetric(SPECTRA[spectrum] * np.where(J % 4 == 2, -0.999, 1), dtype)
    result = ss.eigh(matrix, k=6, which=which, rng=0)
    values, vectors = (np.asarray(part, float) for part in result)
    exact = np.linalg.eigvalsh(matrix.astype(float))
    floor = 100 * np.finfo(dtype).eps * abs(exact).max()
    expected = exact[np.argsort(-(abs(exact) if which == "magnitude" else exact))[:6]]
    assert result.converged
    assert_allclose(values, expected, rtol=1e-4 if dtype == np.float32 else 1e-8, atol=2 * floor)
    assert (np.linalg.norm(matrix @ vectors - vectors * values, axis=0) <= result.residuals).all()


def test_residuals_stay_true_over_many_restarts():
    matrix = sp.random_array((1800, 1400), density=0.02, rng=0, dtype=np.float32, format="csr")
    matrix.data -= 0.5
    result = ss.svd(matrix, k=12, tol=0, rng=0)
    assert result.n_passes > 60
    check_svd(matrix.toarray(), result)


def test_a_spike_on_the_identity_is_not_missed():
    spike = np.ones(40_000)
    spike[123] = 1.01
    assert ss.eigh(sp.diags_array(spike), k=1, tol=1e-3, rng=0).eigenvalues[0] > 1.0099


def test_signs_do_not_depend_on_the_seed_even_where_entries_tie():
    path = sp.diags_array([np.ones(199), np.ones(199)], offsets=[1, -1])
    first, second = (ss.eigh(path, k=4, which="largest", rng=seed).eigenvectors for seed in (0, 1))
    assert_allclose(first, second, atol=1e-4)
    U = ss.svd(planted(SPECTRA["slow"], 300, 200, float), k=5, rng=0).U
    assert (U[abs(U).argmax(axis=0), range(5)] > 0).all()


def test_one_seed_gives_identical_results():
    matrix = sp.random_array((600, 400), density=0.05, rng=0)
    first, second = (ss.svd(matrix, k=3, rng=7) for _ in range(2))
    assert (first.U == second.U).all()
    assert (first.s == second.s).all()


def test_distances_have_known_values():
    basis = np.eye(5)
    turned = np.cos(0.3) * basis[:, :2] + np.sin(0.3) * basis[:, 2:4]
    mixed = turned @ np.array([[0.6, 0.8], [0.8, -0.6]])
    assert_allclose(ss.d2(basis[:, :2], mixed), 2 * np.sin(0.15))
    assert_allclose(ss.d2inf(basis[:, :2], mixed), np.sin(0.3))
    assert_allclose(ss.d2(basis[:, :2], basis[:, 1:3]), np.sqrt(2))
    assert_allclose(ss.d2(basis[:, :1], basis[:, :1] + 1e-12 * basis[:, 1:2]), 1e-12)


@pytest.mark.parametrize("function", [ss.svd, ss.eigh])
@pytest.mark.parametrize("spread", [0, 1e-6, 1e-4])
def test_a_value_repeated_more_often_than_a_block_is_wide(function, spread):
    repeated = 9 * (1 + spread * np.linspace(1, 0, 25))
    values = np.concatenate([repeated, np.linspace(8, 4, 20), np.linspace(0.1, 0, 2000)])
    result = function(sp.diags_array(values.astype(np.float32)), k=30, rng=0)
    assert_allclose(result.values, values[:30], rtol=2e-4)


@pytest.mark.parametrize("form", ["csr", "csc", "mapped", "store"])
@pytest.mark.parametrize("leaves", [8_000, 300_000])
def test_a_star_in_float32(form, leaves):
    edges = np.column_stack([np.zeros(leaves, int), np.arange(1, leaves + 1)])
    A = ss.read_edgelist(edges)
    if form != "store":
        A = A.map(np.abs) if form == "mapped" else A.to_scipy().asformat(form)
    for result in (ss.eigh(A, 1, which="largest", rng=0), ss.svd(A, 1, rng=0)):
        assert_allclose(result.values, leaves**0.5, rtol=1e-5)


def test_a_heavy_diagonal_does_not_hide_asymmetry():
    diagonal = sp.diags_array(np.r_[30, 25, np.full(200_000, 20)].astype(np.float32)).tolil()
    assert ss.as_operator(diagonal).is_symmetric()
    diagonal[0, 1] = 8
    assert not ss.as_operator(diagonal).is_symmetric()

"""Spectra without a gap, which are solved through a Chebyshev filter."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.polynomial.chebyshev import chebval
from numpy.testing import assert_allclose, assert_array_equal

import streamsvd as ss
from streamsvd import engine
from streamsvd.operators.recurrence import gram_polynomial_product, polynomial_product
from streamsvd.runtime.checkpoint import Checkpoint
from streamsvd.solvers import chebyshev
from streamsvd.solvers.chebyshev import Filter

pytestmark = pytest.mark.filterwarnings("ignore::streamsvd.TieWarning", "error::RuntimeWarning")

EVEN = np.linspace(1, -0.7, 1500)
SPECTRA = {
    "even": EVEN,
    "outliers": np.r_[40, 9, 3, 3, EVEN],
    "negative outliers": np.r_[-30, -2, EVEN],
    "both ends": np.r_[EVEN[:700], -EVEN[:700]],
    "all negative": EVEN - 2,
    "copies": np.r_[np.full(20, 1.2), np.full(3, 1.1), EVEN],
    "tiny": 1e-25 * EVEN,
    "huge": 1e25 * EVEN,
}


def rotated(values, dtype=np.float32):
    """A sparse matrix with these eigenvalues: random pairs of coordinates are turned."""
    order = np.random.default_rng(0).permutation(len(values))
    turns = sp.block_diag([[[0.6, 0.8], [-0.8, 0.6]]] * (len(values) // 2) + [[[1.0]]]).tocsr()
    turns = turns[: len(values), : len(values)]
    matrix = turns @ sp.diags_array(values[order]) @ turns.T
    return sp.csr_array((matrix + matrix.T) / 2, dtype=dtype)


def is_filtered(result):
    return len(result.history) < result.n_passes / 2.5


@pytest.mark.parametrize("k, dtype", [(5, np.float64), (12, np.float32), (40, np.float32)])
@pytest.mark.parametrize("which", ["largest", "magnitude"])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_eigenpairs_and_their_residuals_are_true(spectrum, which, k, dtype):
    exact, matrix = SPECTRA[spectrum], rotated(SPECTRA[spectrum], dtype)
    result = ss.eigh(matrix, k, which=which, rng=0)
    values, vectors = (np.asarray(part, float) for part in result)
    size, eps = (np.abs if which == "magnitude" else np.asarray), np.finfo(dtype).eps
    tol, floor = engine.default_tolerance(matrix.dtype), 100 * eps * abs(exact).max()
    assert result.converged
    assert_allclose(size(values), np.sort(size(exact))[::-1][:k], rtol=tol, atol=floor)
    assert_allclose(vectors.T @ vectors, np.eye(k), atol=100 * eps)
    assert (np.linalg.norm(matrix @ vectors - vectors * values, axis=0) <= result.residuals).all()
    assert (result.residuals <= np.maximum(tol * abs(values), floor) * 1.001).all()
    assert is_filtered(result) or spectrum not in ("even", "tiny", "huge")


def test_singular_triplets_of_a_scaled_rectangle():
    matrix = sp.random_array((900, 600), density=0.02, rng=0, dtype=np.float32, format="csr")
    matrix.data -= 0.5
    rows, columns = (np.linspace(0.9, 1, size) for size in matrix.shape)
    result = ss.svd(ss.as_operator(matrix).scale(rows, columns), 6, rng=0)
    dense, (U, s, Vt) = rows[:, None] * matrix.toarray() * columns, result
    assert is_filtered(result)
    assert_allclose(s, np.linalg.svd(dense, compute_uv=False)[:6], rtol=1e-5)
    assert (np.linalg.norm(dense.T @ U - Vt.T * s, axis=0) <= result.residuals).all()


@pytest.mark.parametrize(
    "form, width",
    [
        ("csr", 16),
        ("csr", 32),
        ("csc", 5),
        ("scaled", 5),
        ("negated", 16),
        ("sum", 32),
        ("gram", 5),
    ],
)
def test_the_recurrence_gives_the_polynomial(form, width, cramped):
    rng = np.random.default_rng(0)
    half = sp.random_array((300, 300), density=0.05, rng=rng, dtype=np.float32)
    factors = rng.uniform(0.5, 1, 300) * (np.arange(300) % 7 > 0)  # some rows become empty
    A = ss.as_operator((half + half.T).asformat("csc" if form == "csc" else "csr") / 9)
    A = {"scaled": A.scale(factors, factors), "negated": -A.scale(factors, factors)}.get(form, A)
    A = {"sum": A.add_diagonal(factors / 9), "gram": A.scale(factors, factors[::-1])}.get(form, A)
    dense, X = A @ np.eye(300), rng.normal(size=(300, width)).astype(np.float32)
    values, vectors = np.linalg.eigh(dense.T @ dense if form == "gram" else dense)
    expected = vectors * chebval((values - 0.1) / 0.8, [0] * 5 + [1]) @ vectors.T @ X
    product = gram_polynomial_product if form == "gram" else polynomial_product
    for workspace in 1 << 30, 40_000:
        with cramped(workspace), engine.job("test"):
            found = product(A.source, engine.as_panel(X), Filter(-0.7, 0.9, 5).recurrence())
            assert_allclose(found.read(0, 300), expected, atol=1e-4)


@pytest.mark.parametrize("form", ["csr", "csc", "wide", "scaled", "unweighted"])
def test_csr_copies_of_both_sides_give_the_singular_triplets(form, cramped):
    rng = np.random.default_rng(0)
    matrix = sp.random_array((700, 333), density=0.08, rng=rng, dtype=np.float32).tocsr()
    changed = {"csc": matrix.tocsc(), "wide": matrix.T.tocsr(), "unweighted": matrix.sign()}
    matrix = changed.get(form, matrix)
    with cramped(1 << 30), engine.job("test") as running:
        A, dense = ss.as_operator(matrix), matrix.toarray().astype(float)
        if form == "scaled":
            left, right = rng.uniform(0.5, 1, 700), rng.uniform(0.5, 1, 333)
            A, dense = A.scale(left, right), left[:, None] * dense * right
        U, s, Vt = found = ss.svd(A, 5, rng=0)
        assert len(running.copies) == 2
    assert_allclose(s, np.linalg.svd(dense, compute_uv=False)[:5], rtol=1e-5)
    assert (np.linalg.norm(dense.T @ U - Vt.T * s, axis=0) <= found.residuals).all()


def test_a_memory_limit_and_workers_give_the_same_answer(cramped, client):
    matrix = rotated(np.r_[9, 3, EVEN[::5]])
    expected = ss.eigh(matrix, 4, which="largest", tol=1e-3, rng=0)
    assert len(expected.history) < expected.n_passes / 2
    for setting in (lambda: cramped(40_000), client.as_current):
        with setting():
            found = ss.eigh(matrix, 4, which="largest", tol=1e-3, rng=0)
            assert_allclose(np.asarray(found.eigenvectors), expected.eigenvectors, atol=1e-3)


def test_a_filtered_solve_with_locked_pairs_resumes_after_any_step(tmp_path, monkeypatch):
    matrix, save, locked = rotated(SPECTRA["outliers"]), Checkpoint.save, []
    expected = ss.eigh(matrix, 6, which="largest", rng=0)

    def save_then_stop(self, state):
        save(self, state)
        if state:
            locked.append(state["facts"]["locked"])
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_then_stop)
    with ss.config(checkpoint=tmp_path):
        for _ in range(100):
            try:
                resumed = ss.eigh(matrix, 6, which="largest", rng=0)
                break
            except KeyboardInterrupt:
                pass
    assert max(locked) > 0
    assert_array_equal(resumed.eigenvectors, expected.eigenvectors)


def test_a_resumed_laplacian_is_still_symmetric_and_gives_the_same_bits(tmp_path, monkeypatch):
    path = sp.eye_array(60, k=1, dtype=np.float32)
    half = sp.kronsum(path, path).tocsr()
    matrix, save = -sp.csgraph.laplacian(half + half.T).tocsr(), Checkpoint.save
    A = ss.as_operator(matrix)
    first, again = (ss.eigh(A, 6, which="largest", rng=0) for _ in range(2))

    def stop_once_filtered(self, state):
        save(self, state)
        if state and state["stage"].startswith("filtered"):
            raise KeyboardInterrupt

    with ss.config(checkpoint=tmp_path):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Checkpoint, "save", stop_once_filtered)
            ss.eigh(matrix, 6, which="largest", rng=0)
        resumed = ss.eigh(matrix, 6, which="largest", rng=0)
    assert_array_equal(again.eigenvectors, first.eigenvectors)
    assert_array_equal(resumed.eigenvectors, first.eigenvectors)


@pytest.mark.parametrize("most", [12, 40, 90])
def test_the_passes_allowed_are_never_exceeded(most):
    matrix = rotated(EVEN)
    with pytest.warns(ss.ConvergenceWarning):
        result = ss.eigh(matrix, 6, which="largest", max_passes=most, rng=0)
    values, vectors = result
    assert result.n_passes <= most
    assert (np.linalg.norm(matrix @ vectors - vectors * values, axis=0) <= result.residuals).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("outlier", [-300, -3000])
def test_a_large_value_that_is_not_wanted_does_not_use_up_the_passes(outlier, dtype):
    exact = np.r_[EVEN[::6], outlier]
    result = ss.eigh(rotated(exact, dtype), 3, which="largest", rng=0)
    assert result.converged
    assert (abs(result.values - exact[:3]) <= result.residuals).all()


def test_a_tight_cluster_need_not_be_told_apart():
    exact = -(0.9 ** np.arange(900.0))[::-1] - 1e-3
    result = ss.eigh(rotated(exact), 20, which="largest", rng=0)
    assert result.converged
    assert (abs(result.values - exact[:20]) <= result.residuals).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_value_of_zero_is_judged_by_the_norm_of_the_matrix(dtype):
    exact = -np.linspace(0, 1, 200)
    matrix = rotated(exact, dtype)
    result = ss.eigh(matrix, 1, which="largest", rng=0)
    values, vectors = (np.asarray(part, float) for part in result)
    assert is_filtered(result)
    assert result.converged
    assert (np.linalg.norm(matrix @ vectors - vectors * values, axis=0) <= result.residuals).all()


def test_two_filters_do_not_take_turns_on_a_hypercube():
    corners = np.arange(1024).repeat(10)
    cube = sp.csr_array((np.ones(10240), (corners, corners ^ np.tile(1 << np.arange(10), 1024))))
    result = ss.eigh(cube, 40, tol=1e-12, max_passes=2000, rng=6)
    assert result.converged
    assert_allclose(abs(result.values), np.repeat([10, 8, 6], [2, 20, 18]), rtol=1e-11)


def test_a_limit_that_plain_steps_meet_is_not_spent_on_a_filter():
    exact = np.r_[EVEN[::6], -100]
    matrix, solver = rotated(exact), ss.BlockKrylov(8)
    plain = ss.eigh(matrix.toarray(), 3, which="largest", solver=solver, rng=0)
    assert ss.eigh(matrix, 3, which="largest", max_passes=2 * plain.n_passes, rng=0).converged


def test_a_filter_that_loses_the_small_values_to_rounding_is_given_up(monkeypatch):
    monkeypatch.setattr(chebyshev.Outlook, "_room", lambda *_: 1e9)
    exact = np.r_[3, 2, EVEN[::3]]
    result = ss.eigh(rotated(exact), 6, which="largest", rng=0)
    assert result.converged
    assert_allclose(result.values, exact[:6], rtol=1e-5)


def test_dear_passes_are_not_spent_on_a_filter():
    sparse = rotated(EVEN[::4])
    cheap, dear = (ss.eigh(A, 6, which="largest", rng=0) for A in (sparse, sparse.toarray()))
    assert len(cheap.history) < len(dear.history) == dear.n_passes < cheap.n_passes

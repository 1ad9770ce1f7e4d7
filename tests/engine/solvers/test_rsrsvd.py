"""Algorithm 1 against its direct definition, and the reads that each solver makes."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import streamsvd as ss
from streamsvd.panels.algebra import draw_seed, gaussian
from streamsvd.storage.arrays import ChunkedArray


def direct(power_of_A, k, count, width, rng):
    columns = power_of_A.shape[1]
    sketches = gaussian(columns, count * width, float, draw_seed(rng)).read(0, columns)
    factors = [
        np.linalg.svd(power_of_A @ G, full_matrices=False) for G in np.hsplit(sketches, count)
    ]
    scores = np.log([s[k - 1] for _, s, _ in factors])
    return scores, factors[scores.argmax()][0][:, :k]


def noisy_low_rank(n_rows, n_cols):
    rng = np.random.default_rng(0)
    return rng.normal(size=(n_rows, 3)) @ rng.normal(size=(3, n_cols)) + rng.normal(
        size=(n_rows, n_cols)
    )


@pytest.mark.parametrize("power", [1, 2, 3, 4])
def test_symmetric_form_picks_the_same_sketch(power):
    A = noisy_low_rank(200, 200)
    A += A.T
    result = ss.eigh(A, k=3, solver=ss.RsRSVD(power, n_sketches=7, width=6), rng=power)
    scores, U = direct(np.linalg.matrix_power(A, power), 3, 7, 6, power)
    assert result.details["sketch"] == scores.argmax()
    assert_allclose(result.details["scores"], scores, rtol=1e-11)
    assert ss.d2(result.eigenvectors, U) < 1e-10
    assert_allclose(np.sort(result.eigenvalues), np.linalg.eigvalsh(U.T @ A @ U))
    assert result.n_passes == power + 1


@pytest.mark.parametrize("power", [0, 1, 2])
def test_rectangular_form_picks_the_same_sketch(power):
    A = noisy_low_rank(150, 220)
    result = ss.svd(A, k=3, solver=ss.RsRSVD(power, n_sketches=5, width=6), rng=power)
    scores, U = direct(np.linalg.matrix_power(A @ A.T, power) @ A, 3, 5, 6, power)
    assert result.details["sketch"] == scores.argmax()
    assert_allclose(result.U * result.s @ result.Vt, U @ U.T @ A, atol=1e-9)
    assert (result.n_passes, result.residuals, result.converged) == (2 * power + 2, None, None)


@pytest.mark.parametrize(("condition", "power"), [(1e2, 8), (1e4, 6), (1e6, 40)])
def test_high_powers_keep_the_small_directions(condition, power):
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(150, 150)))[0]
    values = np.concatenate([np.geomspace(condition, 1, 4), np.linspace(0.1, 0, 146)])
    solver = ss.RsRSVD(power, n_sketches=2, width=6)
    vectors = ss.eigh(basis * values @ basis.T, k=4, solver=solver, rng=0).eigenvectors
    assert ss.d2(vectors, basis[:, :4]) < max(30 * 0.1**power, 1e-8)


@pytest.mark.parametrize("function", [ss.eigh, ss.svd])
def test_a_chosen_power_equals_that_fixed_power(function):
    A = noisy_low_rank(200, 200)
    chosen = function(A + A.T, k=6, solver=ss.RsRSVD(), tol=1e-5, rng=0)
    fixed = function(A + A.T, k=6, solver=ss.RsRSVD(chosen.details["power"]), rng=0)
    assert chosen.converged
    assert chosen.n_passes == fixed.n_passes + (function is ss.svd)
    assert_allclose(chosen.to_frame(), fixed.to_frame(), atol=1e-10)


@pytest.mark.parametrize(
    ("function", "solver", "directed", "passes"),
    [
        (ss.eigh, ss.RsRSVD(power=3, n_sketches=4), False, 4),
        (ss.svd, ss.RsRSVD(power=2, n_sketches=4), True, 6),
        (ss.eigh, None, False, None),
        (ss.svd, None, True, None),
    ],
)
def test_passes_are_the_reads_of_the_store(
    tmp_path, monkeypatch, function, solver, directed, passes
):
    np.savetxt(tmp_path / "edges.txt", ss.datasets.BlockModel(400, 6000, 3).edges(), "%d")
    A = ss.read_edgelist(tmp_path / "edges.txt", directed=directed)
    reads, chunk = [], ChunkedArray.chunk
    monkeypatch.setattr(
        ChunkedArray, "chunk", lambda self, index: reads.append(self.location) or chunk(self, index)
    )
    monkeypatch.setattr("streamsvd.operators.compressed_rows._MOST_ENTRIES", 0)  # as if too large
    result = function(A, k=3, solver=solver, rng=0)
    assert sum(str(read).endswith("entries") for read in reads) == result.n_passes
    assert passes in (None, result.n_passes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda A: ss.svd(A, k=0), "from 1 to 200"),
        (lambda A: ss.svd(A, k=201), "from 1 to 200"),
        (lambda A: ss.svd(A, k=2.0), "k must be"),
        (lambda A: ss.svd(A, k=2, tol=-1), "tol must be"),
        (lambda A: ss.svd(A, k=2, solver="rs-rsvd"), "solver must be"),
        (lambda A: ss.svd(A, k=5, solver=ss.RsRSVD(width=4)), "width must be"),
        (lambda A: ss.eigh(A, k=2), "symmetric"),
        (lambda A: ss.eigh(A[:20, :20], k=2), "symmetric"),
        (lambda A: ss.eigh(A[:50], k=2), "symmetric"),
        (lambda A: ss.eigh(A, k=1, solver=ss.RsRSVD(2, 1, 1)), "symmetric"),
        (lambda A: ss.eigh(A + A.T, k=2, which="smallest"), "which must be"),
        (lambda A: ss.eigh(A + A.T, k=2, which="largest", solver=ss.RsRSVD()), "BlockKrylov"),
        (lambda A: ss.svd(np.where(A > 5, np.nan, A), k=2), "NaN"),
        (lambda A: ss.eigh(np.where(A + A.T > 5, np.inf, A + A.T), k=2), "infinit"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(ss.InputError, match=message):
        call(noisy_low_rank(200, 200))


def test_one_missing_mirror_entry_is_not_symmetric():
    upper = sp.random_array((3000, 3000), density=0.01, rng=0, dtype=np.float32)
    lopsided = (upper + upper.T).tolil()
    lopsided[0, 1] += 1
    with pytest.raises(ss.InputError, match="symmetric"):
        ss.eigh(lopsided, k=2, rng=0)


@pytest.mark.parametrize("solver", [None, ss.RsRSVD(n_sketches=1)])
def test_running_out_of_passes_warns(solver):
    with pytest.warns(ss.ConvergenceWarning, match="max_passes"):
        result = ss.svd(noisy_low_rank(300, 300), k=8, solver=solver, max_passes=4, rng=0)
    assert result.converged is False


def test_a_tie_at_the_cut_warns():
    with pytest.warns(ss.TieWarning):
        ss.eigh(np.diag([5.0, 2, 2, *np.linspace(1, 0, 200)]), k=2, rng=0)

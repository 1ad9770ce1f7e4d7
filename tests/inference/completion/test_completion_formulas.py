"""The streamed formulas of completion against their dense forms."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import streamsvd as ss
from streamsvd.inference import MatrixCompletion
from streamsvd.inference.completion.posterior import Prior, starting, update
from streamsvd.inference.completion.survey import survey
from streamsvd.inference.lowrank.moments import pack, unpack
from streamsvd.inference.lowrank.observed import Observed, Split
from streamsvd.inference.lowrank.regressions import Equations, solve
from streamsvd.panels.arrays import load
from streamsvd.storage.arrays import MemoryArray

Z95 = 1.959963984540054


def as_sparse(X):
    rows, columns = np.nonzero(~np.isnan(X))
    return sp.csr_array((X[rows, columns], (rows, columns)), X.shape)


def positive_definite(rng, *shape):
    root = rng.normal(size=(*shape, shape[-1] + 2))
    return root @ np.swapaxes(root, -1, -2) / shape[-1]


def every_variance(model, shape):
    lower, upper = model.predict_interval(*np.indices(shape), kind="mean")
    return ((upper - lower) / 2 / Z95) ** 2


def symmetric_data(rng, n, rate):
    X = rng.normal(size=(n, 3))
    T = X * [1, 1, -1] @ X.T
    noisy = np.where(rng.random((n, n)) < rate, T + rng.normal(size=(n, n)), np.nan)
    return T, np.where(np.tri(n, dtype=bool), noisy, noisy.T)


@pytest.mark.parametrize("size", [1, 2, 7, 8, 9, 33])
def test_row_regressions_match_lapack(size):
    rng = np.random.default_rng(size)
    F, y = rng.normal(size=(6, 5, size)), rng.normal(size=(6, 5))
    H, h = F.swapaxes(1, 2) @ F, np.einsum("ija,ij->ia", F, y)
    noise, precision = rng.uniform(0.1, 2, 6), positive_definite(rng, size)
    centres = rng.normal(size=(6, size))

    equations = Equations(np.ascontiguousarray(pack(H)), h, (y**2).sum(axis=1), None)
    means, covariances, misfits = solve(equations, noise, precision, centres)

    C = np.linalg.inv(H / noise[:, None, None] + precision)
    expected = np.einsum("iab,ib->ia", C, h / noise[:, None] + centres @ precision)
    residuals = y - np.einsum("ija,ia->ij", F, expected)
    assert_allclose(unpack(covariances), C, atol=1e-10)
    assert_allclose(means, expected, atol=1e-10)
    assert_allclose(misfits, (residuals**2).sum(axis=1) + (H * C).sum(axis=(1, 2)))


# A noise of 0.3 is summed in float32, and one of 1e-4 in float64.
@pytest.mark.parametrize(("noise", "tolerance"), [(0.3, 1e-4), (1e-4, 1e-9)])
@pytest.mark.parametrize("form", [as_sparse, np.asarray])
def test_half_sweep_matches_its_dense_form(noise, tolerance, form, cramped):
    rng, k = np.random.default_rng(0), 3
    X = np.where(rng.random((150, 140)) < 0.2, rng.normal(size=(150, 140)), np.nan)
    Y, D = rng.normal(size=(140, k + 1)), positive_definite(rng, 140, k + 1)
    row_ratios, column_ratios = rng.uniform(0.5, 2, 150), rng.uniform(0.5, 2, 140)
    prior = Prior(rng.normal(size=(2, k + 1)), positive_definite(rng, k + 1), (20, 35))

    with cramped():
        A = ss.as_operator(form(X))
        facts = survey(A)
        rows = starting(facts.rows, None, np.ones(k + 1), noise)
        rows = replace(rows, prior=prior, ratios=MemoryArray(row_ratios))
        columns = starting(facts.columns, MemoryArray(Y), np.ones(k + 1), noise)
        packed = MemoryArray(np.ascontiguousarray(pack(D)))
        columns = replace(columns, covariances=packed, ratios=MemoryArray(column_ratios))
        found = update(Observed(A), rows, columns)
        means, covariances = load(found.means), unpack(load(found.covariances))

    misfit, precision = 0, np.linalg.inv(prior.covariance)
    for i, row in enumerate(X):
        (seen,) = np.nonzero(~np.isnan(row))
        w, targets = 1 / column_ratios[seen], row[seen] - Y[seen, k]
        f = np.column_stack([Y[seen, :k], np.ones(len(seen))])
        H, h = f.T * w @ f, f.T * w @ targets
        H[:k, :k] += np.tensordot(w, D[seen, :k, :k], 1)
        h[:k] -= w @ D[seen, :k, k]
        centre = prior.trend[0] + prior.trend[1] * np.log(np.clip(len(seen), 20, 35) / 20)
        C = np.linalg.inv(H / noise / row_ratios[i] + precision)
        mean = C @ (h / noise / row_ratios[i] + precision @ centre)
        assert_allclose(means[i], mean, atol=tolerance)
        assert_allclose(covariances[i], C, atol=tolerance * noise)
        t = np.append(mean[:k], 1)
        v = np.sum(f @ C * f, 1) + D[seen] @ t @ t + np.sum(C[:k, :k] * D[seen, :k, :k], (1, 2))
        misfit += w @ ((targets - f @ mean) ** 2 + v)
    assert found.noise == pytest.approx(misfit / facts.n_observed, rel=tolerance)


def test_variance_is_that_of_a_product_of_independent_posteriors():
    rng = np.random.default_rng(0)
    T = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30))
    X = np.where(rng.random(T.shape) < 0.3, rng.normal(T, 0.5), np.nan)
    fitted = MatrixCompletion(2, random_state=0).fit(X)
    x, y = (
        rng.multivariate_normal(
            side.take("means", at)[0], unpack(side.take("covariances", at))[0], 200_000
        )
        for side, at in [
            (fitted._model.rows, np.array([3])),
            (fitted._model.columns, np.array([-1])),
        ]
    )
    draws = fitted._model.scale * (np.sum(x[:, :2] * y[:, :2], axis=1) + x[:, 2] + y[:, 2])
    lower, upper = fitted.predict_interval(3, "unseen", kind="mean")
    assert (upper - lower) / 2 / Z95 == pytest.approx(draws.std(), rel=0.01)


@pytest.mark.parametrize("solver", [None, ss.RsRSVD(power=8, n_sketches=2, width=6)])
def test_symmetric_one_shot_is_algorithm_3(solver):
    _, X = symmetric_data(np.random.default_rng(0), 130, 0.6)
    options = {"sampling_rate": 0.6, "validation_fraction": 0, "solver": solver}
    model = MatrixCompletion(3, method="one-shot", random_state=0, **options).fit(as_sparse(X))

    A = np.nan_to_num(X) / 0.6
    values, vectors = np.linalg.eigh(A)
    U = vectors[:, np.argsort(-np.abs(values))[:3]]
    z = U @ U.T
    estimate = (z @ A + A @ z) / 2
    e2, leverage = (estimate - A) ** 2, np.diag(z)
    first = e2 @ z**2 - e2 * leverage**2  # the sum over l != j
    published = first + first.T + e2 * np.add.outer(leverage, leverage) ** 2  # (2.27)
    # Queries drop the one term that needs the entry itself, and double the diagonal.
    expected = (published - 2 * e2 * np.outer(leverage, leverage)) * (1 + np.eye(130))

    tolerance = 1e-6 if solver is None else 0.03
    assert model.symmetric_
    assert_allclose(model.predict(*np.indices(X.shape)), estimate, atol=tolerance)
    assert_allclose(every_variance(model, X.shape), expected, rtol=3 * tolerance)


def test_rectangular_one_shot_matches_its_dense_form():
    rng = np.random.default_rng(1)
    T = rng.normal(size=(90, 2)) @ rng.normal(size=(2, 60))
    X = np.where(rng.random(T.shape) < 0.6, rng.normal(T), np.nan)
    model = MatrixCompletion(method="one-shot", random_state=0).fit(X)

    A = np.nan_to_num(X) / np.mean(~np.isnan(X))
    U, s, Vt = np.linalg.svd(A)
    U, V = U[:, :2], Vt[:2].T
    e2 = (U * s[:2] @ V.T - A) ** 2
    assert model.rank_ == 2
    assert_allclose(model.predict(*np.indices(X.shape)), U * s[:2] @ V.T, atol=1e-8)
    assert_allclose(every_variance(model, X.shape), e2 @ (V @ V.T) ** 2 + (U @ U.T) ** 2 @ e2)


def test_one_shot_intervals_cover_as_in_the_thesis_design():
    rng = np.random.default_rng(2)
    T, X = symmetric_data(rng, 1000, 0.3)
    model = MatrixCompletion(3, method="one-shot", random_state=0).fit(as_sparse(X))
    (i, j), diagonal = rng.integers(1000, size=(2, 20_000)), np.arange(1000)

    def coverage(i, j, truth, kind):
        lower, upper = model.predict_interval(i, j, kind=kind)
        return np.mean((lower <= truth) & (truth <= upper))

    assert np.std(model.predict(i, j) - T[i, j]) == pytest.approx(0.301, abs=0.02)
    assert coverage(i, j, T[i, j], "mean") == pytest.approx(0.944, abs=0.015)
    assert coverage(diagonal, diagonal, np.diag(T), "mean") == pytest.approx(0.94, abs=0.03)
    assert coverage(i, j, rng.normal(T[i, j]), "rating") == pytest.approx(0.95, abs=0.01)


@pytest.mark.parametrize("form", [as_sparse, np.asarray])
def test_a_split_depends_only_on_positions(form, cramped):
    rng = np.random.default_rng(0)
    X = np.where(rng.random((300, 200)) < 0.3, rng.uniform(1, 2, (300, 200)), np.nan)
    held = Observed(ss.as_operator(X), split=Split(7, high=0.2)) @ np.eye(200)
    with cramped(400_000):
        rest = Observed(ss.as_operator(form(X)), split=Split(7, low=0.2)).T @ np.eye(300)
    assert_allclose(held + rest.T, np.nan_to_num(X))
    assert np.count_nonzero(held) / np.count_nonzero(~np.isnan(X)) == pytest.approx(0.2, abs=0.01)

"""Completion of tables whose columns are in different units."""

from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

import streamsvd as ss
from streamsvd.inference import MatrixCompletion

FIXTURES = Path(__file__).parents[2] / "fixtures"


def table(shape, seed=0):
    """Standardised values, the same with gaps, and each column's shift and unit."""
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(shape[0], 3)) @ rng.normal(size=(3, shape[1])) + rng.normal(0, 0.6, shape)
    Z /= Z.std(axis=0)
    gaps = rng.random(shape) < 0.1
    gaps[rng.random(shape[0]) < 0.7, : shape[1] // 3] = True
    units = 10 ** rng.uniform(-6, 12, shape[1])
    return Z, np.where(gaps, np.nan, Z), units * rng.normal(0, 50, shape[1]), units


def fit(X, **options):
    return MatrixCompletion(random_state=0, **options).fit(X)


def everything(model):
    return model.predict(*np.indices(model.shape_), allow_unseen=True)


def as_sparse(X):
    rows, columns = np.nonzero(~np.isnan(X))
    return sp.csr_array((X[rows, columns], (rows, columns)), X.shape)


def error(estimates, truth, where):
    return np.sqrt(np.mean(((estimates - truth) / np.nanstd(truth, axis=0))[where] ** 2))


@pytest.mark.parametrize("shape", [(600, 6), (400, 15), (150, 120)])
def test_block_gaps_are_filled_as_well_as_the_true_covariance_allows(shape):
    Z, G, shifts, units = table(shape)
    model, gaps = fit(G * units + shifts), np.isnan(G)
    rng = np.random.default_rng(0)
    rng.normal(size=(shape[0], 3))
    loadings = rng.normal(size=(3, shape[1]))
    covariance = loadings.T @ loadings + 0.36 * np.eye(shape[1])
    covariance /= np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))
    best = np.array(
        [
            covariance[:, seen] @ np.linalg.solve(covariance[np.ix_(seen, seen)], row[seen])
            for row, seen in zip(Z, ~gaps, strict=True)
        ]
    )
    X = Z * units + shifts
    assert model.standardized_ and model.validation_.standardized
    assert error(everything(model), X, gaps) < 1.08 * error(best, Z, gaps)
    lower, upper = model.predict_interval(*np.nonzero(gaps), level=0.9, allow_unseen=True)
    assert np.mean((lower <= X[gaps]) & (X[gaps] <= upper)) == pytest.approx(0.9, abs=0.05)
    assert model.validation_.rmse < 0.8 < model.validation_.baseline_rmse < 1.2
    assert_allclose(model.row_factors_ @ model.col_factors_.T, everything(model), rtol=1e-9)


@pytest.mark.parametrize("rank", ["auto", 3])
def test_units_form_memory_and_workers_do_not_matter(rank, cramped, client):
    _, G, shifts, units = table((200, 8))
    options = {"rank": rank, "tol": 0.05}
    expected = everything(fit(G, standardize=True, **options))
    for place, form in (cramped, np.asarray), (cramped, as_sparse), (client.as_current, np.asarray):
        with place():
            found = everything(fit(form(G * units + shifts), **options))
        assert_allclose((found - shifts) / units, expected, atol=0.02)


def test_one_column_in_other_units_is_enough():
    Z, G, *_ = table((150, 120))
    for factor in 1e-4, 1e4:
        units = np.where(np.arange(120) == 100, factor, 1)
        found = everything(fit(G * units)) / units
        assert error(found, Z, np.isnan(G) & (units != 1)) < 0.8


def test_a_narrow_table_gets_the_conditional_normal_of_its_own_covariance():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 5)) @ rng.normal(size=(5, 5)) * [1, 10, 1e3, 1e6, 1e-3]
    G = X.copy()
    G[2000:, :2] = np.nan
    # With these gaps, the likelihood is highest at the regression on the complete rows.
    design = np.column_stack([np.ones(3000), X[:, 2:] / X[:, 2:].std(axis=0)])
    slopes, squares, *_ = np.linalg.lstsq(design[:2000], X[:2000, :2])
    model, cells = fit(G), (np.arange(2000, 3000)[:, None], [0, 1])
    spreads, (lower, upper) = np.sqrt(squares / 2000), model.predict_interval(*cells, level=0.6827)
    assert model.rank_ == 5
    assert_allclose(model.predict(*cells) / spreads, design[2000:] @ slopes / spreads, atol=0.1)
    assert_allclose((upper - lower) / 2 / spreads, 1, atol=0.03)


def test_columns_that_nothing_links_are_reported_and_not_related():
    Z = table((400, 8))[0]
    Z[:200, :4] = Z[200:, 4:] = np.nan
    with pytest.warns(UserWarning, match="0 and 4, are never observed together"):
        found = everything(fit(Z))
    assert_allclose(found[:200, :4] - np.nanmean(Z[:, :4], axis=0), 0, atol=0.03)


def test_a_few_ratings_of_low_rank_keep_their_factors():
    rng = np.random.default_rng(0)
    T = 3 + rng.normal(size=(500, 2)) @ rng.normal(0, 0.5, (2, 20))
    model = fit(np.where(rng.random(T.shape) < 0.4, rng.normal(T, 0.5), np.nan))
    assert (model.rank_, model.standardized_) == (2, False)


def test_a_matrix_with_little_noise_keeps_one_scale():
    rng = np.random.default_rng(0)
    T = np.outer(rng.normal(size=300), rng.normal(size=200))
    assert not fit(np.where(rng.random(T.shape) < 0.3, rng.normal(T, 0.01), np.nan)).standardized_


def test_each_column_keeps_to_its_own_range_and_nothing_is_invented():
    Z, G, *_ = table((300, 9))
    G[:, 3], G[:, 4] = np.exp(2 * G[:, 3]) * 1e9, np.clip(np.round(3 + 2 * G[:, 4]), 1, 5)
    G[:, 5], G[:, 6], G[1:, 7], G[0, 7] = G[:, 5] * 0 + 0.1, np.nan, np.nan, 12
    with pytest.warns(UserWarning, match="1 column"):
        model = fit(G)
    found, (lower, upper) = everything(model), model.predict_interval(9, [5, 7])
    assert found[:, 3].min() >= 0 and 1 <= found[:, 4].min() < found[:, 4].max() <= 5
    assert (model.bounds_[0][4], model.bounds_[1][4]) == (1, 5)
    assert_allclose([*found[:, 5], lower[0], upper[0]], 0.1)
    assert (lower[1], found[9, 7], upper[1]) == (-np.inf, 12, np.inf)
    assert error(found, Z, np.isnan(G) & (np.arange(9) < 3)) < 0.95
    for column in 6, "unseen":
        with pytest.warns(UserWarning, match="units are unknown"):
            assert np.isnan([model.predict(0, column), *model.predict_interval(0, column)]).all()


@pytest.mark.parametrize("rank", ["auto", 3])
def test_new_rows_fold_in_with_their_units(rank, tmp_path):
    _, G, shifts, units = table((300, 7))
    X = G * units + shifts
    fit(X, rank=rank).save(tmp_path / "model.zarr")
    model, (rows, columns) = MatrixCompletion.load(tmp_path / "model.zarr"), np.indices((20, 7))
    found = everything(model.fold_in(300 + rows, columns, X[:20]))
    assert_allclose(found[300:] / units, found[:20] / units, atol=0.1)


def test_a_model_of_version_2_still_loads():
    model = MatrixCompletion.load(FIXTURES / "completion-v2.zarr")
    expected = pd.read_csv(FIXTURES / "completion-v2.csv")
    table = model.recommend(expected.row.unique(), 2)
    table["lower"], table["upper"] = model.predict_interval(table.row, table.column)
    assert model.standardized_
    pd.testing.assert_frame_equal(table, expected, check_dtype=False)


def test_the_rank_does_not_depend_on_the_memory_limit(cramped):
    rng = np.random.default_rng(0)
    T = rng.normal(size=(120, 18)) @ rng.normal(size=(18, 110))
    X = as_sparse(np.where(rng.random(T.shape) < 0.7, rng.normal(T, 0.3), np.nan))
    with cramped(1_000_000):
        assert fit(X).rank_ == 18


def test_wide_column_data_is_held_in_windows_narrower_than_a_tile():
    rng = np.random.default_rng(0)
    columns, rows = np.tile(np.arange(66_000), 2), rng.permutation(132_000) % 40
    X = sp.csr_array((rng.normal(size=132_000), (rows, columns)))
    options = {"rank": 30, "max_iter": 1, "validation_fraction": 0, "standardize": False}
    # One tile's terms take 150 MB.
    with dask.config.set({"streamsvd.workspace": 90_000_000}), pytest.warns(ss.ConvergenceWarning):
        assert fit(X, **options).rank_ == 30


@pytest.mark.parametrize("name", ["un98/un98.csv", "gapminder/gapminder.csv.gz"])
@pytest.mark.filterwarnings("ignore")
def test_public_tables_against_iterative_imputer(data_dir, name):
    frame = pd.read_csv(data_dir / name)
    X = frame.select_dtypes("number").to_numpy(float)
    hidden = (np.random.default_rng(5).random(X.shape) < 0.1) & ~np.isnan(X)
    G = np.where(hidden, np.nan, X)
    peer = error(IterativeImputer(random_state=0).fit_transform(G), X, hidden)
    assert error(everything(fit(G)), X, hidden) < 1.05 * peer

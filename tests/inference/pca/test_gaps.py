"""PCA when features go missing together, against plain EM, dense formulas and the full data."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn import datasets, decomposition

import streamsvd as ss
from bench.gaps import (
    agreement_with_em,
    cosines,
    hidden_error,
    iterative_imputer,
    plain_em,
    public_table,
)
from bench.thesis.pca_sweeps import BASE, draw
from streamsvd.inference import PCA
from streamsvd.inference.pca import fitting, narrow

NARROW_AND_WIDE = pytest.mark.parametrize("shape", [(600, 24), (200, 240)])


def with_blocks(shape, seed=0, noise=0.5):
    """Data of rank 3, and a copy whose first third is blank where the last feature is high."""
    rng, (n, d) = np.random.default_rng(seed), shape
    X = rng.normal(rng.normal(size=(n, 3)) * [3, 2, 1] @ rng.normal(size=(3, d)), noise) + 5
    gappy = np.where(rng.random(shape) < 0.05, np.nan, X)
    gappy[X[:, -1] > np.quantile(X[:, -1], 0.3), : d // 3] = np.nan
    gappy[:, -1] = X[:, -1]
    return X, gappy


def as_sparse(X):
    rows, columns = np.nonzero(~np.isnan(X))
    return sp.csr_array((X[rows, columns], (rows, columns)), X.shape)


def implied_covariance(fitted):
    return fitted.components_.T * fitted.eigenvalues_ @ fitted.components_


@NARROW_AND_WIDE
@pytest.mark.parametrize("form", [np.asarray, as_sparse])
def test_block_gaps_give_the_components_of_the_full_data(shape, form):
    X, gappy = with_blocks(shape)
    gappy[:5, -2] = X[:5, -2] = 0  # a stored zero is no gap
    ours, full = PCA(3, absent="missing").fit(form(gappy)), decomposition.PCA(3).fit(X)
    assert cosines(ours.components_, full.components_).min() > 0.99
    assert_allclose(ours.explained_variance_ratio_, full.explained_variance_ratio_, rtol=0.05)
    assert_allclose(ours.mean_, X.mean(axis=0), atol=0.4)  # the observed means are out by 4
    filled = ours.impute(gappy)
    assert np.std((filled - X)[np.isnan(gappy)]) < 0.6
    expected = (filled - ours.mean_) @ ours.components_.T
    assert_allclose(ours.transform(form(gappy)), expected, atol=1e-8)


@NARROW_AND_WIDE
@pytest.mark.parametrize("standardize", [False, True])
def test_shares_add_up_and_do_not_depend_on_the_number_of_components(shape, standardize):
    gappy = with_blocks(shape)[1]
    every, two = (PCA(k, standardize=standardize).fit(gappy) for k in (None, 2))
    assert_allclose(two.explained_variance_ratio_, every.explained_variance_ratio_[:2], rtol=1e-6)
    assert_allclose(two.impute(gappy), every.impute(gappy), atol=1e-9)
    assert 0.99 < every.explained_variance_ratio_.sum() < 1 + 1e-9
    assert every.eigenvalues_.min() > 0
    if standardize:
        assert_allclose(np.diag(implied_covariance(every)), 1, atol=0.02)


@NARROW_AND_WIDE
def test_one_gap_changes_next_to_nothing(shape):
    X = with_blocks(shape)[0]
    full = decomposition.PCA(20, svd_solver="full").fit(X)
    X[3, 4] = np.nan
    assert_allclose(PCA(20).fit(X).explained_variance_, full.explained_variance_, rtol=3 / len(X))


@pytest.mark.parametrize("where", ["memory", "passes", "workers"])
def test_the_covariance_is_that_of_plain_em(where, monkeypatch, request):
    gappy = with_blocks((1500, 9), noise=1.5)[1]
    gappy[::7, 3:-1] = np.nan  # rows that are mostly gaps take another formula
    if where != "memory":
        monkeypatch.setattr(narrow, "_SAMPLED_ROWS", 300)
    scheduler = (
        request.getfixturevalue("client").as_current() if where == "workers" else ss.config()
    )
    with scheduler:
        fitted = PCA().fit(gappy)
    mean, covariance = plain_em(gappy)
    assert (fitted.n_passes_ > 4) == (where != "memory")
    # Passes end well within the sampling error, which for these means is a tenth of a deviation.
    assert_allclose((fitted.mean_ - mean) / np.sqrt(np.diag(covariance)), 0, atol=0.02)
    assert_allclose(implied_covariance(fitted), covariance, atol=0.01 * covariance.max())


def test_ample_data_with_independent_gaps_is_divided_by_its_rates(monkeypatch):
    monkeypatch.setattr(fitting, "_MANY_ENTRIES", 0)
    monkeypatch.setattr(fitting, "_MANY_TOGETHER", 10)
    X, blocks = with_blocks((400, 120))
    X[np.random.default_rng(1).random(X.shape) > np.linspace(0.4, 0.9, 120)] = np.nan
    Y = np.nan_to_num(X - np.nanmean(X, axis=0)) / np.mean(~np.isnan(X), axis=0)
    Q = Y.T @ Y / 399
    np.fill_diagonal(Q, np.nanvar(X, axis=0, ddof=1))
    fitted = PCA(3, tol=1e-10).fit(X)
    assert_allclose(fitted.explained_variance_, np.linalg.eigvalsh(Q)[:-4:-1])
    expected = (fitted.impute(X) - fitted.mean_) @ fitted.components_.T
    assert_allclose(fitted.transform(X), expected, atol=1e-8)
    assert PCA().fit(blocks).eigenvalues_.min() > 0  # which dividing by rates would not give


@NARROW_AND_WIDE
def test_features_never_observed_together_are_reported_and_left_uncorrelated(shape):
    (n, d), X = shape, with_blocks(shape)[0]
    X[: n // 2, : d // 2] = X[n // 2 :, d // 2 :] = np.nan
    with pytest.warns(UserWarning, match=f"'x0' and 'x{d // 2}', are never observed together"):
        fitted = PCA(6).fit(frame := pd.DataFrame(X).add_prefix("x"))
    assert len(fitted.unobserved_pairs_) == (d // 2) ** 2
    covariance = implied_covariance(fitted)
    assert np.abs(covariance[: d // 2, d // 2 :]).max() < 1e-3 * covariance.max()
    assert fitted.impute(frame).iloc[: n // 2, : d // 2].std().max() < 1e-2
    own = np.cov(X[n // 2 :, : d // 2].T)
    assert_allclose(covariance[: d // 2, : d // 2], own, atol=0.05 * own.max())


@NARROW_AND_WIDE
def test_units_constants_and_lone_entries_do_not_matter(shape):
    gappy = with_blocks(shape)[1]
    gappy[:, 9], gappy[1:, 10] = np.resize([0.1 + 0.2, 0.3, np.nan], len(gappy)), np.nan
    gappy[0], units = 0.3, np.geomspace(1e-6, 1e12, shape[1])
    units[9] = 1
    plain, mixed = (PCA(3, standardize=True).fit(gappy * by) for by in (1, units))
    assert_allclose(mixed.components_, plain.components_, atol=1e-4)
    assert_allclose(mixed.impute(gappy * units) / units, plain.impute(gappy), atol=1e-3)
    assert np.abs(plain.components_[:, 9:11]).max() < 1e-4


@pytest.mark.parametrize("change", [{"noise": 3}, {"rate": 0.01}])
def test_a_weak_signal_in_wide_sparse_data_keeps_every_direction(change):
    A, truth = draw(np.random.default_rng(0), **BASE | change)
    with warnings.catch_warnings(action="ignore"):  # many pairs are never observed together
        fitted = PCA(4, absent="missing").fit(A)
    assert ss.d2(fitted.components_.T, truth) < 0.9  # 1.41 if one is missed


def test_over_a_hundred_features_that_no_few_factors_explain_are_imputed_well():
    rng, places = np.random.default_rng(0), np.arange(110)
    covariance = 0.9 ** np.abs(places - places[:, None])
    X = rng.multivariate_normal(0 * places, covariance, 1200, method="cholesky")
    gappy = np.where((rng.random(X.shape) < 0.2) & (places % 2 == 1), np.nan, X)
    best = np.sqrt((1 - 0.9**2) / (1 + 0.9**2))  # given both neighbours, in such a chain
    assert hidden_error(PCA(2).fit(gappy).impute(gappy), X, gappy) < 1.07 * best


@pytest.mark.parametrize("n_varying", [0, 12])
def test_many_constant_features_need_nothing_of_their_number_squared(n_varying):
    X = np.ones((60, 40_000))  # the covariance matrix would take 13 GB
    X[:, :n_varying], X[::2, -1] = with_blocks((60, 12))[1][:, :n_varying], np.nan
    fitted = PCA(2, random_state=0).fit(X)
    expected = PCA(2).fit(X[:, :12]).explained_variance_ if n_varying else 0
    assert_allclose(fitted.explained_variance_, expected, rtol=1e-6)


@pytest.mark.parametrize("trained_on", ["gaps", "complete rows"])
def test_ten_columns_blank_in_most_rows_are_imputed_well(trained_on):
    X = datasets.load_breast_cancer().data
    gappy, blank = X.copy(), np.random.default_rng(0).random(len(X)) < 0.9
    gappy[blank, 10:20] = np.nan
    filled = (
        PCA(2, standardize=True).fit(gappy if trained_on == "gaps" else X[~blank]).impute(gappy)
    )
    peer = hidden_error(iterative_imputer(gappy), X, gappy)
    assert hidden_error(filled, X, gappy) < 1.05 * peer


@pytest.mark.parametrize("name", ["un98", "gapminder", "bfi"])
def test_public_tables_agree_with_plain_em(name, data_dir):
    cosine, difference_in_shares = agreement_with_em(public_table(name, data_dir))
    assert cosine > 0.99 and difference_in_shares < 0.01

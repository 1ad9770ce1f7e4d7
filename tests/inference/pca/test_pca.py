import gc
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal
from sklearn import datasets, decomposition
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import streamsvd as ss
from streamsvd.inference import PCA

ATTRIBUTES = [
    "components_",
    "explained_variance_",
    "explained_variance_ratio_",
    "singular_values_",
    "mean_",
    "noise_variance_",
]


def planted(seed, n=400, d=60, scales=(3, 2, 1), rate=1.0, noise=0.5, means=2.0):
    """The true subspace, the noiseless data, and the data with noise and gaps."""
    rng = np.random.default_rng(seed)
    B = rng.normal(size=(d, len(scales))) * scales
    T = rng.normal(size=(n, len(scales))) @ B.T + rng.normal(0, means, d)
    return np.linalg.qr(B)[0], T, np.where(rng.random((n, d)) < rate, rng.normal(T, noise), np.nan)


def as_sparse(X):
    rows, columns = np.nonzero(~np.isnan(X))
    return sp.csr_array((X[rows, columns], (rows, columns)), X.shape)


def assert_same_as_sklearn(X, dense, k, tolerance, **options):
    ours = PCA(k, random_state=0, **options)
    theirs = decomposition.PCA(k, svd_solver="full", whiten=ours.whiten)
    scores, expected = ours.fit_transform(X), theirs.fit_transform(dense)
    pairs = [(getattr(ours, name), getattr(theirs, name)) for name in ATTRIBUTES]
    pairs += [(scores, expected), (ours.transform(X), expected)]
    pairs += [(ours.inverse_transform(scores), theirs.inverse_transform(expected))]
    for found, wanted in pairs:
        assert_allclose(found, wanted, atol=tolerance * np.abs(wanted).max())
    return ours


@pytest.mark.parametrize("shape", [(400, 60), (40, 700), (300, 1100)])
@pytest.mark.parametrize("order", "CF")
def test_complete_dense_data_is_ordinary_pca(shape, order):
    X = planted(0, *shape)[2]
    assert_same_as_sklearn(np.asarray(X, order=order), X, 3, 1e-7)


@pytest.mark.parametrize("form", [sp.csr_array, sp.csc_matrix])
@pytest.mark.parametrize("shape", [(400, 200), (150, 500)])
def test_complete_sparse_data_is_ordinary_pca(form, shape):
    X = np.nan_to_num(planted(1, *shape, rate=0.2)[2])
    assert_same_as_sklearn(form(X), X, 3, 1e-6)


@pytest.mark.parametrize(("k", "options"), [(0.9, {}), (5, {"whiten": True}), (None, {})])
def test_scikit_learns_options(k, options):
    X = datasets.load_digits().data
    X = X[:, X.std(axis=0) > 0]
    assert assert_same_as_sklearn(X, X, k, 1e-9, **options).n_passes_ == 2


def test_features_of_very_different_sizes_keep_their_small_components():
    X = datasets.load_breast_cancer().data
    expected = decomposition.PCA(svd_solver="full").fit(X).explained_variance_
    assert_allclose(PCA().fit(X).explained_variance_, expected, rtol=1e-8)


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_a_large_mean_costs_float32_nothing(form):
    X = (planted(2)[2] + 1e4).astype(np.float32)
    assert assert_same_as_sklearn(form(X), X.astype(float), 3, 1e-4).components_.dtype == X.dtype


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_standardising_equals_a_scaler_first(form):
    X = planted(3)[2] * np.geomspace(1e-3, 1e3, 60)
    X[:, 7] = 0.1
    ours = PCA(3, standardize=True)
    expected = decomposition.PCA(3).fit_transform(StandardScaler().fit_transform(X))
    assert_allclose(ours.fit_transform(form(X)), expected, atol=1e-7)
    assert ours.scale_[7] == 1


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_column_constant_but_for_rounding_is_not_blown_up(form, dtype):
    X = planted(3, d=8)[2].astype(dtype)
    shares = np.random.default_rng(0).dirichlet(np.ones(7), len(X)).astype(dtype)
    X[:, 0], X[:, 1] = shares.sum(axis=1), np.resize([0.1 + 0.2, 0.3], len(X))
    assert np.ptp(X[:, 0]) > 0
    ours, rest = PCA(3, standardize=True), StandardScaler().fit_transform(X[:, 2:].astype(float))
    assert_allclose(
        ours.fit_transform(form(X)), decomposition.PCA(3).fit_transform(rest), atol=1e-3
    )
    assert ours.scale_[:2].tolist() == [1, 1]


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("standardize", [False, True])
def test_clip_equals_clipping_the_dense_scores(form, standardize):
    X = np.nan_to_num(planted(4, rate=np.linspace(0.02, 0.99, 60), means=20)[2])
    scaler, ours = StandardScaler().fit(X), PCA(3, standardize=standardize, clip=2.5)

    def clipped(rows):
        return scaler.transform(rows).clip(-2.5, 2.5) * (1 if standardize else scaler.scale_)

    theirs = decomposition.PCA(3).fit(clipped(X))
    assert (np.abs(scaler.mean_) > 2.5 * scaler.scale_).any()  # so that some zeros are clipped too
    assert_allclose(ours.fit_transform(form(X)), theirs.transform(clipped(X)), atol=1e-5)
    assert_allclose(ours.transform(form(2 * X)), theirs.transform(clipped(2 * X)), atol=1e-5)
    assert_allclose(ours.explained_variance_ratio_, theirs.explained_variance_ratio_)
    assert_allclose(ours.mean_, (clipped(X) * ours.scale_).mean(axis=0) + scaler.mean_)


def test_clip_leaves_observed_values_alone_and_imputes_in_their_units():
    _, T, X = planted(5, d=12, rate=0.8, means=50)
    filled, gaps = PCA(3, clip=2).fit(X).impute(X), np.isnan(X)
    assert_array_equal(filled[~gaps], X[~gaps])
    assert np.abs(filled - T)[gaps].mean() < 0.5


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("k", [3, None])
def test_score_is_scikit_learns(form, k):
    X = np.nan_to_num(planted(6, d=20, rate=0.7)[2])
    ours, theirs = PCA(k).fit(form(X[:300])), decomposition.PCA(k).fit(X[:300])
    assert_allclose(ours.score_samples(form(X[300:])), theirs.score_samples(X[300:]), rtol=1e-7)
    assert ours.score(form(X)) == pytest.approx(theirs.score(X))


@pytest.mark.parametrize("form", [np.asarray, as_sparse])
def test_score_with_gaps_is_the_density_of_what_is_observed(form):
    X = planted(6, d=20, rate=0.7)[2]
    fitted = PCA(3, standardize=True, absent="missing").fit(form(X))
    U, noise = fitted.components_.T, fitted.noise_variance_
    C = U * (fitted.explained_variance_ - noise) @ U.T + noise * np.eye(20)
    C *= np.outer(fitted.scale_, fitted.scale_)
    expected = [
        multivariate_normal(fitted.mean_[seen], C[np.ix_(seen, seen)]).logpdf(row[seen])
        for row, seen in zip(X[:9], ~np.isnan(X[:9]), strict=True)
    ]
    assert_allclose(fitted.score_samples(form(X[:9])), expected)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_estimator_checks():
    assert len(check_estimator(PCA())) > 40


@pytest.mark.parametrize("form", [np.asarray, as_sparse])
@pytest.mark.parametrize("solver", [None, ss.RsRSVD(power=25, n_sketches=2, width=5)])
def test_hollow_method_is_algorithm_4(form, solver):
    X = planted(4, d=100, rate=0.4, means=0, scales=(3, 2))[2]
    Y = np.nan_to_num(X)
    Q = Y.T @ Y / len(X) / np.mean(~np.isnan(X)) ** 2 * (1 - np.eye(100))
    values, vectors = np.linalg.eigh(Q)
    leading = np.argsort(-np.abs(values))[:2]
    fitted = PCA(2, method="hollow", absent="missing", solver=solver, random_state=0).fit(form(X))
    assert_allclose(fitted.eigenvalues_, values[leading])
    assert ss.d2(fitted.components_.T, vectors[:, leading]) < 1e-7


@pytest.mark.parametrize(
    ("design", "published", "default", "imputed"),
    [
        ({"d": 300, "scales": (1, 1, 1, 1), "rate": 0.3, "noise": 1, "means": 3}, 1, 0.11, 0.11),
        ({"d": 50, "noise": np.linspace(0.2, 5, 50), "means": 0}, 1, 0.3, 0.08),
    ],
)
def test_the_fixes_recover_what_algorithm_4_loses(design, published, default, imputed):
    truth, _, X = planted(6, 3000, **design)
    errors = [
        ss.d2(PCA(truth.shape[1], random_state=0, **options).fit(X).components_.T, truth)
        for options in ({"method": "hollow"}, {}, {"diagonal": "imputed"})
    ]
    assert errors[0] > published and errors[1] < default and errors[2] < imputed


@pytest.mark.parametrize("training_rate", [1, 0.7])
def test_new_rows_with_gaps_are_imputed(training_rate):
    _, T, X = planted(7, 3000, rate=np.repeat([training_rate, 0.3], 1500)[:, None])
    fitted, new = PCA(3).fit(X[:1500]), pd.DataFrame(X[1500:], index=range(1500, 3000))
    filled, gaps = fitted.impute(new), new.isna().to_numpy()
    assert filled.index.equals(new.index)
    assert_array_equal(filled.to_numpy()[~gaps], X[1500:][~gaps])
    assert np.std((filled.to_numpy() - T[1500:])[gaps]) < 0.1 * np.std(T - T.mean(axis=0))
    assert fitted.noise_variance_ == pytest.approx(0.25, abs=0.1)


def test_samples_and_features_without_entries_are_reported_and_change_nothing():
    X = planted(8, rate=0.7)[2]
    X[[2, 50]] = X[:, 4] = np.nan
    with pytest.warns(UserWarning, match=r"2 sample\(s\) and 1 feature"):
        fitted = PCA(3, standardize=True).fit(pd.DataFrame(X).add_prefix("x"))
    without = PCA(3, standardize=True).fit(np.delete(np.delete(X, [2, 50], 0), 4, 1))
    assert fitted.unobserved_samples_.tolist() == [2, 50]
    assert fitted.unobserved_features_.tolist() == ["x4"]
    assert_allclose(fitted.components_, np.insert(without.components_, 4, 0, 1), atol=1e-12)
    assert not fitted.transform(pd.DataFrame(X).add_prefix("x"))[[2, 50]].any()


@pytest.mark.parametrize("shape", [(400, 60), (40, 700)])
def test_data_that_lacks_only_whole_samples_and_features_is_ordinary_pca(shape):
    X, land = planted(8, *shape)[2], np.arange(shape[1]) % 5 == 0
    theirs = decomposition.PCA(3, svd_solver="full").fit(X[1:, ~land])
    expected = np.insert(theirs.transform(X[1:, ~land]), 0, 0, axis=0)
    X[0] = X[:, land] = np.nan
    with pytest.warns(UserWarning, match="no observed entry"):
        scores = (ours := PCA(3)).fit_transform(X)
    assert_allclose([scores, ours.transform(X)], [expected, expected], atol=1e-5)
    assert_allclose(ours.components_[:, ~land], theirs.components_, atol=1e-7)
    assert_allclose(ours.explained_variance_ratio_, theirs.explained_variance_ratio_)
    assert not ours.components_[:, land].any()


def test_a_masked_cell_is_a_gap():
    X = planted(8, rate=0.7)[2]
    masked = np.ma.array(np.nan_to_num(X, nan=1e9), mask=np.isnan(X))
    assert_allclose(PCA(2).fit_transform(masked), PCA(2).fit_transform(X))


@pytest.mark.filterwarnings("ignore:Some features")
@pytest.mark.parametrize("rate", [1, 0.6])
def test_components_are_found_among_many_features(rate):
    truth, _, X = planted(9, 40, 20_000, rate=rate)
    fitted = PCA(2, random_state=0).fit(X)
    assert np.linalg.norm(fitted.components_ @ truth, axis=1).min() > 0.9  # by chance, 0.02


VARIANTS = [
    (np.nan_to_num, {}, 140),
    (as_sparse, {"clip": 2}, 140),
    (np.asarray, {}, 30),
    (as_sparse, {"absent": "missing"}, 30),
    (as_sparse, {"absent": "missing"}, 140),
    (np.asarray, {"diagonal": "imputed"}, 30),
]


@pytest.mark.parametrize(("form", "options", "n_features"), VARIANTS)
@pytest.mark.parametrize("where", ["cramped", "client"])
def test_any_memory_limit_or_scheduler_agrees(form, options, n_features, where, request):
    X = form(planted(10, 300, n_features, rate=0.6, means=0)[2])
    options = options | {"tol": 1e-6, "random_state": 0}
    expected, place = PCA(3, **options).fit_transform(X), request.getfixturevalue(where)
    with place() if where == "cramped" else place.as_current():
        fitted = PCA(3, **options)
        scores = np.asarray(fitted.fit_transform(X))
    pickled = pickle.dumps(fitted)
    del fitted
    gc.collect()
    assert_allclose(scores, expected, atol=1e-3)
    assert_allclose(pickle.loads(pickled).transform(X), expected, atol=1e-3)


def test_results_beyond_the_limit_are_dask_arrays(cramped):
    X = planted(11, 3000, rate=0.8)[2]
    fitted = PCA(3).fit(X)
    with cramped():
        filled = fitted.impute(X)
        restored = fitted.inverse_transform(fitted.transform(X))
    assert_allclose(filled.compute(), fitted.impute(X))
    assert_allclose(restored.compute(), fitted.inverse_transform(fitted.transform(X)))


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        ([[1, 2], [3, np.inf], [0, 1]], {}, "infinity at row 1, column 1"),
        (np.eye(4, 3), {"n_components": 4}, "at most 3"),
        (np.full((4, 3), np.nan), {}, "two samples"),
        (np.eye(4), {"n_components": 1.5}, "n_components"),
        (np.eye(4), {"n_components": 2, "diagonal": "imputed"}, "cannot fix both"),
        (np.eye(4), {"diagonal": "imputed"}, "whole `n_components`"),
        (np.eye(4), {"clip": 0}, "clip must"),
        (np.eye(4), {"clip": 3, "method": "hollow"}, "clip must"),
        (np.eye(4), {"absent": "nan"}, "absent"),
        (planted(0, rate=0.5)[2], {"n_components": 2, "solver": ss.RsRSVD()}, "BlockKrylov"),
        (pd.DataFrame({"vote": ["y", "n"]}), {}, "only text"),
        (pd.DataFrame({"a": [1, 2], "b": [0, 5], "vote": ["y", "n"]}), {}, "'vote' is not numeric"),
    ],
)
def test_bad_input_is_refused(X, options, message):
    with pytest.raises(ss.InputError, match=message):
        PCA(**options).fit(X)


def test_features_in_another_order_are_refused():
    table = ss.read_table(pd.DataFrame(planted(0, d=3)[2], columns=list("abc")))
    fitted = PCA(2).fit(table)
    assert fitted.feature_names_in_.tolist() == list("abc")
    with pytest.raises(ss.InputError, match="'c' where the fit had 'b'"):
        fitted.transform(table[["a", "c", "b"]])
    with pytest.raises(ss.InputError, match="2 features"):
        fitted.transform(table[["a", "b"]])


def test_constant_data_has_no_variance_and_no_nan():
    fitted = PCA(2, whiten=True, standardize=True).fit(np.ones((5, 3)))
    assert not fitted.explained_variance_ratio_.any()
    assert not fitted.transform([[1, np.nan, 1]]).any()


def test_plots_show_the_fit():
    X = planted(0, rate=0.8)[2]
    fitted = PCA(3).fit(X)
    bars = fitted.plot_explained_variance().patches
    assert_allclose([bar.get_height() for bar in bars], fitted.explained_variance_ratio_)
    ax = fitted.plot_scores(X, np.where(np.arange(400) < 9, "$a$", "b"), components=(2, 0))
    shown = np.sort(ax.collections[0].get_offsets(), axis=0)
    assert_allclose(shown, np.sort(fitted.transform(X)[:, [2, 0]], axis=0))
    assert [text.get_text() for text in ax.get_legend().texts] == [r"\$a\$", "b"]


def test_the_plot_of_loadings_names_the_strongest_features():
    fitted = PCA(3).fit(pd.DataFrame(planted(0)[2]).add_prefix("x"))
    ax = fitted.plot_loadings([2, 0], n_features=6)
    shown = [int(label.get_text()[1:]) for label in ax.get_yticklabels()]
    assert_allclose(ax.images[0].get_array(), fitted.components_[[2, 0]].T[shown])
    assert len(shown) == 6 and set(np.abs(fitted.components_[[2, 0]]).argmax(axis=1)) <= set(shown)
    with pytest.raises(ss.InputError, match="0 to 2"):
        fitted.plot_loadings([3])


def test_house_votes_separate_the_parties(data_dir):
    votes = pd.read_csv(data_dir / "house-votes-84" / "HouseVotes84.csv")
    party = votes.pop("Class") == "democrat"
    with pytest.warns(UserWarning, match="1 sample"):
        scores = PCA(2).fit_transform(votes.map({"y": 1.0, "n": 0.0}.get).astype(float))
    agreement = np.mean((scores[:, 0] > 0) == party)
    assert max(agreement, 1 - agreement) > 0.87


def test_bfi_items_group_by_trait(data_dir):
    table = ss.read_table(data_dir / "bfi" / "bfi.csv")
    items = table[[f"{trait}{number}" for trait in "ACENO" for number in range(1, 6)]]
    for diagonal in ("observed", "imputed"):
        loadings = PCA(5, standardize=True, diagonal=diagonal).fit(items).components_.T
        likeness = np.abs(loadings @ loadings.T) * (1 - np.eye(25))
        assert np.mean(likeness.argmax(axis=1) // 5 == np.arange(25) // 5) > 0.9


def test_10x_counts_after_scaling_and_log1p(data_dir):
    cells = ss.read_mtx(data_dir / "10x-v3" / "matrix.mtx.gz").T
    counts = cells.to_scipy().toarray()
    factors = 1e4 / counts.sum(axis=1)
    lazy = cells.scale(rows=factors).map(np.log1p)
    assert_same_as_sklearn(lazy, np.log1p(counts * factors[:, None]), 3, 1e-6)

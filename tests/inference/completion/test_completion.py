import gc
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import streamsvd as ss
from streamsvd.inference import MatrixCompletion
from streamsvd.inference.completion import saving

FIXTURES = Path(__file__).parents[2] / "fixtures"


def planted(seed, shape=(300, 200), rank=3, rate=0.3, noise=0.3):
    """The true matrix, and noisy readings of it with NaN in the gaps."""
    rng = np.random.default_rng(seed)
    T = 3 + rng.normal(0, 0.4, (shape[0], 1)) + rng.normal(0, 0.4, shape[1])
    T += rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1])) / max(rank, 1) ** 0.5
    return T, np.where(rng.random(shape) < rate, rng.normal(T, noise), np.nan)


def as_sparse(X):
    rows, columns = np.nonzero(~np.isnan(X))
    return sp.csr_array((X[rows, columns], (rows, columns)), X.shape)


def as_named_edges(X):
    rows, columns = np.nonzero(~np.isnan(X))
    edges = {"user": [f"u{i}" for i in rows], "item": 10 * columns, "weight": X[rows, columns]}
    return ss.read_edgelist(pd.DataFrame(edges), bipartite=True)


def fit(X, *arguments, **options):
    return MatrixCompletion(*arguments, random_state=0, **options).fit(X)


def everything(model):
    return model.predict(*np.indices(model.shape_))


def rmse(estimates, truth):
    return np.sqrt(np.mean((estimates - truth) ** 2))


def coverage(interval, truth, axis=None):
    return np.mean((interval[0] <= truth) & (truth <= interval[1]), axis=axis)


@pytest.fixture(scope="module")
def named():
    T, X = planted(0)
    return T, X, fit(as_named_edges(X))


@pytest.mark.parametrize("rank", [0, 1, 5, 18])
def test_rank_is_found_and_intervals_cover(rank):
    T, X = planted(rank, (500, 400), rank)
    model, cells = fit(as_sparse(X)), np.indices(T.shape)
    fresh = np.random.default_rng(99).normal(T, 0.3)
    assert model.converged_
    assert model.rank_ == rank or (rank, model.rank_) == (
        0,
        1,
    )  # a factor of pure noise fades slowly
    # The error of least squares with this many parameters.
    assert rmse(everything(model), T) < 1.2 * 0.3 * np.sqrt((rank + 1) * 900 / model.n_observed_)
    assert model.noise_variance_ == pytest.approx(0.09, rel=0.05)
    most = 0.965 if model.rank_ == rank else 0.98  # a spare factor widens the intervals
    assert 0.915 < coverage(model.predict_interval(*cells, kind="mean"), T) < most
    assert coverage(model.predict_interval(*cells, level=0.8), fresh) == pytest.approx(
        0.8, abs=0.015
    )
    assert model.validation_.rmse == pytest.approx(rmse(everything(model), fresh), rel=0.05)
    assert model.validation_.coverage[0.9] == pytest.approx(0.9, abs=0.02)
    assert_allclose(model.intercept_ + model.row_factors_ @ model.col_factors_.T, everything(model))


def test_noiseless_factors_of_very_different_sizes_are_all_recovered():
    rng = np.random.default_rng(0)
    T = rng.normal(size=(300, 3)) * [1, 0.03, 1e-3] @ rng.normal(size=(3, 200))
    model = fit(np.where(rng.random(T.shape) < 0.3, T, np.nan))
    assert model.rank_ == 3
    assert_allclose(everything(model), T, atol=1e-6)


def test_each_row_gets_its_own_noise():
    T, gaps = planted(0, noise=0)
    rng, sds = np.random.default_rng(1), np.tile([[0.2], [0.68]], (150, 1))
    model = fit(rng.normal(gaps, sds))
    shares = coverage(model.predict_interval(*np.indices(T.shape)), rng.normal(T, sds), axis=1)
    # One noise level for all would give 1.00 and 0.85.
    assert 0.94 < shares[::2].mean() < 0.985 and 0.93 < shares[1::2].mean() < 0.96


@pytest.mark.parametrize("method", ["variational", "one-shot"])
def test_every_form_of_input_and_any_memory_limit_agree(method, cramped):
    _, X = planted(1, (160, 140), rate=0.5)
    expected = fit(X, 4, method=method, tol=0.1)
    cells = np.indices(X.shape)[:, ::7, ::5]
    for form in (as_sparse, lambda X: as_sparse(X).tocsc(), np.asfortranarray):
        with cramped():
            model = fit(form(X), 4, method=method, tol=0.1)
            found = model.predict_interval(*cells), model.recommend([5, 150], 3, by="rating")
        assert_allclose(found[0], expected.predict_interval(*cells), atol=1e-3)
        assert_array_equal(found[1].column, expected.recommend([5, 150], 3, by="rating").column)


@pytest.mark.parametrize("method", ["variational", "one-shot"])
def test_workers_agree_with_threads(method, client, tmp_path):
    _, X = planted(1, rate=0.5)
    expected = fit(as_sparse(X), 4, method=method, tol=0.1)
    with client.as_current():
        model = fit(as_sparse(X), 4, method=method, tol=0.1)
        model.save(tmp_path / "model.zarr")
        model = MatrixCompletion.load(tmp_path / "model.zarr")
        interval, best = (
            model.predict_interval([0, 299], [199, 3]),
            model.recommend([4], 5, by="rating"),
        )
    assert_allclose(interval, expected.predict_interval([0, 299], [199, 3]), atol=1e-4)
    assert_array_equal(best.column, expected.recommend([4], 5, by="rating").column)


@pytest.mark.parametrize(("factor", "shift"), [(1e-30, 0), (1e30, 0), (-1, 1e6)])
def test_units_do_not_matter(factor, shift):
    _, X = planted(2, (100, 80))
    changed = (everything(fit(factor * X + shift, 3)) - shift) / factor
    assert_allclose(changed, everything(fit(X, 3)), atol=1e-3)


def test_a_symmetric_matrix_gets_symmetric_estimates():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(200, 2))
    D = np.sum((points[:, None] - points) ** 2, axis=2)
    i, j = np.nonzero(np.triu(rng.random(D.shape) < 0.2, 1))
    edges = pd.DataFrame({"from": i, "to": j, "weight": rng.normal(D[i, j], 0.1)})
    model = fit(ss.read_edgelist(edges))
    lower, upper = model.predict_interval(*np.indices(D.shape), kind="mean")
    assert model.symmetric_ and rmse(everything(model), D) < 0.05
    assert_allclose(lower, lower.T, atol=1e-12)
    assert coverage((lower, upper), D) > 0.9
    # Had the mirror image of a held-out entry been in the fit, its error would be below the noise.
    assert model.validation_.rmse > 0.1
    assert 7 not in model.recommend(7, n=500).column.to_numpy()


def test_a_stored_zero_is_observed_and_a_rating_scale_is_kept():
    _, X = planted(3)
    X = np.clip(np.round(X - 2), 0, 2)
    model = fit(as_sparse(X))
    assert model.n_observed_ == np.count_nonzero(~np.isnan(X))
    assert model.bounds_ == (0, 2)
    assert (everything(model).min(), everything(model).max()) == (0, 2)


def test_ids_are_labels_and_broadcast(named):
    T, _, model = named
    assert rmse(model.predict([["u5"], ["u17"]], 10 * np.arange(200)), T[[5, 17]]) < 0.15
    assert model.predict("u5", 30) == model.predict(pd.Series(["u5"]), ["30"])[0]
    assert model.predict([], []).shape == (0,)
    with pytest.raises(ss.InputError, match="shapes must match"):
        model.predict(["u1", "u2"], [0, 10, 20])


def test_mostly_unseen_ids_are_refused_with_both_spellings(named):
    model = named[2]
    for ask in model.predict, model.predict_interval:
        with pytest.raises(ss.InputError, match="'0000010', and has 10"):
            ask("u1", ["0000010", "0000020", "30"])
        with pytest.raises(ss.InputError, match="'U1', and has 'u1'"):
            ask("U1", 10)
        with pytest.warns(UserWarning, match="1 of the 2 row id"):
            ask(["u1", "stranger"], 10)
    newcomers = model.predict(["a", "b"], 10, allow_unseen=True)
    assert newcomers[0] == newcomers[1] != model.predict("u1", 10)


def test_a_pivoted_frame_keeps_its_ids():
    X = planted(0, (60, 40), rate=0.6)[1]
    frame = pd.DataFrame(X, index=[f"u{i}" for i in range(60)], columns=10 * np.arange(40))
    table, expected = fit(frame, 3).recommend("u7", 3), fit(X, 3).recommend(7, 3)
    assert_array_equal(table.column, 10 * expected.column)


def test_an_unseen_id_falls_back_to_offsets_with_a_wider_interval(named):
    T, _, model = named
    items = 10 * np.arange(200)
    assert rmse(model.predict("stranger", items), T.mean(axis=0)) < 0.25
    assert model.predict("stranger", -1) == pytest.approx(T.mean(), abs=0.2)
    unseen, seen = (model.predict_interval(user, items) for user in ("stranger", "u0"))
    assert (unseen[1] - unseen[0] > seen[1] - seen[0]).all()
    assert coverage(unseen, np.random.default_rng(0).normal(T, 0.3)) > 0.92


@pytest.mark.parametrize("method", ["variational", "one-shot"])
def test_rows_and_columns_without_entries_are_reported(method):
    _, X = planted(4, rate=0.6)
    X[[3, 9]] = X[:, 5] = np.nan
    with pytest.warns(UserWarning, match=r"2 row\(s\) and 1 column"):
        model = fit(X, 4, method=method)
    assert (model.unobserved_rows_.tolist(), model.unobserved_columns_.tolist()) == ([3, 9], [5])
    assert np.isfinite(model.row_factors_).all() and np.isfinite(model.col_factors_).all()
    assert_allclose(model.predict_interval(3, [0, 5]), model.predict_interval(-1, [0, -1]), 1e-2)
    assert 5 not in model.recommend([0], n=200).column.to_numpy()


@pytest.mark.parametrize(
    "form", [as_sparse, np.asarray, lambda X: ss.as_operator(as_sparse(X)).scale(2.0)]
)
def test_where_entries_fall_by_chance_recommendations_are_the_best_unseen_estimates(
    form, monkeypatch
):
    monkeypatch.setattr("streamsvd.inference.lowrank.lists._COLUMNS", 64)
    _, X = planted(5)
    model, asked = fit(form(X), 3), [299, 4, 4, *range(100, 200)]
    scores = np.where(np.isnan(X), everything(model), -np.inf)[asked]
    table = model.recommend(asked, n=7)
    assert_array_equal(table.row, np.repeat(asked, 7))
    assert_array_equal(table["rank"], np.tile(np.arange(1, 8), len(asked)))
    assert_array_equal(table.column, np.argsort(-scores)[:, :7].ravel())
    assert_allclose(table.estimate, -np.sort(-scores)[:, :7].ravel())
    assert len(model.recommend(4, n=10**9)) == np.isnan(X[4]).sum()
    assert len(model.recommend(4, n=10**9, skip_seen=False)) == len(model.recommend(-1, 999)) == 200
    assert model.recommend([]).empty


def test_all_recommendations_are_written_block_by_block(named, cramped, tmp_path):
    model = named[2]
    with cramped():
        model.write_recommendations(tmp_path / "best.parquet", n=4, by="rating")
    expected = model.recommend(model.row_ids_, 4, by="rating")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "best.parquet"), expected)


def test_new_rows_fold_in_about_as_well_as_a_refit(tmp_path):
    T, X = planted(6)
    model = fit(as_sparse(X[:280]))
    before, (rows, columns) = everything(model), np.nonzero(~np.isnan(X[280:]))
    model.fold_in(280 + rows, columns, X[280 + rows, columns])
    model.fold_in("guest", [0, 1, 777], [4.0, np.nan, 1.0]).save(tmp_path / "model.zarr")
    for grown in (model, MatrixCompletion.load(tmp_path / "model.zarr")):
        estimates = grown.predict(*np.indices(T.shape))
        assert_allclose(estimates[:280], before)
        assert rmse(estimates[280:], T[280:]) < 1.05 * rmse(everything(fit(X))[280:], T[280:])
        assert set(grown.recommend(285, 200).column) == set(np.flatnonzero(np.isnan(X[285])))
        assert set(grown.recommend("guest", 200).column) == set(range(1, 200))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (("u1", 0, 3.0), "already in the model"),
        (("new", [0, 0], 3.0), "two values"),
        (("new", 5, 3.0), "column that the model knows"),
        (("new", 0, np.inf), "infinite"),
    ],
)
def test_fold_in_refuses(named, entries, message):
    with pytest.raises(ss.InputError, match=message):
        named[2].fold_in(*entries)


@pytest.mark.parametrize("method", ["variational", "one-shot"])
@pytest.mark.parametrize("form", [as_named_edges, np.asarray])
def test_saved_and_pickled_models_outlive_their_data(form, method, cramped, tmp_path):
    with cramped():
        model = fit(form(planted(7, (140, 70), rate=0.6)[1]), 4, method=method, tol=0.1)
    pairs = [model.row_ids_[3], "stranger"], model.col_ids_[:2]
    expected = model.predict_interval(*pairs), model.recommend(pairs[0]), model.validation_
    model.save(tmp_path / "model.zarr")
    with pytest.raises(ss.InputError, match="overwrite"):
        model.save(tmp_path / "model.zarr")
    pickled, parameters = pickle.dumps(model), model.get_params()
    del model
    gc.collect()
    with cramped(1000):
        on_disk = MatrixCompletion.load(tmp_path / "model.zarr")
    for copy in (on_disk, MatrixCompletion.load(tmp_path / "model.zarr"), pickle.loads(pickled)):
        assert_allclose(copy.predict_interval(*pairs), expected[0])
        pd.testing.assert_frame_equal(copy.recommend(pairs[0]), expected[1])
        assert (copy.validation_, clone(copy).get_params()) == (expected[2], parameters)
    assert zarr.open(tmp_path / "model.zarr", mode="r")["rows/factors"].shape[0] == 140


def test_a_model_of_version_1_still_loads():
    model = MatrixCompletion.load(FIXTURES / "completion-v1.zarr")
    expected = pd.read_csv(FIXTURES / "completion-v1.csv")
    lower, upper = model.predict_interval(expected.row, expected.column)
    assert_allclose([lower, upper], [expected.lower, expected.upper])
    assert_array_equal(model.recommend(expected.row, n=1, by="rating").column, expected.column)


def test_a_newer_or_damaged_model_is_refused(named, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        newer = replace(saving.FORMAT, version=saving.FORMAT.version + 1)
        patch.setattr(MatrixCompletion, "_FORMAT", newer)
        named[2].save(tmp_path / "new.zarr")
    with pytest.raises(ss.StoreError, match="Upgrade"):
        MatrixCompletion.load(tmp_path / "new.zarr")
    named[2].save(tmp_path / "model.zarr")
    (tmp_path / "model.zarr/rows/factors/c.0.0").unlink()
    with pytest.raises(ss.StoreError, match="missing"):
        MatrixCompletion.load(tmp_path / "model.zarr")


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (sp.eye_array(5), {}, "unweighted"),
        (np.full((4, 3), np.nan), {}, "no observed entries"),
        ([[1, 2], [np.inf, 3]], {}, "infinity at row 1, column 0"),
        (planted(0, (30, 20), rate=0.4)[1], {"rank": 19}, "cannot support rank 19"),
        (pd.DataFrame({"user": range(20), "item": 7, "stars": 3.5}), {}, "read_edgelist"),
        (np.eye(3), {"rank": 0}, "rank"),
        (np.eye(3), {"rank": "best"}, "rank"),
        (np.eye(3), {"method": "als"}, "method"),
        (np.eye(3), {"validation_fraction": 1}, "validation_fraction"),
        (np.eye(3), {"sampling_rate": 0.5}, "one-shot"),
        (np.random.default_rng(0).normal(size=(60, 50)), {"method": "one-shot"}, "finds nothing"),
    ],
)
def test_bad_input_is_refused(X, options, message):
    with pytest.raises(ss.InputError, match=message):
        MatrixCompletion(**options).fit(X)


def test_bad_questions_are_refused(named):
    with pytest.raises(NotFittedError):
        MatrixCompletion().predict(0, 0)
    for options in ({"level": 95}, {"kind": "both"}):
        with pytest.raises(ss.InputError, match=next(iter(options))):
            named[2].predict_interval("u0", 0, **options)


def test_warnings_say_when_a_fit_falls_short():
    X = planted(0, rank=6, rate=0.25)[1]
    with pytest.warns(ss.ConvergenceWarning, match="max_iter"):
        assert not fit(X, max_iter=1).converged_
    with pytest.warns(UserWarning, match="Raise `max_rank`"):
        fit(X, max_rank=2)
    with pytest.warns(UserWarning, match="worse than the mean"):
        fit(X + 10, 1, method="one-shot")
    with pytest.warns(ss.ConvergenceWarning, match="too narrow"):
        fit(X, 7, method="one-shot", solver=ss.RsRSVD(power=0), validation_fraction=0)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.filterwarnings("ignore:.*no observed entry")
def test_tiny_matrices_give_finite_ordered_intervals(seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(1, 6, rng.integers([1, 2], 9)).astype(float)
    X[rng.random(X.shape) < 0.4] = np.nan
    X[0, :2] = 1, 5
    model = fit(X)
    lower, upper = model.predict_interval(*np.indices(X.shape))
    assert (lower <= everything(model)).all() and (everything(model) <= upper).all()
    assert everything(model).min() > -5 and everything(model).max() < 11


def test_calibration_plot_shows_the_validation(named):
    points = named[2].plot_calibration().lines[-1]
    assert dict(points.get_xydata().tolist()) == named[2].validation_.coverage


@pytest.mark.parametrize("offset", [0, 5])
def test_movielens_with_defaults(data_dir, offset):
    ratings = pd.read_csv(data_dir / "movielens-small" / "ratings.csv")
    train, test = (ratings[(ratings.index % 10 == offset) == held] for held in (False, True))
    model = fit(ss.read_edgelist(train, bipartite=True, weight="rating"))
    interval = model.predict_interval(test.userId, test.movieId, level=0.9)
    assert rmse(model.predict(test.userId, test.movieId), test.rating) < 0.86
    assert 0.88 < coverage(interval, test.rating) < 0.92

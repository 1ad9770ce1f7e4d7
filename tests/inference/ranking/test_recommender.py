import gc
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import streamsvd as ss
from streamsvd.inference import MatrixCompletion, Recommender
from streamsvd.inference.ranking import fitting
from streamsvd.inference.ranking.als import Objective, Penalties, axes_of
from streamsvd.inference.ranking.picks import Picks, Strength
from streamsvd.panels.arrays import load
from streamsvd.storage.arrays import MemoryArray

FIXTURES = Path(__file__).parents[2] / "fixtures"
FIXED = {"rank": 6, "penalty": 1.0, "confidence": 4.0, "validation_fraction": 0}


def planted(seed=0, shape=(400, 240), groups=6):
    """Clicks, where row and column ``i`` are in group ``i % groups``; and more to predict."""
    rng = np.random.default_rng(seed)
    same = np.arange(shape[0])[:, None] % groups == np.arange(shape[1]) % groups
    clicks = rng.random(shape) < np.where(same, 0.5, 0.01) * rng.uniform(0.5, 1.5, shape[1])
    later = rng.random(shape) < 0.2
    return (clicks & ~later).astype(float), clicks & later


def fit(X, **options):
    return Recommender(random_state=0, **options).fit(X)


def scores(model):
    return model.row_factors_ @ model.col_factors_.T


def recall(table, later):
    hits = np.bincount(table.row, later[table.row, table.column], len(later))
    return np.mean(hits[later.any(axis=1)] / later.sum(axis=1)[later.any(axis=1)])


@pytest.fixture(scope="module")
def tuned():
    X, later = planted()
    return X, later, fit(sp.csr_array(X))


@pytest.fixture
def model(tuned):
    return pickle.loads(pickle.dumps(tuned[2]))


@pytest.mark.parametrize("width", [16, 48])
def test_rows_reach_the_weighted_least_squares_solution(width, cramped):
    rng = np.random.default_rng(width)
    X = np.where(rng.random((150, 140)) < 0.1, rng.integers(1, 30, (150, 140)), 0.0)
    Y = (np.linalg.qr(rng.normal(size=(140, width)))[0] * rng.uniform(1, 9, width)).astype("f4")
    with cramped():
        picks = Picks.of(ss.as_operator(sp.csr_array(X)))
        objective = Objective.of(picks, Penalties(0.3, 5.0, Strength(1.0, 2.0)))
        axes = axes_of(MemoryArray(Y), picks.col_counts, objective.of_columns)
        start = MemoryArray(np.ones((150, width), "f4"))
        found = load(objective.solved(start, MemoryArray(Y), axes, 12))

    own, others = objective.of_rows((X > 0).sum(axis=1)), objective.of_columns((X > 0).sum(axis=0))
    weights = others[:, 2] * (1 + (X > 0) * np.outer(own[:, 0], others[:, 0]))
    for row, weight, target, penalty in zip(
        found, weights, np.log1p(X) / 2, own[:, 1], strict=True
    ):
        H = Y.T * weight @ Y + penalty * np.eye(width)
        assert_allclose(row, np.linalg.solve(H, Y.T @ (weight * target)), atol=1e-4)


def test_lists_nearly_match_the_true_chances_and_validation_says_so(tuned):
    X, later, model = tuned
    table = model.recommend(range(400))
    assert np.mean(table.row % 6 == table.column % 6) > 0.99
    assert 4 <= model.rank_ <= 16 and model.personal_
    found = model.validation_
    assert found.recall > 4 * found.popularity_recall
    assert found.chance_recall == pytest.approx(10 / (240 - 0.9 * X.sum(axis=1).mean()), rel=0.02)
    assert found.recall == pytest.approx(recall(table, later), abs=0.08)
    assert f"{found.popularity_recall:.3f}" in str(found)


def test_lists_are_the_best_unseen_scores(tuned, monkeypatch):
    monkeypatch.setattr("streamsvd.inference.lowrank.lists._COLUMNS", 64)
    X, _, model = tuned
    asked, among = [399, 4, 4, *range(100, 200)], np.arange(130, 240, 3)
    expected = np.where(X > 0, -np.inf, scores(model))[asked]
    table = model.recommend(asked, 7)
    assert_array_equal(table.row, np.repeat(asked, 7))
    assert_allclose(table.score, -np.sort(-expected)[:, :7].ravel(), rtol=1e-4)
    assert_allclose(table.score, scores(model)[table.row, table.column], rtol=1e-4)
    table = model.recommend(asked, 3, among=set(among))
    assert_array_equal(table.column, among[np.argsort(-expected[:, among])[:, :3]].ravel())
    assert len(model.recommend(4, 999)) == (X[4] == 0).sum()
    assert len(model.recommend(4, 999, skip_seen=False)) == 240
    assert model.recommend([]).empty and model.recommend(4, among=[]).empty


def test_similar_columns_are_the_nearest_by_cosine(tuned):
    model = tuned[2]
    table = model.similar([5, 17], 4)
    unit = model.col_factors_[:, :-1] / np.linalg.norm(model.col_factors_[:, :-1], axis=1)[:, None]
    cosines = (unit @ unit.T - 2 * np.eye(240))[[5, 17]]
    assert list(table) == ["column", "rank", "similar", "score"]
    assert_allclose(table.score, -np.sort(-cosines)[:, :4].ravel(), atol=1e-5)
    assert (table.similar % 6 == 5).all() and (table.similar != table.column).all()
    assert model.similar(5, among=[0, 5, 11]).similar.tolist() == [11, 0]


def test_every_form_of_input_any_memory_limit_and_workers_agree(cramped, client):
    X = planted(1, (160, 140))[0] * np.random.default_rng(0).integers(1, 9, (160, 140))
    expected = scores(fit(sp.csr_array(X), **FIXED))
    for form in X, np.where(X, X, np.nan), sp.csc_array(1e-9 * X), pd.DataFrame(X):
        assert_allclose(scores(fit(form, **FIXED)), expected, atol=1e-3)
    for place in cramped, client.as_current:
        with place():
            model = fit(sp.csr_array(X), **FIXED)
            found, table = np.asarray(scores(model)), model.fold_in(160, [0, 6]).recommend([3, 160])
        assert_allclose(found, expected, atol=1e-3)
        assert_allclose(table.score[:10], expected[3, table.column[:10]], atol=1e-3)
        assert (table.column[10:] % 6 == 0).all()


def test_the_choice_of_settings_does_not_depend_on_memory(cramped):
    X = sp.csr_array(planted(2, (200, 140))[0])
    expected = fit(X, max_rank=16, confidence=4)
    with cramped(1_000_000):
        model = fit(X, max_rank=16, confidence=4)
    assert (model.rank_, model.penalty_) == (expected.rank_, expected.penalty_)
    assert model.validation_.recall == pytest.approx(expected.validation_.recall, abs=0.005)


@pytest.mark.parametrize("bytes_to_copy", [1, 1 << 40], ids=["copied", "in place"])
def test_large_data_is_tuned_on_a_sample_of_rows(tuned, monkeypatch, bytes_to_copy):
    monkeypatch.setattr(fitting, "_BYTES_TO_COPY", bytes_to_copy)
    monkeypatch.setattr(fitting, "_SAMPLED_ENTRIES", 3000)
    monkeypatch.setattr(fitting, "_MOST_SCORED_ROWS", 100)
    X, later, whole = tuned
    model = fit(sp.csr_array(X))
    assert model.validation_.n_rows < 0.8 * whole.validation_.n_rows
    found, expected = (recall(each.recommend(range(400)), later) for each in (model, whole))
    assert found > 0.9 * expected


def test_dislikes_are_seen_and_draw_nothing_like_them():
    X = planted()[0]
    X[0], X[0, 0:60:6], X[0, 1:90:6] = 0, 1, -1
    table = fit(sp.csr_array(X), **FIXED).recommend(0, 999)
    assert (table.column[:20] % 6 == 0).all()
    assert set(table.column) == set(np.flatnonzero(X[0] == 0))


@pytest.mark.parametrize("saved", [False, True])
def test_dislikes_stay_dislikes_when_a_row_is_updated(saved, cramped, tmp_path):
    X = planted()[0]
    X[0], X[0, 0:30:6], X[0, 1:90:6] = 0, 1, -1
    had = np.flatnonzero(X[0])
    with cramped():
        model = fit(sp.csr_array(X), **FIXED).fold_in(400, had, X[0, had])
        if saved:
            model.save(tmp_path / "model.zarr")
            model = Recommender.load(tmp_path / "model.zarr")
        model.fold_in([0, 400], 36).fold_in(401, [*had, 36], [*X[0, had], 1])
        *updated, at_once = np.asarray(scores(model))[-3:]
    assert_allclose(updated, [at_once, at_once], atol=1e-5)
    assert (np.argsort(-at_once)[:20] % 6 == 0).all()


@pytest.mark.parametrize("names", [np.arange(60), np.array([f"n{at}" for at in range(60)])])
def test_a_node_that_is_updated_is_not_listed_to_itself(names):
    edges = names[np.argwhere(np.triu(np.random.default_rng(0).random((60, 60)) < 0.2, 1))]
    model = fit(ss.read_edgelist(pd.DataFrame(edges, columns=["source", "target"])), **FIXED)
    model.fold_in("visitor", names[:2]).fold_in(names[3], names[8], replace=True)
    assert set(model.recommend(names[3], 99).column) == set(np.delete(names, [3, 8]))
    assert set(model.recommend("visitor", 99).column) == set(names[2:])


def test_a_graph_hides_both_directions_and_never_lists_a_node_to_itself():
    rng = np.random.default_rng(0)
    model = fit(ss.read_edgelist(np.argwhere(np.triu(rng.random((300, 300)) < 0.05, 1))), rank=64)
    table = model.recommend(range(300), 999)
    assert (table.row != table.column).all()
    # A mirror image left in the fit would give the held-out edge away.
    assert model.validation_.recall < 2 * model.validation_.chance_recall


def test_popularity_ranks_where_nothing_is_personal():
    rng = np.random.default_rng(0)
    X = rng.random((500, 100)) < 0.5 / np.arange(1, 101) ** 0.7
    X[:, 0] = True
    with pytest.warns(UserWarning, match="worse than popularity"):
        model = fit(sp.csr_array(X.astype(float)), rank=32, penalty=0.05, confidence=4)
    table = model.recommend(7, 999)
    assert not model.personal_ and table.score.is_monotonic_decreasing
    assert_allclose(table.score, X.mean(axis=0)[table.column], rtol=1e-6)


def test_rows_and_columns_with_nothing_to_go_on_are_reported():
    X = planted()[0]
    X[[3, 9]] = X[:, 5] = 0
    with pytest.warns(UserWarning, match=r"2 row\(s\) and 1 column"):
        model = fit(X, **FIXED)
    assert (model.unobserved_rows_.tolist(), model.unobserved_columns_.tolist()) == ([3, 9], [5])
    for asked in 3, "stranger":
        with pytest.warns(UserWarning, match=f"nothing to go on.*{asked}"):
            table = model.recommend(asked, 999)
        assert_allclose(table.score, np.sort(X.mean(axis=0))[:0:-1], rtol=1e-6)
    with pytest.warns(UserWarning, match="They get no list"):
        table = model.similar([5, 6], 999)
    assert set(table.column) == {6} and 5 not in set(table.similar)


@pytest.mark.filterwarnings("error")
def test_mostly_unseen_ids_are_refused_with_both_spellings(model):
    for asked, shown in [
        ("0000012", "'0000012', and has 12"),
        (["u1", "u2", 3], "'u2', and has ids"),
    ]:
        for ask in model.recommend, model.similar, lambda ids: model.recommend(0, among=ids):
            with pytest.raises(ss.InputError, match=shown):
                ask(asked)
        with pytest.raises(ss.InputError, match=shown):
            model.fold_in("new", asked)
    assert len(model.recommend(["u1", "u2"], 3, allow_unseen=True)) == 6


def test_a_row_that_is_folded_in_gets_what_a_fit_gave_it():
    X = planted()[0] * np.random.default_rng(0).integers(1, 50, (400, 240))
    model = fit(sp.csr_array(X), **FIXED)
    before, (rows, columns) = scores(model), np.nonzero(X[:20])
    model.fold_in(400 + rows, columns, X[rows, columns])
    assert_allclose(scores(model)[:400], before, atol=1e-6)
    assert_allclose(scores(model)[400:], before[:20], atol=0.01)
    assert set(model.recommend(405, 999).column) == set(np.flatnonzero(X[5] == 0))


def test_known_rows_are_updated(tuned, model, tmp_path):
    X, others = tuned[0], model.row_factors_[2:]
    had = np.flatnonzero(X[0])
    model.fold_in([[0], [500]], [1, 7, 7]).fold_in(501, [*had, 1, 7])
    model.fold_in(1, [2, 8, 14], replace=True).fold_in(500, 13)
    model.save(tmp_path / "model.zarr")
    for grown in model, Recommender.load(tmp_path / "model.zarr"):
        assert grown.row_ids_.tolist() == [*range(2, 400), 0, 501, 1, 500]
        assert_array_equal(grown.row_factors_[:398], others)
        assert_allclose(scores(grown)[398], scores(grown)[399], atol=1e-5)
        for row, seen in (0, {*had, 1, 7}), (1, {2, 8, 14}), (500, {1, 7, 13}):
            assert set(grown.recommend(row, 999).column) == set(range(240)) - seen
        assert (grown.recommend(1).column % 6 == 2).all()
        grown.write_recommendations(tmp_path / "all.parquet", 2, overwrite=True)
        written = pd.read_parquet(tmp_path / "all.parquet")
        pd.testing.assert_frame_equal(written, grown.recommend(grown.row_ids_, 2))


def test_saved_and_pickled_models_outlive_their_data(cramped, tmp_path):
    users, items = np.nonzero(planted(3, (140, 70))[0])
    edges = pd.DataFrame({"user": [f"u{user}" for user in users], "item": 10 * items})
    with cramped():
        model = fit(ss.read_edgelist(edges, bipartite=True), **FIXED)
    expected, parameters = model.recommend(["u3", "u70"]), model.get_params()
    model.save(tmp_path / "model.zarr")
    with pytest.raises(ss.InputError, match="overwrite"):
        model.save(tmp_path / "model.zarr")
    pickled = pickle.dumps(model)
    del model
    gc.collect()
    with cramped(1000):
        on_disk = Recommender.load(tmp_path / "model.zarr")
    for copy in on_disk, pickle.loads(pickled):
        pd.testing.assert_frame_equal(copy.recommend(["u3", "u70"]), expected)
        assert clone(copy).get_params() == parameters
    with pytest.raises(ss.InputError, match="a fitted Recommender"):
        MatrixCompletion.load(tmp_path / "model.zarr")


@pytest.mark.parametrize(("version", "row"), [(1, "new"), (2, "u0")])
def test_a_model_of_each_version_still_loads(version, row):
    model = Recommender.load(FIXTURES / f"recommender-v{version}.zarr")
    model.fold_in(row, [0, 30], [9, 1])
    expected = pd.read_csv(FIXTURES / f"recommender-v{version}.csv")
    table = model.recommend(expected.row.unique(), 3)
    pd.testing.assert_frame_equal(table, expected, rtol=1e-4, check_dtype=False)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.filterwarnings("ignore:.*no positive entry")
def test_tiny_matrices_give_finite_scores(seed):
    rng = np.random.default_rng(seed)
    X = (rng.random(rng.integers(1, 7, 2)) < seed / 7).astype(float)
    X[0, 0] = 1
    model = fit(sp.csr_array(X))
    assert model.validation_ is None and np.isfinite(scores(model)).all()


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (np.zeros((4, 3)), {}, "no entries"),
        (-sp.eye_array(5), {}, "No entry is positive"),
        ([[1, 2], [np.inf, 3]], {}, "infinity"),
        (pd.DataFrame({"user": range(1, 30), "item": 7}), {}, "read_edgelist"),
        (np.eye(3), {"rank": 0}, "rank"),
        (np.eye(3), {"penalty": 0}, "penalty"),
        (np.eye(3), {"confidence": "high"}, "confidence"),
        (np.eye(3), {"validation_fraction": 1}, "validation_fraction"),
    ],
)
def test_bad_input_is_refused(X, options, message):
    with pytest.raises(ss.InputError, match=message):
        fit(X, **options)


def test_an_unfitted_model_says_so():
    with pytest.raises(NotFittedError):
        Recommender().recommend(0)


@pytest.mark.parametrize("form", [np.asarray, lambda X: sp.csr_array(np.nan_to_num(X))])
def test_a_completion_lists_by_interest(tuned, form, tmp_path):
    X, later, recommender = tuned
    ratings = np.where(X, np.random.default_rng(0).integers(1, 6, X.shape), np.nan)
    model = MatrixCompletion(2, tol=0.1, random_state=0).fit(form(ratings))
    model.save(tmp_path / "unasked.zarr")
    table = model.recommend(range(400))
    assert list(table) == ["row", "rank", "column", "estimate"]
    assert_allclose(table.estimate, model.predict(table.row, table.column))
    assert recall(table, later) > 0.9 * recall(recommender.recommend(range(400)), later)
    assert recall(table, later) > 3 * recall(model.recommend(range(400), by="rating"), later)

    model.save(tmp_path / "asked.zarr")
    copies = [MatrixCompletion.load(tmp_path / f"{name}.zarr") for name in ("unasked", "asked")]
    for copy in model, *copies:
        copy.fold_in("visitor", [1, 7, 13], 4.0)
        pd.testing.assert_frame_equal(copy.recommend(range(400)), table)
        assert (copy.recommend("visitor").column % 6 == 1).all()


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("v1/completion-*")), ids=lambda path: path.name
)
def test_completions_of_the_first_release_list_by_interest(path):
    model = MatrixCompletion.load(path)
    asked = model.row_ids_[-3:]
    tables = (
        model.recommend(asked, model.shape_[1], by=by, allow_unseen=True).drop(columns="rank")
        for by in ("interest", "rating")
    )
    pd.testing.assert_frame_equal(
        *(table.sort_values(["row", "column"], ignore_index=True) for table in tables)
    )

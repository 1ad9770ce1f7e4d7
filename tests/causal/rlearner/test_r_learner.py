"""The R-learner's estimates: against dense formulas, EconML and known effects."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer

from bench.thesis import nhefs
from bench.thesis.dose_designs import (
    ADDITIVE,
    BETA,
    DISCOUNT,
    FERTILISER,
    INTERACTING,
    UNIFORM,
    beta_mean,
)
from streamsvd.causal import BiasWarning, OverlapWarning, RLearner, dose_basis

COVARIATES = ["x1", "x2", "x3", "x4", "x5"]
POINTS = pd.DataFrame({"x1": [0.2, 0.5, 0.9], "t": [0.3, 0.75, 0.6]})
pytestmark = pytest.mark.filterwarnings("error::streamsvd.causal.BiasWarning")


def draw(design, n, seed=0):
    return design.draw(n, np.random.default_rng(seed))


def numbers(frame):
    return frame[["estimate", "se"]].to_numpy()


def assert_near(frame, truth, largest_se):
    assert (np.abs(frame.estimate - truth) < 3.5 * frame.se).all()
    assert frame.se.max() < largest_se


def even_splines(values, intervals, at=None):
    knots = np.linspace(values.min(), values.max(), intervals + 1)
    return dose_basis(values if at is None else at, knots)


def kronecker(left, right):
    return (left[:, :, None] * right[:, None]).reshape(len(left), -1)


def cross_fitted(design, targets, folds, ridge=0.0):
    predicted = np.empty(targets.shape)
    for own in (folds == fold for fold in np.unique(folds)):
        gram = design[~own].T @ design[~own] + ridge * np.eye(design.shape[1])
        predicted[own] = design[own] @ np.linalg.pinv(gram, 1e-12) @ design[~own].T @ targets[~own]
    return predicted


class Dense:
    """The R-loss with every matrix formed, on 3 intervals a confounder."""

    OPTIONS = (("knots", "uniform"), ("nuisance_intervals", 3), ("nuisance_interactions", False))

    def __init__(self, n=1500, design=ADDITIVE):
        self.rows = rows = draw(design, n).assign(fold=np.arange(n) % 5)
        self.u = np.hstack([even_splines(rows[name], 3) for name in COVARIATES])
        self.r = rows.y.to_numpy() - cross_fitted(self.u, rows.y.to_numpy(), rows.fold.to_numpy())

    def matrices(self, across, along):
        """d, Psi and the contrasts at POINTS."""
        rows = self.rows
        b, psi = even_splines(rows.x1, across), even_splines(rows.t, along)
        d = kronecker(b, psi - cross_fitted(self.u, psi, rows.fold.to_numpy()))
        contrast = even_splines(rows.t, along, POINTS.t) - even_splines(rows.t, along, [0.0])
        return d, kronecker(b, psi), kronecker(even_splines(rows.x1, across, POINTS.x1), contrast)

    def fit(self, **options):
        model = RLearner(0.0, **dict(self.OPTIONS) | options)
        return model.fit(self.rows, outcome="y", treatment="t", fold="fold", **ADDITIVE.roles)


@pytest.mark.parametrize("rho", [None, 0.3])
def test_estimates_and_sandwich_equal_dense_formulas(rho):
    dense = Dense()
    d, psi, v = dense.matrices(2, 3)
    bread = np.linalg.pinv(d.T @ d, 1e-10)
    if rho:
        bread = (1 + rho) * np.linalg.inv(d.T @ d + rho * psi.T @ psi)
    phi = bread @ d.T @ dense.r
    scores = d * ((dense.r - d @ phi) / (1 - np.einsum("ij,jk,ik->i", d, bread, d)))[:, None]
    expected = np.column_stack([v @ phi, np.linalg.norm(scores @ bread @ v.T, axis=0)])
    model = dense.fit(n_intervals=(2, 3), rho=rho)
    assert_allclose(numbers(model.effect(POINTS)), expected, rtol=1e-4)
    assert model.n_passes_ == 4


def test_tuning_without_passes_equals_refitting_each_rung():
    dense = Dense()
    dense.rows["y"] += (wave := np.sin(9 * dense.rows.t.to_numpy()))
    dense.r += wave - cross_fitted(dense.u, wave, dense.rows.fold.to_numpy())
    scores, rungs = [], [1, 2, 3, 4, 6, 12]
    for rung in rungs[:-1]:
        d = dense.matrices(rung, rung)[0]
        squares = np.sum((dense.r - d @ np.linalg.lstsq(d, dense.r, 1e-8)[0]) ** 2)
        scores.append(squares / (1 - (rung + 2) * (rung + 1) / len(d)) ** 2)
    best, model = int(np.argmin(scores)), dense.fit()
    assert best > 0
    chosen, higher = (dense.fit(n_intervals=rung).effect(POINTS) for rung in rungs[best : best + 2])
    assert_allclose(model.predict(POINTS).estimate, chosen.estimate, rtol=1e-6)
    assert_allclose(numbers(model.effect(POINTS)), numbers(higher), rtol=1e-6)


def test_the_thesis_estimator_equals_algorithms_5_and_6():
    dense, scores = Dense(800), {}
    for sizes in [(across, along) for across in (2, 3, 4) for along in (2, 3, 4)]:
        d, psi, _ = dense.matrices(*sizes)
        gram, penalty, cross = d.T @ d, psi.T @ psi, d.T @ dense.r
        for rho in np.arange(1, 101) * 0.005:
            inverse = np.linalg.inv(gram + rho * penalty)
            squares = np.sum((dense.r - d @ (inverse @ cross)) ** 2)
            scores[*sizes, rho] = squares / (1 - np.trace(inverse @ gram) / len(d)) ** 2
    across, along, rho = min(scores, key=scores.get)
    d, psi, v = dense.matrices(across + 1, along + 1)
    system, y = d.T @ d + rho * psi.T @ psi, dense.rows.y.to_numpy()
    values, vectors = np.linalg.eigh(system)
    bread = (vectors / values)[:, across + 3 :] @ vectors[:, across + 3 :].T
    features = np.hstack([dense.u, dense.matrices(5, 5)[1]])
    ridge = np.repeat([1e-5, 0.05], [dense.u.shape[1], 49])
    y = y - np.median(y)
    errors = y - cross_fitted(features, y, dense.rows.fold.to_numpy(), ridge)

    model = dense.fit(method="thesis")
    found = model.effect(POINTS)
    assert_allclose(model.tuning_.rho, rho)
    assert_allclose(found.estimate, v @ np.linalg.solve(system, d.T @ dense.r), rtol=1e-4)
    assert_allclose(
        found.se, np.linalg.norm((d * errors[:, None]) @ bread @ v.T, axis=0), rtol=1e-4
    )


def test_agreement_with_econml():
    dml = pytest.importorskip("econml.dml")
    dense = Dense(5000)
    rows = dense.rows

    def splines(n_knots):
        return SplineTransformer(n_knots, 2, include_bias=False, extrapolation="continue")

    knots = np.linspace(rows[COVARIATES].min(), rows[COVARIATES].max(), 4)
    regression = make_pipeline(splines(4).set_params(knots=knots), LinearRegression())
    folds = [(np.flatnonzero(rows.fold != j), np.flatnonzero(rows.fold == j)) for j in range(5)]
    bases = {"featurizer": splines(7), "treatment_featurizer": splines(7)}
    peer = dml.LinearDML(model_y=regression, model_t=regression, cv=folds, **bases)
    peer.fit(rows.y, rows[["t"]], X=rows[["x1"]], W=rows[COVARIATES[1:]])
    expected = peer.effect_inference(POINTS[["x1"]], T0=0.0, T1=POINTS[["t"]])
    for options in ({}, {"outcome_model": regression, "treatment_model": regression}):
        found = dense.fit(n_intervals=6, **options).effect(POINTS)
        assert_allclose(found.estimate, expected.point_estimate, rtol=1e-5)
        assert_allclose(found.se, expected.stderr, rtol=0.03)  # EconML ignores leverage


def test_precomputed_columns_equal_the_built_in_regression():
    dense = Dense()
    rows, expected = dense.rows, dense.fit(n_intervals=3).effect(POINTS)
    names, knots = list("abcde"), np.linspace(rows.t.min(), rows.t.max(), 4)
    rows[names] = cross_fitted(dense.u, dose_basis(rows.t, knots), rows.fold.to_numpy())
    rows["m"] = rows.y - dense.r
    model = dense.fit(n_intervals=3, knots={"t": knots}, outcome_model="m", treatment_model=names)
    assert_allclose(numbers(model.effect(POINTS)), numbers(expected), rtol=1e-3)
    assert model.n_passes_ == 3


@pytest.mark.filterwarnings("ignore::streamsvd.causal.OverlapWarning")
@pytest.mark.parametrize("design", [UNIFORM, BETA, FERTILISER, DISCOUNT], ids=range(4))
def test_intervals_cover(design):
    covered = []
    for seed in range(40):
        model = design.fit(RLearner(design.reference), draw(design, 2000, seed))
        found = model.effect(design.points, level=0.9)
        covered.append((found.lower <= design.truth) & (design.truth <= found.upper))
    assert 0.82 <= np.mean(covered) <= 0.97  # three standard errors, as points are correlated


def test_confounding_by_an_interaction_is_found():
    model = INTERACTING.fit(RLearner(0.0, n_intervals=1), draw(INTERACTING, 100_000))
    assert_near(model.effect(INTERACTING.points), 1.6875, 0.007)


def test_confounding_by_three_variables_is_found():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.uniform(-1, 1, (30_000, 4)), columns=list("abcd"))
    rows["t"] = 2 * rows.a * rows.b * rows.c + rng.normal(size=len(rows))
    rows["y"] = rows.t + 3 * rows.a * rows.b * rows.c + rng.normal(size=len(rows))
    model = RLearner(0).fit(rows, outcome="y", treatment="t", confounders=list("abcd"))
    assert_near(model.effect(t=1), 1, 0.025)


def test_rough_confounding_is_found_or_else_noticed():
    rows = draw(ADDITIVE, 30_000)
    rows["t"] += 0.3 * np.sin(60 * rows.x2)
    rows["y"] += np.sin(60 * rows.x2) - ADDITIVE.response(draw(ADDITIVE, 30_000)) + rows.t
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", BiasWarning)  # the smaller basis may well be too coarse
        assert_near(ADDITIVE.fit(RLearner(0.0), rows).effect(POINTS), POINTS.t, 0.03)
    with pytest.warns(BiasWarning) as caught:
        ADDITIVE.fit(RLearner(0.0, nuisance_intervals=4, nuisance_features=False), rows)
    assert any("misses a pattern in x2 that" in str(warning.message) for warning in caught)


def test_a_missed_interaction_is_noticed():
    model = RLearner(0.0, n_intervals=1, nuisance_interactions=False)
    with pytest.warns(BiasWarning, match="misses a pattern in x2 x x3"):
        INTERACTING.fit(model, draw(INTERACTING, 5000))


def test_learners_on_too_small_a_sample_are_noticed():
    learner = KNeighborsRegressor(50)
    options = {"outcome_model": learner, "treatment_model": learner, "n_folds": 2}
    with pytest.warns(BiasWarning, match="poorer nuisance models"):
        model = RLearner(0.0, n_intervals=1, sample_size=2000, **options)
        INTERACTING.fit(model, draw(INTERACTING, 10_000))


def test_an_effect_too_rough_for_the_ladder_is_noticed():
    rows = draw(ADDITIVE, 3000)
    with pytest.warns(BiasWarning, match="could not be fully undersmoothed"):
        ADDITIVE.fit(RLearner(0.0), rows.assign(y=rows.y + 3 * np.sin(30 * rows.t)))


def beta_law(rows):
    return stats.beta(mean := beta_mean(rows.x1, rows.x2), 1 - mean)


@pytest.mark.parametrize(
    ("design", "law"), [(UNIFORM, stats.uniform()), (BETA, beta_law), (BETA, "beta")], ids=range(3)
)
def test_a_law_of_the_treatment_agrees_with_regressions(design, law):
    rows = draw(design, 1500)
    options = {"n_intervals": 4, "nuisance_features": False}
    found = design.fit(RLearner(0.0, treatment_law=law, **options), rows).effect(design.points)
    expected = design.fit(RLearner(0.0, **options), rows).effect(design.points)
    assert_near(found, design.truth, 0.2)
    assert (np.abs(found.estimate - expected.estimate) < expected.se).all()


def test_a_fitted_normal_law():
    rng = np.random.default_rng(0)
    x = rng.normal(size=5000)
    t = 50 + 4 * x + 5 * rng.normal(size=5000)
    rows = pd.DataFrame({"x": x, "t": t, "y": t / 10 + 2 * x + rng.normal(size=5000), "flat": 5.0})
    model = RLearner(50, treatment_law="normal", outcome_model="flat")
    model.fit(rows, outcome="y", treatment="t", confounders="x")
    assert_near(model.effect(t=[45, 55]), [-0.5, 0.5], 0.15)


@pytest.mark.parametrize("sieve", ["auto", "pairwise"])
@pytest.mark.parametrize("binary", [False, True])
def test_five_modifiers_among_ten_covariates(binary, sieve):
    rng = np.random.default_rng(0)
    x = rng.random((10, 4000))
    mean = expit(x[0] + x[5] - x[6] - 0.5)
    t = (rng.random(4000) < mean) * 1.0 if binary else rng.beta(2 * mean, 2 - 2 * mean)
    y = np.sin(2 * x[5]) + x[6] ** 2 + x[0] + np.sin(np.pi * t) * x[0] + t**2 * (x[1] - x[2] ** 2)
    rows = pd.DataFrame(x.T, columns=list("abcdefghij")).assign(t=t, y=rng.normal(y, 0.3))
    model = RLearner(0, sieve=sieve, n_intervals=(1, 3))
    model.fit(rows, outcome="y", treatment="t", modifiers=list("abcde"), confounders=list("fghij"))
    points = pd.DataFrame({name: [0.25, 0.5, 0.75] for name in "abcde"})
    truth = [0.1875, 0.25, 0.1875] if binary else [0.2969, 0.5625, 0.6358]
    assert_near(model.effect(points, t=1 if binary else [0.5, 0.5, 0.75]), truth, 0.15)


def test_two_modifiers_interact():
    rows = draw(ADDITIVE, 8000)
    rows["y"] += 4 * rows.t * (rows.x1 - 0.5) * (rows.x5 - 0.5)
    roles = {"modifiers": ["x1", "x5"], "confounders": COVARIATES}
    model = RLearner(0.0).fit(rows, outcome="y", treatment="t", **roles)
    found = model.effect({"x1": [0.9, 0.9], "x5": [0.1, 0.9]}, t=0.8)
    assert_near(found, 0.8 * 1.9 + 0.64 + np.array([-0.512, 0.512]), 0.11)


def test_a_binary_treatment_is_the_ordinary_r_learner():
    rows = draw(ADDITIVE, 1000).assign(t=lambda rows: rows.t > 0.5, e=lambda rows: rows.x4, m=1.0)
    model = RLearner(False, outcome_model="m", treatment_model="e", average="weighted")
    model.fit(rows, outcome="y", treatment="t")
    d = rows.t - rows.e
    assert_allclose(model.effect(t=True).estimate, d @ (rows.y - 1) / (d @ d))


@pytest.mark.parametrize("learner", [None, LogisticRegression()])
def test_a_categorical_treatment(learner):
    rng = np.random.default_rng(0)
    x = rng.random(6000)
    arm = np.argmax(np.outer(x, [0, 1, -1]) + rng.gumbel(size=(6000, 3)), axis=1)
    rows = pd.DataFrame({"x": x, "t": np.array(["none", "call", "mail"])[arm]})
    rows["y"] = 3 * x + np.choose(arm, [0, 2 * x, 1]) + rng.normal(0, 0.5, 6000)
    model = RLearner("none", treatment_model=learner)
    model.fit(rows, outcome="y", treatment="t", modifiers="x")
    assert_near(model.effect({"x": [0.2, 0.8]}, grid=["call", "mail"]), [0.4, 1, 1.6, 1], 0.06)
    assert model.best_dose({"x": [0.2, 0.8]}).t.tolist() == ["mail", "call"]


def test_strata_equal_separate_fits():
    rows = draw(BETA, 3000).assign(fold=np.arange(3000) % 4)
    roles = {"outcome": "y", "treatment": "t", "fold": "fold"}
    together = RLearner(0.0).fit(rows, **roles, **BETA.roles).effect(BETA.points)
    alone = RLearner(0.0).fit(rows[rows.x1 == 1], modifiers="x2", **roles)
    assert_allclose(numbers(together[3:]), numbers(alone.effect(BETA.points[3:])), rtol=1e-9)


def test_many_levels_as_indicators():
    rows = draw(ADDITIVE, 20_000).assign(shop=lambda rows: rows.index % 60)
    rows["y"] += rows.t * (rows.shop == 7)
    model = RLearner(0.0, stratify=False, n_intervals=1)
    roles = {"modifiers": ["x1", "shop"], "confounders": COVARIATES, "categorical": "shop"}
    model.fit(rows, outcome="y", treatment="t", **roles)
    assert_near(model.effect({"x1": 0.5, "shop": [6, 7]}, t=0.75), [1.6875, 2.4375], 0.1)


@pytest.mark.filterwarnings("ignore::streamsvd.causal.OverlapWarning")
@pytest.mark.parametrize("shape", ["cauchy", "lognormal", "five doses", "rounded", "mostly zero"])
def test_awkward_treatments_and_a_wild_confounder(shape):
    rng, n = np.random.default_rng(1), 6000
    wild = rng.standard_cauchy(n)
    push = np.tanh(wild) + rng.normal(size=n)
    t = {
        "cauchy": push + rng.standard_cauchy(n),
        "lognormal": np.exp(1.5 * push),
        "five doses": np.clip(push.round() + 2, 0, 4),
        "rounded": (2 * push).round(),
        "mostly zero": np.maximum(push - 1, 0) * 3,
    }[shape]
    rows = pd.DataFrame({"w": wild, "t": t, "y": np.tanh(wild) + t / 2 + rng.normal(0, 0.5, n)})
    model = RLearner(1.0).fit(rows, outcome="y", treatment="t", confounders="w")
    assert_near(model.effect(t=[0.5, 3]), [-0.25, 1], 0.1)
    assert model.tuning_.extreme_rows[0] < 40


def test_poor_overlap_is_flagged_and_never_looks_precise():
    rng = np.random.default_rng(0)
    x = rng.random(5000)
    t = x + 0.4 * rng.random(5000)
    rows = pd.DataFrame({"x": x, "t": t, "y": t + rng.normal(0, 0.3, 5000)})
    with pytest.warns(OverlapWarning, match="Overlap is poor"):
        model = RLearner(0.7, n_intervals=4).fit(rows, outcome="y", treatment="t", modifiers="x")
    with pytest.warns(OverlapWarning, match="2 of 3 effects"):
        found = model.effect({"x": [0.5, 0.5, 0.05]}, t=[0.8, 1.35, 0.2])
    assert found.outside.tolist() == [False, True, True]
    assert (found.se[1:] > 10 * found.se[0]).all()


def test_units_do_not_matter():
    rows = draw(ADDITIVE, 3000, 1)  # seed 0 is among the 1% of sound fits that are unsure
    scaled = rows.assign(t=1e4 + 50 * rows.t, y=1e7 - 20 * rows.y, x1=1e-6 * rows.x1)
    found = ADDITIVE.fit(RLearner(1e4), scaled).effect(
        {"x1": 1e-6 * POINTS.x1}, 1e4 + 50 * POINTS.t
    )
    expected = ADDITIVE.fit(RLearner(0), rows).effect(POINTS)
    assert_allclose(numbers(found), numbers(expected) * [-20, 20], rtol=1e-4)


@pytest.mark.filterwarnings("ignore::streamsvd.causal.OverlapWarning")
def test_blocks_files_and_workers_change_nothing(tmp_path, cramped, client):
    rows = draw(FERTILISER, 70_000)
    for start in range(0, len(rows), 25_000):
        rows[start : start + 25_000].to_parquet(tmp_path / f"{start:05}.parquet")

    def results(table):
        model = FERTILISER.fit(RLearner(100, sample_size=9000), table)
        averages = model.average_effect(table, t=150, by="region")
        return np.vstack([numbers(model.effect(FERTILISER.points)), numbers(averages)])

    expected = results(rows)
    with cramped(8_000_000):
        assert_allclose(results(str(tmp_path / "*.parquet")), expected, rtol=1e-6)
    with client.as_current():
        assert_allclose(results(str(tmp_path / "*.parquet")), expected, rtol=1e-6)


def test_nhefs_smokers_who_cut_down_gain_weight(data_dir):
    model = RLearner(0, missing="drop").fit(data_dir / "nhefs" / "nhefs.csv", **nhefs.ROLES)
    assert (model.n_rows_, model.n_rows_dropped_) == (1566, 63)
    assert 1 < model.effect(t=-20).lower[0] < model.effect(t=-20).upper[0] < 5

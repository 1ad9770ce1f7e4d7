"""Slopes, covariances, bands, tests and bounds, against dense formulas and known truth."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import streamsvd as ss
from streamsvd.causal import OverlapWarning, RLearner
from streamsvd.runtime.plan import Plan

RELEASED = Path(__file__).parents[2] / "fixtures" / "v1"
POINTS = pd.DataFrame({"site": ["a", "a", "b"], "x": [0.3, 0.7, 0.5]}, index=[7, 8, 9])


def draw(response, n=3000, seed=0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"x": rng.random(n), "site": rng.choice(["a", "b"], n)})
    rows["t"] = 1 + rng.beta(1.5 + rows.x, 2)
    return rows.assign(y=rows.x + response(rows) + rng.normal(0, 0.3, n))


def fit(rows, modifiers=("site", "x"), reference=1.5, **options):
    model = RLearner(reference, nuisance_features=False, **options)
    return model.fit(rows, outcome="y", treatment="t", modifiers=modifiers, confounders="x")


@pytest.fixture(scope="module")
def rows():
    return draw(lambda rows: (1 + rows.x) * rows.t**2)


@pytest.fixture(scope="module")
def model(rows):
    return fit(rows)


@pytest.mark.parametrize("t", [1.2, 1.5, 1.83])
def test_a_slope_is_the_limit_of_differences(rows, t):
    model = fit(rows, n_intervals=3)
    step, slope = 1e-4, model.slope(POINTS, t)
    ends = {"x": POINTS, "grid": [t - step, t + step]}
    differences = np.kron(np.eye(3), [-1, 1]) / (2 * step)
    assert_allclose(slope.estimate, differences @ model.effect(**ends).estimate, rtol=1e-4)
    variances = np.diag(differences @ model.covariance(**ends).to_numpy() @ differences.T)
    assert_allclose(slope.se**2, variances, rtol=1e-3)
    assert (abs(slope.estimate - 2 * t * (1 + POINTS.x)) < 3.5 * slope.se).all()
    logged = model.slope(POINTS, t, log_dose=True)
    assert_allclose(logged[["estimate", "se"]], t * slope[["estimate", "se"]])
    assert_allclose(model.average_slope(POINTS, t).estimate, slope.estimate.mean())


@pytest.mark.parametrize(
    ("modifiers", "used", "following"), [((), "4", 6), (("site", "x"), "3", 4)]
)
def test_tuned_slopes_are_those_of_the_next_finer_basis(rows, modifiers, used, following):
    tuned = fit(rows, modifiers, average="weighted")
    assert set(tuned.tuning_.intervals.str[-1]) == {used}
    finer = fit(rows, modifiers, average="weighted", n_intervals=following)
    asked = {"x": POINTS, "grid": [1.2, 1.5, 1.8], "uniform": True}
    assert_frame_equal(tuned.slope(**asked), finer.slope(**asked), rtol=1e-4)
    assert_frame_equal(tuned.average_slope(**asked), finer.average_slope(**asked), rtol=1e-4)


def test_slopes_of_few_values_codes_and_categories(rows):
    steps = fit(rows.assign(t=(2 * rows.t).round()), (), 2)
    rises = np.diff(steps.effect(grid=[2, 3, 4]).estimate)
    assert_allclose(steps.slope(grid=[2.5, 3, 4]).estimate, rises[[0, 1, 1]])
    coded = fit(rows.assign(t=rows.t.mask(rows.index % 5 == 0, -9)), ())
    with pytest.warns(OverlapWarning, match="1 of 2"):
        assert coded.slope(grid=[-9, 1.5]).estimate.isna().tolist() == [True, False]
    words = fit(rows.assign(t=np.where(rows.t > 1.5, "hi", "lo")), (), "lo")
    with pytest.raises(ss.InputError, match="'t' is categorical, so it has no slope"):
        words.slope(t="hi")
    assert list(words.tests().index) == ["no effect"]


def test_rows_at_a_common_dose_do_not_support_the_slope_there(rows):
    sides = rows[(rows.t - 1.5).abs() > 0.2]
    gapped = fit(pd.concat([sides, rows[:500].assign(t=1.5)]), (), 1.2)
    assert not gapped.effect(t=1.5).outside[0]
    with pytest.warns(OverlapWarning):
        assert gapped.slope(t=1.5).outside[0]
    with pytest.warns(OverlapWarning):
        assert gapped.average_slope(t=1.5).rows_outside[0] == 1


def test_the_covariance_agrees_with_the_errors_of_effects_and_averages(model):
    covariance = model.covariance(POINTS, 1.8)
    assert list(covariance.index) == list(covariance.columns) == [7, 8, 9]
    assert_allclose(np.diag(covariance), model.effect(POINTS, 1.8).se ** 2)
    assert_allclose(covariance.to_numpy().mean(), model.average_effect(POINTS, 1.8).se ** 2)
    assert covariance.loc[7, 9] == 0 != covariance.loc[7, 8]
    beyond = model.covariance(POINTS[:1], grid=[1.8, 50])
    assert beyond.isna().to_numpy().tolist() == [[False, True], [True, True]]
    with pytest.raises(ss.ResourceError, match="covariance of 3,000,000 effects"):
        model.covariance(POINTS, grid=np.linspace(1, 2, 10**6))


def test_many_modifiers_have_the_errors_of_the_dense_formula(rows):
    extra = np.random.default_rng(1).random((len(rows), 3))
    table = rows.assign(**dict(zip("uvw", extra.T, strict=True)))
    additive = fit(table, [*"xuvw"], n_intervals=2)
    for t in ("t", 1.7):
        expected = np.diag(additive.covariance(table[:50], t))
        assert_allclose(additive.effect(table[:50], t).se ** 2, expected)


def test_a_band_has_its_level_under_the_normal_law(model):
    asked = {"x": POINTS, "grid": [1.2, 1.3, 1.5, 1.7, 1.8]}
    band = model.effect(**asked, level=0.9, uniform=True)
    covariance = model.covariance(**asked)
    errors = np.random.default_rng(5).multivariate_normal(np.zeros(15), covariance, 50_000)
    covered = (abs(errors) <= (band.upper - band.estimate).to_numpy() + 1e-7).all(axis=1)
    assert abs(covered.mean() - 0.9) < 0.015  # three Monte Carlo errors of 4,000 draws
    alone = model.effect(POINTS[:1], 1.8)
    assert_frame_equal(model.effect(POINTS[:1], 1.8, uniform=True), alone)
    same = model.average_effect(POINTS[:1], grid=asked["grid"], uniform=True)
    assert_allclose(same.upper, model.effect(POINTS[:1], grid=asked["grid"], uniform=True).upper)


def test_without_room_for_draws_bands_and_tests_are_sidaks(model, monkeypatch):
    asked = {"x": POINTS, "grid": [1.2, 1.8]}
    simulated = model.tests()
    monkeypatch.setattr(Plan, "allows_locally", lambda plan, size: False)
    wider = model.effect(**asked, level=0.95 ** (1 / 6))
    assert_frame_equal(model.effect(**asked, uniform=True), wider)
    assert (model.tests().p_value >= simulated.p_value).all()


def test_a_dose_that_is_mostly_the_reference_is_summarised_at_several_others(rows):
    rare = fit(rows.assign(t=rows.t.where(rows.index % 12 == 0, 0)), (), 0)
    assert rare.summary().to_frame().estimate.count() >= 2


@pytest.mark.parametrize(
    ("response", "modifiers", "intervals"),
    [
        (lambda rows: 0.5 * np.sin(3 * (rows.t - 1)), (), "- x 3"),
        (lambda rows: rows.t, (), "- x 2"),
        (lambda rows: rows.t * (1 + rows.x), ("x",), "2 x 2"),
        (lambda rows: rows.t * np.sin(3 * rows.x), ("x",), "3 x 2"),
    ],
)
def test_a_hump_is_undersmoothed_further_than_a_line(response, modifiers, intervals):
    tuning = fit(draw(response, seed=1), modifiers).tuning_
    assert tuning.chosen_intervals[0].endswith("x 1")
    assert tuning.intervals[0] == intervals


def test_answers_do_not_depend_on_where_they_are_computed(model, rows, cramped, client):
    def answers():
        some = rows[:600]
        return [
            model.slope(some, grid=[1.3, 1.6], uniform=True),
            model.average_effect(some, 1.7, by="site", sampled=True),
            model.sensitivity(some, 1.7),
            model.covariance(some[:40], 1.7),
        ]

    expected = answers()
    for place in (cramped(), client.as_current()):
        with place:
            for found, wanted in zip(answers(), expected, strict=True):
                assert_frame_equal(found.compute() if hasattr(found, "dask") else found, wanted)


@pytest.mark.parametrize("doses", [{"t": "t"}, {"grid": [1.8]}])
def test_the_sampling_of_the_rows_adds_the_variance_of_a_mean(model, rows, doses):
    some = rows[:200]
    fixed, sampled = (model.average_effect(some, **doses, sampled=s).se[0] for s in (False, True))
    assert_allclose(sampled**2 - fixed**2, model.effect(some, **doses).estimate.sem() ** 2)


@pytest.mark.parametrize(
    ("response", "rejected"),
    [
        (lambda rows: 0, []),
        (lambda rows: rows.t, ["no effect"]),
        (lambda rows: np.sin(5 * rows.t), ["no effect", "linear"]),
        (lambda rows: 2 * rows.x * rows.t, ["no effect", "no heterogeneity"]),
        (lambda rows: (rows.site == "a") * rows.t, ["no effect", "no heterogeneity"]),
    ],
)
def test_tests_reject_what_is_false_and_nothing_else(response, rejected):
    found = fit(draw(response)).tests()
    assert list(found.index) == ["no effect", "linear", "no heterogeneity"]
    assert (found.p_value[rejected] < 1e-4).all()
    assert (found.p_value.drop(rejected) > 0.01).all()


def test_two_rows_that_happen_to_agree_reject_nothing():
    rows = draw(lambda rows: 0, n=600).assign(t=lambda rows: np.where(rows.t > 1.5, "b", "a"))
    rows.loc[:1, ["t", "x", "y"]] = "rare", 0.5, 0.75  # within the noise of 0.5
    assert fit(rows, (), "a").tests().p_value["no effect"] > 0.05


@pytest.fixture(scope="module")
def confounded():
    """A binary treatment whose nuisances are the least-squares ones, and a hidden column."""
    rng, n = np.random.default_rng(2), 2000
    x, hidden = rng.normal(size=(2, n))
    t = (x + hidden + 2 * rng.normal(size=n) > 0) * 1.0
    rows = pd.DataFrame({"x": x, "hidden": hidden, "t": t, "one": 1.0})
    rows["y"] = 0.5 * t + x + 0.4 * hidden + rng.normal(size=n)
    rows["m"], rows["e"] = (rows[name] - regress(rows, name, [])[1] for name in "yt")
    model = RLearner(0, outcome_model="m", treatment_model="e", average="weighted")
    return rows, model.fit(rows, outcome="y", treatment="t")


def regress(rows, target, columns):
    design = rows[[*columns, "x", "one"]].to_numpy()
    coefficients = np.linalg.lstsq(design, rows[target])[0]
    return coefficients[0], rows[target] - design @ coefficients


def test_the_bound_is_the_bias_from_a_confounder_of_that_strength(confounded):
    rows, model = confounded

    def share(target, columns):
        short, long = (regress(rows, target, columns + more)[1] for more in ([], ["hidden"]))
        return 1 - (long @ long) / (short @ short)

    strength = share("y", ["t"]), share("t", [])
    for average in (False, True):
        bounds = model.sensitivity(t=1, strength=strength, average=average).iloc[0]
        assert_allclose(bounds.estimate - bounds.bias, regress(rows, "y", ["t", "hidden"])[0])
    assert_allclose(bounds.lower, model.effect(t=1).lower[0] - bounds.bias)
    assert_allclose(model.sensitivity(t=1, strength=bounds.robustness).bias, bounds.estimate)


def test_the_test_of_one_coefficient_is_its_t_test(confounded):
    effect, test = confounded[1].effect(t=1).iloc[0], confounded[1].tests().loc["no effect"]
    assert_allclose(test.statistic, effect.estimate / effect.se)
    assert_allclose(test.p_value, 2 * stats.norm.sf(test.statistic))


@pytest.mark.parametrize("strength", [1, -0.1, (0.1, 0.2, 0.3), "strong", np.nan, None])
def test_a_strength_must_be_a_share(model, strength):
    with pytest.raises(ss.InputError, match="strength is"):
        model.sensitivity(strength=strength)


def test_a_saved_fit_keeps_its_bounds_and_tests(model, tmp_path):
    model.save(tmp_path / "fit.zarr")
    loaded = RLearner.load(tmp_path / "fit.zarr")
    assert_frame_equal(loaded.sensitivity(), model.sensitivity())
    assert_frame_equal(loaded.slope(POINTS, 1.8), model.slope(POINTS, 1.8))
    assert_frame_equal(loaded.tests(), model.tests())


@pytest.mark.filterwarnings("ignore::streamsvd.causal.OverlapWarning")
@pytest.mark.parametrize("path", sorted(RELEASED.glob("rlearner-*")), ids=lambda path: path.stem)
def test_fits_of_the_first_release_answer_all_but_sensitivity(path):
    model = RLearner.load(path)
    x = {"x": 0.5, "z": 0.4, "w": 0.5, "site": "north", "code": 1, "few": 1}
    grid = ["high", "low"] if isinstance(model.reference, str) else [0.4, 1.0]
    band = model.effect(x, grid=grid, uniform=True)
    assert_allclose(np.diag(model.covariance(x, grid=grid)), band.se**2, atol=1e-12)
    assert model.tests().p_value.between(0, 1).all()
    if not isinstance(model.reference, str):
        assert model.slope(x, 0.4).se[0] > 0
    with pytest.raises(ss.InputError, match=r"release 0\.1\.0.*Fit it again"):
        model.sensitivity()


@pytest.fixture(scope="module")
def survey(rows):
    """Twenty clusters that span both strata, in which the effect shifts together."""
    rng = np.random.default_rng(3)
    rows = rows.assign(town=rows.index % 20, w=rng.uniform(1, 3, len(rows)))
    rows["y"] += rng.normal(size=20)[rows.town] * (rows.t - 1.5)
    roles = {"outcome": "y", "treatment": "t", "modifiers": ["site", "x"]}
    model = RLearner(1.5, nuisance_features=False)
    return rows, model.fit(rows, **roles, cluster="town", weights="w")


def test_clusters_tie_strata_together_and_set_the_degrees_of_freedom(survey):
    model = survey[1]
    effects, covariance = model.effect(POINTS, 1.8), model.covariance(POINTS, 1.8)
    freedom = model._effects.degrees_of_freedom
    assert 15 < freedom < 20
    assert_allclose(effects.upper - effects.estimate, stats.t.ppf(0.975, freedom) * effects.se)
    assert covariance.loc[7, 9] > 0.7 * effects.se[7] * effects.se[9]
    assert_allclose(covariance.to_numpy().mean(), model.average_effect(POINTS, 1.8).se ** 2)
    band = model.effect(POINTS, 1.8, uniform=True)
    local = np.median([surface.local_freedom for surface in model._effects.surfaces.values()])
    assert 5 < local < freedom
    reach = stats.norm.ppf(stats.t.cdf((band.upper - band.estimate) / band.se, local)) * band.se
    law = stats.multivariate_normal(cov=covariance, seed=0)
    assert abs(law.cdf(reach, lower_limit=-reach) - 0.95) < 0.011


def test_one_cluster_at_the_lowest_doses_does_not_widen_the_whole_band(rows):
    rows = rows.assign(town=np.where(rows.t < 1.2, 0, 1 + rows.index % 60))
    model = RLearner(1.6, nuisance_features=False, n_intervals=6, average="weighted")
    model.fit(rows, outcome="y", treatment="t", cluster="town")
    band = model.effect(grid=[1.5, 1.7], uniform=True)
    assert ((band.upper - band.estimate) / band.se).max() < 3


def test_averages_follow_the_weights_and_the_clusters(survey):
    rows, model = survey
    some = rows[:100].assign(town=np.arange(100) // 20)
    effects = model.effect(some, 1.8).estimate
    fixed, sampled = (model.average_effect(some, 1.8, sampled=s).iloc[0] for s in (False, True))
    assert_allclose(fixed.estimate, np.average(effects, weights=some.w))
    totals = (some.w * (effects - fixed.estimate)).groupby(some.town).sum() / some.w.sum()
    assert_allclose(sampled.se**2 - fixed.se**2, (totals**2).sum() * 5 / 4)
    with pytest.raises(ss.InputError, match="needs their column 'town'"):
        model.average_effect(POINTS, 1.8, sampled=True)
    for weight in (-1, np.nan):
        with pytest.raises(ss.InputError, match=r"'w' .* in row 0"):
            model.average_effect(POINTS.assign(w=weight), 1.8)

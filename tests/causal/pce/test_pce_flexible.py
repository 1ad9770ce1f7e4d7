"""Loc.PCE's flexible models: against the closed forms, SciPy's laws and known effects."""

import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import quad
from sklearn.linear_model import LinearRegression

from bench.causal_suite.strata import COVARIATES, STRATUM_DESIGNS
from streamsvd.causal import BiasWarning, ClaytonCopula, FrankCopula, GaussianCopula, LocalPCE
from streamsvd.causal.pce.flexible import FlexibleModels
from streamsvd.causal.pce.law import Intermediates, Law, Warp

ROLES = {"outcome": "y", "treatment": "z", "intermediate": "m", "covariates": COVARIATES}
pytestmark = pytest.mark.filterwarnings("ignore::streamsvd.causal.OverlapWarning")


def draw(name, n=3000, seed=0):
    return STRATUM_DESIGNS[name].draw(n, np.random.default_rng(seed))


def numbers(frame):
    return frame[["estimate", "se"]].to_numpy()


@pytest.mark.parametrize("seed", range(3))
def test_a_warp_is_the_integral_of_its_slope_and_has_an_inverse(seed):
    rng = np.random.default_rng(seed)
    knots, logs, x = np.sort(rng.normal(size=5)), rng.normal(size=5), rng.normal(0, 2, 8)
    logs[2] = 0
    warp = Warp(knots, np.delete(logs, 2))

    def slope(at):
        return np.exp(np.interp(at, knots, logs))

    values, log_slopes = warp(x)
    assert_allclose(values, [quad(slope, knots[2], end, points=knots)[0] for end in x], atol=1e-7)
    assert_allclose(np.exp(log_slopes), slope(x))
    assert_allclose(warp.inverse(values), x, atol=1e-9)


@pytest.mark.parametrize("origin", [None, 0.0])
@pytest.mark.parametrize("size", [0.0, 0.5])
def test_a_laws_scores_are_the_derivatives_of_its_log_density(origin, size):
    rng = np.random.default_rng(0)
    columns = np.vstack([np.ones(200), rng.normal(size=200)])
    seen = Intermediates(np.arange(200), rng.lognormal(size=200), columns, columns)
    warps = [Warp(np.sort(rng.normal(size=k)), rng.normal(0, size, k - 1)) for k in (5, 4)]
    law = Law(*rng.normal(0, 0.3, (2, 2)), *warps, origin)
    expected = [
        (law.moved(step).log_densities(seen) - law.moved(-step).log_densities(seen)) / 2e-6
        for step in 1e-6 * np.eye(11)
    ]
    assert_allclose(law.scores(seen), expected, rtol=1e-5, atol=1e-6)


def test_warped_noise_approaches_a_skewed_law():
    truth, ones = stats.gamma(4), np.ones((1, 20_000))
    seen = Intermediates(np.arange(20_000), truth.rvs(20_000, random_state=0), ones, ones)
    law = Law.normal(seen).richer(seen)[-1].fitted(seen)
    scores = np.linspace(-2, 2, 9)
    found = law.quantiles(scores, *law.placed(seen))[0]
    assert_allclose(found, truth.ppf(stats.norm.cdf(scores)), rtol=0.025)


@pytest.mark.parametrize(
    "options",
    [
        {"copula": [GaussianCopula(0.5), GaussianCopula(-0.9), FrankCopula(5), ClaytonCopula(2)]},
        {"outcome_model": LinearRegression(), "propensity_model": 0.5},
    ],
)
def test_the_grid_equals_the_closed_forms_on_linear_models(options, monkeypatch):
    design, rows = STRATUM_DESIGNS["pce_linear"], draw("pce_linear", 1500)
    expected = design.fit(rows, nuisances="by_arm", **options)
    monkeypatch.setattr(FlexibleModels, "is_linear", False)
    found = design.fit(rows, **options)
    assert_allclose(found.effects_.estimate, expected.effects_.estimate, atol=0.002)
    assert_allclose(found.effects_.se, expected.effects_.se, rtol=0.01)
    columns = ["centre_m1", "effective_rows_0", "balance_1"]
    assert_allclose(found.diagnostics_[columns], expected.diagnostics_[columns], rtol=0.01)


@pytest.mark.filterwarnings("ignore::streamsvd.causal.BiasWarning")
@pytest.mark.parametrize(
    ("name", "column", "plain"),
    [
        ("pce_squares", "propensity_terms", 0),
        ("pce_lognormal", "transform", "none"),
    ],
)
def test_the_default_is_right_where_linear_models_are_not(name, column, plain):
    design, rows = STRATUM_DESIGNS[name], draw(name, 10_000)
    flexible, linear = design.fit(rows), design.fit(rows, nuisances="by_arm")
    assert (flexible.models_[column] != plain).all()
    right, wrong = (
        ((m.effects_.estimate - design.truth) / m.effects_.se) for m in (flexible, linear)
    )
    assert right.abs().max() < 3.2 < wrong.abs().max()
    assert (flexible.diagnostics_.failed == "").all()


@pytest.mark.parametrize(
    ("name", "column", "plain"),
    [("pce_spread", "spread_terms", 0), ("pce_skewed_noise", "noise", "normal")],
)
def test_the_law_fits_the_rows_found_in_each_window(name, column, plain):
    design, rows = STRATUM_DESIGNS[name], draw(name, 10_000)
    model = design.fit(rows)
    assert (model.models_[column] != plain).all()
    assert_allclose(model.diagnostics_[["balance_1", "balance_0"]], 1, atol=0.06)
    assert (np.abs(model.effects_.estimate - design.truth) < 3.2 * model.effects_.se).all()


def test_intervals_cover_with_a_fitted_transform():
    design = STRATUM_DESIGNS["pce_lognormal"]
    fits = [design.estimate(draw("pce_lognormal", 1000, seed)) for seed in range(25)]
    errors = np.array([(fit.estimate - design.truth) / fit.se for fit in fits])
    assert 0.75 < np.sqrt(np.mean(errors**2)) < 1.3  # three standard errors


def test_the_bootstrap_agrees_with_the_sandwich():
    design, rows = STRATUM_DESIGNS["pce_spread"], draw("pce_spread")
    resampled = design.estimate(rows, n_bootstrap=300)
    assert_allclose(numbers(resampled), numbers(design.estimate(rows)), rtol=0.15)


def test_a_level_with_one_row_in_an_arm_does_not_widen_intervals():
    design, rows = STRATUM_DESIGNS["pce_lognormal"], draw("pce_lognormal").assign(site="a")
    rows.loc[rows.groupby("z").head(1).index, "site"] = "b"
    model = LocalPCE(GaussianCopula(0.5), design.bandwidth)
    model.fit(rows, strata=design.strata, **ROLES | {"covariates": [*COVARIATES, "site"]})
    assert_allclose(model.effects_.se, design.estimate(rows).se, rtol=0.05)


def test_a_sample_blocks_and_workers_change_little(cramped, client):
    design, rows = STRATUM_DESIGNS["pce_lognormal"], draw("pce_lognormal", 12_000)
    model, whole = design.fit(rows, sample_size=4000), design.estimate(rows)
    assert model.n_passes_ == 3
    assert (np.abs(model.effects_.estimate - whole.estimate) < 0.1 * whole.se).all()
    for context in (cramped(2_000_000), client.as_current()):
        with context:
            found = design.estimate(rows, sample_size=4000)
        assert_allclose(numbers(found), numbers(model.effects_), rtol=1e-5)


def test_plots_mark_the_strata_that_fail_a_check():
    model = LocalPCE(GaussianCopula(0.5), nuisances="by_arm")
    with pytest.warns(BiasWarning):
        model.fit(draw("pce_lognormal"), **ROLES)
    failed = model.effects_[model.diagnostics_.failed != ""]
    assert 0 < len(failed) < 81
    assert_allclose(model.plot_surface().collections[-1].get_offsets(), failed[["m0", "m1"]])
    marks = model.plot_dissociative().collections[-1].get_offsets()
    assert_allclose(marks, failed.query("m1 == m0")[["m1", "estimate"]])
    pyplot.close("all")

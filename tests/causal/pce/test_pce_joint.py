"""Loc.PCE's contrasts and bands, and its saved fits."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats
from sklearn.linear_model import LogisticRegression

import streamsvd as ss
from bench.causal_suite.strata import COVARIATES, STRATUM_DESIGNS
from streamsvd.causal import ClaytonCopula, GaussianCopula, LocalPCE, OverlapWarning, RLearner

FIXTURES = Path(__file__).parents[2] / "fixtures"
COPULAS = [GaussianCopula(0.5), GaussianCopula(0)]
# More strata than one tile holds, with the two that are compared in different tiles.
STRATA = [(m1, m0) for m1 in (0, 0.3, 0.6, 0.9) for m0 in (-0.3, 0, 0.3, 0.6)]
FIRST, SECOND = (0.3, 0.3), (0.6, 0.3)


def fit(rows, strata=STRATA, copula=COPULAS[0], cluster=None, **options):
    roles = {"outcome": "y", "treatment": "z", "intermediate": "m", "covariates": COVARIATES[:2]}
    model = LocalPCE(copula, 0.4, **{"nuisances": "by_arm"} | options)
    return model.fit(rows, strata=strata, cluster=cluster, **roles)


@pytest.fixture(scope="module")
def rows():
    return STRATUM_DESIGNS["pce_linear"].draw(1500, np.random.default_rng(0))


@pytest.fixture(scope="module")
def model(rows):
    return fit(rows, copula=COPULAS)


def test_a_contrast_has_the_error_of_the_jackknife(rows):
    rows = rows.assign(group=rows.index % 40)
    differences = [
        np.diff(fit(rows[rows.group != group], [SECOND, FIRST]).effects_.estimate)
        for group in range(40)
    ]
    found = fit(rows, cluster="group").contrast(FIRST, SECOND).iloc[0]
    assert_allclose(found.se, np.std(differences) * 39**0.5, rtol=0.06)
    assert_allclose(found.upper - found.estimate, stats.t.ppf(0.975, 39) * found.se)
    assert_allclose(found.p_value, 2 * stats.t.sf(abs(found.estimate) / found.se, 39))


@pytest.mark.parametrize(("design", "nuisances"), [("linear", "by_arm"), ("spread", "flexible")])
def test_rows_that_are_each_a_cluster_give_the_same_contrasts(design, nuisances):
    rows = STRATUM_DESIGNS[f"pce_{design}"].draw(1500, np.random.default_rng(1))
    plain, clustered = (
        fit(rows.assign(own=rows.index), copula=COPULAS, nuisances=nuisances, cluster=cluster)
        for cluster in (None, "own")
    )
    assert plain.models_.spread_terms.any() == (nuisances == "flexible")
    found, expected = (each.contrast(STRATA[7:], FIRST) for each in (plain, clustered))
    assert_allclose(found.se, expected.se, rtol=0.04)  # the correction for few clusters
    assert found.copula.tolist() == ["Gaussian(0.5)"] * 9 + ["Gaussian(0)"] * 9


def test_contrasts_do_not_depend_on_where_they_are_computed(rows, model, cramped, client):
    for place in (cramped(), client.as_current()):
        with place:
            found = fit(rows, copula=COPULAS).contrast(FIRST, SECOND)
        assert_frame_equal(found, model.contrast(FIRST, SECOND))


def test_a_band_has_its_level_under_the_normal_law(rows):
    model = fit(rows)
    variances = model.effects_.se.to_numpy() ** 2
    between = np.array([model.contrast(STRATA, stratum).se ** 2 for stratum in STRATA])
    covariance = (variances + variances[:, None] - between) / 2
    errors = np.random.default_rng(5).multivariate_normal(np.zeros(16), covariance, 50_000)
    band = model.effect(level=0.9, uniform=True)
    covered = (abs(errors) <= (band.upper - band.estimate).to_numpy()).all(axis=1)
    assert abs(covered.mean() - 0.9) < 0.015  # three Monte Carlo errors of 4,000 draws
    assert_frame_equal(model.effect(), model.effects_)
    assert_frame_equal(model.effect(FIRST, uniform=True), model.effects_.loc[[6]])


def test_strata_without_an_estimate_or_a_correlation(rows):
    with pytest.warns(OverlapWarning):
        model = fit(rows, [FIRST, (90, 0)])
    assert_frame_equal(model.effect(uniform=True), model.effects_)
    assert model.contrast(FIRST, (90, 0)).se.isna().all()
    many = fit(rows, [(m1, 0) for m1 in np.linspace(0, 1, 401)])
    band = many.effect(uniform=True)
    assert_allclose(
        (band.upper - band.estimate) / band.se, stats.norm.isf((1 - 0.95 ** (1 / 401)) / 2)
    )
    with pytest.raises(ss.InputError, match="401 strata is too large"):
        many.contrast((0, 0), (1, 0))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ((0.35, 0.3), FIRST, r"\(0.35, 0.3\) was not fitted; the nearest is \(0.3, 0.3\)"),
        (STRATA[:2], STRATA[:3], "2 strata cannot be paired with 3"),
        (0.3, FIRST, "must be pairs"),
    ],
)
def test_bad_contrasts_are_named(model, first, second, message):
    with pytest.raises(ss.InputError, match=message):
        model.contrast(first, second)


@pytest.mark.filterwarnings("ignore::streamsvd.causal.OverlapWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"copula": [ClaytonCopula(1)], "propensity_model": LogisticRegression()},
        {"cluster": "group", "level": 0.9},
    ],
)
def test_a_saved_fit_answers_as_it_did(rows, tmp_path, options):
    fitted = fit(rows.assign(group=rows.index % 20), [*STRATA, (90, 0)], **options)
    fitted.save(tmp_path / "fit.zarr")
    loaded = LocalPCE.load(tmp_path / "fit.zarr")
    for name in ("effects_", "diagnostics_", "models_", "overlap_"):
        assert_frame_equal(getattr(loaded, name), getattr(fitted, name))
    assert_frame_equal(loaded.effect(uniform=True), fitted.effect(uniform=True))
    assert_frame_equal(loaded.contrast(FIRST, SECOND), fitted.contrast(FIRST, SECOND))
    assert (loaded.summary(), loaded.copula) == (fitted.summary(), fitted.copula)
    assert "uniform band" in loaded.plot_associative(0, uniform=True).get_ylabel()
    pyplot.close("all")
    with pytest.raises(ss.InputError, match="overwrite=True"):
        fitted.save(tmp_path / "fit.zarr")
    with pytest.raises(ss.InputError, match="LocalPCE"):
        RLearner.load(tmp_path / "fit.zarr")


def test_a_fit_of_the_first_format_opens():
    model = LocalPCE.load(FIXTURES / "local-pce-v1.zarr")
    recorded = pd.read_csv(FIXTURES / "local-pce-v1.csv")
    assert_frame_equal(model.contrast(model.effects_[1:3], (0, 0)), recorded, check_dtype=False)
    assert model.copula == [GaussianCopula(0.5), ClaytonCopula(1)]
    assert "Warning: No estimate for 2 of 6 strata" in model.summary()

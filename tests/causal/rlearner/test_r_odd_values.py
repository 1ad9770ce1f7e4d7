"""Mass points, gaps, codes and extremes are ordinary data."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

from bench.causal_suite.doses import DOSE_DESIGNS
from streamsvd.causal import OverlapWarning, RLearner

ROLES = {"outcome": "y", "treatment": "t"}


def draw(name, n=4000):
    return DOSE_DESIGNS[name].draw(n, np.random.default_rng(0))


def assert_near(frame, truth, largest_se):
    assert (np.abs(frame.estimate - truth) < 3.5 * frame.se).all()
    assert frame.se.max() < largest_se


@pytest.mark.filterwarnings("ignore::streamsvd.causal.BiasWarning")
def test_an_amount_with_a_noisy_tail_is_not_taken_for_ids():
    rng = np.random.default_rng(0)
    staff, (noise, errors) = rng.lognormal(4, 0.7, 4000).round(), rng.normal(size=(2, 4000))
    t = staff / 50 * (1 + 0.5 * noise)
    rows = pd.DataFrame({"staff": staff, "t": t, "y": t + staff / 50 * (1 + errors)})
    assert_near(RLearner(1.0).fit(rows, **ROLES, confounders="staff").effect(t=2.0), 1, 0.2)


@pytest.mark.parametrize("sample_size", [2000, 200_000])
@pytest.mark.parametrize("name", ["zero_or_year", "none_or_full_dose"])
def test_a_mass_point_beyond_a_gap_keeps_its_rows(name, sample_size):
    design = DOSE_DESIGNS[name]
    model = design.fit(draw(name), sample_size=sample_size)
    assert model.tuning_.rows[0] == 4000
    assert_near(model.effect(grid=design.doses), design.truth, 0.07)


def test_a_dose_in_the_gap_has_no_estimate():
    model = DOSE_DESIGNS["none_or_full_dose"].fit(rows := draw("none_or_full_dose"))
    with pytest.warns(OverlapWarning):
        assert model.effect(grid=[0, 40, 100]).estimate.isna().tolist() == [False, True, False]
    first = model.plot_overlap().patches[0]
    assert (first.get_center()[0], first.get_height()) == (0, (rows.t == 0).sum())
    pyplot.close("all")


@pytest.mark.parametrize("code", [0.0, -999.0])
def test_the_effect_may_jump_at_a_modifiers_mass_point(code):
    rng, n = np.random.default_rng(0), 4000
    x, t = np.where(rng.random(n) < 0.4, code, rng.random(n)), rng.normal(size=n)
    rows = pd.DataFrame({"x": x, "t": t, "y": t * (x == code) + rng.normal(0, 0.3, n)})
    model = RLearner(0).fit(rows, modifiers="x", **ROLES)
    assert_near(model.effect({"x": [code, 0.05]}, t=1), [1, 0], 0.06)
    assert model.plot_overlap().collections[0].get_array().sum() == n
    pyplot.close("all")


@pytest.mark.parametrize("columns", [1, 12])
def test_extremes_are_a_sliver_and_are_reported(columns):
    rng, n = np.random.default_rng(0), 3000
    rows = pd.DataFrame(rng.normal(size=(n, columns + 2)), columns=["t", "y", *range(columns)])
    for column in range(columns):
        rows.loc[rng.choice(n, 1 + column % 4), column] = 1e4 * (1 + rng.random(1 + column % 4))
    with pytest.warns(OverlapWarning, match="of 3,000 rows are left out"):
        model = RLearner(0).fit(rows, confounders=range(columns), **ROLES)
    assert 0 < (extreme := model.tuning_.extreme_rows[0]) <= 15
    assert f"Rows used: {n - extreme:,} of 3,000 ({extreme} left out" in model.summary()


def test_real_tables_keep_their_rows(data_dir):
    births = pd.read_csv(data_dir / "bwght" / "bwght.csv")
    model = RLearner(0).fit(births, outcome="bwght", treatment="cigs", confounders="faminc")
    assert model.tuning_.rows[0] == len(births)
    sales = pd.read_parquet(data_dir / "orange-juice" / "sales.parquet").query("brand == 2")
    model = RLearner(sales.logprice.median())
    model.fit(sales, outcome="logmove", treatment="logprice", confounders=["feat", "deal"])
    assert model.tuning_.rows[0] >= 0.995 * len(sales)


@pytest.mark.filterwarnings("ignore:Overlap is poor")
def test_an_average_of_slopes_that_no_rows_determine_has_no_estimate():
    rng = np.random.default_rng(0)
    t = np.r_[rng.uniform(size=2800), np.repeat([1.3, 1.45], 100)]
    rows = pd.DataFrame({"t": t, "y": rng.normal(2 * t), "apart": t > 1})
    model = RLearner(0.5, n_intervals=24).fit(rows, **ROLES)
    with pytest.warns(OverlapWarning, match="1 of 2 averages have no estimate"):
        near, apart = model.average_slope(rows, by="apart").itertuples()
    assert abs(near.estimate - 2) < 3 * near.se < 3
    assert np.isnan([apart.estimate, apart.se]).all()
    found = model.average_effect(rows[rows.apart]).iloc[0]
    assert abs(found.estimate - 2 * (1.375 - 0.5)) < 3 * found.se < 0.5

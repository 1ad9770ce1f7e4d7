"""The defaults on designs where additive nuisances, or a weighted curve, are confidently wrong."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from bench.causal_suite.doses import DOSE_DESIGNS
from streamsvd import InputError, ResourceError
from streamsvd.causal import BiasWarning, OverlapWarning, RLearner, dose_basis
from streamsvd.causal.rlearner import nuisances

ROLES = {"outcome": "y", "treatment": "t"}
pytestmark = pytest.mark.filterwarnings("ignore::streamsvd.causal.BiasWarning")


def draw(name, n=4000, seed=0):
    return DOSE_DESIGNS[name].draw(n, np.random.default_rng(seed))


def without_bias_warnings():
    # The module's mark would override one on the test.
    return warnings.catch_warnings(action="error", category=BiasWarning)


def errors_in_se(frame, truth):
    return np.abs((frame.estimate - truth) / frame.se).max()


@pytest.mark.parametrize("name", ["rare_treatment", "any_flag", "oblique_step"])
def test_learned_columns_remove_the_bias(name):
    design, rows = DOSE_DESIGNS[name], draw(name, 6000)
    truth = 0.5 * np.array(design.doses)
    assert errors_in_se(design.estimate(rows), truth) < 3
    plain = design.estimate(rows, nuisance_features=False, average="weighted")
    assert errors_in_se(plain, truth) > 3


def test_learned_steps_do_not_over_adjust_a_rare_outcome():
    # A fit that is given the true index shares most of the noise, so few tables show a bias.
    design, gaps = DOSE_DESIGNS["rare_outcome"], []
    for seed in range(12):
        rows = draw("rare_outcome", 1500, seed)
        told = rows.assign(score=rows.filter(like="x").sum(axis=1))
        found, known = design.estimate(rows), design.estimate(told, nuisance_features=False)
        gaps.append((found.estimate - known.estimate) / known.se)
    assert abs(np.mean(gaps)) < 0.4


def test_a_sharp_step_is_placed_with_more_rows_or_else_the_fit_is_unsure(monkeypatch):
    design, rows = DOSE_DESIGNS["oblique_step"], draw("oblique_step", 8000)
    monkeypatch.setattr(nuisances, "screened_rows", lambda count: 1000)
    with without_bias_warnings():
        assert errors_in_se(design.estimate(rows), [0.5, 1]) < 3
    with pytest.warns(BiasWarning, match="unsure"):
        design.fit(rows, sample_size=1000, random_state=0)


def test_a_pattern_that_neighbours_share_is_reported_unless_a_column_explains_it():
    rng, n = np.random.default_rng(0), 3000
    rows = pd.DataFrame(rng.uniform(size=(n, 12))).add_prefix("x")
    block = (12 * rows.x4).astype(int) * 12 + (12 * rows.x11).astype(int)
    level = rng.normal(0, 0.6, 144)[block] + rows.x4 + rows.x11
    rows = rows.assign(t=rng.normal(level), y=rng.normal(level))
    with pytest.warns(BiasWarning) as caught:
        DOSE_DESIGNS["linear"].fit(rows)
    assert any("close in 'x4' and 'x11'" in str(warning.message) for warning in caught)
    with without_bias_warnings():
        DOSE_DESIGNS["linear"].fit(rows.assign(block=block.astype(str)))


@pytest.mark.filterwarnings("error::streamsvd.causal.OverlapWarning")
@pytest.mark.parametrize("flipped", [False, True])
def test_a_population_that_is_mostly_never_treated_is_reported(flipped):
    rng, n = np.random.default_rng(0), 4000
    rows = pd.DataFrame(rng.uniform(size=(n, 3)), columns=["x", "z", "y"])
    rows["t"] = ((rows.x > 0.6) & (rng.random(n) < 0.5)) ^ flipped
    design = DOSE_DESIGNS["additive_binary"]
    with pytest.warns(OverlapWarning, match=r"6\d% of rows"):
        design.fit(rows)
    design.fit(rows, average="weighted")


def test_a_search_without_its_memory_is_refused_and_not_left_out(monkeypatch, cramped):
    design, rows = DOSE_DESIGNS["oblique_step"], draw("oblique_step", 40_000)
    monkeypatch.setattr(nuisances, "screened_rows", lambda count: 1000)
    monkeypatch.setattr("streamsvd.runtime.plan._LEAST_FOR_A_THREAD", 1)
    with cramped(40_000_000), pytest.raises(ResourceError, match=r"40,000 rows.*`sample_size`"):
        design.fit(rows, random_state=0)


@pytest.mark.parametrize("options", [{}, {"average": "weighted"}])
def test_a_row_alone_in_a_long_tail_does_not_outweigh_the_rest(options):
    rng, n = np.random.default_rng(0), 2000
    x, noise = rng.uniform(size=(6, n)), rng.normal(size=(2, n))
    rows = pd.DataFrame({f"x{j}": row for j, row in enumerate(x)})
    rows = rows.assign(t=x[0] + noise[0], y=1.5 * x[0] + 0.5 * noise[0] + noise[1])
    tailed = rows.copy()
    for j in range(1, 6):
        tailed.loc[j, f"x{j}"] = 2.9  # too near to be left out as an extreme
    design = DOSE_DESIGNS["linear"]
    plain, found = (
        design.estimate(table, n_folds=5, random_state=0, **options) for table in (rows, tailed)
    )
    assert (found.se < 1.1 * plain.se).all()
    assert (np.abs(found.estimate - plain.estimate) < plain.se / 2).all()


def test_the_curve_is_the_populations():
    design, rows = DOSE_DESIGNS["sorted_on_gains"], draw("sorted_on_gains")
    assert errors_in_se(design.estimate(rows), [-1, 1]) < 3
    assert errors_in_se(design.estimate(rows, average="weighted"), [-1, 1]) > 8


def test_the_curve_is_the_populations_where_the_effect_follows_the_doses_spread():
    # With so little noise, a rough prediction of the spread would leave a bias that shows.
    rng, n = np.random.default_rng(0), 2000
    rows = pd.DataFrame(rng.normal(size=(n, 8))).add_prefix("x")
    rows["t"] = np.exp(0.35 * rows.x0) * rng.normal(size=n)
    rows["y"] = rows.t * (0.4 + 0.3 * rows.x0) + rng.normal(0, 0.1, n)
    model = RLearner(0).fit(rows, confounders=list(rows)[:8], **ROLES)
    slope = np.diff(model.effect(grid=[-1, 1]).estimate) / 2
    assert_allclose(slope, 0.4 + 0.3 * rows.x0.mean(), atol=0.01)


def test_the_error_of_the_populations_curve_counts_the_sampling_of_rows():
    # With little noise, nearly all the error is that of the sample's mean gain.
    rng, n = np.random.default_rng(0), 5000
    x = rng.uniform(-1, 1, n)
    t = rng.random(n) < 0.5 + 0.3 * x
    rows = pd.DataFrame({"x": x, "t": t, "y": t * (1 + x) + rng.normal(0, 0.01, n)})
    found = RLearner(0).fit(rows, confounders="x", **ROLES).effect(t=1)
    assert_allclose(found.se, x.std() / np.sqrt(n), rtol=0.15)
    assert errors_in_se(found, 1) < 3


def test_each_level_of_a_treatment_gets_its_population_average():
    rng, n = np.random.default_rng(0), 8000
    x = rng.uniform(-1, 1, n)
    arm = np.argmax(np.outer(x, [0, 2, -2]) + rng.gumbel(size=(n, 3)), axis=1)
    rows = pd.DataFrame({"x": x, "t": np.array(["none", "call", "mail"])[arm]})
    rows["y"] = expit(x) + np.choose(arm, [0, 1 + 2 * x, 2 - x]) + rng.normal(0, 0.5, n)
    model = RLearner("none").fit(rows, confounders="x", **ROLES)
    assert errors_in_se(model.effect(grid=["call", "mail"]), [1, 2]) < 3


def test_a_small_table_with_tiny_levels_gets_least_squares_and_its_hc2_error():
    rng = np.random.default_rng(0)
    village = np.repeat(np.arange(130), np.repeat([1, 2, 3, 30], [50, 40, 30, 10]))
    level, n = rng.normal(size=130)[village], len(village)
    rows = pd.DataFrame({"village": village.astype(str), "t": rng.normal(level) > 0})
    rows["y"] = level + 0.5 * rows.t + rng.normal(size=n)
    model = RLearner(0, average="weighted", nuisance_features=False)
    found = model.fit(rows, confounders="village", **ROLES).effect(t=1)
    columns = np.column_stack([rows.t, np.eye(130)[village]])
    weights = np.linalg.pinv(columns)
    errors, leverage = rows.y - columns @ weights @ rows.y, np.diag(columns @ weights)
    assert_allclose(found.estimate, weights[0] @ rows.y, rtol=1e-4)
    variance = weights[0] ** 2 @ (errors**2 / np.maximum(1 - leverage, 1e-9))
    assert_allclose(found.se, np.sqrt(variance), rtol=0.01)


def test_under_a_known_propensity_a_small_table_leaves_out_one_row_at_a_time():
    rows = draw("additive_binary", 300)[["x1", "t", "y"]].assign(chance=0.5)
    options = {"knots": "uniform", "nuisance_intervals": 1, "nuisance_features": False}
    model = RLearner(0, average="weighted", treatment_model="chance", **options)
    basis, y = dose_basis(rows.x1, [rows.x1.min(), rows.x1.max()]), rows.y.to_numpy()
    fits = [np.linalg.lstsq(np.delete(basis, i, 0), np.delete(y, i))[0] for i in rows.index]
    d, r = rows.t - 0.5, y - np.vecdot(basis, fits)
    found = model.fit(rows, confounders="x1", **ROLES).effect(t=1)
    assert_allclose(found.estimate, d @ r / (d @ d), rtol=1e-5)


def test_the_seed_does_not_move_a_small_tables_estimate():
    design, rows = DOSE_DESIGNS["quadrant"], draw("quadrant", 1000)
    first, second = (design.estimate(rows, random_state=seed).estimate for seed in (0, 1))
    assert_allclose(first, second, rtol=1e-9)


def test_folds_that_hold_whole_units_absorb_them():
    rows = draw("unit_effects").assign(fold=lambda rows: rows.unit.astype(int) % 5)
    model = RLearner(0).fit(rows, confounders=["unit", "x"], fold="fold", **ROLES)
    found = model.effect(t=1.0).iloc[0]
    assert model.tuning_.fixed_effects[0] == 100
    assert abs(found.estimate - 0.5) < 3 * found.se < 0.15


def test_a_rule_that_determines_the_treatment_is_refused():
    rows = draw("quadrant").assign(t=lambda rows: (rows.x1 > 0) & (rows.x2 > 0.3))
    with pytest.raises(InputError, match="covariates determine the treatment"):
        DOSE_DESIGNS["quadrant"].fit(rows)


@pytest.mark.parametrize("name", ["any_flag", "binary_gains"])
def test_blocks_workers_and_saving_change_nothing(name, cramped, client, tmp_path):
    design, rows = DOSE_DESIGNS[name], draw(name, 6000)
    model = design.fit(rows, sample_size=3000)
    assert model.tuning_.learned_columns[0]
    model.save(tmp_path / "fit.zarr")
    found = [RLearner.load(tmp_path / "fit.zarr").effect(grid=design.doses)]
    for context in (cramped(8_000_000), client.as_current()):
        with context:
            found.append(design.estimate(rows, sample_size=3000))
    for frame in found:
        pd.testing.assert_frame_equal(frame, model.effect(grid=design.doses), rtol=1e-6)


def test_a_rule_an_index_and_a_product_are_not_blended():
    design, rows = DOSE_DESIGNS["tangled"], draw("tangled", 24_000)
    options = {"n_intervals": 1, "average": "weighted", "random_state": 0}
    model = design.fit(rows, **options)
    assert model.tuning_.learned_columns[0] <= 4  # two of them for the dose's square
    score = rows.filter(like="x").sum(axis=1)
    told = rows.assign(
        rule=1.0 * (rows.x1 > 0) * (rows.x2 > 0), score=score, both=rows.x3 * rows.x4
    )
    known = design.estimate(told, nuisance_features=False, **options)
    assert errors_in_se(model.effect(grid=design.doses), known.estimate) < 0.6


def test_a_cut_off_is_preferred_to_a_smooth_product():
    # A fit that is given the two true terms shares most of the noise.
    design, gaps = DOSE_DESIGNS["pensioners"], []
    for seed in range(8):
        rows = draw("pensioners", 2000, seed)
        old = rows.age > 65
        told = rows.assign(rich=old * (np.log(rows.wealth) + 1 / 3), working=~old * rows.hours)
        found = design.estimate(rows, n_intervals=1, average="weighted")
        known = design.estimate(told, n_intervals=1, average="weighted", nuisance_features=False)
        gaps.append((found.estimate - known.estimate) / known.se)
    assert abs(np.mean(gaps)) < 0.25


def test_districts_that_no_rule_fits_get_a_fine_surface_and_a_warning():
    design, rows = DOSE_DESIGNS["districts"], draw("districts", 4000)
    with pytest.warns(BiasWarning, match="close in 'x1' and 'x2'"):
        model = design.fit(rows)
    assert model.tuning_.nuisance_columns[0] > 300
    assert abs(model.effect(t=1.0).estimate[0] - 0.5) < 0.12

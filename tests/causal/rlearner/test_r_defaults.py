"""The defaults on designs where additive nuisances, or a weighted curve, are confidently wrong."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from bench.causal_suite.doses import DOSE_DESIGNS
from streamsvd import InputError
from streamsvd.causal import RLearner, dose_basis

ROLES = {"outcome": "y", "treatment": "t"}
pytestmark = pytest.mark.filterwarnings("ignore::streamsvd.causal.BiasWarning")


def draw(name, n=4000, seed=0):
    return DOSE_DESIGNS[name].draw(n, np.random.default_rng(seed))


def errors_in_se(frame, truth):
    return np.abs((frame.estimate - truth) / frame.se).max()


@pytest.mark.parametrize("name", ["rare_treatment", "any_flag", "oblique_step"])
def test_learned_columns_remove_the_bias(name):
    design, rows = DOSE_DESIGNS[name], draw(name, 6000)
    truth = 0.5 * np.array(design.doses)
    assert errors_in_se(design.estimate(rows), truth) < 3
    plain = design.estimate(rows, nuisance_features=False, average="weighted")
    assert errors_in_se(plain, truth) > 3


def test_the_curve_is_the_populations():
    design, rows = DOSE_DESIGNS["sorted_on_gains"], draw("sorted_on_gains")
    assert errors_in_se(design.estimate(rows), [-1, 1]) < 3
    assert errors_in_se(design.estimate(rows, average="weighted"), [-1, 1]) > 8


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


def test_a_small_table_leaves_out_one_row_at_a_time():
    rows = draw("additive_binary", 300)[["x1", "t", "y"]]
    options = {"knots": "uniform", "nuisance_intervals": 1, "nuisance_features": False}
    model = RLearner(0, average="weighted", **options).fit(rows, confounders="x1", **ROLES)
    basis, targets = dose_basis(rows.x1, [rows.x1.min(), rows.x1.max()]), rows[["t", "y"]].values
    fits = [
        np.linalg.lstsq(np.delete(basis, i, 0), np.delete(targets, i, 0))[0] for i in rows.index
    ]
    d, r = (targets - np.einsum("ij,ijk->ik", basis, fits)).T
    assert_allclose(model.effect(t=1).estimate, d @ r / (d @ d), rtol=1e-5)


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

"""The population's curve where a few covariates decide who gains, and who is treated."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from bench.causal_suite.doses import DOSE_DESIGNS
from streamsvd.causal import RLearner

ROLES = {"outcome": "y", "treatment": "t", "confounders": ["a", "b", "c"]}
pytestmark = pytest.mark.filterwarnings("ignore::streamsvd.causal.BiasWarning")


def responders(kind, n=4000, seed=0):
    """The rows, and their own mean gain from each unit of dose or from each arm."""
    rng = np.random.default_rng(seed)
    a, b, c = rng.normal(size=(3, n))
    responds = (a > 0) == (b > 0)
    gain = 1 + 4 * responds + 2 * np.sin(2 * c)
    taken, truth = rng.random(n) < 0.1 + 0.35 * responds + 0.1 * (c > 0), gain.mean()
    if kind == "arms":
        t = np.where(taken, np.where(rng.random(n) < 0.5, "new", "cheap"), "none")
        gained, truth = gain * ((t == "new") - 0.5 * (t == "cheap")), [truth, -0.5 * truth]
    else:
        doses = {"binary": taken * 1.0, "none or some": taken * rng.uniform(0.5, 1.5, n)}
        t = doses.get(kind, rng.normal(0.3 * c, 0.7 + 0.5 * responds))
        gained = gain * t
    y = gained + a + rng.normal(size=n)
    return pd.DataFrame({"a": a, "b": b, "c": c, "t": t, "y": y}), truth


def fitted(rows, reference=0.0, roles=(), **options):
    return RLearner(reference, random_state=0, **options).fit(rows, **ROLES | dict(roles))


def errors_in_se(frame, truth):
    return np.abs((frame.estimate - truth) / frame.se).max()


@pytest.mark.parametrize("kind", ["binary", "dose", "none or some", "arms"])
def test_the_effect_is_the_mean_of_the_gains(kind):
    rows, truth = responders(kind)
    reference, grid = ("none", ["new", "cheap"]) if kind == "arms" else (0.0, [1.0])
    model = fitted(rows, reference)
    assert model.tuning_.learned_gains.all()
    assert errors_in_se(model.effect(grid=grid), truth) < 2
    weighted = fitted(rows, reference, average="weighted")
    assert not weighted.tuning_.learned_gains.any()
    assert errors_in_se(weighted.effect(grid=grid), truth) > 3


def test_gains_may_multiply_a_curve():
    rng = np.random.default_rng(0)
    a, b, c, noise, errors = rng.normal(size=(5, 12_000))
    t, gain = np.exp(0.4 * a + 0.6 * noise), 2 + a + b
    rows = pd.DataFrame({"a": a, "b": b, "c": c, "t": t, "y": gain * np.log(t) + a + errors})
    found = fitted(rows, 1.0).effect(grid=[0.5, 2, 3])
    assert errors_in_se(found, gain.mean() * np.log([0.5, 2, 3])) < 2.5


@pytest.mark.parametrize("share", [0.02, 0.3])
def test_a_code_for_an_unknown_dose_is_no_dose_to_gain_from(share):
    rows, truth = responders("dose")
    unknown = np.random.default_rng(1).random(len(rows)) < share
    rows.loc[unknown, "y"], rows.loc[unknown, "t"] = rows.a, -999
    assert errors_in_se(fitted(rows).effect(t=1.0), truth) < 2.5


@pytest.mark.parametrize("code", [99, -9])
@pytest.mark.parametrize("took_it", [False, True])
def test_a_code_among_few_doses_does_not_hide_the_gains(code, took_it):
    rng = np.random.default_rng(0)
    a, b, c, errors = rng.normal(size=(4, 6000))
    responds, unknown = (a > 0) == (b > 0), rng.random(6000) < 0.1
    gain, t = 1 + 4 * responds + 2 * np.sin(2 * c), rng.binomial(4, 0.3 + 0.25 * responds)
    y = gain * t * (took_it | ~unknown) + a + errors
    model = fitted(pd.DataFrame({"a": a, "b": b, "c": c, "t": np.where(unknown, code, t), "y": y}))
    assert model.tuning_.learned_gains.all()
    assert_allclose(model.effect(grid=[1, 2, 4]).estimate, gain.mean() * np.r_[1, 2, 4], atol=0.4)


def test_gains_may_follow_the_sizes_of_a_few_uneven_doses():
    rng = np.random.default_rng(0)
    a, b, c, errors = rng.normal(size=(4, 6000))
    t, gain = np.r_[0, 1, 2, 5, 10, 20][rng.binomial(5, 0.3 + 0.2 * (a > 0))], 1 + 2 * (a + b > 0)
    model = fitted(pd.DataFrame({"a": a, "b": b, "c": c, "t": t, "y": gain * t / 5 + a + errors}))
    assert errors_in_se(model.effect(grid=[1, 5, 10]), gain.mean() * np.r_[0.2, 1, 2]) < 2.5


def test_a_curve_of_gains_stays_tame_between_heaped_doses():
    design = DOSE_DESIGNS["fertiliser"]
    found = design.estimate(design.draw(2000, np.random.default_rng([27, 2000])), random_state=27)
    assert errors_in_se(found, design.truth) < 2.5
    assert found.se.max() < 0.15


def test_gains_that_follow_an_index_of_the_dose_leave_the_curve_straight():
    rng = np.random.default_rng(0)
    x, (noise, errors) = rng.normal(size=(20_000, 10)), rng.normal(size=(2, 20_000))
    index = x.sum(axis=1) / 10**0.5
    rows, gain = pd.DataFrame(x).add_prefix("x"), 2 + 3 * index
    roles = {"confounders": list(rows)}
    rows = rows.assign(t=index + noise, y=index + (index + noise) * gain + errors)
    assert (
        errors_in_se(fitted(rows, roles=roles).effect(grid=[-2, 2]), gain.mean() * np.r_[-2, 2])
        < 2.5
    )


@pytest.mark.filterwarnings("ignore::streamsvd.causal.OverlapWarning")
def test_lines_are_not_followed_into_a_group_that_is_never_treated():
    errors = []
    for seed in range(5):
        rows, truth = responders("binary", 3000, seed)
        group = np.random.default_rng(seed + 9).choice(list("uvwxyz"), len(rows))
        rows.loc[group == "u", "y"], rows.loc[group == "u", "t"] = rows.a, 0.0
        model = fitted(rows.assign(d=group), roles={"confounders": list("abcd")})
        errors.append(model.effect(t=1.0).estimate[0] - truth)
    assert np.mean(np.square(errors)) < 0.2**2


def test_slopes_and_predictions_have_the_mean_gain_of_rows_beyond_the_sample():
    rows, truth = responders("dose", 30_000)
    model = fitted(rows, sample_size=3000)
    assert model.tuning_.learned_gains.all()
    found = model.effect(t=1.0), model.slope(t=0.0)
    assert all(errors_in_se(frame, truth) < 2.5 and frame.se.max() < 0.05 for frame in found)
    assert_allclose(model.predict(rows[:1], t=1.0).estimate, truth, atol=0.05)


def test_the_standard_error_counts_the_sampling_of_gains_by_row_or_by_cluster():
    rng = np.random.default_rng(0)
    school = np.repeat(np.arange(200), 20)
    a, (b, c), t = rng.normal(size=200)[school], rng.normal(size=(2, 4000)), rng.random(4000) < 0.5
    gain = 10.0 * (np.abs(a) > 0.7)
    y = t * gain + 0.1 * rng.normal(size=4000)
    rows = pd.DataFrame({"a": a, "b": b, "c": c, "t": t * 1.0, "y": y, "school": school})
    for roles, count in ({}, 4000), ({"cluster": "school"}, 200):
        found = fitted(rows, roles=roles).effect(t=1.0)
        assert_allclose(found.se, gain.std() / count**0.5, rtol=0.12)
        assert errors_in_se(found, gain.mean()) < 1


def test_weights_give_the_mean_gain_of_the_population():
    rows, truth = responders("binary", 12_000)
    chance = np.where((rows.a > 0) == (rows.b > 0), 0.8, 0.25)
    survey = rows.assign(w=1 / chance)[np.random.default_rng(1).random(len(rows)) < chance]
    model = fitted(survey, roles={"weights": "w"})
    assert model.tuning_.learned_gains.all()
    assert errors_in_se(model.effect(t=1.0), truth) < 2.5


def test_units_blocks_and_workers_do_not_matter(cramped, client):
    rows, _ = responders("binary", 2000)
    expected = fitted(rows).effect(t=1.0)[["estimate", "se"]]
    rescaled = fitted(rows.assign(t=5e4 + 1e3 * rows.t, y=1e6 + rows.y / 100), 5e4)
    assert_allclose(100 * rescaled.effect(t=5.1e4)[["estimate", "se"]], expected, rtol=1e-5)
    with cramped(), client.as_current():
        assert_allclose(fitted(rows).effect(t=1.0)[["estimate", "se"]], expected, rtol=1e-6)


@pytest.mark.parametrize("name", ["linear", "additive_curves", "additive_binary", "wages"])
def test_an_effect_that_all_share_needs_no_gains(name):
    design = DOSE_DESIGNS[name]
    assert not design.fit(design.draw(3000, np.random.default_rng(0))).tuning_.learned_gains.any()

"""Loc.PCE with clusters and sampling weights, against tables whose rows are repeated."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.linear_model import LinearRegression

from streamsvd import InputError
from streamsvd.causal import BiasWarning, FrankCopula, GaussianCopula, LocalPCE, OverlapWarning
from streamsvd.causal.data import fixed_effects
from streamsvd.causal.data.rehearsal import rehearse

ROLES = {"outcome": "y", "treatment": "z", "intermediate": "m", "strata": [(1.5, 1.0), (1.0, 1.0)]}


def trial(n=800, skewed=False):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    z = (0.5 * x + rng.normal(size=n) > 0) * 1
    m = 0.4 * x + 0.3 * z + 0.6 * rng.normal(size=n)
    m = np.exp(m) if skewed else m + 1
    columns = {"row": np.arange(n), "x": x, "z": z, "m": m, "y": x + z + m + rng.normal(size=n)}
    return pd.DataFrame(columns | {"w": 1 + 2 * (columns["y"] * z > 2.5)})


def fit(rows, parameters=None, covariates="x", **options):
    model = LocalPCE(GaussianCopula(0.5), 0.4, **parameters or {})
    return model.fit(rows, covariates=covariates, **ROLES, **options)


@pytest.mark.parametrize(("nuisances", "tolerance"), [("by_arm", 1e-6), ("flexible", 0.02)])
def test_whole_weights_equal_repeated_rows_in_clusters(nuisances, tolerance):
    rows, parameters = trial(skewed=nuisances == "flexible"), {"nuisances": nuisances}
    weighted = fit(rows.assign(w=1000.0 * rows.w), parameters, weights="w")
    repeated = fit(rows.loc[rows.index.repeat(rows.w)], parameters, cluster="row")
    assert (weighted.models_["transform"] == "none").all() == (nuisances == "by_arm")
    assert_allclose(weighted.effects_.estimate, repeated.effects_.estimate, atol=tolerance)
    assert_allclose(weighted.effects_.se, repeated.effects_.se, rtol=0.04)  # less the correction
    assert (weighted.effects_.estimate - fit(rows, parameters).effects_.estimate > 0.15).all()


@pytest.mark.parametrize("skewed", [False, True])
def test_copies_in_a_cluster_change_neither_the_models_nor_the_bootstrap(skewed):
    rows = trial(400, skewed)
    once = fit(rows)
    copied = fit(rows.loc[rows.index.repeat(8)], {"n_bootstrap": 100}, cluster="row")
    pd.testing.assert_frame_equal(copied.models_, once.models_)
    assert_allclose(copied.effects_.se, once.effects_.se, rtol=0.25)


def test_few_clusters_get_students_t_on_workers_and_in_small_blocks(client, cramped):
    rows = trial().assign(site=lambda rows: (rows.row % 12).astype(str))
    expected = fit(rows, cluster="site", weights="w").effects_
    assert_allclose(expected.upper - expected.estimate, stats.t.ppf(0.975, 11) * expected.se)
    with cramped(), client.as_current():
        assert_allclose(fit(rows, cluster="site", weights="w").effects_, expected, rtol=1e-8)


def test_what_cannot_be_adjusted_for_is_refused():
    rows = trial(1200).assign(site=lambda rows: rows.row % 10, person_id=lambda rows: rows.row)
    with pytest.raises(InputError, match="'z' names a single cluster where"):
        fit(rows, cluster="z")
    with pytest.raises(InputError, match=r"'person_id' .* look like ids"):
        fit(rows, covariates="person_id")
    with pytest.raises(InputError, match="level of 'site' that occurs in only one fold"):
        learner = {"outcome_model": LinearRegression()}
        fit(rows, learner, covariates="site", categorical="site", cluster="site")


LINEAR = {"nuisances": "by_arm"}


def schools(n_schools, size):
    """Schools move all three. Also returns the true effects in the strata."""
    rng, school = np.random.default_rng(0), np.arange(n_schools).repeat(size)
    level, (x, first, second, noise) = (
        rng.normal(size=n_schools)[school],
        rng.normal(size=(4, len(school))),
    )
    z = (0.4 * x + 0.7 * level + rng.logistic(size=len(x)) > 0) * 1
    m0 = 0.5 * (x + level) + first
    m1 = 0.5 * (x + level + 1) + 0.5 * first + 0.75**0.5 * second
    m = np.where(z, m1, m0)
    rows = pd.DataFrame({"x": x, "z": z, "m": m, "y": x + z + 4 * m + 2 * level + 0.2 * noise})
    kernels = (np.exp(-((m1 - a) ** 2 + (m0 - b) ** 2) / 0.32) for a, b in ROLES["strata"])
    truth = [np.average(1 + 4 * (m1 - m0), weights=kernel) for kernel in kernels]
    return rows.assign(school=school.astype(str)).sample(frac=1, random_state=0), truth


def test_many_small_levels_do_not_confound():
    rows, truth = schools(20_000, 4)
    with pytest.warns(BiasWarning, match="about 4 rows"), pytest.warns(OverlapWarning) as caught:
        model = fit(rows, LINEAR, ["x", "school"])
    assert (np.abs(model.effects_.estimate - truth) < 3 * model.effects_.se).all()
    assert (fit(rows, LINEAR).effects_.estimate - truth > 0.8).all()
    one_arm = (rows.groupby("school").z.transform("nunique") == 1).sum()
    assert any(f"{one_arm:,} of 80,000 rows were left out" in str(w.message) for w in caught)
    assert f"{one_arm:,} in a level with one arm" in str(model.summary())


@pytest.mark.filterwarnings("ignore::streamsvd.causal.OverlapWarning", "ignore:There are only")
def test_two_large_categories_on_workers_and_in_small_blocks(client, cramped):
    rows, truth = schools(510, 12)
    rows = rows.assign(z=rows.z.map({0: "no", 1: "yes"}), w=1 + (rows.x > 0), kind=rows.index % 3)
    rows = rows.assign(town=np.random.default_rng(1).integers(505, size=len(rows)))
    options = {"categorical": ["town", "kind"], "treated": "yes", "weights": "w"}
    names = ["x", "town", "kind", "school"]
    expected = fit(rows, LINEAR, names, **options).effects_
    assert (np.abs(expected.estimate - truth) < 3 * expected.se).all()
    with cramped(2_000_000), client.as_current():
        assert_allclose(fit(rows, LINEAR, names, **options).effects_, expected, rtol=1e-4)


def test_levels_that_cannot_be_adjusted_for_are_refused():
    rows, names = schools(600, 6)[0], ["x", "school"]
    pairs = rows.assign(school=(rows.index // 2).astype(str))
    with pytest.raises(InputError, match=r"about 2\.0 rows for each level of 'school'"):
        rehearse(lambda: fit(pairs, covariates=names))
    with pytest.raises(InputError, match="only a Gaussian copula"):
        rehearse(lambda: LocalPCE(FrankCopula(2)).fit(rows, covariates=names, **ROLES))
    with pytest.raises(InputError, match="Leave out `propensity_model`"):
        rehearse(lambda: fit(rows, {"propensity_model": 0.5}, names))
    with pytest.raises(InputError, match="100% of rows have a level of 'school' that occurs in"):
        fit(rows.assign(z=(rows.index // 6 % 7 == 0) * 1), covariates=names)


def test_confounding_that_only_the_weights_show_is_adjusted_for():
    rng = np.random.default_rng(0)
    (x, v, m, noise), z = rng.normal(size=(4, 6000)), rng.integers(2, size=6000)
    product = 0.8 * np.tanh(x) * np.tanh(v)
    # These weights move the noise's mean by the product, and the treatment's logit by twice that.
    weights = np.exp(product * noise - product**2 / 2) / (1 + np.exp(2 * product * (1 - 2 * z)))
    rows = pd.DataFrame({"x": x, "v": v, "z": z, "m": m + 1, "y": z + noise, "w": weights})
    found = fit(rows, covariates=["x", "v"], weights="w").effects_
    told = fit(rows.assign(p=product), {"nuisances": "by_arm"}, "p", weights="w").effects_
    assert_allclose(found.estimate, told.estimate, atol=0.04)  # the product's bias is about 0.18


@pytest.mark.filterwarnings("ignore::streamsvd.causal.OverlapWarning", "ignore:There are only")
@pytest.mark.parametrize("case", ["long", "second", "second singletons"])
def test_any_level_with_one_arm_is_left_out(case, monkeypatch):
    monkeypatch.setattr(fixed_effects, "_MOST_RUN_ROWS", 500)
    (rows, truth), names = schools(800, 16), ["x", "school"]
    if case == "long":
        rows = pd.concat([rows, rows[:1500].assign(school="unknown", z=0)])
    else:
        town, names = np.random.default_rng(1).integers(700, size=len(rows)), [*names, "town"]
        if case == "second":
            rows = rows.assign(z=rows.z * (town % 5 > 0))
        else:
            town[:60] = 1000 + np.arange(60)
        rows = rows.assign(town=town.astype(str))
    kept = rows
    for name in names[1:] * 4:
        kept = kept[kept.groupby(name).z.transform("nunique") == 2]
    model = fit(rows, LINEAR, names)
    assert f"{len(rows) - len(kept):,} in a level with one arm" in str(model.summary())
    assert (np.abs(model.effects_.estimate - truth) < 3 * model.effects_.se).all()


def test_a_category_that_is_large_only_in_both_arms_together_is_named():
    rows = schools(600, 12)[0]
    town = np.random.default_rng(1).integers(260, size=len(rows)) + 260 * rows.z
    for names in ["x", "town"], ["x", "school", "town"]:
        with pytest.raises(InputError, match=r"100% of rows have a level of .*'town' that occurs"):
            fit(rows.assign(town=town.astype(str)), covariates=names)


@pytest.mark.filterwarnings("ignore::streamsvd.causal.OverlapWarning", "ignore:There are only")
@pytest.mark.parametrize("varying", ["school", "town"])
def test_two_large_categories_are_clustered_by_the_one_with_larger_errors(varying):
    rows, rng = schools(700, 12)[0], np.random.default_rng(1)
    rows = rows.assign(town=rng.integers(520, size=len(rows)).astype(str))
    rows = rows.assign(y=rows.y + 9 * rows.z * rng.normal(size=700)[rows[varying].astype(int)])
    names = ["x", "school", "town"]
    expected = fit(rows, LINEAR, names, cluster=varying).effects_
    model = fit(rows, LINEAR, names)
    assert_allclose(model.effects_, expected, rtol=1e-6)
    assert f"Errors: clustered by {varying}, " in model.summary()

"""Clusters, sampling weights and fixed effects, against least squares with indicators."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.sparse.linalg import spsolve
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor

from streamsvd import InputError, ResourceError
from streamsvd.causal import RLearner
from streamsvd.causal.data import elimination, fixed_effects, links, survey
from streamsvd.causal.data.clusters import GROUP_CELLS
from streamsvd.causal.data.rehearsal import rehearse
from streamsvd.causal.data.study import Study
from streamsvd.causal.rlearner.clustered import ClusterSums

pytestmark = pytest.mark.filterwarnings("ignore::streamsvd.causal.OverlapWarning")
ROLES = {"outcome": "y", "treatment": "t"}
# With one interval the curve is a parabola, whose effect at 1 is the sum of its coefficients.
PARABOLA = {"n_intervals": 1, "average": "weighted"}


def panel(n=1500, n_units=60, n_periods=12, seed=0):
    rng = np.random.default_rng(seed)
    unit, period = rng.integers(n_units, size=n), rng.integers(n_periods, size=n)
    level, shock = rng.normal(size=n_units)[unit], rng.normal(size=n_periods)[period]
    x, slope = rng.integers(2, size=n), rng.normal(0.5, 0.2, n_units)[unit]
    t = level + shock + x + rng.normal(size=n)
    y = slope * t + 2 * level - shock + x + rng.normal(size=n)
    columns = {"unit": unit, "period": period, "x": x, "t": t, "y": y}
    return pd.DataFrame(columns | {"w": rng.uniform(20, 200, n)})


def at_one(model):
    return model.effect(t=1.0).iloc[0]


def least_squares(rows, formula, weights=None, cluster=None):
    model = smf.wls(formula, rows, weights=rows[weights] if weights else 1.0)
    if cluster is None:
        return model.fit(cov_type="HC3")
    return model.fit(cov_type="cluster", cov_kwds={"groups": rows[cluster]})


def jackknife(rows, columns, outcome, cluster, contrast, weights=None):
    """The `contrast` of the first `columns` and its CR3 error, from refits without a cluster."""
    roots = np.sqrt(rows[weights].to_numpy()) if weights else np.ones(len(rows))
    design, target = np.column_stack(columns) * roots[:, None], rows[outcome].to_numpy() * roots
    kept = [roots > 0, *(rows[cluster] != value for value in rows[cluster].unique())]
    fits = [np.linalg.lstsq(design[part], target[part])[0][: len(contrast)] for part in kept]
    whole, *others = np.array(fits) @ contrast
    return whole, np.sqrt((len(others) - 1) * np.mean((np.array(others) - whole) ** 2))


@pytest.mark.parametrize("effects", [["unit"], ["unit", "period"]])
def test_few_clusters_get_the_jackknife_and_students_t(effects):
    rows = panel(n_units=15)
    options = {"confounders": effects, "categorical": effects, "cluster": "unit", "weights": "w"}
    found = at_one(model := RLearner(0.0, **PARABOLA).fit(rows, **ROLES, **options))
    columns = [rows.t, rows.t**2, *(pd.get_dummies(rows[name]) for name in effects)]
    expected = jackknife(rows, columns, "y", "unit", [1, 1], "w")
    assert_allclose([found.estimate, found.se], expected, rtol=1e-6)
    freedom = model.tuning_.degrees_of_freedom[0]
    assert 10 <= freedom <= 14
    assert_allclose(found.upper - found.estimate, stats.t.ppf(0.975, freedom) * found.se)


def test_a_level_that_one_cluster_has_is_not_certain():
    rows = panel(n_units=20)
    rows = rows.assign(t=(rows.period > 5) * np.where(rows.unit == 0, 2, rows.unit % 2))
    rows = rows.assign(y=rows.y + 20 * (rows.t == 2))
    effects = ["unit", "period"]
    model = RLearner(0).fit(rows, confounders=effects, categorical=effects, cluster="unit", **ROLES)
    common, lone = model.effect(grid=[1, 2]).itertuples()
    assert common.se < 0.5 and lone.se > 0.9 * lone.estimate > 15


def test_three_treated_clusters_do_not_pass_for_forty():
    rows = panel(n=600, n_units=40).assign(t=lambda rows: rows.unit < 3)
    assert RLearner(0).fit(rows, cluster="unit", **ROLES).tuning_.degrees_of_freedom[0] <= 3


@pytest.fixture
def few_levels(monkeypatch):
    """Small columns count as large, and a level of 100 rows as too long for one run."""
    monkeypatch.setattr(survey, "MOST_LEVELS", 10)
    monkeypatch.setattr(fixed_effects, "_MOST_RUN_ROWS", 100)


def test_two_fixed_effects_equal_indicators(few_levels, cramped):
    rows = panel(n_periods=25)
    rows.loc[:199, "unit"] = 0
    rows.loc[200:206, "unit"] = 1000 + np.arange(7)
    oracle = least_squares(rows, "y ~ t + I(t**2) + x + C(unit) + C(period)", "w", "unit")
    expected = oracle.t_test("t + I(t ** 2)")
    rows = rows.assign(unit="u" + rows.unit.astype(str))
    options = {"confounders": ["period", "x", "unit"], "categorical": "period", "weights": "w"}
    with cramped():
        model = RLearner(0.0, **PARABOLA).fit(rows, **ROLES, **options)
    assert_allclose(at_one(model).estimate, expected.effect[0], rtol=1e-6)
    assert_allclose(
        at_one(model).se, expected.sd[0, 0], rtol=0.25
    )  # a jackknife, with a long level
    facts = model.tuning_.iloc[0]
    assert (facts.rows, facts.singletons, facts.extreme_rows) == (1493, 7, 0)
    assert facts.fixed_effects == 85
    assert "7 alone in their fixed effect" in str(model.summary())


def chain_of_firms(n_firms=600, n_workers=1200):
    """Workers move only between neighbouring firms. Some firms have no movers at all."""
    rng = np.random.default_rng(3)
    worker = rng.permutation(np.repeat(np.arange(n_workers), 3))
    firm = worker * n_firms // n_workers + rng.integers(3, size=len(worker))
    firm = np.where(worker % 100 == 0, -1 - worker, firm)
    x, level = rng.integers(2, size=len(worker)), 3 * np.sin(firm / 40) + np.cos(worker)
    t = level + x + rng.normal(size=len(worker))
    y = 0.5 * t + 2 * level + x + rng.normal(size=len(worker))
    columns = {"worker": worker, "firm": firm, "x": x, "t": t, "y": y}
    return pd.DataFrame(columns | {"w": rng.lognormal(size=len(worker))})


@pytest.mark.parametrize("has_room", [True, False])
def test_weakly_linked_effects_equal_indicators_in_few_steps(
    has_room, monkeypatch, cramped, client
):
    rows, effects = chain_of_firms(), ["firm", "worker"]
    roots = np.sqrt(rows.w.to_numpy())[:, None]
    codes = [pd.factorize(rows[name])[0] for name in effects]
    levels = sparse.hstack([sparse.eye_array(c.max() + 1).tocsr()[c] * roots for c in codes])
    columns = np.column_stack([rows.t, rows.t**2, rows.x, rows.y]) * roots
    normal = levels.T @ levels + 1e-10 * sparse.eye_array(levels.shape[1])
    left = columns - levels @ spsolve(normal.tocsc(), levels.T @ columns)
    expected = np.linalg.lstsq(left[:, :3], left[:, 3])[0][:2].sum()

    if has_room:  # a diagonal takes several hundred steps
        monkeypatch.setattr(links.Links.solve, "__defaults__", (30,))
    else:  # the factor is made from a sample of the links, and is cut short
        for name, value in (
            ("_LEAST_NODES_PLANNED", 0),
            ("_EDGES_A_NODE", 2),
            ("_ENTRIES_A_NODE", 1),
        ):
            monkeypatch.setattr(elimination, name, value)
    model = RLearner(0.0, nuisance_features=False, **PARABOLA)
    options = {"confounders": ["x", *effects], "categorical": effects, "weights": "w"}
    with cramped(), nullcontext() if has_room else client.as_current():
        found = at_one(model.fit(rows, **ROLES, **options))
    assert_allclose(found.estimate, expected, rtol=1e-6)


def test_an_index_that_only_the_weights_show_is_learned():
    rng = np.random.default_rng(0)
    columns, (t, noise) = rng.normal(size=(6, 4000)), rng.normal(size=(2, 4000))
    shift = 0.6 * np.cos(2 * columns.sum(axis=0) / 6**0.5)
    rows = pd.DataFrame(dict(zip("abcdef", columns, strict=True)))
    rows = rows.assign(t=t, y=0.5 * t + noise, w=np.exp(shift * (t + noise) - shift**2))
    model = RLearner(0.0, **PARABOLA).fit(rows, confounders=list("abcdef"), weights="w", **ROLES)
    oracle = least_squares(rows.assign(p=shift), "y ~ t + I(t**2) + p", "w")
    # Without the index the estimate is about 0.14 higher.
    assert_allclose(at_one(model).estimate, oracle.t_test("t + I(t ** 2)").effect[0], atol=0.04)


def test_memory_is_refused_before_the_sort(cramped):
    rng = np.random.default_rng(0)
    t, y, x = rng.normal(size=(3, 400_000))
    rows = pd.DataFrame({"t": t, "y": y, "x": x, "a": np.arange(len(t)), "b": x.argsort()})
    with cramped(90_000_000):
        two = {"confounders": ["a", "b"], "categorical": ["a", "b"]}
        with pytest.raises(ResourceError, match=r"Absorbing about (39|40)\d,\d+ levels of"):
            rehearse(lambda: RLearner(0.0, sample_size=5000).fit(rows, **ROLES, **two))
        # Its smallest regression has room, but not the largest that the sorted rows may call for.
        one = {"confounders": "a", "categorical": "a", "modifiers": "x"}
        model = RLearner(0.0, n_intervals=24, sample_size=5000)
        with pytest.raises(ResourceError, match="A regression on up to"):
            rehearse(lambda: model.fit(rows, **ROLES, **one))


def test_a_modifier_that_follows_the_units_is_not_confounded_by_them():
    rng = np.random.default_rng(1)
    level = np.repeat(rng.normal(size=3000), 2)
    x = level + rng.normal(size=6000)
    t = x + level + rng.normal(size=6000)
    y = 3 * level + np.sin(x) + t * x + rng.normal(0, 0.3, 6000)
    rows = pd.DataFrame({"unit": np.arange(6000) // 2, "x": x, "t": t, "y": y})
    model = RLearner(0.0).fit(rows, modifiers="x", confounders="unit", categorical="unit", **ROLES)
    found = model.effect({"x": [-1.0, 1.0]}, t=1.0)
    assert (np.abs(found.estimate - [-1, 1]) < 3 * found.se).all() and found.se.max() < 0.06


def test_more_clusters_than_groups_in_any_order_and_of_either_kind():
    rows = panel(n=18_000, n_units=9000).assign(none=0.0, half=0.5)
    rows = rows.assign(t=(rows.t > 0) * 1.0)
    oracle = least_squares(rows.assign(d=rows.t - 0.5), "y ~ d - 1", "w", "unit")
    model = RLearner(0.0, outcome_model="none", treatment_model="half", average="weighted")
    options = ROLES | {"cluster": "unit", "weights": "w"}
    shuffled = rows.sample(frac=1, random_state=0)
    tables = rows, shuffled, shuffled.assign(unit="u" + shuffled.unit.astype(str))
    first, second, as_text = (at_one(model.fit(table, **options)) for table in tables)
    assert_allclose([first.estimate, first.se], [second.estimate, second.se], rtol=1e-9)
    assert_allclose(as_text.estimate, oracle.params.d, rtol=1e-7)
    # 4,096 groups give a standard error to about 1%.
    assert_allclose([first.se, as_text.se], oracle.bse.d, rtol=0.035)


def test_copies_of_a_row_in_its_cluster_add_nothing():
    rng = np.random.default_rng(2)
    x, t, noise = rng.normal(size=(3, 400))
    rows = pd.DataFrame({"row": np.arange(400), "x": x, "z": x[::-1], "t": t, "y": t + x + noise})
    options = ROLES | {"confounders": ["x", "z"]}
    once = RLearner(0.0, n_intervals=3).fit(rows, **options)
    copied = RLearner(0.0).fit(rows.loc[rows.index.repeat(12)], cluster="row", **options)
    assert_allclose(at_one(copied).se, at_one(once).se, rtol=0.2)
    facts = copied.tuning_.iloc[0]
    assert (facts.chosen_intervals, facts.learned_columns, facts.hidden_terms) == ("- x 1", 0, 0)
    surface = RLearner(0.0).fit(
        rows.loc[rows.index.repeat(12)], modifiers="z", cluster="row", **options
    )
    assert surface.tuning_.chosen_intervals[0] == "1 x 1"


@pytest.mark.parametrize(
    "models", [{}, {"outcome_model": LinearRegression(), "treatment_law": "normal"}]
)
def test_whole_weights_equal_repeated_rows(models):
    rows = panel(n=600).assign(w=np.arange(600) % 4, fold=np.arange(600) % 3)
    model = RLearner(0.0, knots={"t": [-8, 8]}, **PARABOLA, **models)
    options = ROLES | {"confounders": "x", "fold": "fold"}
    repeated = at_one(model.fit(rows.loc[rows.index.repeat(rows.w)], **options))
    assert_allclose(
        at_one(model.fit(rows, weights="w", **options)).estimate, repeated.estimate, 1e-4
    )
    assert (model.n_rows_, model.n_rows_dropped_) == (450, 150)


def test_confounding_that_only_the_weights_show_is_adjusted_for():
    x, z, t, noise = np.random.default_rng(0).normal(size=(4, 6000))
    product = 0.8 * np.tanh(x) * np.tanh(z)
    # These weights move the means of both the dose and the noise by the product.
    weights = np.exp(product * (t + noise) - product**2)
    rows = pd.DataFrame({"x": x, "z": z, "t": t, "y": 0.5 * t + noise, "w": weights})
    model = RLearner(0.0, **PARABOLA).fit(rows, confounders=["x", "z"], weights="w", **ROLES)
    oracle = least_squares(rows.assign(p=product), "y ~ t + I(t**2) + p", "w")
    # Without the product the estimate is about 0.1 higher.
    assert_allclose(at_one(model).estimate, oracle.t_test("t + I(t ** 2)").effect[0], atol=0.02)


def test_a_curves_intervals_come_from_twice_the_chosen_intervals_and_three_if_it_bends():
    t, noise = np.random.default_rng(0).normal(size=(2, 6000))
    seen = set()
    for height in 0, 0.2, 0.5, 1, 3:
        rows = pd.DataFrame({"t": t, "y": height * np.tanh(1.5 * t) + noise})
        facts = RLearner(0.0).fit(rows, **ROLES).tuning_.iloc[0]
        chosen, used = (int(facts[name][4:]) for name in ("chosen_intervals", "intervals"))
        assert used >= max(2 * chosen, 3 if height >= 0.5 else 2) and used % chosen == 0
        seen.add(chosen)
    assert len(seen) > 2


def test_strata_that_share_clusters_are_correlated_and_saved(tmp_path):
    rows = panel()
    rows = pd.concat([rows.assign(site="a"), rows.assign(site="b")])
    options = {"modifiers": "site", "confounders": "x", "cluster": "unit"}
    RLearner(0.0, **PARABOLA).fit(rows, **ROLES, **options).save(tmp_path / "fit")
    model, sites = RLearner.load(tmp_path / "fit"), {"site": ["a", "b"]}
    both, each = model.average_effect(sites, t=1.0), model.effect(sites, t=1.0)
    assert_allclose([both.se[0], both.upper[0]], [each.se[0], each.upper[0]], rtol=1e-6)


def test_workers_and_small_blocks_change_nothing(client, cramped):
    rows = panel(n=1500, n_units=700)
    rows = rows.assign(site=np.where(rows.unit % 3, "a", "b"), period=rows.period.astype(str))
    options = ROLES | {"modifiers": "site", "cluster": "period", "weights": "w"}

    def fit():
        confounders = ["x", "period", "unit"]
        model = RLearner(0.0, n_intervals=2, nuisance_features=False)
        model.fit(rows, confounders=confounders, categorical="unit", **options)
        return model.effect({"site": ["a", "b"]}, t=1.0)[["estimate", "se"]]

    expected = fit()
    with client.as_current():
        assert_allclose(fit(), expected, rtol=1e-6)
    with cramped(2_000_000):
        assert_allclose(fit(), expected, rtol=1e-6)


ABSORBED = {"confounders": "unit", "categorical": "unit"}


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"w": lambda r: r.w - 21}, {"weights": "w"}, "'w' is -0.* cannot be negative"),
        ({"w": lambda r: r.w.where(r.index != 9)}, {"weights": "w"}, "'w' has no value in row 9"),
        ({"w": 0.0}, {"weights": "w"}, "No row has a positive weight .'w'"),
        ({"w": "heavy"}, {"weights": "w"}, "'w' is text"),
        ({}, {"weights": np.ones(3)}, "weights must be the name of one column"),
        ({}, {"cluster": ["unit", "period"]}, "cluster must be the name of one column"),
        (
            {"g": lambda r: r.unit.where(r.index != 4)},
            {"cluster": "g"},
            "'g' has no value in row 4",
        ),
        ({"g": "all"}, {"cluster": "g"}, "'g' names a single cluster"),
        ({}, {"cluster": "x", "modifiers": "x", "categorical": "x"}, "single cluster where x = "),
        ({}, {"cluster": "unit", "fold": "x"}, "folds of 'x' divide clusters of 'unit'"),
        ({"t": lambda r: np.sin(r.unit)}, ABSORBED, "effects of 'unit' .* the treatment 't'"),
        (
            {"t": lambda r: np.sin(r.unit) + r.period},
            {"confounders": ["unit", "period"], "categorical": ["unit", "period"]},
            "effects of 'unit' .* the treatment 't'",
        ),
        (
            {"t": lambda r: r.x + r.period},
            {"confounders": ["x", "period"]},
            "covariates determine the treatment 't'",
        ),
        ({"t": lambda r: r.period == 3}, {"cluster": "period"}, "'t' is 1 in a single cluster"),
        ({"t": lambda r: r.period}, {"cluster": "t"}, "in a single cluster of 't'"),
        ({"unit": lambda r: r.index}, ABSORBED, "effects of 'unit' leave 0 rows"),
        ({}, {"confounders": "unit"}, r"'unit' holds .* pass categorical=\['unit'\]"),
        ({"row_id": lambda r: r.index}, {"confounders": "row_id"}, "'row_id' .* look like ids"),
        (
            {name: lambda r: r.unit.astype(str) for name in "abc"},
            {"confounders": list("abc")},
            "at most two can be fixed effects",
        ),
    ],
)
def test_bad_input_names_its_column(changes, options, message):
    with pytest.raises(InputError, match=message):
        RLearner(0.0).fit(panel(n=2000, n_units=600).assign(**changes), **ROLES, **options)


@pytest.mark.parametrize(
    ("parameters", "options", "message"),
    [
        ({"outcome_model": LinearRegression()}, ABSORBED, "cannot be combined with outcome_model"),
        ({"method": "thesis"}, {"cluster": "unit"}, "takes no cluster or weights"),
        (
            {"outcome_model": KNeighborsRegressor()},
            {"confounders": "x", "weights": "w"},
            "takes no sample_weight",
        ),
    ],
)
def test_models_that_cannot_follow_are_refused(parameters, options, message):
    with pytest.raises(InputError, match=message):
        RLearner(0.0, **parameters).fit(panel(n=2000, n_units=600), **ROLES, **options)


def test_integers_that_are_amounts_are_no_question():
    rows = panel(n=1000, n_units=100)
    rows = rows.assign(age=(20 * rows.t).round(), visit_id=rows.index)
    confounders = {"confounders": ["age", "visit_id"], "continuous": "visit_id"}
    model = RLearner(0, **PARABOLA).fit(rows, outcome="y", treatment="x", **confounders)
    assert model.tuning_.rows[0] == 1000


@pytest.mark.parametrize("absorbed", [["store"], ["store", "week"]])
def test_orange_juice_agrees_with_least_squares(data_dir, absorbed):
    sales = pd.read_parquet(data_dir / "orange-juice" / "sales.parquet").query("brand == 2")
    sales = sales[sales.store < 60]
    reference, prices = sales.logprice.median(), [sales.logprice.min(), sales.logprice.max()]
    change = sales.logprice - reference
    columns = [change, change**2, *(pd.get_dummies(sales[name]) for name in absorbed)]
    model = RLearner(reference, knots={"logprice": prices}, nuisance_interactions=False)
    options = {"confounders": absorbed, "categorical": absorbed, "cluster": "store"}
    model.fit(sales, outcome="logmove", treatment="logprice", **options)
    found = model.effect(t=reference + 0.1).iloc[0]
    expected = jackknife(sales, columns, "logmove", "store", [0.1, 0.01])
    assert_allclose([found.estimate, found.se], expected, rtol=1e-5)


def test_orange_juice_has_a_steady_falling_demand_when_clustered_by_week(data_dir):
    sales = pd.read_parquet(data_dir / "orange-juice" / "sales.parquet").query("brand == 2")
    prices = np.linspace(*sales.logprice.quantile([0.02, 0.98]), 12)
    model, curves = RLearner(prices[6]), []
    for rows in sales, sales.sample(frac=0.98, random_state=2):
        options = {"confounders": ["feat", "deal"], "cluster": "week"}
        model.fit(rows, outcome="logmove", treatment="logprice", **options)
        curves.append(model.effect(grid=prices))
    assert (np.abs(curves[0].estimate - curves[1].estimate) <= curves[0].se / 2).all()
    assert (np.diff(curves[0].estimate) < curves[0].se.max() / 2).all()


def test_orange_juice_falls_throughout_within_stores(data_dir):
    sales = pd.read_parquet(data_dir / "orange-juice" / "sales.parquet").query("brand == 2")
    prices = np.linspace(*sales.logprice.quantile([0.02, 0.98]), 12)
    options = {"confounders": ["feat", "deal", "store"], "categorical": "store", "cluster": "week"}
    rows = sales.sample(frac=0.98, random_state=2)
    model = RLearner(prices[6]).fit(rows, outcome="logmove", treatment="logprice", **options)
    assert (np.diff(model.effect(grid=prices).estimate) < 0).all()


def test_nmes_agrees_with_statsmodels(data_dir):
    people = pd.read_csv(data_dir / "nmes" / "nmes.csv").query("HSQACCWT > 0")
    people = people.assign(heavy=(people.packyears > 17) * 1)
    confounders = ["MALE", "RACE3", "educate", "marital"]
    formula = "TOTALEXP ~ heavy + " + " + ".join(f"C({name})" for name in confounders)
    oracle = least_squares(people, formula, "HSQACCWT")
    model = RLearner(0, average="weighted", nuisance_interactions=False)
    options = {"confounders": confounders, "weights": "HSQACCWT"}
    found = at_one(model.fit(people, outcome="TOTALEXP", treatment="heavy", **options))
    # Each row is left out of its own nuisances, which least squares does not do.
    assert_allclose([found.estimate, found.se], [oracle.params.heavy, oracle.bse.heavy], rtol=0.005)


@pytest.mark.parametrize("sampling", [{"cluster": "unit"}, {"weights": "w"}, {}])
@pytest.mark.filterwarnings("ignore:The effect needs about the finest basis")
def test_sums_by_cluster_are_planned_before_the_long_passes(sampling, monkeypatch):
    rows = panel(4000, n_units=700).assign(v=np.random.default_rng(1).normal(size=4000))
    options = sampling or {"confounders": "unit", "categorical": "unit"}
    planned, made = [], []
    require, zeros = Study.require_room, ClusterSums.zeros

    def plan(study, purpose, **sizes):
        planned.extend([sizes["summed"]] if purpose.startswith("Summing by cluster") else [])
        require(study, purpose, **sizes)

    def make(*arguments):
        sums = zeros(*arguments)
        made.append(sums.scores.nbytes + (0 if sums.grams is None else sums.grams.nbytes))
        return sums

    monkeypatch.setattr(Study, "require_room", plan)
    monkeypatch.setattr(ClusterSums, "zeros", make)
    fit = partial(RLearner(0.0).fit, rows.eval("y = y + sin(3 * t)"), modifiers="v", **ROLES)
    rehearse(partial(fit, **options))
    (size,) = planned
    assert not made
    fit(**options)
    assert max(made) <= size <= 8 * GROUP_CELLS


@pytest.mark.parametrize("varying", ["unit", "period"])
def test_two_large_fixed_effects_are_clustered_by_the_one_with_larger_errors(varying):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"unit": rng.integers(800, size=9000), "period": np.arange(9000) % 520})
    t, noise = rng.normal(size=(2, 9000))
    rows = rows.assign(t=t, y=t * rng.normal(size=800)[rows[varying]] + noise)
    both = {"confounders": ["unit", "period"], "categorical": ["unit", "period"]}
    found = RLearner(0.0, **PARABOLA).fit(rows, **ROLES, **both)
    expected = RLearner(0.0, **PARABOLA).fit(rows, cluster=varying, **ROLES, **both)
    assert_allclose(at_one(found).se, at_one(expected).se, rtol=1e-6)
    assert str(found.summary()) == str(expected.summary())


def test_a_bend_that_the_clusters_noise_drowns_still_gets_a_basis():
    rng, unit = np.random.default_rng(0), np.arange(3000) % 30
    t, shock = rng.normal(size=(2, 30))[:, unit]
    rows = pd.DataFrame({"unit": unit, "t": t, "y": np.tanh(1.5 * t) + 3 * shock})
    tuning = RLearner(0.0).fit(rows, cluster="unit", **ROLES).tuning_
    assert (tuning.chosen_intervals[0], tuning.intervals[0]) == ("- x 1", "- x 4")

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.tree import DecisionTreeRegressor

from bench.jobs.local_pce import by_quadrature
from bench.thesis import actg175
from bench.thesis.pce_designs import ROLES, STRATA, draw, true_effects
from streamsvd import InputError
from streamsvd.causal import (
    BiasWarning,
    ClaytonCopula,
    FrankCopula,
    GaussianCopula,
    LocalPCE,
    OverlapWarning,
)

COPULA = GaussianCopula(0.5)
TRUTH = {
    "1": np.array([1.1111, 0.6667, 0.2222, 1.1111, 0.6667, 1.1111]),
    "2": np.array([0.0009, -0.1680, -0.7778, 0.1111, -0.4986, 0.2213]),
}
pytestmark = pytest.mark.filterwarnings(
    "ignore::streamsvd.causal.OverlapWarning", "ignore::streamsvd.causal.BiasWarning"
)


def rows(n=1500, design="111", seed=0):
    return draw(design, n, np.random.default_rng(seed))


def with_sites(n=3000):
    """The last site first appears in the last rows."""
    return rows(n).assign(site=np.array(["a", "b", "NA"])[np.arange(n) * 3 // n])


def fit(table, copula=COPULA, bandwidth=0.25, roles=None, **options):
    roles = ROLES | {"strata": STRATA} | (roles or {})
    return LocalPCE(copula, bandwidth, **options).fit(table, **roles)


def numbers(model):
    return model.effects_[["estimate", "se"]].to_numpy()


def assert_near(model, truth):
    assert (np.abs(model.effects_.estimate - truth) < 3.5 * model.effects_.se).all()


def test_two_passes_equal_the_estimator_written_plainly():
    model = fit(rows(), nuisances="pooled")
    assert_allclose(model.effects_.estimate, by_quadrature(rows()), rtol=1e-7)
    assert list(model.effects_) == ["m1", "m0", "estimate", "se", "lower", "upper"]
    assert model.n_passes_ == 2


@pytest.mark.parametrize(
    ("copula", "nuisances"), [(COPULA, "by_arm"), (COPULA, "pooled"), (FrankCopula(4), "by_arm")]
)
def test_standard_errors_equal_the_effect_of_repeating_each_row(copula, nuisances):
    # With every model wrong, each term of the sandwich matters. Fifty copies of the table make
    # one more row an infinitesimal change.
    table, roles = rows(60, "222"), {"covariates": ["x1"], "strata": [(1.5, 1)]}
    copies = pd.concat([table] * 50)

    def effect(frame):
        return numbers(fit(frame, copula, 0.6, roles, nuisances=nuisances))[0]

    if copula != COPULA:
        copies = copies.iloc[:600]
    extra = [effect(pd.concat([copies, table.iloc[[row]]]))[0] for row in range(len(table))]
    influence = (np.array(extra) - effect(copies)[0]) * len(copies) / len(table)
    tolerance = 0.01 if copula == COPULA else 0.04
    assert_allclose(effect(table)[1], np.linalg.norm(influence), rtol=tolerance)


def test_one_right_model_is_enough():
    for design in ("111", "211", "112"):
        assert_near(fit(rows(250_000, design), nuisances="by_arm"), TRUTH[design[2]])
    wrong = fit(rows(250_000, "212"), nuisances="pooled")
    assert (np.abs(wrong.effects_.estimate - TRUTH["2"]) > 0.9).all()


@pytest.mark.parametrize("design", ["111", "211", "112"])
def test_intervals_cover(design):
    fits = [fit(rows(700, design, seed), nuisances="pooled").effects_ for seed in range(120)]
    covered = [(f.lower <= TRUTH[design[2]]) & (TRUTH[design[2]] <= f.upper) for f in fits]
    assert 0.915 <= np.mean(covered) <= 0.985  # three standard errors, as strata are correlated


def test_slopes_that_differ_need_models_by_arm():
    rng, n = np.random.default_rng(0), 200_000
    x, z = rng.normal(size=(2, n)), rng.integers(2, size=n)
    own = np.where(z, x[0], x[1])
    m = own + rng.normal(size=n)
    table = pd.DataFrame({"x1": x[0], "x2": x[1], "z": z, "m": m})
    table["y"] = m / 2 + own / 2 + rng.normal(size=n)
    roles = {"covariates": ["x1", "x2"], "strata": [(1, 0)]}
    assert_near(fit(table, GaussianCopula(0), roles=roles), 1.5 / (2 + 0.25**2))


def test_the_pointwise_bandwidth_is_labelled_and_aims_at_the_point():
    table = rows(100_000)
    pointwise, localized = fit(table, bandwidth="pointwise"), fit(table, bandwidth="localized")
    assert_allclose(pointwise.bandwidth_, 100_000**-0.3, rtol=0.01)
    assert_allclose(localized.bandwidth_, table.m.std() / 4)
    assert_near(pointwise, [1 + m1 - m0 for m1, m0 in STRATA])
    assert pointwise.summary().startswith("Pointwise")
    assert localized.summary().startswith("Localized")
    centres = localized.diagnostics_
    assert_near(localized, 1 + centres.centre_m1 - centres.centre_m0)


def test_several_copulas_share_the_passes():
    copulas = [COPULA, GaussianCopula(-0.3), ClaytonCopula(2)]
    together = fit(rows(), copulas)
    assert_allclose(numbers(together), np.vstack([numbers(fit(rows(), c)) for c in copulas]))
    assert together.n_passes_ == 2
    assert together.effects_.copula.iloc[-1] == "Clayton(2)"
    truth = true_effects("111", copulas[2], n=200_000)
    assert_near(fit(rows(5000), copulas[2]), truth)


def test_many_strata_equal_one_at_a_time():
    many = fit(rows(), roles={"strata": None})
    some = many.effects_.iloc[[0, 40, 80]]
    assert_allclose(numbers(fit(rows(), roles={"strata": some})), some[["estimate", "se"]])


def test_the_bootstrap_agrees_with_the_sandwich():
    model = fit(rows(4000), n_bootstrap=200)
    assert_allclose(numbers(model), numbers(fit(rows(4000))), rtol=0.16)
    assert model.n_passes_ == 4


def test_a_small_sample_is_corrected_by_the_last_pass():
    table = rows(100_000, "112")
    sampled, whole = (
        numbers(fit(table, nuisances="by_arm", sample_size=size)) for size in (7000, 200_000)
    )
    assert (np.abs(sampled[:, 0] - whole[:, 0]) < 0.3 * whole[:, 1]).all()
    pooled = fit(table, nuisances="pooled").effects_
    assert (np.abs(pooled.estimate - by_quadrature(table)) < 0.1 * pooled.se).all()


def test_a_level_that_the_sample_misjudges_gets_more_passes():
    table = rows(60_000).assign(rare="no")
    table.loc[table.index[table.z == 1][:30].union(table.index[table.z == 0][:1]), "rare"] = "yes"
    roles = {"covariates": [*ROLES["covariates"], "rare"]}
    sampled, whole = fit(table, roles=roles, sample_size=100), fit(table, roles=roles)
    assert sampled.n_passes_ > 2
    assert_allclose(numbers(sampled), numbers(whole), atol=0.005)


def test_learners_repair_what_linear_models_miss():
    quadratic = PolynomialFeatures(2)
    model = fit(
        rows(6000, "212"),
        propensity_model=make_pipeline(quadratic, LogisticRegression(C=100)),
        outcome_model=make_pipeline(quadratic, LinearRegression()),
    )
    assert_near(model, TRUTH["2"])
    assert model.effects_.se.max() < 0.2
    assert model.nuisance_shift_ is None


def test_a_learner_never_predicts_its_own_rows():
    # In sample, one neighbour leaves no residual, and the errors would collapse.
    memoriser = fit(rows(), outcome_model=KNeighborsRegressor(1), n_bootstrap=5)
    assert memoriser.effects_.se.mean() > fit(rows()).effects_.se.mean()


def test_learners_on_too_small_a_sample_are_noticed():
    poor = {
        "propensity_model": DummyClassifier(),
        "outcome_model": DecisionTreeRegressor(min_samples_leaf=200),
    }
    with pytest.warns(BiasWarning) as caught:
        model = fit(rows(9000), roles={"strata": [(0, 0)]}, sample_size=100, n_folds=2, **poor)
    assert model.nuisance_shift_ > 1
    assert any("quarter of the sample" in str(warning.message) for warning in caught)


def test_a_known_propensity():
    table = rows(20_000, "212")
    table["p"] = expit(table.x1**2 + table.x2).clip(1e-9, 1 - 1e-9)
    assert_near(fit(table, propensity_model="p"), TRUTH["2"])
    table["p"] = 0.4
    assert_allclose(*(numbers(fit(table, propensity_model=p)) for p in ("p", 0.4)))


def test_only_a_wrong_model_of_the_intermediate_is_warned_of():
    assert "Warning" not in fit(rows(20_000)).summary()
    with pytest.warns(BiasWarning, match="fits poorly"):
        fit(rows(20_000, "121"), nuisances="by_arm")


def test_results_are_in_the_units_of_the_data():
    table = rows()
    scaled = table.assign(m=1e6 + 40 * table.m, y=-3 * table.y, x1=1e9 + 1e3 * table.x1)
    model = fit(scaled, bandwidth=10, roles={"strata": 1e6 + 40 * np.array(STRATA)})
    assert_allclose(numbers(model), numbers(fit(table)) * [-3, 3], rtol=1e-6)


def test_collinear_and_constant_covariates_change_nothing():
    table = rows().assign(twice=lambda t: 2 * t.x1 - t.x2, same=7.0)
    roles = {"covariates": [*ROLES["covariates"], "twice", "same"]}
    assert_allclose(numbers(fit(table, roles=roles)), numbers(fit(table)), rtol=1e-7)


def test_text_codes_and_indicators_agree():
    table, base = with_sites(), ROLES["covariates"]
    table = table.assign(code=table.site.factorize()[0], a=table.site == "a", b=table.site == "b")
    expected = numbers(fit(table, roles={"covariates": [*base, "a", "b"]}))
    table["arm"] = np.where(table.z, "drug", "placebo")
    for roles in (
        {"covariates": [*base, "site"], "treatment": "arm", "treated": "drug"},
        {"covariates": [*base, "code"], "categorical": "code"},
    ):
        assert_allclose(numbers(fit(table, roles=roles)), expected, rtol=1e-7)


def test_formats_blocks_and_file_order_change_nothing(tmp_path, cramped):
    table, roles = with_sites(), {"covariates": [*ROLES["covariates"], "site"]}
    expected = numbers(fit(table, roles=roles))
    for name, start in zip("cab", (0, 1000, 2000), strict=True):
        table[start : start + 1000].to_parquet(tmp_path / f"{name}.parquet")
    table.replace("NA", "c").to_csv(tmp_path / "rows.csv", index=False)
    with cramped():
        for source in (
            str(tmp_path / "*.parquet"),
            tmp_path / "rows.csv",
            dd.from_pandas(table, 4),
        ):
            assert_allclose(numbers(fit(source, roles=roles)), expected, rtol=1e-7)
    group = zarr.open_group(tmp_path / "rows.zarr", mode="w")
    for name, column in rows().items():
        group.create_array(name, data=column.to_numpy(), chunks=(400,))
    assert_allclose(numbers(fit(tmp_path / "rows.zarr")), numbers(fit(rows())), rtol=1e-7)


def test_draws_do_not_depend_on_blocks_or_workers(cramped, client):
    table, options = rows(9000), {"sample_size": 5000, "n_bootstrap": 3}
    expected = numbers(fit(table, **options))
    with cramped(1_000_000):
        assert_allclose(numbers(fit(table, **options)), expected, rtol=1e-7)
    with client.as_current():
        assert_allclose(numbers(fit(table, **options)), expected, rtol=1e-7)


def test_missing_values():
    table = with_sites()
    table.loc[5, "y"], table.loc[9, "site"] = np.nan, None
    roles = {"covariates": ["x1", "x2", "x3", "site"]}
    with pytest.raises(InputError, match=r"'y' has no value in row 5.*missing='drop'"):
        fit(table, roles=roles)
    model = fit(table, roles=roles, missing="drop")
    assert (model.n_rows_, model.n_rows_dropped_) == (2998, 2)
    assert "2,998 of 3,000" in model.summary()
    assert_allclose(numbers(model), numbers(fit(table.dropna(), roles=roles)))


def test_strata_outside_the_data_get_a_reason_and_no_estimate():
    table = rows(3000).query("not (z == 1 and 1 < m < 3)")
    with pytest.warns(OverlapWarning, match="No estimate for 3 of 4 strata"):
        model = fit(table, roles={"strata": [(0, 0), (1e3, 0), (2, 1), (6, -4)]})
    assert model.effects_.estimate.notna().tolist() == [True, False, False, False]
    expected = ["", "m1 is outside the range", "fewer than 5 rows", "under this copula"]
    assert all(map(str.startswith, model.diagnostics_.reason, expected))
    assert "outside the range" in model.summary()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"z": lambda t: t.index % 3}, "'z' has more than 2 values"),
        ({"z": lambda t: t.x1}, "must be binary"),
        ({"z": lambda t: t.z + 1}, "holds 1 and 2, not 0 and 1"),
        ({"z": 1}, "One arm is empty: 'z' is 1"),
        ({"z": lambda t: t.index < 2}, "'z' = 1 has 2 row"),
        ({"m": 3.5}, r"'m' is constant \(3.5\)"),
        ({"m": lambda t: t.m > 0}, "'m' is only ever 0 or 1"),
        ({"m": lambda t: t.x1 + t.z}, "determine the intermediate 'm'"),
        ({"z": lambda t: t.x2 > 0}, "'x2' runs from"),
        ({"z": lambda t: t.x1 + t.x3 > 0}, "separate the arms of 'z', chiefly through 'x[13]', 'x"),
        ({"x3": lambda t: np.where(t.z * t.x1 > 1, "p", "q")}, "'x3' = 'p' occurs only where"),
        ({"x3": lambda t: t.index.astype(str) + "id"}, "1.0 rows for each level of 'x3'"),
        ({"y": "high"}, "'y' is categorical"),
        ({"x1": np.inf}, "'x1' is infinite in row 0"),
    ],
)
def test_bad_data_is_named(change, message):
    with pytest.raises(InputError, match=message):
        fit(rows().assign(**change))


def test_separation_is_found_beyond_the_sample():
    table = rows(12_000).assign(z=lambda t: t.x1 + t.x3 > 0)
    with pytest.raises(InputError, match="separate the arms"):
        fit(table, sample_size=100)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"copula": 0.5}, "GaussianCopula"),
        ({"bandwidth": -1}, "bandwidth is -1"),
        ({"level": 95}, "level must be between 0 and 1"),
        ({"missing": "skip"}, "missing must be one of .*'skip'"),
        ({"propensity_model": 1.0}, "strictly between"),
        ({"roles": {"strata": [1, 2, 3]}}, "pairs"),
        ({"roles": {"covariates": ["x9"]}}, "no column 'x9'"),
        ({"roles": {"covariates": ["m"]}}, "as `intermediate` and as `covariates`"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(InputError, match=message):
        fit(rows(), **options)


def test_plots_show_the_estimates():
    model = fit(rows(), [COPULA, GaussianCopula(0)], roles={"strata": None})
    first = model.effects_[:81]
    mesh = model.plot_surface().collections[0].get_array()
    assert_allclose(mesh.filled(np.nan).ravel(), first.estimate)
    line = model.plot_dissociative().containers[0].lines[0]
    assert_allclose(line.get_ydata().astype(float), first.query("m1 == m0").estimate)
    line = model.plot_associative().containers[0].lines[0]
    assert_allclose(line.get_ydata().astype(float), first.estimate[4::9])
    assert sum(patch.get_data().values.sum() for patch in model.plot_overlap().patches) == 1500
    with pytest.raises(InputError, match="No fitted stratum has m0 = 99"):
        model.plot_associative(99)
    pyplot.close("all")


@pytest.mark.parametrize(
    ("nuisances", "estimates", "errors"),
    [
        ("pooled", [23.0, 2.9, 19.9, -121.2, 52.7, 100.7], [24.2, 17.7, 21.1, 21.6, 17.8, 19.2]),
        ("by_arm", [22.2, 5.3, 19.4, -117.1, 54.2, 104.3], [22.7, 17.5, 22.7, 21.5, 17.5, 19.1]),
    ],
)
def test_actg175(data_dir, nuisances, estimates, errors):
    trial = actg175.patients(data_dir / "actg175" / "ACTG175.txt")
    model = actg175.fit(trial, actg175.STRATA, nuisances=nuisances)
    assert (model.n_rows_, model.overlap_.treated.sum()) == (640, 324)
    assert_allclose(numbers(model).T, [estimates, errors], atol=0.051)

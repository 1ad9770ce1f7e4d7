"""Using a fitted R-learner, and what it refuses."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge

import streamsvd as ss
from bench.thesis.dose_designs import ADDITIVE, BETA, DISCOUNT
from streamsvd.causal import OverlapWarning, RLearner
from streamsvd.operators.table.table import Table


@pytest.fixture(scope="module")
def rows():
    table = BETA.draw(4000, np.random.default_rng(0))
    return table.assign(x1=np.where(table.x1, "b", "a"), half=(table.x2 > 0.5) * 1)


@pytest.fixture(scope="module")
def model(rows):
    return BETA.fit(RLearner(0.0), rows)


def test_every_way_to_give_doses_agrees(model, rows):
    some = rows[100:110].assign(dose=0.3)
    expected = model.effect(some, t=0.3, level=0.9)
    assert list(expected) == ["estimate", "se", "lower", "upper", "outside"]
    assert expected.index.equals(some.index)
    assert_allclose(expected.upper - expected.estimate, 1.644854 * expected.se, rtol=1e-6)
    for t in ("dose", np.full(10, 0.3), some.dose):
        assert_frame_equal(model.effect(some, t, level=0.9), expected)
    grid = model.effect(some, grid=[0, 0.3], level=0.9)
    assert grid.row.tolist() == np.repeat(range(10), 2).tolist()
    assert_allclose(grid[grid.t == 0.3].se, expected.se)
    assert (grid[grid.t == 0][["estimate", "se"]] == 0).all(axis=None)


def test_a_result_too_large_for_memory_is_a_dask_frame(model, rows, cramped):
    expected = model.effect(rows, grid=[0.2, 0.7])
    with cramped():
        found = model.effect(dd.from_pandas(rows, 3), grid=[0.2, 0.7])
    assert isinstance(found, dd.DataFrame)
    assert_frame_equal(found.compute(), expected)


def test_values_beyond_the_data_are_flagged(model):
    points = {"x1": ["a", "a", "a", "new", None, "a"], "x2": [0.5, 0.5, 3, 0.5, 0.5, np.nan]}
    doses = [0.5, 2, 0.5, 0.5, 0.5, 0.5]
    with pytest.warns(OverlapWarning, match="5 of 6 effects") as caught:
        found = model.effect(points, doses)
    assert caught[0].filename == __file__
    assert found.outside.tolist() == found.estimate.isna().tolist() == [False] + [True] * 5
    with pytest.warns(OverlapWarning):
        average = model.average_effect(points, doses)
    assert (average.rows[0], average.rows_outside[0]) == (1, 5)
    assert_allclose(average[["estimate", "se"]], found[["estimate", "se"]][:1])


@pytest.mark.parametrize("t", [0.6, "t"])
def test_averages_equal_the_mean_of_the_effects(model, rows, t, cramped):
    expected = model.effect(rows, t).groupby(rows.half).estimate.agg(["mean", "size"])
    with cramped():
        found = model.average_effect(rows, t, by="half")
    assert_allclose(found[["estimate", "rows"]], expected)
    assert found.half.tolist() == [0, 1]


def test_the_error_of_an_average_counts_correlations(model):
    # One point twice is no more precise than once; two strata are independent.
    points = pd.DataFrame({"x1": ["a", "a", "b"], "x2": 0.4})
    single = model.effect(points, 0.5).se
    found = model.average_effect(points, grid=[0.1, 0.5]).se[1]
    assert_allclose(found, np.hypot(2 * single[0], single[2]) / 3)


def test_the_best_dose(model):
    points = pd.DataFrame({"x1": ["b", "b", "new"], "x2": [0.4, 0.6, 0.5]})
    with pytest.warns(OverlapWarning):
        best = model.best_dose(points)
    assert_allclose(best.t, [0.5, 0.5, np.nan], atol=0.06)
    assert_allclose(best.se[:2], model.effect(points[:2], best.t[:2]).se)
    assert model.best_dose(points[:1], grid=[0.1, 0.3, 0.5], maximize=False).t[0] == 0.1


def test_a_saved_fit_needs_no_data(rows, tmp_path):
    fitted = BETA.fit(
        RLearner(0.0, outcome_model=Ridge(), knots={"x2": np.linspace(0, 1, 5)}), rows
    )
    fitted.save(tmp_path / "fit.zarr")
    for loaded in (RLearner.load(tmp_path / "fit.zarr"), pickle.loads(pickle.dumps(fitted))):
        for method in ("effect", "predict", "average_effect", "best_dose"):
            assert_frame_equal(getattr(loaded, method)(rows), getattr(fitted, method)(rows))
        assert loaded.summary() == fitted.summary()
    with pytest.raises(ss.InputError, match="overwrite=True"):
        fitted.save(tmp_path / "fit.zarr")
    with pytest.raises(NotFittedError):
        clone(fitted).effect(rows)


def test_plots_show_the_estimates(model):
    point = {"x1": "a", "x2": 0.4}
    doses, curve = model.plot_curves(point).lines[1].get_data()
    assert_allclose(curve, model.effect(point, grid=doses).estimate)
    surface = model.plot_surface(at={"x1": "b"}).collections[0].get_array()
    assert abs(surface.max() - 2) < 0.25
    counts = [model.plot_overlap(at={"x1": x1}).collections[0].get_array().sum() for x1 in "ab"]
    assert counts == model.tuning_.rows.tolist()
    pyplot.close("all")


@pytest.mark.parametrize("treatment", ["t", "online", "size"])
@pytest.mark.parametrize("modifiers", [[], ["tenure"], ["group"]])
def test_every_kind_of_fit_can_be_shown(treatment, modifiers):
    table = DISCOUNT.draw(2000, np.random.default_rng(0))
    table["size"], table["group"] = np.where(table.t > 9, "$big$", "0"), table.index % 2 * 1.0
    fitted = RLearner("0" if treatment == "size" else 0)
    fitted.fit(table, outcome="y", treatment=treatment, modifiers=modifiers, confounders="spend")
    assert f"Effect of {treatment} on y" in fitted.summary()
    for plot in (fitted.plot_curves, fitted.plot_overlap, fitted.plot_surface)[
        : 2 + len(modifiers)
    ]:
        assert plot().get_xlabel() == treatment
    pyplot.close("all")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"t": 2.0}, {"reference": 2}, "'t' is constant.*always 2"),
        ({}, {"reference": 1.5}, "reference is 1.5, outside the data: 't' runs from"),
        ({"t": lambda t: t.t + 5 * (t.x1 == "b")}, {}, "outside the data.*where x1 = 'b'"),
        ({"t": lambda t: np.where(t.t > 0.5, "hi", "lo")}, {}, "takes only 'hi', 'lo'"),
        ({"x1": lambda t: t.x1.mask(t.index < 9, "c")}, {}, "only 9 rows where x1 = 'c'"),
        ({"x1": lambda t: t.index % 51}, {}, "more than 50 values.*stratify=False"),
        ({}, {"n_intervals": 60}, "3,782 coefficients, and the limit is 2,600"),
        ({}, {"n_intervals": 30}, "needs at least 4,960"),
        ({"t": lambda t: 3 * t.x2}, {}, "covariates determine the treatment 't'"),
        ({"y": np.nan}, {"missing": "drop"}, "No row has values"),
        ({}, {"reference": None}, "give the dose to compare with"),
        ({}, {"method": "thesis", "rho": 0}, "rho is 0"),
        ({}, {"knots": {"t": [1, 0]}}, "increasing"),
        ({}, {"treatment_model": "half"}, "dose_basis"),
        ({}, {"outcome_model": LogisticRegression()}, "is a classifier"),
        ({"t": lambda t: 2 * t.t}, {"treatment_law": "beta"}, "between 0 and 1"),
    ],
)
def test_bad_input_is_refused_before_the_long_passes(rows, monkeypatch, change, options, message):
    def survey_only(table, name, *arguments, **keywords):
        assert name == "survey"
        return scan_rows(table, name, *arguments, **keywords)

    scan_rows = Table.scan_rows
    monkeypatch.setattr(Table, "scan_rows", survey_only)
    with pytest.raises(ss.InputError, match=message):
        BETA.fit(RLearner(**{"reference": 0.0} | options), rows.assign(**change))


@pytest.mark.parametrize("sampling", [{}, {"cluster": "unit"}])
def test_passes_that_are_short_of_memory_take_fewer_tasks(sampling, monkeypatch, cramped):
    rng, n_rows, tasks = np.random.default_rng(0), 70_000, {}
    x, noise = rng.normal(size=n_rows), rng.normal(size=(2, n_rows))
    table = {"x": x, "t": x + noise[0], "y": x + noise.sum(axis=0), "unit": np.arange(n_rows) % 50}
    table["late"] = (np.arange(n_rows) > 50_000) * 1  # a stratum that the first task never sees
    roles = {"outcome": "y", "treatment": "t", "confounders": "x", "modifiers": "late"}

    def counted(table, name, *arguments):
        tasks[name] = len(found := scan_rows(table, name, *arguments))
        return found

    def effects():
        model = RLearner(0.0, random_state=0).fit(table, **roles, **sampling)
        return model.effect({"late": [0, 1]}, t=1.0)

    scan_rows = Table.scan_rows
    monkeypatch.setattr(Table, "scan_rows", counted)
    with ss.config(threads=2):
        expected = effects()
        assert min(tasks.values()) > 1
        monkeypatch.setattr("streamsvd.causal.data.study._TILE_BYTES", 110_000_000)
        with cramped(220_000_000):
            assert_frame_equal(effects(), expected, rtol=1e-8)
    assert tasks["nuisances"] == tasks["variance"] == 1


def test_a_basis_beyond_the_memory_limit_is_refused(cramped):
    table = ADDITIVE.draw(13_000, np.random.default_rng(0))
    with cramped(), pytest.raises(ss.ResourceError, match="2,450 coefficients"):
        ADDITIVE.fit(RLearner(0.0, n_intervals=48), table)


def test_a_treatment_that_its_predictions_repeat_is_refused(rows):
    with pytest.raises(ss.InputError, match="covariates determine the treatment 'half'"):
        RLearner(0, treatment_model="c").fit(
            rows.assign(c=rows.half), outcome="y", treatment="half"
        )


def test_the_columns_of_an_array_go_by_number(rows):
    array = rows[["y", "t", "x2"]].to_numpy()
    numbered = RLearner(0).fit(array, outcome=0, treatment=1, modifiers=2)
    named = RLearner(0).fit(rows, outcome="y", treatment="t", modifiers="x2")
    assert_allclose(numbered.effect(array).se, named.effect(rows).se)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"t": 0.5}, "depends on x1, x2"),
        ({"x": {"x1": "a"}, "t": 0.5}, "no column 'x2'"),
        ({"x": {"x1": 1, "x2": 0.5}, "t": 0.5}, "'x1' is number, but was text"),
        ({"x": {"x1": "a", "x2": 0.5}, "t": [0.1, 0.2]}, "pass them as grid"),
        ({"x": {"x1": "a", "x2": 0.5}}, "Give the dose as t"),
    ],
)
def test_bad_questions_are_named(model, arguments, message):
    with pytest.raises(ss.InputError, match=message):
        model.effect(**arguments)

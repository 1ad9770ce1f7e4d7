"""The commands ``dose`` and ``pce`` agree with the estimators, and speak of their own flags."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from matplotlib import pyplot
from numpy.testing import assert_allclose

from streamsvd.causal import GaussianCopula, LocalPCE, RLearner
from streamsvd.cli import main
from streamsvd.operators.table.table import Table

DOSE = "dose rows.csv --outcome y --treatment t --reference 0.5"
ABSORBING = "--confounders town --categorical town --cluster town"
PCE = "pce rows.parquet --outcome y --treatment z --intermediate m --copula gaussian:0.5"


@pytest.fixture(scope="module")
def rows():
    rng, n = np.random.default_rng(0), 1200
    rows = pd.DataFrame({"x": rng.normal(size=n), "t": rng.random(n), "z": rng.integers(2, size=n)})
    rows["m"] = rows.x + rows.z + rng.normal(size=n)
    rows["y"] = rows.t + rows.m + rng.normal(size=n)
    rows["site"], rows["arm"] = rng.choice(["a", "b"], n), np.where(rows.z, "new", "old")
    rows["gappy"] = rows.x.mask(rows.index == 7)
    return rows.assign(unit_id=rows.index % 90, town=rows.index % 40, w=rng.uniform(1, 2, n))


@pytest.fixture
def run(rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows.to_csv("rows.csv", index=False)
    rows.to_parquet("rows.parquet")
    yield lambda line: CliRunner().invoke(main, line.split(), catch_exceptions=False)
    pyplot.close("all")


def test_dose_gives_what_the_estimator_does(run, rows):
    options = "--modifiers site --confounders x,m --cluster town --weights w --grid 0.2,0.8"
    outputs = "--uniform --strength 0.05 -o out.csv --plot out.svg --save fit.zarr"
    result = run(f"{DOSE} {options} {outputs}")
    assert result.exit_code == 0
    roles = {"modifiers": "site", "confounders": ["x", "m"], "cluster": "town", "weights": "w"}
    model = RLearner(0.5).fit(rows, outcome="y", treatment="t", **roles)
    written = pd.read_csv("out.csv")
    assert list(written)[:3] == ["site", "t", "estimate"]
    for each in (model, RLearner.load("fit.zarr")):
        assert_allclose(written.upper, each.effect(written, uniform=True).upper)
    for text in ("Errors: clustered", "no heterogeneity", "robustness"):
        assert text in result.output
    assert "uniform band" in Path("out.svg").read_text()


def test_bounds_widen_the_intervals_that_are_printed_above_them(run):
    lines = run(f"{DOSE} --grid 0.2,0.8 --uniform --strength 0").output.splitlines()
    effect, bounds = (line.split() for line in lines if line.strip().startswith("0.8 "))
    assert effect[3:5] == bounds[4:6]


def test_dose_gives_slopes_and_takes_categories(run):
    assert run(f"{DOSE} --slope -q -o out.parquet").output == ""
    assert abs(pd.read_parquet("out.parquet").estimate.mean() - 1) < 0.5
    run("dose rows.parquet --outcome y --treatment arm --reference old -o out.csv")
    assert pd.read_csv("out.csv").arm.tolist() == ["new", "old"]


def test_pce_gives_what_the_estimator_does(run, rows):
    strata = "--stratum 0,0 --contrast 1,0 0,0 --treatment arm --treated new --propensity 0.5"
    outputs = "--uniform -o out.csv --plot out.png --save fit.zarr"
    result = run(f"{PCE} --covariates x --cluster town {strata} {outputs}")
    assert result.exit_code == 0
    roles = {"outcome": "y", "treatment": "z", "intermediate": "m", "covariates": "x"}
    model = LocalPCE(GaussianCopula(0.5), propensity_model=0.5)
    model.fit(rows, **roles, strata=[(0, 0), (1, 0)], cluster="town")
    for each in (model, LocalPCE.load("fit.zarr")):
        assert_allclose(pd.read_csv("out.csv").upper, each.effect(uniform=True).upper)
    assert f"{model.contrast((1, 0), (0, 0)).se[0]:.4g}" in result.output.partition("Contrasts")[2]
    assert Path("out.png").stat().st_size


def test_pce_prints_a_few_of_its_own_strata_and_writes_them_all(run):
    printed = run(f"{PCE} -o out.csv").output
    written = pd.read_csv("out.csv")
    assert f"(9 of {len(written)}; -o writes them all)" in printed
    assert f"{written.estimate.iloc[-1]:.4g}" in printed


@pytest.mark.parametrize("command", [DOSE, PCE])
def test_a_dry_run_makes_only_the_survey_and_writes_nothing(run, command, monkeypatch):
    def noting(table, name, *arguments, **keywords):
        passes.append(name)
        return scan_rows(table, name, *arguments, **keywords)

    scan_rows, passes = Table.scan_rows, []
    monkeypatch.setattr(Table, "scan_rows", noting)
    result = run(f"{command} --dry-run -o out.csv --plot out.png --save fit.zarr")
    assert result.exit_code == 0 and passes == ["survey"]
    for text in ("1,200 rows", "of memory", "further passes", "out.png", "fit.zarr"):
        assert text in result.output
    assert sorted(path.name for path in Path().iterdir()) == ["rows.csv", "rows.parquet"]


def test_a_dry_run_plans_the_sort_that_fixed_effects_need(run):
    result = run(f"{DOSE} {ABSORBING} --dry-run")
    assert "sorts the rows by their fixed effects" in result.output


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{DOSE} --reference 7", "--reference is 7.0, outside the data"),
        (f"{DOSE} --reference low", "--reference is 'low', but column 't' holds numbers"),
        (f"{DOSE} --strength nan", "--strength is nan"),
        (f"{DOSE} --level nan", "--level must be between 0 and 1"),
        (f"{DOSE} --grid 0.1,high", "--grid is 'high'"),
        (f"{DOSE} --confounders x,nothing", "--confounders: "),
        (f"{DOSE} --confounders gappy", "pass --drop-missing to use"),
        (f"{DOSE} --modifiers y", "given as --outcome and as --modifiers"),
        (f"{DOSE} --modifiers town,z --categorical town,z", "--no-stratify"),
        (f"{DOSE} --modifiers x --intervals 60", "--sieve additive, or fewer --intervals"),
        (f"{DOSE} {ABSORBING} --modifiers x --intervals 60", "fewer --intervals"),
        (f"{DOSE} --confounders unit_id", "pass --categorical unit_id. If"),
        (f"{DOSE} --treatment arm --slope", "--slope needs a numeric dose"),
        (f"{DOSE} -o rows.csv --overwrite", "is an input"),
        (f"{DOSE} -o fit.zarr --save fit.zarr", "Two outputs have the same name"),
        (f"{DOSE} --save rows.parquet --overwrite", "left alone"),
        (f"{PCE} --treatment arm", "as in --treated old"),
        (f"{PCE} --copula normal:1", "--copula is 'normal:1'"),
        (f"{PCE} --copula gaussian:1", "--copula gaussian:1: the parameter must be"),
        (f"{PCE} --bandwidth -1", "--bandwidth is -1.0"),
        (f"{PCE} --propensity 2", "--propensity is 2.0"),
        (f"{PCE} --bootstrap 1", "--bootstrap"),
        (f"{PCE} --stratum 1", "--stratum has '1'"),
    ],
)
def test_a_dry_run_makes_each_refusal_and_names_the_flag(run, command, message):
    result = run(f"{command} --dry-run")
    assert result.exit_code == 1 and message in result.output


@pytest.mark.filterwarnings("default")
def test_a_warning_is_shown_once(run):
    assert run(f"{PCE} --stratum 0,0 --stratum 90,0").output.count("No estimate for") == 1
    assert run(f"{DOSE} --grid 0.2,90").output.count("1 of 2 estimates are missing") == 1

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

from streamsvd.cli import main
from streamsvd.inference import MatrixCompletion


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    X = rng.normal(rng.normal(size=(60, 2)) @ rng.normal(size=(2, 30)), 0.1)
    X[rng.random(X.shape) < 0.4] = np.nan
    table = pd.DataFrame(X, index=pd.Index([f"{i:03}" for i in range(60)], name="user"))
    table.stack().dropna().rename_axis(["user", "item"]).rename("stars").to_csv("ratings.csv")
    table.add_prefix("x").assign(group=np.arange(60) % 2, note="text").to_csv("table.csv")

    def invoke(line, code=0):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    invoke.X = X
    return invoke


def test_complete_saves_a_model_that_it_can_use_again(run, tmp_path):
    summary = run("complete ratings.csv --weight stars -o model.zarr --plot calibration.png")
    assert "60 x 30" in summary and "held-out" in summary
    assert (tmp_path / "calibration.png").stat().st_size
    (tmp_path / "pairs.csv").write_text("user,item\n007,3\n7,3\n")
    run("complete model.zarr --pairs pairs.csv --predictions out.parquet --level 0.8")
    run("complete model.zarr --recommendations best.parquet -n 2")

    model, table = MatrixCompletion.load("model.zarr"), pd.read_parquet("out.parquet")
    assert table.row.tolist() == ["007", "7"]
    assert_allclose([table.lower, table.upper], model.predict_interval(["007", "7"], 3, 0.8))
    assert np.diff(table.upper - table.lower) > 0  # 7 is not 007, and so is unseen
    assert pd.read_parquet("best.parquet").equals(model.recommend(model.row_ids_, 2))


def test_a_dry_run_writes_nothing(run, tmp_path):
    line = "complete ratings.csv --weight stars"
    assert run(f"{line} --dry-run -o out.zarr") and not (tmp_path / "out.zarr").exists()


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("complete ratings.csv --weight none", 1, "--weight"),
        ("complete ratings.csv -o out.csv", 2, "--recommendations"),
        ("complete ratings.csv --pairs ratings.csv", 2, "needs --predictions"),
        ("complete ratings.csv --recommendations ratings.csv --overwrite", 1, "is an input"),
        ("complete ratings.csv --weight stars -k 40", 1, "cannot support"),
    ],
)
def test_mistakes_get_a_message(run, line, code, message):
    assert message in run(line, code)


def test_a_rating_column_is_taken_and_pairs_are_read_by_their_header(run):
    ratings = pd.read_csv("ratings.csv").set_axis(["reader", "title", "Rating"], axis=1)
    ratings.assign(timestamp=10**9).to_csv("named.csv", index=False)
    ratings[["Rating", "title", "reader"]][:50].to_csv("pairs.csv", index=False)
    run("complete named.csv -o model.zarr --pairs pairs.csv --predictions first.csv")
    run("complete model.zarr --pairs pairs.csv --predictions second.csv")
    for name in "first.csv", "second.csv":
        assert_allclose(pd.read_csv(name).estimate, ratings.Rating[:50], atol=0.4)


def test_pairs_that_are_spelled_otherwise_are_refused(run, tmp_path):
    (tmp_path / "pairs.csv").write_text("user,item\n12,3\n13,3\n")
    line = "complete ratings.csv --pairs pairs.csv --predictions out.csv"
    assert "'012'" in run(line, code=1) and not (tmp_path / "out.csv").exists()
    run(f"{line} --allow-unseen")
    assert len(pd.read_csv("out.csv")) == 2


@pytest.mark.parametrize("width", [3, 5, 30])
@pytest.mark.filterwarnings("ignore:.*(no observed entry|nothing to go on)")
def test_a_table_with_gaps_is_taken_as_it_is(run, width):
    X = run.X[:, :width] * 1000.0 ** (np.arange(width) % 3)
    frame = pd.DataFrame(X, index=[f"c{row}" for row in range(60)]).add_prefix("x")
    frame.rename_axis("country").to_csv("gaps.csv")
    assert f"60 x {width}, each column in" in run("complete gaps.csv --predictions out.csv")
    table, model = pd.read_csv("out.csv"), MatrixCompletion(random_state=0).fit(frame)
    assert len(table) == np.isnan(X).sum()
    assert_allclose(table.estimate, model.predict(table.row, table.column))


def test_gaps_and_an_unnamed_index_make_no_adjacency_list(run):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 1)) + rng.normal(size=(200, 3))
    X[np.arange(0, 200, 5), 0] = X[np.arange(1, 200, 5), 1:] = X[np.arange(2, 200, 5), 2] = np.nan
    pd.DataFrame(X).add_prefix("x").to_csv("gaps.csv")
    run("complete gaps.csv --predictions out.csv")
    assert len(pd.read_csv("out.csv")) == np.isnan(X).sum()


@pytest.mark.filterwarnings("default")
def test_the_flags_of_a_fit_reach_it_and_cannot_change_a_saved_one(run):
    pd.read_csv("ratings.csv").rename(columns={"stars": "x"})[["x", "item", "user"]].to_csv(
        "turned.csv", index=False
    )
    said = run("complete turned.csv -k 2 --max-iter 1 --standardize -o model.zarr")
    assert "Raise --max-iter." in said and "from the column x" in said
    model = MatrixCompletion.load("model.zarr")
    assert model.standardized_ and model.shape_ == (60, 30)
    assert str(model.validation_) in run("info model.zarr")
    for flag in "--rank 3", "--max-rank 3", "--max-iter 5", "--method one-shot":
        assert f"{flag.split()[0]} cannot change it" in run(f"complete model.zarr {flag}", code=2)

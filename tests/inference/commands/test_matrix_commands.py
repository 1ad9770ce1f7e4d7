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
        ("complete ratings.csv", 1, "--weight"),
        ("complete ratings.csv -o out.csv", 2, "--recommendations"),
        ("complete ratings.csv --pairs ratings.csv", 2, "go together"),
        ("complete ratings.csv --recommendations ratings.csv --overwrite", 1, "is an input"),
        ("complete ratings.csv --weight stars -k 40", 1, "cannot support"),
    ],
)
def test_mistakes_get_a_message(run, line, code, message):
    assert message in run(line, code)

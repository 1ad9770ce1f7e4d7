import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import streamsvd as ss
from streamsvd.cli import main
from streamsvd.inference import MatrixCompletion, Recommender


@pytest.fixture
def clicks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    same = np.arange(120)[:, None] % 4 == np.arange(80) % 4
    users, items = np.nonzero(rng.random(same.shape) < np.where(same, 0.5, 0.01))
    return pd.DataFrame({"user": users, "item": items, "plays": rng.integers(1, 9, len(users))})


def run(line, code=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


@pytest.mark.parametrize("columns", [["user", "item"], ["plays", "item", "user"]])
def test_lists_are_those_of_the_estimator(clicks, columns):
    clicks[columns].to_csv("clicks.csv", index=False)
    assert "popularity gives" in run("recommend clicks.csv -n 3 -o best.parquet --model model.zarr")
    weight = "plays" if "plays" in columns else None
    A = ss.read_edgelist(clicks, bipartite=True, source="user", target="item", weight=weight)
    model = Recommender(random_state=0).fit(A)
    pd.testing.assert_frame_equal(pd.read_parquet("best.parquet"), model.recommend(range(120), 3))

    pd.Series([7, 3], name="user").to_csv("rows.csv", index=False)
    pd.Series(range(40), name="item").to_csv("stock.csv", index=False)
    run("recommend model.zarr --rows rows.csv --among stock.csv -o some.parquet")
    expected = model.recommend([7, 3], among=range(40))
    pd.testing.assert_frame_equal(pd.read_parquet("some.parquet"), expected)


def test_a_saved_completion_is_a_model_too(clicks):
    clicks.to_csv("plays.csv", index=False)
    run("complete plays.csv -k 2 -o model.zarr --recommendations rated.parquet --by rating")
    said = run("recommend model.zarr -o best.parquet --model ranked.zarr")
    assert "recall@10" in said and "RMSE" not in said
    assert "recall@10" in run("recommend ranked.zarr")  # which was saved with its ranking
    model = MatrixCompletion.load("model.zarr")
    for name, by in ("best", "interest"), ("rated", "rating"):
        expected = model.recommend(range(120), by=by)
        pd.testing.assert_frame_equal(pd.read_parquet(f"{name}.parquet"), expected)


def test_outputs_are_checked_first(clicks):
    clicks.to_csv("clicks.csv", index=False)
    assert "is an input" in run("recommend clicks.csv -o clicks.csv --overwrite", code=1)
    assert ".zarr" in run("recommend clicks.csv --model model.csv", code=2)


@pytest.mark.parametrize("header", [False, True])
def test_files_of_ids_that_are_words_need_no_header(clicks, header):
    clicks.assign(user="u" + clicks.user.astype(str), item="i" + clicks.item.astype(str)).to_csv(
        "plays.csv", index=False
    )
    pairs = pd.DataFrame({"user": ["u7", "u3"], "item": ["i1", "i2"]})
    pairs.to_parquet("pairs.parquet")
    for name, table in {"pairs": pairs, "rows": pairs.user, "stock": pairs.item}.items():
        table.to_csv(f"{name}.csv", index=False, header=header)
    for source in "plays.csv -k 2 --model lists.zarr", "lists.zarr":
        run(f"recommend {source} --rows rows.csv --among stock.csv -o some.csv --overwrite")
        listed = pd.read_csv("some.csv")
        assert (set(listed.row), set(listed.column)) == ({"u7", "u3"}, {"i1", "i2"})
    for source in "plays.csv -k 2 -o fit.zarr --pairs pairs.csv", "fit.zarr --pairs pairs.parquet":
        run(f"complete {source} --predictions estimates.csv --overwrite")
        assert pd.read_csv("estimates.csv").iloc[:, :2].values.tolist() == pairs.values.tolist()
    assert "fitted model" in run("recommend lists.zarr -k 3", code=2)


def test_the_third_of_three_columns_without_a_header_has_the_values(clicks):
    clicks.to_csv("named.csv", index=False)
    clicks.to_csv("bare.csv", index=False, header=False)
    assert "from the column plays" in run("recommend named.csv -k 2 -o named.parquet")
    assert "from the column 2" in run("recommend bare.csv -k 2 -o bare.parquet --model m.zarr")
    pd.testing.assert_frame_equal(pd.read_parquet("bare.parquet"), pd.read_parquet("named.parquet"))
    described = run("info m.zarr")
    assert "a fitted Recommender" in described and "popularity gives" in described
    assert "holds a fitted Recommender, not a sparse matrix" in run("cluster m.zarr", code=1)

    clicks.rename(columns={"plays": "price"}).to_csv("prices.csv", index=False)
    assert "may be the weights" in run("recommend prices.csv", code=1)

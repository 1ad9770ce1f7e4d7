"""A command's plan covers all its stages, and what it refuses is refused before the work."""

import os
import re

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from click.testing import CliRunner

import streamsvd as ss
from streamsvd.cli import main
from streamsvd.inference import MatrixCompletion, Recommender
from streamsvd.operators import reads
from streamsvd.runtime.location import Location


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    pairs = pd.DataFrame(rng.integers(3000, size=(20_000, 2)), columns=["user", "item"])
    pairs = pairs.drop_duplicates()
    pairs.to_csv("pairs.csv", index=False)
    pairs.assign(rating=rng.random(len(pairs))).to_csv("ratings.csv", index=False)
    ss.read_edgelist("ratings.csv", weight="rating", bipartite=True, store="ratings.zarr")


def refusal(line, monkeypatch):
    """What both a dry run and a real one say, neither of which may pass over a matrix."""
    monkeypatch.setattr(reads, "traverse", lambda name, *_, **__: pytest.fail(f"{name} began"))
    dry, real = (CliRunner().invoke(main, [*line.split(), *more]) for more in (["--dry-run"], []))
    assert dry.exit_code == real.exit_code == 1
    assert dry.output.partition("needs")[0] == real.output.partition("needs")[0]
    return real.output


@pytest.mark.parametrize(
    ("line", "stage"),
    [
        ("svd ratings.zarr -k 5 -o out.parquet", "output of rows and columns"),
        ("pca ratings.zarr -o out.csv", "output of rows"),
        ("pca ratings.zarr --loadings out.csv", "output of columns"),
        ("cluster ratings.zarr -k 3 -o out.csv", "output of rows"),
        ("cluster ratings.zarr --column-output out.csv", "output of columns"),
        ("embed ratings.zarr -o out.csv", "output of rows"),
        ("complete ratings.zarr -o out.zarr", "saved model"),
        ("complete ratings.zarr --recommendations out.csv", "table of lists"),
        ("complete ratings.zarr --pairs pairs.csv --predictions out.csv", "table of predictions"),
        ("recommend ratings.zarr -o out.csv", "table of lists"),
        ("recommend ratings.zarr --model out.zarr", "saved model"),
    ],
)
def test_an_output_that_the_disk_cannot_hold_is_refused_first(line, stage, monkeypatch):
    assert stage in CliRunner().invoke(main, [*line.split(), "--dry-run"]).output

    def free_bytes(place):
        return 10_000 if "/out." in place.url else 1e12

    monkeypatch.setattr(Location, "free_bytes", free_bytes)
    assert f"The {stage} needs about" in refusal(line, monkeypatch)


@pytest.mark.parametrize(
    ("line", "stage"),
    [
        ("svd ratings.zarr -k 2500", "solve"),
        ("pca ratings.zarr -k 2500", "solve"),
        ("embed ratings.zarr -k 60 --covariance -o out.csv", "table of variances"),
        ("complete ratings.csv -k 2500", "completion of rank 2500"),
        ("recommend ratings.csv -k 2500", "ranking of rank 2500"),
    ],
)
def test_a_rank_that_memory_cannot_hold_is_refused_first(line, stage, monkeypatch, cramped):
    with cramped(10**8):
        assert f"The {stage}" in refusal(line, monkeypatch)


def test_the_ranking_after_a_completion_is_in_its_plan(monkeypatch, cramped):
    line = "complete ratings.zarr -k 5 --recommendations out.csv"
    with cramped(10**6):
        monkeypatch.setattr(Location, "free_bytes", lambda _: 2e6)
        assert "The completion of rank 5 needs about" in refusal(line, monkeypatch)
        monkeypatch.setattr(Location, "free_bytes", lambda _: 8e6)
        assert "The ranking of rank up to 256" in refusal(line, monkeypatch)


@pytest.mark.parametrize(("command", "most"), [("complete", 6), ("recommend", 256)])
def test_an_automatic_rank_is_planned_at_its_largest(command, most, monkeypatch, cramped):
    monkeypatch.setattr(Location, "free_bytes", lambda _: 3e6)
    line = f"{command} ratings.zarr"
    with cramped(10**6):
        assert re.search(f"rank up to {most} needs.*max.rank", refusal(line, monkeypatch), re.S)
        assert not CliRunner().invoke(main, f"{line} --max-rank 2 --dry-run").exit_code


@pytest.mark.parametrize(
    ("n_rows", "completion", "ranking"),
    [(480_000, 62, 256), (600_000, 30, 256), (2_200_000, 14, 128), (10**7, 14, 64)],
)
def test_millions_of_rows_are_not_refused_for_a_rank_that_few_need(n_rows, completion, ranking):
    shape = n_rows, 18_000
    assert MatrixCompletion()._settings().largest_rank(shape, None) == completion
    assert Recommender()._settings().largest_rank(shape) == ranking
    assert MatrixCompletion(max_rank=62)._settings().largest_rank(shape, None) == 62
    assert MatrixCompletion()._settings().largest_rank((n_rows, 16), None) == 16


@pytest.mark.parametrize("kind", [MatrixCompletion, Recommender])
def test_a_fit_with_no_room_to_grow_does_not_start(kind, monkeypatch, cramped):
    rng = np.random.default_rng(0)
    X = np.where(rng.random((300, 260)) < 0.2, np.nan, rng.random((300, 260)))
    monkeypatch.setattr(ss.engine, "svd", lambda *_, **__: pytest.fail("The fit began"))
    monkeypatch.setattr(Location, "free_bytes", lambda _: 3e6)
    with cramped(10**6), pytest.raises(ss.ResourceError, match=r"up to \d+ needs.*max_rank"):
        kind().fit(X)


@pytest.mark.parametrize(
    "line",
    [
        "complete ratings.zarr --predictions out.csv --pairs",
        "recommend ratings.zarr -o out.csv --rows",
        "recommend ratings.zarr -o out.csv --among",
    ],
)
def test_unknown_ids_are_refused_before_the_fit(line, monkeypatch):
    pd.DataFrame({"user": [7000, 7001], "item": [1, 2]}).to_csv("asked.csv", index=False)
    for kind in MatrixCompletion, Recommender:
        monkeypatch.setattr(kind, "fit", lambda *_: pytest.fail("The fit began"))
    assert "never saw 2 of the 2" in CliRunner().invoke(main, f"{line} asked.csv").output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("svd narrow.npy -k 4", "1 to 3|at most 3"),
        ("pca narrow.npy -k 4", "at most 3"),
        ("pca narrow.npy -k 3 --variable 2", "at most 2"),
        ("pca narrow.npy -k 2 --diagonal imputed", "cannot fix both"),
        ("pca narrow.npy --method hollow --clip 3", "clip must be"),
        ("complete narrow.npy -k 4", "at most 3"),
        ("complete ratings.zarr -k 7", "at most 6"),
        ("complete ratings.npz -k 7", "at most 6"),
        ("complete ratings.csv --predictions out.csv", "needs --pairs"),
        ("complete ratings.zarr --predictions out.csv", "needs --pairs"),
        ("cluster square.npy --column-output out.csv", "for bipartite graphs"),
        ("ingest pairs.csv narrow.npy", "not a streamsvd store"),
        ("ingest pairs.csv new.zarr --scratch new.zarr/work", "would be lost"),
        ("recommend ratings.zarr --model pairs.csv/out.zarr", "is not a folder"),
    ],
)
def test_a_dry_run_refuses_what_the_run_would(line, message):
    np.save("narrow.npy", np.ones((9, 3)))
    np.save("square.npy", 1 - np.eye(9))
    sp.save_npz("ratings.npz", ss.open("ratings.zarr").to_scipy())
    before = sorted(os.listdir())
    for more in ["--dry-run"], []:
        outcome = CliRunner().invoke(main, [*line.split(), *more])
        assert outcome.exit_code == 1 and re.search(message, outcome.output), outcome.output
    assert sorted(os.listdir()) == before

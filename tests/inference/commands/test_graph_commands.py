import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from sklearn.metrics import adjusted_rand_score

import streamsvd as ss
from streamsvd.cli import main
from streamsvd.inference import SpectralClustering, SpectralEmbedding

MODEL = ss.datasets.BlockModel(600, 9000, 3, tail=None)


def run(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture(autouse=True)
def edges(tmp_path, monkeypatch):
    """The model under ids that are not positions, and one stray edge."""
    monkeypatch.chdir(tmp_path)
    np.savetxt("edges.txt", np.vstack([MODEL.edges() * 10 + 5, [[1, 2]]]), fmt="%d")


def test_cluster_writes_labels_under_the_original_ids():
    assert "unlabelled  0" in run("cluster edges.txt -o labels.csv")
    labels = pd.read_csv("labels.csv", index_col="id")["cluster"]
    assert labels[[1, 2]].tolist() == [3, 3]
    assert adjusted_rand_score(MODEL.labels, labels[np.arange(600) * 10 + 5]) == 1

    assert "exists" in run("cluster edges.txt -o labels.csv", status=1)
    run("cluster edges.txt -k 3 -o labels.csv --overwrite --largest-component")
    assert set(pd.read_csv("labels.csv")["id"]) == set(labels.index) - {1, 2}


def test_cluster_takes_a_resolution_and_writes_what_an_analyst_reads_next():
    run("cluster edges.txt --resolution 3 --details -o l.csv --describe c.csv --plot c.png")
    fitted = SpectralClustering(resolution=3, random_state=0).fit(ss.read_edgelist("edges.txt"))
    assert_frame_equal(pd.read_csv("l.csv"), fitted.to_frame(details=True), check_dtype=False)
    assert_frame_equal(pd.read_csv("c.csv", index_col=0), fitted.describe(), check_dtype=False)
    assert Path("c.png").read_bytes().startswith(b"\x89PNG")

    assert "exists" in run("cluster edges.txt --plot c.png", status=1)
    assert "same name" in run("cluster edges.txt -o x.csv --describe x.csv", status=1)
    assert "positive" in run("cluster edges.txt --resolution 0", status=1)
    assert "one or the other" in run("cluster edges.txt --resolution 2 -k 3", status=1)


def test_cluster_writes_both_sides_of_a_bipartite_graph():
    run("cluster edges.txt -k 3 --bipartite -o rows.csv --column-output columns.parquet")
    both = pd.read_csv("rows.csv").merge(pd.read_parquet("columns.parquet"), on="id")
    assert (both["cluster_x"] == both["cluster_y"]).mean() > 0.95
    assert "not one" in run("cluster edges.txt -k 3 --column-output other.csv", status=1)


def test_no_output_replaces_the_other_or_a_store_that_holds_the_input():
    line = "cluster edges.txt -k 3 --bipartite -o o.csv --column-output ./o.csv"
    assert "same name" in run(line, status=1)
    run("ingest edges.txt graph.zarr")
    assert "would be lost" in run("embed graph.zarr/row_ids -o graph.zarr --overwrite", status=1)


def test_cluster_does_without_the_slow_imports():
    script = (
        "import sys; from streamsvd.cli import main\n"
        "main('cluster edges.txt -k 3 -o labels.csv -q'.split(), standalone_mode=False)\n"
        "slow = {'sklearn', 'pandas', 'matplotlib', 'distributed', 'scipy.special'}\n"
        "assert not slow & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_embed_writes_what_the_estimator_finds():
    run(
        "embed edges.txt -k 3 --directed --covariance --plugin general -o from.csv "
        "--column-output to.csv"
    )
    A = ss.read_edgelist("edges.txt", directed=True)
    fitted = SpectralEmbedding(3, plugin="general", random_state=0).fit(A)
    for file, side in (("from.csv", "senders"), ("to.csv", "receivers")):
        table, expected = pd.read_csv(file), fitted.to_frame(side)
        assert_allclose(table[list(expected)], expected, atol=1e-7)
        assert_allclose(table["cov_2_1"], fitted.covariance(side=side)[:, 2, 1], atol=1e-9)
    assert "no covariances" in run("embed edges.txt --method diffusion --covariance", status=1)


def test_demo_reports_its_true_agreement():
    output = run("demo --nodes 1000 --edges 4000 -k 4 -o labels.csv")
    labels = pd.read_csv("labels.csv")
    truth = ss.datasets.BlockModel(1000, 4000, 4).labels[labels["id"]]
    assert f"{adjusted_rand_score(truth, labels['cluster']):.4f} (adjusted" in output


def test_a_column_that_may_hold_the_weights_is_asked_about():
    pd.DataFrame(MODEL.edges(), columns=["from", "to"]).assign(calls=2).to_csv("e.csv", index=False)
    assert "pass --weight calls" in run("cluster e.csv -k 3", status=1)
    assert "modularity" in run("cluster e.csv -k 3 --weight calls")


@pytest.mark.parametrize("options", ["-k 2", "--method diffusion -k 3"])
def test_embed_draws_its_points(options):
    assert "points.png (plot)" in run(f"embed edges.txt {options} --plot points.png")
    assert Path("points.png").read_bytes().startswith(b"\x89PNG")
    assert "two dimensions" in run("embed edges.txt -k 1 --plot line.png", status=2)


def test_embed_starts_from_a_saved_fit():
    run("embed edges.txt --method diffusion -k 3 -o monday.csv --model monday.zarr")
    run("embed edges.txt --method diffusion -k 3 --seed 1 -o tuesday.csv --start monday.zarr")
    monday = pd.read_csv("monday.csv")
    assert_allclose(SpectralEmbedding.load("monday.zarr").to_frame(), monday, atol=1e-7)
    assert_allclose(pd.read_csv("tuesday.csv")[2:], monday[2:], atol=0.05)  # two nodes stand apart
    assert "--model saved" in run("embed edges.txt --start monday.csv", status=1)
    run("embed edges.txt --start monday.zarr -o monday.zarr --overwrite", status=1)
    assert SpectralEmbedding.load("monday.zarr").method == "diffusion"


@pytest.mark.parametrize(("method", "k"), [("adjacency", 2), ("diffusion", 32)])
def test_embed_needs_no_number(method, k):
    run(f"embed edges.txt --method {method} -o points.csv")
    assert pd.read_csv("points.csv").shape[1] == 1 + k

"""Points and lists of edges are not taken for adjacency matrices."""

from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from sklearn.neighbors import kneighbors_graph

import streamsvd as ss
from streamsvd.cli import main
from streamsvd.inference import SpectralClustering, SpectralEmbedding

CASES = Path(__file__).parents[2] / "fixtures" / "edges"


@pytest.mark.parametrize("estimator", [SpectralClustering, SpectralEmbedding])
def test_a_dense_rectangle_is_refused_with_ways_that_work(estimator):
    points = np.random.default_rng(0).uniform(size=(40, 5))
    edges = np.array(kneighbors_graph(points, 10).nonzero())
    with pytest.raises(ss.InputError, match=r"(?s)kneighbors_graph\(X, 10\).*bipartite=True"):
        estimator(2).fit(points)
    with pytest.raises(ss.InputError, match=r"read_edgelist\(X\.T\)"):
        estimator(2).fit(edges)
    assert estimator(2, bipartite=True).fit(points).kind_ == "bipartite"
    for graph in (kneighbors_graph(points, 10), ss.read_edgelist(edges.T)):
        assert estimator(2).fit(graph).to_frame()["id"].tolist() == list(range(40))


@pytest.mark.parametrize("command", ["cluster", "embed"])
def test_commands_read_an_adjacency_matrix_as_a_table(tmp_path, command):
    def run(case, *flags):
        output = ["-o", str(tmp_path / "nodes.csv"), "--overwrite"]
        return CliRunner().invoke(main, [command, str(CASES / case), "-k", "2", *output, *flags])

    assert "undirected, 5 nodes" in run("square_matrix.csv", "--table").output
    assert "undirected, 4 nodes" in run("named_square.csv", "--table").output
    assert [
        line[0] for line in (tmp_path / "nodes.csv").read_text().replace('"', "").split()[1:]
    ] == list("abcd")
    assert "pass --bipartite" in run("points.csv", "--table").output
    assert "4 + 3 nodes" in run("points.csv", "--table", "--bipartite").output


@pytest.mark.parametrize("command", ["info", "svd -k 1", "pca -k 1", "complete -k 1"])
def test_every_command_takes_a_table(command):
    outcome = CliRunner().invoke(main, [*command.split(), str(CASES / "points.csv"), "--table"])
    assert outcome.exit_code == 0, outcome.output

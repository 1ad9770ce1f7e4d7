"""Saved clusterings, clusterings that follow an earlier one, and the plan of their stages."""

import pickle
from pathlib import Path

import networkx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from sklearn.metrics import adjusted_rand_score

import streamsvd as ss
from streamsvd import engine
from streamsvd.cli import main
from streamsvd.inference import SpectralClustering
from streamsvd.inference.graphs.clustering import cluster_graph, kmeans, planning
from streamsvd.inference.graphs.graph import Graph
from streamsvd.inference.graphs.multilevel import continuing, merging
from streamsvd.inference.graphs.multilevel.moves import Climber, Grouping
from streamsvd.inference.graphs.multilevel.network import network_of, read_network

FIXTURES = Path(__file__).parents[2] / "fixtures"
SEARCHES = {"auto": {}, "resolution": {"resolution": 1.5}, "six": {"n_clusters": 6}}


def fit(A, start=None, **options):
    return SpectralClustering(random_state=0, **options).fit(A, start=start)


def cliques(*members, more=()):
    """In a ring, and `more` edges."""
    inside = [(a, b) for ids in members for a in ids for b in ids if a < b]
    ring = [(members[at - 1][0], ids[1]) for at, ids in enumerate(members)]
    return ss.read_edgelist([*inside, *ring, *more])


def by_id(found):
    return found.to_frame().set_index("id")["cluster"]


@pytest.fixture(scope="module")
def days():
    """Points joined to their neighbours, which many partitions fit alike, and 1% more edges."""
    edges = np.random.default_rng(0).permutation(
        networkx.random_geometric_graph(400, 0.09, seed=1).edges
    )
    return ss.read_edgelist(edges[len(edges) // 100 :]), ss.read_edgelist(edges)


def assert_same_fit(one, other):
    assert_frame_equal(one.to_frame(details=True), other.to_frame(details=True))
    assert_frame_equal(one.to_frame("columns"), other.to_frame("columns"))
    assert_frame_equal(one.describe(), other.describe())
    assert (sp.csr_array(one.block_matrix_) != sp.csr_array(other.block_matrix_)).nnz == 0
    assert vars(one).keys() == vars(other).keys()
    for name in (name for name in vars(one) if not name.startswith("_")):
        assert_array_equal(getattr(one, name), getattr(other, name))


@pytest.mark.parametrize("case", ["auto", "started", "spectral", "bipartite", "many"])
def test_a_saved_fit_is_the_same_fit(days, tmp_path, monkeypatch, case):
    A, options = days[1], {}
    if case == "started":
        options = {"start": np.arange(A.shape[0]) % 3 * 20}
    elif case in ("spectral", "bipartite"):
        edges = ss.datasets.BlockModel(90, 1500, 3).edges().astype(str)
        A, options = ss.read_edgelist(edges, bipartite=case == "bipartite"), {"n_clusters": 3}
    elif case == "many":
        monkeypatch.setattr(cluster_graph, "_MOST_DENSE", 2)
    (found := fit(A, **options)).save(tmp_path / "fit.zarr")
    assert_same_fit(found, loaded := SpectralClustering.load(tmp_path / "fit.zarr"))
    assert_same_fit(found, pickle.loads(pickle.dumps(loaded)))


def test_the_first_saved_form_opens():
    found = SpectralClustering.load(FIXTURES / "clustering-v1.zarr")
    assert by_id(found).tolist() == [5] * 4 + [0] * 5 + [2] * 6
    assert found.cluster_sizes_.tolist() == [5, 0, 6, 0, 0, 4]
    assert np.diag(found.block_matrix_).tolist() == [20, 0, 30, 0, 0, 12]


@pytest.mark.parametrize("search", SEARCHES)
def test_nodes_keep_their_numbers_and_no_start_does_harm(days, search):
    options, rng = SEARCHES[search], np.random.default_rng(0)
    before, cold = (fit(day, **options) for day in days)
    names = rng.permutation(before.n_clusters_)
    table = before.to_frame().assign(cluster=names[before.labels_])
    both = table.merge(fit(days[1], table, **options).to_frame(), on="id")
    assert (both["cluster_x"] == both["cluster_y"]).mean() > 0.9

    def quality(found):
        shares = found.block_matrix_ / found.block_matrix_.sum()
        return shares.trace() - (cold.resolution_ or 1) * (shares.sum(axis=0) ** 2).sum()

    n_nodes = days[1].shape[0]
    for start in (before, np.zeros(n_nodes, int), rng.integers(6, size=n_nodes)):
        assert quality(fit(days[1], start, **options)) >= quality(cold) - 0.005


@pytest.mark.parametrize("options", [{}, {"resolution": 1}, {"n_clusters": 5}])
def test_communities_come_and_go(options):
    groups = [list(range(start, start + 10 + start // 50)) for start in range(0, 500, 100)]
    before = by_id(fit(cliques(*groups), **options))
    # One goes. The largest is new, and takes a node from each of two others.
    new = [*range(-30, 0), groups[1].pop(), groups[2].pop()]
    found = fit(cliques(new, *groups[:4]), before, **options)
    after = by_id(found)
    assert all((after[ids] == before[ids[0]]).all() for ids in groups[:4])
    assert set(after[new]) == {before[400] if "n_clusters" in options else 5}
    assert_array_equal(found.cluster_sizes_, np.bincount(found.labels_))
    assert found.describe()["size"].to_dict() == after.value_counts().to_dict()
    assert found.n_clusters_ == 5


def test_the_gain_of_an_offer_is_the_change_in_modularity():
    rng = np.random.default_rng(0)
    weights = (weights := rng.integers(3, size=(20, 20))) + weights.T
    network = network_of(*np.nonzero(weights), weights[weights > 0], 20)
    own, offers = (Grouping(rng.permutation(20).astype(np.int32) % k, k) for k in (3, 4))
    excess = weights - 1.5 * np.outer(weights.sum(0), weights.sum(0)) / weights.sum()
    taken = [own.labels, *(np.where(offers.labels == at, -1, own.labels) for at in range(4))]
    totals = np.array([excess[labels[:, None] == labels].sum() for labels in taken])
    assert_allclose(continuing._gains(network, own, offers, 1.5), totals[1:] - totals[0])


def test_under_a_limit_and_on_workers(days, cramped, client):
    before = fit(days[0], resolution=1)
    expected = fit(days[1], before, resolution=1)
    with cramped():
        assert (fit(days[1], before, resolution=1).labels_ == expected.labels_).mean() > 0.9
    with client.as_current():
        assert (fit(days[1], before, resolution=1).labels_ == expected.labels_).mean() > 0.9


def test_a_bipartite_graph_follows_its_rows_alone():
    A = ss.read_edgelist(ss.datasets.BlockModel(90, 1500, 3).edges() * [1, -1], bipartite=True)
    before = fit(A)
    after = fit(A, before.to_frame().assign(cluster=2 - before.labels_))
    assert_array_equal(after.column_labels_, 2 - before.column_labels_)
    with pytest.raises(ss.InputError, match="bipartite"):
        fit(cliques([1, 2, 3], [4, 5, 6]), before)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ([0, 1], "2 labels for 6 nodes"),
        ([0.5] * 6, "whole number for each node"),
        ([10**9] * 6, "numbered from 0"),
        (pd.DataFrame({"id": [7, 8], "cluster": [0, 1]}), "no labelled id in common"),
        (pd.DataFrame({"id": [1, 1], "cluster": [0, 1]}), "more than one cluster"),
        (pd.DataFrame({"id": [1, 2], "cluster": ["a", "b"]}), "whole numbers"),
        (pd.DataFrame({"id": [1, 2], "group": [0, 1]}), "columns id and cluster"),
    ],
)
def test_bad_starts(start, message):
    with pytest.raises(ss.InputError, match=message):
        fit(cliques([1, 2, 3], [4, 5, 6]), start)


@pytest.mark.filterwarnings("ignore:.*spreadsheet")
@pytest.mark.parametrize("name", ["old.csv", "old.parquet", "old.zarr", "fit.zarr"])
def test_the_command_starts_from_what_was_written(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    A = cliques(*([f"{mark}{at}" for at in range(5)] for mark in ("=", "#", "00")))
    A.to_zarr("graph.zarr")
    before = fit(A, np.repeat([4, 7, 9], 5), resolution=1)
    before.save(name) if name == "fit.zarr" else before.write(name, details=True)
    line = f"cluster graph.zarr --resolution 1 --start {name} --overwrite -o".split()
    assert CliRunner().invoke(main, [*line, "new.parquet"]).exit_code == 0
    assert_frame_equal(pd.read_parquet("new.parquet"), before.to_frame())
    assert CliRunner().invoke(main, [*line, name]).exit_code == 1


@pytest.mark.parametrize(
    ("given", "module", "name", "value", "message"),
    [
        ("-k 150", planning, "BYTES_A_NODE", 10**12, "Moving the nodes"),
        ("-k 5", planning, "BYTES_A_NODE", 10**12, "--no-multilevel"),
        ("-k auto", planning, "BYTES_A_NODE", 10**12, "--no-multilevel"),
        ("--resolution 2", planning, "BYTES_A_NODE", 10**12, "Moving the nodes"),
        ("-k 150 --method adjacency", kmeans, "sample_bytes", lambda *_: 10**14, "K-means"),
        ("-k 5", kmeans, "sample_bytes", lambda *_: 10**14, "K-means"),
    ],
)
def test_a_dry_run_refuses_what_a_run_would_before_any_work(
    days, tmp_path, monkeypatch, given, module, name, value, message
):
    days[1].to_zarr(store := tmp_path / "graph.zarr")
    monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(ss.Operator, "apply", None)
    for dry in ([], ["--dry-run"]):
        outcome = CliRunner().invoke(main, ["cluster", str(store), *given.split(), *dry])
        assert outcome.exit_code == 1 and message in outcome.output


@pytest.mark.parametrize("k", ["auto", 3])
def test_the_spectral_stage_runs_alone_only_when_asked(monkeypatch, k):
    monkeypatch.setattr(planning, "BYTES_A_NODE", 10**12)
    A = ss.read_edgelist((model := ss.datasets.BlockModel(90, 1500, 3)).edges())
    with pytest.raises(ss.ResourceError, match=r"needs a memory limit(.|\n)*multilevel=False"):
        fit(A, n_clusters=k)
    labels = fit(A, n_clusters=k, multilevel=False).labels_
    assert adjusted_rand_score(model.labels[A.row_ids], labels) == 1
    with pytest.raises(ss.InputError, match="needs the multilevel stage"):
        fit(A, resolution=1, multilevel=False)


def test_a_stray_part_of_an_earlier_cluster_does_not_merge_two_others():
    """The first two cliques gain more by merging than the stray pair does by going home."""
    groups = [range(at, at + 8) for at in range(0, 80, 10)]
    A = cliques(*groups, more=[(a, 10 + a) for a in range(8)] + [(40, 99), (41, 98), (98, 99)])
    start = np.append(np.repeat(np.arange(8), 8), [7, 7])
    with engine.job("cluster"):
        network = read_network(Graph(A))
        pieces, climber = merging.Pieces.of(network, 8), Climber(np.random.default_rng(0), 0.1)
        labels = next(continuing.continued_exactly(network, start, start, pieces, 8, climber))
    assert adjusted_rand_score(np.append(start[:-2], [4, 4]), labels) == 1


def test_crumbs_stay_in_their_cluster_when_another_becomes_the_smallest():
    def graph(*sizes):
        groups = [range(100 * at, 100 * at + size) for at, size in enumerate(sizes)]
        pairs = [(1000 + 2 * at, 1001 + 2 * at) for at in range(7)]
        return cliques(*groups, more=pairs)

    before = by_id(fit(graph(40, 41, 42), n_clusters=3))
    after = by_id(fit(graph(42, 41, 42), before, n_clusters=3))
    assert (after[before.index] == before).all()


@pytest.mark.parametrize("names", [int, "n{}".format])
def test_a_bipartite_list_stays_so_when_both_sides_have_the_same_ids(tmp_path, names):
    """Users of one group watch the films that have the ids of the other."""
    pairs = [(names(a), names(b)) for a in range(8) for b in range(8) if a // 4 != b // 4]
    A = ss.read_edgelist(pairs, bipartite=True, store=tmp_path / "read.zarr")
    A.map(np.log1p).to_zarr(tmp_path / "derived.zarr")
    stored = [ss.open(tmp_path / name) for name in ("read.zarr", "derived.zarr")]
    for B in (*stored, A.T * 2, A[1:, 1:], pickle.loads(pickle.dumps(A))):
        assert Graph(B).kind == "bipartite"
    assert Graph(A, bipartite=False).kind == "undirected"
    found = fit(A, n_clusters=2)
    assert_array_equal(found.column_labels_, 1 - found.labels_)


def test_k_means_takes_a_smaller_sample_where_memory_is_short(cramped, monkeypatch):
    monkeypatch.setattr(kmeans, "_ALWAYS_ROOM", 0)
    points, importance = (engine.MemoryArray(np.ones(shape)) for shape in [(9000, 2), 9000])
    with cramped(), engine.job("cluster"):
        assert 150 < len(kmeans.draw_sample(points, importance, 2, 0, 9000).points) < 2500

import pickle
import warnings
from itertools import pairwise

import networkx
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from scipy.sparse import csgraph
from sklearn.metrics import adjusted_rand_score, roc_auc_score

import streamsvd as ss
from streamsvd import engine
from streamsvd.inference import SpectralClustering
from streamsvd.inference.graphs.clustering import cluster_graph, unaided
from streamsvd.inference.graphs.graph import Graph
from streamsvd.inference.graphs.multilevel import chance, moves, search
from streamsvd.inference.graphs.multilevel.contraction import contract
from streamsvd.inference.graphs.multilevel.network import read_network


def adjacency(graph):
    return sp.csr_array(networkx.to_scipy_sparse_array(graph, weight=None), dtype=np.float32)


def block_model(n_nodes, n_edges, n_blocks, **options):
    model = ss.datasets.BlockModel(n_nodes, n_edges, n_blocks, **options)
    edges = sp.coo_array((np.ones(n_edges, np.float32), tuple(model.edges().T)), (n_nodes,) * 2)
    return (edges + edges.T).tocsr().sign(), model.labels


def fit(matrix, k="auto", seed=0, **options):
    return SpectralClustering(k, random_state=seed, **options).fit(matrix)


def assert_connected(matrix, labels):
    entries = sp.coo_array(matrix)
    kept = labels[entries.row] == labels[entries.col]
    inside = sp.coo_array(
        (entries.data[kept], (entries.row[kept], entries.col[kept])), matrix.shape
    )
    pieces = csgraph.connected_components(inside, directed=False)[1]
    assert adjusted_rand_score(pieces[labels >= 0], labels[labels >= 0]) == 1


@pytest.fixture(scope="module")
def many():
    """300 small communities, which modularity would merge."""
    return block_model(6000, 50_000, 300, tail=None)


@pytest.fixture(scope="module")
def geometric():
    """Structure at every scale, in many pieces, with some isolated nodes."""
    return networkx.random_geometric_graph(1200, 0.037, seed=1)


@pytest.mark.parametrize("kind", ["undirected", "directed", "bipartite", "dense"])
@pytest.mark.parametrize("workspace", [10**9, 50_000])
def test_contraction_is_the_product_with_the_memberships(kind, workspace, cramped):
    rng = np.random.default_rng(0)
    matrix = sp.random_array((300, 200 if kind == "bipartite" else 300), density=0.05, rng=rng)
    whole = sp.block_array([[None, matrix], [matrix.T, None]])
    if kind != "bipartite":
        whole = matrix + matrix.T
    given = {"undirected": whole, "dense": whole.toarray()}.get(kind, matrix)
    labels = rng.permutation(whole.shape[0]).astype(np.int32) % 170
    found = np.zeros((170, 170))
    with cramped(workspace), engine.job("test"):
        groups = contract(read_network(Graph(ss.as_operator(given))), labels, 170)
        for rows, columns, weights in groups.entries():
            found[rows, columns] = weights * groups.unit
    members = np.eye(170)[labels]
    assert_allclose(found, members.T @ whole @ members, rtol=1e-6)  # bands hold float32


@pytest.mark.parametrize("resolution", [0.3, 1, 5])
def test_a_resolution_gives_connected_communities_as_good_as_louvains(geometric, resolution):
    found = fit(adjacency(geometric), resolution=resolution)
    labels = found.labels_
    groups = [{node} for node in np.flatnonzero(labels < 0)]
    assert groups == [{node} for node in networkx.isolates(geometric)]
    groups += [set(np.flatnonzero(labels == label)) for label in range(found.n_clusters_)]
    peer = networkx.community.louvain_communities(geometric, resolution=resolution, seed=0)
    ours, theirs = (
        networkx.community.modularity(geometric, each, resolution=resolution)
        for each in (groups, peer)
    )

    assert ours > theirs - 0.001
    assert_allclose(found.modularity_, networkx.community.modularity(geometric, groups))
    assert_array_equal(found.cluster_sizes_, sorted(np.bincount(labels[labels >= 0]))[::-1])
    assert_connected(adjacency(geometric), labels)


def test_auto_finds_small_communities_that_modularity_merges(many):
    matrix, truth = many
    assert adjusted_rand_score(truth, fit(matrix).labels_) > 0.98
    assert fit(matrix, resolution=1).n_clusters_ < 150
    assert_array_equal(fit(adjacency(networkx.ring_of_cliques(60, 5))).cluster_sizes_, [5] * 60)


def test_bands_that_move_together_give_one_answer_which_is_right(many, cramped, monkeypatch):
    monkeypatch.setattr(moves, "_LEAST_NODES_TO_SHARE", 1000)
    monkeypatch.setattr(moves, "_LEAST_ENTRIES_TO_SHARE", 0)
    monkeypatch.setattr(unaided, "_LARGE", 0)
    with cramped(2_000_000):
        first, second = fit(many[0]), fit(many[0])
    assert adjusted_rand_score(many[1], first.labels_) > 0.98
    assert_array_equal(first.labels_, second.labels_)
    with pytest.raises(ss.InputError, match="needed no eigenvalues"):
        first.plot_spectrum()


def test_triangles_tell_few_blocks_from_many(many):
    few = block_model(6000, 50_000, 5, tail=None)[0]
    with engine.job("test"):
        low, high = (chance.triangle_excess(Graph(ss.as_operator(A))) for A in (few, many[0]))
    assert_allclose(low, 1 + 4 * 0.7**3, rtol=0.15)
    assert high > 30


@pytest.mark.parametrize(
    "graph",
    [
        networkx.gnm_random_graph(2000, 3000, seed=0),
        networkx.gnm_random_graph(60, 200, seed=0),
        networkx.barabasi_albert_graph(1000, 4, seed=0),
        networkx.complete_graph(12),
    ],
)
def test_a_graph_with_no_structure_has_one_cluster(graph):
    with pytest.warns(UserWarning, match="No communities"):
        assert fit(adjacency(graph)).n_clusters_ == 1


def test_pieces_with_no_structure_stay_apart():
    parts = networkx.gnm_random_graph(600, 3000, seed=0), networkx.path_graph(12)
    matrix = sp.block_diag([*map(adjacency, parts), 1 - np.eye(2), np.zeros((1, 1))], format="csr")
    with pytest.warns(UserWarning, match="one cluster for each of 2 separate pieces"):
        assert_array_equal(fit(matrix).labels_, np.repeat([0, 1, 0, -1], [600, 12, 2, 1]))


@pytest.mark.parametrize("options", [{}, {"k": 3}, {"k": 120}, {"resolution": 1}])
def test_a_node_whose_edges_are_very_light_has_a_label(options):
    """A Gaussian kernel gives an outlier weights below the range of float32."""
    rng, truth = np.random.default_rng(0), np.arange(150) // 50
    points = np.r_[rng.normal(size=150) / 3 + 4 * truth, 22]
    weights = np.exp(-((points[:, None] - points) ** 2)) - np.eye(151)
    assert 0 < weights[-1].max() < 1e-60
    labels = fit(sp.csr_array(weights), **options).labels_
    assert labels.min() == 0
    assert options.get("k") == 120 or adjusted_rand_score(np.r_[truth, 2], labels) == 1


@pytest.mark.parametrize(
    ("graph", "least"),
    [
        (networkx.karate_club_graph(), 0.44),
        (networkx.les_miserables_graph(), 0.56),
        (networkx.grid_2d_graph(30, 30), 0.82),
    ],
)
def test_structure_that_the_spectrum_hides_is_found(graph, least):
    assert fit(graph).modularity_ > least


@pytest.mark.parametrize("k", [120, 300, 2500])
def test_a_large_number_is_met_exactly_by_connected_clusters(many, k):
    matrix, truth = many
    found = fit(matrix, k)
    assert_array_equal(np.unique(found.labels_), np.arange(k))
    assert_connected(matrix, found.labels_)
    members = sp.csr_array((np.ones(6000), (np.arange(6000), found.labels_)))
    assert not (members.T @ matrix @ members != sp.csr_array(found.block_matrix_)).nnz
    assert k != 300 or adjusted_rand_score(truth, found.labels_) > 0.98


def test_seeds_agree_where_the_number_is_not_the_graphs_own(geometric):
    matrix = adjacency(geometric.subgraph(max(networkx.connected_components(geometric), key=len)))
    first, second = (fit(matrix, 9, seed).labels_ for seed in (1, 2))
    assert adjusted_rand_score(first, second) > 0.8


@pytest.mark.parametrize("bipartite", [False, True])
@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_weighted_directed_and_bipartite_graphs_keep_their_summaries(bipartite, scale, monkeypatch):
    monkeypatch.setattr(cluster_graph, "_MOST_DENSE", 10 if bipartite else 100)
    rng, truth = np.random.default_rng(0), np.arange(400) // 20
    dense = (rng.random((400, 400)) < np.where(truth[:, None] == truth, 0.5, 0.003)) * scale
    dense *= rng.uniform(1, 2, dense.shape)
    found = fit(sp.csr_array(dense), bipartite=bipartite, resolution=2)

    assert adjusted_rand_score(truth, found.labels_) == 1
    assert_array_equal(found.labels_, found.column_labels_)
    blocks = np.eye(20)[found.labels_].T @ dense @ np.eye(20)[found.labels_]
    assert_allclose(sp.csr_array(found.block_matrix_).toarray(), blocks, rtol=1e-6)
    shares = blocks / blocks.sum()
    assert_allclose(found.modularity_, np.trace(shares) - shares.sum(0) @ shares.sum(1), rtol=1e-6)


@pytest.mark.parametrize("k", ["auto", 6])
def test_levels_nest_and_the_table_of_clusters_matches_networkx(geometric, k):
    found = fit(geometric, k)
    frame = found.to_frame(details=True)
    assert list(frame) == ["id", "cluster", "confidence", *found.levels_]
    assert k != "auto" or {"coarser_1", "finer_1"} <= set(found.levels_)
    linked = frame[frame["cluster"] >= 0]
    assert (frame.drop(linked.index)[list(found.levels_)] == -1).all(axis=None)
    assert linked[list(found.levels_)].nunique().to_dict() == found.levels_
    names = sorted(["cluster", *found.levels_], key=lambda name: -linked[name].nunique())
    for finer, coarser in pairwise(names):
        assert (linked.groupby(finer)[coarser].nunique() == 1).all()

    for cluster, row in found.describe().iterrows():
        nodes = set(frame["id"][frame["cluster"] == cluster])
        assert (row["size"], row["volume"]) == (len(nodes), networkx.volume(geometric, nodes))
        assert_allclose(row["conductance"], networkx.conductance(geometric, nodes), atol=1e-12)
        best = sorted(nodes, key=lambda node: (-geometric.degree[node], node))[:3]
        assert row["members"] == "; ".join(map(str, best))
    areas = np.array([disc.radius for disc in found.plot_clusters().patches[:5]]) ** 2
    assert_allclose(areas / areas[0], found.cluster_sizes_[:5] / found.cluster_sizes_[0])


@pytest.mark.parametrize(("n_blocks", "k"), [(3, 3), (120, 120)])
def test_confidence_points_to_the_nodes_that_are_wrong(n_blocks, k):
    matrix, truth = block_model(3000, 12_000, n_blocks, within=0.7, tail=None)
    frame = fit(matrix, k).to_frame(details=True).assign(truth=truth).query("cluster >= 0")
    right = frame["truth"] == frame.groupby("cluster")["truth"].transform(lambda t: t.mode()[0])
    assert roc_auc_score(right, frame["confidence"]) > 0.8
    assert right[frame["confidence"] > 0.99].mean() > right[frame["confidence"] < 0.8].mean() + 0.2


@pytest.mark.parametrize("seed", range(20))
def test_any_small_graph_gets_a_label_for_each_node_with_an_edge(seed):
    rng = np.random.default_rng(seed)
    shape = (n := int(rng.integers(3, 40)), n + seed % 3 // 2 * 3)
    matrix = (rng.random(shape) < rng.uniform(0.01, 0.2)) * rng.lognormal(size=shape)
    matrix[0, 1] = 1
    linked = matrix.any(axis=1) | (shape[1] == n and matrix.any(axis=0))
    for k in ("auto", int(rng.integers(1, linked.sum() + 1))):
        with warnings.catch_warnings(action="ignore"):
            found = fit(sp.csr_array(matrix) if seed % 2 else matrix, k, bipartite=shape[1] > n)
        assert_array_equal(found.labels_ >= 0, linked)
        assert k in ("auto", len(found.describe())) and found.cluster_sizes_.all()
        assert found.to_frame(details=True)["confidence"].between(0, 1).all()


def test_spilled_results_outlive_their_scratch(cramped):
    matrix, truth = block_model(1200, 10_000, 60, tail=None)
    with cramped(80_000):
        with engine.job("test"):
            bands = read_network(Graph(ss.as_operator(matrix))).bands
            assert len(bands) > 1 and not isinstance(bands[0].packed, engine.MemoryArray)
        found = fit(matrix, resolution=6)
        assert adjusted_rand_score(truth, found.labels_) > 0.98
    frame, table, pickled = found.to_frame(details=True), found.describe(), pickle.dumps(found)
    del found
    assert_frame_equal(pickle.loads(pickled).to_frame(details=True), frame)
    assert_frame_equal(pickle.loads(pickled).describe(), table)


def test_workers_agree_with_threads(many, client, tmp_path):
    with client.as_current():
        found = fit(many[0])
        found.write(tmp_path / "labels.parquet", details=True)
    assert_frame_equal(found.to_frame(details=True), fit(many[0]).to_frame(details=True))


@pytest.mark.parametrize(
    ("stops_in", "skips"), [("grow", "move"), ("connected_hierarchy", "climb")]
)
def test_a_stopped_run_resumes_to_the_same_answer(
    geometric, stops_in, skips, tmp_path, monkeypatch
):
    def stop(*_, **__):
        raise KeyboardInterrupt

    def count_calls(name, run):
        calls, method = [], getattr(moves.Climber, name)
        with monkeypatch.context() as patch:
            patch.setattr(moves.Climber, name, lambda *a, **k: calls.append(1) or method(*a, **k))
            return run().labels_, len(calls)

    matrix = adjacency(geometric)
    expected, whole = count_calls(skips, lambda: fit(matrix, resolution=2))
    with ss.config(checkpoint=str(tmp_path)):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(search, stops_in, stop)
            fit(matrix, resolution=2)
        with pytest.raises(ss.errors.StoreError, match="the data"):
            fit(2 * matrix, resolution=2)
        labels, rest = count_calls(skips, lambda: fit(matrix, resolution=2))
    assert_array_equal(labels, expected)
    assert rest < whole
    assert not list(tmp_path.glob("communities-*/*"))


@pytest.mark.parametrize(
    ("file", "leiden"),
    [
        ("cora/cora.cites", 0.824),
        ("minnesota/edges.txt", 0.915),
        ("asoiaf/asoiaf-all-edges.csv", 0.572),
    ],
)
def test_real_graphs_reach_leidens_modularity(data_dir, file, leiden):
    A = ss.read_edgelist(data_dir / file)
    found = fit(A)
    assert found.modularity_ > leiden - 0.01
    assert_connected(A.to_scipy(), found.labels_)

import pickle
import warnings

import networkx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csgraph
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import kneighbors_graph

import streamsvd as ss
from streamsvd.inference import (
    SpectralClustering,
    SpectralEmbedding,
    connected_components,
    largest_component,
)


def draw(sizes, chances, seed=0, directed=False, column_sizes=None):
    """A block model and its labels, with the nodes in block order."""
    truth = np.repeat(np.arange(len(sizes)), sizes)
    others = truth if column_sizes is None else np.repeat(np.arange(len(sizes)), column_sizes)
    p = np.asarray(chances)[truth][:, others]
    edges = np.random.default_rng(seed).random(p.shape) < p
    if not directed and column_sizes is None:
        edges = np.triu(edges, 1)
        edges = edges | edges.T
    return sp.csr_array(edges.astype(np.float32)), truth


def planted(k, within, between):
    return between + (within - between) * np.eye(k)


def fit(matrix, k, **options):
    return SpectralClustering(k, random_state=0, **options).fit(matrix)


@pytest.fixture(scope="module")
def three():
    return draw([250, 200, 150], planted(3, 0.2, 0.02))


@pytest.fixture(scope="module")
def scattered(three):
    """`three`, then a pair, a triangle, a path and two isolated nodes."""
    path = sp.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(6, 6))
    parts = [three[0], 1 - np.eye(2), 1 - np.eye(3), path, np.zeros((2, 2))]
    return sp.csr_array(sp.block_diag(parts), dtype=np.float32), np.r_[three[1], [2] * 11, -1, -1]


def test_labels_and_summaries_match_their_definitions(three):
    matrix, truth = three
    found = fit(matrix, 3)

    assert_array_equal(found.labels_, truth)  # numbered by descending size
    assert_array_equal(found.cluster_sizes_, [250, 200, 150])
    members, dense = np.eye(3)[truth], matrix.toarray().astype(float)
    assert_array_equal(found.block_matrix_, members.T @ dense @ members)
    excess = dense - np.outer(dense.sum(1), dense.sum(1)) / dense.sum()
    assert_allclose(found.modularity_, np.trace(members.T @ excess @ members) / dense.sum())
    scale = (dense.sum(1) + dense.sum(1).mean()) ** -0.5
    values = np.linalg.eigvalsh(scale[:, None] * dense * scale)[::-1]
    assert_allclose(found.eigenvalues_, values[:3], rtol=1e-4)
    assert list(found.to_frame()) == ["id", "cluster"]


@pytest.mark.parametrize("assign_labels", ["kmeans", "kmedians"])
def test_algorithm_2_takes_a_dimension_apart_from_k(assign_labels):
    positions = np.array([[0.8, 0.1], [0.1, 0.8], [0.6, 0.6]])
    matrix, truth = draw([200, 200, 200], positions @ positions.T)
    solver = ss.RsRSVD(power=4, n_sketches=2, width=8)
    options = {"method": "adjacency", "n_components": 2, "assign_labels": assign_labels}
    found = fit(matrix, 3, solver=solver, **options)

    assert adjusted_rand_score(truth, found.labels_) == 1
    assert (len(found.eigenvalues_), found.n_refinements_) == (2, 0)


def test_small_pieces_join_the_smallest_cluster_and_only_isolated_nodes_are_unlabelled(scattered):
    found = fit(scattered[0], 3)
    assert_array_equal(found.labels_, scattered[1])
    assert found.n_unlabelled_ == 2
    confidence = found.to_frame(details=True)["confidence"]
    assert confidence[:600].min() > 0.9
    assert_array_equal(confidence[600:], 0)


def test_the_largest_pieces_are_the_clusters_if_there_are_enough():
    matrix = sp.block_diag([1 - np.eye(size) for size in (12, 11, 7, 2)], format="csr")
    assert_array_equal(fit(matrix, 3).labels_, np.repeat([0, 1, 2], [12, 11, 9]))


@pytest.mark.parametrize("sizes", [(600, 100, 40), (1000, 200), (3000, 60, 15)])
@pytest.mark.parametrize("spare", [0, 2])
def test_separate_pieces_are_not_merged_while_others_are_split(sizes, spare):
    truth = np.repeat(np.arange(len(sizes)), sizes)
    points = np.random.default_rng(0).normal(size=(len(truth), 2)) + 100 * truth[:, None]
    found = fit(kneighbors_graph(points, 10), len(sizes) + spare)

    assert (found.n_clusters_, found.n_unlabelled_) == (len(sizes) + spare, 0)
    assert len(set(zip(found.labels_, truth, strict=True))) == found.n_clusters_


def test_a_stray_pair_does_not_cost_a_small_piece_its_cluster():
    truth = np.repeat([0, 1, 2], [600, 100, 20])
    points = np.random.default_rng(0).normal(size=(720, 2)) + 100 * truth[:, None]
    matrix = sp.block_diag([kneighbors_graph(points, 10), 1 - np.eye(2)], format="csr")
    assert_array_equal(fit(matrix, 3).labels_, np.r_[truth, 2, 2])


@pytest.mark.parametrize("k", range(4, 9))
def test_a_gap_between_rounding_errors_does_not_mix_pieces(k):
    heavy, light = np.full((12, 12), 1e30), [draw([30], [[0.3]], seed)[0] for seed in (0, 1)]
    with warnings.catch_warnings(action="ignore", category=ss.errors.TieWarning):
        labels = fit(sp.block_diag([heavy, *light], format="csr"), k).labels_
    assert len(set(zip(labels, np.repeat([0, 1, 2], [12, 30, 30]), strict=True))) == k


def test_a_cluster_that_is_mostly_crumbs_is_reported(three):
    matrix = sp.block_diag([three[0], *[1 - np.eye(2)] * 100], format="csr")
    with pytest.warns(UserWarning, match="200 of its 350 nodes are in separate pieces"):
        assert_array_equal(fit(matrix, 3).cluster_sizes_, [350, 250, 200])


@pytest.mark.parametrize("option", [{"n_components": 2}, {"which": "magnitude"}])
def test_a_resolution_is_refused_with_options_that_it_would_ignore(three, option):
    with pytest.raises(ss.InputError, match="uses no eigenvectors"):
        fit(three[0], "auto", resolution=1, **option)


def test_a_long_tail_takes_the_label_of_its_root(three):
    matrix = sp.lil_array(sp.block_diag([three[0], np.zeros((8, 8))]))
    for node in range(599, 607):
        matrix[node, node + 1] = matrix[node + 1, node] = 1
    assert_array_equal(fit(matrix.tocsr(), 3).labels_[599:], 2)


def test_fifty_blocks_and_very_unequal_blocks():
    matrix, truth = draw(np.arange(20, 70), planted(50, 0.6, 0.004))
    assert adjusted_rand_score(truth, fit(matrix, 50, max_refinements=0).labels_) > 0.995

    chances = np.diag([0.012, 0.2, 0.9]) + 0.001
    matrix, truth = draw([3000, 150, 25], chances)
    assert_array_equal(fit(matrix, 3).labels_, truth)


def test_refinement_helps_on_a_sparse_graph_with_hubs():
    model = ss.datasets.BlockModel(3000, 12000, 3, within=0.65, tail=1.5)
    edges = sp.coo_array((np.ones(12000, np.float32), tuple(model.edges().T)), (3000, 3000))
    matrix = (edges + edges.T).tocsr().sign()
    before, after = (
        adjusted_rand_score(model.labels, fit(matrix, 3, max_refinements=rounds).labels_)
        for rounds in (0, None)
    )
    assert after > before + 0.01 > 0.6


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_weights_are_strengths_at_any_scale(scale):
    truth = np.repeat([0, 1], [40, 30])
    weights = planted(2, 1.0, 0.9)[truth][:, truth] + np.random.default_rng(0).random((70, 70)) / 50
    matrix = (scale * (weights + weights.T)).astype(np.float32)
    assert_array_equal(fit(matrix, 2).labels_, truth)


@pytest.mark.parametrize(
    "chances",
    [
        planted(2, 0.01, 0.15),
        planted(3, 0.0, 0.1),
        [[0.2, 0.01, 0.01], [0.01, 0.01, 0.2], [0.01, 0.2, 0.01]],
    ],
)
def test_groups_that_avoid_themselves_are_found_by_default(chances):
    matrix, truth = draw([200] * len(chances), chances)
    found = fit(matrix, len(chances))
    assert adjusted_rand_score(truth, found.labels_) > 0.99
    assert found.eigenvalues_.min() < 0


def test_a_directed_graph_is_clustered_without_direction():
    matrix, truth = draw([200, 150], [[0.1, 0.02], [0.002, 0.1]], directed=True)
    found = fit(matrix, 2)

    assert found.kind_ == "directed"
    assert_array_equal(found.labels_, truth)
    assert_allclose(found.eigenvalues_, fit(matrix + matrix.T, 2).eigenvalues_, rtol=1e-4)
    assert_array_equal(found.block_matrix_, np.eye(2)[truth].T @ matrix @ np.eye(2)[truth])


@pytest.mark.parametrize(("column_sizes", "bipartite"), [([90, 60], None), ([190, 160], True)])
def test_a_bipartite_graph_is_co_clustered(column_sizes, bipartite):
    matrix, truth = draw([200, 150], planted(2, 0.3, 0.02), column_sizes=column_sizes)
    found = fit(matrix, "auto", bipartite=bipartite)

    assert_array_equal(found.labels_, truth)
    assert_array_equal(found.to_frame("columns")["cluster"], np.repeat([0, 1], column_sizes))


@pytest.mark.filterwarnings("ignore:No communities")
@pytest.mark.parametrize("k", [1, 4, 25])
def test_auto_counts_the_blocks(k):
    matrix, truth = draw([800 // k] * k, planted(k, min(0.04 * k, 0.8), 0.008))
    found = fit(matrix, "auto")
    assert found.n_clusters_ == k
    assert adjusted_rand_score(truth, found.labels_) > 0.99


@pytest.mark.parametrize("seed", range(12))
def test_any_small_graph_gets_valid_labels(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.integers(2, 30))
    matrix = (rng.random((n, n)) < rng.uniform(0.02, 0.9)) * rng.lognormal(size=(n, n))
    matrix[0, 1:] = 1  # a hub
    k = int(rng.integers(1, n + 1))
    with warnings.catch_warnings(action="ignore", category=ss.errors.TieWarning):
        found = fit(matrix + matrix.T * (seed % 2), k)
    assert_array_equal(np.bincount(found.labels_ + 1, minlength=k + 1)[1:], found.cluster_sizes_)
    assert np.isfinite(found.modularity_)


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        (sp.csr_array((5, 5)), {}, "no edges"),
        (np.eye(4) - 0.5, {}, "12 entries are below zero"),
        (np.ones((4, 4)), {"n_clusters": 5}, "too many"),
        (np.ones((4, 4)), {"n_clusters": 2.5}, "integer"),
        (np.ones((4, 4)), {"method": "louvain"}, "one of"),
        (np.ones((4, 4)), {"regularization": -1}, "at least 0"),
        (np.ones((4, 4)), {"resolution": 2}, "one or the other"),
        (np.ones((4, 4)), {"n_clusters": "elbow", "resolution": 2}, "one or the other"),
        (np.ones((4, 4)), {"n_clusters": "auto", "resolution": 2, "method": "adjacency"}, "no res"),
        *(
            (np.ones((4, 4)), {"n_clusters": "auto", "resolution": value}, "positive")
            for value in (0, -1.0, np.nan, np.inf, "1", True)
        ),
        (np.diag([1.0, 0, 0]), {}, "1 node.s. have edges"),
        (np.ones((4, 3)), {"bipartite": False}, "bipartite"),
        (np.ones((4, 4)), {"which": "largest", "solver": ss.RsRSVD()}, "BlockKrylov"),
    ],
)
def test_bad_input_is_refused(matrix, options, message):
    with pytest.raises(ss.InputError, match=message):
        SpectralClustering(**{"n_clusters": 2} | options).fit(matrix)


def test_spilled_results_agree_and_outlive_their_scratch(scattered, cramped):
    with cramped(4000):
        found = fit(scattered[0], 3, max_refinements=2)
        assert hasattr(found.labels_, "dask")
    copy = pickle.loads(pickle.dumps(found))
    assert clone(found).get_params() == found.get_params()
    del found
    assert_array_equal(copy.to_frame()["cluster"], scattered[1])


def test_a_cluster_agrees_with_threads(scattered, client):
    with client.as_current():
        found = fit(scattered[0], 3)
    assert_array_equal(found.labels_, scattered[1])
    assert_allclose(found.eigenvalues_, fit(scattered[0], 3).eigenvalues_, rtol=1e-4)


@pytest.mark.parametrize("shape", [(400, 400), (300, 200)])
@pytest.mark.parametrize("symmetric", [False, True])
def test_components_match_scipy(shape, symmetric, cramped):
    matrix = sp.random_array(shape, density=1.2 / shape[0], format="csr", rng=1)
    whole = sp.block_array([[None, matrix], [matrix.T, None]])
    if symmetric:
        matrix = whole = whole.tocsr()
    elif shape[0] == shape[1]:
        whole = matrix
    expected = csgraph.connected_components(whole, directed=False)[1]
    with cramped():
        assert adjusted_rand_score(expected, np.asarray(connected_components(matrix))) == 1
        largest = largest_component(matrix)
    kept = expected == np.bincount(expected).argmax()
    rows, columns = kept[: matrix.shape[0]], kept[-matrix.shape[1] :]
    assert_array_equal(largest.row_ids, np.flatnonzero(rows))
    assert_allclose(largest @ np.eye(columns.sum()), matrix.toarray()[rows][:, columns])


@pytest.mark.parametrize(
    ("folder", "edges", "labels", "least"),
    [
        ("polblogs", "edges.txt", "labels.txt", 0.78),
        ("email-eu-core", "email-Eu-core.txt", "eu-core.clusters", 0.45),
        ("cora", "cora.cites", "labels.csv", 0.26),
    ],
)
def test_real_graphs(data_dir, folder, edges, labels, least):
    A = ss.read_edgelist(data_dir / folder / edges)
    lines = (data_dir / folder / labels).read_text().replace(",", " ").splitlines()
    published = dict(line.split() for line in lines)
    frame = fit(A, len(set(published.values()))).to_frame()
    truth = frame["id"].astype(str).map(published)
    assert adjusted_rand_score(truth, frame["cluster"]) > least


@pytest.mark.parametrize("estimator", [SpectralClustering(2), SpectralEmbedding(2)])
def test_a_list_of_edges_is_not_taken_for_a_matrix(estimator):
    pairs = ss.datasets.BlockModel(100, 500, 2).edges()
    named = pd.DataFrame({"from": [1, 2, 3], "to": [2, 3, 1]})
    weighted = pd.DataFrame({"a": list("xyz"), "b": list("yzx"), "w": 1.5, "year": 2020})
    for edges in (pairs, np.c_[pairs, pairs[:, 0] / 7], pd.DataFrame(pairs), named, weighted):
        with pytest.raises(ss.InputError, match="read_edgelist"):
            clone(estimator).fit(edges)
    counts = pd.crosstab(pairs[:, 0], pairs[:, 1] % 7)
    assert clone(estimator).set_params(bipartite=True).fit(counts).kind_ == "bipartite"


def test_one_cluster_holds_every_node_with_an_edge():
    clique = sp.csr_array(1 - np.eye(20))
    chain = sp.lil_array(
        sp.block_diag([clique, sp.eye_array(30, k=1), sp.eye_array(2, k=1), [[0]]])
    )
    chain[19, 20] = 1
    assert_array_equal(fit(chain + chain.T, 1).labels_, [0] * 52 + [-1])


def test_auto_says_when_it_finds_no_communities():
    with pytest.warns(UserWarning, match="No communities") as caught:
        fit(draw([300], [[0.05]])[0], "auto")
    assert caught[0].filename == __file__


def test_a_networkx_graph_keeps_its_nodes():
    graph = networkx.relabel_nodes(networkx.barbell_graph(6, 0), lambda node: f"n{11 - node}")
    labels = fit(graph, 2).to_frame().set_index("id")["cluster"]
    assert {frozenset(group.index) for _, group in labels.groupby(labels)} == {
        frozenset(f"n{node}" for node in side) for side in (range(6), range(6, 12))
    }
    assert_array_equal(ss.as_operator(networkx.DiGraph([(7, 3, {"weight": 2})])).sum(1), [2, 0])

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import streamsvd as ss
from streamsvd.inference import SpectralEmbedding
from streamsvd.inference.graphs.embedding import diffusion


def planted(n_rows=240, n_cols=240, seed=0):
    """Four blocks, in which node i has the block i % 4."""
    same = np.arange(n_rows)[:, None] % 4 == np.arange(n_cols) % 4
    edges = np.random.default_rng(seed).random(same.shape) < np.where(same, 0.2, 0.01)
    return sp.csr_array(edges.astype(np.float32))


def fit(matrix, k=4, **options):
    return SpectralEmbedding(k, method="diffusion", random_state=0, **options).fit(matrix)


def share_beside_their_block(points, others):
    distances = cdist(points, others)
    return np.mean(np.argsort(distances, axis=1)[:, 1] % 4 == np.arange(len(points)) % 4)


def test_features_follow_the_dense_recipe(monkeypatch):
    monkeypatch.setattr(diffusion, "_LEAST_GAIN", -1)  # so that the basis converges
    dense = (planted() + planted().T).toarray().astype(float)
    degrees = dense.sum(1)
    scale = (degrees + degrees.mean() / 4) ** -0.5
    values, vectors = np.linalg.eigh(scale[:, None] * dense * scale)

    def unit(rows):
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    walk = dense / degrees[:, None]
    lazy_walks = np.linalg.matrix_power(np.eye(240) + walk, 1 + int(0.7 / (1 - values[-4])))
    smooth = unit(lazy_walks @ walk @ unit(vectors[:, -4:]))
    left, s, _ = np.linalg.svd(smooth - smooth.mean(0) / 2, full_matrices=False)
    expected = unit(left * s / np.sqrt(s**2 + 1.5 * np.median(s**2)))

    found = fit(sp.csr_array(dense))
    assert_allclose(found.embedding_ @ found.embedding_.T, expected @ expected.T, atol=1e-3)
    assert_allclose(found.eigenvalues_, values[:-5:-1], rtol=1e-5)


@pytest.mark.parametrize("bipartite", [False, True])
def test_the_last_of_many_features_is_the_degree_on_each_side(bipartite):
    matrix = 1e6 * (planted(80, 240) if bipartite else planted() + planted().T)
    found = fit(matrix, 16)
    for points, axis in (found.sender_embedding_, 1), (found.receiver_embedding_, 0):
        degrees = matrix.sum(axis)
        logs = np.log(degrees[degrees > 0])
        slopes = np.tan(np.arcsin(points[degrees > 0, -1]))
        assert_allclose(slopes, np.tanh(0.15 * (logs - logs.mean())), atol=1e-5)


def test_direction_and_the_unit_of_weight_change_nothing():
    matrix = planted()
    directed = fit(matrix)
    assert directed.receiver_embedding_ is directed.sender_embedding_
    for factor in np.float32([1, 1e24, 1e-24]):
        found = fit((matrix + matrix.T) * factor)
        assert_allclose(found.embedding_, directed.embedding_, atol=1e-3)


def test_weights_alone_can_hold_the_blocks():
    matrix = sp.csr_array(1 + 50 * planted().toarray())
    assert share_beside_their_block(*[fit(matrix).embedding_] * 2) == 1


def test_both_sides_of_a_bipartite_graph_share_one_space():
    found = fit(planted(160, 240))
    assert share_beside_their_block(found.sender_embedding_, found.receiver_embedding_) == 1
    table = found.neighbours([0, 1], 5, among="columns")
    assert (table["id"] == table["neighbour"] % 4).all() and len(table) == 10


def test_small_components_stay_together_and_lone_nodes_are_zero():
    triangle, lone = 1 - np.eye(3, dtype=np.float32), np.zeros((2, 2), np.float32)
    found = fit(sp.block_diag([planted(), triangle, triangle, lone], "csr"), 8)
    assert_allclose(np.linalg.norm(found.embedding_, axis=1), [1] * 246 + [0, 0], atol=1e-5)
    table = found.neighbours([240, 247, 243], 2)
    assert table.groupby("id")["neighbour"].agg(set).to_dict() == {240: {241, 242}, 243: {244, 245}}


@pytest.mark.parametrize("k", [None, 1, 2, 6])
@pytest.mark.parametrize("shape", ["star", "clique", "pairs"])
def test_degenerate_graphs_have_unit_features(shape, k):
    star = np.zeros((6, 6))
    star[0, 1:] = 1
    dense = {"star": star, "clique": 1 - np.eye(6), "pairs": np.eye(6)[::-1]}[shape]
    assert_allclose(np.linalg.norm(fit(sp.csr_array(dense), k).embedding_, axis=1), 1)


def test_spilled_and_distributed_features_agree(cramped, client):
    matrix = planted() + planted().T
    wide, narrow = fit(matrix, 40), fit(matrix)
    assert share_beside_their_block(wide.embedding_, wide.embedding_) > 0.99
    with cramped(60_000):
        spilled = fit(matrix, 40)
        assert not isinstance(spilled.embedding_, np.ndarray)
        table = spilled.neighbours([3, 200], 4)
    assert_allclose(table, wide.neighbours([3, 200], 4), atol=1e-3)
    with client.as_current():
        assert_allclose(fit(matrix).embedding_, narrow.embedding_, atol=1e-3)


@pytest.mark.parametrize("method", ["adjacency", "diffusion"])
def test_neighbours_are_the_nearest_points_by_id(method):
    ids = np.array([f"n{number}" for number in range(240)])
    A = ss.as_operator(planted() + planted().T).with_ids(ids, ids)
    found = SpectralEmbedding(4, method=method, random_state=0).fit(A)
    table, distances = found.neighbours(["n9", "n2"], 6), cdist(*[found.embedding_] * 2)[[9, 2]]
    assert list(table) == ["id", "rank", "neighbour", "distance"]
    assert table["neighbour"].tolist() == ids[np.argsort(distances)[:, 1:7]].ravel().tolist()
    assert_allclose(table["distance"], np.sort(distances)[:, 1:7].ravel(), rtol=1e-6)
    assert len(found.neighbours("n0", 1000)) == 239


@pytest.mark.parametrize("options", [{"k": "auto"}, {"scaled": True}, {"max_passes": 9}], ids=str)
def test_options_of_a_solve_are_refused(options):
    with pytest.raises(ss.InputError, match="diffusion"):
        fit(planted(), **options)


def test_negative_weights_and_covariances_are_refused():
    with pytest.raises(ss.InputError, match="below zero"):
        fit(-planted())
    with pytest.raises(ss.InputError, match="no covariances"):
        fit(planted()).covariance([0])


def test_the_map_keeps_blocks_apart_and_names_nodes():
    ax = fit(planted(80, 80)).plot([5], labels=np.arange(80) % 4)
    drawn = ax.collections[0]
    nearest = np.argsort(cdist(drawn.get_offsets(), drawn.get_offsets()))[:, 1]
    assert (drawn.get_facecolors()[nearest] == drawn.get_facecolors()).all(axis=1).mean() > 0.9
    assert [text.get_text() for text in ax.texts] == ["5"]

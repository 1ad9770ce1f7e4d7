import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.linalg import orthogonal_procrustes
from scipy.stats import chi2
from sklearn.base import clone

import streamsvd as ss
from streamsvd.inference import SpectralEmbedding


def chances(n_rows, n_cols):
    return np.where(np.arange(n_rows)[:, None] % 2 == np.arange(n_cols) % 2, 0.16, 0.04)


def draw(shape, seed, weighted=False):
    rng = np.random.default_rng(seed)
    dense = (rng.random(shape) < chances(*shape)) * (rng.uniform(1, 3, shape) if weighted else 1.0)
    return sp.csr_array(np.triu(dense) + np.triu(dense, 1).T if shape[0] == shape[1] else dense)


def share_that_agrees(one, other, side="rows"):
    points = [found.to_frame(side).to_numpy()[:, 1:] for found in (one, other)]
    turn = orthogonal_procrustes(points[1], points[0])[0]
    gaps = points[0] - points[1] @ turn
    summed = one.covariance(side=side) + turn.T @ other.covariance(side=side) @ turn
    inverses = np.linalg.pinv(summed, hermitian=True)
    return np.einsum("ia,iab,ib->i", gaps, inverses, gaps) <= chi2.ppf(0.95, 2)


@pytest.mark.parametrize(
    ("shape", "weighted", "options"),
    [((400, 400), False, {"method": "regularized"}), ((500, 400), True, {"scaled": True})],
)
def test_independent_graphs_agree_within_their_ellipses(shape, weighted, options):
    fits = [
        SpectralEmbedding(plugin="refits", random_state=seed, **options).fit(
            draw(shape, seed, weighted)
        )
        for seed in (0, 1)
    ]
    for side in "rows", "columns":
        assert 0.92 < share_that_agrees(*fits, side).mean() < 0.99


def test_split_halves_of_a_real_graph_agree_in_each_band_of_degree(data_dir):
    matrix = ss.read_edgelist(data_dir / "polblogs" / "edges.txt").to_scipy()
    edges = sp.triu(matrix + matrix.T, 1).astype(bool).astype(np.float32)

    def split(seed):
        first = edges.copy()
        first.data[np.random.default_rng(seed).random(edges.nnz) < 0.5] = 0
        halves = [sp.csr_array((half + half.T).toarray()) for half in (first, edges - first)]
        return share_that_agrees(*(SpectralEmbedding(random_state=0).fit(half) for half in halves))

    agrees = np.mean([split(seed) for seed in range(3)], axis=0)
    bands = np.digitize((edges + edges.T).sum(axis=1), [6, 16, 51])
    shares = np.bincount(bands, agrees) / np.bincount(bands)
    assert shares.min() > 0.9 and shares[1:].max() < 0.99


@pytest.mark.parametrize("degree", [150, 300], ids=["no gap", "a gap of its own"])
def test_the_neighbours_of_a_dominant_hub_agree_between_split_halves(degree):
    rng = np.random.default_rng(0)
    upper = np.triu(rng.random((1200, 1200)) < 0.004, 1)
    upper[0, 1 : degree + 1] = True  # its star gives both vectors
    first = upper & (rng.random(upper.shape) < 0.5)
    halves = [sp.csr_array(half | half.T, dtype=float) for half in (first, upper & ~first)]
    agrees = share_that_agrees(*(SpectralEmbedding(random_state=0).fit(half) for half in halves))
    assert agrees[1 : degree + 1].mean() > 0.9


def test_refits_are_the_default_without_a_gap_wherever_they_run(cramped):
    matrix = draw((140, 140), 0)

    def fit(**options):
        return SpectralEmbedding(1, random_state=0, **options).fit(matrix)

    expected = fit(plugin="refits").covariance()
    with cramped():
        assert_allclose(fit().covariance(), expected, rtol=0.02)


def test_a_pickle_holds_no_graph_and_makes_no_refits():
    matrix = draw((400, 400), 0)
    found = SpectralEmbedding(random_state=0).fit(matrix)
    early = pickle.dumps(found)
    assert len(early) < matrix.data.nbytes / 4
    with pytest.warns(UserWarning, match="before its refits were made"):
        rough = pickle.loads(early).covariance()
    assert_allclose(rough, clone(found).set_params(plugin="pooled").fit(matrix).covariance())

    expected = found.covariance()
    assert_allclose(pickle.loads(pickle.dumps(found)).covariance(), expected)


@pytest.mark.parametrize("options", [{"plugin": "refits"}, {"method": "regularized"}], ids=str)
def test_no_formula_stands_in_for_refits_that_are_needed(options):
    found = SpectralEmbedding(**options).fit(draw((140, 140), 0))
    with pytest.raises(ss.InputError, match="before saving or pickling"):
        pickle.loads(pickle.dumps(found)).covariance()


def blocks(n, k, within, between):
    labels = np.arange(n) % k
    return np.where(labels[:, None] == labels, within, between)


def coins(rng, means):
    return (rng.random(means.shape) < means).astype(float)


def uneven_noise(rng, means):
    sizes = np.where(means > 0, 3, 0.5) * np.where(np.arange(len(means)) < 40, 2, 1)[:, None]
    return means + sizes * rng.normal(size=means.shape)


def with_hubs(most):
    activity = np.minimum(np.random.default_rng(1).pareto(2, 800) + 1, most) / 2
    return blocks(800, 2, 0.02, 0.005) * np.outer(activity, activity)


MODELS = {
    "few edges to each block": (5, blocks(1500, 5, 0.08, 0.005), coins),
    "many blocks": (10, blocks(1500, 10, 0.32, 0.08 / 9), coins),
    "small and dense": (10, blocks(600, 10, 0.8, 0.2 / 9), coins),
    "nearly cliques": (10, blocks(500, 10, 0.96, 0.24 / 9), coins),
    "sparse with hubs": (2, with_hubs(15), coins),
    "a star in place of the second vector": (2, with_hubs(50), coins),
    "skewed weights": (3, blocks(300, 3, 2.0, 1.0), np.random.Generator.exponential),
    "signed weights": (4, blocks(400, 4, 20.0, -3.0), uneven_noise),
}


@pytest.mark.parametrize("name", MODELS)
def test_default_regions_hold_the_truth(name):
    k, means, sample = MODELS[name]
    upper = np.triu(sample(np.random.default_rng(0), means), 1)
    found = SpectralEmbedding(k, random_state=0).fit(sp.csr_array(upper + upper.T))
    truth = np.linalg.svd(means[:, :k], full_matrices=False)[0]  # a column of each block
    gaps = found.embedding_ - truth @ orthogonal_procrustes(truth, found.embedding_)[0]
    distances = np.einsum("ia,iab,ib->i", gaps, np.linalg.inv(found.covariance()), gaps)
    limit = chi2.ppf(0.95, k)
    assert np.mean(distances < limit) > 0.91
    # Regions need not be this wide: with axes two thirds as long they would fall short.
    assert np.mean(distances < limit * (2 / 3) ** 2) < 0.95


def test_a_node_that_happens_to_have_no_edges_is_not_placed_with_certainty():
    dense = draw((400, 400), 0).toarray()
    dense[0], dense[:, 0] = 0, 0
    variances = np.linalg.eigvalsh(SpectralEmbedding(random_state=0).fit(dense).covariance())
    assert (variances[0] > np.median(variances, axis=0) / 2).all()


@pytest.mark.parametrize("plugin", ["refits", "pooled"])
def test_a_matrix_without_noise_has_covariances_of_zero(plugin):
    found = SpectralEmbedding(1, plugin=plugin, random_state=0).fit(np.ones((16, 16)))
    assert_allclose(found.covariance(), 0, atol=1e-12)


@pytest.mark.parametrize("plugin", ["refits", "pooled"])
def test_the_zeros_of_a_dense_matrix_are_not_edges(plugin):
    matrix = draw((140, 140), 0, weighted=True)
    model = SpectralEmbedding(1, plugin=plugin, random_state=0)
    expected = model.fit(matrix).covariance()
    assert_allclose(model.fit(matrix.toarray()).covariance(), expected, rtol=0.02)


def test_a_few_far_nodes_do_not_squeeze_the_rest_into_a_speck():
    path = sp.eye_array(60, k=1).tolil()
    path[:6, :6] = np.triu(np.ones((6, 6)), 1)
    ax = SpectralEmbedding(random_state=0).fit(sp.csr_array(path + path.T)).plot()
    assert ax.get_xscale() == "symlog" and not ax.patches

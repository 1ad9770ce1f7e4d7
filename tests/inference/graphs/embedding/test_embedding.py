import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.linalg import orthogonal_procrustes
from scipy.stats import chi2
from sklearn.utils.estimator_checks import check_estimator

import streamsvd as ss
from streamsvd.inference import (
    SpectralClustering,
    SpectralEmbedding,
    advise_power,
    plot_convergence,
    plot_spectrum,
)


def draw(n=300, within=0.8, between=0.3, directed=False, seed=0):
    blocks = np.arange(n) * 2 // n
    p = np.where(blocks[:, None] == blocks, within, between)
    edges = np.random.default_rng(seed).random((n, n)) < p
    if not directed:
        edges = np.triu(edges) | np.triu(edges).T
    return sp.csr_array(edges.astype(float))


def fit(matrix, k=2, **options):
    return SpectralEmbedding(k, random_state=0, **options).fit(matrix)


@pytest.mark.parametrize("plugin", ["general", "graph"])
@pytest.mark.parametrize(
    "design", [{}, {"within": 0.3, "between": 0.8}, {"directed": True}], ids=str
)
def test_covariances_equal_the_dense_formula(plugin, design):
    matrix = draw(**design)
    found = fit(matrix, plugin=plugin, tol=1e-9)
    U, V, values = found.sender_embedding_, found.receiver_embedding_, found.eigenvalues_
    left, s, right = np.linalg.svd(matrix.toarray())
    p = U * values @ V.T
    assert_allclose(p, left[:, :2] * s[:2] @ right[:2], atol=1e-7)

    variances = p * (1 - p) if plugin == "graph" else (matrix - p) ** 2
    for side, weights, B in (("senders", variances, V), ("receivers", variances.T, U)):
        expected = np.einsum("ij,ja,jb->iab", weights, B / values, B / values)
        assert_allclose(found.covariance(side=side), expected, atol=1e-14)
        assert_allclose(found.covariance([7, 3, 7], side), expected[[7, 3, 7]], atol=1e-14)


@pytest.mark.parametrize("plugin", ["general", "graph"])
def test_ellipses_cover_the_true_points(plugin):
    truth, shares = np.column_stack([np.ones(1000), np.repeat([1, -1], 500)]) / 1000**0.5, []
    for seed in range(4):
        found = fit(draw(1000, seed=seed), plugin=plugin)
        aligned = truth @ orthogonal_procrustes(truth, found.embedding_)[0]
        shapes = found.ellipses(range(1000))
        offsets = (aligned - shapes[["x", "y"]]).to_numpy() @ [1, 1j]
        turned = offsets * np.exp(-1j * np.radians(shapes["angle"].to_numpy()))
        radii = np.hypot(turned.real / shapes["width"], turned.imag / shapes["height"])
        shares.append(np.mean(radii <= 0.5))
    assert 0.93 < np.mean(shares) < 0.96
    area = np.sqrt(np.linalg.det(found.covariance([0])[0])) * chi2.ppf(0.95, 2)
    assert_allclose(shapes["width"][0] * shapes["height"][0] / 4, area)


def test_scaling_carries_over_to_covariances_at_any_size_of_weights():
    matrix = draw().astype(np.float32)
    plain, scaled = fit(matrix), fit(matrix * np.float32(1e24), scaled=True)
    roots = np.sqrt(scaled.eigenvalues_.astype(float))
    assert_allclose(scaled.embedding_ / roots, plain.embedding_, atol=1e-5)
    assert_allclose(scaled.covariance() / np.outer(roots, roots), plain.covariance(), atol=1e-8)


def test_the_laplacian_of_a_directed_graph_scales_by_out_and_in_degrees():
    dense = draw(directed=True).toarray()
    out, into = ((d + 0.5 * d.mean()) ** -0.5 for d in (dense.sum(1), dense.sum(0)))
    found = fit(sp.csr_array(dense), method="regularized", regularization=0.5)
    expected = np.linalg.svd(out[:, None] * dense * into, compute_uv=False)
    assert_allclose(found.eigenvalues_, expected[:2], rtol=1e-6)
    with pytest.raises(ss.InputError, match="not for a Laplacian"):
        found.set_params(plugin="general").covariance([0])


def test_hubs_and_isolated_nodes_get_proper_covariances():
    dense = draw(within=0.5, between=0.1).toarray()
    dense[:20], dense[:, :20], dense[-1], dense[:, -1] = 1, 1, 0, 0
    with pytest.warns(UserWarning, match="given the general plug-in"):
        covariances = fit(sp.csr_array(dense), plugin="graph").covariance()
    assert np.linalg.eigvalsh(covariances).min() > -1e-18


def test_broken_assumptions_are_reported():
    with pytest.warns(ss.ConvergenceWarning, match="raise `power`"):
        fit(draw(), solver=ss.RsRSVD(power=1)).covariance([0])
    with pytest.warns(UserWarning, match="Eigenvalue 3 is too near the noise"):
        fit(draw(), 3, plugin="general").covariance([0])
    with pytest.raises(ss.InputError, match="entries of 0 and 1"):
        fit(2 * draw(), plugin="graph").covariance([0])
    loops = np.zeros(300)
    loops[:9] = 2, *[0.5] * 8  # they add up as their squares do, like zeros and ones
    edges = draw().toarray() * (1 - np.eye(300))
    with pytest.raises(ss.InputError, match="entries of 0 and 1"):
        fit(sp.csr_array(edges + np.diag(loops)), plugin="graph").covariance([0])
    with pytest.raises(ss.InputError, match="such as 300"):
        fit(draw()).covariance([1, 300])
    for level in (95, "high"):
        with pytest.raises(ss.InputError, match="between 0 and 1"):
            fit(draw()).ellipses([1], level=level)


def test_spilled_distributed_and_pickled_results_agree(cramped, client):
    def by_each_plugin(found):
        plugins = ("general", "graph", "pooled")
        return [found.set_params(plugin=name).covariance(side="receivers") for name in plugins]

    matrix = draw(directed=True)
    expected = by_each_plugin(fit(matrix))
    with cramped(20_000):
        spilled = fit(matrix)
        assert_allclose(by_each_plugin(spilled), expected, atol=1e-7)
    assert_allclose(by_each_plugin(pickle.loads(pickle.dumps(spilled))), expected, atol=1e-7)
    assert_allclose(
        pickle.loads(pickle.dumps(fit(matrix))).covariance(side="receivers"),
        fit(matrix).covariance(side="receivers"),
    )
    with client.as_current():
        assert_allclose(by_each_plugin(fit(matrix)), expected, atol=1e-7)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [SpectralClustering(2, n_init=2, bipartite=True), SpectralEmbedding(1, bipartite=True)],
)
def test_scikit_learn_checks(estimator):
    exceptions = {"check_clustering": "it clusters points, and this takes an adjacency matrix"}
    results = check_estimator(estimator, expected_failed_checks=exceptions)
    assert sum(result["status"] == "passed" for result in results) > 35


def test_advice_on_the_power_follows_the_thresholds():
    assert advise_power(10_000, mean_degree=100) == (3, 3, 4, 0.5)
    assert advise_power(1000, mean_degree=100)[:3] == (2, 3, 4)
    assert advise_power(10_000, values=(-10, 1))[:3] == (3, 3, 4)
    assert advise_power(10_000, mean_degree=100, rectangular=True)[:3] == (1, 1, 2)
    with pytest.raises(ss.InputError, match="No power separates"):
        advise_power(100, values=(1, -1))


def test_plots_draw_what_was_fitted():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    matrix = draw()
    lines = {line.get_label(): line.get_ydata() for line in plot_spectrum(matrix).lines}
    assert len(lines["kept"]) == 2 and lines["kept"][1] > lines["noise edge"][1]
    result = ss.eigh(matrix, 2, rng=0)
    assert plot_convergence(result).lines[0].get_xdata()[-1] == result.n_passes
    clusters = SpectralClustering(2, random_state=0).fit(matrix)
    assert clusters.plot_blocks().images[0].get_array()[0, 0] > 1
    ax = fit(matrix).plot([0, 1, 2], labels=clusters.labels_)
    assert (len(ax.patches), len(ax.collections[0].get_offsets())) == (3, 300)
    pyplot.close("all")


def test_a_plot_matches_a_series_of_labels_by_id():
    edges = pd.DataFrame(ss.datasets.BlockModel(100, 2000, 2, tail=None).edges() + 1000)
    A = ss.read_edgelist(edges, source=0, target=1)
    found = SpectralEmbedding(2, random_state=0).fit(A)
    labels = pd.Series(np.where(A.row_ids % 3, "a", "b"), A.row_ids).iloc[5:]

    by_id = found.plot([1003], labels=labels.sample(frac=1, random_state=0))
    in_order = found.plot(labels=labels.reindex(A.row_ids).to_numpy())
    assert_allclose(*(ax.collections[0].get_facecolors() for ax in (by_id, in_order)))
    assert [text.get_text() for text in by_id.texts] == ["1003"]
    with pytest.raises(ss.InputError, match="none of the graph's ids"):
        found.plot(labels=labels.rename(str))

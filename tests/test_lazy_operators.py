"""Every estimator gives the same answer on a lazy operator as on its stored copy."""

from contextlib import nullcontext
from functools import cache

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import streamsvd as ss
from streamsvd.causal import GaussianCopula, LocalPCE, RLearner
from streamsvd.inference import (
    PCA,
    MatrixCompletion,
    Recommender,
    SpectralClustering,
    SpectralEmbedding,
    TruncatedSVD,
    connected_components,
)


@cache
def ratings():
    rng = np.random.default_rng(0)
    full = 3 + rng.normal(size=(900, 2)) @ rng.normal(size=(2, 700))
    return (full + 0.3 * rng.normal(size=full.shape)) * (rng.random(full.shape) < 0.15)


@cache
def graph():
    rng, blocks = np.random.default_rng(0), np.arange(700) % 3
    upper = np.triu(rng.random((700, 700)) < np.where(blocks[:, None] == blocks, 0.2, 0.02), 1)
    return sp.csr_array((upper + upper.T).astype(float))


def lazy_matrix(kind):
    R, rng = ss.as_operator(sp.csr_array(ratings())), np.random.default_rng(1)
    if kind == "selected":
        return R.select(columns=rng.random(700) < 0.4)
    if kind == "reordered":
        return (2 * R)[rng.permutation(900)[:600]]
    if kind == "stacked":
        return ss.hstack([ss.vstack([R[500:], R[:100]]), ratings()[:500, :9] + 1]).without_ids()
    gappy = np.where(ratings() == 0, np.nan, ratings())
    return ss.vstack([gappy[:400], gappy[600:]])[:, ::2] / 2


def lazy_graph(kind):
    A, keep = ss.as_operator(graph()), np.arange(700) % 7 > 0
    if kind == "selected":
        return A.select(keep, keep)
    upper = ss.as_operator(sp.triu(graph()))
    return upper + upper.T if kind == "summed" else A @ A.T


def singular_values(A):
    return ss.svd(A.edit(np.nan_to_num), 2, rng=0).s


def components(A):
    pca = PCA(2, standardize=True, random_state=0)
    return np.hstack([pca.fit_transform(A).ravel(), pca.components_.ravel()])


def completed(A):
    model = MatrixCompletion(2, max_iter=4, tol=0.5, random_state=0).fit(A)
    best = model.recommend(A.row_ids[:20], n=3, by="rating")["column"].to_numpy(float)
    return np.hstack([model.predict(A.row_ids[:200], A.col_ids[:200]), best])


def reduced_and_ranked(A):
    scores = TruncatedSVD(2, random_state=0).fit_transform(A.edit(np.nan_to_num))
    model = Recommender(2, validation_fraction=0, random_state=0).fit(A)
    interest = model.row_factors_[:20] @ model.col_factors_.T
    return np.hstack([scores.ravel() / scores.std(), interest.ravel() / interest.std()])


def clusters(A):
    found = SpectralClustering(3, random_state=0).fit(A)
    return np.hstack([found.labels_, connected_components(A) == connected_components(A)[0]])


def embedded(A):
    found = SpectralEmbedding(3, plugin="general", random_state=0).fit(A)
    return np.hstack([found.embedding_.ravel(), found.covariance().ravel()])


@pytest.fixture(params=["memory", "spilled", "workers"])
def where(request, cramped):
    if request.param == "workers":
        return request.getfixturevalue("client").as_current
    return (lambda: cramped(1_500_000)) if request.param == "spilled" else nullcontext


@pytest.fixture(scope="module")
def of_stored_copy(tmp_path_factory):
    @cache
    def answer(estimate, lazy, kind):
        lazy(kind).to_zarr(path := tmp_path_factory.mktemp("stored") / "copy")
        return estimate(ss.open(path))

    return answer


def assert_same(estimate, lazy, kind, where, of_stored_copy):
    expected, A = of_stored_copy(estimate, lazy, kind), lazy(kind)
    with where():
        assert_allclose(estimate(A), expected, rtol=2e-3, atol=2e-3 * np.abs(expected).mean())


@pytest.mark.parametrize("kind", ["selected", "reordered", "stacked", "dense"])
@pytest.mark.parametrize("estimate", [singular_values, components, completed])
def test_matrix_estimators(estimate, kind, where, of_stored_copy):
    assert_same(estimate, lazy_matrix, kind, where, of_stored_copy)


def test_truncated_svd_and_recommender(where, of_stored_copy):
    assert_same(reduced_and_ranked, lazy_matrix, "reordered", where, of_stored_copy)


@pytest.mark.parametrize("kind", ["selected", "summed", "multiplied"])
@pytest.mark.parametrize("estimate", [clusters, embedded])
def test_graph_estimators(estimate, kind, where, of_stored_copy):
    assert_same(estimate, lazy_graph, kind, where, of_stored_copy)


def test_causal_estimators(where):
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=6000), rng.integers(2, size=6000)
    t = x + z + rng.normal(size=6000)
    frame = pd.DataFrame({"x": x, "z": z, "t": t, "y": t + x + rng.normal(size=6000)})
    table, kept = ss.read_table(frame), x > -1

    def estimates(rows):
        curve = RLearner(0.0, random_state=0).fit(
            rows, outcome="y", treatment="t", confounders=["x"]
        )
        roles = {"outcome": "y", "treatment": "z", "intermediate": "t", "covariates": ["x"]}
        local = LocalPCE(GaussianCopula(0.5)).fit(rows, strata=[(1, 0)], **roles)
        return [*curve.effect(t=1.0)["estimate"], *local.effects_["estimate"]]

    expected = estimates(pd.concat([frame[kept], frame[:500]]))
    with where():
        assert_allclose(estimates(ss.vstack([table[kept], table[:500]])), expected, rtol=1e-6)


@pytest.mark.parametrize("estimator", [PCA(2), MatrixCompletion(), SpectralClustering(2)])
def test_an_operator_without_entries_is_refused_before_any_pass(estimator):
    with pytest.raises(ss.InputError, match="only products"):
        estimator.fit(ss.as_operator(graph()).center())

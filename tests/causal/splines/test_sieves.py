import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.interpolate import BSpline

from streamsvd.causal import dose_basis
from streamsvd.causal.data.rows import Batch, Folds
from streamsvd.causal.rlearner.laws import expected_basis
from streamsvd.causal.splines.bases import Axis, Sieve
from streamsvd.causal.splines.regression import FoldSums
from streamsvd.causal.splines.sparse_rows import SparseRows, symmetric, unpacked


def random_rows(rng, n=300):
    return Batch.of({"a": rng.random(n), "b": rng.random(n), "c": rng.integers(3, size=n) * 1.0}, 0)


@pytest.mark.parametrize("seed", range(5))
def test_splines_equal_scipy_inside_and_beyond_the_knots(seed):
    rng = np.random.default_rng(seed)
    knots = np.sort(rng.normal(size=seed + 2))
    x = np.append(rng.normal(size=50), knots)
    expected = BSpline.design_matrix(x, np.pad(knots, 2, "edge"), 2, extrapolate=True)
    assert_allclose(dose_basis(x, knots), expected.toarray(), atol=1e-9)


@pytest.mark.parametrize("reduced", [False, True])
def test_a_coarse_sieve_is_a_product_of_the_fine_one(reduced):
    def sieve(knots):
        a, b, c = Axis("a", 2, knots, (0.25,)), Axis("b", 2, knots), Axis("c", 0, (0.0, 1.0, 2.0))
        return Sieve(((), (a,), (a, b), (b, c)), reduced)

    fine, coarse = sieve((0, 0.1, 0.3, 0.7, 0.9, 1)), sieve((0, 0.7, 1))
    rows = random_rows(np.random.default_rng(0))
    rows["a"][:20] = 0.25
    assert_allclose(fine(rows).dense() @ fine.refinement(coarse), coarse(rows).dense(), atol=1e-12)


@pytest.mark.parametrize(("entries", "width"), [(1, 1), (4, 8), (11, 13)])
def test_sparse_products_equal_dense_ones(entries, width):
    rng = np.random.default_rng(entries)
    index = np.sort(rng.permuted(np.tile(np.arange(20), (40, 1)), axis=1)[:, :entries]).T
    rows = SparseRows(np.ascontiguousarray(index, np.uint32), rng.normal(size=index.shape), 20)
    dense, groups = rows.dense(), rng.integers(3, size=40)
    matrices, square = rng.normal(size=(3, 20, width)), rng.normal(size=(20, 20))
    assert_allclose(rows.times(matrices, groups), np.einsum("ij,ijk->ik", dense, matrices[groups]))
    assert_allclose(rows.quadratic_forms(square), np.diag(dense @ square @ dense.T))
    gram = np.zeros((20, 20))
    rows.add_cross(rows, gram)
    assert_allclose(symmetric(gram), dense.T @ dense, atol=1e-12)


@pytest.mark.parametrize("entries", range(1, 8))
def test_packed_triangles_hold_each_groups_gram_matrix(entries):
    rng = np.random.default_rng(entries)
    index = np.sort(rng.random((9, 40)).argsort(axis=0)[:entries], axis=0).astype(np.uint32)
    rows, groups = SparseRows(index, rng.normal(size=index.shape), 9), rng.integers(2, size=40)
    rows.add_packed_gram(packed := np.zeros((2, 45)), groups)
    for group, own in enumerate(packed):
        dense = rows.dense()[groups == group]
        assert_allclose(unpacked(own, 9), dense.T @ dense, atol=1e-12)


def test_fold_statistics_equal_refitting_and_keep_the_sum_constraint():
    rows, folds = random_rows(np.random.default_rng(1)), Folds(4, seed=7)
    sieve = Sieve(((Axis("a", 2, (0, 0.5, 1)),), (Axis("c", 0, (0.0, 1.0, 2.0)),)))
    design, targets, fold_of = sieve(rows), Axis("b", 2, (0, 0.4, 1))(rows), folds(rows)
    sums = FoldSums.zeros(folds, sieve, targets.size)
    sums.add(design, targets, fold_of, None)
    predicted = design.times(sums.coefficients(sieve), fold_of)
    for own in (fold_of == fold for fold in range(4)):
        refit = np.linalg.lstsq(design.dense()[~own], targets.dense()[~own])[0]
        assert_allclose(predicted[own], design.dense()[own] @ refit, atol=1e-5)
    assert_allclose(predicted.sum(axis=1), 1, atol=1e-5)


def test_the_mean_of_the_basis_under_a_law():
    knots, law = np.linspace(0, 1, 7), stats.beta(0.65, 0.35)
    edges = np.linspace(0, 1, 20_001)
    exact = np.diff(law.cdf(edges)) @ dose_basis((edges[1:] + edges[:-1]) / 2, knots)
    assert_allclose(expected_basis(Axis("t", 2, tuple(knots)), law, 64)[0], exact[1:], atol=1e-4)

"""Each lazy operation: its accuracy, its ids, its cost and its refusals."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import streamsvd as ss
from streamsvd.panels.arrays import load
from streamsvd.runtime.scheduler import job


@pytest.mark.parametrize("make", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("shape", [(2000, 30), (40, 500)])
def test_centring_survives_large_means_in_float32(make, shape):
    M = (np.random.default_rng(0).normal(size=shape) + 1e4).astype(np.float32)
    centred = M.astype(float) - M.astype(float).mean(axis=0)
    result = ss.svd(ss.as_operator(make(M)).center(), k=3, tol=1e-5, rng=0)
    assert result.s.dtype == np.float32
    assert_allclose(result.s, np.linalg.svd(centred, compute_uv=False)[:3], rtol=1e-5)
    assert np.abs(result.U.sum(axis=0)).max() < 1e-4


@pytest.mark.parametrize("make", [np.asarray, sp.csr_array])
def test_symmetry_and_ids_are_kept_where_they_hold(make):
    rng = np.random.default_rng(0)
    M = rng.normal(size=(20, 20))
    A = ss.as_operator(make(M + M.T))
    assert A.is_symmetric()
    factors, mask = rng.random(20), np.arange(20) % 3 > 0
    kept = A.scale(factors, factors).map(np.sin).add_diagonal(1).add_low_rank(factors, factors)
    assert kept.select(mask, mask).symmetric
    assert_array_equal(kept.select(mask, [5, 2]).T.row_ids, [5, 2])
    assert_array_equal(kept.select(mask).row_ids, np.flatnonzero(mask))
    for lost in A.scale(factors), A.center(), A.select(mask, np.roll(mask, 1) & mask):
        assert not lost.is_symmetric()


def test_dense_gram_reads_once_and_nan_is_not_an_entry():
    M = np.arange(12.0).reshape(4, 3)
    with job("test") as running:
        ss.as_operator(M).center(means=np.ones(3)).scale(2.0).gram_operator() @ np.ones(3)
        assert running.passes == 1
    M[2, 1] = np.nan
    A = ss.as_operator(M)
    assert_array_equal(load(A.row_sums(0)), [3, 3, 2, 3])
    assert_array_equal(load(A.T.row_sums()), np.nansum(M, axis=0))
    assert_allclose(load(A.center().T.row_sums()), 0, atol=1e-12)
    with pytest.raises(ss.InputError, match="NaN at row 2, column 1"):
        A @ np.ones(3)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda A: A.map(np.exp), "keeps zero at zero"),
        (lambda A: A.scale(-1).map(np.sqrt) @ np.ones(3), "turns the entry -1.0 into nan"),
        (lambda A: A.scale([1, 2]), "have 4 items"),
        (lambda A: A.scale([1, np.inf, 1, 1]), "infinity at position 1"),
        (lambda A: A.select([0, 0]), "given twice"),
        (lambda A: A.select([4]), "out of range"),
        (lambda A: A.select([True]), "1 items for 4 rows"),
        (lambda A: A.select(np.zeros(4, bool)), "leaves no rows"),
        (lambda A: A.select(["a"]), "select by id"),
        (lambda A: A.add_diagonal(1), "square"),
        (lambda A: A.add_low_rank(np.ones((4, 2)), np.ones(3)), "2 columns"),
    ],
)
def test_bad_arguments_are_refused(step, message):
    with pytest.raises(ss.InputError, match=message):
        step(ss.as_operator(sp.csr_array(np.ones((4, 3)))))


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_sums_and_counts(form):
    M = np.random.default_rng(0).poisson(0.5, (40, 7)).astype(float)
    A = ss.as_operator(form(M)).map(np.log1p)
    for axis in (None, 0, 1):
        assert_allclose(A.sum(axis), np.log1p(M).sum(axis))
    assert (A.nnz, A.report) == (form(M).size, {})

"""Boosted trees, against a plain version that tries every cut on the rows themselves."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from streamsvd.causal.data import boosting
from streamsvd.causal.data.boosting import Binned, boost


def plain_tree(values, cuts, residuals, regressor):
    """One tree's value in each row."""
    prior = boosting._PRIOR_ROWS * np.mean(regressor**2)

    def sums(nodes):
        return np.bincount(nodes, residuals * regressor), np.bincount(nodes, regressor**2) + prior

    def gain(nodes):
        scores, weights = sums(nodes)
        return np.sum(scores**2 / weights)

    nodes = np.zeros(len(residuals), int)
    for _ in range(boosting._DEPTH):
        splits = [row > cut for row, own in zip(values, cuts, strict=True) for cut in own]
        nodes = max((2 * nodes + above for above in splits), key=gain)
    return boosting._RATE * np.divide(*sums(nodes))[nodes]


@pytest.mark.parametrize("seed", range(3))
def test_trees_are_those_of_an_exhaustive_search(seed, monkeypatch):
    monkeypatch.setattr(boosting, "_TREES", 3)
    rng = np.random.default_rng(seed)
    values = np.array([rng.normal(size=700), rng.integers(2, size=700), rng.poisson(3, 700)])
    regressors = [np.ones(700), rng.normal(size=700)]
    target = values[0] ** 2 + regressors[1] * values[1] * values[2] + rng.normal(size=700)
    binned, slopes = Binned.of(values), np.zeros((2, 700))
    beside = np.array([1e6 * values[0], values[2]])
    for _ in range(3):
        left = target - np.sum(slopes * regressors, axis=0)
        shared = np.linalg.lstsq(beside.T, left)[0] @ beside
        for slope, regressor in zip(slopes, regressors, strict=True):
            residuals = target - shared - np.sum(slopes * regressors, axis=0)
            slope += plain_tree(values, binned.cuts, residuals, regressor)
    found = boost(binned, target, regressors, beside)
    assert_allclose([trees(values) for trees in found], slopes, atol=1e-8)


def test_no_rows_predict_nothing():
    values = np.arange(20.0)[None]
    none = np.empty((1, 0))
    (trees,) = boost(Binned.of(values).where(values[0] < 0), none[0], none, none)
    assert not trees(values).any()

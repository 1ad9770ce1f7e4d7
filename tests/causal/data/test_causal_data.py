from functools import reduce
from operator import add

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import block_diag

import streamsvd as ss
from streamsvd.causal import RLearner
from streamsvd.causal.data.features import (
    Scatter,
    Standardized,
    block_diagonal,
    encode,
    features_of,
)
from streamsvd.causal.data.rows import Batch


def random_rows(rng, n=300):
    return Batch.of({"a": rng.random(n), "b": rng.random(n), "c": rng.integers(3, size=n) * 1.0}, 0)


def test_scatter_adds_up_across_blocks_with_different_levels():
    rows = random_rows(np.random.default_rng(2))
    rows["a"][:] += 1e8
    parts = [Scatter.of(part, features_of("abc", {"c": key})) for key, part in rows.grouped(["c"])]
    features = features_of("abc", {"c": (0.0, 1.0, 2.0)})
    total = (parts[0] + parts[1] + parts[2]).over(features)
    assert_allclose(total.products / 299, np.cov(encode(rows, features)), atol=1e-8)


@pytest.mark.parametrize(("least", "rate"), [(0, 0), (1, 0), (40, 0.01), (40, 0.5), (900, 0)])
def test_thinning_block_by_block_keeps_the_same_rows(least, rate):
    rows = random_rows(np.random.default_rng(3))
    keys = rows.uniforms(7)
    expected = np.sort(np.argsort(keys)[: max(least, np.sum(keys < rate))])
    pieces = Batch.join([tile.thinned(7, least, rate) for tile in rows.tiles(70)])
    assert_array_equal(pieces.thinned(7, least, rate).index, expected)
    assert not np.shares_memory(rows.thinned(7, least, rate, copy=True)["a"], rows["a"])


def test_block_diagonal_equals_scipy():
    rng = np.random.default_rng(4)
    blocks = [rng.normal(size=shape) for shape in [(2, 3), (0, 0), (1, 1), (4, 2)]]
    assert_array_equal(block_diagonal(blocks), block_diag(*blocks))


def test_a_stray_word_in_the_outcome_is_pointed_out():
    rows = pd.DataFrame({"t": np.arange(50.0), "y": ["1.5"] * 20 + [None, "see note"] + ["2"] * 28})
    with pytest.raises(ss.InputError, match="must be numeric\\. Row 22 holds 'see note'"):
        RLearner(0.0).fit(rows, outcome="y", treatment="t")


def test_what_a_search_starts_from_does_not_depend_on_the_blocks():
    rows = Batch.of({"a": np.random.default_rng(0).normal(3, 7, 3000)}, 0)
    scatters = [
        reduce(add, (Scatter.of(tile, [("a", None)]) for tile in rows.tiles(height)))
        for height in (7, 70, 700, 3000)
    ]
    assert len({scatter.products.item() for scatter in scatters}) > 1
    assert len({Standardized.of(scatter)(rows).tobytes() for scatter in scatters}) == 1

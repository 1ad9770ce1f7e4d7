"""Panels that are held whole for a product."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

import streamsvd as ss
from streamsvd.operators import sparse
from streamsvd.runtime.memory import pool


@pytest.mark.parametrize("offset", [0, 4])
def test_an_operand_is_copied_only_if_its_rows_straddle_cache_lines(monkeypatch, offset):
    X = pool.empty((20_001 * 16,), np.float32)[offset:][: 20_000 * 16].reshape(-1, 16)
    X[...] = np.random.default_rng(0).normal(size=X.shape)
    seen, add = [], sparse.add_tiles_product
    monkeypatch.setattr(sparse, "add_tiles_product", lambda *a: seen.append(a[2]) or add(*a))
    assert_array_equal(ss.as_operator(sp.eye_array(20_000, dtype=np.float32)) @ X, X)
    assert seen[0].ctypes.data % 64 == 0
    assert np.shares_memory(seen[0], X) == (offset == 0)

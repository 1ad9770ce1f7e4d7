"""Matrices near the limit of float32 give an answer or a clear error, and no warning from NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import streamsvd as ss

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_squares_that_overflow_in_several_tasks_only_change_the_method(cramped):
    matrix = np.random.default_rng(0).normal(size=(300, 225))
    matrix[:, :3] *= 3
    exact = 3e18 * np.linalg.svd(matrix, compute_uv=False)[:3]
    with cramped(60_000):
        assert_allclose(ss.svd((3e18 * matrix).astype(np.float32), 3, rng=0).s, exact, rtol=1e-4)


def test_a_value_beyond_the_dtype_is_refused():
    with pytest.raises(ss.InputError, match="too large for its dtype"):
        ss.svd(np.full((400, 4), 1e37, np.float32), 1, rng=0)

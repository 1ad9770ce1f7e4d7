"""Matrices near the limit of float32 give a clear error, and no warning from NumPy."""

import numpy as np
import pytest

import streamsvd as ss

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_sums_that_overflow_both_ways_in_several_tasks_are_refused(cramped):
    matrix = (3e38 / 32 * np.random.default_rng(0).normal(size=(300, 225))).astype(np.float32)
    with cramped(60_000), pytest.raises(ss.InputError, match="too large for its dtype"):
        ss.svd(matrix, 3, solver=ss.RsRSVD(n_sketches=2), rng=0)


def test_a_value_beyond_the_dtype_is_refused():
    with pytest.raises(ss.InputError, match="too large for its dtype"):
        ss.svd(np.full((400, 4), 1e37, np.float32), 1, rng=0)

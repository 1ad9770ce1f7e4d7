from contextlib import nullcontext

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from streamsvd import as_operator
from streamsvd.inference.lowrank.moments import residual_moments, unpack
from streamsvd.panels.arrays import as_panel, load


@pytest.mark.parametrize(
    ("rank", "k", "shared", "spills"),
    [(1, 1, True, False), (6, 3, False, True), (9, 9, True, True)],
)
def test_moments_equal_the_dense_sum(rank, k, shared, spills, cramped):
    rng = np.random.default_rng(k)
    matrix = sp.random_array((300, 200), density=0.1, format="csr", rng=rng)
    L, R = rng.normal(size=(300, rank)), rng.normal(size=(200, rank))
    B = R if shared else rng.normal(size=(200, k))
    expected = np.einsum("il,la,lb->iab", (matrix.toarray() - L @ R.T) ** 2, B, B)

    with cramped() if spills else nullcontext():
        A, right = as_operator(matrix), as_panel(R)
        found = load(residual_moments(A, as_panel(L), right, right if shared else as_panel(B)))

    assert_allclose(unpack(found), expected, atol=1e-12 * expected.max())

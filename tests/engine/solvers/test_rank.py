import numpy as np
import pytest
from numpy.testing import assert_allclose

import streamsvd as ss
from streamsvd.solvers.rank import elbow


def signal_and_noise(shape, strengths, noise=1.0):
    """`strengths` are in units of the norm of unit noise."""
    rng = np.random.default_rng(0)
    U, V = (np.linalg.qr(rng.normal(size=(size, len(strengths))))[0] for size in shape)
    return U * strengths @ V.T * np.sqrt(shape).sum() + noise * rng.normal(size=shape)


@pytest.mark.parametrize("shape", [(400, 300), (60, 900)])
@pytest.mark.parametrize("strengths", [[], [2], [30, 10, 5, 2, 1.5]])
def test_auto_keeps_what_stands_above_the_noise(shape, strengths):
    matrix = signal_and_noise(shape, strengths)
    U, s, Vt = ss.svd(matrix, "auto", rng=0)

    assert (U.shape, Vt.shape) == ((shape[0], len(strengths)), (len(strengths), shape[1]))
    assert_allclose(s, np.linalg.svd(matrix, compute_uv=False)[: len(strengths)], rtol=1e-8)


@pytest.mark.parametrize("scale", [0, 1e-25, 1e25])
def test_auto_finds_an_exact_rank_at_any_scale(scale):
    matrix = (scale * signal_and_noise((200, 150), [3, 2, 1], noise=0)).astype(np.float32)
    assert ss.svd(matrix, "auto", rng=0).k == (3 if scale else 0)


def test_the_edge_is_a_little_above_the_norm_of_the_noise(cramped):
    noise = np.random.default_rng(0).normal(size=(300, 300))
    noise = noise + noise.T
    matrix = noise - np.ones((300, 300))
    with cramped():
        result = ss.eigh(matrix, "auto", rng=0)

    assert result.k == 1 and result.eigenvalues[0] < 0
    assert 1 < result.details["noise_edges"][0] / np.linalg.norm(noise, 2) < 1.2


def test_auto_warns_when_it_runs_out_of_candidates():
    with pytest.warns(UserWarning, match="At least 19 values"):
        ss.svd(signal_and_noise((300, 300), [5] * 30), "auto", rng=0)


def test_the_elbow_splits_the_values_into_two_tight_groups():
    assert elbow(np.array([10, 9, 8, 2, 1.5, 1])) == 3
    assert ss.svd(signal_and_noise((200, 150), [6, 6, 5, 5]), "elbow", rng=0).k == 4

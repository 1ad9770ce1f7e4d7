"""Intervals and tests that hold for many estimates at once, from the law of their largest error.

That law is simulated for normal errors, and the answer is a level for each single estimate. So
Student's t, where clusters are few, applies afterwards as it does to one interval.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr, ndtri

from streamsvd import engine
from streamsvd.engine import Array

_DRAWS, _FEWER_DRAWS = 4000, 1000
_MANY_ESTIMATES = 20_000
_LEAST_EXCEEDING = 10
_ROWS_AT_ONCE = 128


def count_draws(sizes: Sequence[int], n_estimates: int) -> int:
    """How many draws to make, from covariances of these `sizes`, for so many estimates.

    They are fewer for many estimates or little memory. With none, a level is Sidak's.
    """
    plan, largest = engine.current_plan(), max(sizes)
    for count in [_DRAWS] * (n_estimates <= _MANY_ESTIMATES) + [_FEWER_DRAWS]:
        size = 8 * (count * (sum(sizes) + 2 * largest) + 4 * largest**2)
        if plan.allows_locally(size):
            plan.require_locally(size, "Simulating errors")  # caches give way
            return count
    return 0


def normal_draws(
    covariance: Array, count: int, stream: int = 1, shared: Array | None = None
) -> Array:
    """Shape (size, `count`). They are the same in every call.

    Streams are independent, except for the part ``shared.T @ shared`` of the `covariance`, in
    which each row of `shared` has the same noise in every stream.
    """
    size = len(covariance)
    if not count:
        return np.empty((size, 0))
    shared = np.zeros((0, size)) if shared is None else shared
    scale = np.sqrt(np.maximum(covariance.diagonal(), 1e-300))
    values, vectors = np.linalg.eigh((covariance - shared.T @ shared) / scale / scale[:, None])
    # The symmetric root does not depend on the signs that LAPACK gives the vectors.
    root = (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
    draws = (scale[:, None] * root) @ np.random.default_rng(stream).standard_normal((size, count))
    common = np.random.default_rng(0)
    for start in range(0, len(shared), _ROWS_AT_ONCE):
        some = shared[start : start + _ROWS_AT_ONCE]
        draws += some.T @ common.standard_normal((len(some), count))
    return np.asarray(draws)


def largest_errors(weights: Array, draws: Array, se: Array) -> Array:
    """For each draw, the largest of ``|weights @ draw| / se``. Exact rows are skipped."""
    largest, uncertain = np.zeros(draws.shape[1]), np.flatnonzero(se > 0)
    for start in range(0, len(uncertain), _ROWS_AT_ONCE):
        some = uncertain[start : start + _ROWS_AT_ONCE]
        errors = (weights[some] / se[some, None]) @ draws
        np.maximum(largest, np.abs(errors, out=errors).max(axis=0), out=largest)
    return largest


def largest_errors_of(covariance: Array) -> Array:
    """`largest_errors` of estimates with this covariance."""
    se = np.sqrt(np.maximum(covariance.diagonal(), 0))
    draws = normal_draws(covariance, count_draws([len(se)], len(se)))[se > 0]
    return np.asarray((np.abs(draws) / se[se > 0, None]).max(axis=0, initial=0))


def level_for_each(largest: Array, count: int, level: float) -> float:
    """The level that each of `count` intervals needs for all to cover together at `level`."""
    independent = float(level ** (1 / max(count, 1)))  # Sidak: no correlation needs more
    if (1 - level) * len(largest) < _LEAST_EXCEEDING:
        return independent
    return float(np.clip(2 * ndtr(np.quantile(largest, level)) - 1, level, independent))


def p_value_of_least(largest: Array, count: int, least: float) -> float:
    """The chance that the smallest of `count` two-sided p-values is at most `least`."""
    independent = float(-np.expm1(count * np.log1p(-min(least, 1 - 1e-16))))
    exceeding = np.count_nonzero(largest >= -ndtri(least / 2))
    if exceeding < _LEAST_EXCEEDING:
        return independent
    return float(np.clip(exceeding / len(largest), least, independent))

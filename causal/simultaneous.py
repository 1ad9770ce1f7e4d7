"""Intervals and tests that hold for many estimates at once, from the law of their largest error.

That law is simulated for normal errors, and the answer is a level for each single estimate. So
Student's t, where clusters are few, applies afterwards as it does to one interval.
"""

import numpy as np
from scipy.special import ndtr, ndtri

from streamsvd import engine
from streamsvd.engine import Array

DRAWS = 4000
_LEAST_EXCEEDING = 10
_ROWS_AT_ONCE = 128


def normal_draws(covariance: Array, stream: int = 1, shared: Array | None = None) -> Array:
    """Shape (size, DRAWS). They are the same in every call.

    Streams are independent, except for the part ``shared.T @ shared`` of the `covariance`, in
    which each row of `shared` has the same noise in every stream.
    """
    size = len(covariance)
    shared = np.zeros((0, size)) if shared is None else shared
    engine.current_plan().require_locally(
        8 * size * (3 * DRAWS + 4 * size), f"Simulating the errors of {size:,} estimates"
    )
    scale = np.sqrt(np.maximum(covariance.diagonal(), 1e-300))
    values, vectors = np.linalg.eigh((covariance - shared.T @ shared) / scale / scale[:, None])
    # The symmetric root does not depend on the signs that LAPACK gives the vectors.
    root = (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
    draws = (scale[:, None] * root) @ np.random.default_rng(stream).standard_normal((size, DRAWS))
    common = np.random.default_rng(0)
    for start in range(0, len(shared), _ROWS_AT_ONCE):
        some = shared[start : start + _ROWS_AT_ONCE]
        draws += some.T @ common.standard_normal((len(some), DRAWS))
    return np.asarray(draws)


def largest_errors(weights: Array, draws: Array, se: Array) -> Array:
    """For each draw, the largest of ``|weights @ draw| / se``. Exact rows are skipped."""
    largest, uncertain = np.zeros(DRAWS), np.flatnonzero(se > 0)
    for start in range(0, len(uncertain), _ROWS_AT_ONCE):
        some = uncertain[start : start + _ROWS_AT_ONCE]
        errors = (weights[some] / se[some, None]) @ draws
        np.maximum(largest, np.abs(errors, out=errors).max(axis=0), out=largest)
    return largest


def largest_errors_of(covariance: Array) -> Array:
    """`largest_errors` of estimates with this covariance."""
    se = np.sqrt(np.maximum(covariance.diagonal(), 0))
    return largest_errors(np.eye(len(se)), normal_draws(covariance), se)


def level_for_each(largest: Array, count: int, level: float) -> float:
    """The level that each of `count` intervals needs for all to cover together at `level`."""
    independent = float(level ** (1 / max(count, 1)))  # Sidak: no correlation needs more
    if (1 - level) * DRAWS < _LEAST_EXCEEDING:
        return independent
    return float(np.clip(2 * ndtr(np.quantile(largest, level)) - 1, level, independent))


def p_value_of_least(largest: Array, count: int, least: float) -> float:
    """The chance that the smallest of `count` two-sided p-values is at most `least`."""
    independent = float(-np.expm1(count * np.log1p(-min(least, 1 - 1e-16))))
    exceeding = np.count_nonzero(largest >= -ndtri(least / 2))
    if exceeding < _LEAST_EXCEEDING:
        return independent
    return float(np.clip(exceeding / DRAWS, least, independent))

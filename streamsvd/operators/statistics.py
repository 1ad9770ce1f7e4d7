"""Sums, means and variances as users ask for them: of each row, or of the `whole` matrix."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from streamsvd.kernels.spans import Array
from streamsvd.operators.source import Source, require_entries
from streamsvd.operators.summaries import row_moments, row_sums
from streamsvd.panels.arrays import to_array
from streamsvd.panels.moments import Moments
from streamsvd.panels.sweeps import lazy, map_rows, reduce_rows
from streamsvd.runtime.scheduler import job
from streamsvd.storage.arrays import Panel


def total(A: Source, whole: bool) -> Any:
    with job("sums"):
        sums = row_sums(A, 1)
        return float(reduce_rows("sums", np.sum, sums)) if whole else to_array(sums)


def mean(A: Source, whole: bool) -> Any:
    if A.traits.reads_cells or A.traits.has_gaps:
        return _from_moments(A, whole, lambda found: np.where(found.counts, found.means, np.nan))
    return total(A, whole) / (A.shape[1] * (A.shape[0] if whole else 1))


def variance(A: Source, whole: bool, ddof: int) -> Any:
    require_entries(A, "var")
    return _from_moments(A, whole, partial(_variance, ddof))


def centres(A: Source) -> tuple[Panel, bool]:
    """Each row's mean, and whether taking some mean off would cancel digits of float32."""
    if not A.traits.has_entries or A.traits.dear_entries:
        return map_rows("means", partial(np.multiply, 1 / A.shape[1]), row_sums(A, 1)), True
    moments = row_moments(A, absent_is_zero=True).moments
    cancels = reduce_rows("means", lambda rows: Moments(*rows.T).cancels(), moments, combine=max)
    return map_rows("means", lambda rows: rows[:, 1], moments), cancels


def _from_moments(A: Source, whole: bool, statistic: Callable[[Moments], Array]) -> Any:
    with job("moments"):
        rows = row_moments(A, absent_is_zero=True).moments
        if whole:
            return float(statistic(reduce_rows("moments", _pooled, rows, combine=Moments.pooled)))
        return to_array(lazy(lambda block: statistic(Moments(*block.T)), rows))


def _pooled(rows: Array) -> Moments:
    counts, means, squares = rows.T
    centre = counts @ means / max(counts.sum(), 1)
    return Moments(counts.sum(), centre, squares.sum() + counts @ (means - centre) ** 2)


def _variance(ddof: int, found: Moments) -> Array:
    return np.asarray(found.squares / np.where(found.counts > ddof, found.counts - ddof, np.nan))

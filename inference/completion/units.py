"""Whether a matrix's columns share one scale, and the units of each if they do not."""

from typing import Literal

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Block, Entries, Fold, Operator, Output, Panel

from ..lowrank.observed import Observed, Split

Verdict = Literal["shared", "doubtful", "mixed"]

#: The columns of a panel of units. A constant column has a deviation of zero.
MEAN, DEVIATION, COUNT, LOW, HIGH = range(5)
# With fewer entries, a column's range and signs say little about its scale.
_ENOUGH = 20
# How many times the whole matrix's range may be that of a column. On a rating scale it is 9.
_DOUBTFUL, _MIXED = 10, 50
# The standard deviation of the columns' log ranges, which for ratings is below 0.3.
_UNEVEN = 0.5


def extremes_of(A: Operator) -> Panel:
    """For each column: its count, least value, count of that, greatest, and count of that."""

    def visit(entries: Entries, block: Block) -> None:
        _add_extremes(entries.rows, entries.values, block.sums)

    return Observed(A).T.fold(Fold("survey", visit, Output(5, np.float64))).panels[0]


def judge_scales(extremes: Panel, span: float, n_observed: int, longest: float) -> Verdict:
    """From the ranges of the well-filled columns, beside the `span` of all the values."""

    def summary(block: Array) -> list[tuple[float, ...]]:
        counts, ranges = block[:, 0], block[:, 3] - block[:, 1]
        filled = counts >= min(_ENOUGH, max(longest / 2, 3))
        varying = filled & (ranges > 0)
        weights, logs = counts[varying], np.log(span / ranges[varying])
        moments = weights.sum(), weights @ logs, weights @ logs**2
        return [(logs.max(initial=0), counts[filled].sum(), *moments)]

    parts = np.array(engine.reduce_rows("survey", summary, extremes))
    ratio, (covered, weight, first, second) = np.exp(parts[:, 0].max()), parts[:, 1:].sum(axis=0)
    if ratio > _MIXED and covered > 0.9 * n_observed:
        return "mixed"
    uneven = second * weight - first**2 > (_UNEVEN * weight) ** 2
    return "doubtful" if ratio > _DOUBTFUL or uneven else "shared"


def units_of(A: Operator, split: Split | None, extremes: Panel) -> Panel:
    """The units of the entries within `split`, in one pass."""
    rounding = 2 * np.finfo(A.dtype).eps

    def units(moments: Array, ends: Array) -> Array:
        counts, means, squares = moments.T
        deviations = np.sqrt(squares / np.maximum(counts, 1))
        deviations[deviations <= rounding * np.abs(means)] = 0
        entries, low, at_low, high, at_high = ends.T
        piled_up = least_pile(entries)
        floor = np.where((low >= 0) & (entries >= _ENOUGH), 0, -np.inf)
        low = np.where(at_low >= piled_up, low, floor)
        high = np.where(at_high >= piled_up, high, np.inf)
        return np.column_stack([means, deviations, counts, low, high])

    moments = Observed(A, split=split).T.row_moments(absent_is_zero=False).moments
    return engine.map_rows("units", units, moments, extremes)


def least_pile(n_entries: Array | int) -> Array:
    """How many entries must take the least or the greatest value for it to end a scale."""
    return np.asarray(np.maximum(n_entries / 1000, 5))


def standardised(A: Operator, units: Panel) -> Operator:
    means = engine.map_rows("units", lambda block: block[:, MEAN], units)
    factors = engine.map_rows("units", reciprocal_deviations, units)
    return A.edit(_standardise, columns={"means": means, "factors": factors}, dtype=np.float64)


def reciprocal_deviations(units: Array) -> Array:
    """Zero for a constant column."""
    return np.asarray(1 / np.where(units[:, DEVIATION] > 0, units[:, DEVIATION], np.inf))


def least_deviation(units: Panel) -> float:
    """Among the columns that vary."""
    return float(1 / engine.reduce_rows("units", _most_reciprocal, units, combine=max))


def variance_factors(units: Array) -> Array:
    """From a standardised variance to the column's own, whose mean and deviation are estimates."""
    counts = units[:, COUNT]
    inflation = (counts + 1) / np.maximum(counts - 1, 1)
    return np.where(counts > 1, units[:, DEVIATION] ** 2 * inflation, np.inf)


def _most_reciprocal(units: Array) -> float:
    return float(reciprocal_deviations(units).max(initial=1e-300))


def _standardise(values: Array, means: Array, factors: Array) -> Array:
    return np.asarray((values - means) * factors)


@engine.kernel
def _add_extremes(rows: Array, values: Array, sums: Array) -> None:
    for entry in range(len(rows)):
        row, value = np.uint32(rows[entry]), values[entry]
        if value < sums[row, 1] or sums[row, 0] == 0:
            sums[row, 1], sums[row, 2] = value, 0
        if value > sums[row, 3] or sums[row, 0] == 0:
            sums[row, 3], sums[row, 4] = value, 0
        sums[row, 0] += 1
        sums[row, 2] += value == sums[row, 1]
        sums[row, 4] += value == sums[row, 3]

"""A test of whether nearby rows still share something in their outcomes and their doses.

It needs no idea of the pattern's form, so it sees what no search could fit, such as districts.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy.special import ndtri

from streamsvd.engine import Array

from ..data.rows import Batch
from .room import require_room
from .variables import Variable

_MOST_VARIABLES = 8
_ROWS_IN_CELL = 2
_FALSE_ALARMS = 0.01
_BINS = 16
# Slices of a grid that pair each cell with the one beside it, below it, and on each diagonal.
_TOUCHING = (
    (np.s_[:, 1:], np.s_[:, :-1]),
    (np.s_[1:], np.s_[:-1]),
    (np.s_[1:, 1:], np.s_[:-1, :-1]),
    (np.s_[1:, :-1], np.s_[:-1, 1:]),
)


def shared_by_neighbours(
    variables: Sequence[Variable], sample: Batch, targets: Array, residuals: Array
) -> tuple[str, ...]:
    """The two numbers, if any, in which a row's outcome follows its neighbours' doses.

    The `targets` and their `residuals` are the outcome, and then functions of the dose.
    """
    require_room(200 * len(sample), len(sample))
    numbers = [variable for variable in variables if variable.is_continuous]
    relevance = {v.name: _relevance(v.ranks(sample[v.name]), targets) for v in numbers}
    names = sorted(relevance, key=lambda name: -relevance[name])[:_MOST_VARIABLES]
    width = int((len(sample) / _ROWS_IN_CELL) ** 0.5)
    bins = {v.name: _binned(v.ranks(sample[v.name]), width) for v in numbers if v.name in names}
    scores = {
        (a, b): _z_score(bins[a] * width + bins[b], width, residuals)
        for a, b in combinations(bins, 2)
    }
    if not scores:
        return ()
    worst = max(scores, key=lambda pair: scores[pair])
    tests = 2 * len(scores) * max(len(residuals) - 1, 1)
    return worst if scores[worst] > -ndtri(_FALSE_ALARMS / tests) else ()


def _binned(ranks: Array, count: int) -> Array:
    return np.asarray(np.minimum(ranks * count, count - 1), np.intp)


def _relevance(ranks: Array, targets: Array) -> float:
    """How much a variable alone explains of the outcome, times how much of the dose."""
    bins, centred = _binned(ranks, _BINS), targets - targets.mean(axis=1, keepdims=True)
    counts = np.maximum(np.bincount(bins), 1)
    explained = [np.sum(np.bincount(bins, row) ** 2 / counts) for row in centred]
    return float(explained[0] * sum(explained[1:]))


def _z_score(cells: Array, width: int, residuals: Array) -> float:
    """The largest, over the dose's functions, for products of rows in one cell or two that touch.

    The products' own squares measure their noise, which allows for heavy tails, and for clusters
    whose rows lie together.
    """

    def sums(values: Array) -> Array:
        return np.bincount(cells, values, width**2).reshape(width, width)

    outcome, largest = sums(residuals[0]), 0.0
    for row in residuals[1:]:
        dose = sums(row)
        products = [outcome * dose - sums(residuals[0] * row)]
        products += [outcome[a] * dose[b] + outcome[b] * dose[a] for a, b in _TOUCHING]
        total, squares = (sum(np.sum(part**power) for part in products) for power in (1, 2))
        largest = max(largest, abs(total) / np.sqrt(squares) if squares else 0.0)
    return largest

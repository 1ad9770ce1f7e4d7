"""Choosing k from the leading values: by the noise edge, or by the Zhu-Ghodsi elbow."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from streamsvd.errors import TieWarning, warn
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Operator
from streamsvd.panels.sweeps import sweep
from streamsvd.runtime.scheduler import job
from streamsvd.solvers.results import EighResult, Result, SVDResult
from streamsvd.storage.arrays import Panel

CANDIDATES = 20
"""How many leading values are looked at when `k` is chosen automatically."""
# Values within the noise converge slowly, and need only be placed on one side of the edge.
_SURVEY_TOLERANCE = 2e-2


class RankChoice(NamedTuple):
    """`edges[q]` is the noise edge once ``q + 1`` values are taken out; None for the elbow."""

    k: int
    spectrum: Array
    edges: Array | None

    @property
    def details(self) -> dict[str, Any]:
        edges = None if self.edges is None else self.edges.tolist()
        return {"spectrum": self.spectrum.tolist(), "noise_edges": edges}


def solve_for_rank(
    A: Operator, rule: str, leading: Callable[[int, float | None], Result]
) -> Result:
    """Choose k from a rough solve, then solve for that k. ``leading(count, tol)`` solves."""
    with job("rank") as running:
        first_pass = running.passes
        survey = survey_spectrum(leading, min(CANDIDATES, *A.shape))
        choice = choose_rank(A, survey, rule)
        if is_cut_short(A, choice):
            warn(
                f"At least {choice.k} values stand above the noise, and k='auto' looks no "
                "further. Give a larger `k` to see more.",
            )
        result = leading(choice.k, None) if choice.k else survey.leading(0)
        details = result.details | choice.details
        return replace(result, n_passes=running.passes - first_pass, details=details)


def survey_spectrum(leading: Callable[[int, float | None], Result], count: int) -> Result:
    """``leading(count, tol)`` at a loose tolerance, which is enough for `choose_rank`."""
    with warnings.catch_warnings(action="ignore", category=TieWarning):
        return leading(count, _SURVEY_TOLERANCE)


def choose_rank(A: Operator, result: SVDResult | EighResult, rule: str = "auto") -> RankChoice:
    """The number of `result`'s values that stand above the noise, or before the ``"elbow"``."""
    spectrum = result.values.astype(np.float64)
    sizes = np.abs(spectrum)
    if rule == "elbow":
        return RankChoice(elbow(sizes), spectrum, None)
    edges = noise_edges(A, result)
    above = np.flatnonzero(sizes[:-1] > edges)
    return RankChoice(int(above[-1]) + 1 if len(above) else 0, spectrum, edges)


def is_cut_short(A: Operator, choice: RankChoice) -> bool:
    """Whether more values than were surveyed may stand above the noise."""
    return choice.edges is not None and choice.k == len(choice.edges) < min(A.shape) - 1


def elbow(values: Array) -> int:
    """Zhu and Ghodsi's split: the one with the least sum of squares within its two groups."""
    spreads = [
        q * np.var(values[:q]) + (len(values) - q) * np.var(values[q:])
        for q in range(1, len(values))
    ]
    return int(np.argmin(spreads)) + 1 if spreads else 1


def noise_edges(A: Operator, result: SVDResult | EighResult) -> Array:
    """For q = 1 .. k - 1, the norm expected of what q values leave, were that all noise.

    It follows from the sums of squares that are left in each row and column: one pass for each
    side. The form is a heuristic, between the edge for equal variances and one for the heaviest
    row and column.
    """
    values = np.abs(result.values.astype(np.float64))
    taken = np.arange(1, len(values))
    freedom = (1 - taken / A.shape[0]) * (1 - taken / A.shape[1])
    rows = _spreads(A.row_sums(2), result.panels[0], values)
    columns = rows if A.symmetric else _spreads(A.T.row_sums(2), result.panels[-1], values)
    heaviest, typical = (rows + columns) / np.sqrt(freedom)
    rounding = 100 * np.finfo(A.dtype).eps * values.max()
    return np.asarray(np.maximum(np.maximum(1.1 * typical, np.sqrt(heaviest * typical)), rounding))


def _spreads(squares: Panel, vectors: Panel, values: Array) -> Array:
    """The largest row norm left after each q, and a mean that is weighted by size."""
    unit = values.max() or 1.0  # keeps fourth powers within range

    def on_block(totals: Array, block: Array) -> Array:
        fitted = np.cumsum((block[:, :-1] * (values[:-1] / unit)) ** 2, axis=1)
        left = np.maximum(totals[:, None] / unit / unit - fitted, 0)
        return np.array([left.max(axis=0), left.sum(axis=0), (left**2).sum(axis=0)])

    def combine(first: Array, second: Array) -> Array:
        return np.vstack([np.maximum(first[0], second[0]), first[1:] + second[1:]])

    largest, total, total_squares = sweep(
        "edge", on_block, [squares, vectors], combine=combine, work_bytes=32 * len(values)
    ).total
    return np.asarray(unit * np.sqrt([largest, total_squares / np.where(total > 0, total, 1)]))

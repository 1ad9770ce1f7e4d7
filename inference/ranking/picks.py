"""Who picked what: a matrix's entries as strengths of interest, and how many each line has."""

import math
from dataclasses import dataclass

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Block, Entries, Fold, InputError, Operator, Panel

from ..lowrank.observed import is_shaped_like_a_list


@dataclass(frozen=True)
class Strength:
    """A value stands for an interest of ``log(1 + value / least) / mean``, or 0 if not positive.

    `least` is the least positive value, so units do not matter. A `mean` of None makes every
    positive value count as 1.
    """

    least: float = 1.0
    mean: float | None = None

    @property
    def typical(self) -> float:
        """The value whose strength is 1."""
        return self.least * math.expm1(self.mean or 1)

    def __call__(self, values: Array) -> Array:
        if self.mean is None:
            return np.asarray(values > 0, np.float32)
        logs = np.log(np.maximum(values, 0, dtype=np.float64) + self.least) - math.log(self.least)
        return np.asarray(logs / self.mean, np.float32)


@dataclass(frozen=True)
class Picks:
    """A sparse matrix with the number of entries in each row and in each column."""

    matrix: Operator
    row_counts: Panel
    col_counts: Panel
    n_entries: int

    @classmethod
    def of(cls, A: Operator) -> "Picks":
        rows, columns = (engine.materialise("count", side.row_sums(0)) for side in (A, A.T))
        return cls(A, rows, columns, int(engine.reduce_rows("count", np.sum, columns)))

    @property
    def T(self) -> "Picks":
        return Picks(self.matrix.T, self.col_counts, self.row_counts, self.n_entries)


def as_sparse(A: Operator) -> Operator:
    """The entries of `A` as tiles. A dense matrix has none where it is zero or NaN."""
    A.require_entries("Recommender")
    if A.traits.dense:
        n_rows, n_cols = A.shape
        A = engine.tiled(A.edit(lambda values: np.where(values == 0, np.nan, values)))
        if is_shaped_like_a_list(A) and _is_filled_like_a_list(A):
            raise InputError(
                f"Nearly every cell of this {n_rows:,} x {n_cols} matrix is filled. If each of its "
                "rows is one entry, such as (user, item), read it with "
                "read_edgelist(..., bipartite=True)."
            )
    return engine.tiled(A)


def strength_of(A: Operator) -> Strength:
    """Check the values of `A` and find their scale, in at most two passes."""

    def extremes(entries: Entries, _: Block) -> list[tuple[float, float]]:
        values = entries.values
        if not np.isfinite(values).all():
            raise InputError("The matrix holds NaN or infinity. Leave such entries out.")
        return [(values.min(initial=np.inf, where=values > 0), values.max())]

    def totals(entries: Entries, _: Block) -> Array:
        strengths = Strength(least, 1.0)(entries.values)
        return np.array([strengths.sum(dtype=np.float64), np.count_nonzero(entries.values > 0)])

    if not A.nnz:
        raise InputError("The matrix has no entries, so there is nothing to learn from.")
    if not A.weighted:
        return Strength()
    lows, highs = zip(*A.fold(Fold("survey", extremes)).total, strict=True)
    least = float(min(lows))
    if math.isinf(least):
        raise InputError(
            "No entry is positive, and Recommender takes only a positive value for interest. "
            "Read the pairs without their values, or shift the scale."
        )
    if least == max(highs):
        return Strength()
    total, count = A.fold(Fold("survey", totals)).total
    return Strength(least, float(total / count))


def _is_filled_like_a_list(A: Operator) -> bool:
    """Few columns of clicks or ratings are sparser, or hold nothing as large as an id."""
    largest = max(A.fold(Fold("survey", lambda entries, _: [entries.values.max()])).total or [0])
    return bool(A.nnz > 0.9 * math.prod(A.shape) and largest > 1)

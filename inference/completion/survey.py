"""A first look at a matrix to complete: what is observed, and whether that is enough."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import (
    Block,
    Entries,
    Fold,
    InputError,
    Moments,
    Operator,
    Output,
    Panel,
)

from ..lowrank.observed import Observed, is_shaped_like_a_list
from ..lowrank.sides import Counts
from .units import Verdict, extremes_of, judge_scales, least_pile

# As many as `PCA` fills from a whole covariance matrix.
_TABLE_COLUMNS = 100


class _Values(NamedTuple):
    moments: Moments
    low: float
    at_low: int
    high: float
    at_high: int


class Filling(NamedTuple):
    """The numbers of observed entries, and of the rows and columns that have any."""

    entries: int
    rows: int
    columns: int

    @classmethod
    def known(cls, A: Operator) -> "Filling | None":
        """None unless `A` keeps count of its entries, as a store does. At most one pass."""
        if A.traits.dense or all(side.source.known_sums(0) is None for side in (A, A.T)):
            return None
        sides = A.row_sums(0), A.T.row_sums(0)
        entries = int(engine.reduce_rows("count", np.sum, sides[0]))
        lines = (int(engine.reduce_rows("count", np.count_nonzero, side)) for side in sides)
        return cls(entries, *lines) if entries else None

    @property
    def highest_rank(self) -> int:
        """Beyond this, even the side with more entries a row has fewer than it has unknowns."""
        short = min(self.rows, self.columns)
        return min(short, self.entries // short)

    def require_rank(self, rank: int) -> None:
        if rank > self.highest_rank:
            raise InputError(
                f"{self.entries:,} observed entries in {self.rows:,} rows and {self.columns:,} "
                f"columns cannot support rank {rank}. Choose at most {self.highest_rank}, or "
                "rank='auto'."
            )


@dataclass(frozen=True)
class Survey:
    """`bounds` are the ends of a rating scale, and infinite where there is no sign of one.

    `extremes` are those of each column, and `scales` says whether the columns share one.
    """

    n_observed: int
    mean: float
    deviation: float
    bounds: tuple[float, float]
    symmetric: bool
    rows: Counts
    columns: Counts
    extremes: Panel
    scales: Verdict

    @property
    def filling(self) -> Filling:
        return Filling(self.n_observed, self.rows.nonempty, self.columns.nonempty)

    @property
    def is_table(self) -> bool:
        """Whether it has the shape of a table of measurements: tall, narrow and well filled."""
        rows, columns = self.rows.nonempty, self.columns.panel.shape[0]
        narrow = columns <= _TABLE_COLUMNS and rows >= 2 * columns
        return narrow and self.n_observed >= rows * columns / 4


@engine.stage("Surveying the entries")
def survey(A: Operator) -> Survey:
    """Check and describe `A`, in two passes, or three to settle symmetry."""

    def visit(entries: Entries, block: Block) -> _Values:
        values = entries.values
        low, high = values.min(), values.max()
        if math.isinf(low) or math.isinf(high):
            raise InputError("The matrix holds infinity. Leave missing entries out, or use NaN.")
        engine.add_row_powers(entries.rows, values, 0, block.sums)
        at_low, at_high = (int(np.count_nonzero(values == end)) for end in (low, high))
        return _Values(Moments.of(values), low, at_low, high, at_high)

    fold = Fold("survey", visit, Output(1, np.float64), combine=_pooled)
    (row_counts,), values = Observed(A).fold(fold)
    _check(A, values)
    number, mean = int(values.moments.counts), float(values.moments.means)
    deviation = math.sqrt(values.moments.squares / number)
    rows = Counts.of(engine.lazy(np.ravel, row_counts))
    # Shifted so that no observed entry is zero, which makes the pattern count too.
    symmetric = A.symmetric or (
        engine.are_one_set(A.row_labels, A.col_labels)
        and Observed(A, values.low - deviation, deviation).is_symmetric()
    )
    extremes = extremes_of(A)
    columns = Counts.of(engine.map_rows("survey", lambda block: block[:, 0], extremes))
    span = float(values.high - values.low)
    scales = "shared" if symmetric else judge_scales(extremes, span, number, columns.most)
    piled_up = least_pile(number)
    bounds = (
        float(values.low) if values.at_low >= piled_up else -math.inf,
        float(values.high) if values.at_high >= piled_up else math.inf,
    )
    return Survey(number, mean, deviation, bounds, symmetric, rows, columns, extremes, scales)


def _check(A: Operator, values: _Values | None) -> None:
    if values is None:
        raise InputError("The matrix has no observed entries, so there is nothing to complete.")
    n_rows, n_cols = A.shape
    narrow = A.traits.dense and is_shaped_like_a_list(A)
    if narrow and values.moments.counts == n_rows * n_cols:
        raise InputError(
            f"This {n_rows:,} x {n_cols} matrix has no gaps. If each of its rows is one entry, "
            "such as (user, item, rating), read it with read_edgelist(..., bipartite=True)."
        )
    if values.low == values.high:
        raise InputError(
            f"Every observed entry is {values.low:g}: the matrix is unweighted, so there are no "
            "values to complete. Name the column of values with weight=. For the "
            "structure of an unweighted graph, use svd or SpectralEmbedding."
        )
    if not 0 < values.moments.squares < math.inf:
        raise InputError("The entries are too large or too small to square. Rescale them.")


def _pooled(a: _Values, b: _Values) -> _Values:
    low, high = min(a.low, b.low), max(a.high, b.high)
    return _Values(
        a.moments.pooled(b.moments),
        low,
        sum(part.at_low for part in (a, b) if part.low == low),
        high,
        sum(part.at_high for part in (a, b) if part.high == high),
    )

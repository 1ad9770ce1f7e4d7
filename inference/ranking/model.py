"""A fitted ranking, addressed by row and column positions."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from streamsvd import engine
from streamsvd.engine import Array, MemoryArray, Operator, Panel, Pattern

from ..lowrank.lists import Lists
from ..lowrank.sides import Side
from .als import Axes, Objective, Penalties, Weighting, padded
from .history import History
from .holdout import Recall
from .picks import Picks

# With the preconditioner, this many steps solve a row to about the precision of float32.
_STEPS_TO_SOLVE = 12


@dataclass(frozen=True)
class Interest:
    """Each side has `rank` factors and one more, through which popularity ranks.

    A column's last factor is the share of rows that picked it. A row's is 0, unless nothing is
    known of it or the model is not `personal`: then that is 1 and the others are 0.

    Attributes
    ----------
    of_rows, of_columns, axes
        What solving for more rows needs.
    skips_own
        Whether rows and columns are the same things, none of which is recommended to itself.
    superseded
        The positions of rows that were given again, further down.
    """

    rank: int
    rows: Side
    columns: Side
    penalties: Penalties
    of_rows: Weighting
    of_columns: Weighting
    axes: Axes
    personal: bool
    skips_own: bool
    validation: Recall | None
    superseded: Array = field(default_factory=lambda: np.empty(0, np.int64))

    def lists(self, seen: Pattern, among: Array | None = None) -> Lists:
        return Lists(self.rows, self.columns, seen.lookup, self.skips_own, among)

    def neighbours(self, among: Array | None) -> Lists:
        """Lists of the columns that are most like each column, by the cosine of their factors."""
        rank = self.rank

        def unit(factors: Array) -> Array:
            lengths = np.linalg.norm(factors[:, :rank], axis=1, keepdims=True)
            return np.asarray(factors[:, :rank] / np.maximum(lengths, np.float32(1e-30)))

        panels = {**self.columns.panels}
        panels["factors"] = engine.lazy(unit, panels["factors"])
        side = Side(self.columns.ids, panels, dict.fromkeys(panels, np.zeros(1)))
        return Lists(side, side, skips_own=True, among=among)

    def with_rows(self, ids: Panel, strengths: Operator) -> "Interest":
        """With more rows, solved from their entries' `strengths`. The columns stay as they are."""
        used = np.flatnonzero(engine.load(strengths.T.row_sums(0)))
        matrix = engine.as_operator(strengths.to_scipy()[:, used])
        counts = MemoryArray(self.columns.take("counts", used))
        picks = replace(Picks.of(matrix), col_counts=counts)
        factors = MemoryArray(self.columns.take("factors", used)[:, : self.rank])
        Y = engine.materialise("factors", engine.widen(factors, padded(self.rank)))
        zeros = MemoryArray(np.zeros((matrix.shape[0], Y.shape[1]), np.float32))
        objective = Objective(
            picks, partial(np.asarray, dtype=np.float32), self.of_rows, self.of_columns
        )
        X = objective.solved(zeros, Y, self.axes, _STEPS_TO_SOLVE)
        added = row_side(ids, X, liked(matrix), self.rank, self.personal)
        return replace(self, rows=self.rows.above(added))

    def merged(self, history: History, rows: Array, given: sp.coo_array) -> sp.csr_array:
        """The strengths of the values `given` for `rows`, and 1 or 0 for their other entries."""
        latest = given.tocsr()
        latest.data = self.penalties.strength(latest.data)
        order = np.argsort(rows)[np.count_nonzero(rows < 0) :]
        stated, width = latest.tocoo(), given.shape[1]
        keys, values = [stated.row.astype(np.int64) * width + stated.col], [stated.data]
        for pattern, strength in (history.disliked, 0), (history.seen, 1):
            offsets, columns = pattern.lookup(rows[order])
            keys.append(np.repeat(order, np.diff(offsets)) * width + columns)
            values.append(np.full(len(columns), strength, np.float32))
        cells, first = np.unique(np.concatenate(keys), return_index=True)
        return sp.csr_array((np.concatenate(values)[first], np.divmod(cells, width)), given.shape)


def liked(A: Operator) -> Panel:
    """The number of positive entries in each row."""
    positive = A.edit(lambda values: values > 0, dtype=np.float32) if A.weighted else A
    return engine.materialise("count", positive.row_sums())


def row_side(ids: Panel, X: Panel, counts: Panel, rank: int, personal: bool) -> Side:
    def factors(solved: Array, entries: Array) -> Array:
        known = (entries > 0)[:, None] & personal
        return np.hstack([solved[:, :rank] * known, ~known], dtype=np.float32)

    panels = {"factors": engine.map_rows("factors", factors, X, counts), "counts": counts}
    return Side(ids, panels, {"factors": np.eye(1, rank + 1, rank), "counts": np.zeros(1)})


def column_side(ids: Panel, Y: Panel, counts: Panel, rank: int, n_rows: int) -> Side:
    def factors(solved: Array, entries: Array) -> Array:
        return np.hstack([solved[:, :rank], entries[:, None] / n_rows], dtype=np.float32)

    panels = {"factors": engine.map_rows("factors", factors, Y, counts), "counts": counts}
    return Side(ids, panels, {"factors": np.zeros((1, rank + 1)), "counts": np.zeros(1)})

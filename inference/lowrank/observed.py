"""Operators over the observed entries of a matrix: those that are stored and are not NaN."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from streamsvd.kernels.jit import kernel
from streamsvd.kernels.random import random_uniform
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Entries, Fold, Operator
from streamsvd.operators.lazy.wrapping import product_by_fold
from streamsvd.panels.sweeps import Swept, reduce_rows, skipping_none
from streamsvd.runtime.memory import pool
from streamsvd.storage.arrays import Panel
from streamsvd.storage.ids import Positions

_PIECE = 1 << 17


@dataclass(frozen=True)
class Split:
    """The entries whose uniform draw, fixed by seed and position, is in ``[low, high)``."""

    seed: int = 0
    low: float = 0.0
    high: float = 1.0


class Observed(Operator):
    """``(source - shift) / unit`` where it is observed and within `split`, and zero elsewhere.

    Folds see float64 values in buffers of their own. If `symmetric`, an entry and its mirror
    image fall on the same side of every split.
    """

    def __init__(
        self,
        source: Operator,
        shift: float = 0.0,
        unit: float = 1.0,
        split: Split | None = None,
        symmetric: bool | None = None,
        transposed: bool = False,
    ) -> None:
        labels = source.row_labels, source.col_labels
        super().__init__(source.shape, source.dtype, *labels, symmetric)
        self.source, self.shift, self.unit, self.split = source, shift, unit, split or Split()
        self._transposed = transposed

    @property
    def T(self) -> "Observed":
        if self.symmetric:
            return self
        settings = self.shift, self.unit, self.split, self.symmetric
        return Observed(self.source.T, *settings, not self._transposed)

    def apply(self, X: Panel) -> Panel:
        return product_by_fold(self, X)

    def fold(self, fold: Fold) -> Swept:
        split, mirrored = self.split, bool(self.symmetric)
        rules: dict[str, Any] = {"seed": split.seed, "low": float(split.low)}
        rules |= {"high": float(split.high), "mirrored": mirrored, "transposed": self._transposed}
        rules |= {"shift": float(self.shift), "factor": 1 / self.unit}

        def visit(entries: Entries, sums: Array, *blocks: Array) -> Any:
            corner = int(blocks[0][0]), int(blocks[-1][0])

            def on_piece(at: int) -> Any:
                piece = Entries(*(array[at : at + _PIECE] for array in entries))
                rows, columns = pool.empty((2, _PIECE), np.int32)
                values = pool.empty((_PIECE,), np.float64)
                count = _select(*piece, rows, columns, values, *corner, **rules)
                kept = Entries(rows[:count], columns[:count], values[:count])
                return fold.visit(kept, sums, *blocks[1:-1]) if count else None

            pieces = map(on_piece, range(0, len(entries.rows), _PIECE))
            return reduce(skipping_none(fold.combine), pieces, None)

        row_numbers, column_numbers = map(Positions, self.shape)
        return self.source.fold(_with_panels(fold, visit, row_numbers, column_numbers))


class Residuals(Operator):
    """``(observed - a_i - b_j) s_i t_j`` at the observed entries.

    `rows` holds ``(a_i, s_i)`` and `columns` holds ``(b_j, t_j)``, as float64.
    """

    def __init__(self, observed: Observed, rows: Panel, columns: Panel, dtype: Any) -> None:
        super().__init__(observed.shape, dtype, observed.row_labels, observed.col_labels, False)
        self.observed, self.rows, self.columns = observed, rows, columns

    @property
    def T(self) -> "Residuals":
        return Residuals(self.observed.T, self.columns, self.rows, self.dtype)

    def apply(self, X: Panel) -> Panel:
        return product_by_fold(self, X)

    def fold(self, fold: Fold) -> Swept:
        def visit(entries: Entries, sums: Array, *blocks: Array) -> Any:
            _adjust(*entries, blocks[0], blocks[-1])
            return fold.visit(entries, sums, *blocks[1:-1])

        return self.observed.fold(_with_panels(fold, visit, self.rows, self.columns))


def unobserved_ids(ids: Panel, counts: Panel) -> Array:
    """The ids whose count of observed entries is zero."""
    parts = reduce_rows("unobserved", lambda names, seen: [names[seen == 0]], ids, counts)
    return np.concatenate(parts)


def _with_panels(fold: Fold, visit: Any, first_rows: Panel, last_columns: Panel) -> Fold:
    """`fold` with another `visit`, which gets one more block before the others and one after."""
    inner = fold.finish

    def finish(sums: Array, _: Array, *blocks: Array) -> Any:
        assert inner is not None
        return inner(sums, *blocks)

    return fold._replace(
        visit=visit,
        rows=[first_rows, *fold.rows],
        columns=[*fold.columns, last_columns],
        finish=inner and finish,
    )


@kernel
def _select(
    rows: Array,
    columns: Array,
    values: Array,
    kept_rows: Array,
    kept_columns: Array,
    kept_values: Array,
    first_row: int,
    first_column: int,
    seed: int,
    low: float,
    high: float,
    mirrored: bool,
    transposed: bool,
    shift: float,
    factor: float,
) -> int:
    count, everything = np.uint64(0), low <= 0 and high >= 1
    for entry in range(len(rows)):
        value = np.float64(values[entry])
        keep = value == value
        if not everything:
            i, j = first_row + np.int64(rows[entry]), first_column + np.int64(columns[entry])
            if i > j if mirrored else transposed:
                i, j = j, i
            draw = random_uniform(seed, (i << 31) + j)  # type: ignore[arg-type]
            keep &= (low <= draw) & (draw < high)
        # Written whether kept or not, as a branch on random gaps would be mispredicted.
        kept_rows[count], kept_columns[count] = rows[entry], columns[entry]
        kept_values[count] = (value - shift) * factor
        count += np.uint64(keep)
    return np.int64(count)  # type: ignore[return-value]


@kernel
def _adjust(rows: Array, columns: Array, values: Array, left: Array, right: Array) -> None:
    for entry in range(len(rows)):
        i, j = np.uint32(rows[entry]), np.uint32(columns[entry])
        values[entry] = (values[entry] - left[i, 0] - right[j, 0]) * left[i, 1] * right[j, 1]

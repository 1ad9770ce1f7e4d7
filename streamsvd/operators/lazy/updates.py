"""Lazy operators that add to a matrix: centring, and diagonal and low-rank updates."""

from typing import Any

import numpy as np

from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Entries, Fold, Operator
from streamsvd.operators.dense.cells import empty_like
from streamsvd.operators.dense.matrix import DenseMatrix
from streamsvd.operators.lazy.wrapping import cast, checked_panel, finish_fold
from streamsvd.panels.algebra import cross, gaussian, side_by_side
from streamsvd.panels.sweeps import Output, Swept, lazy, map_rows, reduce_rows, skipping_none, sweep
from streamsvd.runtime.scheduler import job
from streamsvd.storage.arrays import MemoryArray, Panel
from streamsvd.storage.ids import Positions

# With a mean this many times its column's spread, a float32 product would lose a digit or more.
_LARGE_MEAN = 10


def center(A: Operator, means: Any) -> Operator:
    with job("center"):
        if means is not None:
            means, cancels = cast(checked_panel(means, A.shape[1], "means"), np.float64), True
        elif isinstance(A, DenseMatrix):
            means = _dense_means(A)
        else:
            means, cancels = _sparse_means(A)
    if isinstance(A, DenseMatrix):
        # In two parts, since rounding a large mean to float32 would leave an offset behind.
        rounded = cast(means, A.dtype)
        rest = [] if A.dtype == np.float64 else [cast(lazy(np.subtract, means, rounded), A.dtype)]
        return A.edit(_less, columns=[rounded, *rest])
    minus_ones = checked_panel(-1.0, A.shape[0], "ones", columns=True)
    return LowRankUpdate(A, minus_ones, lazy(lambda rows: rows[:, None], means), cancels)


def add_low_rank(A: Operator, left: Any, right: Any) -> Operator:
    L = checked_panel(left, A.shape[0], "left", columns=True)
    R = checked_panel(right, A.shape[1], "right", columns=True)
    if L.shape[1] != R.shape[1]:
        raise InputError(f"left has {L.shape[1]} columns, but right has {R.shape[1]}.")
    updated: Operator
    if isinstance(A, DenseMatrix):
        updated = A.edit(lambda window, rows, columns: window + rows @ columns.T, [L], [R])
    else:
        updated = LowRankUpdate(A, L, R, cancels=False)
    if A.symmetric and left is right:
        updated.symmetric = True
    return updated


def add_diagonal(A: Operator, diagonal: Any) -> Operator:
    if A.shape[0] != A.shape[1]:
        raise InputError(f"add_diagonal needs a square matrix, not {A.shape[0]} x {A.shape[1]}.")
    added, numbers = checked_panel(diagonal, A.shape[0], "diagonal"), Positions(A.shape[0])
    if not isinstance(A, DenseMatrix):
        return DiagonalUpdate(A, added)
    updated = A.edit(_plus_diagonal, [added, numbers], [numbers])
    updated.symmetric = A.symmetric
    return updated


class LowRankUpdate(Operator):
    """``A + left right'``. If the two terms may nearly cancel, products are formed in float64."""

    def __init__(self, A: Operator, left: Panel, right: Panel, cancels: bool) -> None:
        super().__init__(A.shape, A.dtype, A.row_labels, A.col_labels)
        self.A, self.left, self.right, self.cancels = A, left, right, cancels

    @property
    def T(self) -> Operator:
        if self.symmetric:
            return self
        return LowRankUpdate(self.A.T, self.right, self.left, self.cancels)

    def apply(self, X: Panel) -> Panel:
        with job("product"):
            operand = cast(X, np.float64) if self.cancels else X
            weights = cross([cast(self.right, np.float64)], cast(X, np.float64))
            product = self.A.apply(operand)

        def updated(rows: Array, left: Array) -> Array:
            update: Array = np.dot(left.astype(rows.dtype), weights.astype(rows.dtype))
            return np.add(update, rows, out=update)

        return lazy(updated, product, self.left, out=Output(X.shape[1], X.dtype))


class DiagonalUpdate(Operator):
    """``A + diag(added)``."""

    def __init__(self, A: Operator, added: Panel) -> None:
        super().__init__(A.shape, A.dtype, A.row_labels, A.col_labels, A.symmetric)
        self.A, self.added = A, added

    @property
    def T(self) -> Operator:
        return self if self.symmetric else DiagonalUpdate(self.A.T, self.added)

    def apply(self, X: Panel) -> Panel:
        def updated(product: Array, rows: Array, added: Array) -> Array:
            return np.asarray(product + rows * added.astype(rows.dtype)[:, None])

        return lazy(updated, self.A.apply(X), X, self.added, out=Output(X.shape[1], X.dtype))

    def fold(self, fold: Fold) -> Swept:
        """Two passes: the first finds the diagonal, so that each entry is still seen once."""
        numbers, dtype = Positions(self.shape[0]), self.dtype

        def find(entries: Entries, sums: Array, row_at: Array, column_at: Array) -> None:
            on = row_at[entries.rows] == column_at[entries.columns]
            sums[entries.rows[on], 0], sums[entries.rows[on], 1] = entries.values[on], 1

        def off_diagonal(entries: Entries, sums: Array, *blocks: Array) -> Any:
            off = blocks[0][entries.rows] != blocks[-1][entries.columns]
            return fold.visit(Entries(*(part[off] for part in entries)), sums, *blocks[1:-1])

        def on_diagonal(earlier: Array, old: Array, added: Array, *blocks: Array) -> Any:
            *own, sums = blocks
            sums[...] = earlier
            at = np.flatnonzero((old[:, 1] != 0) | (added != 0)).astype(np.int32)
            entries = Entries(at, at, (old[at, 0] + added[at]).astype(dtype))
            return fold.visit(entries, sums, *map(np.ascontiguousarray, own))

        with job(fold.name):
            (old,), _ = self.A.fold(Fold("diagonal", find, Output(2, dtype), [numbers], [numbers]))
            rows, columns = [numbers, *fold.rows], [*fold.columns, numbers]
            most = Fold(fold.name, off_diagonal, fold.sums, rows, columns, combine=fold.combine)
            (sums,), total = self.A.fold(most)
            inputs = [sums, old, self.added, *fold.rows, *fold.columns]
            (sums,), rest = sweep(fold.name, on_diagonal, inputs, [fold.sums], combine=fold.combine)
            return finish_fold(fold, sums, skipping_none(fold.combine)(total, rest))


def _dense_means(A: DenseMatrix) -> Panel:
    def totals(block: Array, axis: int = 0) -> Array:
        sums, counts = block.sum(axis, dtype=np.float64), np.asarray(block.shape[axis])
        if np.isnan(sums).any():
            sums, counts = np.nansum(block, axis, dtype=np.float64), (~np.isnan(block)).sum(axis)
        return np.stack(np.broadcast_arrays(sums, counts), axis=1)

    def across(block: Array, out: Array) -> None:
        out[...] = totals(block, 1)

    both: Panel
    if A.shape[0] >= A.shape[1]:
        both = MemoryArray(A.sweep_rows("means", totals).total)
    else:
        both = A.T.sweep_rows("means", across, outputs=[Output(2, np.float64)]).panels[0]
    return lazy(lambda rows: rows[:, 0] / np.maximum(rows[:, 1], 1), both)


def _sparse_means(A: Operator) -> tuple[Panel, bool]:
    """The column means, and whether any is large beside its column's spread, from one product."""
    n_rows = A.shape[0]
    ones = checked_panel(1.0, n_rows, "ones", columns=True)
    probe = side_by_side([ones, gaussian(n_rows, 3, np.float64, seed=0)])
    totals = reduce_rows("means", lambda rows: rows.sum(axis=0), probe)
    product = A.T.apply(probe)

    def count_large(rows: Array) -> int:
        means = rows[:, 0] / n_rows
        # A centred column times Gaussian noise has about the size of that column's norm.
        spreads = np.abs(rows - np.outer(means, totals)).max(axis=1) / np.sqrt(n_rows)
        return int(np.count_nonzero(np.abs(means) > _LARGE_MEAN * spreads))

    means = map_rows("means", lambda rows: rows[:, 0] / n_rows, product)
    return means, reduce_rows("means", count_large, product) > 0


def _less(window: Array, means: Array, rest: Array | None = None) -> Array:
    centred: Array = np.subtract(window, means, out=empty_like(window))
    return centred if rest is None else np.subtract(centred, rest, out=centred)


def _plus_diagonal(window: Array, added: Array, rows: Array, columns: Array) -> Array:
    at = np.flatnonzero((columns[0] <= rows) & (rows <= columns[-1]))
    updated = empty_like(window)
    updated[...] = window
    updated[at, rows[at] - columns[0]] += added[at]
    return updated

"""Sums, means and variances of each row of any source."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from streamsvd.kernels.moments import scan_columns, scan_entries, scan_rows
from streamsvd.kernels.spans import Array
from streamsvd.kernels.tiling import add_row_powers
from streamsvd.operators.products import is_tall, multiply
from streamsvd.operators.reads import Block, Fold, fold_entries, sweep_cells
from streamsvd.operators.source import Entries, Source
from streamsvd.panels.algebra import filled
from streamsvd.panels.moments import Moments
from streamsvd.panels.sweeps import Output, lazy
from streamsvd.storage.arrays import MemoryArray, Panel


class RowMoments(NamedTuple):
    """`Moments` as the three columns of a panel; and the columns' counts, if they came free."""

    moments: Panel
    column_counts: Panel | None = None


def row_sums(A: Source, power: int) -> Panel:
    """See `Operator.row_sums`."""

    def visit(entries: Entries, block: Block) -> None:
        add_row_powers(entries.rows, entries.values, power, block.sums)

    def powers(block: Array) -> Array:
        if power == 0:
            return np.asarray(block == block)
        raised = block if power == 1 else block.astype(np.float64) ** power
        missing = np.isnan(block)
        return np.where(missing, 0, raised) if missing.any() else raised

    def across(block: Array, out: Array) -> None:
        powers(block).sum(axis=1, dtype=np.float64, out=out)

    if (known := A.known_sums(power)) is not None:
        return known
    if power == 1 and (A.traits.dear_entries or not A.traits.has_entries):
        return lazy(np.ravel, multiply(A, filled((A.shape[1], 1), 1.0)))
    if not A.traits.dense:
        return lazy(np.ravel, fold_entries(A, Fold("sums", visit, Output(1, np.float64))).panels[0])
    if is_tall(A):
        return sweep_cells(A, "sums", across, outputs=[Output(None, np.float64)]).panels[0]
    total = sweep_cells(A.T, "sums", lambda block: powers(block).sum(0, np.float64)).total
    return MemoryArray(total)


def row_moments(A: Source, absent_is_zero: bool) -> RowMoments:
    """See `Operator.row_moments`."""
    n_cols, three = A.shape[1], [Output(3, np.float64)]

    def visit(entries: Entries, block: Block) -> None:
        scan_entries(entries.rows, entries.values, block.sums)

    def finish(sums: Array, _: Mapping[str, Array], out: Array) -> None:
        moments = _from_shifted(*sums[:, :4].T)
        if absent_is_zero:
            zeros = np.zeros(len(sums))
            moments = moments.pooled(Moments(n_cols - sums[:, 0] - sums[:, 4], zeros, zeros))
        out[...] = np.transpose(moments)

    def of_rows(block: Array, out: Array) -> Array:
        moments, counts = _of_block(block, by_column=False)
        out[...] = np.transpose(moments)
        return counts

    def of_columns(block: Array, counts: Array) -> Moments:
        moments, counts[:] = _of_block(block, by_column=True)
        return moments

    if not A.traits.dense:
        fold = Fold("moments", visit, Output(5, np.float64), finish=finish, outputs=three)
        return RowMoments(fold_entries(A, fold, gaps=True).panels[0])
    if A.shape[0] > n_cols:
        (panel,), counts = sweep_cells(A, "moments", of_rows, outputs=three)
        return RowMoments(panel, MemoryArray(counts))
    one = [Output(None, np.float64)]
    (panel,), total = sweep_cells(A.T, "moments", of_columns, outputs=one, combine=Moments.pooled)
    return RowMoments(MemoryArray(np.column_stack(total)), panel)


def _of_block(block: Array, by_column: bool) -> tuple[Moments, Array]:
    """The moments along one axis, and the counts along the other."""
    if not block.flags.c_contiguous and block.T.flags.c_contiguous:
        block, by_column = block.T, not by_column
    sums, others = (scan_columns if by_column else scan_rows)(np.ascontiguousarray(block))
    return _from_shifted(*sums), others


def _from_shifted(counts: Array, shifts: Array, sums: Array, squares: Array) -> Moments:
    excess = sums / np.maximum(counts, 1)
    return Moments(counts, shifts + excess, np.maximum(squares - sums * excess, 0))

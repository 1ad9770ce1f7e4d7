"""Dense matrices, in memory or in files, read a block at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from streamsvd.checks import float_dtype
from streamsvd.errors import NotFiniteError
from streamsvd.kernels.blocks import add_thin_product, thin_width
from streamsvd.kernels.dense import cross_product
from streamsvd.kernels.entries import list_cells
from streamsvd.kernels.spans import Array, cut, within
from streamsvd.operators.base import Entries, Fold, Operator
from streamsvd.operators.dense.cells import Cells, EditedCells, converted
from streamsvd.panels.algebra import take_columns, widen
from streamsvd.panels.arrays import load
from streamsvd.panels.holding import Held
from streamsvd.panels.sweeps import Combine, Output, Swept, add_up, skipping_none, sweep_ranges
from streamsvd.runtime.memory import pool
from streamsvd.runtime.scheduler import count_pass, current_plan, job
from streamsvd.storage.arrays import MemoryArray, Panel, row_bytes
from streamsvd.storage.ids import Positions

_ENTRIES_A_VISIT = 1 << 18
_CELLS_IN_CACHE = 1 << 19
_ROWS_A_RUN = 1 << 11
# Loading a compiled kernel takes longer than solving a smaller matrix.
_LEAST_CELLS_FOR_A_KERNEL = 1 << 21
_STRIPE_BYTES = 1 << 25
_LEAST_CELLS_A_TASK = 1 << 19

Blocks = Iterator[tuple[slice, Array]]


class DenseMatrix(Operator):
    """A dense matrix. `open` and `as_operator` make these.

    A pass moves along the long side, and holds a panel for the short side in memory. NaN cells
    are not stored entries: folds and sums skip them, and products refuse them.
    """

    def __init__(
        self,
        cells: Cells,
        row_labels: Panel | None = None,
        col_labels: Panel | None = None,
        symmetric: bool | None = None,
    ) -> None:
        super().__init__(cells.shape, float_dtype(cells.dtype), row_labels, col_labels, symmetric)
        self.cells = cells
        self._flipped = False  # so that errors name cells as in the matrix that was opened
        self.has_fused_gram = self.shape[0] >= self.shape[1]

    @property
    def T(self) -> "DenseMatrix":
        transpose = DenseMatrix(self.cells.T, self.col_labels, self.row_labels, self.symmetric)
        transpose._flipped = not self._flipped
        return transpose

    def apply(self, X: Panel) -> Panel:
        with job("product"):
            if not self.has_fused_gram:
                return self.T._reduce("product", X, fused=False)
            width, add_product = self._multiplier(X)
            held = Held([widen(X, width)], range(self.shape[1]))

            def multiply(blocks: Blocks, out: Array) -> int:
                (operand,) = held.arrays()
                for rows, block in blocks:
                    out[rows] = 0
                    add_product(converted(block, operand.dtype), operand, out[rows])
                return int(not np.isfinite(out[:, 0]).all())

            (product,), faults = self._stripes("product", multiply, [], [Output(width, X.dtype)])
            if faults:
                self._find_bad_cell()
            return take_columns(product, slice(0, X.shape[1]))

    def gram(self, X: Panel) -> Panel:
        with job("product"):
            if not self.has_fused_gram:
                return super().gram(X)
            if self.shape[1] > 3 * X.shape[1]:
                return self._reduce("gram", X, fused=True)
            dtype = X.dtype  # with so few columns, forming A'A is the shorter way

            def square(blocks: Blocks) -> Any:
                operands = (converted(block, dtype) for _, block in blocks)
                return sum(cross_product(block, block) for block in operands)

            current_plan().require(100 * self.shape[1] ** 2, "A product of this width")
            return self._summed(self._stripes("gram", square, [], []).total, dtype, load(X))

    def _reduce(self, name: str, X: Panel, fused: bool) -> Panel:
        """``A' X``, or ``A' (A X)`` if `fused`, summed over runs of rows in float64."""
        (width, add_product), plan, dtype = self._multiplier(X), current_plan(), X.dtype
        shape, wide = (self.shape[1], width), widen(X, width)
        totals = 7 * plan.threads  # those of finished tasks, and three in each running one
        plan.require(8 * totals * math.prod(shape), "A product of this width")
        held = Held([wide] if fused else [], range(shape[0]))

        def multiply(blocks: Blocks, *operand: Array) -> Array:
            total, part, short, since = np.zeros(shape), pool.empty(shape, dtype), held.arrays(), 0
            part[...] = 0
            for rows, stored in blocks:
                block = converted(stored, dtype)
                if fused:
                    long = pool.empty((len(block), width), dtype)
                    long[...] = 0
                    add_product(block, short[0], long)
                add_product(
                    block.T, long if fused else np.ascontiguousarray(operand[0][rows]), part
                )
                if rows.stop - since >= _ROWS_A_RUN:
                    total += part
                    part[...], since = 0, rows.stop
            return total + part

        total = self._stripes(name, multiply, [] if fused else [wide], []).total
        return self._summed(total[:, : X.shape[1]], dtype)

    def _summed(self, total: Array, dtype: Any, times: Array | None = None) -> Panel:
        if not np.isfinite(total).all():
            self._find_bad_cell()
        with np.errstate(over="ignore", invalid="ignore"):
            return MemoryArray(
                np.ascontiguousarray(total if times is None else total @ times, dtype)
            )

    def _multiplier(self, X: Panel) -> tuple[int, Callable[[Array, Array, Array], None]]:
        """The width to which `X` is padded, and a function that adds ``block @ thin`` to `out`."""
        large = math.prod(self.shape) >= _LEAST_CELLS_FOR_A_KERNEL
        width = thin_width(X.shape[1], X.dtype) if large else None
        return (width, add_thin_product) if width else (X.shape[1], _add_by_blas)

    def _find_bad_cell(self) -> None:
        """After a product that is not finite, raise if a cell is to blame."""
        refuse = partial(_refuse, self._flipped)

        def check(blocks: Blocks, numbers: Array) -> None:
            for rows, block in blocks:
                refuse(~np.isfinite(block), block, int(numbers[rows.start]))

        self._stripes("check", check, [Positions(self.shape[0])], [])

    def sweep_rows(
        self,
        name: str,
        function: Callable[..., Any],
        inputs: Sequence[Panel] = (),
        outputs: Sequence[Output] = (),
        *,
        combine: Combine = add_up,
        work_bytes: int = 0,
    ) -> Swept:
        """`sweep` with the matrix as the first input, in one pass.

        ``function(block, *input_blocks, *output_blocks)`` gets whole rows, in either memory
        order and with their NaNs, and must not change them.
        """
        refuse, dtype = partial(_refuse, self._flipped), self.dtype

        def on_stripe(blocks: Blocks, numbers: Array, *others: Array) -> Any:
            total = None
            for rows, block in blocks:
                block = converted(block, dtype)
                refuse(np.isinf(block), block, int(numbers[rows.start]))
                part = function(block, *(other[rows] for other in others))
                total = skipping_none(combine)(total, part)
            return total

        with job(name):
            inputs = [Positions(self.shape[0]), *inputs]
            return self._stripes(name, on_stripe, inputs, outputs, combine, work_bytes)

    def edit(
        self,
        function: Callable[..., Array],
        rows: Sequence[Panel] = (),
        columns: Sequence[Panel] = (),
    ) -> "DenseMatrix":
        """The lazy matrix ``function(window, *row_blocks, *column_blocks)``.

        A window is any rectangle of cells, and must not be changed. The blocks are the parts of
        the panels `rows` and `columns` that go with it.
        """
        cells = self.cells
        if cells.dtype != self.dtype:
            cells = EditedCells(cells, partial(converted, dtype=self.dtype), self.dtype)
        cells = EditedCells(cells, function, self.dtype, rows, columns)
        edited = DenseMatrix(cells, self.row_labels, self.col_labels)
        edited._flipped = self._flipped
        return edited

    def fold(self, fold: Fold) -> Swept:
        (n_rows, n_cols), tall = self.shape, self.has_fused_gram
        outputs, combine = fold.outputs if fold.finish else [fold.sums], skipping_none(fold.combine)
        size = 2 * fold.sums.row_bytes + _panel_bytes(fold.rows, outputs)
        held, refuse = Held(fold.columns, range(n_cols)), partial(_refuse, self._flipped)
        cells, dtype = self.cells, self.dtype

        def on_band(start: int, stop: int, *out: Array) -> Any:
            read, band, total = cells.reader(), slice(start, stop), None
            rows = [np.ascontiguousarray(panel.read(start, stop)) for panel in fold.rows]
            shape = fold.sums.shape(stop - start)
            sums = pool.empty(shape, fold.sums.dtype) if fold.finish else out[0]
            sums[...] = 0
            for span in [slice(0, n_cols)] if tall else cut(slice(0, n_cols), step):
                spanned = (panel.read(span.start, span.stop) for panel in fold.columns)
                columns = held.arrays() if tall else list(map(np.ascontiguousarray, spanned))
                for part in cut(band, step) if tall else [band]:
                    block = converted(read(part, span), dtype)
                    refuse(np.isinf(block), block, part.start, span.start)
                    for entries in _entries(block, part.start - start):
                        total = combine(total, fold.visit(entries, sums, *rows, *columns))
            return combine(total, fold.finish(sums, *rows, *out)) if fold.finish else total

        with job(fold.name) as running:
            count_pass()
            if tall:
                step, height = self._block_rows(0), self._stripe_rows(size)
            else:  # sums need not be additive, so each band of rows crosses all the columns
                self.cells.prepare(1, 0)
                step = self.T._block_rows(_panel_bytes(fold.columns, []))
                height = min(self._even_share(running.plan.workers), _rows_within(size))
            return sweep_ranges(fold.name, on_band, n_rows, height, outputs, combine=fold.combine)

    def row_sums(self, power: int = 1) -> Panel:
        def powers(block: Array) -> Array:
            if power == 0:
                return np.asarray(block == block)
            raised = block if power == 1 else block.astype(np.float64) ** power
            missing = np.isnan(block)
            return np.where(missing, 0, raised) if missing.any() else raised

        def across(block: Array, out: Array) -> None:
            powers(block).sum(axis=1, dtype=np.float64, out=out)

        if self.has_fused_gram:
            return self.sweep_rows("sums", across, outputs=[Output(None, np.float64)]).panels[0]
        total = self.T.sweep_rows("sums", lambda block: powers(block).sum(0, np.float64)).total
        return MemoryArray(total)

    def _stripes(
        self,
        name: str,
        function: Callable[..., Any],
        inputs: Sequence[Panel],
        outputs: Sequence[Output],
        combine: Combine = add_up,
        work_bytes: int = 0,
    ) -> Swept:
        """One pass of ``function(blocks, *input_stripes, *output_stripes)``.

        `blocks` yields a stripe of the matrix as ``(rows within it, block)``.
        """
        count_pass()
        step, columns = self._block_rows(work_bytes), slice(0, self.shape[1])
        cells, height = self.cells, self._stripe_rows(_panel_bytes(inputs, outputs))

        def on_stripe(start: int, stop: int, *out: Array) -> Any:
            read, stripe = cells.reader(), slice(start, stop)
            blocks = ((within(rows, stripe), read(rows, columns)) for rows in cut(stripe, step))
            return function(blocks, *(panel.read(start, stop) for panel in inputs), *out)

        return sweep_ranges(name, on_stripe, self.shape[0], height, outputs, combine=combine)

    def _block_rows(self, work_bytes: int) -> int:
        """Few enough rows to stay in cache, but enough to pay for visiting the short side."""
        width, plan = self.cells.extent[1], current_plan()
        size = 4 * 8 * width + work_bytes  # a block and its temporaries, as float64
        plan.require(plan.threads * size, "One row of this matrix")
        rows = min(max(_CELLS_IN_CACHE // width, 64), 1 << 13, plan.task_bytes // size)
        return rows // 16 * 16 or max(rows, 1)

    def _stripe_rows(self, panel_bytes: int) -> int:
        grain, plan = self.cells.prepare(0, panel_bytes), current_plan()
        rows = min(self._even_share(4 * plan.workers), _rows_within(panel_bytes))
        return max(rows // grain, 1) * grain

    def _even_share(self, tasks: int) -> int:
        tasks = min(tasks, max(math.prod(self.cells.extent) // _LEAST_CELLS_A_TASK, 1))
        return math.ceil(self.shape[0] / tasks)


def _add_by_blas(block: Array, thin: Array, out: Array) -> None:
    out += block @ thin


def _panel_bytes(inputs: Sequence[Panel], outputs: Sequence[Output]) -> int:
    return sum(map(row_bytes, inputs)) + sum(out.row_bytes for out in outputs)


def _rows_within(bytes_a_row: int) -> int:
    budget = min(current_plan().task_bytes // 2, _STRIPE_BYTES)
    return max(budget // max(bytes_a_row, 1), 1)


def _entries(block: Array, first_row: int) -> Iterator[Entries]:
    """A block's cells that are not NaN, in pieces small enough to stay in cache."""
    for part in cut(slice(0, len(block)), max(_ENTRIES_A_VISIT // block.shape[1], 1)):
        cells = np.ascontiguousarray(block[part])
        rows, columns = pool.empty((2, cells.size), np.int32)
        values = pool.empty((cells.size,), block.dtype)
        if count := list_cells(cells, first_row + part.start, rows, columns, values):
            yield Entries(rows[:count], columns[:count], values[:count])


def _refuse(flipped: bool, wrong: Array, block: Array, top: int, left: int = 0) -> None:
    if wrong.any():
        row, column = np.unravel_index(np.argmax(wrong), wrong.shape)
        missing = np.isnan(block[row, column])
        row, column = (left + column, top + row) if flipped else (top + row, left + column)
        raise NotFiniteError(
            f"The matrix holds {'NaN' if missing else 'infinity'} at row {row}, column "
            f"{column}, counting from 0, so its products are not finite."
            + (" For NaN that means missing, use PCA or MatrixCompletion." if missing else "")
        )

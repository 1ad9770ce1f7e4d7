"""Products of any source with a panel.

A pass over a dense matrix moves along its long side, and holds a panel for the short side.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from streamsvd.kernels.blocks import add_thin_product, thin_width
from streamsvd.kernels.dense import cross_product
from streamsvd.kernels.entries import add_entries_product
from streamsvd.kernels.products import vector_width
from streamsvd.kernels.spans import Array, within
from streamsvd.operators.reads import Block, Fold, fold_entries, sweep_blocks
from streamsvd.operators.source import Entries, Source, converted, require_rows
from streamsvd.operators.traversal import Blocks, cell_route, traverse
from streamsvd.panels.algebra import take_columns, widen
from streamsvd.panels.arrays import load
from streamsvd.panels.holding import Held
from streamsvd.panels.sweeps import Output, panel_bytes
from streamsvd.runtime.memory import pool
from streamsvd.runtime.scheduler import current_plan, job
from streamsvd.storage.arrays import MemoryArray, Panel

# Rows that are summed in float32, which drifts over many more, before they join a float64 total.
_ROWS_A_RUN = 1 << 11
# Loading a compiled kernel takes longer than solving a smaller matrix.
_LEAST_CELLS_FOR_A_KERNEL = 1 << 21


def multiply(A: Source, X: Panel) -> Panel:
    """``A X`` in one pass, maybe lazy. `X` and the result share a dtype: `A`'s or float64."""
    require_rows({"The operand": X}, A.shape[1])
    with job("product"):
        if (quicker := A.product(X)) is not None:
            return quicker
        if not A.traits.dense:
            return _by_entries(A, X)
        return _by_rows(A, X) if is_tall(A) else _summed_over_rows(A.T, "product", X, fused=False)


def multiply_gram(A: Source, X: Panel) -> Panel:
    """``A' (A X)``: one pass if `A` is dense and tall, and otherwise two."""
    require_rows({"The operand": X}, A.shape[1])
    with job("product"):
        if not (A.traits.reads_cells and is_tall(A)):
            return multiply(A.T, multiply(A, X))
        if A.shape[1] > 3 * X.shape[1]:
            return _summed_over_rows(A, "gram", X, fused=True)
        dtype = X.dtype  # with so few columns, forming A'A is the shorter way

        def square(window: Array, _: int) -> Array:
            block = converted(window, dtype)
            return cross_product(block, block)

        current_plan().require(100 * A.shape[1] ** 2, "A product of this width")
        return _checked(A, sweep_blocks("gram", cell_route(A), square).total, dtype, load(X))


def is_tall(A: Source) -> bool:
    return A.shape[0] >= A.shape[1]


def _by_entries(A: Source, X: Panel) -> Panel:
    padded = vector_width(X.shape[1], X.dtype)

    def visit(entries: Entries, block: Block) -> None:
        add_entries_product(*entries, block.column_data["operand"], block.sums)

    def round_off(sums: Array, _: Mapping[str, Array], out: Array) -> None:
        out[...] = sums[:, : out.shape[1]]

    # The sums are float64, because a long row's would drift in float32.
    fold = Fold("product", visit, Output(padded, np.float64), {}, {"operand": widen(X, padded)})
    fold = fold._replace(finish=round_off, outputs=[Output(X.shape[1], X.dtype)])
    return fold_entries(A, fold, gaps=True).panels[0]


def _by_rows(A: Source, X: Panel) -> Panel:
    width, add_product = _multiplier(A, X)
    held, output = Held([widen(X, width)], slice(0, A.shape[1])), Output(width, X.dtype)

    def on_band(band: slice, blocks: Blocks, out: Array) -> int:
        (operand,) = held.arrays()
        for rows, block in blocks:
            target = out[within(rows, band)]
            target[...] = 0
            add_product(converted(block, operand.dtype), operand, target)
        return int(not np.isfinite(out[:, 0]).all())

    (product,), faults = traverse("product", cell_route(A, output.row_bytes), on_band, [output])
    if faults:
        _find_bad_cell(A)
    return take_columns(product, slice(0, X.shape[1]))


def _summed_over_rows(A: Source, name: str, X: Panel, fused: bool) -> Panel:
    """``A' X``, or ``A' (A X)`` if `fused`, summed over runs of rows in float64."""
    (width, add_product), plan, dtype = _multiplier(A, X), current_plan(), X.dtype
    shape, wide = (A.shape[1], width), widen(X, width)
    totals = 7 * plan.threads  # those of finished tasks, and three in each running one
    plan.require(8 * totals * math.prod(shape), "A product of this width")
    held, inputs = Held([wide] if fused else [], slice(0, shape[0])), [] if fused else [wide]

    def on_band(band: slice, blocks: Blocks) -> Array:
        total, part, since = np.zeros(shape), pool.empty(shape, dtype), band.start
        (operand,) = held.arrays() if fused else [inputs[0].read(band.start, band.stop)]
        part[...] = 0
        for rows, stored in blocks:
            block = converted(stored, dtype)
            if fused:
                long = pool.empty((len(block), width), dtype)
                long[...] = 0
                add_product(block, operand, long)
            else:
                long = np.ascontiguousarray(operand[within(rows, band)])
            add_product(block.T, long, part)
            if rows.stop - since >= _ROWS_A_RUN:
                total += part
                part[...], since = 0, rows.stop
        return total + part

    total = traverse(name, cell_route(A, panel_bytes(inputs)), on_band).total
    return _checked(A, total[:, : X.shape[1]], dtype)


def _checked(A: Source, total: Array, dtype: np.dtype[Any], times: Array | None = None) -> Panel:
    if not np.isfinite(total).all():
        _find_bad_cell(A)
    with np.errstate(over="ignore", invalid="ignore"):
        return MemoryArray(np.ascontiguousarray(total if times is None else total @ times, dtype))


def _find_bad_cell(A: Source) -> None:
    """After a product that is not finite, raise if a cell is to blame."""
    sweep_blocks("check", cell_route(A, refused=lambda cells: ~np.isfinite(cells)), lambda *_: None)


def _multiplier(A: Source, X: Panel) -> tuple[int, Callable[[Array, Array, Array], None]]:
    """The width to which `X` is padded, and a function that adds ``block @ thin`` to `out`."""
    large = math.prod(A.shape) >= _LEAST_CELLS_FOR_A_KERNEL
    width = thin_width(X.shape[1], X.dtype) if large else None
    return (width, add_thin_product) if width else (X.shape[1], _add_by_blas)


def _add_by_blas(block: Array, thin: Array, out: Array) -> None:
    out += block @ thin

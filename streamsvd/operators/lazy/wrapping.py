"""What the lazy operators share."""

from functools import partial
from typing import Any

import numpy as np

from streamsvd.errors import InputError
from streamsvd.kernels.entries import add_entries_product
from streamsvd.kernels.products import vector_width
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Entries, Fold, Operator
from streamsvd.panels.algebra import widen
from streamsvd.panels.arrays import as_panel
from streamsvd.panels.sweeps import Output, Swept, lazy, skipping_none, sweep
from streamsvd.storage.arrays import MemoryArray, Panel


def checked_panel(values: Any, length: int, name: str, *, columns: bool = False) -> Panel:
    """A user's number, array or panel as a panel of `length` rows, with `columns` or without."""
    panel = as_panel(values)
    if isinstance(panel, MemoryArray) and panel.dtype.kind in "biuf":
        array = panel.array
        if not np.isfinite(array).all():
            place = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0, 0]
            raise InputError(f"{name} holds NaN or infinity at position {place}.")
        if array.ndim == 0:
            panel = MemoryArray(np.broadcast_to(array, length))
        elif not columns and array.ndim == 2 and 1 in array.shape:  # as SciPy's sums are
            panel = MemoryArray(array.ravel())
    if panel.dtype.kind not in "biuf" or panel.shape[0] != length or len(panel.shape) > 1 + columns:
        raise InputError(
            f"{name} must be real and have {length:,} {'rows' if columns else 'items'}, but it "
            f"has dtype {panel.dtype} and shape {panel.shape}."
        )
    return lazy(lambda rows: rows[:, None], panel) if len(panel.shape) == columns else panel


def cast(panel: Panel, dtype: Any) -> Panel:
    return panel if panel.dtype == dtype else lazy(partial(np.asarray, dtype=dtype), panel)


def product_by_fold(A: Operator, X: Panel) -> Panel:
    """``A X`` for an operator that knows only its entries."""
    padded = vector_width(X.shape[1], X.dtype)

    def multiply(entries: Entries, sums: Array, operand: Array) -> None:
        add_entries_product(*entries, operand, sums)

    def round_off(sums: Array, out: Array) -> None:
        out[...] = sums[:, : out.shape[1]]

    # The sums are float64, because a long row's would drift in float32.
    fold = Fold("product", multiply, Output(padded, np.float64), columns=[widen(X, padded)])
    return A.fold(fold._replace(finish=round_off, outputs=[Output(X.shape[1], X.dtype)])).panels[0]


def finish_fold(fold: Fold, sums: Panel, total: Any) -> Swept:
    """The result of `fold`, from the `sums` and `total` of its visits."""
    if fold.finish is None:
        return Swept([sums], total)
    finish = fold.finish

    def on_block(block: Array, *others: Array) -> Any:
        return finish(block.copy(), *map(np.ascontiguousarray, others))  # it may change its sums

    size = 2 * fold.sums.row_bytes
    inputs, outputs = [sums, *fold.rows], fold.outputs
    swept = sweep(fold.name, on_block, inputs, outputs, combine=fold.combine, work_bytes=size)
    return Swept(swept.panels, skipping_none(fold.combine)(total, swept.total))

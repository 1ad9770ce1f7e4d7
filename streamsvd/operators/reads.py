"""The fold over a matrix's entries, and the sweep over its rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from streamsvd.kernels.spans import Array, length, within
from streamsvd.operators.forms import as_cells, as_entries
from streamsvd.operators.source import Entries, Source, Walk, converted, require_rows
from streamsvd.operators.traversal import Route, cell_route, entry_route, one_pass, traverse
from streamsvd.panels.holding import Held, windows
from streamsvd.panels.sweeps import (
    Combine,
    Output,
    Swept,
    add_up,
    block_height,
    combined,
    panel_bytes,
)
from streamsvd.runtime.memory import pool
from streamsvd.runtime.scheduler import current_plan, job
from streamsvd.storage.arrays import Panel

NO_DATA: Mapping[str, Panel] = MappingProxyType({})
# Bytes of column data that a fold may always hold, since each further window costs a traversal.
_LEAST_HELD = 1 << 25


class Block(NamedTuple):
    """A window of the matrix, as a fold's visitor sees it.

    Row ``i`` of the window is row ``corner[0] + i`` of the matrix, and has ``sums[i]`` and
    ``row_data[name][i]``. Column ``j`` is ``corner[1] + j``, and has ``column_data[name][j]``.
    """

    corner: tuple[int, int]
    row_data: Mapping[str, Array]
    column_data: Mapping[str, Array]
    sums: Array


class Fold(NamedTuple):
    """A computation for each row over its stored entries. See `Operator.fold`.

    Attributes
    ----------
    name
        One word, which names the tasks.
    visit
        ``visit(entries, block)`` adds to ``block.sums``, which start as zeros, and may return
        something small. It sees every stored entry once.
    sums
        The width and dtype of the sums, which have two dimensions.
    rows, columns
        Named panels with a row for each row, or for each column, of the matrix.
    finish, outputs
        ``finish(sums, row_data, *output_blocks)`` fills the outputs once its rows have seen all
        their entries, and may return something small. Without it, the sums are the only output.
    combine
        How the returns of `visit` and `finish` are combined into one total.
    """

    name: str
    visit: Callable[[Any, Block], Any]
    sums: Output = Output(0, np.float64)
    rows: Mapping[str, Panel] = NO_DATA
    columns: Mapping[str, Panel] = NO_DATA
    finish: Callable[..., Any] | None = None
    outputs: Sequence[Output] = ()
    combine: Combine = add_up


def fold_entries(A: Source, fold: Fold, gaps: bool = False) -> Swept:
    """One pass over the stored entries, which with `gaps` include the NaN cells."""
    visit, combine = fold.visit, fold.combine

    def on_band(pieces: Iterable[Entries], block: Block) -> Any:
        return combined((visit(piece, block) for piece in pieces), combine)

    with job(fold.name):
        size = 2 * fold.sums.row_bytes + panel_bytes(fold.rows.values(), fold.outputs)
        reader = as_entries(A, gaps).entries(Walk(0, size))

        def route(columns: slice) -> Route:
            return entry_route(reader, A.shape[0], columns, size)

        # Entries can be read from any window, so wide column data need not be held a whole grain
        # at a time.
        room = current_plan().buffer_bytes // 2
        multiple = reader.grain[1]
        if multiple * (held := panel_bytes(fold.columns.values())) > max(room, _LEAST_HELD):
            multiple = block_height(held, max(room, _LEAST_HELD))
        return fold_bands(fold._replace(visit=on_band), A.shape, multiple, route)


def fold_bands(
    fold: Fold, shape: tuple[int, int], multiple: int, route: Callable[[slice], Route]
) -> Swept:
    """One pass, in which `fold.visit` gets all that ``route(columns)`` reads for a band.

    The column panels are held a window at a time. Between windows, the sums wait in a panel.
    """
    require_rows(fold.rows, shape[0])
    require_rows(fold.columns, shape[1])
    panels, swept = list(fold.columns.values()), Swept([], None)
    with one_pass(fold.name):
        for columns in windows(panels, shape[1], multiple, shape[0] * fold.sums.row_bytes):
            finish = fold.finish if columns.stop == shape[1] else None
            visit = _band_visitor(fold, Held(panels, columns), swept.panels, finish)
            outputs = fold.outputs if finish else [fold.sums]
            done = traverse(fold.name, route(columns), visit, outputs, combine=fold.combine)
            swept = Swept(done.panels, combined((swept.total, done.total), fold.combine))
    return swept


def _band_visitor(
    fold: Fold, held: Held, earlier: Sequence[Panel], finish: Callable[..., Any] | None
) -> Callable[..., Any]:
    visit, combine, layout = fold.visit, fold.combine, fold.sums
    by_row, names = dict(fold.rows), list(fold.columns)

    def on_band(band: slice, blocks: Iterable[Any], *outputs: Array) -> Any:
        rows = {name: _contiguous(panel, band) for name, panel in by_row.items()}
        columns = dict(zip(names, held.arrays(), strict=True))
        sums = pool.empty(layout.shape(length(band)), layout.dtype) if finish else outputs[0]
        sums[...] = earlier[0].read(band.start, band.stop) if earlier else 0
        total = visit(blocks, Block((band.start, held.rows.start), rows, columns, sums))
        return combined((total, finish(sums, rows, *outputs)), combine) if finish else total

    return on_band


def sweep_cells(
    A: Source,
    name: str,
    function: Callable[..., Any],
    inputs: Sequence[Panel] = (),
    outputs: Sequence[Output] = (),
    columns: Mapping[str, Panel] = NO_DATA,
    combine: Combine = add_up,
    work_bytes: int = 0,
    least_rows: int = 0,
) -> Swept:
    """See `Operator.sweep_rows`."""
    require_rows({f"Input {at}": panel for at, panel in enumerate(inputs)}, A.shape[0])
    require_rows(columns, A.shape[1])
    held, names, dtype = Held(list(columns.values()), slice(0, A.shape[1])), list(columns), A.dtype

    def on_block(window: Array, _: int, *others: Array) -> Any:
        whole = dict(zip(names, held.arrays(), strict=True))
        return function(converted(window, dtype), *others, **whole)

    with job(name):
        current_plan().require(A.shape[1] * panel_bytes(held.panels), "A sweep of this width")
        sizes = {"work_bytes": work_bytes, "least_rows": least_rows}
        route = cell_route(as_cells(A), panel_bytes(inputs, outputs), refused=np.isinf, **sizes)
        return sweep_blocks(name, route, on_block, inputs, outputs, combine=combine)


def sweep_blocks(
    name: str,
    route: Route,
    function: Callable[..., Any],
    inputs: Sequence[Panel] = (),
    outputs: Sequence[Output] = (),
    *,
    combine: Combine = add_up,
    local: bool = False,
) -> Swept:
    """One pass of ``function(block, first_row, *input_blocks, *output_blocks)``."""

    def on_band(band: slice, blocks: Iterable[tuple[slice, Any]], *out: Array) -> Any:
        others = [*(panel.read(band.start, band.stop) for panel in inputs), *out]
        parts = (
            function(block, rows.start, *(other[within(rows, band)] for other in others))
            for rows, block in blocks
        )
        return combined(parts, combine)

    return traverse(name, route, on_band, outputs, combine=combine, local=local)


def _contiguous(panel: Panel, rows: slice) -> Array:
    return np.ascontiguousarray(panel.read(rows.start, rows.stop))

"""The one traversal of a matrix, which counts the pass and asks the plan for its blocks."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from streamsvd.errors import NotFiniteError
from streamsvd.kernels.spans import Array, cut
from streamsvd.operators.source import CellReader, EntryReader, Reader, Source, Walk
from streamsvd.panels.sweeps import (
    Combine,
    Memo,
    Output,
    Shares,
    Swept,
    add_up,
    share_out,
    sweep_bands,
)
from streamsvd.runtime.scheduler import current_plan, job

# A block of 2 to 4 MB is still in cache when a second product reads it.
_CELLS_IN_CACHE = 1 << 19
# What a visitor holds for a band, at most, however much memory there is.
_BAND_BYTES = 1 << 25
# Less is done sooner than it is scheduled.
_LEAST_CELLS_A_TASK = 1 << 19

#: The blocks of a band of a dense matrix: each with its rows, counted from the top of the matrix.
Blocks = Iterable[tuple[slice, Array]]


class Route(NamedTuple):
    """How a pass goes: each task's bands of rows, and ``blocks(band, memo)`` to read one."""

    blocks: Callable[[slice, Memo], Iterable[Any]]
    shares: Shares
    task_bytes: int | None = None


@contextmanager
def one_pass(name: str) -> Iterator[None]:
    """Count all that is read within the block as one pass over the input."""
    with job(name) as running:
        running.passes = counted = running.passes + 1
        outer = running.open_pass
        running.open_pass = outer or counted
        try:
            yield
        finally:
            running.open_pass = outer
        running.passes = counted


def traverse(
    name: str,
    route: Route,
    visit: Callable[..., Any],
    outputs: Sequence[Output] = (),
    *,
    combine: Combine = add_up,
    local: bool = False,
) -> Swept:
    """One pass of ``visit(band, blocks, *output_bands)``. See `sweep`."""
    blocks, shares, task_bytes = route

    def on_band(band: slice, memo: Memo, *out: Array) -> Any:
        return visit(band, blocks(band, memo), *out)

    with one_pass(name):
        return sweep_bands(
            name, on_band, shares, outputs, combine=combine, task_bytes=task_bytes, local=local
        )


def cell_route(
    A: Source,
    bytes_a_row: int = 0,
    *,
    work_bytes: int = 0,
    least_rows: int = 0,
    multiple: int = 1,
    refused: Callable[[Array], Array] | None = None,
) -> Route:
    """The `Blocks` of a dense matrix, which are whole rows in their stored dtype.

    The visitor holds `bytes_a_row` for each row of a band, whose height is a `multiple`, and
    `work_bytes` for each row of a block. Cells for which `refused` is true are errors.
    """
    reader, columns = A.cells(Walk(0, bytes_a_row)), slice(0, A.shape[1])
    step = multiple if multiple > 1 else block_rows(reader.extent[1], work_bytes, least_rows)

    def blocks(band: slice, memo: Memo) -> Blocks:
        for rows in cut(band, step):
            window = reader.read(rows, columns, memo)
            if refused is not None:
                refuse_cells(reader, refused(window), window, rows.start, 0)
            yield rows, window

    height = max(_band_rows(reader, A.shape[0], bytes_a_row), min(least_rows, step))
    return Route(blocks, share_out(A.shape[0], math.ceil(height / multiple) * multiple))


def entry_route(reader: EntryReader, n_rows: int, columns: slice, bytes_a_row: int = 0) -> Route:
    """The pieces of `Entries` within `columns`, whose rows count from the top of their band."""
    even = reader.costs is None
    height = _band_rows(reader, n_rows, bytes_a_row) if even else reader.grain[0]
    shares = share_out(n_rows, height, reader.costs)
    return Route(lambda band, memo: reader.read(band, columns, memo), shares)


def block_rows(width: int, work_bytes: int = 0, least: int = 0) -> int:
    """Few enough dense rows to stay in cache, but enough to pay for visiting the short side."""
    plan, size = current_plan(), 4 * 8 * width + work_bytes  # a block and temporaries, as float64
    plan.require_for_each_task(size, "One row of this matrix")
    rows = max(min(max(_CELLS_IN_CACHE // width, 64), 1 << 13), least)
    rows = min(rows, plan.task_bytes // size)
    return rows // 16 * 16 or max(rows, 1)


def rows_a_task(n_rows: int, n_cells: int, bytes_a_row: int, turns: int = 4) -> int:
    """The height of a band that fits in a task, and gives each worker a few `turns`."""
    plan = current_plan()
    tasks = min(turns * plan.workers, max(n_cells // _LEAST_CELLS_A_TASK, 1))
    fitting = min(plan.task_bytes // 2, _BAND_BYTES) // max(bytes_a_row, 1)
    return max(min(math.ceil(n_rows / tasks), fitting), 1)


def refuse_cells(reader: CellReader, wrong: Array, window: Array, top: int, left: int) -> None:
    """Name the first cell that is `wrong`, as it stands in the matrix that was opened."""
    if wrong.any():
        row, column = np.unravel_index(np.argmax(wrong), wrong.shape)
        missing = np.isnan(window[row, column])
        row, column = (left + column, top + row) if reader.flipped else (top + row, left + column)
        raise NotFiniteError(
            f"The matrix holds {'NaN' if missing else 'infinity'} at row {row}, column "
            f"{column}, counting from 0, so its products are not finite."
            + (" For NaN that means missing, use PCA or MatrixCompletion." if missing else "")
        )


def _band_rows(reader: Reader[Any], n_rows: int, bytes_a_row: int) -> int:
    grain = reader.grain[0]
    return max(rows_a_task(n_rows, math.prod(reader.extent), bytes_a_row) // grain, 1) * grain

"""A copy of a study's rows in scratch, sorted so that the rows of a level lie together.

One pass cuts each block into ranges of keys, and each range is then gathered into a file. Disk is
16 bytes a cell while that lasts, and 8 afterwards.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamsvd import engine
from streamsvd.engine import Array, Scratch

from .rehearsal import end_if_rehearsing
from .rows import Batch, Key, Level
from .study import Study, Total

#: The column that rows are sorted by. Its values are spread evenly over (0, 1).
ORDER = "<order>"
_LEAST_ROWS_A_FILE, _MOST_ROWS_A_FILE = 1000, 1 << 19


@dataclass(frozen=True)
class CellLayout:
    """How rows become a matrix of numbers and back. Text is a position among its `levels`."""

    names: tuple[str, ...]
    levels: Mapping[str, Sequence[Level]]
    has_weights: bool
    has_clusters: bool

    @property
    def width(self) -> int:
        return len(self.names) + 1 + self.has_weights + self.has_clusters

    def packed(self, rows: Batch) -> Array:
        """Shape (rows, width). The first of the `names` is the first column."""
        columns = [
            rows.codes(n, self.levels[n]) if n in self.levels else rows[n] for n in self.names
        ]
        others = [part for part in (rows.index, rows.weights, rows.clusters) if part is not None]
        return np.column_stack([*columns, *others])

    def unpacked(self, columns: Array) -> Batch:
        """From shape (width, rows)."""
        parts = iter(columns)
        block: dict[str, Any] = dict(zip(self.names, parts, strict=False))
        for name, levels in self.levels.items():
            block[name] = pa.array(levels, pa.string()).take(block[name].astype(np.intp))
        index = next(parts).astype(np.intp)
        weights = next(parts) if self.has_weights else None
        return Batch(index, block, weights, next(parts) if self.has_clusters else None)


class SortPlan(NamedTuple):
    """For one stratum of about `n_rows`. `prepared` gives its rows the layout's columns."""

    layout: CellLayout
    n_rows: int
    prepared: Callable[[Batch], Batch]


class _Cut(NamedTuple):
    """A block's file, and the row of it at which each range of keys starts."""

    name: str
    starts: Array


@dataclass(frozen=True)
class SortedRows:
    """`files` has each file's name and rows. Rows with one value of `ORDER` share a file."""

    scratch: Scratch
    layout: CellLayout
    files: list[tuple[str, int]]

    def fold(
        self, name: str, visit: Callable[[Batch], Total], combine: Callable[[Total, Total], Total]
    ) -> Total:
        """As `Study.total`, with a file as a block."""

        def on_share(positions: Array) -> Any:
            return engine.combined(map(visit, self._blocks(positions)), combine)

        count = engine.current_plan().count_tasks(len(self.files))
        shares = np.array_split(np.arange(len(self.files)), count)
        found: Total = engine.combined(engine.run(name, on_share, shares), combine)
        return found

    def _blocks(self, positions: Array) -> Iterator[Batch]:
        for name, n_rows in (self.files[position] for position in positions):
            engine.stop_if_cancelled()
            columns = np.empty((self.layout.width, n_rows))
            _read(self.scratch, name, columns, 0)
            yield self.layout.unpacked(columns)


def sorted_copies(
    study: Study, by: Sequence[str], plans: Mapping[Key, SortPlan]
) -> dict[Key, Study]:
    """For each stratum of the columns `by`, a study whose passes read its sorted rows. One pass."""
    size = sum(16 * plan.layout.width * plan.n_rows for plan in plans.values())
    engine.require_space(size, "Sorting the rows by their fixed effects")
    end_if_rehearsing(
        f"one that sorts the rows by their fixed effects, in {engine.format_size(size)} of "
        "scratch; then several over that copy, the first of which sets the regression's size"
    )
    room = engine.current_plan().items_a_task(24 * max(p.layout.width for p in plans.values()))
    height = min(max(room, _LEAST_ROWS_A_FILE), _MOST_ROWS_A_FILE)
    numbers = {key: number for number, key in enumerate(plans)}
    n_ranges = {key: plan.n_rows // height + 1 for key, plan in plans.items()}
    blocks, copies = Scratch("blocks"), {}

    def cut(block: Batch) -> dict[Key, list[_Cut]]:
        cuts = {}
        for key, members in block.grouped(by):
            rows, name = plans[key].prepared(members), f"{numbers[key]}-{members.index[0]}"
            ranges = (rows[ORDER] * n_ranges[key]).astype(np.min_scalar_type(n_ranges[key]))
            if len(rows):
                cells = plans[key].layout.packed(rows).take(np.argsort(ranges, kind="stable"), 0)
                (blocks.location / name).write(cells.data)
                counts = np.bincount(ranges, minlength=n_ranges[key])
                cuts[key] = [_Cut(name, np.append(0, np.cumsum(counts)).astype(np.int32))]
        return cuts

    with blocks:
        found = study.write_rows("sort", cut)
        for key, plan in plans.items():
            scratch = Scratch("sorted")
            gather = partial(_gathered, blocks, found.pop(key), scratch, plan.layout.width)
            count = engine.current_plan().count_tasks(n_ranges[key])
            parts = engine.run("gather", gather, np.array_split(np.arange(n_ranges[key]), count))
            copy = SortedRows(scratch, plan.layout, engine.combined(parts))
            copies[key] = replace(study, copy=copy)
    return copies


def _gathered(
    blocks: Scratch, cuts: Sequence[_Cut], target: Scratch, width: int, ranges: Array
) -> list[tuple[str, int]]:
    """Write each of these ranges of keys as one sorted file, column by column."""
    files = []
    for number in ranges.tolist():
        engine.stop_if_cancelled()
        spans = [(name, int(starts[number]), int(starts[number + 1])) for name, starts in cuts]
        cells, filled = np.empty((sum(stop - start for _, start, stop in spans), width)), 0
        for name, start, stop in spans:
            if stop > start:
                _read(blocks, name, cells[filled : filled + stop - start], start)
                filled += stop - start
        if len(cells):
            cells = cells.take(np.argsort(cells[:, 0], kind="stable"), axis=0)
            (target.location / str(number)).write(np.ascontiguousarray(cells.T).data)
            files.append((str(number), len(cells)))
    return files


def _read(scratch: Scratch, name: str, out: Array, first_line: int) -> None:
    file = scratch.location / name
    if file.read_into(out, start=first_line * out.strides[0]) != out.nbytes:
        raise engine.ResourceError(f"The scratch file {file} was cut short while it was in use.")

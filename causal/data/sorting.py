"""A copy of a study's rows in scratch, sorted so that the rows of a level lie together.

One pass cuts each block into ranges of keys, and each range is then gathered into a file. Disk is
twice the rows' size while that lasts. A column takes 4 bytes a row if that loses nothing, or 8.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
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
CLUSTERS, _INDEX, _WEIGHTS = "<clusters>", "<index>", "<weights>"
_LEAST_ROWS_A_FILE, _MOST_ROWS_A_FILE = 1000, 1 << 19


@dataclass(frozen=True)
class CellLayout:
    """How rows become records and back. Text is a position among its `levels`.

    `clusters` names the field that has the keys of the clusters.
    """

    record: np.dtype[np.void]
    names: tuple[str, ...]
    levels: Mapping[str, Sequence[Level]]
    clusters: str

    @classmethod
    def of(
        cls,
        study: Study,
        names: Sequence[str],
        levels: Mapping[str, Sequence[Level]],
        narrow: Collection[str],
        clusters: str,
    ) -> "CellLayout":
        """The `narrow` columns are exact in single precision."""
        kinds = {name: "f4" if name in narrow or name in levels else "f8" for name in names}
        kinds |= {clusters: "f8", _INDEX: "u4" if study.table.shape[0] < 2**32 else "i8"}
        kinds |= {_WEIGHTS: "f8"} if study.sampling.weights else {}
        return cls(np.dtype(list(kinds.items())), tuple(names), levels, clusters)

    @property
    def width(self) -> int:
        return len(self.record.names or ())

    def packed(self, rows: Batch) -> Array:
        records = np.empty(len(rows), self.record)
        fields = rows.columns | {name: rows.codes(name, of) for name, of in self.levels.items()}
        fields |= {_INDEX: rows.index, _WEIGHTS: rows.weights, CLUSTERS: rows.clusters}
        for name in self.record.names or ():
            records[name] = fields[name]
        return records

    def unpacked(self, records: Array) -> Batch:
        fields: dict[str, Any] = {
            name: records[name].astype(np.intp if name in (_INDEX, *self.levels) else float)
            for name in self.record.names or ()
        }
        for name, levels in self.levels.items():
            fields[name] = pa.array(levels, pa.string()).take(fields[name])
        block = {name: fields[name] for name in self.names}
        return Batch(fields[_INDEX], block, fields.get(_WEIGHTS), fields[self.clusters])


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
        self,
        name: str,
        visit: Callable[[Batch], Total],
        combine: Callable[[Total, Total], Total],
        most_tasks: int,
    ) -> Total:
        """As `Study.total`, with a file as a block."""

        def on_share(positions: Array) -> Any:
            return engine.combined(map(visit, self.blocks(positions)), combine)

        count = min(most_tasks, len(self.files))
        shares = np.array_split(np.arange(len(self.files)), count)
        found: Total = engine.combined(engine.run(name, on_share, shares), combine)
        return found

    def blocks(self, positions: Iterable[int] | None = None) -> Iterator[Batch]:
        """Those of some files, by default all."""
        for name, n_rows in self.files if positions is None else (self.files[p] for p in positions):
            engine.stop_if_cancelled()
            records = np.empty(n_rows, self.layout.record)
            read_scratch(self.scratch, name, records.view(np.uint8))
            yield self.layout.unpacked(records)


def sorted_copies(
    study: Study, by: Sequence[str], plans: Mapping[Key, SortPlan], later_bytes: int
) -> dict[Key, Study]:
    """For each stratum of the columns `by`, a study whose passes read its sorted rows. One pass.

    The fit goes on to take `later_bytes` of scratch beside the copies.
    """
    copied = sum(plan.layout.record.itemsize * plan.n_rows for plan in plans.values())
    size = copied + max(copied, later_bytes)
    engine.require_space(size, "Sorting the rows by their fixed effects")
    end_if_rehearsing(
        "one that sorts the rows by their fixed effects, in at most "
        f"{engine.format_size(size)} of scratch; then several over that copy"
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
                records = plans[key].layout.packed(rows).take(np.argsort(ranges, kind="stable"))
                (blocks.location / name).write(records.view(np.uint8).data)
                counts = np.bincount(ranges, minlength=n_ranges[key])
                cuts[key] = [_Cut(name, np.append(0, np.cumsum(counts)).astype(np.int32))]
        return cuts

    with blocks:
        found = study.write_rows("sort", cut)
        for key, plan in plans.items():
            scratch = Scratch("sorted")
            gather = partial(_gathered, blocks, found.pop(key), scratch, plan.layout.record)
            count = engine.current_plan().count_tasks(n_ranges[key])
            parts = engine.run("gather", gather, np.array_split(np.arange(n_ranges[key]), count))
            copy = SortedRows(scratch, plan.layout, engine.combined(parts))
            copies[key] = replace(study, copy=copy)
    return copies


def _gathered(
    blocks: Scratch, cuts: Sequence[_Cut], target: Scratch, record: np.dtype[np.void], ranges: Array
) -> list[tuple[str, int]]:
    """Write each of these ranges of keys as one sorted file."""
    files, size = [], record.itemsize
    for number in ranges.tolist():
        engine.stop_if_cancelled()
        spans = [(name, int(starts[number]), int(starts[number + 1])) for name, starts in cuts]
        raw, filled = np.empty(size * sum(stop - start for _, start, stop in spans), np.uint8), 0
        for name, start, stop in spans:
            if length := size * (stop - start):
                read_scratch(blocks, name, raw[filled : filled + length], start=size * start)
                filled += length
        if len(records := raw.view(record)):
            records = records.take(_stable_order(records[ORDER]))
            (target.location / str(number)).write(records.view(np.uint8).data)
            files.append((str(number), len(records)))
    return files


def _stable_order(keys: Array) -> Array:
    """Two radix sorts of evenly spread keys leave little for the slower sort of floats."""
    coarse = ((keys - keys.min()) * (2**24 / (1.001 * np.ptp(keys) + 1e-100))).astype(np.uint32)
    order = np.argsort(coarse.astype(np.uint8), kind="stable")
    order = order[np.argsort((coarse >> 8).astype(np.uint16)[order], kind="stable")]
    return order[np.argsort(keys[order], kind="stable")]


def read_scratch(scratch: Scratch, name: str, *buffers: Array, start: int = 0) -> None:
    """Fill the `buffers` in turn from byte `start` of a file."""
    file = scratch.location / name
    if file.read_into(*buffers, start=start) != sum(buffer.nbytes for buffer in buffers):
        raise engine.ResourceError(f"The scratch file {file} was cut short while it was in use.")

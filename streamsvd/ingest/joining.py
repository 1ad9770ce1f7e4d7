"""A stored matrix and new sorted entries, read together as the keys of one larger matrix.

Ids are in ascending order, so new ones shift the stored rows and columns but never reorder them.
The stored entries are read twice, to count and to merge, and are never copied to scratch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streamsvd.ingest.runs import Runs, Window
from streamsvd.ingest.sorting import RepeatedEntry, Sorter, merge_rule
from streamsvd.ingest.stages import batches
from streamsvd.kernels import sorting as kernels
from streamsvd.kernels.spans import Array, cut
from streamsvd.runtime.memory import pool
from streamsvd.runtime.scheduler import run
from streamsvd.storage.arrays import Panel
from streamsvd.storage.tiles import Tiles

# A task that writes reads whole cells, so each of its ends wastes this share of its work at most.
_CELLS_A_TASK = 32


class Shift(NamedTuple):
    """The new `positions` of the stored rows, and how many of them are `before` each new tile."""

    positions: Panel
    before: Array

    @classmethod
    def of(cls, positions: Panel, length: int, tile_side: int) -> "Shift":
        edges = np.arange(0, length + tile_side, tile_side)
        spans = cut(slice(0, positions.shape[0]), 1 << 18)
        counts = (positions.read(span.start, span.stop).searchsorted(edges) for span in spans)
        return cls(positions, sum(counts, np.zeros(len(edges), np.int64)))


@dataclass(frozen=True)
class Shifted:
    """One orientation of the stored matrix, under the keys of the larger one.

    The values of `tiles` have a column for each of those of the new entries.
    """

    tiles: Tiles
    rows: Shift
    columns: Shift
    sorter: Sorter

    def blocks(self, low: int, high: int) -> Iterator[tuple[Array, Array]]:
        """The keys from `low` up to `high`, in no order, and their values."""
        _, across, height, width = self.sorter.bits
        first, last = low >> (height + width), (high - 1) >> (height + width)
        n_stripes, n_across = len(self.rows.before) - 1, len(self.columns.before) - 1
        for stripe in range(first >> across, min((last >> across) + 1, n_stripes)):
            tiles = np.clip(
                [first - (stripe << across), last + 1 - (stripe << across)], 0, n_across
            )
            rows, columns = self.rows.before[stripe : stripe + 2], self.columns.before[tiles]
            if rows[0] < rows[1] and columns[0] < columns[1]:
                yield from self._rectangle(range(*rows), range(*columns), low, high)

    def _rectangle(
        self, rows: range, columns: range, low: int, high: int
    ) -> Iterator[tuple[Array, Array]]:
        (height, width), (n_rows, n_columns) = self.tiles.tile_shape, self.tiles.shape
        left = columns.start // width * width
        for top in range(rows.start // height * height, rows.stop, height):
            new_rows = self.rows.positions.read(top, min(top + height, n_rows))
            wanted = rows.start - top, rows.stop - top
            for part in self.tiles.runs(top // height, range(left, columns.stop)):
                values = np.empty((0, 0)) if part.values is None else part.values
                # In a very sparse matrix, one chunk spans more columns than a task can hold.
                groups = part.first_columns // max(self.sorter.capacity, width)
                edges = [0, *(np.flatnonzero(np.diff(groups)) + 1), len(groups)]
                for group in map(slice, edges, edges[1:]):
                    firsts = part.first_columns[group] + left
                    span = int(firsts[0]), min(int(firsts[-1]) + width, n_columns)
                    keys = pool.empty((len(part.entries),), np.uint64)
                    kept = np.empty((len(keys), values.shape[1]))
                    count = kernels.shift_keys(
                        (part.entries, values, part.starts[group], part.stops[group]),
                        firsts - span[0],
                        (new_rows, self.columns.positions.read(*span)),
                        wanted,
                        (np.uint64(low), np.uint64(high)),
                        self.sorter.bits,
                        keys,
                        kept,
                    )
                    yield keys[:count], kept[:count]


class StoredAlready(NamedTuple):
    """How many new entries are stored already, how many of those are loops, and where one is."""

    entries: int
    loops: int
    example: tuple[int, int] | None


class _Cells(NamedTuple):
    """Neighbouring cells: a window of the new entries, and the places that the cells fill."""

    window: Window
    places: range


@dataclass(frozen=True)
class Joined:
    """`stored` and `new` entries in one order. An entry of both is merged by `repeats`.

    Cell ``i`` holds the keys from ``cuts[i]``, and ``below[i]`` distinct keys come before it.
    With `halve`, the new values off the diagonal are halved.
    """

    stored: Shifted
    new: Runs
    repeats: str
    cuts: Array
    below: Array
    halve: bool = False

    @classmethod
    def of(cls, stored: Shifted, new: Runs, repeats: str) -> tuple["Joined", StoredAlready]:
        """Count the entries, in one pass."""
        _, across, height, width = stored.sorter.bits
        stripes = np.arange(len(stored.rows.before), dtype=np.uint64)
        lows = [window.low for window in new.even_windows(stored.sorter.capacity // 2)]
        cuts = np.union1d(stripes << np.uint64(across + height + width), np.array(lows, np.uint64))
        census = _Census(replace(stored, tiles=replace(stored.tiles, values=None)), new)
        windows = new.windows(cuts[:-1], cuts[1:])
        counted = run("count", census.count, windows, task_bytes=stored.sorter.task_bytes)
        firsts, sizes = zip(*(cell for cells, _ in counted for cell in cells), strict=True)
        entries, loops, examples = zip(*(overlap for _, overlap in counted), strict=True)
        edges, below = np.array([*firsts, cuts[-1]], np.uint64), np.cumsum([0, *sizes])
        overlap = StoredAlready(sum(entries), sum(loops), next(filter(None, examples), None))
        return cls(stored, new, repeats, edges, below), overlap

    @property
    def total(self) -> int:
        return int(self.below[-1])

    def covering_windows(self, ranges: Sequence[range]) -> list[_Cells]:
        firsts = self.below.searchsorted([places.start for places in ranges], "right") - 1
        lasts = self.below.searchsorted([places.stop for places in ranges])
        windows = self.new.windows(self.cuts[firsts], self.cuts[lasts])
        return list(map(_Cells, windows, map(range, self.below[firsts], self.below[lasts])))

    def read(self, window: _Cells) -> tuple[Array, Array, int]:
        bits, (low, high, _) = self.stored.sorter.bits, window.window
        new_keys, new_values, _ = self.new.read(window.window)
        if self.halve:
            kernels.halve_off_diagonal(new_keys, new_values, bits)
        keys = pool.empty((len(window.places) + len(new_keys),), np.uint64)
        values, used = np.empty((len(keys), new_values.shape[1])), 0
        for some_keys, some_values in self.stored.blocks(int(low), int(high)):
            room = slice(used, used := used + len(some_keys))
            keys[room], values[room] = some_keys, some_values
        room = slice(used, used := used + len(new_keys))
        keys[room], values[room] = new_keys, new_values
        keys, values = keys[:used], values[:used]
        kernels.sort_entries(keys, values)
        if used > len(window.places):
            self._merge(keys, values)
        return keys[: len(window.places)], values[: len(window.places)], window.places.start

    def _merge(self, keys: Array, values: Array) -> None:
        if self.repeats != "mean":
            kernels.merge_repeats(keys, values, merge_rule(self.repeats))
            return
        pairs = np.flatnonzero(keys[1:] == keys[:-1])
        (old, n_old), (new, n_new) = values[pairs].T, values[pairs + 1].T
        if not n_old.all():
            key = int(keys[pairs[n_old.argmin()]])
            raise RepeatedEntry(*kernels.key_position(key, self.stored.sorter.bits))
        count = n_old + n_new
        values[pairs + 1] = np.column_stack([(old * n_old + new * n_new) / count, count])
        kernels.merge_repeats(keys, values, kernels.LAST)


@dataclass(frozen=True)
class _Census:
    stored: Shifted
    new: Runs

    def count(self, window: Window) -> tuple[list[tuple[int, int]], StoredAlready]:
        """The first key and the size of each cell of a window, which lies within one stripe."""
        bits, keys = self.stored.sorter.bits, self.new.read(window)[0]
        is_stored = np.zeros(len(keys), bool)
        span = int(window.low), int(window.high)
        cells = self._cells(*span, bits[2] + bits[3], keys, kernels.key_filter(keys), is_stored)
        shared = keys[is_stored]
        example = kernels.key_position(int(shared[0]), bits) if len(shared) else None
        _, loops = kernels.transpose_keys(shared, np.empty((len(shared), 0)), bits, True)
        return cells, StoredAlready(len(shared), loops, example)

    def _cells(
        self, low: int, high: int, shift: int, keys: Array, marks: Array, is_stored: Array
    ) -> list[tuple[int, int]]:
        """Count by tile and, within a tile that is too large for a cell, by row."""
        first, row_shift = low >> shift, self.stored.sorter.bits[3]
        sizes = np.zeros(((high - 1) >> shift) - first + 1, np.int64)
        for block, _ in self.stored.blocks(low, high):
            kernels.tally_keys(block, shift, first, sizes, keys, marks, is_stored)
        part = slice(*keys.searchsorted(np.array([low, high], np.uint64)))
        added = (keys[part][~is_stored[part]].view(np.int64) >> shift) - first
        sizes += np.bincount(added, minlength=len(sizes))
        capacity, cells = self.stored.sorter.capacity, []
        groups = batches(sizes.tolist(), capacity / _CELLS_A_TASK)
        starts = [max((first + group.start) << shift, low) for group in groups]
        for group, (start, stop) in zip(groups, pairwise([*starts, high]), strict=True):
            size = int(sizes[group].sum())
            if size > capacity // 4 and shift > row_shift:
                start = max((first + group.start + int(sizes[group].argmax())) << shift, low)
                stop = min(((start >> shift) + 1) << shift, stop)
                cells += self._cells(start, stop, row_shift, keys, marks, is_stored)
            else:
                cells.append((start, size))
        return cells

"""A stored matrix under the keys of a larger one.

Ids are in ascending order, so new ones shift the stored rows and columns but never reorder them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from streamsvd.ingest.sorting import Sorter
from streamsvd.kernels.joining import Moved
from streamsvd.kernels.spans import Array, cut
from streamsvd.storage.arrays import ChunkedArray, Panel, row_bytes
from streamsvd.storage.tiles import Tiles

# Positions or counts that are held at a time: 2 MB at most, which any memory limit allows.
_BLOCK = 1 << 18


class Shift(NamedTuple):
    """The new `positions` of the stored rows, and how many of them are `before` each new tile."""

    positions: Panel
    before: Array

    @classmethod
    def of(cls, positions: Panel, length: int, tile_side: int) -> "Shift":
        edges = np.arange(0, length + tile_side, tile_side, dtype=np.uint32)
        spans = cut(slice(0, positions.shape[0]), _BLOCK)
        blocks = (positions.read(span.start, span.stop).view(np.uint32) for span in spans)
        return cls(positions, np.sum([block.searchsorted(edges) for block in blocks], axis=0))


@dataclass(frozen=True)
class Shifted:
    """One orientation. `sorter` is that of the larger matrix.

    `per_entry` has the store's entries, and any values and repeats, which are chunked alike.
    """

    tiles: Tiles
    rows: Shift
    columns: Shift
    sorter: Sorter
    per_entry: Sequence[ChunkedArray]

    def stripe_sizes(self) -> Array:
        """The stored entries in each new stripe."""
        counts, below = self.tiles.counts, np.zeros(len(self.rows.before), np.int64)
        assert counts is not None
        for span in cut(slice(0, counts.shape[0]), _BLOCK):
            ends = np.append(0, counts.read(span.start, span.stop).cumsum())
            below += ends[np.clip(self.rows.before - span.start, 0, len(ends) - 1)]
        return np.diff(below)

    def for_task(self) -> "Shifted":
        """With its latest chunks kept, as two new stripes draw on each stored one."""
        entries = self.per_entry[0]
        n_kept = self.sorter.task_bytes // (5 * entries.chunk_rows * row_bytes(entries))
        return replace(self, tiles=replace(self.tiles, entries=_Recent(entries, max(n_kept, 1))))

    def release(self, first: int, stripe: int) -> None:
        """Free the cached chunks that `stripe` was the last to need, of those from `first` on.

        The new store is then written into the memory that held the old one. That halves what an
        append takes from the system's cache, and in a virtual machine such memory is up to ten
        times as quick to fill as any other.
        """
        before = self._chunks_within(first, stripe)
        chunks = self._chunks_within(first, stripe + 1)[len(before) :]
        for array in self.per_entry:
            array.release_pages(chunks)

    def _chunks_within(self, first: int, stop: int) -> range:
        """The chunks on which only the new stripes from `first` up to `stop` draw."""
        height, offsets = self.tiles.tile_shape[0], self.tiles.offsets
        top = math.ceil(self.rows.before[first] / height)
        bottom = int(self.rows.before[stop]) // height
        if top >= bottom:
            return range(0)
        start, end = offsets.read(top, top + 1)[0, 0], offsets.read(bottom - 1, bottom)[0, -1]
        step = self.per_entry[0].chunk_rows
        return range(math.ceil(start / step), end // step)

    def pieces(self, low: int, high: int) -> Iterator[tuple[Moved, Array | None]]:
        """Tiles that cover the keys from `low` up to `high`, in one stripe, and their values."""
        _, across, height, width = self.sorter.bits
        stripe, first = divmod(low >> (height + width), 1 << across)
        last = ((high - 1) >> (height + width)) - (stripe << across)
        rows = range(*self.rows.before[stripe : stripe + 2])
        columns = range(*self.columns.before.take([first, last + 1], mode="clip"))
        (height, width), (n_rows, n_columns) = self.tiles.tile_shape, self.tiles.shape
        left = columns.start // width * width
        for top in range(
            rows.start // height * height, rows.stop if rows and columns else 0, height
        ):
            new_rows = self.rows.positions.read(top, min(top + height, n_rows))
            wanted = rows.start - top, rows.stop - top, width
            for part in self.tiles.runs(top // height, range(left, columns.stop)):
                # In a very sparse matrix, one chunk spans more columns than a task can hold.
                groups = part.first_columns // max(self.sorter.capacity, width)
                edges = [0, *(np.flatnonzero(np.diff(groups)) + 1), len(groups)]
                for group in map(slice, edges, edges[1:]):
                    firsts = part.first_columns[group] + left
                    reach = int(firsts[0]), min(int(firsts[-1]) + width, n_columns)
                    tiles = part.entries, part.starts[group], part.stops[group], firsts - reach[0]
                    new_columns = self.columns.positions.read(*reach)
                    yield Moved(*tiles, new_rows, new_columns, *wanted), part.values


class _Recent:
    """A chunked array that is read within one chunk at a time, and keeps the last few."""

    def __init__(self, array: ChunkedArray, n_kept: int) -> None:
        self.shape, self.dtype, self.chunk_rows = array.shape, array.dtype, array.chunk_rows
        self._chunk = lru_cache(n_kept)(array.load_chunk)

    def read(self, start: int, stop: int) -> Array:
        index, first = divmod(start, self.chunk_rows)
        return self._chunk(index)[first : first + stop - start]

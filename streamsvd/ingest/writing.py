"""The last stage of an ingest: sorted runs become the arrays of the tile format."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamsvd.errors import InputError
from streamsvd.ingest.runs import Runs, Window
from streamsvd.ingest.sorting import Sorter
from streamsvd.kernels.sorting import Bits, halve_off_diagonal, split_keys
from streamsvd.kernels.spans import Array, cut
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import run
from streamsvd.storage.arrays import ChunkedArray
from streamsvd.storage.group import StoreWriter
from streamsvd.storage.tiles import TileArrays, create_tiles


class _Written(NamedTuple):
    """What one task saw of the tiles and rows. Its neighbours may share the first and last."""

    file: Location
    entries: range
    n_tiles: int
    n_rows: int
    rows: range

    def load(self) -> tuple[Array, Array, Array]:
        tiles, rows = np.empty((self.n_tiles, 2), np.int64), np.empty((self.n_rows, 2), np.int32)
        sums = np.empty(self.n_rows)
        self.file.read_into(tiles, rows, sums)
        return tiles, rows, sums


def write_tiles(
    writer: StoreWriter,
    sorter: Sorter,
    runs: Runs,
    dtype: np.dtype[Any],
    folder: Location,
    *,
    transpose: bool = False,
    halve: bool = False,
) -> None:
    """Write the orientation that `runs` holds, using `folder` for what tasks share.

    With `halve`, values off the diagonal are halved.
    """
    sorter = sorter.T if transpose else sorter
    shape, bits, counted = sorter.shape, sorter.bits, sorter.merging.keeps_counts
    stored = dtype if sorter.merging.weighted else None
    arrays = create_tiles(
        writer, shape, sorter.tile, runs.total, stored, transpose=transpose, repeats=counted
    )
    orientation = _Orientation(arrays, runs, bits, halve, sorter.merging.gaps, folder)
    ranges = _whole_chunks(arrays.entries, sorter.capacity)
    items = list(zip(ranges, runs.covering_windows(ranges), strict=True))
    written = run("write", orientation.write_entries, items, task_bytes=sorter.task_bytes)

    stripes = _whole_chunks(arrays.offsets, sorter.capacity // arrays.offsets.shape[1])
    tasks = [partial(orientation.write_offsets, written, part) for part in stripes]
    rows = _whole_chunks(arrays.counts, sorter.capacity // 2)
    tasks += [partial(orientation.write_degrees, written, part) for part in rows]
    if shape[0] <= sorter.capacity // 8:  # not worth a round of scheduling
        for task in tasks:
            task()
    else:
        run("write", operator.call, tasks, task_bytes=sorter.task_bytes)


@dataclass(frozen=True)
class _Orientation:
    arrays: TileArrays
    runs: Runs
    bits: Bits
    halve: bool
    gaps: bool
    folder: Location

    def write_entries(self, item: tuple[range, Window]) -> _Written:
        places, window = item
        keys, values, below = self.runs.read(window)
        part = slice(places.start - below, places.stop - below)
        keys, values = keys[part], values[part]
        if self.halve:
            halve_off_diagonal(keys, values, self.bits)
        if self.arrays.values is not None:
            stored = as_stored(values[:, 0], self.arrays.values.dtype, self.gaps)
            self.arrays.values.write(places.start, stored)
            values[:, 0] = stored  # so that degrees are the sums of what is stored
        if self.arrays.repeats is not None:
            self.arrays.repeats.write(places.start, repeat_counts(values[:, 1]))

        entries, sums = np.empty(len(keys), np.uint32), np.empty(len(keys))
        tiles, rows = np.empty((len(keys), 2), np.int64), np.empty((len(keys), 2), np.int32)
        n_tiles, n_rows = split_keys(keys, values, self.bits, entries, tiles, rows, sums)
        self.arrays.entries.write(places.start, entries.view(np.uint16).reshape(-1, 2))
        file = self.folder / str(places.start)
        file.write(tiles[:n_tiles], rows[:n_rows], sums[:n_rows])
        return _Written(file, places, n_tiles, n_rows, range(rows[0, 0], rows[n_rows - 1, 0] + 1))

    def write_offsets(self, written: Sequence[_Written], stripes: range) -> None:
        """A tile's offset is the number of entries, over all tasks, in the tiles before it."""
        _, tile_columns, height, _ = self.bits
        wanted = np.arange(stripes.start, stripes.stop)[:, None] << tile_columns
        wanted = wanted + np.arange(self.arrays.offsets.shape[1])
        offsets = np.zeros(wanted.shape, np.int64)
        for seen in written:
            first = (seen.rows.start >> height) - stripes.start
            last = (seen.rows[-1] >> height) - stripes.start
            if last >= 0 and first < len(stripes):
                tiles, part = seen.load()[0], slice(max(first, 0), last + 1)
                starts = np.append(tiles[:, 1], len(seen.entries))
                offsets[part] += starts[tiles[:, 0].searchsorted(wanted[part])]
            offsets[max(last + 1, 0) :] += len(seen.entries)
        self.arrays.offsets.write(stripes.start, offsets)

    def write_degrees(self, written: Sequence[_Written], wanted: range) -> None:
        counts, sums = np.zeros(len(wanted), np.int64), np.zeros(len(wanted))
        for seen in written:
            if seen.rows.start < wanted.stop and wanted.start < seen.rows.stop:
                _, rows, row_sums = seen.load()
                part = slice(*rows[:, 0].searchsorted([wanted.start, wanted.stop]))
                local = rows[part, 0] - wanted.start
                counts[local] += rows[part, 1]
                sums[local] += row_sums[part]
        self.arrays.counts.write(wanted.start, counts)
        self.arrays.sums.write(wanted.start, sums)


def as_stored(values: Array, dtype: np.dtype[Any], gaps: bool = False) -> Array:
    with np.errstate(over="ignore"):
        stored = values.astype(dtype)
    if np.isinf(stored).any() if gaps else not np.isfinite(stored).all():
        raise InputError(
            f"A weight, or a sum of repeated ones, is too large for {stored.dtype}. "
            "Rescale the weights, or pass dtype='float64'."
        )
    return stored


def repeat_counts(counts: Array) -> Array:
    """0 stands for a count that is not known."""
    return np.where(counts < 2**32, counts, 0).astype(np.uint32)


def _whole_chunks(array: ChunkedArray, about: int) -> list[range]:
    step = max(about // array.chunk_rows, 1) * array.chunk_rows
    return [range(array.shape[0])[part] for part in cut(slice(0, array.shape[0]), step)]

"""Sorted runs of keys and values in scratch, and cutting many runs into ranges of keys.

Each run lists the first key of every `stride`. Ranges are chosen from those samples, so their
sizes are bounded however the keys are spread.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamsvd.kernels.sorting import sort_entries
from streamsvd.kernels.sorting_bits import pack, unpack
from streamsvd.kernels.spans import Array
from streamsvd.runtime.location import Location

_PAST_ALL_KEYS = np.uint64(2**64 - 1)


class Window(NamedTuple):
    """The keys from `low` up to `high`, and where to look for them.

    `spans` has a row for each run: its first and last entry, then its first and last byte.
    """

    low: np.uint64
    high: np.uint64
    spans: Array


def write_run(file: Location, keys: Array, values: Array, stride: int) -> None:
    """The file holds the values, then the samples and their blocks' places, then the keys."""
    packed, starts = pack(keys, stride, True)
    file.write(values.reshape(-1), keys[::stride].copy(), starts, packed)


@dataclass(frozen=True)
class Runs:
    """Runs in `folder`, as (name, entries). No run has a key twice, and none is empty."""

    folder: Location
    runs: Sequence[tuple[str, int]]
    stride: int
    value_columns: int

    @property
    def total(self) -> int:
        return sum(count for _, count in self.runs)

    def even_windows(self, capacity: int) -> list[Window]:
        """Cover all keys with windows of about `capacity`, which keep ``2k`` with ``2k + 1``."""
        if not self.runs:
            return []
        indexes = self._indexes()
        samples = np.sort(np.concatenate([firsts for firsts, _ in indexes]))
        count = -(-self.total // capacity)
        cuts = samples[np.arange(count) * len(samples) // count] & ~np.uint64(1)
        cuts = np.append(np.unique(cuts), _PAST_ALL_KEYS)
        return self._windows(indexes, cuts[:-1], cuts[1:])

    def covering_windows(self, ranges: Sequence[range]) -> list[Window]:
        """For each range of places in the merged order, a window with those and a few more."""
        if not ranges:
            return []
        indexes = self._indexes()
        samples = np.concatenate([firsts for firsts, _ in indexes])
        sizes = np.full(len(samples), self.stride)
        lasts = np.cumsum([len(firsts) for firsts, _ in indexes]) - 1
        sizes[lasts] = [(count - 1) % self.stride + 1 for _, count in self.runs]
        order = np.argsort(samples)
        samples = np.append(samples[order], _PAST_ALL_KEYS)
        # The keys below a sample are those of the earlier blocks, less at most a block a run.
        most_below = np.cumsum(sizes[order]) - sizes[order]
        slack = len(self.runs) * self.stride
        lows = np.searchsorted(most_below, [places.start for places in ranges], "right") - 1
        highs = np.searchsorted(most_below, [places.stop + slack for places in ranges])
        return self._windows(indexes, samples[lows], samples[highs])

    def windows(self, lows: Array, highs: Array) -> list[Window]:
        return self._windows(self._indexes(), lows, highs)

    def read(self, window: Window) -> tuple[Array, Array, int]:
        """The sorted keys and values in `window`, and how many keys lie below it.

        Equal keys come in the order of their runs.
        """
        spans, row_bytes = window.spans, 8 * self.value_columns
        keys = np.empty(np.sum(spans[:, 1] - spans[:, 0]), np.uint64)
        values = np.empty((len(keys), self.value_columns))
        packed = np.empty(np.max(spans[:, 3] - spans[:, 2]) + 8, np.uint8)
        used = below = contributors = 0
        for (name, _), (start, stop, first, last) in zip(self.runs, spans.tolist(), strict=True):
            if stop == start:
                continue
            file, found = self.folder / name, keys[used : used + stop - start]
            file.read_into(packed[: last - first], start=first)
            unpack(packed, self.stride, True, found)
            low, high = map(int, found.searchsorted(np.array([window.low, window.high])))
            keys[used : used + high - low] = found[low:high]
            if row_bytes and high > low:
                target = values[used : used + high - low].reshape(-1)
                file.read_into(target, start=(start + low) * row_bytes)
            used, below = used + high - low, below + start + low
            contributors += high > low
        if contributors > 1:
            sort_entries(keys[:used], values[:used])
        return keys[:used], values[:used], below

    def _indexes(self) -> list[tuple[Array, Array]]:
        """For each run, the first key of each block, and the blocks' places in the file."""
        indexes = []
        for name, count in self.runs:
            blocks, start = -(-count // self.stride), 8 * self.value_columns * count
            firsts, places = np.empty(blocks, np.uint64), np.empty(blocks + 1, np.int64)
            (self.folder / name).read_into(firsts, places, start=start)
            indexes.append((firsts, places + start + firsts.nbytes + places.nbytes))
        return indexes

    def _windows(
        self, indexes: list[tuple[Array, Array]], lows: Array, highs: Array
    ) -> list[Window]:
        spans = np.empty((len(lows), len(indexes), 4), np.int64)
        for run, ((_, count), (firsts, places)) in enumerate(zip(self.runs, indexes, strict=True)):
            first = np.maximum(firsts.searchsorted(lows, "right") - 1, 0)
            last = firsts.searchsorted(highs)
            entries = first * self.stride, np.minimum(last * self.stride, count)
            spans[:, run] = np.column_stack([*entries, places[first], places[last]])
        return [Window(*window) for window in zip(lows, highs, spans, strict=True)]

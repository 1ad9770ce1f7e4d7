"""Panels made of the rows of other panels. Nothing is copied until it is read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvd.kernels.spans import Array, length, overlaps, within
from streamsvd.runtime.memory import pool
from streamsvd.storage.arrays import MemoryArray, Panel, bytes_behind, bytes_to_read
from streamsvd.storage.ids import TextIds

_REACH_BYTES = 1 << 22
_REACH_OF_TEXT = 1 << 18


def stack(*panels: Panel) -> Panel:
    """Panels one under another, in the first one's dtype. Ids become text if any are."""
    parts = [part for panel in panels for part in getattr(panel, "stacked", [panel])]
    kinds = {part.dtype.kind for part in parts}
    dtype = object if kinds & set("OUT") else np.int64 if kinds <= set("iu") else parts[0].dtype
    if len({part.dtype for part in parts}) == 1 and not kinds & set("UT"):
        dtype = parts[0].dtype
    edges = np.cumsum([0, *(part.shape[0] for part in parts)])
    return _Stack(parts, edges, (int(edges[-1]), *parts[0].shape[1:]), np.dtype(dtype))


def take(panel: Panel, rows: Panel | slice) -> Panel:
    """``panel[rows]``, for a span or for positions, among which -1 gives zeros."""
    count = length(rows) if isinstance(rows, slice) else rows.shape[0]
    return _Taken(panel, rows, (count, *panel.shape[1:]), panel.dtype)


def take_rows(panel: Panel, positions: Array) -> Array:
    """`take` in memory, reading only the blocks that hold the rows."""
    return take(panel, MemoryArray(np.asarray(positions, np.int64))).read(0, len(positions))


def origin(panel: Panel) -> Panel:
    """The panel from which the rows were first taken."""
    return origin(panel.source) if isinstance(panel, _Taken) else panel


def are_two_sides(*ids: Panel) -> bool:
    """Whether these ids come from both sides of a graph that was read as bipartite."""
    return len({getattr(origin(panel), "side", None) for panel in ids} - {None}) > 1


def nearby_groups(index: Array, reach: int) -> Iterator[tuple[Array, slice]]:
    """Group the items of `index` that are not negative into spans of at most `reach`."""
    order = np.flatnonzero(index >= 0)
    order = order[np.argsort(index[order], kind="stable")]
    ordered, low = index[order], 0
    while low < len(order):
        high = int(np.searchsorted(ordered, int(ordered[low]) + reach))
        yield order[low:high], slice(int(ordered[low]), int(ordered[high - 1]) + 1)
        low = high


@dataclass(frozen=True, eq=False)
class _Stack:
    stacked: Sequence[Panel]
    edges: Array
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def bytes_behind(self) -> int:
        return max(map(bytes_behind, self.stacked))

    def read(self, start: int, stop: int) -> Array:
        pieces = []
        for number, span, whole in overlaps(self.edges, slice(start, stop)):
            rows = within(span, whole)
            piece = self.stacked[number].read(rows.start, rows.stop)
            as_text = self.dtype.hasobject and not piece.dtype.hasobject
            pieces.append((piece.astype(str) if as_text else piece).astype(self.dtype, copy=False))
        if len(pieces) == 1:
            return pieces[0]
        return np.concatenate([np.empty((0, *self.shape[1:]), self.dtype), *pieces])


@dataclass(frozen=True)
class _Taken:
    source: Panel
    rows: Panel | slice
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def bytes_behind(self) -> int:
        return bytes_behind(self.source)

    def read(self, start: int, stop: int) -> Array:
        if isinstance(self.rows, slice):
            return self.source.read(self.rows.start + start, self.rows.start + stop)
        index = self.rows.read(start, stop)
        if isinstance(self.source, MemoryArray):
            rows = self.source.array[index]
        elif isinstance(self.source, TextIds):  # only the wanted ids become Python strings
            rows = np.empty(len(index), object)
            for group, span in nearby_groups(index, _REACH_OF_TEXT):
                text = self.source.read_arrow(span.start, span.stop).take(index[group] - span.start)
                rows[group] = text.to_numpy(zero_copy_only=False)
        else:
            allocate = np.empty if self.dtype.hasobject else pool.empty
            rows = allocate((len(index), *self.shape[1:]), self.dtype)
            reach = max(len(index), _REACH_BYTES // max(bytes_to_read(self.source), 1))
            for group, span in nearby_groups(index, reach):
                block = self.source.read(span.start, span.stop)
                rows[group] = np.take(block, index[group] - span.start, axis=0)
        rows[index < 0] = 0
        return rows

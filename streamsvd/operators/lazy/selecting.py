"""Choices of rows, and panels taken through them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array
from streamsvd.panels.arrays import as_panel, load
from streamsvd.panels.sweeps import Output, block_height, sweep, sweep_ranges
from streamsvd.runtime.memory import pool
from streamsvd.storage.arrays import MemoryArray, Panel, row_bytes
from streamsvd.storage.ids import Positions

_REACH_BYTES = 1 << 22


class Selection(NamedTuple):
    """`positions` gives each kept row's old number; `places` each old row's new one, or -1."""

    positions: Panel
    places: Panel
    rising: bool


@dataclass(frozen=True)
class Taken:
    """The panel ``source[index]``, with zeros where the index is -1."""

    source: Panel
    index: Panel

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.index.shape[0], *self.source.shape[1:])

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.source.dtype

    def read(self, start: int, stop: int) -> Array:
        index, shape = self.index.read(start, stop), (stop - start, *self.shape[1:])
        rows = (np.empty if self.dtype.hasobject else pool.empty)(shape, self.dtype)
        rows[index < 0] = 0
        reach = max(stop - start, _REACH_BYTES // max(row_bytes(self.source), 1))
        if isinstance(self.source, MemoryArray):
            reach = self.source.shape[0]
        for group, span in nearby_groups(index, reach):
            block = self.source.read(span.start, span.stop)
            rows[group] = np.take(block, index[group] - span.start, axis=0)
        return rows


def nearby_groups(index: Array, reach: int) -> Iterator[tuple[Array, slice]]:
    """Group the entries of `index` that are not negative into spans of at most `reach`."""
    order = np.flatnonzero(index >= 0)
    order = order[np.argsort(index[order], kind="stable")]
    ordered, low = index[order], 0
    while low < len(order):
        high = int(np.searchsorted(ordered, int(ordered[low]) + reach))
        yield order[low:high], slice(int(ordered[low]), int(ordered[high - 1]) + 1)
        low = high


def choose(choice: Any, length: int, what: str) -> Selection:
    """A selection among `length` rows or columns, from a mask, positions or a slice."""
    chosen = as_panel(np.arange(length)[choice] if isinstance(choice, slice) else choice)
    if len(chosen.shape) != 1 or (chosen.dtype.kind not in "biu" and chosen.shape[0]):
        raise InputError(
            f"{what} must be a boolean mask, integer positions or a slice, not an array of "
            f"{chosen.dtype} and shape {chosen.shape}. To select by id, pass a mask such as "
            "np.isin(A.row_ids, wanted)."
        )
    if chosen.dtype.kind == "b":
        if chosen.shape[0] != length:
            raise InputError(f"The mask has {chosen.shape[0]:,} items for {length:,} {what}.")
        selection = _from_mask(chosen)
    else:
        selection = _from_positions(load(chosen).astype(np.int64), length, what)
    if not selection.positions.shape[0]:
        raise InputError(f"The selection leaves no {what}.")
    return selection


def _from_positions(positions: Array, length: int, what: str) -> Selection:
    if (outside := positions[(positions < -length) | (positions >= length)]).size:
        raise InputError(f"Position {outside[0]} is out of range for {length:,} {what}.")
    positions %= length
    places = pool.empty((length,), np.int64)
    places[:] = -1
    places[positions] = numbers = np.arange(len(positions))
    if (repeated := positions[places[positions] != numbers]).size:
        raise InputError(f"Position {repeated[0]} is given twice among the {what}.")
    rising = bool((positions[1:] > positions[:-1]).all())
    return Selection(MemoryArray(positions), MemoryArray(places), rising)


def _from_mask(mask: Panel) -> Selection:
    """Neither the mask nor the result need fit in memory."""
    length, height, numbers = mask.shape[0], block_height(40), [Output(None, np.int64)]

    def count(start: int, stop: int) -> list[int]:
        return [int(np.count_nonzero(mask.read(start, stop)))]

    before = np.cumsum([0, *sweep_ranges("select", count, length, height).total])

    def number(start: int, stop: int, places: Array) -> None:
        kept = mask.read(start, stop)
        places[:] = np.where(kept, before[start // height] + np.cumsum(kept) - 1, -1)

    def locate(wanted: Array, positions: Array) -> None:
        blocks = np.searchsorted(before, wanted, side="right") - 1
        for block in np.unique(blocks):
            start, here = int(block) * height, blocks == block
            kept = np.flatnonzero(mask.read(start, min(start + height, length)))
            positions[here] = start + kept[wanted[here] - before[block]]

    places = sweep_ranges("select", number, length, height, numbers).panels[0]
    positions = sweep("select", locate, [Positions(int(before[-1]))], numbers, work_bytes=32)
    return Selection(positions.panels[0], places, True)

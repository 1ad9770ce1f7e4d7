"""Panels from arrays, and arrays from panels."""

import uuid
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.base import is_dask_collection

from streamsvd.kernels.spans import Array
from streamsvd.panels.sweeps import block_height, reduce_rows
from streamsvd.runtime.memory import pool
from streamsvd.runtime.scheduler import job, run
from streamsvd.runtime.shipping import Lent, guard_of
from streamsvd.storage.arrays import MemoryArray, Panel, bytes_to_read, is_panel, total_bytes
from streamsvd.storage.ids import Positions


def as_panel(array: Any) -> Panel:
    """A panel, a NumPy array, or an array that `to_array` returned, as a panel."""
    if is_panel(array):
        return array
    if is_dask_collection(array):
        return _Computed(array, guard_of(array))
    return MemoryArray(np.asarray(array))


def load(panel: Panel) -> Array:
    """The whole panel in this process's memory. It must fit the memory limit."""
    if isinstance(panel, MemoryArray):
        return panel.array
    with job("load") as running:
        running.plan.require_locally(total_bytes(panel), "Loading this array")
        whole = (np.empty if panel.dtype.hasobject else pool.empty)(panel.shape, panel.dtype)
        step = block_height(4 * bytes_to_read(panel))

        def fill(start: int) -> None:
            whole[start : start + step] = panel.read(start, min(start + step, len(whole)))

        run("load", fill, range(0, len(whole), step), local=True)
        return whole


def to_array(panel: Panel) -> Any:
    """A NumPy array if that fits the limit with room to spare, and otherwise a Dask array."""
    if isinstance(panel, MemoryArray):
        return panel.array
    with job("load") as running:
        if running.plan.holds_locally(total_bytes(panel)):
            return load(panel)
        return to_dask(panel)


def to_dask(panel: Panel) -> Any:
    """A Dask array that reads `panel` and keeps it alive."""
    import dask.array as da

    return da.from_array(
        _Sliceable(panel),
        chunks=(block_height(bytes_to_read(panel)), *panel.shape[1:]),
        name=f"panel-{uuid.uuid4().hex}",
        fancy=False,
        meta=np.empty((0,) * len(panel.shape), panel.dtype),
    )


def first_difference(first: Panel, second: Panel) -> tuple[Any, Any] | None:
    """The first pair of unequal items of two equally long panels of ids, if there is one.

    As in `find_ids`, numbers match text by their spelling.
    """

    def on_block(left: Array, right: Array) -> tuple[Any, Any] | None:
        at = np.flatnonzero(left != right)
        pairs = zip(left[at].tolist(), right[at].tolist(), strict=True)
        return next((pair for pair in pairs if str(pair[0]) != str(pair[1])), None)

    if first is second or (isinstance(first, Positions) and isinstance(second, Positions)):
        return None
    found: tuple[Any, Any] | None = reduce_rows(
        "compare", on_block, first, second, combine=lambda earlier, _: earlier
    )
    return found


@dataclass(frozen=True)
class _Computed:
    """A Dask array as a panel."""

    array: Any
    guard: object

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.array.dtype
        return dtype

    def read(self, start: int, stop: int) -> Array:
        return np.ascontiguousarray(self.array[start:stop].compute(scheduler="sync"))


class _Sliceable:
    def __init__(self, panel: Panel) -> None:
        self.read, self.shape, self.dtype = Lent(panel.read), panel.shape, panel.dtype
        self.ndim = len(panel.shape)

    def __getitem__(self, index: Any) -> Any:
        rows, *others = index if isinstance(index, tuple) else (index,)
        if not isinstance(rows, slice):
            row = range(self.shape[0])[rows]
            return self.read(row, row + 1)[(0, *others)]
        wanted = range(self.shape[0])[rows]
        low, high = sorted((wanted[0], wanted[-1])) if wanted else (0, -1)
        return self.read(low, high + 1)[(slice(None, None, wanted.step), *others)]

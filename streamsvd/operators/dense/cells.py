"""The cells of a dense matrix, seen through rectangular windows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from streamsvd.kernels.spans import Array, cut, length, within
from streamsvd.operators.lazy.selecting import Selection, nearby_groups
from streamsvd.runtime.memory import pool
from streamsvd.storage.arrays import MemoryArray, Panel, default_chunk_rows

#: ``read(rows, columns)`` takes two slices with explicit bounds. The caller must not change the
#: window, which may be in either memory order.
Reader = Callable[[slice, slice], Array]

BLOCK_CELLS = 1 << 20


class Cells(ABC):
    """Where a dense matrix's values come from.

    Attributes
    ----------
    extent
        The shape of what lies underneath, which is larger than `shape` after a selection.
    """

    def __init__(self, shape: Sequence[int], dtype: Any, extent: Sequence[int] = ()) -> None:
        self.shape = (int(shape[0]), int(shape[1]))
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.extent = tuple(extent or self.shape)

    @abstractmethod
    def reader(self) -> Reader:
        """A reader for one task, which asks for its windows in order."""

    def prepare(self, axis: int | None, extra_bytes: int) -> int:
        """Get ready for tasks that move along `axis`, or that jump about if it is None.

        Tasks hold `extra_bytes` of their own for each row (or column) that they cover. Return
        the number of rows (or columns) at whose multiples tasks should start.
        """
        return 1

    @property
    def T(self) -> "Cells":
        return _Transposed(self)


class PanelCells(Cells):
    """A panel of two dimensions, such as a tall NumPy array."""

    def __init__(self, panel: Panel) -> None:
        super().__init__(panel.shape, panel.dtype)
        self.panel = panel

    def reader(self) -> Reader:
        return self._read

    def _read(self, rows: slice, columns: slice) -> Array:
        if isinstance(self.panel, MemoryArray) or length(columns) == self.shape[1]:
            return self.panel.read(rows.start, rows.stop)[:, columns]
        window = pool.empty((length(rows), length(columns)), self.dtype)
        for part in cut(rows, default_chunk_rows(self.shape, self.dtype)):
            window[within(part, rows)] = self.panel.read(part.start, part.stop)[:, columns]
        return window


def cells_in_memory(array: Array) -> Cells:
    """An array, which workers get cut across its long side."""
    if array.shape[0] < array.shape[1]:
        return PanelCells(MemoryArray(array.T)).T
    return PanelCells(MemoryArray(array))


class _Transposed(Cells):
    def __init__(self, cells: Cells) -> None:
        super().__init__(cells.shape[::-1], cells.dtype, cells.extent[::-1])
        self.cells = cells

    def reader(self) -> Reader:
        read = self.cells.reader()
        return lambda rows, columns: read(columns, rows).T

    def prepare(self, axis: int | None, extra_bytes: int) -> int:
        return self.cells.prepare(None if axis is None else 1 - axis, extra_bytes)

    @property
    def T(self) -> Cells:
        return self.cells


class EditedCells(Cells):
    """``function(window, *row_blocks, *column_blocks)`` in place of each window."""

    def __init__(
        self,
        cells: Cells,
        function: Callable[..., Array],
        dtype: Any,
        rows: Sequence[Panel] = (),
        columns: Sequence[Panel] = (),
    ) -> None:
        super().__init__(cells.shape, dtype, cells.extent)
        self.cells, self.function, self.rows, self.columns = cells, function, rows, columns

    def reader(self) -> Reader:
        read, by_row, by_column = self.cells.reader(), _recent(self.rows), _recent(self.columns)

        def edited(rows: slice, columns: slice) -> Array:
            blocks = *by_row(rows.start, rows.stop), *by_column(columns.start, columns.stop)
            return np.asarray(self.function(read(rows, columns), *blocks), self.dtype)

        return edited

    def prepare(self, axis: int | None, extra_bytes: int) -> int:
        return self.cells.prepare(axis, extra_bytes)


class SelectedRows(Cells):
    """Some rows of other cells."""

    def __init__(self, cells: Cells, selection: Selection) -> None:
        super().__init__((selection.positions.shape[0], cells.shape[1]), cells.dtype, cells.extent)
        self.cells, self.positions, self.rising = cells, selection.positions, selection.rising

    def reader(self) -> Reader:
        read = self.cells.reader()

        def selected(rows: slice, columns: slice) -> Array:
            window = pool.empty((length(rows), length(columns)), self.dtype)
            positions = self.positions.read(rows.start, rows.stop)
            reach = max(length(rows), BLOCK_CELLS // length(columns))
            for group, span in nearby_groups(positions, reach):
                window[group] = read(span, columns)[positions[group] - span.start]
            return window

        return selected

    def prepare(self, axis: int | None, extra_bytes: int) -> int:
        return self.cells.prepare(None if axis == 0 and not self.rising else axis, extra_bytes)


class _SideBySide(Cells):
    def __init__(self, parts: Sequence[Cells]) -> None:
        self.parts, self.cuts = parts, np.cumsum([0, *(part.shape[1] for part in parts)]).tolist()
        super().__init__((parts[0].shape[0], self.cuts[-1]), parts[0].dtype)

    def reader(self) -> Reader:
        readers = [part.reader() for part in self.parts]

        def joined(rows: slice, columns: slice) -> Array:
            window = pool.empty((length(rows), length(columns)), self.dtype)
            for read, (low, high) in zip(readers, pairwise(self.cuts), strict=True):
                span = slice(max(low, columns.start), min(high, columns.stop))
                if length(span) > 0:
                    window[:, within(span, columns)] = read(rows, within(span, slice(low, high)))
            return window

        return joined


def side_by_side(parts: Sequence[Cells]) -> Cells:
    """Join cells that need no preparing."""
    return parts[0] if len(parts) == 1 else _SideBySide(parts)


def empty_like(window: Array, dtype: Any = None) -> Array:
    """A reused buffer with the shape and the memory order of `window`."""
    if abs(window.strides[0]) < abs(window.strides[1]):
        return pool.empty(window.shape[::-1], dtype or window.dtype).T
    return pool.empty(window.shape, dtype or window.dtype)


def converted(window: Array, dtype: Any) -> Array:
    """`window` in a dtype and a layout that BLAS takes as they are."""
    low, high = sorted(window.strides)
    if window.dtype == dtype and low == window.itemsize <= high and window.flags.aligned:
        return window
    copy = empty_like(window, dtype)
    copy[...] = window
    return copy


def _recent(panels: Sequence[Panel]) -> Callable[[int, int], list[Array]]:
    return lru_cache(1)(lambda start, stop: [panel.read(start, stop) for panel in panels])

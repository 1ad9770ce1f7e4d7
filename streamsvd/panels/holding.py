"""Holding rows of panels in memory for random access, within the plan."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streamsvd.kernels.spans import Array, cut, length
from streamsvd.runtime.memory import pool
from streamsvd.runtime.scheduler import current_plan, shared_in_process
from streamsvd.storage.arrays import MemoryArray, Panel, bytes_to_read, row_bytes

_FILL_BYTES = 1 << 22
_CACHE_LINE = 64


def windows(panels: Sequence[Panel], n_rows: int, multiple: int, output: int) -> list[slice]:
    """Cut `n_rows` rows at multiples of `multiple`, so that each part can be held.

    `output` is the size in bytes of the panel that is filled meanwhile.
    """
    plan = current_plan()
    copied = [panel for panel in panels if plan.on_cluster or not _in_place(panel)]
    room = plan.buffer_bytes - (0 if plan.on_cluster else pool.pinned)
    room -= output if plan.holds_panel(output) else 0
    size = sum(map(row_bytes, copied))
    plan.require(4 / 3 * size * min(multiple, n_rows), "A product of this width")
    units = -(-n_rows // multiple)
    count = -(-units // max(room // max(size * multiple, 1), 1))
    return cut(slice(0, n_rows), -(-units // count) * multiple)


@dataclass(frozen=True)
class Held:
    """Rows of panels that every task of one sweep needs. Each process loads them once."""

    panels: Sequence[Panel]
    rows: slice

    def arrays(self) -> list[Array]:
        return shared_in_process(lambda: _Loading(self.panels, self.rows)).finish()


class _Loading:
    """Arrays that all waiting threads help to fill."""

    def __init__(self, panels: Sequence[Panel], rows: slice) -> None:
        self.rows = rows
        self.arrays: list[Array] = []
        self.pending: dict[int, tuple[threading.Lock, Panel, Array, slice]] = {}
        for panel in panels:
            if _in_place(panel) or length(rows) * row_bytes(panel) < 1 << 16:
                self.arrays.append(np.ascontiguousarray(panel.read(rows.start, rows.stop)))
                continue
            array = pool.empty((length(rows), *panel.shape[1:]), panel.dtype)
            self.arrays.append(array)
            step = 1 << min(max(_FILL_BYTES // bytes_to_read(panel), 1).bit_length() - 1, 16)
            for part in cut(slice(0, length(rows)), step):
                self.pending[len(self.pending)] = threading.Lock(), panel, array, part

    def finish(self) -> list[Array]:
        for wait in (False, True):
            for key, (lock, panel, array, part) in self.pending.copy().items():
                if lock.acquire(blocking=wait):
                    try:
                        if key in self.pending:
                            first = self.rows.start
                            array[part] = panel.read(first + part.start, first + part.stop)
                            del self.pending[key]
                    finally:
                        lock.release()
        return self.arrays


def _in_place(panel: Panel) -> bool:
    """NumPy does not align its arrays, and a row across two cache lines is slow to fetch."""
    if not (isinstance(panel, MemoryArray) and panel.array.flags.c_contiguous):
        return False
    alignment = math.gcd(row_bytes(panel), _CACHE_LINE)
    is_cached = panel.array.nbytes < _FILL_BYTES // 4
    return is_cached or alignment < _CACHE_LINE // 2 or panel.array.ctypes.data % alignment == 0

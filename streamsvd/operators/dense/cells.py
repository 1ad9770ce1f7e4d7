"""Dense matrices whose rows are a panel, such as a NumPy array."""

from streamsvd.kernels.spans import Array, cut, length, within
from streamsvd.operators.source import CellReader, Reader, Source, Traits, Transposed, Walk
from streamsvd.panels.sweeps import Memo
from streamsvd.runtime.memory import pool
from streamsvd.storage.arrays import MemoryArray, Panel, default_chunk_rows

#: Cells that are read at a time: 8 MB at most, and enough to pay for the call.
BLOCK_CELLS = 1 << 20
DENSE = Traits(dense=True)


class PanelCells(Source):
    def __init__(self, panel: Panel) -> None:
        super().__init__(panel.shape, panel.dtype, DENSE)
        self.panel = panel

    def cells(self, walk: Walk) -> CellReader:
        return Reader(self._read, self.shape)

    def _read(self, rows: slice, columns: slice, _: Memo) -> Array:
        if isinstance(self.panel, MemoryArray) or length(columns) == self.shape[1]:
            return self.panel.read(rows.start, rows.stop)[:, columns]
        window = pool.empty((length(rows), length(columns)), self.stored)
        for part in cut(rows, default_chunk_rows(self.shape, self.stored)):
            window[within(part, rows)] = self.panel.read(part.start, part.stop)[:, columns]
        return window


def cells_in_memory(array: Array) -> Source:
    """An array, which workers get cut across its long side."""
    if array.shape[0] < array.shape[1]:
        return Transposed(PanelCells(MemoryArray(array.T)), flips=False)
    return PanelCells(MemoryArray(array))

"""CSR and CSC arrays of any size as tiles in scratch."""

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from streamsvd.checks import float_dtype
from streamsvd.errors import InputError, NotFiniteError
from streamsvd.ingest.entry_blocks import require_lengths, require_pointers, sort_compressed
from streamsvd.ingest.sorting import RepeatedEntry
from streamsvd.kernels.entries import first_unsorted_row
from streamsvd.kernels.spans import Array, cut
from streamsvd.kernels.tiling import tile_csr_stripe
from streamsvd.operators.sparse import Tiled
from streamsvd.panels.sweeps import Memo, Output, share_out, sweep_bands
from streamsvd.runtime.scheduler import current_plan
from streamsvd.runtime.settings import setting
from streamsvd.storage.arrays import MemoryArray, Panel, maps_scratch
from streamsvd.storage.group import Store
from streamsvd.storage.mapped import MappedArray
from streamsvd.storage.tiles import Tiles, tile_shape

# As in `tile_shape`.
_LEAST_HEIGHT = 64
# 4 MB of indptr, however many lines there are.
_LINES_A_READ = 1 << 19
# The transpose reads a tile from every stripe, which on a disk pays only if tiles are large.
_LEAST_MEAN_TILE = 1 << 15
# Entries. A task holds its stripe three times over, so this bounds it under any limit.
_MOST_IN_A_STRIPE = 1 << 22


@dataclass(frozen=True)
class Compressed:
    """CSR if `axis` is 0, and CSC if it is 1. Its *lines* are the rows or the columns."""

    shape: tuple[int, int]
    axis: int
    indptr: Panel
    indices: Panel
    data: Panel
    what: object

    def cut_into_tiles(self) -> Tiled | None:
        """Tiles cut from the lines as they stand, or None if that would not serve."""
        require_lengths(self.shape[self.axis], self.indptr, self.indices, self.data, what=self.what)
        if maps_scratch() and (tile := self._large_tile()):
            with suppress(RepeatedEntry):  # only the sort adds them up
                lines = self._tiled(tile)
                return lines.T if self.axis else lines
        return None

    def sorted(self) -> Store:
        """Both orientations, by the external sort, which takes several times as long."""
        panels = self.indptr, self.indices, self.data
        return sort_compressed(self.shape, self.axis, *panels, what=self.what)

    def read(self, lines: slice) -> tuple[Array, Array, Array, bool]:
        """Their indptr from 0, indices and data, and whether the indices are sorted and distinct.

        Bad indices and values are refused.
        """
        indptr = self.indptr.read(lines.start, lines.stop + 1).astype(np.int64)
        first, last, limit = int(indptr[0]), int(indptr[-1]), self.shape[1 - self.axis]
        indptr, indices, data = (
            indptr - first,
            *(panel.read(first, last) for panel in (self.indices, self.data)),
        )
        indices = indices.astype(indices.dtype.newbyteorder("="), copy=False)

        def place(wrong: Array) -> str:
            at = int(np.argmax(wrong))
            pair = lines.start + np.searchsorted(indptr, at, "right") - 1, indices[at]
            return f"at row {pair[self.axis]}, column {pair[1 - self.axis]}, counting from 0"

        canonical = first_unsorted_row(indptr, indices, limit) < 0
        if not canonical and (outside := (indices < 0) | (indices >= limit)).any():
            raise InputError(f"{self.what} of shape {self.shape} has an entry {place(outside)}.")
        if data.dtype.kind == "f" and not (finite := np.isfinite(data)).all():
            raise NotFiniteError(
                f"{self.what} holds NaN or infinity {place(~finite)}. Leave missing entries out."
            )
        return indptr, indices, data, canonical

    @property
    def _extent(self) -> tuple[int, int]:
        return self.shape[self.axis], self.shape[1 - self.axis]

    def _large_tile(self) -> tuple[int, int] | None:
        """A tile whose stripes each fit in a task, if tiles can then be large."""
        n_lines, n_entries = self._extent[0], self.data.shape[0]
        height, width = tile_shape(*self._extent, n_entries)
        step, marks = min(height, _LEAST_HEIGHT), []
        for lines in cut(slice(0, n_lines), _LINES_A_READ):
            pointers = self.indptr.read(lines.start, lines.stop + 1)
            require_pointers(pointers, n_entries, self.what, lines.start)
            marks.append(pointers[:-1:step].astype(np.int64))
        starts = np.concatenate(marks)
        # A stripe is held as it was read, as it is put in order, and as tiles.
        entry_bytes = 3 * (self.indices.dtype.itemsize + 8)
        room = min(current_plan().sort_bytes // entry_bytes, _MOST_IN_A_STRIPE)
        while height >= step and np.diff(starts[:: height // step], append=n_entries).max() > room:
            height //= 2
        if height < step:
            return None
        n_tiles = math.ceil(n_lines / height) * math.ceil(self._extent[1] / width)
        least = 1 if setting("tile_side") else _LEAST_MEAN_TILE
        return (height, width) if n_entries >= least * n_tiles else None

    def _tiled(self, tile: tuple[int, int]) -> Tiled:
        import scipy.sparse

        n_entries, dtype = self.data.shape[0], float_dtype(self.data.dtype)
        entries, values = MappedArray((n_entries, 2), np.uint16), MappedArray((n_entries,), dtype)
        n_offsets, bits = math.ceil(self._extent[1] / tile[1]) + 1, tile[1].bit_length() - 1

        def fill(lines: slice, _: Memo, counts: Array) -> list[Array]:
            indptr, indices, data, canonical = self.read(lines)
            counts[:], data = np.diff(indptr), data.astype(dtype, copy=False)
            if not canonical:
                shape = len(counts), self._extent[1]
                ordered = scipy.sparse.csr_array((data, indices, indptr), shape, copy=True)
                ordered.sum_duplicates()
                if ordered.nnz < len(data):
                    raise RepeatedEntry
                indices, data = ordered.indices, ordered.data
            first = int(self.indptr.read(lines.start, lines.start + 1)[0])
            span, offsets = (first, first + len(data)), np.empty(n_offsets, np.int64)
            with entries.writing(*span) as positions, values.writing(*span) as weights:
                tile_csr_stripe(indptr, indices, data, bits, offsets, positions, weights)
            return [offsets + first]

        stripes, size = share_out(self._extent[0], tile[0]), current_plan().sort_bytes
        swept = sweep_bands("tile", fill, stripes, [Output(None, np.int64)], task_bytes=size)
        offsets = MemoryArray(np.array(swept.total))
        tiles = Tiles(self._extent, tile, entries, values, offsets, counts=swept.panels[0])
        return Tiled(tiles, tiles.T, dtype)

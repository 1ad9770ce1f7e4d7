"""Which columns each row has observed, for looking up a few rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from streamsvd.kernels.jit import kernel
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Entries, Fold, Operator
from streamsvd.operators.sparse import SparseMatrix
from streamsvd.panels.arrays import take_rows
from streamsvd.panels.sweeps import Output
from streamsvd.runtime.scheduler import current_plan
from streamsvd.storage.arrays import Panel
from streamsvd.storage.ids import Positions
from streamsvd.storage.tiles import Tiles

from ..lowrank.observed import Observed
from .validation import collect

_MASK_ROWS = 64


@dataclass(frozen=True)
class Seen:
    """Patterns for consecutive runs of rows: a sparse matrix's tiles, or a panel of packed bits."""

    parts: Sequence[Tiles | Panel]

    @classmethod
    def of(cls, A: Operator, n_observed: int) -> "Seen":
        """Sparse data is shared with `A`. Any other takes a pass."""
        if isinstance(A, SparseMatrix):
            return cls([replace(A.tiles, values=None)])
        if A.shape[0] * A.shape[1] <= 1024 * n_observed:

            def visit(entries: Entries, bits: Array, numbers: Array) -> None:
                _set_bits(entries.rows, entries.columns, numbers[0], bits)

            bits, numbers = Output(-(-A.shape[1] // 8), np.uint8), [Positions(A.shape[1])]
            return cls(Observed(A).fold(Fold("seen", visit, bits, columns=numbers)).panels)
        current_plan().require_locally(80 * n_observed, "Listing the entries of a lazy matrix")
        rows, columns, values = collect(Observed(A))
        listed = SparseMatrix.from_csr(sp.csr_array((values, (rows, columns)), A.shape), A.dtype)
        return cls.of(listed, n_observed)

    def lookup(self, rows: Array) -> tuple[Array, Array]:
        """CSR offsets and columns for `rows`, which are distinct and ascending; -1 has none."""
        found, first = [np.empty((2, 0), np.int32)], 0
        for part in self.parts:
            low, high = np.searchsorted(rows, [first, first + part.shape[0]])
            search = _in_tiles if isinstance(part, Tiles) else _in_bits
            for pairs in search(part, rows[low:high] - first):  # type: ignore[arg-type]
                pairs[0] += low
                found.append(pairs)
            first += part.shape[0]
        slots, columns = np.hstack(found)
        offsets = np.cumsum(np.bincount(slots + 1, minlength=len(rows) + 1))
        return offsets, columns[np.argsort(slots, kind="stable")]


def _in_tiles(tiles: Tiles, rows: Array) -> Iterator[Array]:
    height = tiles.tile_shape[0]
    for stripe in np.unique(rows // height):
        low, high = np.searchsorted(rows, [stripe * height, (stripe + 1) * height])
        slots = np.full(height, -1, np.int32)
        slots[rows[low:high] % height] = np.arange(low, high)
        for run in tiles.runs(int(stripe), range(tiles.shape[1])):
            bounds = run.starts, run.stops, run.first_columns
            yield _wanted_entries(run.entries, *bounds, int(tiles.swapped), slots)


def _in_bits(bits: Panel, rows: Array) -> Iterator[Array]:
    packed = take_rows(bits, rows)
    for first in range(0, len(rows), _MASK_ROWS):
        mask = np.unpackbits(packed[first : first + _MASK_ROWS], axis=1, bitorder="little")
        slots, columns = np.nonzero(mask)
        yield np.array([slots + first, columns], np.int32)


@kernel
def _set_bits(rows: Array, columns: Array, first_column: int, bits: Array) -> None:
    for entry in range(len(rows)):
        column = first_column + columns[entry]
        bits[rows[entry], column >> 3] |= 1 << (column & 7)


@kernel
def _wanted_entries(
    entries: Array, starts: Array, stops: Array, first_columns: Array, swapped: int, slots: Array
) -> Array:
    """The slot and column of each entry whose row has a slot."""
    count = 0
    for tile in range(len(starts)):
        for entry in range(np.uint64(starts[tile]), np.uint64(stops[tile])):
            count += slots[entries[entry, swapped]] >= 0
    pairs = np.empty((2, count), np.int32)
    count = 0
    for tile in range(len(starts) if pairs.size else 0):
        for entry in range(np.uint64(starts[tile]), np.uint64(stops[tile])):
            slot = slots[entries[entry, swapped]]
            if slot >= 0:
                pairs[0, count] = slot
                pairs[1, count] = first_columns[tile] + entries[entry, 1 - swapped]
                count += 1
    return pairs

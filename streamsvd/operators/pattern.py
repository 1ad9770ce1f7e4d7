"""Which columns each row of a matrix stores, for looking up a few rows at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamsvd.kernels.entries import keep_placed, set_bits
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Operator
from streamsvd.operators.copying import sparse_copy
from streamsvd.operators.dense.cells import PanelCells
from streamsvd.operators.forms import as_entries
from streamsvd.operators.reads import Block, Fold
from streamsvd.operators.source import Entries
from streamsvd.operators.sparse import Tiled, window_entries
from streamsvd.panels.rearranging import nearby_groups, take_rows
from streamsvd.panels.sweeps import Output, lazy
from streamsvd.storage.arrays import Panel
from streamsvd.storage.tiles import Tiles

# Rows that are unpacked at a time, to a byte for each column.
_MASK_ROWS = 64
# A dense matrix with fewer entries than one in this many cells is worth a sort into tiles.
_MOST_BITS_AN_ENTRY = 1024


@dataclass(frozen=True)
class Pattern:
    """Consecutive runs of rows: each a sparse matrix's tiles, or a panel of packed bits."""

    parts: Sequence[Tiles | Panel] = ()

    @classmethod
    def of(cls, A: Operator, n_entries: int) -> "Pattern":
        """Tiles are shared with `A`. Any other matrix takes a pass or two."""

        def visit(entries: Entries, block: Block) -> None:
            set_bits(entries.rows, entries.columns, block.corner[1], block.sums)

        source = A.source
        if not isinstance(source, Tiled):
            if A.traits.dense and A.shape[0] * A.shape[1] <= _MOST_BITS_AN_ENTRY * n_entries:
                return cls(A.fold(Fold("seen", visit, Output(-(-A.shape[1] // 8), "u1"))).panels)
            source = sparse_copy(as_entries(source))
        return cls([replace(source.tiles, values=None)])

    @staticmethod
    def as_matrix(part: Tiles | Panel, n_cols: int) -> Operator:
        """One of the parts as a matrix of ones. It is a copy, as a part has no transpose."""

        def cells(bits: Array) -> Array:
            mask = np.unpackbits(bits, axis=1, count=n_cols, bitorder="little")
            return np.where(mask, np.float32(1), np.float32(np.nan))

        if isinstance(part, Tiles):
            return Operator(sparse_copy(Tiled(part, part.T, np.float32)))
        return tiled(Operator(PanelCells(lazy(cells, part))))

    def above(self, other: "Pattern") -> "Pattern":
        return Pattern([*self.parts, *other.parts])

    def lookup(self, rows: Array) -> tuple[Array, Array]:
        """CSR offsets and columns for `rows`, which are distinct and ascending; -1 has none."""
        found, first = [np.empty((2, 0), np.int32)], 0
        for part in self.parts:
            low, high = np.searchsorted(rows, [first, first + part.shape[0]])
            own = rows[low:high] - first
            for pairs in _in_tiles(part, own) if isinstance(part, Tiles) else _in_bits(part, own):
                pairs[0] += low
                found.append(pairs)
            first += part.shape[0]
        slots, columns = np.hstack(found)
        offsets = np.cumsum(np.bincount(slots + 1, minlength=len(rows) + 1))
        return offsets, columns[np.argsort(slots, kind="stable")]

    def as_panels(self, name: str) -> tuple[list[Any], dict[str, Panel]]:
        """For a record: each part's layout of tiles, or None for bits; and the parts' panels."""
        layouts: list[Any] = []
        panels: dict[str, Panel] = {}
        for number, part in enumerate(self.parts):
            if isinstance(part, Tiles):
                layouts.append([part.shape, part.tile_shape, part.swapped])
                panels[f"{name}_{number}/entries"] = part.entries
                panels[f"{name}_{number}/offsets"] = part.offsets
            else:
                layouts.append(None)
                panels[f"{name}_{number}/bits"] = part
        return layouts, panels

    @classmethod
    def from_panels(cls, name: str, layouts: list[Any], panels: Mapping[str, Panel]) -> "Pattern":
        def part(number: int, layout: Any) -> Tiles | Panel:
            if layout is None:
                return panels[f"{name}_{number}/bits"]
            entries, offsets = (panels[f"{name}_{number}/{key}"] for key in ("entries", "offsets"))
            return Tiles(tuple(layout[0]), tuple(layout[1]), entries, None, offsets, layout[2])

        return cls([part(*numbered) for numbered in enumerate(layouts)])


def tiled(A: Operator) -> Operator:
    """`A` without its gaps, as tiles, which are quick to read again and again."""
    if isinstance(A.source, Tiled):
        return A
    return Operator(sparse_copy(as_entries(A.source)), A.row_labels, A.col_labels, A.symmetric)


def _in_tiles(tiles: Tiles, rows: Array) -> Iterator[Array]:
    for group, span in nearby_groups(rows, tiles.tile_shape[0]):
        slots = np.full(span.stop - span.start, -1, np.int32)
        slots[rows[group] - span.start] = group
        for piece in window_entries(tiles, np.float32, span, slice(0, tiles.shape[1])):
            count = keep_placed(piece.rows, slots, 0, piece.columns, piece.values)
            yield np.array([piece.rows[:count], piece.columns[:count]])


def _in_bits(bits: Panel, rows: Array) -> Iterator[Array]:
    packed = take_rows(bits, rows)
    for first in range(0, len(rows), _MASK_ROWS):
        mask = np.unpackbits(packed[first : first + _MASK_ROWS], axis=1, bitorder="little")
        slots, columns = np.nonzero(mask)
        yield np.array([slots + first, columns], np.int32)

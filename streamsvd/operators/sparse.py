"""Sparse matrices as tiles, in memory or in a store."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from streamsvd.kernels.products import add_rounded, add_tiles_product, vector_width
from streamsvd.kernels.spans import Array, length, overlaps
from streamsvd.kernels.tiling import cut_band, expand_tiles, tile_csr_stripe
from streamsvd.operators.forms import PIECE
from streamsvd.operators.reads import NO_DATA, Block, Fold, fold_bands
from streamsvd.operators.source import Entries, EntryReader, Reader, Source, Traits, Walk
from streamsvd.operators.traversal import Route
from streamsvd.panels.algebra import take_columns, widen
from streamsvd.panels.sweeps import Memo, Output, block_height, cast, share_out
from streamsvd.runtime.memory import pool
from streamsvd.runtime.scheduler import job, run
from streamsvd.storage.arrays import MemoryArray, Panel
from streamsvd.storage.group import Store
from streamsvd.storage.tiles import Run, Tiles, read_tiles, tile_shape

# The sum of a row with more entries is taken in float64.
_LONGEST_IN_FLOAT32 = 8192


class Tiled(Source):
    """A matrix with the tiles of its transpose, which are the same object if it is symmetric."""

    def __init__(self, tiles: Tiles, transpose: Tiles, dtype: DTypeLike, local: bool = True):
        traits = Traits(cheap_passes=local, unweighted=tiles.values is None)
        super().__init__(tiles.shape, dtype, traits)
        self.tiles, self._transpose = tiles, transpose

    @classmethod
    def from_store(cls, store: Store) -> "Tiled":
        tiles = read_tiles(store, "matrix")
        transpose = read_tiles(store, "transpose") if "transpose/entries" in store else tiles
        return cls(tiles, transpose, store.attributes["dtype"], store.location.is_local)

    @classmethod
    def from_csr(cls, matrix: Any, dtype: DTypeLike) -> "Tiled":
        """Copy a valid SciPy CSR matrix into tiles in memory: 4 bytes an entry, and values."""
        shape, nnz = matrix.shape, int(matrix.indptr[-1])
        height, width = tile = tile_shape(shape[0], shape[1], nnz)
        data = matrix.data[:nnz]
        with job("tile"):
            unweighted = nnz == 0 or (data[0] == 1 and data.min() == data.max())
            entries = pool.empty((nnz, 2), np.uint16)
            values = None if unweighted else pool.empty((nnz,), dtype)
            grid = (math.ceil(shape[0] / height), math.ceil(shape[1] / width) + 1)
            offsets = np.empty(grid, np.int64)

            def fill(stripe: int) -> None:
                indptr = matrix.indptr[stripe * height : (stripe + 1) * height + 1]
                bits = width.bit_length() - 1
                tile_csr_stripe(
                    indptr, matrix.indices, data, bits, offsets[stripe], entries, values
                )

            run("tile", fill, range(grid[0]), local=True)
        counts = MemoryArray(np.diff(matrix.indptr))
        stored = None if values is None else MemoryArray(values)
        tiles = Tiles(
            shape, tile, MemoryArray(entries), stored, MemoryArray(offsets), counts=counts
        )
        return cls(tiles, tiles.T, dtype)

    @property
    def T(self) -> "Tiled":
        if self._transpose is self.tiles:
            return self
        return Tiled(self._transpose, self.tiles, self.dtype, self.traits.cheap_passes)

    def entries(self, walk: Walk) -> EntryReader:
        tiles, dtype, (height, costs) = self.tiles, self.dtype, self._bands(walk)

        def read(rows: slice, columns: slice, _: Memo) -> Iterator[Entries]:
            return window_entries(tiles, dtype, rows, columns)

        return Reader(read, self.shape, (height, tiles.tile_shape[1]), costs)

    def product(self, X: Panel) -> Panel:
        """Straight from the tiles, which is several times faster than listing their entries."""
        return take_columns(self.finished_product(X), slice(0, X.shape[1]))

    def finished_product(
        self,
        X: Panel,
        rows: Mapping[str, Panel] = NO_DATA,
        finish: Callable[[Array, Mapping[str, Array], Array], None] | None = None,
        output: Output | None = None,
    ) -> Panel:
        """``A X`` padded to a `vector_width`, or the `output` that `finish` makes of that."""
        tiles, swapped, padded = self.tiles, self.tiles.swapped, vector_width(X.shape[1], X.dtype)
        height, costs = self._bands(Walk(0, 16 * padded))

        def route(columns: slice) -> Route:
            def runs(band: slice, _: Memo) -> Iterator[Run]:
                stripe, top = divmod(band.start, tiles.tile_shape[0])
                whole = tiles.runs(stripe, range(columns.start, columns.stop))
                if height == tiles.tile_shape[0]:
                    return whole
                return _within(whole, top, top + length(band), int(swapped))

            return Route(runs, share_out(tiles.shape[0], height, costs))

        def visit(runs: Iterable[Run], block: Block) -> None:
            target, lengths = block.sums, block.row_data.get("lengths")
            # Adding many like terms in float32 drifts: by 1% over three million of them.
            long = lengths is None or lengths.max() > _LONGEST_IN_FLOAT32
            if long and target.dtype == np.float32:
                target = pool.empty(target.shape, np.float64)
                target[...] = 0
            for part in runs:
                add_tiles_product(part, swapped, block.column_data["operand"], target)
            if target is not block.sums:
                add_rounded(target, block.sums)

        lengths = {} if tiles.counts is None else {"lengths": tiles.counts}
        sums = Output(padded, X.dtype)
        fold = Fold("product", visit, sums, {**rows, **lengths}, {"operand": widen(X, padded)})
        fold = fold._replace(finish=finish, outputs=[output] if output else [])
        return fold_bands(fold, self.shape, tiles.tile_shape[1], route).panels[0]

    def known_sums(self, power: int) -> Panel | None:
        known = self.tiles.counts if power == 0 or self.traits.unweighted else None
        if known is None and power == 1:
            known = self.tiles.sums
        return known and cast(known, np.float64)

    def facts(self) -> dict[str, str]:
        values = "all 1" if self.traits.unweighted else "stored"
        return {"entries": f"{self.tiles.nnz:,}", "values": values}

    def _bands(self, walk: Walk) -> tuple[int, Array]:
        """Their height and costs. Each may scan its whole stripe, so they are as tall as can be."""
        stripe = self.tiles.tile_shape[0]
        height = min(stripe, block_height(walk.extra_bytes, walk.budget))
        costs = np.repeat(self.tiles.stripe_sizes() + height, stripe // height)
        return height, costs[: math.ceil(self.shape[0] / height)]


def window_entries(
    tiles: Tiles, dtype: DTypeLike, rows: slice, columns: slice
) -> Iterator[Entries]:
    """The entries of any window, from the tiles that it meets."""
    (height, width), shape = tiles.tile_shape, (length(rows), length(columns))
    skipped = columns.start % width
    edges = np.arange(rows.start // height, math.ceil(rows.stop / height) + 1) * height
    for _, _, stripe in overlaps(edges, rows):
        corner = rows.start - stripe.start, skipped
        runs = tiles.runs(stripe.start // height, range(columns.start - skipped, columns.stop))
        for piece, size in _pieces(runs):
            listed = Entries.empty(size, dtype)
            if count := expand_tiles(*piece, int(tiles.swapped), corner, shape, *listed):
                yield listed.take(slice(count))


def _pieces(runs: Iterable[Run]) -> Iterator[tuple[Run, int]]:
    """Runs in pieces small enough to stay in cache, with the number of entries in each."""
    for whole in runs:
        ends = np.cumsum(whole.stops - whole.starts)
        begins = ends - (whole.stops - whole.starts)
        for low in range(0, int(ends[-1]), PIECE):
            high = min(low + PIECE, int(ends[-1]))
            starts, stops = (
                whole.starts + np.clip(at, begins, ends) - begins for at in (low, high)
            )
            yield whole._replace(starts=starts, stops=stops), high - low


def _within(runs: Iterable[Run], top: int, bottom: int, swapped: int) -> Iterator[Run]:
    """The entries in rows ``top:bottom`` of a stripe, as runs whose rows count from `top`."""
    for (entries, values, starts, stops, first_columns), size in _pieces(runs):
        copied = pool.empty((size, 2), np.uint16)
        weights = None if values is None else pool.empty((size,), values.dtype)
        bounds = cut_band(entries, values, starts, stops, swapped, top, bottom, copied, weights)
        yield Run(copied, weights, bounds[:-1], bounds[1:], first_columns)

"""Sparse matrices as tiles, in memory or in a store."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np

from streamsvd.kernels.products import add_rounded, add_tiles_product, vector_width
from streamsvd.kernels.spans import Array
from streamsvd.kernels.tiling import cut_band, expand_tiles, tile_csr_stripe
from streamsvd.operators.base import Entries, Fold, Operator
from streamsvd.panels.algebra import take_columns, widen
from streamsvd.panels.holding import Held, windows
from streamsvd.panels.sweeps import Output, Swept, block_height, lazy, skipping_none, sweep_ranges
from streamsvd.runtime.memory import pool
from streamsvd.runtime.scheduler import count_pass, current_plan, job, run
from streamsvd.storage.arrays import MemoryArray, Panel, row_bytes
from streamsvd.storage.group import Store
from streamsvd.storage.ids import read_ids
from streamsvd.storage.tiles import Run, Tiles, read_tiles, tile_shape

_ENTRIES_A_VISIT = 1 << 18
_LONGEST_IN_FLOAT32 = 8192


class SparseMatrix(Operator):
    """A sparse matrix. `read_edgelist`, `read_mtx`, `open` and `as_operator` make these.

    Attributes
    ----------
    nnz
        Stored entries. An undirected edge between two nodes is two.
    weighted
        Whether values are stored; otherwise each entry is 1.
    report
        What the ingest saw and did, for a matrix that was read from files.
    store
        The store that holds it, if any.
    """

    def __init__(
        self,
        tiles: Tiles,
        transposed_tiles: Tiles,
        dtype: Any,
        row_labels: Panel | None = None,
        col_labels: Panel | None = None,
        store: Store | None = None,
    ) -> None:
        symmetric = True if transposed_tiles is tiles else None
        super().__init__(tiles.shape, dtype, row_labels, col_labels, symmetric)
        self.tiles, self._transposed_tiles, self.store = tiles, transposed_tiles, store
        self.nnz, self.weighted = tiles.nnz, tiles.values is not None
        self.report: dict[str, Any] = store.attributes.get("report", {}) if store else {}

    @classmethod
    def from_store(cls, store: Store) -> "SparseMatrix":
        tiles = read_tiles(store, "matrix")
        transposed = read_tiles(store, "transpose") if "transpose/entries" in store else tiles
        rows = read_ids(store, "row_ids", tiles.shape[0])
        shared = store.attributes.get("shared_ids")
        columns = rows if shared else read_ids(store, "col_ids", tiles.shape[1])
        return cls(tiles, transposed, store.attributes["dtype"], rows, columns, store)

    @classmethod
    def from_csr(cls, matrix: Any, dtype: Any) -> "SparseMatrix":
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
    def T(self) -> "SparseMatrix":
        if self._transposed_tiles is self.tiles:
            return self
        labels = self.col_labels, self.row_labels
        flipped = SparseMatrix(self._transposed_tiles, self.tiles, self.dtype, *labels, self.store)
        flipped.symmetric = self.symmetric
        return flipped

    @property
    def has_cheap_passes(self) -> bool:
        return self.store is None or self.store.location.is_local

    def apply(self, X: Panel) -> Panel:
        width, swapped = X.shape[1], self.tiles.swapped
        padded = vector_width(width, X.dtype)
        with job("product"):
            height = self._band_height(16 * padded)
            whole_stripes = height == self.tiles.tile_shape[0]

            def multiply(runs: Iterator[Run], band: range, sums: Array, *blocks: Array) -> None:
                *lengths, operand = blocks
                # Adding many like terms in float32 drifts: by 1% over three million of them.
                long = not lengths or lengths[0].max() > _LONGEST_IN_FLOAT32
                target = sums
                if long and sums.dtype == np.float32:
                    target = pool.empty(sums.shape, np.float64)
                    target[...] = 0
                for part in runs if whole_stripes else _within(runs, band, int(swapped)):
                    add_tiles_product(part, swapped, operand, target)
                if target is not sums:
                    add_rounded(target, sums)

            lengths = [] if self.tiles.counts is None else [self.tiles.counts]
            fold = Fold("product", multiply, Output(padded, X.dtype), lengths, [widen(X, padded)])
            return take_columns(_traverse(self.tiles, fold, height).panels[0], slice(0, width))

    def fold(self, fold: Fold) -> Swept:
        dtype, swapped = self.dtype, int(self.tiles.swapped)

        def visit(runs: Iterator[Run], band: range, *blocks: Array) -> Any:
            pieces = (part for run in runs for part in run_entries(run, band, swapped, dtype))
            parts = (fold.visit(part, *blocks) for part in pieces)
            return reduce(skipping_none(fold.combine), parts, None)

        with job(fold.name):
            size = 2 * fold.sums.row_bytes + sum(map(row_bytes, fold.rows))
            size += sum(out.row_bytes for out in fold.outputs)
            return _traverse(self.tiles, fold._replace(visit=visit), self._band_height(size))

    def _band_height(self, bytes_a_row: int) -> int:
        """Each band of a stripe scans the whole stripe, so bands are as tall as can be."""
        return min(self.tiles.tile_shape[0], block_height(bytes_a_row, current_plan().task_bytes))

    def row_sums(self, power: int = 1) -> Panel:
        known = self.tiles.counts if power == 0 or not self.weighted else None
        if known is None and power == 1:
            known = self.tiles.sums
        if known is None:
            return super().row_sums(power)
        return lazy(np.asarray, known, out=Output(None, np.float64))

    def facts(self) -> dict[str, str]:
        facts = super().facts() | {"entries": f"{self.nnz:,}"}
        facts["values"] = "stored" if self.weighted else "all 1"
        if self.symmetric:
            facts["structure"] = "symmetric"
        if self.store is not None and self.store.keep_alive is None:
            facts["store"] = str(self.store.location)
        return facts


def _traverse(tiles: Tiles, fold: Fold, height: int) -> Swept:
    """One pass, in which `fold.visit` gets all the runs of tiles for a band of `height` rows.

    The column panels are held a window at a time. Between windows, the sums wait in a panel.
    """
    count_pass()
    n_rows, n_cols = tiles.shape
    bands = tiles.tile_shape[0] // height
    costs = np.repeat(tiles.stripe_sizes() + height, bands)[: math.ceil(n_rows / height)]
    partial_sums, total = None, None
    for window in windows(fold.columns, n_cols, tiles.tile_shape[1], n_rows * fold.sums.row_bytes):
        finish = fold.finish if window.stop == n_cols else None
        step = _Band(tiles, fold, Held(fold.columns, window), partial_sums, finish)
        outputs = fold.outputs if finish else [fold.sums]
        swept = sweep_ranges(
            fold.name, step, n_rows, height, outputs, combine=fold.combine, costs=costs
        )
        partial_sums = None if finish else swept.panels[0]
        total = skipping_none(fold.combine)(total, swept.total)
    return Swept(swept.panels, total)


@dataclass(frozen=True)
class _Band:
    tiles: Tiles
    fold: Fold
    held: Held
    partial_sums: Panel | None
    finish: Callable[..., Any] | None

    def __call__(self, start: int, stop: int, *outputs: Array) -> Any:
        fold, combine = self.fold, skipping_none(self.fold.combine)
        columns = self.held.arrays()
        rows = [np.ascontiguousarray(panel.read(start, stop)) for panel in fold.rows]
        shape = fold.sums.shape(stop - start)
        sums = pool.empty(shape, fold.sums.dtype) if self.finish else outputs[0]
        sums[...] = 0 if self.partial_sums is None else self.partial_sums.read(start, stop)
        stripe, first = divmod(start, self.tiles.tile_shape[0])
        runs, band = self.tiles.runs(stripe, self.held.rows), range(first, first + stop - start)
        total = fold.visit(runs, band, sums, *rows, *columns)
        return combine(total, self.finish(sums, *rows, *outputs)) if self.finish else total


def _pieces(run: Run) -> Iterator[tuple[Run, int]]:
    """A run in pieces small enough to stay in cache, with the number of entries in each."""
    ends = np.cumsum(run.stops - run.starts)
    begins = ends - (run.stops - run.starts)
    for low in range(0, int(ends[-1]), _ENTRIES_A_VISIT):
        high = min(low + _ENTRIES_A_VISIT, int(ends[-1]))
        starts, stops = (run.starts + np.clip(at, begins, ends) - begins for at in (low, high))
        yield run._replace(starts=starts, stops=stops), high - low


def _within(runs: Iterator[Run], band: range, swapped: int) -> Iterator[Run]:
    """The entries within `band`, as runs whose rows count from the band's first."""
    for (entries, values, starts, stops, first_columns), size in chain.from_iterable(
        map(_pieces, runs)
    ):
        copied = pool.empty((size, 2), np.uint16)
        weights = None if values is None else pool.empty((size,), values.dtype)
        rows = band.start, band.stop
        bounds = cut_band(entries, values, starts, stops, swapped, *rows, copied, weights)
        yield Run(copied, weights, bounds[:-1], bounds[1:], first_columns)


def run_entries(run: Run, band: range, swapped: int, dtype: np.dtype[Any]) -> Iterator[Entries]:
    """A run's entries within `band`, a piece at a time."""
    for piece, size in _pieces(run):
        rows, columns = pool.empty((2, size), np.int32)
        values = pool.empty((size,), dtype)
        count = expand_tiles(*piece, swapped, band.start, band.stop, rows, columns, values)
        if count:
            yield Entries(rows[:count], columns[:count], values[:count])

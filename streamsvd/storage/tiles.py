"""The tile format of sparse matrices, described in docs/store-format.md."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from streamsvd.kernels.spans import Array
from streamsvd.runtime.settings import setting
from streamsvd.storage.arrays import CHUNK_BYTES, ChunkedArray, Panel
from streamsvd.storage.group import Store, StoreWriter

# Positions are held as 32-bit signed integers.
MAX_NODES = 2**31 - 1
KIND = "sparse"


def tile_shape(n_rows: int, n_cols: int, n_entries: int) -> tuple[int, int]:
    """Powers of two: large enough to be worth a task, small enough to share out the work."""

    def side(length: int) -> int:
        stripes = min(max(n_entries >> 18, 1), 16)
        return min(1 << max(math.ceil(math.log2(max(length / stripes, 1))), 6), 1 << 16)

    forced = setting("tile_side")  # lets tests cut small matrices into many tiles
    return (forced, forced) if forced else (side(n_rows), side(n_cols))


class Run(NamedTuple):
    """Tiles of one stripe that are in memory together.

    Tile ``t`` is ``entries[starts[t]:stops[t]]``, and its first column is ``first_columns[t]``.
    """

    entries: Array
    values: Array | None
    starts: Array
    stops: Array
    first_columns: Array


@dataclass(frozen=True)
class Tiles:
    """One orientation of a sparse matrix.

    Attributes
    ----------
    entries
        ``(nnz, 2)`` uint16 row and column within a tile, ordered by tile row and tile column.
    values
        ``(nnz,)``, or None if all are 1.
    offsets
        ``(tile rows, tile columns + 1)`` int64: where each tile starts in `entries`.
    swapped
        Whether the three arrays describe the transpose. Cheap in memory, but on disk a stripe
        would be spread over every chunk, so a store keeps both orientations.
    counts, sums
        The number of entries in each row, and their sum, if those are known.
    """

    shape: tuple[int, int]
    tile_shape: tuple[int, int]
    entries: Panel
    values: Panel | None
    offsets: Panel
    swapped: bool = False
    counts: Panel | None = None
    sums: Panel | None = None

    @property
    def nnz(self) -> int:
        return self.entries.shape[0]

    @property
    def T(self) -> "Tiles":
        shapes = self.shape[::-1], self.tile_shape[::-1]
        return Tiles(*shapes, self.entries, self.values, self.offsets, not self.swapped)

    def stripe_sizes(self) -> Array:
        """The number of entries in each tile row."""
        blocks = (
            np.diff(self.offsets.read(row, min(row + 64, self.offsets.shape[0])))
            for row in range(0, self.offsets.shape[0], 64)
        )
        if self.swapped:
            return np.asarray(sum(block.sum(axis=0) for block in blocks))
        return np.concatenate([block.sum(axis=1) for block in blocks])

    def runs(self, stripe: int, columns: range) -> Iterator[Run]:
        """The tiles of tile row `stripe` within `columns`, which starts at a tile's edge.

        Columns are counted from the start of that range. A run never crosses a chunk.
        """
        width = self.tile_shape[1]
        low, high = columns.start // width, math.ceil(columns.stop / width)
        if self.swapped:
            bounds = self.offsets.read(low, high)[:, stripe : stripe + 2]
            starts, stops = bounds[:, 0], bounds[:, 1]
        else:
            bounds = self.offsets.read(stripe, stripe + 1)[0, low : high + 1]
            starts, stops = bounds[:-1], bounds[1:]
        occupied = np.flatnonzero(stops > starts)
        starts, stops, first_columns = starts[occupied], stops[occupied], occupied * width
        step = getattr(self.entries, "chunk_rows", None) or self.nnz
        first = position = 0
        while first < len(starts):
            position = max(position, int(starts[first]))
            end = min((position // step + 1) * step, int(stops[-1]))
            last = int(np.searchsorted(starts, end))
            yield Run(
                self.entries.read(position, end),
                None if self.values is None else self.values.read(position, end),
                np.maximum(starts[first:last] - position, 0),
                np.minimum(stops[first:last], end) - position,
                first_columns[first:last],
            )
            first, position = last - int(stops[last - 1] > end), end


class TileArrays(NamedTuple):
    """The arrays of one orientation, for tasks to fill."""

    entries: ChunkedArray
    values: ChunkedArray | None
    offsets: ChunkedArray
    counts: ChunkedArray
    sums: ChunkedArray
    repeats: ChunkedArray | None = None


def create_tiles(
    writer: StoreWriter,
    shape: tuple[int, int],
    tile: tuple[int, int],
    nnz: int,
    value_dtype: DTypeLike | None,
    *,
    transpose: bool = False,
    repeats: bool = False,
) -> TileArrays:
    """Create one orientation, of the given `shape`.

    With `repeats` there is an array for the number of times that each entry was listed.
    """
    name = "transpose" if transpose else "matrix"
    writer.attributes.setdefault("tile_shapes", {})[name] = list(tile)
    chunk = max(min(setting("chunk_entries", CHUNK_BYTES // 4), nnz), 1)
    grid = (math.ceil(shape[0] / tile[0]), math.ceil(shape[1] / tile[1]) + 1)
    values = None
    if value_dtype is not None:
        values = writer.create(f"{name}/values", (nnz,), value_dtype, chunk)
    return TileArrays(
        writer.create(f"{name}/entries", (nnz, 2), np.uint16, chunk),
        values,
        writer.create(f"{name}/offsets", grid, np.int64),
        writer.create(f"{name}/counts", shape[:1], np.int64),
        writer.create(f"{name}/sums", shape[:1], np.float64),
        writer.create(f"{name}/repeats", (nnz,), np.uint32, chunk) if repeats else None,
    )


def describe_matrix(
    writer: StoreWriter, shape: tuple[int, int], dtype: DTypeLike, **attributes: Any
) -> None:
    """Record what the tiles mean. With no transpose stored, the matrix is symmetric.

    Ids go under ``row_ids`` and ``col_ids``; pass ``shared_ids=True`` if the first serves both.
    """
    writer.attributes |= {"shape": list(shape), "dtype": np.dtype(dtype).name} | attributes


def read_tiles(store: Store, name: str, cached: bool = True) -> Tiles:
    """The orientation `name`, ``"matrix"`` or ``"transpose"``. Its chunks are `cached` as read."""

    def per_entry(array: str) -> ChunkedArray:
        return store[f"{name}/{array}"].cache_chunks() if cached else store[f"{name}/{array}"]

    n_rows, n_cols = store.attributes["shape"][:: 1 if name == "matrix" else -1]
    height, width = store.attributes["tile_shapes"][name]
    return Tiles(
        (n_rows, n_cols),
        (height, width),
        per_entry("entries"),
        per_entry("values") if f"{name}/values" in store else None,
        store[f"{name}/offsets"].cache_chunks(),
        counts=store[f"{name}/counts"].cache_chunks(),
        sums=store[f"{name}/sums"],
    )

"""Operators as NumPy, SciPy and Dask arrays, and as stores."""

import math
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from streamsvd.ingest.entry_blocks import sort_written, write_entries
from streamsvd.ingest.parts import ParsedPart
from streamsvd.kernels.spans import Array, cut
from streamsvd.kernels.tiling import expand_tiles
from streamsvd.operators.base import Entries, Fold, Operator
from streamsvd.operators.dense.cells import BLOCK_CELLS
from streamsvd.operators.dense.matrix import DenseMatrix
from streamsvd.operators.sparse import SparseMatrix
from streamsvd.panels.arrays import load
from streamsvd.panels.sweeps import Output
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import count_pass, current_plan, job, run
from streamsvd.runtime.scratch import Scratch
from streamsvd.storage.arrays import MemoryArray, Panel, default_chunk_rows
from streamsvd.storage.group import require_writable, write_store
from streamsvd.storage.ids import Positions, write_ids
from streamsvd.storage.tiles import Tiles

_ENTRIES_A_CHUNK = 1 << 22
_CELLS_A_CHUNK = 1 << 23
_PRODUCT_WIDTH = 256


def to_numpy(A: Operator) -> Array:
    with job("load") as running:
        running.plan.require_locally(math.prod(A.shape) * A.dtype.itemsize, "A dense copy")
        if isinstance(A, SparseMatrix):
            return np.asarray(to_scipy(A).toarray())
        whole = np.empty(A.shape, A.dtype)
        out, tall = (whole, A) if A.shape[0] >= A.shape[1] else (whole.T, A.T)
        if not isinstance(tall, DenseMatrix):
            for part in cut(slice(0, tall.shape[1]), _PRODUCT_WIDTH):
                units = np.eye(tall.shape[1], part.stop - part.start, -part.start, A.dtype)
                out[:, part] = load(tall.apply(MemoryArray(units)))
            return whole
        count_pass()
        cells = tall.cells

        def fill(rows: slice) -> None:
            read = cells.reader()
            for part in cut(rows, max(BLOCK_CELLS // cells.extent[1], 1)):
                out[part] = read(part, slice(0, cells.shape[1]))

        run("load", fill, _bands(tall), local=True)
        return whole


def to_scipy(A: Operator) -> Any:
    import scipy.sparse

    if isinstance(A, DenseMatrix):
        with job("load") as running:
            running.plan.require_locally(32 * math.prod(A.shape), "A SciPy copy")
            return scipy.sparse.csr_array(to_numpy(A))
    with job("load") as running:
        stored = _stored(A)
        tiles, (n_rows, n_cols) = stored.tiles, A.shape
        index = np.dtype(np.int32 if stored.nnz < 2**31 else np.int64)
        sizes, height = tiles.stripe_sizes(), tiles.tile_shape[0]
        entry = index.itemsize + A.dtype.itemsize
        working = (4 + 3 * entry) * int(sizes.max())
        needed = stored.nnz * entry + n_rows * index.itemsize + running.plan.threads * working
        running.plan.require_locally(needed, "A SciPy copy")
        indptr, starts = np.zeros(n_rows + 1, index), np.cumsum([0, *sizes])
        indices, data = np.empty(stored.nnz, index), np.empty(stored.nnz, A.dtype)

        def fill(stripe: int) -> None:
            rows = slice(stripe * height, min((stripe + 1) * height, n_rows))
            part = _rectangle(tiles, A.dtype, rows, slice(0, n_cols)).tocsr()
            span = slice(starts[stripe], starts[stripe + 1])
            indices[span], data[span] = part.indices, part.data
            indptr[rows.start + 1 : rows.stop + 1] = starts[stripe] + part.indptr[1:]

        count_pass()
        run("load", fill, range(len(sizes)), local=True)
    return scipy.sparse.csr_array((data, indices, indptr), A.shape)


def to_dask(A: Operator) -> Any:
    import dask.array as da

    with job("plan"):
        if isinstance(A, DenseMatrix):
            if A.shape[0] < A.shape[1]:
                return to_dask(A.T).T
            grain = A.cells.prepare(0, 0)
            height = max(_CELLS_A_CHUNK // (grain * A.cells.extent[1]), 1) * grain
            chunks, meta = (height, A.shape[1]), np.empty((0, 0), A.dtype)
            source = _Windows(A.shape, A.dtype, partial(_dense_chunk, A.cells, A.dtype))
        else:
            import sparse

            tiles = _stored(A).tiles
            height, width = tiles.tile_shape
            across = math.ceil(tiles.stripe_sizes().max() / _ENTRIES_A_CHUNK) or 1
            chunks = height, width * math.ceil(A.shape[1] / width / across)
            meta = sparse.COO.from_numpy(np.empty((0, 0), A.dtype))
            source = _Windows(A.shape, A.dtype, partial(_sparse_chunk, tiles, A.dtype))
    name = f"matrix-{uuid.uuid4().hex}"
    return da.from_array(source, chunks, name, asarray=False, getitem=_window_of, meta=meta)


def to_zarr(A: Operator, location: Location, overwrite: bool) -> None:
    require_writable(location, overwrite)
    with job("write"):
        if isinstance(A, DenseMatrix):
            _write_dense(A, location, overwrite)
        elif isinstance(A, SparseMatrix) and A.store and _is_as_stored(A):
            with write_store(location, A.store.kind, overwrite=overwrite) as writer:
                writer.attributes |= A.store.attributes
                for name in A.store:
                    writer.add(name, A.store[name])
        else:
            _sorted(A, location, overwrite)


def _is_as_stored(A: SparseMatrix) -> bool:
    """Whether `A` is its store's matrix with its store's ids, not a transpose or a relabelling."""
    assert A.store is not None
    entries = getattr(A.tiles.entries, "token", None)
    in_memory = any(isinstance(ids, MemoryArray) for ids in (A.row_labels, A.col_labels))
    return entries == A.store["matrix/entries"].token and not in_memory


def _ids(A: Operator) -> dict[str, Panel]:
    named = {"row_ids": A.row_labels, "col_ids": A.col_labels}
    return {} if all(isinstance(ids, Positions) for ids in named.values()) else named


def _write_dense(A: DenseMatrix, location: Location, overwrite: bool) -> None:
    cells, height = A.cells, default_chunk_rows(A.shape, A.dtype)
    bands = _bands(A, height)
    with write_store(location, "dense", overwrite=overwrite) as writer:
        values = writer.create("values", A.shape, A.dtype, height)

        def write(rows: slice) -> None:
            read = cells.reader()
            for part in cut(rows, height):
                values.write(part.start, read(part, slice(0, cells.shape[1])))

        count_pass()
        run("write", write, bands)
        for name, ids in _ids(A).items():
            write_ids(writer, name, ids)


def _bands(A: DenseMatrix, multiple: int = 1) -> list[slice]:
    grain = A.cells.prepare(0, 0)
    rows = max(A.shape[0] / (4 * current_plan().workers), BLOCK_CELLS / A.shape[1])
    rows = math.ceil(rows / grain) * grain
    return cut(slice(0, A.shape[0]), math.ceil(rows / multiple) * multiple)


def _stored(A: Operator) -> SparseMatrix:
    return A if isinstance(A, SparseMatrix) else _sorted(A, None, False)


def _sorted(A: Operator, location: Location | None, overwrite: bool) -> SparseMatrix:
    """Sort the entries of any operator into a store, or into scratch."""
    ids = _ids(A)
    if A.row_labels is A.col_labels:
        ids.pop("col_ids", None)
    with Scratch("entries") as folder:

        def write(entries: Entries, _: Array, rows: Array, columns: Array) -> Sequence[ParsedPart]:
            places = rows[entries.rows], columns[entries.columns]
            return write_entries(folder, *places, entries.values)

        rows, columns = map(Positions, A.shape)
        parts = A.fold(Fold("entries", write, Output(0, A.dtype), [rows], [columns])).total or []
        store = sort_written(
            A.shape,
            folder,
            parts,
            dtype=A.dtype,
            store=location,
            overwrite=overwrite,
            ids=ids if location else {},
        )
    return SparseMatrix.from_store(store)


def _rectangle(tiles: Tiles, dtype: np.dtype[Any], rows: slice, columns: slice) -> Any:
    """Whole tiles of one stripe as a SciPy COO array."""
    import scipy.sparse

    height, swapped = tiles.tile_shape[0], int(tiles.swapped)
    runs = list(tiles.runs(rows.start // height, range(columns.start, columns.stop)))
    size, done = sum(int((part.stops - part.starts).sum()) for part in runs), 0
    row, column, values = (np.empty(size, kind) for kind in (np.int32, np.int32, dtype))
    for part in runs:
        done += expand_tiles(*part, swapped, 0, height, row[done:], column[done:], values[done:])
    shape = rows.stop - rows.start, columns.stop - columns.start
    return scipy.sparse.coo_array((values, (row, column)), shape)


def _sparse_chunk(tiles: Tiles, dtype: np.dtype[Any], rows: slice, columns: slice) -> Any:
    import sparse

    return sparse.COO.from_scipy_sparse(_rectangle(tiles, dtype, rows, columns))


def _dense_chunk(cells: Any, dtype: np.dtype[Any], rows: slice, columns: slice) -> Array:
    return np.array(cells.reader()(rows, columns), dtype)


class _Windows:
    def __init__(self, shape: tuple[int, int], dtype: np.dtype[Any], read: Any) -> None:
        self.shape, self.dtype, self.ndim, self.read = shape, dtype, 2, read


def _window_of(source: _Windows, spans: tuple[slice, slice], *_: Any, **__: Any) -> Any:
    return source.read(*spans)

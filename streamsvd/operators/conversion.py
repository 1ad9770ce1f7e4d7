"""Any source as a NumPy, SciPy or Dask array, or as a store."""

import math
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from streamsvd.kernels.spans import Array
from streamsvd.operators.copying import column_groups, dense_copy, sort_entries, to_csr
from streamsvd.operators.forms import as_entries
from streamsvd.operators.products import is_tall
from streamsvd.operators.reads import sweep_blocks
from streamsvd.operators.source import (
    CellReader,
    Entries,
    EntryReader,
    Source,
    Walk,
    require_entries,
)
from streamsvd.operators.traversal import cell_route, entry_route, traverse
from streamsvd.panels.arrays import load
from streamsvd.runtime.location import Location
from streamsvd.runtime.progress import stage
from streamsvd.runtime.scheduler import job
from streamsvd.runtime.shipping import Lent, locations_in
from streamsvd.storage.arrays import Panel, default_chunk_rows
from streamsvd.storage.group import write_store
from streamsvd.storage.ids import write_ids
from streamsvd.storage.outputs import require_apart
from streamsvd.storage.placing import require_writable

# About 100 MB of coordinates and values, or 64 MB of cells: the sizes that Dask advises.
_ENTRIES_A_CHUNK = 1 << 22
_CELLS_A_CHUNK = 1 << 23


def to_numpy(A: Source) -> Array:
    with job("load") as running:
        running.plan.require_locally(math.prod(A.shape) * A.dtype.itemsize, "A dense copy")
        whole = np.zeros(A.shape, A.dtype)
        out, tall = (whole, A) if is_tall(A) else (whole.T, A.T)

        def fill(window: Array, start: int) -> None:
            out[start : start + len(window)] = window

        def scatter(band: slice, pieces: Any) -> None:
            for rows, columns, values in pieces:
                whole[band][rows, columns] = values

        if A.traits.reads_cells:
            sweep_blocks("load", cell_route(tall), fill, local=True)
        elif A.traits.dense or not A.traits.has_entries:
            done = 0
            for group in column_groups(tall):
                out[:, done : (done := done + group.shape[1])] = load(group)
        else:
            route = entry_route(A.entries(Walk()), A.shape[0], slice(0, A.shape[1]))
            traverse("load", route, scatter, local=True)
        return whole


def to_scipy(A: Source) -> Any:
    import scipy.sparse

    require_entries(A, "to_scipy")
    with job("load") as running:
        if not A.traits.dense:
            return to_csr(A)
        running.plan.require_locally(32 * math.prod(A.shape), "A SciPy copy")
        return scipy.sparse.csr_array(to_numpy(A))


def to_dask(A: Source) -> Any:
    import dask.array as da

    require_entries(A, "to_dask")
    with job("plan"):
        if A.traits.dense:
            if not is_tall(A):
                return to_dask(A.T).T
            cells = A.cells(Walk())
            height = max(_CELLS_A_CHUNK // (cells.grain[0] * cells.extent[1]), 1) * cells.grain[0]
            chunks, meta = (height, A.shape[1]), np.empty((0, 0), A.dtype)
            read = partial(_dense_chunk, cells, A.dtype)
        else:
            import sparse

            entries = as_entries(A, gaps=True).entries(Walk())
            height, width = max(entries.grain[0], 1 << 12), entries.grain[1]
            most = 0 if entries.costs is None else entries.costs.max()
            across = math.ceil(most / _ENTRIES_A_CHUNK) or 1
            chunks = height, width * math.ceil(A.shape[1] / width / across)
            meta = sparse.COO.from_numpy(np.empty((0, 0), A.dtype))
            read = partial(_sparse_chunk, entries, A.dtype)
    source, name = _ChunkSource(A.shape, A.dtype, read), f"matrix-{uuid.uuid4().hex}"
    return da.from_array(source, chunks, name, asarray=False, getitem=_chunk_of, meta=meta)


def to_zarr(A: Source, ids: Mapping[str, Panel], location: Location, overwrite: bool) -> None:
    """`ids` holds ``row_ids`` and ``col_ids``, or nothing."""
    require_writable(location, overwrite)
    if location.exists():
        require_apart([location], locations_in(A))
    with stage("Storing the matrix"), job("write"):
        if A.traits.has_entries and not A.traits.dense:
            shared = ids and ids["row_ids"] is ids["col_ids"]
            ids = {"row_ids": ids["row_ids"]} if shared else dict(ids)
            sort_entries(A, store=location, overwrite=overwrite, ids=ids)
            return
        A, height = A if A.traits.dense else dense_copy(A), default_chunk_rows(A.shape, A.dtype)
        route = cell_route(A, multiple=height)
        with write_store(location, "dense", overwrite=overwrite) as writer:
            values = writer.create("values", A.shape, A.dtype, height)
            sweep_blocks("write", route, lambda window, start: values.write(start, window))
            for name, panel in ids.items():
                write_ids(writer, name, panel)


def _dense_chunk(reader: CellReader, dtype: np.dtype[Any], rows: slice, columns: slice) -> Array:
    return np.array(reader.read(rows, columns, {}), dtype)


def _sparse_chunk(reader: EntryReader, dtype: np.dtype[Any], rows: slice, columns: slice) -> Any:
    import sparse

    pieces = [Entries.empty(0, dtype), *reader.read(rows, columns, {})]
    *places, values = map(np.concatenate, zip(*pieces, strict=True))
    shape = rows.stop - rows.start, columns.stop - columns.start
    return sparse.COO(np.array(places), values, shape, has_duplicates=False)


class _ChunkSource:
    ndim = 2

    def __init__(
        self, shape: tuple[int, int], dtype: np.dtype[Any], read: Callable[[slice, slice], Any]
    ) -> None:
        self.shape, self.dtype, self.read = shape, dtype, Lent(read)


def _chunk_of(source: _ChunkSource, spans: tuple[slice, slice], *_: Any, **__: Any) -> Any:
    return source.read(*spans)

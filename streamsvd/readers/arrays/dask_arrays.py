"""Dask collections, computed once into memory or scratch.

A solve reads its matrix several times, and a graph may be slow, random or held by workers.
"""

import math
import uuid
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Any

import dask
import numpy as np

from streamsvd.checks import float_dtype, require_matrix
from streamsvd.errors import InputError
from streamsvd.ingest.entry_blocks import EntryFile, file_loaders, sort_loaders
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Operator
from streamsvd.operators.dense.cells import Cells, cells_in_memory
from streamsvd.operators.dense.chunks import DeferredCells, Index, ScratchChunks, write_chunk
from streamsvd.operators.dense.matrix import DenseMatrix
from streamsvd.operators.sparse import SparseMatrix
from streamsvd.readers.scipy_sparse import to_scipy
from streamsvd.runtime.location import Location
from streamsvd.runtime.memory import pool, return_freed_memory
from streamsvd.runtime.scheduler import count_pass, job
from streamsvd.runtime.scratch import Scratch

Place = tuple[slice, slice]


def from_dask(x: Any) -> Operator:
    if x.ndim == 2 and any(map(math.isnan, x.shape)):
        x = x.copy().compute_chunk_sizes()
    require_matrix(x.shape, x.dtype, "The Dask array")
    original = x.dask.get(f"original-{x.name}")
    if x.name.startswith("from-zarr") and getattr(original, "shape", None) == x.shape:
        from streamsvd.readers.arrays.zarr_arrays import from_zarr

        return from_zarr(original)
    # Dask assumes dense chunks wherever it was not told otherwise, so the first is looked at.
    first = [x.blocks[0, 0].to_delayed().item()]
    if isinstance(x._meta, np.ndarray) and compute_each("look", _is_dense, first, [None])[0]:
        return DenseMatrix(DeferredCells(x.shape, float_dtype(x.dtype), partial(_dense_cells, x)))
    with job("read"), Scratch("entries") as folder:
        write = partial(_write_entries, folder, float_dtype(x.dtype))
        files = compute_each("read", write, x.to_delayed().flat, _places(x))
        n_entries = sum(file.size for file in files)
        return SparseMatrix.from_store(
            sort_loaders(x.shape, file_loaders(files), n_entries, x.dtype)
        )


def compute_each(
    name: str,
    function: Callable[[Any, Any], Any],
    blocks: Iterable[Any],
    labels: Iterable[Any],
    block_bytes: int = 0,
) -> list[Any]:
    """``function(block, label)`` for the delayed `blocks`, on the job's client or threads."""
    with job(name) as running:
        plan, token = running.plan, uuid.uuid4().hex
        call = dask.delayed(function, name=f"{name}-{token}", pure=False)
        tasks = [
            call(block, dask.delayed(label, traverse=False), dask_key_name=(f"{name}-{token}", at))
            for at, (block, label) in enumerate(zip(blocks, labels, strict=True))
        ]
        if running.client is not None:
            return list(dask.compute(*tasks, scheduler=running.client))
        plan.require(2 * block_bytes, "A chunk of this Dask array (rechunk it)")
        threads = min(max(plan.free_bytes // max(4 * block_bytes, 1), 1), plan.threads)
        results = dask.compute(*tasks, scheduler="threads", num_workers=threads)
        return_freed_memory()
        return list(results)


def _is_dense(chunk: Any, _: None) -> bool:
    return not hasattr(chunk, "todense")


def _cuts(x: Any) -> list[Array]:
    return [np.cumsum([0, *sizes]) for sizes in x.chunks]


def _places(x: Any) -> list[Place]:
    rows, columns = (map(slice, edges[:-1].tolist(), edges[1:].tolist()) for edges in _cuts(x))
    return list(product(rows, columns))


def _dense_cells(x: Any) -> Cells:
    dtype, order = float_dtype(x.dtype), "C" if x.shape[0] >= x.shape[1] else "F"
    chunk_bytes = math.prod(x.chunksize) * dtype.itemsize
    with job("read") as running:
        cells: Cells
        keep: Callable[[Array, Place], None]
        if running.plan.holds_panel(2 * x.size * dtype.itemsize):
            whole = pool.empty(x.shape, dtype)
            cells, keep = cells_in_memory(whole), lambda chunk, at: np.copyto(whole[at], chunk)
        else:
            cells = ScratchChunks(_cuts(x), dtype, order)
            keep = partial(_write_cells, cells.layout.folder, order)
        count_pass()
        write = partial(_keep_dense, keep, dtype)
        compute_each("read", write, x.to_delayed().flat, _places(x), chunk_bytes)
    return cells


def _keep_dense(keep: Callable[[Array, Place], None], dtype: Any, chunk: Any, at: Place) -> None:
    _check_chunk(chunk, at)
    if hasattr(chunk, "todense"):
        chunk = chunk.todense()
    keep(np.asarray(np.ma.filled(chunk.astype(dtype, copy=False), np.nan)), at)


def _write_cells(folder: Location, order: str, chunk: Array, at: Place) -> None:
    write_chunk(folder, _corner(at), chunk, order)


def _write_entries(folder: Location, dtype: Any, chunk: Any, at: Place) -> EntryFile:
    import scipy.sparse

    _check_chunk(chunk, at)
    entries, (row, column) = scipy.sparse.coo_array(to_scipy(chunk)), _corner(at)
    rows, columns = (indices.astype(np.int64) for indices in entries.coords)
    file = folder / uuid.uuid4().hex
    return EntryFile.write(file, row + rows, column + columns, entries.data.astype(dtype))


def _corner(at: Place) -> Index:
    return at[0].start, at[1].start


def _check_chunk(chunk: Any, at: Place) -> None:
    declared = tuple(span.stop - span.start for span in at)
    if chunk.shape != declared or chunk.dtype.kind not in "biuf":
        raise InputError(
            f"The Dask array's chunk at {_corner(at)} is declared as real with shape {declared}, "
            f"but has dtype {chunk.dtype} and shape {chunk.shape}."
        )

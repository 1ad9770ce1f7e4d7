"""Dask collections, computed once into memory or scratch.

A solve reads its matrix several times, and a graph may be slow, random or held by workers.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from streamsvd.checks import float_dtype, require_matrix
from streamsvd.errors import InputError
from streamsvd.ingest.entry_blocks import sort_written, write_entries
from streamsvd.ingest.parts import ParsedPart
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Operator
from streamsvd.operators.dense.cells import cells_in_memory
from streamsvd.operators.dense.chunks import Index, ScratchChunks, write_chunk
from streamsvd.operators.lazy.deferred import Deferred
from streamsvd.operators.scipy_sparse import to_scipy
from streamsvd.operators.source import Source
from streamsvd.operators.stored import SparseMatrix
from streamsvd.readers.arrays.zarr_arrays import from_stored_values
from streamsvd.runtime.location import Location
from streamsvd.runtime.memory import pool
from streamsvd.runtime.scheduler import job, run_on_chunks
from streamsvd.runtime.scratch import Scratch
from streamsvd.runtime.shipping import guard_of

Place = tuple[slice, slice]


def from_dask(x: Any) -> Operator:
    if x.ndim == 2 and any(map(math.isnan, x.shape)):
        x = x.copy().compute_chunk_sizes()
    require_matrix(x.shape, x.dtype, "The Dask array")
    original = x.dask.get(f"original-{x.name}")
    if x.name.startswith("from-zarr") and getattr(original, "shape", None) == x.shape:
        return from_stored_values(original)
    # Dask assumes dense chunks wherever it was not told otherwise, so the first is looked at.
    if isinstance(x._meta, np.ndarray) and _starts_dense(x):
        make = partial(_dense_cells, x, guard_of(x))
        return Operator(Deferred(x.shape, float_dtype(x.dtype), make))
    with job("read"), Scratch("entries") as folder:
        written = run_on_chunks("read", partial(_write_entries, folder, _cuts(x)), x)
        parts = [part for some in written for part in some]
        return SparseMatrix(sort_written(x.shape, folder, parts, dtype=float_dtype(x.dtype)))


def _starts_dense(x: Any) -> bool:
    def is_dense(chunk: Any, _: int) -> bool:
        return not hasattr(chunk, "todense")

    return run_on_chunks("look", is_dense, x.blocks[0, 0], first_only=True)[0]


def _cuts(x: Any) -> list[Array]:
    return [np.cumsum([0, *sizes]) for sizes in x.chunks]


def _dense_cells(x: Any, _guard: object) -> Source:
    dtype, order = float_dtype(x.dtype), "C" if x.shape[0] >= x.shape[1] else "F"
    chunk_bytes = math.prod(x.chunksize) * dtype.itemsize
    with job("read") as running:
        cells: Source
        keep: Callable[[Array, Place], None]
        if running.plan.holds_panel(2 * x.size * dtype.itemsize):
            whole = pool.empty(x.shape, dtype)
            cells, keep = cells_in_memory(whole), lambda chunk, at: np.copyto(whole[at], chunk)
        else:
            cells = ScratchChunks(_cuts(x), dtype, order)
            keep = partial(_write_cells, cells.layout.folder, order)
        write = partial(_keep_dense, keep, dtype, _cuts(x))
        run_on_chunks("read", write, x, chunk_bytes=chunk_bytes)
    return cells


def _keep_dense(
    keep: Callable[[Array, Place], None], dtype: Any, cuts: list[Array], chunk: Any, number: int
) -> None:
    at = _place_of(chunk, number, cuts)
    if hasattr(chunk, "todense"):
        chunk = chunk.todense()
    keep(np.asarray(np.ma.filled(chunk.astype(dtype, copy=False), np.nan)), at)


def _write_cells(folder: Location, order: str, chunk: Array, at: Place) -> None:
    write_chunk(folder, _corner(at), chunk, order)


def _write_entries(
    folder: Location, cuts: list[Array], chunk: Any, number: int
) -> list[ParsedPart]:
    import scipy.sparse

    at = _place_of(chunk, number, cuts)
    entries, (row, column) = scipy.sparse.coo_array(to_scipy(chunk)), _corner(at)
    rows, columns = (indices.astype(np.int64) for indices in entries.coords)
    return write_entries(folder, row + rows, column + columns, entries.data)


def _corner(at: Place) -> Index:
    return at[0].start, at[1].start


def _place_of(chunk: Any, number: int, cuts: list[Array]) -> Place:
    """Where chunk `number` lies. Refuses one that is not as the array declares it."""
    row, column = divmod(number, len(cuts[1]) - 1)
    at = slice(*cuts[0][row : row + 2].tolist()), slice(*cuts[1][column : column + 2].tolist())
    declared = tuple(span.stop - span.start for span in at)
    if chunk.shape != declared or chunk.dtype.kind not in "biuf":
        raise InputError(
            f"The Dask array's chunk at {_corner(at)} is declared as real with shape {declared}, "
            f"but has dtype {chunk.dtype} and shape {chunk.shape}."
        )
    return at

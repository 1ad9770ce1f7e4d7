"""Sparse matrices in memory as sources."""

from typing import Any

import numpy as np

from streamsvd.checks import float_dtype, require_matrix
from streamsvd.errors import InputError
from streamsvd.ingest.entry_blocks import require_pointers, sort_coordinates
from streamsvd.kernels.spans import cut
from streamsvd.operators.compressed import Compressed
from streamsvd.operators.dense.cells import cells_in_memory
from streamsvd.operators.source import Source
from streamsvd.operators.sparse import Tiled
from streamsvd.runtime.scheduler import current_plan, job, run
from streamsvd.storage.arrays import MemoryArray

_WHAT = "The sparse matrix"
# Entries that are checked at a time, which bounds the temporaries.
_ENTRIES_A_TASK = 1 << 22


def source_of(x: Any) -> Source:
    """A sparse matrix or a NumPy array."""
    if hasattr(x, "tocsr"):
        return tiles_of(x)
    array = np.asarray(x)
    require_matrix(array.shape, array.dtype, "The array")
    return cells_in_memory(array)


def tiles_of(x: Any, what: object = _WHAT) -> Tiled:
    """Check a sparse matrix and copy it into tiles: in memory if they fit, or else in scratch."""
    require_matrix(x.shape, x.dtype, what)
    matrix = to_scipy(x)
    if matrix.format not in ("csr", "csc"):
        matrix = matrix.tocoo(copy=False)
    dtype, axis = float_dtype(matrix.dtype), int(matrix.format == "csc")
    with job("tile"):
        if matrix.format == "coo":
            _check_coordinates(matrix, what)
            if not fits_in_memory(matrix.nnz, dtype, copies=2):
                panels = map(MemoryArray, (*matrix.coords, matrix.data))
                return Tiled.from_store(sort_coordinates(matrix.shape, *panels))
            matrix = _widened(matrix, dtype).tocsr()
        if len(matrix.indptr) != matrix.shape[axis] + 1 or len(matrix.indices) != len(matrix.data):
            raise InputError(f"{what} is damaged: its indptr, indices and data differ in length.")
        n_entries = len(matrix.indices)
        require_pointers(matrix.indptr, n_entries, what)
        step = max(len(matrix.indptr) * _ENTRIES_A_TASK // max(n_entries, 1), 1)
        parts = cut(slice(0, matrix.shape[axis]), step)
        used = slice(0, matrix.indptr[-1])
        indptr, indices, data = matrix.indptr, matrix.indices[used], matrix.data[used]
        arrays = Compressed(
            matrix.shape, axis, MemoryArray(indptr), MemoryArray(indices), MemoryArray(data), what
        )
        canonical = all(run("check", lambda lines: arrays.read(lines)[3], parts, local=True))
        if not fits_in_memory(n_entries, dtype, copies=1 if canonical else 2):
            return arrays.cut_into_tiles() or Tiled.from_store(arrays.sorted())
        rows = _widened(matrix.T if axis else matrix, dtype, copy=not canonical)
        if not canonical:
            rows.has_sorted_indices = rows.has_canonical_format = False
            rows.sum_duplicates()
        tiled = Tiled.from_csr(rows, dtype)
    return tiled.T if axis else tiled


def to_scipy(x: Any) -> Any:
    """A matrix of the `sparse` package as SciPy's; one of SciPy's as it is."""
    if not hasattr(x, "fill_value"):
        return x
    if x.fill_value != 0:
        raise InputError(f"A sparse array's fill_value must be 0, not {x.fill_value}.")
    return (x if hasattr(x, "to_scipy_sparse") else x.asformat("coo")).to_scipy_sparse()


def fits_in_memory(n_entries: int, dtype: np.dtype[Any], copies: int) -> bool:
    return current_plan().holds_locally(copies * n_entries * (4 + dtype.itemsize))


def _widened(matrix: Any, dtype: np.dtype[Any], copy: bool = False) -> Any:
    """Repeats add up, which in a narrow integer could overflow. Booleans stay booleans."""
    if matrix.format != "coo" and not copy:
        return matrix
    data = matrix.data if matrix.dtype == bool else matrix.data.astype(dtype, copy=False)
    if matrix.format == "coo":
        return type(matrix)((data, matrix.coords), matrix.shape)
    return type(matrix)((data, matrix.indices, matrix.indptr), matrix.shape, copy=True)


def _check_coordinates(matrix: Any, what: object) -> None:
    """SciPy checks them when a matrix is made, but they may have been changed since."""
    for indices, limit in zip(matrix.coords, matrix.shape, strict=True):
        if len(indices) != len(matrix.data):
            raise InputError(f"{what} is damaged: its coordinates and data differ in length.")
        if len(indices) and not 0 <= indices.min() <= indices.max() < limit:
            raise InputError(f"{what} has an entry outside its shape, {matrix.shape}.")

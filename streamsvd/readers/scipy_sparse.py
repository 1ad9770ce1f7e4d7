"""Sparse matrices in memory as operators."""

from functools import partial
from typing import Any

import numpy as np

from streamsvd.errors import InputError, NotFiniteError
from streamsvd.kernels.entries import first_unsorted_row
from streamsvd.operators.cells import cut
from streamsvd.operators.dense import float_dtype
from streamsvd.operators.sparse import SparseMatrix
from streamsvd.readers.checking import require_matrix, require_pointers
from streamsvd.runtime.memory import Array
from streamsvd.runtime.scheduler import job, run

_WHAT = "The sparse matrix"
_ENTRIES_A_TASK = 1 << 22


def from_scipy(matrix: Any) -> SparseMatrix:
    """Check a SciPy sparse array or matrix, and copy it into tiles. It is never changed."""
    require_matrix(matrix.shape, matrix.dtype, _WHAT)
    if matrix.format == "csc":
        return _from_compressed(matrix, 1).T
    return _from_compressed(matrix.tocsr(), 0)


def _from_compressed(matrix: Any, axis: int) -> SparseMatrix:
    """A CSR matrix (`axis` 0), or the transpose of a CSC matrix (`axis` 1)."""
    indptr, indices, dtype = matrix.indptr, matrix.indices, float_dtype(matrix.dtype)
    if len(indptr) != matrix.shape[axis] + 1 or len(indices) != len(matrix.data):
        raise InputError(f"{_WHAT} is damaged: its indptr, indices and data differ in length.")
    require_pointers(indptr, len(indices), _WHAT)
    with job("tile"):
        step = max(len(indptr) * _ENTRIES_A_TASK // max(len(indices), 1), 1)
        parts = cut(slice(0, len(indptr) - 1), step)
        canonical = all(run("check", partial(_check_rows, matrix, axis), parts, local=True))
        rows = matrix.T if axis else matrix
        if not canonical:
            rows = rows.astype(dtype if rows.dtype != bool else bool)
            rows.has_sorted_indices = rows.has_canonical_format = False
            rows.sum_duplicates()
        return SparseMatrix.from_csr(rows, dtype)


def _check_rows(matrix: Any, axis: int, rows: slice) -> bool:
    """Refuse bad indices and values. Return whether the indices are sorted and distinct."""
    indptr, limit = matrix.indptr[rows.start : rows.stop + 1], matrix.shape[1 - axis]
    indices, data = (part[indptr[0] : indptr[-1]] for part in (matrix.indices, matrix.data))

    def place(wrong: Array) -> str:
        at = int(np.argmax(wrong))
        pair = rows.start + np.searchsorted(indptr, indptr[0] + at, "right") - 1, indices[at]
        return f"at row {pair[axis]}, column {pair[1 - axis]}, counting from 0"

    canonical = first_unsorted_row(indptr, matrix.indices, limit) < 0
    if not canonical and (outside := (indices < 0) | (indices >= limit)).any():
        raise InputError(f"{_WHAT} of shape {matrix.shape} has an entry {place(outside)}.")
    if data.dtype.kind == "f" and not (finite := np.isfinite(data)).all():
        raise NotFiniteError(
            f"{_WHAT} holds NaN or infinity {place(~finite)}. Leave missing entries out."
        )
    return canonical

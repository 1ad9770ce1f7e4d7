"""What every kind of matrix passes through on its way in: checks, and its ids."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from streamsvd.errors import InputError
from streamsvd.operators.base import Operator
from streamsvd.runtime.memory import Array
from streamsvd.storage.arrays import MemoryArray, Panel

Matrix = TypeVar("Matrix", bound=Operator)


def as_labels(names: Any) -> Panel:
    """A pandas index or an array as ids: integers, or else objects."""
    ids = np.asarray(names)
    return MemoryArray(ids if ids.dtype.kind in "iu" else np.asarray(names, object))


def is_counted(index: Any) -> bool:
    """Whether this is the index that pandas gives by default, which holds no ids."""
    return type(index).__name__ == "RangeIndex" and (index.start, index.step) == (0, 1)


def labelled(A: Matrix, row_ids: Any, col_ids: Any) -> Matrix:
    """Give ids to a new operator. None leaves its positions."""
    A.row_labels = A.row_labels if row_ids is None else as_labels(row_ids)
    A.col_labels = A.col_labels if col_ids is None else as_labels(col_ids)
    return A


def require_matrix(shape: Sequence[int], dtype: Any, what: object) -> None:
    """Refuse anything but real numbers in two dimensions, neither of them empty."""
    if len(shape) != 2 or not all(shape):
        raise InputError(
            f"{what} has shape {tuple(shape)}, but a matrix needs two dimensions, neither empty."
        )
    if np.dtype(dtype).kind == "c":
        raise InputError(f"{what} holds complex values ({dtype}); only real matrices work.")
    if np.dtype(dtype).kind not in "biuf":
        raise InputError(f"{what} holds values of type {dtype}, which are not numbers.")


def require_pointers(indptr: Array, n_entries: int, what: object, first: int = 0) -> None:
    """Refuse a stretch of `indptr`, from item `first`, that falls or leaves the entries."""
    wrong = (indptr < 0) | (indptr > n_entries)
    wrong[1:] |= indptr[1:] < indptr[:-1]
    wrong[0] |= first == 0 and indptr[0] != 0
    if wrong.any():
        at = int(np.argmax(wrong))
        overflowed = indptr[at] < 0 and indptr.itemsize < 8
        raise InputError(
            f"{what} is damaged: indptr[{first + at}] is {indptr[at]}, but indptr must rise from 0 "
            f"to the number of entries, {n_entries:,}."
            + (" It has overflowed 32 bits; write it again as int64." if overflowed else "")
        )

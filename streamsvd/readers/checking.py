"""Checks that every kind of matrix passes on its way in."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamsvd.errors import InputError
from streamsvd.runtime.memory import Array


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

"""Loops over lists of entries, and over the layouts that such lists come from."""

import numpy as np

from streamsvd.kernels.jit import kernel
from streamsvd.kernels.spans import Array
from streamsvd.kernels.vectors import Lanes, add_scaled, element, lanes_of, load, store


@kernel
def list_cells(block: Array, first_row: int, rows: Array, columns: Array, values: Array) -> int:
    """List the cells of `block` that are not NaN, and return how many there are."""
    count = np.uint64(0)
    for row in range(block.shape[0]):
        for column in range(block.shape[1]):
            value = block[row, column]
            rows[count], columns[count] = first_row + row, column
            values[count] = value
            count += np.uint64(value == value)
    return np.int64(count)  # type: ignore[return-value]


@kernel
def scale_entries(
    rows: Array, columns: Array, values: Array, left: Array | None, right: Array | None, out: Array
) -> None:
    """``out = left[rows] * values * right[columns]``, where None stands for ones."""
    for entry in range(len(values)):
        value = values[entry]
        if left is not None:
            value *= left[np.uint32(rows[entry])]
        if right is not None:
            value *= right[np.uint32(columns[entry])]
        out[entry] = value


def add_entries_product(rows: Array, columns: Array, values: Array, X: Array, out: Array) -> None:
    """Add entries times `X` to `out`; both are contiguous and of a `vector_width`."""
    lanes = lanes_of(min(X.shape[1], 64 // X.itemsize))
    _add_entries_product(rows, columns, values, X, out, lanes)


@kernel
def _add_entries_product(
    rows: Array, columns: Array, values: Array, X: Array, out: Array, lanes: Lanes
) -> None:
    width = X.shape[1]
    for entry in range(len(values)):
        source, target = element(columns, entry) * width, element(rows, entry) * width
        value = element(values, entry)
        for lane in range(0, width, len(lanes)):
            total = load(out, target + lane, lanes)
            store(out, target + lane, add_scaled(total, value, load(X, source + lane, lanes)))


@kernel
def first_unsorted_row(indptr: Array, indices: Array, n_cols: int) -> int:
    """The first row whose indices do not rise strictly within ``range(n_cols)``, or -1."""
    for row in range(len(indptr) - 1):
        start, stop = np.uint64(indptr[row]), np.uint64(indptr[row + 1])
        if start < stop:
            wrong = (indices[start] < 0) | (indices[stop - np.uint64(1)] >= n_cols)
            for position in range(start + np.uint64(1), stop):
                wrong |= indices[position] <= indices[position - np.uint64(1)]
            if wrong:
                return row
    return -1

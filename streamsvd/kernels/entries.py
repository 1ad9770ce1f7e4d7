"""Loops over lists of entries, and over the layouts that such lists come from."""

import numpy as np

from streamsvd.kernels.jit import kernel
from streamsvd.kernels.spans import Array
from streamsvd.kernels.vectors import Lanes, add_scaled, element, lanes_of, load, store


@kernel
def list_cells(
    block: Array, corner: tuple[int, int], gaps: bool, rows: Array, columns: Array, values: Array
) -> int:
    """List the cells of `block`, without NaN unless `gaps`, and return how many there are."""
    count = np.uint64(0)
    for row in range(block.shape[0]):
        for column in range(block.shape[1]):
            value = block[row, column]
            rows[count], columns[count] = corner[0] + row, corner[1] + column
            values[count] = value
            count += np.uint64(gaps | (value == value))
    return np.int64(count)  # type: ignore[return-value]


@kernel
def gather(data: Array, index: Array, out: Array) -> None:
    """``out = data[index]``, without NumPy's widened copy of the index."""
    for entry in range(len(index)):
        out[entry] = data[np.uint32(index[entry])]


@kernel
def keep_placed(index: Array, places: Array, first: int, others: Array, values: Array) -> int:
    """Keep the entries whose ``places[index]`` is not -1, as that less `first`. Return how many."""
    count = np.uint64(0)
    for entry in range(len(index)):
        place = places[np.uint32(index[entry])]
        index[count], others[count], values[count] = place - first, others[entry], values[entry]
        count += np.uint64(place >= 0)
    return np.int64(count)  # type: ignore[return-value]


@kernel
def place_in_rows(
    rows: Array, columns: Array, values: Array, free: Array, indices: Array, data: Array
) -> None:
    """Put entries into a CSR matrix, in which `free` is each row's next position."""
    for entry in range(len(rows)):
        row = np.uint32(rows[entry])
        place = np.uint64(free[row])
        indices[place], data[place] = columns[entry], values[entry]
        free[row] += 1


@kernel
def set_bits(rows: Array, columns: Array, first_column: int, bits: Array) -> None:
    for entry in range(len(rows)):
        column = first_column + columns[entry]
        bits[rows[entry], column >> 3] |= 1 << (column & 7)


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

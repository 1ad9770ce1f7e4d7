"""Between tiles and the plain sparse layouts."""

import numpy as np

from streamsvd.kernels.jit import kernel
from streamsvd.kernels.spans import Array


@kernel
def tile_csr_stripe(
    indptr: Array,
    indices: Array,
    data: Array,
    column_bits: int,
    offsets: Array,
    entries: Array,
    values: Array | None,
) -> None:
    """Tile the rows that `indptr` spans, in the same positions, and fill their `offsets`."""
    offsets[:] = 0
    for position in range(indptr[0], indptr[-1]):
        offsets[(indices[position] >> column_bits) + 1] += 1
    offsets[0] = indptr[0]
    offsets[:] = np.cumsum(offsets)
    free = offsets.copy()
    for row in range(len(indptr) - 1):
        for position in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            tile = np.uint64(indices[position] >> column_bits)
            place = np.uint64(free[tile])
            free[tile] += 1
            entries[place, 0] = row
            entries[place, 1] = indices[position] & ((1 << column_bits) - 1)
            if values is not None:
                values[place] = data[position]


@kernel
def expand_tiles(
    entries: Array,
    stored: Array | None,
    starts: Array,
    stops: Array,
    first_columns: Array,
    swapped: int,
    corner: tuple[int, int],
    shape: tuple[int, int],
    rows: Array,
    columns: Array,
    values: Array,
) -> int:
    """List the entries in a window of `shape`, counted from its `corner`. Return how many."""
    count, height, width = np.uint64(0), np.uint64(shape[0]), np.uint64(shape[1])
    for tile in range(len(starts)):
        start, stop, left = starts[tile], stops[tile], first_columns[tile] - corner[1]
        if not swapped:  # a tile is in the order of its rows
            start = _first_in_row(entries, start, stop, corner[0])
            stop = _first_in_row(entries, start, stop, corner[0] + shape[0])
        for entry in range(np.uint64(start), np.uint64(stop)):
            row, column = entries[entry, swapped] - corner[0], left + entries[entry, 1 - swapped]
            if np.uint64(row) < height and np.uint64(column) < width:
                rows[count], columns[count] = row, column
                values[count] = 1 if stored is None else stored[entry]
                count += np.uint64(1)
    return np.int64(count)  # type: ignore[return-value]


@kernel
def _first_in_row(entries: Array, start: int, stop: int, row: int) -> int:
    if start < stop and entries[stop - 1, 0] < row:
        return stop
    while start < stop and entries[start, 0] < row:
        middle = (start + stop) // 2
        start, stop = (middle + 1, stop) if entries[middle, 0] < row else (start, middle)
    return start


@kernel
def cut_band(
    entries: Array,
    values: Array | None,
    starts: Array,
    stops: Array,
    swapped: int,
    low_row: int,
    high_row: int,
    band_entries: Array,
    band_values: Array | None,
) -> Array:
    """Copy each tile's entries in rows ``low_row:high_row``. Return the bounds of the copies."""
    bounds, count = np.zeros(len(starts) + 1, np.int64), np.uint64(0)
    for tile in range(len(starts)):
        for entry in range(np.uint64(starts[tile]), np.uint64(stops[tile])):
            if low_row <= entries[entry, swapped] < high_row:
                band_entries[count, swapped] = entries[entry, swapped] - low_row
                band_entries[count, 1 - swapped] = entries[entry, 1 - swapped]
                if values is not None and band_values is not None:
                    band_values[count] = values[entry]
                count += np.uint64(1)
        bounds[tile + 1] = count
    return bounds


@kernel
def add_row_powers(rows: Array, values: Array, power: int, out: Array) -> None:
    """Add each ``value ** power`` to its row of the one-column `out`."""
    for entry in range(len(rows)):
        value = np.float64(values[entry])
        out[rows[entry], 0] += 1.0 if power == 0 else value if power == 1 else value**power

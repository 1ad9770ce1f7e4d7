"""Matrix entries as uint64 keys, whose order is the order of the tile format.

From the top, a key holds the tile row, the tile column, the row within the tile and the column
within it. `bits` gives those four widths. Values have a row for each key and 0 to 2 columns.
"""

import numpy as np

from streamsvd.kernels.jit import kernel
from streamsvd.kernels.spans import Array

Bits = tuple[int, int, int, int]

ADD, LARGEST, LAST = range(3)


@kernel(forceinline=True)
def key_of(row: int, column: int, bits: Bits) -> int:
    _, tile_columns, height, width = bits
    tile = (row >> height) << tile_columns | column >> width
    return (tile << height | row & ((1 << height) - 1)) << width | column & ((1 << width) - 1)


@kernel(forceinline=True)
def key_position(key: int, bits: Bits) -> tuple[int, int]:
    """The row and column of a key."""
    _, tile_columns, height, width = bits
    tile = key >> (height + width)
    row = (tile >> tile_columns) << height | (key >> width) & ((1 << height) - 1)
    return row, (tile & ((1 << tile_columns) - 1)) << width | key & ((1 << width) - 1)


@kernel
def make_keys(
    rows: Array, columns: Array, bits: Bits, fold: bool, sided: bool, keys: Array
) -> None:
    """`fold` moves entries to the upper triangle; with `sided`, a last bit says if it did."""
    for index in range(len(rows)):
        row, column = rows[index], columns[index]
        moves = fold & (row > column)
        key = key_of(column if moves else row, row if moves else column, bits)
        keys[index] = key << 1 | moves if sided else key


@kernel
def merge_repeats(keys: Array, values: Array, rule: int) -> int:
    """Merge equal neighbours in place, by `rule`. Return how many keys remain."""
    last = 0
    for index in range(1, len(keys)):
        repeats = keys[index] == keys[np.uint64(last)]
        last += not repeats
        keys[np.uint64(last)] = keys[index]
        for column in range(values.shape[1]):
            value = values[index, column]
            if repeats and rule == ADD:
                value += values[last, column]
            elif repeats and rule == LARGEST:
                value = max(value, values[last, column])
            values[last, column] = value
    return min(last + 1, len(keys))


@kernel
def transpose_keys(keys: Array, values: Array, bits: Bits, keep_diagonal: bool) -> tuple[int, int]:
    """Turn entries into the transpose's, in place. Return how many remain, and the diagonal's."""
    swapped = bits[1], bits[0], bits[3], bits[2]
    kept = diagonal = 0
    for index in range(len(keys)):
        row, column = key_position(np.int64(keys[index]), bits)  # type: ignore[arg-type]
        diagonal += row == column
        if keep_diagonal or row != column:
            keys[np.uint64(kept)] = key_of(column, row, swapped)
            for part in range(values.shape[1]):
                values[kept, part] = values[index, part]
            kept += 1
    return kept, diagonal


@kernel
def halve_off_diagonal(keys: Array, values: Array, bits: Bits) -> None:
    for index in range(len(keys)):
        row, column = key_position(np.int64(keys[index]), bits)  # type: ignore[arg-type]
        if row != column:
            values[index, 0] /= 2


@kernel
def split_keys(
    keys: Array, values: Array, bits: Bits, entries: Array, tiles: Array, rows: Array, sums: Array
) -> tuple[int, int]:
    """Turn sorted keys into `entries`, a uint32 for each pair of uint16, and tally them.

    `tiles` gets the (tile, first entry) of each tile that occurs. `rows` gets (row, entries) for
    each row that occurs, and `sums` its sum. Returns the numbers of such tiles and rows.
    """
    _, tile_columns, height, width = bits
    counts, totals = np.zeros(1 << height, np.int64), np.zeros(1 << height)
    n_tiles = n_rows = start = 0
    while start < len(keys):
        tile = np.int64(keys[start]) >> (height + width)
        following = np.uint64(tile + 1 << (height + width))
        tiles[n_tiles, 0], tiles[n_tiles, 1] = tile, start
        n_tiles += 1
        while start < len(keys) and keys[np.uint64(start)] < following:
            key = np.int64(keys[np.uint64(start)])
            row = np.uint64((key >> width) & ((1 << height) - 1))
            entries[np.uint64(start)] = np.int64(row) | (key & ((1 << width) - 1)) << 16
            counts[row] += 1
            if values.shape[1]:
                totals[row] += values[start, 0]
            start += 1
        stripe = tile >> tile_columns
        if start == len(keys) or np.int64(keys[start]) >> (tile_columns + height + width) > stripe:
            for local in range(len(counts)):
                if counts[local]:
                    rows[n_rows, 0], rows[n_rows, 1] = stripe << height | local, counts[local]
                    sums[n_rows] = totals[local] if values.shape[1] else counts[local]
                    counts[local], totals[local] = 0, 0
                    n_rows += 1
    return n_tiles, n_rows


def sort_entries(keys: Array, values: Array) -> None:
    """Sort both in place by key. Equal keys keep their order."""
    if not values.size:
        keys.sort()
        return
    # NumPy's vectorised sort is several times as fast as its stable argsort, so each digit of
    # the keys, lowest first, is sorted with the entries' numbers in its low bits.
    number_bits = len(keys).bit_length()
    lowest = keys.min()
    for shift in range(0, int(keys.max() - lowest).bit_length(), 64 - number_bits):
        order = keys - lowest
        order >>= np.uint64(shift)
        order <<= np.uint64(number_bits)
        order |= np.arange(len(keys), dtype=np.uint64)
        order.sort()
        order &= np.uint64((1 << number_bits) - 1)
        keys[:] = keys.take(order.view(np.int64))
        values[:] = values.take(order.view(np.int64), axis=0)

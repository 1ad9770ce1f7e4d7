"""Stored tiles whose rows and columns move, and their merge with new entries, as `sorting`'s keys.

Rows and columns keep their order, so the part of a stored tile that lands in one new tile is
still sorted. Those parts are merged, which is several times as fast as a sort.
"""

from typing import NamedTuple

import numpy as np

from streamsvd.kernels.jit import kernel
from streamsvd.kernels.parsing_words import trailing_zeros
from streamsvd.kernels.sorting import Bits, key_of
from streamsvd.kernels.spans import Array

_U = np.uint64
# Entries that a search passes at once: a cache line of them.
_LEAP = 16
# Positions in a cache line.
_A_LINE = 16
# A merge branches once its sides differ by this factor: a wrong guess costs about so many moves.
_LOPSIDED = 16


class Moved(NamedTuple):
    """Tile ``t`` is ``entries[starts[t]:stops[t]]``, and its entry ``(i, j)`` moves to
    ``(rows[i], columns[first_columns[t] + j])``. Only ``top <= i < bottom`` is wanted.
    """

    entries: Array
    starts: Array
    stops: Array
    first_columns: Array
    rows: Array
    columns: Array
    top: int
    bottom: int
    width: int


@kernel(forceinline=True)
def _wanted(moved: Moved, tile: int) -> tuple[int, Array, Array]:
    """Where a tile's wanted entries start, those entries, and the new positions of its columns."""
    start, left = moved.starts[tile], moved.first_columns[tile]
    own = moved.entries[start : moved.stops[tile], 0]
    low, high = start + np.searchsorted(own, moved.top), start + np.searchsorted(own, moved.bottom)
    return low, moved.entries[low:high], moved.columns[left : left + moved.width]


@kernel
def find_stored(moved: Moved, bits: Bits, keys: Array, found: Array) -> None:
    """Mark which of the sorted `keys` the tiles have."""
    rows, width = moved.rows, bits[3]
    mask = _U((1 << (bits[2] + width)) - 1)
    for tile in range(len(moved.starts)):
        _, entries, columns = _wanted(moved, tile)
        for across in range(columns[0] >> width, (columns[-1] >> width) + 1 if len(entries) else 0):
            top, left = rows[entries[0, 0]], across << width
            first = _U(key_of(top, left, bits))
            corner, at = top >> bits[2] << bits[2], 0
            for index in range(np.searchsorted(keys, first), len(keys)):
                if keys[index] > first | mask:
                    break
                local = np.int64(keys[index] & mask)
                row, column = corner + (local >> width), left + (local & ((1 << width) - 1))
                if not columns[0] <= column <= columns[-1]:
                    continue
                while at + _LEAP < len(entries) and rows[entries[at + _LEAP, 0]] < row:
                    at += _LEAP
                while at < len(entries) and rows[entries[at, 0]] < row:
                    at += 1
                while at < len(entries) and rows[entries[at, 0]] == row:
                    if columns[entries[at, 1]] >= column:
                        found[index] |= columns[entries[at, 1]] == column
                        break
                    at += 1


@kernel(forceinline=True)
def _between(numbers: Array, low: np.uint64, high: np.uint64) -> np.uint64:
    """A bit for each of up to 64 numbers. Comparing them all at once avoids a branch for each."""
    inside = _U(0)
    for index in range(_U(len(numbers))):
        inside |= _U(numbers[index] - low < high - low) << _U(index)
    return inside


@kernel
def _place(
    entries: Array, rows: Array, columns: Array, height: np.uint64, width: np.uint64, keys: Array
) -> None:
    """The keys of a tile's entries, counted from the start of their new stripe."""
    pairs, row_mask = entries.reshape(-1).view(np.uint32), (_U(1) << height) - _U(1)
    # Where no new id falls among the columns, they all move alike and need no look-up.
    first, alike = _U(columns[0]), columns[-1] - columns[0] == len(columns) - 1
    if not alike and len(pairs) > len(columns) // _A_LINE:
        # Reading them in order brings them into the cache several times as fast as the look-ups
        # would. The processor drops so many prefetches. The first key overwrites this sum.
        keys[0] = columns[::_A_LINE].sum()
    for entry in range(_U(len(pairs))):
        row, local = _U(rows[np.uint16(pairs[entry])]), _U(pairs[entry]) >> _U(16)
        column = first + local if alike else _U(columns[local])
        upper = column >> width << height | row & row_mask
        keys[entry] = upper << width | column & (_U(1) << width) - _U(1)


@kernel
def gather_moved(
    moved: Moved,
    bits: Bits,
    span: tuple[int, int],
    spare: Array,
    keys: Array,
    sources: Array | None,
    stops: Array,
) -> int:
    """Write the keys within `span` as sorted segments, their `stops`, and each key's entry.

    `spare` must hold a tile, and `keys` all the entries. Returns how many segments.
    """
    rows, (_, tile_columns, height, width) = moved.rows, bits
    count, n_segments, size = _U(0), 0, 1 << (height + width)
    for tile in range(len(moved.starts)):
        start, entries, columns = _wanted(moved, tile)
        if not len(entries):
            continue
        _place(entries, rows, columns, _U(height), _U(width), spare)
        base = (int(rows[entries[0, 0]]) >> height << tile_columns) * size
        for across in range(columns[0] >> width, (columns[-1] >> width) + 1):
            low, high = max(across * size, span[0] - base), min((across + 1) * size, span[1] - base)
            if low >= high:
                continue
            before = count
            for first in range(0, len(entries), 64):
                some = spare[first : min(first + 64, len(entries))]
                inside = _between(some, _U(low), _U(high))
                while inside:
                    entry = trailing_zeros(inside)
                    keys[count] = some[_U(entry)] + _U(base)
                    if sources is not None:
                        sources[count] = start + first + entry
                    count, inside = count + _U(1), inside & inside - _U(1)
            if count > before:
                stops[n_segments] = count
                n_segments += 1
    return n_segments


@kernel(forceinline=True)
def _take_larger(
    keys: Array,
    left: np.uint64,
    merged: Array,
    sources: Array | None,
    held: np.uint64,
    gap: np.uint64,
) -> tuple[np.uint64, np.uint64]:
    """One step of a merge from the back, with no branch on a comparison that is a toss-up."""
    old, new = merged[held], keys[left - _U(1)]
    moves = _U(old > new)
    merged[held + gap] = max(old, new)
    if sources is not None:
        sources[held + gap] = sources[held] if moves else np.int64(left - _U(1))
    return held - moves, left + moves - _U(1)


@kernel
def _interleave(
    keys: Array,
    first: np.uint64,
    stop: np.uint64,
    merged: Array,
    sources: Array | None,
    held: np.uint64,
) -> None:
    """Merge ``keys[first:stop]`` with the `held` keys in `merged`, as two halves side by side.

    Each step of a merge waits for the one before, so two merges take little longer than one.
    """
    one, middle = _U(1), (first + stop) >> _U(1)
    low = _U(np.searchsorted(merged[one : held + one], keys[middle], "right"))
    gap = middle - first
    for back in range(held - low):
        merged[held - back + gap] = merged[held - back]
        if sources is not None:
            sources[held - back + gap] = sources[held - back]
    high, lower, upper = held + gap, middle, stop
    while lower > first and upper > middle:
        # The lower half goes first, since its largest key is what stops the upper half.
        low, lower = _take_larger(keys, lower, merged, sources, low, lower - first)
        high, upper = _take_larger(keys, upper, merged, sources, high, upper - middle)
    while lower > first:
        low, lower = _take_larger(keys, lower, merged, sources, low, lower - first)
    while upper > middle:
        high, upper = _take_larger(keys, upper, merged, sources, high, upper - middle)


@kernel
def merge_segments(
    keys: Array, starts: Array, stops: Array, merged: Array, sources: Array | None
) -> None:
    """Merge sorted segments in turn, each from the back, and note where each key came from.

    Equal keys keep the order of their segments. It is quick if each overlaps few earlier ones.
    `merged` and `sources` are filled from place 1.
    """
    merged[0], used, one = 0, _U(0), _U(1)
    for segment in range(len(starts)):
        first, left = _U(starts[segment]), _U(stops[segment])
        held = used
        used += left - first
        overlap = held - _U(np.searchsorted(merged[1 : held + one], keys[first]))
        if min(overlap, left - first) * _U(_LOPSIDED) > max(overlap, left - first):
            _interleave(keys, first, left, merged, sources, held)
            continue
        while left > first:  # one side is much the longer, so these branches are foreseen
            left -= one
            new, gap = keys[left], left - first + one
            while merged[held] > new:
                merged[held + gap] = merged[held]
                if sources is not None:
                    sources[held + gap] = sources[held]
                held -= one
            merged[held + gap] = new
            if sources is not None:
                sources[held + gap] = np.int64(left)


@kernel
def tile_entries(
    keys: Array, values: Array | None, bits: Bits, entries: Array, counts: Array, sums: Array
) -> None:
    """Turn the keys of one stripe into `entries`, and add them to their rows' counts and sums."""
    width, row_mask, column_mask = _U(bits[3]), _U((1 << bits[2]) - 1), _U((1 << bits[3]) - 1)
    for index in range(_U(len(keys))):
        entries[index] = keys[index] >> width & row_mask | (keys[index] & column_mask) << _U(16)
    for index in range(_U(len(keys))):
        counts[np.uint16(entries[index])] += 1
        if values is not None:
            sums[np.uint16(entries[index])] += values[index]

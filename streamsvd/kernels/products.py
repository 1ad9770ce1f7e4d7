"""Sparse tiles times a dense panel. Indices are not checked: stores are checksummed."""

from typing import Any

import numpy as np

from streamsvd.kernels.jit import kernel
from streamsvd.kernels.spans import Array
from streamsvd.kernels.vectors import (
    Lanes,
    add_scaled,
    element,
    lanes_of,
    load,
    prefetch,
    store,
    zeros,
)

# Cache lines requested ahead of their use: enough to hide the latency of main memory.
_LOOK_AHEAD = 256
_CACHE_LINE = 64
_STRETCH = 32


def vector_width(width: int, dtype: np.dtype[Any]) -> int:
    """The least width from `width` up that `add_tiles_product` takes."""
    line = _CACHE_LINE // dtype.itemsize
    return 1 << max(width - 1, 0).bit_length() if width < line else -(-width // line) * line


def lanes_for(width: int, dtype: np.dtype[Any]) -> Lanes:
    """The vectors in which a row of a `vector_width` is taken."""
    return lanes_of(min(width, _CACHE_LINE // dtype.itemsize))


def add_tiles_product(run: Any, swapped: bool, X: Array, out: Array) -> None:
    """Add a run of tiles times `X` to `out`; both are contiguous and of a `vector_width`.

    `out` may be float64 where `X` is float32.
    """
    width = X.shape[1]
    lanes = lanes_for(width, X.dtype)
    wide = None if width == len(lanes) else width
    entries, values, starts, stops, first_columns = run
    _add_tiles_product(
        entries, values, starts, stops, first_columns, int(swapped), X, out, lanes, wide
    )


@kernel
def add_rounded(precise: Array, out: Array) -> None:
    """``out += precise``, without NumPy's buffered casts."""
    source, target = precise.reshape(-1), out.reshape(-1)
    for index in range(len(target)):
        target[index] += source[index]


@kernel
def _add_tiles_product(
    entries: Array,
    values: Array | None,
    starts: Array,
    stops: Array,
    first_columns: Array,
    swapped: int,
    X: Array,
    out: Array,
    lanes: Lanes,
    wide: int | None,
) -> None:
    width = len(lanes) if wide is None else wide
    ahead = max(_LOOK_AHEAD * len(lanes) // width, 4)
    row_at, column_at = swapped, 1 - swapped
    for tile in range(len(starts)):
        first, entry, last = first_columns[tile], starts[tile], stops[tile] - 1
        while entry <= last:
            row = element(entries, 2 * entry + row_at)
            end = min(entry + _STRETCH, last + 1)
            # A long row is summed apart, which is faster and keeps a hub's rounding error small.
            one_row = not swapped and element(entries, 2 * (end - 1)) == row
            for lane in range(0, width, len(lanes)):
                total = zeros(X, lanes)
                for at in range(entry, end):
                    later = 2 * min(at + ahead, last)
                    prefetch(X, (first + element(entries, later + column_at)) * width + lane)
                    source = (first + element(entries, 2 * at + column_at)) * width + lane
                    value = 1 if values is None else element(values, at)
                    if one_row:
                        total = add_scaled(total, value, load(X, source, lanes))
                    else:
                        prefetch(out, element(entries, later + row_at) * width + lane)
                        target = element(entries, 2 * at + row_at) * width + lane
                        added = add_scaled(load(out, target, lanes), value, load(X, source, lanes))
                        store(out, target, added)
                if one_row:
                    target = row * width + lane
                    store(out, target, add_scaled(load(out, target, lanes), 1, total))
            entry = end

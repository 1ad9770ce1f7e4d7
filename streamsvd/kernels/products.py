"""Sparse tiles times a dense panel. Indices are not checked: stores are checksummed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamsvd.kernels.jit import kernel
from streamsvd.kernels.vectors import Lanes, add_scaled, element, lanes_of, load, prefetch, store

Array = NDArray[Any]

_LOOK_AHEAD = 96
_CACHE_LINE = 64


def vector_width(width: int, dtype: np.dtype[Any]) -> int:
    """The least width from `width` up that `add_tiles_product` takes."""
    line = _CACHE_LINE // dtype.itemsize
    return 1 << max(width - 1, 0).bit_length() if width < line else -(-width // line) * line


def add_tiles_product(run: Any, swapped: bool, X: Array, out: Array) -> None:
    """Add a run of tiles times `X` to `out`; both are contiguous and of a `vector_width`."""
    width = X.shape[1]
    lanes = min(width, _CACHE_LINE // X.itemsize)
    wide = None if width == lanes else width
    _add_tiles_product(*run, int(swapped), X, out, lanes_of(lanes), wide)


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
        first, last = first_columns[tile], stops[tile] - 1
        for entry in range(starts[tile], last + 1):
            later = (first + element(entries, 2 * min(entry + ahead, last) + column_at)) * width
            source = (first + element(entries, 2 * entry + column_at)) * width
            target = element(entries, 2 * entry + row_at) * width
            value = 1 if values is None else element(values, entry)
            for lane in range(0, width, len(lanes)):
                prefetch(X, later + lane)
                total = load(out, target + lane, lanes)
                store(out, target + lane, add_scaled(total, value, load(X, source + lane, lanes)))

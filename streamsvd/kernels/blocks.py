"""Blocks of a dense matrix: their products with thin panels, and reading them from a file."""

from typing import Any

import numpy as np
from numba import types
from numpy.lib.stride_tricks import as_strided

from streamsvd.kernels.dense import eight_rows, vector_bytes
from streamsvd.kernels.jit import kernel
from streamsvd.kernels.spans import Array
from streamsvd.kernels.vectors import Lanes, add_scaled, lanes_of, load, prefetch, store

# Terms summed in registers. Across a block's lines, each term is on a page of its own.
_RUN_ALONG_LINES, _RUN_ACROSS_LINES = 1024, 32

_pread = types.ExternalFunction("pread", types.intp(types.intc, *[types.int64] * 3))


def thin_width(width: int, dtype: np.dtype[Any]) -> int | None:
    """The width from `width` up that `add_thin_product` takes, or None if BLAS does as well."""
    line = 64 // dtype.itemsize
    if vector_bytes() < 64 or not 2 <= width <= 128:
        return None
    return line // 2 if width <= line // 2 else -(-width // line) * line


def add_thin_product(block: Array, thin: Array, out: Array) -> None:
    """``out += block @ thin``, without the packing on which BLAS spends most of its time.

    `block` has any positive strides. The others are contiguous, and of a `thin_width`.
    """
    across, along = (stride // block.itemsize for stride in block.strides)
    width, done = thin.shape[1], len(block) // 8 * 8
    lanes = lanes_of(min(width & -width, 128 // block.itemsize))
    run = _RUN_ALONG_LINES if along == 1 else _RUN_ACROSS_LINES
    reach = (len(block) - 1) * across + (block.shape[1] - 1) * along + 1
    cells = as_strided(block, (reach,), (block.itemsize,))
    _add_thin_product(cells, across, along, done, run, thin, out, lanes)
    if done < len(block):
        out[done:] += block[done:] @ thin


@kernel
def _add_thin_product(
    cells: Array,
    across: int,
    along: int,
    n_rows: int,
    run: int,
    B: Array,
    out: Array,
    lanes: Lanes,
) -> None:
    depth, width = B.shape
    for low in range(0, depth, run):
        count = min(run, depth - low)
        for row in range(0, n_rows, 8):
            first = row * across + low * along
            if along != 1:
                for line in range(row // 8 % 2, count, 2):
                    prefetch(cells, first + line * along + 48 * across)
            for lane in range(0, width, len(lanes)):
                sums = eight_rows(cells, first, across, along, B, low * width + lane, count, lanes)
                for offset in range(8):
                    at = (row + offset) * width + lane
                    store(out, at, add_scaled(load(out, at, lanes), 1, sums[offset]))


def read_segments(file: int, start: int, stride: int, out: Array) -> bool:
    """Fill the rows of `out` from every `stride` bytes of a POSIX file. False if it is short."""
    size = out.shape[1] * out.itemsize
    return _read_segments(file, start, stride, out.ctypes.data, out.strides[0], len(out), size)


@kernel
def _read_segments(
    file: int, start: int, stride: int, address: int, step: int, count: int, size: int
) -> bool:
    for row in range(count):
        done = 0
        while done < size:
            target, source = address + row * step + done, start + row * stride + done
            added = _pread(np.intc(file), target, size - done, source)
            if added <= 0:
                return False
            done += added
    return True

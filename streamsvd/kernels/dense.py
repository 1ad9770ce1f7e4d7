"""Products of tall, thin blocks. BLAS spends most of such a product packing its operands."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding

from streamsvd.kernels.jit import kernel
from streamsvd.kernels.spans import Array
from streamsvd.kernels.vectors import Lanes, add_scaled, element, lanes_of, load, store, zeros

_WIDEST = 32
_FEWEST_ROWS = 2048
_JOINED_CELLS = 1 << 18
# Rows that are summed in the blocks' own precision before joining a float64 total.
_KERNEL_RUN, _BLAS_RUN = 256, 2048


def cross_product(left: Array, right: Array) -> Array:
    """``left' right`` as float64, even where float32 squares would overflow or vanish."""
    total = np.zeros((left.shape[1], right.shape[1]))
    lanes = _lanes(right, left)
    if lanes and left.shape[1] % 8 == 0:
        _cross_product(left, right, total, lanes)
    else:
        for low in range(0, len(left), _BLAS_RUN):
            total += left[low : low + _BLAS_RUN].T @ right[low : low + _BLAS_RUN]
    sizes = np.abs(total).max(axis=0, initial=0)
    if right.dtype == np.float32 and not ((sizes > 1e-24) & (sizes < 1e38)).all():
        return cross_product(left.astype(np.float64), right.astype(np.float64))
    return total


def add_product(out: Array, block: Array, weights: Array, fresh: bool = False) -> None:
    """``out += block @ weights``, or with `fresh`, ``out = block @ weights``."""
    weights = np.ascontiguousarray(weights, out.dtype)
    done = 0
    if lanes := _lanes(out, block):
        done = len(out) // 8 * 8
        _add_product(out, block, weights, done, fresh, lanes)
    for low in range(done, len(out), _BLAS_RUN):
        rows = slice(low, low + _BLAS_RUN)
        if fresh:
            np.matmul(block[rows], weights, out=out[rows])
        else:
            out[rows] += block[rows] @ weights


def set_joined_product(out: Array, blocks: Sequence[Array], weights: Array) -> None:
    """``out = [blocks...] @ weights`` through BLAS, which is best given them side by side."""
    weights = np.ascontiguousarray(weights, out.dtype)
    step = max(_JOINED_CELLS // len(weights), 64)
    for low in range(0, len(out), step):
        rows = slice(low, low + step)
        np.matmul(np.concatenate([block[rows] for block in blocks], axis=1), weights, out=out[rows])


def suits_kernel(block: Array) -> bool:
    """Whether products with this block as their result are quicker here than in BLAS."""
    return len(block) >= _FEWEST_ROWS and 0 < block.shape[1] <= _WIDEST and block.shape[1] % 8 == 0


def column_extremes(block: Array) -> Array:
    """Each column's greatest entry and, below, its least negated; neither is less than 0."""
    extremes = np.zeros((2, block.shape[1]), block.dtype)
    _raise_extremes(block, *extremes)
    return extremes


@kernel
def _raise_extremes(block: Array, high: Array, low: Array) -> None:
    for row in range(block.shape[0]):
        for column in range(block.shape[1]):
            high[column] = max(high[column], block[row, column])
            low[column] = max(low[column], -block[row, column])


@kernel
def scale_block(block: Array, factors: Array, out: Array) -> None:
    """``out = diag(factors) @ block``, with `factors` of the block's dtype."""
    for row in range(block.shape[0]):
        for column in range(block.shape[1]):
            out[row, column] = factors[row] * block[row, column]


def _lanes(vectors: Array, scalars: Array) -> Lanes:
    """The vector that divides `vectors`' rows, or nothing if BLAS is the better choice."""
    width = vectors.shape[1]
    suitable = (
        suits_kernel(vectors)
        and vectors.dtype == scalars.dtype
        and vectors.flags.c_contiguous
        and scalars.flags.c_contiguous
    )
    return lanes_of(min(width & -width, vector_bytes() // vectors.itemsize) if suitable else 0)


@cache
def vector_bytes() -> int:
    """Eight accumulators of this size fit in the registers."""
    return 64 if binding.get_host_cpu_features().get("avx512f") else 32


@kernel(inline="always")
def eight_rows(
    A: Array, a: int, across: int, along: int, B: Array, b: int, count: int, lanes: Lanes
) -> Any:
    """For t in 0..7, the sum over i of ``A.flat[a + t across + i along] * B[i, lanes]``."""
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = zeros(B, lanes)
    for _ in range(count):
        vector = load(B, b, lanes)
        s0 = add_scaled(s0, element(A, a), vector)
        s1 = add_scaled(s1, element(A, a + across), vector)
        s2 = add_scaled(s2, element(A, a + 2 * across), vector)
        s3 = add_scaled(s3, element(A, a + 3 * across), vector)
        s4 = add_scaled(s4, element(A, a + 4 * across), vector)
        s5 = add_scaled(s5, element(A, a + 5 * across), vector)
        s6 = add_scaled(s6, element(A, a + 6 * across), vector)
        s7 = add_scaled(s7, element(A, a + 7 * across), vector)
        a += along
        b += B.shape[1]
    return s0, s1, s2, s3, s4, s5, s6, s7


@kernel
def _cross_product(left: Array, right: Array, total: Array, lanes: Lanes) -> None:
    height, width = total.shape
    part = np.empty(height * width, right.dtype)
    flat = total.reshape(-1)
    for low in range(0, len(left), _KERNEL_RUN):
        count = min(_KERNEL_RUN, len(left) - low)
        for row in range(0, height, 8):
            for lane in range(0, width, len(lanes)):
                a, b = low * height + row, low * width + lane
                sums = eight_rows(left, a, 1, height, right, b, count, lanes)
                for offset in range(8):
                    store(part, (row + offset) * width + lane, sums[offset])
        for index in range(len(flat)):
            flat[index] += part[index]


@kernel
def _add_product(
    out: Array, block: Array, weights: Array, n_rows: int, fresh: bool, lanes: Lanes
) -> None:
    depth, width = weights.shape
    for row in range(0, n_rows, 8):
        for lane in range(0, width, len(lanes)):
            sums = eight_rows(block, row * depth, depth, 1, weights, lane, depth, lanes)
            for offset in range(8):
                at = (row + offset) * width + lane
                if fresh:
                    store(out, at, sums[offset])
                else:
                    store(out, at, add_scaled(load(out, at, lanes), 1, sums[offset]))

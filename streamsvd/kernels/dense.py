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
# Outside these, a sum of float32 products may have lost terms or overflowed.
_LEAST_SUM, _GREATEST_SUM = 1e-24, 1e38


def cross_product(left: Array, right: Array) -> Array:
    """``left' right`` as float64, even where float32 squares would overflow or vanish."""
    return cross_products([left], right)


def cross_products(blocks: Sequence[Array], right: Array) -> Array:
    """`cross_product` for ``[blocks...]``, which are never joined."""
    total = np.zeros((sum(block.shape[1] for block in blocks), right.shape[1]))
    lanes, first = _lanes(right), 0
    for left in blocks:
        part, first = total[first : first + left.shape[1]], first + left.shape[1]
        if lanes and left.shape[1] % 8 == 0 and _is_like(left, right):
            in_range = _cross_product(left, right, part, lanes)
        else:
            for low in range(0, len(left), _BLAS_RUN):
                part += left[low : low + _BLAS_RUN].T @ right[low : low + _BLAS_RUN]
            sizes = np.abs(part).max(axis=0, initial=0)
            in_range = ((sizes > _LEAST_SUM) & (sizes < _GREATEST_SUM)).all()
        if not in_range and right.dtype == np.float32:
            part[...] = cross_product(left.astype(np.float64), right.astype(np.float64))
    return total


def add_product(out: Array, block: Array, weights: Array, fresh: bool = False) -> None:
    """``out += block @ weights``, or with `fresh`, ``out = block @ weights``."""
    set_product(out, [block], weights, None if fresh else out)


def set_product(
    out: Array, blocks: Sequence[Array], weights: Array, onto: Array | None = None
) -> None:
    """``out = [blocks...] @ weights``, plus `onto` if that is given. It may be `out` itself."""
    weights, lanes = np.ascontiguousarray(weights, out.dtype), _lanes(out)
    if not (lanes and all(_is_like(block, out) for block in blocks)):
        _set_by_blas(out, blocks, weights, onto)
        return
    base, first = out if onto is None else np.ascontiguousarray(onto, out.dtype), 0
    for block in blocks:
        part = weights[first : first + block.shape[1]]
        _add_product(out, base, block, part, onto is None and first == 0, lanes)
        base, first = out, first + block.shape[1]


def _set_by_blas(out: Array, blocks: Sequence[Array], weights: Array, onto: Array | None) -> None:
    """BLAS is best given the blocks side by side."""
    step = _BLAS_RUN if len(blocks) == 1 else max(_JOINED_CELLS // len(weights), 64)
    for low in range(0, len(out), step):
        rows = slice(low, low + step)
        parts = [block[rows] for block in blocks]
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        if onto is None:
            np.matmul(joined, weights, out=out[rows])
        else:
            np.add(onto[rows], joined @ weights, out=out[rows])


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


def _lanes(block: Array) -> Lanes:
    """The vector that divides its rows, or nothing if BLAS is the better choice."""
    n_rows, width = block.shape
    suitable = n_rows >= _FEWEST_ROWS and width <= _WIDEST and width % 8 == 0
    if not (suitable and block.flags.c_contiguous):
        return ()
    return lanes_of(min(width & -width, vector_bytes() // block.itemsize))


def _is_like(block: Array, other: Array) -> bool:
    return block.dtype == other.dtype and block.flags.c_contiguous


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
def _cross_product(left: Array, right: Array, total: Array, lanes: Lanes) -> bool:
    """Also says whether the greatest sum of each column is in range."""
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
    for column in range(width):
        is_large = False
        for row in range(height):
            if not abs(total[row, column]) < _GREATEST_SUM:
                return False
            is_large |= abs(total[row, column]) > _LEAST_SUM
        if not is_large:
            return False
    return True


@kernel
def _add_product(
    out: Array, onto: Array, block: Array, weights: Array, fresh: bool, lanes: Lanes
) -> None:
    depth, width = weights.shape
    whole = len(out) // 8 * 8
    for row in range(0, whole, 8):
        for lane in range(0, width, len(lanes)):
            sums = eight_rows(block, row * depth, depth, 1, weights, lane, depth, lanes)
            for offset in range(8):
                at = (row + offset) * width + lane
                if fresh:
                    store(out, at, sums[offset])
                else:
                    store(out, at, add_scaled(load(onto, at, lanes), 1, sums[offset]))
    for row in range(whole, len(out)):
        for lane in range(0, width, len(lanes)):
            at = row * width + lane
            total = eight_rows(block, row * depth, 0, 1, weights, lane, depth, lanes)[0]
            store(out, at, total if fresh else add_scaled(load(onto, at, lanes), 1, total))

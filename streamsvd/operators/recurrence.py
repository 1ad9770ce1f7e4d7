"""Polynomials of a symmetric matrix times a panel, by a three-term recurrence.

For a sparse matrix, scaled or not, a term is one stage, which reads two panels and writes one.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from streamsvd.kernels.products import lanes_for, vector_width
from streamsvd.kernels.recurrence import term_from_sums
from streamsvd.kernels.spans import Array
from streamsvd.operators.compressed_rows import CompressedRows, suits_compressed_rows
from streamsvd.operators.lazy.entrywise import Scaled
from streamsvd.operators.products import multiply, multiply_gram
from streamsvd.operators.source import Source
from streamsvd.operators.sparse import Tiled
from streamsvd.panels.algebra import scale_rows, take_columns, widen
from streamsvd.panels.arrays import load
from streamsvd.panels.sweeps import Output, cast, lazy, map_rows, materialise, sweep
from streamsvd.runtime.memory import pool
from streamsvd.storage.arrays import MemoryArray, Panel

# Fewer do not repay loading the kernels. With more, a long row's sum could drift in float32.
_ENTRIES_FOR_PLAIN_PRODUCTS = range(1 << 14, 1 << 21)


class TermWeights(NamedTuple):
    """The next term is ``product * (A Y) + last * Y + before * (the term before Y)``."""

    product: float
    last: float
    before: float


def polynomial_product(A: Source, X: Panel, recurrence: Sequence[TermWeights]) -> Panel:
    """A polynomial of the matrix times `X`, by a recurrence that takes one pass a term."""
    inner, left, right = _unscaled(A)
    if right is None:
        return _last_term(None, inner, left, X, recurrence)
    # Terms are kept times `right`, ready to be multiplied. Then only rows are ever scaled.
    right = materialise("scale", cast(right, X.dtype))
    both = right if left is None else map_rows("scale", np.multiply, cast(left, X.dtype), right)
    scaled = _last_term(None, inner, both, scale_rows(X, right), recurrence)
    at_zero, before = 1.0, 0.0
    for weights in recurrence:
        before, at_zero = at_zero, weights.last * at_zero + weights.before * before
    return materialise("scale", lazy(partial(_without_scale, at_zero), scaled, right, X))


def gram_polynomial_product(A: Source, X: Panel, recurrence: Sequence[TermWeights]) -> Panel:
    """The same for ``A' A``, at two passes a term."""
    inner, left, right = _unscaled(A.T)
    return _last_term(A if right is None else Scaled(A, right, None), inner, left, X, recurrence)


def gram_product(A: Source, X: Panel) -> Panel:
    """``A' (A X)`` for a solve, whose many products may repay CSR copies."""
    if is_quicker_by_rows(_unscaled(A)[0], X):
        return gram_polynomial_product(A, X, [TermWeights(1, 0, 0)])
    return multiply_gram(A, X)


def stored_entries(A: Source) -> int | None:
    """The entries that a product reads, if that is known without a pass."""
    inner = _unscaled(A)[0]
    return inner.tiles.nnz if isinstance(inner, Tiled) else None


def is_quicker_by_rows(A: Source, X: Panel) -> bool:
    """Whether a solve's plain products are best taken as polynomials of degree one."""
    if not isinstance(A, Tiled) or A.tiles.nnz not in _ENTRIES_FOR_PLAIN_PRODUCTS:
        return False
    return suits_compressed_rows(A, X.shape[1], X.dtype)


def _unscaled(A: Source) -> tuple[Source, Panel | None, Panel | None]:
    """What lies under any scalings, with all the factors of its rows and of its columns."""
    if not isinstance(A, Scaled):
        return A, None, None
    inner, left, right = _unscaled(A.A)
    return inner, _times(left, A.left), _times(right, A.right)


def _times(first: Panel | None, second: Panel | None) -> Panel | None:
    return lazy(np.multiply, first, second) if first and second else first or second


def _last_term(
    first: Source | None,
    A: Source,
    factors: Panel | None,
    X: Panel,
    recurrence: Sequence[TermWeights],
) -> Panel:
    """For the matrix ``diag(factors) A first``."""
    width = vector_width(X.shape[1], X.dtype)
    last = before = materialise("scale", widen(X, width))
    by_row = {} if factors is None else {"factors": materialise("scale", cast(factors, X.dtype))}
    output = Output(width, X.dtype)
    table = list(np.array(recurrence, X.dtype))
    if isinstance(A, Tiled) and suits_compressed_rows(A, width, X.dtype):
        copy, scales = CompressedRows.of(A), _loaded(by_row.get("factors"), X.dtype)
        terms = copy.last_term(load(last), scales, table, _in_memory(first, last))
        return take_columns(MemoryArray(terms), slice(0, X.shape[1]))
    for weights in table:
        operand = last if first is None else multiply(first, last)
        rows = by_row | {"last": last, "before": before}
        finish = partial(_finish, weights)
        if isinstance(A, Tiled):
            following = A.finished_product(operand, rows, finish, output)
        else:
            on_block = partial(_finish_blocks, finish, list(rows))
            inputs = [multiply(A, operand), *rows.values()]
            (following,) = sweep("filter", on_block, inputs, [output]).panels
        before, last = last, following
    return take_columns(last, slice(0, X.shape[1]))


def _in_memory(A: Source | None, like: Panel) -> Callable[[Array], Array]:
    """The product with `A`, or with the identity, of an array `like` that panel."""
    if A is None:
        return np.asarray
    inner, left, right = _unscaled(A)
    if not (isinstance(inner, Tiled) and suits_compressed_rows(inner, like.shape[1], like.dtype)):
        return lambda X: load(multiply(A, MemoryArray(X)))
    copy, factors = CompressedRows.of(inner), _loaded(left, like.dtype)
    if right is None:
        return lambda X: copy.product(X, factors)
    scales = MemoryArray(_loaded(right, like.dtype))
    return lambda X: copy.product(scale_rows(MemoryArray(X), scales).read(0, len(X)), factors)


def _loaded(factors: Panel | None, dtype: np.dtype[np.floating]) -> Array:
    return np.ascontiguousarray([] if factors is None else load(factors), dtype)


def _finish(weights: Array, sums: Array, rows: Mapping[str, Array], out: Array) -> None:
    factors, lanes = rows.get("factors", weights[:0]), lanes_for(out.shape[1], out.dtype)
    term_from_sums(weights, sums, factors, rows["last"], rows["before"], out, lanes)


def _finish_blocks(finish: "partial[None]", names: list[str], *blocks: Array) -> None:
    sums, *rows, out = map(np.ascontiguousarray, blocks)
    finish(sums, dict(zip(names, rows, strict=True)), out)


def _without_scale(at_zero: float, scaled: Array, factors: Array, first: Array) -> Array:
    """Where a factor is zero so is the matrix's row, and the polynomial is a constant."""
    out = np.divide(
        scaled, np.where(factors, factors, 1)[:, None], out=pool.empty(first.shape, first.dtype)
    )
    empty = np.flatnonzero(factors == 0)
    out[empty] = at_zero * first[empty]
    return np.asarray(out)

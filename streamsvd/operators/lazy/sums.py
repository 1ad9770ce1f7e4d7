"""Sums of matrices, among them centring and diagonal and low-rank updates."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from streamsvd.kernels.dense import add_product
from streamsvd.kernels.moments import standardise_cells
from streamsvd.kernels.spans import Array
from streamsvd.operators.copying import sparse_copy
from streamsvd.operators.forms import as_cells
from streamsvd.operators.lazy.deferred import Deferred
from streamsvd.operators.lazy.entrywise import Edited, Scaled
from streamsvd.operators.products import multiply
from streamsvd.operators.source import (
    CellReader,
    Entries,
    EntryReader,
    Reader,
    Source,
    Traits,
    Walk,
    Window,
    empty_like,
    part_memo,
)
from streamsvd.panels.algebra import as_column, cross, filled, scale_rows, summed
from streamsvd.panels.sweeps import Memo, Output, cast, lazy
from streamsvd.runtime.memory import pool
from streamsvd.storage.arrays import Panel


def added(A: Source, B: Source, cancels: bool = False) -> Source:
    """``A + B``. If the terms may nearly cancel, products lose no digits to float32."""
    total = _Sum([A, B] if cancels else [*_terms(A), *_terms(B)], cancels)
    if total.traits.dense or not total.traits.has_entries:
        return total
    # Entries that several terms store must be seen once, and only a sort brings them together.
    return Deferred(total.shape, total.dtype, partial(sparse_copy, total), total.traits, total)


def _terms(A: Source) -> Sequence[Source]:
    """A long sum stays flat, or each partial sum would be sorted and kept."""
    inner = A.lazy if isinstance(A, Deferred) else A
    return inner.terms if isinstance(inner, _Sum) and not inner.cancels else [A]


def plus_low_rank(A: Source, left: Panel, right: Panel, cancels: bool = False) -> Source:
    """``A + left right'``, which has only products unless `A` is dense."""
    return added(A, _LowRank(left, right, A), cancels or A.traits.reads_cells)


def centred(A: Source, means: Panel, scales: Panel | None, cancels: bool) -> Source:
    """``(A - means) / scales``, by columns."""
    means = cast(means, np.float64)
    factors = scales and lazy(np.reciprocal, cast(scales, np.float64))
    if A.traits.reads_cells:  # one kernel is more than twice as fast as a sum of two sources
        ones = filled(means.shape, 1.0)
        return Edited(A, standardise, columns={"means": means, "factors": factors or ones})
    if factors is not None:
        A, means = Scaled(A, None, factors), lazy(np.multiply, means, factors)
    return plus_low_rank(A, filled((A.shape[0], 1), -1.0), as_column(means), cancels)


def standardise(values: Array, means: Array, factors: Array, gap: float = np.nan) -> Array:
    """``(values - means) * factors``, rounded once, with `gap` for NaN. For `Operator.edit`."""
    out = empty_like(values)
    cells, target, by_row = np.atleast_2d(values), np.atleast_2d(out), values.ndim == 2
    by_row = by_row and means.shape != (1, values.shape[1])
    if not target.flags.c_contiguous:
        cells, target, by_row = cells.T, target.T, not by_row
    cells, means, factors = map(np.ascontiguousarray, (cells, means.ravel(), factors.ravel()))
    standardise_cells(cells, means, factors, gap, by_row, target)
    return out


class _Sum(Source):
    """Its entries are those of all its terms, so some are repeated."""

    def __init__(self, terms: Sequence[Source], cancels: bool) -> None:
        traits = Traits.shared([term.traits for term in terms]).reweighted
        if traits.has_entries and any(term.traits.dense for term in terms):
            traits = replace(traits, dense=True, has_gaps=False)
        super().__init__(terms[0].shape, np.result_type(*{term.dtype for term in terms}), traits)
        self.terms, self.cancels = terms, cancels

    @property
    def T(self) -> Source:
        return _Sum([term.T for term in self.terms], self.cancels)

    def cells(self, walk: Walk) -> CellReader:
        shared, dtype = walk._replace(share=walk.share / len(self.terms)), self.dtype
        readers = [as_cells(term).cells(shared) for term in self.terms]

        def read(rows: slice, columns: slice, memo: Memo) -> Array:
            windows = _each(readers, rows, columns, memo)
            total = next(windows)
            out = empty_like(total, dtype)
            for window in windows:
                total = np.add(total, window, out=out, dtype=dtype)
            return total

        extent = max(one.extent[0] for one in readers), max(one.extent[1] for one in readers)
        return Reader(read, extent, max(one.grain for one in readers), flipped=readers[0].flipped)

    def entries(self, walk: Walk) -> EntryReader:
        readers = [term.entries(walk) for term in self.terms]

        def read(rows: slice, columns: slice, memo: Memo) -> Iterator[Entries]:
            for pieces in _each(readers, rows, columns, memo):
                yield from pieces

        return replace(readers[0], read=read)

    def product(self, X: Panel) -> Panel | None:
        if self.cancels and self.traits.reads_cells:
            return None
        operand = cast(X, np.float64) if self.cancels else X
        return cast(summed(multiply(term, operand) for term in self.terms), X.dtype)

    def known_sums(self, power: int) -> Panel | None:
        known = [sums for term in self.terms if power == 1 and (sums := term.known_sums(1))]
        return summed(iter(known)) if len(known) == len(self.terms) else None


def _each(
    readers: Sequence[Reader[Window]], rows: slice, columns: slice, memo: Memo
) -> Iterator[Window]:
    return (one.read(rows, columns, part_memo(memo, at)) for at, one in enumerate(readers))


class _LowRank(Source):
    """``left right'``, as an update of `A`: its cells are worth reading only if `A`'s are."""

    def __init__(self, left: Panel, right: Panel, A: Source) -> None:
        traits = Traits(A.traits.dense, has_entries=A.traits.dense, cheap_passes=True)
        super().__init__((left.shape[0], right.shape[0]), A.dtype, traits)
        self.left, self.right, self._updated = left, right, A

    @property
    def T(self) -> Source:
        return _LowRank(self.right, self.left, self._updated)

    def cells(self, walk: Walk) -> CellReader:
        left, right = self.left, cast(self.right, np.float64)

        def read(rows: slice, columns: slice, _: Memo) -> Array:
            across = right.read(columns.start, columns.stop)
            return np.asarray(np.dot(left.read(rows.start, rows.stop), across.T))

        return Reader(read, self.shape)

    def product(self, X: Panel) -> Panel:
        weights = cross([cast(self.right, np.float64)], cast(X, np.float64)).astype(X.dtype)

        def times_weights(rows: Array) -> Array:
            out = pool.empty((len(rows), weights.shape[1]), weights.dtype)
            add_product(out, rows, weights, fresh=True)
            return out

        return lazy(times_weights, cast(self.left, X.dtype), out=Output(X.shape[1], X.dtype))


class Diagonal(Source):
    def __init__(self, values: Panel, dtype: DTypeLike) -> None:
        super().__init__(values.shape * 2, dtype, Traits(cheap_passes=True))
        self.values = values

    @property
    def T(self) -> Source:
        return self

    def entries(self, walk: Walk) -> EntryReader:
        diagonal = cast(self.values, self.dtype)

        def read(rows: slice, columns: slice, _: Memo) -> Iterator[Entries]:
            start = max(rows.start, columns.start)
            values = diagonal.read(start, max(min(rows.stop, columns.stop), start))
            if len(at := np.flatnonzero(values).astype(np.int32)):
                piece = Entries(at, at.copy(), values[at])
                yield piece.moved(start - rows.start, start - columns.start)

        return Reader(read, self.shape, (1 << 12, 1))

    def product(self, X: Panel) -> Panel:
        return scale_rows(X, self.values)

    def known_sums(self, power: int) -> Panel | None:
        return cast(self.values, np.float64) if power == 1 else None

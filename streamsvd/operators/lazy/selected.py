"""Some rows and columns of a matrix."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from streamsvd.kernels.entries import keep_placed
from streamsvd.kernels.spans import Array, cut, length
from streamsvd.operators.copying import dense_copy, sparse_copy
from streamsvd.operators.dense.cells import BLOCK_CELLS
from streamsvd.operators.lazy.choices import Selection
from streamsvd.operators.lazy.composed import composed, factors_of
from streamsvd.operators.lazy.deferred import CopiedOnReturn, Deferred
from streamsvd.operators.lazy.entrywise import widest_span
from streamsvd.operators.products import is_tall, multiply
from streamsvd.operators.source import (
    CellReader,
    Entries,
    EntryReader,
    Reader,
    Source,
    Walk,
    transposed,
)
from streamsvd.panels.rearranging import nearby_groups, take
from streamsvd.panels.sweeps import Memo, materialise
from streamsvd.runtime.memory import pool
from streamsvd.storage.arrays import Panel

# A selection that keeps no more than this share of its parent is small.
_SMALL = 0.5


def selected(A: Source, rows: Selection | None, columns: Selection | None) -> Source:
    """``A[rows][:, columns]``, where None stands for all."""
    if rows is None and columns is None:
        return A
    if factors := factors_of(A):  # a few rows of a product need not wait for all of it
        return composed(selected(factors[0], rows, None), selected(factors[1], None, columns))
    part, traits = _Selected(A, rows, columns), A.traits
    if not traits.has_entries or (traits.dense and traits.dear_entries):
        return part
    if traits.dense:
        along, across = (rows, columns) if is_tall(A) else (columns, rows)
        in_place = across is None and along is not None and along.is_span
        return CopiedOnReturn(part, dense_copy) if part.is_small and not in_place else part
    worth_copying = part.is_small and not traits.has_gaps
    if part.rising:
        return CopiedOnReturn(part, sparse_copy) if worth_copying else part
    # Each band of reordered rows would need every tile, so the entries are sorted once.
    ordered = Deferred(part.shape, part.dtype, partial(_reordered, A, rows, columns), traits, part)
    return CopiedOnReturn(ordered, Deferred.current) if worth_copying else ordered


class _Selected(Source):
    """Its entries can be read only if both selections are `rising`."""

    def __init__(self, A: Source, rows: Selection | None, columns: Selection | None) -> None:
        sides = zip((rows, columns), A.shape, strict=True)
        shape = tuple(size if choice is None else choice.size for choice, size in sides)
        super().__init__(shape, A.stored, A.traits)
        self.A, self.rows, self.columns = A, rows, columns
        self.is_small = math.prod(shape) <= _SMALL * math.prod(A.shape)
        self.rising = all(choice is None or choice.rising for choice in (rows, columns))

    @property
    def T(self) -> Source:
        return _Selected(self.A.T, self.columns, self.rows)

    def cells(self, walk: Walk) -> CellReader:
        along = None if walk.axis is None else (self.rows, self.columns)[walk.axis]
        reader = self.A.cells(walk if along is None or along.rising else walk._replace(axis=None))
        if self.rows is not None:
            reader = _some_rows(reader, self.rows)
        if self.columns is not None:
            reader = transposed(_some_rows(transposed(reader), self.columns))
        return reader

    def entries(self, walk: Walk) -> EntryReader:
        reader = self.A.entries(walk)
        for axis, choice in enumerate((self.rows, self.columns)):
            if choice is not None:
                reader = _some_entries(reader, axis, choice, widest_span(walk, reader))
        return reader

    def product(self, X: Panel) -> Panel | None:
        traits = self.traits
        # The parent's product reads everything, and in it a NaN that was left out would spread.
        listed = self.rising and (self.is_small or traits.has_gaps)
        if traits.reads_cells or (listed and traits.has_entries and not traits.dense):
            return None
        if self.columns is not None:
            X = take(_ready_for(self.columns, X), self.columns.places)
        return self._kept_rows(multiply(self.A, X))

    def known_sums(self, power: int) -> Panel | None:
        sums = self.A.known_sums(power) if self.columns is None else None
        return sums and self._kept_rows(sums)

    def _kept_rows(self, panel: Panel) -> Panel:
        rows = self.rows
        return panel if rows is None else take(_ready_for(rows, panel), rows.positions)


def _ready_for(choice: Selection, panel: Panel) -> Panel:
    """Each block of reordered rows draws on the whole panel, which must not be computed anew."""
    return panel if choice.rising else materialise("keep", panel)


def _some_rows(reader: CellReader, choice: Selection) -> CellReader:
    chosen, rising = choice.positions, choice.rising

    def read(rows: slice, columns: slice, memo: Memo) -> Array:
        positions = chosen.read(rows.start, rows.stop)
        if rising and positions[-1] - positions[0] == len(positions) - 1:
            return reader.read(slice(int(positions[0]), int(positions[-1]) + 1), columns, memo)
        window, reach = None, max(length(rows), BLOCK_CELLS // length(columns))
        for group, span in nearby_groups(positions, reach):
            lines = reader.read(span, columns, memo)
            if window is None:
                window = pool.empty((length(rows), length(columns)), lines.dtype)
            window[group] = lines[positions[group] - span.start]
        return np.asarray(window)

    return replace(reader, read=read)


def _some_entries(reader: EntryReader, axis: int, choice: Selection, widest: int) -> EntryReader:
    """Only the spans of the parent that hold chosen lines are read, so other tiles are skipped."""
    grain, positions = list(reader.grain), choice.positions
    spans = choice.spans(max(grain[axis], 64))
    places = materialise("keep", choice.places) if axis else choice.places
    widest = max(widest, grain[axis])
    grain[axis] = math.ceil(grain[axis] * choice.size / sum(map(length, spans)))

    def read(rows: slice, columns: slice, memo: Memo) -> Iterator[Entries]:
        own = columns if axis else rows
        low, high = (int(positions.read(at, at + 1)[0]) for at in (own.start, own.stop - 1))
        for whole in spans:
            for span in cut(slice(max(whole.start, low), min(whole.stop, high + 1)), widest):
                new = np.ascontiguousarray(places.read(span.start, span.stop))
                for piece in reader.read(*((rows, span) if axis else (span, columns)), memo):
                    index, others = piece[axis], piece[1 - axis]
                    if count := keep_placed(index, new, own.start, others, piece.values):
                        yield piece.take(slice(count))

    return Reader(read, reader.extent, (grain[0], grain[1]), reader.costs if axis else None)


def _reordered(A: Source, *choices: Selection | None) -> Source:
    (rows, new_rows), (columns, new_columns) = (
        (choice, None) if choice is None or choice.rising else choice.sorted() for choice in choices
    )
    return sparse_copy(_Selected(A, rows, columns), (new_rows, new_columns))

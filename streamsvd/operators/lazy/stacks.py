"""Matrices one under another, or side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streamsvd.kernels.spans import Array, length, overlaps, within
from streamsvd.operators.forms import as_entries
from streamsvd.operators.products import multiply
from streamsvd.operators.source import (
    CellReader,
    Entries,
    EntryReader,
    Reader,
    Source,
    Traits,
    Walk,
    part_memo,
    transposed,
)
from streamsvd.operators.traversal import one_pass
from streamsvd.panels.algebra import summed
from streamsvd.panels.rearranging import stack, take
from streamsvd.panels.sweeps import Memo
from streamsvd.runtime.memory import pool
from streamsvd.storage.arrays import Panel


def stacked(parts: Sequence[Source], axis: int) -> Source:
    """A stack that grows in a loop stays flat."""
    flat: list[Source] = []
    for part in parts:
        flat += part.parts if isinstance(part, _Stacked) and part.axis == axis else [part]
    return flat[0] if len(flat) == 1 else _Stacked(flat, axis)


class _Stacked(Source):
    """It is dense if all its parts are."""

    def __init__(self, parts: Sequence[Source], axis: int) -> None:
        self.parts, self.axis = parts, axis
        self.edges = np.cumsum([0, *(part.shape[axis] for part in parts)])
        shape, traits = list(parts[0].shape), Traits.shared([part.traits for part in parts])
        shape[axis] = int(self.edges[-1])
        dtypes = {part.stored for part in parts}
        dtypes = dtypes if traits.dense and len(dtypes) == 1 else {part.dtype for part in parts}
        super().__init__(tuple(shape), np.result_type(*dtypes), traits)

    @property
    def T(self) -> Source:
        return _Stacked([part.T for part in self.parts], 1 - self.axis)

    def cells(self, walk: Walk) -> CellReader:
        if self.axis == 1:
            return transposed(self.T.cells(walk.T))
        readers = [part.cells(self._walk_of(part, walk)) for part in self.parts]
        edges, dtype = self.edges, self.stored

        def read(rows: slice, columns: slice, memo: Memo) -> Array:
            met = list(_met(edges, rows, memo))
            if len(met) == 1:
                number, own, _ = met[0]
                return np.asarray(readers[number].read(own, columns, memo[number]), dtype)
            shape = length(rows), length(columns)
            window = pool.empty(shape[::-1], dtype).T if walk.axis else pool.empty(shape, dtype)
            for number, own, place in met:
                window[place] = readers[number].read(own, columns, memo[number])
                if walk.axis == 0 and number < met[-1][0]:
                    memo[number].clear()
            return window

        return self._joined(read, readers)

    def entries(self, walk: Walk) -> EntryReader:
        listed = (as_entries(part, gaps=True) for part in self.parts)
        readers = [part.entries(self._walk_of(part, walk)) for part in listed]
        edges, dtype, axis = self.edges, self.dtype, self.axis

        def read(rows: slice, columns: slice, memo: Memo) -> Iterator[Entries]:
            for number, own, place in _met(edges, columns if axis else rows, memo):
                window = (rows, own) if axis else (own, columns)
                corner = (0, place.start) if axis else (place.start, 0)
                for piece in readers[number].read(*window, memo[number]):
                    values = piece.values.astype(dtype, copy=False)
                    yield piece._replace(values=values).moved(*corner)

        return self._joined(read, readers)

    def product(self, X: Panel) -> Panel | None:
        if self.traits.reads_cells:
            return None
        with one_pass("product"):
            if self.axis == 0:
                return stack(*(multiply(part, X) for part in self.parts))
            spans = overlaps(self.edges, slice(0, self.shape[1]))
            return summed(multiply(self.parts[at], take(X, span)) for at, _, span in spans)

    def known_sums(self, power: int) -> Panel | None:
        known = [sums for part in self.parts if (sums := part.known_sums(power)) is not None]
        if len(known) < len(self.parts):
            return None
        return summed(iter(known)) if self.axis else stack(*known)

    def _walk_of(self, part: Source, walk: Walk) -> Walk:
        """Parts that a task crosses all at once share its memory."""
        if walk.axis == self.axis or not part.traits.dense:
            return walk
        return walk._replace(share=walk.share * part.shape[self.axis] / self.shape[self.axis])

    def _joined(self, read: Any, readers: Sequence[Reader[Any]]) -> Reader[Any]:
        extents = np.array([reader.extent for reader in readers])
        extent = extents.max(axis=0)
        extent[self.axis] = extents[:, self.axis].sum()
        # Each part has checked that its own grain fits, and cannot vouch for a larger one.
        rows, columns = np.max([reader.grain for reader in readers], axis=0).tolist()
        joined = Reader(read, (int(extent[0]), int(extent[1])), (rows, columns))
        return replace(joined, flipped=readers[0].flipped)


def _met(edges: Array, span: slice, memo: Memo) -> Iterator[tuple[int, slice, slice]]:
    """Each part within `span`: its number, its own lines, and their place. Others are forgotten."""
    met = list(overlaps(edges, span))
    for number in set(memo) - {number for number, _, _ in met}:
        del memo[number]
    for number, shared, whole in met:
        part_memo(memo, number)
        yield number, within(shared, whole), within(shared, span)

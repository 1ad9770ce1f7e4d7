"""Dense matrices read as entries, and sparse ones as cells."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from streamsvd.kernels.entries import list_cells
from streamsvd.kernels.spans import Array, cut, length, within
from streamsvd.operators.source import (
    CellReader,
    Entries,
    EntryReader,
    Reader,
    Source,
    Walk,
    converted,
    part_memo,
    require_entries,
    transposed,
)
from streamsvd.operators.traversal import block_rows, refuse_cells, rows_a_task
from streamsvd.panels.sweeps import Memo
from streamsvd.runtime.memory import pool

#: Entries in a piece: few enough to stay in cache.
PIECE = 1 << 18
# Columns. A narrower window of a wide matrix would not pay for its read.
_LEAST_WINDOW = 256
# As pieces, joined, and as CSR.
_BYTES_A_HELD_ENTRY = 64


def as_entries(A: Source, gaps: bool = False) -> Source:
    """`A` as a source of entries, among which are its NaN cells only with `gaps`."""
    require_entries(A)
    if A.traits.dense:
        return _Listed(A, gaps)
    return _WithoutGaps(A) if A.traits.has_gaps and not gaps else A


def as_cells(A: Source) -> Source:
    """`A` as a source of cells, in which an absent entry is zero."""
    require_entries(A)
    return A if A.traits.dense else _Filled(A)


def leading_rows(reader: EntryReader, rows: slice, n_cols: int, least: int, budget: int) -> Any:
    """As many of `rows` as fit in `budget` bytes, and at least `least`, as a SciPy CSR array."""
    import scipy.sparse

    height = length(rows)
    while True:
        pieces, size = [Entries.empty(0, np.float32)], 0
        for piece in reader.read(slice(rows.start, rows.start + height), slice(0, n_cols), {}):
            pieces.append(Entries(*map(np.copy, piece)))  # or it would hold its whole buffer
            size += len(piece.rows) * _BYTES_A_HELD_ENTRY
            if size > budget and height > least:
                break
        else:
            *places, values = map(np.concatenate, zip(*pieces, strict=True))
            return scipy.sparse.csr_array((values, places), (height, n_cols))
        height = max(height // 2, least)


class _Listed(Source):
    def __init__(self, A: Source, gaps: bool) -> None:
        super().__init__(A.shape, A.dtype, replace(A.traits, dense=False, has_gaps=gaps))
        self.A, self.gaps = A, gaps

    @property
    def T(self) -> Source:
        return _Listed(self.A.T, self.gaps)

    def entries(self, walk: Walk) -> EntryReader:
        (n_rows, n_cols), dtype, gaps = self.shape, self.dtype, self.gaps
        tall = n_rows >= n_cols
        reader = self.A.cells(walk if tall else walk._replace(axis=1, extra_bytes=0))
        step = block_rows(reader.extent[tall])

        def read(rows: slice, columns: slice, memo: Memo) -> Iterator[Entries]:
            for span in cut(rows if tall else columns, step):
                down, across = (span, columns) if tall else (rows, span)
                window = converted(reader.read(down, across, memo), dtype)
                refuse_cells(reader, np.isinf(window), window, down.start, across.start)
                for part in cut(down, max(PIECE // length(across), 1)):
                    block = np.ascontiguousarray(window[within(part, down)])
                    corner = part.start - rows.start, across.start - columns.start
                    listed = Entries.empty(block.size, dtype)
                    if count := list_cells(block, corner, gaps, *listed):
                        yield listed.take(slice(count))

        if tall:
            return Reader(read, reader.extent, (reader.grain[0], n_cols))
        # Each band of rows crosses all the chunks, so there are as few bands as can be.
        height = rows_a_task(n_rows, math.prod(reader.extent), walk.extra_bytes, turns=1)
        return Reader(read, reader.extent, (height, _LEAST_WINDOW))


class _WithoutGaps(Source):
    def __init__(self, A: Source) -> None:
        super().__init__(A.shape, A.dtype, replace(A.traits, has_gaps=False))
        self.A = A

    @property
    def T(self) -> Source:
        return _WithoutGaps(self.A.T)

    def entries(self, walk: Walk) -> EntryReader:
        reader = self.A.entries(walk)

        def read(rows: slice, columns: slice, memo: Memo) -> Iterator[Entries]:
            for piece in reader.read(rows, columns, memo):
                if not (missing := np.isnan(piece.values)).all():
                    yield piece.take(~missing) if missing.any() else piece

        return replace(reader, read=read)


class _Filled(Source):
    """Listing a few rows costs as much as a stripe of tiles, so a task keeps many rows listed."""

    def __init__(self, A: Source) -> None:
        super().__init__(A.shape, A.dtype, replace(A.traits.reweighted, dense=True))
        self.A = A

    @property
    def T(self) -> Source:
        return _Filled(self.A.T)

    def cells(self, walk: Walk) -> CellReader:
        if walk.axis == 1:
            return transposed(self.T.cells(walk.T))
        reader, (n_rows, n_cols), dtype = self.A.entries(walk), self.shape, self.dtype
        budget, height = walk.budget // 2, 1 if walk.axis is None else reader.grain[0]

        def read(rows: slice, columns: slice, memo: Memo) -> Array:
            own = part_memo(memo, "listed")
            band = own.get("band")
            if band is None or rows.start < band.start or rows.stop > band.stop:
                ahead = min(height, 2 * length(band)) if band else height
                wanted = slice(rows.start, min(max(rows.start + ahead, rows.stop), n_rows))
                own.clear()
                own["rows"] = leading_rows(reader, wanted, n_cols, length(rows), budget)
                own["band"] = band = slice(rows.start, rows.start + own["rows"].shape[0])
            window = pool.empty((length(rows), length(columns)), dtype)
            own["rows"][within(rows, band), columns].astype(dtype, copy=False).toarray(out=window)
            return window

        return Reader(read, self.shape)

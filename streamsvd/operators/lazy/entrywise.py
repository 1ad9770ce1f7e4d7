"""Operations that change each stored entry by itself: scaling, and any function."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from streamsvd.errors import InputError, NotFiniteError
from streamsvd.kernels.entries import gather
from streamsvd.kernels.spans import Array, cut
from streamsvd.operators.products import multiply
from streamsvd.operators.reads import NO_DATA
from streamsvd.operators.source import (
    CellReader,
    Entries,
    EntryReader,
    Source,
    Walk,
    converted,
    empty_like,
    part_memo,
    require_entries,
    require_rows,
)
from streamsvd.panels.algebra import scale_rows
from streamsvd.panels.sweeps import Memo, cast, materialise
from streamsvd.runtime.memory import pool
from streamsvd.storage.arrays import Panel


class Edited(Source):
    """``function(values, **data)`` in place of the stored values. See `Operator.edit`."""

    def __init__(
        self,
        A: Source,
        function: Callable[..., Array],
        rows: Mapping[str, Panel] = NO_DATA,
        columns: Mapping[str, Panel] = NO_DATA,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(A.shape, dtype or A.dtype, A.traits.reweighted)
        require_rows(rows, A.shape[0])
        require_rows(columns, A.shape[1])
        self.A, self.function, self.rows, self.columns = A, function, dict(rows), dict(columns)

    @property
    def T(self) -> Source:
        return Edited(self.A.T, self.function, self.columns, self.rows, self.dtype)

    def cells(self, walk: Walk) -> CellReader:
        reader, function, sides = self.A.cells(walk), self.function, (self.rows, self.columns)
        given, dtype = self.A.dtype, self.dtype

        def read(rows: slice, columns: slice, memo: Memo) -> Array:
            for axis, span in enumerate((rows, columns)):
                if axis not in memo or memo[axis][0] != span:
                    data = _read(sides[axis], span).items()
                    memo[axis] = span, {name: np.expand_dims(x, 1 - axis) for name, x in data}
            window = converted(reader.read(rows, columns, part_memo(memo, "edited")), given)
            return _shaped(function(window, **memo[0][1], **memo[1][1]), window.shape, dtype)

        return replace(reader, read=read)

    def entries(self, walk: Walk) -> EntryReader:
        reader, function, by_row, dtype = self.A.entries(walk), self.function, self.rows, self.dtype
        # Every band reads these again, so they must be cheap to read.
        by_column = {name: materialise("keep", panel) for name, panel in self.columns.items()}
        width = widest_span(walk, reader) if by_column else self.shape[1]

        def read(rows: slice, columns: slice, memo: Memo) -> Iterator[Entries]:
            row_data = _read(by_row, rows)
            for span in cut(columns, width):
                column_data = _read(by_column, span)
                for piece in reader.read(rows, span, memo):
                    data = _gathered(row_data, piece.rows) | _gathered(column_data, piece.columns)
                    values = _shaped(function(piece.values, **data), piece.rows.shape, dtype)
                    values = np.require(values, requirements=["CONTIGUOUS", "WRITEABLE"])
                    yield piece._replace(values=values).moved(0, span.start - columns.start)

        return replace(reader, read=read)


class Scaled(Edited):
    """``diag(left) A diag(right)``, where None stands for ones."""

    def __init__(self, A: Source, left: Panel | None, right: Panel | None) -> None:
        rows = {} if left is None else {"left": cast(left, A.dtype)}
        super().__init__(A, _times, rows, {} if right is None else {"right": cast(right, A.dtype)})
        self.left, self.right = left, right

    @property
    def T(self) -> Source:
        return Scaled(self.A.T, self.right, self.left)

    def product(self, X: Panel) -> Panel:
        product = multiply(self.A, X if self.right is None else scale_rows(X, self.right))
        return product if self.left is None else scale_rows(product, self.left)

    def known_sums(self, power: int) -> Panel | None:
        return self.A.known_sums(0) if power == 0 else None


def mapped(A: Source, function: Callable[[Array], Array]) -> Source:
    require_entries(A, "map")
    with np.errstate(all="ignore"):
        at_zero = np.asarray(function(np.zeros(2, A.dtype)))
    if at_zero.shape != (2,) or at_zero.dtype.kind not in "biuf" or at_zero.any():
        raise InputError(
            "map needs a function from arrays to real arrays that keeps zero at zero, such as "
            f"np.log1p or np.sqrt; this one turns [0, 0] into {at_zero}."
        )
    return Edited(A, partial(_checked_map, function))


def widest_span(walk: Walk, reader: EntryReader) -> int:
    """The most columns for which a wrapper reads a few numbers each at once."""
    return max(walk.budget // 64 // reader.grain[1], 1) * reader.grain[1]


def _read(panels: Mapping[str, Panel], span: slice) -> dict[str, Array]:
    return {name: panel.read(span.start, span.stop) for name, panel in panels.items()}


def _shaped(values: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """What a user's function returned, in the shape that kernels take on trust."""
    values = np.asarray(values, dtype)
    return values if values.shape == shape else np.broadcast_to(values, shape)


def _gathered(data: Mapping[str, Array], index: Array) -> dict[str, Array]:
    gathered = {name: pool.empty(index.shape, values.dtype) for name, values in data.items()}
    for name, values in data.items():
        gather(values, index, gathered[name])
    return gathered


def _times(values: Array, **factors: Array) -> Array:
    out = empty_like(values)
    for factor in factors.values():
        values = np.multiply(values, factor, out=out)
    return values


def _checked_map(function: Callable[[Array], Array], values: Array) -> Array:
    own = empty_like(values)
    with np.errstate(all="ignore"):
        if isinstance(function, np.ufunc):
            function(values, out=own)
        else:  # it may work in place, and `values` may be the user's own array
            own[...] = values
            own[...] = function(own)
    if not np.isfinite(own).all() and (wrong := np.isfinite(values) & ~np.isfinite(own)).any():
        raise NotFiniteError(
            f"The function given to map turns the entry {values[wrong][0]} into {own[wrong][0]}."
        )
    return own

"""Lazy operators that change each stored entry by itself: scaling, and maps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from streamsvd.errors import InputError, NotFiniteError
from streamsvd.kernels.entries import scale_entries
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Entries, Fold, Operator
from streamsvd.operators.dense.cells import empty_like
from streamsvd.operators.dense.matrix import DenseMatrix
from streamsvd.operators.lazy.wrapping import cast, checked_panel, product_by_fold
from streamsvd.panels.algebra import scale_rows
from streamsvd.panels.sweeps import Swept
from streamsvd.runtime.memory import pool
from streamsvd.storage.arrays import Panel


def scale(A: Operator, rows: Any, columns: Any) -> Operator:
    left = None if rows is None else checked_panel(rows, A.shape[0], "rows")
    right = None if columns is None else checked_panel(columns, A.shape[1], "columns")
    if left is None and right is None:
        return A
    scaled: Operator
    if isinstance(A, DenseMatrix):
        dense = A if left is None else A.edit(_times_rows, [cast(left, A.dtype)])
        scaled = dense if right is None else dense.T.edit(_times_rows, [cast(right, A.dtype)]).T
    else:
        scaled = Scaled(A, left, right)
    if A.symmetric and rows is columns:
        scaled.symmetric = True
    return scaled


def map_entries(A: Operator, function: Callable[[Array], Array]) -> Operator:
    with np.errstate(all="ignore"):
        at_zero = np.asarray(function(np.zeros(2, A.dtype)))
    if at_zero.shape != (2,) or at_zero.dtype.kind not in "biuf" or at_zero.any():
        raise InputError(
            "map needs a function from arrays to real arrays that keeps zero at zero, such as "
            f"np.log1p or np.sqrt; this one turns [0, 0] into {at_zero}."
        )
    if not isinstance(A, DenseMatrix):
        return Mapped(A, function)
    mapped = A.edit(lambda window: _mapped(function, window))
    mapped.symmetric = A.symmetric or mapped.symmetric
    return mapped


class Scaled(Operator):
    """``diag(left) A diag(right)``, where None stands for ones."""

    def __init__(self, A: Operator, left: Panel | None, right: Panel | None) -> None:
        super().__init__(A.shape, A.dtype, A.row_labels, A.col_labels)
        self.A, self.left, self.right = A, left, right

    @property
    def T(self) -> Operator:
        return self if self.symmetric else Scaled(self.A.T, self.right, self.left)

    def apply(self, X: Panel) -> Panel:
        product = self.A.apply(X if self.right is None else scale_rows(X, self.right))
        return product if self.left is None else scale_rows(product, self.left)

    def fold(self, fold: Fold) -> Swept:
        left = [] if self.left is None else [cast(self.left, self.dtype)]
        right = [] if self.right is None else [cast(self.right, self.dtype)]
        by_row, by_column, finish = len(left), len(right), fold.finish

        def visit(entries: Entries, sums: Array, *blocks: Array) -> Any:
            values = pool.empty(entries.values.shape, entries.values.dtype)
            factors = blocks[0] if by_row else None, blocks[-1] if by_column else None
            scale_entries(*entries, *factors, values)
            own = blocks[by_row : len(blocks) - by_column]
            return fold.visit(entries._replace(values=values), sums, *own)

        return self.A.fold(
            fold._replace(
                visit=visit,
                rows=[*left, *fold.rows],
                columns=[*fold.columns, *right],
                finish=finish and (lambda sums, *blocks: finish(sums, *blocks[by_row:])),
            )
        )


class Mapped(Operator):
    """A function of each stored entry."""

    def __init__(self, A: Operator, function: Callable[[Array], Array]) -> None:
        super().__init__(A.shape, A.dtype, A.row_labels, A.col_labels, A.symmetric or None)
        self.A, self.function = A, function

    @property
    def T(self) -> Operator:
        return self if self.A.symmetric else Mapped(self.A.T, self.function)

    def apply(self, X: Panel) -> Panel:
        return product_by_fold(self, X)

    def fold(self, fold: Fold) -> Swept:
        function = self.function

        def visit(entries: Entries, *blocks: Array) -> Any:
            return fold.visit(entries._replace(values=_mapped(function, entries.values)), *blocks)

        return self.A.fold(fold._replace(visit=visit))


def _times_rows(window: Array, factors: Array) -> Array:
    return np.multiply(window, factors[:, None], out=empty_like(window))


def _mapped(function: Callable[[Array], Array], values: Array) -> Array:
    own = empty_like(values) if values.ndim == 2 else pool.empty(values.shape, values.dtype)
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

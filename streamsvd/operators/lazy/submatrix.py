"""Some rows and columns of a matrix."""

from typing import Any

import numpy as np

from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Entries, Fold, Operator
from streamsvd.operators.dense.cells import SelectedRows
from streamsvd.operators.dense.matrix import DenseMatrix
from streamsvd.operators.lazy.selecting import Selection, Taken, choose
from streamsvd.operators.lazy.wrapping import finish_fold
from streamsvd.panels.sweeps import Swept, lazy
from streamsvd.runtime.scheduler import job
from streamsvd.storage.arrays import Panel


def select(A: Operator, rows: Any, columns: Any) -> Operator:
    same = rows is columns and A.shape[0] == A.shape[1]
    with job("select"):
        left = None if rows is None else choose(rows, A.shape[0], "rows")
        right = (
            left if same else None if columns is None else choose(columns, A.shape[1], "columns")
        )
    if left is None and right is None:
        return A
    part = Submatrix(A, left, right)
    if not isinstance(A, DenseMatrix):
        return part
    cells = A.cells if left is None else SelectedRows(A.cells, left)
    cells = cells if right is None else SelectedRows(cells.T, right).T
    return DenseMatrix(cells, part.row_labels, part.col_labels, part.symmetric)


class Submatrix(Operator):
    """``A[rows][:, columns]``, where None stands for all. A pass reads the whole of `A`."""

    def __init__(self, A: Operator, rows: Selection | None, columns: Selection | None) -> None:
        row_labels = _kept(A.row_labels, rows)
        shared = rows is columns and A.row_labels is A.col_labels
        col_labels = row_labels if shared else _kept(A.col_labels, columns)
        shape = row_labels.shape[0], col_labels.shape[0]
        symmetric = (rows is columns and A.symmetric) or None
        super().__init__(shape, A.dtype, row_labels, col_labels, symmetric)
        self.A, self.rows, self.columns = A, rows, columns

    @property
    def T(self) -> Operator:
        return self if self.symmetric else Submatrix(self.A.T, self.columns, self.rows)

    def apply(self, X: Panel) -> Panel:
        return _kept(self.A.apply(_spread(X, self.columns)), self.rows)

    def row_sums(self, power: int = 1) -> Panel:
        if self.columns is None:
            return _kept(self.A.row_sums(power), self.rows)
        return super().row_sums(power)

    def fold(self, fold: Fold) -> Swept:
        left, right = (
            [] if chosen is None else [lazy(lambda places: places >= 0, chosen.places)]
            for chosen in (self.rows, self.columns)
        )
        by_row, by_column = len(left), len(right)

        def visit(entries: Entries, sums: Array, *blocks: Array) -> Any:
            kept = blocks[0][entries.rows] if by_row else True
            kept = np.flatnonzero(kept & (blocks[-1][entries.columns] if by_column else True))
            if not len(kept):
                return None
            own = blocks[by_row : len(blocks) - by_column]
            return fold.visit(Entries(*(part[kept] for part in entries)), sums, *own)

        rows = [*left, *(_spread(panel, self.rows) for panel in fold.rows)]
        columns = [*(_spread(panel, self.columns) for panel in fold.columns), *right]
        with job(fold.name):
            whole = Fold(fold.name, visit, fold.sums, rows, columns, combine=fold.combine)
            (sums,), total = self.A.fold(whole)
            return finish_fold(fold, _kept(sums, self.rows), total)


def _kept(panel: Panel, chosen: Selection | None) -> Panel:
    return panel if chosen is None else Taken(panel, chosen.positions)


def _spread(panel: Panel, chosen: Selection | None) -> Panel:
    return panel if chosen is None else Taken(panel, chosen.places)

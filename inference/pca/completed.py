"""A matrix whose gaps hold a low-rank fit, as an operator."""

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Block, Entries, Fold, Operator, Output, Panel, Source, Traits


class Completed(Source):
    """The stored entries of `Y`, and ``left right'`` elsewhere. A product is one pass."""

    def __init__(self, Y: Operator, left: Panel, right: Panel) -> None:
        super().__init__(Y.shape, np.float64, Traits(has_entries=False))
        self.Y, self.left, self.right = Y, left, right

    @property
    def T(self) -> Source:
        return Completed(self.Y.T, self.right, self.left)

    def product(self, X: Panel) -> Panel:
        X = engine.cast(X, np.float64)
        fitted = engine.cross([self.right], X)

        def visit(entries: Entries, block: Block) -> None:
            right, operand = block.column_data["right"], block.column_data["operand"]
            _add_residuals(*entries, block.row_data["left"], right, operand, block.sums)

        def finish(sums: Array, data: dict[str, Array], out: Array) -> None:
            out[...] = sums + data["left"] @ fitted

        sums, held = Output(X.shape[1], np.float64), {"right": self.right, "operand": X}
        fold = Fold("product", visit, sums, {"left": self.left}, held, finish, [sums])
        return self.Y.fold(fold).panels[0]


@engine.kernel(fastmath={"contract", "reassoc"})
def _add_residuals(
    rows: Array, columns: Array, values: Array, left: Array, right: Array, X: Array, sums: Array
) -> None:
    rank, width = np.uint64(left.shape[1]), np.uint64(X.shape[1])
    for entry in range(len(rows)):
        row, column, fit = np.uint64(rows[entry]), np.uint64(columns[entry]), 0.0
        for at in range(rank):
            fit += left[row, at] * right[column, at]
        residual = values[entry] - fit
        for at in range(width):
            sums[row, at] += residual * X[column, at]

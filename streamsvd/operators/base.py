"""`Operator`: a matrix as users see it."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array
from streamsvd.operators import conversion, statistics
from streamsvd.operators.core import Readable
from streamsvd.operators.labels import agreed
from streamsvd.operators.lazy import choices, sums
from streamsvd.operators.lazy.choices import checked_panel
from streamsvd.operators.lazy.composed import Gram, composed
from streamsvd.operators.lazy.entrywise import Edited, Scaled, mapped
from streamsvd.operators.lazy.selected import selected
from streamsvd.operators.reads import NO_DATA
from streamsvd.operators.scipy_sparse import source_of
from streamsvd.operators.source import Source
from streamsvd.panels.arrays import load
from streamsvd.panels.moments import Moments
from streamsvd.panels.rearranging import take
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import job
from streamsvd.storage.arrays import MemoryArray, Panel
from streamsvd.storage.ids import Ids, Positions


class Operator(Readable):
    """A matrix that need not fit in memory. `open`, `as_operator` and the readers make these.

    Indexing, arithmetic and the methods that return an operator are lazy, and ids follow their
    rows. A product with a NumPy array is computed at once.

    ``A[rows, columns]`` selects by position. ``+``, ``-`` and ``@`` take other operators, and ``*``
    and ``/`` take a number, or an array with one for each row or column. `dot`, `matvec`, `matmat`,
    `rmatvec` and `rmatmat` are the products under the names that SciPy calls.

    Attributes
    ----------
    shape, dtype
        As for an array. The dtype is float32 or float64.
    row_ids, col_ids
        The id of each row and of each column; positions if the input had none.
    nnz
        The number of stored entries, or for dense data the number of cells that are not NaN.
    """

    ndim = 2
    __array_ufunc__ = None  # makes `array @ operator` call __rmatmul__
    __iter__ = None  # or Python would try A[0], A[1], ..., with a pass for each
    _transpose_of: "Operator | None" = None

    @property
    def T(self) -> "Operator":
        """The transpose, which shares this operator's data."""
        source = self.source if self.symmetric else self.source.T
        transpose = Operator(source, self.col_labels, self.row_labels, self.symmetric)
        transpose._transpose_of = self
        return transpose

    @property
    def weighted(self) -> bool:
        """False if every stored entry is known to be 1."""
        return not self.traits.unweighted

    @property
    def report(self) -> dict[str, Any]:
        """What the reader of an edge list or a Matrix Market file found; otherwise empty."""
        return {}

    def with_ids(self, row_ids: Any = None, col_ids: Any = None) -> "Operator":
        """The same matrix with other ids for its rows, its columns or both."""
        labels = [self.row_labels, self.col_labels]
        for axis, names in enumerate((row_ids, col_ids)):
            if names is not None:
                labels[axis] = labels[0] if axis and names is row_ids else Ids(names)
                if (shape := labels[axis].shape) != (size := self.shape[axis],):
                    raise InputError(f"{size:,} ids are needed, not an array of shape {shape}.")
        return Operator(self.source, labels[0], labels[1], self.symmetric)

    def without_ids(self) -> "Operator":
        """The same matrix with positions for ids, so that it combines with any of its shape."""
        return Operator(self.source, symmetric=self.symmetric)

    def select(
        self, rows: Any = None, columns: Any = None, *, row_ids: Any = None, col_ids: Any = None
    ) -> "Operator":
        """The lazy submatrix of some rows and columns, with their ids.

        `rows` and `columns` are each a boolean mask, distinct positions, or a slice. A mask may
        be larger than memory. `row_ids` and `col_ids` choose by id, in the order given. Making
        one choice for both keeps a symmetric matrix symmetric.
        """
        with job("select"):
            rows = choices.either(rows, row_ids, self.row_labels, "row")
            columns = choices.either(columns, col_ids, self.col_labels, "column")
            same = self.shape[0] == self.shape[1] and choices.are_same(rows, columns)
            left = choices.choose(rows, self.shape[0], "rows")
            right = left if same else choices.choose(columns, self.shape[1], "columns")
            source = selected(self.source, left, right)
        row_labels = self.row_labels if left is None else take(self.row_labels, left.positions)
        col_labels = self.col_labels if right is None else take(self.col_labels, right.positions)
        if same and self.row_labels is self.col_labels:
            col_labels = row_labels
        return Operator(source, row_labels, col_labels, (same and self.symmetric) or None)

    def __getitem__(self, index: Any) -> Any:
        """`select`, by position. As in NumPy, an integer drops its axis, and gives an array."""
        (rows, columns), dropped = choices.split_index(index)
        part = self.select(rows, columns)
        return part.to_numpy().squeeze(dropped)[()] if dropped else part

    def scale(self, rows: Any = None, columns: Any = None) -> "Operator":
        """The lazy matrix ``diag(rows) A diag(columns)``.

        Each factor is a number, an array or a panel. Passing one object for both keeps a
        symmetric matrix symmetric.
        """
        left = None if rows is None else checked_panel(rows, self.shape[0], "rows")
        right = None if columns is None else checked_panel(columns, self.shape[1], "columns")
        numbers = all(factor is None or np.isscalar(factor) for factor in (rows, columns))
        return self._like(Scaled(self.source, left, right), rows is columns or numbers)

    def map(self, function: Callable[[Array], Array]) -> "Operator":
        """The lazy matrix ``function(A)``, entry by entry.

        `function` takes and returns an array, and must keep zero at zero, as `numpy.log1p` does.
        """
        return self._like(mapped(self.source, function), True)

    def edit(
        self,
        function: Callable[..., Array],
        rows: Mapping[str, Panel] = NO_DATA,
        columns: Mapping[str, Panel] = NO_DATA,
        dtype: DTypeLike | None = None,
    ) -> "Operator":
        """The lazy matrix with ``function(values, **data)`` in place of its stored values.

        `data` has, by name, the items of the one-dimensional panels `rows` and `columns` that go
        with `values`, in shapes that broadcast. `values` must not be changed.
        """
        self.require_entries("edit")
        return self._like(Edited(self.source, function, rows, columns, dtype))

    def center(self, means: Any = None, scales: Any = None) -> "Operator":
        """The lazy matrix with each column's mean taken off. Sparse data stays sparse.

        Finding the means takes one pass, and skips NaN cells; or pass them as `means`. Columns
        are then divided by `scales`, if given. To centre rows, use ``A.T.center().T``.
        """
        if scales is not None:
            scales = choices.divisors(scales, self.shape[1], "scales")
        with job("center"):
            if means is None:
                means, cancels = statistics.centres(self.source.T)
            elif isinstance(means, Moments):  # their spreads show whether float32 will do
                means, cancels = MemoryArray(means.means), means.cancels()
            else:
                means, cancels = checked_panel(means, self.shape[1], "means"), True
        return self._like(sums.centred(self.source, means, scales, cancels))

    def add_diagonal(self, diagonal: Any) -> "Operator":
        """The lazy matrix ``A + diag(diagonal)``, for a square `A` and a number or an array."""
        n_rows, n_cols = self.shape
        if n_rows != n_cols:
            raise InputError(f"add_diagonal needs a square matrix, not {n_rows} x {n_cols}.")
        added = sums.Diagonal(checked_panel(diagonal, n_rows, "diagonal"), self.dtype)
        return self._like(sums.added(self.source, added), True)

    def add_low_rank(self, left: Any, right: Any) -> "Operator":
        """The lazy matrix ``A + left @ right.T``, for vectors or for factors of a few columns."""
        L = checked_panel(left, self.shape[0], "left", columns=True)
        R = checked_panel(right, self.shape[1], "right", columns=True)
        if L.shape[1] != R.shape[1]:
            raise InputError(f"left has {L.shape[1]} columns, but right has {R.shape[1]}.")
        return self._like(sums.plus_low_rank(self.source, L, R), left is right)

    def gram_operator(self) -> "Operator":
        """The lazy symmetric matrix ``A' A``. A product takes one pass over a tall dense `A`."""
        return Operator(Gram(self.source), self.col_labels, self.col_labels)

    def __neg__(self) -> "Operator":
        return self.scale(-1)

    def __abs__(self) -> "Operator":
        return self.map(np.abs)

    def __pow__(self, exponent: float) -> "Operator":
        return self.map(partial(_raised, exponent))

    def __mul__(self, other: Any) -> "Operator":
        axis, factors = choices.broadcast(other, self.shape, "multiplied")
        return self.scale(None, factors) if axis else self.scale(factors)

    def __truediv__(self, other: Any) -> "Operator":
        axis, given = choices.broadcast(other, self.shape, "divided")
        choices.divisors(given, self.shape[axis], "The divisor")
        return self.scale(None, 1 / given) if axis else self.scale(1 / given)

    def __add__(self, other: Any) -> "Operator":
        if choices.is_matrix(other, self.shape):
            B = _operand(other)
            rows = agreed((self.row_labels, B.row_labels), "The rows of a sum", _ALIGN)
            columns = agreed((self.col_labels, B.col_labels), "The columns of a sum", _ALIGN)
            symmetric = (self.symmetric and B.symmetric) or self._mirrors(B) or None
            return Operator(sums.added(self.source, B.source), rows, columns, symmetric)
        axis, terms = choices.broadcast(other, self.shape, "shifted")
        if isinstance(terms, float):  # zero is what Python's `sum` starts from
            return self._like(self.center(-terms).source, True) if terms else self
        return self.center(-terms) if axis else self.T.center(-terms).T

    def __sub__(self, other: Any) -> "Operator":
        if choices.is_matrix(other, self.shape):
            return self + -_operand(other)
        return self.__add__(-1.0 * choices.as_array(other))

    def __rsub__(self, other: Any) -> "Operator":
        return (-self).__add__(other)

    __radd__, __rmul__ = __add__, __mul__

    def __matmul__(self, other: Any) -> Any:
        """An array for an array; for an operator or a sparse matrix, a lazy operator."""
        if choices.is_operator_or_sparse(other):
            B = _operand(other)
            what = "The first factor's columns and the second's rows"
            agreed((self.col_labels, B.row_labels), what, _ALIGN)
            source = composed(self.source, B.source, gram=self._mirrors(B))
            return Operator(source, self.row_labels, B.col_labels, self._mirrors(B) or None)
        x = np.asarray(other)
        if x.ndim not in (1, 2) or len(x) != self.shape[1] or x.dtype.kind not in "biuf":
            raise InputError(
                f"A {self.shape[0]} x {self.shape[1]} matrix multiplies a real array with "
                f"{self.shape[1]} rows, not a {type(other).__name__} of {x.dtype} and shape "
                f"{x.shape}."
            )
        dtype = np.result_type(self.dtype, x.dtype if x.dtype.kind == "f" else self.dtype)
        if not x.size:
            return np.zeros((self.shape[0], *x.shape[1:]), dtype)
        with job("product"):
            columns = MemoryArray(np.ascontiguousarray(x.reshape(len(x), -1), dtype))
            product = load(self.apply(columns))
        return product.reshape(self.shape[0], *x.shape[1:])

    def __rmatmul__(self, other: Any) -> Any:
        return (self.T @ np.asarray(other).T).T

    def rmatmat(self, other: Any) -> Any:
        """``A.T @ other``. With `matvec`, this lets `scipy.sparse.linalg` take an operator."""
        return self.T @ other

    dot = matvec = matmat = __matmul__
    rmatvec = rmatmat

    def sum(self, axis: int | None = None) -> Any:
        """The sum of each row (``axis=1``), each column (0) or everything, skipping NaN cells.

        At most one pass. It is float64, and a Dask array beyond the memory limit.
        """
        return statistics.total(self._along(axis), axis is None)

    def mean(self, axis: int | None = None) -> Any:
        """The mean along an axis, as in `sum`. An entry that is not stored counts as zero."""
        return statistics.mean(self._along(axis), axis is None)

    def var(self, axis: int | None = None, ddof: int = 0) -> Any:
        """The variance along an axis, as in `mean`. `ddof` is taken off the number of values."""
        return statistics.variance(self._along(axis), axis is None, ddof)

    def std(self, axis: int | None = None, ddof: int = 0) -> Any:
        """The square root of `var`."""
        return self.var(axis, ddof) ** 0.5

    def to_numpy(self) -> Array:
        """The matrix as a new dense array, which must fit in memory. `np.asarray` calls this."""
        return conversion.to_numpy(self.source)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("An operator cannot become an array without a copy.")
        return np.asarray(self.to_numpy(), dtype)

    def to_scipy(self) -> Any:
        """The matrix as a `scipy.sparse.csr_array`, which must fit in memory."""
        return conversion.to_scipy(self.source)

    def to_dask(self) -> Any:
        """The matrix as a lazy Dask array, of `sparse.COO` chunks unless it is dense."""
        return conversion.to_dask(self.source)

    def to_zarr(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        """Write the matrix and its ids, block by block, as a store that `open` reads."""
        ids = {"row_ids": self.row_labels, "col_ids": self.col_labels}
        ids = {} if all(isinstance(labels, Positions) for labels in ids.values()) else ids
        conversion.to_zarr(self.source, ids, Location.of(path, storage_options), overwrite)

    def to_linear_operator(self) -> Any:
        """A `scipy.sparse.linalg.LinearOperator`, which multiplies many vectors in one pass."""
        from scipy.sparse.linalg import LinearOperator

        forward, back = self.matmat, self.rmatmat
        return LinearOperator(self.shape, forward, back, forward, self.dtype, back)

    def _like(self, source: Source, keeps_symmetry: bool = False) -> "Operator":
        symmetric = (keeps_symmetry and self.symmetric) or None
        return Operator(source, self.row_labels, self.col_labels, symmetric)

    def _mirrors(self, other: "Operator") -> bool:
        return other._transpose_of is self or self._transpose_of is other

    def _along(self, axis: int | None) -> Source:
        """The source whose rows are summarised."""
        if axis not in (None, 0, 1, -1, -2):
            raise InputError(f"axis must be 0, 1 or None, not {axis!r}.")
        return (self.T if axis in (0, -2) else self).source


_ALIGN = "Put them in one order with select(row_ids=..., col_ids=...)"


def _raised(exponent: float, values: Array) -> Array:
    return values**exponent


def _operand(x: Any) -> Operator:
    if isinstance(x, Operator):
        return x
    if hasattr(x, "columns") or hasattr(x, "dask"):
        raise InputError(f"Pass the {type(x).__name__} through as_operator first.")
    return Operator(source_of(x))

"""The operator interface."""

import html
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from streamsvd.errors import InputError, NotFiniteError
from streamsvd.kernels.spans import Array
from streamsvd.kernels.tiling import add_row_powers
from streamsvd.panels.algebra import cross, gaussian
from streamsvd.panels.arrays import load, to_array
from streamsvd.panels.sweeps import Combine, Output, Swept, add_up, lazy, reduce_rows
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import job
from streamsvd.storage.arrays import MemoryArray, Panel
from streamsvd.storage.ids import Positions


class Entries(NamedTuple):
    """Some of a matrix's stored entries, in no particular order.

    `rows` and `columns` (int32) index the blocks that a fold passes along with them.
    """

    rows: Array
    columns: Array
    values: Array


class Fold(NamedTuple):
    """A computation for each row over its stored entries. See `Operator.fold`.

    Attributes
    ----------
    name
        One word, which names the tasks.
    visit
        ``visit(entries, sums, *row_blocks, *column_blocks)`` adds to `sums`, which starts as
        zeros, and may return something small. It sees every stored entry once.
    sums
        The width and dtype of `sums`, which has two dimensions.
    rows, columns
        Panels with a row for each row, or for each column, of the matrix.
    finish, outputs
        ``finish(sums, *row_blocks, *output_blocks)`` fills the outputs once its rows have seen all
        their entries, and may return something small. Without it, `sums` is the only output.
    combine
        How the returns of `visit` and `finish` are combined into one total.
    """

    name: str
    visit: Callable[..., Any]
    sums: Output = Output(0, np.float64)
    rows: Sequence[Panel] = ()
    columns: Sequence[Panel] = ()
    finish: Callable[..., Any] | None = None
    outputs: Sequence[Output] = ()
    combine: Combine = add_up


class Described(ABC):
    """Shows its facts as a line of text, or as a table in a notebook."""

    @abstractmethod
    def facts(self) -> dict[str, str]: ...

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {', '.join(f'{k} {v}' for k, v in self.facts().items())}>"

    def _repr_html_(self) -> str:
        return html_table(type(self).__name__, self.facts())


class Operator(Described):
    """A matrix that is used through products, and need not fit in memory.

    Attributes
    ----------
    shape, dtype
        As for an array. The dtype is float32 or float64.
    symmetric
        True or False if that is known without reading the data, and otherwise None.
    row_labels, col_labels
        The ids as panels; `row_ids` and `col_ids` are the same as arrays.
    """

    ndim = 2
    __array_ufunc__ = None  # makes `array @ operator` call __rmatmul__
    #: Whether `gram` reads the data once, and not twice.
    has_fused_gram = False

    def __init__(
        self,
        shape: tuple[int, int],
        dtype: Any,
        row_labels: Panel | None = None,
        col_labels: Panel | None = None,
        symmetric: bool | None = None,
    ) -> None:
        self.shape = (int(shape[0]), int(shape[1]))
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.row_labels = Positions(self.shape[0]) if row_labels is None else row_labels
        self.col_labels = Positions(self.shape[1]) if col_labels is None else col_labels
        self.symmetric = symmetric if shape[0] == shape[1] else False

    @abstractmethod
    def apply(self, X: Panel) -> Panel:
        """``A X`` in one pass, maybe lazy. `X` and the result share a dtype: this or float64."""

    @property
    @abstractmethod
    def T(self) -> "Operator":
        """The transpose, which shares this operator's data."""

    @property
    def has_cheap_passes(self) -> bool:
        """Whether a product's time goes on its columns, not on reading. Wrappers follow suit."""
        wrapped = (value for value in vars(self).values() if isinstance(value, Operator))
        return (inner := next(wrapped, None)) is not None and inner.has_cheap_passes

    def gram(self, X: Panel) -> Panel:
        """``A' (A X)``."""
        return self.T.apply(self.apply(X))

    def fold(self, fold: Fold) -> Swept:
        """Run `fold` over the stored entries in one pass. For columns, fold the transpose."""
        raise InputError(
            f"This needs the matrix's entries, but a {type(self).__name__} has only products."
        )

    def row_sums(self, power: int = 1) -> Panel:
        """Each row's sum of ``entry ** power``, as float64; power 0 counts stored entries."""

        def visit(entries: Entries, sums: Array) -> None:
            add_row_powers(entries.rows, entries.values, power, sums)

        sums = self.fold(Fold("degrees", visit, Output(1, np.float64))).panels[0]
        return lazy(np.ravel, sums)

    def sum(self, axis: int | None = None) -> Any:
        """The sum of each row (``axis=1``), each column (0) or everything, skipping NaN cells.

        At most one pass. It is float64, and a Dask array beyond the memory limit.
        """
        if axis not in (None, 0, 1):
            raise InputError(f"axis must be 0, 1 or None, not {axis!r}.")
        with job("sums"):
            sums = (self.T if axis == 0 else self).row_sums()
            return float(reduce_rows("sums", np.sum, sums)) if axis is None else to_array(sums)

    @cached_property
    def nnz(self) -> int:
        """The number of stored entries, which for dense data is of cells that are not NaN."""
        with job("count"):
            return int(reduce_rows("count", np.sum, self.row_sums(0)))

    @cached_property
    def report(self) -> dict[str, Any]:
        """What the reader of an edge list or a Matrix Market file found; otherwise empty."""
        return {}

    def scale(self, rows: Any = None, columns: Any = None) -> "Operator":
        """The lazy matrix ``diag(rows) A diag(columns)``.

        Each factor is a number, an array or a panel. Passing one object for both keeps a
        symmetric matrix symmetric.
        """
        from streamsvd.operators.lazy.entrywise import scale

        return scale(self, rows, columns)

    def map(self, function: Callable[[Array], Array]) -> "Operator":
        """The lazy matrix ``function(A)``, entry by entry.

        `function` takes and returns an array, and must keep zero at zero, as `numpy.log1p` does.
        """
        from streamsvd.operators.lazy.entrywise import map_entries

        return map_entries(self, function)

    def select(self, rows: Any = None, columns: Any = None) -> "Operator":
        """The lazy submatrix of some rows and columns, with their ids.

        Each choice is a boolean mask, distinct positions, or a slice. A mask may be larger than
        memory. Passing one object for both keeps a symmetric matrix symmetric.
        """
        from streamsvd.operators.lazy.submatrix import select

        return select(self, rows, columns)

    def center(self, means: Any = None) -> "Operator":
        """The lazy matrix with each column's mean taken off. Sparse data stays sparse.

        Finding the means takes one pass, and skips NaN cells; or pass them as `means`. To centre
        rows, use ``A.T.center().T``.
        """
        from streamsvd.operators.lazy.updates import center

        return center(self, means)

    def add_diagonal(self, diagonal: Any) -> "Operator":
        """The lazy matrix ``A + diag(diagonal)``, for a square `A` and a number or an array."""
        from streamsvd.operators.lazy.updates import add_diagonal

        return add_diagonal(self, diagonal)

    def add_low_rank(self, left: Any, right: Any) -> "Operator":
        """The lazy matrix ``A + left @ right.T``, for vectors or for factors of a few columns."""
        from streamsvd.operators.lazy.updates import add_low_rank

        return add_low_rank(self, left, right)

    def gram_operator(self) -> "Operator":
        """The lazy symmetric matrix ``A' A``. A product takes one pass over a tall dense `A`."""
        from streamsvd.operators.lazy.implicit import Gram

        return Gram(self)

    def to_numpy(self) -> Array:
        """The matrix as a new dense array, which must fit in memory."""
        from streamsvd.operators.conversion import to_numpy

        return to_numpy(self)

    def to_scipy(self) -> Any:
        """The matrix as a `scipy.sparse.csr_array`, which must fit in memory."""
        from streamsvd.operators.conversion import to_scipy

        return to_scipy(self)

    def to_dask(self) -> Any:
        """The matrix as a lazy Dask array, of `sparse.COO` chunks unless it is dense."""
        from streamsvd.operators.conversion import to_dask

        return to_dask(self)

    def to_zarr(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        """Write the matrix and its ids, block by block, as a store that `open` reads."""
        from streamsvd.operators.conversion import to_zarr

        to_zarr(self, Location.of(path, storage_options), overwrite)

    def to_linear_operator(self) -> Any:
        """A `scipy.sparse.linalg.LinearOperator`. Each of its products is one pass."""
        from scipy.sparse.linalg import LinearOperator

        forward, back = self.__matmul__, self.T.__matmul__
        return LinearOperator(self.shape, forward, back, forward, self.dtype, back)

    def is_symmetric(self) -> bool:
        """Whether ``A = A'`` to rounding error. One pass, the first time, unless it is known."""
        if self.symmetric is None:
            with job("symmetry"):
                probe = gaussian(self.shape[0], 8, self.dtype, seed=0)
                return self.judge_symmetry(probe, self.apply(probe))
        return self.symmetric

    def judge_symmetry(self, probe: Panel, product: Panel) -> bool:
        """Settle `symmetric` from a product with a random panel of several columns."""
        projected = cross([probe], product)
        require_finite(projected)
        rounding = max(100 * float(np.finfo(self.dtype).eps), 1e-10)
        skew = np.abs(projected - projected.T).max()
        # The diagonal grows with the trace, and would hide real asymmetry in a Laplacian.
        sizes = np.abs(projected) / (1 + np.eye(len(projected)) * self.shape[0] ** 0.5)
        self.symmetric = bool(skew <= rounding * sizes.max())
        return self.symmetric

    @cached_property
    def row_ids(self) -> Any:
        """The id of each row: a NumPy array, or a Dask array beyond the memory limit."""
        return to_array(self.row_labels)

    @cached_property
    def col_ids(self) -> Any:
        """The id of each column."""
        return self.row_ids if self.col_labels is self.row_labels else to_array(self.col_labels)

    def __matmul__(self, other: Any) -> Any:
        x = np.asarray(other)
        if x.ndim not in (1, 2) or len(x) != self.shape[1] or x.dtype.kind not in "biuf":
            raise InputError(
                f"A {self.shape[0]} x {self.shape[1]} matrix multiplies a real array with "
                f"{self.shape[1]} rows, not a {type(other).__name__} of {x.dtype} and shape "
                f"{x.shape}."
            )
        with job("product"):
            dtype = np.result_type(self.dtype, x.dtype if x.dtype.kind == "f" else self.dtype)
            columns = MemoryArray(np.ascontiguousarray(x.reshape(len(x), -1), dtype))
            product = load(self.apply(columns))
        return product.reshape(self.shape[0], *x.shape[1:])

    def __rmatmul__(self, other: Any) -> Any:
        return (self.T @ np.asarray(other).T).T

    def facts(self) -> dict[str, str]:
        """What the text and notebook forms show."""
        return {"shape": f"{self.shape[0]:,} x {self.shape[1]:,}", "dtype": self.dtype.name}


def require_finite(summary: Array) -> None:
    """Check a small summary of a product, which is finite only if the whole product is."""
    if not np.isfinite(summary).all():
        raise NotFiniteError(
            "A product with the matrix is not finite: the matrix holds NaN or infinity, or values "
            "too large for its dtype. For NaN that means missing, use PCA or MatrixCompletion."
        )


def html_table(title: str, facts: dict[str, str]) -> str:
    rows = "".join(
        f"<tr><th>{html.escape(name)}</th><td>{html.escape(value)}</td></tr>"
        for name, value in facts.items()
    )
    return f"<table><caption>{html.escape(title)}</caption>{rows}</table>"

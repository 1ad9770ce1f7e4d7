"""Where an operator's numbers come from. Every format and every lazy operation is a `Source`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from streamsvd.checks import float_dtype
from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array
from streamsvd.panels.sweeps import Memo
from streamsvd.runtime.memory import pool
from streamsvd.runtime.scheduler import current_plan
from streamsvd.storage.arrays import Panel

Window = TypeVar("Window")


@dataclass(frozen=True)
class Traits:
    """What is known of a matrix without reading it.

    Attributes
    ----------
    dense
        Every cell is stored, and NaN marks a missing one. Otherwise an absent entry is zero.
    has_entries
        It can be folded and swept. Otherwise it has only products.
    cheap_passes
        A product's time goes on its columns, not on reading the matrix.
    unweighted
        Every stored entry is 1.
    has_gaps
        Though it is not dense, it may hold NaN, from a part that is.
    dear_entries
        Its entries cost far more than its products, as those of a product of matrices do.
    """

    dense: bool = False
    has_entries: bool = True
    cheap_passes: bool = False
    unweighted: bool = False
    has_gaps: bool = False
    dear_entries: bool = False

    @classmethod
    def shared(cls, parts: Sequence["Traits"]) -> "Traits":
        """Those of a matrix that is put together from `parts`."""
        dense = all(part.dense for part in parts)
        has_entries = all(part.has_entries for part in parts)
        has_gaps = has_entries and not dense and any(part.dense or part.has_gaps for part in parts)
        return cls(
            dense,
            has_entries,
            all(part.cheap_passes for part in parts),
            all(part.unweighted for part in parts),
            has_gaps,
            not has_gaps and any(part.dear_entries for part in parts),
        )

    @property
    def reads_cells(self) -> bool:
        """Whether products are best formed from its cells."""
        return self.dense and not self.dear_entries

    @property
    def reweighted(self) -> "Traits":
        return replace(self, unweighted=False)

    @property
    def products_only(self) -> "Traits":
        return Traits(has_entries=False, cheap_passes=self.cheap_passes)


class Entries(NamedTuple):
    """Stored entries of a window, in any order. Whoever receives the arrays may change them.

    `rows` and `columns` are int32, and count from the window's first row and column.
    """

    rows: Array
    columns: Array
    values: Array

    @classmethod
    def empty(cls, size: int, dtype: DTypeLike) -> "Entries":
        rows, columns = pool.empty((2, size), np.int32)
        return cls(rows, columns, pool.empty((size,), dtype))

    def take(self, index: slice | Array) -> "Entries":
        return Entries(self.rows[index], self.columns[index], self.values[index])

    def moved(self, down: int, right: int) -> "Entries":
        """The same arrays, counted from a corner that is higher and further left."""
        for index, step in (self.rows, down), (self.columns, right):
            if step:
                index += step
        return self


class Walk(NamedTuple):
    """How the tasks of a pass will ask for windows.

    They move along `axis`, or jump about if that is None. They hold `extra_bytes` of their own
    for each row (or column) that they cover, and leave the source a `share` of their memory.
    """

    axis: int | None = 0
    extra_bytes: int = 0
    share: float = 1.0

    @property
    def budget(self) -> int:
        return max(int(current_plan().task_bytes * self.share), 1)

    @property
    def T(self) -> "Walk":
        return self._replace(axis=None if self.axis is None else 1 - self.axis)


@dataclass(frozen=True)
class Reader(Generic[Window]):
    """A source made ready for one pass. It travels to the tasks.

    Attributes
    ----------
    read
        ``read(rows, columns, memo)`` gives the window between two spans.
    extent
        The shape of what lies underneath, which is larger than the source after a selection.
    grain
        The rows and the columns at whose multiples windows are best cut.
    costs
        The work in each `grain` of rows, if that is known and uneven.
    flipped
        Whether this is the transpose of what the user opened, for messages that name a cell.
    """

    read: Callable[[slice, slice, Memo], Window]
    extent: tuple[int, int]
    grain: tuple[int, int] = (1, 1)
    costs: Array | None = None
    flipped: bool = False


CellReader = Reader[Array]
EntryReader = Reader[Iterator[Entries]]
"""What `Source.entries` returns: a `Reader` that yields the `Entries` of a window."""


class Source:
    """A matrix without ids. A dense one defines `cells`, and a sparse one `entries` and `T`.

    Products, folds and sweeps follow from those. One that has neither defines `product`.

    Attributes
    ----------
    stored
        The dtype of the cells. They are used as `dtype`, which is float32 or float64.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, traits: Traits) -> None:
        self.shape, self.traits = (int(shape[0]), int(shape[1])), traits
        self.stored: np.dtype[Any] = np.dtype(dtype)
        self.dtype = float_dtype(dtype)

    @property
    def T(self) -> "Source":
        return Transposed(self)

    def cells(self, walk: Walk) -> CellReader:
        """Windows as arrays, in either memory order, which the caller must not change."""
        raise NotImplementedError

    def entries(self, walk: Walk) -> EntryReader:
        """Windows as pieces of entries, for tasks that move along the rows."""
        raise NotImplementedError

    def product(self, X: Panel) -> Panel | None:
        """``A X``, if there is a quicker way to it than reading the windows."""
        return None

    def known_sums(self, power: int) -> Panel | None:
        """Each row's float64 sum of ``entry ** power``, if that needs no pass of its own."""
        return None

    def facts(self) -> dict[str, str]:
        """What the text and notebook forms show beside the shape."""
        return {}


class Transposed(Source):
    """A dense source, turned. Unless it `flips`, this is the matrix as the user knows it."""

    def __init__(self, A: Source, flips: bool = True) -> None:
        super().__init__(A.shape[::-1], A.stored, A.traits)
        self.A, self.flips = A, flips

    @property
    def T(self) -> Source:
        return self.A if self.flips else Transposed(self)

    def cells(self, walk: Walk) -> CellReader:
        return transposed(self.A.cells(walk.T), self.flips)


def transposed(reader: CellReader, flips: bool = True) -> CellReader:
    def read(rows: slice, columns: slice, memo: Memo) -> Array:
        return reader.read(columns, rows, memo).T

    return Reader(read, reader.extent[::-1], reader.grain[::-1], flipped=reader.flipped != flips)


def require_entries(A: Source, purpose: str = "This") -> None:
    if not A.traits.has_entries:
        raise InputError(
            f"{purpose} needs the matrix's entries, but this operator has only products, as a "
            "sparse matrix has after center or add_low_rank. Apply those last, or write a dense "
            "copy with to_zarr and open that."
        )


def require_rows(panels: Mapping[str, Panel], n_rows: int) -> None:
    """Kernels index these panels by the matrix's rows or columns, unchecked."""
    for name, panel in panels.items():
        if panel.shape[0] != n_rows:
            raise InputError(f"{name} must have {n_rows:,} rows, not {panel.shape[0]:,}.")


def part_memo(memo: Memo, part: object) -> Memo:
    """A memo of its own for one of several sources that are read together."""
    own: Memo = memo.setdefault(part, {})
    return own


def empty_like(window: Array, dtype: DTypeLike | None = None) -> Array:
    """A reused buffer with the shape and the memory order of `window`."""
    if abs(window.strides[0]) < abs(window.strides[-1]):
        return pool.empty(window.shape[::-1], dtype or window.dtype).T
    return pool.empty(window.shape, dtype or window.dtype)


def converted(window: Array, dtype: DTypeLike) -> Array:
    """`window` in a dtype and a layout that BLAS takes as they are."""
    low, high = sorted(window.strides)
    if window.dtype == dtype and low == window.itemsize <= high and window.flags.aligned:
        return window
    copy = empty_like(window, dtype)
    copy[...] = window
    return copy

"""What users give the lazy operations, checked: choices of rows, and factors."""

from functools import partial
from typing import Any

import numpy as np
from dask.base import is_dask_collection

from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array
from streamsvd.operators.core import Readable
from streamsvd.panels.algebra import as_column
from streamsvd.panels.arrays import as_panel, load
from streamsvd.panels.rearranging import take_rows
from streamsvd.panels.sweeps import (
    Memo,
    Output,
    block_height,
    lazy,
    reduce_rows,
    share_out,
    sweep,
    sweep_bands,
)
from streamsvd.storage.arrays import MemoryArray, Panel
from streamsvd.storage.ids import Positions, find_ids

# Old rows for each item of an index, so that a read searches only the positions near it.
_INDEX_STEP = 1 << 16


class Selection:
    """`positions` gives each kept row's old number, and `places` each old row's new one, or -1."""

    def __init__(self, positions: Panel, places: Panel, rising: bool = True) -> None:
        self.positions, self.places, self.rising = positions, places, rising
        self.size = positions.shape[0]
        self._spans: dict[int, list[slice]] = {}

    @property
    def is_span(self) -> bool:
        first, last = take_rows(self.positions, np.array([0, self.size - 1]))
        return self.rising and bool(last - first == self.size - 1)

    def spans(self, grain: int) -> list[slice]:
        """The runs of whole grains that hold a kept row."""
        if grain not in self._spans:
            found = reduce_rows("select", lambda at: [np.unique(at // grain)], self.positions)
            held = np.unique(np.concatenate(found))
            runs = np.split(held, np.flatnonzero(np.diff(held) > 1) + 1)
            self._spans[grain] = [slice(int(r[0]) * grain, int(r[-1] + 1) * grain) for r in runs]
        return self._spans[grain]

    def sorted(self) -> tuple["Selection", Array]:
        """The same rows in rising order, and the place that each of those has here."""
        positions = load(self.positions)
        order = np.argsort(positions).astype(np.int32)
        return _from_positions(positions[order], self.places.shape[0]), order


def choose(choice: Any, length: int, what: str) -> Selection | None:
    """A selection among `length` rows or columns, from a mask, positions or a slice."""
    if isinstance(choice, slice):
        try:
            kept = range(length)[choice]
        except (TypeError, ValueError):
            raise InputError(f"{choice} is not a slice of positions. {_BY_ID}") from None
        selection = None if kept == range(length) else _from_range(kept, length)
    elif choice is None:
        return None
    elif len((chosen := as_panel(choice)).shape) != 1 or (
        chosen.dtype.kind not in "biu" and chosen.shape[0]
    ):
        raise InputError(
            f"{what} must be a boolean mask, integer positions or a slice, not an array of "
            f"{chosen.dtype} and shape {chosen.shape}. {_BY_ID}"
        )
    elif chosen.dtype.kind == "b":
        if chosen.shape[0] != length:
            raise InputError(f"The mask has {chosen.shape[0]:,} items for {length:,} {what}.")
        selection = _from_mask(chosen)
    else:
        selection = _from_positions(_checked_positions(load(chosen), length, what), length)
    if selection is not None and not selection.size:
        raise InputError(f"The selection leaves no {what}.")
    return selection


def split_index(index: Any) -> tuple[list[Any], tuple[int, ...]]:
    """What stands between brackets, as a choice for each axis; and the axes given one integer."""
    given = list(index) if isinstance(index, tuple) else [index]
    given = [slice(None) if item is Ellipsis else item for item in given]
    if len(given) > 2 or any(item is None for item in given):
        raise InputError("A matrix has two axes, so it takes A[rows] or A[rows, columns].")
    given += [slice(None)] * (2 - len(given))
    dropped = tuple(at for at in (0, 1) if isinstance(given[at], int | np.integer))
    if not dropped and not any(isinstance(item, slice) for item in given):
        shapes = [np.shape(item) for item in given]
        if shapes[0][1:] != (1,) or shapes[1][:-1] != (1,):  # as from np.ix_
            raise InputError(
                "With a list for both axes, NumPy picks single entries. For the submatrix, write "
                "A[rows][:, columns] or A.select(rows, columns)."
            )
        given = list(map(np.ravel, given))
    return [[item] if at in dropped else item for at, item in enumerate(given)], dropped


def either(by_position: Any, by_id: Any, ids: Panel, what: str) -> Any:
    """The choice that was made, by position."""
    if by_position is not None and by_id is not None:
        raise InputError(f"Choose {what}s by position or by id, not both.")
    return by_position if by_id is None else _positions_of(by_id, ids, what)


def are_same(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.dtype == second.dtype and np.array_equal(first, second)
    return first is second or (type(first) is type(second) is slice and bool(first == second))


def is_operator_or_sparse(x: Any) -> bool:
    return isinstance(x, Readable) or hasattr(type(x), "tocsr")


def as_array(x: Any) -> Any:
    """A Dask array stays as it is, since it may not fit in memory."""
    return x if is_dask_collection(x) else np.asarray(x)


def is_matrix(x: Any, shape: tuple[int, int]) -> bool:
    """Whether `x` is a term in its own right, and not a row or a column to repeat."""
    if is_operator_or_sparse(x):
        return True
    return np.ndim(x) == 2 and (np.shape(x) == shape or 1 not in np.shape(x))


def broadcast(x: Any, shape: tuple[int, int], verb: str) -> tuple[int, Any]:
    """A number, or a vector with the axis that it runs along, by NumPy's rules."""
    if not is_operator_or_sparse(x):
        x = as_array(x)
        if x.dtype.kind in "biuf":
            if x.shape in ((), (1,), (1, 1)):
                return 0, float(x.sum())
            if x.shape in ((shape[0], 1), (shape[1],), (1, shape[1])):
                return int(x.shape != (shape[0], 1)), x.reshape(-1).astype(np.float64)
    raise InputError(
        f"A {shape[0]} x {shape[1]} matrix can be {verb} by a number, or by a real array of shape "
        f"({shape[1]},) or ({shape[0]}, 1), not by a {type(x).__name__} of {x.dtype} and shape "
        f"{x.shape}. For a product of matrices, use @."
    )


def divisors(values: Any, length: int, name: str) -> Panel:
    panel = checked_panel(values, length, name)
    if zeros := length - reduce_rows("check", np.count_nonzero, panel):
        raise InputError(f"{name} is zero in {zeros:,} place(s). Leave those out, or use 1.")
    return panel


def _positions_of(wanted: Any, ids: Panel, what: str) -> Array:
    """Where each of the `wanted` ids is. Each must be there once."""
    import pandas as pd

    wanted = [*wanted] if np.iterable(wanted) and not isinstance(wanted, str) else [wanted]
    positions = find_ids(ids, wanted)
    if len(unknown := np.flatnonzero(positions < 0)):
        examples = ", ".join(map(repr, ids.read(0, min(ids.shape[0], 3)).tolist()))
        first = np.asarray(wanted[unknown[0]]).tolist()
        more = f" (nor {len(unknown) - 1:,} more of those given)" if len(unknown) > 1 else ""
        raise InputError(f"No {what} has the id {first!r}{more}. Its ids begin {examples}.")
    found = pd.Index(take_rows(ids, positions))
    if found.has_duplicates:
        raise InputError(f"The id {found[found.duplicated()].tolist()[0]!r} is given twice.")
    holders = reduce_rows("find", lambda block: [block[found.get_indexer(block) >= 0]], ids)
    if (held := pd.Index(np.concatenate(holders))).has_duplicates:
        raise InputError(
            f"Several {what}s have the id {held[held.duplicated()].tolist()[0]!r}. Select them "
            "with a mask, such as np.isin(A.row_ids, wanted)."
        )
    return positions


def checked_panel(values: Any, length: int, name: str, *, columns: bool = False) -> Panel:
    """A user's number, array or panel as a panel of `length` rows, with `columns` or without."""
    panel = as_panel(values)
    if isinstance(panel, MemoryArray) and panel.dtype.kind in "biuf":
        array = panel.array
        if not np.isfinite(array).all():
            place = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0, 0]
            raise InputError(f"{name} holds NaN or infinity at position {place}.")
        if array.ndim == 0:
            panel = MemoryArray(np.broadcast_to(array, length))
        elif not columns and array.ndim == 2 and 1 in array.shape:  # as SciPy's sums are
            panel = MemoryArray(array.ravel())
    if panel.dtype.kind not in "biuf" or panel.shape[0] != length or len(panel.shape) > 1 + columns:
        raise InputError(
            f"{name} must be real and have {length:,} {'rows' if columns else 'items'}, but it "
            f"has dtype {panel.dtype} and shape {panel.shape}."
        )
    return as_column(panel) if len(panel.shape) == columns else panel


_BY_ID = "To select by id, use select(row_ids=..., col_ids=...)."


def _checked_positions(given: Array, length: int, what: str) -> Array:
    if (outside := given[(given < -length) | (given >= length)]).size:
        raise InputError(f"Position {outside[0]} is out of range for {length:,} {what}.")
    positions = given.astype(np.int64) % length
    ordered = np.sort(positions)
    if (repeated := ordered[1:][ordered[1:] == ordered[:-1]]).size:
        raise InputError(f"Position {repeated[0]} is given twice among the {what}.")
    return positions


def _from_positions(positions: Array, length: int) -> Selection:
    rising = bool((positions[1:] > positions[:-1]).all())
    if rising:
        places = _Places(positions, Positions(len(positions)), length)
    else:
        order = np.argsort(positions).astype(np.int32)
        places = _Places(positions[order], MemoryArray(order), length)
    return Selection(MemoryArray(positions), places, rising)


class _Places:
    """The `new` places of the rising positions `old`. It takes no memory for the other rows."""

    dtype = np.dtype(np.int32)

    def __init__(self, old: Array, new: Panel, length: int) -> None:
        self.shape: tuple[int, ...] = (length,)
        self.old, self.new = MemoryArray(old), new
        self.index = np.searchsorted(old, range(0, length + _INDEX_STEP, _INDEX_STEP))

    def read(self, start: int, stop: int) -> Array:
        first, last = self.index[[start // _INDEX_STEP, -(-stop // _INDEX_STEP)]].tolist()
        old = self.old.read(first, last)
        low, high = np.searchsorted(old, (start, stop)).tolist()
        places = np.full(stop - start, -1, np.int32)
        places[old[low:high] - start] = self.new.read(first + low, first + high)
        return places


def _from_range(kept: range, length: int) -> Selection:
    positions = lazy(partial(_items_of, kept), Positions(len(kept)))
    return Selection(positions, lazy(partial(_places_in, kept), Positions(length)), kept.step > 0)


def _items_of(kept: range, new: Array) -> Array:
    return np.asarray(kept.start + new * kept.step)


def _places_in(kept: range, old: Array) -> Array:
    new, rest = np.divmod(old - kept.start, kept.step)
    return np.where((rest == 0) & (new >= 0) & (new < len(kept)), new, -1).astype(np.int32)


def _from_mask(mask: Panel) -> Selection:
    """Neither the mask nor the result need fit in memory."""
    length, height = mask.shape[0], block_height(40)
    shares = share_out(length, height)

    def count(rows: slice, _: Memo) -> list[int]:
        return [int(np.count_nonzero(mask.read(rows.start, rows.stop)))]

    before = np.cumsum([0, *sweep_bands("select", count, shares).total])

    def number(rows: slice, _: Memo, places: Array) -> None:
        kept = mask.read(rows.start, rows.stop)
        places[:] = np.where(kept, before[rows.start // height] + np.cumsum(kept) - 1, -1)

    def locate(wanted: Array, positions: Array) -> None:
        blocks = np.searchsorted(before, wanted, side="right") - 1
        for block in np.unique(blocks):
            start, here = int(block) * height, blocks == block
            kept = np.flatnonzero(mask.read(start, min(start + height, length)))
            positions[here] = start + kept[wanted[here] - before[block]]

    (places,), _ = sweep_bands("select", number, shares, [Output(None, np.int32)])
    numbers = Positions(int(before[-1]))
    (positions,), _ = sweep("select", locate, [numbers], [Output(None, np.int64)], work_bytes=32)
    return Selection(positions, places)

"""The ids that users ask a model about, and those with which they add to it."""

from collections.abc import Hashable, Mapping, Set
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from streamsvd import engine
from streamsvd.engine import Array, InputError, Journal, Operator, Panel, Table

from .names import people_and_things
from .sides import Side

# Ids that a message quotes.
_SHOWN = 3
# Enough to tell columns of ids from measurements, without a pass.
_FIRST_ROWS = 1000
# Ids that are searched for another spelling, so that a refusal is quick.
_MOST_COMPARED = 1 << 16
# For each id, with the index and the codes that `find_ids` makes.
_BYTES_TO_FIND = 64


def as_matrix(X: Any) -> Operator:
    A, names = engine.as_operator(X), getattr(X, "columns", None)
    if isinstance(A, Table) and (ends := people_and_things(A.columns)) and _are_ids(A[list(ends)]):
        raise InputError(
            f"This table has the columns {ends[0]!r} and {ends[1]!r}, so each of its rows seems to "
            f"be one entry. Read it with read_edgelist(..., source={ends[0]!r}, "
            f"target={ends[1]!r}, bipartite=True). If it is the matrix itself, rename them."
        )
    whole = getattr(getattr(names, "dtype", None), "kind", None) == "i"
    if isinstance(A, Table) and whole and A.shape == X.shape:
        # A table's names are text, but a pivoted frame's are ids, and stay integers.
        return A.with_ids(col_ids=np.asarray(names, np.int64))
    return A


def _are_ids(ends: Table) -> bool:
    """Measurements have fractions, and counts of the words "user" and "item" are mostly zero."""
    numbers = ends.head(_FIRST_ROWS).select_dtypes("number").to_numpy(float)
    mostly_zero = numbers.shape[1] == 2 and 2 * (numbers == 0).all(axis=1).sum() > len(numbers)
    return not (mostly_zero or (np.modf(np.abs(numbers))[0] > 0).any())


def fit_journal(kind: str, A: Operator, parameters: Mapping[str, Any]) -> Journal:
    """The checkpoint of a fit to `A` by an estimator with these `parameters`."""
    settings = {name: repr(value) for name, value in parameters.items() if name != "random_state"}

    def identity() -> dict[str, object]:
        # Equal ids on both sides make a square matrix a graph.
        square = engine.are_one_set(A.row_labels, A.col_labels)
        return {"the data": [*engine.entries_digest(A), square], **settings}

    return Journal.of(kind, identity, parameters.get("random_state"))


def as_ids(given: ArrayLike | Set[Hashable]) -> Array:
    ids: Any = list(given) if isinstance(given, Set) else given
    array = np.asarray(ids)
    # NumPy would turn the 7 in [7, "a"] into text, and pad every name to the longest.
    return np.asarray(ids, object) if array.dtype.kind == "U" else array


def in_pairs(*arrays: Array) -> tuple[Array, ...]:
    try:
        return tuple(np.broadcast_arrays(*arrays))
    except ValueError:
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise InputError(
            f"Ids go in pairs, so their shapes must match or broadcast, not be {shapes}."
        ) from None


def in_panels(first: Array, second: Array) -> tuple[Panel, Panel]:
    return engine.as_panel(first), engine.as_panel(second)


def locate(side: Side, ids: Array, what: str, outcome: str, allow_unseen: bool = False) -> Array:
    """The position of each of `ids`, or -1.

    Unless `allow_unseen`, ids with nothing to go on give a warning that ends in their `outcome`,
    and a question that is mostly of unknown ids is an error.
    """
    asked = ids.ravel()
    if allow_unseen:
        return _positions(side.ids, asked).reshape(ids.shape)
    positions, is_blank = require_known(side.ids, asked, what), np.empty(len(asked), bool)
    for part in _parts(len(asked)):
        is_blank[part] = side.take("counts", positions[part]) == 0
    if len(blank := asked[is_blank]):
        engine.warn(
            f"The model has nothing to go on for {len(blank):,} of the {len(asked):,} {what} "
            f"id(s), such as {_listed(blank)}. {outcome}"
        )
    return positions.reshape(ids.shape)


def require_known(known: Panel, asked: Array, what: str) -> Array:
    """The position of each id that is `asked` for, or -1. Most of them must be `known`."""
    positions = _positions(known, asked)
    _refuse_strangers(known, asked, positions, what, "or pass allow_unseen=True")
    return positions


def _positions(known: Panel, asked: Array) -> Array:
    positions = np.empty(len(asked), np.int64)
    for part in _parts(len(asked)):
        positions[part] = engine.find_ids(known, asked[part])
    return positions


def _parts(n_ids: int) -> list[slice]:
    step = engine.current_plan().items_a_task(_BYTES_TO_FIND, _MOST_COMPARED)
    return [slice(start, start + step) for start in range(0, n_ids, step)]


def candidates(columns: Side, among: ArrayLike | None, allow_unseen: bool = False) -> Array | None:
    """The ascending positions of the ids `among` which a list is to choose."""
    if among is None:
        return None
    found = locate(columns, as_ids(among), "candidate", "They are not listed.", allow_unseen)
    return np.unique(found[found >= 0])


def new_entries(
    columns: Side, row_ids: ArrayLike, col_ids: ArrayLike, values: ArrayLike
) -> tuple[Array, sp.coo_array]:
    """The distinct row ids, and their entries in the columns that the model has."""
    import pandas as pd

    given = in_pairs(as_ids(row_ids), as_ids(col_ids), np.asarray(values, np.float64))
    of_rows, of_columns, numbers = (array.ravel() for array in given)
    if np.isinf(numbers).any():
        raise InputError(f"values[{np.isinf(numbers).argmax()}] is infinite.")
    rows, names = pd.factorize(of_rows)
    if (rows < 0).any():
        raise InputError(f"row_ids[{np.argmin(rows)}] is missing.")
    places = engine.find_ids(columns.ids, of_columns)
    _refuse_strangers(columns.ids, of_columns, places, "column", "or fit again with them")
    usable = (places >= 0) & ~np.isnan(numbers)
    if not usable.any():
        raise InputError("None of the values is in a column that the model knows.")
    if (places < 0).any():
        engine.warn(
            f"{np.count_nonzero(places < 0):,} value(s) are passed over, as the model lacks their "
            f"columns, such as {_listed(of_columns[places < 0])}."
        )
    entries = numbers[usable], (rows[usable], places[usable])
    return names, sp.coo_array(entries, (len(names), len(columns)))


def _refuse_strangers(known: Panel, asked: Array, positions: Array, what: str, way: str) -> None:
    """One newcomer may be asked about alone, unless its id is a known one spelled otherwise."""
    strangers = asked[positions < 0]
    if 2 * len(strangers) <= len(asked):
        return
    distinct = list(dict.fromkeys(strangers[:_MOST_COMPARED].tolist()))
    sample = known.read(0, min(known.shape[0], _MOST_COMPARED))
    if twin := _respelled(distinct, known, sample):
        hint = f"It was asked for {twin[0]!r}, and has {twin[1]!r}."
    elif len(distinct) > 1:
        hint = f"It was asked for {_listed(strangers)}, and has ids such as {_listed(sample)}."
    else:
        return
    raise InputError(
        f"The fit never saw {len(strangers):,} of the {len(asked):,} {what} id(s). {hint} Spell "
        f"them as the model does, {way} if they are new."
    )


def _respelled(strangers: list[Any], known: Panel, sample: Array) -> tuple[Any, Any] | None:
    """A stranger and a known id that differ only in padding, case or the form of a number."""
    plain = {_plain(name): name for name in strangers[:100]}
    found = engine.find_ids(known, np.array(list(plain), object))
    for name in [*engine.take_rows(known, found[found >= 0]).tolist(), *sample.tolist()]:
        if _plain(name) in plain:
            return plain[_plain(name)], name
    return None


def _plain(name: object) -> str:
    text = str(name).strip().casefold()
    with suppress(InvalidOperation):
        number = Decimal(text)
        if number.is_finite() and number.adjusted() < 30 and number == int(number):
            return str(int(number))
    return text


def _listed(ids: Array) -> str:
    return ", ".join(map(repr, list(dict.fromkeys(ids[:1000].tolist()))[:_SHOWN]))

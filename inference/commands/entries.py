"""What ``complete`` and ``recommend`` read: ratings, tables with gaps, saved models and ids."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import click
import numpy as np
from click.core import ParameterSource

from streamsvd import engine
from streamsvd.cli import common
from streamsvd.cli.inputs import CommandInput, Needs
from streamsvd.cli.reading import TABLE_ONLY, TABLE_OPTIONS
from streamsvd.cli.summary import what_was_read
from streamsvd.engine import (
    Array,
    FirstRows,
    Ids,
    InputError,
    Location,
    Operator,
    Panel,
    Store,
    Table,
)

from ..lowrank.names import PEOPLE, only_name, people_and_things

if TYPE_CHECKING:
    from ..completion import MatrixCompletion
    from ..ranking import Recommender

RATINGS = r"(.*[\W_])?(ratings?|stars)"
AMOUNTS = rf"{RATINGS}|(.*[\W_])?(play_?)?(counts?|plays|clicks|views|quantity)"
ROW_NAMES = r"|row_?names?|(.*[\W_])?id"
# A list of ratings seldom has more columns of numbers, so a file that does is a table.
_WIDEST_LIST = 6


def rank_options(automatic: int) -> Callable[[common.Command], common.Command]:
    """``--rank`` and ``--max-rank``, which is `automatic` unless the matrix is huge."""
    option = partial(click.option, type=common.Rank(), default="auto", show_default=True)
    most = f"The most factors for -k auto: {automatic}, or fewer for a huge matrix."
    return lambda command: common.with_options(
        command, option("-k", "--rank", help="How many factors."), option("--max-rank", help=most)
    )


def length_option(text: str) -> Callable[[common.Command], common.Command]:
    return click.option("-n", type=click.IntRange(1), default=10, show_default=True, help=text)


def saved_kind(inputs: Sequence[str]) -> str | None:
    """The kind of the store that is the only input, if there is one."""
    place = Location.of(inputs[0])
    return Store(place).kind if len(inputs) == 1 and engine.is_store(place) else None


def refuse_refitting(*names: str) -> None:
    """For an input that is a saved model, which the options with these `names` could not change."""
    context = click.get_current_context()
    for name in names:
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            flag = "--" + name.replace("_", "-")
            raise click.UsageError(f"INPUT is a fitted model, so {flag} cannot change it.")


def open_entries(
    inputs: tuple[str, ...],
    reading: dict[str, Any],
    needs: Needs,
    values: str,
    has_gaps: bool = False,
) -> tuple[Operator, dict[str, str]]:
    """The matrix, whose `values` are in a column with such a name unless `reading` says otherwise.

    With `has_gaps`, it needs values, and may be a table. What to say of the input comes second.
    """
    reading = ({} if "directed" in reading else {"bipartite": True}) | reading
    table = reading.pop("table", False)
    table = table or bool(set(reading) & set(TABLE_ONLY))
    first = CommandInput(list(inputs), reading, table).first_rows()
    options_fit = set(reading) <= {*TABLE_OPTIONS, "bipartite"}
    if table or (first and has_gaps and options_fit and _is_table(first, values)):
        return _with_row_names(inputs, common.load_input(inputs, True, needs, **reading), first)
    if first and "weight" not in reading and reading.get("duplicates") != "count":
        if (named := only_name(values, first.names or [])) is not None:
            reading["weight"] = named
        elif "source" not in reading and (spare := _third_column(first, has_gaps)) is not None:
            reading["weight"] = spare
    if first and "source" not in reading and (ends := _id_columns(first)):
        reading["source"], reading["target"] = ends
    A = common.load_input(inputs, needs=needs, **reading)
    read = what_was_read(inputs, A)
    if (column := reading.get("weight")) is not None:
        read["values"] = f"from the column {column}"
    return A, read


def read_pairs(path: str, expected: Sequence[str], known: Sequence[Panel]) -> tuple[Array, Array]:
    """Row and column ids: under the `expected` names, under names that say so, or the first two."""
    header = False if _starts_with_ids(path, known) else None
    names = engine.read_table(path, header=header).columns
    if len(names) < 2:
        raise InputError(f"{path} needs a column of row ids and a column of column ids.")
    found = [only_name(re.escape(name), names) for name in expected]
    if not found or None in found:
        ends = engine.known_ends(names)
        found = list(people_and_things(names) or [names[at] for at in ends or (0, 1)])
    rows, columns = _ids(path, list(map(str, found)), header)
    return rows, columns


def read_ids(path: str, known: Panel) -> Array:
    """The first column of a table."""
    header = False if _starts_with_ids(path, [known]) else None
    name = engine.read_table(path, header=header).columns[0]
    if re.search(r"\d", name) and not name.isdecimal():
        engine.warn(f"{path}: {name!r} is taken for a column's name. If it is an id, add a header.")
    return _ids(path, [name], header)[0]


def id_panels(found: "Operator | MatrixCompletion | Recommender") -> list[Panel]:
    """The row ids and the column ids of a matrix or a model."""
    if isinstance(found, Operator):
        return [found.row_labels, found.col_labels]
    return [Ids.plain(np.asarray(ids)) for ids in (found.row_ids_, found.col_ids_)]


def _starts_with_ids(path: str, known: Sequence[Panel]) -> bool:
    """Whether the first line is of `known` ids. Ids that are words would pass for column names."""
    if any(ids.dtype.kind not in "iu" for ids in known):
        with suppress(InputError):  # the line cannot be names, which the next read will see too
            line = engine.read_table(path, header=True).columns
            cells = zip(known, line, strict=False)
            return all(engine.find_ids(ids, [cell])[0] >= 0 for ids, cell in cells)
    return False


def _ids(path: str, names: list[str], header: bool | None) -> list[Array]:
    frame = engine.read_table(path, columns=names, text=names, header=header).to_frame()
    return [Ids.plain(frame[name]).array for name in names]


def _id_columns(first: FirstRows) -> tuple[str, str] | None:
    """Those of users and items, unless they hold measurements that only have such names."""
    names = list(first.names or [])
    ends = people_and_things(names)
    return None if any(first.holds_fractions(names.index(name)) for name in ends or ()) else ends


def _third_column(first: FirstRows, is_needed: bool) -> int | str | None:
    """Of three columns, the one beside the ids. With a header, only if values are needed."""
    if first.width != 3 or first.index:
        return None
    ends = _id_columns(first)
    at = [name in ends for name in first.names or []].index(False) if ends else 2
    return first.column(at) if is_needed or (not first.names and first.holds_numbers(at)) else None


def _is_table(first: FirstRows, values: str) -> bool:
    """Whether it has columns of numbers with gaps, or many of them, and nothing names a pair."""
    names = first.names or []
    if _id_columns(first) or engine.known_ends(names):
        return False
    numeric = [at for at in range(first.width) if at not in first.index and first.holds_numbers(at)]
    gappy = [at for at in numeric if len(first.values(at)) < len(first.rows)]
    could_be_list = bool(only_name(PEOPLE, names) or only_name(values, names)) or len(numeric) < 3
    if len(numeric) == first.width == 3:  # a list of three numbers has gaps only in the last
        could_be_list = not set(gappy) - {2}
    return len(numeric) > _WIDEST_LIST or (bool(gappy) and not could_be_list)


def _with_row_names(
    inputs: Sequence[str], A: Operator, first: FirstRows | None
) -> tuple[Operator, dict[str, str]]:
    """A first column of distinct names gives the rows their ids, and is no measurement."""
    if not isinstance(A, Table):
        return A, what_was_read(inputs, A)
    name = A.columns[0]
    if (
        A.kinds[name] == "text"
        or only_name(f"{ROW_NAMES}|{PEOPLE}", [name])
        or (first and first.index)
    ):
        names = A[[name]].to_frame()[name]
        if names.is_unique and names.notna().all():
            others: Table = A[list(A.columns[1:])]
            read = what_was_read(inputs, others) | {"ids": f"from the column {name}"}
            return others.with_ids(row_ids=Ids.plain(names).array), read
    return A, what_was_read(inputs, A)

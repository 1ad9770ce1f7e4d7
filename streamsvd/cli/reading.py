"""The options of `read_edgelist` on the command line."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import click

from streamsvd.readers.edges.options import CHOICES

Command = Callable[..., Any]


def _column(context: click.Context, parameter: click.Parameter, value: str | None) -> Any:
    return int(value) if value is not None and value.isdecimal() else value


def _several(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> Any:
    return list(values) or None


def _choice(option: str) -> dict[str, Any]:
    return {"type": click.Choice([name for name in CHOICES[option] if name not in ("auto", None)])}


_COLUMN: dict[str, Any] = {"metavar": "COLUMN", "callback": _column}
_SEVERAL: dict[str, Any] = {"multiple": True, "metavar": "COLUMN", "callback": _several}
_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "--table": ("Each row of INPUT is a row of the matrix, and not an edge.", {"is_flag": True}),
    "--directed/--undirected": (
        "Whether edges have a direction. [default: a graph is undirected, and ratings bipartite]",
        {},
    ),
    "--bipartite": (
        "Sources and targets are two kinds of thing, such as users and films.",
        {"is_flag": True},
    ),
    "--source": ("The column of the edges' first ends: its name, or its position from 0.", _COLUMN),
    "--target": ("The column of the edges' second ends.", _COLUMN),
    "--weight": ("The column of the edges' weights, or 'none'.", _COLUMN),
    "--duplicates": ("What an edge that is listed twice means.", _choice("duplicates")),
    "--symmetrize": ("How an edge's two directions combine.", _choice("symmetrize")),
    "--dtype": ("Precision of the matrix.", {"type": click.Choice(["float32", "float64"])}),
    "--mixed-ids": ("A few words among integer ids are ids too.", {"is_flag": True}),
    "--sep": ("One character, 'tab' or 'whitespace'. [default: detected]", {}),
    "--header/--no-header": ("Whether files name their columns. [default: detected]", {}),
    "--skip-lines": ("Lines to pass over at the top of each file.", {"type": click.IntRange(0)}),
    "--skip-footer": ("Lines to leave out at the end of each file.", {"type": click.IntRange(0)}),
    "--comments": ("Characters that start a comment, or 'none'. [default: #%]", {}),
    "--decimal": ("The decimal mark.", _choice("decimal")),
    "--encoding": ("The encoding of the text. [default: UTF-8]", {}),
    "--on-bad-lines": ("What to do with a line that cannot be read.", _choice("on_bad_lines")),
    "--text": ("A table's column that is text, such as codes.", _SEVERAL),
    "--numbers": ("A table's column in which 007 is the number 7.", _SEVERAL),
    "--missing": ("One more spelling of a gap in a table.", _SEVERAL | {"metavar": "TEXT"}),
    "--thousands": ("What sets off thousands in a table.", {"metavar": "MARK"}),
    "--totals/--no-totals": ("Whether a table ends in a row of totals, to leave out.", {}),
    "--key": ("Which matrix of a Zarr group, or of HDF5, NetCDF or 10x files.", {}),
}
_FLAGS = {flag[2:].partition("/")[0].replace("-", "_"): flag.split("/") for flag in _OPTIONS}
TABLE_ONLY = ("text", "numbers", "missing", "thousands", "totals")
TABLE_OPTIONS = ("table", "sep", "header", "decimal", "encoding", "key", *TABLE_ONLY)


def reading_options(command: Command, names: Sequence[str] = tuple(_FLAGS)) -> Command:
    """Add the reading options. `command` gets those that were given, as keyword arguments."""

    @functools.wraps(command)
    def with_given_options(*arguments: Any, **keywords: Any) -> Any:
        for name in names:
            if keywords[name] is None:
                del keywords[name]
            elif name in ("weight", "comments") and str(keywords[name]).lower() == "none":
                keywords[name] = None
        return command(*arguments, **keywords)

    for flag in ("/".join(_FLAGS[name]) for name in reversed(names)):
        description, settings = _OPTIONS[flag]
        click.option(flag, default=None, help=description, **settings)(with_given_options)
    return with_given_options


def table_options(command: Command) -> Command:
    """`reading_options` for a command that reads no edges."""
    return reading_options(command, TABLE_OPTIONS)

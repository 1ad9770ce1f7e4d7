"""The options of `read_edgelist` on the command line."""

import functools
from collections.abc import Callable
from typing import Any

import click

from streamsvd.readers.edges.options import CHOICES


def _column(context: click.Context, parameter: click.Parameter, value: str | None) -> Any:
    return int(value) if value is not None and value.isdecimal() else value


def _choice(option: str) -> dict[str, Any]:
    return {"type": click.Choice([name for name in CHOICES[option] if name not in ("auto", None)])}


_COLUMN: dict[str, Any] = {"metavar": "COLUMN", "callback": _column}
_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "--directed/--undirected": ("Whether edges have a direction. [default: undirected]", {}),
    "--bipartite": ("Sources are rows and targets are columns.", {"is_flag": True}),
    "--source": ("Name, or position from 0, of the first ids.", _COLUMN),
    "--target": ("Name or position of the second ids.", _COLUMN),
    "--weight": ("Name or position of the weights, or 'none'.", _COLUMN),
    "--duplicates": ("What an edge that is listed twice means.", _choice("duplicates")),
    "--symmetrize": ("How an edge's two directions combine.", _choice("symmetrize")),
    "--dtype": ("Precision of the matrix.", {"type": click.Choice(["float32", "float64"])}),
    "--sep": ("One character, 'tab' or 'whitespace'. [default: detected]", {}),
    "--header/--no-header": ("Whether files name their columns. [default: detected]", {}),
    "--skip-lines": ("Lines to pass over at the top of each file.", {"type": click.IntRange(0)}),
    "--comments": ("Characters that start a comment, or 'none'. [default: #%]", {}),
    "--decimal": ("The decimal mark.", _choice("decimal")),
    "--encoding": ("Of text files. [default: UTF-8]", {}),
    "--on-bad-lines": ("What a line that cannot be read does.", _choice("on_bad_lines")),
}
_NAMES = [flag[2:].partition("/")[0].replace("-", "_") for flag in _OPTIONS]


def reading_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the reading options. `command` gets those that were given, as keyword arguments."""

    @functools.wraps(command)
    def with_given_options(*arguments: Any, **keywords: Any) -> Any:
        for name in _NAMES:
            if keywords[name] is None:
                del keywords[name]
            elif name in ("weight", "comments") and str(keywords[name]).lower() == "none":
                keywords[name] = None
        return command(*arguments, **keywords)

    for flag, (description, settings) in reversed(_OPTIONS.items()):
        click.option(flag, default=None, help=description, **settings)(with_given_options)
    return with_given_options

"""What ``dose`` and ``pce`` have in common: their table, options, plan, outputs and help."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from streamsvd import engine
from streamsvd.cli import common
from streamsvd.cli.common import Command
from streamsvd.cli.outputs import check_outputs
from streamsvd.cli.reading import TABLE_OPTIONS, reading_options
from streamsvd.cli.summary import ignored_columns, summarise, what_was_read
from streamsvd.engine import InputError, MemoryArray, Table

from ..data.rehearsal import rehearse

if TYPE_CHECKING:
    import pandas as pd

    from ..summaries import Summary

_READING = tuple(name for name in TABLE_OPTIONS if name != "table")
_WRITING = ("output", "plot", "save", "overwrite")
#: The flags of `study_options` that go under the heading Columns.
COLUMN_FLAGS = "--categorical --continuous --cluster --weights --drop-missing"


def column_option(flag: str, text: str, required: bool = True) -> Callable[[Command], Command]:
    return click.option(flag, metavar="COLUMN", required=required, help=text)


def study_options(command: Command) -> Command:
    """Add the options of both commands. `StudyOptions.take` gathers most of them."""
    share = click.FloatRange(0, 1, min_open=True, max_open=True)
    return common.with_options(
        command,
        click.argument("inputs", metavar="TABLE...", nargs=-1, required=True),
        common.list_option("--categorical", "Numeric columns that are codes of categories."),
        common.list_option("--continuous", "Columns of integers that are amounts, and not ids."),
        column_option("--cluster", "Groups of rows that may depend on each other.", False),
        column_option("--weights", "Sampling weights, such as a survey's.", False),
        click.option("--drop-missing", is_flag=True, help="Leave out rows that have a gap."),
        click.option(
            "--sample-size",
            type=click.IntRange(1),
            default=200_000,
            metavar="N",
            show_default=True,
            help="About how many rows choose the models' terms.",
        ),
        common.seed_option,
        click.option(
            "--level",
            type=share,
            default=0.95,
            metavar="P",
            show_default=True,
            help="The intervals' coverage.",
        ),
        click.option("--uniform", is_flag=True, help="Make the intervals cover all together."),
        click.option("-o", "--output", metavar="FILE", help="Write the estimates."),
        click.option("--plot", metavar="PICTURE", help="Draw the estimates and the overlap."),
        click.option("--save", metavar="STORE", help="Save the fit, to load in Python."),
        common.overwrite_option,
        lambda inner: reading_options(inner, _READING),
        common.runtime_options,
    )


@dataclass(frozen=True)
class StudyOptions:
    """The options of both commands. `columns` and `settings` are for an estimator."""

    inputs: tuple[str, ...]
    reading: dict[str, Any]
    columns: dict[str, Any]
    settings: dict[str, Any]
    output: str | None
    plot: str | None
    save: str | None
    overwrite: bool

    @classmethod
    def take(cls, options: dict[str, Any], kind: str, roles: Iterable[str]) -> "StudyOptions":
        """Take them out of `options`, and check the outputs. A saved fit is of this `kind`."""
        reading = {name: options.pop(name) for name in _READING if name in options}
        roles = [*roles, "categorical", "continuous", "cluster", "weights"]
        settings = {"sample_size": options.pop("sample_size"), "random_state": options.pop("seed")}
        settings["missing"] = "drop" if options.pop("drop_missing") else "raise"
        columns = {role: options.pop(role) for role in roles}
        taken = cls(options.pop("inputs"), reading, columns, settings, *map(options.pop, _WRITING))
        stores = {taken.save: kind} if taken.save else {}
        outputs = {"estimates": taken.output}
        check_outputs(outputs, taken.plot, taken.overwrite, *taken.inputs, stores=stores)
        return taken

    @property
    def outputs(self) -> dict[str, str]:
        named = {"estimates": self.output, "plot": self.plot, "fit": self.save}
        return {what: name for what, name in named.items() if name}

    def open_table(self) -> Table:
        source = self.inputs[0] if len(self.inputs) == 1 else list(self.inputs)
        table = engine.read_table(source, **self.reading)
        for role, given in self.columns.items():
            try:
                engine.require_columns(_names(given), table.columns)
            except InputError as error:
                raise InputError(f"--{role}: {error}") from None
        return table

    def end_if_dry_run(self, table: Table, fit: Callable[[], object]) -> None:
        """The plan comes from the `fit` itself, which stops after its survey."""

        def plan() -> dict[str, str]:
            rehearsal = rehearse(fit)
            facts = {"table": f"{table.shape[0]:,} rows", "further passes": rehearsal.passes}
            # The fit has made its own refusals, and knows which steps fall to this process.
            stages = {"estimation": f"about {engine.format_size(rehearsal.memory)} of memory"}
            return facts | engine.current_plan().facts() | stages | self.outputs

        common.end_if_dry_run(plan)

    def write(self, estimates: "pd.DataFrame") -> None:
        if self.output:
            columns = {
                name: column.to_numpy() if column.dtype.kind in "fiub" else column.to_numpy(object)
                for name, column in estimates.items()
            }
            engine.write_columns(self.output, {n: MemoryArray(c) for n, c in columns.items()})

    def report(
        self,
        table: Table,
        summary: "Summary",
        tables: "Mapping[str, pd.DataFrame]",
        passes: int,
        also_used: object = None,
    ) -> None:
        """Print the `tables` in place of the summary's estimates. Its warnings have been shown."""
        kept = dict([*summary.tables.items()][:-1])
        found = summary.of(summary.heading, summary.facts, kept | dict(tables), [])
        used = [also_used, *(name for given in self.columns.values() for name in _names(given))]
        read = what_was_read(self.inputs)
        read["table"] = f"{table.shape[0]:,} rows x {len(table.columns):,} columns"
        read |= ignored_columns([name for name in table.columns if name not in used])
        summarise(read, found, self.outputs, passes)


def _names(given: str | list[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else given or []


def as_level(table: Table, column: str, text: str, flag: str) -> str | float:
    """A value of `column`, from the text that followed `flag`."""
    if table.kinds[column] == "text":
        return text
    word = {"true": "1", "false": "0"}.get(text.lower(), text)
    return as_number(word, f"{flag} is {text!r}, but column {column!r} holds numbers.")


def as_number(text: str, complaint: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = np.nan
    if not np.isfinite(number):
        raise InputError(complaint)
    return number

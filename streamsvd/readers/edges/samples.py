"""The first rows of an edge list, and the error that shows them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamsvd.errors import InputError
from streamsvd.readers.edges.options import Column
from streamsvd.readers.text.numbers import MISSING_NUMBERS, is_number
from streamsvd.readers.text.sniffing import Row

# How much of a file a question shows, so that it can be read in a terminal.
_SHOWN_ROWS, _SHOWN_COLUMNS, _SHOWN_CHARACTERS = 4, 16, 24


@dataclass(frozen=True)
class FirstRows:
    """The first `rows` of a file or a frame, as text, all of one `width`.

    Attributes
    ----------
    index
        The columns that pandas or R wrote to name the rows.
    labelled
        Whether a number given as a column is first looked for among the `names`, as in a frame.
    settings
        Options that any answer to a question about the columns must include.
    """

    place: object
    width: int
    names: Sequence[str] | None
    rows: Sequence[Row]
    index: Sequence[int] = ()
    labelled: bool = False
    settings: dict[str, object] = field(default_factory=dict)

    def values(self, column: int) -> list[str]:
        return [row[column] for row in self.rows if row[column] not in MISSING_NUMBERS]

    def holds_numbers(self, column: int) -> bool:
        numbers = [is_number(value.strip("$€£% ")) for value in self.values(column)]
        return 2 * sum(numbers) >= len(numbers) > 0

    def holds_fractions(self, column: int) -> bool:
        values = self.values(column)
        if not all(map(is_number, values)):
            return False
        fractions = sum(float(value.replace(",", ".")) % 1 > 0 for value in values)
        # In a frame, a few fractions are bad rows.
        return fractions > (len(values) / 2 if self.labelled else 0)

    def counts_rows(self, column: int) -> bool:
        """Whether it rises by one from row to row. Of later columns, a few rows prove nothing."""
        values = self.values(column)
        if len(values) < (20 if column else 3) or not values[0].isdecimal():
            return False
        return values == [str(int(values[0]) + step) for step in range(len(values))]

    @property
    def has_dictionaries(self) -> bool:
        """Whether two ids are followed by attributes, as NetworkX writes them."""
        return self.width > 2 and {row[2][:2] for row in self.rows} in (
            {"{}"},
            {"{'"},
            {"{}", "{'"},
        )

    def column(self, at: int) -> Column:
        """What a user would call the column at this position."""
        name = self.names[at] if self.names and self.names.count(self.names[at]) == 1 else ""
        is_position = name == str(at) or (name.isdecimal() and not self.labelled)
        return at if is_position or not name else name

    def question(self, problem: str, *ways_out: str) -> InputError:
        """An error that shows the rows under numbered columns, and then a line for each way out."""
        rows = [list(map(str, range(self.width))), *filter(None, [self.names])]
        cells = [
            [_shortened(value) for value in row[:_SHOWN_COLUMNS]]
            for row in (*rows, *self.rows[:_SHOWN_ROWS])
        ]
        sizes = [max(map(len, column)) for column in zip(*cells, strict=True)]
        more = "  ..." * (self.width > _SHOWN_COLUMNS)
        table = [f"    {'  '.join(map(str.ljust, row, sizes))}{more}".rstrip() for row in cells]
        return InputError("\n".join([f"{self.place}: {problem}", *table, *ways_out]))


class EdgeColumns(NamedTuple):
    """The positions of the columns to read, and the names or positions of the others."""

    ids: tuple[int, int]
    weight: int | None
    ignored: list[Column]

    @property
    def positions(self) -> list[int]:
        return [*self.ids] if self.weight is None else [*self.ids, self.weight]


@dataclass(frozen=True)
class EdgeSource:
    """What the start of one file or frame says.

    `layout` is for its parser. `records` and `text_bytes`, the size of its text ids, are guesses.
    `structure` is the kind of graph that it declares, and `counts` has the lines above its edges.
    """

    layout: Any
    sample: FirstRows
    columns: EdgeColumns
    records: float
    text_bytes: float = 0
    single_precision: bool = False
    structure: str | None = None
    counts: Counter[str] = field(default_factory=Counter)


def _shortened(value: str) -> str:
    value = value if value.isprintable() else repr(value)[1:-1]
    return value if len(value) <= _SHOWN_CHARACTERS else value[: _SHOWN_CHARACTERS - 3] + "..."

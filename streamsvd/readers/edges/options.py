"""The options of `read_edgelist`: their checks, and what they mean for columns and repeats."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from streamsvd.checks import require_choice
from streamsvd.errors import InputError
from streamsvd.ingest.pipeline import checked_dtype
from streamsvd.ingest.sorting import Merging
from streamsvd.readers.text.dialect import checked_separator

Column = str | int

CHOICES: dict[str, tuple[Any, ...]] = {
    "directed": (None, True, False),
    "bipartite": (None, True, False),
    "duplicates": ("auto", "sum", "count", "mean", "max", "last", "error"),
    "symmetrize": ("auto", "sum", "mean", "max"),
    "header": ("auto", True, False),
    "decimal": (None, ".", ","),
    "on_bad_lines": ("error", "skip"),
}

_ENDS = [
    ("source", "target"),
    ("source", "destination"),
    ("source", "dest"),
    ("src", "dst"),
    ("src", "dest"),
    ("src", "tgt"),
    ("src", "trg"),
    ("from", "to"),
    ("origin", "destination"),
    ("origin", "dest"),
    ("start", "end"),
    ("head", "tail"),
    ("parent", "child"),
    ("sender", "receiver"),
    ("sender", "recipient"),
    ("follower", "followee"),
    ("follower", "followed"),
    ("follower", "following"),
    ("citing", "cited"),
    ("subject", "object"),
    ("user", "item"),
    ("user", "movie"),
    ("user", "product"),
    ("row", "col"),
    ("row", "column"),
]
_PEOPLE = ("customer", "user")
_THINGS = ("artist", "book", "business", "film", "item", "movie", "product", "song", "track")
_INDEX_NAMES = ("edge", "id", "index", "rownames", "unnamed0")


@dataclass(frozen=True)
class EdgeOptions:
    """See `read_edgelist`."""

    directed: bool | None = None
    bipartite: bool | None = None
    source: Column | None = None
    target: Column | None = None
    weight: Column | None = "auto"
    duplicates: str = "auto"
    symmetrize: str = "auto"
    dtype: Any = None
    sep: str | None = None
    header: bool | str = "auto"
    skip_lines: int = 0
    comments: str | None = "auto"
    decimal: str | None = None
    encoding: str | None = None
    on_bad_lines: str = "error"

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            require_choice(name, getattr(self, name), choices)
        for name in ("source", "target", "weight"):
            value = getattr(self, name)
            if isinstance(value, np.integer):
                object.__setattr__(self, name, int(value))
            elif value is not None and (isinstance(value, bool) or not isinstance(value, Column)):
                raise InputError(f"{name} must be a column's name or position, not {value!r}.")
        if (self.source is None) != (self.target is None):
            raise InputError("Pass both source= and target=, or neither.")
        if not (isinstance(self.skip_lines, int) and self.skip_lines >= 0):
            raise InputError(f"skip_lines must be a number of lines, not {self.skip_lines!r}.")
        if not re.fullmatch(r"auto|None|[!#-/:-@\[-`{-~]*", str(self.comments)):
            raise InputError(f"comments must be punctuation, or None, not {self.comments!r}.")
        if self.dtype is not None:
            object.__setattr__(self, "dtype", checked_dtype(self.dtype).name)
        if self.sep is not None:
            object.__setattr__(self, "sep", checked_separator(self.sep))

    @property
    def comment_marks(self) -> str:
        marks = "#%" if self.comments == "auto" else self.comments or ""
        return marks.replace(self.sep or "\n", "")

    @property
    def guesses_weight(self) -> bool:
        return self.weight == "auto" and self.duplicates != "count"

    @property
    def column_names(self) -> list[str]:
        """The columns that are chosen by name."""
        chosen = self.source, self.target, None if self.weight == "auto" else self.weight
        return [column for column in chosen if isinstance(column, str)]

    def merging(self, structure: str, has_weights: bool) -> Merging:
        """`structure` is ``"undirected"``, ``"directed"`` or ``"bipartite"``."""
        repeats, symmetric = self.duplicates, structure == "undirected"
        if self.symmetrize != "auto" and not symmetric:
            raise InputError(f"symmetrize= is for undirected graphs, and this one is {structure}.")
        weighted = has_weights or repeats in ("sum", "count") or self.symmetrize == "sum"
        if repeats == "auto" and has_weights:
            repeats = "error" if structure == "bipartite" else "sum"
        elif repeats == "count":
            repeats = "sum"
        elif not has_weights and repeats not in ("sum", "error"):
            repeats = "max"
        # Asked for the mean, largest or last weight of an edge, take that over both directions.
        pooled = self.symmetrize == "auto" and repeats in ("mean", "max", "last")
        directions = self.symmetrize if symmetric and not pooled else None
        return Merging(weighted, repeats, symmetric, directions)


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
    columns: EdgeColumns
    records: float
    text_bytes: float = 0
    single_precision: bool = False
    structure: str | None = None
    counts: Counter[str] = field(default_factory=Counter)


def plain_name(name: str) -> str:
    """A column's name without its case, punctuation, and words such as "node" or "id"."""
    letters = re.sub(r"[\W_]", "", name.lower())
    return re.sub(r"^(?:node|id)(?=\D\D)|(?<=\w\w)(?:node)?(?:id|name)?$", "", letters)


def known_ends(names: Sequence[str]) -> tuple[int, int] | None:
    """The positions of a source and a target with usual names."""
    plain = [plain_name(name) for name in names]
    for source, target in _ENDS:
        if source in plain and target in plain:
            return plain.index(source), plain.index(target)
    return None


def is_usual_name(name: str) -> bool:
    return plain_name(name) in {"weight", *(end for pair in _ENDS[:8] for end in pair)}


def select_columns(names: Sequence[str] | None, width: int, options: EdgeOptions) -> EdgeColumns:
    """Resolve the options against a header. The caller adds the place to an error."""
    weight, lowered = None, [name.lower() for name in names or []]
    if options.weight not in ("auto", None):
        weight = _position(options.weight, "weight", names, width)
    elif options.weight == "auto" and "weight" in lowered:
        weight = lowered.index("weight")
    free = [column for column in range(width) if column != weight]
    if options.source is not None and options.target is not None:
        source = _position(options.source, "source", names, width)
        ids = source, _position(options.target, "target", names, width)
        weight = None if options.weight == "auto" and weight in ids else weight
    elif len(free) < 2:
        raise InputError("An edge list needs two columns of ids. If it has them, pass sep=.")
    elif names and (ends := known_ends(names)):
        ids = ends
    elif names and len(free) > 2 and not names[0]:  # the index that pandas and R write
        ids = free[1], free[2]
    elif names and len(free) > 2 and plain_name(names[0]) in _INDEX_NAMES:
        raise InputError(
            f"The first column, {names[0]!r}, may only number the rows. Choose among "
            f"{list(names)} with source= and target=."
        )
    else:
        ids = free[0], free[1]
    if len({*ids, weight}) < 3:
        raise InputError("source=, target= and weight= must be different columns.")
    if names and options.bipartite is None and options.directed is None:
        first, second = (names[at] for at in ids)
        if plain_name(first) in _PEOPLE and plain_name(second) in _THINGS:
            raise InputError(
                f"{first!r} and {second!r} look like two kinds of thing, but here {first} 7 "
                f"would be {second} 7. Pass bipartite=True, or directed=False if they share ids."
            )
    if options.duplicates == "count":
        weight = None
    others = [column for column in range(width) if column not in (*ids, weight)]
    return EdgeColumns(ids, weight, [names[at] or at if names else at for at in others])


def refuse_unnamed_numbers(column: int, chosen: EdgeColumns, options: EdgeOptions) -> None:
    """An extra column of numbers with no name is a question, unless the options settle it."""
    if chosen.weight is None and options.guesses_weight:
        raise InputError(
            f"Column {column} (counting from 0) holds numbers and has no name. Pass "
            f"weight={column} if they are weights, or weight=None to ignore them, as for "
            "timestamps."
        )


def _position(column: Column, option: str, names: Sequence[str] | None, width: int) -> int:
    if isinstance(column, int):
        if 0 <= column < width:
            return column
        raise InputError(f"{option}={column} is not among its {width} columns, counting from 0.")
    if names is None:
        raise InputError(f"{option}={column!r} needs a header. Give a position, counting from 0.")
    if list(names).count(column) != 1:
        raise InputError(f"{option}={column!r} must name exactly one of the columns {list(names)}.")
    return list(names).index(column)

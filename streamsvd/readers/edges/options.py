"""The options of `read_edgelist`: their checks, and what they mean for repeats."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvd.checks import require_choice
from streamsvd.errors import InputError
from streamsvd.ingest.pipeline import checked_dtype
from streamsvd.ingest.sorting import Merging
from streamsvd.readers.text.dialect import DOUBLE_COLON, checked_separator

Column = str | int

CHOICES: dict[str, tuple[Any, ...]] = {
    "directed": (None, True, False),
    "bipartite": (None, True, False),
    "duplicates": ("auto", "sum", "count", "mean", "max", "last", "error"),
    "symmetrize": ("auto", "sum", "mean", "max"),
    "mixed_ids": (None, True, False),
    "header": ("auto", True, False),
    "decimal": (None, ".", ","),
    "on_bad_lines": ("error", "skip"),
}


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
    mixed_ids: bool | None = None
    sep: str | None = None
    header: bool | str = "auto"
    skip_lines: int = 0
    skip_footer: int | None = None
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
        for name, lines in [
            ("skip_lines", self.skip_lines),
            ("skip_footer", self.skip_footer or 0),
        ]:
            if not (isinstance(lines, int) and lines >= 0):
                raise InputError(f"{name} must be a number of lines, not {lines!r}.")
        if not re.fullmatch(r"auto|None|[!#-/:-@\[-`{-~]*", str(self.comments)):
            raise InputError(f"comments must be punctuation, or None, not {self.comments!r}.")
        if self.dtype is not None:
            object.__setattr__(self, "dtype", checked_dtype(self.dtype).name)
        if self.sep not in (None, DOUBLE_COLON):
            object.__setattr__(self, "sep", checked_separator(self.sep or ""))

    @property
    def comment_marks(self) -> str:
        marks = "#%" if self.comments == "auto" else self.comments or ""
        return marks.replace(self.sep or "\n", "")

    @property
    def states_weight(self) -> bool:
        return self.weight != "auto" or self.duplicates == "count"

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

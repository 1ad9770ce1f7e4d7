"""Rows of a table as the estimators see them: checked, numbered, and with categories encoded."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamsvd.checks import require_choice
from streamsvd.errors import InputError
from streamsvd.kernels.jit import kernel
from streamsvd.kernels.random import random_uniform
from streamsvd.kernels.spans import Array
from streamsvd.operators.table.table import Table, require_columns

Level = str | float
Block = dict[str, Any]
Names = str | int | Iterable[str | int] | None

# Offsets from the seed, which keep the three uses of random numbers independent.
SAMPLE_STREAM, FOLD_STREAM, BOOTSTRAP_STREAM = 0, 1, 2


@dataclass(frozen=True)
class Rows:
    """Some rows: their numbers in the table, and their columns as float64 or Arrow text."""

    index: Array
    columns: Block

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, name: str) -> Any:
        return self.columns[name]

    def take(self, positions: Array | slice) -> "Rows":
        def pick(values: Any) -> Any:
            sliced = isinstance(positions, slice) or isinstance(values, np.ndarray)
            return values[positions] if sliced else values.take(positions)

        return Rows(self.index[positions], {name: pick(self[name]) for name in self.columns})

    def where(self, wanted: Array) -> "Rows":
        return self if wanted.all() else self.take(np.flatnonzero(wanted))

    def tiles(self, height: int) -> Iterator["Rows"]:
        """Runs of rows short enough for their working arrays to stay in cache."""
        for start in range(0, len(self), height):
            yield self.take(slice(start, start + height))

    def uniforms(self, seed: int) -> Array:
        """One number in (0, 1) a row, fixed by the seed and the row's number."""
        return _uniforms_at(seed, self.index)

    def codes(self, name: str, levels: Sequence[Level]) -> Array:
        """Each row's position in `levels`, or -1."""
        values = pa.array(self[name] + 0.0) if isinstance(self[name], np.ndarray) else self[name]
        found = pc.index_in(values, value_set=pa.array(levels, values.type))
        return np.array(found.fill_null(-1), np.intp)

    def factorize(self, name: str) -> tuple[Array, list[Level]]:
        """Codes, and the levels that they stand for. A missing value is the level None."""
        values = self[name]
        if isinstance(values, np.ndarray):
            values = pa.array(values + 0.0, from_pandas=True)  # the sum turns -0 into 0
        encoded = pc.dictionary_encode(values, null_encoding="encode")
        return np.array(encoded.indices, np.intp), encoded.dictionary.to_pylist()

    def grouped(self, names: Sequence[str]) -> Iterator[tuple[tuple[Level, ...], "Rows"]]:
        """The rows of each combination of levels that occurs."""
        if not len(self):
            return
        if not names:
            yield (), self
            return
        codes, levels = self.factorize(names[0])
        for code, positions in positions_by_code(codes):
            for key, rows in self.take(positions).grouped(names[1:]):
                yield (levels[code], *key), rows

    @staticmethod
    def join(parts: "Sequence[Rows]") -> "Rows":
        def joined(pieces: list[Any]) -> Any:
            numeric = isinstance(pieces[0], np.ndarray)
            return np.concatenate(pieces) if numeric else pa.concat_arrays(pieces)

        columns = {name: joined([part[name] for part in parts]) for name in parts[0].columns}
        return Rows(np.concatenate([part.index for part in parts]), columns)

    @staticmethod
    def of(block: Block, start: int) -> "Rows":
        return Rows(np.arange(start, start + len(next(iter(block.values())))), block)


@dataclass(frozen=True)
class Columns:
    """The columns that a fit reads, which of them are categories, and what a gap means."""

    names: tuple[str, ...]
    categories: frozenset[str]
    drop_missing: bool

    @classmethod
    def of(
        cls,
        table: Table,
        roles: dict[str, list[str]],
        *,
        numeric: Iterable[str],
        categorical: Names,
        missing: str,
    ) -> "Columns":
        """Check the columns given for each role. The roles in `numeric` take no categories."""
        require_choice("missing", missing, ("raise", "drop"))
        role_of: dict[str, str] = {}
        for role, names in roles.items():
            require_columns(names, table.columns)
            for name in names:
                if name in role_of:
                    raise InputError(f"Column {name!r} is given as {role_of[name]} and as {role}.")
                role_of[name] = role
        coded = as_names(categorical)
        require_columns(coded, table.columns)
        categories = {name for name in role_of if name in coded or table.kinds[name] == "text"}
        for role in numeric:
            for name in categories.intersection(roles[role]):
                raise InputError(f"Column {name!r} is categorical, but {role} must be numeric.")
        return cls(tuple(role_of), frozenset(categories), missing == "drop")

    @property
    def row_bytes(self) -> int:
        """Working memory for a few copies of a row."""
        return 32 * (len(self.names) + 2)

    def complete_rows(self, block: Block, start: int) -> Rows:
        rows = Rows.of(block, start)
        complete = np.ones(len(rows), bool)
        for name in self.names:
            values = rows[name]
            if isinstance(values, np.ndarray):
                present = np.isfinite(values)
                if not present.all() and (infinite := np.isinf(values)).any():
                    raise InputError(
                        f"Column {name!r} is infinite in row {start + infinite.argmax()} (counted "
                        "from 0). Correct the value, or make it missing and pass missing='drop'."
                    )
            else:
                present = np.asarray(values.is_valid())
            if not (self.drop_missing or present.all()):
                raise InputError(
                    f"Column {name!r} has no value in row {start + present.argmin()} (counted "
                    "from 0). Fill the gaps, or pass missing='drop' to use the complete rows."
                )
            complete &= present
        return rows.where(complete)


@dataclass(frozen=True)
class Folds:
    """Cross-fitting folds: drawn from the seed and the row number, or read from a column."""

    count: int
    seed: int
    column: str | None = None
    levels: tuple[Level, ...] = ()

    def __call__(self, rows: Rows) -> Array:
        if self.column is not None:
            return rows.codes(self.column, self.levels)
        return (rows.uniforms(self.seed + FOLD_STREAM) * self.count).astype(np.intp)


def positions_by_code(codes: Array) -> Iterator[tuple[int, Array]]:
    """Each small non-negative integer that occurs, with its positions in order."""
    counts = np.bincount(codes)
    # NumPy sorts 8- and 16-bit integers by radix.
    order = np.argsort(codes.astype(np.min_scalar_type(len(counts))), kind="stable")
    ends = np.cumsum(counts)
    for code in np.flatnonzero(counts):
        yield int(code), order[ends[code] - counts[code] : ends[code]]


def merged(left: Any, right: Any) -> Any:
    """The sum of nested dicts whose keys may differ."""
    if not isinstance(left, dict):
        return left + right
    return left | {
        key: merged(left[key], part) if key in left else part for key, part in right.items()
    }


def as_names(names: Names) -> list[str]:
    """A table's names are text, also where an array or a frame numbered its columns."""
    if names is None:
        return []
    return [str(names)] if isinstance(names, str | int) else [str(name) for name in names]


def show(level: Level | None) -> str:
    """A level as its user wrote it."""
    return f"{level:.12g}" if isinstance(level, float) else repr(level)


def describe_group(names: Sequence[str], key: Sequence[Level]) -> str:
    return " and ".join(f"{name} = {show(level)}" for name, level in zip(names, key, strict=True))


@kernel
def _uniforms_at(seed: int, index: Array) -> Array:
    out = np.empty(len(index))
    for position in range(len(index)):
        out[position] = random_uniform(seed, index[position])
    return out

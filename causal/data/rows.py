"""Rows of a table as the estimators see them: numbered, with their draws and folds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamsvd import engine
from streamsvd.engine import Array

Level = str | float
# The levels that name a group of rows.
Key = tuple[Level, ...]
Block = dict[str, Any]
Names = str | int | Iterable[str | int] | None

# Offsets from the seed, which keep the three uses of random numbers independent.
SAMPLE_STREAM, FOLD_STREAM, BOOTSTRAP_STREAM = 0, 1, 2
_MOST_DEALT = 1000
#: Cross-fitting cannot adjust for a column whose `Folds.confined_share` is larger.
MOST_CONFINED_SHARE = 0.01


@dataclass(frozen=True)
class Batch:
    """Some rows: their numbers in the table, and their columns as float64 or Arrow text.

    Any sampling `weights` have mean 1 over the table. Any `clusters` are `keys`.
    """

    index: Array
    columns: Block
    weights: Array | None = None
    clusters: Array | None = None

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, name: str) -> Any:
        return self.columns[name]

    def take(self, positions: Array | slice) -> "Batch":
        def pick(values: Any) -> Any:
            if values is None:
                return None
            sliced = isinstance(positions, slice) or isinstance(values, np.ndarray)
            return values[positions] if sliced else values.take(positions)

        columns = {name: pick(self[name]) for name in self.columns}
        return Batch(self.index[positions], columns, pick(self.weights), pick(self.clusters))

    def with_columns(self, columns: Block) -> "Batch":
        return replace(self, columns=self.columns | columns)

    @property
    def weights_or_ones(self) -> Array:
        return np.ones(len(self)) if self.weights is None else self.weights

    def weighted(self, values: Array, power: float = 1.0) -> Array:
        """`values`, whose last axis is the rows, times that power of the weights."""
        return values if self.weights is None else values * self.weights**power

    def where(self, wanted: Array) -> "Batch":
        return self if wanted.all() else self.take(np.flatnonzero(wanted))

    def tiles(self, height: int) -> Iterator["Batch"]:
        """Runs of rows short enough for their working arrays to stay in cache."""
        for start in range(0, len(self), height):
            yield self.take(slice(start, start + height))

    def uniforms(self, seed: int) -> Array:
        """One number in (0, 1) a row, fixed by the seed and the row's number."""
        return _uniforms_at(seed, self.index)

    def cluster_uniforms(self, seed: int) -> Array:
        """As `uniforms`, but the same for all the rows of a cluster."""
        numbers = self.index if self.clusters is None else self.clusters.view(np.int64)
        return _uniforms_at(seed, numbers)

    def keys(self, name: str) -> Array:
        """A hash of each row's value, uniform in (0, 1), which stands for a level of any column."""
        values = self[name]
        if isinstance(values, np.ndarray):
            return _uniforms_at(0, (values + 0.0).view(np.int64))
        if not len(values):
            return np.empty(0)
        _, offsets, text = values.buffers()
        ends = np.frombuffer(offsets, np.int32, len(values) + 1, 4 * values.offset)
        return _uniforms_at(0, _text_hashes(ends, np.frombuffer(text or b"", np.uint8)))

    def thinned(self, seed: int, least: int, rate: float = 0.0, copy: bool = False) -> "Batch":
        """That share of the rows, but of at least `least` if there are that many.

        They are those with the lowest random keys, which no cut into blocks can change.
        """
        keys, least = self.uniforms(seed + SAMPLE_STREAM), min(least, len(self))
        wanted = keys < rate
        if np.count_nonzero(wanted) < least:
            wanted = keys <= np.partition(keys, least - 1)[least - 1]
        return self.take(np.flatnonzero(wanted)) if copy else self.where(wanted)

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

    def grouped(self, names: Sequence[str]) -> Iterator[tuple[Key, "Batch"]]:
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
    def join(parts: "Sequence[Batch]") -> "Batch":
        def joined(pieces: list[Any]) -> Any:
            if pieces[0] is None:
                return None
            numeric = isinstance(pieces[0], np.ndarray)
            return np.concatenate(pieces) if numeric else pa.concat_arrays(pieces)

        columns = {name: joined([part[name] for part in parts]) for name in parts[0].columns}
        weights, clusters = [part.weights for part in parts], [part.clusters for part in parts]
        index = np.concatenate([part.index for part in parts])
        return Batch(index, columns, joined(weights), joined(clusters))

    @staticmethod
    def of(block: Block, start: int) -> "Batch":
        return Batch(np.arange(start, start + len(next(iter(block.values())))), block)


@dataclass(frozen=True)
class Folds:
    """Cross-fitting folds: drawn from the seed and the row or its cluster, or read from a column.

    If there are few clusters, those in `dealt` go to the folds in turn.
    """

    count: int
    seed: int
    column: str | None = None
    levels: tuple[Level, ...] = ()
    dealt: Array | None = None

    def for_sample(self, sample: Batch) -> "Folds":
        """With as many of the sample's clusters in each fold, where chance would not see to it."""
        if sample.clusters is None or self.column is not None:
            return self
        draws = np.unique(sample.cluster_uniforms(self.seed + FOLD_STREAM))
        if len(draws) > _MOST_DEALT:
            return self
        return replace(self, count=min(self.count, len(draws)), dealt=draws)

    def __call__(self, rows: Batch) -> Array:
        if self.column is not None:
            return rows.codes(self.column, self.levels)
        draws = rows.cluster_uniforms(self.seed + FOLD_STREAM)
        if self.dealt is not None:
            return np.asarray(np.searchsorted(self.dealt, draws) % self.count)
        return (draws * self.count).astype(np.intp)

    def confined_share(self, rows: Batch, name: str) -> float:
        """The share of rows whose level of `name` is in one fold, whose models never see it."""
        codes = rows.factorize(name)[0]
        spread = np.bincount(np.unique(codes * self.count + self(rows)) // self.count)
        return float(np.mean(spread[codes] == 1))


def positions_by_code(codes: Array) -> Iterator[tuple[int, Array]]:
    """Each small non-negative integer that occurs, with its positions in order."""
    counts = np.bincount(codes)
    # NumPy sorts 8- and 16-bit integers by radix.
    order = np.argsort(codes.astype(np.min_scalar_type(len(counts))), kind="stable")
    ends = np.cumsum(counts)
    for code in np.flatnonzero(counts):
        yield int(code), order[ends[code] - counts[code] : ends[code]]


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


@engine.kernel
def _uniforms_at(seed: int, index: Array) -> Array:
    out = np.empty(len(index))
    for position in range(len(index)):
        out[position] = engine.random_uniform(seed, index[position])
    return out


@engine.kernel
def _text_hashes(ends: Array, text: Array) -> Array:
    """FNV-1a, with 64 bits."""
    out = np.empty(len(ends) - 1, np.int64)
    for row in range(len(out)):
        state = np.uint64(0xCBF29CE484222325)
        for position in range(ends[row], ends[row + 1]):
            state = (state ^ np.uint64(text[position])) * np.uint64(0x100000001B3)
        out[row] = np.int64(state)
    return out

"""Fixed effects: one or two columns' levels, among rows that are sorted by the first.

The first column's means are taken run by run, for any number of levels. The *held* levels need
coefficients, which `held.py` finds. Those are the second column's levels, and any of the first's
that have too many rows for one run.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, InputError, Panel

from .elimination import Stars
from .links import stars_of
from .rows import Batch
from .sorting import CLUSTERS, ORDER, CellLayout, SortedRows, SortPlan
from .study import Study
from .survey import MOST_LEVELS, Group

Label = TypeVar("Label")

#: The keys of the first and the second absorbed column, as columns of the sorted rows.
LEVELS = ("<first level>", "<second level>")
#: The second column gives the clusters if a variance is this many times larger by it than by the
#: first. Chance alone makes a difference of about a tenth with 500 levels.
CLEARLY_LARGER = 1.2
_MOST_RUN_ROWS, _LEAST_SAMPLED = 10_000, 10
_MOST_PRUNING_PASSES = 10


def large_categories(study: Study, names: Iterable[str], groups: Sequence[Group]) -> list[str]:
    """Those of the `names` that have too many levels for indicators."""
    categories = (name for name in names if name in study.categories)
    large = [name for name in categories if any(name not in group.levels for group in groups)]
    if len(large) > 2:
        raise InputError(
            f"{', '.join(map(repr, sorted(large)))} each have more than {MOST_LEVELS} categories, "
            "and at most two can be fixed effects. Leave one out, or merge its categories."
        )
    return large


@dataclass(frozen=True)
class LevelTile:
    """Rows that hold whole runs. `runs` numbers them from 0, and `inverses` are 1 over their
    weights. `held` has their codes among the held levels, with the sign of those coefficients.
    """

    rows: Batch
    runs: Array
    inverses: Array
    held: list[tuple[Array, float]]

    def demean(self, values: Array) -> None:
        """Take each run's mean out of `values`, of shape (rows, count)."""
        sums = np.zeros((len(self.inverses), values.shape[1]))
        _add_by_code(self.runs, self.rows.weights_or_ones, values, sums)
        _subtract_by_code(self.runs, sums * self.inverses[:, None], values)

    def subtract_held(self, coefficients: Panel | None, values: Array) -> None:
        for codes, sign in self.held:
            assert coefficients is not None
            values -= sign * engine.take_rows(coefficients, codes)

    def add_by_held(self, values: Array, sums: Array) -> None:
        for codes, sign in self.held:
            _add_by_code(codes, sign * self.rows.weights_or_ones, values, sums)

    def stars(self) -> Stars:
        """A run links its held levels. A row of a long level links that with its second."""
        weights = self.rows.weights_or_ones
        if len(self.held) == 1:
            return stars_of(self.runs, self.held[0][0], weights)
        (long, _), (second, _) = self.held
        pairs = np.unique(long.astype(np.int64) << 32 | second, return_inverse=True)[1]
        return stars_of(np.tile(pairs, 2), np.append(long, second), np.tile(2 * weights, 2))


class LevelCensus(NamedTuple):
    """The sorted rows: all, those in use, their runs, the keys of their second column, and
    whatever the caller found in them.
    """

    n_rows: int
    n_used: int
    n_runs: int
    second: Array
    pieces: list[Batch]


@dataclass(frozen=True)
class FixedEffects:
    """The absorbed columns, the keys of the first's `long` levels, and those of the second's.

    A run is left out if it has a single row, or a single value of any column named `varying`.
    So are the held levels that are `barred`, whose keys are listed under their column of `LEVELS`.
    """

    names: tuple[str, ...]
    long: Array
    second: Array
    varying: str | None = None
    barred: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, names: tuple[str, ...], sample: Batch, n_rows: int) -> "FixedEffects":
        """Without the second column's keys, which only a `census` can find."""
        keys, counts = np.unique(sample.keys(names[0]), return_counts=True)
        least = max(_MOST_RUN_ROWS * len(sample) / n_rows, _LEAST_SAMPLED)
        return cls(names, keys[counts >= least], np.empty(0))

    def __str__(self) -> str:
        return " and ".join(map(repr, self.names))

    @property
    def n_held(self) -> int:
        """Without a second column, long levels are all linked to one level that stands for it."""
        return len(self.long) + max(len(self.second), bool(len(self.long)))

    def sort_plan(
        self, study: Study, group: Group, names: Sequence[str], kept: Callable[[Batch], Batch]
    ) -> SortPlan:
        """For the `group`'s rows that are `kept`, with the columns `names` and the keys."""
        has_long = bool(len(self.long))
        keys = [ORDER, *LEVELS[not has_long : len(self.names)]]  # keys in runs are in the order
        key_of = dict(zip(self.names, (LEVELS[0] if has_long else ORDER, LEVELS[1]), strict=False))
        text = [name for name in names if study.table.kinds[name] == "text"]
        layout = CellLayout.of(
            study,
            [*keys, *names],
            {name: sorted(group.levels[name]) for name in text},
            group.narrow,
            key_of.get(study.sampling.cluster or "", CLUSTERS),
        )
        return SortPlan(layout, group.count, lambda rows: self._keyed(kept(rows)))

    def census(
        self, study: Study, pieces_of: Callable[[LevelTile], list[Batch]]
    ) -> tuple["FixedEffects", LevelCensus]:
        """With the second column's keys. One pass over the `study`'s sorted rows."""

        def visit(block: Batch) -> LevelCensus:
            n_used, n_runs, keys, pieces = 0, 0, [np.empty(0)], []
            for tile in self.tiles(block, 50_000, 50_000):
                n_used += len(tile.rows)
                n_runs += int(np.count_nonzero(tile.inverses))
                keys += [tile.rows[LEVELS[1]]] if len(self.names) > 1 else []
                pieces += pieces_of(tile)
            return LevelCensus(len(block), n_used, n_runs, _distinct(*keys), pieces)

        def both(first: LevelCensus, other: LevelCensus) -> LevelCensus:
            n_rows, n_used, n_runs = (a + b for a, b in zip(first[:3], other[:3], strict=True))
            keys = _distinct(first.second, other.second)
            return LevelCensus(n_rows, n_used, n_runs, keys, first.pieces + other.pieces)

        census = study.total("census", visit, both)
        return replace(self, second=census.second), census

    def with_both_sides(self, study: Study, side_of: Callable[[Batch], Array]) -> "FixedEffects":
        """Bar the held levels whose rows are all on side 0, or all on side 1.

        That can leave other levels on one side, so the pass over the sorted rows is repeated.
        """
        effects, columns = self, LEVELS[not len(self.long) : len(self.names)]
        for _ in range(_MOST_PRUNING_PASSES if columns else 0):
            found = study.total("sides", partial(effects._keys_by_side, columns, side_of), _merged)
            lone = {name: np.setxor1d(found[name, 0], found[name, 1]) for name in columns}
            if not any(map(len, lone.values())):
                break
            effects = replace(effects, barred=_merged(lone, effects.barred))
        return effects

    def clustered_by_second(self, study: Study, keys: Array) -> Study:
        """The `study` reads sorted rows. `keys` are the second column's `lowest_keys`."""
        assert isinstance(study.copy, SortedRows)
        copy = replace(study.copy, layout=replace(study.copy.layout, clusters=LEVELS[1]))
        return replace(study.clustered_by(self.names[1], keys), copy=copy)

    def level_counts(self, census: LevelCensus) -> list[int]:
        return [census.n_runs + len(self.long), len(self.second)][: len(self.names)]

    def tiles(self, block: Batch, height: int, most_runs: int) -> Iterator[LevelTile]:
        """Of about that `height`."""
        rows, long = self._in_use(block)
        edges = np.append(np.flatnonzero(np.diff(rows[ORDER], prepend=-1)), len(rows))
        first = 0
        while first < len(edges) - 1:
            last = int(np.searchsorted(edges, edges[first] + height))
            last = min(last, first + most_runs, len(edges) - 1)
            tile = rows.take(slice(edges[first], edges[last]))
            runs = np.repeat(np.arange(last - first), np.diff(edges[first : last + 1]))
            held = [(self._seconds(tile), 1.0)] if len(self.second) else []
            yield LevelTile(tile, runs, 1 / np.bincount(runs, tile.weights), held)
            first = last
        for tile in long.tiles(height):
            # With this sign the normal equations are those of a graph's Laplacian.
            held = [(np.searchsorted(self.long, tile[LEVELS[0]]), -1.0), (self._seconds(tile), 1.0)]
            yield LevelTile(tile, np.zeros(len(tile), np.intp), np.zeros(1), held)

    def linking_tiles(self, block: Batch, height: int) -> Iterator[LevelTile]:
        """Without the runs that stay in one held level, which say nothing of its effect."""
        moves = _varies(block[ORDER], block[LEVELS[1]]) if len(self.names) > 1 else False
        return self.tiles(block.where(moves | self._is_long(block)), height, height)

    def _in_use(self, block: Batch) -> tuple[Batch, Batch]:
        """The rows in runs, and those of long levels."""
        for name, keys in self.barred.items():
            block = block.where(~_are_among(keys, block[name]))
        is_long = self._is_long(block)
        varies = _varies(block[ORDER], block[self.varying] if self.varying else block.index)
        return block.where(varies & ~is_long), block.where(is_long)

    def _keys_by_side(
        self, columns: Sequence[str], side_of: Callable[[Batch], Array], block: Batch
    ) -> dict[tuple[str, int], Array]:
        in_runs, long = self._in_use(block)
        held = {LEVELS[0]: [long], LEVELS[1]: [in_runs, long]}
        return {
            (name, side): _distinct(*(rows[name][side_of(rows) == side] for rows in held[name]))
            for name in columns
            for side in (0, 1)
        }

    def _keyed(self, rows: Batch) -> Batch:
        keys = {key: rows.keys(name) for key, name in zip(LEVELS, self.names, strict=False)}
        rows = rows.with_columns(keys)
        order = np.where(self._is_long(rows), rows.uniforms(0), rows[LEVELS[0]])
        return rows.with_columns({ORDER: order})

    def _is_long(self, rows: Batch) -> Array:
        if not len(self.long):
            return np.zeros(len(rows), bool)
        return _are_among(self.long, rows[LEVELS[0]])

    def _seconds(self, rows: Batch) -> Array:
        if not len(self.second):
            return np.full(len(rows), len(self.long))
        return len(self.long) + _positions(self.second, rows[LEVELS[1]])


def _distinct(*keys: Array) -> Array:
    joined = np.sort(np.concatenate(keys))
    return joined[np.diff(joined, prepend=-1) > 0]


def _merged(first: dict[Label, Array], other: dict[Label, Array]) -> dict[Label, Array]:
    return first | {label: _distinct(first[label], keys) for label, keys in other.items()}


def _are_among(keys: Array, wanted: Array) -> Array:
    """The `keys` are sorted."""
    if not len(keys):
        return np.zeros(len(wanted), bool)
    return np.asarray(keys[np.searchsorted(keys[:-1], wanted)] == wanted)


def _varies(order: Array, values: Any) -> Array:
    """For each row, whether its run has more than one of the `values`, which may be text."""
    starts = np.diff(order, prepend=-1) > 0
    runs = np.cumsum(starts) - 1
    values = np.asarray(values)
    varies = np.zeros(len(order), bool)
    varies[runs[1:][(values[1:] != values[:-1]) & ~starts[1:]]] = True
    return np.asarray(varies[runs])


@engine.kernel
def _positions(keys: Array, wanted: Array) -> Array:
    """As ``searchsorted`` for keys that are there. They are uniform, so a few guesses get near."""
    found, last = np.empty(len(wanted), np.intp), len(keys) - 1
    for row in range(len(wanted)):
        key, at = wanted[row], int(wanted[row] * last)
        for _ in range(3):
            at = min(max(at + int((key - keys[at]) * last), 0), last)
        while at < last and keys[at] < key:
            at += 1
        while at > 0 and keys[at] > key:
            at -= 1
        found[row] = at
    return found


@engine.kernel(fastmath={"contract"})
def _add_by_code(codes: Array, weights: Array, values: Array, sums: Array) -> None:
    for row in range(len(codes)):
        target, source, weight = sums[codes[row]], values[row], weights[row]
        for column in range(len(source)):
            target[column] += weight * source[column]


@engine.kernel
def _subtract_by_code(codes: Array, table: Array, values: Array) -> None:
    for row in range(len(codes)):
        target, source = values[row], table[codes[row]]
        for column in range(len(source)):
            target[column] -= source[column]

"""Fixed effects: taking the means of one or two columns' levels out of other columns.

Rows are sorted by the first column, so its means are taken run by run, for any number of levels.
The coefficients of the *held* levels are in memory, and conjugate gradients find them. Those are
the second column's levels, and any of the first's that have too many rows for one run.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, InputError

from .rows import Batch
from .sorting import ORDER
from .study import Study

#: The keys of the first and the second absorbed column, as columns of the sorted rows.
LEVELS = ("<first level>", "<second level>")
_MOST_RUN_ROWS, _LEAST_SAMPLED = 10_000, 10
_HELD_CELLS = 1 << 20
_MOST_STEPS = 2000
# For the squared residual, against the column's own. Products of columns are then as exact.
_TOLERANCE = 1e-15


@dataclass(frozen=True)
class LevelTile:
    """Rows that hold whole runs. `runs` numbers them from 0, and `inverses` are 1 over their
    weights. `held` has their codes among the held levels, for each column that has some here.
    """

    rows: Batch
    runs: Array
    inverses: Array
    held: list[Array]

    def demean(self, values: Array) -> None:
        """Take each run's mean out of `values`, of shape (rows, count)."""
        sums = np.zeros((len(self.inverses), values.shape[1]))
        _add_by_code(self.runs, self.rows.weights_or_ones, values, sums)
        _subtract_by_code(self.runs, sums * self.inverses[:, None], values)

    def subtract_held(self, coefficients: Array, values: Array) -> None:
        for codes in self.held:
            _subtract_by_code(codes, coefficients, values)

    def add_by_held(self, values: Array, sums: Array) -> None:
        for codes in self.held:
            _add_by_code(codes, self.rows.weights_or_ones, values, sums)


@dataclass(frozen=True)
class FixedEffects:
    """The absorbed columns, the keys of the first's `long` levels, and those of the second's."""

    names: tuple[str, ...]
    long: Array
    second: Array

    @classmethod
    def of(cls, names: tuple[str, ...], sample: Batch, n_rows: int) -> "FixedEffects":
        """Without the second column's keys, which only a pass can find."""
        keys, counts = np.unique(sample.keys(names[0]), return_counts=True)
        least = max(_MOST_RUN_ROWS * len(sample) / n_rows, _LEAST_SAMPLED)
        return cls(names, keys[counts >= least], np.empty(0))

    @property
    def n_held(self) -> int:
        return len(self.long) + len(self.second)

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that `keyed` adds and passes need. Keys in runs are in `ORDER` already."""
        return ORDER, *LEVELS[not len(self.long) : len(self.names)]

    def keyed(self, rows: Batch) -> Batch:
        keys = {key: rows.keys(name) for key, name in zip(LEVELS, self.names, strict=False)}
        rows = rows.with_columns(keys)
        order = np.where(self._is_long(rows), rows.uniforms(0), rows[LEVELS[0]])
        return rows.with_columns({ORDER: order})

    def tiles(self, block: Batch, height: int, most_runs: int) -> Iterator[LevelTile]:
        """Of about that `height`. A row alone in its run tells nothing, and is left out."""
        is_long, order = self._is_long(block), block[ORDER]
        repeats = np.concatenate([[False], order[1:] == order[:-1], [False]])
        rows = block.where((repeats[1:] | repeats[:-1]) & ~is_long)
        edges = np.append(np.flatnonzero(np.diff(rows[ORDER], prepend=-1)), len(rows))
        first = 0
        while first < len(edges) - 1:
            last = int(np.searchsorted(edges, edges[first] + height))
            last = min(last, first + most_runs, len(edges) - 1)
            tile = rows.take(slice(edges[first], edges[last]))
            runs = np.repeat(np.arange(last - first), np.diff(edges[first : last + 1]))
            yield LevelTile(tile, runs, 1 / np.bincount(runs, tile.weights), self._seconds(tile))
            first = last
        for tile in block.where(is_long).tiles(height):
            held = [np.searchsorted(self.long, tile[LEVELS[0]]), *self._seconds(tile)]
            yield LevelTile(tile, np.zeros(len(tile), np.intp), np.zeros(1), held)

    def held_fit(
        self,
        study: Study,
        columns: Callable[[Batch, slice], Array],
        squares: Array,
        weights: Array,
    ) -> tuple[Array, Array]:
        """Regress `columns` on the held levels, within runs. Returns the coefficients, of shape
        (held levels, columns), and the cross-products of the fitted values.

        `squares` are the columns' sums of squares, and `weights` those of the held levels.
        """
        count, step = len(squares), max(_HELD_CELLS // max(self.n_held, 1), 1)
        study.require_room(
            f"Absorbing {self.n_held:,} levels of {self.names[-1]!r} beside {count} columns "
            "(lower `n_intervals` or `nuisance_intervals` to need less)",
            summed=8 * self.n_held * min(step, count),
            held=8 * self.n_held * (2 * count + 6 * min(step, count)),
        )
        totals, coefficients = np.zeros((2, self.n_held, count))
        for start in range(0, count if self.n_held else 0, step):
            span = slice(start, min(start + step, count))
            visit = partial(self._held_sums, span.stop - start, partial(_given, columns, span))
            totals[:, span] = study.total("levels", visit)
            coefficients[:, span] = self._solved(study, totals[:, span], squares[span], weights)
        products = totals.T @ coefficients
        return coefficients, (products + products.T) / 2

    def _solved(self, study: Study, totals: Array, squares: Array, weights: Array) -> Array:
        """Conjugate gradients for each column, with one pass a step."""
        inverses = 1 / np.where(weights > 0, weights, np.inf)[:, None]
        solution, residual = np.zeros(totals.shape), totals.copy()
        direction = inverses * residual
        size = np.vecdot(residual.T, direction.T)
        for _ in range(_MOST_STEPS):
            if not (active := size > _TOLERANCE * squares).any():
                return solution
            negated = np.ascontiguousarray(-direction)
            visit = partial(self._held_sums, len(size), partial(_fitted, negated))
            image = study.total("absorb", visit)
            length = size / np.where(active, np.vecdot(direction.T, image.T), np.inf)
            solution += length * direction
            residual -= length * image
            before, size = size, inverses[:, 0] @ residual**2
            direction = inverses * residual + size / np.where(active, before, np.inf) * direction
        raise InputError(
            f"Too few rows link the levels of {' and '.join(map(repr, self.names))} to tell their "
            f"effects apart in {_MOST_STEPS:,} passes. Absorb one of them, or their combination."
        )

    def _held_sums(
        self, count: int, values_of: Callable[[LevelTile], Array], block: Batch
    ) -> Array:
        sums, height = np.zeros((self.n_held, count)), int(np.clip(200_000 // count, 500, 20_000))
        for tile in self.tiles(block, height, height):
            tile.demean(values := values_of(tile))
            tile.add_by_held(values, sums)
        return sums

    def _is_long(self, rows: Batch) -> Array:
        if not len(self.long):
            return np.zeros(len(rows), bool)
        nearest = np.searchsorted(self.long[:-1], rows[LEVELS[0]])
        return np.asarray(self.long[nearest] == rows[LEVELS[0]])

    def _seconds(self, rows: Batch) -> list[Array]:
        if not len(self.second):
            return []
        return [len(self.long) + np.searchsorted(self.second, rows[LEVELS[1]])]


def _given(columns: Callable[[Batch, slice], Array], span: slice, tile: LevelTile) -> Array:
    return columns(tile.rows, span)


def _fitted(negated: Array, tile: LevelTile) -> Array:
    values = np.zeros((len(tile.rows), negated.shape[1]))
    tile.subtract_held(negated, values)
    return values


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

"""Weighted alternating least squares over all the cells of a matrix of picks.

Row ``i``'s factors minimise

    sum_j c_j (1 + a_i b_j [j is an entry]) (s_ij - x_i' y_j)^2 + penalty_i |x_i|^2

where the strength ``s_ij`` is zero without an entry (after Hu, Koren and Volinsky, 2008). ``a`` and
``b`` are confidences, and ``c`` is the other side's say. The empty cells need only ``Y' C Y``.
Forming each row's normal equations would cost ``rank ** 2 / 2`` for each entry, so rows take steps
of conjugate gradients, all together, at ``2 * rank`` a pass.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import (
    Array,
    Block,
    Entries,
    Fold,
    Journal,
    Output,
    Panel,
    RsRSVD,
    TieWarning,
    simd,
)

from .picks import Picks, Strength

# The float32 numbers in a cache line.
_LANES = 16
# Of conjugate gradients in half a sweep. The other side is about to move, so few will do.
_STEPS = 2
# Entries between the request for a column's factors and their use.
_LOOK_AHEAD = 8
_CONFIDENCE, _PENALTY, _SAY, _COUNT = range(4)
# A busy row's entries each say less, as do a popular column's, and both are penalised more.
_ROW_POWERS, _COLUMN_POWERS = (-0.25, 0.25, -0.5), (-0.25, 0.25, 0.0)


@dataclass(frozen=True)
class Weighting:
    """How the number of its entries sets a row's (or a column's) confidence, penalty and say.

    Each is one of `sizes` times one of the `powers` of ``count + typical``.
    """

    typical: float
    sizes: Sequence[float]
    powers: Sequence[float]

    def __call__(self, counts: Array) -> Array:
        """Rows of (confidence, penalty, say, count)."""
        found = (counts + self.typical)[:, None] ** np.array(self.powers) * self.sizes
        return np.column_stack([found, counts]).astype(np.float32)

    @classmethod
    def of(cls, picks: Picks, means: Sequence[float], powers: Sequence[float]) -> "Weighting":
        """The rows' weighting that has these `means` over the entries."""
        typical = picks.n_entries / engine.reduce_rows("weigh", np.count_nonzero, picks.row_counts)

        def totals(counts: Array) -> Array:
            return np.asarray(counts @ (counts + typical)[:, None] ** np.array(powers))

        found = engine.reduce_rows("weigh", totals, picks.row_counts) / picks.n_entries
        return cls(float(typical), (means / found).tolist(), list(powers))


class Penalties(NamedTuple):
    """What is chosen on held-out entries.

    An entry weighs ``1 + confidence`` empty cells on average. `penalty` is in units of the noise
    in the matrix's singular values, so that about the same number suits data of any size.
    """

    penalty: float
    confidence: float
    strength: Strength


class Factors(NamedTuple):
    """float32 panels, padded with zeros to whole vectors."""

    rows: Panel
    columns: Panel


class Axes(NamedTuple):
    """Of factors with orthogonal columns: their sums of squares, and mean squares by entry."""

    squares: Array
    by_entry: Array


@dataclass(frozen=True)
class Objective:
    """The loss on one matrix."""

    picks: Picks
    strength: Callable[[Array], Array]
    of_rows: Weighting
    of_columns: Weighting

    @classmethod
    def of(cls, picks: Picks, penalties: Penalties) -> "Objective":
        sides = picks.row_counts, picks.col_counts
        lines = (engine.reduce_rows("weigh", np.count_nonzero, counts) for counts in sides)
        noise = math.sqrt(picks.n_entries / math.sqrt(math.prod(map(float, lines))))
        penalty = penalties.penalty * (1 + penalties.confidence) * noise
        of_rows = Weighting.of(picks, (penalties.confidence, penalty, 1), _ROW_POWERS)
        of_columns = Weighting.of(picks.T, (1, penalty, 1), _COLUMN_POWERS)
        return cls(picks, penalties.strength, of_rows, of_columns)

    @property
    def T(self) -> "Objective":
        return Objective(self.picks.T, self.strength, self.of_columns, self.of_rows)

    def swept(
        self, start: Callable[[], Factors], sweeps: int, journal: Journal, label: str
    ) -> Factors:
        """After that many sweeps of six passes, which end with the rows."""

        def sweep(state: tuple[Factors, int]) -> tuple[Factors, int]:
            (X, Y), left = state
            Y, X = self.T.improved(Factors(Y, X))
            return self.improved(Factors(X, Y)), left - 1

        return journal.repeat(label, lambda: (start(), sweeps), sweep, lambda at: not at[1])[0]

    def improved(self, factors: Factors) -> Factors:
        """With better rows, and both sides turned to the columns' axes, the strongest first."""
        gram = _gram(factors.columns, self.picks.col_counts, self.of_columns)
        rotation = np.linalg.eigh(gram)[1][:, ::-1].astype(np.float32)
        X, Y = (engine.lazy(lambda rows: rows @ rotation, side) for side in factors)
        Y = engine.materialise("rotate", Y)
        axes = axes_of(Y, self.picks.col_counts, self.of_columns)
        return Factors(self.solved(X, Y, axes, _STEPS), Y)

    def solved(self, X: Panel, Y: Panel, axes: Axes, steps: int) -> Panel:
        """`X` after some `steps` of conjugate gradients, which take one pass more than that."""
        strength, weighted = self.strength, self.picks.matrix.weighted
        output, lanes = Output(Y.shape[1], np.float32), simd.lanes_of(Y.shape[1])
        weights = engine.map_rows("weigh", self.of_rows, self.picks.row_counts)
        columns = {
            "y": Y,
            "weights": engine.map_rows("weigh", self.of_columns, self.picks.col_counts),
        }

        def visit(entries: Entries, block: Block) -> None:
            own, other, starting = block.row_data, block.column_data, "d" not in block.row_data
            strengths = strength(entries.values) if starting and weighted else None
            sides = own["x" if starting else "d"], own["weights"], other["y"], other["weights"]
            places = entries.rows, entries.columns
            _add_pulls(*places, strengths, np.float32(starting), *sides, block.sums, lanes)

        def start(sums: Array, own: Mapping[str, Array], x: Array, r: Array, d: Array) -> None:
            x[...] = own["x"]
            _start(sums, own["weights"], *axes, x, r, d)

        def step(sums: Array, own: Mapping[str, Array], *outputs: Array) -> None:
            state = [own["x"], own["r"], own["d"]]
            _step(sums, own["weights"], *axes, *state, *outputs, *[None] * (3 - len(outputs)))

        state = [X]
        for left in range(steps, -1, -1):
            rows = dict(zip("xrd", state, strict=False)) | {"weights": weights}
            finish, outputs = start if left == steps else step, [output] * (3 if left else 1)
            fold = Fold("regress", visit, output, rows, columns, finish, outputs)
            state = self.picks.matrix.fold(fold).panels
        return state[0]


def first_factors(picks: Picks, rank: int, seed: int) -> Factors:
    """A randomized SVD of the pattern, with its values shared between the sides. Four passes."""
    A = picks.matrix
    pattern = A.edit(Strength(), dtype=np.float32) if A.weighted else A
    with warnings.catch_warnings(action="ignore", category=TieWarning):
        solver = RsRSVD(power=1, n_sketches=1, width=rank)
        found = engine.svd(pattern, rank, solver=solver, rng=seed)
    weights = (np.eye(rank, padded(rank)) * np.sqrt(found.s)[:, None]).astype(np.float32)
    sides = (engine.cast(side, np.float32) for side in (found.left, found.right))
    return Factors(*(engine.map_rows("start", lambda rows: rows @ weights, side) for side in sides))


def axes_of(Y: Panel, counts: Panel, weighting: Weighting) -> Axes:
    def totals(factors: Array, entries: Array) -> tuple[Array, float]:
        own = weighting(entries)
        weights = np.array([own[:, _SAY], own[:, _SAY] * own[:, _CONFIDENCE] * own[:, _COUNT]])
        return (weights @ factors**2).astype(np.float64), entries.sum()

    (squares, weighted), n_entries = engine.reduce_rows("axes", totals, Y, counts)
    return Axes(squares.astype(np.float32), (weighted / n_entries).astype(np.float32))


def padded(rank: int) -> int:
    return rank + -rank % _LANES


def _gram(Y: Panel, counts: Panel, weighting: Weighting) -> Array:
    def products(factors: Array, entries: Array) -> Array:
        weighted = factors * np.sqrt(weighting(entries)[:, _SAY, None])
        return np.asarray(weighted.T @ weighted, np.float64)

    return np.asarray(engine.reduce_rows("axes", products, Y, counts))


@engine.kernel
def _add_pulls(
    rows: Array,
    columns: Array,
    strengths: Array | None,
    level: np.float32,
    X: Array,
    row_weights: Array,
    Y: Array,
    col_weights: Array,
    sums: Array,
    lanes: simd.Lanes,
) -> None:
    """Add ``c (s + a b (s - x' y)) y`` for each entry. Without `strengths`, ``s`` is `level`."""
    width, last, entry = len(lanes), len(rows) - 1, 0
    while entry <= last:
        # A row's factors and sums stay in registers for as long as its entries follow each other.
        row = simd.element(rows, entry)
        x, total = simd.load(X, row * width, lanes), simd.load(sums, row * width, lanes)
        confidence = simd.element(row_weights, 4 * row)
        while entry <= last and simd.element(rows, entry) == row:
            later = simd.element(columns, min(entry + _LOOK_AHEAD, last)) * width
            for lane in range(0, width, _LANES):
                simd.prefetch(Y, later + lane)
            column = simd.element(columns, entry)
            strength = level if strengths is None else simd.element(strengths, entry)
            weight = confidence * simd.element(col_weights, 4 * column)
            y = simd.load(Y, column * width, lanes)
            pull = strength + weight * (strength - simd.dot(x, y))
            total = simd.add_scaled(total, pull * simd.element(col_weights, 4 * column + _SAY), y)
            entry += 1
        simd.store(sums, row * width, total)


@engine.kernel(fastmath=True)
def _start(
    sums: Array, weights: Array, squares: Array, by_entry: Array, x: Array, r: Array, d: Array
) -> None:
    """The residual and the first direction. The diagonal of a typical row preconditions."""
    for row in range(len(sums)):
        penalty, mass = weights[row, _PENALTY], weights[row, _CONFIDENCE] * weights[row, _COUNT]
        for a in range(sums.shape[1]):
            r[row, a] = sums[row, a] - (squares[a] + penalty) * x[row, a]
            d[row, a] = r[row, a] / (squares[a] + penalty + mass * by_entry[a])


@engine.kernel(fastmath=True)
def _step(
    sums: Array,
    weights: Array,
    squares: Array,
    by_entry: Array,
    x: Array,
    r: Array,
    d: Array,
    new_x: Array,
    new_r: Array | None,
    new_d: Array | None,
) -> None:
    """One step along `d`, where `sums` is the entries' part of ``-H d``."""
    width, tiny = sums.shape[1], np.float32(1e-30)
    for row in range(len(sums)):
        penalty, mass = weights[row, _PENALTY], weights[row, _CONFIDENCE] * weights[row, _COUNT]
        slope = curvature = turn = np.float32(0)
        for a in range(width):
            sums[row, a] = (squares[a] + penalty) * d[row, a] - sums[row, a]
            slope += r[row, a] * d[row, a]
            curvature += sums[row, a] * d[row, a]
        length = slope / max(curvature, tiny)
        for a in range(width):
            new_x[row, a] = x[row, a] + length * d[row, a]
        if new_r is not None and new_d is not None:
            for a in range(width):
                new_r[row, a] = r[row, a] - length * sums[row, a]
                new_d[row, a] = new_r[row, a] / (squares[a] + penalty + mass * by_entry[a])
                turn += new_d[row, a] * sums[row, a]
            turn /= max(curvature, tiny)
            for a in range(width):
                new_d[row, a] -= turn * d[row, a]

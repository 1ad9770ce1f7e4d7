"""Each row's terms under any law of the intermediate, by a grid on the two normal scores.

The copula is then one matrix for all rows, and a row enters only through its quantiles.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array

from .flexible import FlexibleModels
from .law import Intermediates, Law
from .nuisances import Tile
from .windows import StratumWindows, conditional_masses

_REACH = 5.0


@dataclass(frozen=True)
class ScoreGrid:
    """The `windows` on `size` equally spaced normal scores an arm."""

    windows: StratumWindows
    size: int

    @cached_property
    def scores(self) -> Array:
        return np.linspace(-_REACH, _REACH, self.size)

    @cached_property
    def joint(self) -> Array:
        """The chance of each pair of scores."""
        chances = np.exp(-(self.scores**2) / 2)
        joint = (chances / chances.sum())[:, None] * self.given(self.scores)
        return np.asarray((joint + joint.T) / 2)

    @cached_property
    def values(self) -> list[tuple[Array, Array]]:
        """For each arm: the strata's distinct values, and each stratum's position among them."""
        return [np.unique(column, return_inverse=True) for column in self.windows.strata.T]

    @property
    def height(self) -> int:
        """Rows at a time."""
        count = sum(len(distinct) for distinct, _ in self.values)
        return max(250_000 // (count * self.size + 2 * len(self.windows.strata)), 16)

    def given(self, scores: Array) -> Array:
        """The chances of the other arm's scores: shape (rows, size)."""
        return conditional_masses(self.windows.copula, np.clip(scores, -7, 7), self.scores)

    def kernel(self, arm: int, points: Array) -> Array:
        """Shape (the arm's distinct values, *points.shape)."""
        width = self.windows.bandwidth
        found: Array = np.subtract.outer(self.values[arm][0] / width, points / width)
        np.square(found, out=found)
        np.minimum(found, 400, out=found)  # an exponential that underflows is slow
        found *= -0.5
        found -= np.log(np.sqrt(2 * np.pi) * width)
        return np.asarray(np.exp(found, out=found))


class Margin(NamedTuple):
    """One arm, for all rows: `points` and `outcomes` on the grid, shape (rows, size); their
    `kernel`; the same summed over the copula; and each row's `score`, were it in this arm.
    """

    points: Array
    outcomes: Array
    kernel: Array
    carried: Array
    score: Array


@dataclass(frozen=True)
class GridTerms:
    """The terms of a tile's rows, of shape (strata, rows), times any sampling weights.

    `seen` and `margins` are by arm.
    """

    grid: ScoreGrid
    models: FlexibleModels
    tile: Tile
    seen: tuple[Intermediates, ...]
    share: Array
    residual: Array
    margins: tuple[Margin, ...] = ()

    @classmethod
    def of(cls, grid: ScoreGrid, models: FlexibleModels, tile: Tile) -> "GridTerms":
        seen = tuple(arm.observed(tile) for arm in models.arms)
        own = [models.outcome_at(z, tile, seen[z], tile.intermediate[:, None]) for z in range(2)]
        residual = tile.outcome - np.where(tile.arm, own[1][:, 0], own[0][:, 0])
        terms = cls(grid, models, tile, seen, models.treated_share(tile), residual)
        margins = (terms._margin(z, arm.law, 0, 0) for z, arm in enumerate(models.arms))
        return replace(terms, margins=tuple(margins))

    def under(self, arm: int, law: Law, mean: float = 0, log_sd: float = 0) -> "GridTerms":
        """With another law in that arm, whose means and log sds are moved by that much."""
        margin = self._margin(arm, law, mean, log_sd)
        return replace(
            self, margins=(self.margins[0], margin) if arm else (margin, self.margins[1])
        )

    def integral(self, arm: int, function: Array | float) -> Array:
        """Over each window, of a function of the arm's intermediate that is given on the grid."""
        own, other = self.grid.values[arm][1], self.grid.values[1 - arm][1]
        values = np.ascontiguousarray(np.broadcast_to(function, self.margins[arm].points.shape))
        found = _paired(self.margins[arm].kernel, own, self.margins[1 - arm].carried, other, values)
        return self.tile.rows.weighted(found)

    @cached_property
    def density(self) -> Array:
        return self.integral(0, 1.0)

    @cached_property
    def weight(self) -> Array:
        """Signed, and over the chance of the row's arm."""
        tile, grid = self.tile, self.grid
        given = grid.given(np.where(tile.arm, self.margins[1].score, self.margins[0].score))
        by_arm = [
            grid.kernel(z, tile.intermediate)[grid.values[z][1]]
            * np.einsum("vrl,rl->vr", self.margins[1 - z].kernel, given)[grid.values[1 - z][1]]
            for z in range(2)
        ]
        own = np.where(tile.arm, by_arm[1], by_arm[0])
        return tile.rows.weighted(own / (self.share + tile.arm - 1))

    @cached_property
    def numerator(self) -> Array:
        control, treated = (self.integral(z, self.margins[z].outcomes) for z in range(2))
        return np.asarray(treated - control + self.weight * self.residual)

    def _margin(self, arm: int, law: Law, mean: float, log_sd: float) -> Margin:
        seen = self.seen[arm]
        means, log_sds = law.placed(seen)
        placed = means + mean, log_sds + log_sd
        points = law.quantiles(self.grid.scores, *placed)
        kernel = self.grid.kernel(arm, points)
        carried = (kernel.reshape(-1, self.grid.size) @ self.grid.joint).reshape(kernel.shape)
        outcomes = self.models.outcome_at(arm, self.tile, seen, points)
        return Margin(points, outcomes, kernel, carried, law.normal_scores(seen.values, *placed)[0])


@engine.kernel(fastmath={"contract", "reassoc"})
def _paired(left: Array, lefts: Array, right: Array, rights: Array, values: Array) -> Array:
    out = np.empty((len(lefts), len(values)))
    for row in range(len(values)):
        for stratum in range(len(lefts)):
            first, second, total = left[lefts[stratum], row], right[rights[stratum], row], 0.0
            for node in range(len(first)):
                total += first[node] * second[node] * values[row, node]
            out[stratum, row] = total
    return out

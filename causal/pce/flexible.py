"""Loc.PCE's flexible nuisance models, in standardised units.

The parameters are laid out as (alpha, the control arm's law and outcome, the treated arm's).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from streamsvd.engine import Array

from ..data.features import block_diagonal, pseudo_inverse, weighted_gram
from ..splines.bases import Axis, Sieve
from ..splines.learned import LearnedColumns
from .law import Intermediates, Law
from .nuisances import ArmModels, Tile


@dataclass(frozen=True)
class Regressors:
    """The `linear` rows of a tile's design, and then any further columns.

    Those are `weights` times the functions of a `sieve` stacked under the design.
    """

    linear: Array | slice
    sieve: Sieve | None = None
    learned: LearnedColumns | None = None
    weights: Array | None = None

    @property
    def n_further(self) -> int:
        return 0 if self.weights is None else len(self.weights)

    def __call__(self, tile: Tile) -> Array:
        if self.sieve is None or self.learned is None or self.weights is None:
            return tile.design[self.linear]
        by_design, by_sieve = np.hsplit(self.weights, [len(tile.design)])
        further = self.sieve(self.learned(tile.rows)).times(by_sieve.T).T + by_design @ tile.design
        return np.vstack([tile.design[self.linear], further])


@dataclass(frozen=True)
class Curve:
    """The outcome's functions of the intermediate, besides a line: its transform under a `law`,
    and splines. They are constant beyond `limits`.
    """

    limits: tuple[float, float]
    law: Law | None = None
    axis: Axis | None = None

    @property
    def size(self) -> int:
        return (self.law is not None) + (self.axis.size - 2 if self.axis else 0)

    def __call__(self, values: Array) -> Array:
        """Shape (size, *values.shape)."""
        flat, parts = np.clip(values, *self.limits).ravel(), [np.empty((0, values.size))]
        if self.law is not None:
            parts.append(self.law.transformed(flat)[0][None])
        if self.axis is not None:
            parts.append(self.axis.at(flat).dense().T[2:])
        return np.vstack(parts).reshape(self.size, *values.shape)


@dataclass(frozen=True)
class FlexibleArm:
    """One arm's law and outcome. The outcome is linear in `regressors`, the intermediate times
    those of them in `slopes`, and the `curve`, with coefficients `gamma`.
    """

    regressors: Regressors
    spread: Regressors
    law: Law
    slopes: Array
    curve: Curve
    gamma: Array

    def observed(self, tile: Tile) -> Intermediates:
        return Intermediates(
            tile.rows.index,
            tile.intermediate,
            self.regressors(tile),
            self.spread(tile),
            tile.rows.weights,
        )

    def outcome_columns(self, seen: Intermediates) -> Array:
        columns = seen.mean_columns
        return np.vstack([columns, columns[self.slopes] * seen.values, self.curve(seen.values)])

    def outcome_at(self, columns: Array, points: Array) -> Array:
        """For `points` of shape (rows, count)."""
        level, slope, curve = np.split(self.gamma, np.cumsum([len(columns), len(self.slopes)]))
        line = (level @ columns)[:, None] + (slope @ columns[self.slopes])[:, None] * points
        return np.asarray(line + np.tensordot(curve, self.curve(points), 1) if len(curve) else line)

    @property
    def is_linear(self) -> bool:
        shaped = self.law.n_shapes or self.law.is_transformed or len(self.law.delta) > 1
        return not (shaped or self.regressors.n_further or self.curve.size or len(self.slopes) > 1)


@dataclass(frozen=True)
class FlexibleModels:
    """`given` has the layout, and the learners or known propensities that replace a model here."""

    given: ArmModels
    regressors: Regressors
    alpha: Array
    arms: tuple[FlexibleArm, ...]

    @property
    def is_linear(self) -> bool:
        return not self.regressors.n_further and all(arm.is_linear for arm in self.arms)

    @property
    def sizes(self) -> list[int]:
        """Of the blocks of parameters."""
        sizes = [len(self.alpha)]
        for arm in self.arms:
            sizes += [arm.law.size, len(arm.gamma)]
        return sizes

    def treated_share(self, tile: Tile) -> Array:
        if self.given.propensity is not None:
            return self.given.treated_share(tile)
        return np.asarray(expit(np.clip(self.alpha @ self.regressors(tile), -30, 30)))

    def outcome_at(self, arm: int, tile: Tile, seen: Intermediates, points: Array) -> Array:
        if self.given.outcome is not None:
            return np.asarray(self.given.learned_outcome(arm, tile, points[None])[0])
        return self.arms[arm].outcome_at(seen.mean_columns, points)

    def scores(self, tile: Tile) -> tuple[Array, tuple[Array, ...]]:
        """Shape (parameters, rows), and each block's information, with any weights."""
        scores, information = zip(*self._score_blocks(tile), strict=True)
        return tile.rows.weighted(np.vstack(scores)), information

    def inverse(self, information: tuple[Array, ...]) -> Array:
        """H^-1. A model that is not ours to fit has zeros."""
        ours = [self.given.propensity is None, *2 * [True, self.given.outcome is None]]
        information = tuple(block.copy() for block in information)
        for arm, block in zip(self.arms, information[1::2], strict=True):
            # A log slope that no row informs must not take an endless step.
            shapes = np.arange(len(block) - arm.law.n_shapes, len(block))
            block[shapes, shapes] += 1
        return block_diagonal(
            [pseudo_inverse(h) * o for h, o in zip(information, ours, strict=True)]
        )

    def moved(self, step: Array) -> "FlexibleModels":
        alpha, *parts = np.split(step, np.cumsum(self.sizes)[:-1])
        arms = tuple(
            replace(arm, law=arm.law.moved(law), gamma=arm.gamma + gamma)
            for arm, law, gamma in zip(self.arms, parts[::2], parts[1::2], strict=True)
        )
        return replace(self, alpha=self.alpha + alpha, arms=arms)

    def _score_blocks(self, tile: Tile) -> Iterator[tuple[Array, Array]]:
        columns, share = self.regressors(tile), self.treated_share(tile)
        information = weighted_gram(columns, tile.rows.weighted(share * (1 - share)))
        yield columns * (tile.arm - share), information
        for position, arm in enumerate(self.arms):
            own = tile.arm == position
            seen = arm.observed(tile).where(own)
            columns = arm.outcome_columns(seen)
            of_law = arm.law.scores(seen), arm.law.information(seen)
            errors = tile.outcome[own] - arm.gamma @ columns
            of_outcome = columns * errors, seen.weighted(columns) @ columns.T
            for part, information in (of_law, of_outcome):
                scores = np.zeros((len(part), len(own)))
                scores[:, own] = part
                yield scores, information

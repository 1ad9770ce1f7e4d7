"""Loc.PCE's three nuisance models, in standardised units.

The parameters are always laid out by arm: theta = (alpha, beta_0, beta_1, log s_0, log s_1,
gamma_0, gamma_1). The thesis's pooled models are a linear restriction of that layout.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from streamsvd.engine import Array, InputError

from ..data.features import Feature, Standardized, block_diagonal, describe, encode, pseudo_inverse
from ..data.learners import CrossFitted
from ..data.rows import Batch, Folds, Level
from ..splines.room import require_room
from .windows import StratumWindows

# A learner's probabilities are kept this far from 0 and 1.
LEARNED_CLIP = 0.01
_TILE_ROWS = 4096


@dataclass(frozen=True)
class Tile:
    """Rows ready for the kernels. `design` is (1, covariates), of shape (width, rows)."""

    rows: Batch
    design: Array
    intermediate: Array
    outcome: Array
    arm: Array


@dataclass(frozen=True)
class ArmDesign:
    """How rows become tiles. The last two features are the intermediate and the outcome."""

    standardized: Standardized
    treatment: str
    arms: tuple[Level, Level]

    @property
    def covariates(self) -> list[Feature]:
        return self.standardized.features[:-2]

    @property
    def intermediate(self) -> str:
        return self.standardized.features[-2][0]

    @property
    def outcome(self) -> str:
        return self.standardized.features[-1][0]

    @property
    def width(self) -> int:
        return 1 + len(self.covariates)

    def __call__(self, rows: Batch) -> Tile:
        matrix = self.standardized(rows)
        return Tile(
            rows, matrix[:-2], matrix[-2], matrix[-1], rows.codes(self.treatment, self.arms)
        )

    def gathered(self, samples: Sequence[Batch], columns: Callable[[Tile], Array]) -> Array:
        """The `columns` of all the samples' rows, if there is room to fit a model to them."""
        width, n_rows = len(columns(self(samples[0].take(slice(1))))), sum(map(len, samples))
        working = 160 * n_rows + 48 * width * _TILE_ROWS + 100 * width**2
        require_room(8 * width * n_rows + working, n_rows)
        out, end = np.empty((width, n_rows)), 0
        for rows in (rows for sample in samples for rows in sample.tiles(_TILE_ROWS)):
            out[:, end : (end := end + len(rows))] = columns(self(rows))
        return out

    def arm_name(self, arm: int) -> str:
        return describe((self.treatment, self.arms[arm]))

    def separation(self, alpha: Array) -> InputError:
        sizes = np.abs(alpha[1:])
        culprits = [self.covariates[j] for j in np.argsort(-sizes) if sizes[j] > sizes.max() / 4]
        return InputError(
            f"The covariates separate the arms of {self.treatment!r}, chiefly through "
            f"{', '.join(map(describe, culprits[:5]))}: some rows had no chance of the other arm. "
            "Keep only the rows where the arms overlap, or leave those covariates out."
        )


@dataclass(frozen=True)
class ArmModels:
    """Fitted models. `beta` has shape (2, width), and `gamma` adds a column for the intermediate.

    `propensity` (a learner, a column's name or a number) and `outcome` (a learner for each arm)
    replace the logistic and the linear model where they are not None.
    """

    layout: ArmDesign
    pooled: bool
    folds: Folds
    alpha: Array
    beta: Array
    sds: Array
    gamma: Array
    propensity: CrossFitted | str | float | None = None
    outcome: tuple[CrossFitted, CrossFitted] | None = None

    def refitted(self, grams: Array) -> "ArmModels":
        """With the least-squares models of `grams`: each arm's Gram matrix of all features."""
        width = self.layout.width
        beta, gamma = (self._regress(grams, size) for size in (width, width + 1))
        contrast = np.column_stack([-beta, np.ones(2)])
        squares = np.einsum("zi,zij,zj->z", contrast, grams[:, :-1, :-1], contrast)
        counts = grams[:, 0, 0]
        variances = np.full(2, squares.sum() / counts.sum()) if self.pooled else squares / counts
        return replace(self, beta=beta, gamma=gamma, sds=np.sqrt(np.maximum(variances, 0)))

    def inverse_information(self, grams: Array, logistic: Array) -> Array:
        """H^-1, which is block diagonal along theta. A model that is not ours to fit has zeros."""
        width, counts = self.layout.width, grams[:, 0, 0]
        spread = np.full((2, 2), 0.5 / counts.sum()) if self.pooled else np.diag(0.5 / counts)
        blocks = [
            pseudo_inverse(logistic) * (self.propensity is None),
            self._inverse(grams, width),
            spread,
            self._inverse(grams, width + 1) * (self.outcome is None),
        ]
        return block_diagonal(blocks)

    def treated_share(self, tile: Tile) -> Array:
        given = self.propensity
        if given is None:
            return np.asarray(expit(self.alpha @ tile.design))
        if isinstance(given, CrossFitted):
            found = given(tile.rows, self.folds(tile.rows))[:, 0]
            return np.asarray(np.clip(found, LEARNED_CLIP, 1 - LEARNED_CLIP))
        return tile.rows[given] if isinstance(given, str) else np.full(len(tile.arm), given)

    def outcome_lines(self, tile: Tile, windows: StratumWindows) -> tuple[Array, Array]:
        """Residuals, and each arm's outcome as a line in m: (strata or 1, rows, 2, 2).

        A learner's line is its least-squares line over the window, so its height at the window's
        centre is the learner's exact average there.
        """
        own = (np.arange(len(tile.arm)), tile.arm)
        if self.outcome is None:
            lines = np.empty((1, len(tile.arm), 2, 2))
            lines[..., 0], lines[..., 1] = (self.gamma[:, :-1] @ tile.design).T, self.gamma[:, -1]
            fitted = lines[0, :, :, 0][own] + self.gamma[tile.arm, -1] * tile.intermediate
            return tile.outcome - fitted, lines
        points, masses = windows.nodes(
            self.beta @ tile.design, self.sds, tile.arm, tile.intermediate
        )
        lines, fitted = np.empty((*points.shape[1:3], 2, 2)), np.empty((len(tile.arm), 2))
        for arm in range(2):
            fitted[:, arm] = self.learned_outcome(arm, tile, tile.intermediate[None, :, None])[
                0, :, 0
            ]
            values = self.learned_outcome(arm, tile, points[arm])
            centre = (masses[arm] * points[arm]).sum(axis=-1)
            offsets = points[arm] - centre[..., None]
            leverage = masses[arm] * offsets
            slope = (leverage * values).sum(-1) / ((leverage * offsets).sum(-1) + 1e-300)
            lines[:, :, arm, 0] = (masses[arm] * values).sum(axis=-1) - slope * centre
            lines[:, :, arm, 1] = slope
        return tile.outcome - fitted[own], lines

    def learned_outcome(self, arm: int, tile: Tile, points: Array) -> Array:
        """The learner's outcome at `points` of shape (strata, rows, nodes)."""
        assert self.outcome is not None
        centre, scale = self.layout.standardized.centre, self.layout.standardized.scale
        inputs = np.empty((*points.shape, self.layout.width))
        inputs[..., :-1] = encode(tile.rows, self.layout.covariates).T[:, None]
        inputs[..., -1] = centre[-2] + scale[-2] * points
        folds = np.broadcast_to(self.folds(tile.rows)[:, None], points.shape).ravel()
        found = self.outcome[arm].at(inputs.reshape(points.size, -1), folds)
        return np.asarray((found.reshape(points.shape) - centre[-1]) / scale[-1])

    def _regress(self, grams: Array, size: int) -> Array:
        """Each arm's coefficients for variable number `size` on those before it."""
        return (self._inverse(grams, size) @ grams[:, :size, size].ravel()).reshape(2, size)

    def _inverse(self, grams: Array, size: int) -> Array:
        gram = block_diagonal(list(grams[:, :size, :size]))
        if not self.pooled:
            return pseudo_inverse(gram)
        # The arms share every coefficient but the intercept.
        tie = np.column_stack([np.tile(np.eye(size), (2, 1)), np.arange(2 * size) == size])
        return np.asarray(tie @ pseudo_inverse(tie.T @ gram @ tie) @ tie.T)

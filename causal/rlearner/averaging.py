"""The population's curve, where the effect varies with covariates that are not modifiers.

The R-loss weights a unit by how its dose varies. Units with the same law of the dose get the same
weights, so it is enough to let the effect vary with that law: with the predicted dose, its
predicted spread, and the chances of its common values. These are the hidden modifiers. Centred,
and times the residual of a shape of the dose, each is one more regressor in the loss. What is
left to the curve is then its average over the rows.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import ndtri

from streamsvd.engine import Array

from ..data.clusters import Clusters, spread_of_sums
from ..data.features import pseudo_inverse
from ..data.rows import Batch
from ..splines.bases import Axis
from ..splines.learned import Index
from .steps import DoseSteps

# Of the dose and of its spread; None where the prediction is constant.
Lines = tuple[Index | None, Index | None]

_SHARES = np.linspace(0.01, 0.99, 25)
_MOST_LEVELS = 12
_MOST_TERMS = 12
# The chi-squared statistic that admits a term. The first kind is the usual form of the fault, and
# a miss costs more than a false alarm, which only widens intervals.
_LIKELY, _FOLLOWING, _UNLIKELY = 4.0, 4.0, 9.0


@dataclass(frozen=True)
class HiddenModifiers:
    """Predictions of the dose's functions, times `directions`, are what the modifiers are made of.
    Linear predictions of the dose and of its spread, the `lines`, are modifiers too: they have
    less noise, which would weaken the correction.

    `shapes` are the functions of the dose that they multiply, written in its fine basis, and each
    of the `terms` is a modifier and a shape. `pilot` times the residuals is roughly the error,
    whose size in each row keeps uneven noise from passing for a pattern. `selected` sets the rest.
    Rows with weights or clusters have their noise added up over the groups of `clusters`.
    An effect is `known_to_vary` if predicted gains have been taken out of the outcome.
    """

    dose: Axis
    lines: Lines
    shapes: Array
    directions: Array
    quantiles: Array
    spread: tuple[float, float] | None
    terms: Array
    pilot: Array
    clusters: Clusters | None = None
    known_to_vary: bool = False
    centre: Any = 0.0
    loadings: Any = None
    gram: Any = None
    covariance_of_mean: Any = None

    @classmethod
    def of(
        cls,
        dose: Axis,
        steps: DoseSteps | None,
        lines: Lines,
        probe: Batch,
        residuals: Array,
        means: Array,
    ) -> "HiddenModifiers":
        """From some rows, their residuals, and the means of their functions of the dose."""
        basis, shapes, spread = dose(probe).dense()[:, 1:], _shapes(dose, steps, probe), None
        curve = shapes @ np.linalg.lstsq(residuals[:, 1:] @ shapes, residuals[:, 0])[0]
        if dose.degree == 0:
            centred = means - means.mean(axis=0)
            directions = np.linalg.eigh(centred.T @ centred)[1][:, :-4:-1]
        else:
            directions = shapes[:, : 2 + len(dose.atoms)]
            if directions.shape[1] > 1:  # the square, less what the mean alone gives it
                mean, square = (basis @ directions[:, :2]).T
                curvature, slope, _ = np.linalg.lstsq(np.vander(mean, 3), square)[0]
                spread = float(curvature), float(slope)
        found = cls(
            dose, lines, shapes, directions, np.empty(0), spread, np.empty(0), np.r_[1, -curve]
        )
        scores = found._scores(means)
        found = replace(found, quantiles=np.quantile(scores, _SHARES, axis=1).T)
        count = len(found._modifiers(probe, means))
        terms = np.array([(j, k) for j in range(count) for k in range(shapes.shape[1])])
        return replace(
            found, terms=terms[(terms[:, 0] < 5) | (terms[:, 1] < 2) | (dose.degree == 0)]
        )

    def of_lines_alone(self) -> "HiddenModifiers":
        """For rows that are barred from treatment, whose predicted dose says nothing of gains."""
        return replace(self, terms=self.terms[self.terms[:, 0] < len(self.lines)])

    def sums(self, rows: Batch, residuals: Array, means: Array) -> dict[str, Array]:
        """Cross-products of the residuals with the terms, and of the modifiers with 1."""
        modifiers, columns = self._columns(rows, residuals, means)
        columns = np.vstack([residuals.T, columns])
        modifiers = np.vstack([modifiers, np.ones(len(means))])
        sums = {"loss": _gram(rows, columns), "modifiers": _gram(rows, modifiers)}
        columns *= residuals @ self.pilot
        if self.clusters is None:
            return sums | {"noise": columns @ columns.T}
        return sums | {
            "group_scores": self.clusters.sums(rows, rows.weighted(columns)),
            "group_modifiers": self.clusters.sums(rows, rows.weighted(modifiers)),
        }

    def noise(self, sums: dict[str, Array]) -> Array:
        """The covariance of the sums of the pilot's error times the residuals and the terms."""
        if self.clusters is None:
            return sums["noise"]
        return spread_of_sums(sums["group_scores"], sums["group_modifiers"][:, -1])

    def selected(
        self, sums: dict[str, Array], curve: Array, n_rows: int
    ) -> "HiddenModifiers | None":
        """With the terms that add to the `curve`, a basis within the fine one; None if none do."""
        size, count = self.dose.size, sums["modifiers"][-1, -1]
        means = sums["modifiers"][-1, :-1] / count
        centring = np.eye(len(sums["loss"]))
        centring[1:size, size:] = -self.shapes[:, self.terms[:, 1]] * means[self.terms[:, 0]]
        gram, noise = (centring.T @ part @ centring for part in (sums["loss"], self.noise(sums)))
        chosen = self._forward(
            gram * (n_rows / count), noise * (n_rows / count) ** 2, curve, n_rows
        )
        if not chosen:
            return None
        slots = size + np.array(chosen)
        loadings = pseudo_inverse(gram[np.ix_(slots, slots)]) @ gram[slots, :size]
        left = np.roll(gram[:size, :size] - gram[:size, slots] @ loadings, -1, axis=(0, 1))
        covariance = sums["modifiers"][:-1, :-1] / count - np.outer(means, means)
        if self.clusters is not None:
            by_group = sums["group_modifiers"]
            covariance = spread_of_sums(by_group[:, :-1], by_group[:, -1]) / count
        return replace(
            self,
            terms=self.terms[chosen],
            centre=means[:, None],
            loadings=loadings,
            gram=left,
            covariance_of_mean=covariance / count,
        )

    def adjusted(self, rows: Batch, residuals: Array, means: Array) -> Array:
        """The residuals, less their regression on the terms."""
        return np.asarray(residuals - self._columns(rows, residuals, means)[1].T @ self.loadings)

    def sampling_covariance(self, curve: Array, coefficients: Array) -> Array:
        """What the coefficients of the `curve` owe to the rows being a sample of the population."""
        slopes = self.loadings[:, 0] - self.loadings[:, 1:] @ (curve @ coefficients)
        modifier, shape = self.terms.T
        moves = np.linalg.lstsq(curve, self.shapes[:, shape] * slopes)[0]
        return np.asarray(moves @ self.covariance_of_mean[np.ix_(modifier, modifier)] @ moves.T)

    def _scores(self, means: Array) -> Array:
        scores = self.directions.T @ means.T
        if self.spread is not None:
            scores[1] -= (self.spread[0] * scores[0] + self.spread[1]) * scores[0]
        return np.asarray(scores.round(6))  # rows that are alike must tie

    def _modifiers(self, rows: Batch, means: Array) -> Array:
        """The lines, the first score, three polynomials of its normal score, two of the others'."""
        scores = self._scores(means)
        first, *others = (
            np.interp(score, quantiles, ndtri(_SHARES))
            for score, quantiles in zip(scores, self.quantiles, strict=True)
        )
        low, middle, high = self.quantiles[0, [0, len(_SHARES) // 2, -1]]
        mean = 4 * (scores[0] - middle) / max(high - low, 1e-2)
        lines = (line(rows) if line else np.zeros(len(rows)) for line in self.lines)
        powers = [first, first**2, first**2 * first - 3 * first]
        return np.array([*lines, mean, *powers, *others, *(other**2 for other in others)])

    def _columns(self, rows: Batch, residuals: Array, means: Array) -> tuple[Array, Array]:
        modifiers = self._modifiers(rows, means) - self.centre
        shapes = self.shapes.T @ residuals[:, 1:].T
        return modifiers, modifiers[self.terms[:, 0]] * shapes[self.terms[:, 1]]

    def _forward(self, gram: Array, noise: Array, curve: Array, count: float) -> list[int]:
        """Forward selection of the terms. The sums are of the residuals, and then of the terms."""
        size = self.dose.size
        # Each column is the outcome or a term, less its regression on what has been chosen.
        columns = np.eye(len(gram))[:, np.r_[0, size : len(gram)]]
        main = pseudo_inverse(curve.T @ gram[1:size, 1:size] @ curve)
        columns[1:size] -= curve @ main @ curve.T @ gram[1:size] @ columns
        floor = 1e-4 * gram.diagonal()[size:] + 1e-9 * count
        modifier, shape = self.terms.T
        simplest = (shape == 0) | (self.dose.degree == 0)
        is_likely = simplest & (modifier < 4)
        needed = np.where(is_likely, _LIKELY, _UNLIKELY)
        if self.known_to_vary and (self.dose.degree < 2 or self.dose.atoms):
            # Trees learn least about the rows that seldom have a value, and these terms count them.
            needed = np.where(is_likely, 0, _FOLLOWING)
        elif self.known_to_vary:  # so that the error of the gains' own slopes is counted
            needed[(modifier < 2) & simplest] = 0
        chosen: list[int] = []
        while len(chosen) < min(_MOST_TERMS, count // 50):
            left = columns.T @ gram @ columns
            if left[0, 0] <= 1e-12 * gram[0, 0]:
                break
            lengths, variances = left.diagonal()[1:], np.sum(columns * (noise @ columns), 0)[1:]
            variances = np.maximum(variances, 0.5 * np.maximum(lengths, floor) * left[0, 0] / count)
            statistics = left[0, 1:] ** 2 / variances
            margins = np.where(lengths > floor, statistics - needed, -1)
            if margins.max() <= 0:
                break
            chosen.append(best := int(margins.argmax()))
            columns = columns - np.outer(columns[:, best + 1], left[best + 1]) / lengths[best]
            if statistics[best] > 2 * _UNLIKELY:
                needed = np.minimum(needed, _FOLLOWING)
        return chosen


def _gram(rows: Batch, columns: Array) -> Array:
    rooted = rows.weighted(columns, 0.5)
    return np.asarray(rooted @ rooted.T)


def _shapes(dose: Axis, steps: DoseSteps | None, probe: Batch) -> Array:
    """Columns in the basis less its first function: a line, a square, each atom, and a cubic.

    They are powers of any `steps` that gains multiply, as what the trees miss multiplies those too.
    A categorical treatment has an indicator for each of its commonest levels instead.
    """
    functions = np.eye(dose.size)
    if dose.degree == 0:
        commonest = np.argsort(-dose(probe).dense().sum(axis=0), kind="stable")[: _MOST_LEVELS + 1]
        shapes = functions[:, commonest[1:]]
    else:
        points = dose.points
        places, doses = dose.places(points), dose.places(probe[dose.name])
        if steps is not None:
            places, doses = steps.axis.at(points).times(steps.weights.T)[:, 0], steps(probe)[0]
        scaled = (places - doses.mean()) / (doses.std() or np.ptp(places))
        bounded = np.clip(scaled, -2.5, 2.5)
        powers = np.column_stack([scaled, scaled**2, bounded**3 - 3 * bounded])
        powers = np.linalg.lstsq(dose.at(points).dense(), powers)[0]
        atoms = functions[:, dose.size - len(dose.atoms) :]
        shapes = np.hstack([powers[:, :2], atoms, powers[:, 2:]])[:, : dose.size - 1]
    return np.asarray(shapes[1:] - shapes[0])

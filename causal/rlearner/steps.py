"""The functions of the dose that rows' gains multiply."""

from dataclasses import dataclass, replace

import numpy as np

from streamsvd.engine import Array

from ..data.rows import Batch, Level
from ..splines.bases import Axis, EffectBasis
from ..splines.variables import Variable

_MOST_ARMS, _INTERVALS = 5, 5
# A value of the dose with this share of the rows shows the outcome without any gain.
_COMMON_SHARE = 0.25
# Fewer rows at the origin, or away from it, cannot teach the trees.
_LEAST_ROWS = 40


@dataclass(frozen=True)
class DoseSteps:
    """`weights`, of shape (steps, axis.size), write them in the functions of the `axis`.

    A number has one step, and a category an indicator for each of a few levels. If many rows share
    a value of the dose, that is the `origin`, where every step is zero.
    """

    axis: Axis
    weights: Array
    origin: Level | None

    @classmethod
    def of(cls, dose: Variable, rows: Batch) -> "DoseSteps | None":
        """A number starts with a line. None if all values but one have too few `rows`."""
        axis = dose.nuisance_axis(min(_INTERVALS, dose.most_intervals))
        codes, values = rows.factorize(dose.name)
        counts = np.bincount(codes)
        first, *others = np.argsort(-counts, kind="stable")[: _MOST_ARMS + 1]
        if dose.is_category:
            arms = [axis.knots.index(values[at]) for at in others if counts[at] >= _LEAST_ROWS]
            return cls(axis, np.eye(axis.size)[arms], values[first]) if arms else None
        if len(rows) - counts[first] < _LEAST_ROWS:
            return None
        line, commonest = axis.places(axis.points), np.array(values[first], ndmin=1)
        weights = np.linalg.lstsq(axis.at(axis.points).dense(), line - line[0])[0]
        is_common = counts[first] >= max(_COMMON_SHARE * len(rows), _LEAST_ROWS)
        is_code = axis.degree == 2 and axis.places(commonest) != commonest
        origin = values[first] if is_common and not is_code else None
        return cls(axis, weights[None], origin).shaped(weights, rows)

    @property
    def can_bend(self) -> bool:
        return self.axis.degree > 0 and self.axis.size > 2

    def __call__(self, rows: Batch) -> Array:
        """Shape (steps, rows)."""
        return np.asarray(self.axis(rows).times(self.weights.T).T.round(12))  # the origin has none

    def functions(self, rows: Batch) -> Array:
        """Those of a numeric axis, less their values at the origin, or else their means."""
        values = self.axis(rows).dense()
        if self.origin is None:
            return np.asarray((values - values.mean(axis=0)).T)
        return np.asarray((values - self.axis.at(np.array([self.origin])).dense()).T)

    def shaped(self, weights: Array, rows: Batch) -> "DoseSteps":
        """With these `weights` on the `functions`, scaled to a spread of 1 over the `rows`."""
        values = weights @ self.functions(rows)
        offset = self.axis(rows.take(slice(1))).dense()[0] @ weights - values[0]
        return replace(self, weights=(weights - offset)[None] / (values.std() or 1))

    def written_in(self, basis: EffectBasis) -> Array:
        """The nearest coefficients of a curve, of shape (steps, basis.size)."""
        weights = self.weights
        if basis.dose != self.axis:
            points = basis.dose.points
            wanted = self.axis.at(points).times(weights.T)
            weights = np.linalg.lstsq(basis.dose.at(points).dense(), wanted)[0].T
        return np.asarray(weights[:, 1:] - weights[:, :1])

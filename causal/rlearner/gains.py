"""Each row's predicted gain from the dose, for a population's curve where gains vary widely.

Varying gains put the product of the gain and the expected dose into E[Y | x], which no additive
regression follows, and the loss weights them unevenly. So boosted trees predict the gains out of
fold, and they are taken out of the outcome. The R-learner averages what is left, and their mean is
added back. That is the same curve whatever the trees predict, but the better they do, the less is
left to miss.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from streamsvd.engine import Array

from ..data.boosting import Binned, Trees, boost
from ..data.clusters import Clusters, cluster_codes, design_effect
from ..data.features import Feature, encode, least_squares, spans
from ..data.rows import Batch, Folds, Level, positions_by_code
from ..splines.bases import EffectBasis
from ..splines.regression import CHECKED_FROM, Choice
from ..splines.room import require_room
from ..splines.search import features_to_cut
from ..splines.variables import Variable
from .sample import StratumSample

_FOLDS, _FOLDS_OF_FEW_ROWS = 5, 10
_MOST_ARMS, _CURVE_INTERVALS = 5, 4
# A value of the dose with this share of the rows shows the outcome without any gain.
_COMMON_SHARE = 0.25
# Fewer rows at the origin, or away from it, cannot teach the trees.
_LEAST_ROWS = 40
# Rows times features: to learn from, and to predict at once.
_MOST_ENTRIES, _ENTRIES_AT_ONCE = 1_000_000, 250_000
# The first test only spares most fits the trees' time, so it is lenient.
_BINS, _FALSE_ALARMS = 4, 0.01
# In standard errors. Gains that barely show would add more noise than they take out.
_CLEARLY = 4
# Boosting stops short, so its predictions may need stretching.
_MOST_SCALE = 1.5


@dataclass(frozen=True)
class DoseSteps:
    """What a gain multiplies: the distance of a numeric `dose` from its `origin`, or for a category
    the indicator of each of some other levels, the `arms`.
    """

    dose: str
    origin: Level
    arms: tuple[Level, ...] = ()

    @classmethod
    def of(cls, dose: Variable, rows: Batch) -> "DoseSteps | None":
        """From the commonest value, if it is common. None if the others have too few `rows`."""
        codes, values = rows.factorize(dose.name)
        counts = np.bincount(codes)
        first, *others = np.argsort(-counts, kind="stable")[: _MOST_ARMS + 1]
        if dose.is_category:
            arms = tuple(values[code] for code in others if counts[code] >= _LEAST_ROWS)
            return cls(dose.name, values[first], arms) if arms else None
        if len(rows) - counts[first] < _LEAST_ROWS:
            return None
        is_common = counts[first] >= max(_COMMON_SHARE * len(rows), _LEAST_ROWS)
        return cls(dose.name, values[first] if is_common else float(rows[dose.name].mean()))

    def __call__(self, rows: Batch) -> Array:
        """Shape (steps, rows)."""
        if self.arms:
            return encode(rows, [(self.dose, arm) for arm in self.arms])
        return np.asarray(rows[self.dose][None] - self.origin)

    def written_in(self, basis: EffectBasis) -> Array:
        """Their coefficients, of shape (steps, basis.size)."""
        knots = basis.dose.knots
        if not self.arms:
            return np.asarray(basis.line[None] * np.ptp(np.array(knots)))
        indicators = np.eye(len(knots))[[knots.index(arm) for arm in self.arms]]
        return np.asarray(indicators[:, 1:] - indicators[:, :1])


@dataclass(frozen=True)
class PredictedGains:
    """`trees[j]` never saw fold j, and has a sum of trees for each of the `steps`.

    A row's gain from a step is that sum less its `centre`, times its `scale`.
    """

    outcome: str
    steps: DoseSteps
    features: list[Feature]
    folds: Folds
    trees: list[list[Trees]]
    centre: Array
    scale: Array

    def __call__(self, rows: Batch) -> Array:
        """Shape (steps, rows)."""
        found = np.empty((len(self.scale), len(rows)))
        height = max(_ENTRIES_AT_ONCE // len(self.features), 1)
        for fold, members in positions_by_code(self.folds(rows)):
            for start in range(0, len(members), height):
                positions = members[start : start + height]
                values = encode(rows.take(positions), self.features)
                found[:, positions] = [trees(values) for trees in self.trees[fold]]
        return np.asarray((found - self.centre[:, None]) * self.scale[:, None])

    def taken_out(self, rows: Batch) -> Batch:
        outcomes = rows[self.outcome].copy()
        for span in spans(len(rows), len(rows.columns) // 4):  # the rows that move are copied
            taken = self.steps(tile := rows.take(span))
            moved = np.asarray(taken.any(axis=0))
            outcomes[span][moved] -= np.sum(self(tile.where(moved)) * taken[:, moved], axis=0)
        return rows.with_columns({self.outcome: outcomes})

    def sums(self, rows: Batch, clusters: Clusters | None) -> Array:
        """By group of rows: their weight, and then their gains."""
        values = rows.weighted(np.vstack([np.ones(len(rows)), self(rows)]))
        return (clusters or Clusters.of_single_rows()).sums(rows, values)

    def mean(self, sums: Array, basis: EffectBasis) -> tuple[Array, Array]:
        """From all rows' `sums`: the coefficients of the mean gain, and each group's influence."""
        weights, gains = sums[:, 0], sums[:, 1:] @ self.steps.written_in(basis)
        mean, count = gains.sum(axis=0) / weights.sum(), np.count_nonzero(weights)
        errors = (gains - np.outer(weights, mean)) / weights.sum()
        return mean.reshape(basis.shape), errors * (count / (count - 1)) ** 0.5


def learn_gains(
    sample: StratumSample, rows: Batch, outcome: str, choice: Choice
) -> PredictedGains | None:
    """From some `rows` of the sample. None unless they clearly predict what `choice` misses."""
    variables = [variable for variable in sample.covariates.values() if variable.varies]
    features, steps = features_to_cut(variables, rows), DoseSteps.of(sample.dose, rows)
    if not features or steps is None:
        return None
    left = _Left.of(sample.dose, steps, rows, outcome, choice)
    taken = steps(rows)
    doses = left.doses[: len(taken)]
    if not any(_may_vary(variables, rows, products) for products in doses * left.errors):
        return None
    count = _FOLDS if len(rows) >= CHECKED_FROM else _FOLDS_OF_FEW_ROWS
    folds = Folds(count, sample.folds.seed).for_sample(rows)
    few = slice(None, None, len(rows) * len(features) // _MOST_ENTRIES + 1)
    trees = _cross_fitted(rows.take(few), outcome, steps, features, folds, left.take(few))
    ones = np.ones(len(taken))
    gains = PredictedGains(outcome, steps, features, folds, trees, 0 * ones, ones)
    predicted = gains(rows)
    if not (shown := _clearly_shown(predicted, doses, left.errors, rows)).any():
        return None
    centre, scale = predicted.mean(axis=1), 0 * ones
    terms = choice.unexplained(rows, ((predicted - centre[:, None]) * taken)[shown])
    scale[shown] = least_squares(np.vstack([terms, left.doses]))[: len(terms)] @ left.errors
    return replace(gains, centre=centre, scale=scale.clip(0, _MOST_SCALE))


class _Left(NamedTuple):
    """`shapes` are the steps and then any bends of a curve, and `doses` what the regression leaves
    of them. `errors` is what it leaves of the outcome, beside one curve for all rows.
    """

    shapes: Array
    doses: Array
    errors: Array

    @classmethod
    def of(
        cls, dose: Variable, steps: DoseSteps, rows: Batch, outcome: str, choice: Choice
    ) -> "_Left":
        shapes, curve = steps(rows), dose.effect_axis([min(_CURVE_INTERVALS, dose.most_intervals)])
        if curve.degree and curve.size > 2:
            shapes = np.vstack([shapes, curve(rows).dense().T])
        left = choice.unexplained(rows, np.vstack([rows[outcome], shapes]))
        outcomes, doses = left[0], left[1:]
        return cls(shapes, doses, outcomes - least_squares(doses) @ outcomes @ doses)

    def take(self, positions: Array | slice) -> "_Left":
        return _Left(*(part[..., positions] for part in self))


def _may_vary(variables: list[Variable], rows: Batch, products: Array) -> bool:
    """Whether the `products` of a step's residual and the error differ along any variable."""
    least = 1.0
    for variable in variables:
        if variable.is_continuous:
            bins = (_BINS * variable.ranks(rows[variable.name])).astype(int).clip(max=_BINS - 1)
        else:
            bins = rows.factorize(variable.name)[0]
        sums, squares = np.bincount(bins, products), np.bincount(bins, products**2)
        statistic = np.sum(sums**2 / np.maximum(squares, 1e-300))
        least = min(least, chdtrc(max(np.count_nonzero(squares) - 1, 1), statistic))
    return least < _FALSE_ALARMS / len(variables)


def _cross_fitted(
    rows: Batch, outcome: str, steps: DoseSteps, features: list[Feature], folds: Folds, left: _Left
) -> list[list[Trees]]:
    require_room((12 * len(features) + 200) * len(rows), len(rows))
    values, fold_of, taken = encode(rows, features), folds(rows), steps(rows)
    binned, at_origin = Binned.of(values), rows.codes(steps.dose, [steps.origin]) == 0
    ones = np.ones((1, len(rows)))

    def from_residuals(seen: Array) -> list[Trees]:
        _, doses, errors = left.take(seen)
        return boost(binned.where(seen), errors, [ones[0, seen], doses[0]], doses)[1:]

    def against_origin(seen: Array) -> list[Trees]:
        """The origin's rows teach the outcome's level, and the others how they depart from it."""
        own, found = seen & at_origin, []
        (level,) = boost(binned.where(own), rows[outcome][own], [ones[0, own]], ones[:, own])
        outcomes = rows[outcome] - level(values)
        for step in taken:
            own = seen & (step != 0)
            found += boost(
                binned.where(own),
                outcomes[own],
                [step[own]],
                np.vstack([ones, left.shapes])[:, own],
            )
        return found

    learn = against_origin if steps.arms or at_origin.mean() >= _COMMON_SHARE else from_residuals
    return [learn(fold_of != fold) for fold in range(folds.count)]


def _clearly_shown(predicted: Array, doses: Array, errors: Array, rows: Batch) -> Array:
    """For each step, whether its effect rises with the `predicted` gains."""
    shown, codes = [], cluster_codes(rows)
    for gains, step in zip(predicted, doses, strict=True):
        scores = errors * step * (gains - least_squares(step[None]) @ (gains * step))
        variance = scores @ scores * design_effect(codes, scores[:, None])
        shown.append(scores.sum() > _CLEARLY * variance**0.5)
    return np.array(shown)

"""Each row's predicted gain from the dose, for a population's curve where gains vary widely.

Varying gains put the product of the gain and the expected dose into E[Y | x], which no additive
regression follows, and the loss weights them unevenly. So boosted trees predict the gains out of
fold, and they are taken out of the outcome. The R-learner averages what is left, and their mean is
added back. That is the same curve whatever the trees predict, but the better they do, the less is
left to miss.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from streamsvd.engine import Array

from ..data.boosting import Binned, Trees, boost
from ..data.clusters import Clusters, cluster_codes, design_effect
from ..data.features import Feature, encode, least_squares, spans
from ..data.rows import Batch, Folds, positions_by_code
from ..splines.bases import EffectBasis
from ..splines.learned import Index
from ..splines.projection import noise_limit
from ..splines.regression import CHECKED_FROM, Choice
from ..splines.room import require_room
from ..splines.search import features_to_cut, linear_prediction
from ..splines.variables import Variable
from .sample import StratumSample
from .steps import DoseSteps

_FOLDS, _FOLDS_OF_FEW_ROWS = 5, 10
# A curve can make up for what the trees miss, so it is kept only if it lowers their loss.
_MOST_BENDS, _BETTER = 6, 0.998
# Rows times features: to learn from, and to predict at once.
_MOST_ENTRIES, _ENTRIES_AT_ONCE = 1_000_000, 250_000
# The first test only spares most fits the trees' time, so it is lenient.
_BINS, _FALSE_ALARMS = 4, 0.01
# In standard errors. Gains that barely show would add more noise than they take out.
_CLEARLY = 4
# Boosting stops short, so its predictions may need stretching.
_MOST_SCALE = 1.5
_THIN_TAIL = 0.005
# Between heaped doses, hardly any row may hold a spline, and its weight would be wild.
_RIDGE_ROWS = 0.01


@dataclass(frozen=True)
class PredictedGains:
    """`trees[j]` never saw fold j, and has a sum of trees for each of the `steps`.

    A row's gain from a step is that sum less its `centre`, times its `scale`, plus its `slopes`
    times the `lines`. Those are linear predictions of the dose and of any spread: the ways of
    varying that matter most, which trees follow poorly. The `loss` is the mean square that all of
    these leave of the outcome.
    """

    outcome: str
    steps: DoseSteps
    lines: Sequence[Index | None]
    features: list[Feature]
    folds: Folds
    trees: Sequence[Sequence[Trees]] = ()
    centre: Array | float = 0.0
    scale: Array | float = 1.0
    slopes: Array | None = None
    loss: float = np.inf

    def __call__(self, rows: Batch) -> Array:
        """Shape (steps, rows)."""
        found = np.empty((len(self.steps.weights), len(rows)))
        height = max(_ENTRIES_AT_ONCE // len(self.features), 1)
        for fold, members in positions_by_code(self.folds(rows)):
            for start in range(0, len(members), height):
                positions = members[start : start + height]
                values = self.encoded(rows.take(positions))
                sums = np.array([trees(values) for trees in self.trees[fold]])
                found[:, positions] = (sums - self.centre) * self.scale
                if self.slopes is not None:
                    found[:, positions] += self.slopes @ values[len(self.features) :]
        return found

    def encoded(self, rows: Batch) -> Array:
        """What the trees cut: the `features`, and then the lines."""
        return np.vstack([encode(rows, self.features), self.lines_at(rows)])

    def lines_at(self, rows: Batch) -> Array:
        return np.array([line(rows) if line else np.zeros(len(rows)) for line in self.lines])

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
    if steps.can_bend and steps.axis.degree == 1:
        steps = _spaced(steps, rows, outcome, choice)
    left = _Left.of(steps, rows, outcome, choice)
    lines = [_line(variables, rows, steps, steps(rows)[0])]
    count = _FOLDS if len(rows) >= CHECKED_FROM else _FOLDS_OF_FEW_ROWS
    folds = Folds(count, sample.folds.seed).for_sample(rows)
    untrained = PredictedGains(outcome, steps, lines, features, folds)
    if not _may_vary(variables, untrained.lines_at(rows)[0], rows, left.steps * left.errors):
        return None
    if steps.can_bend:
        spread = _line(variables, rows, steps, np.abs(left.steps[0]))
        untrained = replace(untrained, lines=[*lines, spread])
    gains = _trained(untrained, rows, choice, left)
    for round_ in range(_MOST_BENDS * steps.can_bend):  # the gains and their curve, in turn
        if gains is None:
            break
        bent, is_clear = _bent(gains, rows, choice, left)
        if not (is_clear or round_):
            break
        left = _Left.of(bent, rows, outcome, choice)
        again = _trained(replace(untrained, steps=bent), rows, choice, left)
        if again is None or again.loss > _BETTER * gains.loss:
            break
        gains = again
    return gains


def _spaced(steps: DoseSteps, rows: Batch, outcome: str, choice: Choice) -> DoseSteps:
    """Few values by their size, or by the rank of their mean effect, if that fits clearly better
    than their own ranks. No gains would show along a line that rises to a code for "unknown".
    """
    left = choice.unexplained(rows, np.vstack([rows[outcome], steps.functions(rows)]))
    outcomes, doses = left[:1], left[1:]
    by_effect = np.argsort(np.argsort(least_squares(doses) @ outcomes[0]))
    lines = np.array([steps.weights[0], steps.axis.points, by_effect])
    losses = np.array([np.sum(_less_fit(outcomes, line[None] @ doses) ** 2) for line in lines])
    is_better = losses[0] - losses.min() > noise_limit(len(doses)) * losses.min() / len(rows)
    return steps.shaped(lines[losses.argmin()], rows) if is_better else steps


def _line(variables: list[Variable], rows: Batch, steps: DoseSteps, target: Array) -> Index | None:
    """Held within the rows that take a step: nothing says that gains go on rising beyond them."""
    line = linear_prediction(variables, rows, target)
    if line is None or steps.origin is None:
        return line
    low, high = np.quantile(line(rows)[steps(rows).any(axis=0)], [_THIN_TAIL, 1 - _THIN_TAIL])
    return replace(line, limits=(float(low), float(high)))


class _Left(NamedTuple):
    """`shapes` are the steps and then any functions of a curve, and `doses` what the regression
    leaves of them; `steps` are the first of those. `errors` is what it leaves of the outcome,
    beside one curve for all rows.
    """

    shapes: Array
    doses: Array
    steps: Array
    errors: Array

    @classmethod
    def of(cls, steps: DoseSteps, rows: Batch, outcome: str, choice: Choice) -> "_Left":
        shapes = np.vstack([steps(rows), steps.functions(rows)]) if steps.can_bend else steps(rows)
        left = choice.unexplained(rows, np.vstack([rows[outcome], shapes]))
        doses = left[1:]
        return cls(shapes, doses, doses[: len(steps.weights)], _less_fit(left[:1], doses)[0])

    def beside(self, shapes: Array, doses: Array) -> "_Left":
        """With further regressors, whose `doses` are free of the others."""
        errors = _less_fit(self.errors[None], doses)[0]
        return _Left(
            np.vstack([self.shapes, shapes]), np.vstack([self.doses, doses]), self.steps, errors
        )

    def take(self, positions: Array | slice) -> "_Left":
        return _Left(*(part[..., positions] for part in self))


def _less_fit(targets: Array, regressors: Array) -> Array:
    return np.asarray(targets - targets @ least_squares(regressors).T @ regressors)


def _trained(
    gains: PredictedGains, rows: Batch, choice: Choice, left: _Left
) -> PredictedGains | None:
    """With its trees and coefficients; None if no step's gains show."""
    taken = gains.steps(rows)
    products = (taken[:, None] * gains.lines_at(rows)).reshape(-1, len(rows))
    sloped = _less_fit(choice.unexplained(rows, products), left.doses)
    rest = left.beside(products, sloped)
    few = slice(None, None, len(rows) * len(gains.features) // _MOST_ENTRIES + 1)
    gains = replace(gains, trees=_cross_fitted(gains, rows.take(few), rest.take(few)))
    predicted = gains(rows)
    shown = _clearly_shown(predicted, rest, rows)
    if not (shown.any() or any(abs(_z_score(s * left.errors, rows)) > _CLEARLY for s in sloped)):
        return None
    centre = predicted.mean(axis=1, keepdims=True)
    terms = _less_fit(choice.unexplained(rows, (predicted - centre) * taken), left.doses)
    terms *= shown[:, None]
    scale = least_squares(np.vstack([terms, sloped]))[: len(terms)] @ left.errors
    scale = scale.clip(0, _MOST_SCALE)
    slopes = least_squares(sloped) @ (errors := left.errors - scale @ terms)
    loss = float(np.mean((errors - slopes @ sloped) ** 2))
    slopes = slopes.reshape(len(taken), -1)
    return replace(gains, centre=centre, scale=scale[:, None], slopes=slopes, loss=loss)


def _bent(
    gains: PredictedGains, rows: Batch, choice: Choice, left: _Left
) -> tuple[DoseSteps, bool]:
    """The curve that the `gains` multiply best, and whether it clearly differs from their step."""
    shapes = np.vstack([np.ones(len(rows)), gains.steps(rows), gains.steps.functions(rows)])
    terms = _less_fit(choice.unexplained(rows, gains(rows) * shapes), left.doses)
    # The outcome's level may follow the gains too, and that would pass for a bend.
    terms, errors = (_less_fit(part, terms[:1]) for part in (terms[1:], left.errors[None]))
    gram = terms[1:] @ terms[1:].T
    ridge = (_RIDGE_ROWS * np.trace(gram) / len(rows) or 1) * np.eye(len(gram))
    weights = np.linalg.solve(gram + ridge, terms[1:] @ errors[0])
    straight = _less_fit(errors, terms[:1])[0]
    bend = _less_fit((weights @ terms[1:])[None], terms[:1])[0]
    is_clear = _z_score(bend * straight, rows) ** 2 > noise_limit(len(weights) - 2)
    return gains.steps.shaped(weights, rows), is_clear


def _may_vary(variables: list[Variable], line: Array, rows: Batch, products: Array) -> bool:
    """Whether the `products` of a step's residual and the error differ along any variable, or
    along the `line`.
    """

    def bins_of(variable: Variable) -> Array:
        if not variable.is_continuous:
            return rows.factorize(variable.name)[0]
        return np.asarray(_BINS * variable.ranks(rows[variable.name]), int).clip(max=_BINS - 1)

    for bins in chain([np.digitize(line, (-1, 0, 1))], map(bins_of, variables)):
        for row in products:
            sums, squares = np.bincount(bins, row), np.bincount(bins, row**2)
            statistic = np.sum(sums**2 / np.maximum(squares, 1e-300))
            chance = chdtrc(max(np.count_nonzero(squares) - 1, 1), statistic)
            if chance < _FALSE_ALARMS / len(variables):
                return True
    return False


def _cross_fitted(gains: PredictedGains, rows: Batch, left: _Left) -> list[list[Trees]]:
    require_room((20 * len(gains.features) + 200) * len(rows), len(rows))
    values, steps, fold_of = gains.encoded(rows), gains.steps, gains.folds(rows)
    binned, ones, observed = Binned.of(values), np.ones((1, len(rows))), rows[gains.outcome]

    def from_residuals(seen: Array) -> list[Trees]:
        own = left.take(seen)
        return boost(binned.where(seen), own.errors, [ones[0, seen], *own.steps], own.doses)[1:]

    def against_origin(seen: Array) -> list[Trees]:
        """The origin's rows teach the outcome's level, and the others how they depart from it."""
        assert steps.origin is not None
        own, found = seen & (rows.codes(steps.axis.name, [steps.origin]) == 0), []
        (level,) = boost(binned.where(own), observed[own], [ones[0, own]], ones[:, own])
        outcomes, beside = observed - level(values), np.vstack([ones, left.shapes])
        for step in steps(rows):
            own = seen & (step != 0)
            found += boost(binned.where(own), outcomes[own], [step[own]], beside[:, own])
        return found

    learn = from_residuals if steps.origin is None else against_origin
    return [learn(fold_of != fold) for fold in range(gains.folds.count)]


def _clearly_shown(predicted: Array, left: _Left, rows: Batch) -> Array:
    """For each step, whether its effect rises with the `predicted` gains."""
    terms = (
        _less_fit(row * step, step)
        for row, step in zip(predicted, left.steps[:, None], strict=True)
    )
    return np.array([_z_score(term[0] * left.errors, rows) > _CLEARLY for term in terms])


def _z_score(scores: Array, rows: Batch) -> float:
    variance = scores @ scores * design_effect(cluster_codes(rows), scores[:, None])
    return float(scores.sum() / variance**0.5) if variance else 0.0

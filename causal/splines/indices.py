"""The search for a weighted sum of covariates, a curve or a step of which a regression has missed.

Linear predictions of the targets, and the directions in which residuals bend, are the starts.
Gauss-Newton steps then turn the best of them, as in projection pursuit.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from streamsvd import engine
from streamsvd.engine import Array

from ..data.features import block_diagonal, pseudo_inverse, spans
from ..data.rows import Batch
from .bases import Axis, Sieve
from .learned import Index
from .projection import Gain, Projection, noise_limit
from .room import require_room
from .sparse_rows import SparseRows

_TESTED_KNOTS, _TURNED_KNOTS = (0, 0.2, 0.5, 0.8, 1), (0, 0.07, 0.25, 0.5, 0.75, 0.93, 1)
# A pattern is plain if it gains this much for each weight of its index.
_PLAIN_GAIN = 8
_FEW_WEIGHTS = 0.3  # for each root of the rows
#: What trying one candidate takes for each row of a sample, as measured.
TRIAL_BYTES = 1000


class _Effort(NamedTuple):
    """Of a descent. `moves` are the shares of a Gauss-Newton move to try, each with its damping.

    `sharpening` is the most by which a move may raise the logarithm of a step's steepness.
    """

    rounds: int
    moves: tuple[tuple[float, float], ...]
    sharpening: float


# A plain step needs the thorough descent to find its edge. Anything else would only fit noise.
_BRIEF = _Effort(4, ((1, 0), (0.3, 0)), 0.7)
_THOROUGH = _Effort(8, ((1, 0.01), (1, 0.1), (1, 1), (0.3, 1)), 0.3)


@dataclass(frozen=True)
class Dictionary:
    """The functions that an index may weight. `matrix`, of shape (count, rows), is orthonormal:
    the sieve's functions less their `means`, times `rotation`.
    """

    sieve: Sieve
    matrix: Array
    means: Array
    rotation: Array

    @classmethod
    def of(cls, axes: Sequence[Axis], sample: Batch) -> "Dictionary":
        sieve = Sieve(tuple((axis,) for axis in axes), reduced=True)
        require_room((8 * sieve.size + TRIAL_BYTES) * len(sample) + 80 * sieve.size**2, len(sample))
        functions, end = np.empty((sieve.size, len(sample))), 0
        for axis in axes:
            functions[end : (end := end + axis.size - 1)] = axis(sample).dense().T[1:]
        functions -= (means := functions.mean(axis=1))[:, None]
        gram = functions @ functions.T
        scale = 1 / np.maximum(np.sqrt(gram.diagonal() / len(sample)), 1e-9)
        values, vectors = np.linalg.eigh(gram * np.outer(scale, scale))
        kept = values > 1e-8 * len(sample)
        rotation = scale[:, None] * vectors[:, kept] / np.sqrt(values[kept])
        matrix = functions[: rotation.shape[1]]
        for span in spans(len(sample), sieve.size):
            matrix[:, span] = rotation.T @ functions[:, span]
        return cls(sieve, matrix, means, rotation)


@dataclass(frozen=True)
class TrialIndex:
    """An index with `weights` for the dictionary's matrix, `fitted` of which were free."""

    dictionary: Dictionary
    weights: Array
    fitted: int = 0
    step: bool = False
    offset: float = 0.0

    @cached_property
    def values(self) -> Array:
        return np.asarray(self.weights @ self.dictionary.matrix + self.offset)

    def curve(self, values: Array) -> SparseRows:
        """The functions of the index that would join the regression."""
        if self.step:
            return SparseRows.of(expit(values)[None])
        return _axis(values, _TURNED_KNOTS if self.fitted else _TESTED_KNOTS).at(values)

    def column(self) -> Index:
        values = self.values
        scale = 1.0 if self.step else 1 / values.std()
        weights = scale * self.dictionary.rotation @ self.weights
        offset = float(scale * self.offset - self.dictionary.means @ weights)
        limits = float(scale * values.min()), float(scale * values.max())
        return Index(self.dictionary.sieve, weights, offset, limits, self.step)


class IndexSearch:
    """Over the functions of each of the `choices` of axes: the linear ones, and any curved ones.

    `spanned` says whether the regression has curves already. If not, a curved prediction brings
    the noise that it was fitted to. If `apart`, a step is turned to fit the outcome or the other
    targets, and never a mix of the two.
    """

    def __init__(
        self, choices: Sequence[Sequence[Axis]], sample: Batch, spanned: bool, apart: bool
    ) -> None:
        self._apart = apart
        self._sample, self._n_spanned = sample, len(choices) if spanned else 1
        self._dictionaries = [Dictionary.of(axes, sample) for axes in choices]

    def add(self, axes: Sequence[Axis]) -> None:
        self._dictionaries.append(Dictionary.of(axes, self._sample))

    def best(self, fit: Projection, unexplained: Array) -> Iterator[tuple[Index, Gain, float]]:
        """Candidates, each with the gain that its search could have found by chance."""
        starts = [trial for trial in self._starts(fit, unexplained) if trial.weights.any()]
        starts.sort(key=lambda trial: _price(trial) - _least_gain(trial, fit.residuals))
        scored = [_scored(fit, trial) for trial in starts[:2]]
        if not scored:
            return
        start, gain = max(scored, key=_worth)
        yield start.column(), gain, _price(start) + 4
        if gain.total < noise_limit(gain.scores.size) + _price(start) / 2 + 8:
            return
        if _is_plain(start, gain):
            # A prediction also weights covariates that only add to the target, and a bend does not.
            bent = _bend(start.dictionary, fit.residuals @ np.linalg.svd(gain.scores)[2][0])
            start, gain = max((start, gain), _scored(fit, bent), key=_total)
        curve, found = self._turned(fit, replace(start, fitted=len(start.weights)), gain, _BRIEF)
        yield curve.column(), found, _price(curve) + 4
        effort, along = (
            (_THOROUGH, [start, curve]) if _is_plain(start, found) else (_BRIEF, [start])
        )
        steps = (_scored(fit, _step_along(trial, fit.residuals)) for trial in along)
        if (best := max(steps, key=_total))[1].total > 0.4 * gain.total:
            step, found = self._turned(fit, *best, effort)
            yield step.column(), found, _price(step) + 4

    def _starts(self, fit: Projection, unexplained: Array) -> Iterator[TrialIndex]:
        for position, dictionary in enumerate(self._dictionaries):
            weights = dictionary.matrix @ unexplained
            fitted = len(weights) if position >= self._n_spanned else 0
            leading = np.linalg.svd(weights[:, :-1], full_matrices=False)[0].T[:2]
            yield from (TrialIndex(dictionary, row, fitted) for row in (weights[:, -1], *leading))
        yield from (_bend(self._dictionaries[0], residuals) for residuals in fit.residuals.T)

    def _turned(
        self, fit: Projection, trial: TrialIndex, gain: Gain, effort: _Effort
    ) -> tuple[TrialIndex, Gain]:
        """Descend with the rest of the regression held, refit that, and repeat."""
        for round_ in range(effort.rounds):
            if not gain.total:
                break
            followed = _stronger_side(gain.scores) if self._is_apart(trial, effort) else gain.scores
            target = np.linalg.svd(followed, full_matrices=False)[2][0]
            trial, covariance = _descend(trial, fit.partial(gain, target), effort)
            before, (trial, gain) = gain.total, _scored(fit, trial)
            fewer = (pruned := self._pruned(trial, covariance)) and _scored(fit, pruned)
            # A sharp step has too few rows on its slope to say which weights matter.
            if fewer and _total(fewer) > 0.9 * gain.total - _price(trial):
                (trial, gain), before = fewer, -np.inf
            if round_ and gain.total < before + 3:
                break
        return trial, gain

    def _is_apart(self, trial: TrialIndex, effort: _Effort) -> bool:
        """A mix biases the effect by up to half a standard error for each root of the rows in
        weights. It finds a pattern better, which matters more in a small table or for a plain step.
        """
        if self._apart:
            return trial.step
        return effort is _BRIEF and len(trial.weights) > _FEW_WEIGHTS * len(self._sample) ** 0.5

    def _pruned(self, trial: TrialIndex, covariance: Array) -> TrialIndex | None:
        """Without the axes whose weights could be noise and only blur it; None if they are few."""
        sieve, rotation = trial.dictionary.sieve, trial.dictionary.rotation
        weights, covariance = rotation @ trial.weights, rotation @ covariance @ rotation.T
        axes, start = [], 0
        for (axis,), size in zip(sieve.terms, sieve.term_sizes, strict=True):
            own, start = slice(start, start + size), start + size
            if weights[own] @ pseudo_inverse(covariance[own, own]) @ weights[own] > 2 * size + 1:
                axes.append(axis)
        if not 1 < len(axes) < 0.7 * len(sieve.terms):
            return None
        dictionary = Dictionary.of(axes, self._sample)
        return replace(trial, dictionary=dictionary, weights=dictionary.matrix @ trial.values)


def _bend(dictionary: Dictionary, residuals: Array) -> TrialIndex:
    """The index whose square the residuals follow best."""
    matrix = dictionary.matrix
    runs = spans(len(residuals), len(matrix))
    values, vectors = np.linalg.eigh(
        sum((matrix[:, span] * residuals[span]) @ matrix[:, span].T for span in runs)
    )
    return TrialIndex(dictionary, vectors[:, np.abs(values).argmax()], 2 * len(values))


def _stronger_side(scores: Array) -> Array:
    """The `scores` of the outcome alone or of the other targets alone, whichever gain more.

    A step that is fitted to a mix picks out rows where the two sides' noises agree. Adjusting for
    it takes away their agreement, which biases the effect. A curve has less freedom to pick rows,
    and loses more than it gains by following one side.
    """
    is_outcome = np.arange(scores.shape[1]) == scores.shape[1] - 1
    sides = scores * is_outcome, scores * ~is_outcome
    return np.asarray(max(sides, key=lambda side: np.linalg.norm(side, 2)))


def _price(trial: TrialIndex) -> float:
    return 1.5 * trial.fitted


def _scored(fit: Projection, trial: TrialIndex) -> tuple[TrialIndex, Gain]:
    return trial, fit.gain(trial.curve(trial.values))


def _is_plain(trial: TrialIndex, gain: Gain) -> bool:
    return gain.total > _PLAIN_GAIN * len(trial.weights)


def _total(scored: tuple[TrialIndex, Gain]) -> float:
    return scored[1].total


def _worth(scored: tuple[TrialIndex, Gain]) -> float:
    return scored[1].total - noise_limit(scored[1].scores.size) - _price(scored[0])


def _axis(values: Array, shares: Sequence[float]) -> Axis:
    some = np.sort(values[:: len(values) // 1000 + 1])
    knots = np.interp(shares[1:-1], np.arange(len(some)) / max(len(some) - 1, 1), some)
    low, high = values.min(), values.max()
    gaps = np.diff([low, *knots]) > 1e-6 * (high - low)
    inner = [knot for knot in np.compress(gaps, knots) if high - knot > 1e-6 * (high - low)]
    return Axis("", 2, (low, *inner, high))


def _least_gain(trial: TrialIndex, residuals: Array) -> float:
    """The gain if the regression explained none of the curve, which is quick to find."""
    values = trial.values
    curve = _axis(values, _TESTED_KNOTS).at(values).dense()
    scores = curve.T @ residuals
    return float(np.sum(scores * (pseudo_inverse(curve.T @ curve) @ scores)))


def _step_along(trial: TrialIndex, residuals: Array) -> TrialIndex:
    """A soft step where the residuals change most along the index."""
    values = trial.values
    order, width = np.argsort(values), max(len(values) // 8, 1)
    sums = np.cumsum(residuals[order], axis=0)
    changes = ((sums[2 * width :] - 2 * sums[width:-width] + sums[: -2 * width]) ** 2).sum(axis=1)
    scale, middle = 6 / values.std(), values[order[width + changes.argmax()]]
    return TrialIndex(
        trial.dictionary, scale * trial.weights, len(trial.weights), True, -scale * middle
    )


def _descend(trial: TrialIndex, target: Array, effort: _Effort) -> tuple[TrialIndex, Array]:
    """A few Gauss-Newton steps, and the weights' covariance. Terms in the dictionary are free."""
    matrix = trial.dictionary.matrix
    target = target - target.mean()
    target = target - (matrix @ target) @ matrix
    own, slope, explained = _linearised(trial, target)
    for _ in range(5 if trial.step else 3):
        # Only turns: a longer index is the same one under another curve.
        across = np.linalg.svd(trial.weights[None])[2][1:]
        columns = _sloped(own, matrix, slope)
        mix = block_diagonal([np.eye(len(own)), across])
        equations, turns = _NormalEquations.of(columns, matrix, target, mix), slice(len(own), None)
        covariance = equations.inverse()[turns, turns]
        # Weights that act only where a step is flat are barely known, and would leap.
        typical = np.mean(slope**2) * (np.arange(len(mix)) >= len(own))
        for share, damping in effort.moves:
            solved = share * equations.inverse(damping * typical) @ equations.cross
            moved = replace(trial, weights=trial.weights + solved[turns] @ across)
            if trial.step:
                moved = _sharpened(moved, solved[0], solved[1], effort.sharpening)
            if (found := _linearised(moved, target))[2] > explained:
                break
        else:
            break
        trial, before, (own, slope, explained) = moved, explained, found
        if explained < before + 1:
            break
    return trial, across.T @ covariance @ across


def _sloped(own: Array, matrix: Array, slope: Array) -> Iterator[Array]:
    """The `own` columns, and then the `matrix` times the `slope`, for each run of rows."""
    for span in spans(len(slope), len(own) + len(matrix)):
        columns = np.empty((len(own) + len(matrix), len(slope[span])))
        columns[: len(own)] = own[:, span]
        np.multiply(matrix[:, span], slope[span], out=columns[len(own) :])
        yield columns


class _NormalEquations(NamedTuple):
    """The normal equations of a regression, and its columns' squared `lengths`."""

    gram: Array
    cross: Array
    lengths: Array

    @classmethod
    def of(
        cls, columns: Iterable[Array], given: Array, target: Array, mix: Array | None = None
    ) -> "_NormalEquations":
        """On the `columns`, or their combinations in the rows of `mix`, beside a constant and the
        orthonormal rows of `given`. The `target` is free of those already. The columns come a
        run of rows at a time.
        """
        totals: tuple[Array, ...] = ()
        end = 0
        for part in columns:
            span = slice(end, end := end + part.shape[1])
            found = part @ given[:, span].T, part.sum(axis=1), part @ part.T, part @ target[span]
            totals = engine.add_up(totals, found) if totals else found
        shared, sums, whole, cross = totals if mix is None else (mix @ total for total in totals)
        whole = whole if mix is None else whole @ mix.T
        gram = whole - shared @ shared.T - np.outer(sums, sums) / len(target)
        return cls(gram, cross, whole.diagonal())

    def inverse(self, ridge: Array | float = 0.0) -> Array:
        scale = 1 / np.sqrt(np.maximum(self.lengths, 1e-200))
        scales = np.outer(scale, scale)
        scaled = self.gram * scales + np.diag(1e-9 + ridge * scale**2)
        return np.asarray(np.linalg.inv(scaled) * scales)

    def solved(self) -> tuple[Array, float]:
        """The coefficients, and the sum of squares that they explain."""
        coefficients = self.inverse() @ self.cross
        return coefficients, float(self.cross @ coefficients)


def _linearised(trial: TrialIndex, target: Array) -> tuple[Array, Array, float]:
    """Columns for the curve's own parameters, its slope, and what it explains."""
    values, matrix = trial.values, trial.dictionary.matrix
    if trial.step:
        curve = expit(values)
        (height,), explained = _NormalEquations.of([curve[None]], matrix, target).solved()
        slope = height * curve * (1 - curve)
        return np.array([slope, slope * values, curve]), slope, explained
    axis, nudge = _axis(values, _TURNED_KNOTS), 1e-5 * values.std()
    curve = axis.at(values).dense().T
    heights, explained = _NormalEquations.of([curve], matrix, target).solved()
    slope = (axis.at(values + nudge).times(heights[:, None])[:, 0] - heights @ curve) / nudge
    return curve, slope - slope.mean(), explained


def _sharpened(trial: TrialIndex, shift: float, growth: float, most: float) -> TrialIndex:
    """A step keeps a few rows on its slope for each weight, as nothing else could place it."""
    distances = np.abs(trial.values + shift)
    count = min(2 * len(trial.weights) + 4, len(distances) - 1)
    sharpest = 2 / max(np.partition(distances, count)[count], 1e-9)
    scale = min(np.exp(np.clip(1.5 * growth, -0.7, most)), sharpest)
    return replace(trial, weights=scale * trial.weights, offset=scale * (trial.offset + shift))

"""Greedy growth of a regression by rules, indices and splines, as a sample shows a need."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from streamsvd.engine import Array

from ..data.clusters import cluster_codes
from ..data.features import Feature
from ..data.rows import Batch
from .bases import Axis, Sieve
from .boxes import BoxSearch
from .indices import TRIAL_BYTES, Dictionary, IndexSearch, TrialIndex
from .learned import Box, Index, LearnedColumns, Polygon
from .polygons import PolygonSearch
from .projection import Gain, Projection, noise_limit
from .room import require_room
from .screening import Term
from .sparse_rows import SparseRows
from .variables import Variable

# The spline intervals of each term's variables. With 0 they are linear.
Terms = dict[Term, int]

_MOST_ROUNDS, _MOST_WIDE_ROUNDS = 24, 2
_MOST_LEVELS = 30
_MOST_CURVED_FUNCTIONS = 160
_MOST_TERM_COLUMNS = 150
_CLEARLY, _SHARP = 2, 0.01
# What turning a cut could gain by chance.
_PRICE_OF_SLANT = 3
_NO_BLOCK = SparseRows.of(np.empty((0, 0)))


@dataclass(frozen=True)
class Formula:
    """The `terms` of a regression. The last of its `variables` are the `learned` columns.

    No term may grow beyond `most_intervals`. `doubt` is a rough size of the correlation that the
    outcome's and the other targets' residuals still owe to the covariates.
    """

    variables: tuple[Variable, ...]
    terms: Terms
    learned: LearnedColumns = field(default_factory=LearnedColumns)
    most_intervals: int = 128
    doubt: float = 0.0

    @property
    def sieve(self) -> Sieve:
        terms = self.terms.items()
        return Sieve(
            tuple(tuple(self.variables[j].nuisance_axis(count) for j in t) for t, count in terms)
        )

    def with_terms(self, terms: Terms) -> "Formula":
        return replace(self, terms=self.terms | terms)


@dataclass(frozen=True)
class Regime:
    """A rule within which the variable at `position` has a curve of its own."""

    box: Box
    position: int


Content = Box | Index | Polygon | Regime | tuple[Term, int]
# Smooth terms come close to a regime, but a regime gets only two thirds of a smooth product.
_PREFERENCES: dict[type, float] = {Box: 1.05, tuple: 1.05, Regime: 1.25}


class Addition(NamedTuple):
    """A column to learn, or a term with its intervals. `price` is what its search could gain.

    A term's `gain` lacks its block, since there may be a candidate for every variable.
    """

    content: Content
    gain: Gain
    price: float

    @property
    def worth(self) -> float:
        return self.gain.total - noise_limit(self.gain.scores.size) - self.price

    @property
    def priority(self) -> float:
        """An index or an area can mimic a rule or a product, but leaves more to mend."""
        return self.worth * _PREFERENCES.get(type(self.content), 1)

    @property
    def is_faint(self) -> bool:
        return self.worth < _CLEARLY * (self.gain.total - self.worth)

    @property
    def shared(self) -> float:
        """The part of the gain that the outcome and the other targets have in common."""
        outcome, others = self.gain.scores[:, -1], self.gain.scores[:, :-1]
        by_chance = 1.5 * max(np.linalg.norm(outcome), np.linalg.norm(others))
        return float(max(np.linalg.norm(outcome @ others) - by_chance, 0))

    @property
    def misplaced(self) -> float:
        """The shared gain that a sharp step loses to the rows on its wrong side."""
        if isinstance(self.content, Polygon) or (
            isinstance(self.content, Index) and self.content.step
        ):
            step = self.gain.block.value[0]
            if (on_slope := np.sum(step * (1 - step))) < _SHARP * len(step):
                return float(self.shared * self.gain.rotation[0, 0] ** 2 * on_slope)
        return 0.0


def grow(
    formula: Formula,
    sample: Batch,
    targets: Array,
    room: int,
    index_intervals: int,
    apart: bool = False,
    narrows: bool = False,
) -> Formula:
    """Add the best candidate for as long as one helps rows that are held out, up to `room` columns.

    `targets` are as for `Projection`, and `apart` is as for `IndexSearch`. Each round asks for its
    memory. A search that `narrows` follows the first two targets first: the square of a dose has
    every product of its patterns, which would lead it astray. The others then get a few rounds, or
    all that are left in a table small enough for `apart`, which needs their power.
    """
    start, n_rows = formula.sieve, len(sample)
    features, choices = features_to_cut(formula.variables, sample), _index_axes(formula, sample)
    given = start.size
    tools = 6 * len(features) + 8 * sum(axis.size - 1 for axes in choices for axis in axes)
    require_room((12 * start.entries + tools + TRIAL_BYTES) * n_rows + 17 * given**2, n_rows)
    fit = Projection(start(sample), targets, cluster_codes(sample))
    raw = fit.unexplained(given)
    boxes = BoxSearch(features, sample)
    spanned = all(formula.terms.values())
    indices = IndexSearch(choices, sample, spanned, apart) if choices else None
    faint: list[float] = []
    misplaced, is_last = 0.0, False
    rounds, may_narrow = _MOST_ROUNDS, narrows and fit.residuals.shape[1] > 2
    while (rounds := rounds - 1) >= 0 and fit.residuals.size:
        require_room(TRIAL_BYTES * n_rows + 32 * _MOST_TERM_COLUMNS * fit.size, n_rows)
        candidates = _candidates(formula, sample, fit, fit.unexplained(given), boxes, indices)
        taken = _first_that_helps(candidates, formula, sample, fit, room, index_intervals)
        if taken is None and not fit.is_narrow:
            break
        if taken is None:
            fit.narrow(False)
            rounds, is_last = (rounds, False) if apart else (min(rounds, _MOST_WIDE_ROUNDS), True)
            continue
        if is_last and taken[0].is_faint:  # only a strong pattern in the others brings a bias
            break
        if may_narrow:  # only now, so that a search that finds nothing takes one round
            fit.narrow(True)
            may_narrow = False
            continue
        candidate, formula, sample, block = taken
        misplaced += candidate.misplaced
        faint += [candidate.shared] if candidate.is_faint else []
        is_first = fit.size == given
        fit.extend(block)
        is_curve = isinstance(candidate.content, Index) and not candidate.content.step
        del taken, candidate, block  # the next round makes as many again
        # Where anything is missed, it may be a count of conditions, as in "two of five".
        if indices and is_first and len(axes := boxes.steps(raw)) > 2:
            indices.add(axes)
        if is_curve:
            del boxes
            boxes = BoxSearch(features_to_cut(formula.variables, sample), sample)
    # One pattern that barely shows may be all there is. Several suggest others that do not show.
    return replace(formula, doubt=(misplaced + sum(sorted(faint)[:-1])) / len(sample))


def _first_that_helps(
    candidates: Iterable[Addition],
    formula: Formula,
    sample: Batch,
    fit: Projection,
    room: int,
    index_intervals: int,
) -> tuple[Addition, Formula, Batch, SparseRows] | None:
    """With the larger formula, the sample with any new column, and the new part of the design."""
    for candidate in sorted(candidates, key=lambda candidate: -candidate.priority):
        if candidate.worth > 0 and candidate.gain.total:
            larger, rows, term = _added(formula, sample, candidate.content, index_intervals)
            block, gain = replace(larger, terms=term).sieve(rows), candidate.gain
            gain = gain._replace(block=block) if gain.block is _NO_BLOCK else gain
            if larger.sieve.size <= room and fit.held_out(gain) > candidate.price:
                return candidate, larger, rows, block
    return None


def _candidates(
    formula: Formula,
    sample: Batch,
    fit: Projection,
    unexplained: Array,
    boxes: BoxSearch,
    indices: IndexSearch | None,
) -> Iterator[Addition]:
    def splines(term: Term, count: int) -> Iterator[Addition]:
        sieve = replace(formula, terms={term: count}).sieve
        fills = all(formula.variables[j].n_values >= 4 * count for j in term if count > 1)
        fills &= count <= formula.most_intervals
        if fills and sieve.size <= min(_MOST_TERM_COLUMNS, len(sample) // 20):
            price = 2 * len(term) * np.log(len(formula.variables)) + 2
            yield Addition((term, count), fit.gain(sieve(sample))._replace(block=_NO_BLOCK), price)

    for term, count in formula.terms.items():
        if len(term) == 1 and count < 2 and formula.variables[term[0]].nuisance_axis(1).size > 2:
            yield from splines(term, count + 1)
    if found := boxes.best(fit, unexplained):
        box, gain = found
        alike = [Addition(box, gain, boxes.price * len(box.cuts) + 4)]
        # Rules would fit a smooth surface too, but only a great many of them.
        names = {name for name, _ in box.features}
        term = tuple(j for j, variable in enumerate(formula.variables) if variable.name in names)
        if alike[0].worth > -boxes.price and len(term) <= 3:
            now = formula.terms.get(term)
            for finer in (0, 1, 2) if now is None else (2 * now or 1, 4 * now or 2):
                alike += splines(term, finer)
        yield from alike
        side, matters = boxes.price + _PRICE_OF_SLANT, any(each.worth > 0 for each in alike)
        if matters and (area := PolygonSearch(sample, fit, side).near(box, unexplained)):
            yield Addition(*area, side * len(area[0].offsets) + 4)
    if bent := boxes.best_for_slope(fit.residuals):
        position = [variable.name for variable in formula.variables].index(bent[1])
        larger, rows, terms = _added(formula, sample, regime := Regime(bent[0], position), 1)
        price = boxes.price + 2 * np.log(len(formula.variables)) + 4
        yield Addition(regime, fit.gain(replace(larger, terms=terms).sieve(rows)), price)
    if indices is not None:
        yield from (Addition(*found) for found in indices.best(fit, unexplained))


def _added(
    formula: Formula, sample: Batch, addition: Content, index_intervals: int
) -> tuple[Formula, Batch, Terms]:
    """The larger formula, the sample with any new column, and the new term."""
    if isinstance(addition, tuple):
        return formula.with_terms(dict([addition])), sample, dict([addition])
    if isinstance(addition, Regime):
        larger, sample, _ = _added(formula, sample, addition.box, index_intervals)
        product: Terms = {(addition.position, len(formula.variables)): 1}
        return larger.with_terms(product), sample, product
    is_curve = isinstance(addition, Index) and not addition.step
    name = f"<learned {'index' if is_curve else 'rule'} {len(formula.learned) + 1}>"
    sample = LearnedColumns(((name, addition),))(sample)
    variable = Variable(name, Axis(name, 1, (0.0, 1.0)), (0.0, 1.0), 0.0, 1.0)
    if is_curve:
        variable = Variable.of_numbers(name, sample[name], sample[name].min(), sample[name].max())
    term: Terms = {(len(formula.variables),): max(min(index_intervals, variable.n_values // 4), 1)}
    learned = LearnedColumns((*formula.learned.columns, (name, addition)))
    larger = replace(formula, variables=(*formula.variables, variable), learned=learned)
    return larger.with_terms(term), sample, term


def features_to_cut(variables: Sequence[Variable], sample: Batch) -> list[Feature]:
    """What a rule may cut: numbers, and the commonest levels of categories."""
    features: list[Feature] = []
    for variable in variables:
        if variable.is_category:
            present = sample.factorize(variable.name)[1]
            levels = [level for level in variable.typical[:_MOST_LEVELS] if level in present]
            features += [(variable.name, level) for level in levels if len(present) > 1]
        elif np.ptp(sample[variable.name]):
            features.append((variable.name, None))
    return features


def linear_prediction(variables: Sequence[Variable], sample: Batch, target: Array) -> Index | None:
    """With variance 1; None if it is constant."""
    axes = [variable.nuisance_axis(0) for variable in _for_indices(variables, sample)]
    if not axes:
        return None
    dictionary = Dictionary.of(axes, sample)
    weights = dictionary.matrix @ (target - target.mean())
    return TrialIndex(dictionary, weights).column() if weights.any() else None


def _for_indices(variables: Sequence[Variable], sample: Batch) -> list[Variable]:
    return [
        variable
        for variable in variables
        if features_to_cut([variable], sample) and variable.nuisance_axis(0).size <= _MOST_LEVELS
    ]


def _index_axes(formula: Formula, sample: Batch) -> list[list[Axis]]:
    """The choices of an `IndexSearch`, if there are any."""
    usable = _for_indices(formula.variables, sample)
    if len(usable) < 2:
        return []
    choices = [[variable.nuisance_axis(0) for variable in usable]]
    for count in (5, 3, 1)[len(sample) < 10_000 :]:
        curved = [variable.nuisance_axis(count) for variable in usable]
        if sum(axis.size - 1 for axis in curved) <= min(_MOST_CURVED_FUNCTIONS, len(sample) // 30):
            choices += [curved] if curved != choices[0] else []
            break
    return choices

"""The search for a rule, such as "under 55 and with children", that a regression has missed.

Binned sums propose each move, and the exact gain over the regression decides on it. Cuts end
between two neighbouring values, since the rows on the wrong side of one are confounded.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array

from ..data.features import Feature, encode
from ..data.rows import Batch
from .bases import Axis
from .learned import Box
from .projection import Gain, Projection
from .sparse_rows import SparseRows

_BINS, _BINS_FOR_PAIRS = 48, 12
_MOST_FEATURES_FOR_PAIRS = 60
_MOST_CONDITIONS = 40
_LEAST_ROWS = 5
# A step explains at most three quarters of a line, and a line that much of a step.
_STEP_OVER_LINE = 0.9


class Condition(NamedTuple):
    feature: int
    cut: float
    above: bool


Rule = tuple[Condition, ...]


class BoxSearch:
    """The sample's `features`, sorted and binned."""

    def __init__(self, features: Sequence[Feature], sample: Batch) -> None:
        self._features, self._n_rows = list(features), len(sample)
        self._values: list[Array] = []
        for name, group in groupby(features, lambda feature: feature[0]):
            own = list(group)
            is_number = own[0][1] is None
            self._values += [sample[name]] if is_number else list(encode(sample, own).astype("u1"))
        self._order = np.empty((len(features), len(sample)), np.int32)
        self._edges = np.full((len(features), _BINS), np.inf)
        self._bins = np.empty((len(sample), len(features)), np.uint8)
        ranks = np.arange(1, _BINS) * len(sample) // _BINS
        for position, values in enumerate(self._values):
            self._order[position] = order = np.argsort(values)
            ordered = values[order]
            # The value below the largest is an edge too, or a rare flag would have no cut.
            edges = ordered[np.minimum(ranks, np.searchsorted(ordered, ordered[-1]) - 1)]
            edges[-1] = edges[-1] if edges[0] < edges[-1] else ordered[ordered < ordered[-1]][-1]
            self._edges[position, :-1] = edges
            self._bins[order, position] = np.searchsorted(edges, ordered)
        cuts = np.array([len(np.unique(edges)) - 1 for edges in self._edges])
        self._is_graded = np.array(
            [np.count_nonzero(np.bincount(bins)) > 2 for bins in self._bins.T], bool
        )
        #: The gain that the best of all cuts could have by chance.
        self.price = 2 * np.log(cuts.sum() + 1)

    def best(self, fit: Projection, unexplained: Array) -> tuple[Box, Gain] | None:
        """`unexplained` still has the additive effects, which show a rule's first conditions."""
        starts = [self._peeled(unexplained), self._jump(fit.residuals), self._corner(fit.residuals)]
        found = [self._improved(fit, rule) for rule in dict.fromkeys(starts) if rule]
        if not found:
            return None
        rule, gain = max(found, key=self._worth)
        features, cuts, above = zip(*rule, strict=True)
        return Box(tuple(self._features[j] for j in features), cuts, above), gain

    def best_for_slope(self, residuals: Array) -> tuple[Box, str] | None:
        """A cut at which the slope in another number changes beyond chance, and that number."""
        best, found, sloped = 3 * self.price, None, self._paired(residuals)
        for j in sloped[self._is_graded[sloped]]:
            ranks = self._bins[:, j] - self._bins[:, j].mean()
            products = residuals * (ranks / ranks.std())[:, None]
            products -= products.mean(axis=0)
            counts, sums = self._below((), products)
            scores = _contrast(sums, counts, len(products)).max(axis=1)
            scores[j] = 0
            if scores.max() > best:
                best, found = scores.max(), (int(scores.argmax()), j, products)
        if found is None:
            return None
        feature, j, products = found
        _, below, above = self._best_cut(feature, products)
        return Box((self._features[feature],), ((below + above) / 2,), (True,)), self._features[j][
            0
        ]

    def steps(self, targets: Array) -> list[Axis]:
        """For each number at which the centred `targets` jump, an axis that steps there."""
        axes = []
        for feature, (name, level) in enumerate(self._features):
            score, below, above = self._best_cut(feature, targets)
            values = self._values[feature]
            line = np.sum(((values - values.mean()) @ targets) ** 2) / (values.var() * len(values))
            if level is None and score > max(2 * self.price, _STEP_OVER_LINE * line):
                knots = np.unique([values.min(), below, above, values.max()])
                axes.append(Axis(name, 1, tuple(knots.tolist())))
        return axes

    def _best_cut(self, feature: int, targets: Array) -> tuple[float, float, float]:
        """The largest contrast of the centred `targets`, and the values on its two sides."""
        order, counts = self._order[feature].astype(np.intp), np.arange(1, len(targets))
        ordered = self._values[feature][order]
        scores = _contrast(np.cumsum(targets[order], axis=0)[:-1], counts, len(targets))
        scores *= ordered[1:] > ordered[:-1]
        end = scores.argmax()
        return float(scores[end]), float(ordered[end]), float(ordered[end + 1])

    def _paired(self, residuals: Array) -> Array:
        """The features to try in pairs. An interaction also shows in the residuals' spread."""
        if len(self._features) <= _MOST_FEATURES_FOR_PAIRS:
            return np.arange(len(self._features))
        counts, sums = self._below((), residuals**2 - 1)
        spread = _contrast(sums, counts, len(residuals)).max(axis=1)
        return np.sort(np.argsort(-spread)[:_MOST_FEATURES_FOR_PAIRS])

    def _worth(self, scored: tuple[Rule, Gain]) -> float:
        return float(scored[1].total - self.price * len(scored[0]))

    def _inside(self, rule: Rule) -> Array:
        inside = np.ones(self._n_rows, bool)
        for feature, cut, above in rule:
            inside &= (self._values[feature] > cut) == above
        return inside

    def _scored(self, fit: Projection, rule: Rule) -> tuple[Rule, Gain]:
        return rule, fit.gain(SparseRows.of(self._inside(rule)[None].astype(float)))

    def _below(self, rule: Rule, targets: Array) -> tuple[Array, Array]:
        """Within the rule: counts (features, bins) and sums of the targets, up to each edge."""
        sums = np.zeros((*self._edges.shape, targets.shape[1] + 1))
        _add_to_bins(self._bins, np.flatnonzero(self._inside(rule)), targets, sums)
        sums = sums.cumsum(axis=1)
        return sums[..., -1], sums[..., :-1]

    def _condition(self, scores: Array, above: bool) -> Condition:
        feature, edge = np.unravel_index(scores.argmax(), scores.shape)
        return Condition(int(feature), float(self._edges[feature, edge]), above)

    def _peeled(self, targets: Array) -> Rule:
        """Add the condition that sets the rule's mean most apart, while one does."""
        rule: Rule = ()
        reached, n_rows = 0.0, len(targets)
        while len(rule) < _MOST_CONDITIONS:
            counts, sums = self._below(rule, targets)
            sides = [
                _contrast(sums, counts, n_rows),
                _contrast(sums[:, -1:] - sums, counts[:, -1:] - counts, n_rows),
            ]
            if not rule:  # either side has the same contrast, but only one may lead further
                first = self._condition(sides[0], False)
                rule = self._most_divided(targets, [(first,), (first._replace(above=True),)])
                reached = sides[0].max()
                continue
            above = bool(sides[1].max() > sides[0].max())
            if sides[above].max() < reached + self.price:
                break
            rule, reached = (*rule, self._condition(sides[above], above)), sides[above].max()
        return rule

    def _split(self, rule: Rule, targets: Array) -> tuple[float, Condition]:
        """The best cut of the rule's rows, and its contrast."""
        counts, sums = self._below(rule, targets)
        total = max(counts[0, -1], 1)
        scores = _contrast(sums - counts[..., None] * sums[0, -1] / total, counts, total)
        return float(scores.max()), self._condition(scores, False)

    def _most_divided(self, targets: Array, rules: Sequence[Rule]) -> Rule:
        return max(rules, key=lambda rule: self._split(rule, targets)[0])

    def _jump(self, residuals: Array) -> Rule:
        """The edge at which residuals differ most between the two bins on either side."""
        counts, sums = self._below((), residuals)
        edges = np.arange(_BINS)
        before, after = np.maximum(edges - 1, 0), np.minimum(edges + 3, _BINS)
        counts, sums = np.pad(counts, ((0, 0), (1, 0))), np.pad(sums, ((0, 0), (1, 0), (0, 0)))
        left, right = counts[:, 1:] - counts[:, before], counts[:, after] - counts[:, 1:]
        whole = np.maximum(left + right, 1)
        shares = (left / whole)[..., None]
        steps = sums[:, 1:] - sums[:, before] - shares * (sums[:, after] - sums[:, before])
        scores = _contrast(steps, left, whole)
        return (self._condition(scores, True),) if scores.max() > 0 else ()

    def _corner(self, residuals: Array) -> Rule:
        """The two cuts whose product the residuals follow best."""
        chosen, step = self._paired(residuals), _BINS // _BINS_FOR_PAIRS
        coarse = np.ascontiguousarray((self._bins[:, chosen].T + step - 1) // step)
        first, first_edge, second, second_edge = _best_corner(coarse, residuals)
        if first < 0:
            return ()
        ends = [(int(chosen[first]), first_edge * step), (int(chosen[second]), second_edge * step)]
        (a, a_cut), (b, b_cut) = ((j, float(self._edges[j, edge])) for j, edge in ends)
        sides = [(i, j) for i in (False, True) for j in (False, True)]
        corners = [(Condition(a, a_cut, i), Condition(b, b_cut, j)) for i, j in sides]
        return self._most_divided(residuals, corners)

    def _improved(self, fit: Projection, rule: Rule) -> tuple[Rule, Gain]:
        best = self._scored(fit, rule)
        for _ in range(_MOST_CONDITIONS):
            if best[1].total < self.price:
                break
            for moved in self._moves(fit, *best):
                if self._worth(trial := self._scored(fit, moved)) > self._worth(best) + 0.5:
                    best = trial
                    break
            else:
                break
        return best

    def _moves(self, fit: Projection, rule: Rule, gain: Gain) -> Iterator[Rule]:
        """The rule with its cuts moved, with one more, and with the weakest left out."""
        residuals = fit.residuals - fit.fitted(gain)
        height = (gain.rotation @ gain.scores)[0]
        # With the rest of the fit held, a row lowers the error by being inside if this is positive.
        votes = residuals @ height / (height @ height) + self._inside(rule) - 0.5
        moved, losses = rule, []
        for position in range(len(rule)):
            before, after = moved[:position], moved[position + 1 :]
            condition, loss = self._recut(rule[position], self._inside(before + after), votes)
            moved = (*before, condition, *after)
            losses.append(loss)
        if (self._inside(moved) != self._inside(rule)).any():
            yield moved
        contrast, condition = self._split(rule, residuals)
        if contrast > self.price / 2:
            yield (*rule, condition)
            yield (*rule, condition._replace(above=True))
        if len(rule) > 1:
            weakest = int(np.argmin(losses))
            yield rule[:weakest] + rule[weakest + 1 :]

    def _recut(self, condition: Condition, others: Array, votes: Array) -> tuple[Condition, float]:
        """The cut with most votes among the rows that meet the `others`, and its lead over none."""
        order = self._order[condition.feature].astype(np.intp)
        order = order[others[order]][:: -1 if condition.above else 1]
        values, totals = self._values[condition.feature][order], np.cumsum(votes[order])
        ends = np.flatnonzero(values[1:] != values[:-1])
        if not len(ends):
            return condition, 0.0
        end = ends[totals[ends].argmax()]
        cut = float(values[end] + values[end + 1]) / 2
        return condition._replace(cut=cut), float(totals[end] - totals[-1])


def _contrast(sums: Array, counts: Array, total: Array | float) -> Array:
    """The chi-squared statistic of centred `sums` over `counts` of `total` rows."""
    enough = (counts >= _LEAST_ROWS) & (total - counts >= _LEAST_ROWS)
    return np.asarray(enough * (sums**2).sum(-1) / np.maximum(counts * (1 - counts / total), 1))


@engine.kernel
def _add_to_bins(bins: Array, rows: Array, targets: Array, sums: Array) -> None:
    for row in rows:
        for feature in range(bins.shape[1]):
            slot = bins[row, feature]
            for target in range(targets.shape[1]):
                sums[feature, slot, target] += targets[row, target]
            sums[feature, slot, targets.shape[1]] += 1


@engine.kernel
def _best_corner(bins: Array, residuals: Array) -> tuple[int, int, int, int]:
    """Two features and a bin of each, by the interaction contrast of their four quadrants."""
    size, count = _BINS_FOR_PAIRS + 1, residuals.shape[1]
    table, best, found = np.empty((size, size, count + 1)), 0.0, (-1, 0, 0, 0)
    for first in range(len(bins)):
        for second in range(first):
            table[:] = 0
            for row in range(len(residuals)):
                cell = table[bins[first, row], bins[second, row]]
                for target in range(count):
                    cell[target] += residuals[row, target]
                cell[count] += 1
            for target in range(count + 1):
                for i in range(size):
                    for j in range(1, size):
                        table[i, j, target] += table[i, j - 1, target]
                for i in range(1, size):
                    for j in range(size):
                        table[i, j, target] += table[i - 1, j, target]
            for i in range(size - 1):
                for j in range(size - 1):
                    both, left, low = table[i, j], table[i, size - 1], table[size - 1, j]
                    whole = table[size - 1, size - 1]
                    a, b, c = both[count], left[count] - both[count], low[count] - both[count]
                    d = whole[count] - a - b - c
                    if min(a, b, c, d) < _LEAST_ROWS:
                        continue
                    score = 0.0
                    for k in range(count):
                        last = whole[k] - left[k] - low[k] + both[k]
                        sides = (left[k] - both[k]) / b + (low[k] - both[k]) / c
                        score += (both[k] / a + last / d - sides) ** 2
                    score /= 1 / a + 1 / b + 1 / c + 1 / d
                    if score > best:
                        best, found = score, (first, i, second, j)
    return found

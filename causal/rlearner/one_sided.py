"""Kinds of row whose dose is all but settled, so that the population's curve is a guess there."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamsvd.engine import Array

from ..data.clusters import cluster_codes, design_effect
from ..data.rows import Batch, Folds, Level
from ..splines.bases import Axis
from ..splines.regression import Choice
from ..splines.search import linear_prediction
from .sample import StratumSample

# Of the rows, by weight. Most scores have a thin end, which should not bring a warning.
_MOST_SHARE = 0.1
# Rows hardly ever get a dose if they get it this many times more seldom than all rows do.
_RARER = 25
# Along a smooth score, the next rows have well under this share of the overall rate.
_SUDDEN = 0.6
_LEAST_FREE_ROWS = 100
# Clusters that share a dose count as one. A gap of fewer may be chance.
_LEAST_CLUSTERS = 5


class OneSided(NamedTuple):
    """The `share` of rows that nearly always have the `value`, or hardly ever if it is the
    reference or one of two. They are `barred` if a rule seems to keep them from any other dose,
    and not the mere tail of a score.
    """

    share: float
    value: Level
    barred: bool = False


def find_one_sided(
    sample: StratumSample, rows: Batch, dose: Axis, reference: Level, choice: Choice | None
) -> tuple[OneSided | None, Batch]:
    """The worst among the `dose`'s own values, if it matters, and the rows not barred."""
    needed = dose.knots[0] if dose.size == 2 else dose.matching(reference)
    values = dose.own_values[:1] if dose.size == 2 else dose.own_values
    codes = rows.codes(dose.name, values) if values else np.empty(0)
    marks = {value: codes == code for code, value in enumerate(values)}
    marks = {
        v: mark for v, mark in marks.items() if v == needed or _share(rows, mark) > _MOST_SHARE
    }
    if not marks:
        return None, rows
    targets, variables = np.array(list(marks.values()), float), list(sample.covariates.values())
    # Lines have little noise, and the regression follows bands, rules and large categories.
    lines = (linear_prediction(variables, rows, target) for target in targets)
    predictions = [[line(rows) if line else np.zeros(len(rows)) for line in lines]]
    if choice is not None:
        predictions.append(list(_from_other_half(choice, rows, targets, sample.folds.seed)))
    worst, barred = OneSided(0.0, needed), np.zeros(len(rows), bool)
    for scores in predictions:
        for (value, mark), score in zip(marks.items(), scores, strict=True):
            sides = [(~mark, -score), (mark, score)][: 1 + (value == needed)]
            ends = [_bare(rows, *side) for side in sides]
            if (share := _share(rows, np.any(ends, axis=0))) > worst.share:
                worst = OneSided(share, value)
            # Rows that only lack the reference can still be compared at other doses.
            for side, end in list(zip(sides, ends, strict=True))[: 1 + (dose.size == 2)]:
                if _share(rows, end) > _MOST_SHARE and _stops_suddenly(*side, end):
                    barred |= end
    if worst.share <= _MOST_SHARE:
        return None, rows
    if not barred.any() or np.count_nonzero(~barred) < _LEAST_FREE_ROWS:
        return worst, rows
    return worst._replace(barred=True), rows.where(~barred)


def _share(rows: Batch, marked: Array) -> float:
    return float(np.average(marked, weights=rows.weights))


def _stops_suddenly(marked: Array, scores: Array, bare: Array) -> bool:
    """Whether the rows just beyond the `bare` ones are `marked` about as often as all rows are."""
    beyond = marked[~bare][np.argsort(scores[~bare])]
    return bool(beyond[: len(beyond) // 10 + 1].mean() > _SUDDEN * marked.mean())


def _from_other_half(choice: Choice, rows: Batch, targets: Array, seed: int) -> Array:
    """A fit to the rows themselves would take a small level's chance gaps for a rule."""
    halves, predicted = Folds(2, seed).for_sample(rows)(rows), targets.copy()
    for own in halves == 0, halves == 1:
        left = choice.unexplained(replace(rows, weights=1.0 * ~own), targets)
        predicted[:, own] -= left[:, own]
    return predicted


def _bare(rows: Batch, marked: Array, scores: Array) -> Array:
    """The rows whose `scores` are so low that hardly any such row is `marked`."""
    order = np.argsort(scores)
    expected = np.arange(1, len(order) + 1) * marked.mean()
    is_bare = _RARER * (np.cumsum(marked[order]) + 1) <= expected
    rows_a_cluster = design_effect(cluster_codes(rows), 1.0 * marked[:, None])
    is_bare &= expected >= _LEAST_CLUSTERS * rows_a_cluster
    is_bare[:-1] &= np.diff(scores[order]) != 0  # rows that are alike count together
    return np.asarray(scores <= scores[order][is_bare].max(initial=-np.inf))

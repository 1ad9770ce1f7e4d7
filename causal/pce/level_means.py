"""Categories that are too large for indicators: their levels' means stand in for them.

The means are of the treatment, the intermediate and the other covariates, and count the row
itself. If levels shift the treatment's log odds and the intermediate, those means hold all that the
level's rows say of the shifts. Given them, a row's treatment and intermediate are then unrelated to
its level, however few rows that has (Mundlak 1978; Arkhangelsky and Imbens 2024). Means that leave
the row out are only noisy signs of the level, and leave part of its confounding.

With two such columns, the means are the fitted values of a regression on both.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import logit, ndtr

from streamsvd import engine
from streamsvd.engine import Array, InputError, Panel

from ..data.clusters import lowest_keys, spread_of_sums
from ..data.features import Feature, Standardized, describe, pseudo_inverse
from ..data.fixed_effects import CLEARLY_LARGER, FixedEffects, LevelTile
from ..data.held import HeldFit, require_held_room
from ..data.learners import is_learner
from ..data.rows import Batch, Level
from ..data.sorting import sorted_copies
from ..data.study import RowCopy, Study, Total
from ..data.survey import MOST_LEVELS, Group, pooled
from ..reporting import BiasWarning, OverlapWarning
from .copulas import GAUSSIAN
from .settings import PCESettings
from .setup import Arms

_LEAST_ROWS, _LEAST_FOR_ANY_COPULA, _MOST_LEFT_OUT = 4, 50, 0.5
_MOST_INDICATORS, _LEAST_SHARE = 20, 0.005
_SCORES = np.linspace(-3, 3, 13)
_DIGITS, _NOTABLE_SHARE = 6, 0.05
# Where levels also change the effect or the noise, simulations show a bias of up to about this,
# times the outcome's standard deviation, over the rows of a level.
_BIAS = 0.1


@dataclass(frozen=True)
class Averaged:
    """What is averaged: the treatment, the intermediate's normal score in its arm, and `others`.

    The score serves where the intermediate is skewed. `quantiles` are each arm's, at `_SCORES`.
    """

    absorbed: str
    treatment: str
    arms: tuple[Level, Level]
    intermediate: str
    quantiles: Array
    others: Standardized

    @classmethod
    def of(cls, arms: Arms, whole: Group, absorbed: str) -> "Averaged":
        layout = arms.layout
        features = layout.standardized.features[:-1]
        counts = {f: whole.levels[f[0]][f[1]] for f in features if f[1] is not None}
        rare = sorted(counts, key=lambda feature: -counts[feature])[_MOST_INDICATORS:]
        kept: list[Feature] = [feature for feature in features if feature not in rare]
        others = Standardized.of(whole.scatter.over(kept))
        values = (group.sample[layout.intermediate] for group in arms.groups)
        quantiles = np.array([np.quantile(own, ndtr(_SCORES)) for own in values])
        return cls(absorbed, layout.treatment, layout.arms, layout.intermediate, quantiles, others)

    @property
    def count(self) -> int:
        return 2 + len(self.others.features)

    @property
    def names(self) -> list[str]:
        """Of the new covariates: the means, the treated share's log odds, and 1 over the rows."""
        means = [repr(self.treatment), f"the score of {self.intermediate!r}"]
        means += map(describe, self.others.features)
        columns = [*(f"mean of {name}" for name in means), "odds of treatment", "1 / rows"]
        return [f"<{column} by {self.absorbed}>" for column in columns]

    def arm(self, rows: Batch) -> Array:
        return rows.codes(self.treatment, self.arms)

    def __call__(self, rows: Batch, span: slice = slice(None)) -> Array:
        """Shape (rows, count), or that `span` of its columns."""
        arm, values = self.arm(rows), rows[self.intermediate]
        scores = np.choose(arm, [np.interp(values, own, _SCORES) for own in self.quantiles])
        return np.ascontiguousarray(np.vstack([arm, scores, self.others(rows)[1:]])[span].T)


@dataclass(frozen=True)
class RowsWithMeans:
    """A `RowCopy` of the sorted rows that have both arms in their level, with those means."""

    sorted_rows: RowCopy
    effects: FixedEffects
    averaged: Averaged
    held: Panel | None
    names: tuple[str, ...]
    height: int

    def fold(
        self,
        name: str,
        visit: Callable[[Batch], Total],
        combine: Callable[[Total, Total], Total],
        most_tasks: int,
    ) -> Total:
        def on_block(block: Batch) -> Any:
            tiles = self.effects.tiles(block, self.height, self.height)
            return engine.combined((visit(self._with_means(tile)) for tile in tiles), combine)

        found: Total = self.sorted_rows.fold(name, on_block, combine, most_tasks)
        return found

    def _with_means(self, tile: LevelTile) -> Batch:
        rows = tile.rows
        residuals = (values := self.averaged(rows)).copy()
        tile.subtract_held(self.held, residuals)
        tile.demean(residuals)
        means = np.ascontiguousarray((values - residuals).T)
        own = np.bincount(tile.runs, rows.weights_or_ones**2) * tile.inverses**2
        # Rounding errors in a mean that all levels share would give away the row's own value.
        means = means.round(_DIGITS)
        odds = logit(means[0].clip(_LEAST_SHARE, 1 - _LEAST_SHARE))
        added = [*means, odds, own.round(_DIGITS)[tile.runs]]
        columns = rows.columns | dict(zip(self.averaged.names, added, strict=True))
        return replace(rows, columns={name: columns[name] for name in self.names})


def with_level_means(
    study: Study, arms: Arms, require_room: Callable[[Study, int], None]
) -> tuple[Study, Arms]:
    """For `arms` that left out some large covariates: a study of sorted rows, and its survey.

    `require_room` refuses a fit with that many more columns. Without clusters of its own, the
    study is clustered by the column that has most levels, unless the other gives larger errors.
    """
    settings, layout, seed = arms.settings, arms.layout, study.folds.seed
    rate = settings.sample_size / study.table.shape[0]
    whole = pooled(*arms.groups, seed, 1.0, study.names)
    large = sorted(arms.large, key=whole.n_levels, reverse=True)
    sample = Batch.join(whole.pieces).thinned(seed, 2000, rate)
    effects = replace(FixedEffects.of(tuple(large), sample, whole.count), varying=layout.treatment)
    _require_valid(settings, effects, sum(map(whole.n_levels, large)) / whole.count)
    has_choice = study.clusters is None and len(large) > 1
    if study.clusters is None:
        study = study.clustered_by(large[0], lowest_keys(whole.keys[large[0]]))
    averaged = Averaged.of(arms, whole, str(effects))
    require_room(study, len(averaged.names))
    scratch = require_held_room(study, effects, whole, averaged.count)
    kept = [name for name in study.names if name not in large]
    plan = effects.sort_plan(study, whole, kept, lambda rows: rows)
    study = sorted_copies(study, (), {(): plan}, scratch)[()]

    effects, n_used = _in_both_arms(study, effects, averaged, large)
    squares = np.full(averaged.count, float(whole.count))
    held = HeldFit.of(study, effects, averaged, squares).times(np.eye(averaged.count))
    names = (*kept, *averaged.names)
    study = replace(
        study,
        names=names,
        categories=study.categories.difference(large),
        continuous=frozenset(names),
    )
    height = min(engine.current_plan().items_a_task(2 * study.row_bytes, 500), 1 << 16)

    def with_means(study: Study) -> Study:
        assert study.copy is not None
        copy = RowsWithMeans(study.copy, effects, averaged, held, names, height)
        return replace(study, copy=copy)

    roles = {"treatment": [layout.treatment], "intermediate": [layout.intermediate]}
    covariates = [*dict.fromkeys(name for name, _ in layout.covariates), *averaged.names]
    roles |= {"outcome": [layout.outcome], "covariates": covariates}
    sorted_study, study = study, with_means(study)
    arms = Arms.of(study, settings, roles, layout.arms[1])
    if has_choice:
        other = with_means(effects.clustered_by_second(sorted_study, whole.keys[large[1]]))
        variance = partial(_variance_by_cluster, arms, averaged.names[0])
        if variance(other) > CLEARLY_LARGER * variance(study):
            study, arms = other, Arms.of(other, settings, roles, layout.arms[1])
    # The last covariate is each row's part in the mean of its run.
    own_share = float(arms.layout.standardized.centre[-3]) + effects.n_held / n_used
    _require_valid(settings, effects, own_share)
    return study, replace(arms, own_share=own_share)


def _in_both_arms(
    study: Study, effects: FixedEffects, averaged: Averaged, large: list[str]
) -> tuple[FixedEffects, int]:
    """The `effects` without the levels that have one arm, and the rows that are left."""
    effects, census = effects.with_both_sides(study, averaged.arm).census(study, lambda _: [])
    if (left_out := 1 - census.n_used / census.n_rows) > _MOST_LEFT_OUT:
        raise InputError(
            f"{left_out:.0%} of rows have a level of {' or '.join(map(repr, large))} that occurs "
            f"in only one arm of {averaged.treatment!r}, so the treatment cannot be told from the "
            "level. If whole levels were treated, pass their column as `cluster` and not as a "
            "covariate, and adjust for columns that describe them."
        )
    return effects, census.n_used


def _variance_by_cluster(arms: Arms, treated_share: str, study: Study) -> float:
    """In proportion to that of a linear estimate of the average effect. One pass."""
    clusters, width = study.clusters, arms.layout.width
    assert clusters is not None
    slopes = np.array([pseudo_inverse(g[:width, :width]) @ g[:width, -1] for g in arms.grams])

    def visit(rows: Batch) -> Array:
        tile, weights = arms.layout(rows), rows.weights_or_ones
        errors = tile.outcome - np.choose(tile.arm, slopes @ tile.design)
        scores = weights * errors * (tile.arm - rows[treated_share])
        return clusters.sums(rows, np.array([scores, weights]))

    sums = study.total("noise", visit)
    return float(spread_of_sums(sums[:, :1], sums[:, 1])[0, 0])


def level_concerns(before: Arms, after: Arms, se: Array) -> Iterator[Warning]:
    """What to warn about, given the arms without and with the means, and the standard errors."""
    named = " and ".join(map(repr, before.large))
    if after.count < (1 - _NOTABLE_SHARE) * before.count:
        yield OverlapWarning(
            f"{before.count - after.count:,} of {before.count:,} rows were left out, as their "
            f"level occurs in only one arm. The effects are those in the other levels of {named}."
        )
    if (se < (bias := _BIAS * after.own_share * after.layout.standardized.scale[-1])).any():
        yield BiasWarning(
            f"There are only about {1 / after.own_share:.0f} rows for each level of {named}. If "
            "levels do more than shift the treatment, the intermediate and the outcome, estimates "
            f"may be off by about {bias:.2g}, which is more than some standard errors."
        )


def _require_valid(settings: PCESettings, effects: FixedEffects, own_share: float) -> None:
    """`own_share` is a typical row's part in its own means."""
    rows = f"There are about {1 / own_share:.1f} rows for each level of {effects}"
    if not (settings.propensity_model is None or is_learner(settings.propensity_model)):
        raise InputError(
            f"With more than {MOST_LEVELS} levels of {effects}, the propensity is that given the "
            "treated share of the row's level, which differs from a known one. Leave out "
            "`propensity_model`."
        )
    if own_share * _LEAST_ROWS > 1.05:  # levels may have been counted roughly
        raise InputError(
            f"{rows}, and the intermediate's law within a level needs at least {_LEAST_ROWS}. "
            "Adjust for columns that describe the levels instead, and pass one as `cluster`."
        )
    for copula in settings.copulas:
        if copula.family != GAUSSIAN and own_share * _LEAST_FOR_ANY_COPULA > 1.05:
            raise InputError(
                f"{rows}. With fewer than {_LEAST_FOR_ANY_COPULA}, only a Gaussian copula can be "
                f"corrected for the error in their means, and not {copula}."
            )
        if copula.family == GAUSSIAN and copula.parameter <= 2 * own_share - 1:
            raise InputError(
                f"{rows}, so the copula's correlation must be above {2 * own_share - 1:.2f}."
            )

"""Loc.PCE between its passes: check what the survey found, and fit the nuisance models."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array

from ..data.features import Moments, Standardized, describe, expit, features_of, fit_logistic
from ..data.learners import cross_fit, is_learner, lowest_keys
from ..data.rows import Folds, Level, Rows, show
from ..data.survey import Group, Key
from .copulas import GAUSSIAN
from .nuisances import Layout, Nuisances, Tile
from .windows import CENTRE, DENSITY, WEIGHT, Windows

_MOST_NODES = 256


@dataclass(frozen=True)
class Arms:
    """The survey of the control and the treated arm, with their standardised Gram matrices."""

    layout: Layout
    groups: tuple[Group, Group]
    grams: Array

    @classmethod
    def of(
        cls, found: dict[Key, Group], treatment: str, treated: Level | None, names: Sequence[str]
    ) -> "Arms":
        """`names` are the covariates, then the intermediate and the outcome."""
        labels = _arm_labels([key[0] for key in found], treatment, treated)
        control, other = (found[(label,)] for label in labels)
        assert control.moments and other.moments
        levels = {name: counts + other.levels[name] for name, counts in control.levels.items()}
        moments: Moments = (control.moments + other.moments).over(features_of(names, levels))
        layout = Layout(Standardized.of(moments), treatment, labels)
        grams = [layout.standardized.gram(part) for part in (control.moments, other.moments)]
        arms = cls(layout, (control, other), np.array(grams))
        for arm, group in enumerate(arms.groups):
            low, high = group.ranges[names[-2]]
            if group.count <= layout.width + 1:
                raise InputError(
                    f"The arm {layout.arm_name(arm)} has {group.count} row(s), too few for "
                    f"{layout.width + 1} coefficients. Use fewer covariates or more rows."
                )
            if low == high:
                raise InputError(
                    f"The intermediate {names[-2]!r} is constant ({show(low)}) where "
                    f"{layout.arm_name(arm)}. It must be continuous in both arms."
                )
            if np.isin(group.sample[names[-2]], (low, high)).all():
                raise InputError(
                    f"The intermediate {names[-2]!r} is only ever {show(low)} or {show(high)} "
                    f"where {layout.arm_name(arm)}. It must be continuous in both arms."
                )
        return arms

    @property
    def count(self) -> int:
        return sum(group.count for group in self.groups)

    @property
    def sampled(self) -> bool:
        return any(len(group.sample) < group.count for group in self.groups)

    @property
    def reach(self) -> Array:
        """The largest size that each row of the design takes."""
        scaling = self.layout.standardized
        ends = [
            [(0, 1) if level is not None else g.ranges[name] for name, level in scaling.features]
            for g in self.groups
        ]
        farthest = np.abs(np.array(ends) - scaling.centre[:, None]).max(axis=(0, 2))
        return np.append(1, (farthest / scaling.scale)[:-2])

    def built_in(self, pooled: bool, folds: Folds, propensity: Any) -> Nuisances:
        """The least-squares models, and the logistic one unless `propensity` replaces it."""
        empty = np.zeros(self.layout.width)
        fitted = Nuisances(self.layout, pooled, folds, empty, empty, empty, empty, propensity)
        fitted = fitted.refitted(self.grams)
        name = self.layout.standardized.features[-2][0]
        for arm in np.flatnonzero(fitted.sds < 1e-5).tolist():
            raise InputError(
                f"The covariates determine the intermediate {name!r} "
                f"exactly where {self.layout.arm_name(arm)}. Leave out those that repeat it."
            )
        if propensity is None or is_learner(propensity):
            self._refuse_separating_column()
        elif isinstance(propensity, str):
            for value in (end for group in self.groups for end in group.ranges[propensity]):
                if not 0 < value < 1:
                    raise InputError(
                        f"The propensity column {propensity!r} holds {show(value)}; its values "
                        "must lie strictly between 0 and 1."
                    )
        return replace(fitted, alpha=self._logistic(folds.seed)) if propensity is None else fitted

    def with_learners(
        self, fitted: Nuisances, propensity: Any, outcome: Any, share: float
    ) -> Nuisances:
        """With learners fitted on that share of the sample."""
        layout, folds = self.layout, fitted.folds
        if is_learner(propensity):
            # The arms may be sampled at different rates, which would tilt the probabilities.
            rate = share * min(len(group.sample) / group.count for group in self.groups)
            parts = [lowest_keys(g.sample, folds.seed, round(rate * g.count)) for g in self.groups]
            tile = layout(Rows.join(parts))
            learned = cross_fit(
                propensity, layout.learner_input(tile), tile.arm[:, None], tile.rows, folds
            )
            fitted = replace(fitted, propensity=learned)
        if outcome is not None:
            models = []
            for group in self.groups:
                rows = lowest_keys(group.sample, folds.seed, round(share * len(group.sample)))
                inputs = layout.learner_input(layout(rows), with_intermediate=True)
                targets = rows[layout.standardized.features[-1][0]][:, None]
                models.append(cross_fit(outcome, inputs, targets, rows, folds))
            fitted = replace(fitted, outcome=(models[0], models[1]))
        return fitted

    def with_enough_nodes(self, windows: Windows, fitted: Nuisances) -> Windows:
        """Double the quadrature's nodes until doubling no longer moves sums over sampled rows."""
        if windows.copula.family == GAUSSIAN:
            return windows
        seed = fitted.folds.seed
        tile = self.layout(Rows.join([lowest_keys(g.sample, seed, 32) for g in self.groups]))
        means = fitted.beta @ tile.design
        strata = windows.strata[:: -(-len(windows.strata) // 32)]

        def sums(n_nodes: int) -> Array:
            trial = replace(windows, strata=strata, n_nodes=n_nodes)
            window = trial(means, fitted.sds, tile.arm, tile.intermediate)
            window[..., CENTRE : CENTRE + 2] *= window[..., [DENSITY]]
            return np.asarray(window[..., [DENSITY, WEIGHT, CENTRE, CENTRE + 1]].sum(axis=1))

        n_nodes, coarse = windows.n_nodes, sums(windows.n_nodes)
        while n_nodes < _MOST_NODES:
            fine = sums(2 * n_nodes)
            if np.abs(fine - coarse).max() <= 1e-6 * np.abs(fine).max():
                return replace(windows, n_nodes=n_nodes)
            n_nodes, coarse = 2 * n_nodes, fine
        raise InputError(
            f"{windows.copula} is too concentrated to integrate at this bandwidth with "
            f"{_MOST_NODES // 2} nodes. Use a smaller bandwidth or parameter, or a GaussianCopula."
        )

    def _refuse_separating_column(self) -> None:
        control, treated = self.groups
        for name, level in self.layout.covariates:
            if level is not None:
                counts: list[Counter[Level]] = [control.levels[name], treated.levels[name]]
                if counts[0][level] and counts[1][level]:
                    continue
                fact = f"occurs only where {self.layout.arm_name(level in counts[1])}"
            else:
                first, second = sorted([control.ranges[name], treated.ranges[name]])
                if first[1] > second[0] or first[0] == second[1]:
                    continue
                fact = (
                    f"runs from {show(first[0])} to {show(first[1])} in one arm, and from "
                    f"{show(second[0])} to {show(second[1])} in the other"
                )
            raise InputError(
                f"Covariate {describe((name, level))} {fact}, so it separates the arms. Keep only "
                "the rows where the arms overlap, merge rare categories, or leave it out."
            )

    def _logistic(self, seed: int) -> Array:
        """Near enough to the fit on all rows for the last pass's Newton step to close the gap."""
        rate = max(15_000, 50 * self.count**0.5) / self.count
        few = [lowest_keys(g.sample, seed, max(round(rate * g.count), 2000)) for g in self.groups]
        if 2 * sum(map(len, few)) < sum(len(group.sample) for group in self.groups):
            tile, weights = self._weighted(few)
            alpha, converged = fit_logistic(tile.design, tile.arm, weights)
            share = expit(alpha @ tile.design)
            information = (tile.design * (weights * share * (1 - share))) @ tile.design.T
            # These rows will do unless some coefficient, as of a rare level, is still uncertain.
            variances = np.diag(np.linalg.inv(information + 1e-9 * np.eye(len(alpha))))
            if converged and (variances * self.reach**2).max() < 0.12**2:
                return alpha
        tile, weights = self._weighted([group.sample for group in self.groups])
        # A sample can separate by chance where the table does not; the last pass undoes the ridge.
        ridge = np.append(0, np.full(self.layout.width - 1, 1.0)) if self.sampled else None
        alpha, converged = fit_logistic(tile.design, tile.arm, weights, ridge)
        if not converged:
            raise self.layout.separation(alpha)
        return alpha

    def _weighted(self, samples: list[Rows]) -> tuple[Tile, Array]:
        """The arms' samples together, with weights that undo unequal sampling rates."""
        tile = self.layout(Rows.join(samples))
        rates = np.array([len(s) / g.count for s, g in zip(samples, self.groups, strict=True)])
        return tile, (rates.min() / rates)[tile.arm]


def _arm_labels(found: list[Level], treatment: str, treated: Level | None) -> tuple[Level, Level]:
    values = " and ".join(map(show, found))
    if len(found) == 1:
        raise InputError(f"One arm is empty: {treatment!r} is {values} in every row used.")
    if treated is None and found != [0, 1]:
        raise InputError(
            f"The treatment {treatment!r} holds {values}, not 0 and 1. Say which is the treated "
            f"arm, as in treated={show(found[1])}."
        )
    if treated is not None and treated not in found:
        raise InputError(f"treated is {treated!r}, but {treatment!r} holds {values}.")
    return (found[1], found[0]) if treated == found[0] else (found[0], found[1])

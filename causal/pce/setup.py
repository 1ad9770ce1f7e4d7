"""Loc.PCE between its passes: check what the survey found, and fit the nuisance models."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from streamsvd.engine import Array, InputError

from ..data.clusters import Clusters
from ..data.features import Standardized, describe, features_of, fit_logistic, weighted_gram
from ..data.fixed_effects import large_categories
from ..data.identifiers import refuse_identifiers
from ..data.learners import cross_fit, is_learner
from ..data.rows import MOST_CONFINED_SHARE, Batch, Folds, Level, show
from ..data.study import Study
from ..data.survey import Group, pooled, survey
from .copulas import GAUSSIAN
from .nuisances import ArmDesign, ArmModels, Tile
from .settings import PCESettings
from .windows import CENTRE, DENSITY, WEIGHT, StratumWindows

_MOST_NODES = 256


@dataclass(frozen=True)
class Arms:
    """The survey of the control and the treated arm, with their standardised Gram matrices.

    The covariates that are `large` have too many levels to be in the layout. Once their levels'
    means stand for them, `own_share` is a typical row's part in its own.
    """

    settings: PCESettings
    folds: Folds
    layout: ArmDesign
    groups: tuple[Group, Group]
    grams: Array
    large: tuple[str, ...] = ()
    own_share: float = 0.0

    @classmethod
    def of(
        cls,
        study: Study,
        settings: PCESettings,
        roles: Mapping[str, list[str]],
        treated: Level | None,
    ) -> "Arms":
        """Survey the columns that have these roles, in one pass."""
        (treatment,), (intermediate,) = roles["treatment"], roles["intermediate"]
        names = [*roles["covariates"], intermediate, *roles["outcome"]]
        advice = "The treatment must be binary: keep the rows of two arms."
        found = survey(
            study, [treatment], 2, advice, scatter_of=names, absorbable=roles["covariates"]
        )
        samples = [group.sample for group in found.values()]
        refuse_identifiers(study, samples, roles["covariates"], [treatment, *roles["outcome"]])
        labels = _arm_labels([key[0] for key in found], treatment, treated)
        control, other = (found[(label,)] for label in labels)
        # A column may have few enough levels in each arm, and too many in both together.
        whole = pooled(control, other, study.folds.seed, 1.0, study.names)
        large = large_categories(study, roles["covariates"], [whole])
        names = [name for name in names if name not in large]
        scatter = whole.scatter.over(features_of(names, whole.levels))
        layout = ArmDesign(Standardized.of(scatter), treatment, labels)
        for arm, group in enumerate((control, other)):
            low, high = group.ranges[intermediate]
            if group.count <= layout.width + 1:
                raise InputError(
                    f"The arm {layout.arm_name(arm)} has {group.count} row(s), too few for "
                    f"{layout.width + 1} coefficients. Use fewer covariates or more rows."
                )
            if np.isin(group.sample[intermediate], (low, high)).all():
                values = f"only ever {show(low)} or {show(high)}"
                raise InputError(
                    f"The intermediate {intermediate!r} is "
                    f"{values if low < high else f'constant ({show(low)})'} "
                    f"where {layout.arm_name(arm)}. It must be continuous in both arms."
                )
        grams = np.array([layout.standardized.gram(group.scatter) for group in (control, other)])
        folds = study.folds
        if study.clusters is not None and not large:
            folds = _folds_of_clusters(study.clusters, folds, settings, layout, (control, other))
        return cls(settings, folds, layout, (control, other), grams, tuple(large))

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

    def average(self, by_arm: Array | list[Array]) -> Array:
        return np.asarray(np.average(by_arm, 0, [group.scatter.count for group in self.groups]))

    def default_strata(self) -> Array:
        name = self.layout.intermediate
        low, high = self.average([_deciles(group.sample, name) for group in self.groups])
        values = np.linspace(low, high, 9)
        return np.array([(m1, m0) for m1 in values for m0 in values])

    def built_in(self) -> ArmModels:
        """The least-squares models, and the logistic one unless the settings replace it."""
        shared, propensity = self.settings.nuisances == "pooled", self.settings.propensity_model
        empty = np.zeros(self.layout.width)
        fitted = ArmModels(self.layout, shared, self.folds, empty, empty, empty, empty, propensity)
        fitted = fitted.refitted(self.grams)
        for arm in np.flatnonzero(fitted.sds < 1e-5).tolist():
            raise InputError(
                f"The covariates determine the intermediate {self.layout.intermediate!r} "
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
        return replace(fitted, alpha=self._logistic()) if propensity is None else fitted

    def with_learners(self, fitted: ArmModels, share: float) -> ArmModels:
        """With learners fitted on that share of the sample."""
        layout, folds = self.layout, self.folds
        if is_learner(learner := self.settings.propensity_model):
            # The arms may be sampled at different rates, which would tilt the probabilities.
            rate = share * min(len(group.sample) / group.count for group in self.groups)
            rows = Batch.join(self.samples(0, rate))
            arm = rows.codes(layout.treatment, layout.arms)[:, None]
            learned = cross_fit(learner, layout.covariates, arm, rows, folds)
            fitted = replace(fitted, propensity=learned)
        if is_learner(learner := self.settings.outcome_model):
            inputs, models = layout.standardized.features[:-1], []
            for group in self.groups:
                rows = group.sample.thinned(folds.seed, round(share * len(group.sample)))
                models.append(
                    cross_fit(learner, inputs, rows[layout.outcome][:, None], rows, folds)
                )
            fitted = replace(fitted, outcome=(models[0], models[1]))
        return fitted

    def with_enough_nodes(self, windows: StratumWindows, fitted: ArmModels) -> StratumWindows:
        """Double the quadrature's nodes until doubling no longer moves sums over sampled rows."""
        if windows.copula.family == GAUSSIAN:
            return windows
        tile = self.layout(Batch.join(self.samples(32)))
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
                counts = [control.levels[name], treated.levels[name]]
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

    def _logistic(self) -> Array:
        """Near enough to the fit on all rows for the last pass's Newton step to close the gap."""
        few = self.samples(2000, max(15_000, 50 * self.count**0.5) / self.count)
        if 2 * sum(map(len, few)) < sum(len(group.sample) for group in self.groups):
            design, (arm, weights) = self.layout.gathered(few, _design), self.labelled(few)
            alpha, converged = fit_logistic(design, arm, weights)
            share = expit(alpha @ design)
            information = weighted_gram(design, weights * share * (1 - share))
            # These rows will do unless some coefficient, as of a rare level, is still uncertain.
            variances = np.diag(np.linalg.inv(information + 1e-9 * np.eye(len(alpha))))
            if converged and (variances * self.reach**2).max() < 0.12**2:
                return alpha
        samples = [group.sample for group in self.groups]
        design = self.layout.gathered(samples, _design)
        # A sample can separate by chance where the table does not; the last pass undoes the ridge.
        ridge = np.append(0, np.full(self.layout.width - 1, 1.0)) if self.sampled else None
        alpha, converged = fit_logistic(design, *self.labelled(samples), ridge)
        if not converged:
            raise self.layout.separation(alpha)
        return alpha

    def samples(self, least: int, rate: float = 0.0) -> list[Batch]:
        """From each arm's sample, that share of the arm's rows, or `least` if that is more."""
        seed = self.folds.seed
        return [g.sample.thinned(seed, max(round(rate * g.count), least)) for g in self.groups]

    def labelled(self, samples: list[Batch]) -> tuple[Array, Array]:
        """The arm of each row of the arms' samples, and weights that also undo unequal sampling."""
        arm = np.repeat([0, 1], list(map(len, samples)))
        weights = np.concatenate([sample.weights_or_ones for sample in samples])
        rates = np.array([len(s) / g.count for s, g in zip(samples, self.groups, strict=True)])
        return arm, weights * (rates.min() / rates)[arm]


def _design(tile: Tile) -> Array:
    return tile.design


def _deciles(rows: Batch, name: str) -> Array:
    """The first and the last."""
    if rows.weights is None:
        return np.quantile(rows[name], [0.1, 0.9])
    return np.quantile(rows[name], [0.1, 0.9], method="inverted_cdf", weights=rows.weights)


def _folds_of_clusters(
    clusters: Clusters,
    folds: Folds,
    settings: PCESettings,
    layout: ArmDesign,
    groups: tuple[Group, Group],
) -> Folds:
    """Each arm needs several clusters, and learners need each level in several folds."""
    both = Batch.join([group.sample for group in groups])
    folds = folds.for_sample(both)
    learns = is_learner(settings.propensity_model) or is_learner(settings.outcome_model)
    for arm, group in enumerate(groups):
        clusters.require_several(clusters.count_in(group.sample), f" where {layout.arm_name(arm)}")
    for name in groups[0].levels if learns else ():
        if (share := folds.confined_share(both, name)) > MOST_CONFINED_SHARE:
            raise InputError(
                f"{share:.0%} of rows have a level of {name!r} that occurs in only one fold of the "
                f"clusters of {clusters.column!r}, so learners cannot adjust for it. Use the "
                "built-in models, or leave it out."
            )
    return folds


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

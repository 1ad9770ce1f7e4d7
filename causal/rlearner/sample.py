"""One stratum as the survey found it: its sample, folds and variables, or why it is refused."""

from dataclasses import dataclass, replace

import numpy as np

from streamsvd.engine import InputError

from ..data.clusters import cluster_codes
from ..data.rows import Batch, Folds, Key, Level, describe_group, show
from ..data.study import Study
from ..data.survey import Group
from ..splines.regression import CHECKED_FROM
from ..splines.variables import Variable
from .settings import RLearnerSettings, Roles

_LEAST_ROWS = 30
# Which clusters share a fold matters in a small table, and more folds make it matter less.
_FOLDS_OF_FEW_ROWS = 20
# Isolated extremes: the sample's rows at one end of a column, and the share over all columns.
_MOST_EXTREMES, _MOST_EXTREME_SHARE = 10, 0.005


@dataclass(frozen=True)
class StratumSample:
    """`label` is like " where site = 'a'", or empty without strata. `covariates` has the
    modifiers first, and `rows` is the group's sample less the extremes of the `trimmed`.
    """

    label: str
    group: Group
    folds: Folds
    dose: Variable
    covariates: dict[str, Variable]
    trimmed: list[Variable]
    rows: Batch

    @classmethod
    def of(
        cls, settings: RLearnerSettings, roles: Roles, key: Key, group: Group, study: Study
    ) -> "StratumSample":
        label, folds = _label(roles, key), folds_of(settings, roles, key, group, study)
        require_rows(label, group.count, _LEAST_ROWS)
        spare = min(_MOST_EXTREMES, int(_MOST_EXTREME_SHARE * len(group.sample)))
        while True:
            dose, covariates = _variables(settings, roles, group, spare)
            trimmed = [
                column
                for column in (dose, *covariates.values())
                if column.is_continuous and (column.low, column.high) != group.ranges[column.name]
            ]
            rows = within(group.sample, trimmed)
            if not spare or len(rows) >= (1 - _MOST_EXTREME_SHARE) * len(group.sample):
                break
            spare //= 2
        _check_dose(dose, settings.reference, label, group)
        if study.clusters is not None and len(rows) > (1 - _MOST_EXTREME_SHARE) * group.count:
            _check_replication(dose, rows, study.clusters.column, label)
        return cls(label, group, folds, dose, covariates, trimmed, rows)


def within(rows: Batch, trimmed: list[Variable]) -> Batch:
    """The rows with no isolated extreme. Selecting on X and T leaves E[Y | X, T] as it is."""
    wanted = np.ones(len(rows), bool)
    for column in trimmed:
        wanted &= column.keeps(rows[column.name])
    return rows.where(wanted)


def _label(roles: Roles, key: Key) -> str:
    return f" where {describe_group(roles.strata, key)}" if key else ""


def folds_of(
    settings: RLearnerSettings, roles: Roles, key: Key, group: Group, study: Study
) -> Folds:
    """One stratum's. No cluster is divided."""
    folds, label = study.folds, _label(roles, key)
    if study.clusters is not None:
        study.clusters.require_several(study.clusters.count_in(group.sample), label)
        if settings.chooses_folds and not settings.learns and group.count < CHECKED_FROM:
            folds = replace(folds, count=_FOLDS_OF_FEW_ROWS)
    if roles.fold is None:
        return folds.for_sample(group.sample)
    levels = tuple(sorted(group.levels[roles.fold]))
    if len(levels) < 2:
        raise InputError(f"Column {roles.fold!r} names one fold{label}; cross-fitting needs two.")
    folds = Folds(len(levels), folds.seed, roles.fold, levels)
    codes = cluster_codes(group.sample)
    if (
        codes is not None
        and len(np.unique(codes * folds.count + folds(group.sample))) > codes.max() + 1
    ):
        raise InputError(
            f"The folds of {roles.fold!r} divide clusters of {study.sampling.cluster!r}{label}. "
            "Give each cluster one fold, or leave out fold=."
        )
    return folds


def _variables(
    settings: RLearnerSettings, roles: Roles, group: Group, spare: int
) -> tuple[Variable, dict[str, Variable]]:
    def variable(name: str, spare: int) -> Variable:
        in_effect = name not in roles.confounders
        return Variable.of(name, group, settings.knots, spare=spare, in_effect=in_effect)

    # Nuisances from outside describe all the rows, so none may be left out for its dose.
    supplied = settings.treatment_law is not None or bool(settings.precomputed)
    dose = variable(roles.treatment, 0 if supplied else spare)
    return dose, {name: variable(name, spare) for name in roles.modifiers + roles.confounders}


def require_rows(label: str, count: int, needed: int) -> None:
    if count < needed:
        advice = "Merge small strata, or pass stratify=False." if label else "Use fewer columns."
        raise InputError(
            f"There are only {count:,} rows{label}, and this model needs at least {needed:,}. "
            + advice
        )


def no_variation(treatment: str, label: str) -> InputError:
    return InputError(
        f"The covariates determine the treatment {treatment!r}{label}, so no effect can be told "
        "from theirs. Leave out those that repeat the treatment."
    )


def _check_replication(dose: Variable, rows: Batch, cluster: str, label: str) -> None:
    """Some two values of the dose must each occur in several clusters. `rows` are all there are."""
    if dose.is_continuous:
        return
    codes, levels = rows.factorize(dose.name)
    clusters = cluster_codes(rows)
    assert clusters is not None
    spread = np.bincount(np.unique(clusters * len(levels) + codes) % len(levels))
    if np.count_nonzero(spread > 1) < 2:
        raise InputError(
            f"The treatment {dose.name!r} is {show(levels[spread.argmin()])} in a single cluster "
            f"of {cluster!r}{label}, so its effect cannot be told from that cluster's own shocks. "
            "Standard errors need two values of the treatment that each occur in several clusters."
        )


def _check_dose(dose: Variable, reference: Level, label: str, group: Group) -> None:
    if dose.fixed is not None and dose.fixed.size == 1:
        raise InputError(
            f"The treatment {dose.name!r} is constant{label}: always {show(dose.fixed.knots[0])}."
        )
    if dose.name in group.levels:
        if reference not in group.levels[dose.name]:
            levels = ", ".join(map(show, sorted(group.levels[dose.name])[:20]))
            raise InputError(
                f"reference is {reference!r}, but {dose.name!r} takes only {levels}{label}."
            )
        return
    low, high = dose.limits(group.count)
    if isinstance(reference, str) or not (low <= reference <= high or reference in dose.atoms):
        apart = "".join(f", or is {atom:g}" for atom in dose.atoms if not low <= atom <= high)
        raise InputError(
            f"reference is {reference!r}, outside the data: {dose.name!r} runs from {dose.low:g} "
            f"to {dose.high:g}{apart}{label}. Choose a reference that the data cover."
        )

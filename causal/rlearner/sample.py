"""One stratum as the survey found it: its sample, folds and variables, or why it is refused."""

from dataclasses import dataclass

import numpy as np

from streamsvd.engine import InputError

from ..data.rows import Batch, Folds, Key, Level, describe_group, show
from ..data.survey import Group
from ..splines.variables import Variable
from .settings import RLearnerSettings, Roles

_LEAST_ROWS = 30


@dataclass(frozen=True)
class StratumSample:
    """`label` is like " where site = 'a'", or empty without strata. `covariates` has the
    modifiers first, and `rows` is the group's sample within the ranges in `kept`.
    """

    label: str
    group: Group
    folds: Folds
    dose: Variable
    covariates: dict[str, Variable]
    kept: dict[str, tuple[float, float]]
    rows: Batch

    @classmethod
    def of(
        cls, settings: RLearnerSettings, roles: Roles, key: Key, group: Group, folds: Folds
    ) -> "StratumSample":
        """`folds` are the random ones, which a column of folds replaces."""
        label = f" where {describe_group(roles.strata, key)}" if key else ""
        if roles.fold is not None:
            levels = tuple(sorted(group.levels[roles.fold]))
            if len(levels) < 2:
                raise InputError(
                    f"Column {roles.fold!r} names one fold{label}; cross-fitting needs two."
                )
            folds = Folds(len(levels), folds.seed, roles.fold, levels)
        require_rows(label, group.count, _LEAST_ROWS)
        # Nuisances from outside describe all the rows, so none may be left out for its dose.
        supplied = settings.treatment_law is not None or bool(settings.precomputed)
        dose = Variable.of(roles.treatment, group, settings.knots, trim=not supplied, is_dose=True)
        covariates = {
            name: Variable.of(name, group, settings.knots, trim=True, is_dose=False)
            for name in roles.modifiers + roles.confounders
        }
        _check_dose(dose, settings.reference, label, group)
        kept = {
            column.name: (column.low, column.high)
            for column in (dose, *covariates.values())
            if column.is_continuous and (column.low, column.high) != group.ranges[column.name]
        }
        return cls(label, group, folds, dose, covariates, kept, within(group.sample, kept))


def within(rows: Batch, kept: dict[str, tuple[float, float]]) -> Batch:
    """The rows with no isolated extreme. Selecting on X and T leaves E[Y | X, T] as it is."""
    wanted = np.ones(len(rows), bool)
    for name, (low, high) in kept.items():
        wanted &= (rows[name] >= low) & (rows[name] <= high)
    return rows.where(wanted)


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
    if isinstance(reference, str) or not low <= reference <= high:
        raise InputError(
            f"reference is {reference!r}, outside the data: {dose.name!r} runs from {dose.low:g} "
            f"to {dose.high:g}{label}. Choose a reference that the data cover."
        )

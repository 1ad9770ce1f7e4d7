"""After the survey: each stratum's bases and nuisance models, or the reason to refuse it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array
from streamsvd.runtime.scheduler import current_plan

from ..data.features import Feature, features_of
from ..data.learners import is_learner, lowest_keys
from ..data.rows import Folds, Rows, as_names, show
from ..data.survey import Group
from ..data.variables import Variable
from ..splines.bases import Axis, EffectBasis, Sieve
from ..splines.regression import Choice, choose_sieves
from .laws import Predictor, law_predictor
from .nuisances import Nuisances, learned, precomputed
from .support import Support

if TYPE_CHECKING:
    from .estimator import RLearner

MOST_COEFFICIENTS = 2600
_MOST_TUNED_ADDITIVE = 1000  # an additive basis costs its size squared for every row
_MOST_INTERVALS_FOR_LEARNERS = 6  # every function of the dose needs a model of its own
_ROWS_PER_COEFFICIENT = 5
_LEAST_ROWS = 30
THESIS_INTERVALS = (2, 3, 4, 5)


@dataclass(frozen=True)
class Roles:
    """Which columns play which part. `modifiers` does not repeat `strata`."""

    outcome: str
    treatment: str
    modifiers: list[str]
    strata: list[str]
    confounders: list[str]


@dataclass(frozen=True)
class Stratum:
    """All that the long passes need for one stratum.

    `ladder` maps numbers of intervals (modifiers, dose) to bases, all contained in `fine`. `check`
    is a poorer version of `nuisances`. `full_outcome` is the thesis's regression of Y on (X, T),
    which pass 2 fits if it has a `full_sieve`.
    """

    label: str
    count: int
    kept: dict[str, tuple[float, float]]
    fine: EffectBasis
    ladder: dict[tuple[int, int], EffectBasis]
    tuned: bool
    support: Support
    folds: Folds
    nuisances: Nuisances
    check: Nuisances | None
    choice: Choice
    full_sieve: Sieve | None
    full_outcome: Predictor | None
    probe: Rows

    @property
    def tile_height(self) -> int:
        sieve, modifiers = self.nuisances.sieve, self.fine.modifiers
        width = self.fine.dose.size + (sieve.entries if sieve else 0)
        width += modifiers.size if modifiers.reduced else modifiers.entries
        return max(min(1_000_000 // width, 20_000), 500) | 1  # odd strides spread over the cache


def within(rows: Rows, kept: dict[str, tuple[float, float]]) -> Rows:
    """The rows with no isolated extreme. Selecting on X and T leaves E[Y | X, T] as it is."""
    wanted = np.ones(len(rows), bool)
    for name, (low, high) in kept.items():
        wanted &= (rows[name] >= low) & (rows[name] <= high)
    return rows.where(wanted)


def prepare(model: "RLearner", roles: Roles, label: str, group: Group, folds: Folds) -> Stratum:
    """`label` is like " where 'site' = 'a'", or empty without strata."""
    if group.count < _LEAST_ROWS:
        raise _too_small(label, group.count, _LEAST_ROWS)
    # Nuisances from outside describe all the rows, so none may be left out for its dose.
    supplied = model.treatment_law is not None or bool(column_names(model))
    dose = Variable.of(roles.treatment, group, model.knots, trim=not supplied, is_dose=True)
    covariates = {
        name: Variable.of(name, group, model.knots, trim=True, is_dose=False)
        for name in roles.modifiers + roles.confounders
    }
    _check_dose(dose, model.reference, label, group)
    kept = {
        variable.name: (variable.low, variable.high)
        for variable in (dose, *covariates.values())
        if variable.is_continuous and (variable.low, variable.high) != group.ranges[variable.name]
    }
    sample = within(group.sample, kept)
    modifiers = [covariates[name] for name in roles.modifiers]
    fine, ladder = _ladder(model, _varying(modifiers), dose, group.count, label)

    features = features_of(covariates, group.levels)
    centre = float(np.median(sample[roles.outcome]))
    nuisances = Nuisances(roles.outcome, centre, fine.dose, None, None, None)
    nuisances = _with_models(model, nuisances, features, sample, folds)
    choice, check = Choice(Sieve(((),))), None
    confounders = [variable.free() for variable in _varying(list(covariates.values()))]
    thesis_regression = model.method == "thesis" and not is_learner(model.outcome_model)
    if thesis_regression or not (nuisances.outcome_model and nuisances.treatment_model):
        screened = lowest_keys(sample, folds.seed, max(20_000, int(50 * group.count**0.5)))
        shape = dose.effect_axis([1])(screened).dense()[:, 1:5].T
        targets = np.vstack([screened[roles.outcome] - centre, shape])
        options = (model.nuisance_intervals, model.nuisance_interactions)
        choice = choose_sieves(confounders, screened, targets, group.count, *options)
        if 2 * choice.sieve.size > group.count:
            raise _too_small(label, group.count, 2 * choice.sieve.size)
        if choice.determines_dose and not nuisances.treatment_model:
            raise no_variation(dose.name, label)
        nuisances = replace(nuisances, sieve=choice.sieve)
    learns = is_learner(model.outcome_model) or is_learner(model.treatment_model)
    if learns and len(group.sample) < group.count:
        quarter = lowest_keys(sample, folds.seed, len(sample) // 4)
        check = _with_models(model, nuisances, features, quarter, folds)
    elif choice.smaller is not None:
        check = nuisances

    full_sieve, full_outcome = None, None
    if thesis_regression:
        richest = ladder[max(ladder)]
        products = [(*term, replace(richest.dose, atoms=())) for term in richest.modifiers.terms]
        full_sieve = Sieve((*choice.sieve.terms, *products))
    elif model.method == "thesis":
        features = features_of([*covariates, roles.treatment], group.levels)
        outcome = sample[roles.outcome][:, None]
        full_outcome = learned(model.outcome_model, features, outcome, sample, folds)
    return Stratum(
        label,
        group.count,
        kept,
        fine,
        ladder,
        model.n_intervals is None and _tunable([dose, *modifiers]),
        Support.of(modifiers, dose, group.count),
        folds,
        nuisances,
        check,
        choice,
        full_sieve,
        full_outcome,
        lowest_keys(sample, folds.seed, 400),
    )


def column_names(model: "RLearner") -> dict[str, list[str]]:
    """The columns of precomputed predictions, by the parameter that names them."""
    given = {"outcome_model": model.outcome_model, "treatment_model": model.treatment_model}
    return {
        role: as_names(source)
        for role, source in given.items()
        if source is not None and not is_learner(source)
    }


def no_variation(treatment: str, label: str) -> InputError:
    return InputError(
        f"The covariates determine the treatment {treatment!r}{label}, so no effect can be told "
        "from theirs. Leave out those that repeat the treatment."
    )


def _varying(variables: Sequence[Variable]) -> list[Variable]:
    return [variable for variable in variables if not variable.fixed or variable.fixed.size > 1]


def _tunable(variables: Sequence[Variable]) -> bool:
    return any(variable.fixed is None for variable in variables)


def _too_small(label: str, count: int, needed: int) -> InputError:
    advice = "Merge small strata, or pass stratify=False." if label else "Use fewer columns."
    return InputError(
        f"There are only {count:,} rows{label}, and this model needs at least {needed:,}. {advice}"
    )


def _check_dose(dose: Variable, reference: Any, label: str, group: Group) -> None:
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


def _ladder(
    model: "RLearner", modifiers: list[Variable], dose: Variable, count: int, label: str
) -> tuple[EffectBasis, dict[tuple[int, int], EffectBasis]]:
    has_levels = any(variable.fixed and variable.fixed.degree == 0 for variable in modifiers)
    tensor = model.sieve == "tensor" or (
        model.sieve == "auto" and len(modifiers) <= 2 and not has_levels
    )

    def basis(rungs: Sequence[tuple[int, int]]) -> EffectBasis:
        axes = tuple(variable.effect_axis(_capped(variable, rungs, 0)) for variable in modifiers)
        return EffectBasis(
            _effect_sieve(axes, tensor, model.sieve == "pairwise"),
            dose.effect_axis(_capped(dose, rungs, 1)),
        )

    finest = 12 if count < 5000 else 24 if count <= 10**6 else 48
    steps = [step for step in range(1, finest + 1) if finest % step == 0]
    most = _MOST_INTERVALS_FOR_LEARNERS if is_learner(model.treatment_model) else finest
    rungs = [(step, min(step, most)) for step in steps]
    if model.n_intervals is not None:
        given = np.broadcast_to(model.n_intervals, 2)
        rungs = [(int(given[0]), int(given[1]))]
    elif model.method == "thesis":
        rungs = [(across, along) for across in THESIS_INTERVALS for along in THESIS_INTERVALS]
    else:
        cap = MOST_COEFFICIENTS if tensor else _MOST_TUNED_ADDITIVE
        while len(rungs) > 1 and (
            basis(rungs).size > cap or basis(rungs[-1:]).size * _ROWS_PER_COEFFICIENT > count
        ):
            rungs.pop()
    fine, largest = basis(rungs), basis(rungs[-1:]).size
    if fine.size > MOST_COEFFICIENTS:
        raise InputError(
            f"The effect's basis would have {fine.size:,} coefficients, and the limit is "
            f"{MOST_COEFFICIENTS:,}. Use fewer modifiers (the others can be confounders), "
            "sieve='additive', or fewer n_intervals."
        )
    if largest * _ROWS_PER_COEFFICIENT > count:
        raise _too_small(label, count, largest * _ROWS_PER_COEFFICIENT)
    ladder = {rung: basis([rung]) for rung in rungs}
    if model.method != "thesis":  # a rung that adds nothing would pass for undersmoothing
        distinct = {basis: rung for rung, basis in reversed(ladder.items())}
        ladder = {rung: ladder[rung] for rung in sorted(distinct.values())}
    return fine, ladder


def _capped(variable: Variable, rungs: Sequence[tuple[int, int]], axis: int) -> list[int]:
    """A column with ties stops at the last rung that its distinct values can fill."""
    most = variable.most_intervals
    last = max((step for step in (1, 2, 3, 4, 6, 12, 24) if step <= most), default=1)
    return [rung[axis] if rung[axis] <= most else last for rung in rungs]


def _effect_sieve(axes: tuple[Axis, ...], tensor: bool, pairwise: bool) -> Sieve:
    if tensor:
        return Sieve((axes,))
    pairs = combinations(axes, 2) if pairwise else ()
    return Sieve(((), *((axis,) for axis in axes), *pairs), reduced=True)


def _with_models(
    model: "RLearner", nuisances: Nuisances, features: list[Feature], sample: Rows, folds: Folds
) -> Nuisances:
    """With the learners, laws and columns that stand in for the built-in regression."""
    dose, named = nuisances.dose, column_names(model)
    models = (model.outcome_model, model.treatment_model)
    if any(map(is_learner, models)) or isinstance(model.treatment_law, str):
        current_plan().require_locally(
            32 * len(sample) * (len(features) + dose.size),
            f"Fitting models to {len(sample):,} rows (sample_size) of {len(features)} features",
        )
    outcome = treatment = None
    if "outcome_model" in named:
        outcome = precomputed(named["outcome_model"])
    elif model.outcome_model is not None:
        targets: Array = sample[nuisances.outcome][:, None]
        outcome = learned(model.outcome_model, features, targets, sample, folds)
    if "treatment_model" in named:
        treatment = precomputed(_treatment_columns(model, named["treatment_model"], dose))
    elif model.treatment_model is not None:
        targets = dose(sample).dense()[:, 1:]
        treatment = learned(model.treatment_model, features, targets, sample, folds)
    elif model.treatment_law is not None:
        treatment = law_predictor(model.treatment_law, dose, sample, features, folds)
    return replace(nuisances, outcome_model=outcome, treatment_model=treatment)


def _treatment_columns(model: "RLearner", names: list[str], dose: Axis) -> list[str]:
    if dose.degree == 2 and (isinstance(model.knots, str) or dose.name not in model.knots):
        raise InputError(
            "Precomputed predictions for a continuous treatment refer to a basis. Fix it with "
            f"knots={{{dose.name!r}: [...]}}, and predict each column of dose_basis()."
        )
    if len(names) not in (dose.size, dose.size - 1):
        raise InputError(
            f"treatment_model names {len(names)} column(s), but {dose.name!r} has {dose.size} "
            "levels or basis functions. Give one for each, in order; the first may be left out."
        )
    return names[1 - dose.size :]

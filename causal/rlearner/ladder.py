"""The nested bases among which a stratum's effect is tuned."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from streamsvd.engine import InputError

from ..data.learners import is_learner
from ..splines.bases import EffectBasis, Sieve
from ..splines.variables import Variable
from .sample import StratumSample, require_rows
from .settings import MOST_COEFFICIENTS, RLearnerSettings

# Spline intervals for the modifiers, and for the dose.
Rung = tuple[int, int]

_MOST_TUNED_ADDITIVE = 1000  # an additive basis costs its size squared for every row
_MOST_INTERVALS_FOR_LEARNERS = 6  # every function of the dose needs a model of its own
_ROWS_PER_COEFFICIENT = 5
THESIS_INTERVALS = (2, 3, 4, 5)


@dataclass(frozen=True)
class Ladder:
    """`fine` contains all the `bases`. `tuned` is False if nothing was left to choose.

    Each of the `spans` is the least basis that contains its rung and all those below.
    """

    fine: EffectBasis
    bases: dict[Rung, EffectBasis]
    tuned: bool
    spans: dict[Rung, EffectBasis]


def build_ladder(
    settings: RLearnerSettings,
    sample: StratumSample,
    modifiers: Sequence[Variable],
    count: int,
    most_tuned: int = MOST_COEFFICIENTS,
) -> Ladder:
    """For `modifiers` that vary, and `count` rows. Tuning stops at `most_tuned` coefficients."""
    dose = sample.dose
    has_levels = any(variable.is_category for variable in modifiers)
    tensor = settings.sieve == "tensor" or (
        settings.sieve == "auto" and len(modifiers) <= 2 and not has_levels
    )

    def basis(rungs: Sequence[Rung]) -> EffectBasis:
        axes = tuple(variable.effect_axis(_capped(variable, rungs, 0)) for variable in modifiers)
        pairs = combinations(axes, 2) if settings.sieve == "pairwise" else ()
        additive = Sieve(((), *((axis,) for axis in axes), *pairs), reduced=True)
        along = dose.effect_axis(_capped(dose, rungs, 1))
        return EffectBasis(Sieve((axes,)) if tensor else additive, along)

    finest = 12 if count < 5000 else 24 if count <= 10**6 else 48
    steps = [step for step in range(1, finest + 1) if finest % step == 0]
    most = _MOST_INTERVALS_FOR_LEARNERS if is_learner(settings.treatment_model) else finest
    rungs = [(step, min(step, most)) for step in steps]
    if settings.n_intervals is not None:
        given = np.broadcast_to(settings.n_intervals, 2)
        rungs = [(int(given[0]), int(given[1]))]
    elif settings.method == "thesis":
        rungs = [(across, along) for across in THESIS_INTERVALS for along in THESIS_INTERVALS]
    else:
        cap = most_tuned if tensor else min(most_tuned, _MOST_TUNED_ADDITIVE)
        while len(rungs) > 1 and (
            basis(rungs).size > cap or basis(rungs[-1:]).size * _ROWS_PER_COEFFICIENT > count
        ):
            rungs.pop()
    fine = basis(rungs)
    if fine.size > MOST_COEFFICIENTS:
        raise InputError(
            f"The effect's basis would have {fine.size:,} coefficients, and the limit is "
            f"{MOST_COEFFICIENTS:,}. Use fewer modifiers (the others can be confounders), "
            "sieve='additive', or fewer `n_intervals`."
        )
    require_rows(sample.label, count, basis(rungs[-1:]).size * _ROWS_PER_COEFFICIENT)
    ladder = {rung: basis([rung]) for rung in rungs}
    if settings.method != "thesis":  # a rung that adds nothing would pass for undersmoothing
        distinct = {basis: rung for rung, basis in reversed(ladder.items())}
        ladder = {rung: ladder[rung] for rung in sorted(distinct.values())}
    tunable = any(variable.fixed is None for variable in (dose, *modifiers))
    spans = {rung: basis(rungs[: rungs.index(rung) + 1]) for rung in ladder}
    return Ladder(fine, ladder, settings.n_intervals is None and tunable, spans)


def _capped(variable: Variable, rungs: Sequence[Rung], axis: int) -> list[int]:
    """A column with ties stops at the last rung that its distinct values can fill."""
    most = variable.most_intervals
    last = max((step for step in (1, 2, 3, 4, 6, 12, 24) if step <= most), default=1)
    return [rung[axis] if rung[axis] <= most else last for rung in rungs]

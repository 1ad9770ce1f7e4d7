"""One stratum's result: its surface, the facts of its tuning, and what to warn about."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamsvd.engine import Array

from ..data.rows import Batch, Level, show
from ..reporting import BiasWarning, OverlapWarning
from ..splines.bases import Axis
from ..splines.regression import Choice
from .one_sided import OneSided
from .passes import Stratum, Sums, assemble
from .settings import RLearnerSettings
from .solve import SieveFit, Tuning
from .surface import FinerFit, Surface

_THIN_SHARE = 0.02
_MOST_DOUBT = 0.4


@dataclass(frozen=True)
class StratumFit:
    """A surface, its row of `RLearner.tuning_`, and what to warn about, by its cause.

    `cluster` is the column that fixed effects were clustered by.
    """

    surface: Surface
    facts: dict[str, Any]
    concerns: dict[str, Warning]
    cluster: str | None = None


def finish(
    settings: RLearnerSettings,
    stratum: Stratum,
    tuning: Tuning,
    sums: Sums,
    has_others: bool,
    lost: int = 0,
) -> StratumFit:
    """From the last pass's `sums`. Uncrossed nuisances took `lost` degrees of freedom."""
    fit, chosen, adjustment = tuning.undersmoothed, tuning.chosen, stratum.adjustment
    used, freedom = int(stratum.support.counts[-1].sum()), None
    reference, hidden = settings.reference, stratum.hidden
    coefficients, influences = _with_mean_gain(stratum, fit, sums)
    if (by_cluster := sums.get("clusters")) is not None:
        influences = influences + by_cluster.influences(fit, used, lost)
        freedom = by_cluster.degrees_of_freedom(fit)
    covariance = _covariance(stratum, fit, sums, influences)
    surface = Surface(
        reference=reference if isinstance(reference, str) else float(reference),
        support=stratum.support,
        basis=fit.basis,
        coefficients=coefficients,
        covariance=covariance,
        chosen_basis=chosen.basis,
        chosen_coefficients=_with_mean_gain(stratum, chosen, sums)[0],
        exposure=fit.exposure,
        degrees_of_freedom=freedom,
        local_freedom=None if by_cluster is None else by_cluster.local_freedom(fit),
        influences=influences if has_others and by_cluster is not None else None,
    )
    if (finer := tuning.for_slopes) is not None:
        coefficients, influences = _with_mean_gain(stratum, finer, sums)
        covariance = _covariance(stratum, finer, sums["for slopes"], influences)
        surface = replace(surface, finer=FinerFit(finer.basis, coefficients, covariance))
    shift = _shift(surface, stratum.probe, fit, sums["shift"]) if adjustment.check else np.nan
    facts = {
        "rows": used,
        "extreme_rows": stratum.count - used,
        "chosen_intervals": _intervals(chosen),
        "intervals": _intervals(fit),
        "coefficients": fit.basis.size,
        "rho": tuning.rho,
        "nuisance_columns": adjustment.choice.sieve.size if adjustment.choice else 0,
        "learned_columns": len(adjustment.choice.learned) if adjustment.choice else 0,
        "hidden_terms": len(hidden.terms) if hidden else 0,
        "learned_gains": adjustment.gains is not None,
        "nuisance_shift": shift,
    }
    facts |= {} if freedom is None else {"degrees_of_freedom": freedom}
    return StratumFit(surface, facts, _concerns(stratum, tuning, surface, shift))


def _with_mean_gain(stratum: Stratum, fit: SieveFit, sums: Sums) -> tuple[Array, Array]:
    """The coefficients with any gains put back, and the influences on those of groups of rows."""
    if (gains := stratum.adjustment.gains) is None:
        return fit.coefficients, np.zeros((1, fit.basis.size))
    mean, influences = gains.mean(sums["gains"], fit.basis)
    return fit.coefficients + mean, influences


def _covariance(stratum: Stratum, fit: SieveFit, sums: Sums, influences: Array) -> Array:
    """Of the coefficients. The `influences` are the part that is summed by group."""
    filling = assemble(fit.basis, sums.get("filling", {}), fit.basis.shape[1])[:-1, :-1]
    covariance = fit.covariance(filling) + influences.T @ influences
    if stratum.hidden is not None:
        curve = stratum.ladder.fine.refinement(fit.basis).toarray()
        covariance += stratum.hidden.sampling_covariance(curve, fit.coefficients.ravel())
    return np.asarray(covariance)


def _concerns(
    stratum: Stratum, tuning: Tuning, surface: Surface, shift: float
) -> dict[str, Warning]:
    found: dict[str, Warning] = {}
    label, choice, nuisances = (
        stratum.label,
        stratum.adjustment.choice,
        stratum.adjustment.nuisances,
    )
    if extreme := stratum.count - int(stratum.support.counts[-1].sum()):
        names = " or ".join(repr(column.name) for column in stratum.trimmed)
        found["extremes"] = OverlapWarning(
            f"{extreme:,} of {stratum.count:,} rows{label} are left out, as their {names} lies "
            "far from that of all the others. To keep them, cap such values or take logarithms."
        )
    if tuning.short:
        found["basis"] = BiasWarning(
            f"The effect{label} needs about the finest basis that fits, so it could not be fully "
            "undersmoothed. Use fewer modifiers, or set `n_intervals`."
        )
    if shift > 1:
        found["shift"] = BiasWarning(
            f"Estimates{label} move by {shift:.1f} standard errors under poorer nuisance models, "
            "so the present ones may bias them too. Raise `nuisance_intervals`, or for learners "
            "`sample_size`, and see whether the estimates settle."
        )
    if choice and not (nuisances.outcome_model or nuisances.treatment_model):
        found |= _regression_concerns(choice, label)
    if stratum.one_sided is not None:
        found["one-sided"] = _one_sided(stratum.one_sided, nuisances.dose, surface.reference, label)
    at_reference, anywhere = stratum.support.thin_shares(surface.doses([surface.reference]))
    if max(at_reference, anywhere) > _THIN_SHARE:
        found["overlap"] = OverlapWarning(
            f"Overlap is poor{label}: {at_reference:.0%} of rows have hardly any similar row near "
            f"the reference dose, and {anywhere:.0%} near a random dose. Effects there are "
            "extrapolated, and flagged as outside; see `plot_overlap()`."
        )
    return found


def _one_sided(found: OneSided, dose: Axis, reference: Level, label: str) -> Warning:
    share, value, _ = found
    how = "hardly ever, or nearly always," if value == dose.matching(reference) else "nearly always"
    kind = f"{how} has {dose.name!r} = {show(value)}"
    if dose.size == 2:
        kind = f"hardly ever has one of the two values of {dose.name!r}"
    return OverlapWarning(
        f"Overlap is poor{label}: {share:.0%} of rows are of a kind that {kind}, so the "
        "population's effect is extrapolated. Pass average='weighted' for the effect among rows "
        "whose treatment could differ."
    )


def _regression_concerns(choice: Choice, label: str) -> dict[str, Warning]:
    found: dict[str, Warning] = {}
    if choice.missed:
        found["missed"] = BiasWarning(
            f"The built-in regression{label} misses a pattern in {choice.missed} that the "
            "outcome and the treatment share, which may bias the effect. Let it grow "
            "with `nuisance_intervals` or `nuisance_interactions`, add a column for it, or use "
            "learners in Python."
        )
    if choice.doubt > _MOST_DOUBT:
        found["unsure"] = BiasWarning(
            f"The fit{label} is unsure: the outcome and the treatment share a pattern in the "
            "covariates that is too sharp or too intricate to learn fully from these rows, so "
            "intervals may be off centre. If you know the rule behind it, add a column for it."
        )
    if choice.shared_nearby and not choice.missed:
        first, second = choice.shared_nearby
        found["nearby"] = BiasWarning(
            f"The fit{label} is unsure: rows that are close in {first!r} and {second!r} still "
            "share a pattern in the outcome and the treatment, so intervals may be off centre. "
            "If it follows areas that you know, such as districts, add a column for them."
        )
    return found


def _intervals(solution: SieveFit) -> str:
    """Such as "4 x 6": the spline intervals of the modifiers, and of the dose."""
    splines = [axis for term in solution.basis.modifiers.terms for axis in term if axis.degree == 2]
    counts = [max((len(axis.knots) - 1 for axis in splines), default=0)]
    counts.append(len(solution.basis.dose.knots) - 1 if solution.basis.dose.degree == 2 else 0)
    return " x ".join(str(count or "-") for count in counts)


def _shift(surface: Surface, probe: Batch, fit: SieveFit, score: Array) -> float:
    """How far the poorer nuisances move the effect, in standard errors.

    The larger of the root mean square over sampled rows at their own doses, and the largest move
    of their average effect at a few doses, which is far more precise and so shows bias sooner.
    """
    step = fit.bread @ score.ravel()
    modifiers = fit.basis.modifiers(probe)
    own = modifiers.kronecker(surface.contrasts(probe, fit.basis))
    moves, variances = own.times(step[:, None])[:, 0], own.quadratic_forms(surface.covariance)
    common = surface.contrasts(probe.take(slice(10)), fit.basis).dense()
    averages = np.kron(modifiers.dense().mean(axis=0), common)
    floor = 1e-9 * np.median(variances[variances > 0]) if variances.any() else 1.0
    spread = np.einsum("ij,ij->i", averages @ surface.covariance, averages)
    ratios = [
        np.mean(moves**2 / (np.abs(variances) + floor)),
        *((averages @ step) ** 2 / (np.abs(spread) + floor)),
    ]
    return float(np.sqrt(max(ratios)))

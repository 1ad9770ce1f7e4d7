"""The R-learner after its survey: three passes, from strata to fitted surfaces."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array
from streamsvd.runtime.scheduler import current_plan

from ..data.rows import Rows
from ..data.survey import Key, copies_of_sums
from ..reporting import BiasWarning, Concern, OverlapWarning
from .passes import Passes, Sums, assemble, loss_sums, nuisance_sums, variance_sums
from .setup import Stratum, no_variation
from .solve import Loss, Solution, Tuning
from .surface import Surface

if TYPE_CHECKING:
    from .estimator import RLearner

_THIN_SHARE = 0.02


@dataclass(frozen=True)
class StratumFit:
    """A surface, its row of `RLearner.tuning_`, and what to warn about."""

    surface: Surface
    facts: dict[str, Any]
    concerns: list[Concern]


def fit_strata(
    model: "RLearner", passes: Passes, strata: dict[Key, Stratum]
) -> dict[Key, StratumFit]:
    as_thesis = model.method == "thesis"
    penalised = as_thesis or bool(model.rho)
    _require_memory(list(strata.values()), penalised)
    if any(stratum.nuisances.sieve for stratum in strata.values()):
        found = passes.run("nuisances", {k: partial(nuisance_sums, s) for k, s in strata.items()})
        strata = {
            key: _with_regressions(stratum, found.pop(key)) for key, stratum in strata.items()
        }

    found = passes.run("loss", {k: partial(loss_sums, s, penalised) for k, s in strata.items()})
    tunings = {}
    for key, stratum in strata.items():
        sums, width = found.pop(key), stratum.fine.dose.size
        penalty = assemble(stratum.fine, sums["penalty"], width)[:-1, :-1] if penalised else None
        gram = assemble(stratum.fine, sums["loss"], width - 1)
        count = int(sums["counts"][-1].sum())
        _require_variation(stratum, gram, count)
        loss = Loss(stratum, count, gram, penalty)
        if as_thesis:
            tunings[key] = loss.tune_as_thesis(model.rho, model.undersmooth)
        else:
            tunings[key] = loss.tune(model.rho or 0.0, model.undersmooth)
        dose = tunings[key].undersmoothed.basis.dose
        strata[key] = replace(
            stratum,
            support=replace(stratum.support, counts=sums["counts"]),
            nuisances=stratum.nuisances.on(dose),
            check=stratum.check and stratum.check.on(dose),
        )

    visitors = {k: partial(variance_sums, s, tunings[k].undersmoothed) for k, s in strata.items()}
    found = passes.run("variance", visitors)
    reference = model.reference if isinstance(model.reference, str) else float(model.reference)
    return {key: _finish(s, tunings[key], found.pop(key), reference) for key, s in strata.items()}


def _require_memory(strata: list[Stratum], penalised: bool) -> None:
    plan, regressions, cells = current_plan(), 0, 0
    for stratum in strata:
        sieves = [sieve for sieve in (stratum.nuisances.sieve, stratum.full_sieve) if sieve]
        regressions += stratum.folds.count * sum(sieve.size**2 for sieve in sieves)
        across, width = stratum.fine.modifiers, stratum.fine.dose.size
        local = across.size**2 if across.reduced else across.size * across.entries**2
        cells += (1 + penalised) * local * width**2
    largest = max(stratum.fine.size for stratum in strata)
    copies = copies_of_sums(sum(stratum.count for stratum in strata))
    plan.require(
        8 * max(copies * regressions, copies * cells, (5 + 5 * penalised) * largest**2),
        f"A basis of {largest:,} coefficients, with its nuisances, in {len(strata)} strata "
        "(lower n_intervals or nuisance_intervals to need less)",
    )


def _with_regressions(stratum: Stratum, sums: Sums) -> Stratum:
    nuisances, check, sieve = stratum.nuisances, stratum.check, stratum.nuisances.sieve
    nuisances = replace(nuisances, coefficients=sums["nuisances"].coefficients(sieve))
    if check is not None:
        poorer = sums["nuisances"].coefficients(sieve, stratum.choice.smaller)
        check = replace(check, coefficients=poorer)
    stratum = replace(stratum, nuisances=nuisances, check=check)
    if (full := stratum.full_sieve) is None:
        return stratum
    coefficients, centre = sums["full_outcome"].coefficients(full), nuisances.centre
    return replace(
        stratum, full_outcome=lambda rows, folds: centre + full(rows).times(coefficients, folds)
    )


def _require_variation(stratum: Stratum, gram: Array, count: int) -> None:
    if not np.isfinite(gram).all():
        raise InputError(f"The outcome or its predictions overflow{stratum.label}. Rescale them.")
    if np.trace(gram[:-1, :-1]) < 1e-8 * count:
        raise no_variation(stratum.fine.dose.name, stratum.label)


def _finish(stratum: Stratum, tuning: Tuning, sums: Sums, reference: Any) -> StratumFit:
    fit, chosen, label = tuning.undersmoothed, tuning.chosen, stratum.label
    covariance = fit.covariance(assemble(fit.basis, sums["filling"], fit.basis.shape[1])[:-1, :-1])
    surface = Surface(
        reference,
        stratum.support,
        fit.basis,
        fit.coefficients,
        covariance,
        chosen.basis,
        chosen.coefficients,
    )
    shift = _shift(surface, stratum.probe, fit, sums["shift"]) if stratum.check else float("nan")
    used = int(stratum.support.counts[-1].sum())
    facts = {
        "rows": used,
        "extreme_rows": stratum.count - used,
        "chosen_intervals": _intervals(chosen),
        "intervals": _intervals(fit),
        "coefficients": fit.basis.size,
        "rho": tuning.rho,
        "nuisance_columns": stratum.nuisances.sieve.size if stratum.nuisances.sieve else 0,
        "nuisance_shift": shift,
    }
    concerns: list[Concern] = []
    if tuning.short:
        message = (
            f"The effect{label} needs about the finest basis that fits, so it could not be fully "
            "undersmoothed. Use fewer modifiers, or set n_intervals."
        )
        concerns.append((message, BiasWarning))
    if shift > 1:
        message = (
            f"Estimates{label} move by {shift:.1f} standard errors under poorer nuisance models, "
            "so the present ones may bias them too. Raise nuisance_intervals, or for learners "
            "sample_size, and see whether the estimates settle."
        )
        concerns.append((message, BiasWarning))
    supplied = stratum.nuisances.outcome_model or stratum.nuisances.treatment_model
    if stratum.choice.missed and not supplied:
        message = (
            f"The built-in regression{label} misses a pattern in {stratum.choice.missed} that the "
            "outcome and the treatment share, which may bias the effect. Let it grow "
            "(nuisance_intervals, nuisance_interactions), add a column for it, or use learners."
        )
        concerns.append((message, BiasWarning))
    at_reference, anywhere = stratum.support.thin_shares(surface.doses([reference]))
    if max(at_reference, anywhere) > _THIN_SHARE:
        message = (
            f"Overlap is poor{label}: {at_reference:.0%} of rows have hardly any similar row near "
            f"the reference dose, and {anywhere:.0%} near a random dose. Effects there are "
            "extrapolated, and flagged as outside; see plot_overlap()."
        )
        concerns.append((message, OverlapWarning))
    return StratumFit(surface, facts, concerns)


def _intervals(solution: Solution) -> str:
    """Such as "4 x 6": the spline intervals of the modifiers, and of the dose."""
    splines = [axis for term in solution.basis.modifiers.terms for axis in term if axis.degree == 2]
    counts = [max((len(axis.knots) - 1 for axis in splines), default=0)]
    counts.append(len(solution.basis.dose.knots) - 1 if solution.basis.dose.degree == 2 else 0)
    return " x ".join(str(count or "-") for count in counts)


def _shift(surface: Surface, probe: Rows, fit: Solution, score: Array) -> float:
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

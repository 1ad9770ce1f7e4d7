"""The R-learner after its survey: three passes, from strata to fitted surfaces."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from streamsvd.engine import Array, InputError

from ..data.clusters import Clusters, spread_of_sums
from ..data.rows import Batch, Key
from ..data.study import Study, Total
from ..data.survey import Group
from ..reporting import BiasWarning, OverlapWarning
from ..splines.learned import Index
from ..splines.search import linear_prediction
from .averaging import HiddenModifiers
from .clustered import variance_groups
from .ladder import build_ladder
from .nuisances import plan_adjustment
from .passes import Stratum, Sums, assemble, loss_sums, noise_sums, nuisance_sums, variance_sums
from .sample import StratumSample, no_variation
from .settings import RLearnerSettings, Roles
from .solve import Loss, SieveFit, Tuning
from .support import Support
from .surface import Surface

_THIN_SHARE = 0.02
_MOST_DOUBT = 0.4
_PROBE_ROWS, _ROWS_FOR_LINE = 1000, 20_000


@dataclass(frozen=True)
class StratumFit:
    """A surface, its row of `RLearner.tuning_`, and what to warn about, by its cause."""

    surface: Surface
    facts: dict[str, Any]
    concerns: dict[str, Warning]


def fit_strata(
    study: Study, settings: RLearnerSettings, roles: Roles, groups: dict[Key, Group]
) -> dict[Key, StratumFit]:
    """The survey's `groups` are emptied, so that no sample is held during the passes."""

    def total(name: str, visitors: Mapping[Key, Callable[[Batch], Total]]) -> dict[Key, Total]:
        def visit(block: Batch) -> dict[Key, Total]:
            parts = block.grouped(roles.strata)
            return {key: visitors[key](rows) for key, rows in parts if key in visitors}

        return study.total(name, visit)

    if settings.method == "thesis" and study.sampling.columns:
        raise InputError("method='thesis' is for independent rows: it takes no cluster or weights.")
    strata = {}
    for key in sorted(groups, key=lambda key: groups[key].count):  # refuse the least first
        strata[key] = _prepare(
            settings, roles, StratumSample.of(settings, roles, key, groups.pop(key), study)
        )
    strata = dict(sorted(strata.items()))
    penalised = settings.method == "thesis" or bool(settings.rho)
    _require_room(study, list(strata.values()), penalised)
    if any(stratum.adjustment.sieves for stratum in strata.values()):
        sums = total("nuisances", {key: partial(nuisance_sums, s) for key, s in strata.items()})
        for key, stratum in strata.items():
            strata[key] = replace(stratum, adjustment=stratum.adjustment.fitted(sums.pop(key)))

    noise_groups = _noise_groups(study, list(strata.values()))
    if settings.averages_population:
        strata = {
            key: _with_hidden_modifiers(stratum, noise_groups) for key, stratum in strata.items()
        }

    found = total("loss", {key: partial(loss_sums, s, penalised) for key, s in strata.items()})
    noises = {}
    if noise_groups is not None:
        pilots = {key: _pilot(_loss(s, found[key])) for key, s in strata.items() if not s.hidden}
        noisy = {
            key: partial(noise_sums, strata[key], noise_groups, pilot)
            for key, pilot in pilots.items()
            if pilot is not None
        }
        noises = total("noise", noisy) if noisy else {}
    tunings = {}
    for key, stratum in strata.items():
        support = replace(stratum.support, counts=found[key]["counts"])
        loss = _loss(stratum, found[key])
        if key in noises:
            loss = replace(loss, noise=spread_of_sums(noises[key].scores, noises[key].sizes))
        tunings[key], hidden = _tune(settings, stratum, loss, found.pop(key))
        adjustment = stratum.adjustment
        if hidden is None:  # they are functions of the fine residuals
            adjustment = adjustment.on(tunings[key].undersmoothed.basis.dose)
        strata[key] = replace(stratum, support=support, adjustment=adjustment, hidden=hidden)

    fits = {key: tuning.undersmoothed for key, tuning in tunings.items()}
    clusters, jackknife = None, False
    if study.clusters is not None:
        clusters, jackknife = variance_groups(study.clusters, [f.basis.size for f in fits.values()])
    visitors = {
        k: partial(variance_sums, s, fits[k], clusters, jackknife) for k, s in strata.items()
    }
    found = total("variance", visitors)
    return {
        key: _finish(settings, stratum, tunings[key], found.pop(key), len(strata) > 1)
        for key, stratum in strata.items()
    }


def _noise_groups(study: Study, strata: list[Stratum]) -> Clusters | None:
    """With weights or clusters, tuning measures the noise. That needs fewer groups than errors."""
    if not study.sampling.columns:
        return None
    width = sum(max(stratum.ladder.fine.size, 100) for stratum in strata)
    return (study.clusters or Clusters.of_single_rows()).for_width(8 * width)


def _pilot(loss: Loss) -> Array | None:
    """None if the lowest rung wins even as if the rows were independent and alike."""
    lowest = next(iter(loss.ladder.bases.values()))
    if len(loss.ladder.bases) == 1 or loss.tune(0.0, False).chosen.basis == lowest:
        return None
    return loss.pilot()


def _prepare(settings: RLearnerSettings, roles: Roles, sample: StratumSample) -> Stratum:
    modifiers = [sample.covariates[name] for name in roles.modifiers]
    ladder = build_ladder(settings, sample, [variable for variable in modifiers if variable.varies])
    is_curve = settings.averages_population and ladder.fine.modifiers.size == 1
    return Stratum(
        label=sample.label,
        count=sample.group.count,
        trimmed=sample.trimmed,
        folds=sample.folds,
        ladder=ladder,
        adjustment=plan_adjustment(settings, sample, roles.outcome, ladder),
        support=Support.of(modifiers, sample.dose, sample.group.count),
        probe=sample.rows.take(np.arange(0, len(sample.rows), len(sample.rows) // _PROBE_ROWS + 1)),
        dose_line=_dose_line(sample) if is_curve else None,
    )


def _dose_line(sample: StratumSample) -> Index | None:
    rows, dose = sample.rows.thinned(sample.folds.seed, _ROWS_FOR_LINE), sample.dose
    target = rows.codes(dose.name, dose.typical[:1]) * 1.0 if dose.is_category else rows[dose.name]
    return linear_prediction(list(sample.covariates.values()), rows, target)


def _with_hidden_modifiers(stratum: Stratum, clusters: Clusters | None) -> Stratum:
    if stratum.ladder.fine.modifiers.size > 1:
        return stratum
    nuisances = stratum.adjustment.nuisances
    tiles = [nuisances.with_means(*tile) for tile in stratum.tiles(stratum.probe)]
    residuals, means = map(np.vstack, zip(*tiles, strict=True))
    hidden = HiddenModifiers.of(nuisances.dose, stratum.dose_line, stratum.probe, residuals, means)
    return replace(stratum, hidden=replace(hidden, clusters=clusters))


def _require_room(study: Study, strata: list[Stratum], penalised: bool) -> None:
    regressions, cells = 0, 0
    for stratum in strata:
        regressions += stratum.folds.count * sum(s.size**2 for s in stratum.adjustment.sieves)
        across, width = stratum.ladder.fine.modifiers, stratum.ladder.fine.dose.size
        local = across.size**2 if across.reduced else across.size * across.entries**2
        cells += (1 + penalised) * local * width**2
    largest = max(stratum.ladder.fine.size for stratum in strata)
    study.require_room(
        f"A basis of {largest:,} coefficients, with its nuisances, in {len(strata)} strata "
        "(lower n_intervals or nuisance_intervals to need less)",
        summed=8 * max(regressions, cells),
        held=8 * (5 + 5 * penalised) * largest**2,
    )


def _loss(stratum: Stratum, sums: Sums) -> Loss:
    fine, count = stratum.ladder.fine, int(sums["counts"][-1].sum())
    gram = assemble(fine, sums["loss"], fine.dose.size - 1)
    if not np.isfinite(gram).all():
        raise InputError(f"The outcome or its predictions overflow{stratum.label}. Rescale them.")
    if np.trace(gram[:-1, :-1]) < 1e-8 * count:
        raise no_variation(fine.dose.name, stratum.label)
    penalty = assemble(fine, sums["penalty"], fine.dose.size)[:-1, :-1] if sums["penalty"] else None
    size = fine.dose.size
    noise = stratum.hidden.noise(sums["hidden"])[1:size, 1:size] if stratum.hidden else None
    return Loss(stratum.ladder, count, gram, penalty, noise)


def _tune(
    settings: RLearnerSettings, stratum: Stratum, loss: Loss, sums: Sums
) -> tuple[Tuning, HiddenModifiers | None]:
    """The fits, and the hidden modifiers that they are adjusted for, if any matter."""
    if settings.method == "thesis":
        return loss.tune_as_thesis(settings.rho, settings.undersmooth), None
    tuning, hidden = loss.tune(settings.rho or 0.0, settings.undersmooth), None
    if stratum.hidden is not None:
        curve = stratum.ladder.fine.refinement(tuning.undersmoothed.basis).toarray()
        hidden = stratum.hidden.selected(sums["hidden"], curve, loss.count)
    if hidden is not None:
        loss = replace(loss, gram=hidden.gram)
        tuning = loss.tune(settings.rho or 0.0, settings.undersmooth)
    return tuning, hidden


def _finish(
    settings: RLearnerSettings, stratum: Stratum, tuning: Tuning, sums: Sums, has_others: bool
) -> StratumFit:
    fit, chosen, adjustment = tuning.undersmoothed, tuning.chosen, stratum.adjustment
    filling = assemble(fit.basis, sums["filling"], fit.basis.shape[1])[:-1, :-1]
    used, influences, freedom = int(stratum.support.counts[-1].sum()), None, None
    reference, covariance, hidden = settings.reference, fit.covariance(filling), stratum.hidden
    if (by_cluster := sums.get("clusters")) is not None:
        influences = by_cluster.influences(fit, (used - 1) / (used - fit.basis.size))
        covariance, freedom = covariance + influences.T @ influences, by_cluster.n_groups - 1
    if hidden is not None:
        curve = stratum.ladder.fine.refinement(fit.basis).toarray()
        covariance += hidden.sampling_covariance(curve, fit.coefficients.ravel())
    surface = Surface(
        reference=reference if isinstance(reference, str) else float(reference),
        support=stratum.support,
        basis=fit.basis,
        coefficients=fit.coefficients,
        covariance=covariance,
        chosen_basis=chosen.basis,
        chosen_coefficients=chosen.coefficients,
        exposure=fit.exposure,
        degrees_of_freedom=freedom,
        influences=influences if has_others else None,
    )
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
        "nuisance_shift": shift,
    }
    return StratumFit(surface, facts, _concerns(stratum, tuning, surface, shift))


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
            "undersmoothed. Use fewer modifiers, or set n_intervals."
        )
    if shift > 1:
        found["shift"] = BiasWarning(
            f"Estimates{label} move by {shift:.1f} standard errors under poorer nuisance models, "
            "so the present ones may bias them too. Raise nuisance_intervals, or for learners "
            "sample_size, and see whether the estimates settle."
        )
    supplied = nuisances.outcome_model or nuisances.treatment_model
    if choice and choice.missed and not supplied:
        found["missed"] = BiasWarning(
            f"The built-in regression{label} misses a pattern in {choice.missed} that the "
            "outcome and the treatment share, which may bias the effect. Let it grow "
            "(nuisance_intervals, nuisance_interactions), add a column for it, or use learners."
        )
    if choice and choice.doubt > _MOST_DOUBT and not supplied:
        found["unsure"] = BiasWarning(
            f"The fit{label} is unsure: the outcome and the treatment share a pattern in the "
            "covariates that is too sharp or too intricate to learn fully from these rows, so "
            "intervals may be off centre. If you know the rule behind it, add a column for it."
        )
    at_reference, anywhere = stratum.support.thin_shares(surface.doses([surface.reference]))
    if max(at_reference, anywhere) > _THIN_SHARE:
        found["overlap"] = OverlapWarning(
            f"Overlap is poor{label}: {at_reference:.0%} of rows have hardly any similar row near "
            f"the reference dose, and {anywhere:.0%} near a random dose. Effects there are "
            "extrapolated, and flagged as outside; see plot_overlap()."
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

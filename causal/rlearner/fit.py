"""The R-learner after its survey: three passes, from strata to fitted surfaces."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from streamsvd import engine
from streamsvd.engine import InputError

from ..data.clusters import Clusters
from ..data.identifiers import refuse_identifiers
from ..data.rehearsal import end_if_rehearsing
from ..data.rows import Batch, Key
from ..data.study import Study, Total
from ..data.survey import Group
from ..splines.bases import Axis
from ..splines.regression import FoldSums
from ..splines.search import linear_prediction
from .absorbing import absorbed_columns, fit_within
from .averaging import HiddenModifiers, Lines
from .clustered import noise_groups, require_cluster_room, variance_groups
from .ladder import build_ladder
from .nuisances import plan_adjustment, screened_rows, with_gains
from .one_sided import find_one_sided
from .passes import (
    Stratum,
    Sums,
    assemble,
    loss_sums,
    noise_sums,
    nuisance_sums,
    regressions,
    variance_sums,
)
from .results import StratumFit, finish
from .sample import StratumSample, no_variation
from .settings import RLearnerSettings, Roles
from .solve import Loss, SieveFit, Tuning
from .support import Support

# A finer fit, and the stratum with nuisances for it.
_ForSlopes = tuple[Stratum, SieveFit]

_ROWS_FOR_LINE = 20_000
# A curve's pilot is fitted to the probe. Its error adds up within a cluster, and passes for noise.
_PROBE_ROWS, _CLUSTERED_PROBE_ROWS = 1000, 10_000
# A fit for slopes doubles the work of the last pass, so large strata do without.
_FINER_SLOPES_BELOW = 50_000


@engine.stage("Estimating the effects")
def fit_strata(
    study: Study, settings: RLearnerSettings, roles: Roles, groups: dict[Key, Group]
) -> dict[Key, StratumFit]:
    """The survey's `groups` are emptied, so that no sample is held during the passes."""
    if settings.method == "thesis" and study.sampling.columns:
        raise InputError("method='thesis' is for independent rows: it takes no cluster or weights.")
    targets = [roles.outcome, roles.treatment]
    refuse_identifiers(study, [g.sample for g in groups.values()], roles.confounders, targets)
    if absorbed := absorbed_columns(study, settings, roles, groups):
        return fit_within(study, settings, roles, groups, absorbed)
    return _cross_fitted(study, settings, roles, groups)


def _cross_fitted(
    study: Study, settings: RLearnerSettings, roles: Roles, groups: dict[Key, Group]
) -> dict[Key, StratumFit]:
    strata = {}
    for key in sorted(groups, key=lambda key: groups[key].count):  # refuse the least first
        strata[key] = _prepare(
            settings, roles, StratumSample.of(settings, roles, key, groups.pop(key), study)
        )
    strata = dict(sorted(strata.items()))
    penalised = settings.method == "thesis" or bool(settings.rho)
    _require_room(study, list(strata.values()), penalised)
    end_if_rehearsing(
        "three, for the nuisances, the loss and the variance"
        + ", and perhaps one for the noise" * bool(study.sampling.columns)
    )
    passes = _Passes(study, roles.strata)
    strata = _with_nuisances(passes, strata)
    for_noise = None
    if study.sampling.columns:
        for_noise = noise_groups(study.clusters, [s.ladder.fine.size for s in strata.values()])
    if settings.averages_population:
        strata = {key: _with_hidden_modifiers(s, for_noise) for key, s in strata.items()}
    strata, tunings, for_slopes = _tuned(passes, settings, strata, penalised, for_noise)
    found = _variances(passes, strata, tunings, for_slopes)
    return {
        key: finish(settings, stratum, tunings[key], found.pop(key), len(strata) > 1)
        for key, stratum in strata.items()
    }


@dataclass(frozen=True)
class _Passes:
    """Passes over a study whose strata are the values of the columns `by`."""

    study: Study
    by: list[str]

    def total(
        self, name: str, visitors: Mapping[Key, Callable[[Batch], Total]]
    ) -> dict[Key, Total]:
        def visit(block: Batch) -> dict[Key, Total]:
            parts = block.grouped(self.by)
            return {key: visitors[key](rows) for key, rows in parts if key in visitors}

        return self.study.total(name, visit)


def _with_nuisances(passes: _Passes, strata: dict[Key, Stratum]) -> dict[Key, Stratum]:
    """The pass that fits any built-in regressions."""
    if not any(stratum.adjustment.sieves for stratum in strata.values()):
        return strata

    def add(sums: dict[Key, tuple[FoldSums, ...]], block: Batch) -> None:
        for key, rows in block.grouped(passes.by):
            if key in strata:
                sums[key] = nuisance_sums(strata[key], rows, sums.get(key))

    sums = passes.study.accumulated("nuisances", add, _bytes_of_regressions(strata.values()))
    return {
        key: replace(stratum, adjustment=stratum.adjustment.fitted(sums.pop(key)))
        for key, stratum in strata.items()
    }


def _tuned(
    passes: _Passes,
    settings: RLearnerSettings,
    strata: dict[Key, Stratum],
    penalised: bool,
    for_noise: Clusters | None,
) -> tuple[dict[Key, Stratum], dict[Key, Tuning], dict[Key, _ForSlopes]]:
    """The pass for the loss, and with groups `for_noise`, perhaps one that measures its noise."""
    visitors = {key: partial(loss_sums, stratum, penalised) for key, stratum in strata.items()}
    found, pilots, noises = passes.total("loss", visitors), {}, {}
    if for_noise is not None:
        pilots = {key: _loss(s, found[key]).pilot() for key, s in strata.items() if not s.hidden}
        noisy = {
            key: partial(noise_sums, strata[key], for_noise, pilot)
            for key, pilot in pilots.items()
            if pilot is not None
        }
        noises = passes.total("noise", noisy) if noisy else {}
    narrowed, tunings, for_slopes = {}, {}, {}
    for key, stratum in strata.items():
        engine.current_plan().require_more(
            _bytes_to_tune(size := stratum.ladder.fine.size, penalised),
            f"Tuning {size:,} coefficients{stratum.label} (set `n_intervals` to need less)",
        )
        support = replace(stratum.support, counts=found[key]["counts"])
        loss = _loss(stratum, found[key])
        loss.require_reference(settings.reference, stratum.label)
        if (pilot := pilots.get(key)) is not None:
            loss = loss.with_noise(pilot, noises[key].scores, noises[key].sizes)
        tunings[key], hidden = _tune(settings, stratum, loss, found.pop(key))
        stratum = replace(stratum, support=support, hidden=hidden)
        narrowed[key] = _narrowed(stratum, tunings[key].undersmoothed)
        if (finer := tunings[key].for_slopes) is not None:
            unchecked = replace(stratum, adjustment=replace(stratum.adjustment, check=None))
            for_slopes[key] = _narrowed(unchecked, finer), finer
    return narrowed, tunings, for_slopes


def _variances(
    passes: _Passes,
    strata: dict[Key, Stratum],
    tunings: dict[Key, Tuning],
    for_slopes: dict[Key, _ForSlopes],
) -> dict[Key, Sums]:
    """The last pass, for the fits' standard errors."""
    fits = {key: tuning.undersmoothed for key, tuning in tunings.items()}
    clusters, jackknife = passes.study.clusters, False
    if clusters is not None:
        clusters, jackknife = variance_groups(clusters, [fit.basis.size for fit in fits.values()])
    visitors = {
        key: partial(_last_sums, stratum, fits[key], for_slopes.get(key), clusters, jackknife)
        for key, stratum in strata.items()
    }
    return passes.total("variance", visitors)


def _narrowed(stratum: Stratum, fit: SieveFit) -> Stratum:
    """With nuisances for the `fit`'s dose alone, unless hidden modifiers need the fine ones."""
    if stratum.hidden is not None:
        return stratum
    return replace(stratum, adjustment=stratum.adjustment.on(fit.basis.dose))


def _last_sums(
    stratum: Stratum,
    fit: SieveFit,
    for_slopes: _ForSlopes | None,
    clusters: Clusters | None,
    jackknife: bool,
    rows: Batch,
) -> Sums:
    sums = variance_sums(stratum, fit, clusters, jackknife, rows)
    if for_slopes is not None:  # only independent rows have one
        sums["for slopes"] = variance_sums(*for_slopes, None, False, rows)
    return sums


def _prepare(settings: RLearnerSettings, roles: Roles, sample: StratumSample) -> Stratum:
    modifiers = [sample.covariates[name] for name in roles.modifiers]
    ladder = build_ladder(
        settings,
        sample,
        [variable for variable in modifiers if variable.varies],
        sample.group.count,
    )
    is_curve = settings.averages_population and ladder.fine.modifiers.size == 1
    probed = _CLUSTERED_PROBE_ROWS if is_curve and sample.rows.clusters is not None else _PROBE_ROWS
    stratum = Stratum(
        label=sample.label,
        count=sample.group.count,
        trimmed=sample.trimmed,
        folds=sample.folds,
        ladder=ladder,
        adjustment=plan_adjustment(settings, sample, roles.outcome, ladder),
        support=Support.of(modifiers, sample.dose, sample.group.count),
        probe=sample.rows.take(np.arange(0, len(sample.rows), len(sample.rows) // probed + 1)),
    )
    if not is_curve:
        return stratum
    dose, seed, adjustment = ladder.fine.dose, sample.folds.seed, stratum.adjustment
    rows = sample.rows.thinned(seed, screened_rows(sample.group.count))
    one_sided, free = find_one_sided(sample, rows, dose, settings.reference, adjustment.choice)
    if settings.learns_gains:
        adjustment = with_gains(settings, sample, free, adjustment)
    lines = _dose_lines(sample, free.thinned(seed, _ROWS_FOR_LINE), dose)
    return replace(stratum, adjustment=adjustment, dose_lines=lines, one_sided=one_sided)


def _dose_lines(sample: StratumSample, rows: Batch, dose: Axis) -> Lines:
    if dose.degree:
        target = dose.places(rows[dose.name])
    else:
        target = rows.codes(dose.name, sample.dose.typical[:1]) * 1.0
    predict = partial(linear_prediction, list(sample.covariates.values()), rows)
    line = predict(target)
    if line is None or not dose.degree or dose.size == 2:
        return line, None
    scores, centred = line(rows), target - target.mean()
    return line, predict(np.abs(centred - scores * np.mean(scores * centred)))


def _with_hidden_modifiers(stratum: Stratum, clusters: Clusters | None) -> Stratum:
    if stratum.ladder.fine.modifiers.size > 1:
        return stratum
    nuisances = stratum.adjustment.nuisances
    tiles = [nuisances.with_means(*tile) for tile in stratum.tiles(stratum.probe)]
    residuals, means = map(np.vstack, zip(*tiles, strict=True))
    gains, lines = stratum.adjustment.gains, stratum.dose_lines
    steps = gains.steps if gains else None
    hidden = HiddenModifiers.of(nuisances.dose, steps, lines, stratum.probe, residuals, means)
    if stratum.one_sided and stratum.one_sided.barred:
        hidden = hidden.of_lines_alone()
    return replace(stratum, hidden=replace(hidden, clusters=clusters, known_to_vary=bool(gains)))


def _bytes_of_regressions(strata: Iterable[Stratum]) -> int:
    return sum(FoldSums.bytes_of(*each) for stratum in strata for each in regressions(stratum))


def _bytes_to_tune(size: int, penalised: bool) -> int:
    """As measured, for a fine basis of that `size`."""
    return 8 * (8 + 8 * penalised) * size**2


def _require_room(study: Study, strata: list[Stratum], penalised: bool) -> None:
    where = f" in each of {len(strata):,} strata" * (len(strata) > 1)
    if sieves := [sieve for stratum in strata for sieve in stratum.adjustment.sieves]:
        widest = max(sieves, key=lambda sieve: sieve.size)
        study.require_room_to_accumulate(
            f"A nuisance regression on {widest.size:,} columns{where} "
            "(lower `nuisance_intervals` or `n_folds`, or use fewer covariates, to need less)",
            _bytes_of_regressions(strata),
            later=FoldSums.bytes_to_solve(widest),
        )
    cells = 0
    for stratum in strata:
        across, width = stratum.ladder.fine.modifiers, stratum.ladder.fine.dose.size
        local = across.size**2 if across.reduced else across.size * across.entries**2
        cells += (1 + penalised) * local * width**2
    largest = max(stratum.ladder.fine.size for stratum in strata)
    # Each fit keeps three matrices. Tuning decides their size, so only the least is known here.
    least = sorted(min(basis.size for basis in s.ladder.bases.values()) for s in strata)
    study.require_room(
        f"A basis of {largest:,} coefficients{where} (lower `n_intervals` to need less)",
        summed=8 * cells,
        later=_bytes_to_tune(largest, penalised) + 24 * sum(size**2 for size in least[:-1]),
    )
    if study.sampling.columns:
        require_cluster_room(study, [stratum.ladder.fine.size for stratum in strata])


def _loss(stratum: Stratum, sums: Sums) -> Loss:
    fine, count = stratum.ladder.fine, int(sums["counts"][-1].sum())
    gram = assemble(fine, sums["loss"], fine.dose.size - 1)
    if not np.isfinite(gram).all():
        raise InputError(f"The outcome or its predictions overflow{stratum.label}. Rescale them.")
    penalty = assemble(fine, sums["penalty"], fine.dose.size)[:-1, :-1] if sums["penalty"] else None
    loss = Loss(stratum.ladder, count, gram, penalty)
    if np.trace(gram[:-1, :-1]) < 1e-8 * count or loss.lacks_dose:
        raise no_variation(fine.dose.name, stratum.label)
    if (hidden := stratum.hidden) is None:
        return loss
    noise = hidden.noise(sums["hidden"])[1 : fine.dose.size, 1 : fine.dose.size]
    return replace(loss, noise=noise, is_grouped=hidden.clusters is not None)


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
    is_clustered = stratum.probe.clusters is not None
    if settings.undersmooth and not is_clustered and loss.count < _FINER_SLOPES_BELOW:
        tuning = loss.with_slopes(tuning)
    return tuning, hidden

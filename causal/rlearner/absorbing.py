"""The R-learner with fixed effects: which columns are absorbed, and the fit from sorted rows."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from streamsvd.engine import Array, InputError

from ..data.clusters import lowest_keys, spread_of_sums, sums_by_code
from ..data.features import pseudo_inverse
from ..data.fixed_effects import (
    CLEARLY_LARGER,
    LEVELS,
    FixedEffects,
    LevelCensus,
    LevelTile,
    large_categories,
)
from ..data.held import require_held_room
from ..data.rows import MOST_CONFINED_SHARE, Batch, Key
from ..data.sorting import ORDER, sorted_copies
from ..data.study import Study
from ..data.survey import MOST_LEVELS, Group
from ..splines.bases import Sieve
from ..splines.regression import most_columns
from .clustered import noise_groups, require_cluster_room, variance_groups
from .ladder import Ladder, build_ladder
from .nuisances import Adjustment, DoseModels, choose_regression, screened_rows, screening_targets
from .passes import Stratum
from .results import StratumFit, finish
from .sample import StratumSample, folds_of, within
from .settings import RLearnerSettings, Roles
from .solve import Loss, Tuning
from .support import Support
from .within import WithinModel

_MOST_SCREENED, _SCREENED_CELLS, _SAMPLED_TOGETHER = 40_000, 3_000_000, 64
_LEAST_FREEDOM = 30
# Each level costs the square of the basis's size. This is what a row may cost.
_PRODUCTS_A_ROW, _MOST_COEFFICIENTS = 20_000, 1000


def absorbed_columns(
    study: Study, settings: RLearnerSettings, roles: Roles, groups: Mapping[Key, Group]
) -> tuple[str, ...]:
    """The categories that are too large for indicators, or whose levels folds would not divide.

    The one with most levels is first.
    """
    names = [name for name in roles.modifiers + roles.confounders if name in study.categories]
    large = large_categories(study, names, list(groups.values()))
    needed = set(large)
    for key, group in groups.items() if roles.fold or study.clusters else ():
        folds = folds_of(settings, roles, key, group, study)
        needed |= {n for n in names if folds.confined_share(group.sample, n) > MOST_CONFINED_SHARE}

    def rank(name: str) -> tuple[bool, int, str]:
        levels = sum(group.n_levels(name) for group in groups.values())
        return name not in large, -levels, name

    absorbed = tuple(sorted(needed, key=rank)[:2])
    if absorbed and (clash := settings.beyond_least_squares):
        why = f"has more than {MOST_LEVELS} categories"
        why = why if large else "has levels that occur in only one fold"
        raise InputError(
            f"Column {absorbed[0]!r} {why}, so it must be absorbed as fixed effects, which cannot "
            f"be combined with {clash}. Leave out one or the other."
        )
    return absorbed


def fit_within(
    study: Study,
    settings: RLearnerSettings,
    roles: Roles,
    groups: dict[Key, Group],
    absorbed: tuple[str, ...],
) -> dict[Key, StratumFit]:
    """Without clusters of its own, the study is clustered by one of the `absorbed`."""
    keys = [lowest_keys(*(group.keys[name] for group in groups.values())) for name in absorbed]
    has_choice = study.clusters is None and len(keys) > 1 and len(keys[1]) > MOST_LEVELS
    if study.clusters is None:
        study = study.clustered_by(absorbed[0], keys[0])
    assert study.clusters is not None
    kept = [name for name in roles.confounders if name not in absorbed]
    roles, cluster = replace(roles, confounders=kept, fold=None), study.clusters.column
    samples, effects, nested, plans, scratch = {}, {}, {}, {}, 0
    for key in sorted(groups):
        group = groups.pop(key)
        if group.sample.clusters is None:
            group.pieces[:] = [replace(group.sample, clusters=group.sample.keys(cluster))]
        samples[key] = StratumSample.of(settings, roles, key, group, study)
        effects[key] = FixedEffects.of(absorbed, group.sample, group.count)
        for by in absorbed if has_choice else [cluster]:
            outer = group.sample.keys(by) if has_choice else group.sample.clusters
            nested[key, by] = [_is_nested(group.sample.keys(name), outer) for name in absorbed]
        scratch += _require_room(study, settings, roles, samples[key], effects[key])
        names = [roles.outcome, roles.treatment, *samples[key].covariates]
        untrimmed = partial(within, trimmed=samples[key].trimmed)
        plans[key] = effects[key].sort_plan(study, group, names, untrimmed)

    models, censuses = {}, {}
    for key, copy in sorted_copies(study, roles.strata, plans, scratch).items():
        models[key], censuses[key] = _solved(copy, settings, roles, samples.pop(key), effects[key])
    if has_choice:
        others = {
            key: replace(model, study=model.effects.clustered_by_second(model.study, keys[1]))
            for key, model in models.items()
        }
        ratios = [_variance_ratio(others[key], models[key], censuses[key]) for key in models]
        if np.mean(ratios) > CLEARLY_LARGER:
            models, cluster = others, absorbed[1]
            study = study.clustered_by(cluster, keys[1])
    assert study.clusters is not None
    tunings = {key: _tuned(settings, models[key], censuses[key]) for key in models}
    sizes = [tuning.undersmoothed.basis.size for tuning in tunings.values()]
    clusters, jackknife = variance_groups(study.clusters, sizes)
    fits = {}
    for key, model in models.items():
        fit, census = tunings[key].undersmoothed, censuses[key]
        scores = model.scores(fit.basis, fit.coefficients, clusters, jackknife)
        clusters.require_several(scores.n_groups, model.stratum.label)
        # A level within one cluster takes nothing from that cluster's sum of scores.
        counts, are_free = model.effects.level_counts(census), nested[key, cluster]
        lost = model.rank + sum(n for n, free in zip(counts, are_free, strict=True) if not free)
        sums, has_others = {"clusters": scores}, len(models) > 1
        found = finish(settings, model.stratum, tunings[key], sums, has_others, lost)
        facts = {"fixed_effects": sum(counts), "singletons": census.n_rows - census.n_used}
        fits[key] = replace(found, facts=found.facts | facts, cluster=cluster)
    return fits


def _require_room(
    study: Study,
    settings: RLearnerSettings,
    roles: Roles,
    sample: StratumSample,
    effects: FixedEffects,
) -> int:
    """For the largest regression that the sorted rows can call for. Returns its scratch."""
    count = sample.group.count
    fine = _ladder(settings, roles, sample, effects, count).fine
    variables = [variable.free() for variable in sample.covariates.values() if variable.varies]
    size = fine.size + fine.modifiers.size
    size += most_columns(variables, count, settings.nuisance_intervals)
    purpose = (
        f"A regression on up to {size:,} columns (lower `n_intervals` or `nuisance_intervals`)"
    )
    study.require_room(purpose, summed=8 * size**2, later=80 * size**2)
    require_cluster_room(study, [size])
    return require_held_room(study, effects, sample.group, size)


def _ladder(
    settings: RLearnerSettings,
    roles: Roles,
    sample: StratumSample,
    effects: FixedEffects,
    freedom: int,
) -> Ladder:
    modifiers = [v for name in roles.modifiers if (v := sample.covariates[name]).varies]
    rows_a_level = sample.group.count / sample.group.n_levels(effects.names[0])
    most = min(int((_PRODUCTS_A_ROW * rows_a_level) ** 0.5), _MOST_COEFFICIENTS)
    return build_ladder(settings, sample, modifiers, freedom, most)


def _is_nested(keys: Array, clusters: Array | None) -> bool:
    """Whether no level is in two clusters, as far as these keys of a sample's rows show."""
    assert clusters is not None
    order = np.argsort(keys)
    return not np.diff(clusters[order])[np.diff(keys[order]) == 0].any()


def _solved(
    study: Study,
    settings: RLearnerSettings,
    roles: Roles,
    sample: StratumSample,
    effects: FixedEffects,
) -> tuple[WithinModel, LevelCensus]:
    """The `study` reads the stratum's sorted rows."""
    count, width = sample.group.count, 5 * len(sample.covariates) + 1
    wanted = min(screened_rows(count), _MOST_SCREENED, _SCREENED_CELLS // width)
    effects, census = effects.census(study, partial(_sampled, study.folds.seed, wanted / count))
    pieces, census = census.pieces, census._replace(pieces=[])
    freedom = census.n_used - sum(effects.level_counts(census))
    _require_freedom(effects, sample.label, freedom, _LEAST_FREEDOM)

    modifiers = [sample.covariates[name] for name in roles.modifiers]
    ladder = _ladder(settings, roles, sample, effects, freedom)
    screened = Batch.join(pieces) if sum(map(len, pieces)) >= min(census.n_used, 500) else None
    bare = DoseModels(roles.outcome, float(np.median(sample.rows[roles.outcome])), ladder.fine.dose)
    if screened is None:  # nearly all rows are singletons
        screened = sample.rows.thinned(study.folds.seed, wanted)
        targets = screening_targets(sample, screened, bare)
    else:
        targets = _less_levels(sample, screened, screening_targets(sample, screened, bare))
    choice = choose_regression(settings, sample, screened, targets, freedom)
    stratum = Stratum(
        label=sample.label,
        count=count - (census.n_rows - census.n_used),
        trimmed=sample.trimmed,
        folds=sample.folds,
        ladder=ladder,
        adjustment=Adjustment(bare, None, choice),
        support=Support.of(modifiers, sample.dose, count),
        probe=sample.rows.take(np.arange(1)),
    )
    model = WithinModel.solved(study, stratum, effects)
    loss = Loss(ladder, count, model.gram, None)
    if model.left < 1e-8 or loss.lacks_dose:
        raise InputError(
            f"The fixed effects of {effects} and the covariates determine the treatment "
            f"{roles.treatment!r}{sample.label}, so no effect can be told from theirs. The "
            "treatment must vary within their levels, and be no mere sum of their effects."
        )
    loss.require_reference(settings.reference, sample.label)
    _require_freedom(effects, sample.label, freedom, 2 * (model.rank + 1))
    return model, census


def _loss(model: WithinModel, census: LevelCensus) -> Loss:
    freedom = census.n_used - sum(model.effects.level_counts(census)) - model.rank
    return Loss(model.stratum.ladder, freedom, model.gram, None)


def _variance_ratio(model: WithinModel, other: WithinModel, census: LevelCensus) -> float:
    """How much more a coarse fit varies between the `model`'s clusters than between the `other`'s,
    which has the same rows. A pass for each.
    """
    fit, variances = _loss(model, census).coarsest(), []
    for each in model, other:
        clusters = noise_groups(each.study.clusters, [fit.basis.size])
        sums = each.scores(fit.basis, fit.coefficients, clusters, False)
        variances.append(float(np.sum(fit.bread * spread_of_sums(sums.scores, sums.sizes))))
    return variances[0] / max(variances[1], 1e-300)


def _tuned(settings: RLearnerSettings, model: WithinModel, census: LevelCensus) -> Tuning:
    loss = _loss(model, census)
    if (pilot := loss.pilot()) is not None:
        clusters = noise_groups(model.study.clusters, [pilot.basis.size])
        sums = model.scores(pilot.basis, pilot.coefficients, clusters, False)
        loss = loss.with_noise(pilot, sums.scores, sums.sizes)
    return loss.tune(0.0, settings.undersmooth)


def _require_freedom(effects: FixedEffects, label: str, freedom: int, needed: int) -> None:
    if freedom < needed:
        raise InputError(
            f"The fixed effects of {effects} leave {max(freedom, 0):,} rows' worth of "
            f"variation{label}, and this model needs at least {needed:,}. Rows must share levels: "
            "leave out a column that only numbers the rows."
        )


def _sampled(seed: int, rate: float, tile: LevelTile) -> list[Batch]:
    """That share of the rows, in which those of a level come together."""
    rows, in_runs = tile.rows, tile.inverses.any()
    places = np.arange(len(rows)) - np.searchsorted(tile.runs, tile.runs) if in_runs else 0
    units = Batch(rows[ORDER].view(np.int64) + places // _SAMPLED_TOGETHER, {})
    return [rows.take(np.flatnonzero(units.uniforms(seed) < rate))]


def _less_levels(sample: StratumSample, rows: Batch, targets: Array) -> Array:
    """The `targets` less the levels' effects in an additive fit, which would hide patterns."""
    first = rows[LEVELS[0]] if LEVELS[0] in rows.columns else rows[ORDER]
    factors = [np.unique(first, return_inverse=True)[1]]
    if LEVELS[1] in rows.columns:
        second = np.unique(rows[LEVELS[1]], return_inverse=True)[1]
        factors += [second] if 5 * second.max() < len(rows) else []
    variables = [v.free() for v in sample.covariates.values() if v.varies and not v.is_category]
    design = Sieve(((), *((v.nuisance_axis(3),) for v in variables)))(rows).dense()
    left = _demeaned(np.hstack([targets.T, design]), factors)
    responses, columns = left[:, : len(targets)], left[:, len(targets) :]
    slopes = pseudo_inverse(columns.T @ columns + 1e-6 * np.eye(design.shape[1])) @ (
        columns.T @ responses
    )
    return np.asarray(responses + (design - columns) @ slopes).T


def _demeaned(values: Array, factors: list[Array]) -> Array:
    for codes in factors * (1 if len(factors) == 1 else 4):
        counts = np.bincount(codes)
        values -= (sums_by_code(codes, values, len(counts)) / counts[:, None])[codes]
    return values

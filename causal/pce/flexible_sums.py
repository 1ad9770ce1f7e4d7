"""Loc.PCE's passes under the flexible models, and standard errors that count all their parameters.

The terms' derivatives are numerical, and from a few thousand rows: they only correct an estimate
whose models are already fitted to the whole table.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, InputError

from ..data.clusters import Clusters
from ..data.rehearsal import end_if_rehearsing
from ..data.rows import Batch
from ..data.study import Study
from .bootstrap import poisson_weights
from .clustered import GroupTerms, groups_for
from .flexible import FlexibleModels
from .grids import GridTerms, ScoreGrid
from .nuisances import ArmModels
from .setup import Arms
from .sums import (
    AA,
    AD,
    CENTRES,
    DD,
    NEARBY,
    NEARBY_BANDWIDTHS,
    SQUARED_WEIGHTS,
    TOTALS,
    WEIGHTS,
    Estimates,
    corrected_ratio,
    empty_products,
    n_products,
    overlap_sums,
)
from .windows import StratumWindows

Sums = dict[str, Any]

_GRID_SIZES = (30, 42, 60, 84, 120, 170, 240, 340, 480, 680)
_ROWS_FOR_DERIVATIVES = 2500  # in each arm
_MOST_MODEL_PASSES = 4
# The step of the numerical derivatives. All quantities are standardised.
_NUDGE = 1e-6


def estimate_flexibly(
    study: Study,
    arms: Arms,
    windows: Sequence[StratumWindows],
    models: FlexibleModels,
    learners: Sequence[ArmModels],
) -> tuple[Sums, list[Estimates]]:
    """The first fit's sums, and the estimates with each of the sets of `learners`."""
    size, cases = sum(models.sizes), len(windows) * len(windows[0].strata)
    replicates = arms.settings.n_bootstrap
    clusters = groups_for(study.clusters, cases, size)
    joint = clusters.n_groups * (4 * cases + size) if clusters else 0
    joint += n_products(len(windows), len(windows[0].strata))
    study.require_room(
        f"A fit with {size} parameters and {cases} strata (nuisances='by_arm' needs less)",
        summed=8
        * (2 * size**2 + (size + replicates + TOTALS) * 2 * cases + replicates * size + joint),
    )
    end_if_rehearsing(
        "one for the effects, after one to four for the models"
        if arms.sampled
        else "one, for the effects"
    )
    models = replace(models, given=learners[0])
    if arms.sampled:
        models = _fitted_to_table(
            study, models, sum(len(g.sample) for g in arms.groups) / arms.count
        )
    grids = [_fine_enough(arms, models, each) for each in windows]
    fits = [replace(models, given=given) for given in learners]
    sums = study.total(
        "effects", lambda rows: tuple(_sums(grids, f, replicates, clusters, rows) for f in fits)
    )
    certain = sums[0]["shares"][[0, 1], [0, -1]] / sums[0]["shares"].sum(axis=1)
    if models.given.propensity is None and certain.min() > 0.5:
        raise arms.layout.separation(learners[0].alpha)
    return sums[0], [_estimates(arms, grids, *pair) for pair in zip(fits, sums, strict=True)]


def _fitted_to_table(study: Study, models: FlexibleModels, sampled: float) -> FlexibleModels:
    """One Newton pass, or more if its step is longer than the sample's error explains."""
    for _ in range(_MOST_MODEL_PASSES):
        score, information = study.total("models", partial(_score_sums, models))
        step = models.inverse(information) @ score
        models = models.moved(step / max(1.0, np.abs(step).max()))
        if np.abs(step).max() < 1 and step @ score < 5 * len(step) / sampled:
            break
    return models


def _score_sums(models: FlexibleModels, block: Batch) -> tuple[Array, tuple[Array, ...]]:
    sums = np.zeros(sum(models.sizes)), tuple(np.zeros((size, size)) for size in models.sizes)
    for rows in block.tiles(max(200_000 // sum(models.sizes), 200)):
        scores, information = models.scores(models.given.layout(rows))
        sums = engine.add_up(sums, (scores.sum(axis=1), information))
    return sums


def _fine_enough(arms: Arms, models: FlexibleModels, windows: StratumWindows) -> ScoreGrid:
    """The first grid on which sampled rows' densities are those of the next."""
    tile = arms.layout(Batch.join(arms.samples(32)))
    some = replace(windows, strata=windows.strata[:: -(-len(windows.strata) // 32)])
    coarse = GridTerms.of(ScoreGrid(some, _GRID_SIZES[0]), models, tile)
    for size in _GRID_SIZES[1:]:
        fine = GridTerms.of(ScoreGrid(some, size), models, tile)
        totals = fine.density.sum(axis=1)
        errors = np.linalg.norm(fine.density - coarse.density, axis=1)
        error = (errors / (totals + 0.01 * totals.max() + 1e-30)).max()
        if error < 1e-3:
            return ScoreGrid(windows, coarse.grid.size)
        coarse = fine
    if error > 0.02:
        raise InputError(
            f"The windows are too narrow, or {windows.copula} too concentrated, to integrate on "
            f"{size} points. Use a larger `bandwidth` or a smaller parameter."
        )
    return ScoreGrid(windows, size)


def _sums(
    grids: Sequence[ScoreGrid],
    models: FlexibleModels,
    count: int,
    clusters: Clusters | None,
    block: Batch,
) -> Sums:
    """Those of a stratum are indexed (copula, stratum, ...). `count` is of bootstrap replicates."""
    size, cases = sum(models.sizes), (len(grids), len(grids[0].windows.strata))
    # Each row's numerator and density meet a 1, its scores and its bootstrap weights.
    crossed, totals = np.zeros((*cases, 2, 1 + size + count)), np.zeros((*cases, TOTALS))
    sums: Sums = {"crossed": crossed, "totals": totals, "products": empty_products(cases, clusters)}
    by_group = None if clusters is None else GroupTerms.zeros(clusters, cases, size)
    for rows in block.tiles(max(200_000 // (size + count), 200)):
        tile = models.given.layout(rows)
        scores, information = models.scores(tile)
        weights = (poisson_weights(rows, models.given, replicate) for replicate in range(count))
        columns = np.vstack([np.ones(len(rows)), scores, *weights])
        found = {"scores": scores @ columns.T, "information": information}
        sums = engine.add_up(sums, found | overlap_sums(tile, models.treated_share(tile)))
        crossed, totals = sums["crossed"], sums["totals"]
        groups = np.empty(0, np.intp) if clusters is None else clusters.groups(rows)
        if by_group is not None:
            by_group.add_scores(groups, rows.weights_or_ones, scores)
        for copula, grid in enumerate(grids):
            for start in range(0, len(rows), grid.height):
                span = slice(start, start + grid.height)
                terms = GridTerms.of(grid, models, models.given.layout(rows.take(span)))
                both = np.stack([terms.numerator, terms.density], axis=1)
                crossed[copula] += both @ columns[:, span].T
                totals[copula] += _totals(terms)
                if sums["products"] is not None:
                    flat = both.reshape(2 * cases[1], -1)
                    sums["products"][copula] += flat @ flat.T
                if by_group is not None:
                    by_arm = (np.abs(terms.weight) * (terms.tile.arm == arm) for arm in range(2))
                    parts = [terms.numerator, terms.density, *by_arm]
                    by_group.add_terms(groups[span], copula, slice(None), parts)
    return sums | {"groups": by_group}


def _totals(terms: GridTerms) -> Array:
    windows, tile = terms.grid.windows, terms.tile
    totals = np.zeros((len(windows.strata), TOTALS))
    totals[:, AA] = (terms.numerator**2).sum(axis=1)
    totals[:, AD] = (terms.numerator * terms.density).sum(axis=1)
    totals[:, DD] = (terms.density**2).sum(axis=1)
    for arm in range(2):
        weights = terms.weight[:, tile.arm == arm]
        gaps = np.abs(tile.intermediate[tile.arm == arm] - windows.strata[:, [arm]])
        totals[:, CENTRES + arm] = terms.integral(arm, terms.margins[arm].points).sum(axis=1)
        totals[:, WEIGHTS + arm] = np.abs(weights).sum(axis=1)
        totals[:, SQUARED_WEIGHTS + arm] = (weights**2).sum(axis=1)
        totals[:, NEARBY + arm] = (gaps <= NEARBY_BANDWIDTHS * windows.bandwidth).sum(axis=1)
    return totals


def _estimates(
    arms: Arms, grids: Sequence[ScoreGrid], models: FlexibleModels, sums: Sums
) -> Estimates:
    size = sum(models.sizes)
    jacobians = np.zeros((len(grids), 2, len(grids[0].windows.strata), size))
    for group, rows in zip(
        arms.groups, arms.samples(max(_ROWS_FOR_DERIVATIVES, 30 * size)), strict=True
    ):
        scale = group.scatter.count / rows.weights_or_ones.sum()
        for jacobian, grid in zip(jacobians, grids, strict=True):
            for tile in rows.tiles(grid.height):
                blocks = _derivatives(GridTerms.of(grid, models, arms.layout(tile)))
                jacobian += np.concatenate(list(blocks), axis=-1) * scale
    inverse, cuts = models.inverse(sums["information"]), [1, 1 + size]
    score, score_products, reweighted = np.split(sums["scores"], cuts, axis=-1)
    plain, by_score, resampled = np.split(sums["crossed"], cuts, axis=-1)
    of_both = jacobians.swapaxes(1, 2)
    known = {"score": score[:, 0], "score_products": score_products, "by_score": by_score}
    found = corrected_ratio(plain[..., 0], of_both, inverse, sums | known)
    if not resampled.size:
        return found
    # Each replicate's models are one Newton step from the table's.
    replicates = resampled + of_both @ inverse @ reweighted
    with np.errstate(all="ignore"):
        se = np.std(replicates[:, :, 0] / replicates[:, :, 1], -1, ddof=1)
    return replace(found, se=se * found.widening)


def _derivatives(terms: GridTerms) -> Iterator[Array]:
    """Of the summed numerators and densities, by block of parameters: shapes (2, strata, some)."""
    tile, here = terms.tile, np.array([terms.numerator, terms.density])

    def slope(nudged: GridTerms) -> Array:
        return np.asarray((np.array([nudged.numerator, nudged.density]) - here) / _NUDGE)

    def of_numerator(derivatives: Array) -> Array:
        return np.array([derivatives, np.zeros_like(derivatives)])

    by_odds = terms.weight * terms.residual * (terms.share - tile.arm)
    yield of_numerator(by_odds @ terms.models.regressors(tile).T)
    for z, (arm, seen) in enumerate(zip(terms.models.arms, terms.seen, strict=True)):
        yield slope(terms.under(z, arm.law, mean=_NUDGE)) @ seen.mean_columns.T
        yield slope(terms.under(z, arm.law, log_sd=_NUDGE)) @ seen.spread_columns.T
        for step in _NUDGE * np.eye(arm.law.n_shapes):
            yield slope(terms.under(z, arm.law.reshaped(step))).sum(axis=-1, keepdims=True)
        points, columns = terms.margins[z].points, seen.mean_columns
        modelled = [terms.density @ columns.T, terms.integral(z, points) @ columns[arm.slopes].T]
        modelled += [terms.integral(z, f).sum(axis=1, keepdims=True) for f in arm.curve(points)]
        corrected = (terms.weight * (tile.arm == z)) @ arm.outcome_columns(seen).T
        yield of_numerator((2 * z - 1) * np.hstack(modelled) - corrected)

"""Loc.PCE's last pass: sums over rows, and the estimates and standard errors that they give."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array

from ..data.clusters import Clusters
from ..data.features import weighted_gram
from ..data.rows import Batch
from ..reporting import standard_errors
from .clustered import GroupTerms
from .nuisances import LEARNED_CLIP, ArmModels, Tile
from .windows import CENTRE, D_CENTRE, D_DENSITY, D_WEIGHT, DENSITY, WEIGHT, StratumWindows

Sums = dict[str, Any]

# Terms kept for each row, to be multiplied by its covariates or scores. Pairs are by arm.
A, D, A_BY_NU, D_BY_NU, A_BY_ALPHA, A_BY_GAMMA, _ROW_TERMS = 0, 1, 2, 4, 6, 7, 9
# Terms that are only added up.
AA, AD, DD, A_BY_SD, D_BY_SD, A_BY_SLOPE = 0, 1, 2, 3, 5, 7
CENTRES, WEIGHTS, SQUARED_WEIGHTS, NEARBY, TOTALS = 9, 11, 13, 15, 17

NEARBY_BANDWIDTHS = 3
_CELLS_IN_A_TILE = 12_000
_STRATA_IN_A_TILE = 12
_MOST_PRODUCTS = 640_000  # 400 strata under one copula


def n_products(n_copulas: int, n_strata: int) -> int:
    """The cross-products of all strata's numerators and densities; 0 if too many to keep."""
    count = n_copulas * (2 * n_strata) ** 2
    return count if count <= _MOST_PRODUCTS else 0


def empty_products(cases: tuple[int, int], clusters: Clusters | None) -> Array | None:
    """For each copula, indexed both ways by (stratum, A or D). Clusters' own sums replace them."""
    if clusters is not None or not n_products(*cases):
        return None
    return np.zeros((cases[0], 2 * cases[1], 2 * cases[1]))


def tile_height(copulas: Sequence[StratumWindows], nuisances: ArmModels) -> int:
    """Rows at a time. Learners want long calls, and the kernels want to stay in cache."""
    strata, width = min(len(copulas[0].strata), _STRATA_IN_A_TILE), nuisances.layout.width
    if nuisances.outcome is not None:
        n_nodes = max(windows.n_nodes for windows in copulas)
        return max(2_000_000 // (strata * n_nodes * (width + 6)), 16)
    return min(_CELLS_IN_A_TILE // strata, max(100_000 // width, 200))


def in_tiles(copulas: Sequence[StratumWindows]) -> list[tuple[int, slice, StratumWindows]]:
    """Each copula's runs of strata, so that memory for a row does not grow with their number."""
    count = len(copulas[0].strata)
    edges = np.linspace(0, count, -(-count // _STRATA_IN_A_TILE) + 1).astype(int)
    return [
        (copula, slice(low, high), replace(windows, strata=windows.strata[low:high]))
        for copula, windows in enumerate(copulas)
        for low, high in pairwise(edges)
    ]


def row_terms(
    tile: Tile,
    windows: StratumWindows,
    nuisances: ArmModels,
    share: Array,
    outcome: tuple[Array, Array],
    span: slice = slice(None),
) -> tuple[Array, Array]:
    """Terms of shape (_ROW_TERMS, strata, rows of `span`), and totals (strata, TOTALS).

    They are multiplied by any sampling weights.
    """
    seen = tile.arm[span], tile.intermediate[span]
    window = windows(nuisances.beta @ tile.design[:, span], nuisances.sds, *seen)
    terms = engine.pool.empty((_ROW_TERMS, *window.shape[:2]), float)
    totals = np.zeros((len(window), TOTALS))
    fitted = share[span], outcome[0][span], np.ascontiguousarray(outcome[1][:, span])
    reach = NEARBY_BANDWIDTHS * windows.bandwidth
    weights = tile.rows.weights_or_ones[span]
    _terms(window, windows.strata, reach, *seen, weights, *fitted, terms, totals)
    return terms, totals


def block_sums(
    copulas: Sequence[StratumWindows],
    fits: Sequence[ArmModels],
    clusters: Clusters | None,
    block: Batch,
) -> tuple[Sums, ...]:
    """One block's sums for each fit. Those of a stratum are indexed (copula, stratum, ...)."""
    return tuple(_sums(copulas, nuisances, clusters, block) for nuisances in fits)


def _sums(
    copulas: Sequence[StratumWindows], nuisances: ArmModels, clusters: Clusters | None, block: Batch
) -> Sums:
    width, cases = nuisances.layout.width, (len(copulas), len(copulas[0].strata))
    size = 5 * width + 4
    sums: Sums = {
        "score": np.zeros(size),
        "score_products": np.zeros((size, size)),
        "logistic": np.zeros((width, width)),
        "shares": np.zeros((2, 100)),
        "extreme": np.zeros(1),
        "by_design": np.zeros((*cases, _ROW_TERMS, width)),
        "by_score": np.zeros((*cases, 2, size)),
        "totals": np.zeros((*cases, TOTALS)),
        "products": empty_products(cases, clusters),
    }
    if clusters is not None:
        sums["groups"] = GroupTerms.zeros(clusters, cases, size)
    pieces, height = in_tiles(copulas), tile_height(copulas, nuisances)
    # What no stratum affects is done on long runs: every NumPy call passes the GIL between threads.
    long_run = height if nuisances.outcome else max(height, 400_000 // size)
    kept = 0 if sums["products"] is None else cases[1]
    long_run = min(long_run, max(height, 250_000 // max(kept, 1)))
    for rows in block.tiles(long_run):
        both = engine.pool.empty((kept, 2, len(rows)), float)
        tile = nuisances.layout(rows)
        share, outcome = nuisances.treated_share(tile), nuisances.outcome_lines(tile, pieces[0][2])
        scores = rows.weighted(_scores(tile, nuisances, share, outcome[0]))
        groups = None if clusters is None else clusters.groups(rows)
        if groups is not None:
            sums["groups"].add_scores(groups, rows.weights_or_ones, scores)
        for name, counts in overlap_sums(tile, share).items():
            sums[name] += counts
        sums["logistic"] += weighted_gram(tile.design, rows.weighted(share * (1 - share)))
        sums["score"] += scores.sum(axis=1)
        sums["score_products"] += scores @ scores.T
        for position, (copula, strata, windows) in enumerate(pieces):
            if position and nuisances.outcome:
                outcome = nuisances.outcome_lines(tile, windows)
            for low in range(0, len(rows), height):
                span = slice(low, low + height)
                terms, totals = row_terms(tile, windows, nuisances, share, outcome, span)
                sums["totals"][copula, strata] += totals
                sums["by_design"][copula, strata] += _products(terms, tile.design[:, span])
                sums["by_score"][copula, strata] += _products(terms[:2], scores[:, span])
                if groups is not None:
                    by_arm = terms[D] + terms[A_BY_GAMMA], terms[D] - terms[A_BY_GAMMA + 1]
                    sums["groups"].add_terms(groups[span], copula, strata, [*terms[:2], *by_arm])
                if kept:
                    both[strata, :, span] = terms[:2].swapaxes(0, 1)
            if strata.stop == kept:
                flat = both.reshape(2 * kept, -1)
                sums["products"][copula] += flat @ flat.T
    return sums


@dataclass(frozen=True)
class Estimates:
    """Arrays indexed (copula, stratum), in standardised units, and the Newton step in theta.

    `covariance` is of each copula's effects, unless they are too many. The correction for few
    clusters multiplies `se` by `widening`.
    """

    effect: Array
    se: Array
    density: Array
    totals: Array
    step: Array
    covariance: Array | None = None
    widening: Array | float = 1.0
    degrees_of_freedom: float = np.inf

    def by_arm(self, term: int) -> Array:
        return self.totals[..., term : term + 2]


def estimate(sums: Sums, nuisances: ArmModels, grams: Array) -> Estimates:
    """Correct the ratio by one Newton step in theta, and take the sandwich variance."""
    by_design, totals = sums["by_design"], sums["totals"]
    cases = totals.shape[:2]

    def jacobian(alpha: Array, by_nu: int, by_sd: int, gamma: Array) -> Array:
        parts = [alpha, by_design[:, :, by_nu : by_nu + 2], totals[..., by_sd : by_sd + 2], gamma]
        return np.concatenate([part.reshape(*cases, -1) for part in parts], axis=-1)

    alpha = by_design[:, :, A_BY_ALPHA]
    slopes = totals[..., A_BY_SLOPE : A_BY_SLOPE + 2, None]
    gamma = np.concatenate([by_design[:, :, A_BY_GAMMA : A_BY_GAMMA + 2], slopes], axis=-1)
    of_numerator = jacobian(alpha, A_BY_NU, A_BY_SD, gamma)
    of_density = jacobian(np.zeros_like(alpha), D_BY_NU, D_BY_SD, np.zeros_like(gamma))

    inverse = nuisances.inverse_information(grams, sums["logistic"])
    jacobians = np.stack([of_numerator, of_density], axis=2)
    return corrected_ratio(by_design[:, :, : D + 1, 0], jacobians, inverse, sums)


def corrected_ratio(plain: Array, jacobians: Array, inverse: Array, sums: Sums) -> Estimates:
    """The summed numerators and densities are indexed (copula, stratum, A or D), as their
    `jacobians` are. `inverse` is H^-1.
    """
    step, totals = inverse @ sums["score"], sums["totals"]
    corrected, density = plain + jacobians @ step, plain[..., D]
    with np.errstate(all="ignore"):  # a stratum far from the data has no density
        effect = corrected[..., A] / corrected[..., D]
        loading = (jacobians[:, :, A] - effect[..., None] * jacobians[:, :, D]) @ inverse
        if (groups := sums.get("groups")) is not None:
            return _clustered(Estimates(effect, effect, density, totals, step), groups, loading)
        crossed = sums["by_score"][:, :, A] - effect[..., None] * sums["by_score"][:, :, D]
        variance = totals[..., AA] - 2 * effect * totals[..., AD] + effect**2 * totals[..., DD]
        variance += (loading * (2 * crossed + loading @ sums["score_products"])).sum(axis=-1)
        se = standard_errors(variance) / density
        if sums["products"] is None:
            return Estimates(effect, se, density, totals, step)
        count, factors = effect.shape[1], np.stack([np.ones_like(effect), -effect], axis=-1)
        products = sums["products"].reshape(-1, count, 2, count, 2)
        between = np.einsum("csa,csatb,ctb->cst", factors, products, factors)
        mixed = loading @ crossed.mT
        between += mixed + mixed.mT + loading @ sums["score_products"] @ loading.mT
        covariance = between / density[..., None] / density[:, None]
    return Estimates(effect, se, density, totals, step, covariance)


def _clustered(found: Estimates, groups: GroupTerms, loading: Array) -> Estimates:
    influences, widening = groups.influences(found.effect, loading)
    # Rows of one cluster count as fewer effective rows, which the checks of balance go by.
    totals, squares = found.totals.copy(), slice(SQUARED_WEIGHTS, SQUARED_WEIGHTS + 2)
    totals[..., squares] = np.fmax(totals[..., squares], groups.imbalance)
    return replace(
        found,
        se=np.linalg.norm(influences, axis=-1),
        totals=totals,
        covariance=influences @ influences.mT if n_products(*found.effect.shape) else None,
        widening=widening,
        degrees_of_freedom=groups.n_groups - 1,
    )


def _products(terms: Array, columns: Array) -> Array:
    flat = terms.reshape(-1, terms.shape[-1]) @ columns.T
    return flat.reshape(*terms.shape[:2], -1).swapaxes(0, 1)


def _scores(tile: Tile, nuisances: ArmModels, share: Array, residual: Array) -> Array:
    width = len(tile.design)
    in_arm = np.stack([1.0 - tile.arm, tile.arm])
    misses, errors = (tile.intermediate - nuisances.beta @ tile.design) * in_arm, residual * in_arm
    scores = engine.pool.empty((5 * width + 4, len(share)), float)
    alpha, beta, spread, gamma = np.split(scores, [width, 3 * width, 3 * width + 2])
    gamma = gamma.reshape(2, width + 1, -1)
    np.multiply(tile.design, tile.arm - share, out=alpha)
    np.multiply(tile.design, misses[:, None], out=beta.reshape(2, width, -1))
    np.subtract((misses / nuisances.sds[:, None]) ** 2, in_arm, out=spread)
    np.multiply(tile.design, errors[:, None], out=gamma[:, :-1])
    np.multiply(tile.intermediate, errors, out=gamma[:, -1])
    return scores


def overlap_sums(tile: Tile, share: Array) -> Sums:
    """Each arm's rows in 100 bins of the propensity, and the rows with an extreme one."""
    bins = 100 * tile.arm + np.minimum(100 * share, 99).astype(np.intp)
    extreme = np.count_nonzero((share <= LEARNED_CLIP) | (share >= 1 - LEARNED_CLIP))
    return {"shares": np.bincount(bins, minlength=200).reshape(2, 100), "extreme": np.r_[extreme]}


@engine.kernel(fastmath={"contract"})
def _terms(
    window: Array,
    strata: Array,
    reach: float,
    arm: Array,
    observed: Array,
    sampling_weights: Array,
    share: Array,
    residual: Array,
    lines: Array,
    terms: Array,
    totals: Array,
) -> None:
    signed_inverse = 1 / (share + (arm - 1))  # 1 / pi, or -1 / (1 - pi)
    for stratum in range(len(window)):
        line, total = lines[min(stratum, len(lines) - 1)], totals[stratum]
        for row in range(len(arm)):
            at, own = window[stratum, row], arm[row]
            density = at[DENSITY] * sampling_weights[row]
            weight = at[WEIGHT] * signed_inverse[row] * sampling_weights[row]
            centre0, centre1 = at[CENTRE], at[CENTRE + 1]
            slope0, slope1 = line[row, 0, 1], line[row, 1, 1]
            modelled = density * (
                line[row, 1, 0] + slope1 * centre1 - line[row, 0, 0] - slope0 * centre0
            )
            correction = weight * residual[row]
            numerator = modelled + correction
            terms[A, stratum, row], terms[D, stratum, row] = numerator, density
            for scalar in range(4):
                moved = slope1 * at[D_CENTRE + 4 + scalar] - slope0 * at[D_CENTRE + scalar]
                growth = at[D_DENSITY + scalar]
                change = modelled * growth + density * moved + correction * at[D_WEIGHT + scalar]
                if scalar < 2:
                    terms[A_BY_NU + scalar, stratum, row] = change
                    terms[D_BY_NU + scalar, stratum, row] = density * growth
                else:
                    total[A_BY_SD + scalar - 2] += change
                    total[D_BY_SD + scalar - 2] += density * growth
            terms[A_BY_ALPHA, stratum, row] = correction * (share[row] - own)
            terms[A_BY_GAMMA, stratum, row] = -density - weight * (1 - own)
            terms[A_BY_GAMMA + 1, stratum, row] = density - weight * own
            total[A_BY_SLOPE] -= density * centre0 + weight * (1 - own) * observed[row]
            total[A_BY_SLOPE + 1] += density * centre1 - weight * own * observed[row]
            total[AA] += numerator * numerator
            total[AD] += numerator * density
            total[DD] += density * density
            total[CENTRES] += density * centre0
            total[CENTRES + 1] += density * centre1
            total[WEIGHTS + own] += abs(weight)
            total[SQUARED_WEIGHTS + own] += weight * weight
            total[NEARBY + own] += abs(observed[row] - strata[stratum, own]) <= reach

"""The Poisson bootstrap: a replicate weights each row or cluster, and refits built-in models."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import pdtr

from streamsvd.engine import Array

from ..data.features import pseudo_inverse, weighted_gram
from ..data.rows import BOOTSTRAP_STREAM, Batch
from ..data.study import Study
from .nuisances import ArmModels
from .sums import in_tiles, row_terms, tile_height
from .windows import StratumWindows

_POISSON_CDF = pdtr(np.arange(18), 1)


def bootstrap_errors(
    study: Study, copulas: Sequence[StratumWindows], fitted: ArmModels, count: int
) -> Array:
    """Standard errors indexed (copula, stratum), in two passes. Learners are not refitted."""
    grams, information, scores = study.total("reweight", partial(_weighted_sums, fitted, count))
    steps = (pseudo_inverse(information) @ scores[..., None])[..., 0]
    replicates = [
        replace(fitted.refitted(gram), alpha=fitted.alpha + step)
        for gram, step in zip(grams, steps, strict=True)
    ]
    visit = partial(_weighted_terms, copulas, fitted, replicates)
    numerators, densities = study.total("bootstrap", visit)
    with np.errstate(all="ignore"):
        return np.asarray(np.std(numerators / densities, axis=0, ddof=1))


def poisson_weights(rows: Batch, fitted: ArmModels, replicate: int) -> Array:
    draws = rows.cluster_uniforms(fitted.folds.seed + BOOTSTRAP_STREAM + replicate)
    return np.searchsorted(_POISSON_CDF, draws).astype(float)


def _weighted_sums(fitted: ArmModels, count: int, block: Batch) -> tuple[Array, Array, Array]:
    width = fitted.layout.width
    grams = np.zeros((count, 2, width + 2, width + 2))
    information, scores = np.zeros((count, width, width)), np.zeros((count, width))
    for rows in block.tiles(max(100_000 // width, 200)):
        tile = fitted.layout(rows)
        variables = np.vstack([tile.design, tile.intermediate, tile.outcome])
        share = fitted.treated_share(tile)
        for replicate in range(count):
            weights = rows.weighted(poisson_weights(rows, fitted, replicate))
            for arm in range(2):
                grams[replicate, arm] += weighted_gram(variables, weights * (tile.arm == arm))
            information[replicate] += weighted_gram(tile.design, weights * share * (1 - share))
            scores[replicate] += tile.design @ (weights * (tile.arm - share))
    return grams, information, scores


def _weighted_terms(
    copulas: Sequence[StratumWindows],
    fitted: ArmModels,
    replicates: Sequence[ArmModels],
    block: Batch,
) -> Array:
    sums = np.zeros((2, len(replicates), len(copulas), len(copulas[0].strata)))
    for rows in block.tiles(tile_height(copulas, fitted)):
        tile = fitted.layout(rows)
        share = fitted.treated_share(tile)
        for copula, strata, windows in in_tiles(copulas):
            outcome = fitted.outcome_lines(tile, windows)
            for index, replicate in enumerate(replicates):
                if fitted.propensity is None:
                    share = replicate.treated_share(tile)
                if fitted.outcome is None:
                    outcome = replicate.outcome_lines(tile, windows)
                terms, _ = row_terms(tile, windows, replicate, share, outcome)
                sums[:, index, copula, strata] += terms[:2] @ poisson_weights(rows, fitted, index)
    return sums

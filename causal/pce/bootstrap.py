"""The Poisson bootstrap: each replicate weights every row and refits the built-in models."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streamsvd.kernels.spans import Array
from streamsvd.operators.table.table import Table

from ..data.features import pseudo_inverse
from ..data.rows import BOOTSTRAP_STREAM, Block, Columns, Rows
from .nuisances import Nuisances
from .sums import in_tiles, row_terms, tile_height
from .windows import Windows

_POISSON_CDF = np.cumsum([math.exp(-1) / math.factorial(count) for count in range(18)])


def bootstrap_errors(
    table: Table, columns: Columns, copulas: Sequence[Windows], fitted: Nuisances, count: int
) -> Array:
    """Standard errors indexed (copula, stratum), in two passes. Learners are not refitted."""
    reading: dict[str, Any] = {"columns": columns.names, "row_bytes": columns.row_bytes}
    grams, information, scores = table.fold_rows(
        "reweight", partial(_weighted_statistics, columns, fitted, count), **reading
    )
    steps = (pseudo_inverse(information) @ scores[..., None])[..., 0]
    replicates = [
        replace(fitted.refitted(gram), alpha=fitted.alpha + step)
        for gram, step in zip(grams, steps, strict=True)
    ]
    numerators, densities = table.fold_rows(
        "bootstrap", partial(_weighted_terms, columns, copulas, fitted, replicates), **reading
    )
    with np.errstate(all="ignore"):
        return np.asarray(np.std(numerators / densities, axis=0, ddof=1))


def _weights(rows: Rows, fitted: Nuisances, replicate: int) -> Array:
    draws = rows.uniforms(fitted.folds.seed + BOOTSTRAP_STREAM + replicate)
    return np.searchsorted(_POISSON_CDF, draws).astype(float)


def _weighted_statistics(
    columns: Columns, fitted: Nuisances, count: int, block: Block, start: int
) -> tuple[Array, Array, Array]:
    width = fitted.layout.width
    grams = np.zeros((count, 2, width + 2, width + 2))
    information, scores = np.zeros((count, width, width)), np.zeros((count, width))
    for rows in columns.complete_rows(block, start).tiles(max(100_000 // width, 200)):
        tile = fitted.layout(rows)
        variables, share = tile.variables, fitted.treated_share(tile)
        for replicate in range(count):
            weights = _weights(rows, fitted, replicate)
            for arm in range(2):
                grams[replicate, arm] += (variables * (weights * (tile.arm == arm))) @ variables.T
            information[replicate] += (
                tile.design * (weights * share * (1 - share))
            ) @ tile.design.T
            scores[replicate] += tile.design @ (weights * (tile.arm - share))
    return grams, information, scores


def _weighted_terms(
    columns: Columns,
    copulas: Sequence[Windows],
    fitted: Nuisances,
    replicates: Sequence[Nuisances],
    block: Block,
    start: int,
) -> Array:
    sums = np.zeros((2, len(replicates), len(copulas), len(copulas[0].strata)))
    height = min(tile_height(windows, fitted) for windows in copulas)
    for rows in columns.complete_rows(block, start).tiles(height):
        tile = fitted.layout(rows)
        share = fitted.treated_share(tile)
        for copula, whole in enumerate(copulas):
            for strata, windows in in_tiles(whole):
                outcome = fitted.outcome_lines(tile, windows)
                for index, replicate in enumerate(replicates):
                    if fitted.propensity is None:
                        share = replicate.treated_share(tile)
                    if fitted.outcome is None:
                        outcome = replicate.outcome_lines(tile, windows)
                    terms, _ = row_terms(tile, windows, replicate, share, outcome)
                    sums[:, index, copula, strata] += terms[:2] @ _weights(rows, fitted, index)
    return sums

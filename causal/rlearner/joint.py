"""Several effects at once: their covariance, and the level that makes their intervals a band."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from streamsvd import engine
from streamsvd.engine import Array

from ..data.rows import Batch, Block, Key
from ..reporting import standard_errors
from ..simultaneous import largest_errors
from .queries import DENSE_ROWS, Query, Question, open_query
from .surface import Effects


@engine.job("covariance")
def covariance_of_rows(effects: Effects, question: Question) -> pd.DataFrame:
    """In the order, and with the index, of `row_effects`."""
    table, query = open_query(effects, question)
    count = table.shape[0] * query.n_doses
    size = sum(surface.basis.size for surface in effects.surfaces.values())
    engine.current_plan().require_locally(
        24 * count * (count + size), f"The covariance of {count:,} effects (ask about fewer)"
    )
    pieces = table.fold_rows(
        "covariance", lambda block, start: [*_weights(query, block, start)], query.columns
    )
    weights = {key: np.zeros((count, fit.basis.size)) for key, fit in effects.surfaces.items()}
    known = np.zeros(count, bool)
    for key, positions, part in pieces:
        weights[key][positions], known[positions] = part, True
    covariance = effects.covariance_of(weights)
    covariance[~known] = covariance[:, ~known] = np.nan
    keeps_index = isinstance(question.x, pd.DataFrame) and question.listed_doses is None
    index = question.x.index if keeps_index else None
    return pd.DataFrame(covariance, index=index, columns=index)


@engine.job("band")
@engine.stage("Finding the uniform band")
def level_of_band(effects: Effects, question: Question, level: float) -> float:
    """The level for each interval at which all those asked about cover together. One pass."""
    table, query = open_query(effects, question)
    draws = query.effects.simulated_errors(table.shape[0] * query.n_doses)

    def visit(block: Block, start: int) -> tuple[Array, int]:
        found = np.zeros(next(iter(draws.values())).shape[1]), 0
        for key, _, weights in _weights(query, block, start):
            se = standard_errors(query.effects.variances_of({key: weights}))
            found = combine(found, (largest_errors(weights, draws[key], se), (se > 0).sum()))
        return found

    def combine(first: Any, second: Any) -> tuple[Array, int]:
        return np.maximum(first[0], second[0]), first[1] + second[1]

    largest, count = table.fold_rows("band", visit, query.columns, combine, row_bytes=200)
    return effects.level_in_band(largest, count, level)


def _weights(query: Query, block: Block, start: int) -> Iterator[tuple[Key, Array, Array]]:
    """Runs of estimates: the stratum, their places in the result, and their weights."""
    count = query.n_doses
    for key, surface, tile in query.effects.split(Batch.of(block, start)):
        for low in range(0, len(tile) * count, DENSE_ROWS):
            row, dose = np.divmod(np.arange(low, min(low + DENSE_ROWS, len(tile) * count)), count)
            rows = tile.take(row)
            inside, weights = surface.weights(rows, query.doses(rows, dose), query.measure)
            yield key, (rows.index * count + dose)[inside], weights

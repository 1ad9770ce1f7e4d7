"""Adding rows to a fitted model, given its columns, without a refit."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from streamsvd import engine
from streamsvd.engine import Array, Ids, InputError, MemoryArray, Pattern

from ..lowrank.observed import Observed
from ..lowrank.sides import Counts
from .model import Model
from .posterior import Posterior, Prior, regress, starting
from .units import standardised
from .variational import as_side

# A new row's factors and its noise ratio depend on each other, so they are found in turns.
_ROUNDS = 4


def fold_in(
    model: Model, prior: Prior, seen: Pattern, names: Array, entries: sp.coo_array
) -> tuple[Model, Pattern]:
    """`model` and `seen` with more rows, which have these `names` and `entries`."""
    if (known := engine.find_ids(model.rows.ids, names) >= 0).any():
        raise InputError(
            f"Row {names[known].tolist()[0]!r} is already in the model. fold_in adds new rows; "
            "give it another id, or fit again."
        )
    matrix = entries.tocsr()
    if matrix.nnz < entries.nnz:
        raise InputError("A row has two values for one column. Keep one of them.")
    added = as_side(_posterior(model, prior, matrix), Ids.plain(names), axis=0)
    pattern = Pattern.of(engine.as_operator(matrix), matrix.nnz)
    return replace(model, rows=model.rows.above(added)), seen.above(pattern)


def _posterior(model: Model, prior: Prior, matrix: Any) -> Posterior:
    assert model.noise is not None
    used = np.unique(matrix.indices)
    A = engine.as_operator(matrix[:, used].astype(np.float64))
    if model.standardised:
        A = standardised(A, MemoryArray(model.columns.take("units", used)))
    data = Observed(A, model.shift, model.scale)
    entries = np.diff(matrix.indptr).astype(np.float64)
    counts = Counts(MemoryArray(entries), len(entries), entries.min(), entries.max())
    blank = starting(counts, counts.panel, np.diag(prior.covariance), model.noise)
    means, covariances, ratios = (
        MemoryArray(model.columns.take(name, used)) for name in ("means", "covariances", "noise")
    )
    columns = replace(blank, means=means, covariances=covariances, ratios=ratios)
    rows = replace(blank, prior=prior)
    for _ in range(_ROUNDS):
        fitted = regress(data, rows, columns)
        noise_ratios = engine.map_rows("noise", partial(prior.ratios, model.noise), fitted[2])
        rows = replace(rows, means=fitted[0], covariances=fitted[1], ratios=noise_ratios)
    return rows

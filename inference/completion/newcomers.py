"""Adding rows to a fitted model, given its columns, without a refit."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from streamsvd import engine
from streamsvd.engine import Array, Ids, InputError, MemoryArray, Pattern

from ..lowrank.observed import Observed
from .model import Model, Side
from .posterior import Posterior, Prior, regress, starting
from .survey import Counts
from .variational import as_side

_ROUNDS = 4


def fold_in(
    model: Model, prior: Prior, seen: Pattern, row_ids: Array, col_ids: Array, values: Array
) -> tuple[Model, Pattern]:
    """`model` and `seen` with more rows. Entries in columns that it lacks are of no use."""
    import pandas as pd

    rows, names = pd.factorize(row_ids)
    if (rows < 0).any():
        raise InputError(f"row_ids[{np.argmin(rows)}] is missing.")
    if (known := engine.find_ids(model.rows.ids, names) >= 0).any():
        raise InputError(
            f"Row {names[known].tolist()[0]!r} is already in the model. fold_in adds new rows; "
            "give it another id, or fit again."
        )
    columns = engine.find_ids(model.columns.ids, col_ids)
    usable = (columns >= 0) & ~np.isnan(values)
    if not usable.any():
        raise InputError("None of the values is in a column that the model knows.")
    shape = len(names), model.columns.ids.shape[0]
    matrix = sp.csr_array((values[usable], (rows[usable], columns[usable])), shape)
    if matrix.nnz < usable.sum():
        raise InputError("A row has two values for one column. Keep one of them.")
    added = as_side(_posterior(model, prior, matrix), Ids.plain(names), axis=0)
    panels = {
        name: engine.stack(panel, added.panels[name]) for name, panel in model.rows.panels.items()
    }
    side = Side(engine.stack(model.rows.ids, added.ids), panels, model.rows.unseen)
    return replace(model, rows=side), seen.above(Pattern.of(engine.as_operator(matrix), matrix.nnz))


def _posterior(model: Model, prior: Prior, matrix: Any) -> Posterior:
    assert model.noise is not None
    used = np.unique(matrix.indices)
    data = Observed(
        engine.as_operator(matrix[:, used].astype(np.float64)), model.shift, model.scale
    )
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

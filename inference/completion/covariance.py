"""A narrow table's full covariance matrix, as a model with one exact factor for each column."""

from dataclasses import replace

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, MemoryArray, Operator

from ..pca.conditional import FullCovariance
from ..pca.features import describe
from ..pca.narrow import estimate_by_em
from ..pca.overlap import find_overlap
from .posterior import Prior, regress, starting
from .survey import Survey
from .variational import State

# For EM. A gap's own uncertainty is far larger than changes of this size.
_TOLERANCE = 1e-3
# The variance of the noise and of a row's offset, neither of which this model needs.
_NEGLIGIBLE = 1e-8
# A row costs the cube of the number of columns. Up to 16 of them, the factor model's costs as much.
_MOST_WORK, ALWAYS_AFFORDABLE = 5e9, 16


def is_affordable(facts: Survey) -> bool:
    n_rows, n_cols = facts.rows.panel.shape[0], facts.columns.panel.shape[0]
    return n_cols <= ALWAYS_AFFORDABLE or n_rows * n_cols**3 <= _MOST_WORK


def fit_covariance(data: Operator, facts: Survey) -> State:
    """Estimate it for standardised `data` by EM, and find each row's gaps given its entries."""
    size = data.shape[1]
    estimate = estimate_by_em(data, describe(data, absent_is_missing=True), _TOLERANCE)
    found = estimate.gap_model
    assert isinstance(found, FullCovariance)
    used, scales = found.used, found.scaling.scales[found.used]
    variances = np.append(np.ones(size), _NEGLIGIBLE)
    trend, covariance = np.zeros((2, size + 1)), np.diag(variances)
    trend[0, used] = found.scaling.means[used] + scales * found.normal.mean
    covariance[np.ix_(used, used)] = found.normal.covariance * np.outer(scales, scales)

    columns = starting(facts.columns, MemoryArray(np.eye(size, size + 1)), variances, _NEGLIGIBLE)
    rows = starting(facts.rows, facts.rows.panel, variances, _NEGLIGIBLE)
    rows = replace(rows, prior=Prior(trend, covariance, rows.prior.span))
    means, covariances, *_ = regress(data, rows, columns)
    rows = replace(rows, means=means, covariances=covariances)
    return State(rows, columns, sweeps=1, converged=estimate.converged)


def columns_apart(data: Operator) -> tuple[Array, bool]:
    """Pairs of ids of columns that no row holds together, and whether no chain links some."""
    features = describe(data, absent_is_missing=True)
    overlap, seen = find_overlap(data, features), features.moments.counts > 0
    pairs = engine.take_rows(data.col_labels, overlap.unobserved_pairs(seen).ravel())
    return pairs.reshape(-1, 2), len(np.unique(overlap.groups[seen])) > 1

"""Covariances that rest on few edges, steadied by those of all nodes.

A row's noise is counted in *surprises*: entries as far from their means as those that make up most
of the variance. In a sparse graph each edge is one; in a dense block, only each missing edge is.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Block, Entries, Fold, Operator, Output, Panel

from ...lowrank.moments import pack, trace_weights, unpack
from ..graph import Graph
from .positions import Embedding, embedded_matrix, scale_columns

# The covariance of all nodes weighs as much as this many surprises in each direction.
_PRIOR_SURPRISES = 5


def pooled(packed: Panel, found: Embedding, graph: Graph, side: int, widening: float = 1) -> Panel:
    """Each row's covariance, mixed with the usual one for a row with as many surprises.

    A node's own estimate reaches only along the edges that it has, and so misses those that it
    might have had. `widening` makes up for an own estimate's being drawn at random.
    """
    from scipy.special import chdtri

    matrix = embedded_matrix(graph, found.options)
    A, others = matrix.T if side else matrix, found.vectors(-1 - side)
    surprises = _surprises(A, found.vectors(side), found.solve.values, others)
    prior = _PRIOR_SURPRISES * _rarity(A, others)
    total, squares = engine.reduce_rows("totals", lambda rows: (rows.sum(), rows @ rows), surprises)
    if total == 0:
        return packed
    mean = total / packed.shape[0]
    # Counts vary by their mean through chance alone, so this share of their variance is no sign.
    chance = mean / max(squares / packed.shape[0] - mean**2, mean)
    usual = column_totals(packed) / total
    k = found.solve.k
    to_surprises = pack(_inverse(unpack(usual[None])[0])) * trace_weights(k) / k
    # With any less, a point that rests on one edge would exclude its place without that edge.
    least_trust = 1 / chdtri(k, 0.05)
    if found.options.method == "regularized":
        least_trust *= 2  # a Laplacian shrinks a hub's entries, and so hides how many it has

    def mix(own: Array, counts: Array, out: Array) -> None:
        evidence = np.maximum(counts, own @ to_surprises)
        trust = np.maximum(evidence / (evidence + prior), least_trust)
        expected = counts + chance * (mean - counts)
        weights = trust * (1 + trust * (widening - 1))
        out[...] = own * weights[:, None] + np.outer((1 - trust) * expected, usual)

    output = Output(packed.shape[1], packed.dtype)
    work_bytes = 24 * len(usual)
    return engine.sweep("pool", mix, [packed, surprises], [output], work_bytes=work_bytes).panels[0]


def column_totals(panel: Panel) -> Array:
    return np.asarray(engine.reduce_rows("totals", partial(np.sum, axis=0, dtype=float), panel))


def _surprises(A: Operator, own: Panel, values: Array, others: Panel) -> Panel:
    """Each row's sum of squared residuals from the fit, over one surprise's square. One pass."""
    unit = float(abs(values[0]))  # keeps fourth powers in range

    def visit(entries: Entries, block: Block) -> Array:
        left, right = block.row_data["fit"], block.column_data["others"]
        return _add_residuals(*entries, unit, left, right, block.sums)

    def finish(sums: Array, data: Mapping[str, Array], out: Array) -> None:
        # As `others` are orthonormal, a row of the fitted matrix is as long as one of `fit`.
        out[...] = np.maximum(sums[:, 0] + np.square(data["fit"], dtype=float).sum(1), 0)

    held = {"fit": scale_columns(own, values / unit)}, {"others": others}
    fold = Fold("residuals", visit, Output(1, float), *held, finish, [Output(None, float)])
    (variances,), (squares, fourths, fit_squares, fit_fourths) = A.fold(fold)
    total = float(column_totals(variances))
    # An absent entry's residual is its fitted value, taken to be as large as those of edges are.
    fourths += max(total - squares, 0) * fit_fourths / fit_squares
    return engine.lazy(partial(np.multiply, total / fourths if fourths else 0.0), variances)


def _rarity(A: Operator, others: Panel) -> float:
    """One edge in this many bears on a given direction: `k` for equal blocks, more with hubs.

    It is the kurtosis of the points that edges lead to.
    """
    points, weights = engine.cast(others, float), A.T.row_sums(2)

    def scatter(rows: Array, weights: Array) -> tuple[float, Array]:
        return weights.sum(), (rows.T * weights) @ rows

    def fourth_moment(rows: Array, weights: Array) -> float:
        return float(weights @ np.einsum("ij,ij->i", rows @ whitening, rows) ** 2)

    total, moments = engine.reduce_rows("rarity", scatter, points, weights)
    whitening = _inverse(moments / total)
    fourth = engine.reduce_rows("rarity", fourth_moment, points, weights)
    return float(fourth / total / points.shape[1])


def _inverse(matrix: Array) -> Array:
    """Directions in which nothing varies but by rounding are left out."""
    return np.asarray(np.linalg.pinv(matrix, 1e-7, hermitian=True))


@engine.kernel
def _add_residuals(
    rows: Array, columns: Array, values: Array, unit: float, L: Array, R: Array, sums: Array
) -> Array:
    """Add each edge's squared residual from ``L R'``, less its squared fit, both in `unit`s.

    Returns the totals of the residuals' second and fourth powers, and then of the fits'.
    """
    totals = np.zeros(4)
    for entry in range(len(rows)):
        if values[entry] != 0:
            row, column, fit = rows[entry], columns[entry], 0.0
            for factor in range(L.shape[1]):
                fit += L[row, factor] * R[column, factor]
            residual, fitted = (values[entry] / unit - fit) ** 2, fit**2
            sums[row, 0] += residual - fitted
            totals[0] += residual
            totals[1] += residual**2
            totals[2] += fitted
            totals[3] += fitted**2
    return totals

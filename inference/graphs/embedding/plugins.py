"""Covariances by the thesis's Theorem 4, which assumes that only noise follows the last value."""

import numpy as np

from streamsvd import engine
from streamsvd.engine import (
    Array,
    ConvergenceWarning,
    EighResult,
    InputError,
    Operator,
    Output,
    Panel,
    SVDResult,
)

from ...lowrank.moments import (
    cached_slices,
    outer_rows,
    residual_moments,
    squared_fit_weights,
)
from ..graph import Graph
from .pooling import column_totals, pooled
from .positions import Embedding, covariances_times, scale_columns

# The solver's error, as a share of the statistical one, beyond which coverage falls by a point.
_TOLERABLE_SHARE = 0.25
# A vector's standard error is 0.5 when its value is at the noise edge.
_NEAR_THE_NOISE = 0.4


def plug_in(found: Embedding, graph: Graph, side: int, plugin: str) -> Panel:
    """Packed covariances of one side, by the plug-in ``"pooled"``, ``"general"`` or ``"graph"``."""
    values, (rows, columns) = found.solve.values.astype(float), np.tril_indices(found.solve.k)
    A = graph.A.T if side else graph.A
    own = found.vectors(side)
    others = own if len(found.points) == 1 else found.vectors(0 if side else -1)
    if not 1e-8 < abs(values[0]) < 1e8:  # squares could leave float32's range
        own, others = engine.cast(own, float), engine.cast(others, float)
    fit = scale_columns(own, values)
    if plugin == "graph":
        _require_binary(graph)
        moments = _bernoulli_moments(A, fit, others)
    else:
        moments = residual_moments(A, fit, others, others)
    totals = column_totals(moments)
    _check_assumptions(found.solve, np.sqrt(np.abs(totals[rows == columns])) / np.abs(values))
    if plugin == "pooled":
        moments = pooled(moments, found, graph, side)
    factors, rotation = found.scales / values, found.rotation
    packed = scale_columns(moments, factors[rows] * factors[columns])
    return packed if rotation is None else covariances_times(packed, rotation)


def _require_binary(graph: Graph) -> None:
    others = graph.A.edit(lambda values: (values != 0) & (values != 1))
    if graph.A.weighted and column_totals(others.row_sums()):
        raise InputError("plugin='graph' is for entries of 0 and 1. Use plugin='general'.")


def _bernoulli_moments(A: Operator, fit: Panel, others: Panel) -> Panel:
    """Sums of ``p (1 - p) u u'``. The fitted p cannot be clipped, so some may be indefinite."""
    dtype = fit.dtype

    def third_moments(block: Array) -> Array:
        parts = (block[part].astype(float) for part in cached_slices(len(block)))
        return np.asarray(sum(part.T @ outer_rows(part) for part in parts))

    def on_block(block: Array, out: Array, indefinite: Array) -> int:
        for part in cached_slices(len(block)):
            out[part] = block[part] @ linear - outer_rows(block[part]) @ quadratic
            _flag_indefinite(out[part], block.shape[1], indefinite[part])
        return int(indefinite.sum())

    linear = engine.reduce_rows("moments", third_moments, others).astype(dtype)
    quadratic = squared_fit_weights(others, others).astype(dtype)
    outputs = [Output(linear.shape[1], dtype), Output(None, bool)]
    (moments, indefinite), count = engine.sweep("moments", on_block, [fit], outputs)
    if not count:
        return moments
    engine.warn(
        f"For {count:,} node(s) the fitted edge probabilities leave [0, 1] so far that the graph "
        "plug-in is no covariance. They are given the general plug-in.",
    )
    general = residual_moments(A, fit, others, others)
    return engine.lazy(
        lambda bad, *both: np.where(bad[:, None], *both), indefinite, general, moments
    )


def _check_assumptions(solve: SVDResult | EighResult, errors: Array) -> None:
    """`errors` is the statistical error of each unit vector."""
    if errors.max() > _NEAR_THE_NOISE:
        weak = int(np.argmax(errors > _NEAR_THE_NOISE))
        engine.warn(
            f"Eigenvalue {weak + 1} is too near the noise for the normal limit, so ellipses will "
            "cover less than they state. Lower `n_components`, or use plugin='refits'.",
        )
    elif solve.residuals is not None:
        gaps = np.abs(solve.values) - abs(solve.next_value or 0)
        if (solve.residuals > gaps * np.maximum(_TOLERABLE_SHARE * errors, 1e-4)).any():
            engine.warn(
                "The solver's error is not small beside the statistical error, so ellipses will "
                "cover less than they state. Lower `tol`, or raise `power` (see `advise_power`).",
                ConvergenceWarning,
            )


@engine.kernel
def _flag_indefinite(packed: Array, k: int, out: Array) -> None:
    """By elimination, for all rows at once so that the loops vectorise."""
    work = np.ascontiguousarray(packed.T)
    out[:] = False
    for pivot in range(k):
        diagonal = work[pivot * (pivot + 3) // 2]
        for row in range(len(out)):
            out[row] |= diagonal[row] < 0
        for first in range(pivot + 1, k):
            at = first * (first + 1) // 2
            ratio = work[at + pivot] / diagonal
            for second in range(pivot + 1, first + 1):
                target, source = work[at + second], work[second * (second + 1) // 2 + pivot]
                for row in range(len(out)):
                    target[row] -= ratio[row] * source[row]

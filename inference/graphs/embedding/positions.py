"""Embedding a graph's nodes, and the covariance of each one's position (thesis, Theorem 4)."""

from dataclasses import dataclass
from functools import partial
from typing import Any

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

from ...lowrank.moments import cached_slices, outer_rows, residual_moments, squared_fit_weights
from ..graph import Graph, two_sided_laplacian

METHODS = ("adjacency", "regularized")
PLUGINS = ("general", "graph")
# The solver's error, as a share of the statistical one, beyond which coverage falls by a point.
_TOLERABLE_SHARE = 0.25
# A vector's standard error is 0.5 when its value is at the noise edge.
_NEAR_THE_NOISE = 0.4


@dataclass
class Embedding:
    """A solve, of which side 0 is the rows (senders) and side -1 the columns (receivers)."""

    graph: Graph
    solve: SVDResult | EighResult
    scales: Array
    method: str

    def points(self, side: int) -> Panel:
        return _scale_columns(self.solve.panels[side], self.scales)

    def covariances(self, side: int, plugin: str) -> Panel:
        """Packed covariances of `points`. One pass for the general plug-in, none for the other."""
        require_ellipses(self.method, plugin)
        values, (rows, columns) = self.solve.values.astype(float), np.tril_indices(self.solve.k)
        if abs(values[-1]) <= 100 * np.finfo(self.graph.A.dtype).eps * abs(values[0]):
            raise InputError(
                f"The matrix has rank below {len(values)}, so the last dimension is arbitrary and "
                "has no covariance. Lower n_components."
            )
        A = self.graph.A.T if side else self.graph.A
        own, others = self.solve.panels[side], self.solve.panels[0 if side else -1]
        if not 1e-8 < abs(values[0]) < 1e8:  # squares could leave float32's range
            own, others = (
                engine.lazy(np.asarray, p, out=Output(len(values), float)) for p in (own, others)
            )
        fit = _scale_columns(own, values)
        with engine.job("covariance"):
            if plugin == "graph":
                _require_binary(self.graph)
                moments = _bernoulli_moments(A, fit, others)
            else:
                moments = residual_moments(A, fit, others, others)
            totals = engine.reduce_rows(
                "covariance", lambda block: block.sum(0, dtype=float), moments
            )
        _check_assumptions(self.solve, np.sqrt(np.abs(totals[rows == columns])) / np.abs(values))
        factors = self.scales / values
        return _scale_columns(moments, factors[rows] * factors[columns])


def embed_graph(
    A: Operator,
    n_components: Any,
    *,
    method: str,
    scaled: bool,
    regularization: float = 1.0,
    bipartite: bool | None = None,
    **solving: Any,
) -> Embedding:
    """See `SpectralEmbedding`. `solving` goes to `eigh` or `svd`."""
    engine.require_choice("method", method, METHODS)
    if n_components not in ("auto", "elbow"):
        engine.require_count("n_components, unless 'auto' or 'elbow',", n_components, 1)
        if n_components > min(A.shape):
            raise InputError(
                f"n_components={n_components} is too many for a graph of {A.shape[0]} x "
                f"{A.shape[1]} node(s)."
            )
    with engine.job("embed"):
        graph = Graph(A, bipartite)
        matrix = graph.A
        graph.require_edges()
        if method == "regularized":
            graph.require_no_negatives("method='adjacency'")
            matrix = two_sided_laplacian(graph, regularization)
        solve = (engine.eigh if graph.kind == "undirected" else engine.svd)(
            matrix, n_components, **solving
        )
    if solve.k == 0:
        raise InputError("No eigenvalue stands above the noise edge. Give n_components a number.")
    scales = np.sqrt(np.abs(solve.values.astype(float))) if scaled else np.ones(solve.k)
    return Embedding(graph, solve, scales, method)


def require_ellipses(method: str, plugin: str) -> None:
    engine.require_choice("plugin", plugin, PLUGINS)
    if method != "adjacency":
        raise InputError(
            "The normal limit behind covariances and ellipses holds for the adjacency matrix, not "
            "for a Laplacian. Use method='adjacency'."
        )


def _scale_columns(panel: Panel, factors: Array) -> Panel:
    if (factors == 1).all():
        return panel
    return engine.lazy(partial(np.multiply, factors.astype(panel.dtype)), panel)


def _require_binary(graph: Graph) -> None:
    weights = graph.weights
    if weights.total != weights.squares or weights.n_negative:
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
            "cover less than they state. Lower n_components, or use 'auto'.",
        )
    elif solve.residuals is not None:
        gaps = np.abs(solve.values) - abs(solve.next_value or 0)
        if (solve.residuals > gaps * np.maximum(_TOLERABLE_SHARE * errors, 1e-4)).any():
            engine.warn(
                "The solver's error is not small beside the statistical error, so ellipses will "
                "cover less than they state. Lower tol, or raise the power (see advise_power).",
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

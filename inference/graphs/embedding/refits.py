"""Covariances from refits, in each of which every edge is about doubled or about dropped.

Unlike a formula, they see the next eigenvectors mix in, or take the last one's place.
"""

import warnings
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import chdtri, fdtri

from streamsvd import engine
from streamsvd.engine import Array, Operator, Output, Panel, Positions, TieWarning

from ...lowrank.moments import outer_rows
from ..graph import Graph
from .pooling import column_totals, edge_counts, pooled
from .positions import Embedding, best_rotation, embed_graph, times

_TOLERANCE = 1e-3


def refit(found: Embedding, graph: Graph) -> list[Panel]:
    """Packed covariances of each side, from the refits' mean square distance from the fit."""
    k, seed = found.solve.k, found.options.random_state
    count = 24 + 4 * k
    options = replace(found.options, solver=None, tol=_TOLERANCE, max_passes=None)
    totals: list[list[Panel]] = [[] for _ in found.points]

    def add(point: Array, moved: Array, *blocks: Array) -> None:
        *earlier, out = blocks
        np.divide(outer_rows(moved - point), count, out=out)
        if earlier:
            out += earlier[0]

    output = Output(k * (k + 1) // 2, found.points[0].dtype)
    sides = (graph.A, graph.A.T)
    edges = [edge_counts(A) for A in sides]
    chances = _chances(graph, edges)
    for draw in range(count):
        redrawn = Graph(_redrawn(graph, chances, seed + 2 * draw), graph.bipartite)
        with warnings.catch_warnings(action="ignore", category=TieWarning):
            points = embed_graph(redrawn, options).points
        rotation = best_rotation(points, found.points)
        for side, total in enumerate(totals):
            inputs = [found.points[side], times(points[side], rotation), *total]
            swept = engine.sweep("refit", add, inputs, [output], work_bytes=output.row_bytes)
            totals[side] = swept.panels
    # Hotelling's law: ellipses from so few draws need widening to hold 95%.
    spare = count - k + 1
    widening = count * k * fdtri(k, spare, 0.95) / spare / chdtri(k, 0.05)
    return [
        pooled(total[0], sides[side], edges[side], k, widening) for side, total in enumerate(totals)
    ]


def _chances(graph: Graph, edges: list[Panel]) -> list[dict[str, Panel]]:
    """For each side, its factors of an entry's chance to be an edge, and of its expected value."""
    total = np.inf if graph.weights.n_negative else graph.weights.total

    def factors(sums: Panel, whole: float) -> Panel:
        return engine.map_rows("degrees", partial(np.multiply, whole**-0.5), sums)

    return [
        {
            f"{name}_count": factors(counts, float(column_totals(counts))),
            f"{name}_weight": factors(A.row_sums(), total),
        }
        for name, A, counts in zip(("row", "column"), (graph.A, graph.A.T), edges, strict=True)
    ]


def _redrawn(graph: Graph, chances: list[dict[str, Panel]], seed: int) -> Operator:
    """The graph with noise on its entries, as large as their own is estimated to be.

    That is the squared residual from a fit by degrees. An absent entry cannot be changed, so the
    stored ones carry its part too.
    """

    def redraw(values: Array, row_key: Array, column_key: Array, **data: Array) -> Array:
        chance = np.clip(data["row_count"] * data["column_count"], 1e-30, 1)
        expected = data["row_weight"] * data["column_weight"]
        spread = np.sqrt((values - expected) ** 2 + expected**2 * (1 / chance - 1))
        spread = np.minimum(spread, np.abs(values))
        doubled = (row_key * column_key).view(np.int64) < 0  # the top bit, which both ends share
        return np.asarray(values + np.where(doubled, spread, -spread))

    A, symmetric = graph.A, graph.kind == "undirected"
    rows = chances[0] | {"row_key": _keys(A.shape[0], seed)}
    columns = chances[1] | {"column_key": _keys(A.shape[1], seed + (not symmetric))}
    edited = engine.as_entries(A.edit(redraw, rows, columns).source)
    return Operator(engine.sparse_copy(edited), symmetric=symmetric)


def _keys(count: int, seed: int) -> Panel:
    def odd_numbers(rows: Array) -> Array:
        fractions = engine.uniforms(seed, int(rows[0]), len(rows))
        return (fractions * 2**52).astype(np.uint64) | np.uint64(1)

    return engine.lazy(odd_numbers, Positions(count), out=Output(None, np.uint64))

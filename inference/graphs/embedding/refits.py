"""Covariances from refits, in each of which every edge's weight is moved up or down at random.

Unlike a formula, they see the next eigenvectors mix in, or take the last one's place.
"""

import warnings
from dataclasses import replace
from functools import partial

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Operator, Output, Panel, Positions, TieWarning

from ...lowrank.moments import outer_rows, trace_weights
from ..graph import Graph
from .pooling import column_totals, pooled
from .positions import Embedding, best_rotation, embed_graph, times

# A refit's error need only be small beside the move that the redrawn weights cause.
_TOLERANCE = 1e-3
# Weights move by this share of their standard deviation, and the points' moves are scaled back up.
# The graph has its own noise already, and as much again would drown values that stand clear of it.
_STEP = 0.5
# A unit vector that is wholly wrong has this squared error. Refits see a fifth of it for a star.
_WHOLLY_WRONG, _MOST_WIDENING = 2, 5


def refit(found: Embedding, graph: Graph) -> list[Panel]:
    """Packed covariances of each side, from the refits' mean square distance from the fit."""
    from scipy.special import chdtri, fdtri

    k, seed = found.solve.k, found.options.random_state
    count = 14 + 3 * k
    options = replace(found.options, solver=None, tol=_TOLERANCE, max_passes=None)
    totals: list[list[Panel]] = [[] for _ in found.points]

    def add(point: Array, moved: Array, *blocks: Array) -> None:
        *earlier, out = blocks
        np.divide(outer_rows(moved - point), count * _STEP**2, out=out)
        if earlier:
            out += earlier[0]

    output = Output(k * (k + 1) // 2, found.points[0].dtype)
    chances = [_chances(graph, "row", graph.A), _chances(graph, "column", graph.A.T)]
    keep_signs = options.method == "regularized"
    for draw in range(count):
        redrawn = Graph(_redrawn(graph, chances, seed + 2 * draw, keep_signs), graph.bipartite)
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
    doubts = _doubts(found)
    return [
        _widened(pooled(total[0], found, graph, -side, widening), found, doubts)
        for side, total in enumerate(totals)
    ]


def _doubts(found: Embedding) -> Array:
    """The least squared error of each unit vector, from how nearly it is one hub's star.

    A hub's edges give it a value by their noise alone, and every refit has that star too.
    """
    doubts = np.asarray(_WHOLLY_WRONG * found.star_likeness**2)
    doubts[0] = 0  # the true leading vector leans on the greatest hub too
    return doubts


def _widened(packed: Panel, found: Embedding, doubts: Array) -> Panel:
    """With more variance along each vector whose variances add up to less than its doubt.

    It is added, since stretching would turn a thin ellipse away from the errors that it held.
    """
    directions = np.eye(len(doubts)) if found.rotation is None else found.rotation
    squares = outer_rows(directions)
    to_variances = (squares * trace_weights(len(doubts))).T
    errors = column_totals(packed) @ to_variances / found.scales**2
    extra = np.clip(doubts / np.maximum(errors, 1e-30), 1, _MOST_WIDENING) - 1

    def widen(block: Array, out: Array) -> None:
        out[...] = block + (block @ to_variances * extra) @ squares

    output, work_bytes = Output(packed.shape[1], packed.dtype), 24 * packed.shape[1]
    return engine.sweep("widen", widen, [packed], [output], work_bytes=work_bytes).panels[0]


def _chances(graph: Graph, name: str, A: Operator) -> dict[str, Panel]:
    """One side's factors of an entry's chance to be an edge, and of its expected value."""
    # A zero is no edge, even if it is stored, as in a dense matrix.
    edges = A.edit(lambda values: (values != 0).astype(values.dtype)) if A.weighted else A
    counts = edges.row_sums()
    total = np.inf if graph.weights.n_negative else graph.weights.total

    def factors(sums: Panel, whole: float) -> Panel:
        return engine.map_rows("degrees", partial(np.multiply, whole**-0.5), sums)

    return {
        f"{name}_count": factors(counts, float(column_totals(counts))),
        f"{name}_weight": factors(A.row_sums(), total),
    }


def _redrawn(
    graph: Graph, chances: list[dict[str, Panel]], seed: int, keep_signs: bool
) -> Operator:
    """The graph with noise on its entries, `_STEP` times as large as their own is estimated to be.

    That is the squared residual from a fit by degrees. An absent entry cannot be changed, so the
    stored ones carry its part too.
    """

    def redraw(values: Array, row_key: Array, column_key: Array, **data: Array) -> Array:
        chance = np.clip(data["row_count"] * data["column_count"], 1e-30, 1)
        expected = data["row_weight"] * data["column_weight"]
        spread = np.sqrt((values - expected) ** 2 + expected**2 * (1 / chance - 1))
        step = np.minimum(_STEP * spread, values) if keep_signs else _STEP * spread * (values != 0)
        raised = (row_key * column_key).view(np.int64) < 0  # the top bit, which both ends share
        return np.asarray(values + np.where(raised, step, -step))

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

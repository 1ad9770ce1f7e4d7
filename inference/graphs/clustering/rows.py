"""The rows of an embedding, made ready for K-means."""

from functools import partial

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Output, Panel

from ..components import find_components
from ..graph import Graph

# Squared row norms, against their mean: rows that may be the solver's error, and rows that are.
_FAINT, _SILENT = 1e-2, 1e-4
# A component that holds an eigenvector has a leverage of 1.
_LEAST_LEVERAGE = 0.05


def audible_leverage(graph: Graph, vectors: Panel, whole_components: bool = False) -> Panel:
    """Squared row norms, or 0 for nodes about which the embedding says nothing.

    The rows of a component that holds no eigenvector are the solver's error. Components are
    looked for only if some rows are faint. With `whole_components`, no row of the others is 0.
    """
    leverage = engine.map_rows("leverage", lambda rows: np.einsum("ij,ij->i", rows, rows), vectors)
    mean = vectors.shape[1] / graph.n_nodes

    def count_faint(block: Array, degrees: Array) -> int:
        return int(((block < _FAINT * mean) & (degrees > 0)).sum())

    def audible(block: Array, counted: Array) -> Array:
        if whole_components:
            return np.where(counted > 0, np.maximum(block, _SILENT * mean), 0)
        return np.where((block >= _SILENT * mean) & (counted > 0), block, 0)

    if not engine.reduce_rows("leverage", count_faint, leverage, graph.degrees):
        return engine.lazy(audible, leverage, graph.degrees)
    components, _ = find_components(graph)

    def by_component(block: Array, names: Array) -> dict[int, float]:
        distinct, inverse = np.unique(names, return_inverse=True)
        sums = np.bincount(inverse, block)
        kept = sums > _LEAST_LEVERAGE / 10 * len(block) / n_nodes  # bounds the dict's size
        return dict(zip(distinct[kept].tolist(), sums[kept].tolist(), strict=True))

    n_nodes = graph.n_nodes
    totals = engine.reduce_rows("leverage", by_component, leverage, components)
    heard = np.array([name for name, total in totals.items() if total > _LEAST_LEVERAGE])
    counted = engine.lazy(
        lambda names, d: np.isin(names, heard) & (d > 0), components, graph.degrees
    )
    return engine.map_rows("leverage", audible, leverage, counted)


def unit_rows(vectors: Panel, weights: Array) -> Panel:
    """Columns times `weights`, then rows scaled to length 1; lazily."""
    out = Output(vectors.shape[1], vectors.dtype)
    return engine.lazy(partial(_unit_rows, weights), vectors, out=out)


def _unit_rows(weights: Array, rows: Array) -> Array:
    out = engine.pool.empty(rows.shape, rows.dtype)
    _fill_unit_rows(np.ascontiguousarray(rows), weights.astype(rows.dtype), out)
    return out


@engine.kernel
def _fill_unit_rows(rows: Array, weights: Array, out: Array) -> None:
    for row in range(len(rows)):
        squares = 0.0
        for column in range(len(weights)):
            squares += np.float64(rows[row, column] * weights[column]) ** 2
        scale = 1 / np.sqrt(squares) if squares > 0 else 0.0
        for column in range(len(weights)):
            out[row, column] = rows[row, column] * weights[column] * scale

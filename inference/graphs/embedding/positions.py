"""Embedding a graph's nodes, from nothing or from an earlier embedding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import (
    Array,
    EighResult,
    InputError,
    MemoryArray,
    Operator,
    Output,
    Panel,
    SVDResult,
)

from ...lowrank.moments import pack, unpack
from ..graph import Graph, two_sided_laplacian
from .diffusion import diffuse
from .options import EmbeddingOptions

# A unit vector's fourth powers sum to about this if it is one hub's star.
_STAR = 0.2


class Placed(NamedTuple):
    """Ids and their points, for the rows and, if they have points of their own, the columns."""

    ids: tuple[Panel, ...]
    points: tuple[Panel, ...]


@dataclass(frozen=True)
class Embedding:
    """A fit, of which side 0 is the rows (senders) and side -1 the columns (receivers).

    Attributes
    ----------
    options
        With a number for `n_components`, and a seed for `random_state`.
    solve
        Its values and diagnostics, without the vectors.
    rotation
        What turned the scaled vectors into `points`, to face as a start did.
    """

    options: EmbeddingOptions
    kind: str
    ids: tuple[Panel, ...]
    points: tuple[Panel, ...]
    solve: SVDResult | EighResult
    rotation: Array | None = None

    @property
    def placed(self) -> Placed:
        return Placed(self.ids, self.points)

    @property
    def scales(self) -> Array:
        values = self.solve.values.astype(float)
        return np.sqrt(np.abs(values)) if self.options.scaled else np.ones(len(values))

    def vectors(self, side: int) -> Panel:
        """The solve's unit vectors."""
        points = self.points[side]
        unturned = points if self.rotation is None else times(points, self.rotation.T)
        return scale_columns(unturned, 1 / self.scales)

    @cached_property
    def star_likeness(self) -> Array:
        """From 0 to 1, how nearly each vector lies on one hub and its neighbours alone."""

        def beyond_random(vectors: Panel) -> Array:
            fourths = engine.reduce_rows("stars", lambda rows: (rows**4).sum(0, float), vectors)
            return np.asarray(fourths - 3 / vectors.shape[0])

        sides = [beyond_random(self.vectors(side)) for side in range(len(self.points))]
        return np.asarray(np.clip(sum(sides) / len(sides) ** 2 / _STAR, 0, 1))


def embed_graph(graph: Graph, options: EmbeddingOptions, start: Placed | None = None) -> Embedding:
    """See `SpectralEmbedding`."""
    options = replace(options, n_components=options.dimensions(graph.A.shape))
    with engine.job("embed"):
        graph.require_edges()
        if options.method != "adjacency":
            graph.require_no_negatives("method='adjacency'")
        two_sided = graph.bipartite or (graph.directed and options.method != "diffusion")
        ids = (graph.A.row_labels, graph.A.col_labels)[: 1 + two_sided]
        earlier = () if start is None else _matched(start, ids, graph)
        find = _diffused if options.method == "diffusion" else _solved
        solve = find(graph, options, earlier)
        seed = engine.draw_seed(options.random_state)
        options = replace(options, n_components=solve.k, random_state=seed)
        found = Embedding(options, graph.kind, ids, (), replace(solve, panels=(), labels=()))
        points = tuple(scale_columns(panel, found.scales) for panel in solve.panels)
        if not earlier:
            return replace(found, points=points)
        rotation = best_rotation(points, earlier)
        points = tuple(engine.combine_columns([panel], rotation)[0] for panel in points)
        return replace(found, points=points, rotation=rotation)


def embedded_matrix(graph: Graph, options: EmbeddingOptions) -> Operator:
    if options.method == "regularized":
        return two_sided_laplacian(graph, options.regularization)
    return graph.A


def best_rotation(points: Sequence[Panel], targets: Sequence[Panel]) -> Array:
    """The orthogonal matrix that brings `points` nearest to `targets`, on all sides at once."""
    k = points[0].shape[1]
    pairs = zip(points, targets, strict=False)
    left, _, right = np.linalg.svd(
        sum(engine.cross([panel], _with_width(target, k)) for panel, target in pairs)
    )
    return np.asarray(left @ right)


def times(panel: Panel, matrix: Array) -> Panel:
    weights = matrix.astype(panel.dtype)
    return engine.lazy(lambda rows: rows @ weights, panel, out=Output(len(weights.T), panel.dtype))


def covariances_times(packed: Panel, matrix: Array) -> Panel:
    """The packed covariances of ``points @ matrix``, from those of the points."""

    def turn(block: Array, out: Array) -> None:
        out[...] = pack(matrix.T @ unpack(block) @ matrix)

    output = Output(packed.shape[1], packed.dtype)
    return engine.sweep("rotate", turn, [packed], [output], work_bytes=32 * matrix.size).panels[0]


def scale_columns(panel: Panel, factors: Array) -> Panel:
    if (factors == 1).all():
        return panel
    return engine.lazy(partial(np.multiply, factors.astype(panel.dtype)), panel)


def _with_width(panel: Panel, k: int) -> Panel:
    return engine.widen(engine.take_columns(panel, slice(0, k)), k)


def _matched(start: Placed, ids: tuple[Panel, ...], graph: Graph) -> tuple[Panel, ...]:
    """The earlier points of today's nodes, with zeros for new ones."""
    points = tuple(
        engine.cast(engine.match_rows(*side), graph.A.dtype)
        for side in zip(start.points, start.ids, ids, strict=False)
    )
    sizes = np.array([engine.column_norms(panel) for panel in points])
    if not np.isfinite(sizes).all():
        raise InputError("start holds NaN or infinity.")
    if not sizes.any(axis=1).all():
        raise InputError("start has no id in common with the graph, or is zero at all of them.")
    return points


def _solved(
    graph: Graph, options: EmbeddingOptions, earlier: tuple[Panel, ...]
) -> SVDResult | EighResult:
    solve = (engine.eigh if graph.kind == "undirected" else engine.svd)(
        embedded_matrix(graph, options),
        options.n_components,
        tol=options.tol,
        solver=options.solver,
        max_passes=options.max_passes,
        rng=options.random_state,
        start=(earlier[0], earlier[1]) if len(earlier) == 2 else earlier[0] if earlier else None,
    )
    if solve.k == 0:
        raise InputError("No eigenvalue stands above the noise edge. Give `n_components` a number.")
    return solve


@engine.stage("Diffusing the features")
def _diffused(graph: Graph, options: EmbeddingOptions, earlier: tuple[Panel, ...]) -> EighResult:
    k, start = options.n_components, None
    if earlier:
        sides = [_with_width(panel, k) for panel in earlier]
        if unknown := graph.n_nodes - sum(panel.shape[0] for panel in sides):
            sides.append(MemoryArray(np.broadcast_to(np.zeros(k, graph.A.dtype), (unknown, k))))
        start = engine.stack(*sides)
    with engine.job("diffuse") as running:
        first_pass, seed = running.passes, engine.draw_seed(options.random_state)
        features, values = diffuse(graph, k, options.regularization, seed, start)
        sides_found = graph.sides(features)[: 1 + graph.bipartite]
        return EighResult(values, sides_found, (), None, running.passes - first_pass, None)

"""Node features from products alone: a rough spectral basis, smoothed over a few hops.

The basis is kept in strips of a few columns, and one strip is worked on at a time. So memory
holds little more than two copies of the features.
"""

from functools import partial

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, MemoryArray, Operator, Output, Panel

from ..graph import Graph, degree_factors

# Columns that are multiplied together. The working panels are this wide, however many features.
_STRIP = 32
# Products between two orthogonalisations, and rounds of those. The basis need only be rough.
_DEGREE = 8
_MOST_ROUNDS = 6
# Damping stops a little short of the least Ritz value, or the last vector would never gain.
_CUTOFF = 0.95
# A round that raises the sum of the Ritz values by a smaller share no longer improves features.
_LEAST_GAIN = 0.005
# Less than clustering wants, so that small components and the fringe keep some dimensions.
_SHARE_OF_REGULARIZATION = 0.25
# The mean is what all nodes share. Some of it marks the core, where links are likeliest.
_CENTRING = 0.5
# Directions with less than this times the median variance are mostly noise, and stay short.
_RIDGE = 1.5
# A walk forgets the basis in about 1 / (1 - last value) hops. This share of them is added to two.
_SHARE_OF_HOPS, _MOST_HOPS = 0.7, 10
# With this many features, the weakest gives way to the logarithm of the degree, with this weight.
_ROOM_FOR_DEGREE, _WEIGHT_OF_DEGREE = 16, 0.15


class _BothWays(engine.Source):
    """The adjacency matrix of all nodes, with every edge in both directions."""

    def __init__(self, graph: Graph) -> None:
        super().__init__((graph.n_nodes,) * 2, graph.A.dtype, graph.A.traits.products_only)
        self.graph = graph

    @property
    def T(self) -> engine.Source:
        return self

    def product(self, X: Panel) -> Panel:
        return self.graph.neighbour_sums(X)


def diffuse(
    graph: Graph, k: int, regularization: float, seed: int, start: Panel | None
) -> tuple[Panel, Array]:
    """Features of unit length for all nodes, and rough eigenvalues of the Laplacian.

    A node without edges has zeros. `start` holds earlier features, with zeros for new nodes.
    """
    dtype = graph.A.dtype
    factors = degree_factors(graph.degrees, _SHARE_OF_REGULARIZATION * regularization, dtype)
    strips = []
    for low in range(0, k, _STRIP):
        columns = slice(low, min(low + _STRIP, k))
        strip = engine.gaussian(graph.n_nodes, columns.stop - low, dtype, seed + low)
        if start is not None:  # the noise stays, so that a new direction is found as without it
            strip = engine.lazy(partial(_with_start, columns), strip, start)
        strips.append(strip)
    values = _converge(graph, factors, strips, seed)
    hops = 2 + int(_SHARE_OF_HOPS / max(1 - values[-1], 1e-3))
    _smooth(graph, strips, min(hops, _MOST_HOPS))
    return _whitened(strips, _degree_feature(graph), dtype), values


def _with_start(columns: slice, noise: Array, start: Array) -> Array:
    return np.asarray(noise + _unit_rows(start)[:, columns] * start.shape[1] ** 0.5, noise.dtype)


def _converge(graph: Graph, factors: Panel, strips: list[Panel], seed: int) -> Array:
    """Subspace iteration with Chebyshev's polynomial, in place. Returns the Ritz values.

    The strips hold ``D^(-1/2)`` times the orthonormal basis, so that products need no scaling.
    """
    roots = engine.map_rows("degrees", _reciprocal, factors)
    adjacency = graph.A if graph.kind == "undirected" else Operator(_BothWays(graph))
    walk = adjacency.scale(engine.map_rows("degrees", np.square, factors)).source
    values = np.zeros(1)
    for turn in range(_MOST_ROUNDS):
        basis: list[Panel] = []
        found, damping = [], engine.Filter(-1, _CUTOFF * max(values.min(), 0), _DEGREE)
        for number in range(len(strips)):
            filtered = engine.polynomial_product(walk, strips[number], damping.recurrence())
            basis.append(engine.extend(basis, engine.scale_rows(filtered, roots), seed).block)
            del filtered
            strips[number] = engine.scale_rows(basis[-1], factors)
            operand = engine.materialise("scale", strips[number])
            found.append(np.linalg.eigvalsh(engine.cross([operand], graph.neighbour_sums(operand))))
            del operand
        earlier, values = values, np.sort(np.concatenate(found))[::-1]
        if turn and values.sum() - earlier.sum() < _LEAST_GAIN * np.abs(values).sum():
            break
    return values


def _smooth(graph: Graph, strips: list[Panel], hops: int) -> None:
    """Replace X, its rows made unit, by ``(I + P)^(hops - 1) P X``. P averages over neighbours."""
    shares = engine.map_rows("degrees", _reciprocal, graph.degrees)
    shrink = engine.map_rows("norms", lambda *rows: _inverse_norms(np.hstack(rows)), *strips)

    def averaged(panel: Panel) -> Panel:
        return engine.scale_rows(graph.neighbour_sums(panel), shares)

    for number in range(len(strips)):
        unit = engine.materialise("scale", engine.scale_rows(strips[number], shrink))
        strips[number] = engine.materialise("smooth", averaged(unit))
        del unit
        for _ in range(hops - 1):
            strips[number] = engine.map_rows(
                "smooth", np.add, strips[number], averaged(strips[number])
            )


def _degree_feature(graph: Graph) -> Panel:
    """From -1 to 1, and 0 for a degree that is usual on the node's side."""

    def logs(degrees: Array) -> Array:
        return np.log(np.where(degrees > 0, degrees, 1))

    def of_side(degrees: Panel) -> Panel:
        total, count = engine.reduce_rows(
            "degrees", lambda d: (logs(d).sum(), (d > 0).sum()), degrees
        )
        return engine.lazy(
            lambda d: np.tanh(_WEIGHT_OF_DEGREE * (logs(d) - total / count)), degrees
        )

    sides = [of_side(degrees) for degrees in graph.sides(graph.degrees)[: 1 + graph.bipartite]]
    return engine.stack(*sides)


def _whitened(strips: list[Panel], degrees: Panel, dtype: np.dtype[np.floating]) -> Panel:
    """Unit rows on their principal axes, the strongest first, with those made nearly equal.

    The feature `degrees` takes the last one's place, if there is room.
    """

    def moments(*blocks: Array) -> tuple[int, Array, Array]:
        rows = _unit_rows(np.hstack(blocks))
        return int(rows.any(axis=1).sum()), rows.sum(0, dtype=float), (rows.T @ rows).astype(float)

    count, sums, squares = engine.reduce_rows("whiten", moments, *strips)
    mean = sums / max(count, 1)
    spread = squares / max(count, 1) - _CENTRING * (2 - _CENTRING) * np.outer(mean, mean)
    variances, axes = (part[..., ::-1] for part in np.linalg.eigh(spread))
    ridge = max(_RIDGE * np.median(variances), 1e-4 * variances[0], 1e-12)
    weights = axes * engine.leading_signs(MemoryArray(axes.copy())) / np.sqrt(variances + ridge)
    weights, offset = weights.astype(dtype), (_CENTRING * mean @ weights).astype(dtype)

    def on_block(degrees: Array, *blocks: Array) -> None:
        rows = _unit_rows(np.hstack(blocks[:-1]))
        out = np.matmul(rows, weights, out=blocks[-1])
        out -= offset
        if len(mean) >= _ROOM_FOR_DEGREE:
            out[:, -1] = degrees * np.sqrt(np.einsum("ij,ij->i", out[:, :-1], out[:, :-1]))
        out *= (_inverse_norms(out) * rows.any(axis=1)).astype(dtype)[:, None]

    output = Output(len(mean), dtype)
    inputs, work_bytes = [degrees, *strips], 2 * output.row_bytes
    return engine.sweep("whiten", on_block, inputs, [output], work_bytes=work_bytes).panels[0]


def _reciprocal(numbers: Array) -> Array:
    """With 0 for what is too small to invert."""
    return np.asarray(1 / np.where(numbers > np.finfo(numbers.dtype).tiny, numbers, np.inf))


def _inverse_norms(rows: Array) -> Array:
    return _reciprocal(np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=float)).astype(rows.dtype))


def _unit_rows(rows: Array) -> Array:
    return np.asarray(rows * _inverse_norms(rows)[:, None])

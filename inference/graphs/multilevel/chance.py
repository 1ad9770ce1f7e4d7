"""A graph beside random ones with the same degrees."""

from dataclasses import replace

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array

from ..graph import Graph
from . import loops, scales
from .moves import Climber
from .network import Network, network_of, read_network

# Rewired copies share this budget: a small graph's modularity varies most, and it gets most copies.
_ENTRIES_IN_ALL, _MOST_DRAWS = 1 << 18, 10
# The lead over the copies is wide, because their spread comes from few draws, or from one.
_DEVIATIONS, _LEAST_LEAD = 3.5, 0.02
# A graph that falls apart so cleanly has communities, even if any graph as sparse would.
_CLEAN_CUT = 0.85
_REPAIRS = 20
# Entries compared in counting triangles, so that the probe is brief on a graph of any size.
_PROBE_WORK = 1 << 21


def triangle_excess(graph: Graph) -> float:
    """Triangles among the leading rows, as a multiple of those that the degrees would give.

    For a block model it is near the sum of the cubes of the eigenvalues, and so tells a few
    large communities from many small ones before any pass is made.
    """
    (band,) = read_network(graph, sample=True).bands
    shared, pairs = loops.count_triangles(rows := band.read(), _PROBE_WORK)
    degrees = np.diff(rows.indptr).astype(float)
    n_entries = graph.A.nnz * (1 + (graph.kind != "undirected"))
    chance = pairs * (degrees @ degrees) / max(degrees.sum(), 1) / n_entries
    return shared / chance if chance else 0.0


def beats_chance(graph: Graph, network: Network, modularity: float, climber: Climber) -> bool:
    """Whether its modularity, with weights or without, is clearly above that of random graphs."""
    boundary = graph.A.shape[0] if graph.bipartite else None
    if modularity > _CLEAN_CUT or modularity > _chance_level(network, boundary, climber):
        return True
    if not graph.A.weighted:
        return False
    # A few heavy edges give a high modularity wherever they fall, and so hide the pattern's.
    bands = [
        replace(band, packed=engine.take(band.packed, slice(0, band.n_rows + 1 + band.n_entries)))
        for band in network.bands
    ]
    pattern = replace(network, bands=bands, total=network.n_entries)
    return _modularity(pattern, climber) > _chance_level(pattern, boundary, climber)


def _modularity(network: Network, climber: Climber) -> float:
    return scales.modularity(network, scales.polish(network, climber.climb(network), climber))


def _chance_level(network: Network, boundary: int | None, climber: Climber) -> float:
    """What rewired copies hardly reach. Of a large graph, only a sample of the nodes is copied."""
    rng, share = climber.rng, min(_ENTRIES_IN_ALL / network.n_entries, 1)
    ends, weights = [], []
    for rows, columns, values in network.entries():
        if len(rows):
            chosen = rng.random(rows[-1] - rows[0] + 1) < share
            kept = chosen[rows - rows[0]] & (values > 0)
            # A loop stays where it is, and any other entry is half of an edge to be rewired.
            ends.append(np.column_stack([rows, rows == columns])[kept])
            weights.append(values[kept])
    (nodes, is_loop), values = np.concatenate(ends).T, np.concatenate(weights)
    if np.count_nonzero(is_loop == 0) < 2:
        return 0.0
    is_left = None if boundary is None else nodes < boundary
    nodes = np.unique(nodes, return_inverse=True)[1]
    draws = min(max(_ENTRIES_IN_ALL // len(nodes), 1), _MOST_DRAWS)
    copies = (_rewired(nodes, is_loop > 0, is_left, values, rng) for _ in range(draws))
    found = [_modularity(copy, climber) for copy in copies]
    return float(np.mean(found) + max(_DEVIATIONS * np.std(found), _LEAST_LEAD))


def _rewired(
    nodes: Array, is_loop: Array, is_left: Array | None, weights: Array, rng: np.random.Generator
) -> Network:
    """Pair the halves of edges at random, and pair again those that make a loop or a repeat."""
    halves, n_nodes = rng.permutation(np.flatnonzero(~is_loop)), int(nodes.max()) + 1
    on_left = np.arange(len(halves)) % 2 == 0 if is_left is None else is_left[halves]
    count = min(on_left.sum(), (~on_left).sum())
    left, right = nodes[halves[on_left][:count]], nodes[halves[~on_left][:count]]
    for _ in range(_REPAIRS):
        pairs = np.minimum(left, right) * n_nodes + np.maximum(left, right)
        sound = np.zeros(count, bool)
        sound[np.unique(pairs, return_index=True)[1]] = True
        if not len(wrong := np.flatnonzero(~sound | (left == right))):
            break
        mixed = np.union1d(wrong, rng.integers(count, size=len(wrong)))
        right[mixed] = rng.permutation(right[mixed])
    values, looped = weights[halves[:count]], nodes[is_loop]
    rows, columns = np.r_[left, right, looped], np.r_[right, left, looped]
    return network_of(rows, columns, np.r_[values, values, weights[is_loop]], n_nodes)

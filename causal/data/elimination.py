"""An approximate Cholesky factor of a graph's Laplacian, in memory that its nodes bound.

Eliminating a node joins all its neighbours to each other. A random tree with the same expectation
stands in for those edges (Gao, Kyng and Spielman 2023), so the graph never grows. Conjugate
gradients then take a few dozen steps, however weakly it is connected.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, simd

_EDGES_A_NODE, _ENTRIES_A_NODE, _LEAST_NODES_PLANNED = 4, 16, 50_000
#: What a factor takes for each node, and what making it does.
FACTOR_BYTES = 8 * _ENTRIES_A_NODE + 20
MAKING_BYTES = FACTOR_BYTES + 24 * _EDGES_A_NODE + 56


class Stars(NamedTuple):
    """Part of a graph. Star i has the `nodes` and `weights` between `starts` i and i + 1, and
    joins each two of them by the product of their weights over the star's total.
    """

    starts: Array
    nodes: Array
    weights: Array


class Factor(NamedTuple):
    """The nodes in `order` were eliminated, each handing its `shares` to its `neighbours`, which
    lie between `starts`. `inverses` are those of all the pivots, or 0 for the last of a component.
    """

    order: Array
    starts: Array
    neighbours: Array
    shares: Array
    inverses: Array

    @classmethod
    def diagonal(cls, degrees: Array) -> "Factor":
        none, inverses = np.empty(0, np.int32), 1 / np.where(degrees > 0, degrees, np.inf)
        return cls(none, np.zeros(1, np.int64), none, np.empty(0, np.float32), inverses)

    @classmethod
    def of(cls, parts: Iterable[Stars], degrees: Array, n_edges: int) -> "Factor":
        """From a sample of the edges, if they are many. Nodes beyond its room keep a diagonal."""
        count, planned = len(degrees), max(len(degrees), _LEAST_NODES_PLANNED)
        room = min(n_edges, _EDGES_A_NODE * planned)
        rate = np.inf if room == n_edges else 0.95 * (room - count) / count
        ends, weights = np.empty(2 * room, np.int32), np.empty(room)
        roots, tally = np.arange(count, dtype=np.int32), np.zeros(3, np.int64)
        for stars in parts:
            _sample_edges(*stars, rate / degrees.clip(1e-300), roots, ends, weights, tally)
        entries = _ENTRIES_A_NODE * planned
        order, starts = np.empty(count, np.int32), np.zeros(count + 1, np.int64)
        neighbours, shares = np.empty(entries, np.int32), np.empty(entries, np.float32)
        pivots, kept = np.zeros(count), tally[0]
        done = _eliminate(ends, weights[:kept], order, starts, neighbours, shares, pivots)
        used, inverses = starts[done], cls.diagonal(pivots).inverses
        return cls(order[:done], starts[: done + 1], neighbours[:used], shares[:used], inverses)

    def solve(self, values: Array) -> None:
        """In place, for `values` of shape (nodes, a power of two)."""
        _substitute(*self, values, simd.lanes_of(values.shape[1]))


@engine.kernel
def _random_tree(nodes: Array, weights: Array, draw: int, partners: Array, tails: Array) -> None:
    """Sort a star by weight, and join each member to a later one, drawn by weight.

    Edge i goes to member ``partners[i]`` and weighs ``weights[i] * tails[i + 1] / tails[0]``.
    """
    count = gap = len(nodes)
    while gap > 1:  # Shell's sort, which allocates nothing
        gap = max(gap * 5 // 11, 1)
        for at in range(gap, count):
            node, weight, to = nodes[at], weights[at], at
            while to >= gap and weights[to - gap] > weight:
                nodes[to], weights[to] = nodes[to - gap], weights[to - gap]
                to -= gap
            nodes[to], weights[to] = node, weight
    total = 0.0
    for at in range(count - 1, -1, -1):
        total += weights[at]
        tails[at] = total
    for at in range(count - 1):
        low, high = at + 1, count - 1
        wanted = tails[low] * engine.random_uniform(0, draw + at)
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if tails[middle] >= wanted else (low, middle - 1)
        partners[at] = low


@engine.kernel
def _root(roots: Array, node: int) -> int:
    while roots[node] != node:
        roots[node] = roots[roots[node]]
        node = roots[node]
    return node


@engine.kernel
def _sample_edges(
    starts: Array,
    nodes: Array,
    weights: Array,
    rates: Array,
    roots: Array,
    ends: Array,
    kept: Array,
    tally: Array,
) -> None:
    """Keep an edge by its part in its ends' degrees, and always if nothing else connects them.

    `tally` counts the edges kept, those of them that connect, and the draws. Stars get sorted.
    """
    partners, tails = np.empty(len(nodes), np.int32), np.empty(len(nodes))
    for star in range(len(starts) - 1):
        span = slice(starts[star], starts[star + 1])
        members, own = nodes[span], weights[span]
        _random_tree(members, own, tally[2], partners, tails)
        for at in range(len(members) - 1):
            one, other = members[at], members[partners[at]]
            weight = own[at] * tails[at + 1] / tails[0]
            chance = min(weight * (rates[one] + rates[other]), 1.0)
            is_drawn = engine.random_uniform(1, tally[2] + at) < chance
            has_room = rates[one] == np.inf or tally[0] - tally[1] < len(kept) - len(roots)
            first, second = _root(roots, one), _root(roots, other)
            if first != second or (is_drawn and has_room):
                ends[2 * tally[0]], ends[2 * tally[0] + 1] = one, other
                kept[tally[0]] = weight / chance if is_drawn else weight
                roots[first] = second
                tally[0] += 1
                tally[1] += first != second
        tally[2] += len(members)


@engine.kernel(inline="always")
def _list_halves(ends: Array, n_halves: int, n_nodes: int) -> tuple[Array, Array, Array]:
    """Linked lists: each node's first half, the half that follows each, and the lists' lengths."""
    heads, following = np.full(n_nodes, -1, np.int32), np.empty(n_halves, np.int32)
    degrees = np.zeros(n_nodes, np.int32)
    for half in range(n_halves):
        following[half], heads[ends[half]] = heads[ends[half]], half
        degrees[ends[half]] += 1
    return heads, following, degrees


@engine.kernel
def _eliminate(
    ends: Array,
    weights: Array,
    order: Array,
    starts: Array,
    neighbours: Array,
    shares: Array,
    pivots: Array,
) -> int:
    """Fill the factor, taking nodes of few edges first, and return how many it had room for.

    Edge e has the halves 2e and 2e + 1. Half h is listed under ``ends[h]``.
    An edge of weight 0 is gone.
    """
    count = len(pivots)
    heads, following, degrees = _list_halves(ends, 2 * len(weights), count)
    slots = np.full(count, -1, np.int32)
    members, halves = np.empty(count, np.int32), np.empty(count, np.int32)
    partners, own, tails = np.empty(count, np.int32), np.empty(count), np.empty(count)
    for node in range(count):
        order[node] = node
    done, most = 0, 2
    while done < count and most <= 2 * len(following) + 2:
        before = done
        for position in range(before, count):
            node = order[position]
            if degrees[node] > most or starts[done] + degrees[node] > len(shares):
                continue
            size, half = 0, heads[node]
            while half >= 0:
                other, weight = ends[half ^ 1], weights[half >> 1]
                if weight > 0 and slots[other] < 0:
                    members[size], own[size] = other, weight
                    halves[other], slots[other] = half, size
                    size += 1
                elif weight > 0:  # a second edge to the same neighbour
                    own[slots[other]] += weight
                    degrees[other] -= 1
                weights[half >> 1], half = 0.0, following[half]
            _random_tree(members[:size], own[:size], starts[done], partners, tails)
            for at in range(size):
                other, entry = members[at], starts[done] + at
                neighbours[entry], shares[entry], slots[other] = other, own[at] / tails[0], -1
                if at == size - 1:
                    pivots[node] = tails[0]
                    degrees[other] -= 1
                    continue
                # The edge to this neighbour turns, so that it comes from its partner instead.
                half, partner = halves[other], members[partners[at]]
                weights[half >> 1], ends[half] = own[at] * tails[at + 1] / tails[0], partner
                following[half], heads[partner] = heads[partner], half
                degrees[partner] += 1
            order[position], order[done] = order[done], node
            starts[done + 1] = starts[done] + size
            done += 1
        if 20 * (done - before) <= count - done:
            most += most // 4 + 1
    for half in range(len(following)):
        pivots[ends[half]] += weights[half >> 1]
    return done


@engine.kernel
def _substitute(
    order: Array,
    starts: Array,
    neighbours: Array,
    shares: Array,
    inverses: Array,
    values: Array,
    lanes: simd.Lanes,
) -> None:
    width = len(lanes)
    for step in range(len(order)):
        own = simd.load(values, order[step] * width, lanes)
        for entry in range(starts[step], starts[step + 1]):
            at, share = neighbours[entry] * width, np.float64(shares[entry])
            simd.store(values, at, simd.add_scaled(simd.load(values, at, lanes), share, own))
    for node in range(len(inverses)):
        own = simd.load(values, node * width, lanes)
        scaled = simd.add_scaled(simd.zeros(values, lanes), inverses[node], own)
        simd.store(values, node * width, scaled)
    for step in range(len(order) - 1, -1, -1):
        total = simd.load(values, order[step] * width, lanes)
        for entry in range(starts[step], starts[step + 1]):
            other = simd.load(values, neighbours[entry] * width, lanes)
            total = simd.add_scaled(total, np.float64(shares[entry]), other)
        simd.store(values, order[step] * width, total)

"""Exactly k communities, which keep the separate pieces of a graph apart."""

from typing import NamedTuple

import numpy as np

from streamsvd.engine import Array

from .contraction import contract
from .moves import Climber, Grouping, connected_pieces
from .network import Network, filled_labels, singletons
from .scales import polish

# A piece is a crumb below this share of the mean cluster. If pieces are few, it must also be below
# this many nodes.
_CRUMB_SHARE, _CRUMB_NODES = 0.1, 10
# Pieces are few up to this many for each cluster, so that one stray pair changes nothing.
_FEW_PIECES = 2


class Pieces(NamedTuple):
    """The components of a graph, their sizes, and which are `sizeable` enough for a cluster."""

    components: Grouping
    sizes: Array
    sizeable: Array

    @classmethod
    def of(cls, network: Network, k: int) -> "Pieces":
        found = components(network)
        sizes = found.totals() * (network.volumes(*found) > 0)
        least = _CRUMB_SHARE * sizes.sum() / k
        if np.count_nonzero(sizes) <= _FEW_PIECES * k:
            least = min(least, _CRUMB_NODES)
        sizeable = sizes >= least
        return cls(found, sizes, sizeable if sizes[sizeable].sum() >= k else sizes > 0)

    def counted(self, found: Grouping) -> Array:
        """For groups that each lie within one piece, whether that piece is sizeable."""
        return np.asarray(self.sizeable[found.lift(self.components.labels)])

    def labels(self, found: Grouping) -> Array:
        """The counted groups numbered from 0, and -1 for the nodes of the others."""
        counted = self.counted(found)
        names = np.where(counted, np.cumsum(counted) - 1, -1).astype(np.int32)
        return found.then(Grouping(names, found.n_groups)).labels

    def largest(self, k: int) -> Array:
        """Labels for the k largest pieces, and -1 for the rest."""
        names = np.full(len(self.sizes), -1, np.int32)
        names[np.argsort(-self.sizes, kind="stable")[:k]] = np.arange(k)
        return self.components.then(Grouping(names, k)).labels


def components(network: Network) -> Grouping:
    return connected_pieces(network, filled_labels(network.n_nodes, 0))


def whole_pieces(network: Network) -> Grouping:
    """A group for each piece, but for the crumbs, which join the largest."""
    pieces = components(network)
    sizes = pieces.totals()
    largest = np.argmax(sizes * (network.volumes(*pieces) > 0))
    names = np.where(sizes >= _CRUMB_NODES, np.arange(len(sizes)), largest)
    return pieces.then(Grouping.of(names.astype(np.int32)))


def exactly(network: Network, pieces: Pieces, k: int, climber: Climber) -> tuple[Array, float]:
    """Labels for k connected communities in the sizeable pieces, and the resolution they need."""
    first = climber.move(network)
    coarse = contract(network, *first)
    while True:  # at a high enough resolution, every node is alone
        upper = polish(coarse, climber.climb(coarse), climber)
        if upper.n_groups >= k:
            found = connected_pieces(network, first.then(upper).labels)
            if pieces.counted(found).sum() >= k:
                break
        climber = climber.at(2 * climber.resolution)
        # The first level must leave the climb something to choose from.
        if pieces.counted(first).sum() < k:
            first = climber.move(network)
            coarse = contract(network, *first)
    del coarse, first
    climber = climber.at(resolution := max(climber.resolution / 2, 1))
    found = merge_down(network, found, pieces, k, resolution)
    found = connected_pieces(network, climber.move(network, found.labels, keeps_count=True).labels)
    return pieces.labels(merge_down(network, found, pieces, k, resolution)), resolution


def adopt(network: Network, labels: Array) -> Array:
    """Nodes labelled -1 join a cluster that they are linked to, through each other if need be."""
    atoms = connected_pieces(network, labels + 1)
    names, (partners, _) = atoms.lift(labels), best_partners(contract(network, *atoms), 1)
    names = np.where((names < 0) & (partners >= 0), names[partners], names)
    return atoms.then(Grouping(names, atoms.n_groups)).labels


def intersect(network: Network, labels: Array, pieces: Grouping) -> Grouping:
    """A group for the nodes of each label, which may be -1, in each piece."""
    atoms = connected_pieces(network, labels + 1)
    keys = atoms.lift(pieces.labels).astype(np.int64) << 32 | atoms.lift(labels) + 1
    return atoms.then(Grouping.of(np.unique(keys, return_inverse=True)[1].astype(np.int32)))


def keep_apart(network: Network, labels: Array, pieces: Pieces, k: int) -> Array | None:
    """`labels` cut along the pieces and merged back to k, unless crumbs have taken some of them."""
    found = intersect(network, labels, pieces.components)
    if pieces.counted(found).sum() < k:
        return None
    return pieces.labels(merge_down(network, found, pieces, k))


def merge_down(
    network: Network, found: Grouping, pieces: Pieces, k: int, resolution: float = 1.0
) -> Grouping:
    """Merge the neighbours that modularity favours most, until sizeable pieces have k groups."""
    counted, step = pieces.counted(found), found
    merged = Grouping(singletons(found.n_groups), found.n_groups)
    while (excess := int(counted.sum()) - k) > 0:
        network = contract(network, *step)
        partners, gains = best_partners(network, resolution)
        names, taken = np.arange(len(gains), dtype=np.int32), np.zeros(len(gains), bool)
        able = np.flatnonzero(counted & (partners >= 0))
        # A few merges a round, as each changes what its neighbours would gain.
        for group in able[np.argsort(-gains[able], kind="stable")][: 1 + excess // 2]:
            if not taken[group] and names[partners[group]] == partners[group]:
                names[group] = partners[group]
                taken[[group, partners[group]]] = True
        step = Grouping.of(names)
        merged, counted = merged.then(step), step.lift(counted).astype(bool)
    return found.then(merged)


def best_partners(groups: Network, resolution: float) -> tuple[Array, Array]:
    """For each group, the neighbour with which merging gains most, or -1; and that gain."""
    volumes = groups.volumes()
    partners, best = np.full(groups.n_nodes, -1, np.int32), np.full(groups.n_nodes, -np.inf)
    for rows, columns, weights in groups.entries():
        gains = weights - resolution / groups.total * volumes[rows] * volumes[columns]
        gains[rows == columns] = -np.inf
        np.maximum.at(best, rows, gains)
        chosen = (gains == best[rows]) & (rows != columns)
        partners[rows[chosen]] = columns[chosen]
    return partners, best

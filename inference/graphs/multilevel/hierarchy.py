"""Communities as a user reads them: in order of size, with levels below and above."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Panel

from . import loops
from .contraction import contract
from .moves import Climber, Grouping, connected_pieces
from .network import Network, singletons
from .planted import Planted

# The factors on the resolution from one level to the next, and the levels that are tried.
_FINER_STEP, _N_FINER = 4.0, 2
_COARSER_STEP, _N_COARSER = 0.5, 3


class Ranking(NamedTuple):
    """Labels by descending size, and those sizes. Nodes with no edge have the label after them."""

    labels: Array
    sizes: Array

    @classmethod
    def of(cls, found: Grouping, members: Array) -> "Ranking":
        """Of a grouping of nodes that each stand for a number of `members`, which may be 0."""
        sizes = found.totals(members).astype(np.int64)
        order, count = np.argsort(-sizes, kind="stable"), np.count_nonzero(sizes)
        ranks = np.minimum(np.argsort(order), count).astype(np.int32)
        return cls(ranks[found.labels], sizes[order[:count]])

    @property
    def grouping(self) -> Grouping:
        return Grouping.of_numbered(self.labels)

    @property
    def names(self) -> Array:
        """The labels, with -1 for nodes with no edge."""
        return np.where(self.labels < len(self.sizes), self.labels, np.int32(-1))


class Hierarchy(NamedTuple):
    """The `atoms` of the nodes, of which the `communities` and each `finer` level are made.

    `network` has a node for each community, and `resolution` is that at which they were found.
    """

    atoms: Grouping
    communities: Ranking
    finer: Sequence[Ranking]
    network: Network
    resolution: float | None

    @property
    def planted(self) -> Planted:
        return Planted.of(self.network)

    def node_labels(self) -> Grouping:
        return Grouping.of_numbered(self.atoms.then(self.communities.grouping).labels)


def connected_hierarchy(
    network: Network, labels: Array, first: Array, climber: Climber
) -> Hierarchy:
    """Split any community that is not connected. Finer levels grow from the `first` one."""
    atoms = connected_pieces(network, labels, first)
    coarse = contract(network, *atoms)
    members = atoms.totals() * (coarse.volumes() > 0)
    levels = [connected_pieces(coarse, atoms.lift(labels))]
    for step in range(1, _N_FINER + 1):
        finer = climber.at(climber.resolution * _FINER_STEP**step)
        level = connected_pieces(coarse, finer.climb(coarse, within=levels[-1].labels).labels)
        if level.n_groups > levels[-1].n_groups:
            levels.append(level)
    communities, *below = (Ranking.of(level, members) for level in levels)
    groups = contract(coarse, *communities.grouping)
    return Hierarchy(atoms, communities, below, groups, climber.resolution)


def flat_hierarchy(network: Network, labels: Array, resolution: float | None) -> Hierarchy:
    """The communities that `labels` name, less their nodes with no edge. `labels` is used up."""
    spare = int(labels.max()) + 1
    for band in network.bands:
        loops.label_isolated(band.read(), labels, spare)
    atoms = Grouping(labels, spare + 1)
    members = np.append(atoms.totals()[:-1], 0)
    communities = Ranking.of(Grouping(singletons(atoms.n_groups), atoms.n_groups), members)
    groups = contract(network, *Grouping.of_numbered(atoms.then(communities.grouping).labels))
    return Hierarchy(atoms, communities, [], groups, resolution)


def coarser_levels(groups: Network, sizes: Array, climber: Climber) -> list[Ranking]:
    """Nested groupings of the communities, at resolutions that fall from the climber's."""
    members = np.append(sizes, np.zeros(groups.n_nodes - len(sizes)))
    resolution = min(climber.resolution * _COARSER_STEP, 1)
    levels: list[Grouping] = []
    for step in range(_N_COARSER):
        found = climber.at(resolution * _COARSER_STEP**step).climb(groups)
        if (level := connected_pieces(groups, found.labels)).n_groups < groups.n_nodes:
            groups = contract(groups, *level)
            levels.append(levels[-1].then(level) if levels else level)
    ranked = (Ranking.of(level, members) for level in levels)
    return [level for level in ranked if len(level.sizes) > 1]


def node_confidence(network: Network, labels: Array, hierarchy: Hierarchy) -> Panel:
    """Each node's probability of its community under the planted model, given its neighbours'."""
    volumes, planted = hierarchy.network.volumes(), hierarchy.planted
    odds = (
        planted.resolution / network.total,
        max(planted.sharpness, 0.0),
        max(1 / planted.expected - 1, 0.0),
    )
    edges = np.array([*(band.first for band in network.bands), network.n_nodes])
    found = engine.new_array((network.n_nodes,), np.float32, edges)

    def fill(rows: loops.Rows) -> None:
        with found.writing(rows.first, rows.first + len(rows.indptr) - 1) as out:
            loops.fill_confidence(rows, labels, volumes, *odds, out)

    network.map("confidence", fill)
    return found

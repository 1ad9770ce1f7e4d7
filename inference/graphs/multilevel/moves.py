"""Moving nodes between communities to raise modularity, on one graph and on its contractions.

The rows stream past, and the labels stay in the calling process. Bands that are worked on
together see each other's old labels, and their moves are made in a fixed order, so the timing of
threads changes nothing.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array

from . import loops
from .contraction import contract
from .network import Band, Network, singletons

_NO_LABELS, _NO_MARKS = np.empty(0, np.int32), np.empty(0, bool)
# Moves made together can undo each other for ever.
_MOST_SWEEPS = 24
# With nearly as many parts as nodes, moving the parts is moving the nodes, without a copy.
_HARDLY_FEWER = 0.95
# Sweeps over a large graph end when this share of its nodes moves.
_SETTLED = 2e-3
# While more than this share moves, nearly every node has a neighbour that did.
_RESTLESS = 0.3
# Smaller graphs are swept by one thread, which sees each move at once.
_LEAST_NODES_TO_SHARE, _LEAST_ENTRIES_TO_SHARE = 20_000, 1 << 20


class Grouping(NamedTuple):
    """A label for each node, from 0 up, with none of the `n_groups` unused."""

    labels: Array
    n_groups: int

    @classmethod
    def of(cls, labels: Array) -> "Grouping":
        """Renumber, in place, int32 labels that are below the number of nodes."""
        return cls(labels, loops.renumber(labels, engine.pool.empty(labels.shape, np.int32)))

    @classmethod
    def of_numbered(cls, labels: Array) -> "Grouping":
        return cls(labels, int(labels.max()) + 1)

    def then(self, upper: "Grouping") -> "Grouping":
        """The grouping of the nodes, when their groups are grouped by `upper`."""
        labels = engine.pool.empty(self.labels.shape, np.int32)
        loops.look_up(upper.labels, self.labels, labels)
        return Grouping(labels, upper.n_groups)

    def lift(self, labels: Array) -> Array:
        """Each group's label, from `labels` on which its nodes agree."""
        lifted = np.empty(self.n_groups, np.int32)
        for start in range(0, len(labels), step := 1 << 16):
            lifted[self.labels[start : start + step]] = labels[start : start + step]
        return lifted

    def totals(self, amounts: Array | None = None) -> Array:
        """Each group's sum of its nodes' `amounts`; by default, its size."""
        totals = np.zeros(self.n_groups)
        loops.add_by_label(self.labels, np.empty(0) if amounts is None else amounts, totals)
        return totals


@dataclass(frozen=True)
class Climber:
    """Raises modularity at one resolution. Its methods change the labels that they are given."""

    rng: np.random.Generator
    resolution: float = 1.0

    def at(self, resolution: float) -> "Climber":
        return replace(self, resolution=resolution)

    def move(
        self,
        network: Network,
        labels: Array | None = None,
        within: Array | None = None,
        sweeps: int = _MOST_SWEEPS,
        keeps_count: bool = False,
    ) -> Grouping:
        """Move nodes from `labels`, or from being alone, but never out of their group `within`."""
        n_nodes, penalty = network.n_nodes, self.resolution / network.total
        moved = n_nodes if labels is None else 0
        labels = singletons(n_nodes) if labels is None else labels
        shared = n_nodes >= _LEAST_NODES_TO_SHARE and network.n_entries >= _LEAST_ENTRIES_TO_SHARE
        limits = _NO_LABELS if within is None else within
        sweep = _Sweep(labels, network.volumes(labels), limits, penalty, keeps_count)
        for _ in range(sweeps):
            stirred = _NO_MARKS if moved > _RESTLESS * n_nodes else np.zeros(n_nodes, bool)
            sweep = sweep._replace(active=sweep.stirred, stirred=stirred)
            bands = [network.bands[at] for at in self.rng.permutation(len(network.bands))]
            moved = sweep.together(bands) if shared else sweep.in_turn(bands, self.rng)
            if moved <= _SETTLED * n_nodes * shared:
                break
        del sweep
        return Grouping.of(labels)

    def climb(
        self, network: Network, labels: Array | None = None, within: Array | None = None
    ) -> Grouping:
        """Louvain's method, with the nodes of each level moved again on the way back down."""
        found = self.move(network, labels, within)
        if found.n_groups == network.n_nodes:
            return found
        limits = None if within is None else found.lift(within)
        upper = self.climb(contract(network, *found), within=limits)
        if upper.n_groups == found.n_groups:
            return found
        return self.move(network, found.then(upper).labels, within)

    def improve(self, network: Network, found: Grouping) -> Grouping:
        """Break communities into parts, and move those whole, as the Leiden method does."""
        parts = self.move(network, within=found.labels, sweeps=1)
        if parts.n_groups > _HARDLY_FEWER * network.n_nodes:
            return self.climb(network, found.labels)
        coarse = contract(network, *parts)
        upper = self.improve(coarse, self.move(coarse, parts.lift(found.labels)))
        del coarse
        return self.move(network, parts.then(upper).labels)


def connected_pieces(network: Network, labels: Array, within: Array | None = None) -> Grouping:
    """The components that remain of edges whose ends agree in `labels`, and in `within`."""
    parents, limits = singletons(network.n_nodes), _NO_LABELS if within is None else within
    n_lanes = min(engine.current_plan().threads, len(network.bands))

    def join(lane: int) -> None:
        for band in network.bands:
            loops.join_alike(band.read(), labels, limits, lane, n_lanes, parents)

    engine.run("connect", join, range(n_lanes), local=True)
    return Grouping(parents, loops.number_roots(parents))


class _Sweep(NamedTuple):
    """Visits the `active` nodes, or all, and marks in `stirred` those to be visited next."""

    labels: Array
    volumes: Array
    within: Array
    penalty: float
    keeps_count: bool
    active: Array = _NO_MARKS
    stirred: Array = _NO_MARKS

    def in_turn(self, bands: list[Band], rng: np.random.Generator) -> int:
        return sum(len(self._propose(rng, band)) for band in bands)

    def together(self, bands: list[Band]) -> int:
        moved, step = 0, max(min(2 * engine.current_plan().threads, len(bands) // 4), 1)
        for low in range(0, len(bands), step):
            batch = bands[low : low + step]
            for moves in engine.run("move", partial(self._propose, None), batch, local=True):
                moved += loops.commit_moves(
                    moves, self.labels, self.volumes, self.penalty, self.keeps_count
                )
        return moved

    def _propose(self, rng: np.random.Generator | None, band: Band) -> Array:
        """With `rng`, nodes are taken in random order, and moved at once."""
        span, alone = slice(band.first, band.first + band.n_rows), rng is not None
        order = np.flatnonzero(self.active[span]) if len(self.active) else np.arange(band.n_rows)
        if rng is not None:
            rng.shuffle(order)
        own = self.labels[span] if alone else self.labels[span].copy()
        moves = engine.pool.empty((band.n_rows, 4), np.float64)
        state = self.labels, own, self.volumes, self.within, self.penalty, self.stirred
        count = loops.propose_moves(band.read(), order, *state, alone, self.keeps_count, moves)
        return moves[:count]

"""Communities that stay near earlier ones, unless a fresh search does clearly better.

A real graph has many partitions that are about as good, and a search ends in any of them.
"""

from collections.abc import Iterator

import numpy as np

from streamsvd.engine import Array

from .contraction import contract
from .merging import Pieces, adopt, merge_down
from .moves import Climber, Grouping, connected_pieces
from .network import Network, singletons
from .scales import modularity, polish

#: What the calling process holds for each node, beyond what a fresh search does.
MORE_BYTES_A_NODE = 12
#: The modularity that following a start may cost. Searches from nothing differ by as much.
PRICE = 0.005
_MOST_ROUNDS, _MOST_TRIES = 8, 2
# A gain below this share of a community's volume may be the rounding of its weights.
_ROUNDING = 1e-5
# A gain is clear above this share of that volume, or of the whole graph's.
_CLEAR_SHARE, _CLEAR_MODULARITY = 0.02, 0.001


def continued(network: Network, earlier: Array, fresh: Array, climber: Climber) -> Array:
    """The `earlier` labels, with -1 for new nodes, improved; or `fresh` if clearly better."""
    bar = modularity(network, Grouping.of_numbered(fresh), climber.resolution) - PRICE
    for eager in (False, True):
        found = _with_better_parts(network, earlier, fresh, climber, eager)
        found = climber.climb(network, found.labels)
        if modularity(network, found, climber.resolution) >= bar:
            return found.labels
    found = polish(network, climber.improve(network, found), climber)
    return found.labels if modularity(network, found, climber.resolution) >= bar else fresh


def continued_exactly(
    network: Network, earlier: Array, fresh: Array, pieces: Pieces, k: int, climber: Climber
) -> Iterator[Array]:
    """Labels for k communities, ever further from the `earlier` ones. Crumbs have -1."""

    def as_k(found: Grouping) -> Grouping:
        found = connected_pieces(network, found.labels)
        if pieces.counted(found).sum() < k:
            found = connected_pieces(network, found.labels, earlier + 1)
        return merge_down(network, found, pieces, k, climber.resolution)

    # Crumbs would make the cluster that held them look too large to stay in.
    earlier = np.where(fresh < 0, np.int32(-1), earlier)
    if pieces.counted(found := connected_pieces(network, earlier + 1)).sum() < k:
        return
    # Below the graph's own number of communities, any split gains, and merging back scrambles all.
    found = as_k(_numbered(adopt(network, _largest_parts(found, earlier))))
    found = climber.move(network, found.labels, keeps_count=True)
    yield pieces.labels(as_k(found))
    for eager in (False, True):
        found = as_k(_with_better_parts(network, earlier, fresh, climber, eager))
        for _ in range(_MOST_TRIES):
            # Whole parts move before single nodes do.
            parts = climber.move(network, within=found.labels)
            upper = climber.move(
                contract(network, *parts), parts.lift(found.labels), keeps_count=True
            )
            found = as_k(climber.move(network, parts.then(upper).labels, keeps_count=True))
            yield pieces.labels(found)


def _largest_parts(parts: Grouping, labels: Array) -> Array:
    """`labels`, with -1 outside the largest of the `parts` that each is in."""
    owners, by_size = parts.lift(labels), np.argsort(-parts.totals(), kind="stable")
    largest = by_size[np.unique(owners[by_size], return_index=True)[1]]
    names = np.full(parts.n_groups, -1, np.int32)
    names[largest] = owners[largest]
    return np.asarray(names[parts.labels])


def _with_better_parts(
    network: Network, earlier: Array, fresh: Array, climber: Climber, eager: bool
) -> Grouping:
    """Take over each fresh community that gains, be it new, a part of an earlier one or a union.

    Unless `eager`, it must gain clearly.
    """
    atoms = connected_pieces(network, earlier + 1, fresh + 1)
    coarse, known = contract(network, *atoms), atoms.lift(earlier)
    offers = _numbered(atoms.lift(fresh))
    labels = _numbered(np.where(known < 0, -1 - singletons(len(known)), known))
    labels = climber.move(coarse, labels.labels)
    volumes = coarse.volumes(*offers)
    clear = np.minimum(_CLEAR_SHARE * volumes, _CLEAR_MODULARITY * network.total)
    least = _ROUNDING * volumes if eager else clear
    for _ in range(_MOST_ROUNDS):
        gains = _gains(coarse, labels, offers, climber.resolution) - least
        if not (gains > 0).any():
            break
        now = modularity(coarse, labels, climber.resolution)
        # Each gain assumes that no other offer is taken.
        for taken in (gains > 0, gains == gains.max()):
            trial = _numbered(np.where(taken[offers.labels], -1 - offers.labels, labels.labels))
            if modularity(coarse, trial, climber.resolution) > now:
                break
        labels = trial
    return atoms.then(labels)


def _gains(network: Network, found: Grouping, offers: Grouping, resolution: float) -> Array:
    """The modularity, in weight, that comes of making each offer a community of its own."""
    shared = _numbered(found.labels.astype(np.int64) * offers.n_groups + offers.labels)
    own, offer = shared.lift(found.labels), shared.lift(offers.labels)
    gains = np.zeros(offers.n_groups)
    for rows, columns, weights in network.entries():
        together = found.labels[rows] == found.labels[columns]
        offered = offers.labels[rows] == offers.labels[columns]
        # A link that is cut is lost in both directions.
        change = weights * ((offered & ~together) - 2.0 * (together & ~offered))
        gains += np.bincount(offers.labels[rows], change, offers.n_groups)
    leaving, left = network.volumes(*shared), network.volumes(*found)[own]
    volumes = network.volumes(*offers)
    squares = volumes**2 + np.bincount(offer, (left - leaving) ** 2 - left**2, offers.n_groups)
    return np.asarray(gains - resolution * squares / network.total)


def _numbered(labels: Array) -> Grouping:
    return Grouping.of_numbered(np.unique(labels, return_inverse=True)[1].astype(np.int32))

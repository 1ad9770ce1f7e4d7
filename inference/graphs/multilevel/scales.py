"""Communities at the scale that the graph suggests."""

from functools import partial
from typing import NamedTuple

import numpy as np

from streamsvd.engine import Array

from .contraction import contract
from .moves import Climber, Grouping
from .network import Network
from .planted import Planted

# The modularity that a finer partition may always cost, and may cost if it is a scale of its own.
_SMALL_COST, _BEARABLE_COST = 0.005, 0.06
# At such a scale, twice the resolution adds few communities against those that 1 would merge.
_PLATEAU, _LEAST_MERGED = 0.35, 5
_MOST_ESTIMATES = 4
# Rounds of `Climber.improve` may read this many entries in all.
_ENTRIES_TO_IMPROVE, _MOST_IMPROVEMENTS = 1 << 22, 8
_MOST_ENTRIES_TO_RESTART, _RESTARTS = 1 << 18, 3


def find_scale(network: Network, first: Grouping, climber: Climber) -> tuple[Grouping, float]:
    """Communities that grow from the `first` level, and the resolution of which they are a peak.

    Modularity merges small communities that one stray edge joins. So the resolution of greatest
    likelihood is preferred to 1, where it costs little or finds a scale of its own.
    """
    coarse = contract(network, *first)
    if (finer := _finer_scale(coarse, first.totals(), climber)) is None:
        return grow(network, first, climber, coarse), 1.0
    fine, sharper, allowance = finer
    # The cost was estimated on the first level's graph. Where that is cheap, it is measured too.
    plain = grow(network, first, climber, coarse) if _n_improvements(network) else None
    del coarse
    found = polish(network, sharper.move(network, first.then(fine).labels), sharper)
    if plain and modularity(network, plain) - modularity(network, found) > allowance:
        return plain, 1.0
    return found, sharper.resolution


def modularity(network: Network, found: Grouping, resolution: float = 1.0) -> float:
    inside, expected = Planted.of(contract(network, *found))
    return inside - resolution * expected


def grow(
    network: Network, first: Grouping, climber: Climber, coarse: Network | None = None
) -> Grouping:
    """Communities at the climber's resolution, from the `first` level and its `coarse` graph."""
    coarse = coarse or contract(network, *first)
    upper = climber.improve(coarse, polish(coarse, climber.climb(coarse), climber))
    found = polish(network, climber.move(network, first.then(upper).labels), climber)
    if network.n_entries > _MOST_ENTRIES_TO_RESTART:
        return found
    # A small graph has few communities, so that one unlucky merge costs much.
    others = (polish(network, climber.climb(network), climber) for _ in range(_RESTARTS))
    return max(found, *others, key=partial(modularity, network, resolution=climber.resolution))


def polish(network: Network, found: Grouping, climber: Climber) -> Grouping:
    """As many rounds of `Climber.improve` as are cheap: none, on a large graph."""
    for _ in range(_n_improvements(network)):
        found = climber.improve(network, found)
    return found


def _n_improvements(network: Network) -> int:
    return min(_ENTRIES_TO_IMPROVE // max(network.n_entries, 1), _MOST_IMPROVEMENTS)


def _finer_scale(
    coarse: Network, members: Array, climber: Climber
) -> tuple[Grouping, Climber, float] | None:
    """Groups at the likeliest resolution or halfway to it, and the modularity they may cost."""
    fine, groups, resolution = _likeliest(coarse, climber)
    if resolution <= 1:
        return None
    sharper, merges = climber.at(resolution), _Merges.of(groups, climber)
    if _SMALL_COST / 2 < merges.cost <= _BEARABLE_COST and merges.are_chance:
        added = climber.at(2 * resolution).climb(coarse).n_groups - fine.n_groups
        is_plateau = merges.number >= _LEAST_MERGED and added <= _PLATEAU * merges.number
        # Under a few very heavy weights, merges look like chance because the groups do too.
        if is_plateau and Planted.of(groups).evidence(groups.total / 2, fine.totals(members)) > 0:
            return fine, sharper, _BEARABLE_COST
    if merges.cost > _SMALL_COST and merges.are_chance:
        sharper = climber.at(resolution**0.5)
        fine = sharper.climb(coarse)
        merges = _Merges.of(contract(coarse, *fine), climber)
    return (fine, sharper, _SMALL_COST) if merges.cost <= _SMALL_COST else None


def _likeliest(coarse: Network, climber: Climber) -> tuple[Grouping, Network, float]:
    """Estimate the resolution and the communities in turn."""
    resolution = Planted.of(coarse).resolution
    for _ in range(_MOST_ESTIMATES):
        found = climber.at(resolution).climb(coarse)
        groups = contract(coarse, *found)
        used, resolution = resolution, Planted.of(groups).resolution
        if resolution > 0.7 * used:
            break
    return found, groups, resolution


class _Merges(NamedTuple):
    """Those that modularity would make among some groups, and the `cost` of doing without them.

    They `are_chance` if they do not help to describe the edges between the groups.
    """

    number: int
    cost: float
    are_chance: bool

    @classmethod
    def of(cls, groups: Network, climber: Climber) -> "_Merges":
        merged = climber.climb(groups)
        fine, plain = Planted.of(groups), Planted.of(contract(groups, *merged))
        outward = np.maximum(groups.volumes() - groups.diagonal(), 0)
        total = outward.sum()
        if merged.n_groups == groups.n_nodes or not total:
            return cls(0, 0.0, True)
        shares, own = merged.totals(outward) / total, outward / total
        joined = (plain.inside - fine.inside) * groups.total / total
        between = Planted(joined, (shares @ shares - own @ own) / (1 - own @ own))
        evidence = between.evidence(total / 2, merged.totals((outward > 0).astype(float)))
        number = groups.n_nodes - merged.n_groups
        return cls(number, plain.modularity - fine.modularity, evidence <= 0)

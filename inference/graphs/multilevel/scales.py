"""Communities at the scale that the graph suggests."""

from .contraction import contract
from .moves import Climber, Grouping
from .network import Network
from .planted import Planted

# The modularity that a finer partition may always cost, and may cost if it is a scale of its own.
_SMALL_COST, _BEARABLE_COST = 0.004, 0.06
# At such a scale, twice the resolution adds few communities against those that 1 would merge.
_PLATEAU, _LEAST_MERGED = 0.25, 5
_MOST_ESTIMATES = 4
# Rounds of `Climber.improve` may read this many entries in all, and one is always allowed.
_ENTRIES_TO_IMPROVE, _MOST_IMPROVEMENTS = 1 << 22, 8


def find_scale(network: Network, first: Grouping, climber: Climber) -> tuple[Grouping, float]:
    """Communities that grow from the `first` level, and the resolution of which they are a peak.

    Modularity merges small communities that one stray edge joins. So the resolution of greatest
    likelihood is preferred to 1, where it costs little or finds a scale of its own.
    """
    coarse = contract(network, *first)
    fine, groups, resolution = _likeliest(coarse, climber)
    if resolution > 1 and _is_worth_keeping(coarse, groups, climber.at(resolution)):
        del coarse, groups
        climber = climber.at(resolution)
        found = climber.move(network, first.then(fine).labels)
        return polish(network, found, climber, least=0), resolution
    del groups
    return grow(network, first, climber, coarse), 1.0


def grow(
    network: Network, first: Grouping, climber: Climber, coarse: Network | None = None
) -> Grouping:
    """Communities at the climber's resolution, from the `first` level and its `coarse` graph."""
    coarse = coarse or contract(network, *first)
    upper = polish(coarse, climber.climb(coarse), climber)
    return polish(network, climber.move(network, first.then(upper).labels), climber, least=0)


def polish(network: Network, found: Grouping, climber: Climber, least: int = 1) -> Grouping:
    rounds = _ENTRIES_TO_IMPROVE // max(network.n_entries, 1)
    for _ in range(min(max(rounds, least), _MOST_IMPROVEMENTS)):
        found = climber.improve(network, found)
    return found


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


def _is_worth_keeping(coarse: Network, groups: Network, climber: Climber) -> bool:
    """Whether to keep the `groups` that the climber found in `coarse`, and not merge them."""
    merged = climber.at(1).climb(groups)
    fine, plain = Planted.of(groups), Planted.of(contract(groups, *merged))
    cost, n_merged = plain.modularity - fine.modularity, groups.n_nodes - merged.n_groups
    if not _SMALL_COST < cost <= _BEARABLE_COST or n_merged < _LEAST_MERGED:
        return cost <= _SMALL_COST
    # The merges are chance if they do not help to describe the edges between the groups.
    outward = groups.volumes() - groups.diagonal()
    shares, own = merged.totals(outward) / outward.sum(), outward / outward.sum()
    joined = (plain.inside - fine.inside) / (1 - fine.inside)
    between = Planted(joined, (shares @ shares - own @ own) / (1 - own @ own))
    if between.evidence(outward.sum() / 2, merged.totals((outward > 0).astype(float))) > 0:
        return False
    finer = climber.at(2 * climber.resolution).climb(coarse)
    return finer.n_groups - groups.n_nodes <= _PLATEAU * n_merged

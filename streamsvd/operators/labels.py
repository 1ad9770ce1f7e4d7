"""The ids of matrices that are put together."""

from collections.abc import Sequence

from streamsvd.errors import InputError
from streamsvd.panels.arrays import first_difference
from streamsvd.panels.rearranging import are_two_sides, origin, stack
from streamsvd.storage.arrays import Panel
from streamsvd.storage.ids import Positions


def has_ids(labels: Panel) -> bool:
    """Whether these name something, and are not just positions, or a selection of those."""
    return not isinstance(origin(labels), Positions)


def are_one_set(rows: Panel, columns: Panel) -> bool:
    """Whether row i and column i are the same thing, as in the adjacency matrix of a graph."""
    if rows.shape != columns.shape or are_two_sides(rows, columns):
        return False
    return first_difference(rows, columns) is None


def agreed(sides: Sequence[Panel], what: str, advice: str) -> Panel:
    """The ids that `sides` share. One without ids agrees with any of its length."""
    if len(lengths := {side.shape[0]: None for side in sides}) > 1:
        first, second, *_ = lengths
        raise InputError(f"{what} must be equally many, not {first:,} and {second:,}.")
    named = [side for side in sides if has_ids(side)] or sides[:1]
    for other in named[1:]:
        if wrong := first_difference(named[0], other):
            raise InputError(
                f"{what} must have the same ids in the same order, but one has {wrong[0]!r} where "
                f"another has {wrong[1]!r}. {advice}, or drop the ids with without_ids()."
            )
    return named[0]


def joined(sides: Sequence[Panel]) -> Panel:
    """One side's ids after another's."""
    whole = stack(*sides)
    return whole if any(map(has_ids, sides)) else Positions(whole.shape[0])

"""How far an automatic rank may grow. That depends on the matrix, and never on the machine."""

from collections.abc import Callable, Sequence
from typing import Literal

from streamsvd import engine

MaxRank = int | Literal["auto"]

# A fit must have room for its largest rank before it starts. A laptop's disk can spare this much.
_MOST_BYTES = 16e9


def require_max_rank(max_rank: MaxRank) -> None:
    if max_rank != "auto":
        engine.require_count("max_rank, unless it is 'auto',", max_rank, 1)


def ceiling(max_rank: MaxRank, ranks: Sequence[int], bytes_of: Callable[[int], float]) -> int:
    """`max_rank` if given, or else the highest of `ranks` of a modest size, or the least."""
    if max_rank != "auto":
        return max_rank
    return max((rank for rank in ranks if bytes_of(rank) <= _MOST_BYTES), default=min(ranks))

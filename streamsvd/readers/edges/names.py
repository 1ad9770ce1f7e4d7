"""What the names of columns say about the ends of edges."""

import re
from collections.abc import Sequence

_ENDS = {
    "source": ("target", "destination", "dest"),
    "src": ("dst", "dest", "tgt"),
    "from": ("to",),
    "origin": ("destination", "dest"),
    "head": ("tail",),
    "row": ("col", "column"),
}
_NUMBERED = re.compile(r"(\D+)(?:0 \1[1]|1 \1[2]|a \1b|i \1j)")


def known_ends(names: Sequence[str]) -> tuple[int, int] | None:
    """The positions of the only two columns named like ``from`` and ``to``, or ``FromNodeId``."""
    plain = [re.sub(r"^(?:node|id)|(?:node)?(?:id)?$", "", _letters(name)) for name in names]
    sources = [at for at, name in enumerate(plain) if name in _ENDS]
    found = [(a, b) for a in sources for b, name in enumerate(plain) if name in _ENDS[plain[a]]]
    return found[0] if len(found) == 1 else None


def are_twins(names: Sequence[str]) -> bool:
    """Whether the first two names, and no third, are like ``node1 node2`` or ``src_ip dst_ip``."""
    first, second, third, *_ = [*map(_letters, names), "", "", ""]
    if twins := _NUMBERED.fullmatch(f"{first} {second}"):
        return third[:-1] != twins[1]
    return any(first.replace(a, b, 1) == second != first for a in _ENDS for b in _ENDS[a])


def are_two_kinds(first: str, second: str) -> bool:
    """Whether the ends are named like ``user`` and ``film``, or ``author_id`` and ``paper_id``."""
    if known_ends([first, second]) or are_twins([first, second]) or are_twins([second, first]):
        return False
    people = any(re.match("user|customer", name, re.IGNORECASE) for name in (first, second))
    return people or all(re.search(r"[\W_](?i:id)$|[a-z]I[dD]$", name) for name in (first, second))


def looks(name: str) -> tuple[bool, ...]:
    """The kinds of character in an id."""
    return tuple(bool(re.search(kind, name)) for kind in (r"\d", "[a-z]", "[A-Z]", "[@:/]"))


def positions_named(name: str, names: Sequence[str]) -> list[int]:
    """The columns with this name or, if there is none, with it in another letter case."""
    exact = [at for at, other in enumerate(names) if other == name]
    return exact or [at for at, other in enumerate(names) if other.casefold() == name.casefold()]


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())

"""What the names of columns and files say about edges."""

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


def twin_ends(names: Sequence[str]) -> tuple[int, int] | None:
    """The first two positions, source first, if named like ``node1 node2`` or ``dst_ip src_ip``."""
    first, second, third, *_ = [*map(_letters, names), "", "", ""]
    if twins := _NUMBERED.fullmatch(f"{first} {second}"):
        return (0, 1) if third[:-1] != twins[1] else None
    for ends, source, target in ((0, 1), first, second), ((1, 0), second, first):
        if any(source.replace(a, b, 1) == target != source for a in _ENDS for b in _ENDS[a]):
            return ends
    return None


def are_two_kinds(first: str, second: str) -> bool:
    """Whether the ends are named like ``user`` and ``film``, or ``author_id`` and ``paper_id``."""
    if known_ends([first, second]) or twin_ends([first, second]) or twin_ends([second, first]):
        return False
    people = any(re.match("user|customer", name, re.IGNORECASE) for name in (first, second))
    return people or all(re.search(r"[\W_](?i:id)$|[a-z]I[dD]$", name) for name in (first, second))


def are_parts(file: object, other: object) -> bool:
    """Whether two names differ only in numbers and two letters, as split and Spark write them."""
    first, second = (re.sub(r"\d+", "0", str(name)) for name in (file, other))
    return len(first) == len(second) and sum(map(str.__ne__, first, second)) <= 2


def looks(name: str) -> tuple[bool, ...]:
    """The kinds of character in an id."""
    return tuple(bool(re.search(kind, name)) for kind in (r"\d", "[a-z]", "[A-Z]", "[@:/]"))


def positions_named(name: str, names: Sequence[str]) -> list[int]:
    """The columns with this name or, if there is none, with it in another letter case."""
    exact = [at for at, other in enumerate(names) if other == name]
    return exact or [at for at, other in enumerate(names) if other.casefold() == name.casefold()]


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())

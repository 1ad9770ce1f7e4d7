"""Which columns are an edge's ends and its weight. What is not stated or plain is a question."""

import re
from collections.abc import Sequence
from itertools import combinations, permutations

from streamsvd.errors import InputError
from streamsvd.readers.edges.options import Column, EdgeOptions
from streamsvd.readers.edges.samples import EdgeColumns, FirstRows, spelled
from streamsvd.readers.text.numbers import is_number

_ENDS = {
    "source": ("target", "destination", "dest"),
    "src": ("dst", "dest", "tgt"),
    "from": ("to",),
    "origin": ("destination", "dest"),
    "head": ("tail",),
    "row": ("col", "column"),
}
_NUMBERED = re.compile(r"(\D+)(?:0 \1[1]|1 \1[2]|a \1b|i \1j)")
_MOST_ATTRIBUTES = 6
_AS_TABLE = "If each row is a row of the matrix, and not an edge, use read_table."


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


def looks(name: str) -> tuple[bool, ...]:
    """The kinds of character in an id."""
    return tuple(bool(re.search(kind, name)) for kind in (r"\d", "[a-z]", "[A-Z]", "[@:/]"))


def positions_named(name: str, names: Sequence[str]) -> list[int]:
    """The columns with this name or, if there is none, with it in another letter case."""
    exact = [at for at, other in enumerate(names) if other == name]
    return exact or [at for at, other in enumerate(names) if other.casefold() == name.casefold()]


def choose_columns(sample: FirstRows, options: EdgeOptions) -> EdgeColumns:
    names = sample.names or [""] * sample.width
    used = [at for at in range(sample.width) if names[at] or any(row[at] for row in sample.rows)]
    free = [at for at in used if at not in sample.index]
    weight = None
    if options.weight is not None and options.weight != "auto":
        weight = _position(sample, "weight", options.weight)
    elif options.weight and len(headed := positions_named("weight", names)) == 1:
        weight = headed[0]
    free = [at for at in free if at != weight]
    if options.source is not None and options.target is not None:
        ids = (
            _position(sample, "source", options.source),
            _position(sample, "target", options.target),
        )
        weight = None if options.weight == "auto" and weight in ids else weight
    else:
        ids = _plain_ends(sample, free, weight, options)
    if len({*ids, weight}) < 3:
        raise sample.question("source=, target= and weight= must be different columns.")
    others = [at for at in free if at not in ids]
    weight_is_open = weight is None and not options.states_weight
    if weight_is_open and _has_dictionaries(sample) and sample.rows[0][2] != "{}":
        raise sample.question(
            "The edges' attributes are in Python dictionaries.",
            "To do without weights, pass weight=None. To keep them, in Python:",
            f"    A = streamsvd.as_operator(networkx.read_edgelist({str(sample.place)!r}))",
        )
    if weight_is_open and _possible_weights(sample, others):
        problem = "A column of numbers may be the edges' weights."
        raise _ask(sample, problem, ids, others, options, {}, _AS_TABLE * (not sample.names))
    if _are_two_kinds(sample, ids, options):
        first, second = (names[at] for at in ids)
        raise sample.question(
            f"{first!r} and {second!r} may be two kinds of thing, whose ids must be kept apart.",
            "If they are, pass bipartite=True.",
            "If an id means the same node in both, pass directed=False or directed=True.",
        )
    weight = None if options.duplicates == "count" else weight
    return EdgeColumns(ids, weight, [names[at] or at for at in used if at not in (*ids, weight)])


def require_same_columns(first: FirstRows, other: FirstRows, same_separator: bool = True) -> None:
    """The order and the letter case of named columns may differ, if the names give the ends."""

    def columns(sample: FirstRows) -> object:
        names = [
            name.lower() for at, name in enumerate(sample.names or []) if at not in sample.index
        ]
        return (sorted(names) if known_ends(names) else names) or sample.width

    if columns(first) != columns(other) or not (other.names or same_separator):
        names = list(first.names) if first.names else f"{first.width} with no names"
        raise other.question(
            f"Its columns or its separator differ from those of {first.place}, which has {names}.",
            "The files of one input must agree. Name only the files of edges, in a list or a glob.",
        )


def _plain_ends(
    sample: FirstRows, free: Sequence[int], weight: int | None, options: EdgeOptions
) -> tuple[int, int]:
    names = [sample.names[at] for at in free] if sample.names else []
    if ends := known_ends(names):
        return free[ends[0]], free[ends[1]]
    if sample.names and sample.index and (ends := known_ends(sample.names)):
        stated = {"source": sample.column(ends[0]), "target": sample.column(ends[1])}
        others = [at for at in free if at not in ends and weight is None]
        raise _ask(
            sample, "An end of the edges is in the index.", ends, others, options, stated, ""
        )
    if len(free) < 2:
        way_out = "If the fields are not cut where they should be, pass sep=."
        if sample.index:
            way_out = "An index is no end of an edge unless source= and target= name it."
        raise sample.question("An edge list needs two columns of ids.", way_out)
    first_two, likely = (free[0], free[1]), _likely_ends(sample, free)
    if _has_dictionaries(sample):
        return first_two
    # Ends and then a weight is the order of every format, so to state the weight settles them.
    only_numbers = weight is None and all(map(sample.holds_numbers, free[2:]))
    settled = options.states_weight and (weight == free[1] + 1 or only_numbers)
    if any(_holds_fractions(sample, at) for at in first_two):
        problem = "These numbers look like measurements, and not like the ids of nodes."
        if sample.labelled and likely == first_two:  # only text can be an id such as 1.5
            raise sample.question(problem, _AS_TABLE)
    elif len(free) == 2 or (likely == first_two and (are_twins(names) or settled)):
        return first_two
    else:
        problem = f"Nothing says which two of the {sample.width} columns are the ends of an edge."
    if len(free) > _MOST_ATTRIBUTES and all(map(sample.holds_numbers, free)):
        raise sample.question(problem, _AS_TABLE, "For edges, pass source=, target= and weight=.")
    ends_options = {"source": sample.column(likely[0]), "target": sample.column(likely[1])}
    others = [at for at in free if at not in likely and weight is None]
    raise _ask(sample, problem, likely, others, options, ends_options, _AS_TABLE)


def _ask(
    sample: FirstRows,
    problem: str,
    ids: tuple[int, int],
    others: Sequence[int],
    options: EdgeOptions,
    ends: dict[str, Column],
    last_way: str,
) -> InputError:
    """One error for all that is open, in which each way out is complete."""
    answer = {**sample.settings, **ends}
    if two_kinds := _are_two_kinds(sample, ids, options):
        answer["bipartite"] = True
    edges = f"For edges from column {ids[0]} to column {ids[1]}"
    weights = [] if options.states_weight else _possible_weights(sample, others)
    ways = [
        f"{edges} with weights in column {at}, pass {spelled(**answer, weight=sample.column(at))}."
        for at in weights[:3]
    ]
    unweighted = f" without weights, pass {spelled(**answer, weight=None)}."
    ways.append(edges + (unweighted if weights else f", pass {spelled(**answer)}."))
    if not (two_kinds or options.bipartite or options.directed):
        ways.append(
            "Add bipartite=True if the ends are two kinds of thing, as users and films are."
        )
    return sample.question(problem, *ways, *filter(None, [last_way]))


def _likely_ends(sample: FirstRows, free: Sequence[int]) -> tuple[int, int]:
    """Two columns of words that share ids, or else the first two that could hold ids."""
    able = [at for at in free if not (_holds_fractions(sample, at) or _counts_rows(sample, at))]
    words = {at: set(sample.values(at)) for at in able[:12] if not sample.holds_numbers(at)}
    shared = {(a, b): len(words[a] & words[b]) for a, b in combinations(words, 2)}
    if any(count > 1 for count in shared.values()):
        return next(pair for pair, count in shared.items() if 2 * count > max(shared.values()))
    first, second, *_ = able if len(able) > 1 else free
    return first, second


def _possible_weights(sample: FirstRows, columns: Sequence[int]) -> list[int]:
    """Those that hold numbers, or that may do so below a long run of gaps."""
    unseen = [at for at in columns if len(sample.rows) > 100 and not sample.values(at)]
    return [
        at for at in columns if sample.holds_numbers(at) and not _counts_rows(sample, at)
    ] + unseen


def _has_dictionaries(sample: FirstRows) -> bool:
    """Whether two ids are followed by attributes, as NetworkX writes them."""
    return sample.width > 2 and {row[2][:2] for row in sample.rows} in ({"{}"}, {"{'"})


def _counts_rows(sample: FirstRows, column: int) -> bool:
    values = sample.values(column)
    if len(values) < (20 if column else 3) or not values[0].isdecimal():
        return False
    return values == [str(int(values[0]) + step) for step in range(len(values))]


def _holds_fractions(sample: FirstRows, column: int) -> bool:
    values = sample.values(column)
    if not all(map(is_number, values)):
        return False
    fractions = sum(float(value.replace(",", ".")) % 1 > 0 for value in values)
    # In a frame, a few fractions are bad rows.
    return fractions > (len(values) / 2 if sample.labelled else 0)


def _are_two_kinds(sample: FirstRows, ids: tuple[int, int], options: EdgeOptions) -> bool:
    """Whether the ends have names such as ``author_id`` and ``paper_id``, and nothing is stated."""
    if not sample.names or options.bipartite is not None or options.directed is not None:
        return False
    names = [sample.names[at] for at in ids]
    if known_ends(names) or any(map(are_twins, permutations(names))):
        return False
    people = any(re.match("user|customer", name, re.IGNORECASE) for name in names)
    return people or all(re.search(r"[\W_](?i:id)$|[a-z]I[dD]$", name) for name in names)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _position(sample: FirstRows, option: str, column: Column) -> int:
    names = sample.names or []
    if isinstance(column, int) and not (sample.labelled and str(column) in names):
        if 0 <= column < sample.width:
            return column
        problem = f"is not among the {sample.width} columns, which count from 0"
    elif len(found := positions_named(str(column), names)) == 1:
        return found[0]
    else:
        problem = f"must name exactly one of the columns {list(names)}"
    raise sample.question(f"{option}={column!r} {problem}.")

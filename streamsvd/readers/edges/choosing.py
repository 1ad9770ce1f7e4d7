"""Which columns are an edge's ends and its weight. What is not stated or plain is a question."""

from collections.abc import Sequence

from streamsvd.readers.edges.names import known_ends, positions_named, twin_ends
from streamsvd.readers.edges.options import Column, EdgeOptions
from streamsvd.readers.edges.questions import Questions, likely_ends
from streamsvd.readers.edges.samples import EdgeColumns, FirstRows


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
    if weight is None and not options.states_weight:
        Questions(sample, options, free).require_no_weights(ids)
    Questions(sample, options, []).require_one_kind(ids)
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
    questions = Questions(sample, options, free if weight is None else [])
    if sample.names and (ends := known_ends(sample.names)) and set(ends) & set(sample.index):
        raise questions.about_ends("An end of the edges is in the index.", ends)
    if len(free) < 2:
        way_out = "If the fields are not cut where they should be, pass sep=."
        if sample.index:
            way_out = "An index is no end of an edge unless source= and target= name it."
        raise sample.question("An edge list needs two columns of ids.", way_out)
    twins, likely = twin_ends(names), likely_ends(sample, free)
    first_two = (free[twins[0]], free[twins[1]]) if twins else (free[0], free[1])
    likely = first_two if set(likely) == set(first_two) else likely
    if any(map(sample.holds_fractions, first_two)):
        raise questions.about_ends("These numbers look like measurements, not like ids.", likely)
    # Ends and then a weight is the order of every format, so to state the weight settles them.
    only_numbers = weight is None and all(map(sample.holds_numbers, free[2:]))
    settled = twins or (options.states_weight and (weight == free[1] + 1 or only_numbers))
    if len(free) == 2 or sample.has_dictionaries or (settled and likely == first_two):
        return first_two
    problem = f"Nothing says which two of the {sample.width} columns are the ends of an edge."
    raise questions.about_ends(problem, likely)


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

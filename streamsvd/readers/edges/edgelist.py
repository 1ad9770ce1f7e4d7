"""Reading an edge list into a sparse matrix."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from streamsvd.errors import InputError
from streamsvd.ingest.appending import append_to
from streamsvd.ingest.numbering import number_ids, number_with_stored
from streamsvd.ingest.parts import Parsed, ParsedPart, read_entries
from streamsvd.ingest.pipeline import Prepared, Recipe, StorePath, ingest
from streamsvd.ingest.stages import Stages
from streamsvd.operators.stored import SparseMatrix
from streamsvd.readers.edges.history import (
    IngestHistory,
    require_appendable,
    require_new_frame,
    unseen_files,
)
from streamsvd.readers.edges.ids import SPREADSHEET_ERRORS
from streamsvd.readers.edges.options import Column, EdgeOptions
from streamsvd.readers.edges.records import parse_text
from streamsvd.readers.edges.samples import EdgeSource, FirstRows
from streamsvd.readers.edges.sniffing import (
    HASHTAG_ADVICE,
    require_no_labels,
    require_no_partitions,
    sniff_edges,
)
from streamsvd.readers.edges.strays import refuse_strays, refuse_words_among_numbers
from streamsvd.readers.frames import is_arrow, is_batched, is_dask_frame, is_pandas
from streamsvd.readers.text.files import find_files, identity_of, is_parquet
from streamsvd.readers.text.lines import line_error
from streamsvd.runtime.cluster import require_visible
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import job
from streamsvd.runtime.settings import setting
from streamsvd.storage.arrays import Panel
from streamsvd.storage.group import Store
from streamsvd.storage.ids import TextIds, read_ids
from streamsvd.storage.manifest import is_store
from streamsvd.storage.placing import recover_store

Parser = Callable[[Location], Parsed]

_COUNTS = ("lines", "records", "comments", "blank_lines", "header_lines", "bad_lines")


def read_edgelist(
    edges: Any,
    *,
    store: StorePath = None,
    overwrite: bool = False,
    append: bool = False,
    directed: bool | None = None,
    bipartite: bool | None = None,
    source: Column | None = None,
    target: Column | None = None,
    weight: Column | None = "auto",
    duplicates: str = "auto",
    symmetrize: str = "auto",
    dtype: DTypeLike | None = None,
    mixed_ids: bool | None = None,
    sep: str | None = None,
    header: bool | str = "auto",
    skip_lines: int = 0,
    skip_footer: int | None = None,
    comments: str | None = "auto",
    decimal: str | None = None,
    encoding: str | None = None,
    on_bad_lines: str = "error",
    storage_options: dict[str, Any] | None = None,
) -> SparseMatrix:
    """Read an edge list as a sparse matrix, in one pass and within the memory limit.

    Edges and ids are sorted through scratch, so neither needs to fit in memory. Where the input
    could mean two things, the error shows its first rows and the options that settle it.

    Parameters
    ----------
    edges
        A path, URL, folder or glob, or a list of them, of Parquet files or of text files (plain,
        gzip, bz2, xz or zstd); a pandas, Dask, Polars or Arrow frame, a lazy frame or an Arrow
        reader; or a list of tuples, or an array, with a row for each edge.
    store
        Where to keep the matrix. One made from the same inputs and options is reused. Without a
        store, the matrix is in scratch for as long as anything uses it.
    overwrite
        Read the input again, and replace the store once the new one is complete.
    append
        Add these edges to the `store`, if there is one, as if one call had read everything. Give
        the options that made it. Files that it already holds are left out, with a warning.
    directed, bipartite
        By default the graph is undirected, unless a KONECT first line says otherwise. In a
        bipartite graph, sources are rows and targets are columns, with ids of their own.
    source, target
        Names, or positions from 0, of the two columns of ids. They are needed unless there are only
        two columns, or a header names the ends, as source and target or from and to do.
    weight
        Name or position of the weights, or None for none. ``"auto"`` takes a column headed weight,
        and asks about any other column of numbers.
    duplicates : {"auto", "sum", "count", "mean", "max", "last", "error"}
        What an edge that is listed twice means. With ``"auto"``, unweighted repeats collapse and
        weighted ones add, except that in a bipartite list they are an error.
    symmetrize : {"auto", "sum", "mean", "max"}
        How the weights of an undirected edge that is listed in both directions combine. With
        ``"auto"`` they add, unless every edge is listed both ways with equal weights, when each
        counts once. If that is so for most edges but not for all, it is an error.
    dtype : {"float32", "float64"}, optional
        By default, float32 with no weights or with float32 ones, and otherwise float64.
    mixed_ids
        Whether a text file's column of whole numbers may hold a few other ids, which makes all ids
        text. By default those are an error.
    sep
        One character, ``"::"``, ``"tab"`` or ``"whitespace"``. By default the first lines decide.
    header : {"auto", True, False}
        Whether each text file has a line of column names.
    skip_lines
        Lines to pass over at the top of each text file.
    skip_footer
        Lines to leave out at the end of each text file, not counting blank ones. By default there
        are none, with an error if the last line looks like a footer.
    comments
        Characters that start a comment line, or None. ``"auto"`` means ``#`` and ``%``, with an
        error if such a line looks like an edge between text ids.
    decimal : {".", ","}, optional
        The decimal mark. By default a point, or in a file with semicolons either.
    encoding
        The encoding of text files, if it is not UTF-8.
    on_bad_lines : {"error", "skip"}
        Whether a line or row that cannot be read stops the ingest, or is counted and left out.
        More than a tenth of a file's lines are never left out.
    storage_options
        Passed to fsspec for URLs, and never saved.

    Returns
    -------
    Operator
        With the ids, in ascending order, as `row_ids` and `col_ids`, and counts in `report`.
    """
    given = {name: value for name, value in locals().items() if name in EdgeOptions.__annotations__}
    options, edges, identity = EdgeOptions(**given), _pairs_as_frame(edges), None
    if append and (store is None or overwrite):
        raise InputError("append=True needs store=, and cannot go with overwrite=True.")
    if not (is_pandas(edges) or is_dask_frame(edges) or _is_stream(edges)):
        edges = find_files(edges, storage_options, encoding)
        identity = identity_of(edges, asdict(options))
    # Other frames have no identity: a lazy one need not change when its files do.
    elif is_pandas(edges) and (store is not None or setting("checkpoint") is not None):
        from streamsvd.readers.edges.columns import frame_fingerprint

        identity = {"inputs": frame_fingerprint(edges, options)} | asdict(options)
    if append and store is not None:
        recover_store(place := Location.of(store, storage_options))
        if is_store(place):
            return SparseMatrix(_append(Store(place), edges, options, identity))
    inspect = partial(edge_recipe, edges, options, store is not None, identity)
    return SparseMatrix(ingest(inspect, identity, store, overwrite, storage_options))


def _append(
    earlier: Store, edges: Any, options: EdgeOptions, identity: dict[str, Any] | None
) -> Store:
    require_appendable(earlier)
    if not isinstance(edges, list):
        require_new_frame(earlier, identity)
    elif not (edges := unseen_files(earlier, edges)):
        return earlier
    with job("ingest"):
        return append_to(earlier, edge_recipe(edges, options, True, identity, earlier))


def edge_recipe(
    edges: Any,
    options: EdgeOptions,
    lasting: bool = False,
    identity: dict[str, Any] | None = None,
    earlier: Store | None = None,
) -> Recipe:
    """How to read a frame or a list of `InputFile`, judged from their first rows.

    A `lasting` store remembers its input. The edges may join those of an `earlier` one.
    """
    name, sources, parse = _inspect(edges, options)
    weighted = {source.columns.weight is not None for source in sources}
    if len(weighted) > 1:
        raise InputError(f"Only some of {name} have weights. Pass weight=None to ignore them.")
    structure = _structure(name, sources, options)
    merging = options.merging(structure, any(weighted))
    double = any(weighted) and not all(source.single_precision for source in sources)
    double |= earlier is not None and earlier.attributes["dtype"] == "float64"
    dtype = np.dtype(options.dtype or (np.float64 if double else np.float32))
    history = IngestHistory.of(structure, any(weighted), options)
    if earlier is not None and sources:
        history = history.continued(earlier, dtype)
    if lasting:
        history = history.with_input(edges if isinstance(edges, list) else [], identity)
    records = sum(source.records for source in sources)
    text_bytes = sum(source.text_bytes for source in sources)
    prepare = partial(_prepare, name, sources, parse, history, options, earlier)
    return Recipe(prepare, merging, dtype, int(records), text_bytes)


def first_rows(files: Any, options: EdgeOptions) -> FirstRows | None:
    """The start of the first of a list of `InputFile`, whichever its columns are. None if empty."""
    unasked = replace(options, source=0, target=1, weight=None, bipartite=True)
    return next((source.sample for source in _inspect(files[:1], unasked)[1]), None)


def _pairs_as_frame(edges: Any) -> Any:
    """Edges listed in memory, as tuples or the rows of an array, become a frame."""
    listed = isinstance(edges, list) and edges and isinstance(edges[0], tuple | list)
    if not (listed or (isinstance(edges, np.ndarray) and edges.ndim == 2)):
        return edges
    if isinstance(edges, np.ndarray) and len(edges) == 2 and edges.shape[1] > 3:
        raise InputError(
            f"This array has 2 rows of {edges.shape[1]:,}, and each row is taken for an edge. If "
            "each column is an edge, pass its transpose, edges.T."
        )
    import pandas as pd

    return pd.DataFrame(edges)


def _is_stream(edges: Any) -> bool:
    return not is_pandas(edges) and (is_arrow(edges) or is_batched(edges))


def _inspect(edges: Any, options: EdgeOptions) -> tuple[str, list[EdgeSource], Parser]:
    """What to call the input, what each of its files says, and what parses them all."""
    if not isinstance(edges, list):
        from streamsvd.readers.edges import columns

        if _is_stream(edges):
            source = columns.inspect_stream(edges, options)
            return "the frame", [source], partial(columns.parse_stream, source)
        source = columns.inspect_frame(edges, options)
        return "the frame", [source], partial(columns.parse_frame, source)
    require_visible(edges[0].location, "the input")
    parse: Callable[..., Parsed] = parse_text
    if is_parquet(edges):
        from streamsvd.readers.edges.columns import inspect_parquet, parse_parquet

        edges, parse = [file for file in edges if file.format == "parquet"], parse_parquet
        sources = inspect_parquet(edges, options)
    else:
        sources = []
        for file in edges:
            if found := sniff_edges(file, options, sources[0] if sources else None):
                sources.append(found)
        if sources:
            require_no_labels(sources, options)
            require_no_partitions(edges, sources[0], options)
    name = str(edges[0]) if len(edges) == 1 else f"the {len(edges)} files from {edges[0]}"
    return name, sources, partial(parse, [source.layout for source in sources])


def _structure(name: str, sources: Sequence[EdgeSource], options: EdgeOptions) -> str:
    if options.bipartite or options.directed:
        return "bipartite" if options.bipartite else "directed"
    denied = {kind for kind in ("directed", "bipartite") if getattr(options, kind) is False}
    declared = {source.structure for source in sources if source.structure} - denied
    if len(declared) > 1:
        raise InputError(f"{name} declare different kinds of graph: {sorted(declared)}.")
    return declared.pop() if declared else "undirected"


def _prepare(
    name: str,
    sources: Sequence[EdgeSource],
    parse: Parser,
    history: IngestHistory,
    options: EdgeOptions,
    earlier: Store | None,
    stages: Stages,
) -> Prepared:
    parsed = stages.run("parse", parse)
    parts, examples = [ParsedPart(*part) for part in parsed["parts"]], parsed["examples"]
    sides = {"row_ids": ("nodes", [0, 1])}
    if history.structure == "bipartite":
        sides = {"row_ids": ("rows", [0]), "col_ids": ("columns", [1])}
    known = {key: read_ids(earlier, key, 0) for key in sides} if earlier else {}
    knows_text = any(isinstance(ids, TextIds) for ids in known.values())
    has_text = not parts or knows_text or any(any(part.text_bytes) for part in parts)
    if options.comments == "auto" and "edgelike comment" in examples:
        _refuse_edgelike_comment(has_text, *examples["edgelike comment"])
    if not parts:
        raise InputError(f"There are no edges in {name}.")
    for key, ids in known.items():
        _refuse_text_among_integers(ids, sides[key][1], parts, name, examples)
    if "files" in parsed and not (options.mixed_ids or known):
        refuse_words_among_numbers(sources, parsed)

    numbered, stored = {}, {}
    for key, (side, columns) in sides.items():
        if known:
            found = number_with_stored(stages, side, parts, columns, known[key])
            numbered[key], stored[key] = found
        else:
            numbered[key] = number_ids(stages, side, parts, columns)
    rows, targets = numbered["row_ids"], numbered.get("col_ids", numbered["row_ids"])
    report = {"input": name, "structure": history.structure} | _report(sources, parsed, has_text)
    if earlier is not None:
        report = _continued_report(earlier, report)
    weights = None if sources[0].columns.weight is None else stages.folder / "parse"
    prepared = Prepared(
        shape=(rows.ids.shape[0], targets.ids.shape[0]),
        loaders=[
            partial(read_entries, rows.lookup, targets.lookup, weights, part) for part in parts
        ],
        counts=[part.size for part in parts],
        report=report,
        ids={key: numbering.ids for key, numbering in numbered.items()},
        history=history.as_json(earlier),
        stored=stored,
    )
    # Once the edges have been relabelled, this was passed and the parsed ones are gone.
    if "files" in parsed and "relabel" not in stages.resumed:
        with stages.timed("ids"):
            refuse_strays(prepared, sources, parsed["files"], options)
    return prepared


def _report(sources: Sequence[EdgeSource], parsed: Parsed, has_text: bool) -> dict[str, Any]:
    counts = sum((source.counts for source in sources), Counter(parsed["counts"]))
    report: dict[str, Any] = {kind: counts[kind] for kind in _COUNTS}
    ignored = (column for source in sources for column in source.columns.ignored)
    report["ignored_columns"] = list(dict.fromkeys(ignored))
    if names := sources[0].sample.names:
        report["id_columns"] = [names[at] for at in sources[0].columns.ids]
    examples = parsed["examples"]
    if "bad line" in examples:
        report["first_bad_line"] = "{}, line {}".format(*examples["bad line"])
    if has_text and "text id" in examples:
        report["text_ids_from"] = "{}, line {}".format(*examples["text id"])
    return report


def _continued_report(earlier: Store, report: dict[str, Any]) -> dict[str, Any]:
    before: dict[str, Any] = earlier.attributes["report"]
    ends = before.get("id_columns", [])
    if report["structure"] != "undirected" and report.get("id_columns") == ends[::-1] != ends:
        raise InputError(
            f"The edges of {earlier.location} go from {ends[0]!r} to {ends[1]!r}, and the new ones "
            f"would go the other way. Pass source={ends[0]!r}, target={ends[1]!r}."
        )
    totals = {kind: before[kind] + report[kind] for kind in _COUNTS}
    ignored = list(dict.fromkeys(before["ignored_columns"] + report["ignored_columns"]))
    return report | before | totals | {"ignored_columns": ignored, "last_appended": report["input"]}


def _refuse_text_among_integers(
    stored: Panel,
    columns: Sequence[int],
    parts: Sequence[ParsedPart],
    name: str,
    examples: dict[str, Any],
) -> None:
    texts = [column for column in columns if any(part.text_bytes[column] for part in parts)]
    if not texts or isinstance(stored, TextIds):
        return
    problem = (
        "The store's ids are integers, and text ids would put its rows in another order. Correct "
        "the new ids, or ingest everything again, with overwrite=True."
    )
    if found := [examples[kind] for at in texts if (kind := f"text ids {at}") in examples]:
        file, number, text = min(found)
        raise line_error(file, number, text, problem)
    raise InputError(f"There are text ids in {name}. {problem}")


def _refuse_edgelike_comment(among_text: bool, file: str, number: int, text: str) -> None:
    if text.startswith(SPREADSHEET_ERRORS):
        problem = "Its first field is missing. Correct it, or pass comments='#%' to leave it out."
        raise line_error(file, number, text, problem)
    if among_text:
        problem = f"It looks like an edge. {HASHTAG_ADVICE} If it is a comment, pass comments='#%'."
        raise line_error(file, number, text, problem)

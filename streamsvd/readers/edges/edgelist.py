"""Reading an edge list into a sparse matrix."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from streamsvd.errors import InputError
from streamsvd.ingest.numbering import Lookup, number_ids
from streamsvd.ingest.parts import Part, with_weights
from streamsvd.ingest.pipeline import Estimate, Prepared, Recipe, StorePath, checked_dtype, ingest
from streamsvd.ingest.sorting import Block
from streamsvd.ingest.stages import Stages
from streamsvd.operators.sparse import SparseMatrix
from streamsvd.readers.edges.options import Column, EdgeOptions
from streamsvd.readers.edges.records import parse_text
from streamsvd.readers.edges.sniffing import HASHTAG_ADVICE, sniff_edges
from streamsvd.readers.text.files import InputFile, find_files, identity_of
from streamsvd.readers.text.lines import estimate_lines, line_error
from streamsvd.runtime.cluster import require_visible
from streamsvd.runtime.location import Location
from streamsvd.runtime.settings import setting

_COUNTS = ("lines", "records", "comments", "blank_lines", "header_lines", "bad_lines")


def read_edgelist(
    edges: Any,
    *,
    store: StorePath = None,
    overwrite: bool = False,
    directed: bool | None = None,
    bipartite: bool | None = None,
    source: Column | None = None,
    target: Column | None = None,
    weight: Column | None = "auto",
    duplicates: str = "auto",
    symmetrize: str = "auto",
    dtype: DTypeLike | None = None,
    sep: str | None = None,
    header: bool | str = "auto",
    skip_lines: int = 0,
    comments: str | None = "auto",
    decimal: str | None = None,
    encoding: str | None = None,
    on_bad_lines: str = "error",
    storage_options: dict[str, Any] | None = None,
) -> SparseMatrix:
    """Read an edge list as a sparse matrix, in one pass and within the memory limit.

    Edges and ids are sorted through scratch, so neither needs to fit in memory.

    Parameters
    ----------
    edges
        A path, URL, folder or glob, or a list of them, of Parquet files or of text files (plain,
        gzip, bz2, xz or zstd); a pandas or Dask frame; or a list of tuples, or an array, with a
        row for each edge.
    store
        Where to keep the matrix. One made from the same inputs and options is reused. Without a
        store, the matrix is in scratch for as long as anything uses it.
    overwrite
        Read the input again, and replace the store once the new one is complete.
    directed, bipartite
        By default the graph is undirected, unless a KONECT first line says otherwise. In a
        bipartite graph, sources are rows and targets are columns, with ids of their own.
    source, target
        Names, or positions from 0, of the two columns of ids. By default, columns with names
        such as source and target or from and to, and otherwise the first two.
    weight
        Name or position of the weights, or None for none. ``"auto"`` takes a column headed weight.
    duplicates : {"auto", "sum", "count", "mean", "max", "last", "error"}
        What an edge that is listed twice means. With ``"auto"``, unweighted repeats collapse and
        weighted ones add, except that in a bipartite list they are an error.
    symmetrize : {"auto", "sum", "mean", "max"}
        How the weights of an undirected edge that is listed in both directions combine. With
        ``"auto"`` they add, unless the whole list is its own mirror image, when each counts once.
    dtype : {"float32", "float64"}, optional
        By default, float32 with no weights or with float32 ones, and otherwise float64.
    sep
        One character, ``"tab"`` or ``"whitespace"``. By default it is found from the first lines.
    header : {"auto", True, False}
        Whether each text file has a line of column names.
    skip_lines
        Lines to pass over at the top of each text file.
    comments
        Characters that start a comment line, or None. ``"auto"`` means ``#`` and ``%``, with an
        error if such a line looks like an edge between text ids.
    decimal : {".", ","}, optional
        The decimal mark. By default a point, or in a file with semicolons either.
    encoding
        Of text files, if not UTF-8.
    on_bad_lines : {"error", "skip"}
        Whether a line or row that cannot be read stops the ingest, or is counted and left out.
    storage_options
        Passed to fsspec for URLs, and never saved.

    Returns
    -------
    SparseMatrix
        With the ids, in ascending order, as `row_ids` and `col_ids`, and counts in `report`.
    """
    given = {name: value for name, value in locals().items() if name in EdgeOptions.__annotations__}
    options, edges = _options(given), _pairs_as_frame(edges)
    files = None if _is_frame(edges) else find_files(edges, storage_options, encoding)
    identity = None
    if files is not None:
        identity = identity_of(files, asdict(options))
    elif store is not None or setting("checkpoint") is not None:
        identity = _frame_identity(edges, options)
    inspect = partial(_recipe, edges if files is None else files, options)
    return SparseMatrix.from_store(ingest(inspect, identity, store, overwrite, storage_options))


def estimate_ingest(edges: Any, **options: Any) -> dict[str, int]:
    """The rough size of what `read_edgelist` would do with these arguments, from first lines.

    Returns ``records``, ``input_bytes``, ``scratch_bytes`` and ``store_bytes``.
    """
    unused = ("store", "overwrite", "storage_options")
    checked = _options({name: value for name, value in options.items() if name not in unused})
    files = (
        []
        if _is_frame(edges)
        else find_files(edges, options.get("storage_options"), checked.encoding)
    )
    estimate = _recipe(files or edges, checked).estimate
    return asdict(estimate) | {"input_bytes": sum(file.size or 0 for file in files)}


@dataclass
class _Input:
    """What the inputs' headers say. The sets have a member for each answer that a file gave."""

    name: str
    parse: Callable[[Location], dict[str, Any]]
    weighted: set[bool]
    records: float
    text_bytes: float
    ignored: list[Column]
    single_precision: bool = False
    structures: set[str] = field(default_factory=set)
    counts: Counter[str] = field(default_factory=Counter)


def _options(given: dict[str, Any]) -> EdgeOptions:
    if given.get("dtype") is not None:
        given["dtype"] = checked_dtype(given["dtype"]).name
    return EdgeOptions(**given)


def _pairs_as_frame(edges: Any) -> Any:
    """Edges listed in memory, as tuples or the rows of an array, become a frame."""
    listed = isinstance(edges, list) and edges and isinstance(edges[0], tuple | list)
    if not (listed or (isinstance(edges, np.ndarray) and edges.ndim == 2)):
        return edges
    import pandas as pd

    return pd.DataFrame(edges)


def _is_frame(edges: Any) -> bool:
    library = {kind.__module__.partition(".")[0] for kind in type(edges).__mro__}
    return bool(library & {"pandas", "dask"}) and hasattr(edges, "columns")


def _frame_identity(frame: Any, options: EdgeOptions) -> dict[str, Any] | None:
    from streamsvd.readers.edges import columns as edge_tables

    if not edge_tables.is_pandas(frame):  # its name need not change when its files do
        return None
    layout = edge_tables.frame_layout(frame, options)
    return {"inputs": edge_tables.frame_fingerprint(frame, layout)} | asdict(options)


def _recipe(edges: Any, options: EdgeOptions) -> Recipe:
    if _is_frame(edges):
        found = _table_input(edges, [], options)
    else:
        require_visible(edges[0].location, "the input")
        parquet = [file for file in edges if file.format == "parquet"]
        if text := parquet and [file for file in edges if file.size and file.format != "parquet"]:
            raise InputError(f"{parquet[0]} is Parquet and {text[0]} is not. Read one kind.")
        found = _table_input(None, parquet, options) if parquet else _text_input(edges, options)
    if len(found.weighted) > 1:
        raise InputError(
            f"Only some of {found.name} have weights. Pass weight=None to ignore them."
        )
    if options.bipartite or options.directed:
        structure = "bipartite" if options.bipartite else "directed"
    else:
        denied = {name for name in ("directed", "bipartite") if getattr(options, name) is False}
        structures = found.structures - denied or {"undirected"}
        if len(structures) > 1:
            raise InputError(
                f"{found.name} declare different kinds of graph: {sorted(structures)}."
            )
        structure = structures.pop()
    has_weights = any(found.weighted)
    merging = options.merging(structure, has_weights)
    double = has_weights and not found.single_precision
    dtype = np.dtype(options.dtype or (np.float64 if double else np.float32))
    estimate = Estimate.of(found.records, merging.weighted, dtype, found.text_bytes)
    return Recipe(partial(_prepare, found, structure, options), merging, dtype, estimate)


def _name(files: Sequence[InputFile]) -> str:
    return str(files[0]) if len(files) == 1 else f"the {len(files)} files from {files[0]}"


def _text_input(files: Sequence[InputFile], options: EdgeOptions) -> _Input:
    heads = [head for file in files if (head := sniff_edges(file, options)) is not None]
    lines = [estimate_lines(head.layout.file, head.line_bytes) for head in heads]
    return _Input(
        _name(files),
        partial(parse_text, [head.layout for head in heads]),
        {head.layout.weight_column is not None for head in heads},
        sum(lines),
        sum(count * head.text_id_bytes for count, head in zip(lines, heads, strict=True)),
        [column for head in heads for column in head.ignored],
        structures={head.structure for head in heads if head.structure},
        counts=sum((head.counts for head in heads), Counter()),
    )


def _table_input(frame: Any, files: Sequence[InputFile], options: EdgeOptions) -> _Input:
    from streamsvd.readers.edges import columns as edge_tables

    if files:
        layouts = [edge_tables.parquet_layout(file, options) for file in files]
        parse = partial(edge_tables.parse_parquet, layouts)
    else:
        layouts = [edge_tables.frame_layout(frame, options)]
        parse = partial(edge_tables.parse_frame, frame, layouts[0])
    return _Input(
        _name(files) if files else "the frame",
        parse,
        {layout.weighted for layout in layouts},
        sum(sum(layout.row_groups) for layout in layouts),
        sum(layout.text_bytes for layout in layouts),
        [column for layout in layouts for column in layout.ignored],
        all(layout.single_precision for layout in layouts),
    )


def _prepare(found: _Input, structure: str, options: EdgeOptions, stages: Stages) -> Prepared:
    parsed = stages.run("parse", found.parse)
    parts, examples = [Part(*part) for part in parsed["parts"]], parsed["examples"]
    has_text = not parts or any(any(part.text_bytes) for part in parts)
    if options.comments == "auto" and has_text and "edgelike comment" in examples:
        problem = f"It looks like an edge. {HASHTAG_ADVICE} If it is a comment, pass comments='#%'."
        raise line_error(*examples["edgelike comment"], problem)  # type: ignore[call-arg]
    if not parts:
        raise InputError(f"There are no edges in {found.name}.")

    if structure == "bipartite":
        rows = number_ids(stages, "rows", parts, [0])
        columns = number_ids(stages, "columns", parts, [1])
        ids = {"row_ids": rows.ids, "col_ids": columns.ids}
    else:
        rows = columns = number_ids(stages, "nodes", parts, [0, 1])
        ids = {"row_ids": rows.ids}
    counts = found.counts + Counter(parsed["counts"])
    report: dict[str, Any] = {"input": found.name, "structure": structure}
    report |= {name: counts[name] for name in _COUNTS}
    report["ignored_columns"] = list(dict.fromkeys(found.ignored))
    if "bad line" in examples:
        report["first_bad_line"] = "{}, line {}".format(*examples["bad line"])
    if has_text and "text id" in examples:
        report["text_ids_from"] = "{}, line {}".format(*examples["text id"])
    weights = stages.folder / "parse" if any(found.weighted) else None
    loaders = [partial(_load, rows.lookup, columns.lookup, weights, part) for part in parts]
    shape = rows.ids.shape[0], columns.ids.shape[0]
    return Prepared(shape, loaders, [part.size for part in parts], report, ids, ["parse"])


def _load(rows: Lookup, columns: Lookup, folder: Location | None, part: Part) -> Iterator[Block]:
    blocks = zip(rows.positions(part, 0), columns.positions(part, 1), strict=True)
    return with_weights(blocks, folder, part)

"""The parse stage for edges that are in columns already: Parquet, and frames of any library."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamsvd.errors import InputError
from streamsvd.ingest.parts import Edges, Parsed, combined, kept_ids, write_parts
from streamsvd.ingest.stages import batches
from streamsvd.kernels.spans import Array, cut
from streamsvd.readers.edges.choosing import choose_columns, require_same_columns
from streamsvd.readers.edges.ids import (
    SKIP_ADVICE,
    TOO_MANY_ADVICE,
    null_ids,
    numeric_ends,
    require_few_skipped,
    too_many,
)
from streamsvd.readers.edges.names import known_ends
from streamsvd.readers.edges.options import EdgeOptions
from streamsvd.readers.edges.samples import EdgeSource, FirstRows
from streamsvd.readers.frames import arrow_batches, arrow_columns, is_pandas, kind_of, read_footer
from streamsvd.readers.tables.indexes import index_columns
from streamsvd.readers.tables.sources import parquet_parts
from streamsvd.readers.text.files import InputFile
from streamsvd.readers.text.numbers import decimal_numbers
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import current_plan, run, run_on_chunks

# As many as the lines by which a text file is judged.
_SAMPLED_ROWS = 200


@dataclass(frozen=True)
class ColumnLayout:
    """The columns to read from `data`, a `ParquetPart`, a frame or Arrow batches.

    `names` are of the source, the target and any weight. `numeric_ids` says of each end whether it
    starts with numbers.
    """

    data: Any
    names: list[str]
    numeric_ids: Sequence[bool]
    skip_bad: bool


def inspect_parquet(files: Sequence[InputFile], options: EdgeOptions) -> list[EdgeSource]:
    sources: list[EdgeSource] = []
    for file, (part, schema) in zip(files, parquet_parts(files), strict=True):
        if not part.n_rows:
            continue
        plan, top = current_plan(), slice(0, min(part.n_rows, _SAMPLED_ROWS))
        if sources and schema.names == sources[0].sample.names:
            sample = replace(sources[0].sample, place=file)
        else:
            # One column at a time, since each brings its dictionary page.
            columns = [next(part.batches([name], top, top.stop))[0] for name in schema.names]
            sample = _arrow_sample(file, schema, columns, options)
        if sources:
            require_same_columns(sources[0].sample, sample)
        source = _inspect(sample, part, schema.types, options)
        # Data pages are small, but Arrow holds a dictionary page as read, unpacked and decoded.
        groups = read_footer(file.location)[2]
        pages = max(_dictionary_bytes(group, source.layout.names) for group in groups)
        plan.require(3 * pages * min(plan.threads, len(groups)), f"Reading a row group of {file}")
        text_bytes = sum(8 * ("string" in str(schema.types[at])) for at in source.columns.ids)
        sources.append(replace(source, records=part.n_rows, text_bytes=text_bytes * part.n_rows))
    return sources


def inspect_frame(frame: Any, options: EdgeOptions) -> EdgeSource:
    """For pandas and Dask. Of a Dask frame, this may compute the first partition."""
    if is_pandas(frame):
        return replace(_inspect_top(frame, frame.head(_SAMPLED_ROWS), options), records=len(frame))
    names = list(map(str, frame.columns))
    has_ends = len(names) == 2 or options.source is not None or known_ends(names)
    if has_ends and all(dtype.kind in "iuf" for dtype in frame.dtypes):
        # A partition may cost a whole shuffle, and only a question needs its rows.
        with suppress(InputError):
            return _inspect_top(frame, frame._meta, options)
    top = run_on_chunks("parse", lambda rows, _: rows.head(_SAMPLED_ROWS), frame, first_only=True)
    return _inspect_top(frame, top[0], options)


def _inspect_top(frame: Any, top: Any, options: EdgeOptions) -> EdgeSource:
    """Where `top` has no rows, the types of its columns must do."""
    names, columns = list(map(str, top.columns)), arrow_columns(top)
    index = [at for at, name in enumerate(names) if name == "Unnamed: 0"]
    sample = _sample("The frame", names, columns, index)
    _refuse_ends_in_index([str(name) for name in top.index.names], sample, options)
    return _inspect(sample, frame, [column.type for column in columns], options)


def inspect_stream(frame: Any, options: EdgeOptions) -> EdgeSource:
    """For Arrow and Polars. The layout has the batches, which can be read only once."""
    stream = arrow_batches(frame)
    if (first := next(filter(len, stream), None)) is None:
        raise InputError("There are no edges in the frame.")
    schema, top = first.schema, first[:_SAMPLED_ROWS]
    sample = _arrow_sample("The frame", schema, top.columns, options)
    source = _inspect(sample, chain([first], stream), schema.types, options)
    return replace(source, records=len(frame) if hasattr(frame, "__len__") else 0)


def frame_fingerprint(frame: Any, options: EdgeOptions) -> str:
    """A hash of the columns that are read from a pandas frame."""
    from pandas.util import hash_pandas_object

    positions = inspect_frame(frame, options).columns.positions
    digest = hashlib.sha256(str(frame.dtypes.iloc[positions].tolist()).encode())
    for rows in cut(slice(0, len(frame)), 1 << 18):
        digest.update(hash_pandas_object(frame.iloc[rows, positions], index=False).to_numpy())
    return digest.hexdigest()


def parse_parquet(layouts: Sequence[ColumnLayout], folder: Location) -> Parsed:
    size, items = current_plan().part_bytes, []
    for layout in layouts:
        bounds = np.cumsum([0, *layout.data.sizes]).tolist()
        for groups in batches(layout.data.sizes, size // 8):
            if bounds[groups.start] < bounds[groups.stop]:
                items.append((layout, slice(bounds[groups.start], bounds[groups.stop])))
    results = run("parse", partial(_parse_groups, folder, size), list(enumerate(items)))
    counts = {str(layout.data.file): Counter[str]() for layout in layouts}
    for (layout, _), result in zip(items, results, strict=True):
        counts[str(layout.data.file)].update(result["counts"])
    for file in counts:
        require_few_skipped(file, counts[file])
    return combined(results)


def parse_stream(source: EdgeSource, folder: Location) -> Parsed:
    size = current_plan().part_bytes
    blocks = (
        batch.select(source.columns.positions)[rows].columns
        for batch in source.layout.data
        for rows in cut(slice(0, len(batch)), _batch_rows(size))
    )
    parse = partial(_parse, blocks, source.layout, "The frame", 0, folder, "0")
    return _of_frame(run("parse", parse, [size], local=True))


def parse_frame(source: EdgeSource, folder: Location) -> Parsed:
    frame, positions, size = source.layout.data, source.columns.positions, current_plan().part_bytes
    parse = partial(_parse_rows, replace(source.layout, data=None), folder, size)
    if not is_pandas(frame):
        return _of_frame(run_on_chunks("parse", parse, frame.iloc[:, positions]))
    step = max(min(len(frame) // current_plan().threads + 1, size // 2), size // 16, 1)

    def parse_span(rows: slice) -> Parsed:
        return parse(frame.iloc[rows, positions], None, rows.start)

    return _of_frame(run("parse", parse_span, cut(slice(0, len(frame)), step), local=True))


def _of_frame(results: Iterable[Parsed]) -> Parsed:
    parsed = combined(results)
    require_few_skipped("The frame", parsed["counts"])
    return parsed


def _arrow_sample(
    place: object, schema: Any, columns: Sequence[Any], options: EdgeOptions
) -> FirstRows:
    """pandas saves its index as columns, or only describes it if it is a range."""
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    stored = [schema.names.index(name) for name in index_columns(schema)]
    sample = _sample(place, schema.names, columns, stored)
    ranges = [str(level["name"]) for level in index if isinstance(level, dict)]
    _refuse_ends_in_index(ranges, sample, options)
    return sample


def _refuse_ends_in_index(levels: list[str], sample: FirstRows, options: EdgeOptions) -> None:
    names = list(sample.names or [])
    asked = set(levels) & set(options.column_names) - set(names)
    if asked or (options.source is None and known_ends(levels + names) and not known_ends(names)):
        raise sample.question(
            f"Its index, {levels}, is not read.",
            "If the index holds ends of edges, make it a column in Python with reset_index().",
        )


def _sample(
    place: object, names: Sequence[str], columns: Sequence[Any], index: Sequence[int]
) -> FirstRows:
    def text(column: Any) -> list[str]:
        if not len(column):
            return ["0" if kind_of(column.type) == "number" else "text"]
        return ["" if value is None else str(value) for value in column.to_pylist()]

    rows = list(map(list, zip(*map(text, columns), strict=False)))
    return FirstRows(place, len(names), names, rows, index, labelled=True)


def _inspect(
    sample: FirstRows, data: Any, types: Sequence[Any], options: EdgeOptions
) -> EdgeSource:
    chosen = choose_columns(sample, options)
    names = [(sample.names or [])[at] for at in chosen.positions]
    single = types[chosen.positions[-1]] in (pa.float32(), pa.float16())
    skip_bad = options.on_bad_lines == "skip"
    layout = ColumnLayout(data, names, numeric_ends(sample, chosen.ids), skip_bad)
    return EdgeSource(layout, sample, chosen, 0, single_precision=single)


def _dictionary_bytes(group: Any, names: Sequence[str]) -> float:
    chunks = [group.column(index) for index in range(group.num_columns)]
    return sum(
        (chunk.data_page_offset - chunk.dictionary_page_offset)
        * (chunk.total_uncompressed_size / max(chunk.total_compressed_size, 1))
        for chunk in chunks
        if chunk.path_in_schema in names and chunk.dictionary_page_offset
    )


def _batch_rows(part_size: int) -> int:
    return min(max(part_size // 128, 16), 1 << 16)


def _parse_groups(
    folder: Location, size: int, item: tuple[int, tuple[ColumnLayout, slice]]
) -> Parsed:
    index, (layout, rows) = item
    blocks = layout.data.batches(layout.names, rows, _batch_rows(size))
    return _parse(blocks, layout, str(layout.data.file), rows.start, folder, str(index), size)


def _parse_rows(
    layout: ColumnLayout,
    folder: Location,
    size: int,
    rows: Any,
    partition: int | None,
    first: int = 0,
) -> Parsed:
    """A Dask frame's `partition`, or the rows of a pandas frame from number `first`."""
    place = "The frame" if partition is None else f"Partition {partition} of the frame"
    spans = cut(slice(0, len(rows)), _batch_rows(size))
    blocks = (arrow_columns(rows.iloc[span]) for span in spans)
    return _parse(blocks, layout, place, first, folder, str(partition or first), size)


def _parse(
    blocks: Iterable[list[Any]],
    layout: ColumnLayout,
    place: str,
    first_row: int,
    folder: Location,
    prefix: str,
    size: int,
) -> Parsed:
    counts = Counter[str]()

    def edges() -> Iterator[Edges]:
        for block in blocks:
            columns, bad = [], np.zeros((len(block), len(block[0])), bool)
            for index, (name, array) in enumerate(zip(layout.names, block, strict=True)):
                array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
                array = _decoded(array) if pa.types.is_dictionary(array.type) else array
                convert = _weights if index == 2 else partial(_ids, layout.numeric_ids[index])
                column, bad[index] = convert(array, f"{place}: column {name!r}")
                columns.append(column)
            good = np.asarray(~bad.any(axis=0))
            if not good.all():
                row = int(good.argmin())
                if not layout.skip_bad:
                    index = int(bad[:, row].argmax())
                    kind = (
                        "a finite number" if index == 2 else "a name, or a whole number below 2^53"
                    )
                    many = too_many(
                        int((~good).sum()), first_row + counts["lines"] + int(good.sum())
                    )
                    raise InputError(
                        f"{place}, row {first_row + counts['lines'] + row} (counting from 0): "
                        f"{layout.names[index]!r} is {block[index][row].as_py()!r}, not {kind}. "
                        + (TOO_MANY_ADVICE if many else SKIP_ADVICE)
                    )
                columns = [kept_ids(column, good) for column in columns]
            kept = len(columns[0])
            counts.update(lines=len(good), records=kept, bad_lines=len(good) - kept)
            yield Edges(columns[:2], columns[2] if len(columns) == 3 else None)

    return Parsed(parts=write_parts(edges(), folder, prefix, size), counts=counts, examples={})


def _decoded(categories: Any) -> Any:
    values = categories.dictionary
    # Arrow cannot take from string views, which Polars uses.
    return (values.cast(pa.large_string()) if _is_text(values) else values).take(categories.indices)


def _is_text(array: Any) -> bool:
    return array.type in (pa.string(), pa.large_string(), pa.string_view(), pa.null())


def _ids(numeric: bool, array: Any, column: str) -> tuple[Any, Array]:
    """A column as int64 or as text, and which of its rows hold no id."""
    if array.type == pa.uint64() and (pc.max(array).as_py() or 0) >= 2**63:
        array = array.cast(pa.large_string())
    if pa.types.is_integer(array.type):
        missing = array.is_null().to_numpy(zero_copy_only=False)
        return (array.fill_null(0) if array.null_count else array).to_numpy().astype(
            np.int64
        ), missing
    if pa.types.is_floating(array.type):  # what integers become in pandas beside a gap
        numbers = array.to_numpy(zero_copy_only=False)
        exact = np.abs(numbers) < 2 ** (np.finfo(numbers.dtype).nmant + 1)
        whole = exact & (numbers == np.round(numbers))
        return np.where(whole, numbers, 0).astype(np.int64), ~whole
    if _is_text(array):
        text = array.cast(pa.large_string()).fill_null("")
        return text, (pc.binary_length(text).to_numpy() == 0) | null_ids(text, numeric)
    raise InputError(f"{column} has type {array.type}. Convert it to integers or text.")


def _weights(array: Any, column: str) -> tuple[Array, Array]:
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    if _is_text(array):
        weights = decimal_numbers(array.cast(pa.large_string()))
    elif any(is_kind(array.type) for is_kind in kinds):
        weights = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    else:
        raise InputError(f"{column} has type {array.type}, but weights must be real numbers.")
    return weights, ~np.isfinite(weights)

"""The parse stage for edges that are in columns already: Parquet, pandas and Dask."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamsvd.errors import InputError
from streamsvd.ingest.parts import Edges, Parsed, combined, kept_ids, write_parts
from streamsvd.ingest.stages import batches
from streamsvd.kernels.spans import Array, cut
from streamsvd.readers.edges.options import (
    EdgeOptions,
    EdgeSource,
    refuse_unnamed_numbers,
    select_columns,
)
from streamsvd.readers.frames import arrow_columns, is_pandas, read_footer
from streamsvd.readers.text.files import InputFile
from streamsvd.readers.text.numbers import decimal_numbers
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import current_plan, run, run_on_chunks

_NUMBERS = ("int", "uint", "float", "double")
_SINGLE_PRECISION = ("float", "float32", "halffloat", "float16")


@dataclass(frozen=True)
class ColumnLayout:
    """The columns to read from `data`, a `ParquetPart` or a frame: source, target and weight."""

    data: Any
    names: list[str]
    skip_bad: bool


def inspect_parquet(file: InputFile, options: EdgeOptions) -> EdgeSource:
    part, schema, groups = read_footer(file.location)
    # pandas puts its index last, where it cannot be taken for the first two columns.
    source = _inspect(file, part, schema.names, list(map(str, schema.types)), options)
    # Data pages are small, but Arrow holds a dictionary page as read, unpacked and decoded.
    pages = max((_dictionary_bytes(group, source.layout.names) for group in groups), default=0)
    plan = current_plan()
    plan.require(3 * pages * min(plan.threads, len(groups)), f"Reading a row group of {file}")
    text_columns = sum("string" in str(schema.types[at]) for at in source.columns.ids)
    return replace(source, records=part.n_rows, text_bytes=8 * text_columns * part.n_rows)


def inspect_frame(frame: Any, options: EdgeOptions) -> EdgeSource:
    labels, types = list(frame.columns), [str(dtype).lower() for dtype in frame.dtypes]
    # An integer is a label where the frame has it as one, and otherwise a position.
    given = {name: getattr(options, name) for name in ("source", "target", "weight")}
    by_label = {name: str(at) for name, at in given.items() if isinstance(at, int) and at in labels}
    options = replace(options, **by_label)  # type: ignore[arg-type]
    source = _inspect("The frame", frame, list(map(str, labels)), types, options)
    return replace(source, records=len(frame) if is_pandas(frame) else 0)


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
    return combined(run("parse", partial(_parse_groups, folder, size), list(enumerate(items))))


def parse_frame(source: EdgeSource, folder: Location) -> Parsed:
    frame, positions, size = source.layout.data, source.columns.positions, current_plan().part_bytes
    parse = partial(_parse_rows, replace(source.layout, data=None), folder, size)
    if not is_pandas(frame):
        return combined(run_on_chunks("parse", parse, frame.iloc[:, positions]))
    step = max(min(len(frame) // current_plan().threads + 1, size // 2), size // 16, 1)

    def parse_span(rows: slice) -> Parsed:
        return parse(frame.iloc[rows, positions], None, rows.start)

    return combined(run("parse", parse_span, cut(slice(0, len(frame)), step), local=True))


def _inspect(
    place: object, data: Any, names: Sequence[str], types: Sequence[str], options: EdgeOptions
) -> EdgeSource:
    try:
        chosen = select_columns(names, len(names), options)
        for at, name in enumerate(names):
            if name == str(at) and at not in chosen.ids and types[at].startswith(_NUMBERS):
                refuse_unnamed_numbers(at, chosen, options)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    selected = [names[at] for at in chosen.positions]
    single = types[chosen.positions[-1]].partition("[")[0] in _SINGLE_PRECISION
    layout = ColumnLayout(data, selected, options.on_bad_lines == "skip")
    return EdgeSource(layout, chosen, 0, single_precision=single)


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
                array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
                convert = _weights if index == 2 else _ids
                column, bad[index] = convert(array, f"{place}: column {name!r}")
                columns.append(column)
            good = np.asarray(~bad.any(axis=0))
            if not good.all():
                row = int(good.argmin())
                if not layout.skip_bad:
                    index = int(bad[:, row].argmax())
                    kind = "a finite number" if index == 2 else "a whole number below 2^53, or text"
                    raise InputError(
                        f"{place}, row {first_row + counts['lines'] + row} (counting from 0): "
                        f"{layout.names[index]!r} is {block[index][row].as_py()!r}, not {kind}. "
                        "Correct it, or pass on_bad_lines='skip'."
                    )
                columns = [kept_ids(column, good) for column in columns]
            kept = len(columns[0])
            counts.update(lines=len(good), records=kept, bad_lines=len(good) - kept)
            yield Edges(columns[:2], columns[2] if len(columns) == 3 else None)

    return Parsed(parts=write_parts(edges(), folder, prefix, size), counts=counts, examples={})


def _is_text(array: Any) -> bool:
    return array.type in (pa.string(), pa.large_string(), pa.string_view(), pa.null())


def _ids(array: Any, column: str) -> tuple[Any, Array]:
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
        return text, pc.binary_length(text).to_numpy() == 0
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

"""The parse stage for edges that are in columns already: Parquet, pandas and Dask."""

import hashlib
import json
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamsvd.errors import InputError
from streamsvd.ingest.parts import Edges, kept_ids, part_bytes, write_parts
from streamsvd.ingest.stages import batches
from streamsvd.kernels.spans import Array
from streamsvd.operators.table.parts import open_parquet
from streamsvd.readers.edges.options import Column, EdgeOptions, select_columns, unnamed_numbers
from streamsvd.readers.edges.records import decimal_numbers
from streamsvd.readers.text.files import InputFile
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import current_plan, run


@dataclass(frozen=True)
class TableLayout:
    """The columns to read from a file or a frame: source, target and perhaps weight.

    `row_groups` has the rows of each, and `text_bytes` is a guess at the size of text ids.
    """

    file: InputFile | None
    names: list[str]
    positions: list[int]
    ignored: list[Column]
    single_precision: bool
    skip_bad: bool
    row_groups: Sequence[int] = ()
    text_bytes: int = 0

    @property
    def weighted(self) -> bool:
        return len(self.names) == 3


def parquet_layout(file: InputFile, options: EdgeOptions) -> TableLayout:
    with open_parquet(file.location) as parquet:
        schema, metadata = parquet.schema_arrow, parquet.metadata
    # pandas puts its index last, where it cannot be taken for the first two columns.
    columns = [(field.name, str(field.type)) for field in schema]
    layout = _layout(file, columns, options)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    rows, plan = [group.num_rows for group in groups], current_plan()
    # Data pages are small, but Arrow holds a dictionary page as read, unpacked and decoded.
    pages = max((_dictionary_bytes(group, layout.names) for group in groups), default=0)
    plan.require(3 * pages * min(plan.threads, len(groups)), f"Reading a row group of {file}")
    text_columns = sum("string" in columns[position][1] for position in layout.positions[:2])
    return replace(layout, row_groups=rows, text_bytes=8 * text_columns * sum(rows))


def frame_layout(frame: Any, options: EdgeOptions) -> TableLayout:
    labels = list(frame.columns)
    # An integer is a label where the frame has it as one, and otherwise a position.
    given = {name: getattr(options, name) for name in ("source", "target", "weight")}
    by_label = {name: str(at) for name, at in given.items() if isinstance(at, int) and at in labels}
    columns = [(str(label), str(dtype).lower()) for label, dtype in frame.dtypes.items()]
    layout = _layout(None, columns, replace(options, **by_label))  # type: ignore[arg-type]
    return replace(layout, row_groups=[len(frame)] if is_pandas(frame) else [])


def is_pandas(frame: Any) -> bool:
    return isinstance(frame, sys.modules["pandas"].DataFrame)


def frame_fingerprint(frame: Any, layout: TableLayout) -> str:
    """A hash of the columns that are read from a pandas frame."""
    from pandas.util import hash_pandas_object

    digest = hashlib.sha256(str(frame.dtypes.iloc[layout.positions].tolist()).encode())
    for start in range(0, len(frame), 1 << 18):
        rows = frame.iloc[start : start + (1 << 18), layout.positions]
        digest.update(hash_pandas_object(rows, index=False).to_numpy())
    return digest.hexdigest()


def parse_parquet(layouts: Sequence[TableLayout], folder: Location) -> dict[str, Any]:
    size = part_bytes()
    items = [(one, groups) for one in layouts for groups in batches(one.row_groups, size // 8)]
    return _combined(run("parse", partial(_parse_groups, folder, size), list(enumerate(items))))


def parse_frame(frame: Any, layout: TableLayout, folder: Location) -> dict[str, Any]:
    size = part_bytes()
    if not is_pandas(frame):
        # Dask computes the frame's own graph, which may hold shuffles or persisted partitions.
        task = partial(_parse_partition, layout, folder, size)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Dask annotations")  # the dashboard's span
            columns = frame.iloc[:, layout.positions]
            results = columns.map_partitions(task, meta=("result", object), token="parse").compute()
        return _combined(map(json.loads, results))
    step = max(min(len(frame) // current_plan().threads + 1, size // 2), size // 16, 1)
    starts = range(0, len(frame), step)

    def parse(start: int) -> Any:
        blocks = _frame_batches(frame.iloc[start : start + step, layout.positions], size)
        return _parse(blocks, layout, "The frame", start, folder, str(start), size)

    return _combined(run("parse", parse, starts, local=True))


def _layout(
    file: InputFile | None, columns: Sequence[tuple[str, str]], options: EdgeOptions
) -> TableLayout:
    """`columns` has each one's name and the name of its type."""
    names = [name for name, _ in columns]
    try:
        chosen = select_columns(names, len(names), options)
        for position, (name, kind) in enumerate(columns):
            unnamed = name == str(position) and position not in chosen.ids and chosen.weight is None
            numeric = kind.startswith(("int", "uint", "float", "double"))
            if unnamed and numeric and (problem := unnamed_numbers(position, options)):
                raise InputError(problem)
    except InputError as error:
        raise InputError(f"{file or 'The frame'}: {error}") from None
    positions = [*chosen.ids, *([] if chosen.weight is None else [chosen.weight])]
    single = columns[positions[-1]][1].partition("[")[0] in (
        "float",
        "float32",
        "halffloat",
        "float16",
    )
    selected = [names[position] for position in positions]
    skip_bad = options.on_bad_lines == "skip"
    return TableLayout(file, selected, positions, chosen.ignored, single, skip_bad)


def _dictionary_bytes(group: Any, names: Sequence[str]) -> float:
    chunks = [group.column(index) for index in range(group.num_columns)]
    return sum(
        (chunk.data_page_offset - chunk.dictionary_page_offset)
        * (chunk.total_uncompressed_size / max(chunk.total_compressed_size, 1))
        for chunk in chunks
        if chunk.path_in_schema in names and chunk.dictionary_page_offset
    )


def _combined(results: Iterable[Any]) -> dict[str, Any]:
    parts, counts = [], Counter[str]()
    for made, counted in results:
        parts += made
        counts.update(counted)
    return {"parts": parts, "counts": dict(counts), "examples": {}}


def _batch_rows(part_size: int) -> int:
    return min(max(part_size // 128, 16), 1 << 16)


def _parse_groups(folder: Location, size: int, item: tuple[int, tuple[TableLayout, range]]) -> Any:
    index, (layout, groups) = item

    def blocks() -> Iterator[list[Any]]:
        assert layout.file is not None
        with open_parquet(layout.file.location) as parquet:
            for batch in parquet.iter_batches(
                _batch_rows(size), list(groups), layout.names, use_threads=False
            ):
                yield [batch.column(name) for name in layout.names]

    first = sum(layout.row_groups[: groups.start])
    return _parse(blocks(), layout, str(layout.file), first, folder, str(index), size)


def _parse_partition(
    layout: TableLayout, folder: Location, size: int, frame: Any, partition_info: Any = None
) -> Any:
    number = partition_info["number"]
    place = f"Partition {number} of the frame"
    result = _parse(_frame_batches(frame, size), layout, place, 0, folder, str(number), size)
    return sys.modules["pandas"].Series([json.dumps(result)], name="result", dtype=object)


def _frame_batches(frame: Any, size: int) -> Iterator[list[Any]]:
    for start in range(0, len(frame), _batch_rows(size)):
        rows = frame.iloc[start : start + _batch_rows(size)]
        yield [_to_arrow(column) for _, column in rows.items()]


def _to_arrow(column: Any) -> Any:
    try:
        array = pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # objects of several types, such as 7 and "seven"
        array = pa.array(column.astype(object).map(str, na_action="ignore"), from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _parse(
    blocks: Iterable[list[Any]],
    layout: TableLayout,
    place: str,
    first_row: int,
    folder: Location,
    prefix: str,
    size: int,
) -> Any:
    counts = Counter[str]()

    def edges() -> Iterator[Edges]:
        for block in blocks:
            columns, bad = [], np.zeros((len(block), len(block[0])), bool)
            for index, (name, array) in enumerate(zip(layout.names, block, strict=True)):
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
            yield Edges(columns[:2], columns[2] if layout.weighted else None)

    return write_parts(edges(), folder, prefix, size), counts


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

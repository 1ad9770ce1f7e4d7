"""Named panels as a table: CSV, Parquet, Zarr or a DataFrame, a block at a time."""

import csv
import glob
import io
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from streamsvd.errors import InputError, StoreError, warn
from streamsvd.kernels.spans import Array
from streamsvd.runtime.disks import writing_to
from streamsvd.runtime.location import Location
from streamsvd.runtime.locks import exclusive
from streamsvd.runtime.progress import stage
from streamsvd.runtime.scheduler import job
from streamsvd.storage.arrays import Panel, row_bytes, total_bytes
from streamsvd.storage.ids import TextIds
from streamsvd.storage.outputs import note_written, require_file_place
from streamsvd.storage.placing import require_writable
from streamsvd.storage.records import Record, RecordFormat

SUFFIXES = (".csv", ".tsv", ".parquet", ".zarr")
# What a spreadsheet would run. Plain names such as @alice or -x-ray are left as they are.
_FORMULA = r"^[\t\r ]*(=|[-+@].*[^\p{L}\p{M}\p{N}_.\- ])"


def require_output(path: str | os.PathLike[str] | Location, overwrite: bool = True) -> Location:
    """Refuse, before any work, a place that `write_columns` could not write."""
    location = Location.of(path).for_writing()
    if not location.url.lower().endswith(SUFFIXES):
        raise InputError(f"The name {location} must end in one of {', '.join(SUFFIXES)}.")
    if location.url.lower().endswith(".zarr"):
        require_writable(location, overwrite, "columns")
    else:
        require_file_place(location, overwrite)
    return location


def write_columns(
    path: str | os.PathLike[str] | Location,
    columns: Mapping[str, Panel],
    *,
    overwrite: bool = True,
) -> None:
    """Write panels of one length in the format that the name's ending gives, whole or not at all.

    In a table, a panel ``name`` of two dimensions becomes ``name_0``, ``name_1``, ... In CSV, text
    that a spreadsheet would take for a formula gets a leading apostrophe.
    """
    location = require_output(path, overwrite)
    suffix = location.url.lower().rpartition(".")[2]
    with stage(f"Writing {location.name}"), job("write"):
        if suffix == "zarr":
            RecordFormat("columns").write(location, Record(panels=columns), overwrite)
            return
        with output_file(location) as file:
            if suffix == "parquet":
                _write_parquet(file, _tables(columns))
            else:
                _write_text(file, _tables(columns), "," if suffix == "csv" else "\t")


def write_parquet_files(files: Mapping[Location, Mapping[str, Panel]], metadata: str) -> None:
    """`write_columns` for files that belong together. None is replaced until all are written."""
    with stage("Writing the vectors"), job("write"), ExitStack() as stack:
        for location, columns in files.items():
            with stack.enter_context(output_file(location)) as file:
                _write_parquet(file, _tables(columns), metadata)


def to_frame(columns: Mapping[str, Panel]) -> Any:
    """The table that `write_columns` would write, as a DataFrame, which must fit in memory."""
    import pyarrow as pa

    with job("load") as running:
        size = 2 * sum(map(total_bytes, columns.values()))
        running.plan.require_locally(size, "A DataFrame of this result (write a file instead)")
        return pa.concat_tables(_tables(columns)).to_pandas()


class ParquetColumns:
    """One column, or a slice of like columns, of a file from `write_parquet_files`."""

    def __init__(self, file: Location, columns: int | slice) -> None:
        import pyarrow.parquet as pq

        with file.open() as stream:
            footer = pq.read_metadata(stream)
        schema = footer.schema.to_arrow_schema()
        self._file, self._flat = file, isinstance(columns, int)
        self._names = [schema.names[columns]] if self._flat else schema.names[columns]
        groups = [footer.row_group(index).num_rows for index in range(footer.num_row_groups)]
        self._bounds = np.cumsum([0, *groups])
        self.shape = (footer.num_rows,) if self._flat else (footer.num_rows, len(self._names))
        self.dtype = schema.empty_table()[self._names[0]].to_numpy().dtype
        self.metadata = _own_metadata(schema)

    def read(self, start: int, stop: int) -> Array:
        import pyarrow.parquet as pq

        first = int(np.searchsorted(self._bounds, start, side="right")) - 1
        groups = range(first, int(np.searchsorted(self._bounds, stop)))
        with self._file.open() as stream:
            reader = pq.ParquetFile(stream, page_checksum_verification=True)
            if _own_metadata(reader.schema_arrow) != self.metadata:
                raise StoreError(f"{self._file} was replaced after it was opened. Open it again.")
            table = reader.read_row_groups(groups, self._names, use_threads=False)
        arrays = [
            column.to_numpy() for column in table.slice(start - self._bounds[first], stop - start)
        ]
        return np.asarray(arrays[0] if self._flat else np.column_stack(arrays))


def is_own_parquet(file: Location) -> bool:
    """Whether `write_parquet_files` wrote this file."""
    import pyarrow.parquet as pq

    with suppress(ValueError), file.open() as stream:
        return bool(_own_metadata(pq.read_schema(stream)))
    return False


def _own_metadata(schema: Any) -> str:
    return str((schema.metadata or {}).get(b"streamsvd", b"").decode())


def _tables(columns: Mapping[str, Panel]) -> Iterator[Any]:
    import pyarrow as pa

    n_rows = next(iter(columns.values())).shape[0]
    step = min(max((1 << 23) // max(sum(map(row_bytes, columns.values())), 1), 1), 1 << 18)
    for start in range(0, max(n_rows, 1), step):
        stop, arrays = min(start + step, n_rows), {}
        for name, panel in columns.items():
            if isinstance(panel, TextIds):
                arrays[name] = panel.read_arrow(start, stop)
            elif len(panel.shape) == 1:
                arrays[name] = _arrow(panel.read(start, stop))
            else:
                for index, column in enumerate(panel.read(start, stop).T):
                    arrays[f"{name}_{index}"] = _arrow(column)
        yield pa.Table.from_arrays(list(arrays.values()), list(arrays))


def _arrow(values: Array) -> Any:
    import pyarrow as pa

    if values.dtype.kind not in "iuf":
        return pa.array(values)
    # pa.array would import pandas, which takes longer than writing a million rows.
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _write_parquet(file: IO[bytes], tables: Iterator[Any], metadata: str = "") -> None:
    import pyarrow.parquet as pq

    first = next(tables)
    schema = first.schema.with_metadata({"streamsvd": metadata} if metadata else {})
    with pq.ParquetWriter(file, schema, use_dictionary=False, write_page_checksum=True) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _write_text(file: IO[bytes], tables: Iterator[Any], delimiter: str) -> None:
    import pyarrow as pa
    import pyarrow.csv

    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter)
    escaped = 0
    for number, table in enumerate(tables):
        if number == 0:
            header = io.StringIO()
            names = _inert(pa.array(table.column_names))[0].to_pylist() if _risky(table) else None
            csv.writer(header, delimiter=delimiter, lineterminator="\n").writerow(
                names or table.column_names
            )
            file.write(header.getvalue().encode())
        for index, column in enumerate(table.columns):
            if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
                inert, count = _inert(column)
                table, escaped = table.set_column(index, str(index), inert), escaped + count
        pyarrow.csv.write_csv(table, file, options)
    if escaped:
        warn(
            f"{escaped} value(s) that a spreadsheet would run as formulas were written with a "
            "leading apostrophe. Parquet and Zarr keep text exactly.",
        )


@dataclass(frozen=True)
class _Unescaped:
    ids: TextIds
    dtype = np.dtype(object)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ids.shape

    def read(self, start: int, stop: int) -> Array:
        import pyarrow.compute as pc

        text, pattern = self.ids.read_arrow(start, stop), f"(?s)^'({_FORMULA[1:]})"
        return np.asarray(pc.replace_substring_regex(text, pattern, r"\1"), object)


def unescaped(ids: Panel) -> Panel:
    """Ids that were read from our own CSV, without the apostrophes that guarded formulas."""
    return _Unescaped(ids) if isinstance(ids, TextIds) else ids


def _risky(table: Any) -> bool:
    return not all(name[:1].isalnum() for name in table.column_names)


def _inert(text: Any) -> tuple[Any, int]:
    import pyarrow.compute as pc

    pattern = f"(?s)({_FORMULA})"
    count = pc.sum(pc.match_substring_regex(text, pattern)).as_py() or 0
    return (
        pc.replace_substring_regex(text, pattern, r"'\1", max_replacements=1) if count else text
    ), count


@contextmanager
def output_file(location: Location, role: str = "result") -> Iterator[IO[bytes]]:
    """`replacing`, for a file that the user named. It clears up after writers that were killed."""
    location = location.for_writing()
    require_file_place(location, True, role)
    # A lock on an object store would outlive a killed writer.
    with exclusive(location) if location.is_local else nullcontext():
        pattern = glob.escape(location.path) + "." + "[0-9a-f]" * 8 + ".partial"
        for path in location.filesystem.glob(pattern):
            location.beside(path).remove()
        with replacing(location) as file:
            yield file
    note_written(location, role)


@contextmanager
def replacing(location: Location) -> Iterator[IO[bytes]]:
    """A stream for a file that appears whole or not at all."""
    unfinished = location.with_suffix(f".{uuid.uuid4().hex[:8]}.partial")
    try:
        if location.is_local:
            with writing_to(location.path), open(unfinished.path, "wb") as file:
                yield file
            os.replace(unfinished.path, location.path)
        else:
            with unfinished.filesystem.open(unfinished.path, "wb") as file:
                yield file
            location.filesystem.mv(unfinished.path, location.path)
    finally:
        unfinished.remove()

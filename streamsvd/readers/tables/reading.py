"""Tables from CSV, Parquet, Zarr, frames and arrays."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any
from urllib.parse import unquote

import numpy as np

from streamsvd.errors import InputError
from streamsvd.operators.dense.matrix import DenseMatrix
from streamsvd.operators.table.parts import (
    ArrowPart,
    MatrixPart,
    PanelsPart,
    ParquetPart,
    open_parquet,
    write_part,
)
from streamsvd.operators.table.table import Table, require_columns
from streamsvd.panels.sweeps import lazy
from streamsvd.readers.checking import as_labels, is_counted
from streamsvd.readers.opening import as_operator, is_array_file, is_zarr
from streamsvd.readers.tables.layout import TextOptions
from streamsvd.readers.text.dialect import is_number
from streamsvd.readers.text.files import InputFile, find_files
from streamsvd.runtime.cluster import require_visible
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import job
from streamsvd.runtime.scratch import Scratch
from streamsvd.storage.arrays import Panel
from streamsvd.storage.group import Store, is_store
from streamsvd.storage.ids import read_ids

# What pandas and Dask call an index without a name, when they write Parquet.
_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


def read_table(
    source: Any,
    *,
    columns: Sequence[str] | None = None,
    text: Sequence[str] = (),
    missing: Sequence[str] = (),
    sep: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    encoding: str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Table:
    """Open a table of any size, with named columns of numbers or text.

    Parquet and Zarr are read in place on each pass. Text files and Dask frames are read once,
    into scratch. Only a block of rows for each thread is ever in memory.

    Parameters
    ----------
    source
        A path, URL, folder, glob or list of Parquet or CSV files, which may be compressed; a Zarr
        array, or a Zarr group of columns; a pandas, Dask, Polars or Arrow frame; a dict of
        columns; or an array, whose columns are named ``"0"``, ``"1"``, ...
    columns
        The columns to keep. By default, all.
    text
        Columns to take as text although they look like numbers, such as postal codes.
    missing
        Further spellings of a missing value in a text file, such as ``"-99"``. An empty field is
        always missing; ``NA``, ``NaN``, ``null`` and the like are so among numbers.
    sep, header, decimal
        A text file's separator, whether it has column names, and its decimal mark. By default
        they are judged from its first lines.
    thousands
        What sets off thousands in a text file's numbers. By default, nothing does.
    encoding
        Of a text file. By default UTF-8.
    storage_options
        fsspec options for a URL.
    """
    chosen, forced = None if columns is None else _listed(columns), set(_listed(text))
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal must be '.' or ',', not {decimal!r}.")
    if thousands not in (None, ",", ".", " ", "'") or (thousands and thousands == decimal):
        raise InputError("thousands must be a comma, point, space or apostrophe, unlike decimal.")
    if not (header is None or isinstance(header, bool)):
        raise InputError(f"header must be True, False or None, not {header!r}.")
    if chosen == []:
        raise InputError("columns is empty. Name at least one, or leave it out to keep all.")
    is_path = isinstance(source, str | os.PathLike | Location)
    with job("table"):
        if is_path and is_array_file(location := Location.of(source, storage_options)):
            table = _from_saved(location)
        elif is_path or (isinstance(source, list | tuple) and not _is_nested(source)):
            files = find_files(source, storage_options, encoding)
            for file in files:
                require_visible(file.location, "the table")
            if all(file.format != "parquet" for file in files):
                from streamsvd.readers.tables.text import read_text_table

                options = TextOptions(sep, header, decimal, thousands, tuple(_listed(missing)))
                return read_text_table(files, options, chosen, forced)
            table = _from_parquet(files, chosen)
        else:
            table = _from_object(source)
    if missing:
        raise InputError("missing= is for text files. Elsewhere, a null or NaN is missing.")
    table = table.with_text(forced) if forced else table
    return table if chosen is None else table[chosen]


def as_table(x: Any) -> Table:
    """`x` if it is a table, and otherwise ``read_table(x)``."""
    return x if isinstance(x, Table) else read_table(x)


def _listed(names: Any) -> list[str]:
    return list(dict.fromkeys(map(str, [names] if np.isscalar(names) else names)))


def _is_nested(source: Sequence[Any]) -> bool:
    return bool(source) and isinstance(source[0], list | tuple | np.ndarray)


def _from_saved(location: Location) -> Table:
    if is_store(location) and (store := Store(location)).kind == "columns":
        names = dict.fromkeys(name.partition("/")[0] for name in store)
        return _from_panels({name: read_ids(store, name, 0) for name in names}, 1, location)
    if not is_store(location) and is_zarr(location):
        from streamsvd.readers.arrays.zarr_arrays import open_zarr

        return _from_zarr(open_zarr(location), location)
    return _from_object(as_operator(location))


def _from_zarr(node: Any, location: Location | None) -> Table:
    from streamsvd.readers.arrays.zarr_arrays import ZarrVector, from_zarr

    if hasattr(node, "shape") or "encoding-type" in node.attrs:
        return _from_object(from_zarr(node, location))
    arrays = sorted(node.arrays(), key=lambda pair: pair[0])
    what = location or "The Zarr group"
    panels = {name: ZarrVector(array, f"{what}/{name}") for name, array in arrays}
    return _from_panels(panels, max((array.chunks[0] for _, array in arrays), default=1), what)


def _from_panels(panels: Mapping[str, Panel], grain: int, what: object) -> Table:
    """A panel ``name`` of two dimensions becomes the columns ``name_0``, ``name_1``, ..."""
    columns: dict[str, Panel] = {}
    for name, panel in panels.items():
        if len(panel.shape) == 2:
            for at in range(panel.shape[1]):
                columns[f"{name}_{at}"] = lazy(itemgetter((slice(None), at)), panel)
        else:
            columns[name] = panel
    shapes = {panel.shape for panel in columns.values()}
    if len(shapes) != 1 or len(shape := shapes.pop()) != 1:
        raise InputError(f"{what} is not a table: it must hold arrays that are all of one length.")
    kinds = {name: "number" if columns[name].dtype.kind in "biuf" else "text" for name in columns}
    return Table([PanelsPart(columns, shape[0], grain)], kinds)


def _from_object(x: Any) -> Table:
    if isinstance(x, Table):
        return x
    library = type(x).__module__.partition(".")[0]
    if hasattr(x, "dask") and hasattr(x, "columns"):
        return _from_dask(x)
    if library == "zarr":
        return _from_zarr(x, None)
    if isinstance(x, Mapping) or getattr(getattr(x, "dtype", None), "names", None):
        import pandas as pd

        x = pd.DataFrame(x, copy=False)
    if hasattr(x, "iloc") and hasattr(x, "columns"):
        ids = None if is_counted(x.index) else as_labels(x.index)
        return _from_arrow(_pandas_to_arrow(x), ids)
    if hasattr(x, "__arrow_c_stream__") and not hasattr(x, "iloc"):
        import pyarrow as pa

        return _from_arrow(pa.table(x), None)
    A = as_operator(x)
    if not isinstance(A, DenseMatrix):
        raise InputError(f"A table must be dense, which this {type(x).__name__} is not.")
    names = A.col_labels.read(0, A.shape[1])
    positions = {name: at for at, name in enumerate(_distinct(names))}
    kinds = dict.fromkeys(positions, "number")
    return Table([MatrixPart(A.cells, positions)], kinds, A.dtype, A.row_labels)


def _from_arrow(table: Any, row_labels: Any) -> Table:
    _distinct(table.column_names)
    kinds, dtype = _kinds(table.schema)
    if not len(table):
        raise InputError("The table has no rows.")
    return Table([ArrowPart(table.select(list(kinds)))], kinds, dtype, row_labels)


def _pandas_to_arrow(frame: Any) -> Any:
    """Numbers are not copied. A column of mixed objects becomes text."""
    import pyarrow as pa

    names, arrays = _distinct(frame.columns), []
    for name, (_, series) in zip(names, frame.items(), strict=True):
        plain = isinstance(series.dtype, np.dtype)
        if plain and series.dtype.kind == "c":
            raise InputError(f"Column {name!r} holds complex values; only real ones work.")
        try:
            array = pa.array(series, from_pandas=not (plain and series.dtype.kind == "f"))
        except (pa.ArrowException, OverflowError):
            array = pa.array(series.astype("string"))
        if pa.types.is_dictionary(array.type) and _kind(array.type) is None:  # as from pd.cut
            array = pa.array(series.astype("string"))
        arrays.append(array)
    return pa.Table.from_arrays(arrays, names)


def _from_dask(frame: Any) -> Table:
    from streamsvd.readers.arrays.dask_arrays import compute_each

    scratch = Scratch("table")
    with warnings.catch_warnings():  # the job's span only labels tasks, so it may be lost
        warnings.filterwarnings("ignore", "Dask annotations .'span'")
        blocks = frame.to_delayed()
    write = partial(_write_partition, scratch.location)
    written = compute_each("table", write, blocks, range(len(blocks)))
    filled = [(replace(part, scratch=scratch), schema) for part, schema in written if part.n_rows]
    return _from_files(filled, None, "A partition of the frame")


def _write_partition(folder: Location, frame: Any, number: int) -> tuple[ParquetPart, Any]:
    table = _pandas_to_arrow(frame)
    return write_part(folder / str(number), table), table.schema


def _from_parquet(files: Sequence[InputFile], columns: Sequence[str] | None) -> Table:
    import pyarrow as pa

    if other := next((file for file in files if file.format != "parquet"), None):
        raise InputError(f"{other} is not Parquet, as other files here are. Narrow the glob.")
    # Folders named key=value hold the columns by which a data set was partitioned.
    keys = [dict(re.findall(r"/([^/=]+)=([^/]*)(?=/)", str(file))) for file in files]
    varying = [key for key in keys[0] if len({found.get(key) for found in keys}) > 1]
    values = {key: _partition_values([found.get(key) for found in keys]) for key in varying}
    described = []
    for number, file in enumerate(files):
        with open_parquet(file.location) as opened:
            footer, schema = opened.metadata, opened.schema_arrow
        sizes = [footer.row_group(at).num_rows for at in range(footer.num_row_groups)]
        constants = {key: values[key][number] for key in values if key not in schema.names}
        for key, value in constants.items():
            schema = schema.append(pa.field(key, value.type))
        described.append((ParquetPart(file.location, sizes, constants), schema))
    return _from_files([pair for pair in described if pair[0].n_rows], columns, None)


def _partition_values(spelled: Iterable[str | None]) -> Any:
    import pyarrow as pa

    absent = (None, "__HIVE_DEFAULT_PARTITION__")
    values = [None if value in absent else unquote(value or "") for value in spelled]
    numeric = all(is_number(value) and "," not in value for value in values if value is not None)
    return pa.array(values, pa.string()).cast(pa.float64() if numeric else pa.string())


def _from_files(
    described: Sequence[tuple[ParquetPart, Any]], columns: Sequence[str] | None, what: str | None
) -> Table:
    """A table of Parquet files, whose schemas must agree on the `columns`, by default on all."""
    import pyarrow as pa

    if not described:
        raise InputError("The table has no rows.")
    names = columns or list({name: 0 for _, schema in described for name in _kinds(schema)[0]})
    kinds: dict[str, str] = {}
    dtypes = set()
    for part, schema in described:
        _distinct(schema.names)
        require_columns(names, list(_kinds(schema)[0]), what or part.file)
        chosen = pa.schema(
            [schema.field(name) for name in names if schema.field(name).type != pa.null()]
        )
        found, dtype = _kinds(chosen)
        dtypes.add(dtype)
        for name, kind in found.items():
            if kinds.setdefault(name, kind) != kind:
                raise InputError(
                    f"{what or part.file} holds {kind} in column {name!r}, but an earlier one "
                    f"holds {kinds[name]}."
                )
    ordered = {name: kinds.get(name, "number") for name in names}
    return Table([part for part, _ in described], ordered, np.result_type(*dtypes))


def _kinds(schema: Any) -> tuple[dict[str, str], type]:
    """The columns that can be used, and the dtype of those that are numbers."""
    import pyarrow as pa

    found = {field.name: _kind(field.type) for field in schema if not _INDEX.fullmatch(field.name)}
    kinds = {name: kind for name, kind in found.items() if kind}
    types = {field.type for field in schema if kinds.get(field.name) == "number"}
    return kinds, np.float32 if types == {pa.float32()} else np.float64


def _kind(arrow_type: Any) -> str | None:
    """Categories and dates are text. Lists, structs and raw bytes are left out."""
    from pyarrow import types

    if types.is_dictionary(arrow_type):
        return _kind(arrow_type.value_type) and "text"
    numeric = types.is_integer, types.is_floating, types.is_boolean, types.is_decimal, types.is_null
    if any(test(arrow_type) for test in numeric):
        return "number"
    textual = types.is_string, types.is_large_string, types.is_string_view, types.is_temporal
    return "text" if any(test(arrow_type) for test in textual) else None


def _distinct(names: Iterable[Any]) -> list[str]:
    spelled = list(map(str, names))
    for name, count in Counter(spelled).most_common(1):
        if count > 1:
            raise InputError(f"The table has {count} columns named {name!r}. Rename them.")
    return spelled

"""Tables from data that is in columns already: frames, Parquet, panels and matrices."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any
from urllib.parse import unquote

import numpy as np

from streamsvd.errors import InputError
from streamsvd.operators.base import Operator
from streamsvd.operators.table.parts import (
    ArrowPart,
    MatrixPart,
    PanelsPart,
    ParquetPart,
    Part,
    parquet_writer,
    write_part,
)
from streamsvd.operators.table.rows import require_columns
from streamsvd.operators.table.table import Table
from streamsvd.operators.table.views import RenamedPart, RoundedPart
from streamsvd.panels.sweeps import lazy
from streamsvd.readers.arrays.fields import coordinate_ids, open_zarr_dataset
from streamsvd.readers.arrays.zarr_arrays import has_fields, zarr_column
from streamsvd.readers.frames import (
    arrow_batches,
    arrow_columns,
    is_batched,
    is_counted,
    is_dask_frame,
    is_pandas,
    kind_of,
    read_footer,
)
from streamsvd.readers.tables.indexes import index_columns, index_ids
from streamsvd.readers.tables.totals import refuse_totals, without_totals
from streamsvd.readers.text.files import InputFile
from streamsvd.readers.text.numbers import is_number
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import run_on_chunks
from streamsvd.runtime.scratch import Scratch
from streamsvd.storage.arrays import Panel
from streamsvd.storage.group import Store
from streamsvd.storage.ids import Ids, read_ids


def from_column_store(store: Store) -> Table:
    names = dict.fromkeys(name.partition("/")[0] for name in store)
    return _from_panels({name: read_ids(store, name, 0) for name in names}, 1, store.location)


def from_zarr_columns(group: Any, what: object) -> Table:
    """In a group that xarray wrote, the coordinate of the rows gives their ids."""
    arrays, ids = dict(sorted(group.arrays(), key=itemgetter(0))), None
    if has_fields(group):
        dataset = open_zarr_dataset(group, what)
        if len(dataset.sizes) == 1 and (index := next(iter(dataset.indexes), None)):
            ids = Ids(coordinate_ids(dataset, index))
            del arrays[index]
    panels = {name: zarr_column(array, f"{what}/{name}") for name, array in arrays.items()}
    grain = max((array.chunks[0] for array in arrays.values() if array.ndim), default=1)
    return _from_panels(panels, grain, what, ids)


def _from_panels(
    panels: Mapping[str, Panel], grain: int, what: object, ids: Panel | None = None
) -> Table:
    """A panel ``name`` of two dimensions becomes the columns ``name_0``, ``name_1``, ..."""
    columns: dict[str, Panel] = {}
    for name, panel in panels.items():
        if len(panel.shape) == 2:
            for at in range(panel.shape[1]):
                columns[f"{name}_{at}"] = lazy(itemgetter((slice(None), at)), panel)
        else:
            columns[name] = panel
    shapes = {panel.shape for panel in columns.values()}
    if len(shapes) != 1 or len(shapes.pop()) != 1:
        raise InputError(f"{what} is not a table: it must hold arrays that are all of one length.")
    kinds = {name: "number" if columns[name].dtype.kind in "biuf" else "text" for name in columns}
    return Table([PanelsPart(columns, grain)], kinds, row_labels=ids)


def from_matrix(A: Operator) -> Table:
    if isinstance(A, Table):
        return A
    if not A.traits.dense:
        raise InputError(f"A table must be dense, which this is not: {A!r}.")
    names = A.col_labels.read(0, A.shape[1])
    positions = {name: at for at, name in enumerate(_distinct(names))}
    kinds = dict.fromkeys(positions, "number")
    return Table([MatrixPart(A.source, positions)], kinds, A.dtype, A.row_labels)


def from_frame(frame: Any, named: Sequence[str] = (), totals: bool | None = None) -> Table:
    """A frame in memory is used in place. A lazy one or a reader is copied to scratch."""
    import pyarrow as pa

    ids = None
    if is_pandas(frame):
        ids = None if is_counted(frame.index) else Ids(frame.index)
        frame = _pandas_to_arrow(frame)
    described: Sequence[tuple[Part, Any]]
    if is_dask_frame(frame):
        described = _written_partitions(frame)
    elif is_batched(frame) or not hasattr(frame, "schema") or not hasattr(frame, "shape"):
        described = [_written_batches(frame)]
    else:
        table = _usable(frame if isinstance(frame, pa.Table) else pa.table(frame))
        described = [(ArrowPart(table), table.schema)]
    what = "A partition of the frame" if len(described) > 1 else "The frame"
    table = from_parts(described, None, named, what, ids, "the frame" if totals is None else None)
    return without_totals(table, [[part for part, _ in described]]) if totals else table


def _written_batches(source: Any) -> tuple[ParquetPart, Any]:
    tables, scratch = map(_usable, filter(len, arrow_batches(source))), Scratch("table")
    if (first := next(tables, None)) is None:
        raise InputError("The table has no rows. A reader gives its rows only once.")
    file, sizes = scratch.location / "rows", []
    with parquet_writer(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table, row_group_size=len(table))
            sizes.append(len(table))
    return ParquetPart(file, sizes, scratch=scratch), first.schema


def _usable(table: Any) -> Any:
    """Arrow can neither pick rows from Polars' views of text nor write categories of them."""
    import pyarrow as pa

    _distinct(table.column_names)
    index = index_columns(table.schema)
    table = table.select([at.name for at in table.schema if kind_of(at.type) or at.name in index])
    for at, field in enumerate(table.schema):
        if getattr(field.type, "value_type", field.type) == pa.string_view():
            column = table.column(at)
            if pa.types.is_dictionary(field.type):
                column = column.cast(pa.dictionary(field.type.index_type, pa.large_string()))
            table = table.set_column(at, field.name, column.cast(pa.large_string()))
    return table


def _pandas_to_arrow(frame: Any) -> Any:
    import pyarrow as pa

    return pa.Table.from_arrays(arrow_columns(frame), _distinct(frame.columns))


def _written_partitions(frame: Any) -> list[tuple[ParquetPart, Any]]:
    scratch = Scratch("table")
    written = run_on_chunks("table", partial(_write_partition, scratch.location), frame)
    return [(replace(part, scratch=scratch), schema) for part, schema in written]


def _write_partition(folder: Location, frame: Any, number: int) -> tuple[ParquetPart, Any]:
    table, index = _pandas_to_arrow(frame), frame.index
    if type(index).__name__ == "RangeIndex":
        span = {"start": index.start, "stop": index.stop, "step": index.step}
        table = table.replace_schema_metadata({"pandas": json.dumps({"index_columns": [span]})})
    else:
        for level, ids in enumerate(arrow_columns(index.to_frame())):
            table = table.append_column(f"__index_level_{level}__", ids)
    return write_part(folder / str(number), table), table.schema


def parquet_parts(files: Sequence[InputFile]) -> list[tuple[ParquetPart, Any]]:
    """Each file's rows and Arrow schema, with the columns that folders named key=value hold."""
    import pyarrow as pa

    files = [file for file in files if file.format == "parquet"]
    keys = [dict(file.partitions) for file in files]
    varying = [key for key in keys[0] if len({found.get(key) for found in keys}) > 1]
    values = {key: _partition_values([found.get(key) for found in keys]) for key in varying}
    described = []
    for number, file in enumerate(files):
        part, schema, _ = read_footer(file.location)
        constants = {key: values[key][number] for key in values if key not in schema.names}
        for key, value in constants.items():
            schema = schema.append(pa.field(key, value.type))
        described.append((replace(part, constants=constants), schema))
    return described


def _partition_values(spelled: Iterable[str | None]) -> Any:
    import pyarrow as pa

    from streamsvd.readers.tables.codes import first_code

    absent = (None, "__HIVE_DEFAULT_PARTITION__")
    values = [None if value in absent else unquote(value or "") for value in spelled]
    numeric = all(is_number(value) and "," not in value for value in values if value is not None)
    text = pa.array(values, pa.string())
    return text.cast(pa.float64()) if numeric and not first_code(text) else text


def from_parts(
    described: Sequence[tuple[Part, Any]],
    columns: Sequence[str] | None,
    named: Sequence[str],
    what: str | None,
    row_labels: Panel | None = None,
    totals_in: object = None,
) -> Table:
    """Parts whose Arrow schemas must agree on the `columns`, by default on all.

    A pandas index gives the row ids. It is a column too only if it is `named`. With a name
    for the whole in `totals_in`, a last row of totals is refused.
    """
    import pyarrow as pa

    if not (described := [pair for pair in described if pair[0].n_rows]):
        raise InputError("The table has no rows.")
    asked = {name.casefold() for name in [*(columns or []), *named]}
    names: list[str] = []
    kinds: dict[str, str] = {}
    parts: list[Part] = []
    types = set()
    for part, schema in described:
        place = what or str(getattr(part, "file", "The table"))
        _distinct(schema.names)
        index = [name for name in index_columns(schema) if name.casefold() not in asked]
        fields = {at.name: at.type for at in schema if at.name not in index and kind_of(at.type)}
        if not parts:
            names, first = require_columns(columns or fields, list(fields), place), place
        own = require_columns(names, list(fields), place)
        if not columns and len(fields) > len(names):
            require_columns(fields, names, first)
        parts.append(
            part if own == names else RenamedPart(part, dict(zip(names, own, strict=True)))
        )
        for name, arrow_type in zip(names, map(fields.get, own), strict=True):
            if arrow_type == pa.null():
                continue
            if kinds.setdefault(name, kind := str(kind_of(arrow_type))) != kind:
                raise InputError(
                    f"{place} holds {kind} in column {name!r}, but an earlier one holds "
                    f"{kinds[name]}."
                )
            types |= {arrow_type} if kind == "number" else set()
    ordered = {name: kinds.get(name, "number") for name in names}
    dtype = np.float32 if types == {pa.float32()} else np.float64
    table = Table(parts, ordered, dtype, row_labels or index_ids(described))
    if totals_in is not None:
        rounded = [RoundedPart(part, frozenset(table.col_ids)) for part in parts]
        refuse_totals(rounded, ordered, [], totals_in, table.row_labels)
    return table


def _distinct(names: Iterable[Any]) -> list[str]:
    spelled = list(map(str, names))
    for name, count in Counter(spelled).most_common(1):
        if count > 1:
            raise InputError(f"The table has {count} columns named {name!r}. Rename them.")
    return spelled

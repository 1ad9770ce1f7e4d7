"""Tables from data that is in columns already: frames, Parquet, panels and matrices."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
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
    write_part,
)
from streamsvd.operators.table.rows import require_columns
from streamsvd.operators.table.table import Table
from streamsvd.panels.sweeps import lazy
from streamsvd.readers.arrays.zarr_arrays import ZarrVector
from streamsvd.readers.frames import arrow_columns, is_counted, kind_of, read_footer
from streamsvd.readers.text.files import InputFile
from streamsvd.readers.text.numbers import is_number
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import run_on_chunks
from streamsvd.runtime.scratch import Scratch
from streamsvd.storage.arrays import Panel
from streamsvd.storage.group import Store
from streamsvd.storage.ids import Ids, read_ids

# What pandas and Dask call an index without a name, when they write Parquet.
_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


def from_column_store(store: Store) -> Table:
    names = dict.fromkeys(name.partition("/")[0] for name in store)
    return _from_panels({name: read_ids(store, name, 0) for name in names}, 1, store.location)


def from_zarr_columns(group: Any, what: object) -> Table:
    arrays = sorted(group.arrays(), key=lambda pair: pair[0])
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
    if len(shapes) != 1 or len(shapes.pop()) != 1:
        raise InputError(f"{what} is not a table: it must hold arrays that are all of one length.")
    kinds = {name: "number" if columns[name].dtype.kind in "biuf" else "text" for name in columns}
    return Table([PanelsPart(columns, grain)], kinds)


def from_matrix(A: Operator) -> Table:
    if isinstance(A, Table):
        return A
    if not A.traits.dense:
        raise InputError(f"A table must be dense, which this is not: {A!r}.")
    names = A.col_labels.read(0, A.shape[1])
    positions = {name: at for at, name in enumerate(_distinct(names))}
    kinds = dict.fromkeys(positions, "number")
    return Table([MatrixPart(A.source, positions)], kinds, A.dtype, A.row_labels)


def from_pandas(frame: Any) -> Table:
    ids = None if is_counted(frame.index) else Ids(frame.index)
    return from_arrow(_pandas_to_arrow(frame), ids)


def from_arrow(frame: Any, row_labels: Any = None) -> Table:
    import pyarrow as pa

    table = frame if isinstance(frame, pa.Table) else pa.table(frame)
    _distinct(table.column_names)
    kinds, dtype = _kinds(table.schema)
    if not len(table):
        raise InputError("The table has no rows.")
    return Table([ArrowPart(table.select(list(kinds)))], kinds, dtype, row_labels)


def _pandas_to_arrow(frame: Any) -> Any:
    import pyarrow as pa

    return pa.Table.from_arrays(arrow_columns(frame), _distinct(frame.columns))


def from_dask_frame(frame: Any) -> Table:
    scratch = Scratch("table")
    written = run_on_chunks("table", partial(_write_partition, scratch.location), frame)
    filled = [(replace(part, scratch=scratch), schema) for part, schema in written if part.n_rows]
    return _from_files(filled, None, "A partition of the frame")


def _write_partition(folder: Location, frame: Any, number: int) -> tuple[ParquetPart, Any]:
    table = _pandas_to_arrow(frame)
    return write_part(folder / str(number), table), table.schema


def from_parquet(files: Sequence[InputFile], columns: Sequence[str] | None) -> Table:
    import pyarrow as pa

    # Folders named key=value hold the columns by which a data set was partitioned.
    keys = [dict(re.findall(r"/([^/=]+)=([^/]*)(?=/)", str(file))) for file in files]
    varying = [key for key in keys[0] if len({found.get(key) for found in keys}) > 1]
    values = {key: _partition_values([found.get(key) for found in keys]) for key in varying}
    described = []
    for number, file in enumerate(files):
        part, schema, _ = read_footer(file.location)
        constants = {key: values[key][number] for key in values if key not in schema.names}
        for key, value in constants.items():
            schema = schema.append(pa.field(key, value.type))
        described.append((replace(part, constants=constants), schema))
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

    found = {
        field.name: kind_of(field.type) for field in schema if not _INDEX.fullmatch(field.name)
    }
    kinds = {name: kind for name, kind in found.items() if kind}
    types = {field.type for field in schema if kinds.get(field.name) == "number"}
    return kinds, np.float32 if types == {pa.float32()} else np.float64


def _distinct(names: Iterable[Any]) -> list[str]:
    spelled = list(map(str, names))
    for name, count in Counter(spelled).most_common(1):
        if count > 1:
            raise InputError(f"The table has {count} columns named {name!r}. Rename them.")
    return spelled

"""Row ids that lie among a table's columns: the index of pandas, and the row names of R."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from streamsvd.kernels.spans import Array
from streamsvd.operators.table.parts import Part
from streamsvd.panels.rearranging import stack
from streamsvd.panels.sweeps import lazy
from streamsvd.storage.arrays import Panel
from streamsvd.storage.ids import Positions

# What pandas and Dask call an index without a name, when they write Parquet.
_UNNAMED = re.compile(r"__index_level_\d+__|__null_dask_index__")
# In text it has no heading, or the one that pandas gave it on reading it as a column.
_NAMELESS = re.compile(r"(Unnamed: \d+(\.\d+)*)?")


@dataclass(frozen=True)
class ColumnIds:
    """The ids in some `columns` of a part, read as they are needed. Several make tuples."""

    part: Part
    columns: Sequence[str]
    dtype: np.dtype[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.part.n_rows,)

    def read(self, start: int, stop: int) -> Array:
        if stop <= start:
            return np.empty(0, self.dtype)
        blocks = self.part.batches(self.columns, slice(start, stop), 1 << 16)
        return np.concatenate(list(map(self._ids, blocks)))

    def _ids(self, arrays: Sequence[Any]) -> Array:
        if self.dtype != object:
            return np.asarray(arrays[0].cast(self.dtype.name))
        levels = [
            np.asarray(array.to_pandas(integer_object_nulls=True), object) for array in arrays
        ]
        if len(levels) == 1:
            return levels[0]
        return np.fromiter(zip(*levels, strict=True), object, len(levels[0]))


def nameless_columns(names: Sequence[str]) -> list[str]:
    """The leading columns that an index became on its way through a text file."""
    return list(takewhile(_NAMELESS.fullmatch, names))


def index_columns(schema: Any) -> list[str]:
    """The columns of an Arrow schema that hold a pandas index, of now or of earlier."""
    return _saved_index(schema) + nameless_columns(schema.names)


def _saved_index(schema: Any) -> list[str]:
    stated = (schema.pandas_metadata or {}).get("index_columns", [])
    names = [name for name in stated if name in schema.names]
    return names or [name for name in schema.names if _UNNAMED.fullmatch(name)]


def index_ids(described: Sequence[tuple[Part, Any]]) -> Panel | None:
    """The ids of parts with their Arrow schemas, or None if they only count the rows."""
    panels: list[Panel] = []
    top, is_counted = 0, True
    for part, schema in described:
        if names := _saved_index(schema) or nameless_columns(schema.names):
            panels.append(ColumnIds(part, names, _id_dtype(schema, names)))
            is_counted = False
        else:
            span = _stated_range(schema, part.n_rows)
            panels.append(lazy(partial(_in_range, span), Positions(part.n_rows)))
            is_counted &= span.step == 1 and span.start in (0, top)
        top += part.n_rows
    return None if is_counted else stack(*panels)


def _id_dtype(schema: Any, names: Sequence[str]) -> np.dtype[Any]:
    """Only NumPy's integers are sure to have no gaps."""
    stated = (schema.pandas_metadata or {}).get("columns", [])
    types = {column.get("field_name"): column.get("numpy_type") for column in stated}
    name = str(types.get(names[0]) or schema.field(names[0]).type)
    spellings = name, str(schema.field(names[0]).type)
    if len(names) > 1 or not all(re.fullmatch(r"u?int\d+", one) for one in spellings):
        return np.dtype(object)
    return np.dtype(name if name == "uint64" else "int64")


def _stated_range(schema: Any, n_rows: int) -> range:
    """Each file of a partitioned frame states the range of the whole, which is then of no use."""
    for index in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict):
            span = range(index["start"], index["stop"], index["step"])
            return span if len(span) == n_rows else range(n_rows)
    return range(n_rows)


def _in_range(span: range, positions: Array) -> Array:
    return np.asarray(span.start + span.step * positions)

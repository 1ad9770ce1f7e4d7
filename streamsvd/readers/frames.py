"""Frames and Parquet files as Arrow columns, for tables and edge lists alike."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from streamsvd.errors import InputError
from streamsvd.operators.table.parts import ParquetPart, open_parquet
from streamsvd.runtime.location import Location


def is_pandas(x: Any) -> bool:
    """Whether this is a pandas frame. Asking does not import pandas."""
    return "pandas" in sys.modules and isinstance(x, sys.modules["pandas"].DataFrame)


def is_dask_frame(x: Any) -> bool:
    return hasattr(x, "dask") and hasattr(x, "columns") and x.ndim == 2


def is_arrow(x: Any) -> bool:
    """Whether this is a frame or a reader with Arrow's interface, and not a single column."""
    is_column = hasattr(x, "dtype") or hasattr(x, "chunks")
    return hasattr(x, "__arrow_c_stream__") and (hasattr(x, "columns") or not is_column)


def is_batched(x: Any) -> bool:
    """Whether this is a Polars lazy frame or an Arrow data set, whose rows come when asked for."""
    return hasattr(x, "collect_batches") or hasattr(x, "scanner")


def arrow_batches(x: Any) -> Iterator[Any]:
    """The rows of anything `is_arrow` or `is_batched`, as Arrow tables, one at a time."""
    import pyarrow as pa

    if hasattr(x, "collect_batches"):
        return map(pa.table, x.collect_batches())
    reader = x.scanner().to_reader() if is_batched(x) else pa.RecordBatchReader.from_stream(x)
    return (pa.Table.from_batches([batch]) for batch in reader)


def arrow_columns(frame: Any) -> list[Any]:
    """The columns of a pandas frame. Numbers are not copied, and mixed objects become text."""
    import pyarrow as pa

    arrays = []
    for name, series in frame.items():
        plain = isinstance(series.dtype, np.dtype)
        if plain and series.dtype.kind == "c":
            raise InputError(f"Column {str(name)!r} holds complex values; only real ones work.")
        try:
            array = pa.array(series, from_pandas=not (plain and series.dtype.kind == "f"))
        except (pa.ArrowException, OverflowError):
            array = pa.array(series.astype("string"))
        if pa.types.is_dictionary(array.type) and kind_of(array.type) is None:  # as from pd.cut
            array = pa.array(series.astype("string"))
        arrays.append(array)
    return arrays


def read_footer(file: Location) -> tuple[ParquetPart, Any, list[Any]]:
    """A Parquet file's rows, its Arrow schema, and the metadata of each row group."""
    with open_parquet(file, is_new=True) as opened:
        footer, schema = opened.metadata, opened.schema_arrow
    groups = [footer.row_group(at) for at in range(footer.num_row_groups)]
    sizes = [group.num_rows for group in groups]
    return ParquetPart(file, sizes, footer_length=footer.serialized_size), schema, groups


def kind_of(arrow_type: Any) -> str | None:
    """Categories and dates are text. Lists, structs and raw bytes are left out."""
    from pyarrow import types

    if types.is_dictionary(arrow_type):
        return kind_of(arrow_type.value_type) and "text"
    numeric = types.is_integer, types.is_floating, types.is_boolean, types.is_decimal, types.is_null
    if any(test(arrow_type) for test in numeric):
        return "number"
    textual = types.is_string, types.is_large_string, types.is_string_view, types.is_temporal
    return "text" if any(test(arrow_type) for test in textual) else None


def is_counted(index: Any) -> bool:
    """Whether this is the index that pandas gives by default, which holds no ids."""
    return type(index).__name__ == "RangeIndex" and (index.start, index.step) == (0, 1)

"""Tables from CSV, Parquet, Zarr, frames and arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streamsvd.checks import require_choice
from streamsvd.errors import InputError
from streamsvd.operators.table.table import Table
from streamsvd.readers.arrays.zarr_arrays import from_zarr, has_fields, open_zarr
from streamsvd.readers.formats import PATH_TYPES, format_of, read_any
from streamsvd.readers.tables import sources
from streamsvd.readers.tables.layout import TextOptions
from streamsvd.readers.tables.totals import without_totals
from streamsvd.readers.text.files import InputFile, find_files, is_parquet
from streamsvd.runtime.cluster import require_visible
from streamsvd.runtime.location import Location
from streamsvd.runtime.progress import stage
from streamsvd.runtime.scheduler import job

# A larger Parquet file is not taken for a spreadsheet, so no row of totals is looked for.
_MOST_SHEET_CELLS = 1 << 20


def read_table(
    source: Any,
    *,
    columns: Sequence[str] | None = None,
    text: Sequence[str] = (),
    numbers: Sequence[str] = (),
    missing: Sequence[str] = (),
    totals: bool | None = None,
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
        array, or a Zarr group of columns; a pandas, Dask, Polars or Arrow frame, lazy frame or
        reader; a dict of columns; or an array, whose columns are named ``"0"``, ``"1"``, ...
    columns
        The columns to keep. By default, all. Here and elsewhere, a name matches in any letter
        case unless that fits several columns.
    text
        Columns to take as text although they look like numbers, such as postal codes.
    numbers
        Columns to take as numbers although that changes digits: ``007`` becomes 7, and an
        integer beyond 2^53 is rounded. By default, using such a column is an error.
    missing
        Further spellings of a missing value in a text file, such as ``"-99"``. An empty field is
        always missing; ``NA``, ``NaN``, ``null`` and the like are so among numbers.
    totals
        Whether the last row of each file holds totals, and is left out. By default, one that
        looks so is an error.
    sep, header, decimal
        A text file's separator, whether it has column names, and its decimal mark. By default
        they are judged from its first lines.
    thousands
        What sets off thousands in a text file's numbers. By default, nothing does.
    encoding
        The encoding of text files, if it is not UTF-8.
    storage_options
        fsspec options for a URL.
    """
    chosen, forced = None if columns is None else _listed(columns), _listed(text)
    gaps, amounts = tuple(_listed(missing)), tuple(_listed(numbers))
    named = [*(chosen or []), *forced, *amounts]
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal must be '.' or ',', not {decimal!r}.")
    if thousands not in (None, ",", ".", " ", "'") or (thousands and thousands == decimal):
        raise InputError("thousands must be a comma, point, space or apostrophe, unlike decimal.")
    require_choice("header", header, (True, False, None))
    require_choice("totals", totals, (True, False, None))
    if chosen == []:
        raise InputError("columns is empty. Name at least one, or leave it out to keep all.")
    if isinstance(source, PATH_TYPES):
        source = Location.of(source, storage_options)
        in_files = format_of(source).name == "rows"
    else:
        in_files = isinstance(source, list | tuple) and not _is_nested(source)
    with stage("Reading the input"), job("table"):
        if in_files:
            files = find_files(source, storage_options, encoding)
            for file in files:
                require_visible(file.location, "the table")
            if not is_parquet(files):
                from streamsvd.readers.tables.text import read_text_table

                options = TextOptions(sep, header, decimal, thousands, gaps, amounts, totals)
                return read_text_table(files, options, chosen, forced)
            table = _from_parquet(files, chosen, named, totals)
        else:
            table = _from_matrix_or_frame(source, named, totals)
    if missing:
        raise InputError("missing= is for text files. Elsewhere, a null or NaN is missing.")
    table = table.with_rounding(amounts) if amounts else table
    table = table.with_text(forced) if forced else table
    return table if chosen is None else table[chosen]


def as_table(x: Any) -> Table:
    """`x` if it is a table, and otherwise ``read_table(x)``."""
    return x if isinstance(x, Table) else read_table(x)


def _listed(names: Any) -> list[str]:
    return list(dict.fromkeys(map(str, [names] if np.isscalar(names) else names)))


def _is_nested(source: Sequence[Any]) -> bool:
    return bool(source) and isinstance(source[0], list | tuple | np.ndarray)


def _is_records(x: Any) -> bool:
    return bool(getattr(getattr(x, "dtype", None), "names", None))


def _from_parquet(
    files: Sequence[InputFile], columns: list[str] | None, named: list[str], totals: bool | None
) -> Table:
    described = sources.parquet_parts(files)
    (part, schema), *others = described
    # Totals come from a spreadsheet or a pivot table, which is one small file.
    is_sheet = not others and part.n_rows * len(schema) <= _MOST_SHEET_CELLS
    totals_in = part.file if totals is None and is_sheet else None
    table = sources.from_parts(described, columns, named, None, totals_in=totals_in)
    return without_totals(table, [[part] for part, _ in described]) if totals else table


def _from_matrix_or_frame(x: Any, named: list[str], totals: bool | None) -> Table:
    if hasattr(x, "data_vars") and len(x.sizes) == 1:  # xarray's columns, with their index
        x = x.to_dataframe()
    elif (isinstance(x, Mapping) and not hasattr(x, "data_vars")) or _is_records(x):
        import pandas as pd

        x = pd.DataFrame(x, copy=False)
    if (name := format_of(x).name) == "frame":
        return sources.from_frame(x, named, totals)
    table = _from_zarr(x) if name == "zarr" else sources.from_matrix(read_any(x))
    return table[:-1] if totals else table


def _from_zarr(x: Any) -> Table:
    node, location = (open_zarr(x), x) if isinstance(x, Location) else (x, None)
    is_field = has_fields(node) and any(array.ndim > 1 for _, array in node.arrays())
    if is_field or hasattr(node, "shape") or "encoding-type" in node.attrs:
        return sources.from_matrix(from_zarr(node, location))
    return sources.from_zarr_columns(node, location or "The Zarr group")

"""The one table of formats: how each kind of file or object is told, and what reads it."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from streamsvd.checks import require_matrix
from streamsvd.errors import InputError
from streamsvd.operators.base import Operator
from streamsvd.operators.lazy.composed import ScipyOperator
from streamsvd.operators.stored import SparseMatrix
from streamsvd.readers.arrays import fields
from streamsvd.readers.arrays.anndata import from_h5py, open_hdf5
from streamsvd.readers.arrays.dask_arrays import from_dask
from streamsvd.readers.arrays.files import from_array, from_dense_store, load_npz, open_npy
from streamsvd.readers.arrays.netcdf import open_netcdf_field
from streamsvd.readers.arrays.sparse import from_networkx, from_sparse
from streamsvd.readers.arrays.tenx import open_10x_folder, tenx_files
from streamsvd.readers.arrays.zarr_arrays import from_zarr, open_zarr
from streamsvd.readers.edges.mtx import read_mtx
from streamsvd.readers.frames import is_arrow, is_batched, is_dask_frame, is_pandas
from streamsvd.readers.tables import sources as tables
from streamsvd.readers.text.files import require_file
from streamsvd.runtime.credentials import concealing
from streamsvd.runtime.location import Location
from streamsvd.storage.group import Store
from streamsvd.storage.manifest import is_store
from streamsvd.storage.outputs import note_input

PATH_TYPES = str, os.PathLike, Location

_MATRIX_MARKET = r"\.(mtx|mm)(\.(?!zarr$)\w+)?$"
_ROWS = r"\.(csv|tsv|txt|edges|parquet|pq)(\.(gz|bz2|xz|zst))?$|[*]"


class Format(NamedTuple):
    """`read` gives an operator for a `Location` or an object that `matches`."""

    name: str
    matches: Callable[[Any], object]
    read: Callable[..., Operator]


def format_of(x: Any) -> Format:
    """The format of a `Location` or an object. A file of no other format is ``"rows"``."""
    for candidate in _FILES if isinstance(x, Location) else _OBJECTS:
        if candidate.matches(x):
            return candidate
    raise InputError(
        f"A {type(x).__name__} is not a matrix. Pass an array, a sparse matrix, a frame or a "
        "path; as_operator's documentation lists them all."
    )


def read_any(x: Any) -> Operator:
    return read_file(Location.of(x)) if isinstance(x, PATH_TYPES) else format_of(x).read(x)


@concealing()
def read_file(location: Location, key: str | None = None) -> Operator:
    found = format_of(location)
    note_input(location)
    if key is None:
        return found.read(location)
    if found.name not in ("hdf5", "zarr", "netcdf", "10x"):
        raise InputError(f"key= is for Zarr groups, HDF5, NetCDF and 10x, but not for {location}.")
    return found.read(location, key)


def holds_result(location: Location) -> bool:
    """Whether this is a saved result of `svd` or `eigh`, as a store or as a Parquet folder."""
    if (name := format_of(location).name) == "store":
        return Store(location).kind in ("svd", "eigh")
    files = location / "U.parquet", location / "eigenvectors.parquet"
    return name == "rows" and _may_be_folder(location) and any(file.exists() for file in files)


def _named(pattern: str) -> Callable[[Location], object]:
    return lambda location: re.search(pattern, location.name, re.IGNORECASE)


def _may_be_folder(location: Location) -> bool:
    """What a query string fetches is a file, and its server may answer any name with it."""
    return not (location.is_web and "?" in location.url) or location.name.endswith(".zarr")


def _is_store(location: Location) -> bool:
    with suppress(PermissionError):  # a bucket may serve its files, and refuse other names
        return _may_be_folder(location) and is_store(location)
    return False


def _is_zarr(location: Location) -> bool:
    markers = [location / name for name in ("zarr.json", ".zarray", ".zgroup")]
    if location.is_local:
        return any(marker.exists() for marker in markers)
    if not _may_be_folder(location) or _named(f"{_ROWS}|{_MATRIX_MARKET}")(location):
        return False
    # Some web servers answer any name below a file's with the file, or with a page.
    return any(marker.exists() and b"zarr_format" in marker.read() for marker in markers)


def _is_10x(location: Location) -> bool:
    with suppress(PermissionError):
        return not _named(_ROWS)(location) and bool(tenx_files(location))
    return False


def _read_netcdf(location: Location, key: str | None = None) -> Operator:
    require_file(location)
    field = open_netcdf_field(location, key)
    return fields.from_field(field, read_any, f"{field.name} in {location}")


def _read_xarray(x: Any) -> Operator:
    if hasattr(x, "data_vars"):
        x = fields.choose_field(x, None, "The Dataset", "dataset[{!r}]")
    if not hasattr(x, "variable"):
        x = fields.import_xarray("a Variable").DataArray(x)
    return fields.from_field(x, read_any, "The DataArray")


def _read_zarr(location: Location, key: str | None = None) -> Operator:
    return from_zarr(open_zarr(location), location, key)


def _read_store(location: Location) -> Operator:
    if holds_result(location):
        raise InputError(f"{location} holds a saved result, not a matrix.")
    store = Store(location)
    if store.kind == "dense":
        return from_dense_store(store)
    if store.kind == "columns":
        return tables.from_column_store(store)
    return SparseMatrix(Store(location, "sparse"))


def _refuse_rows(location: Location) -> Operator:
    """Only the user knows whether rows are edges or the rows of a matrix."""
    is_file = _named(_ROWS)(location) or not _may_be_folder(location) or location.is_file()
    if holds_result(location) or not is_file:
        return _read_store(location)  # which says what it is, or what is missing
    if "*" not in location.url:
        require_file(location)
    raise InputError(
        f"{location} is not a saved matrix. If each of its rows is an edge or a rating, "
        "use read_edgelist; if each is a row of the matrix, use read_table."
    )


def _of_library(name: str) -> Callable[[Any], bool]:
    return lambda x: type(x).__module__.partition(".")[0] == name


def _having(*names: str) -> Callable[[Any], bool]:
    return lambda x: all(hasattr(x, name) for name in names)


def _is_sparse(x: Any) -> bool:
    is_frame = is_pandas(x) and hasattr(getattr(x, "sparse", None), "to_coo")
    return is_frame or hasattr(x, "tocsr") or _of_library("sparse")(x)


def _read_linear_operator(x: Any) -> Operator:
    require_matrix(x.shape, x.dtype, "The LinearOperator")
    return Operator(ScipyOperator(x))


def _read_anndata(x: Any) -> Operator:
    in_file = x.isbacked and not x.is_view
    A = open_hdf5(Location.of(x.filename), "X") if in_file else read_any(x.X)
    return A.with_ids(x.obs_names, x.var_names)


# In each, the first that matches is the format.
_FILES = (
    Format("hdf5", _named(r"\.(h5ad|h5|hdf5)$"), open_hdf5),
    Format("netcdf", _named(r"\.(nc|nc3|nc4|cdf|netcdf)$"), _read_netcdf),
    Format("store", _is_store, _read_store),
    Format("zarr", _is_zarr, _read_zarr),
    Format("npy", _named(r"\.npy$"), open_npy),
    Format("npz", _named(r"\.npz$"), lambda location: from_sparse(load_npz(location))),
    Format("mtx", _named(_MATRIX_MARKET), read_mtx),
    Format("store", _named(r"\.zarr$"), _read_store),  # one that is unfinished or missing
    Format("10x", _is_10x, open_10x_folder),
    Format("rows", lambda _: True, _refuse_rows),
)
_OBJECTS = (
    Format("operator", lambda x: isinstance(x, Operator), lambda x: x),
    Format("array", lambda x: isinstance(x, np.ndarray | list | tuple), from_array),
    Format("xarray", _of_library("xarray"), _read_xarray),
    Format("frame", is_batched, tables.from_frame),
    Format("sparse", _is_sparse, from_sparse),
    Format("frame", lambda x: is_pandas(x) or is_dask_frame(x) or is_arrow(x), tables.from_frame),
    Format("linear operator", _having("matmat", "rmatmat"), _read_linear_operator),
    Format("networkx", _of_library("networkx"), from_networkx),
    Format("dask array", _having("dask", "chunks"), from_dask),
    Format("zarr", _of_library("zarr"), from_zarr),
    Format("hdf5", _of_library("h5py"), from_h5py),
    Format("anndata", _having("obs_names"), _read_anndata),
    Format("array", _having("__array__"), from_array),
)

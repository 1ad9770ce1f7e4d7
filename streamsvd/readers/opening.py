"""Any matrix that a user has, as an operator."""

import errno
import os
import re
from typing import Any

import numpy as np

from streamsvd.checks import float_dtype, require_matrix
from streamsvd.errors import InputError
from streamsvd.operators.base import Operator
from streamsvd.operators.dense.cells import cells_in_memory
from streamsvd.operators.dense.matrix import DenseMatrix
from streamsvd.operators.lazy.implicit import ScipyOperator
from streamsvd.operators.sparse import SparseMatrix
from streamsvd.readers.arrays import files as array_files
from streamsvd.runtime.location import Location
from streamsvd.storage.group import Store, is_store

MATRIX_MARKET = re.compile(r"\.(mtx|mm)(\.\w+)?$", re.IGNORECASE)
_ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
_HDF5 = (".h5ad", ".h5", ".hdf5")
_ROWS = re.compile(r"\.(csv|tsv|txt|edges|parquet|pq)(\.(gz|bz2|xz|zst))?$|[*]")


def open(
    path: str | os.PathLike[str] | Location,
    storage_options: dict[str, Any] | None = None,
    *,
    key: str | None = None,
) -> Any:
    """Open a saved matrix as an operator, or a saved result of `svd` or `eigh`.

    Dense data is read in place on each pass. AnnData's sparse layout and Matrix Market files are
    read once, into memory or scratch.

    Parameters
    ----------
    path
        A path or URL of a streamsvd store, a Zarr array (v2 or v3), AnnData as Zarr or ``.h5ad``,
        or a ``.npy``, ``.npz`` (from `scipy.sparse.save_npz`), ``.h5`` or ``.mtx`` file.
    storage_options
        fsspec options for a URL.
    key
        Which matrix of a Zarr group or an HDF5 file, such as ``"layers/counts"``. For AnnData the
        default is ``"X"``.
    """
    location = Location.of(path, storage_options)
    name = str(location).lower()
    if name.endswith(_HDF5):
        from streamsvd.readers.arrays.anndata import open_hdf5

        return open_hdf5(location, key)
    if not is_store(location) and is_zarr(location):
        from streamsvd.readers.arrays.zarr_arrays import from_zarr, open_zarr

        return from_zarr(open_zarr(location), location, key)
    if key is not None:
        raise InputError(f"key= is for Zarr groups and HDF5 files, and {location} is neither.")
    if name.endswith(".npy"):
        return array_files.open_npy(location)
    if name.endswith(".npz"):
        return as_operator(array_files.load_npz(location))
    if MATRIX_MARKET.search(name) and not is_store(location):
        from streamsvd.readers.edges.mtx import read_mtx

        return read_mtx(location)
    return _open_saved(location)


def as_operator(x: Any) -> Operator:
    """Any matrix as an `Operator`. Every function that takes a matrix calls this.

    Parameters
    ----------
    x
        A NumPy array or memmap; a SciPy or `sparse` matrix; a Dask array of dense or sparse
        chunks; a Zarr array or group; an h5py dataset or group; an AnnData; a frame; a NetworkX
        graph; a SciPy `LinearOperator`; or a path that `open` takes. Dense arrays are used in
        place. Sparse ones are copied once, and Dask arrays computed once, into memory or scratch.
    """
    A = x if isinstance(x, Operator) else _operator(x)
    if not A.shape[1]:
        raise InputError(
            f"A matrix needs numbers, but this has only text: {A!r}. If its rows are edges, use "
            "read_edgelist. To give words numbers, use the table's recode (--recode y=1,n=0)."
        )
    return A


def _operator(x: Any) -> Operator:
    if isinstance(x, str | os.PathLike | Location):
        if not isinstance(opened := open(x), Operator):
            raise InputError(f"{Location.of(x)} holds a saved result, not a matrix.")
        return opened
    if isinstance(x, np.ndarray | list | tuple):
        return _from_array(x)
    library = type(x).__module__.partition(".")[0]
    if hasattr(x, "tocsr") or library == "sparse" or hasattr(getattr(x, "sparse", 0), "to_coo"):
        from streamsvd.readers.scipy_sparse import from_sparse

        return from_sparse(x)
    if hasattr(x, "matmat") and hasattr(x, "rmatmat"):
        require_matrix(x.shape, x.dtype, "The LinearOperator")
        return ScipyOperator(x)
    if hasattr(x, "columns") or hasattr(x, "__arrow_c_stream__"):
        from streamsvd.readers.tables.reading import read_table

        if len(x.shape) == 2:
            return read_table(x)
    if library == "networkx":
        from streamsvd.readers.scipy_sparse import from_networkx

        return from_networkx(x)
    if library == "xarray":
        return as_operator(x.data)
    if hasattr(x, "dask") and hasattr(x, "chunks"):
        from streamsvd.readers.arrays.dask_arrays import from_dask

        return from_dask(x)
    if library == "zarr":
        from streamsvd.readers.arrays.zarr_arrays import from_zarr

        return from_zarr(x)
    if library == "h5py" or hasattr(x, "obs_names"):
        from streamsvd.readers.arrays.anndata import from_annotated

        return from_annotated(x)
    if not hasattr(x, "__array__"):
        raise InputError(
            f"A {type(x).__name__} is not a matrix. Pass an array, a sparse matrix, a frame or a "
            "path; as_operator's documentation lists them all."
        )
    return _from_array(np.asarray(x))


def is_array_file(location: Location) -> bool:
    """Whether `open` is the way to read `location`, and not a reader of rows."""
    return str(location).lower().endswith((".npy", *_HDF5)) or is_zarr(location)


def is_zarr(location: Location) -> bool:
    if not location.is_local and _ROWS.search(str(location).lower()):
        return False
    return any((location / marker).exists() for marker in _ZARR_MARKERS)


def _open_saved(location: Location) -> Any:
    if not is_store(location):
        if any((location / f"{name}.parquet").exists() for name in ("U", "eigenvectors")):
            return _read_result(location)
        if _ROWS.search(str(location).lower()) or os.path.isfile(location.url):
            if "*" not in location.url and not location.exists():
                raise FileNotFoundError(errno.ENOENT, "No such file", str(location))
            raise InputError(
                f"{location} is not a saved matrix. If each of its rows is an edge or a rating, "
                "use read_edgelist; if each is a row of the matrix, use read_table."
            )
    store = Store(location)
    if store.kind in ("svd", "eigh"):
        return _read_result(store)
    if store.kind == "dense":
        return array_files.from_dense_store(store)
    if store.kind == "columns":
        from streamsvd.readers.tables.reading import read_table

        return read_table(location)
    return SparseMatrix.from_store(Store(location, "sparse"))


def _read_result(source: Any) -> Any:
    from streamsvd.solvers.results import read_result

    return read_result(source)


def _from_array(x: Any) -> DenseMatrix:
    try:
        array = np.asarray(x)
        if array.dtype == object and not any(isinstance(item, str) for item in array.flat):
            array = array.astype(np.float64)
    except (ValueError, TypeError) as error:
        raise InputError(f"This is not a matrix of numbers: {error}") from None
    require_matrix(array.shape, array.dtype, "The array")
    if np.ma.is_masked(x):
        array = x.astype(float_dtype(array.dtype), copy=False).filled(np.nan)
    return DenseMatrix(array_files.mapped_cells(array) or cells_in_memory(array))

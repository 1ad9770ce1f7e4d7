"""Opening whatever was saved: a matrix, or the result of a solve."""

import os
from typing import Any

from streamsvd.readers.formats import holds_result, read_file
from streamsvd.runtime.location import Location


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
        a 10x folder, or a ``.npy``, ``.npz`` (from `scipy.sparse.save_npz`), ``.h5``, ``.nc`` or
        ``.mtx`` file.
    storage_options
        fsspec options for a URL.
    key
        Which matrix of a Zarr group or an HDF5 or NetCDF file, such as ``"layers/counts"``, or
        which type of feature of 10x counts. For AnnData the default is ``"X"``.
    """
    location = Location.of(path, storage_options)
    if key is None and holds_result(location):
        from streamsvd.solvers.results import read_result

        return read_result(location.url, storage_options=storage_options or location.options)
    return read_file(location, key)

"""Any matrix that a user has, as an operator."""

from typing import Any

from streamsvd.errors import InputError
from streamsvd.operators.base import Operator
from streamsvd.readers.formats import read_any


def as_operator(x: Any) -> Operator:
    """Any matrix as an `Operator`. Every function that takes a matrix calls this.

    Parameters
    ----------
    x
        A NumPy array or memmap; a SciPy or `sparse` matrix; a Dask array of dense or sparse
        chunks; a Zarr array or group; an h5py dataset or group; an AnnData; an xarray
        `DataArray`; a frame; a NetworkX graph; a SciPy `LinearOperator`; or a path that `open`
        takes. Dense arrays are used in place. Sparse ones are copied once, and Dask arrays
        computed once, into memory or scratch.
    """
    A = read_any(x)
    if not A.shape[1]:
        raise InputError(
            f"A matrix needs numbers, but this has only text: {A!r}. If its rows are edges, use "
            "read_edgelist. To give words numbers, use `recode`."
        )
    return A

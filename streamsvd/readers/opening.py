"""Any matrix that a user has, as an operator."""

import os
import sys
from typing import Any

import numpy as np

from streamsvd.operators.base import Operator
from streamsvd.operators.cells import cells_in_memory
from streamsvd.operators.dense import DenseMatrix
from streamsvd.operators.implicit import ScipyOperator
from streamsvd.operators.sparse import SparseMatrix
from streamsvd.readers.checking import require_matrix
from streamsvd.readers.scipy_sparse import from_scipy
from streamsvd.runtime.location import Location
from streamsvd.storage.group import Store


def open(path: Any, storage_options: dict[str, Any] | None = None) -> Any:
    store = Store(Location.of(path, storage_options))
    if store.kind in ("svd", "eigh"):
        from streamsvd.solvers.results import read_result

        return read_result(store)
    return SparseMatrix.from_store(store)


def as_operator(x: Any) -> Operator:
    if isinstance(x, Operator):
        return x
    if isinstance(x, str | os.PathLike):
        return as_operator(open(x))
    if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x):
        return from_scipy(x)
    if hasattr(x, "matmat"):
        return ScipyOperator(x)
    array = np.asarray(x)
    require_matrix(array.shape, array.dtype, "The array")
    return DenseMatrix(cells_in_memory(array))

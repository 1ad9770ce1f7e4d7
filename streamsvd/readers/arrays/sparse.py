"""Sparse matrices, sparse frames and graphs in memory."""

from typing import Any

import numpy as np

from streamsvd.errors import InputError
from streamsvd.operators.base import Operator
from streamsvd.operators.scipy_sparse import tiles_of


def from_sparse(x: Any) -> Operator:
    if not hasattr(x, "iloc"):
        return Operator(tiles_of(x))
    if any(dtype.fill_value != 0 for dtype in x.dtypes):
        raise InputError("A sparse frame's fill value must be 0. Use frame.sparse.to_dense().")
    return from_sparse(x.sparse.to_coo()).with_ids(x.index, x.columns)


def from_networkx(graph: Any) -> Operator:
    """The adjacency matrix, by the edges' ``weight``, with the nodes as ids in their own order."""
    import networkx

    if not len(graph):
        raise InputError("The graph has no nodes.")
    integers = all(isinstance(node, int | np.integer) for node in graph)
    ids = np.array(list(graph)) if integers else np.array(list(map(str, graph)), object)
    return from_sparse(networkx.to_scipy_sparse_array(graph, dtype=float)).with_ids(ids, ids)

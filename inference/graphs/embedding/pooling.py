"""Covariances of nodes with few edges, steadied by those of all nodes."""

from functools import partial

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Operator, Output, Panel


def pooled(packed: Panel, A: Operator, edges: Panel, k: int, widening: float = 1) -> Panel:
    """Each row's covariance, mixed with that of all rows as if it had `k` more `edges`.

    A node's own estimate reaches only along the edges that it has, and so misses those that it
    might have had. `widening` multiplies that estimate.
    """
    squares = A.row_sums(2) if A.weighted else edges
    typical = column_totals(packed) / column_totals(squares)

    def mix(own: Array, edges: Array, squares: Array, out: Array) -> None:
        share = k / (edges + k)
        out[...] = own * (widening * (1 - share))[:, None] + np.outer(share * squares, typical)

    output = Output(packed.shape[1], packed.dtype)
    inputs = [packed, edges, squares]
    return engine.sweep("pool", mix, inputs, [output], work_bytes=24 * len(typical)).panels[0]


def edge_counts(A: Operator) -> Panel:
    """Of each row. A zero is no edge, even if it is stored, as in a dense matrix."""
    if not A.weighted:
        return A.row_sums()
    return A.edit(lambda values: (values != 0).astype(values.dtype)).row_sums()


def column_totals(panel: Panel) -> Array:
    return np.asarray(engine.reduce_rows("totals", partial(np.sum, axis=0, dtype=float), panel))

"""Copies of any source that are quick to read: in memory if they fit, and otherwise in scratch."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from streamsvd.ingest.pipeline import ingest_blocks
from streamsvd.kernels.entries import place_in_rows
from streamsvd.kernels.spans import Array, cut
from streamsvd.operators.dense.cells import PanelCells
from streamsvd.operators.forms import as_entries
from streamsvd.operators.lazy.deferred import in_passing
from streamsvd.operators.lazy.stacks import stacked
from streamsvd.operators.products import is_tall, multiply
from streamsvd.operators.reads import Block, Fold, fold_entries, sweep_blocks
from streamsvd.operators.source import Entries, Source, Walk
from streamsvd.operators.sparse import Tiled
from streamsvd.operators.traversal import Route, cell_route, entry_route, one_pass, traverse
from streamsvd.panels.algebra import identity
from streamsvd.panels.arrays import load
from streamsvd.panels.sweeps import Memo, Output, lazy, materialise, reduce_rows
from streamsvd.runtime.scheduler import current_plan
from streamsvd.runtime.scratch import require_space
from streamsvd.storage.arrays import MemoryArray, Panel
from streamsvd.storage.group import Store

#: For the rows and for the columns: the new place of each, or None if they stay.
Places = tuple[Array | None, Array | None]

# Columns in a product: enough to make the passes few, in a panel of bounded width.
_PRODUCT_WIDTH = 256


def dense_copy(A: Source) -> Source:
    """One pass over dense cells, or else a product for every 256 lines of the short side."""
    if not is_tall(A):
        return dense_copy(A.T).T
    if not current_plan().holds_panel(size := math.prod(A.shape) * A.stored.itemsize):
        require_space(size, f"A dense copy of this {A.shape[0]:,} x {A.shape[1]:,} matrix")
    if not A.traits.dense:
        return stacked([PanelCells(materialise("copy", part)) for part in column_groups(A)], 1)

    def keep(window: Array, _: int, out: Array) -> None:
        out[...] = window

    rows = Output(A.shape[1], A.stored)
    with in_passing():
        route = cell_route(A, rows.row_bytes)
    return PanelCells(sweep_blocks("copy", route, keep, (), [rows]).panels[0])


def column_groups(A: Source) -> Iterator[Panel]:
    """The columns, from products alone."""
    for columns in cut(slice(0, A.shape[1]), _PRODUCT_WIDTH):
        yield multiply(A, identity(A.shape[1], A.dtype, columns))


def sparse_copy(A: Source, places: Places = (None, None)) -> Tiled:
    """Tiles of the entries, with repeats added. A pass, and one to count them if need be."""
    counts = _counts(A)
    n_entries = int(reduce_rows("count", np.sum, counts))
    if not current_plan().holds_panel(4 * (n_entries * (4 + A.dtype.itemsize) + 8 * A.shape[0])):
        return Tiled.from_store(sort_entries(A, n_entries, places, gaps=A.traits.has_gaps))
    matrix = to_csr(A, counts)
    if places[0] is not None:
        matrix = matrix[np.argsort(places[0])]
    if places[1] is not None:
        matrix.indices = places[1][matrix.indices].astype(matrix.indices.dtype)
    return Tiled.from_csr(matrix, A.dtype)


def sort_entries(
    A: Source, n_entries: int | None = None, places: Places = (None, None), **target: Any
) -> Store:
    """The entries as a store, by the external sort. `target` goes to `ingest_blocks`."""
    if n_entries is None:
        n_entries = int(reduce_rows("count", np.sum, _counts(A)))
    route = _whole_rows(A)
    moves = [None if new is None else MemoryArray(new) for new in places]
    loaders = [partial(_load, route, bands, moves) for bands in route.shares]
    with one_pass("copy"):
        return ingest_blocks(A.shape, loaders, n_entries=n_entries, dtype=A.dtype, **target)


def to_csr(A: Source, counts: Panel | None = None) -> Any:
    """The entries as a `scipy.sparse.csr_array`, which must fit in memory."""
    import scipy.sparse

    ends = np.cumsum(load(counts or _counts(A)), dtype=np.int64)
    n_entries = int(ends[-1])
    index = np.dtype(np.int32 if n_entries < 2**31 else np.int64)
    size = n_entries * (index.itemsize + A.dtype.itemsize) + 24 * A.shape[0]
    current_plan().require_locally(size, "A SciPy copy")
    indptr = np.concatenate([[0], ends]).astype(index)
    indices, data = np.empty(n_entries, index), np.empty(n_entries, A.dtype)

    def fill(band: slice, pieces: Iterable[Entries]) -> None:
        free = indptr[band].astype(np.int64)
        for piece in pieces:
            place_in_rows(*piece, free, indices, data)

    traverse("load", _whole_rows(A), fill, local=True)
    matrix = scipy.sparse.csr_array((data, indices, indptr), A.shape)
    matrix.sum_duplicates()
    return matrix


@in_passing()
def _counts(A: Source) -> Panel:
    """Each row's entries, with its gaps."""

    def visit(entries: Entries, block: Block) -> None:
        block.sums[:, 0] += np.bincount(entries.rows, minlength=len(block.sums))

    return A.known_sums(0) or lazy(
        np.ravel, fold_entries(A, Fold("count", visit, Output(1, np.int64)), gaps=True).panels[0]
    )


@in_passing()
def _whole_rows(A: Source) -> Route:
    reader = as_entries(A, gaps=True).entries(Walk(0, 8))
    return entry_route(reader, A.shape[0], slice(0, A.shape[1]), 8)


def _load(
    route: Route, bands: Sequence[slice], moves: Sequence[Panel | None]
) -> Iterator[tuple[Array, Array, Array]]:
    memo: Memo = {}
    to_rows, to_columns = (None if new is None else new.read(0, new.shape[0]) for new in moves)
    for band in bands:
        for piece in route.blocks(band, memo):
            rows, columns, values = piece.moved(band.start, 0)
            rows = rows if to_rows is None else to_rows[rows]
            yield rows, columns if to_columns is None else to_columns[columns], values

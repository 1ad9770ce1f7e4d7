"""A job's CSR copy of a small sparse matrix, for recurrences whose panels stay in cache.

Tiles pay where rows of the operand come from main memory. Where they do not, it is several times
quicker to sum each row in a register and finish it there.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from streamsvd.kernels.products import lanes_for, vector_width
from streamsvd.kernels.recurrence import LOOK_AHEAD, count_by_row, list_by_row, term_from_rows
from streamsvd.kernels.spans import Array
from streamsvd.operators.source import Source
from streamsvd.operators.sparse import Tiled
from streamsvd.operators.traversal import one_pass
from streamsvd.runtime.memory import pool
from streamsvd.runtime.scheduler import job, run
from streamsvd.storage.tiles import Tiles

# A usual last-level cache.
_CACHE_BYTES = 1 << 25
# The copy takes up to 12 bytes an entry, so about 400 MB at most.
_MOST_ENTRIES = 1 << 25
# In entries, of which a row costs this many. Less is done sooner than it is handed to a thread.
_LEAST_WORK_A_TASK, _WORK_A_ROW = 3 << 16, 4
# With more rows, visiting them out of order costs more cache misses than it saves in branches.
_MOST_ROWS_TO_ORDER, _ROWS_A_RUN = 1 << 16, 1 << 10


def suits_compressed_rows(A: Source, width: int, dtype: np.dtype[np.floating]) -> bool:
    """Whether panels of this width are one vector wide and in cache, and all fits in memory."""
    if not isinstance(A, Tiled):
        return False
    padded = vector_width(width, dtype)
    panel_bytes = max(A.shape) * padded * dtype.itemsize
    small = panel_bytes <= _CACHE_BYTES and A.tiles.nnz <= _MOST_ENTRIES
    with job("filter") as running:
        copy_bytes = 0 if _key(A) in running.copies else 12 * A.tiles.nnz
        has_room = running.plan.holds_panel(3 * panel_bytes + copy_bytes)
    return small and has_room and padded == len(lanes_for(padded, dtype))


@dataclass(frozen=True)
class CompressedRows:
    """Row ``order[i]`` has the entries ``ends[i]:ends[i + 1]``. Each of `shares` is a task's i."""

    order: Array | None
    ends: Array
    columns: Array
    values: Array | None
    shares: list[tuple[int, int]]

    @classmethod
    def of(cls, A: Tiled) -> "CompressedRows":
        with job("filter") as running:
            if (key := _key(A)) not in running.copies:
                running.copies[key] = cls._copied(A, running.plan.threads)
            copy: CompressedRows = running.copies[key]
            return copy

    @classmethod
    def _copied(cls, A: Tiled, threads: int) -> "CompressedRows":
        tiles, n_rows, height = A.tiles, A.shape[0], A.tiles.tile_shape[0]
        counts, ends = _row_counts(tiles), np.zeros(n_rows + 1, np.int64)
        order = _by_length(counts) if n_rows <= _MOST_ROWS_TO_ORDER else None
        stored = slice(None) if order is None else order
        np.cumsum(counts[stored], out=ends[1:])
        starts = np.empty(n_rows, np.int64)
        starts[stored] = ends[:-1]
        columns = pool.empty((tiles.nnz + LOOK_AHEAD,), np.int32)
        columns[tiles.nnz :] = 0
        values = pool.empty((0 if tiles.values is None else tiles.nnz,), A.dtype)

        def fill(top: int) -> None:
            free = starts[top : top + height].copy()
            for part in tiles.runs(top // height, range(A.shape[1])):
                list_by_row(*part, int(tiles.swapped), free, columns, values)

        run("copy", fill, range(0, n_rows, height), local=True)
        work = ends + _WORK_A_ROW * np.arange(n_rows + 1)
        tasks = max(min(threads, work[-1] // _LEAST_WORK_A_TASK), 1)
        cuts = np.searchsorted(work, np.linspace(0, work[-1], tasks + 1)).tolist()
        weights = None if tiles.values is None else values
        return cls(order, ends, columns, weights, list(pairwise(cuts)))

    def last_term(
        self,
        X: Array,
        factors: Array,
        recurrence: Sequence[Array],
        first: Callable[[Array], Array],
    ) -> Array:
        """See `polynomial_product`. Each term goes through `first` before it is multiplied.

        Each but the first two takes the place of an old one.
        """
        last = before = X
        for weights in recurrence:
            out = pool.empty(X.shape, X.dtype) if before is X else before
            self._fill(weights, factors, first(last), last, before, out)
            before, last = last, out
        return last

    def product(self, X: Array, factors: Array) -> Array:
        """``diag(factors) A X``, or ``A X`` if `factors` is empty."""
        out = pool.empty((len(self.ends) - 1, X.shape[1]), X.dtype)
        self._fill(np.ones(3, X.dtype), factors, X, out[:0], out[:0], out)
        return out

    def _fill(self, weights: Array, *arrays: Array) -> None:
        operands = weights, self.order, self.ends, self.columns, self.values, *arrays
        with one_pass("filter"):
            if len(self.shares) == 1:  # a stage would take longer to set up than to run
                _term(operands, self.shares[0])
            else:
                run("filter", partial(_term, operands), self.shares, local=True, brief=True)


def _key(A: Tiled) -> object:
    """A transpose is a new source each time that it is asked for, but its tiles are the same."""
    return CompressedRows, A.tiles, A.dtype


def _row_counts(tiles: Tiles) -> Array:
    if tiles.counts is not None:
        return tiles.counts.read(0, tiles.shape[0])
    counts, height = np.zeros(tiles.shape[0], np.int64), tiles.tile_shape[0]
    for top in range(0, len(counts), height):
        for part in tiles.runs(top // height, range(tiles.shape[1])):
            count_by_row(part.entries, part.starts, part.stops, int(tiles.swapped), counts[top:])
    return counts


def _by_length(counts: Array) -> Array:
    """Within each run of rows, those of one length together, so that their loops are foreseen."""
    runs = np.arange(len(counts)) // _ROWS_A_RUN
    keys = runs * 256 + np.minimum(counts, 255)
    return np.argsort(keys.astype(np.uint16), kind="stable")


def _term(operands: tuple[Any, ...], rows: tuple[int, int]) -> None:
    out = operands[-1]
    arguments: tuple[Any, ...] = (*operands, *rows, lanes_for(out.shape[1], out.dtype))
    term_from_rows(*arguments)

"""Each row's second moments of the residuals of a low-rank fit, never formed as a matrix.

A symmetric k x k matrix for each row is kept *packed*: its lower triangle, row by row.
"""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Block, Entries, Fold, Operator, Output, Panel, simd

# Vectors of four, since a triangle's short rows would waste wider ones.
_LANES = (0, 0, 0, 0)
_STEP = len(_LANES)
# Entries between a row's request from memory and its use.
_LOOK_AHEAD = 16
_ROWS_IN_CACHE = 1024


def residual_moments(A: Operator, L: Panel, R: Panel, B: Panel) -> Panel:
    """For each row ``i``, the sum over all columns ``l`` of ``(A_il - L_i' R_l)^2 b_l b_l'``.

    Absent entries count as zeros. One pass, and ``O(nnz k^2)`` work.

    Parameters
    ----------
    L, R
        The fit ``L R'``, of any rank.
    B
        ``(columns, k)``. Passing the same panel as `R` saves holding it twice.

    Returns
    -------
    Panel
        ``(rows, k (k + 1) / 2)``, packed, in the widest dtype of the three panels.
    """
    k, dtype = B.shape[1], np.result_type(L.dtype, R.dtype, B.dtype)
    lengths = _padded(np.arange(1, k + 1))
    starts = np.cumsum(lengths) - lengths
    rows, columns = np.tril_indices(k)
    kept = starts[rows] + columns

    def prepared(panel: Panel) -> Panel:
        width = int(_padded(panel.shape[1]))
        return engine.lazy(np.asarray, engine.widen(panel, width), out=Output(width, dtype))

    def visit(entries: Entries, block: Block) -> None:
        left, right = block.row_data["L"], block.column_data["R"]
        _add_stored_terms(*entries, left, right, block.column_data.get("B", right), k, block.sums)

    def finish(sums: Array, data: Mapping[str, Array], out: Array) -> None:
        left = data["L"]
        for part in cached_slices(len(sums)):
            out[part] = sums[part][:, kept] + outer_rows(left[part, : L.shape[1]]) @ weights

    with engine.job("moments"):
        weights = squared_fit_weights(R, B).astype(dtype)
        held = {"R": prepared(R)} | ({} if B is R else {"B": prepared(B)})
        sums, packed = Output(int(lengths.sum()), dtype), Output(len(kept), dtype)
        fold = Fold("moments", visit, sums, {"L": prepared(L)}, held, finish, [packed])
        return A.fold(fold).panels[0]


def variances_need(rank: int, size: int) -> engine.Need:
    """Of `squared_fit_weights`, in which each task holds a few sums of fourth moments."""
    sums = 2 * rank * (rank + 1) * size * (size + 1)
    memory = engine.current_plan().bytes_of_sums(sums)
    return engine.Need(f"table of variances in {size} dimensions", memory)


def squared_fit_weights(R: Panel, B: Panel) -> Array:
    """`W` such that ``outer_rows(L) @ W`` is, packed, the sum of ``(L_i' R_l)^2 b_l b_l'``."""
    engine.require_needs([variances_need(R.shape[1], B.shape[1])])
    on_block = partial(_fourth_moments, B is R)
    total: Array = engine.sweep("moments", on_block, [R] if B is R else [R, B]).total
    total *= trace_weights(R.shape[1])[:, None]
    return total


def outer_rows(block: Array) -> Array:
    """``x x'``, packed, for each row ``x``."""
    k = block.shape[1]
    out = engine.pool.empty((len(block), k * (k + 1) // 2), block.dtype)
    _fill_outer(np.ascontiguousarray(block), out)
    return out


def pack(matrices: Array) -> Array:
    """The lower triangles of one symmetric matrix, or of a stack of them."""
    packed: Array = matrices[..., np.tri(matrices.shape[-1], dtype=bool)]
    return packed


def trace_weights(size: int) -> Array:
    """`w` such that ``trace(A B) = sum(pack(A) * pack(B) * w)``."""
    return pack(2 - np.eye(size))


def unpack(packed: Array) -> Array:
    """Packed rows as an array of shape ``(rows, k, k)``."""
    k = math.isqrt(2 * packed.shape[1])
    rows, columns = np.tril_indices(k)
    place = np.empty((k, k), np.intp)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))
    return np.asarray(packed.take(place, axis=1))


def cached_slices(n_rows: int) -> list[slice]:
    """Runs of rows so short that their packed matrices stay in cache."""
    return [slice(at, at + _ROWS_IN_CACHE) for at in range(0, n_rows, _ROWS_IN_CACHE)]


def _padded(width: int | Array) -> Array:
    return np.asarray(-(-np.asarray(width) // _STEP) * _STEP)


def _fourth_moments(same: bool, *blocks: Array) -> Array:
    def on_slice(part: slice) -> Array:
        left = outer_rows(blocks[0][part].astype(np.float64))
        return left.T @ (left if same else outer_rows(blocks[1][part].astype(np.float64)))

    return np.asarray(sum(map(on_slice, cached_slices(len(blocks[0])))))


@engine.kernel
def _fill_outer(block: Array, out: Array) -> None:
    k = np.uint64(block.shape[1])
    for row in range(len(block)):
        place = np.uint64(0)
        for first in range(k):
            for second in range(first + np.uint64(1)):
                out[row, place] = block[row, first] * block[row, second]
                place += np.uint64(1)


@engine.kernel
def _add_stored_terms(
    rows: Array, columns: Array, values: Array, L: Array, R: Array, B: Array, k: int, sums: Array
) -> None:
    """Add ``a (a - 2 fit) b b'`` for each entry, as triangle rows padded to whole vectors."""
    rank, width, last = L.shape[1], B.shape[1], len(rows) - 1
    for entry in range(len(rows)):
        later = columns[min(entry + _LOOK_AHEAD, last)]
        simd.prefetch(R, later * rank)
        simd.prefetch(R, later * rank + rank - 1)
        simd.prefetch(B, later * width)
        row, column, value = rows[entry], columns[entry], values[entry]
        fit = 0.0
        for factor in range(rank):
            fit += simd.element(L, row * rank + factor) * simd.element(R, column * rank + factor)
        weight = value * (value - 2 * fit)
        source, target = column * width, row * sums.shape[1]
        for first in range(k):
            scale = weight * simd.element(B, source + first)
            for second in range(0, first + 1, _STEP):
                term = simd.load(B, source + second, _LANES)
                simd.store(
                    sums, target, simd.add_scaled(simd.load(sums, target, _LANES), scale, term)
                )
                target += _STEP

"""Linear algebra on tall panels, a sweep at a time. Small matrices are float64."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from streamsvd.kernels.dense import cross_product, cross_products, scale_block, set_product
from streamsvd.kernels.random import fill_normal
from streamsvd.kernels.spans import Array
from streamsvd.panels.sweeps import Output, lazy, materialise, reduce_rows, sweep
from streamsvd.runtime.memory import pool
from streamsvd.storage.arrays import Panel
from streamsvd.storage.ids import Positions


def draw_seed(rng: Any) -> int:
    """A seed for `kernels.random`, from None, an integer, a Generator or a RandomState."""
    if isinstance(rng, np.random.RandomState):
        return int(rng.randint(2**62, dtype=np.int64))
    return int(np.random.default_rng(rng).integers(2**62))


@dataclass(frozen=True)
class _Gaussian:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    seed: int

    def read(self, start: int, stop: int) -> Array:
        rows = pool.empty((stop - start, self.shape[1]), self.dtype)
        fill_normal(self.seed, start, rows)
        return rows


def gaussian(n_rows: int, width: int, dtype: DTypeLike, seed: int) -> Panel:
    """Standard normal entries, made as they are read."""
    return _Gaussian((n_rows, width), np.dtype(dtype), seed)


def take_columns(panel: Panel, columns: slice) -> Panel:
    """``panel[:, columns]``, lazily."""
    if range(panel.shape[1])[columns] == range(panel.shape[1]):
        return panel
    return lazy(lambda rows: rows[:, columns], panel)


def as_column(vector: Panel) -> Panel:
    return lazy(partial(np.expand_dims, axis=1), vector)


def summed(terms: Iterator[Panel]) -> Panel:
    """Their sum, of which the last addition is lazy. Only a few terms are held at once."""
    total = next(terms)
    for additions, term in enumerate(terms):
        total = lazy(_plus, materialise("add", total) if additions else total, term)
    return total


def side_by_side(panels: Sequence[Panel]) -> Panel:
    return panels[0] if len(panels) == 1 else lazy(lambda *rows: np.hstack(rows), *panels)


def widen(panel: Panel, width: int) -> Panel:
    """Pad with columns of zeros."""
    if panel.shape[1] == width:
        return panel

    def padded(rows: Array) -> Array:
        wide = pool.empty((len(rows), width), rows.dtype)
        wide[:, : rows.shape[1]], wide[:, rows.shape[1] :] = rows, 0
        return wide

    return lazy(padded, panel, out=Output(width, panel.dtype))


def scale_rows(panel: Panel, factors: Panel) -> Panel:
    """``diag(factors) @ panel``, lazily, in the panel's dtype."""
    return lazy(_scaled, panel, factors, out=Output(panel.shape[1], panel.dtype))


def cross(left: Sequence[Panel], right: Panel) -> Array:
    """``[left...]' right``, in one sweep."""

    def on_block(rows: Array, *blocks: Array) -> Array:
        return cross_products(blocks, rows)

    total: Array = sweep("project", on_block, [right, *left], spread=True).total
    return total


def combine_columns(panels: Sequence[Panel], *weights: Array) -> list[Panel]:
    """``[panels...] @ W`` for each `W` in `weights`, in one sweep."""

    def on_block(*blocks: Array) -> None:
        for matrix, out in zip(weights, blocks[len(panels) :], strict=True):
            set_product(out, blocks[: len(panels)], matrix)

    outputs = [Output(matrix.shape[1], panels[0].dtype) for matrix in weights]
    return sweep("rotate", on_block, panels, outputs, spread=True).panels


def column_norms(panel: Panel) -> Array:
    """The Euclidean length of each column, in one sweep."""
    squares = reduce_rows("norms", lambda rows: np.diag(cross_product(rows, rows)), panel)
    return np.asarray(np.sqrt(squares))


def identity(size: int, dtype: DTypeLike, columns: slice = slice(None)) -> Panel:
    wanted = np.arange(size)[columns]
    out = Output(len(wanted), dtype)
    return lazy(lambda rows: rows[:, None] == wanted, Positions(size), out=out)


def filled(shape: tuple[int, ...], value: float) -> Panel:
    """A float64 constant, which takes no memory."""
    return lazy(partial(_constant, shape[1:], float(value)), Positions(shape[0]))


def _constant(row_shape: tuple[int, ...], value: float, rows: Array) -> Array:
    return np.full((len(rows), *row_shape), value)


def _plus(first: Array, second: Array) -> Array:
    return np.asarray(np.add(first, second, out=pool.empty(first.shape, first.dtype)))


def _scaled(rows: Array, factors: Array) -> Array:
    out = pool.empty(rows.shape, rows.dtype)
    scale_block(rows, factors.astype(rows.dtype, copy=False), out)
    return out

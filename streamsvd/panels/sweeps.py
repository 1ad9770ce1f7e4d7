"""Sweeps: functions applied to the same rows of several panels, block by block, in parallel.

Panels are never changed once written, so a task that runs twice does no harm.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from streamsvd.kernels.spans import Array
from streamsvd.runtime.scheduler import current_plan, job, run, stop_if_cancelled
from streamsvd.storage.arrays import Panel, WritableArray, new_array, row_bytes

Combine = Callable[[Any, Any], Any]
_BLOCK_BYTES = 1 << 25


class Output(NamedTuple):
    """A panel for a sweep to fill: `width` columns, or one dimension if that is None."""

    width: int | None
    dtype: DTypeLike

    def shape(self, n_rows: int) -> tuple[int, ...]:
        return (n_rows,) if self.width is None else (n_rows, self.width)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape(1)) * np.dtype(self.dtype).itemsize


class Swept(NamedTuple):
    panels: list[Panel]
    total: Any


def add_up(first: Any, second: Any) -> Any:
    """Add numbers, arrays, or tuples or dicts of them. Lists are joined; None is nothing."""
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, tuple):
        parts = map(add_up, first, second)
        return first._make(parts) if hasattr(first, "_make") else tuple(parts)
    if isinstance(first, dict):
        return {key: add_up(first.get(key), second.get(key)) for key in first | second}
    return first + second


def sweep(
    name: str,
    function: Callable[..., Any],
    inputs: Sequence[Panel],
    outputs: Sequence[Output] = (),
    *,
    combine: Combine = add_up,
    work_bytes: int = 0,
) -> Swept:
    """Call ``function(*input_blocks, *output_blocks)`` on every block of rows.

    It fills the output blocks, which start uninitialised, and may return something small; those
    returns are combined in row order into `total`. `work_bytes` is its own memory for each row.
    For row numbers, add `Positions` to the inputs.
    """

    def on_rows(start: int, stop: int, *blocks: Array) -> Any:
        return function(*(panel.read(start, stop) for panel in inputs), *blocks)

    with job(name):
        size = (
            work_bytes + sum(map(_lazy_row_bytes, inputs)) + sum(out.row_bytes for out in outputs)
        )
        n_rows = inputs[0].shape[0]
        assert all(panel.shape[0] == n_rows for panel in inputs)
        return sweep_ranges(name, on_rows, n_rows, block_height(size), outputs, combine=combine)


def sweep_ranges(
    name: str,
    function: Callable[..., Any],
    n_rows: int,
    height: int,
    outputs: Sequence[Output] = (),
    *,
    combine: Combine = add_up,
    costs: Array | None = None,
) -> Swept:
    """`sweep` for a function that does its own reading: ``function(start, stop, *outputs)``.

    `costs`, one for each block of `height` rows, lets tasks take equal shares of uneven work.
    """
    with job(name):
        targets = [new_array(out.shape(n_rows), out.dtype, height) for out in outputs]
        starts = range(0, max(n_rows, 1), height)
        task = _Blocks(function, n_rows, targets, combine)
        totals = run(name, task, _share_out(starts, costs))
        return Swept(list(targets), reduce(skipping_none(combine), totals))


def block_height(bytes_a_row: int, budget: int | None = None) -> int:
    """Rows in a block: a power of two, so that blocks and chunks nest."""
    budget = budget or min(current_plan().task_bytes // 2, _BLOCK_BYTES)
    return min(1 << int(math.log2(max(budget / max(bytes_a_row, 1), 1))), 1 << 16)


def reduce_rows(
    name: str, function: Callable[..., Any], *inputs: Panel, combine: Combine = add_up
) -> Any:
    """``function(*blocks)`` combined over all blocks; by default, summed."""
    temporaries = 2 * sum(map(row_bytes, inputs))
    return sweep(name, function, inputs, combine=combine, work_bytes=temporaries).total


@dataclass(frozen=True)
class Lazy:
    """The panel ``function(*blocks)``, computed whenever it is read. Rows must not interact."""

    function: Callable[..., Array]
    inputs: tuple[Panel, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def read(self, start: int, stop: int) -> Array:
        blocks = (panel.read(start, stop) for panel in self.inputs)
        return np.ascontiguousarray(self.function(*blocks), self.dtype)


def lazy(function: Callable[..., Array], *inputs: Panel, out: Output | None = None) -> Panel:
    """A `Lazy` panel. Without `out`, the function is tried on no rows to learn its shape."""
    if out is None:
        sample = function(*(np.empty((0, *panel.shape[1:]), panel.dtype) for panel in inputs))
        out = Output(sample.shape[1] if sample.ndim > 1 else None, sample.dtype)
    return Lazy(function, inputs, out.shape(inputs[0].shape[0]), np.dtype(out.dtype))


def materialise(name: str, panel: Panel) -> Panel:
    """Compute a lazy panel once, so that it is cheap to read again and frees its inputs."""
    if isinstance(panel, WritableArray):
        return panel
    output = Output(panel.shape[1] if len(panel.shape) > 1 else None, panel.dtype)
    work_bytes = _lazy_row_bytes(panel)
    return sweep(name, _copy, [panel], [output], work_bytes=work_bytes).panels[0]


def map_rows(name: str, function: Callable[..., Array], *inputs: Panel) -> Panel:
    """The panel ``function(*blocks)``, computed now."""
    return materialise(name, lazy(function, *inputs))


def _lazy_row_bytes(panel: Panel) -> int:
    inputs = panel.inputs if isinstance(panel, Lazy) else ()
    return row_bytes(panel) + sum(map(_lazy_row_bytes, inputs))


def _copy(source: Array, target: Array) -> None:
    target[...] = source


@dataclass(frozen=True)
class _Blocks:
    function: Callable[..., Any]
    n_rows: int
    targets: list[WritableArray]
    combine: Combine

    def __call__(self, starts: range) -> Any:
        return reduce(skipping_none(self.combine), (self._one(at, starts.step) for at in starts))

    def _one(self, start: int, height: int) -> Any:
        stop_if_cancelled()
        stop = min(start + height, self.n_rows)
        with ExitStack() as stack:
            blocks = [stack.enter_context(target.writing(start, stop)) for target in self.targets]
            return self.function(start, stop, *blocks)


def skipping_none(combine: Combine) -> Combine:
    return lambda a, b: b if a is None else a if b is None else combine(a, b)


def _share_out(starts: range, costs: Array | None) -> list[range]:
    """Consecutive blocks for each task. A cluster pays milliseconds a task, threads far less."""
    if len(starts) == 1:
        return [starts]
    plan = current_plan()
    tasks = min(len(starts), plan.workers * (2 if plan.on_cluster else 4))
    done = np.cumsum(np.ones(len(starts)) if costs is None else costs + 1.0)
    middles = done - np.diff(done, prepend=0) / 2
    cuts = np.unique(np.searchsorted(middles, np.linspace(0, done[-1], tasks + 1)))
    return [starts[low:high] for low, high in pairwise(cuts)]

"""Sweeps: functions applied to the same rows of several panels, block by block, in parallel.

Panels are never changed once written, so a task that runs twice does no harm.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from streamsvd.kernels.spans import Array, cut
from streamsvd.runtime.scheduler import current_plan, job, run, stop_if_cancelled
from streamsvd.storage.arrays import (
    MemoryArray,
    Panel,
    WritableArray,
    bytes_to_read,
    new_array,
    row_bytes,
)

Combine = Callable[[Any, Any], Any]
#: For each task, its bands of rows. Together they cover all rows, in order.
Shares = Sequence[Sequence[slice]]
#: What one task keeps from band to band, such as decoded chunks.
Memo = dict[Any, Any]
_BLOCK_BYTES = 1 << 25
# Less than this is swept in the time that it takes to hand it to a thread.
_LEAST_BYTES_A_THREAD = 1 << 22


class Output(NamedTuple):
    """A panel for a sweep to fill: `width` columns, or one dimension if that is None."""

    width: int | None
    dtype: DTypeLike

    def shape(self, n_rows: int) -> tuple[int, ...]:
        return (n_rows,) if self.width is None else (n_rows, self.width)

    @property
    def row_bytes(self) -> int:
        return (1 if self.width is None else self.width) * np.dtype(self.dtype).itemsize


class Swept(NamedTuple):
    """What a sweep or a fold gives: its output `panels`, and the `total` of what it returned."""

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
    spread: bool = False,
) -> Swept:
    """Call ``function(*input_blocks, *output_blocks)`` on every block of rows.

    It fills the output blocks, which start uninitialised, and may return something small; those
    returns are combined in row order into `total`. `work_bytes` is its own memory for each row.
    For row numbers, add `Positions` to the inputs. With `spread`, a panel of few blocks is cut
    evenly among the threads, so the rounding of sums depends on their number.
    """

    def on_band(rows: slice, _: Memo, *blocks: Array) -> Any:
        return function(*(panel.read(rows.start, rows.stop) for panel in inputs), *blocks)

    with job(name):
        size = work_bytes + sum(map(bytes_to_read, inputs)) + panel_bytes((), outputs)
        n_rows = inputs[0].shape[0]
        assert all(panel.shape[0] == n_rows for panel in inputs)
        height = block_height(size)
        shares = share_out(n_rows, _even_height(n_rows, height, size) if spread else height)
        brief = spread and len(shares[0]) == 1
        return sweep_bands(name, on_band, shares, outputs, combine=combine, brief=brief)


def sweep_bands(
    name: str,
    function: Callable[..., Any],
    shares: Shares,
    outputs: Sequence[Output] = (),
    *,
    combine: Combine = add_up,
    task_bytes: int | None = None,
    local: bool = False,
    brief: bool = False,
) -> Swept:
    """`sweep` for a function that does its own reading: ``function(rows, memo, *outputs)``."""
    with job(name):
        edges = np.array([0, *(rows.stop for share in shares for rows in share)])
        targets = [new_array(out.shape(int(edges[-1])), out.dtype, edges) for out in outputs]
        task = _Share(function, targets, combine)
        totals = run(name, task, shares, task_bytes=task_bytes, local=local, brief=brief)
        with np.errstate(over="ignore", invalid="ignore"):  # as in tasks: callers check the total
            return Swept(list(targets), combined(totals, combine))


def share_out(n_rows: int, height: int, costs: Array | None = None) -> Shares:
    """Bands of `height` rows. With `costs`, one for each, tasks get equal parts of uneven work."""
    bands = cut(slice(0, n_rows), height) or [slice(0, 0)]
    if len(bands) == 1:
        return [bands]
    plan = current_plan()
    # A cluster pays milliseconds a task, threads far less.
    tasks = min(len(bands), plan.workers * (2 if plan.on_cluster else 4))
    done = np.cumsum(np.ones(len(bands)) if costs is None else costs + 1.0)
    middles = done - np.diff(done, prepend=0) / 2
    cuts = np.unique(np.searchsorted(middles, np.linspace(0, done[-1], tasks + 1)))
    return [bands[low:high] for low, high in pairwise(cuts)]


def panel_bytes(inputs: Iterable[Panel], outputs: Iterable[Output] = ()) -> int:
    """The size of one row of them all."""
    return sum(map(row_bytes, inputs)) + sum(out.row_bytes for out in outputs)


def combined(parts: Iterable[Any], combine: Combine = add_up) -> Any:
    """The `parts` that are not None, combined in order; None if there are none."""
    total = None
    for part in parts:
        total = part if total is None else total if part is None else combine(total, part)
        del part  # or it would be held while the next is made
    return total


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

    @property
    def bytes_behind(self) -> int:
        return sum(map(bytes_to_read, self.inputs))

    def read(self, start: int, stop: int) -> Array:
        blocks = (panel.read(start, stop) for panel in self.inputs)
        return np.ascontiguousarray(self.function(*blocks), self.dtype)


def lazy(function: Callable[..., Array], *inputs: Panel, out: Output | None = None) -> Panel:
    """A `Lazy` panel. Without `out`, the function is tried on no rows to learn its shape."""
    if out is None:
        sample = function(*(np.empty((0, *panel.shape[1:]), panel.dtype) for panel in inputs))
        out = Output(sample.shape[1] if sample.ndim > 1 else None, sample.dtype)
    return Lazy(function, inputs, out.shape(inputs[0].shape[0]), np.dtype(out.dtype))


def cast(panel: Panel, dtype: DTypeLike) -> Panel:
    """`panel` in another dtype, converted as it is read."""
    return panel if panel.dtype == dtype else lazy(partial(np.asarray, dtype=dtype), panel)


def materialise(name: str, panel: Panel) -> Panel:
    """Compute a lazy panel once, so that it is cheap to read again and frees its inputs."""
    if isinstance(panel, WritableArray):
        return panel
    output = Output(panel.shape[1] if len(panel.shape) > 1 else None, panel.dtype)
    work_bytes = bytes_to_read(panel)
    return sweep(name, _copy, [panel], [output], work_bytes=work_bytes).panels[0]


def map_rows(name: str, function: Callable[..., Array], *inputs: Panel) -> Panel:
    """The panel ``function(*blocks)``, computed now."""
    return materialise(name, lazy(function, *inputs))


def _even_height(n_rows: int, height: int, bytes_a_row: int) -> int:
    plan = current_plan()
    threads = min(plan.workers, n_rows * bytes_a_row // _LEAST_BYTES_A_THREAD)
    if plan.on_cluster or threads < 2 or n_rows > 4 * threads * height:
        return height
    bands = math.ceil(n_rows / height / threads) * threads
    return min(math.ceil(n_rows / bands / 8) * 8, height)


def _copy(source: Array, target: Array) -> None:
    target[...] = source


@dataclass(frozen=True)
class _Share:
    function: Callable[..., Any]
    targets: list[WritableArray]
    combine: Combine

    def __call__(self, bands: Sequence[slice]) -> Any:
        memo: Memo = {}
        return combined((self._one(rows, memo) for rows in bands), self.combine)

    def _one(self, rows: slice, memo: Memo) -> Any:
        stop_if_cancelled()
        if all(isinstance(target, MemoryArray) for target in self.targets):  # nothing to flush
            blocks = [target.read(rows.start, rows.stop) for target in self.targets]
            return self.function(rows, memo, *blocks)
        with ExitStack() as stack:
            writing = (target.writing(rows.start, rows.stop) for target in self.targets)
            return self.function(rows, memo, *map(stack.enter_context, writing))

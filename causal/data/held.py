"""Regressions of many columns on the held levels of fixed effects, within their runs.

Each task takes as many of the columns as it has room for, reads all the rows for them, and solves.
Coefficients are panels, so memory grows with the held levels but not with the columns.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, InputError, Panel, WritableArray

from .elimination import FACTOR_BYTES, MAKING_BYTES, Stars
from .fixed_effects import FixedEffects
from .links import MOST_STEPS, VECTORS, Links
from .rows import Batch
from .sorting import SortedRows
from .study import Study
from .survey import Group

Columns = Callable[[Batch, slice], Array]

_LANES, _PANEL_ROWS, _SMALL_BYTES = 8, 1 << 13, 1 << 20
# What a task takes for each level: for each column that it is solving for, and for each in all.
_SOLVING_BYTES, _SPAN_BYTES = 8 * VECTORS, 16
_LINK_BYTES = 32


class HeldFit(NamedTuple):
    """The `coefficients` side by side have shape (held levels, columns). `products` are the
    cross-products of the fitted values.
    """

    coefficients: list[Panel]
    products: Array

    @classmethod
    def of(cls, study: Study, effects: FixedEffects, columns: Columns, squares: Array) -> "HeldFit":
        """The `study` reads sorted rows. `squares` are the `columns`' sums of squares."""
        if not effects.n_held:
            return cls([], np.zeros((len(squares), len(squares))))
        return study.journal.step("absorb", partial(_fitted, study, effects, columns, squares))

    def times(self, matrix: Array) -> Panel | None:
        """The coefficients of these combinations of the columns."""
        return engine.combine_columns(self.coefficients, matrix)[0] if self.coefficients else None


def require_held_room(study: Study, effects: FixedEffects, group: Group, n_columns: int) -> int:
    """Refuse more held levels than memory allows. Returns the most scratch that they take."""
    second = group.n_levels(effects.names[1]) if len(effects.names) > 1 else 0
    if not (count := effects.n_held + round(1.05 * second)):  # the count is an estimate
        return 0
    plan = engine.current_plan()
    solving = _shared_bytes() + plan.at_once(_SOLVING_BYTES + _SPAN_BYTES)
    purpose = f"Absorbing about {max(second, 1):,} levels of {effects.names[-1]!r}"
    size = count * max(MAKING_BYTES, solving) + plan.at_once(plan.items_a_task(1))
    study.require_room(purpose, held=int(size))
    plan.require_locally(count * MAKING_BYTES, purpose)
    return _LINK_BYTES * group.count + count * _SPAN_BYTES * n_columns


def tile_height(held: Panel | None, width: int) -> int:
    """For a pass that subtracts `held`. Each tile reads all of a panel that is in scratch."""
    if held is None or isinstance(held, engine.MemoryArray):
        return int(np.clip(300_000 // width, 500, 8000))
    return int(np.clip(held.shape[0], 500, engine.current_plan().items_a_task(64 * width, 500)))


def _shared_bytes() -> int:
    """For each level: the factor and the keys, of which each task on a worker has a copy."""
    plan = engine.current_plan()
    return (FACTOR_BYTES + 8) * int(plan.at_once(2) if plan.on_cluster else 1)


def _fitted(study: Study, effects: FixedEffects, columns: Columns, squares: Array) -> HeldFit:
    plan, count, size = engine.current_plan(), effects.n_held, len(squares)
    room = max(plan.spare_a_task(count * _shared_bytes()), 1 << 20) / count
    lanes = next((n for n in (_LANES, 4, 2) if n * (_SOLVING_BYTES + _SPAN_BYTES) <= room), 1)
    plan.require_locally(count * MAKING_BYTES, f"Absorbing {effects}")
    links = Links.of(study, count, lanes, partial(_stars, effects))
    widest = max(int(room - lanes * _SOLVING_BYTES) // (_SPAN_BYTES * lanes), 1) * lanes
    rounds = math.ceil(plan.share(size, 1) / widest)
    width = lanes * math.ceil(plan.share(size, 1, widest, rounds) / lanes)
    spans = [slice(start, min(start + width, size)) for start in range(0, size, width)]
    edges = np.append(np.arange(0, count, _PANEL_ROWS), count)
    new = engine.new_array if _SPAN_BYTES * count * size < _SMALL_BYTES else engine.in_scratch
    solutions, images = (
        [new((count, span.stop - span.start), float, edges) for span in spans] for _ in range(2)
    )
    assert isinstance(study.copy, SortedRows)
    engine.run(
        "absorb",
        partial(_solve_span, study.copy, effects, links, columns, squares),
        list(zip(spans, solutions, images, strict=True)),
        task_bytes=plan.items_a_task(1) + count * (lanes * _SOLVING_BYTES + width * _SPAN_BYTES),
    )

    def cross(*blocks: Array) -> Array:
        return np.asarray(np.hstack(blocks[: len(spans)]).T @ np.hstack(blocks[len(spans) :]))

    products = engine.reduce_rows("levels", cross, *solutions, *images)
    return HeldFit(list(solutions), (products + products.T) / 2)


def _stars(effects: FixedEffects, block: Batch) -> list[Stars]:
    return [tile.stars() for tile in effects.linking_tiles(block, 50_000)]


def _solve_span(
    copy: SortedRows,
    effects: FixedEffects,
    links: Links,
    columns: Columns,
    squares: Array,
    task: tuple[slice, WritableArray, WritableArray],
) -> None:
    span, solutions, images = task
    (count, width), lanes = solutions.shape, links.width
    with solutions.writing(0, count) as solved, images.writing(0, count) as totals:
        totals[:] = 0
        for block in copy.blocks():
            for tile in effects.linking_tiles(block, tile_height(None, width)):
                tile.demean(values := columns(tile.rows, span))
                tile.add_by_held(values, totals)
        for some in (slice(start, start + lanes) for start in range(0, width, lanes)):
            if (found := links.solve(totals[:, some], squares[span][some])) is None:
                raise InputError(
                    f"Too few rows link the levels of {effects} to tell their effects apart in "
                    f"{MOST_STEPS:,} steps. Absorb one of them, or their combination."
                )
            # With the residuals added, the products' error is the square of the solutions'.
            solved[:, some] = found[0]
            totals[:, some] += found[1]
            del found

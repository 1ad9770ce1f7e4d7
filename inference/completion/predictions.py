"""Estimates and intervals for any number of pairs, a block at a time."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, InputError, Need, Operator, Output, Panel

from ..lowrank.lists import kept_in_panels
from .model import Model
from .validation import interval

# Positions, their order, three moments, two limits, and the temporaries of an interval.
_BYTES_A_PAIR = 128
# Two positions, an estimate and two ends, of 8 bytes each.
_BYTES_A_LINE = 40


@dataclass(frozen=True)
class Intervals:
    """The ends for a new ``"rating"`` of each pair of positions, or for its true ``"mean"``."""

    model: Model
    level: float
    kind: Literal["rating", "mean"]

    def __post_init__(self) -> None:
        engine.require_level(self.level)
        engine.require_choice("kind", self.kind, ("rating", "mean"))
        if self.kind == "rating" and self.model.noise is None:
            raise InputError(
                "The one-shot method learns the noise from held-out entries, and this fit had "
                "none. Ask for kind='mean', or raise `validation_fraction`."
            )

    def __call__(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        means, variances, noise = self.model.moments(rows, columns)
        variances = variances + noise if self.kind == "rating" else variances
        return interval(means, variances, float(self.level), self.model.limits(columns))

    @engine.stage("Writing the predictions")
    def write(
        self, path: str, pairs: Iterable[tuple[Array, Array]], ids: tuple[Panel, Panel] | None
    ) -> None:
        """Write blocks of `pairs` under their `ids`, or by default under the model's own."""

        def lines(rows: Array, columns: Array) -> dict[str, Array]:
            lower, upper = self(rows, columns)
            estimates = self.model.estimates(rows, columns)
            found = {"row": rows, "column": columns, "estimate": estimates}
            return found | {"lower": lower, "upper": upper}

        table = kept_in_panels(lines(*block) for block in pairs)
        table["row"], table["column"] = ids or (
            engine.take(self.model.rows.ids, table["row"]),
            engine.take(self.model.columns.ids, table["column"]),
        )
        engine.write_columns(path, table)


def for_pairs(
    function: Callable[[Array, Array], Iterable[Array]], count: int, rows: Array, columns: Array
) -> list[Array]:
    """The `count` results of `function`, in the shape that `rows` and `columns` share."""
    purpose = f"The answer for {rows.size:,} pairs (ask for fewer at a time)"
    engine.current_plan().require_locally(8 * count * rows.size, purpose)
    results, start = [np.empty(rows.size) for _ in range(count)], 0
    for block in in_blocks(rows, columns):
        for whole, part in zip(results, function(*block), strict=True):
            whole[start : start + len(part)] = part
        start += len(block[0])
    return [whole.reshape(rows.shape)[()] for whole in results]


def in_blocks(rows: Array, columns: Array) -> Iterator[tuple[Array, Array]]:
    """The two arrays may be broadcast, so neither is copied whole."""
    step = engine.current_plan().items_a_task(_BYTES_A_PAIR, least=1024)
    for start in range(0, max(rows.size, 1), step):
        yield rows.flat[start : start + step], columns.flat[start : start + step]


def find_gaps(A: Operator) -> Panel:
    """A bit for each cell of a dense matrix, set where it is missing."""

    def mark(cells: Array, bits: Array) -> None:
        bits[...] = np.packbits(np.isnan(cells), axis=1)

    return A.sweep_rows("gaps", mark, outputs=[Output(-(-A.shape[1] // 8), "u1")]).panels[0]


def marked_pairs(bits: Panel) -> Iterator[tuple[Array, Array]]:
    step = engine.current_plan().items_a_task(_BYTES_A_PAIR * 8 * bits.shape[1])
    for start in range(0, bits.shape[0], step):
        block = bits.read(start, min(start + step, bits.shape[0]))
        rows, columns = np.nonzero(np.unpackbits(block, axis=1))
        yield rows + start, columns


def predictions_need(path: str | os.PathLike[str], n_pairs: int) -> Need:
    size = _BYTES_A_LINE * n_pairs
    return Need("table of predictions", panels=size, written=size, output=path)

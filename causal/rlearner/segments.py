"""Effects averaged over the rows of a table, or over each of its segments, in one pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from streamsvd import engine
from streamsvd.engine import Array, InputError

from ..data.rows import Batch, Block, Key
from ..reporting import OverlapWarning, intervals, standard_errors
from ..simultaneous import DRAWS, largest_errors, level_for_each
from ..splines.sparse_rows import SparseRows
from .queries import Columns, Query, Question, open_query
from .surface import Effects, Surface

Sums = dict[Any, Any]

_MOST_SEGMENTS = 10_000


@dataclass(frozen=True)
class Average:
    """One segment's averages, one for each dose.

    They are linear in the coefficients, with these `weights` in each stratum. `sampling` is the
    variance that they owe to the rows being a sample.
    """

    weights: dict[Key, Array]
    estimate: Array
    sampling: Array
    rows: Array
    rows_outside: Array


@dataclass(frozen=True)
class Segments:
    """The sums of each segment. An `Average` is far larger, so each is made when it is needed."""

    query: Query
    by: list[str]
    sums: dict[Key, Sums]

    @classmethod
    def of(cls, effects: Effects, question: Question, by: list[str]) -> "Segments":
        table, query = open_query(effects, question, by)
        sums = table.fold_rows(
            "average",
            partial(_segment_sums, query, by),
            query.columns,
            lambda a, b: _check_segments(engine.add_up(a, b)),
            row_bytes=200,
        )
        order = sorted(sums, key=lambda key: [(part is None, part) for part in key])
        return cls(query, by, {segment: sums[segment] for segment in order})

    def average(self, segment: Key) -> Average:
        query, sums = self.query, self.sums[segment]
        weights, (total, squares, used, thin) = {}, np.zeros((4, query.n_doses))
        for key, part in sums["strata"].items():
            surface = query.effects.surfaces[key]
            if query.grid is None:
                weights[key] = part["basis"].reshape(1, -1)
            else:
                weights[key] = np.kron(part["basis"].T, _along_grid(query, surface)[1])
            total += weights[key] @ surface.coefficients.ravel()
            squares, used, thin = (
                squares + part["squares"],
                used + part["used"],
                thin + part["thin"],
            )
        with np.errstate(invalid="ignore", divide="ignore"):
            estimate = total / used
            sampling = (squares - total * estimate) / (used * np.maximum(used - 1, 1))
        weights = {key: part / np.maximum(used, 1)[:, None] for key, part in weights.items()}
        outside = thin + sums["rows"] - used
        return Average(weights, estimate, sampling, used.astype(int), outside.astype(int))

    def frame(self, columns: Callable[[Average], Columns]) -> pd.DataFrame:
        """Each segment's `columns`, between its labels and its counts."""
        records, grid = [], self.query.grid
        for segment in self.sums:
            average = self.average(segment)
            found = ({} if grid is None else {"t": np.asarray(grid)}) | columns(average)
            found |= {"rows": average.rows, "rows_outside": average.rows_outside}
            if clash := set(self.by) & {*found, "t"}:
                raise InputError(f"The result has its own column {clash.pop()!r}. Rename that one.")
            records.append(pd.DataFrame(dict(zip(self.by, segment, strict=True)) | found))
        result = pd.concat(records, ignore_index=True)
        if outside := int(result.rows_outside.sum()):
            engine.warn(
                f"{outside:,} effects in these averages are outside the data (see rows_outside). "
                "Those beyond its range are left out; those in poor overlap are extrapolated.",
                OverlapWarning,
            )
        return result


@engine.job("average")
def average_effects(
    effects: Effects, question: Question, by: list[str], level: float, sampled: bool, uniform: bool
) -> pd.DataFrame:
    """The fit's error has mean zero whatever the rows, so their sampling adds to its variance."""
    segments = Segments.of(effects, question, by)
    if uniform and sampled:  # the sampling's correlations are not kept, so none is relied on
        level **= 1 / (len(segments.sums) * segments.query.n_doses)
    elif uniform:
        level = _level_of_band(segments, level)

    def columns(average: Average) -> Columns:
        variance = effects.variances_of(average.weights) + sampled * average.sampling
        se = np.where(average.rows > 0, standard_errors(variance), np.nan)
        return intervals(average.estimate, se, level, effects.degrees_of_freedom)

    return segments.frame(columns)


def _level_of_band(segments: Segments, level: float) -> float:
    effects = segments.query.effects
    draws, largest, count = effects.simulated_errors(), np.zeros(DRAWS), 0
    for average in map(segments.average, segments.sums):
        if weights := average.weights:
            se = standard_errors(effects.variances_of(weights))
            errors = np.vstack([draws[key] for key in weights])
            found = largest_errors(np.hstack([*weights.values()]), errors, se)
            largest, count = np.maximum(largest, found), count + int((se > 0).sum())
    return level_for_each(largest, count, level)


def _along_grid(query: Query, surface: Surface) -> tuple[Array, Array]:
    """Which of the grid's doses the stratum covers, and `Surface.along` them, or else zeros."""
    doses = surface.doses(query.grid)
    covered = surface.answers(doses, query.measure)
    along = np.zeros((query.n_doses, surface.basis.shape[1]))
    along[covered] = surface.along(doses.where(covered), query.measure).dense()
    return covered, along


def _segment_sums(query: Query, by: list[str], block: Block, start: int) -> dict[Key, Sums]:
    segments: dict[Key, Sums] = {}
    for segment, members in Batch.of(block, start).grouped(by):
        strata: Sums = {}
        for key, surface, tile in query.effects.split(members):
            found = _tile_sums(query, surface, tile.where(surface.support.covers(tile)))
            strata = engine.add_up(strata, {key: found})
        segments[segment] = {"rows": len(members), "strata": strata}
        _check_segments(segments)
    return segments


def _tile_sums(query: Query, surface: Surface, rows: Batch) -> Sums:
    """The sum of b(x), times the dose's functions if those vary, and of the squared estimates."""
    measure = query.measure
    if query.grid is None:
        rows = rows.where(surface.answers(query.doses(rows, 0), measure))
        doses = query.doses(rows, 0)
        right, used = surface.along(doses, measure), np.array([len(rows)])
        thin = surface.thin_at(rows, doses, measure).sum()
    else:
        (covered, along), doses = _along_grid(query, surface), surface.doses(query.grid)
        right, used = SparseRows.of(np.ones((1, len(rows)))), len(rows) * covered
        thin, bins = np.zeros(query.n_doses), surface.support.dose.bin_of(doses.where(covered))
        thin[covered] = surface.thin(rows, measure).sum(axis=0)[bins]
    across, total = surface.basis.modifiers(rows), np.zeros((surface.basis.shape[0], right.size))
    across.add_cross(right, total)
    curves = across.times(surface.coefficients)
    if query.grid is None:
        squares = np.sum(np.einsum("ij,ij->i", curves, right.dense()) ** 2)
    else:
        squares = np.einsum("ij,ij->i", along @ (curves.T @ curves), along)
    return {"basis": total, "squares": squares, "used": used, "thin": thin}


def _check_segments(segments: dict[Key, Sums]) -> dict[Key, Sums]:
    if len(segments) > _MOST_SEGMENTS:
        raise InputError(f"`by` gives more than {_MOST_SEGMENTS:,} segments. Bin its columns.")
    return segments

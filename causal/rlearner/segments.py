"""Effects averaged over the rows of a table, or over each of its segments, in one pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from streamsvd import engine
from streamsvd.engine import Array, InputError

from ..data.clusters import sums_by_code
from ..data.rows import Batch, Block, Key
from ..data.study import Sampling
from ..reporting import OverlapWarning, intervals, standard_errors
from ..simultaneous import largest_errors
from ..splines.sparse_rows import SparseRows
from .queries import Columns, Query, Question, open_query
from .surface import Effects, Surface

Sums = dict[Any, Any]

_MOST_SEGMENTS = 10_000
_CELLS_AT_ONCE = 200_000
# Clusters are dealt into this many groups, with sums for each segment and dose.
_GROUPS, _MOST_CLUSTERED_AVERAGES = 512, 1000


@dataclass(frozen=True)
class Average:
    """One segment's averages, one for each dose.

    They are linear in the coefficients, with these `weights` in each stratum. `sampling` is the
    variance that they owe to the rows being a sample. One that `is_unknown` rests on coefficients
    that no rows determine, and has no estimate.
    """

    weights: dict[Key, Array]
    estimate: Array
    sampling: Array
    rows: Array
    rows_outside: Array
    is_unknown: Array


@dataclass(frozen=True)
class Averaging:
    """What a pass adds up. With `sampled`, that includes how the estimates vary between rows, or
    between the clusters of `sampling`.
    """

    query: Query
    by: list[str]
    sampling: Sampling
    sampled: bool

    def block_sums(self, block: Block, start: int) -> dict[Key, Sums]:
        rows, height = Batch.of(block, start), _CELLS_AT_ONCE // self.query.n_doses + 1
        if (name := self.sampling.weights) is not None and not np.isfinite(rows[name]).all():
            at = start + np.isfinite(rows[name]).argmin()
            raise InputError(f"Column {name!r} has no finite weight in row {at} (counted from 0).")
        segments: dict[Key, Sums] = {}
        for segment, members in self.sampling(rows).grouped(self.by):
            sums: Sums = {"rows": len(members), "strata": {}}
            for key, surface, tile in self.query.effects.split(members):
                for some in tile.where(surface.support.covers(tile)).tiles(height):
                    sums = engine.add_up(sums, self._tile_sums(key, surface, some))
            segments[segment] = sums
            self._checked(segments)
        return segments

    def combine(self, first: dict[Key, Sums], second: dict[Key, Sums]) -> dict[Key, Sums]:
        return self._checked(engine.add_up(first, second))

    def _checked(self, segments: dict[Key, Sums]) -> dict[Key, Sums]:
        most = _MOST_SEGMENTS
        if self.sampling.cluster is not None:
            most = max(_MOST_CLUSTERED_AVERAGES // self.query.n_doses, 1)
        if len(segments) > most:
            raise InputError(f"`by` gives more than {most:,} segments. Bin its columns.")
        return segments

    def _tile_sums(self, key: Key, surface: Surface, rows: Batch) -> Sums:
        """The stratum's is the weighted sum of b(x), times the dose's functions if those vary."""
        query, measure = self.query, self.query.measure
        if query.grid is None:
            rows = rows.where(surface.answers(query.doses(rows, 0), measure))
            doses, covered = query.doses(rows, 0), np.ones(1, bool)
            right, along = surface.along(doses, measure), np.empty(0)
            thin = surface.thin_at(rows, doses, measure).sum()
        else:
            (covered, along), doses = _along_grid(query, surface), surface.doses(query.grid)
            right, thin = SparseRows.of(np.ones((1, len(rows)))), np.zeros(query.n_doses)
            bins = surface.bins_of(doses.where(covered), measure)
            thin[covered] = surface.thin(rows, measure).sum(axis=0)[bins]
        across, weights = surface.basis.modifiers(rows), rows.weights_or_ones
        right = replace(right, value=rows.weighted(right.value))
        total = np.zeros((across.size, right.size))
        across.add_cross(right, total)
        sums: Sums = {"strata": {key: total}, "thin": thin}
        sums |= {"used": len(rows) * covered, "weight": weights.sum() * covered}
        if not self.sampled:
            return sums
        curves = across.times(surface.coefficients)
        if query.grid is None:
            terms = np.vecdot(curves, right.dense())[:, None]
        else:
            terms = weights[:, None] * (curves @ along.T)
        both = np.stack([terms, np.outer(weights, covered)], axis=1)
        if rows.clusters is None:
            return sums | {"products": _products(both)}
        groups, flat = (
            (rows.clusters * _GROUPS).astype(np.intp),
            both.reshape(-1, 2 * query.n_doses),
        )
        return sums | {"groups": sums_by_code(groups, flat, _GROUPS).reshape(_GROUPS, 2, -1)}


@dataclass(frozen=True)
class Segments:
    """The sums of each segment. An `Average` is far larger, so each is made when it is needed."""

    query: Query
    by: list[str]
    sums: dict[Key, Sums]

    @classmethod
    def of(
        cls, effects: Effects, question: Question, by: list[str], sampled: bool = False
    ) -> "Segments":
        cluster, weights = effects.cluster if sampled else None, effects.weights
        table, query = open_query(effects, question, by, Sampling(cluster, weights).columns)
        if cluster is not None and cluster not in query.columns:
            raise InputError(
                f"The fit's rows were sampled in clusters, so sampled=True needs their column "
                f"{cluster!r} in this table too."
            )
        weights = weights if weights in query.columns else None
        if weights is not None and table.kinds[weights] == "text":
            raise InputError(f"Column {weights!r} is text, but weights must be numeric.")
        averaging = Averaging(query, by, Sampling(cluster, weights), sampled)
        sums = table.fold_rows(
            "average", averaging.block_sums, query.columns, averaging.combine, row_bytes=200
        )
        if not sums:
            raise InputError(f"No row has a positive weight in {weights!r}.")
        order = sorted(sums, key=lambda key: [(part is None, part) for part in key])
        return cls(query, by, {segment: sums[segment] for segment in order})

    def average(self, segment: Key) -> Average:
        query, sums, zeros = self.query, self.sums[segment], np.zeros(self.query.n_doses)
        used, weight, thin = (sums.get(name, 0) + zeros for name in ("used", "weight", "thin"))
        weights, estimate = {}, np.where(used > 0, 0, np.nan)
        is_unknown = np.zeros(query.n_doses, bool)
        for key, total in sums["strata"].items():
            surface = query.effects.surfaces[key]
            if query.grid is None:
                summed = total.reshape(1, -1)
            else:
                summed = np.kron(total.T, _along_grid(query, surface)[1])
            weights[key] = summed / np.where(used > 0, weight, 1)[:, None]
            estimate += weights[key] @ surface.coefficients.ravel()
            variances = np.vecdot(summed @ surface.covariance, summed)
            is_unknown |= surface.is_unknown(variances, np.vecdot(summed, summed))
        estimate[is_unknown] = np.nan
        weights = {key: part * ~is_unknown[:, None] for key, part in weights.items()}
        products, units, sampling = sums.get("products"), used, zeros
        if (groups := sums.get("groups")) is not None:
            products, units = _products(groups), np.count_nonzero(groups[:, 1], axis=0)
        if products is not None:
            spread = products[0] - 2 * estimate * products[1] + estimate**2 * products[2]
            with np.errstate(invalid="ignore", divide="ignore"):  # one unit shows no spread
                sampling = np.where(units > 1, spread / weight**2 * units / (units - 1), np.nan)
        outside = thin + sums["rows"] - used
        return Average(
            weights, estimate, sampling, used.astype(int), outside.astype(int), is_unknown
        )

    def frame(self, columns: Callable[[Average], Columns]) -> pd.DataFrame:
        """Each segment's `columns`, between its labels and its counts."""
        records, grid, unknown = [], self.query.grid, 0
        for segment in self.sums:
            average = self.average(segment)
            unknown += int(average.is_unknown.sum())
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
        if unknown:
            engine.warn(
                f"{unknown:,} of {len(result):,} averages have no estimate, since the data do not "
                "determine the fitted curve at some of their rows, as where a few doses stand "
                "apart. Leave out those rows, or fit again with fewer `n_intervals`. If rows share "
                "their shocks, a fit without `cluster` can choose too many.",
                OverlapWarning,
            )
        return result


@engine.job("average")
def average_effects(
    effects: Effects, question: Question, by: list[str], level: float, sampled: bool, uniform: bool
) -> pd.DataFrame:
    """The fit's error has mean zero whatever the rows, so their sampling adds to its variance."""
    segments = Segments.of(effects, question, by, sampled)
    effects = segments.query.effects
    if uniform and sampled:  # the sampling's correlations are not kept, so none is relied on
        count = len(segments.sums) * segments.query.n_doses
        level = effects.level_in_band(np.empty(0), count, level)
    elif uniform:
        level = _level_of_band(segments, level)

    def columns(average: Average) -> Columns:
        variance = effects.variances_of(average.weights) + average.sampling
        se = np.where(np.isnan(average.estimate), np.nan, standard_errors(variance))
        return intervals(average.estimate, se, level, effects.degrees_of_freedom)

    return segments.frame(columns)


def _level_of_band(segments: Segments, level: float) -> float:
    effects = segments.query.effects
    draws = effects.simulated_errors(len(segments.sums) * segments.query.n_doses)
    largest, count = np.zeros(next(iter(draws.values())).shape[1]), 0
    for average in map(segments.average, segments.sums):
        if weights := average.weights:
            se = standard_errors(effects.variances_of(weights))
            errors = np.vstack([draws[key] for key in weights])
            found = largest_errors(np.hstack([*weights.values()]), errors, se)
            largest, count = np.maximum(largest, found), count + int((se > 0).sum())
    return effects.level_in_band(largest, count, level)


def _along_grid(query: Query, surface: Surface) -> tuple[Array, Array]:
    """Which of the grid's doses the stratum covers, and `Surface.along` them, or else zeros."""
    doses = surface.doses(query.grid)
    covered = surface.answers(doses, query.measure)
    along = np.zeros((query.n_doses, surface.basis.shape[1]))
    along[covered] = surface.along(doses.where(covered), query.measure).dense()
    return covered, along


def _products(both: Array) -> Array:
    """From units' weighted estimates and weights, shaped (units, 2, doses), their sums of squares
    and products.
    """
    return np.array([np.sum(both[:, i] * both[:, j], axis=0) for i, j in ((0, 0), (0, 1), (1, 1))])

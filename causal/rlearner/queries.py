"""Questions put to fitted effects, answered in one pass over a table of modifiers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from streamsvd import engine
from streamsvd.engine import Array, InputError, Table

from ..data.rows import Batch, Block, Key
from ..reporting import OverlapWarning, intervals, standard_errors
from ..splines.sparse_rows import SparseRows
from .surface import NO_ESTIMATE, Effects, Surface, as_column

_MOST_SEGMENTS = 10_000


@dataclass(frozen=True)
class Query:
    """A table, and the doses to ask about: `grid` for every row, or one from `column` or `each`."""

    effects: Effects
    columns: list[str]
    grid: Any = None
    column: str | None = None
    each: Any = None

    @property
    def n_doses(self) -> int:
        return 1 if self.grid is None else len(self.grid)

    def doses(self, rows: Batch, position: int) -> Batch:
        if self.column is not None:
            values = rows[self.column]
        elif self.each is not None:
            values = self.each.take(rows.index)
        else:
            values = self.grid.take(np.full(len(rows), position))
        return Batch(rows.index, {self.effects.treatment: values})


def _open_query(
    effects: Effects, x: Any, t: Any, grid: Any, extra: Sequence[str] = ()
) -> tuple[Table, Query]:
    """Check a table of modifiers, and doses given as for `RLearner.effect`."""
    if x is None:
        if effects.columns:
            raise InputError(f"The effect depends on {', '.join(effects.columns)}: pass a table.")
        x = {"row": [0.0]}
    table = engine.as_table(as_frame(x))
    treatment, kind = effects.treatment, effects.kinds[effects.treatment]
    if t is not None and grid is not None:
        raise InputError("Give t or grid, not both.")
    if t is None and grid is None:
        t = treatment
    is_column = isinstance(t, str) and (kind == "number" or t not in effects.dose_grid)
    if is_column and t not in table.columns:
        raise InputError(
            f"{t!r} is neither a column of the table nor a level of {treatment!r}. "
            "Give the dose as t, or several as grid."
        )
    wanted = {name: effects.kinds[name] for name in effects.columns} | (
        {t: kind} if is_column else {}
    )
    engine.require_columns([*effects.columns, *extra], table.columns)
    for name, fitted in wanted.items():
        if table.kinds[name] != fitted:
            raise InputError(
                f"Column {name!r} is {table.kinds[name]}, but was {fitted} in the fit."
            )
    columns = list(dict.fromkeys([*wanted, *extra])) or [table.columns[0]]
    if is_column:
        return table, Query(effects, columns, column=t)
    given = np.atleast_1d(t if grid is None else grid)
    if given.ndim > 1 or not given.size or (given.dtype.kind in "OUT") != (kind == "text"):
        raise InputError(f"The doses must be a flat list of values of {treatment!r} ({kind}).")
    if grid is not None or np.ndim(t) == 0:
        return table, Query(effects, columns, grid=as_column(given))
    if len(given) != table.shape[0]:
        raise InputError(
            f"t has {len(given):,} doses for {table.shape[0]:,} rows. "
            "For every dose at every row, pass them as grid."
        )
    return table, Query(effects, columns, each=as_column(given))


@engine.job("effect")
def row_effects(effects: Effects, x: Any, t: Any, grid: Any, level: float | None) -> Any:
    """Intervals at `level`, or with None the predicting fit's estimates alone."""
    if x is None and np.ndim(t) == 1 and grid is None:
        t, grid = None, t
    table, query = _open_query(effects, x, t, grid)
    count, with_doses, with_rows = query.n_doses, grid is not None, x is not None

    def answer(surface: Surface, rows: Batch) -> Array:
        doses = (query.doses(rows, position) for position in range(count))
        return np.hstack([surface.evaluate(rows, dose, level is None) for dose in doses])

    def frame(values: Array, start: int) -> pd.DataFrame:
        estimate, se, outside = values.reshape(-1, 3).T
        columns: dict[str, Any] = {}
        if with_doses and with_rows:
            columns["row"] = np.repeat(np.arange(start, start + len(values)), count)
        if with_doses:
            columns["t"] = np.tile(np.asarray(query.grid), len(values))
        columns |= {"estimate": estimate} if level is None else intervals(estimate, se, level)
        index = pd.RangeIndex(start * count, (start + len(values)) * count)
        return pd.DataFrame(columns | {"outside": outside > 0}, index=index)

    result = _tall_frame(table, query, answer, NO_ESTIMATE * count, frame)
    return result if with_doses else _indexed_like(x, result)


@engine.job("best_dose")
def best_doses(effects: Effects, x: Any, grid: Any, sign: float, level: float) -> Any:
    table, query = _open_query(effects, x, None, effects.dose_grid if grid is None else grid)
    candidates, no_dose = pd.Series(np.asarray(query.grid)), (*NO_ESTIMATE, -1.0)

    def answer(surface: Surface, rows: Batch) -> Array:
        best = surface.best_doses(rows, query.grid, sign)
        found = surface.evaluate(rows, surface.doses(query.grid.take(np.maximum(best, 0))))
        return np.where(best[:, None] >= 0, np.column_stack([found, best]), no_dose)

    def frame(values: Array, start: int) -> pd.DataFrame:
        columns = {"t": candidates.reindex(values[:, 3].astype(int)).to_numpy()}
        columns |= intervals(values[:, 0], values[:, 1], level) | {"outside": values[:, 2] > 0}
        return pd.DataFrame(columns, index=pd.RangeIndex(start, start + len(values)))

    return _indexed_like(x, _tall_frame(table, query, answer, no_dose, frame))


@engine.job("average")
def average_effects(
    effects: Effects, x: Any, t: Any, grid: Any, by: list[str], level: float
) -> pd.DataFrame:
    """The average is linear in the coefficients, so its variance is one quadratic form."""
    table, query = _open_query(effects, x, t, grid, by)
    visit = partial(_segment_sums, query, by)
    segments = table.fold_rows(
        "average",
        visit,
        query.columns,
        lambda a, b: _check_segments(engine.add_up(a, b)),
        row_bytes=200,
    )
    records = []
    for segment in sorted(segments, key=lambda key: [(part is None, part) for part in key]):
        sums = segments[segment]
        total, variance, used, outside = np.zeros((4, query.n_doses))
        n_rows = sums.pop("rows")
        for key, part in sums.items():
            surface = effects.surfaces[key]
            covered: Any = True
            if query.grid is None:
                weights = part["basis"].reshape(1, -1)
            else:
                doses = surface.doses(query.grid)
                covered = surface.support.dose.contains(doses)
                contrasts = np.zeros((query.n_doses, surface.basis.shape[1]))
                contrasts[covered] = surface.contrasts(doses.where(covered), surface.basis).dense()
                weights = np.kron(part["basis"].T, contrasts)
            total += weights @ surface.coefficients.ravel()
            variance += np.einsum("ij,ij->i", weights @ surface.covariance, weights)
            used += part["used"] * covered
            outside += part["thin"] * covered
        with np.errstate(invalid="ignore"):
            found = intervals(total / used, standard_errors(variance) / used, level)
        labels = dict(zip(by, segment, strict=True))
        labels |= {} if query.grid is None else {"t": np.asarray(query.grid)}
        counts = {"rows": used.astype(int), "rows_outside": (outside + n_rows - used).astype(int)}
        if clash := set(by) & {*found, *counts, "t"}:
            raise InputError(f"The result has its own column {clash.pop()!r}. Rename that one.")
        records.append(pd.DataFrame(labels | found | counts))
    result = pd.concat(records, ignore_index=True)
    if outside_rows := int(result.rows_outside.sum()):
        engine.warn(
            f"{outside_rows:,} effects in these averages are outside the data (see rows_outside). "
            "Those beyond its range are left out; those in poor overlap are extrapolated.",
            OverlapWarning,
        )
    return result


def as_frame(x: Any) -> Any:
    """A dict of columns or of single values as a DataFrame; anything else as it is."""
    if not isinstance(x, Mapping):
        return x
    return pd.DataFrame([x] if all(np.ndim(values) == 0 for values in x.values()) else x)


def _tall_frame(
    table: Table,
    query: Query,
    answer: Callable[[Surface, Batch], Array],
    blank: Sequence[float],
    frame: Callable[[Array, int], pd.DataFrame],
) -> Any:
    """The `answer` for each row, or `blank` outside the fitted strata.

    A pandas frame if it fits the memory limit, and otherwise a Dask frame over scratch.
    """

    def visit(block: Block, start: int) -> Array:
        rows = Batch.of(block, start)
        out = np.tile(blank, (len(rows), 1))
        for _, surface, tile in query.effects.split(rows):
            out[tile.index - start] = answer(surface, tile)
        return out

    width = len(blank)
    panel = table.map_rows("effect", visit, query.columns, width, 48 * query.n_doses + 200)
    if 48 * width * table.shape[0] > engine.current_plan().result_bytes:
        import dask.dataframe as dd

        step = max(1_000_000 // width, 1)
        return dd.from_map(
            engine.Lent(lambda at: frame(panel.read(at, min(at + step, panel.shape[0])), at)),
            range(0, panel.shape[0], step),
            meta=frame(panel.read(0, 1), 0).iloc[:0],
        )
    result = frame(panel.read(0, panel.shape[0]), 0)
    if outside := int(result.outside.sum()):
        engine.warn(
            f"{outside:,} of {len(result):,} effects are flagged as outside: "
            f"{int(result.estimate.isna().sum()):,} have a value that is missing or beyond the "
            "fitted data, and no estimate; any others have hardly any similar rows at that dose.",
            OverlapWarning,
        )
    return result


def _indexed_like(x: Any, result: Any) -> Any:
    in_memory = isinstance(x, pd.DataFrame) and isinstance(result, pd.DataFrame)
    return result.set_axis(x.index) if in_memory else result


def _segment_sums(query: Query, by: list[str], block: Block, start: int) -> dict[Any, Any]:
    """For each segment and stratum: the sum of b(x), times the dose's contrast if that varies."""
    segments: dict[Key, Any] = {}
    for segment, members in Batch.of(block, start).grouped(by):
        sums: dict[Any, Any] = {"rows": len(members)}
        for key, surface, tile in query.effects.split(members):
            tile = tile.where(surface.support.covers(tile))
            dose, basis = surface.support.dose, surface.basis
            if query.grid is None:
                tile = tile.where(dose.contains(query.doses(tile, 0)))
                doses = query.doses(tile, 0)
                right = surface.contrasts(doses, basis)
                thin = surface.thin(tile)[np.arange(len(tile)), dose.bin_of(doses)].sum()
            else:
                doses, right = surface.doses(query.grid), SparseRows.of(np.ones((1, len(tile))))
                thin, covered = np.zeros(query.n_doses), dose.contains(doses)
                thin[covered] = surface.thin(tile).sum(axis=0)[dose.bin_of(doses.where(covered))]
            total = np.zeros((basis.shape[0], right.size))
            basis.modifiers(tile).add_cross(right, total)
            sums = engine.add_up(sums, {key: {"basis": total, "used": len(tile), "thin": thin}})
        segments[segment] = sums
        _check_segments(segments)
    return segments


def _check_segments(segments: dict[Any, Any]) -> dict[Any, Any]:
    if len(segments) > _MOST_SEGMENTS:
        raise InputError(f"`by` gives more than {_MOST_SEGMENTS:,} segments. Bin its columns.")
    return segments

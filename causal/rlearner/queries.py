"""Questions put to fitted effects, answered in one pass over a table of modifiers."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import numpy as np
import pandas as pd

from streamsvd import engine
from streamsvd.engine import Array, InputError, Table

from ..data.rows import Batch, Block
from ..reporting import OverlapWarning, intervals
from .surface import NO_ESTIMATE, Effects, Measure, Surface, as_column

Columns = dict[str, Any]

# Rows whose dense weights on the coefficients are held at once.
DENSE_ROWS = 256


@dataclass(frozen=True)
class Question:
    """Rows and doses as the user gave them to `RLearner.effect`, and what is asked about them."""

    x: Any
    t: Any
    grid: Any
    measure: Measure = "effect"

    @property
    def listed_doses(self) -> Any:
        """The grid. Where there are no rows, several doses given as `t` are one too."""
        is_grid = self.x is None and self.grid is None and np.ndim(self.t) == 1
        return self.t if is_grid else self.grid


@dataclass(frozen=True)
class Query:
    """Checked doses to ask about: `grid` for every row, or one from `column` or `each`."""

    effects: Effects
    columns: list[str]
    measure: Measure
    grid: Any = None
    column: str | None = None
    each: Any = None

    @property
    def n_doses(self) -> int:
        return 1 if self.grid is None else len(self.grid)

    def doses(self, rows: Batch, position: int | Array) -> Batch:
        if self.column is not None:
            values = rows[self.column]
        elif self.each is not None:
            values = self.each.take(rows.index)
        else:
            values = self.grid.take(np.full(len(rows), position))
        return Batch(rows.index, {self.effects.treatment: values})


def open_query(
    effects: Effects, question: Question, extra: Sequence[str] = (), optional: Sequence[str] = ()
) -> tuple[Table, Query]:
    """Check the question. The query reads the `extra` columns too, and any of the `optional`.

    Its `effects` are those that estimate the question's measure.
    """
    x, t, grid, measure = question.x, question.t, question.listed_doses, question.measure
    effects = effects.for_measure(measure)
    if grid is not question.grid:
        t = None
    if measure != "effect" and any(fit.basis.dose.degree == 0 for fit in effects.surfaces.values()):
        raise InputError(
            f"The treatment {effects.treatment!r} is categorical, so it has no slope. Use effect()."
        )
    if x is None:
        if effects.columns:
            raise InputError(f"The effect depends on {', '.join(effects.columns)}: pass a table.")
        x = {"row": [0.0]}
    table = engine.as_table(as_frame(x))
    extra = [*extra, *(name for name in optional if name in table.columns)]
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
        return table, Query(effects, columns, measure, column=t)
    given = np.atleast_1d(t if grid is None else grid)
    if given.ndim > 1 or not given.size or (given.dtype.kind in "OUT") != (kind == "text"):
        raise InputError(f"The doses must be a flat list of values of {treatment!r} ({kind}).")
    if grid is not None or np.ndim(t) == 0:
        return table, Query(effects, columns, measure, grid=as_column(given))
    if len(given) != table.shape[0]:
        raise InputError(
            f"t has {len(given):,} doses for {table.shape[0]:,} rows. "
            "For every dose at every row, pass them as grid."
        )
    return table, Query(effects, columns, measure, each=as_column(given))


@engine.job("effect")
def row_effects(effects: Effects, question: Question, level: float) -> Any:
    """Each estimate with its interval at `level`."""

    def answer(surface: Surface, rows: Batch, doses: Batch) -> Array:
        return surface.evaluate(rows, doses, question.measure)

    return for_each_row(effects, question, answer, NO_ESTIMATE, partial(_with_intervals, level))


@engine.job("predict")
def row_predictions(effects: Effects, question: Question) -> Any:
    def columns(values: Array) -> Columns:
        return {"estimate": values[:, 0], "outside": values[:, 2] > 0}

    return for_each_row(effects, question, Surface.predict, NO_ESTIMATE, columns)


@engine.job("best_dose")
def best_doses(effects: Effects, x: Any, grid: Any, sign: float, level: float) -> Any:
    question = Question(x, None, effects.dose_grid if grid is None else grid)
    table, query = open_query(effects, question)
    candidates, no_dose = pd.Series(np.asarray(query.grid)), (*NO_ESTIMATE, -1.0)

    def answer(surface: Surface, rows: Batch) -> Array:
        best = surface.best_doses(rows, query.grid, sign)
        found = surface.evaluate(rows, surface.doses(query.grid.take(np.maximum(best, 0))))
        return np.where(best[:, None] >= 0, np.column_stack([found, best]), no_dose)

    def frame(values: Array, start: int) -> pd.DataFrame:
        columns = {"t": candidates.reindex(values[:, -1].astype(int)).to_numpy()}
        index = pd.RangeIndex(start, start + len(values))
        return pd.DataFrame(columns | _with_intervals(level, values), index=index)

    return _indexed_like(x, _tall_frame(table, query, answer, no_dose, frame, len(no_dose)))


def for_each_row(
    effects: Effects,
    question: Question,
    answer: Callable[[Surface, Batch, Batch], Array],
    blank: Sequence[float],
    columns: Callable[[Array], Columns],
) -> Any:
    """A frame of the `columns` that the `answer` gives, for each row at each of its doses.

    With a grid, they follow the row's number, its modifiers and the dose.
    """
    table, query = open_query(effects, question)
    count, with_doses = query.n_doses, question.listed_doses is not None
    carried = effects.columns if with_doses else []

    def answers(surface: Surface, rows: Batch) -> Array:
        return np.hstack([answer(surface, rows, query.doses(rows, at)) for at in range(count)])

    def frame(values: Array, start: int) -> pd.DataFrame:
        stop, found = start + len(values), columns(values.reshape(-1, len(blank)))
        labels: Columns = {}
        if with_doses and question.x is not None:
            labels["row"] = np.repeat(np.arange(start, stop), count)
        if carried:
            given = table[carried][start:stop].to_frame()
            names = names_beside(carried, ["row", "t", *found])
            labels |= {new: given[name].array.repeat(count) for name, new in names.items()}
        if with_doses:
            labels["t"] = np.tile(np.asarray(query.grid), len(values))
        return pd.DataFrame(labels | found, index=pd.RangeIndex(start * count, stop * count))

    cells = (len(blank) + len(carried)) * count
    result = _tall_frame(table, query, answers, [*blank] * count, frame, cells)
    return result if with_doses else _indexed_like(question.x, result)


@contextmanager
def without_overlap_warnings() -> Iterator[None]:
    """For a summary or a plot, which shows the flags instead."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", OverlapWarning)
        yield


def names_beside(names: Sequence[str], taken: Iterable[str]) -> dict[str, str]:
    """What to call the user's columns in a result: one whose name is `taken` gains ``_``."""
    renamed, reserved = {}, set(taken)
    for name in names:
        new = name
        while new in reserved or (new != name and new in names):
            new += "_"
        renamed[name] = new
    return renamed


def as_frame(x: Any) -> Any:
    """A dict of columns or of single values as a DataFrame; anything else as it is."""
    if not isinstance(x, Mapping):
        return x
    return pd.DataFrame([x] if all(np.ndim(values) == 0 for values in x.values()) else x)


def _with_intervals(level: float, values: Array) -> Columns:
    estimate, se, outside, degrees_of_freedom = values.T[:4]
    return intervals(estimate, se, level, degrees_of_freedom) | {"outside": outside > 0}


def _tall_frame(
    table: Table,
    query: Query,
    answer: Callable[[Surface, Batch], Array],
    blank: Sequence[float],
    frame: Callable[[Array, int], pd.DataFrame],
    cells: int,
) -> Any:
    """The `answer` for each row, or `blank` outside the fitted strata.

    A pandas frame if it fits the memory limit, and otherwise a Dask frame over scratch. Each row of
    the table takes about `cells` numbers in it.
    """

    def visit(block: Block, start: int) -> Array:
        rows = Batch.of(block, start)
        out = np.tile(blank, (len(rows), 1))
        for _, surface, tile in query.effects.split(rows):
            out[tile.index - start] = answer(surface, tile)
        return out

    width = len(blank)
    panel = table.map_rows(
        "effect", visit, query.columns, width, 16 * max(width, query.n_doses) + 200
    )
    if not engine.current_plan().holds_locally(18 * cells * table.shape[0]):
        import dask.dataframe as dd

        step = max(1_000_000 // cells, 1)
        with dask.config.set({"dataframe.convert-string": False}):  # the types stay pandas's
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

"""The `Recommender` estimator."""

import os
from dataclasses import replace as changed
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from streamsvd import engine
from streamsvd.engine import (
    Array,
    Ids,
    Panel,
    Pattern,
    Record,
    Saveable,
    SelfContained,
    plain_parameters,
)

from ..lowrank.observed import unobserved_ids
from ..lowrank.questions import (
    as_ids,
    as_matrix,
    candidates,
    fit_journal,
    in_panels,
    locate,
    new_entries,
)
from . import saving
from .fitting import Auto, RankingSettings, fit
from .history import History
from .model import Interest
from .picks import as_sparse

if TYPE_CHECKING:
    import pandas as pd


class Recommender(Saveable, SelfContained, BaseEstimator):  # type: ignore[misc]
    """List the columns that each row is most likely to pick next, from clicks, counts or ratings.

    A positive entry shows interest, and a larger one shows more. Every other cell counts, with
    less weight, as a lack of it. A sparse matrix's zero or negative entry is a column that the
    row has seen and not liked. In a dense matrix, zero and NaN are no entry.

    The fit is weighted alternating least squares, started from an SVD. A sweep takes six passes,
    and a fit of large data 5 to 11 sweeps. It keeps four arrays of `rank` numbers for each row
    and column, in scratch if they do not fit in memory. What `save` writes says which entries
    were observed and which were positive, but not their values.

    Parameters
    ----------
    rank
        The number of factors, or ``"auto"`` to choose it on held-out entries.
    max_rank
        The most factors that ``"auto"`` tries. The fit needs room for that many from the start.
        By default it is 256, or 128 beyond 2 million rows and columns, or 64 beyond 4 million.
    penalty
        How far the factors are shrunk, in units that suit data of any size. About 1 is usual.
    confidence
        How many empty cells an entry outweighs, on average, beside its own.
    validation_fraction
        The share of entries that is held out to choose those three and for `validation_`. They
        join the fit afterwards.
    random_state
        A seed or a NumPy generator.

    Attributes
    ----------
    rank_, penalty_, confidence_
        What was given or chosen.
    validation_
        A `Recall`, or None if fewer than 20 rows had entries held out.
    personal_
        False if popularity did better on the held-out entries, and so ranks for every row.
    row_ids_, col_ids_
        The ids, in the order of the factors.
    row_factors_, col_factors_
        The scores are ``row_factors_ @ col_factors_.T``. There are ``rank_ + 1`` factors, of which
        the last ranks by popularity for rows with nothing to go on.
    unobserved_rows_, unobserved_columns_
        Ids that had no positive entry.
    shape_, n_observed_, n_passes_
        The matrix's shape and number of entries, and the passes that the fit took.
    """

    _FORMAT = saving.FORMAT

    def __init__(
        self,
        rank: int | Auto = "auto",
        *,
        max_rank: int | Auto = "auto",
        penalty: float | Auto = "auto",
        confidence: float | Auto = "auto",
        validation_fraction: float = 0.1,
        random_state: int | np.random.Generator | np.random.RandomState | None = None,
    ) -> None:
        self.rank = rank
        self.max_rank = max_rank
        self.penalty = penalty
        self.confidence = confidence
        self.validation_fraction = validation_fraction
        self.random_state = random_state

    def fit(self, X: object, y: None = None) -> Self:
        """Fit to an edge list from `read_edgelist`, or anything `as_operator` takes."""
        options, settings = self.get_params(deep=False), self._settings()
        with engine.job("recommend") as running:
            first_pass = running.passes
            A = as_sparse(as_matrix(X))
            model = fit(A, settings, fit_journal("ranking", A, options))
            report = {"n_observed": A.nnz, "n_passes": running.passes - first_pass}
            n_liked = engine.reduce_rows("count", np.sum, model.columns.panels["counts"])
            self._adopt(model, History.of(A, int(n_liked)), report)
            _warn_of_limits(model)
        return self

    def recommend(
        self,
        row_ids: ArrayLike,
        n: int = 10,
        *,
        among: ArrayLike | None = None,
        skip_seen: bool = True,
        allow_unseen: bool = False,
    ) -> "pd.DataFrame":
        """The `n` columns of most interest to each row, among those that it has not seen.

        Parameters
        ----------
        among
            The ids of the only columns that may be listed, such as those in stock.
        allow_unseen
            A row with nothing to go on gets the most popular columns. Without this it also gives
            a warning, and asking mostly for ids that the fit never saw is an error.

        Returns
        -------
        DataFrame
            ``row``, ``rank`` (from 1), ``column`` and ``score``, in the order asked for. A row
            with fewer than `n` columns left has fewer lines.
        """
        engine.require_count("n", n, 1)
        model = self._model
        with engine.job("recommend"):
            ids, rows = self._rows(row_ids, allow_unseen)
            chosen = candidates(model.columns, among, allow_unseen)
            seen = self._history.seen if skip_seen else Pattern()
            return model.lists(seen, chosen).frame(ids, rows, n)

    def write_recommendations(
        self,
        path: str | os.PathLike[str],
        n: int = 10,
        *,
        row_ids: ArrayLike | None = None,
        among: ArrayLike | None = None,
        allow_unseen: bool = False,
        overwrite: bool = False,
    ) -> None:
        """Write `recommend`'s table to CSV, Parquet or Zarr in blocks, by default for every row."""
        engine.require_count("n", n, 1)
        engine.require_output(path, overwrite)
        model = self._model
        with engine.job("recommend"):
            asked = self._current(model.rows.ids), self._current(engine.Positions(len(model.rows)))
            asked = asked if row_ids is None else in_panels(*self._rows(row_ids, allow_unseen))
            lists = model.lists(self._history.seen, candidates(model.columns, among, allow_unseen))
            lists.write(path, n, overwrite, *asked)

    def similar(
        self,
        col_ids: ArrayLike,
        n: int = 10,
        *,
        among: ArrayLike | None = None,
        allow_unseen: bool = False,
    ) -> "pd.DataFrame":
        """The `n` columns that are most like each of `col_ids`, by the cosine of their factors.

        Returns
        -------
        DataFrame
            ``column``, ``rank``, ``similar`` and ``score``. A column with nothing to go on has no
            lines, and is reported as in `recommend`.
        """
        engine.require_count("n", n, 1)
        side, ids = self._model.columns, as_ids(col_ids).ravel()
        with engine.job("recommend"):
            columns = locate(side, ids, "column", "They get no list.", allow_unseen)
            known = side.take("counts", columns) > 0
            lists = self._model.neighbours(candidates(side, among, allow_unseen))
            table = lists.frame(ids[known], columns[known], n)
        return table.rename(columns={"row": "column", "column": "similar"})

    def fold_in(
        self,
        row_ids: ArrayLike,
        col_ids: ArrayLike,
        values: ArrayLike | None = None,
        *,
        replace: bool = False,
    ) -> Self:
        """Add new rows, or entries to known ones, without a refit. Nothing else in the model moves.

        The three arguments broadcast, and values given twice add up. The model keeps no values,
        so an entry without one, and a known row's earlier picks, count as typical picks. Its
        dislikes stay dislikes. With `replace`, a known row's earlier entries are forgotten.
        """
        model = self._model
        if values is None:
            values = model.penalties.strength.typical
        with engine.job("recommend"):
            names, given = new_entries(model.columns, row_ids, col_ids, values)
            rows = engine.find_ids(model.rows.ids, names)
            strengths = model.merged(History() if replace else self._history, rows, given)
            matrix = engine.as_operator(strengths)
            grown = model.with_rows(Ids.plain(names), matrix)
            history = self._history.above(History.of(matrix, strengths.count_nonzero()))
        grown = changed(grown, superseded=np.union1d(model.superseded, rows[rows >= 0]))
        return self._adopt(grown, history, self._report)

    @property
    def row_ids_(self) -> Array:
        return np.asarray(engine.to_array(self._current(self._model.rows.ids)))

    @property
    def col_ids_(self) -> Array:
        return np.asarray(engine.to_array(self._model.columns.ids))

    @property
    def row_factors_(self) -> Any:
        return engine.to_array(self._current(self._model.rows.panels["factors"]))

    @property
    def col_factors_(self) -> Any:
        return engine.to_array(self._model.columns.panels["factors"])

    @property
    def unobserved_rows_(self) -> Array:
        rows = self._model.rows
        return unobserved_ids(self._current(rows.ids), self._current(rows.panels["counts"]))

    @property
    def unobserved_columns_(self) -> Array:
        return unobserved_ids(self._model.columns.ids, self._model.columns.panels["counts"])

    @property
    def _model(self) -> Interest:
        check_is_fitted(self)
        return self._interest

    def _rows(self, row_ids: ArrayLike, allow_unseen: bool) -> tuple[Array, Array]:
        ids, outcome = as_ids(row_ids).ravel(), "They get the popular columns."
        return ids, locate(self._model.rows, ids, "row", outcome, allow_unseen)

    def _current(self, panel: Panel) -> Panel:
        """Without the rows that `fold_in` has given again."""
        if not len(superseded := self._model.superseded):
            return panel
        # Each superseded row moves all the later ones down by one.
        gaps = superseded - np.arange(len(superseded))
        kept = engine.lazy(
            lambda rows: rows + np.searchsorted(gaps, rows, "right"),
            engine.Positions(self.shape_[0]),
        )
        return engine.take(panel, kept)

    def _settings(self) -> RankingSettings:
        options = self.get_params(deep=False)
        return RankingSettings(**{k: options[k] for k in options if k != "random_state"})

    def _summary(self) -> dict[str, str]:
        return {
            "model": "{:,} x {:,}, {:,} entries".format(*self.shape_, self.n_observed_),
            "rank": str(self.rank_),
            "validation": str(self.validation_ or "too few entries"),
        }

    _summary_of_lists = _summary

    def _as_record(self) -> Record:
        model, parameters = self._model, plain_parameters(self.get_params())
        facts = {"report": self._report, "parameters": parameters}
        return saving.with_history(model, self._history, facts)

    @classmethod
    def _from_record(cls, record: Record) -> Self:
        model, facts = saving.from_record(record), record.facts
        history = saving.history_in(record, model)
        return cls(**facts["parameters"])._adopt(model, history, facts["report"])

    def _adopt(self, model: Interest, history: History, report: dict[str, int]) -> Self:
        self._interest, self._history, self._report = model, history, report
        self.rank_, self.validation_, self.personal_ = model.rank, model.validation, model.personal
        self.penalty_, self.confidence_ = model.penalties.penalty, model.penalties.confidence
        self.n_observed_, self.n_passes_ = report["n_observed"], report["n_passes"]
        self.shape_ = len(model.rows) - len(model.superseded), len(model.columns)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags


def _warn_of_limits(model: Interest) -> None:
    rows, columns = (
        len(side) - engine.reduce_rows("count", np.count_nonzero, side.panels["counts"])
        for side in (model.rows, model.columns)
    )
    if rows or columns:
        engine.warn(
            f"{rows:,} row(s) and {columns:,} column(s) have no positive entry. Such rows get the "
            "popular columns, and such columns are never listed. See `unobserved_rows_` and "
            "`unobserved_columns_`."
        )
    if not model.personal:
        engine.warn(
            "Personal lists did worse than popularity on held-out entries, so every row gets the "
            "popular columns that it has not seen."
        )

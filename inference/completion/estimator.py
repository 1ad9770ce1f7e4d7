"""The `MatrixCompletion` estimator."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from streamsvd import engine
from streamsvd.engine import (
    Array,
    InputError,
    Panel,
    Pattern,
    Record,
    Saveable,
    SelfContained,
    Solver,
    plain_parameters,
)

from ..lowrank import plots as matrix_plots
from ..lowrank.lists import Lists
from ..lowrank.observed import unobserved_ids
from ..lowrank.questions import (
    as_ids,
    as_matrix,
    candidates,
    fit_journal,
    in_pairs,
    in_panels,
    locate,
    new_entries,
)
from . import saving
from .fitting import CompletionSettings, fit
from .interest import interest_in, is_informative
from .model import Model
from .newcomers import fold_in
from .predictions import Intervals, for_pairs, in_blocks, marked_pairs

if TYPE_CHECKING:
    import pandas as pd

Order = Literal["interest", "rating"]


class MatrixCompletion(Saveable, SelfContained, BaseEstimator):  # type: ignore[misc]
    """Estimate the missing entries of a nearly low-rank matrix, with intervals.

    An entry is missing if it is absent from a sparse matrix or an edge list, or is NaN. A stored
    zero is observed. Whether an entry is missing must not depend on its value.

    The default method takes about 10 passes and then two a sweep. It keeps about
    ``rank ** 2 / 2`` numbers for each row and column, in scratch if they do not fit in memory.
    What `save` writes says which entries were observed, for `recommend`, but not their values,
    unless it is a full covariance model.

    Parameters
    ----------
    rank
        The number of factors, not counting offsets; or ``"auto"`` for as many as the data
        supports.
    method
        ``"variational"`` fits row and column offsets and factors by variational alternating
        least squares. ``"one-shot"`` is Algorithm 3 of the thesis, which assumes uniform sampling.
    standardize
        Whether each column has units of its own, as in a table of measurements. ``"auto"`` decides
        from the columns' ranges, and on held-out entries where those leave doubt.
    max_rank
        The most factors that ``"auto"`` tries in the variational method. The fit needs room for
        that many from the start. By default it is 62, or 30 beyond 585,000 rows and columns, or
        14 beyond 2 million.
    validation_fraction
        The share of entries, up to 100,000, that is held out for `validation_`. They join the
        fit afterwards.
    sampling_rate
        For ``"one-shot"``, the probability of observing an entry. By default the observed share.
    tol, max_iter
        Sweeps stop once the noise variance has twice in a row changed by less than this share,
        or with a warning after `max_iter`.
    solver
        `BlockKrylov` or `RsRSVD`, for the one-shot method's decomposition or the other's start.
    random_state
        A seed or a NumPy generator.

    Attributes
    ----------
    rank_
        The number of factors. A narrow table may get its full covariance, with one for each column.
    standardized_
        Whether each column was taken to have its own units.
    validation_
        A `Validation`, or None if fewer than about 10 entries would be held out.
    row_ids_, col_ids_
        The ids, in the order of the factors.
    row_factors_, col_factors_
        Before clipping, the estimates are ``intercept_ + row_factors_ @ col_factors_.T``.
    bounds_
        Estimates are clipped to these: the least and the greatest value if at least 0.1% of the
        entries take it, as on a rating scale, and otherwise infinite. With `standardized_`, each
        is an array with an item for each column, and a column that is never negative stays so.
    noise_variance_
        The variance of a typical reading about its true entry; with `standardized_`, as a share of
        its column's variance.
    unobserved_rows_, unobserved_columns_
        Ids that had no observed entry.
    id_columns_
        The names of an edge list's two columns of ids, if it had any.
    shape_, symmetric_, n_observed_, n_iter_, n_passes_, converged_
        The matrix's shape, symmetry and number of entries; the sweeps and passes that the fit
        took; and whether it met `tol`.
    """

    _FORMAT = saving.FORMAT

    def __init__(
        self,
        rank: int | Literal["auto"] = "auto",
        *,
        method: Literal["variational", "one-shot"] = "variational",
        standardize: bool | Literal["auto"] = "auto",
        max_rank: int | Literal["auto"] = "auto",
        validation_fraction: float = 0.05,
        sampling_rate: float | None = None,
        tol: float = 2e-3,
        max_iter: int = 100,
        solver: Solver | None = None,
        random_state: Any = None,
    ) -> None:
        self.rank = rank
        self.method = method
        self.standardize = standardize
        self.max_rank = max_rank
        self.validation_fraction = validation_fraction
        self.sampling_rate = sampling_rate
        self.tol = tol
        self.max_iter = max_iter
        self.solver = solver
        self.random_state = random_state

    def fit(self, X: Any, y: None = None) -> Self:
        """Fit to a weighted edge list from `read_edgelist`, or anything `as_operator` takes."""
        options, settings = self.get_params(deep=False), self._settings()
        with engine.job("complete"):
            A = as_matrix(X).require_entries("MatrixCompletion")
            return self._adopt(fit(A, settings, fit_journal("completion", A, options)))

    def predict(self, row_ids: ArrayLike, col_ids: ArrayLike, *, allow_unseen: bool = False) -> Any:
        """The estimate for each pair of ids. The two broadcast, as NumPy arrays do.

        An id that the fit did not meet is taken for a typical row or column with few entries.
        Unless `allow_unseen`, that gives a warning, and asking mostly for such ids is an error.
        """
        with engine.job("predict"):
            pairs = self._positions(row_ids, col_ids, allow_unseen)
            return for_pairs(lambda *block: [self._model.estimates(*block)], 1, *pairs)[0]

    def predict_interval(
        self,
        row_ids: ArrayLike,
        col_ids: ArrayLike,
        level: float = 0.95,
        kind: Literal["rating", "mean"] = "rating",
        *,
        allow_unseen: bool = False,
    ) -> tuple[Any, Any]:
        """Lower and upper ends for a new ``"rating"`` of each pair, or for its true ``"mean"``."""
        intervals = Intervals(self._model, level, kind)
        with engine.job("predict"):
            lower, upper = for_pairs(intervals, 2, *self._positions(row_ids, col_ids, allow_unseen))
        return lower, upper

    def recommend(
        self,
        row_ids: ArrayLike,
        n: int = 10,
        *,
        by: Order = "interest",
        among: ArrayLike | None = None,
        skip_seen: bool = True,
        allow_unseen: bool = False,
    ) -> "pd.DataFrame":
        """The best `n` columns for each row, among those that it has not seen.

        Parameters
        ----------
        by
            ``"interest"`` lists what the row is most likely to pick, as `Recommender` does from
            the pattern of observed entries; the first such call fits that ranking. ``"rating"``
            lists the highest estimates. It also stands in where the pattern is no better a guide
            than chance.
        among
            The ids of the only columns that may be listed.
        allow_unseen
            As for `predict`.

        Returns
        -------
        DataFrame
            ``row``, ``rank`` (from 1), ``column`` and ``estimate``, in the order asked for. A row
            with fewer than `n` columns left has fewer lines.
        """
        engine.require_count("n", n, 1)
        with engine.job("recommend"):
            ids, rows = self._rows(row_ids, allow_unseen)
            chosen = candidates(self._model.columns, among, allow_unseen)
            return self._lists(by, chosen, skip_seen).frame(ids, rows, n)

    def write_recommendations(
        self,
        path: str | os.PathLike[str],
        n: int = 10,
        *,
        row_ids: ArrayLike | None = None,
        by: Order = "interest",
        among: ArrayLike | None = None,
        allow_unseen: bool = False,
        overwrite: bool = False,
    ) -> None:
        """Write `recommend`'s table to CSV, Parquet or Zarr in blocks, by default for every row."""
        engine.require_count("n", n, 1)
        engine.require_output(path, overwrite)
        with engine.job("recommend"):
            model = self._model
            asked: tuple[Panel, Panel] = model.rows.ids, engine.Positions(len(model.rows))
            asked = asked if row_ids is None else in_panels(*self._rows(row_ids, allow_unseen))
            lists = self._lists(by, candidates(model.columns, among, allow_unseen))
            lists.write(path, n, overwrite, *asked)

    def fold_in(self, row_ids: ArrayLike, col_ids: ArrayLike, values: ArrayLike) -> Self:
        """Add new rows, such as new users, from their entries. Nothing else in the model moves.

        The three arguments broadcast. Entries in columns that the model lacks are passed over.
        """
        model, fitted = self._model, self._fitted
        if fitted.prior is None or model.symmetric:
            raise InputError(
                "fold_in needs the variational method and a matrix that is not symmetric."
            )
        with engine.job("complete"):
            names, entries = new_entries(model.columns, row_ids, col_ids, values)
            model, seen = fold_in(model, fitted.prior, fitted.seen, names, entries)
        return self._adopt(replace(fitted, model=model, seen=seen))

    def plot_calibration(self, ax: Any = None) -> Any:
        """The share of held-out entries within their intervals, against the stated level."""
        check_is_fitted(self)
        if self.validation_ is None:
            raise InputError("No entries were held out. Raise validation_fraction and fit again.")
        scores = self.validation_
        return matrix_plots.plot_calibration(scores.coverage, scores.n_entries, ax)

    @property
    def bounds_(self) -> tuple[Array | float, Array | float]:
        model = self._model
        return model.limits(np.arange(len(model.columns))) if model.standardised else model.bounds

    @property
    def row_ids_(self) -> Any:
        return engine.to_array(self._model.rows.ids)

    @property
    def col_ids_(self) -> Any:
        return engine.to_array(self._model.columns.ids)

    @property
    def row_factors_(self) -> Any:
        scale = self._model.scale
        return engine.to_array(
            engine.lazy(lambda rows: rows * scale, self._model.rows.panels["factors"])
        )

    @property
    def col_factors_(self) -> Any:
        return engine.to_array(self._model.columns.panels["factors"])

    @property
    def unobserved_rows_(self) -> Array:
        return unobserved_ids(self._model.rows.ids, self._model.rows.panels["counts"])

    @property
    def unobserved_columns_(self) -> Array:
        return unobserved_ids(self._model.columns.ids, self._model.columns.panels["counts"])

    @property
    def _model(self) -> Model:
        check_is_fitted(self)
        return self._fitted.model

    def _settings(self) -> CompletionSettings:
        options = self.get_params(deep=False)
        return CompletionSettings(**{k: options[k] for k in options if k != "random_state"})

    def _summary(self) -> dict[str, str]:
        shape = "{:,} x {:,}".format(*self.shape_) + ", symmetric" * self.symmetric_
        shape += ", each column in its own units" * self.standardized_
        return {
            "model": f"{shape}, {self.n_observed_:,} observed",
            "rank": str(self.rank_),
            "validation": str(self.validation_ or "too few entries"),
        }

    def _summary_of_lists(self) -> dict[str, str]:
        """For the command ``recommend``: how the lists are ordered, once any have been made."""
        facts, interest = {"model": self._summary()["model"]}, self._fitted.interest
        if interest is None:
            return facts
        if not is_informative(interest):
            return facts | {"order": "by estimate, as the pattern of entries is no guide to picks"}
        order = "by what each row is likely to pick"
        return facts | {"order": order, "validation": str(interest.validation)}

    def _as_record(self) -> Record:
        check_is_fitted(self)
        return saving.as_record(self._fitted, plain_parameters(self.get_params(deep=False)))

    @classmethod
    def _from_record(cls, record: Record) -> Self:
        return cls(**record.facts["parameters"])._adopt(saving.from_record(record))

    def _adopt(self, fitted: saving.Fitted) -> Self:
        model, report = fitted.model, fitted.report
        self._fitted, self.validation_ = fitted, fitted.validation
        self.rank_, self.symmetric_ = model.rank, model.symmetric
        self.intercept_, self.standardized_ = model.shift, model.standardised
        self.noise_variance_ = None if model.noise is None else model.noise * model.scale**2
        self.n_observed_, self.n_iter_ = report["n_observed"], report["n_iter"]
        self.id_columns_ = tuple(report.get("id_columns", ()))
        self.n_passes_, self.converged_ = report["n_passes"], report["converged"]
        self.shape_ = model.rows.ids.shape[0], model.columns.ids.shape[0]
        return self

    def _lists(self, by: Order, among: Array | None, skip_seen: bool = True) -> Lists:
        engine.require_choice("by", by, ("interest", "rating"))
        model, seen = self._model, self._fitted.seen
        sides = model.rows, model.columns
        if by == "interest":
            interest = interest_in(model, seen, self._fitted.interest)
            self._fitted = replace(self._fitted, interest=interest)
            if is_informative(interest):
                sides = interest.rows, interest.columns
        lookup = (seen if skip_seen else Pattern()).lookup
        return Lists(*sides, lookup, model.symmetric, among, model.estimates)

    def _rows(self, row_ids: ArrayLike, allow_unseen: bool) -> tuple[Array, Array]:
        ids, outcome = as_ids(row_ids).ravel(), "They get a typical row's list."
        return ids, locate(self._model.rows, ids, "row", outcome, allow_unseen)

    def _write_predictions(
        self,
        path: str,
        wanted: tuple[Array, Array] | Panel,
        level: float,
        kind: Literal["rating", "mean"],
        allow_unseen: bool,
    ) -> None:
        """For the command ``complete``: of pairs of ids, or of the cells that `find_gaps` marks."""
        intervals = Intervals(self._model, level, kind)
        if isinstance(wanted, tuple):
            pairs = in_blocks(*self._positions(*wanted, allow_unseen))
            intervals.write(path, pairs, in_panels(*wanted))
        else:
            intervals.write(path, marked_pairs(wanted), None)

    def _positions(
        self, row_ids: ArrayLike, col_ids: ArrayLike, allow_unseen: bool
    ) -> tuple[Array, Array]:
        asked = {"row": (self._model.rows, row_ids), "column": (self._model.columns, col_ids)}
        outcomes = {what: f"They are taken for typical {what}s." for what in asked}
        if self.standardized_:
            outcomes["column"] = "Their units are unknown, so their estimates are NaN."
        rows, columns = in_pairs(
            *(
                locate(side, as_ids(ids), what, outcomes[what], allow_unseen)
                for what, (side, ids) in asked.items()
            )
        )
        return rows, columns

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

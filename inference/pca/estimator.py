"""The `PCA` estimator."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from streamsvd import engine
from streamsvd.engine import (
    Array,
    InputError,
    NotFiniteError,
    Operator,
    Output,
    Panel,
    Positions,
    Solver,
    Table,
)

from ..estimators import PanelEstimator
from ..lowrank import plots as matrix_plots
from .estimates import GapModel
from .fitting import Fit, Settings, fit
from .likelihood import log_likelihood
from .scores import Latent

_MOST_POINTS = 20_000


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, PanelEstimator):  # type: ignore[misc]
    """Principal components of samples in rows, where NaN is a missing entry.

    On complete data it is ordinary PCA, and sparse data is centred without being made dense.
    With gaps, it decomposes the covariance matrix that EM estimates, so features may go missing
    together, and for reasons that the other features show.

    Complete dense data with up to 1,024 features takes two passes. Other complete data takes a
    solver's passes, and no memory of size ``features ** 2``. EM takes three passes over a small
    table, and some tens over a large or wide one.

    Parameters
    ----------
    n_components
        How many; or the share of variance to explain, between 0 and 1; or None for all.
    method
        ``"centered"``, or ``"hollow"`` for Algorithm 4 of the thesis, which does not centre,
        assumes one rate, zeroes the diagonal and orders eigenvalues by magnitude.
    diagonal
        ``"observed"`` keeps each feature's variance. ``"imputed"`` (HeteroPCA) takes the
        diagonal from the components, which suits features with unequal noise.
    standardize
        Divide each feature by its standard deviation first.
    clip
        Pull in values that are more than this many standard deviations from their feature's
        mean, and centre again. Sparse data stays sparse.
    whiten
        Give the scores unit variance.
    absent
        What an entry that sparse data does not store is: ``"zero"`` or ``"missing"``.
    tol, solver
        As for `svd`. With gaps `tol` is 1e-4 by default, and for an imputed diagonal 1e-3.
        A larger one also ends EM sooner.
    random_state
        A seed or a NumPy generator.

    Attributes
    ----------
    components_, explained_variance_, explained_variance_ratio_, singular_values_
        As in scikit-learn, signs included; so are `mean_`, `noise_variance_`, `n_components_`,
        `n_samples_`, `n_features_in_` and `feature_names_in_`.
    eigenvalues_
        `explained_variance_` before negative values, which gaps can cause, are set to zero.
    scale_
        What each feature is divided by.
    n_observed_
        Each feature's number of observed entries.
    unobserved_samples_, unobserved_features_
        Ids that had no observed entry. Their scores and loadings are zero.
    unobserved_pairs_
        ``(pairs, 2)``: ids of features that no sample has together. Beyond 256 features, only some
        are listed.
    n_passes_, converged_
        What the fit took.
    """

    def __init__(
        self,
        n_components: int | float | None = None,
        *,
        method: Literal["centered", "hollow"] = "centered",
        diagonal: Literal["observed", "imputed"] = "observed",
        standardize: bool = False,
        clip: float | None = None,
        whiten: bool = False,
        absent: Literal["zero", "missing"] = "zero",
        tol: float | None = None,
        solver: Solver | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.method = method
        self.diagonal = diagonal
        self.standardize = standardize
        self.clip = clip
        self.whiten = whiten
        self.absent = absent
        self.tol = tol
        self.solver = solver
        self.random_state = random_state

    def fit(self, X: Any, y: None = None) -> Self:
        """Find the components of `X`: anything that `as_operator` takes."""
        with engine.job("pca"):
            self._fit(self._operator(X, reset=True))
        return self

    def fit_transform(self, X: Any, y: None = None) -> Any:
        """`fit`, then the scores of `X`."""
        with engine.job("pca"):
            A = self._operator(X, reset=True)
            scores = self._fit(A).scores
            return self._finished(self._scores(A) if scores is None else scores, A)

    def transform(self, X: Any) -> Any:
        """Each sample's scores: its projection, once any gaps are imputed.

        One pass, or up to two if there are gaps. Beyond the memory limit the result is a Dask
        array.
        """
        check_is_fitted(self)
        with engine.job("pca"):
            A = self._operator(X, reset=False)
            return self._finished(self._scores(A), A)

    def inverse_transform(self, X: Any) -> Any:
        """The samples, in the original units, that the scores `X` stand for."""
        check_is_fitted(self)
        scores = engine.as_panel(
            X if hasattr(X, "dask") else check_array(X, dtype=["float64", "float32"])
        )
        if scores.shape[1:] != (self.n_components_,):
            raise InputError(f"Scores need {self.n_components_} columns, not shape {scores.shape}.")
        dtype = np.result_type(scores.dtype, self.mean_)
        with engine.job("pca"):
            weights = (engine.load(self._panels["vectors"]).T * self.scale_).astype(dtype)
            weights *= self._score_scales[:, None]
            restored = partial(_restored, weights, self.mean_)
            return engine.to_array(
                engine.lazy(restored, scores, out=Output(self.n_features_in_, dtype))
            )

    def impute(self, X: Any) -> Any:
        """Dense `X` with each NaN replaced by its expected value, given the rest of its row.

        One pass or two. A DataFrame gives a DataFrame, and a result beyond the memory limit is a
        Dask array.
        """
        check_is_fitted(self)
        with engine.job("pca"):
            A = self._operator(X, reset=False)
            if not A.traits.dense:
                raise InputError("impute fills the NaNs of dense data. Use MatrixCompletion.")
            filled = self._gap_model.impute(self._clipped(A))
            result = engine.to_array(self._bounds.restored(A, filled) if self._bounds else filled)
        if _is_frame(X) and isinstance(result, np.ndarray):
            return type(X)(result, index=X.index, columns=X.columns)
        return result

    def score_samples(self, X: Any) -> Any:
        """The log-likelihood of each sample's observed entries, under probabilistic PCA.

        It is a density in the units of `X`, so fits with and without `standardize` compare. It
        takes two passes, or up to four if there are gaps.
        """
        check_is_fitted(self)
        with engine.job("pca"):
            return engine.to_array(self._log_likelihood(self._operator(X, reset=False)))

    def score(self, X: Any, y: None = None) -> float:
        """The mean of `score_samples`, by which `GridSearchCV` can choose `n_components`."""
        check_is_fitted(self)
        with engine.job("pca"):
            each = self._log_likelihood(self._operator(X, reset=False))
            return float(engine.reduce_rows("score", np.sum, each) / each.shape[0])

    def plot_explained_variance(self, ax: Any = None) -> Any:
        """Each component's share of the variance, and their running total."""
        check_is_fitted(self)
        return matrix_plots.plot_explained_variance(self.explained_variance_ratio_, ax)

    def plot_scores(
        self, X: Any, groups: Any = None, components: tuple[int, int] = (0, 1), ax: Any = None
    ) -> Any:
        """The samples of `X`, or 20,000 of them, on two components, coloured by `groups`."""
        check_is_fitted(self)
        if len(components) != 2 or not set(components) <= set(range(self.n_components_)):
            raise InputError(f"components must be two of 0 to {self.n_components_ - 1}.")
        with engine.job("pca"):
            A = self._operator(X, reset=False)
            n_rows = A.shape[0]
            if groups is not None and len(groups) != n_rows:
                raise InputError(f"There are {len(groups):,} groups for {n_rows:,} samples.")
            shown = np.random.default_rng(0).choice(n_rows, min(n_rows, _MOST_POINTS), False)
            points = (engine.take_rows(self._scores(A), shown) / self._score_scales)[:, components]
        titles = [
            f"component {at + 1} ({self.explained_variance_ratio_[at]:.1%})" for at in components
        ]
        groups = None if groups is None else np.asarray(groups)[shown]
        return matrix_plots.plot_scores(points, titles, groups, ax)

    def plot_loadings(
        self, components: Sequence[int] | None = None, n_features: int = 25, ax: Any = None
    ) -> Any:
        """A grid of the loadings on `components`, by default the first six.

        It shows the `n_features` features that load most, grouped by their chief component.
        """
        check_is_fitted(self)
        chosen = list(range(min(self.n_components_, 6)) if components is None else components)
        if not chosen or not set(chosen) <= set(range(self.n_components_)):
            raise InputError(f"components must be some of 0 to {self.n_components_ - 1}.")
        engine.require_count("n_features", n_features, 1)
        with engine.job("pca"):
            loadings = engine.load(engine.lazy(lambda u: u[:, chosen], self._panels["vectors"]))
            shown = matrix_plots.strongest_features(loadings, n_features)
            names = engine.take_rows(self._panels["ids"], shown) if "ids" in self._panels else shown
        titles = [f"{at + 1}\n{self.explained_variance_ratio_[at]:.1%}" for at in chosen]
        return matrix_plots.plot_loadings(loadings[shown], names, titles, ax)

    def _fit(self, A: Operator) -> Fit:
        options = self.get_params(deep=False)
        del options["whiten"]
        found = fit(A, Settings(seed=engine.draw_seed(options.pop("random_state")), **options))
        latent, dtype, counts = found.latent, A.dtype, found.features.moments.counts
        self._panels = {"vectors": latent.vectors}
        if not isinstance(A.col_labels, Positions):
            self._panels["ids"] = A.col_labels
        self._scaling, self._variances, self._noise = latent.scaling, latent.variances, latent.noise
        self._own_gap_model, self._bounds = found.gap_model, found.bounds
        self.components_ = engine.to_array(engine.cast(latent.vectors, dtype)).T
        self.eigenvalues_ = found.eigenvalues.astype(dtype)
        self.explained_variance_ = latent.variances.astype(dtype)
        self.explained_variance_ratio_ = found.ratios.astype(dtype)
        self.n_samples_, self.n_components_ = A.shape[0], len(found.ratios)
        self.singular_values_ = np.sqrt(latent.variances * (A.shape[0] - 1)).astype(dtype)
        means = latent.scaling.means + (found.bounds.shifts if found.bounds else 0)
        self.mean_, self.scale_ = means.astype(dtype), latent.scaling.scales.astype(dtype)
        self.noise_variance_, self.n_observed_ = latent.noise, counts.astype(np.int64)
        self.unobserved_samples_, self.unobserved_features_ = found.unobserved[:2]
        self.unobserved_pairs_ = found.unobserved[2]
        self.n_passes_, self.converged_ = found.n_passes, found.converged
        return found

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    @property
    def _latent(self) -> Latent:
        return Latent(self._panels["vectors"], self._variances, self._noise, self._scaling)

    @property
    def _score_scales(self) -> Array:
        if not self.whiten:
            return np.ones(self.n_components_)
        return np.asarray(np.maximum(np.sqrt(self._variances), np.finfo(self.mean_.dtype).eps))

    @property
    def _gap_model(self) -> GapModel:
        return self._own_gap_model or self._latent

    def _clipped(self, A: Operator) -> Operator:
        return self._bounds.clipped(A) if self._bounds else A

    def _scores(self, A: Operator) -> Panel:
        A = self._clipped(A)
        if A.traits.dense or self.absent == "zero":
            try:
                return self._scaling.complete(A).apply(
                    engine.cast(self._panels["vectors"], A.dtype)
                )
            except NotFiniteError:
                pass  # NaN is a gap; infinity is refused again below
        return self._gap_model.project(A, self._scaling, self._panels["vectors"])

    def _log_likelihood(self, A: Operator) -> Panel:
        # As in scikit-learn, a component's variance includes the noise.
        signal = np.maximum(self._variances - self._noise, 0)
        model, A = replace(self._latent, variances=signal), self._clipped(A)
        return log_likelihood(model, A, self.absent == "missing")

    def _finished(self, scores: Panel, A: Operator) -> Any:
        scales = self._score_scales
        if self.whiten:
            scores = engine.lazy(lambda rows: rows / scales, scores)
        return engine.to_array(engine.cast(scores, A.dtype))

    def _operator(self, X: Any, reset: bool) -> Operator:
        in_memory = isinstance(X, np.ndarray | list | tuple) or sp.issparse(X)
        in_memory = in_memory and not np.ma.is_masked(X)  # validation would drop the mask
        if _is_frame(X):
            validate_data(self, X, reset=reset, skip_check_array=True)
        elif in_memory or (hasattr(X, "__array__") and not hasattr(X, "shape")):
            options = {"ensure_all_finite": False, "ensure_min_samples": 1 + reset}
            X = validate_data(self, X, reset=reset, accept_sparse=True, **options)
        elif reset and isinstance(X, Table):
            self.feature_names_in_ = np.asarray(X.col_ids, object)
        elif reset:
            self.__dict__.pop("feature_names_in_", None)
        A = engine.as_operator(X)
        is_frame = hasattr(X, "__arrow_c_stream__") or hasattr(X, "collect_batches")
        if is_frame and isinstance(A, Table) and A.shape[1] < len(A.columns):
            text = next(name for name in A.columns if A.kinds[name] == "text")
            raise InputError(f"Column {text!r} is not numeric. Drop it, or code it as numbers.")
        if reset:
            self.n_features_in_ = A.shape[1]
        elif A.shape[1] != self.n_features_in_:
            raise InputError(
                f"X has {A.shape[1]} features, but PCA is expecting {self.n_features_in_} features."
            )
        elif "ids" in self._panels and not isinstance(A.col_labels, Positions):
            _require_same_ids(self._panels["ids"], A.col_labels)
        return A

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _is_frame(X: Any) -> bool:
    return "pandas" in sys.modules and isinstance(X, sys.modules["pandas"].DataFrame)


def _require_same_ids(fitted: Panel, given: Panel) -> None:
    if wrong := engine.first_difference(fitted, given):
        raise InputError(
            f"X has the feature {wrong[1]!r} where the fit had {wrong[0]!r}. Features must "
            "be the same, in the same order."
        )


def _restored(weights: Array, means: Array, scores: Array) -> Array:
    return np.asarray(scores @ weights + means)

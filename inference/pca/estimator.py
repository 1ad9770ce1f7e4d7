"""The `PCA` estimator."""

from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from streamsvd import engine
from streamsvd.engine import (
    Array,
    InputError,
    NotFiniteError,
    Operator,
    Panel,
    Solver,
)

from .estimates import GapModel
from .fitting import Fit, Settings, fit
from .likelihood import log_likelihood
from .reducer import Reducer
from .saving import PCA_ATTRIBUTES, PCA_FORMAT
from .scores import Latent


class PCA(Reducer):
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
        The passes over the data, and whether the fit met its tolerance.
    """

    _FORMAT, _SAVED = PCA_FORMAT, PCA_ATTRIBUTES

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
        if engine.is_pandas(X) and isinstance(result, np.ndarray):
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

    def _settings(self) -> Settings:
        options = self.get_params(deep=False)
        del options["whiten"]
        return Settings(seed=engine.draw_seed(options.pop("random_state")), **options)

    def _fit(self, A: Operator) -> Fit:
        found = fit(A, self._settings())
        latent, dtype, counts = found.latent, A.dtype, found.features.moments.counts
        means = latent.scaling.means + (found.bounds.shifts if found.bounds else 0)
        self._keep(A, latent.vectors, means, latent.scaling.scales)
        self._scaling, self._variances = latent.scaling, latent.variances
        self._own_gap_model, self._bounds = found.gap_model, found.bounds
        self.eigenvalues_ = found.eigenvalues.astype(dtype)
        self.explained_variance_ = latent.variances.astype(dtype)
        self.explained_variance_ratio_ = found.ratios.astype(dtype)
        self.n_samples_ = A.shape[0]
        self.singular_values_ = np.sqrt(latent.variances * (A.shape[0] - 1)).astype(dtype)
        self.noise_variance_, self.n_observed_ = latent.noise, counts.astype(np.int64)
        self.unobserved_samples_, self.unobserved_features_ = found.unobserved[:2]
        self.unobserved_pairs_ = found.unobserved[2]
        self.n_passes_, self.converged_ = found.n_passes, found.converged
        return found

    def _show_components(self) -> None:
        super()._show_components()
        self.mean_, self.scale_ = self._means, self._scales

    @property
    def _latent(self) -> Latent:
        return Latent(self._panels["vectors"], self._variances, self.noise_variance_, self._scaling)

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
        signal = np.maximum(self._variances - self.noise_variance_, 0)
        model, A = replace(self._latent, variances=signal), self._clipped(A)
        return log_likelihood(model, A, self.absent == "missing")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

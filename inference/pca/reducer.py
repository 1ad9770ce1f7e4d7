"""What `PCA` and `TruncatedSVD` share: their input, their inverse and their plots."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from streamsvd import engine
from streamsvd.engine import (
    Array,
    InputError,
    MemoryArray,
    Operator,
    Output,
    Panel,
    Positions,
    Record,
    Saveable,
    Table,
)

from ..estimators import PanelEstimator
from ..lowrank import plots as matrix_plots
from .saving import SavedAttributes

# More points would only hide each other.
_MOST_POINTS = 20_000


class Reducer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Saveable, PanelEstimator):  # type: ignore[misc]
    """A transformer that projects samples on the panel ``"vectors"``."""

    _SAVED: ClassVar[SavedAttributes]
    n_components_: int
    n_features_in_: int
    explained_variance_ratio_: Array

    def transform(self, X: Any) -> Any:
        """Each sample's scores: its projection, once any gaps are imputed.

        One pass, or up to three if there are gaps. Beyond the memory limit the result is a Dask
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
        dtype = np.result_type(scores.dtype, self._means)
        with engine.job("pca"):
            weights = (engine.load(self._panels["vectors"]).T * self._scales).astype(dtype)
            weights *= self._score_scales[:, None]
            restored = partial(_restored, weights, self._means)
            return engine.to_array(
                engine.lazy(restored, scores, out=Output(self.n_features_in_, dtype))
            )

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
        titles = [f"pc_{at} ({self.explained_variance_ratio_[at]:.1%})" for at in components]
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
        titles = [f"pc_{at}\n{self.explained_variance_ratio_[at]:.1%}" for at in chosen]
        return matrix_plots.plot_loadings(loadings[shown], names, titles, ax)

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def _keep(self, A: Operator, vectors: Panel, means: Array, scales: Array) -> None:
        """Hold the projection of ``(A - means) / scales`` on `vectors`."""
        self._panels = {"vectors": vectors}
        if not isinstance(A.col_labels, Positions):
            self._panels["ids"] = A.col_labels
        self._means, self._scales = means.astype(A.dtype), scales.astype(A.dtype)
        self._show_components()

    def _show_components(self) -> None:
        vectors = self._panels["vectors"]
        self.components_ = engine.to_array(engine.cast(vectors, self._means.dtype)).T
        self.n_features_in_, self.n_components_ = vectors.shape

    def _summary(self) -> dict[str, str]:
        return {
            "model": f"{self.n_components_:,} components of {self.n_features_in_:,} features",
            "explained": f"{self.explained_variance_ratio_.sum():.1%} in all",
        }

    def _as_record(self) -> Record:
        check_is_fitted(self)
        state = {key: getattr(self, name) for key, name in self._SAVED.state.items()}
        ids = {key: vars(self)[name] for key, name in self._SAVED.ids.items() if name in vars(self)}
        facts = {
            "parameters": engine.plain_parameters(self.get_params(deep=False)),
            "shapes": {key: array.shape for key, array in ids.items()},
        }
        panels = {key: MemoryArray(array.ravel()) for key, array in ids.items()}
        return Record(facts, self._panels | panels, state)

    @classmethod
    def _from_record(cls, record: Record) -> Self:
        self, panels = cls(**record.facts["parameters"]), dict(record.panels)
        for key, name in cls._SAVED.state.items():
            setattr(self, name, record.state[key])
        for key, shape in record.facts["shapes"].items():
            setattr(self, cls._SAVED.ids[key], engine.load(panels.pop(key)).reshape(shape))
        self._panels = panels
        self._show_components()
        return self

    def _scores(self, A: Operator) -> Panel:
        return A.apply(engine.cast(self._panels["vectors"], A.dtype))

    @property
    def _score_scales(self) -> Array:
        return np.ones(self.n_components_)

    def _finished(self, scores: Panel, A: Operator) -> Any:
        if ((scales := self._score_scales) != 1).any():
            scores = engine.lazy(lambda rows: rows / scales, scores)
        return engine.to_array(engine.cast(scores, A.dtype))

    def _operator(self, X: Any, reset: bool) -> Operator:
        in_memory = isinstance(X, np.ndarray | list | tuple) or sp.issparse(X)
        in_memory = in_memory and not np.ma.is_masked(X)  # validation would drop the mask
        if engine.is_pandas(X):
            validate_data(self, X, reset=reset, skip_check_array=True)
        elif in_memory or (hasattr(X, "__array__") and not hasattr(X, "shape")):
            options = {"ensure_all_finite": False, "ensure_min_samples": 1 + reset}
            X = validate_data(self, X, reset=reset, accept_sparse=True, **options)
        elif reset and isinstance(X, Table):
            self.feature_names_in_ = np.asarray(X.col_ids, object)
        elif reset:
            self.__dict__.pop("feature_names_in_", None)
        A = engine.as_operator(X)
        has_columns = hasattr(X, "__arrow_c_stream__") or hasattr(X, "collect_batches")
        if has_columns and isinstance(A, Table) and A.shape[1] < len(A.columns):
            text = next(name for name in A.columns if A.kinds[name] == "text")
            raise InputError(f"Column {text!r} is not numeric. Drop it, or code it as numbers.")
        if reset:
            self.n_features_in_ = A.shape[1]
        elif A.shape[1] != self.n_features_in_:
            raise InputError(
                f"X has {A.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features."
            )
        elif "ids" in self._panels and not isinstance(A.col_labels, Positions):
            _require_same_ids(self._panels["ids"], A.col_labels)
        return A

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _require_same_ids(fitted: Panel, given: Panel) -> None:
    if wrong := engine.first_difference(fitted, given):
        raise InputError(
            f"X has the feature {wrong[1]!r} where the fit had {wrong[0]!r}. Features must "
            "be the same, in the same order."
        )


def _restored(weights: Array, means: Array, scores: Array) -> Array:
    return np.asarray(scores @ weights + means)

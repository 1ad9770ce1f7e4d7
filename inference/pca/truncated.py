"""The `TruncatedSVD` estimator."""

from typing import Any, Self

import numpy as np

from streamsvd import engine
from streamsvd.engine import Moments, Operator, Panel, Solver

from .components import loading_signs
from .fitting import require_components
from .reducer import Reducer
from .saving import SVD_ATTRIBUTES, SVD_FORMAT


class TruncatedSVD(Reducer):
    """Projection on the leading right singular vectors, with no centring, as in LSA.

    It stands in for scikit-learn's class of this name, and takes anything that `as_operator`
    takes. It costs the passes of `svd` and two more. NaN is an error: `PCA` takes gaps.

    Parameters
    ----------
    n_components
        From 1 to the length of the shorter side.
    tol, solver
        As for `svd`, but `tol` is 1e-4 in either precision.
    random_state
        A seed or a NumPy generator.

    Attributes
    ----------
    components_, singular_values_, explained_variance_, explained_variance_ratio_
        As in scikit-learn, signs included. The variances are those of the scores, so the first
        component, which is mostly the mean, need not have the largest.
    n_passes_, converged_
        The passes over the data, and whether the fit met its tolerance.
    """

    _FORMAT, _SAVED = SVD_FORMAT, SVD_ATTRIBUTES

    def __init__(
        self,
        n_components: int = 2,
        *,
        tol: float = 1e-4,
        solver: Solver | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.tol = tol
        self.solver = solver
        self.random_state = random_state

    def fit(self, X: Any, y: None = None) -> Self:
        """Find the components of `X`."""
        with engine.job("svd"):
            self._fit(self._operator(X, reset=True))
        return self

    def fit_transform(self, X: Any, y: None = None) -> Any:
        """`fit`, then the scores of `X`."""
        with engine.job("svd"):
            A = self._operator(X, reset=True)
            return self._finished(self._fit(A), A)

    def _fit(self, A: Operator) -> Panel:
        """Returns the scores."""
        engine.require_count("n_components", self.n_components, 1)
        require_components(self.n_components, *A.require_entries("TruncatedSVD").shape)
        with engine.job("svd") as running:
            first_pass, seed = running.passes, engine.draw_seed(self.random_state)
            found = engine.svd(A, self.n_components, tol=self.tol, solver=self.solver, rng=seed)
            (vectors,) = engine.combine_columns([found.right], np.diag(loading_signs(found.right)))
            self._keep(A, vectors, np.zeros(A.shape[1]), np.ones(A.shape[1]))
            scores = engine.materialise("scores", self._scores(A))
            spread = engine.reduce_rows("variance", Moments.of, scores, combine=Moments.pooled)
            features = A.T.row_moments().moments
            total = engine.reduce_rows("variance", lambda rows: rows[:, 2].sum(), features)
            self.n_passes_, self.converged_ = running.passes - first_pass, found.converged
        self.singular_values_ = found.s
        self.explained_variance_ = (spread.squares / A.shape[0]).astype(A.dtype)
        self.explained_variance_ratio_ = (spread.squares / (total or 1)).astype(A.dtype)
        return scores

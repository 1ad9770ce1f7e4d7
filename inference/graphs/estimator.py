"""What the graph estimators share: their input, and the solve's diagnostics."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils.validation import check_is_fitted, validate_data

from streamsvd.operators.base import Operator
from streamsvd.readers.opening import as_operator
from streamsvd.solvers.results import EighResult, SVDResult

from ..estimators import PanelEstimator
from . import plots as graph_plots


class GraphEstimator(PanelEstimator):
    def plot_spectrum(self, ax: Any = None) -> Any:
        """The values found; with the noise edge if their number was chosen by ``"auto"``."""
        check_is_fitted(self)
        return graph_plots.plot_spectrum(self._solve, ax)

    def plot_convergence(self, ax: Any = None) -> Any:
        """The solver's worst relative residual after each pass."""
        check_is_fitted(self)
        return graph_plots.plot_convergence(self._solve, ax)

    def _operator(self, X: Any) -> Operator:
        if type(X) in (np.ndarray, list) or sp.issparse(X):
            X = validate_data(self, X, accept_sparse=["csr", "csc", "coo"])
        A = as_operator(X)
        self.n_features_in_ = A.shape[1]
        return A

    def _record(self, solve: SVDResult | EighResult, kind: str, n_passes: int) -> None:
        self._solve, self.kind_, self.n_passes_ = solve, kind, n_passes
        self.eigenvalues_, self.residuals_ = solve.values, solve.residuals
        self.converged_ = solve.converged

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

"""What the graph estimators share: their input, their table, and the solve's diagnostics."""

import os
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils.validation import check_is_fitted, validate_data

from streamsvd import engine
from streamsvd.engine import EighResult, Operator, Panel, SVDResult

from ..estimators import PanelEstimator
from . import plots as graph_plots


class GraphEstimator(PanelEstimator, ABC):
    def to_frame(self, side: str = "rows") -> Any:
        """A DataFrame for the ``"rows"`` or the ``"columns"``.

        After ``id`` is ``cluster`` for a clustering, and ``x_0``, ``x_1``, ... for an embedding.
        """
        return engine.to_frame(self._table(side))

    def write(
        self, path: str | os.PathLike[str], side: str = "rows", *, overwrite: bool = False
    ) -> None:
        """Write `to_frame`'s table block by block, as CSV, Parquet or Zarr by the name's ending."""
        engine.write_columns(path, self._table(side), overwrite=overwrite)

    def plot_spectrum(self, ax: Any = None) -> Any:
        """The values found; with the noise edge if their number was chosen by ``"auto"``."""
        return graph_plots.plot_spectrum(self._solved(), ax)

    def plot_convergence(self, ax: Any = None) -> Any:
        """The solver's worst relative residual after each pass."""
        return graph_plots.plot_convergence(self._solved(), ax)

    @abstractmethod
    def _table(self, side: str) -> dict[str, Panel]: ...

    def _operator(self, X: Any) -> Operator:
        if type(X) in (np.ndarray, list) or sp.issparse(X):
            X = validate_data(self, X, accept_sparse=["csr", "csc", "coo"])
        A = engine.as_operator(X)
        self.n_features_in_ = A.shape[1]
        return A

    def _record(self, solve: SVDResult | EighResult | None, kind: str, n_passes: int) -> None:
        self._solve, self.kind_, self.n_passes_ = solve, kind, n_passes
        self.eigenvalues_ = solve.values if solve else np.empty(0)
        self.residuals_ = solve.residuals if solve else np.empty(0)
        self.converged_ = solve.converged if solve else None

    def _solved(self) -> SVDResult | EighResult:
        check_is_fitted(self)
        if self._solve is None:
            raise engine.InputError(
                "This fit needed no eigenvalues. Use plot_clusters, or "
                "streamsvd.inference.plot_spectrum(A) for the spectrum of the matrix."
            )
        return self._solve

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

"""The options of a clustering, and their checks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvd import engine
from streamsvd.engine import InputError, Solver

from ..graph import require_regularization

METHODS = ("regularized", "adjacency")
ASSIGNMENTS = ("kmeans", "kmedians")
ORDERS = ("auto", "largest", "magnitude")


@dataclass(frozen=True)
class ClusteringOptions:
    """The parameters of `SpectralClustering`."""

    n_clusters: int | str = "auto"
    resolution: float | None = None
    method: str = "regularized"
    n_components: int | None = None
    assign_labels: str = "kmeans"
    which: str = "auto"
    regularization: float = 1.0
    max_refinements: int | None = None
    n_init: int = 10
    multilevel: bool = True
    bipartite: bool | None = None
    solver: Solver | None = None
    tol: float = 1e-3
    max_passes: int | None = None
    random_state: Any = None

    def __post_init__(self) -> None:
        engine.require_choice("method", self.method, METHODS)
        engine.require_choice("assign_labels", self.assign_labels, ASSIGNMENTS)
        engine.require_choice("which", self.which, ORDERS)
        engine.require_count("n_init", self.n_init, 1)
        if self.n_clusters not in ("auto", "elbow"):
            engine.require_count("n_clusters, unless 'auto' or 'elbow',", self.n_clusters, 1)
        for name, least in (("n_components", 1), ("max_refinements", 0)):
            if getattr(self, name) is not None:
                engine.require_count(name, getattr(self, name), least)
        require_regularization(self.regularization)
        if self.resolution is not None:
            self._check_resolution()

    @property
    def as_published(self) -> bool:
        return self.method == "adjacency"

    @property
    def steers_the_solver(self) -> bool:
        """Whether eigenvectors of some kind were asked for, so that the clusters must be theirs."""
        return bool(self.n_components or self.solver or self.which != "auto")

    @property
    def may_move_nodes(self) -> bool:
        return self.multilevel and not self.as_published

    @property
    def may_move_nodes_alone(self) -> bool:
        return self.may_move_nodes and not self.steers_the_solver

    def _check_resolution(self) -> None:
        value = self.resolution
        is_number = isinstance(value, int | float | np.integer | np.floating)
        if not is_number or isinstance(value, bool) or not 0 < float(value or 0) < np.inf:
            raise InputError(f"resolution must be a positive number, not {value!r}.")
        if self.n_clusters != "auto":
            raise InputError(
                f"A resolution sets the number of clusters, so it cannot go with "
                f"n_clusters={self.n_clusters!r}. Give one or the other."
            )
        if self.as_published:
            raise InputError("method='adjacency' has no resolution. Give a number of clusters.")
        if not self.multilevel:
            raise InputError("A resolution needs the multilevel stage. Leave out multilevel=False.")
        if self.steers_the_solver:
            raise InputError(
                "A resolution uses no eigenvectors, so it cannot go with `n_components`, `solver` "
                "or `which`. Leave those out, or give a number of clusters."
            )

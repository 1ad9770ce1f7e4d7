"""`SpectralClustering`."""

from typing import Any, Self

from sklearn.base import ClusterMixin
from sklearn.utils.validation import check_is_fitted

from streamsvd import engine
from streamsvd.engine import Panel, Solver

from .. import plots as graph_plots
from ..estimator import GraphEstimator
from .communities import ClusteringOptions, find_communities


class SpectralClustering(ClusterMixin, GraphEstimator):  # type: ignore[misc]
    """Communities of a graph, which need not fit in memory.

    `fit` takes an adjacency matrix, as an operator or anything that `as_operator` takes. Weights
    are strengths of connection. Direction is ignored: ``A + A'`` is clustered. A bipartite graph
    is co-clustered, so that a cluster holds rows and the columns that they link to.

    A fit takes the solver's passes, one for each round of refinement and one for the summaries;
    about four more if the graph has several components. Memory is the solver's.

    Parameters
    ----------
    n_clusters
        A number; ``"auto"`` for the number of eigenvalues above the noise edge (at most 99); or
        ``"elbow"`` for the Zhu-Ghodsi elbow among the first 20.
    method
        ``"regularized"``: eigenvectors of the regularised Laplacian, weighted by their values,
        rows of unit length, K-means and block-model refinement. ``"adjacency"``: Algorithm 2 of
        the thesis, which clusters the rows of the adjacency eigenvectors from `RsRSVD` as they are.
    n_components
        The number of eigenvectors; by default `n_clusters`.
    assign_labels
        ``"kmeans"`` or ``"kmedians"``.
    which
        ``"largest"`` eigenvalues find groups that link within themselves, and those of largest
        ``"magnitude"`` also groups that avoid themselves. ``"auto"`` tries the second where it
        would differ, and keeps the likelier partition.
    regularization
        This times the mean degree is added to every degree.
    max_refinements
        Rounds of refinement at most; by default 20, or 0 for ``method="adjacency"``.
    n_init
        Starts of K-means at most.
    bipartite
        By default, true if a sparse matrix is not square, or the columns have ids of their own. A
        dense rectangle needs True.
    solver, tol, max_passes
        As for `streamsvd.eigh`.
    random_state
        A seed or a NumPy generator.

    Attributes
    ----------
    labels_
        The cluster of each row, numbered by descending size, or -1 for a node about which the
        embedding says nothing. A Dask array beyond the memory limit.
    column_labels_
        The same for columns; `labels_` itself unless the graph is bipartite.
    n_clusters_, cluster_sizes_, n_unlabelled_
        Sizes count the nodes of both sides of a bipartite graph.
    block_matrix_
        The weight from each cluster to each. In an undirected graph an edge counts both ways.
    modularity_
        Newman's, or its directed or bipartite form; NaN with negative weights.
    kind_
        ``"undirected"``, ``"directed"`` or ``"bipartite"``.
    eigenvalues_, residuals_, converged_
        Of the solve. For a bipartite graph they are singular values.
    n_passes_, n_refinements_
        Passes in all, and rounds of refinement.
    """

    def __init__(
        self,
        n_clusters: int | str = "auto",
        *,
        method: str = "regularized",
        n_components: int | None = None,
        assign_labels: str = "kmeans",
        which: str = "auto",
        regularization: float = 1.0,
        max_refinements: int | None = None,
        n_init: int = 10,
        bipartite: bool | None = None,
        solver: Solver | None = None,
        tol: float = 1e-3,
        max_passes: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.method = method
        self.n_components = n_components
        self.assign_labels = assign_labels
        self.which = which
        self.regularization = regularization
        self.max_refinements = max_refinements
        self.n_init = n_init
        self.bipartite = bipartite
        self.solver = solver
        self.tol = tol
        self.max_passes = max_passes
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Cluster the graph whose adjacency matrix is `X`."""
        options = ClusteringOptions(**self.get_params(deep=False))
        with engine.job("cluster"):
            A = self._operator(X)
            found = find_communities(A, options)
            rows, columns = found.graph.sides(found.labels)
            self.labels_ = engine.to_array(rows)
            self.column_labels_ = self.labels_ if columns is rows else engine.to_array(columns)
        self._panels = {"rows": found.graph.A.row_labels}
        if found.graph.bipartite:
            self._panels["columns"] = A.col_labels
        self.n_clusters_, self.cluster_sizes_ = len(found.sizes), found.sizes
        self.n_unlabelled_, self.n_refinements_ = found.n_unlabelled, found.n_refinements
        self.block_matrix_, self.modularity_ = found.block_matrix, found.modularity
        self._record(found.solve, found.graph.kind, found.n_passes)
        return self

    def plot_blocks(self, ax: Any = None) -> Any:
        """The block matrix, against what the clusters' degrees alone would give."""
        check_is_fitted(self)
        return graph_plots.plot_blocks(self.block_matrix_, ax)

    def _table(self, side: str) -> dict[str, Panel]:
        check_is_fitted(self)
        engine.require_choice("side", side, ("rows", "columns"))
        labels = self.labels_ if side == "rows" else self.column_labels_
        return {
            "id": self._panels.get(side, self._panels["rows"]),
            "cluster": engine.as_panel(labels),
        }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = self.method != "adjacency"
        return tags

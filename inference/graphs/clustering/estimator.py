"""`SpectralClustering`."""

import os
from typing import Any, Self

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.utils.validation import check_is_fitted

from streamsvd import engine
from streamsvd.engine import Panel, Record, Solver

from .. import plots as graph_plots
from ..estimator import GraphEstimator
from ..graph import Graph
from .communities import find_communities
from .drawing import plot_clusters
from .earlier import read_start
from .options import ClusteringOptions
from .saving import FORMAT, record_of, tables_of
from .tables import ClusterTables

_MOST_BLOCKS_SHOWN = 200


class SpectralClustering(ClusterMixin, GraphEstimator, engine.Saveable):  # type: ignore[misc]
    """Communities of a graph, which need not fit in memory.

    `fit` takes an adjacency matrix, as an operator or anything that `as_operator` takes. Weights
    are strengths of connection. Direction is ignored: ``A + A'`` is clustered. A bipartite graph
    is co-clustered, so that a cluster holds rows and the columns that they link to.

    There are two stages. The spectral one takes the solver's passes and memory, and a pass for
    each round of refinement. The multilevel one copies the edges in one pass, to scratch if need
    be, and holds about 20 bytes a node in the calling process.

    Parameters
    ----------
    n_clusters
        A number, up to tens of thousands; ``"auto"`` for as many as the graph has; or ``"elbow"``
        for the Zhu-Ghodsi elbow among the first 20 eigenvalues.
    resolution
        In place of a number: maximise modularity at this resolution. 1 is ordinary modularity,
        and higher values give more and smaller clusters.
    method
        ``"regularized"``: eigenvectors of the regularised Laplacian, K-means and block-model
        refinement, or the multilevel stage where that does better. ``"adjacency"``: Algorithm 2 of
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
        The multiple of the mean degree that is added to every degree.
    max_refinements
        Rounds of refinement at most; by default 20, or 0 for ``method="adjacency"``.
    n_init
        Random starts of K-means at most, for ``method="adjacency"``.
    multilevel
        False leaves out the multilevel stage, for a graph whose nodes do not fit in memory. Nodes
        that the eigenvectors do not reach then have the label -1.
    bipartite
        By default, true if a sparse matrix is not square, was read as bipartite, or its columns
        have other ids than its rows. A dense rectangle needs True.
    solver, tol, max_passes
        As for `streamsvd.eigh`.
    random_state
        A seed or a NumPy generator.

    Attributes
    ----------
    labels_
        The cluster of each row, or -1 for a node with no edge. Without a start, clusters are
        numbered by descending size. A Dask array beyond the memory limit.
    column_labels_
        The same for columns; `labels_` itself unless the graph is bipartite.
    n_clusters_, cluster_sizes_, n_unlabelled_
        Sizes count the nodes of both sides of a bipartite graph. After a start, a number that is
        no longer in use has a size of 0, and is not counted.
    block_matrix_
        The weight from each cluster to each. In an undirected graph an edge counts both ways.
        For more than 2,000 clusters it is a SciPy CSR array, which is built when it is asked for.
    levels_
        The number of clusters at each coarser and finer level, by its column's name.
    resolution_
        The resolution at which the multilevel stage found the clusters; otherwise None.
    modularity_
        Newman's, or its directed or bipartite form; NaN with negative weights.
    kind_
        ``"undirected"``, ``"directed"`` or ``"bipartite"``.
    eigenvalues_, residuals_, converged_
        The solver's values and diagnostics. A bipartite graph has singular values. If no solve was
        needed, the arrays are empty.
    n_passes_, n_refinements_
        Passes over the input, and rounds of refinement.
    """

    _FORMAT = FORMAT

    def __init__(
        self,
        n_clusters: int | str = "auto",
        *,
        resolution: float | None = None,
        method: str = "regularized",
        n_components: int | None = None,
        assign_labels: str = "kmeans",
        which: str = "auto",
        regularization: float = 1.0,
        max_refinements: int | None = None,
        n_init: int = 10,
        multilevel: bool = True,
        bipartite: bool | None = None,
        solver: Solver | None = None,
        tol: float = 1e-3,
        max_passes: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.resolution = resolution
        self.method = method
        self.n_components = n_components
        self.assign_labels = assign_labels
        self.which = which
        self.regularization = regularization
        self.max_refinements = max_refinements
        self.n_init = n_init
        self.multilevel = multilevel
        self.bipartite = bipartite
        self.solver = solver
        self.tol = tol
        self.max_passes = max_passes
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, *, start: Any = None) -> Self:
        """Cluster the graph whose adjacency matrix is `X`.

        Parameters
        ----------
        start
            The clusters of an earlier state of the graph: a fit, the path of a saved one, or a
            table or file with the columns ``id`` and ``cluster``. Nodes are matched by id; an
            array of labels, by position. Clusters keep their numbers, and keep their nodes
            unless a search from nothing does clearly better.
        """
        options = ClusteringOptions(**self.get_params(deep=False))
        if isinstance(start, SpectralClustering):
            check_is_fitted(start)
            start = start._tables
        with engine.job("cluster") as running:
            earlier = None if start is None else read_start(start)
            A, first_pass = self._operator(X), running.passes
            graph = Graph(A, options.bipartite)
            tables = ClusterTables.of(graph, find_communities(graph, options, earlier))
            n_passes = running.passes - first_pass
            return self._show(tables, graph.kind, n_passes, graph.weights.n_negative > 0)

    @property
    def block_matrix_(self) -> Any:
        return self._tables.found.clusters.matrix(self._tables.found.names)

    def to_frame(self, side: str = "rows", *, details: bool = False) -> Any:
        """A DataFrame of ``id`` and ``cluster``, for the ``"rows"`` or the ``"columns"``.

        With `details` there follow ``confidence``, the probability of the node's cluster given
        its neighbours' clusters, and a column for each of `levels_`.
        """
        return engine.to_frame(self._table(side, details))

    def write(
        self,
        path: str | os.PathLike[str],
        side: str = "rows",
        *,
        details: bool = False,
        overwrite: bool = False,
    ) -> None:
        """Write `to_frame`'s table block by block, as CSV, Parquet or Zarr by the name's ending."""
        engine.write_columns(path, self._table(side, details), overwrite=overwrite)

    def describe(self) -> Any:
        """A DataFrame with a row for each cluster.

        ``volume`` is the sum of its degrees. ``conductance`` is the weight that leaves it, over
        its volume or that of the rest, whichever is smaller. ``members`` names its three nodes of
        highest degree.
        """
        check_is_fitted(self)
        with engine.job("describe"):
            return engine.to_frame(self._tables.clusters()).set_index("cluster")

    def plot_clusters(self, ax: Any = None) -> Any:
        """The largest clusters as discs, joined by lines as thick as the weight between them."""
        check_is_fitted(self)
        return plot_clusters(self._tables.found, ax)

    def plot_blocks(self, ax: Any = None) -> Any:
        """The block matrix of the 200 largest clusters, against what their degrees would give."""
        check_is_fitted(self)
        found = self._tables.found
        ax = graph_plots.plot_blocks(found.clusters.leading(_MOST_BLOCKS_SHOWN), ax)
        if found.numbers is not None:
            names = dict(enumerate(map(str, found.numbers[:_MOST_BLOCKS_SHOWN])))
            for axis in (ax.xaxis, ax.yaxis):
                axis.set_major_formatter(lambda rank, _: names.get(rank, ""))
        return ax

    def _summary(self) -> dict[str, str]:
        return {
            "graph": f"{self.kind_}, {self.cluster_sizes_.sum():,} labelled nodes",
            "clusters": f"{self.n_clusters_:,}",
            "modularity": f"{self.modularity_:.4f}",
        }

    def _as_record(self) -> Record:
        check_is_fitted(self)
        facts = {key: getattr(self, f"{key}_") for key in ("kind", "n_passes", "n_features_in")}
        facts["parameters"] = engine.plain_parameters(self.get_params(deep=False))
        facts["signed"] = bool(np.isnan(self.modularity_))
        return record_of(self._tables, facts)

    @classmethod
    def _from_record(cls, record: Record) -> Self:
        self, facts = cls(**record.facts["parameters"]), record.facts
        self.n_features_in_ = facts["n_features_in"]
        with engine.job("load"):
            return self._show(tables_of(record), facts["kind"], facts["n_passes"], facts["signed"])

    def _show(self, tables: ClusterTables, kind: str, n_passes: int, signed: bool) -> Self:
        self._tables, found = tables, tables.found
        self._record(found.solve, kind, n_passes)
        sides = [engine.to_array(tables.nodes(-side)["cluster"]) for side in range(len(tables.ids))]
        self.labels_, self.column_labels_ = sides[0], sides[-1]
        self.n_clusters_, self.cluster_sizes_ = len(found.sizes), found.numbered_sizes
        self.n_unlabelled_, self.n_refinements_ = found.n_unlabelled, found.n_refinements
        self.modularity_ = np.nan if signed else found.clusters.modularity
        self.levels_, self.resolution_ = found.level_counts, found.resolution
        return self

    def _table(self, side: str, details: bool = False) -> dict[str, Panel]:
        check_is_fitted(self)
        engine.require_choice("side", side, ("rows", "columns"))
        return self._tables.nodes(0 if side == "rows" else -1, details)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = self.method != "adjacency"
        return tags

"""The clustering pipeline, apart from its estimator so that the command needs no scikit-learn."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import (
    Array,
    EighResult,
    InputError,
    Operator,
    Panel,
    RsRSVD,
    Solver,
    SVDResult,
    TieWarning,
)

from ..graph import Graph, regularised_laplacian, two_sided_laplacian
from . import blocks, kmeans
from .kmeans import Partition
from .rows import audible_leverage, unit_rows

Solve = SVDResult | EighResult

METHODS = ("regularized", "adjacency")
ASSIGNMENTS = ("kmeans", "kmedians")
ORDERS = ("auto", "largest", "magnitude")
_MOST_CANDIDATES = 100
# Further directions that K-means is offered, and the tolerance to which they are found.
_MOST_EXTRA, _ROUGH = 16, 1e-2
_CLEAR_GAIN = 0.005


@dataclass(frozen=True)
class ClusteringOptions:
    """The parameters of `SpectralClustering`."""

    n_clusters: int | str = "auto"
    method: str = "regularized"
    n_components: int | None = None
    assign_labels: str = "kmeans"
    which: str = "auto"
    regularization: float = 1.0
    max_refinements: int | None = None
    n_init: int = 10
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

    @property
    def as_published(self) -> bool:
        return self.method == "adjacency"


class Communities(NamedTuple):
    """Clusters are numbered by descending size. `solve` has its diagnostics but no vectors."""

    graph: Graph
    labels: Panel
    sizes: Array
    block_matrix: Array
    modularity: float
    solve: Solve
    n_refinements: int
    n_passes: int

    @property
    def n_unlabelled(self) -> int:
        return self.graph.n_nodes - int(self.sizes.sum())

    def tables(self) -> list[dict[str, Panel]]:
        """Ids and labels of the rows and, for a bipartite graph, of the columns."""
        A, (rows, columns) = self.graph.A, self.graph.sides(self.labels)
        tables = [{"id": A.row_labels, "cluster": rows}, {"id": A.col_labels, "cluster": columns}]
        return tables[: 1 + self.graph.bipartite]


def find_communities(A: Operator, options: ClusteringOptions) -> Communities:
    """Embed, cluster the rows, and refine. See `SpectralClustering`."""
    with engine.job("cluster") as running:
        first_pass = running.passes
        graph = Graph(A, options.bipartite)
        _check(graph, options)
        k, evidence = _count_clusters(graph, options)
        partition, solve = _first_partition(graph, options, k)
        solve = replace(solve, panels=(), labels=(), details=solve.details | evidence)
        rounds = options.max_refinements
        if rounds is None:
            rounds = 0 if options.as_published else 20
        asked = not isinstance(options.n_clusters, str)
        partition, rounds = blocks.refine(graph, partition, rounds if k > 1 else 0, keep_all=asked)
        partition = _by_size(partition)
        if not asked:
            k = int(np.count_nonzero(partition.sizes))
            partition = Partition(partition.labels, partition.sizes[:k])
        matrix = blocks.block_matrix(graph, partition)
        quality = np.nan if graph.weights.n_negative else blocks.modularity(matrix)
        passes = running.passes - first_pass
        return Communities(graph, *partition, matrix[:k, :k], quality, solve, rounds, passes)


def _check(graph: Graph, options: ClusteringOptions) -> None:
    graph.require_edges()
    if not options.as_published or options.max_refinements:
        graph.require_no_negatives("method='adjacency' without refinement")
    most = min(graph.A.shape)
    for name in ("n_clusters", "n_components"):
        if not isinstance(count := getattr(options, name) or 1, str) and count > most:
            place = "its smaller side has" if graph.bipartite else "it has"
            raise InputError(f"{name}={count} is too many for this graph: {place} {most} node(s).")


def _solver_arguments(options: ClusteringOptions) -> dict[str, Any]:
    return {"max_passes": options.max_passes, "rng": options.random_state}


def _count_clusters(graph: Graph, options: ClusteringOptions) -> tuple[int, dict[str, Any]]:
    if not isinstance(options.n_clusters, str):
        return options.n_clusters, {}
    matrix = graph.A
    if not options.as_published:
        matrix = two_sided_laplacian(graph, options.regularization)

    def leading(count: int, tol: float | None) -> Any:
        if graph.kind != "undirected":
            return engine.svd(matrix, count, tol=tol, **_solver_arguments(options))
        which: Any = "largest" if options.which == "largest" else "magnitude"
        return engine.eigh(matrix, count, which=which, tol=tol, **_solver_arguments(options))

    for count in (engine.CANDIDATES, _MOST_CANDIDATES):
        survey = engine.survey_spectrum(leading, min(count, *matrix.shape))
        choice = engine.choose_rank(matrix, survey, options.n_clusters)
        if not engine.is_cut_short(matrix, choice):
            break
    else:
        engine.warn(
            f"At least {choice.k} eigenvalues stand above the noise, and n_clusters='auto' looks "
            "no further. Give a number, or 'elbow' for the coarse structure.",
        )
    if choice.k < 2 and options.n_clusters == "auto":
        engine.warn(
            "No communities stand above the noise, so there is one cluster. A very sparse graph "
            "may still have some: give a number of clusters, or 'elbow'.",
        )
    return max(choice.k, 1), choice.details


def _first_partition(graph: Graph, options: ClusteringOptions, k: int) -> tuple[Partition, Solve]:
    """K-means on the embedding and, where its last value has no gap after it, on two others."""
    solver = options.solver or (RsRSVD() if options.as_published else None)
    which = options.which
    if which == "auto":
        which = "magnitude" if options.as_published or isinstance(solver, RsRSVD) else "largest"
    matrix = _matrix(graph, options)

    def solve(count: int, order: Any, tol: float) -> Solve:
        arguments: dict[str, Any] = _solver_arguments(options) | {"solver": solver, "tol": tol}
        if graph.bipartite:
            return engine.svd(matrix, count, **arguments)
        return engine.eigh(matrix, count, which=order, **arguments)

    first = solve(options.n_components or k, which, options.tol)
    importance = _importance(graph, options, first, k)
    best = _cluster_rows(graph, options, first, importance, k)
    first = replace(first, panels=())
    if options.as_published or k == 1 or first.next_value is None:
        return best, first
    with warnings.catch_warnings(action="ignore", category=TieWarning):
        may_be_signed = options.which == "auto" and which == "largest" and not graph.bipartite
        if may_be_signed and (lowest := _rival_negative_value(graph, options, first)):
            signed = solve(first.k, "magnitude", options.tol)
            # When k reaches into the noise, negative values get in without meaning anything.
            stands_out = _has_gap(signed, 1.25) and not _has_gap(first)
            if stands_out or lowest > first.values[:2][-1]:
                rival = _cluster_rows(
                    graph, options, signed, _importance(graph, options, signed, k), k
                )
                if blocks.log_likelihood(graph, rival) > blocks.log_likelihood(graph, best):
                    return rival, signed
            del signed
        wider = min(k + min(k, _MOST_EXTRA), *matrix.shape)
        roomy = (getattr(solver, "width", None) or wider) >= wider > k
        if which == "largest" and not _has_gap(first) and options.n_components is None and roomy:
            rough = solve(wider, which, max(options.tol, _ROUGH))
            rival = _cluster_rows(graph, options, rough, importance, k)
            old, new = (blocks.modularity(blocks.block_matrix(graph, p)) for p in (best, rival))
            best = rival if new > old + _CLEAR_GAIN else best
    return best, first


def _rival_negative_value(graph: Graph, options: ClusteringOptions, found: Solve) -> float:
    """The size of the lowest eigenvalue if it would displace one of those `found`, or else 0."""
    top, last = found.values[[0, -1]]
    if last - abs(found.next_value or 0) > 0.1 * top:  # all of them stand clear of the noise
        return 0.0
    negated = _matrix(graph, options, sign=-1)
    (lowest,) = engine.eigh(
        negated, 1, which="largest", tol=0.05, **_solver_arguments(options)
    ).values
    return float(lowest) if lowest > 1.1 * last else 0.0


def _matrix(graph: Graph, options: ClusteringOptions, sign: int = 1) -> Operator:
    if options.as_published:
        return graph.without_direction()
    degrees = graph.sides(graph.degrees)
    return regularised_laplacian(graph.without_direction(), *degrees, options.regularization, sign)


def _has_gap(solve: Solve, ratio: float = 1.1) -> bool:
    return bool(abs(solve.values[-1]) > ratio * abs(solve.next_value or 0))


def _vectors(graph: Graph, solve: Solve) -> Panel:
    return engine.stack(*solve.panels) if graph.bipartite else solve.panels[0]


def _importance(graph: Graph, options: ClusteringOptions, solve: Solve, k: int) -> Panel:
    if not options.as_published:
        return audible_leverage(graph, _vectors(graph, solve), whole_components=k == 1)
    return engine.map_rows(
        "leverage", lambda block: (block > 0).astype(np.float32), graph.square_degrees
    )


def _cluster_rows(
    graph: Graph, options: ClusteringOptions, solve: Solve, importance: Panel, k: int
) -> Partition:
    """The likelier of a K-means in which nodes count alike, and one in which directions do.

    The first would sooner split a large cluster than set a tiny one apart.
    """
    points = _vectors(graph, solve)
    if not options.as_published:
        points = unit_rows(points, np.abs(solve.values / solve.values[0]))
    seed = engine.draw_seed(options.random_state)
    sample, rng = kmeans.draw_sample(points, importance, k, seed), np.random.default_rng(seed)
    if len(sample.points) < k:
        raise InputError(
            f"n_clusters={k} is too many for this graph: the embedding places only "
            f"{len(sample.points)} node(s)."
        )
    weightings = [sample.weights, sample.weights * sample.importance]
    medians = options.assign_labels == "kmedians"
    centres = [
        kmeans.find_centres(sample.points, weights, k, rng, options.n_init, medians)
        for weights in weightings[: 1 if options.as_published else 2]
    ]
    first, second = (kmeans.nearest(sample.points, centres[side]) for side in (0, -1))
    pairs = np.bincount(first * k + second, weightings[1], k * k).reshape(k, k)
    agreement = min(pairs.max(axis=side).sum() for side in (0, 1)) / pairs.sum()
    if agreement > 1 - 0.25 / k:
        return kmeans.assign(points, importance, centres[0])
    partitions = (kmeans.assign(points, importance, found) for found in centres)
    return max(partitions, key=partial(blocks.log_likelihood, graph))


def _by_size(partition: Partition) -> Partition:
    order = np.argsort(-partition.sizes, kind="stable")
    renamed = np.append(np.argsort(order), -1).astype(np.int32)
    return Partition(
        engine.map_rows("number", renamed.take, partition.labels), partition.sizes[order]
    )

"""The spectral stage: eigenvectors, K-means on their rows, and block-model refinement."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import EighResult, InputError, Operator, Panel, RsRSVD, SVDResult, TieWarning

from ..graph import Graph, regularised_laplacian
from . import blocks, kmeans
from .kmeans import Partition
from .options import ClusteringOptions
from .planning import can_solve
from .rows import audible_leverage, unit_rows

Solve = SVDResult | EighResult

# The ratio of a value to the next at which K-means has one answer, and at which k is plain.
_GAP, CLEAR_GAP = 1.1, 1.25
# Values below this share of the first are rounding error, and so is any gap between them.
_ROUNDING = 1e-6
_BRIEF_PASSES = 10
# Further directions that K-means is offered, and the modularity that they must add.
_MOST_EXTRA, _CLEAR_GAIN = 16, 0.005
# Without a gap the optimum of K-means depends on the sample, so the sample is larger.
_SAMPLE, _SAMPLE_WITHOUT_GAP = 5000, 40_000


class RoughSolve(NamedTuple):
    """A rough solve, of whose values `k` stand above the noise; more may, if it `is_cut_short`."""

    solve: Solve
    k: int
    is_cut_short: bool

    def has_gap(self, ratio: float = _GAP) -> bool:
        """Whether several values stand above the noise, and that far above the next."""
        return self.k > 1 and not self.is_cut_short and has_gap(self.solve.leading(self.k), ratio)


class SpectralFit(NamedTuple):
    """Clusters by descending size. `solve` has its diagnostics, but no vectors."""

    partition: Partition
    confidence: Panel | None
    solve: Solve
    n_refinements: int

    @property
    def is_signed(self) -> bool:
        """Whether it draws on negative eigenvalues, so that some groups may avoid themselves."""
        return bool(self.solve.values.min() < 0)


def survey(
    graph: Graph, options: ClusteringOptions, count: int, briefly: bool = False
) -> RoughSolve:
    """Count the leading values by the rule that `options.n_clusters` names.

    To do so `briefly` is to stop once values before a clear gap would have converged.
    """
    if briefly:
        most = _BRIEF_PASSES * (1 + graph.bipartite)
        with warnings.catch_warnings(action="ignore", category=engine.ConvergenceWarning):
            return survey(graph, replace(options, max_passes=most), count)
    matrix = graph.A if options.as_published else _matrix(graph, options)

    def leading(count: int, tol: float | None) -> Any:
        if graph.bipartite or (graph.directed and options.as_published):
            return engine.svd(matrix, count, tol=tol, **_solver_arguments(options))
        which: Any = "largest" if options.which == "largest" else "magnitude"
        return engine.eigh(matrix, count, which=which, tol=tol, **_solver_arguments(options))

    solve = engine.survey_spectrum(leading, min(count, *matrix.shape))
    choice = engine.choose_rank(matrix, solve, str(options.n_clusters))
    solve = replace(solve, details=solve.details | choice.details)
    return RoughSolve(solve, choice.k, engine.is_cut_short(matrix, choice))


def cluster(
    graph: Graph, options: ClusteringOptions, k: int, spectrum: RoughSolve | None = None
) -> SpectralFit:
    """Embed, cluster the rows, and refine. If k came from a `spectrum`, clusters may empty."""
    if spectrum is not None and _can_reuse(spectrum, options):
        solve = replace(spectrum.solve.leading(k), converged=True)
        partition = _cluster_rows(graph, options, solve, _importance(graph, options, solve, k), k)
    else:
        partition, solve = _first_partition(graph, options, k)
    details = {} if spectrum is None else spectrum.solve.details
    solve = replace(solve, panels=(), labels=(), details=details | solve.details)
    return refined(graph, options, partition, solve, keep_all=spectrum is None)


@engine.stage("Refining the clusters")
def refined(
    graph: Graph, options: ClusteringOptions, partition: Partition, solve: Solve, keep_all: bool
) -> SpectralFit:
    rounds = options.max_refinements
    if rounds is None:
        rounds = 0 if options.as_published else 20
    if len(partition.sizes) == 1 or not partition.sizes.any():
        rounds = 0
    partition, confidence, rounds = blocks.refine(graph, partition, rounds, keep_all)
    order = np.argsort(-partition.sizes, kind="stable")
    renamed = np.append(np.argsort(order), -1).astype(np.int32)
    labels = engine.map_rows("number", renamed.take, partition.labels)
    sizes = partition.sizes[order]
    kept = sizes if keep_all else sizes[sizes > 0]
    return SpectralFit(Partition(labels, kept), confidence, solve, rounds)


def has_gap(solve: Solve, ratio: float = _GAP) -> bool:
    first, last = np.abs(solve.values[[0, -1]])
    return bool(last > max(ratio * abs(solve.next_value or 0), _ROUNDING * first))


def warn_of_no_structure(advice: str, n_pieces: int = 1) -> None:
    each = f" for each of {n_pieces:,} separate pieces" if n_pieces > 1 else ""
    engine.warn(f"No communities stand above the noise, so there is one cluster{each}. {advice}")


def _can_reuse(spectrum: RoughSolve, options: ClusteringOptions) -> bool:
    """Values before a clear gap converge long before those after it have."""
    if options.as_published or options.solver or options.n_components or not spectrum.has_gap():
        return False
    residuals, values = spectrum.solve.residuals, np.abs(spectrum.solve.values)
    return residuals is not None and bool(residuals[: spectrum.k].max() <= options.tol * values[0])


def _solver_arguments(options: ClusteringOptions) -> dict[str, Any]:
    return {"max_passes": options.max_passes, "rng": options.random_state}


def _first_partition(graph: Graph, options: ClusteringOptions, k: int) -> tuple[Partition, Solve]:
    """K-means on the embedding and, where its last value has no gap after it, on two others."""
    solver = options.solver or (RsRSVD() if options.as_published else None)
    which = options.which
    if which == "auto":
        which = "magnitude" if options.as_published or isinstance(solver, RsRSVD) else "largest"
    matrix = _matrix(graph, options)

    def solve(count: int, order: Any) -> Solve:
        arguments = _solver_arguments(options)
        arguments.update(solver=solver, tol=options.tol)
        if graph.bipartite:
            return engine.svd(matrix, count, **arguments)
        return engine.eigh(matrix, count, which=order, **arguments)

    first = solve(options.n_components or k, which)
    importance = _importance(graph, options, first, k)
    best = _cluster_rows(graph, options, first, importance, k)
    first = replace(first, panels=())
    if options.as_published or k == 1 or first.next_value is None or not best.sizes.any():
        return best, first
    with warnings.catch_warnings(action="ignore", category=TieWarning):
        may_be_signed = options.which == "auto" and which == "largest" and not graph.bipartite
        if may_be_signed and (lowest := _rival_negative_value(graph, options, first)):
            signed = solve(first.k, "magnitude")
            # When k reaches into the noise, negative values get in without meaning anything.
            stands_out = has_gap(signed, CLEAR_GAP) and not has_gap(first)
            if stands_out or lowest > first.values[:2][-1]:
                rival = _cluster_rows(
                    graph, options, signed, _importance(graph, options, signed, k), k
                )
                if blocks.log_likelihood(graph, rival) > blocks.log_likelihood(graph, best):
                    return rival, signed
            del signed
        wider = min(k + min(k, _MOST_EXTRA), *matrix.shape)
        roomy = (getattr(solver, "width", None) or wider) >= wider > k
        roomy = roomy and can_solve(graph, options, k, wider)
        if which == "largest" and not has_gap(first) and options.n_components is None and roomy:
            rival = _cluster_rows(graph, options, solve(wider, which), importance, k)
            old, new = (blocks.modularity_of(graph, p) for p in (best, rival))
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


def _vectors(graph: Graph, solve: Solve) -> Panel:
    return engine.stack(*solve.panels) if graph.bipartite else solve.panels[0]


def _importance(graph: Graph, options: ClusteringOptions, solve: Solve, k: int) -> Panel:
    if not options.as_published:
        return audible_leverage(graph, _vectors(graph, solve), whole_components=k == 1)
    return engine.map_rows(
        "leverage", lambda block: (block > 0).astype(np.float32), graph.square_degrees
    )


@engine.stage("Grouping the nodes")
def _cluster_rows(
    graph: Graph, options: ClusteringOptions, solve: Solve, importance: Panel, k: int
) -> Partition:
    """The better of a K-means in which nodes count alike, and one in which directions do.

    The first would sooner split a large cluster than set a tiny one apart.
    """
    points, medians = _vectors(graph, solve), options.assign_labels == "kmedians"
    if options.as_published:
        return _algorithm_2(points, importance, k, options)
    points = unit_rows(points, np.abs(solve.values / solve.values[0]))
    size = _SAMPLE if solve.k == k and has_gap(solve) else _SAMPLE_WITHOUT_GAP
    sample = kmeans.draw_sample(points, importance, k, 0, size)
    if len(sample.points) < k:  # the multilevel stage will place the nodes
        nowhere = engine.lazy(lambda rows: np.full(len(rows), -1, np.int32), graph.positions)
        return Partition(nowhere, np.zeros(k, np.int64))
    weightings = [sample.weights, sample.weights * sample.importance]
    centres = [kmeans.steady_centres(sample, weights, k, medians) for weights in weightings]
    first, second = (kmeans.nearest(sample.points, centres[side]) for side in (0, -1))
    pairs = np.bincount(first * k + second, weightings[1], k * k).reshape(k, k)
    agreement = min(pairs.max(axis=side).sum() for side in (0, 1)) / pairs.sum()
    if agreement > 1 - 0.25 / k:
        return kmeans.assign(points, importance, centres[0])
    partitions = (kmeans.assign(points, importance, found) for found in centres)
    # On a graph that is no block model, the likelihood would favour roles over communities.
    is_block_model = size == _SAMPLE or solve.values.min() < 0
    score = blocks.log_likelihood if is_block_model else blocks.modularity_of
    return max(partitions, key=partial(score, graph))


def _algorithm_2(points: Panel, importance: Panel, k: int, options: ClusteringOptions) -> Partition:
    seed = engine.draw_seed(options.random_state)
    sample = kmeans.draw_sample(points, importance, k, seed, _SAMPLE)
    if len(sample.points) < k:
        raise InputError(
            f"n_clusters={k} is too many for this graph: the embedding places only "
            f"{len(sample.points)} node(s)."
        )
    rng, medians = np.random.default_rng(seed), options.assign_labels == "kmedians"
    centres = kmeans.find_centres(sample.points, sample.weights, k, rng, options.n_init, medians)
    return kmeans.assign(points, importance, centres)

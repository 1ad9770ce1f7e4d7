"""The clustering pipeline, apart from its estimator so that the command needs no scikit-learn."""

from dataclasses import replace

import numpy as np

from streamsvd import engine
from streamsvd.engine import InputError

from ..graph import Graph
from ..multilevel.network import read_network
from ..multilevel.search import find_hierarchy
from . import blocks, planning, results, spectral
from .earlier import EarlierClusters, Labelled
from .kmeans import Partition
from .numbered import find_numbered
from .options import ClusteringOptions
from .planning import MANY_VALUES
from .results import Communities
from .unaided import find_unaided


def find_communities(
    graph: Graph, options: ClusteringOptions, start: list[Labelled] | None = None
) -> Communities:
    """See `SpectralClustering`. `start` is what `read_start` gives."""
    with engine.job("cluster"):
        plan_communities(graph, options, start is not None)
        if start is None:
            return _search(graph, options, None)
        earlier = EarlierClusters.of(start, graph)
        found = _search(graph, options, earlier.partition)
        has_number = not isinstance(options.n_clusters, str)
        return replace(found, numbers=earlier.numbers_for(found, reuse=has_number))


def plan_communities(graph: Graph, options: ClusteringOptions, started: bool) -> dict[str, str]:
    """What `find_communities` would need. Refuses all that it would."""
    _check(graph, options)
    return planning.plan_clustering(graph, options, started)


def _search(graph: Graph, options: ClusteringOptions, earlier: Partition | None) -> Communities:
    if not options.may_move_nodes:
        return _spectral_alone(graph, options)
    if options.resolution is not None:
        network, seed = read_network(graph), engine.draw_seed(options.random_state)
        resolution, labels = float(options.resolution), earlier.labels if earlier else None
        found = find_hierarchy(graph, network, resolution, seed, labels)
        return results.from_hierarchy(graph, network, found)
    if options.n_clusters == "auto":
        return find_unaided(graph, options, earlier)
    if isinstance(options.n_clusters, str):
        spectrum = spectral.survey(graph, options, engine.CANDIDATES)
        return find_numbered(graph, options, spectrum.k, earlier, spectrum)
    return find_numbered(graph, options, options.n_clusters, earlier)


def _check(graph: Graph, options: ClusteringOptions) -> None:
    graph.require_edges()
    if not options.as_published or options.max_refinements:
        graph.require_no_negatives("method='adjacency' without refinement")
    most = min(graph.A.shape)
    for name in ("n_clusters", "n_components"):
        if not isinstance(count := getattr(options, name) or 1, str) and count > most:
            place = "its smaller side has" if graph.bipartite else "it has"
            raise InputError(f"{name}={count} is too many for this graph: {place} {most} node(s).")
    if not (isinstance(k := options.n_clusters, str) or options.as_published):
        n_linked = engine.reduce_rows("degrees", np.count_nonzero, graph.degrees)
        if k > n_linked:
            raise InputError(f"n_clusters={k} is too many: only {n_linked} node(s) have edges.")


def _spectral_alone(graph: Graph, options: ClusteringOptions) -> Communities:
    if isinstance(options.n_clusters, str):
        spectrum = _count_values(graph, options)
        fit = spectral.cluster(graph, options, max(spectrum.k, 1), spectrum)
    else:
        fit = spectral.cluster(graph, options, options.n_clusters)
    return results.from_spectral(graph, fit, blocks.block_matrix(graph, fit.partition))


def _count_values(graph: Graph, options: ClusteringOptions) -> spectral.RoughSolve:
    spectrum = spectral.survey(graph, options, engine.CANDIDATES)
    if spectrum.is_cut_short and planning.can_solve(graph, options, MANY_VALUES, MANY_VALUES):
        spectrum = spectral.survey(graph, options, MANY_VALUES)
    advice = "Give a number of clusters, or use the default method with its multilevel stage."
    if spectrum.is_cut_short:
        engine.warn(
            f"At least {spectrum.k} eigenvalues stand above the noise, and the spectral stage "
            f"looks no further. {advice}"
        )
    if spectrum.k < 2 and options.n_clusters == "auto":
        spectral.warn_of_no_structure(advice)
    return spectrum

"""The clustering pipeline, apart from its estimator so that the command needs no scikit-learn."""

from streamsvd import engine
from streamsvd.engine import InputError

from ..graph import Graph
from ..multilevel.network import read_network
from ..multilevel.search import find_hierarchy
from . import blocks, results, spectral
from .numbered import find_numbered
from .options import ClusteringOptions
from .results import Communities
from .unaided import find_unaided


def find_communities(graph: Graph, options: ClusteringOptions) -> Communities:
    """See `SpectralClustering`."""
    with engine.job("cluster"):
        _check(graph, options)
        if options.as_published:
            return _as_published(graph, options)
        if options.resolution is not None:
            network, seed = read_network(graph), engine.draw_seed(options.random_state)
            found = find_hierarchy(graph, network, float(options.resolution), seed)
            return results.from_hierarchy(graph, network, found)
        if options.n_clusters == "auto":
            return find_unaided(graph, options)
        if isinstance(options.n_clusters, str):
            spectrum = spectral.survey(graph, options, engine.CANDIDATES)
            return find_numbered(graph, options, spectrum.k, spectrum)
        return find_numbered(graph, options, options.n_clusters)


def _check(graph: Graph, options: ClusteringOptions) -> None:
    graph.require_edges()
    if not options.as_published or options.max_refinements:
        graph.require_no_negatives("method='adjacency' without refinement")
    most = min(graph.A.shape)
    for name in ("n_clusters", "n_components"):
        if not isinstance(count := getattr(options, name) or 1, str) and count > most:
            place = "its smaller side has" if graph.bipartite else "it has"
            raise InputError(f"{name}={count} is too many for this graph: {place} {most} node(s).")


def _as_published(graph: Graph, options: ClusteringOptions) -> Communities:
    if isinstance(options.n_clusters, str):
        spectrum = _count_as_published(graph, options)
        fit = spectral.cluster(graph, options, max(spectrum.k, 1), spectrum)
    else:
        fit = spectral.cluster(graph, options, options.n_clusters)
    return results.from_spectral(graph, fit, blocks.block_matrix(graph, fit.partition))


def _count_as_published(graph: Graph, options: ClusteringOptions) -> spectral.RoughSolve:
    spectrum = spectral.survey(graph, options, engine.CANDIDATES)
    if spectrum.is_cut_short:
        spectrum = spectral.survey(graph, options, spectral.MANY_VALUES)
    if spectrum.is_cut_short:
        engine.warn(
            f"At least {spectrum.k} eigenvalues stand above the noise, and method='adjacency' "
            "looks no further. Give a number of clusters, or use the default method."
        )
    if spectrum.k < 2 and options.n_clusters == "auto":
        spectral.warn_of_no_structure("Give a number of clusters, or use the default method.")
    return spectrum

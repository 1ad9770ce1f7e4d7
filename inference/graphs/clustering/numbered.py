"""With a number given: the spectral answer, made whole, or the multilevel one if that is better."""

from dataclasses import replace

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, InputError, MemoryArray

from ..graph import Graph
from ..multilevel import merging, search
from ..multilevel.moves import Grouping
from ..multilevel.network import Network, read_network
from . import blocks, results, spectral
from .kmeans import Partition
from .options import ClusteringOptions
from .results import Communities
from .spectral import MANY_VALUES, RoughSolve, SpectralFit

# The lead in modularity that is worth a change of method.
_CLEAR_LEAD = 0.02


def find_numbered(
    graph: Graph, options: ClusteringOptions, k: int, spectrum: RoughSolve | None = None
) -> Communities:
    n_linked = engine.reduce_rows("degrees", np.count_nonzero, graph.degrees)
    if k > n_linked:
        raise InputError(f"n_clusters={k} is too many: only {n_linked} node(s) have edges.")
    fit = None
    if k <= MANY_VALUES or options.steers_the_solver:
        fit = spectral.cluster(graph, options, k, spectrum)
        sizes = fit.partition.sizes
        k = len(sizes) or k
        if spectral.has_gap(fit.solve) and sizes.sum() == n_linked and sizes.all():
            return results.from_spectral(graph, fit, blocks.block_matrix(graph, fit.partition))

    network = read_network(graph)
    labels, resolution = _label_pieces(graph, options, network, k, fit)
    # The pieces that are left over join the smallest cluster, where they spoil least.
    placed, sizes = labels >= 0, _sizes(labels, k)
    labels[~placed] = np.argmin(sizes)
    if (n_left := n_linked - int(sizes.sum())) > sizes.min():
        engine.warn(
            f"One cluster is no community: {n_left:,} of its {n_left + int(sizes.min()):,} nodes "
            "are in separate pieces that got no cluster of their own. They have a confidence of 0. "
            "To avoid this, give no number of clusters, or cluster the largest component."
        )
    found = results.from_labels(graph, network, labels, fit, resolution)
    if found.confidence is None:
        return found
    confidence = engine.map_rows("confidence", np.multiply, found.confidence, MemoryArray(placed))
    return replace(found, confidence=confidence)


def _label_pieces(
    graph: Graph, options: ClusteringOptions, network: Network, k: int, fit: SpectralFit | None
) -> tuple[Array, float | None]:
    """k clusters, each within one piece, and their resolution unless they are spectral."""
    pieces, labels = merging.Pieces.of(network, k), None
    if pieces.sizeable.sum() >= k:
        return pieces.largest(k), None
    if fit is not None:
        adopted = merging.adopt(network, engine.load(fit.partition.labels))
        labels = merging.keep_apart(network, adopted, pieces, k)
        is_final = options.steers_the_solver or fit.is_signed or spectral.has_gap(fit.solve)
        if labels is not None and is_final:
            return labels, None
    rival, resolution = search.find_exactly(graph, network, pieces, k)
    if labels is not None:
        modularity, evidence = _scores(graph, rival, k) - _scores(graph, labels, k)
        if modularity < _CLEAR_LEAD or evidence < 0:
            return labels, None
    return rival, resolution


def _scores(graph: Graph, labels: Array, k: int) -> Array:
    sizes = _sizes(labels, k)
    matrix = blocks.block_matrix(graph, Partition(MemoryArray(labels), sizes))
    return np.array([blocks.modularity(matrix), blocks.evidence(graph, matrix, sizes)])


def _sizes(labels: Array, k: int) -> Array:
    return Grouping(labels + 1, k + 1).totals()[1:]

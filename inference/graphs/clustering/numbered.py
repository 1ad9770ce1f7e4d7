"""With a number given: the spectral answer, made whole, or the multilevel one if that is better."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, MemoryArray

from ..graph import Graph
from ..multilevel import continuing, merging, search
from ..multilevel.contraction import contract
from ..multilevel.moves import Climber, Grouping
from ..multilevel.network import Network, read_network
from ..multilevel.planted import Planted
from . import blocks, planning, results, spectral
from .kmeans import Partition
from .options import ClusteringOptions
from .planning import MANY_VALUES
from .results import Communities
from .spectral import RoughSolve, SpectralFit

# The lead in modularity that is worth a change of method.
_CLEAR_LEAD = 0.02


class _Answer(NamedTuple):
    """Labels, with -1 for crumbs; their resolution unless they are spectral; and any such fit."""

    labels: Array
    resolution: float | None
    fit: SpectralFit | None


def find_numbered(
    graph: Graph,
    options: ClusteringOptions,
    k: int,
    earlier: Partition | None,
    spectrum: RoughSolve | None = None,
) -> Communities:
    n_linked = engine.reduce_rows("degrees", np.count_nonzero, graph.degrees)
    k = min(k, n_linked)  # a number that was given has been checked; an elbow has not
    fit = None
    if k <= MANY_VALUES or options.steers_the_solver:
        fit = spectral.cluster(graph, options, k, spectrum)
        sizes = fit.partition.sizes
        k = len(sizes) or k
        is_whole = spectral.has_gap(fit.solve) and sizes.sum() == n_linked and sizes.all()
        if is_whole or not planning.can_move_nodes(graph, earlier is not None):
            if not is_whole:
                planning.warn_of_no_moves()
            return results.from_spectral(graph, fit, blocks.block_matrix(graph, fit.partition))

    network = read_network(graph)
    labels, resolution, fit = _label_pieces(graph, options, network, k, fit, earlier)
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
    graph: Graph,
    options: ClusteringOptions,
    network: Network,
    k: int,
    fit: SpectralFit | None,
    earlier: Partition | None,
) -> _Answer:
    """k clusters, each within one piece. They follow the `earlier` ones, if that is no worse."""
    pieces = merging.Pieces.of(network, k)
    if pieces.sizeable.sum() >= k:
        return _Answer(pieces.largest(k), None, fit)
    fresh = _fresh(graph, options, network, pieces, k, fit)
    if earlier is None:
        return fresh
    score = partial(_modularities, network, k, fresh.resolution or 1.0)
    rivals: Iterable[Array | None] = []
    if fresh.resolution is not None:
        climber = Climber(np.random.default_rng(0), fresh.resolution)
        before = engine.load(earlier.labels)
        rivals = continuing.continued_exactly(network, before, fresh.labels, pieces, k, climber)
    elif fit is not None and len(earlier.sizes) == k and not spectral.has_gap(fit.solve):
        fit = spectral.refined(graph, options, earlier, fit.solve, keep_all=True)
        rivals = [_within_pieces(network, fit, pieces, k)]
        if fit.is_signed:
            score = partial(_evidence, graph, k)
    bar = score(fresh.labels)
    for labels in rivals:
        if labels is not None and (score(labels) >= bar).all():
            return _Answer(labels, fresh.resolution, fit)
    return fresh


def _fresh(
    graph: Graph,
    options: ClusteringOptions,
    network: Network,
    pieces: merging.Pieces,
    k: int,
    fit: SpectralFit | None,
) -> _Answer:
    labels = None
    if fit is not None:
        labels = _within_pieces(network, fit, pieces, k)
        is_final = options.steers_the_solver or fit.is_signed or spectral.has_gap(fit.solve)
        if labels is not None and is_final:
            return _Answer(labels, None, fit)
    rival, resolution = search.find_exactly(graph, network, pieces, k)
    if labels is not None:
        modularity, evidence = _scores(graph, rival, k) - _scores(graph, labels, k)
        if modularity < _CLEAR_LEAD or evidence < 0:
            return _Answer(labels, None, fit)
    return _Answer(rival, resolution, fit)


def _within_pieces(
    network: Network, fit: SpectralFit, pieces: merging.Pieces, k: int
) -> Array | None:
    adopted = merging.adopt(network, engine.load(fit.partition.labels))
    return merging.keep_apart(network, adopted, pieces, k)


def _modularities(network: Network, k: int, resolution: float, labels: Array) -> Array:
    """At 1 and at the `resolution`, once the crumbs have joined the smallest cluster."""
    whole = np.where(labels < 0, np.int32(np.argmin(_sizes(labels, k))), labels)
    inside, expected = Planted.of(contract(network, whole, k))
    return np.array([inside - expected, inside - resolution * expected])


def _evidence(graph: Graph, k: int, labels: Array) -> Array:
    return _scores(graph, labels, k)[1:]


def _scores(graph: Graph, labels: Array, k: int) -> Array:
    sizes = _sizes(labels, k)
    matrix = blocks.block_matrix(graph, Partition(MemoryArray(labels), sizes))
    return np.array([blocks.modularity(matrix), blocks.evidence(graph, matrix, sizes)])


def _sizes(labels: Array, k: int) -> Array:
    return Grouping(labels + 1, k + 1).totals()[1:]

"""With a number given: the spectral answer, made whole, or the multilevel one if that is better."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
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
from . import blocks, results, spectral
from .kmeans import Partition
from .options import ClusteringOptions
from .planning import MANY_VALUES
from .results import Communities
from .spectral import RoughSolve, SpectralFit

# The lead in modularity that is worth a change of method.
_CLEAR_LEAD = 0.02


class _Answer(NamedTuple):
    """Labels, with -1 for crumbs; their resolution unless they are spectral; and any such fit.

    The crumbs join the cluster `host`, or else the smallest, where they spoil least.
    """

    labels: Array
    resolution: float | None
    fit: SpectralFit | None
    host: int | None = None

    def with_crumbs(self, k: int) -> Array:
        host = np.argmin(_sizes(self.labels, k)) if self.host is None else self.host
        return np.where(self.labels < 0, np.int32(host), self.labels)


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
        if is_whole:
            return results.from_spectral(graph, fit, blocks.block_matrix(graph, fit.partition))

    network = read_network(graph)
    answer = _label_pieces(graph, options, network, k, fit, earlier)
    placed, sizes = answer.labels >= 0, _sizes(answer.labels, k)
    labels, resolution, fit = answer.with_crumbs(k), answer.resolution, answer.fit
    n_own = int(sizes.min() if answer.host is None else sizes[answer.host])
    del answer
    if (n_left := n_linked - int(sizes.sum())) > n_own:
        engine.warn(
            f"One cluster is no community: {n_left:,} of its {n_left + n_own:,} nodes "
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
    """k clusters, each within one piece. They follow the `earlier` ones, if that costs little."""
    pieces = merging.Pieces.of(network, k)
    if are_pieces := pieces.sizeable.sum() >= k:
        fresh = _Answer(pieces.largest(k), None, fit)
    else:
        fresh = _fresh(graph, options, network, pieces, k, fit)
    if earlier is None:
        return fresh
    score = partial(_modularities, network, k, fresh.resolution or 1.0)
    before, price = engine.load(earlier.labels), continuing.PRICE
    rivals: Iterable[Array | None] = []
    if fresh.resolution is not None:
        climber = Climber(np.random.default_rng(0), fresh.resolution)
        rivals = continuing.continued_exactly(network, before, fresh.labels, pieces, k, climber)
    elif fit and len(earlier.sizes) == k and not (are_pieces or spectral.has_gap(fit.solve)):
        fit = spectral.refined(graph, options, earlier, fit.solve, keep_all=True)
        rivals = [_within_pieces(network, fit, pieces, k)]
        if fit.is_signed:
            score, price = partial(_evidence, graph, k), 0
    bar = score(fresh) - price
    answers = (_Answer(labels, fresh.resolution, fit) for labels in rivals if labels is not None)
    for answer in chain(answers, [fresh]):
        for host in dict.fromkeys([_earlier_host(before, answer.labels), None]):
            if (score(hosted := answer._replace(host=host)) >= bar).all():
                return hosted
    return fresh


def _earlier_host(before: Array, labels: Array) -> int | None:
    """The cluster that has most of the nodes beside which the crumbs were `before`."""
    if not len(held := before[(labels < 0) & (before >= 0)]):
        return None
    beside = labels[(labels >= 0) & (before == np.bincount(held).argmax())]
    return int(np.bincount(beside).argmax()) if len(beside) else None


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


def _modularities(network: Network, k: int, resolution: float, answer: _Answer) -> Array:
    """At 1 and at the `resolution`."""
    inside, expected = Planted.of(contract(network, answer.with_crumbs(k), k))
    return np.array([inside - expected, inside - resolution * expected])


def _evidence(graph: Graph, k: int, answer: _Answer) -> Array:
    return _scores(graph, answer.labels, k)[1:]


def _scores(graph: Graph, labels: Array, k: int) -> Array:
    sizes = _sizes(labels, k)
    matrix = blocks.block_matrix(graph, Partition(MemoryArray(labels), sizes))
    return np.array([blocks.modularity(matrix), blocks.evidence(graph, matrix, sizes)])


def _sizes(labels: Array, k: int) -> Array:
    return Grouping(labels + 1, k + 1).totals()[1:]

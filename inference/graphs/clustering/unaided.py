"""With no number given: the spectral answer for a block model, and otherwise the multilevel one."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array

from ..graph import Graph
from ..multilevel import chance, merging, search
from ..multilevel.hierarchy import flat_hierarchy
from ..multilevel.moves import Climber, connected_pieces
from ..multilevel.network import Network, read_network
from . import blocks, planning, results, spectral
from .cluster_graph import ClusterGraph
from .kmeans import Partition
from .options import ClusteringOptions
from .planning import FEW_VALUES, MANY_VALUES
from .results import Communities
from .spectral import CLEAR_GAP, RoughSolve, SpectralFit

# On a graph with more entries, a stage is run only if it is likely to give the answer.
_LARGE = 1 << 21
# A `triangle_excess` that no block model of `FEW_VALUES` blocks has.
_MANY_TRIANGLES = 30
_SPARE_VALUES = 4
# The modularity that is as good as none, and the nats that settle a question.
_AS_GOOD, _CLEAR_EVIDENCE = 0.004, 10
# Moves maximise the evidence and refinement does not, so they lead by about this share at most.
_OVERFIT = 0.01


class _SpectralRival(NamedTuple):
    """A spectral fit and its block matrix. The cost of stating that is taken off `evidence`."""

    fit: SpectralFit
    matrix: Array
    evidence: float

    @classmethod
    def of(cls, graph: Graph, options: ClusteringOptions, spectrum: RoughSolve) -> "_SpectralRival":
        fit = spectral.cluster(graph, options, spectrum.k, spectrum)
        matrix, sizes = blocks.block_matrix(graph, fit.partition), fit.partition.sizes
        n_rates = max(len(sizes) * (len(sizes) - 1) / 2, 1)
        cost = (n_rates - 1) * math.log1p(blocks.n_edges(graph) / n_rates) / 2
        return cls(fit, matrix, blocks.evidence(graph, matrix, sizes) - cost)

    def wins(self, graph: Graph, spectrum: RoughSolve, modularity: float, evidence: float) -> bool:
        """Against a multilevel partition of that `modularity` and `evidence`."""
        planted = ClusterGraph.from_blocks(self.matrix).planted
        if planted.modularity > modularity - _AS_GOOD:
            alike = planted.evidence(blocks.n_edges(graph), self.fit.partition.sizes)
            if alike > evidence - _OVERFIT * abs(evidence):
                return True
        return spectrum.has_gap(CLEAR_GAP) and self.evidence > max(evidence, 0) + _CLEAR_EVIDENCE


def find_unaided(
    graph: Graph, options: ClusteringOptions, earlier: Partition | None
) -> Communities:
    large = graph.A.nnz > _LARGE
    if large and chance.triangle_excess(graph) < _MANY_TRIANGLES:
        glance = spectral.survey(graph, options, FEW_VALUES, briefly=True)
        if glance.has_gap(CLEAR_GAP):
            rival = _SpectralRival.of(graph, options, glance)
            if rival.evidence > 0:
                return _completed(graph, rival)
        del glance

    network, seed = read_network(graph), engine.draw_seed(options.random_state)
    found = search.find_hierarchy(graph, network, None, seed, earlier.labels if earlier else None)
    sizes, planted = found.communities.sizes, found.planted
    evidence = planted.evidence(blocks.n_edges(graph), sizes)
    is_real = len(sizes) > 1 and (
        evidence > _CLEAR_EVIDENCE
        or chance.beats_chance(
            graph, network, planted.modularity, Climber(np.random.default_rng(0))
        )
    )

    spectrum = None
    if not large or not is_real or len(sizes) < FEW_VALUES:
        spectrum = spectral.survey(graph, options, FEW_VALUES)
    # A likelier resolution than 1 is the mark of a block model, and so worth a longer look.
    looks_planted = not large and found.resolution != 1 and FEW_VALUES <= len(sizes) < MANY_VALUES
    if spectrum and spectrum.is_cut_short and (looks_planted or not is_real):
        count = len(sizes) + _SPARE_VALUES if is_real else MANY_VALUES
        # With no multilevel answer to fall back on, too few values would give a wrong number.
        if not is_real or planning.can_solve(graph, options, count, count):
            spectrum = spectral.survey(graph, options, count)
    if spectrum and spectrum.k > 1 and (spectrum.has_gap() or not is_real):
        rival = _SpectralRival.of(graph, options, spectrum)
        if not is_real or rival.wins(graph, spectrum, planted.modularity, evidence):
            return _completed(graph, rival, network)

    if not is_real:
        pieces = merging.whole_pieces(network)
        advice = "To divide it all the same, give a number or a resolution."
        spectral.warn_of_no_structure(advice, pieces.n_groups)
        found = flat_hierarchy(network, pieces.labels, None)
    solve = spectrum and replace(spectrum.solve.leading(max(spectrum.k, 1)), panels=(), labels=())
    return replace(results.from_hierarchy(graph, network, found), solve=solve)


def _leaves_some_out(matrix: Array) -> bool:
    return bool(matrix[-1].any() or matrix[:, -1].any())


def _completed(graph: Graph, found: _SpectralRival, network: Network | None = None) -> Communities:
    """The spectral clusters, with one more for each piece of the graph that they leave out.

    If the `network` is at hand, or has to be read, clusters are also cut into connected parts.
    """
    fit, matrix, _ = found
    if network is None and not _leaves_some_out(matrix):
        return results.from_spectral(graph, fit, matrix)
    network = network or read_network(graph)
    labels = merging.adopt(network, engine.load(fit.partition.labels))
    if fit.is_signed:  # groups that avoid themselves are never connected
        parts = merging.intersect(network, labels, merging.components(network))
    else:
        parts = connected_pieces(network, labels + 1)
    return results.from_labels(graph, network, parts.labels, fit)

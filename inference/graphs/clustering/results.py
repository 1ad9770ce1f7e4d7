"""What a clustering gives: labels at several levels, from either stage."""

from dataclasses import dataclass, replace

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, MemoryArray, Panel

from ..graph import Graph
from ..multilevel.contraction import contract
from ..multilevel.hierarchy import Hierarchy, coarser_levels, flat_hierarchy, node_confidence
from ..multilevel.moves import Climber
from ..multilevel.network import Network, network_of, read_network
from .cluster_graph import ClusterGraph
from .spectral import Solve, SpectralFit


@dataclass(frozen=True)
class Level:
    """A nested partition, in which a node's label is ``names[source[node]]``."""

    source: Panel
    names: Array

    @property
    def labels(self) -> Panel:
        names = MemoryArray(self.names)  # which workers get through scratch
        return engine.lazy(lambda block: names.read(0, names.shape[0])[block], self.source)


@dataclass(frozen=True)
class Communities:
    """Clusters, ranked by descending size. What no stage of the search needed is None.

    After a start, the user knows the cluster of rank i as ``numbers[i]``.
    """

    labels: Panel
    sizes: Array
    confidence: Panel | None
    levels: dict[str, Level]
    clusters: ClusterGraph
    resolution: float | None = None
    solve: Solve | None = None
    n_refinements: int = 0
    numbers: Array | None = None

    @property
    def names(self) -> Array:
        """The number of each cluster."""
        return np.arange(len(self.sizes)) if self.numbers is None else self.numbers

    @property
    def numbered_labels(self) -> Panel:
        if self.numbers is None:
            return self.labels
        return Level(self.labels, np.append(self.numbers, np.int32(-1))).labels

    @property
    def numbered_sizes(self) -> Array:
        """With 0 for a number that is not in use."""
        return np.bincount(self.names, self.sizes).astype(self.sizes.dtype)

    @property
    def level_counts(self) -> dict[str, int]:
        return {name: int(level.names.max()) + 1 for name, level in self.levels.items()}

    @property
    def n_unlabelled(self) -> int:
        return self.labels.shape[0] - int(self.sizes.sum())


def from_spectral(graph: Graph, fit: SpectralFit, matrix: Array) -> Communities:
    """`matrix` is the fit's `block_matrix`."""
    (labels, sizes), coarser = fit.partition, {}
    clusters = ClusterGraph.from_blocks(matrix)
    if not graph.weights.n_negative and (links := matrix[:-1, :-1]).any():
        shares = (links + links.T) / links.sum()
        rows, columns = np.nonzero(shares)
        groups = network_of(rows, columns, shares[rows, columns], len(sizes))
        coarser = _coarser(labels, groups, sizes, 1.0)
    return Communities(
        labels, sizes, fit.confidence, coarser, clusters, None, fit.solve, fit.n_refinements
    )


@engine.stage("Measuring the clusters")
def from_hierarchy(graph: Graph, network: Network, hierarchy: Hierarchy) -> Communities:
    """A pass over the bands for the confidence, and one over the graph if it has directions."""
    nodes, sizes = hierarchy.node_labels(), hierarchy.communities.sizes
    confidence = node_confidence(network, nodes.labels, hierarchy)
    symmetric, groups = graph.kind == "undirected", hierarchy.network
    if not symmetric:
        groups = contract(read_network(graph, directed=True), *nodes)
    clusters = ClusterGraph.from_network(groups, len(sizes), symmetric)
    del nodes
    atoms = MemoryArray(hierarchy.atoms.labels)
    labels = engine.materialise("number", Level(atoms, hierarchy.communities.names).labels)
    levels = _coarser(labels, hierarchy.network, sizes, hierarchy.resolution or 1.0)
    for number, level in enumerate(hierarchy.finer, 1):
        levels[f"finer_{number}"] = Level(atoms, level.names)
    return Communities(labels, sizes, confidence, levels, clusters, hierarchy.resolution)


@engine.stage("Measuring the clusters")
def from_labels(
    graph: Graph,
    network: Network,
    labels: Array,
    fit: SpectralFit | None,
    resolution: float | None = None,
) -> Communities:
    """Clusters as they are labelled, with the diagnostics of the spectral `fit` that came first."""
    found = from_hierarchy(graph, network, flat_hierarchy(network, labels, resolution))
    if fit is None:
        return found
    # The planted model's confidence holds only for groups that link within themselves.
    confidence = fit.confidence if fit.is_signed and resolution is None else found.confidence
    return replace(found, confidence=confidence, solve=fit.solve, n_refinements=fit.n_refinements)


def _coarser(labels: Panel, groups: Network, sizes: Array, resolution: float) -> dict[str, Level]:
    found = coarser_levels(groups, sizes, Climber(np.random.default_rng(0), resolution))
    return {
        f"coarser_{number}": Level(labels, np.append(level.names, np.int32(-1)))
        for number, level in enumerate(found, 1)
    }

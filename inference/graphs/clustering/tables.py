"""The tables of a clustering: a row for each node, and a row for each cluster."""

from dataclasses import dataclass

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, MemoryArray, Panel

from ..graph import Graph
from .results import Communities

_N_MEMBERS = 3


@dataclass(frozen=True)
class ClusterTables:
    """`ids` has those of the rows and, for a bipartite graph, then those of the columns."""

    found: Communities
    ids: list[Panel]
    degrees: Panel
    undirected: bool

    @classmethod
    def of(cls, graph: Graph, found: Communities) -> "ClusterTables":
        ids = [graph.A.row_labels, graph.A.col_labels][: 1 + graph.bipartite]
        return cls(found, ids, graph.degrees, graph.kind == "undirected")

    def nodes(self, side: int, details: bool = False) -> dict[str, Panel]:
        """For the rows (0) or the columns (-1)."""
        found, columns = self.found, {"cluster": self.found.numbered_labels}
        if details:
            unknown = engine.lazy(lambda rows: np.full(len(rows), np.nan, np.float32), found.labels)
            columns["confidence"] = found.confidence or unknown
            columns |= {name: level.labels for name, level in found.levels.items()}
        if len(self.ids) > 1:
            n_rows, n_nodes = self.ids[0].shape[0], found.labels.shape[0]
            span = slice(n_rows, n_nodes) if side else slice(0, n_rows)
            columns = {name: engine.take(panel, span) for name, panel in columns.items()}
        return {"id": self.ids[side]} | columns

    def clusters(self) -> dict[str, Panel]:
        found, graph = self.found, self.found.clusters
        ends = 1 if self.undirected else 2
        volumes = graph.sent if self.undirected else graph.sent + graph.received
        smaller = np.minimum(volumes, ends * graph.total - volumes)
        cut = np.maximum(volumes - ends * graph.inside, 0)
        columns = {
            "cluster": found.names,
            "size": found.sizes,
            "volume": volumes,
            "conductance": np.divide(cut, smaller, out=np.zeros(len(cut)), where=smaller > 0),
            "members": self._members(),
        }
        return {name: MemoryArray(column) for name, column in columns.items()}

    def _members(self) -> Array:
        """For each cluster, the ids of its nodes of highest degree, as one text."""
        labels, shape = self.found.labels, (len(self.found.sizes), _N_MEMBERS)
        nodes, highest = np.full(shape, -1), np.full(shape, -np.inf)
        for start in range(0, labels.shape[0], step := engine.block_height(32)):
            rows = start, min(start + step, labels.shape[0])
            _keep_highest(start, labels.read(*rows), self.degrees.read(*rows), nodes, highest)
        names = np.full(shape, "", object)
        names[nodes >= 0] = engine.take_rows(engine.stack(*self.ids), nodes[nodes >= 0])
        return np.array(["; ".join(filter(None, map(str, row))) for row in names], object)


@engine.kernel
def _keep_highest(first: int, labels: Array, degrees: Array, nodes: Array, highest: Array) -> None:
    for row in range(len(labels)):
        label, node, degree = labels[row], first + row, degrees[row]
        if label >= 0 and degree > highest[label, -1]:
            place = nodes.shape[1] - 1
            while place and degree > highest[label, place - 1]:
                nodes[label, place] = nodes[label, place - 1]
                highest[label, place] = highest[label, place - 1]
                place -= 1
            nodes[label, place], highest[label, place] = node, degree

"""The graph that has a node for each cluster."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array

from ..multilevel.network import Network
from ..multilevel.planted import Planted

_MOST_DENSE = 2000


@dataclass(frozen=True)
class ClusterGraph:
    """The weight that each cluster has `sent`, `received` and kept `inside`, out of a `total`.

    `links` has the weight from each cluster to each: as bands of rows, if there are many.
    """

    sent: Array
    received: Array
    inside: Array
    total: float
    links: Array | Network

    @classmethod
    def from_blocks(cls, matrix: Array) -> "ClusterGraph":
        """From a matrix whose last row and column are for the unlabelled nodes."""
        sums = matrix.sum(axis=1), matrix.sum(axis=0), np.diag(matrix)
        sent, received, inside = (part[:-1] for part in sums)
        return cls(sent, received, inside, float(matrix.sum()), matrix[:-1, :-1])

    @classmethod
    def from_network(cls, groups: Network, k: int, symmetric: bool) -> "ClusterGraph":
        sent = received = groups.volumes()
        if not symmetric:
            size = groups.n_nodes
            received = sum((np.bincount(to, w, size) for _, to, w in groups.entries()), 0 * sent)
        sent, received, inside = (
            part[:k] * groups.unit for part in (sent, received, groups.diagonal())
        )
        links = _leading_block(groups, k) if k <= _MOST_DENSE else groups
        return cls(sent, received, inside, float(sent.sum()), links)

    @property
    def planted(self) -> Planted:
        expected = (self.sent / self.total) @ (self.received / self.total)
        return Planted(float(self.inside.sum() / self.total), float(expected))

    @property
    def modularity(self) -> float:
        """For a directed graph it is Leicht and Newman's; for a bipartite one, Barber's."""
        return self.planted.modularity

    def leading(self, count: int) -> Array:
        """The weights among the `count` largest clusters."""
        if isinstance(self.links, Network):
            return _leading_block(self.links, count)
        return self.links[:count, :count]

    def matrix(self, numbers: Array) -> Any:
        """The weights under these `numbers`: as an array or, for many, as a SciPy CSR array."""
        import scipy.sparse

        shape = (int(numbers.max()) + 1,) * 2
        if not isinstance(self.links, Network):
            rows, columns = np.nonzero(self.links)
            entries = self.links[rows, columns], (numbers[rows], numbers[columns])
            found = scipy.sparse.csr_array(entries, shape)
            return found.toarray() if max(shape) <= max(_MOST_DENSE, len(numbers)) else found
        engine.current_plan().require_locally(48 * self.links.n_entries, "This block matrix")
        rows, columns, weights = map(np.concatenate, zip(*self.links.entries(), strict=True))
        weights = weights.astype(np.float64) * self.links.unit
        return scipy.sparse.csr_array((weights, (numbers[rows], numbers[columns])), shape)


def _leading_block(groups: Network, count: int) -> Array:
    block = np.zeros((count, count))
    for rows, columns, weights in groups.entries():
        kept = (rows < count) & (columns < count)
        block[rows[kept], columns[kept]] = weights[kept]
    return block * groups.unit

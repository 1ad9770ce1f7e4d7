"""A partition as a planted-partition model: one rate of linking within groups, one between."""

import math
from typing import NamedTuple

import numpy as np

from streamsvd.engine import Array

from .network import Network

# Keeps the logarithms finite when all of the weight, or none, is within groups.
_LEAST_SHARE = 1e-6


class Planted(NamedTuple):
    """The share of the weight that is `inside` groups, and that `expected` from their volumes."""

    inside: float
    expected: float

    @classmethod
    def of(cls, groups: Network) -> "Planted":
        """From the network that has a node for each group."""
        shares = groups.volumes() / groups.total
        return cls(float(groups.diagonal().sum() / groups.total), float(shares @ shares))

    @property
    def modularity(self) -> float:
        return self.inside - self.expected

    @property
    def rates(self) -> tuple[float, float]:
        """Within groups and between them, as multiples of what the degrees give."""
        inside = min(max(self.inside, _LEAST_SHARE), 1 - _LEAST_SHARE)
        expected = min(max(self.expected, _LEAST_SHARE**2), 1 - _LEAST_SHARE)
        return inside / expected, (1 - inside) / (1 - expected)

    @property
    def sharpness(self) -> float:
        """The log odds that an edge gives to its two ends being in one group."""
        within, between = self.rates
        return math.log(within / between)

    @property
    def resolution(self) -> float:
        """That at which modularity is this model's likelihood (Newman 2016)."""
        within, between = self.rates
        return (within - between) / self.sharpness if self.sharpness else 1.0

    def evidence(self, n_edges: float, sizes: Array) -> float:
        """The nats saved in describing the edges, less those spent on the labels.

        Chance alone seldom gives a graph any partition for which this is above zero.
        """
        within, between = self.rates
        saved = self.inside * math.log(within) + (1 - self.inside) * math.log(between)
        return n_edges * saved - label_cost(sizes)


def label_cost(sizes: Array) -> float:
    """The nats that it takes to say which nodes go together, in groups of these `sizes`."""
    sizes = sizes[sizes > 0]
    return float(sizes @ np.log(sizes.sum() / sizes)) - math.lgamma(len(sizes) + 1)

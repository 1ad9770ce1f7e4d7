"""LFR-like graphs: communities of very unequal size, among nodes of very unequal degree."""

import os
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bench.harness import DATA

_NODES_A_BLOCK = 1 << 18


@dataclass(frozen=True)
class LFR:
    """Sizes are log-uniform, and degrees `least_degree` times Pareto(1.8), at most 300.

    A share `mixing` of each node's edges goes anywhere. Ids say nothing about communities.
    """

    n_nodes: int
    least_degree: int = 8
    sizes: tuple[int, int] = (30, 3000)
    mixing: float = 0.3
    seed: int = 0

    @cached_property
    def _drawn(self):
        rng = np.random.default_rng(self.seed)
        ends = np.cumsum(np.exp(rng.uniform(*np.log(self.sizes), self.n_nodes // self.sizes[0])))
        bounds = np.r_[0, ends[ends < self.n_nodes - self.sizes[0]], self.n_nodes].astype(int)
        degrees = np.minimum(self.least_degree * (1 + rng.pareto(1.8, self.n_nodes)), 300)
        return bounds, degrees, rng.permutation(self.n_nodes).astype(np.int32)

    @cached_property
    def labels(self):
        """The community of each id."""
        bounds, _, ids = self._drawn
        labels = np.empty(self.n_nodes, np.int32)
        labels[ids] = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        return labels

    def blocks(self):
        """Arrays of pairs of ids. A node draws half of its edges, to ends chosen by degree."""
        bounds, degrees, ids = self._drawn
        owners = np.repeat(
            np.arange(self.n_nodes, dtype=np.int32), np.rint(degrees / 2).astype(int)
        )
        starts = np.searchsorted(owners, bounds.astype(np.int32))
        rng, step = np.random.default_rng([self.seed, 1]), 8 * _NODES_A_BLOCK
        for low in range(0, len(owners), step):
            first = owners[low : low + step]
            home = np.searchsorted(bounds, first, "right") - 1
            anywhere = rng.random(len(first)) < self.mixing
            least = np.where(anywhere, 0, starts[home])
            second = owners[rng.integers(least, np.where(anywhere, len(owners), starts[home + 1]))]
            yield ids[np.column_stack([first, second])[first != second]]

    def edges(self):
        return np.concatenate(list(self.blocks()))


MODELS = {"C1": LFR(1_000_000), "C2": LFR(20_000_000, least_degree=12)}
N_LINES = {"C1": 8_690_500, "C2": 257_675_559}


def text_file(name):
    from streamsvd.kernels.sampling import format_edges

    path = DATA / f"{name}.txt"
    if not path.exists():
        with open(path.with_suffix(".partial"), "wb") as file:
            for block in MODELS[name].blocks():
                file.write(format_edges(block).data)
        os.replace(path.with_suffix(".partial"), path)
    return path


def store(name):
    import streamsvd as ss

    path = DATA / f"{name}.zarr"
    if not path.exists():
        ss.read_edgelist(text_file(name), store=path)
    return path

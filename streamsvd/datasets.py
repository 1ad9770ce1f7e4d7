"""Generated graphs with known communities, of any size."""

import os
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamsvd.errors import InputError
from streamsvd.kernels.sampling import draw_edges, format_edges
from streamsvd.kernels.spans import Array
from streamsvd.runtime.location import Location
from streamsvd.runtime.progress import stage
from streamsvd.runtime.scheduler import job, run
from streamsvd.storage.export import output_file

_EDGES_A_BLOCK = 1 << 20


@dataclass(frozen=True)
class BlockModel:
    """A degree-corrected block model with equal blocks, as a list of edges in random order.

    An edge's first end is drawn in proportion to the node weights. With probability `within`,
    its second end is drawn likewise from the same block, and otherwise from the whole graph.
    Ids say nothing about blocks. Memory is 40 bytes a node, whatever the number of edges.

    Parameters
    ----------
    n_nodes, n_edges, n_blocks
        `n_edges` counts lines, among which a few are repeats or loops.
    within
        The probability that an edge is kept inside a block. Higher values give clearer blocks.
    tail
        Node weights are ``1 + Lomax(tail)``: smaller is more skewed. None makes them equal.
    seed
        The same seed gives the same edges.
    """

    n_nodes: int
    n_edges: int
    n_blocks: int = 10
    within: float = 0.7
    tail: float | None = 2.5
    seed: int = 0

    def __post_init__(self) -> None:
        if not (1 <= self.n_blocks <= self.n_nodes < 2**31 and self.n_edges >= 0):
            raise InputError(f"{self} needs 1 <= n_blocks <= n_nodes < 2**31 and n_edges >= 0.")
        if not 0 <= self.within <= 1:
            raise InputError(f"within is a probability, not {self.within}.")

    @cached_property
    def labels(self) -> Array:
        """The block of each node, indexed by id."""
        labels = np.empty(self.n_nodes, np.int32)
        labels[self._ids] = np.repeat(np.arange(self.n_blocks), np.diff(self._bounds))
        return labels

    def edges(self, start: int = 0, stop: int | None = None) -> Array:
        """Lines ``start:stop`` of the edge list, as an ``(n, 2)`` array of ids."""
        lines = range(self.n_edges)[start:stop]
        edges = np.empty((len(lines), 2), np.int32)
        draw_edges(self.seed, lines.start, self.within, self._bounds, *self._weights, edges)
        return self._ids[edges]

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write tab-separated text, compressed if the name ends in ``.gz`` or the like."""
        from fsspec.compression import compr
        from fsspec.utils import infer_compression

        def text(start: int) -> Array:
            return format_edges(self.edges(start, start + _EDGES_A_BLOCK))

        target = Location.of(path)
        if target.is_local:
            Location(os.path.dirname(target.path)).make_folder()
        starts = range(0, self.n_edges, _EDGES_A_BLOCK)
        self.edges(0, 0)  # builds the tables once, before the threads want them
        with (
            stage("Generating edges"),
            job("generate") as running,
            output_file(target, "generated") as stream,
            compr[infer_compression(target.name)](stream, mode="w") as file,
        ):
            for low in range(0, len(starts), running.plan.threads):
                batch = starts[low : low + running.plan.threads]
                for block in run("generate", text, batch, local=True):
                    file.write(block.data)

    @property
    def _bounds(self) -> Array:
        return np.arange(self.n_blocks + 1) * self.n_nodes // self.n_blocks

    @cached_property
    def _ids(self) -> Array:
        return np.random.default_rng([self.seed, 0]).permutation(self.n_nodes).astype(np.int32)

    @cached_property
    def _weights(self) -> tuple[Array, Array]:
        """Cumulative weights, and for evenly spaced weights the node that each falls on."""
        rng = np.random.default_rng([self.seed, 1])
        extra = np.zeros(self.n_nodes) if self.tail is None else rng.pareto(self.tail, self.n_nodes)
        cumulative = np.concatenate([[0], np.cumsum(1 + extra)])
        cumulative *= self.n_nodes / cumulative[-1]
        guide = np.searchsorted(cumulative, np.arange(self.n_nodes + 1), side="right") - 1
        return cumulative, np.minimum(guide, self.n_nodes - 1).astype(np.int32)

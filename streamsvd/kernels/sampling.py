"""Drawing and printing the edges of a block model."""

import numpy as np

from streamsvd.kernels.jit import kernel
from streamsvd.kernels.random import random_uniform
from streamsvd.kernels.spans import Array


@kernel
def draw_edges(
    seed: int, first: int, within: float, bounds: Array, cumulative: Array, guide: Array, out: Array
) -> None:
    """Fill `out` with edges from number `first` on. Block ``b`` is ``bounds[b]:bounds[b + 1]``."""
    n_nodes = bounds[-1]
    block_weights = cumulative[bounds]
    points = np.empty(out.shape)
    for edge in range(len(out)):
        position = 3 * (first + edge)
        points[edge, 0] = random_uniform(seed, position) * n_nodes
        low, high = 0.0, float(n_nodes)
        if random_uniform(seed, position + 1) < within:
            block = np.searchsorted(block_weights[1:-1], points[edge, 0], side="right")
            low, high = block_weights[block], block_weights[block + 1]
        points[edge, 1] = low + random_uniform(seed, position + 2) * (high - low)
    # Separate loops let the processor overlap the cache misses.
    nodes, targets = out.reshape(-1), points.reshape(-1)
    for end in range(len(nodes)):
        nodes[end] = guide[int(targets[end])]
    for _ in range(2):
        for end in range(len(nodes)):
            nodes[end] += (nodes[end] < n_nodes - 1) & (cumulative[nodes[end] + 1] <= targets[end])
    for end in range(len(nodes)):
        while nodes[end] < n_nodes - 1 and cumulative[nodes[end] + 1] <= targets[end]:
            nodes[end] += 1


@kernel
def format_edges(edges: Array) -> Array:
    """Non-negative 32-bit pairs as tab-separated lines."""
    text = np.empty(22 * len(edges), np.uint8)
    position = len(text)
    for edge in range(len(edges) - 1, -1, -1):  # backwards, as digits come last first
        for end in (1, 0):
            position -= 1
            text[position] = 10 if end else 9
            number = np.uint32(edges[edge, end])
            while True:
                position -= 1
                text[position] = 48 + number % np.uint32(10)
                number = np.uint32(number // np.uint32(10))
                if number == 0:
                    break
    return text[position:]

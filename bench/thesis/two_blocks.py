"""The block model of the thesis's appendix A.1, and its two settings of rs-RSVD."""

import math

import numpy as np
import scipy.sparse as sp

import streamsvd as ss

DENSITIES = {
    "1": lambda n: 1.0,
    "3 n^(-1/3)": lambda n: 3 * n ** (-1 / 3),
    "4 n^(-1/2)": lambda n: 4 * n ** (-1 / 2),
}
SETTINGS = {
    "A.1": lambda n, power: ss.RsRSVD(power, math.ceil(math.log(n)), 12),
    "A.2": lambda n, power: ss.RsRSVD(power, 1, 5 * math.ceil(math.log(n))),
}


def block_probabilities(density):
    return density * np.array([[0.8, 0.3], [0.3, 0.8]])


def labels(n):
    return np.arange(n) * 2 // n


def true_vectors(n):
    return np.column_stack([np.ones(n), 1 - 2 * labels(n)]) / math.sqrt(n)


def draw_graph(n, density, rng):
    """Independent edges for i <= j, loops included, as an operator."""
    blocks = labels(n)
    chances = block_probabilities(density)[:, blocks].astype(np.float32)
    edges = np.zeros((n, n), bool)
    for start in range(0, n, 100):
        rows, later = slice(start, start + 100), slice(start, n)
        wanted = chances[blocks[rows], later]
        drawn = np.triu(rng.random(wanted.shape, np.float32) < wanted)
        edges[rows, later] = drawn
        edges[later, rows] |= drawn.T
    if density > 0.15:
        return ss.as_operator(edges.astype(np.float32))
    places = np.flatnonzero(edges)
    starts = np.searchsorted(places, np.arange(n + 1) * n)
    return ss.as_operator(sp.csr_array((np.ones(len(places), np.float32), places % n, starts)))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells):
    print_row(*cells)
    print("|---" * len(cells) + "|")

"""``python -m bench.split_halves [GRAPH ...]``: whether ellipses hold on real graphs.

Each edge goes to one of two halves at random. A node agrees if its two points, after one rotation
of all, differ by no more than the 95% region of its two covariances' sum.
"""

import sys
import warnings

import numpy as np
import scipy.sparse as sp
from scipy.linalg import orthogonal_procrustes
from scipy.stats import chi2

from bench.features import simple_graph
from bench.graphs import adjacency
from bench.thesis.two_blocks import print_header, print_row
from streamsvd.inference import SpectralEmbedding

# The refits were designed with the first three in view, and not the others.
GRAPHS = ("cora", "polblogs", "email-eu-core", "eurosis", "lastfm-asia", "wiki-vote", "ca-grqc")
LEAST_DEGREES = (1, 6, 16, 51)
FEWEST_IN_A_BAND, SPLITS = 10, 10
SETTINGS = {
    "general": {"plugin": "general"},
    "default": {},
    "regularized": {"method": "regularized"},
}


def agreements(matrix, seed, **options):
    """Whether each node agrees, in one split."""
    edges = np.column_stack(sp.triu(matrix).nonzero())
    first = np.random.default_rng(seed).random(len(edges)) < 0.5
    one, other = (
        SpectralEmbedding(random_state=2 * seed + at, **options).fit(
            adjacency(half, matrix.shape[0])
        )
        for at, half in enumerate((edges[first], edges[~first]))
    )
    turn = orthogonal_procrustes(other.embedding_, one.embedding_)[0].astype(float)
    gaps, k = one.embedding_ - other.embedding_ @ turn, len(turn)
    # The small ridge is the solver's own error, which is all that a node far from the hubs has.
    summed = one.covariance() + turn.T @ other.covariance() @ turn + 1e-14 * np.eye(k)
    return (gaps * np.linalg.solve(summed, gaps[..., None])[..., 0]).sum(1) <= chi2.ppf(0.95, k)


def by_band(matrix, splits, **options):
    """The share that agrees in each band of degree, or NaN where a band has too few nodes."""
    shares = np.mean([agreements(matrix, seed, **options) for seed in range(splits)], axis=0)
    bands = np.digitize(matrix.sum(axis=1), LEAST_DEGREES)
    members = (shares[bands == band + 1] for band in range(len(LEAST_DEGREES)))
    return np.array([part.mean() if len(part) >= FEWEST_IN_A_BAND else np.nan for part in members])


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the general plug-in warns where it does not hold
    print_header("graph", *SETTINGS)
    for name in sys.argv[1:] or GRAPHS:
        matrix = simple_graph(name)[1]
        found = (100 * by_band(matrix, SPLITS, **options) for options in SETTINGS.values())
        print_row(name, *(", ".join(f"{x:.1f}" for x in row if not np.isnan(x)) for row in found))

"""``python -m bench.split_halves [GRAPH ...]``: whether ellipses hold on real graphs.

Each edge goes to one of two halves at random. A node agrees if its two points, after one rotation
of all, differ by no more than the 95% region of its two covariances' sum. It is covered if
the region of one half holds its point in the whole graph, which is twice that half's mean.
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

# The method was chosen without eurosis and wiki-vote.
GRAPHS = ("cora", "polblogs", "email-eu-core", "lastfm-asia", "eurosis", "wiki-vote", "ca-grqc")
LEAST_DEGREES = (1, 6, 16, 51)
FEWEST_IN_A_BAND, SPLITS = 10, 10
SETTINGS = {
    "general": {"plugin": "general"},
    "default": {},
    "regularized": {"method": "regularized"},
}


def within(found, points, covariances):
    """Whether each of `points`, once turned, is in the region of the two covariances' sum."""
    turn = orthogonal_procrustes(points, found.embedding_)[0].astype(float)
    gaps, k = found.embedding_ - points @ turn, len(turn)
    # The small ridge is the solver's own error, which is all that a node far from the hubs has.
    summed = found.covariance() + turn.T @ covariances @ turn + 1e-14 * np.eye(k)
    return (gaps * np.linalg.solve(summed, gaps[..., None])[..., 0]).sum(1) <= chi2.ppf(0.95, k)


def outcomes(matrix, truth, seed, **options):
    """Whether each node agrees in one split, and whether it is covered: NaN without an edge."""
    edges = np.column_stack(sp.triu(matrix).nonzero())
    first = np.random.default_rng(seed).random(len(edges)) < 0.5
    halves = [adjacency(half, matrix.shape[0]) for half in (edges[first], edges[~first])]
    one, other = (
        SpectralEmbedding(random_state=2 * seed + at, **options).fit(half)
        for at, half in enumerate(halves)
    )
    covered = np.where(halves[0].sum(axis=1) > 0, within(one, truth, np.zeros((2, 2))), np.nan)
    return within(one, other.embedding_, other.covariance()), covered


def by_band(matrix, **options):
    """The percentages that agree and that are covered, in each band that has enough nodes."""
    truth = SpectralEmbedding(random_state=0, **options).fit_transform(matrix)
    found = np.array([outcomes(matrix, truth, seed, **options) for seed in range(SPLITS)])
    bands = np.digitize(matrix.sum(axis=1), LEAST_DEGREES)
    members = (found[..., bands == band + 1] for band in range(len(LEAST_DEGREES)))
    shares = [np.nanmean(part, (0, 2)) for part in members if part.shape[2] >= FEWEST_IN_A_BAND]
    return [", ".join(f"{100 * share:.1f}" for share in row) for row in np.transpose(shares)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the general plug-in warns where it does not hold
    print_header("graph", "nodes", *SETTINGS)
    for name in sys.argv[1:] or GRAPHS:
        matrix = simple_graph(name)[1]
        agreeing, covered = zip(
            *(by_band(matrix, **each) for each in SETTINGS.values()), strict=True
        )
        print_row(name, "agreeing", *agreeing)
        print_row("", "covered", *covered)

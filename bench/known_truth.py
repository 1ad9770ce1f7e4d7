"""``python -m bench.known_truth``: how often 95% regions hold a generated graph's true points."""

import warnings

import numpy as np
import scipy.sparse as sp
from scipy.linalg import orthogonal_procrustes
from scipy.sparse.linalg import svds
from scipy.stats import chi2

from bench.thesis.two_blocks import print_header, print_row
from streamsvd.inference import SpectralEmbedding

NODES_IN_ALL = 3000
SETTINGS = {
    "general": {"plugin": "general"},
    "default": {},
    "regularized": {"method": "regularized"},
}


def blocks(n_rows, k, within, between, n_cols=None):
    same = np.arange(n_rows)[:, None] % k == np.arange(n_cols or n_rows) % k
    return np.where(same, within, between)


def with_hubs(means, tail):
    activity = np.minimum(np.random.default_rng(1).pareto(tail, len(means)) + 1, 50)
    return np.minimum(means * np.outer(activity, activity) / activity.mean() ** 2, 1)


def mixed(n, k):
    shares = np.random.default_rng(1).dirichlet([0.3] * k, n)
    return 0.9 * shares @ shares.T


def coins(rng, means):
    return rng.random(means.shape) < means


exponential, poisson = np.random.Generator.exponential, np.random.Generator.poisson
# Dimensions, the entries' means, and their law. The method was chosen without the last four.
MODELS = {
    "2 blocks, 140 nodes, degree 14": (2, blocks(140, 2, 0.16, 0.04), coins),
    "3 blocks, degree 10": (3, blocks(600, 3, 0.04, 0.005), coins),
    "10 blocks, 0.8 within and 0.02 between": (10, blocks(600, 10, 0.8, 0.2 / 9), coins),
    "5 blocks, 0.8 within and 0.05 between": (5, blocks(300, 5, 0.8, 0.05), coins),
    "3 blocks, 0.05 within and 0.5 between": (3, blocks(300, 3, 0.05, 0.5), coins),
    "mixed memberships": (3, mixed(400, 3), coins),
    "hubs, degree 10": (2, with_hubs(blocks(800, 2, 0.02, 0.005), 2), coins),
    "exponential weights": (3, blocks(300, 3, 2.0, 1.0), exponential),
    "bipartite, 6 dense blocks": (6, blocks(600, 6, 0.85, 0.03, 300), coins),
    "bipartite, sparse counts": (3, blocks(900, 3, 0.15, 0.02, 400), poisson),
    "counts with hubs": (4, 3 * with_hubs(blocks(500, 4, 0.1, 0.01), 2.5), poisson),
    "20 blocks, 0.7 within and 0.01 between": (20, blocks(1000, 20, 0.7, 0.01), coins),
}


def true_points(means, k, method):
    if method == "regularized":
        rows, columns = ((sums + sums.mean()) ** -0.5 for sums in (means.sum(1), means.sum(0)))
        means = rows[:, None] * means * columns
    return svds(means, k, solver="lobpcg", random_state=0)[0]


def share_covered(k, means, law, options):
    truth, covered = true_points(means, k, options.get("method")), []
    for seed in range(NODES_IN_ALL // len(means)):
        drawn = law(np.random.default_rng(seed), means).astype(float)
        if drawn.shape[0] == drawn.shape[1]:
            drawn = np.triu(drawn, 1) + np.triu(drawn, 1).T
        found = SpectralEmbedding(k, random_state=seed, **options).fit(sp.csr_array(drawn))
        gaps = found.embedding_ - truth @ orthogonal_procrustes(truth, found.embedding_)[0]
        # The small ridge makes a covariance of zero a miss.
        weighted = np.linalg.solve(found.covariance() + 1e-14 * np.eye(k), gaps[..., None])
        covered.append((gaps * weighted[..., 0]).sum(1) <= chi2.ppf(0.95, k))
    return np.mean(covered)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the general plug-in warns where it does not hold
    print_header("model", *SETTINGS)
    for name, model in MODELS.items():
        print_row(name, *(f"{100 * share_covered(*model, each):.1f}" for each in SETTINGS.values()))

"""``python -m bench.rank_choice``: how often k="auto" and k="elbow" find the true rank."""

import warnings

import numpy as np

import streamsvd as ss
from bench import graphs
from bench.thesis.two_blocks import print_header, print_row
from streamsvd.inference import SpectralClustering

RULES, RUNS = ("auto", "elbow"), 10


def planted(rng, noise, strengths=(8, 4, 2)):
    """Signals whose sizes are `strengths` times the norm of `noise`."""
    U, V = (np.linalg.qr(rng.normal(size=(size, len(strengths))))[0] for size in noise.shape)
    return U * strengths @ V.T * np.linalg.norm(noise, 2) + noise


def counts(rng):
    rates = rng.gamma(0.5, size=(600, 4)) @ rng.gamma(0.5, size=(4, 300))
    return rng.poisson(rates).astype(float)


def correlated(rng):
    noise = rng.normal(size=(600, 301))
    return noise[:, 1:] + 0.7 * noise[:, :-1]


def block_model(rng, n_blocks, degree, tail):
    n = 3000
    model = ss.datasets.BlockModel(n, n * degree // 2, n_blocks, 0.7, tail, rng.integers(1 << 30))
    return graphs.adjacency(model.edges(), n)


MATRICES = {
    "600 x 300, normal noise": (3, lambda r: planted(r, r.normal(size=(600, 300)))),
    "3000 x 25, normal noise": (3, lambda r: planted(r, r.normal(size=(3000, 25)))),
    "60 x 40, normal noise": (3, lambda r: planted(r, r.normal(size=(60, 40)))),
    "a signal as large as the noise": (1, lambda r: planted(r, r.normal(size=(600, 300)), [1])),
    "noise alone, t with 5 degrees": (0, lambda r: r.standard_t(5, (600, 300))),
    "t noise, 3 degrees": (3, lambda r: planted(r, r.standard_t(3, (600, 300)))),
    "noise sd from 0.2 to 2 by column": (
        3,
        lambda r: planted(r, r.normal(size=(600, 300)) * r.uniform(0.2, 2, 300)),
    ),
    "noise correlated between columns": (3, lambda r: planted(r, correlated(r))),
    "Poisson counts": (4, counts),
    "adjacency, 5 blocks, degree 20": (5, lambda r: block_model(r, 5, 20, None)),
    "adjacency, 5 blocks, degree 20, hubs": (5, lambda r: block_model(r, 5, 20, 1.5)),
}
GRAPHS = {
    "Laplacian, 5 blocks, degree 20, hubs": (5, lambda r: block_model(r, 5, 20, 1.5)),
    "Laplacian, 3 blocks, degree 8, hubs": (3, lambda r: block_model(r, 3, 8, 1.5)),
    "Laplacian, 30 blocks, degree 20": (30, lambda r: block_model(r, 30, 20, 2.5)),
    "Laplacian, no blocks, degree 4": (1, lambda r: block_model(r, 1, 4, 2.5)),
}


def rank(matrix, rule):
    return ss.svd(matrix, rule, tol=1e-2, rng=0).k


def n_clusters(graph, rule):
    return SpectralClustering(rule, random_state=0).fit(graph).n_clusters_


def main():
    warnings.simplefilter("ignore")
    print_header("design", "true rank", *(f"{rule}: right of {RUNS} (range)" for rule in RULES))
    for designs, choose in ((MATRICES, rank), (GRAPHS, n_clusters)):
        for name, (truth, draw) in designs.items():
            drawn = (draw(np.random.default_rng(seed)) for seed in range(RUNS))
            found = np.array([[choose(matrix, rule) for rule in RULES] for matrix in drawn]).T
            print_row(name, truth, *(f"{sum(k == truth)} ({min(k)}-{max(k)})" for k in found))


if __name__ == "__main__":
    main()

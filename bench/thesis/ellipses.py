"""Figures A.2 to A.5: the rows of rs-RSVD's vectors against their limit, and coverage."""

import argparse
import math
import warnings

import numpy as np
from scipy.linalg import orthogonal_procrustes
from scipy.stats import chi2

import streamsvd as ss
from bench.thesis import two_blocks
from bench.thesis.two_blocks import DENSITIES, print_header, print_row
from streamsvd.inference import SpectralEmbedding

POWERS = (1, 2, 3, 4, 5, "exact")
# Size, density, columns in a sketch, and graphs.
DESIGNS = [
    (1000, "1", 12, 20),
    (2000, "4 n^(-1/2)", 12, 10),
    (10000, "4 n^(-1/2)", 12, 4),
    (10000, "4 n^(-1/2)", 2, 4),
]
QUANTILE = chi2.ppf(0.95, 2)


def embed(A, power, width, rng):
    sketches = math.ceil(math.log(A.shape[0]))
    solver = None if power == "exact" else ss.RsRSVD(power, sketches, width)
    return SpectralEmbedding(2, solver=solver, random_state=rng).fit(A)


def coverage(fitted, plugin):
    points = fitted.embedding_.astype(float)
    truth = two_blocks.true_vectors(len(points))
    errors = points - truth @ orthogonal_procrustes(truth, points)[0]
    covariances = fitted.set_params(plugin=plugin).covariance()
    scaled = np.linalg.solve(covariances, errors[..., None])[..., 0]
    return np.mean((errors * scaled).sum(axis=1) <= QUANTILE)


def print_coverage(rng):
    print("Coverage of 95% ellipses: general / graph plug-in.\n")
    print_header("n", "density", "width", "graphs", *(f"power {power}" for power in POWERS))
    for n, density, width, replicates in DESIGNS:
        shares = np.zeros((len(POWERS), 2))
        for _ in range(replicates):
            A = two_blocks.draw_graph(n, DENSITIES[density](n), rng)
            for row, power in zip(shares, POWERS, strict=True):
                fitted = embed(A, power, width, rng)
                row += [coverage(fitted, plugin) / replicates for plugin in ("general", "graph")]
        print_row(n, density, width, replicates, *(f"{a:.3f} / {b:.3f}" for a, b in shares))


def limit_covariance(n, density, block):
    """Theorem 4, from the true probabilities."""
    chances = two_blocks.block_probabilities(density)
    truth, row = two_blocks.true_vectors(n), chances[block, two_blocks.labels(n)]
    scaled = truth / (n / 2 * chances[0] @ [[1, 1], [1, -1]])
    return scaled.T * (row * (1 - row)) @ scaled


def draw_figure(n, density, path, rng):
    from matplotlib import pyplot

    def outline(ax, centre, covariance, *style):
        angles = np.linspace(0, 2 * np.pi, 100)
        circle = np.sqrt(QUANTILE) * np.array([np.cos(angles), np.sin(angles)])
        ax.plot(*(np.sqrt(n) * (centre + (np.linalg.cholesky(covariance) @ circle).T)).T, *style)

    A, truth = two_blocks.draw_graph(n, density, rng), two_blocks.true_vectors(n)
    figure, axes = pyplot.subplots(2, 3, figsize=(9, 5.6), layout="constrained")
    for ax, power in zip(axes.flat, POWERS, strict=True):
        points = embed(A, power, 2, rng).embedding_
        points = points @ orthogonal_procrustes(points, truth)[0]
        for block in (0, 1):
            members = two_blocks.labels(n) == block
            ax.scatter(*np.sqrt(n) * points[members].T, s=2, lw=0, alpha=0.5)
            outline(ax, truth[members][0], limit_covariance(n, density, block), "k-")
            outline(ax, points[members].mean(axis=0), np.cov(points[members].T), "r--")
        ax.set_title("exact eigenvectors" if power == "exact" else f"power {power}")
    figure.savefig(path, dpi=75)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", default="ellipses.png")
    parser.add_argument("--n", type=int, default=10000, help="of the figure")
    parser.add_argument("--dense", action="store_true", help="a density of 1 in the figure")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # low powers are meant to fail
    density = DENSITIES["1" if arguments.dense else "4 n^(-1/2)"](arguments.n)
    draw_figure(arguments.n, density, arguments.figure, np.random.default_rng(0))
    print_coverage(np.random.default_rng(1))


if __name__ == "__main__":
    main()

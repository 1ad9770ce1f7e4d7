"""Appendix A.1.3: completing the squared distances between 4,428 cities."""

import argparse
import math
import warnings

import numpy as np
import pandas as pd

import streamsvd as ss
from bench.harness import PUBLIC_DATA
from bench.thesis.completion_tables import one_shot, symmetric_sample
from bench.thesis.two_blocks import print_header, print_row
from streamsvd.inference import MatrixCompletion

POWERS = (1, 2, 5)
TITLES = [*(f"power {power}" for power in POWERS), "exact", "default method"]


def estimates(A, rng):
    sketches = math.ceil(math.log(A.shape[0]))
    for solver in [*(ss.RsRSVD(power, sketches, 15) for power in POWERS), None]:
        yield one_shot(A, 4, solver, rng)
    yield MatrixCompletion(random_state=rng).fit(A)


def main():
    from matplotlib import pyplot

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", default="world_cities.png")
    parser.add_argument("--cities", default=PUBLIC_DATA / "world-cities" / "world_cities.csv")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # low powers are meant to fail
    cities = pd.read_csv(arguments.cities)
    D = sum(np.subtract.outer(x, x) ** 2 for x in cities[["longitude", "latitude"]].to_numpy().T)
    shown = np.argsort(cities.longitude.to_numpy())[::16]
    figure, axes = pyplot.subplots(2, 6, figsize=(12, 4.5), layout="constrained")

    def draw(ax, matrix, title):
        ax.imshow(matrix[np.ix_(shown, shown)], vmin=0, vmax=D.max())
        ax.set(title=title, xticks=[], yticks=[])

    print("Relative Frobenius error.\n")
    print_header("observed", *TITLES)
    rng = np.random.default_rng(0)
    for rate, row in zip((0.8, 0.4), axes, strict=True):
        A, errors = symmetric_sample(D, rate, 0, rng), []
        draw(row[0], A.to_scipy().toarray(), f"{rate:.0%} observed")
        for model, ax, title in zip(estimates(A, rng), row[1:], TITLES, strict=True):
            completed = model.intercept_ + model.row_factors_ @ model.col_factors_.T
            errors.append(np.linalg.norm(completed - D) / np.linalg.norm(D))
            draw(ax, completed, title)
        print_row(rate, *(f"{error:.3g}" for error in errors))
    figure.savefig(arguments.figure, dpi=70)


if __name__ == "__main__":
    main()

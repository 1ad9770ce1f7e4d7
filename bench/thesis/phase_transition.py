"""Figure A.1: the rate at which rs-RSVD's error falls with n, for each power."""

import argparse

import numpy as np

import streamsvd as ss
from bench.thesis import two_blocks
from bench.thesis.two_blocks import DENSITIES, SETTINGS, print_header, print_row

SIZES = np.arange(2000, 7001, 1000)
POWERS = (1, 2, 3, 4, 5, "exact")
BETAS = {"1": 1, "3 n^(-1/3)": 2 / 3}


def rate_in_theory(distance, beta, power):
    """Equation 2.19, without its logarithms."""
    of_d2 = beta / 2 if power == "exact" else np.clip((power * beta - 1) / 2, 0, beta / 2)
    return of_d2 + 0.5 * (distance == "d2inf")


def distances(n, density, rng):
    """Indexed by setting, power and distance."""
    A, truth = two_blocks.draw_graph(n, density, rng), two_blocks.true_vectors(n)

    def measure(solver):
        vectors = ss.eigh(A, 2, solver=solver, rng=rng).eigenvectors
        return ss.d2(vectors, truth), ss.d2inf(vectors, truth)

    exact = measure(None)
    return [[*(measure(make(n, g)) for g in POWERS[:-1]), exact] for make in SETTINGS.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=5)
    replicates, rng = parser.parse_args().replicates, np.random.default_rng(0)
    print(f"Slope of -log(distance) on log(n), mean of {replicates}: ours (theory).\n")
    print_header("density", "setting", "distance", *(f"power {power}" for power in POWERS))
    for density, beta in BETAS.items():
        found = [
            [distances(n, DENSITIES[density](n), rng) for _ in range(replicates)] for n in SIZES
        ]
        logs = -np.log(found).mean(axis=1)
        for number, setting in enumerate(SETTINGS):
            for index, distance in enumerate(("d2", "d2inf")):
                slopes = np.polyfit(np.log(SIZES), logs[:, number, :, index], 1)[0]
                cells = [
                    f"{slope:.2f} ({rate_in_theory(distance, beta, power):.2f})"
                    for slope, power in zip(slopes, POWERS, strict=True)
                ]
                print_row(density, setting, distance, *cells)


if __name__ == "__main__":
    main()

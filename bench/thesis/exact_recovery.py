"""Tables A.1 and A.2: how often Algorithm 2 puts every node in its block."""

import argparse

import numpy as np
from scipy.stats import fisher_exact

import streamsvd as ss
from bench.thesis import two_blocks
from bench.thesis.two_blocks import DENSITIES, SETTINGS, print_header, print_row
from streamsvd.inference import SpectralClustering

SIZES = (1000, 2000, 3000, 4000, 5000)
POWERS = (1, 2, 3, "exact")
NEVER, ALWAYS = (0,) * 5, (1,) * 5
# Shares of 500 replicates, by density and power, for each size.
PUBLISHED = {
    "A.1": [
        [(0.098, 0.050, 0.034, 0.018, 0.006), ALWAYS, ALWAYS, ALWAYS],
        [NEVER, (0.938, 0.980, 0.980, 0.994, 0.998), ALWAYS, ALWAYS],
        [NEVER, NEVER, (0.384, 0.688, 0.864, 0.956, 0.976), (0.906, 0.986, 1, 1, 1)],
    ],
    "A.2": [
        [(0.536, 0.616, 0.674, 0.600, 0.626), (0.384, 1, 1, 1, 1), ALWAYS, ALWAYS],
        [NEVER, (0.982, 0.996, 1, 1, 1), ALWAYS, ALWAYS],
        [NEVER, NEVER, (0.604, 0.892, 0.974, 0.996, 0.998), (0.914, 1, 1, 1, 1)],
    ],
}


def recovers(A, solver, rng):
    options = {"method": "adjacency", "assign_labels": "kmedians", "random_state": rng}
    found = SpectralClustering(2, solver=solver, **options).fit(A).labels_
    return len(np.unique(found ^ two_blocks.labels(A.shape[0]))) == 1


def count_recoveries(density, n, replicates, tables):
    """Successes for each table and power. All see the same graphs."""
    rng = np.random.default_rng([n, list(DENSITIES).index(density)])
    counts = dict.fromkeys([(table, power) for table in tables for power in POWERS], 0)
    for _ in range(replicates):
        A = two_blocks.draw_graph(n, DENSITIES[density](n), rng)
        exact = recovers(A, ss.BlockKrylov(), rng)
        for table, power in counts:
            found = exact if power == "exact" else recovers(A, SETTINGS[table](n, power), rng)
            counts[table, power] += found
    return counts


def cell(successes, replicates, published):
    theirs = round(500 * published)
    table = [[successes, replicates - successes], [theirs, 500 - theirs]]
    text = f"{successes / replicates:.3g} ({published:g})"
    return f"**{text}**" if fisher_exact(table).pvalue < 0.01 else text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", choices=SETTINGS, help="by default, both")
    parser.add_argument("--replicates", type=int, nargs=5, default=[200, 60, 30, 20, 20])
    arguments = parser.parse_args()
    tables = [arguments.table] if arguments.table else list(SETTINGS)
    runs = list(zip(SIZES, arguments.replicates, strict=True))
    counts = {(rho, n): count_recoveries(rho, n, r, tables) for rho in DENSITIES for n, r in runs}
    for table in tables:
        print(f"\nTable {table}: ours (thesis). Bold differs by Fisher's exact test at 1%.\n")
        print_header("density", "power", *(f"n = {n} ({count} runs)" for n, count in runs))
        for density, rows in zip(DENSITIES, PUBLISHED[table], strict=True):
            for power, row in zip(POWERS, rows, strict=True):
                cells = [
                    cell(counts[density, n][table, power], replicates, published)
                    for (n, replicates), published in zip(runs, row, strict=True)
                ]
                print_row(density, power, *cells)


if __name__ == "__main__":
    main()

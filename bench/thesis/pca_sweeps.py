"""Figure A.6: the error of Algorithm 4 by power; and the cases that its fixes are for."""

import argparse
import math
import warnings

import numpy as np
import scipy.sparse as sp

import streamsvd as ss
from bench.thesis.two_blocks import print_header, print_row
from streamsvd.inference import PCA

BASE = {"features": 3000, "samples": 1000, "rate": 0.02, "noise": 1.0}
SWEEPS = {
    "rate": (0.01, 0.02, 0.04, 0.08),
    "features": (1000, 3000, 6000, 10000),
    "samples": (500, 1000, 2000, 4000),
    "noise": (0.5, 1.0, 2.0, 3.0),
}
METHODS = [*(f"power {power}" for power in range(1, 6)), "exact", "default method"]
HARD_CASES = {
    "means of sd 3": {"features": 300, "samples": 3000, "rate": 0.3, "noise": 1, "means": 3},
    "rates from 0.05 to 0.9": {"features": 300, "samples": 3000, "rate": (0.05, 0.9), "noise": 1},
    "a weak component": {
        "features": 100,
        "samples": 3000,
        "rate": 0.5,
        "noise": 0.5,
        "scales": (5, 2, 0.7),
    },
    "no gaps": {"features": 50, "samples": 5000, "rate": 1, "noise": 0.5, "scales": (3, 2, 1)},
    "no gaps, noise sd from 0.2 to 5": {
        "features": 50,
        "samples": 5000,
        "rate": 1,
        "noise": (0.2, 5),
        "scales": (3, 2, 1),
    },
}


def draw(rng, features, samples, rate, noise, scales=(1, 1, 1, 1), means=0):
    """The observed entries and the true subspace. A pair is a range to draw from by feature."""
    rate, noise = (rng.uniform(*np.broadcast_to(given, 2), features) for given in (rate, noise))
    B = rng.normal(size=(features, len(scales))) * scales
    F = rng.normal(size=(samples, len(scales)))
    i, j = np.nonzero(rng.random((samples, features), np.float32) < rate)
    values = np.einsum("ij,ij->i", F[i], B[j]) + rng.normal(
        rng.normal(0, means, features)[j], noise[j]
    )
    return ss.as_operator(sp.csr_array((values, (i, j)), (samples, features))), np.linalg.qr(B)[0]


def mean_errors(design, settings, replicates, rng):
    errors = np.empty((replicates, len(settings)))
    for row in errors:
        A, truth = draw(rng, **design)
        for place, options in enumerate(settings):
            fitted = PCA(truth.shape[1], absent="missing", random_state=rng, **options).fit(A)
            row[place] = ss.d2(fitted.components_.T, truth)
    return errors.mean(axis=0)


def run_sweeps(path, replicates, rng):
    from matplotlib import pyplot

    print(f"Mean d2 to the true subspace, varying one of {BASE}.\n")
    print_header("varied", *METHODS)
    figure, axes = pyplot.subplots(2, 2, figsize=(9, 6), sharey=True, layout="constrained")
    for ax, (name, values) in zip(axes.flat, SWEEPS.items(), strict=True):
        curves = []
        for value in values:
            design = BASE | {name: value}
            sketches = math.ceil(math.log(design["features"]))
            solvers = [ss.RsRSVD(power, sketches, 14) for power in range(1, 6)]
            settings = [{"method": "hollow", "solver": solver} for solver in solvers]
            settings += [{"method": "hollow", "tol": 1e-4}, {}]
            curves.append(mean_errors(design, settings, replicates, rng))
            print_row(f"{name} {value}", *(f"{error:.2f}" for error in curves[-1]))
        lines = ax.plot(values, curves, ".-")
        lines[-2].set(color="black")
        lines[-1].set(color="black", linestyle=":")
        ax.set(xlabel=name, ylabel="d2")
    figure.legend(lines, METHODS, loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=80)


def print_hard_cases(replicates, rng):
    print("\nMean d2 to the true subspace.\n")
    print_header("case", "Algorithm 4", "default", "imputed diagonal")
    for case, design in HARD_CASES.items():
        settings = [{"method": "hollow"}, {}, {"diagonal": "imputed"}]
        print_row(
            case, *(f"{error:.3f}" for error in mean_errors(design, settings, replicates, rng))
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", default="pca_sweeps.png")
    parser.add_argument("--replicates", type=int, default=10)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # at the lowest rates some features are never observed
    print_hard_cases(4 * arguments.replicates, np.random.default_rng(1))
    print()
    run_sweeps(arguments.figure, arguments.replicates, np.random.default_rng(0))

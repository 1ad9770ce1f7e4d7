"""Error and coverage of Algorithm 3, and of the default completion on generated ratings."""

import warnings

import numpy as np
import scipy.sparse as sp

import streamsvd as ss
from bench.thesis.two_blocks import print_header, print_row
from streamsvd.inference import MatrixCompletion

POWERS = (2, 3, 4, 6, "exact")
PAIRS = 20_000
# Share observed, skew of the sampling, and the rank that is fitted; the true rank is 5.
RATINGS = [(0.05, 0, 5), (0.05, 1, 5), (0.015, 1, 5), (0.05, 1, 10)]


def one_shot(X, rank, solver, rng, **options):
    options = {"validation_fraction": 0} | options
    return MatrixCompletion(
        rank, method="one-shot", solver=solver, random_state=rng, **options
    ).fit(X)


def covered(model, rows, columns, truth, kind="mean"):
    lower, upper = model.predict_interval(rows, columns, kind=kind)
    return np.mean((lower <= truth) & (truth <= upper))


def rmse(model, rows, columns, truth):
    return np.sqrt(np.mean((model.predict(rows, columns) - truth) ** 2))


def symmetric_sample(T, rate, noise, rng):
    """Each entry of the upper triangle with probability `rate`, mirrored, as a sparse matrix."""
    rows, columns = np.nonzero(np.triu(rng.random(T.shape) < rate))
    values, off = T[rows, columns] + noise * rng.normal(size=len(rows)), rows != columns
    places = np.append(rows, columns[off]), np.append(columns, rows[off])
    return ss.as_operator(sp.csr_array((np.append(values, values[off]), places), T.shape))


def print_symmetric(rng, matrices=6):
    print("\nCoverage of 95% intervals for the true entry: symmetric, rank 3, noise sd 1.\n")
    titles = (f"power {power}" for power in POWERS[:-1])
    print_header("n", "observed", *titles, "exact", "on the diagonal", "RMSE")
    for n, rate in [(1000, 0.3), (2000, 0.1), (2000, 0.03)]:
        runs = []
        for _ in range(matrices):
            X = rng.normal(size=(n, 3))
            T = X * [1, 1, -1] @ X.T
            A, (i, j) = symmetric_sample(T, rate, 1, rng), rng.integers(n, size=(2, PAIRS))
            solvers = [None if power == "exact" else ss.RsRSVD(power, 8, 13) for power in POWERS]
            models = [one_shot(A, 3, solver, rng) for solver in solvers]
            diagonal = covered(models[-1], np.arange(n), np.arange(n), np.diag(T))
            shares = [covered(model, i, j, T[i, j]) for model in models]
            runs.append([*shares, diagonal, rmse(models[-1], i, j, T[i, j])])
        print_row(n, rate, *(f"{figure:.3f}" for figure in np.mean(runs, axis=0)))


def print_rectangular(rng, matrices=6):
    print("\nThe same for rectangular matrices.\n")
    print_header("shape", "observed", "coverage")
    for n, m, rate in [(2000, 1000, 0.3), (3000, 1000, 0.1)]:
        shares = []
        for _ in range(matrices):
            T = rng.normal(size=(n, 3)) @ rng.normal(size=(3, m))
            X = np.where(rng.random(T.shape) < rate, T + rng.normal(size=T.shape), np.nan)
            i, j = rng.integers(n, size=PAIRS), rng.integers(m, size=PAIRS)
            shares.append(covered(one_shot(X, 3, None, rng), i, j, T[i, j]))
        print_row(f"{n} x {m}", rate, f"{np.mean(shares):.3f}")


def ratings_run(rate, skew, rank, rng, n=3000, m=1500):
    T = 3.5 + rng.normal(0, 0.4, (n, 1)) + rng.normal(0, 0.4, m)
    T += rng.normal(0, 0.7 / 5**0.5, (n, 5)) @ rng.normal(size=(5, m))
    weights = np.outer(rng.lognormal(0, skew, n), rng.lognormal(0, skew, m))
    i, j = np.nonzero(rng.random(T.shape) < rate * weights / weights.mean())
    values, held = rng.normal(T[i, j], 0.5), rng.random(len(i)) < 0.1
    A = sp.csr_array((values[~held], (i[~held], j[~held])), T.shape)
    test = i[held], j[held], T[i[held], j[held]]
    published = one_shot(A, rank + 2, None, rng)
    default = MatrixCompletion(rank, random_state=rng).fit(A)
    automatic = MatrixCompletion(random_state=rng).fit(A)
    return [
        np.sqrt(np.mean((test[2] - values[~held].mean()) ** 2)),
        rmse(published, *test),
        covered(published, *test),
        rmse(default, *test),
        covered(default, *test),
        covered(default, *test[:2], values[held], "rating"),
        automatic.rank_,
        rmse(automatic, *test),
    ]


def print_ratings(rng, matrices=5):
    print("\nGenerated ratings: RMSE against the true entries, and coverage of 95% intervals.\n")
    titles = "mean", "Algorithm 3", "covers", "default", "covers", "covers new ratings"
    print_header("sampling", "rank", *titles, "auto rank", "its RMSE")
    for rate, skew, rank in RATINGS:
        figures = np.mean([ratings_run(rate, skew, rank, rng) for _ in range(matrices)], axis=0)
        sampling = f"{'skewed' if skew else 'uniform'} {rate:.1%}"
        print_row(sampling, rank, *(f"{figure:.3g}" for figure in figures))


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # low powers and skewed sampling are meant to fail
    for table in (print_symmetric, print_rectangular, print_ratings):
        table(np.random.default_rng(0))

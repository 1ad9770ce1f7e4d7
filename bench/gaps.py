"""``python -m bench.gaps``: PCA with gaps, beside plain EM and `IterativeImputer`.

Cells are hidden on top of a table's own gaps: at random, in a block, or in a block where another
feature is high. The defaults were chosen on the tables that are not set aside.
"""

import warnings

import numpy as np
import pandas as pd
from sklearn import datasets

from bench.harness import PUBLIC_DATA
from bench.thesis.two_blocks import print_header, print_row
from streamsvd.inference import PCA

# Name: (file, numeric columns that are no features).
TABLES = {
    "un98": ("un98/un98.csv", []),
    "gapminder": ("gapminder/gapminder.csv.gz", []),
    "bfi": ("bfi/bfi.csv", ["rownames", "gender", "education", "age"]),
}


def public_table(name, folder=PUBLIC_DATA):
    file, others = TABLES[name]
    frame = pd.read_csv(folder / file).select_dtypes("number").drop(columns=others)
    return frame.dropna(how="all").to_numpy(float)


def plain_em(X, tol=1e-6, most_steps=3000):
    """The textbook EM estimate of a normal mean and covariance, with no penalty."""
    means, spreads = np.nanmean(X, axis=0), np.nanstd(X, axis=0)
    Z, (n, d) = (X - means) / spreads, X.shape
    patterns, which = np.unique(np.isnan(X), axis=0, return_inverse=True)
    members = [np.flatnonzero(which == at) for at in range(len(patterns))]
    mean, S = np.zeros(d), np.eye(d)
    for _ in range(most_steps):
        filled, doubt, before = Z.copy(), np.zeros((d, d)), S
        for gap, rows in zip(patterns, members, strict=True):
            slopes = np.linalg.solve(S[~gap][:, ~gap], S[~gap][:, gap])
            filled[np.ix_(rows, gap)] = mean[gap] + (Z[rows][:, ~gap] - mean[~gap]) @ slopes
            doubt[np.ix_(gap, gap)] += len(rows) * (S[gap][:, gap] - S[gap][:, ~gap] @ slopes)
        mean, S = filled.mean(axis=0), np.cov(filled.T, bias=True) + doubt / n
        if np.abs(S - before).max() < tol:
            break
    return means + mean * spreads, S * np.outer(spreads, spreads) * n / (n - 1)


def iterative_imputer(X):
    """scikit-learn's, with its defaults, on standardised columns."""
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401
    from sklearn.impute import IterativeImputer

    means, spreads = np.nanmean(X, axis=0), np.nanstd(X, axis=0)
    with warnings.catch_warnings(action="ignore"):  # it seldom settles in its ten rounds
        return IterativeImputer().fit_transform((X - means) / spreads) * spreads + means


def hidden_error(filled, truth, gappy):
    """The root mean square error, in standard deviations, over the cells that were hidden."""
    errors = ((filled - truth) / np.nanstd(truth, axis=0))[np.isnan(gappy)]
    return float(np.sqrt(np.nanmean(errors**2)))


def cosines(components, others):
    return np.abs(np.einsum("kj,kj->k", components, others))


def simulated(rows, columns, rank, noise):
    rng = np.random.default_rng(1)
    loadings = rng.normal(size=(rank, columns)) / np.arange(1, rank + 1)[:, None]
    return rng.normal(rng.normal(size=(rows, rank)) @ loadings, noise)


def hidden(X, how, rng):
    n, d = X.shape
    if how == "random":
        return np.where(rng.random(X.shape) < 0.2, np.nan, X)
    fullest = np.argmin(np.isnan(X).sum(axis=0) + rng.random(d))
    columns = rng.permutation(np.delete(np.arange(d), fullest))[: d // 3]
    order = np.lexsort([rng.random(n), X[:, fullest]]) if how == "selected" else rng.permutation(n)
    gappy = X.copy()
    gappy[np.ix_(order[n // 2 if how == "selected" or n < 500 else n // 10 :], columns)] = np.nan
    return gappy


CASES = {
    "un98": lambda: public_table("un98"),
    "breast cancer": lambda: datasets.load_breast_cancer().data,
    "gapminder (set aside)": lambda: public_table("gapminder"),
    "bfi (set aside)": lambda: public_table("bfi"),
    "wine (set aside)": lambda: datasets.load_wine().data,
    "simulated 2,000 x 30 (set aside)": lambda: simulated(2000, 30, 6, 0.4),
    "simulated 3,000 x 120 (set aside)": lambda: simulated(3000, 120, 10, 0.4),
}


def agreement_with_em(X):
    """The least cosine, and the largest difference in shares, of three standardised components."""
    covariance = plain_em(X, tol=1e-5)[1]
    spreads = np.sqrt(np.diag(covariance))
    values, vectors = np.linalg.eigh(covariance / np.outer(spreads, spreads))
    fitted = PCA(3, standardize=True).fit(X)
    shares = fitted.explained_variance_ratio_ - values[:-4:-1] / len(values)
    return cosines(fitted.components_, vectors.T[:-4:-1]).min(), np.abs(shares).max()


def main():
    ways = "random", "block", "selected"
    print_header("data", "least cosine", "shares differ by", *ways)
    for name, load in CASES.items():
        X, rng, cells = load(), np.random.default_rng(1), []
        for how in ways:
            errors = []
            for _ in range(30 if len(X) < 250 else 3 if X.shape[1] < 100 else 1):
                gappy = hidden(X, how, rng)
                both = PCA(2).fit(gappy).impute(gappy), iterative_imputer(gappy)
                errors.append([hidden_error(filled, X, gappy) for filled in both])
            cells.append("{:.2f} / {:.2f}".format(*np.mean(errors, axis=0)))
        cosine, shares = agreement_with_em(X if np.isnan(X).any() else hidden(X, "block", rng))
        print_row(name, f"{cosine:.4f}", f"{shares:.3f}", *cells)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # hiding cells leaves some rows empty
    main()

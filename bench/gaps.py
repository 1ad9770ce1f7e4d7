"""Tables with gaps, and the references that PCA is held to on them."""

import warnings

import numpy as np
import pandas as pd

from bench.harness import PUBLIC_DATA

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

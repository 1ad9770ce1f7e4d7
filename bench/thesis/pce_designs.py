"""The simulation of section 3.4, with true effects drawn from the potential outcomes."""

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr, ndtri

from streamsvd.causal import ClaytonCopula, FGMCopula, FrankCopula

STRATA = [(0, 0), (0, 0.5), (0, 1), (0.5, 0.5), (0.5, 1), (1, 1)]
ROLES = {"outcome": "y", "treatment": "z", "intermediate": "m", "covariates": ["x1", "x2", "x3"]}


def intermediate(design, x, z, noise):
    if design[1] == "1":
        return x.sum(axis=0) + z + noise
    return x[0] ** 2 + 2 * x[0] * z + np.sqrt(1 + 0.25 * x[1] ** 2 * z) * noise


def mean_outcome(design, x, z, m):
    return x.sum(axis=0) + z + m if design[2] == "1" else x[0] ** 2 + x[1] + m**2


def draw(design, n, rng):
    """`design` is like "121": the thesis's TP1, PS2 and OM1."""
    x = rng.normal(size=(3, n))
    z = (rng.random(n) < expit(x.sum(axis=0) if design[0] == "1" else x[0] ** 2 + x[1])).astype(int)
    m = intermediate(design, x, z, rng.normal(size=n))
    y = mean_outcome(design, x, z, m) + rng.normal(size=n)
    return pd.DataFrame({"x1": x[0], "x2": x[1], "x3": x[2], "z": z, "m": m, "y": y})


def normal_scores(copula, n, rng):
    """Pairs with normal margins, by inverting the copula's conditional distribution."""
    (u, w), theta = rng.random((2, n)), copula.parameter
    if isinstance(copula, ClaytonCopula):
        v = (u**-theta * (w ** (-theta / (1 + theta)) - 1) + 1) ** (-1 / theta)
    elif isinstance(copula, FrankCopula):
        v = -np.log1p(w * np.expm1(-theta) / (w + (1 - w) * np.exp(-theta * u))) / theta
    elif isinstance(copula, FGMCopula):
        a = theta * (1 - 2 * u)
        v = 2 * w / (1 + a + np.sqrt((1 + a) ** 2 - 4 * a * w))
    else:
        v = ndtr(theta * ndtri(u) + np.sqrt(1 - theta**2) * ndtri(w))
    return ndtri(u), ndtri(v)


def true_effects(design, copula, bandwidth=0.25, n=2_000_000):
    """The localized effect in each of STRATA, to about 0.002."""
    rng = np.random.default_rng(0)
    x, scores = rng.normal(size=(3, n)), normal_scores(copula, n, rng)
    m1, m0 = (intermediate(design, x, z, noise) for z, noise in zip((1, 0), scores, strict=True))
    effects = mean_outcome(design, x, 1, m1) - mean_outcome(design, x, 0, m0)
    distances = ((m1 - a1) ** 2 + (m0 - a0) ** 2 for a1, a0 in STRATA)
    return np.array([np.average(effects, weights=np.exp(-d / 2 / bandwidth**2)) for d in distances])

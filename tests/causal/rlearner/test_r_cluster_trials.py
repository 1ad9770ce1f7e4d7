"""Whole clusters are treated at random, and some covariates describe the clusters."""

import numpy as np
import pandas as pd
import pytest

from streamsvd.causal import RLearner

ROLES = {"outcome": "y", "treatment": "t", "cluster": "site"}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def trial(n_sites, seed, n=2000):
    rng = np.random.default_rng(seed)
    site, (x, errors) = rng.integers(n_sites, size=n), rng.normal(size=(2, n))
    a, b, c, shock = rng.normal(size=(4, n_sites))[:, site]
    t = rng.permutation(n_sites)[site] % 2
    y = t + np.sin(2 * x) + a + 0.3 * shock + errors
    return pd.DataFrame({"site": site, "x": x, "a": a, "b": b, "c": c, "t": t, "y": y})


@pytest.mark.parametrize("n_sites", [12, 40])
@pytest.mark.parametrize("confounders", ["xabc", "abc"])
def test_the_error_is_near_that_of_least_squares(n_sites, confounders):
    ours, plain = [], []
    for seed in range(8):
        rows = trial(n_sites, seed)
        model = RLearner(0, random_state=0).fit(rows, confounders=list(confounders), **ROLES)
        ours.append(model.effect(t=1).estimate[0] - 1)
        design = rows[["t", *confounders]].assign(constant=1.0)
        plain.append(np.linalg.lstsq(design, rows.y)[0][0] - 1)
    assert np.linalg.norm(ours) < 2 * np.linalg.norm(plain)

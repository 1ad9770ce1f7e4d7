"""Workers and firms as fixed effects, with the whole process under 1 GB."""

import time

import numpy as np
import pandas as pd

import streamsvd as ss
from bench.harness import DATA
from streamsvd.causal import RLearner

TITLE = "R-learner with fixed effects of workers and firms: Parquet rows in random order"
YEARS, TOWN_FIRMS, EFFECT = 4, 50, 0.5
#: The workers, who are five times the firms, and whether they move only within reach of a town.
CASES = {
    "100,000 x 20,000, weakly linked": (100_000, True),
    "1,000,000 x 200,000, weakly linked": (1_000_000, True),
    "1,000,000 x 200,000, well linked": (1_000_000, False),
}


def draw(n_workers, is_local, rng):
    """A fifth of workers move each year. Towns lie along a line, and 5% of local moves leave."""
    n_firms, shape = n_workers // 5, (n_workers, YEARS)
    home = rng.integers(n_firms // TOWN_FIRMS, size=(n_workers, 1))
    town = np.abs(home - (rng.random(shape) < 0.05))
    offers = town * TOWN_FIRMS + (TOWN_FIRMS * rng.random(shape) ** 2).astype(int)
    offers = offers if is_local else rng.integers(n_firms, size=shape)
    moved = np.maximum.accumulate(np.arange(YEARS) * (rng.random(shape) < 0.2), axis=1)
    firm, worker = np.take_along_axis(offers, moved, 1).ravel(), np.arange(n_workers).repeat(YEARS)
    level = rng.normal(size=n_workers)[worker] + rng.normal(size=n_firms)[firm] + np.sin(firm / 5e3)
    x, z, e, noise = rng.normal(size=(4, len(firm)))
    t = 0.5 * (level + x + z) + e
    y = EFFECT * t + 2 * level + x + z + noise
    rows = pd.DataFrame({"x": x, "z": z, "t": t, "y": y}, dtype=np.float32)
    return rows.assign(worker=worker, firm=firm).sample(frac=1, random_state=0)


def path_of(case):
    return DATA / "two-way-{}-{}.parquet".format(*CASES[case])


def prepare():
    for case, design in CASES.items():
        if not path_of(case).exists():
            rows = draw(*design, np.random.default_rng(0))
            rows.to_parquet(path_of(case), index=False, row_group_size=500_000)


def fit(case):
    effects = ["worker", "firm"]
    roles = {"outcome": "y", "treatment": "t", "confounders": ["x", "z", *effects]}
    return RLearner(0.0).fit(str(path_of(case)), categorical=effects, **roles)


def ours(cases=tuple(CASES)):
    rows = []
    with ss.config(memory_limit="1GB", progress=False):
        fit(next(iter(CASES)))  # loads the kernels
        for case in cases:
            start = time.perf_counter()
            effect = fit(case).effect(t=1.0).iloc[0]
            facts = {"se": effect.se, "error": effect.estimate - EFFECT}
            rows.append({"case": case, "seconds": time.perf_counter() - start} | facts)
    return rows


CONTENDERS = {"streamsvd": ours}

"""Designs for Loc.PCE, with true effects from the potential outcomes.

A design's function of the covariates gives the propensity, the intermediate as a function of the
arm and a normal score, and the mean outcome as a function of the arm and the intermediate.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

from bench.causal_suite.doses import coin, index
from bench.thesis.pce_designs import normal_scores
from streamsvd.causal import GaussianCopula, LocalPCE

STRATUM_DESIGNS = {}
COPULA = GaussianCopula(0.5)
COVARIATES = ["x1", "x2", "x3", "x4"]


@dataclass(frozen=True)
class StratumDesign:
    model: Callable
    values: tuple
    bandwidth: float
    set_aside: bool
    additive: bool

    @property
    def strata(self):
        low, middle, high = self.values
        return [(low, low), (middle, middle), (high, middle), (middle, low)]

    def draw(self, n, rng):
        x = rng.normal(size=(len(COVARIATES), n))
        propensity, intermediate, outcome = self.model(x)
        z = coin(propensity, rng) * 1
        m = intermediate(z, rng.normal(size=n))
        y = outcome(z, m) + rng.normal(size=n)
        return pd.DataFrame(dict(zip(COVARIATES, x, strict=True)) | {"z": z, "m": m, "y": y})

    @cached_property
    def truth(self):
        """From two million units, to about 0.003."""
        rng, n = np.random.default_rng(0), 2_000_000
        _, intermediate, outcome = self.model(rng.normal(size=(len(COVARIATES), n)))
        m1, m0 = map(intermediate, (1, 0), normal_scores(COPULA, n, rng))
        gains = outcome(1, m1) - outcome(0, m0)
        distances = (np.hypot(m1 - a1, m0 - a0) / self.bandwidth for a1, a0 in self.strata)
        return np.array([np.average(gains, weights=np.exp(-(d**2) / 2)) for d in distances])

    def fit(self, rows, copula=COPULA, **options):
        roles = {"outcome": "y", "treatment": "z", "intermediate": "m", "covariates": COVARIATES}
        return LocalPCE(copula, self.bandwidth, **options).fit(rows, strata=self.strata, **roles)

    def estimate(self, rows, **options):
        return self.fit(rows, **options).effects_


def design(values=(-0.5, 0.5, 1.5), bandwidth=0.35, *, set_aside=False, additive=False):
    def register(model):
        found = StratumDesign(model, values, bandwidth, set_aside, additive)
        STRATUM_DESIGNS[model.__name__] = found
        return model

    return register


def plain_outcome(x):
    """The effect varies with the covariates, so a wrong law of the intermediate shows."""
    return lambda z, m: z * (1 + index(x)) + 0.5 * m + x[0]


@design(additive=True)
def pce_linear(x):
    return expit(0.7 * index(x)), lambda z, e: index(x) + 0.5 * z + e, plain_outcome(x)


@design()
def pce_squares(x):
    return (
        expit(0.6 * x[0] ** 2 + 0.4 * x[1] - 0.6),
        lambda z, e: index(x) + 0.5 * z + e,
        lambda z, m: z + 0.5 * m + x[0] ** 2 + x[1],
    )


@design((0.6, 1.2, 2.5), 0.4)
def pce_lognormal(x):
    s = index(x)
    return expit(0.7 * s), lambda z, e: np.exp(0.5 * s + 0.3 * z + 0.6 * e), plain_outcome(x)


@design()
def pce_spread(x):
    s = index(x)
    return expit(0.7 * s), lambda z, e: s + 0.5 * z + np.exp(0.4 * s) * e, plain_outcome(x)


@design()
def pce_curved_mean(x):
    mean = 0.5 * x[0] ** 2 + 0.6 * x[1] * x[2] - 0.3
    return (
        expit(0.5 * x[0] + 0.5 * x[1]),
        lambda z, e: mean + z * (0.5 + 0.5 * x[3]) + e,
        lambda z, m: z * (1 + mean) + 0.25 * m**2 + x[1],
    )


@design()
def pce_threshold(x):
    frail = 1.0 * ((x[0] > 0) & (x[1] > 0))
    return (
        0.3 + 0.45 * frail,
        lambda z, e: 0.6 * x[2] + frail + 0.5 * z + e,
        lambda z, m: z * (1 + 0.5 * x[2]) + 0.5 * m + 2 * frail,
    )


@design((0.3, 0.55, 0.8), 0.06, set_aside=True)
def pce_share(x):
    s = index(x)
    return (
        expit(0.6 * s),
        lambda z, e: ndtr(0.6 * s + 0.3 * z + 0.7 * e),
        lambda z, m: z * (1 + s) + 3 * m**2 + x[0],
    )


@design(set_aside=True)
def pce_skewed_noise(x):
    s = index(x)
    return expit(0.6 * s), lambda z, e: s + 0.5 * z + 2 * np.expm1(0.45 * e), plain_outcome(x)


@design((2.0, 4.0, 7.0), 0.9, set_aside=True)
def pce_costs(x):
    s = index(x)
    return (
        expit(0.8 * np.abs(x[0]) + 0.4 * x[1] - 0.7),
        lambda z, e: np.exp(1.2 + 0.4 * s + 0.2 * z + 0.5 * np.exp(0.25 * x[1]) * e),
        lambda z, m: z * (1 + 0.5 * s) + np.log(m) + 1.5 * np.abs(x[0]),
    )

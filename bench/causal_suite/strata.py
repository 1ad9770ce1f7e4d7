"""Designs for Loc.PCE, with true effects from the potential outcomes.

A design's function of the covariates gives the propensity, the intermediate as a function of the
arm and a normal score, and the mean outcome as a function of the arm and the intermediate.
The covariates are normal and the outcome has normal noise, unless a design gives `columns`, which
turns the normal scores into its covariates, or `noise`, which draws an outcome with a given mean.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

from bench.causal_suite.doses import coin, heaped, index
from bench.thesis.pce_designs import normal_scores
from streamsvd.causal import GaussianCopula, LocalPCE

STRATUM_DESIGNS = {}
COPULA = GaussianCopula(0.5)
COVARIATES = ["x1", "x2", "x3", "x4"]


def normal_noise(mean, rng):
    return mean + rng.normal(size=len(mean))


@dataclass(frozen=True)
class StratumDesign:
    model: Callable
    values: tuple
    bandwidth: float
    set_aside: bool
    additive: bool
    columns: Callable = np.asarray
    noise: Callable = normal_noise

    @property
    def strata(self):
        low, middle, high = self.values
        return [(low, low), (middle, middle), (high, middle), (middle, low)]

    def draw(self, n, rng):
        x = self.columns(rng.normal(size=(len(COVARIATES), n)))
        propensity, intermediate, outcome = self.model(x)
        z = coin(propensity, rng) * 1
        m = intermediate(z, rng.normal(size=n))
        y = self.noise(outcome(z, m), rng) * 1.0
        return pd.DataFrame(dict(zip(COVARIATES, x, strict=True)) | {"z": z, "m": m, "y": y})

    @cached_property
    def truth(self):
        """From two million units, to about 0.005 or better."""
        rng, n = np.random.default_rng(0), 2_000_000
        _, intermediate, outcome = self.model(self.columns(rng.normal(size=(len(COVARIATES), n))))
        m1, m0 = map(intermediate, (1, 0), normal_scores(COPULA, n, rng))
        gains = outcome(1, m1) - outcome(0, m0)
        distances = (np.hypot(m1 - a1, m0 - a0) / self.bandwidth for a1, a0 in self.strata)
        return np.array([np.average(gains, weights=np.exp(-(d**2) / 2)) for d in distances])

    def fit(self, rows, copula=COPULA, **options):
        roles = {"outcome": "y", "treatment": "z", "intermediate": "m", "covariates": COVARIATES}
        return LocalPCE(copula, self.bandwidth, **options).fit(rows, strata=self.strata, **roles)

    def estimate(self, rows, **options):
        return self.fit(rows, **options).effects_


def design(values=(-0.5, 0.5, 1.5), bandwidth=0.35, *, set_aside=False, additive=False, **laws):
    def register(model):
        found = StratumDesign(model, values, bandwidth, set_aside, additive, **laws)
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


def patients(x):
    """Age, sex, the stage of the disease, and a skewed marker before treatment."""
    stage = 1 + np.digitize(0.4 * x[0] + x[2], [-0.5, 0.5, 1.3])
    marker = np.round(np.exp(0.9 + 0.12 * stage + 0.35 * x[3]), 1)
    return np.array([np.round(np.clip(62 + 11 * x[0], 25, 90)), x[1] > 0, stage, marker])


@design((2.0, 3.0, 4.2), 0.5, set_aside=True, columns=patients, noise=coin)
def pce_biomarker(x):
    """A drug lowers a marker by a share, and the outcome is whether the patient relapses."""
    age, man, stage, before = x
    odds = 0.45 * stage + 0.03 * np.maximum(age - 60, 0) + 0.2 * man - 2.8
    return (
        expit(0.4 * (stage - 2) + 0.6 * np.log(before / 3) - ((age - 58) / 25) ** 2),
        lambda z, e: before**0.7 * np.exp(0.3 + 0.04 * stage - z * (0.3 - 0.1 * man) + 0.3 * e),
        lambda z, m: expit(odds + 0.9 * np.log(m) - z * (0.1 + 0.15 * stage)),
    )


def workers(x):
    """Age, years of school, children, and past earnings in thousands, which are often zero."""
    school = np.array([9, 12, 14, 16])[np.digitize(x[1], [-0.9, 0.4, 0.9])]
    children = np.digitize(0.4 * x[0] + x[2], [-0.2, 0.5, 1.2, 2])
    earned = heaped(np.maximum(22 * np.exp(0.15 * x[1] + 0.45 * x[3]) - 14, 0), 0.5)
    return np.array([np.round(18 + 42 * ndtr(x[0]) ** 1.5), school, children, earned])


def gamma_noise(mean, rng):
    return rng.gamma(5, mean / 5)


@design((20.0, 29.0, 38.0), 3.5, set_aside=True, columns=workers, noise=gamma_noise)
def pce_hours(x):
    """Training raises weekly hours of work and the wage. Earnings are their noisy product."""
    age, school, children, earned = x
    drive = 0.18 * np.log1p(earned) - 0.12 * children - ((age - 40) / 35) ** 2
    wage = np.exp(2.6 + 0.06 * (school - 12) + 0.012 * np.minimum(age - 35, 10)) + 0.15 * earned
    return (
        expit(0.6 - 0.35 * np.log1p(earned) - 0.02 * (age - 35) + 0.15 * children),
        lambda z, e: 60 * expit(drive + z * (0.15 + 0.15 * (earned == 0)) + 0.6 * e - 0.2),
        lambda z, m: 0.05 * m * wage * (1 + z * (0.12 - 0.015 * (school - 12))),
    )


def customers(x):
    """Months as a customer, past orders, whether they are a member, and a rating of the shop."""
    months = np.ceil(np.exp(2.7 + 0.8 * x[0]))
    orders = np.floor(np.exp(0.8 + 0.35 * x[0] + 0.7 * x[1]))
    rating = 1 + np.digitize(x[3], [-1.7, -1.2, -0.5, 0.4])
    return np.array([months, orders, 0.5 * x[1] + x[2] > 0.7, rating])


def count_noise(mean, rng):
    return rng.negative_binomial(4, 4 / (4 + mean))


@design((10.0, 18.0, 28.0), 4.0, set_aside=True, columns=customers, noise=count_noise)
def pce_engagement(x):
    """An app raises the minutes spent browsing, and the outcome is a count of orders."""
    months, orders, member, rating = x
    habit = np.log1p(orders) - 1.1
    usual = 2.6 + 0.3 * habit + 0.08 * (rating - 4)
    rate = np.exp(0.5 + 0.55 * habit + 0.25 * member + 0.4 * np.exp(-months / 12))
    return (
        expit(0.6 * habit + 0.7 * member - 0.4 * np.log(months / 15) - 0.4),
        lambda z, e: np.exp(usual + z * (0.2 + 0.15 * member)) * np.logaddexp(0, 0.6 + e),
        lambda z, m: rate * (0.5 + m / (m + 15)) * (1 + 0.05 * z * rating),
    )

"""Designs for the R-learner: the thesis's section 4.4, and harder ones of our own."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit


@dataclass(frozen=True)
class Design:
    """`draw(n, rng)` gives covariates, the dose t, and y without the `response` to the dose."""

    covariates: Callable
    response: Callable
    reference: float
    roles: dict
    points: pd.DataFrame

    def draw(self, n, rng):
        rows = pd.DataFrame(self.covariates(n, rng))
        return rows.assign(y=rows.y + self.response(rows))

    def effects(self, rows):
        return (self.response(rows) - self.response(rows.assign(t=self.reference))).to_numpy()

    @property
    def truth(self):
        return self.effects(self.points)

    def fit(self, model, rows):
        return model.fit(rows, outcome="y", treatment="t", **self.roles)


def beta_mean(x1, x2):
    return expit(0.8 + 0.2 * x1 - 0.8 * x2)


def _thesis(confounded):
    def covariates(n, rng):
        x1, x2 = rng.integers(2, size=n), rng.random(n)
        t = rng.beta(beta_mean(x1, x2), 1 - beta_mean(x1, x2)) if confounded else rng.random(n)
        y = x1 * x2 + np.sin(2 * x2) + x2**2 + rng.normal(0, 0.3, n)
        return {"x1": x1, "x2": x2, "t": t, "y": y}

    def response(rows):
        def bump(centre):
            distance = np.hypot(rows.x2 - centre, rows.t - centre)
            return 1 + np.cos(2 * np.pi * np.minimum(distance, 0.5))

        return bump(0.5) + (1 - rows.x1) * bump(0.8) / 2

    points = {
        "x1": [0, 0, 0, 1, 1, 1],
        "x2": [0.25, 0.5, 0.75, 0.25, 0.25, 0.5],
        "t": [0.25, 0.5, 0.75, 0.25, 0.75, 0.25],
    }
    roles = {"modifiers": ["x1", "x2"], "categorical": "x1"}
    return Design(covariates, response, 0.0, roles, pd.DataFrame(points))


def _fields(n, rng):
    """Fertiliser in kg/ha: skewed, and more on good soil. Noise is heavy and grows with it."""
    rain, soil, region = rng.normal(600, 120, n), rng.lognormal(1, 0.6, n), rng.integers(3, size=n)
    t = rng.gamma(4, (60 + 25 * np.log1p(soil) + 0.04 * rain + 8 * region) / 4)
    y = 2 + 1.5 * np.log(soil) + np.sin(rain / 150) + 0.4 * region
    y += (0.2 + t / 300) * rng.standard_t(5, n)
    names = np.array(["north", "east", "south"])[region]
    return {"rain": rain, "soil": soil, "region": names, "t": t, "y": y}


def _shoppers(n, rng):
    """Whole-percent discounts, none for four in ten, steered by an interaction of confounders."""
    tenure, spend, online = rng.gamma(2, 18, n), rng.lognormal(4, 0.8, n), rng.integers(2, size=n)
    steer = np.tanh(np.log(spend) - 4) * (2 * online - 1)
    mean = expit(0.7 * steer + 0.005 * tenure - 0.4)
    t = (rng.random(n) < expit(0.4 + steer)) * np.ceil(40 * rng.beta(3 * mean, 3 - 3 * mean))
    y = 0.6 * spend + 12 * steer + 0.1 * tenure + np.sqrt(spend) * rng.normal(size=n)
    return {"tenure": tenure, "spend": spend, "online": online, "t": t, "y": y}


def _five_uniform(interacting):
    def covariates(n, rng):
        x = rng.random((5, n))
        shared = np.sin(6 * x[1] * x[2]) if interacting else np.sin(2 * x[1]) - x[2]
        mean = expit(shared + x[3] - 0.8)
        t, y = rng.beta(2 * mean, 2 - 2 * mean), shared + x[3] ** 2 + rng.normal(0, 0.3, n)
        return {f"x{j + 1}": x[j] for j in range(5)} | {"t": t, "y": y}

    roles = {"modifiers": ["x1"], "confounders": ["x2", "x3", "x4", "x5"]}
    point = pd.DataFrame({"x1": [0.5], "t": [0.75]})
    return Design(covariates, lambda rows: rows.t * (1 + rows.x1) + rows.t**2, 0.0, roles, point)


UNIFORM, BETA = _thesis(False), _thesis(True)
ADDITIVE, INTERACTING = _five_uniform(False), _five_uniform(True)
FERTILISER = Design(
    _fields,
    lambda rows: 4 * expit((rows.rain - 550) / 100) * (1 - np.exp(-rows.t / 80)) - rows.t / 400,
    100.0,
    {"modifiers": ["rain"], "confounders": ["soil", "region"]},
    pd.DataFrame({"rain": [480, 480, 600, 600, 720, 720], "t": [50, 160, 60, 220, 50, 160]}),
)
DISCOUNT = Design(
    _shoppers,
    lambda rows: 3 * (rows.t > 0) + (1 + np.exp(-rows.tenure / 30)) * rows.t * (1 - rows.t / 50),
    0.0,
    {"modifiers": ["tenure"], "confounders": ["spend", "online"]},
    pd.DataFrame({"tenure": [12, 12, 30, 30, 60, 60], "t": [5, 25, 10, 35, 15, 30]}),
)

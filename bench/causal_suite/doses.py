"""Designs for the R-learner. No modifier is named, so the truth is the population's curve.

A design's function gives the covariates, the dose, and the outcome as a function of the dose.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import expit

from streamsvd.causal import RLearner

DOSE_DESIGNS = {}


@dataclass(frozen=True)
class DoseDesign:
    model: Callable
    reference: float
    doses: tuple
    set_aside: bool
    additive: bool

    def draw(self, n, rng):
        x, t, outcome = self.model(n, rng)
        columns = x if isinstance(x, dict) else {f"x{j + 1}": row for j, row in enumerate(x)}
        return pd.DataFrame(columns | {"t": t * 1.0, "y": outcome(t) * 1.0})

    @cached_property
    def truth(self):
        """From a million units' potential outcomes."""
        draws = (self.model(250_000, np.random.default_rng(seed))[2] for seed in range(4))
        gains = [[np.mean(y(t) - 1.0 * y(self.reference)) for t in self.doses] for y in draws]
        return np.mean(gains, axis=0)

    def fit(self, rows, **options):
        confounders = [name for name in rows if name not in ("t", "y")]
        model = RLearner(self.reference, **options)
        return model.fit(rows, outcome="y", treatment="t", confounders=confounders)

    def estimate(self, rows, **options):
        return self.fit(rows, **options).effect(grid=self.doses)


def design(reference=0.0, doses=(-1.0, 1.0), *, set_aside=False, additive=False):
    def register(model):
        DOSE_DESIGNS[model.__name__] = DoseDesign(model, reference, doses, set_aside, additive)
        return model

    return register


def index(x):
    return x.sum(axis=0) / np.sqrt(len(x))


def shared(x, g, rng):
    """`g` drives both the dose and the outcome, and the effect is half the dose."""
    noise = rng.normal(size=(2, len(g)))
    return x, g + noise[0], lambda t: 0.5 * t + g + noise[1]


def coin(chance, rng):
    return rng.random(len(chance)) < chance


def heaped(values, step):
    return step * np.round(values / step)


def labels(codes):
    return np.array(list("abcdefghijkl"))[codes]


def correlated(count, n, rng):
    return np.sqrt(0.6) * rng.normal(size=(count, n)) + np.sqrt(0.4) * rng.normal(size=n)


@design(additive=True)
def linear(n, rng):
    x = rng.normal(size=(10, n))
    return shared(x, index(x), rng)


@design(additive=True)
def additive_curves(n, rng):
    x, e = rng.normal(size=(5, n)), rng.normal(size=(2, n))
    g = np.sin(2 * x[0]) + 0.5 * np.abs(x[1])
    return x, g + 0.3 * x[2] + e[0], lambda t: t - 0.15 * t**2 + g + 0.3 * x[3] ** 2 + e[1]


@design(doses=(1.0,), additive=True)
def additive_binary(n, rng):
    x, e = rng.normal(size=(6, n)), rng.normal(size=n)
    return x, coin(expit(0.8 * index(x)), rng), lambda t: 0.5 * t + index(x) + x[0] ** 2 / 2 + e


@design()
def zero_or_year(n, rng):
    x = np.where(rng.random(n) < 0.7, 0.0, rng.integers(1950, 2021, n))
    e = rng.normal(size=(2, n))
    return {"x": x}, e[0], lambda t: t * (x == 0) + e[1]


@design(doses=(90.0, 110.0))
def none_or_full_dose(n, rng):
    x, e = rng.normal(size=(3, n)), rng.normal(size=n)
    t = coin(expit(x[0]), rng) * rng.uniform(80, 120, n)
    return x, t, lambda t: 0.01 * t + x[0] + e


@design(doses=(1.0,))
def rare_treatment(n, rng):
    x, e = rng.normal(size=(20, n)), rng.normal(size=n)
    s = index(x)
    return x, coin(expit(1.2 * s - 2), rng), lambda t: 0.5 * t + np.exp(0.8 * s) + e


@design(doses=(1.0,))
def rare_outcome(n, rng):
    x = rng.normal(size=(20, n))
    y = coin(expit(1.5 * index(x) - 2), rng)
    return x, coin(expit(1.2 * index(x) - 2), rng), lambda t: y


@design(doses=(1.0, 2.0))
def threshold(n, rng):
    x = rng.normal(size=(5, n))
    return shared(x, 2.0 * (x[0] > 0.5), rng)


@design(doses=(1.0, 2.0))
def quadrant(n, rng):
    x = rng.normal(size=(5, n))
    return shared(x, 2.0 * ((x[0] > 0) & (x[1] > 0)), rng)


@design(doses=(1.0, 2.0))
def any_flag(n, rng):
    x = 1.0 * (rng.random((15, n)) < 0.05)
    return shared(x, 2.0 * x.any(axis=0), rng)


@design(doses=(1.0, 2.0))
def oblique_step(n, rng):
    x = rng.normal(size=(10, n))
    return shared(x, 2.0 * (index(x) > 0), rng)


@design(doses=(-2.0, 2.0))
def sorted_on_gains(n, rng):
    x, e = rng.normal(size=(1, n)), rng.normal(size=(2, n))
    return x, x[0] + e[0], lambda t: x[0] + t * (0.5 + 0.5 * x[0]) + e[1]


@design(doses=(1.0,))
def binary_gains(n, rng):
    x, e = rng.normal(size=(5, n)), rng.normal(size=n)
    s = index(x)
    return x, coin(expit(s - 1), rng), lambda t: t * (1 + s) + x[0] + e


@design()
def products(n, rng):
    x = correlated(8, n, rng)
    return shared(x, 0.6 * x[0] * x[1] + np.tanh(x[2]) * x[3], rng)


@design(30.0, (20.0, 45.0))
def wages(n, rng):
    """Everything multiplies, income is top-coded, and noise grows with the level."""
    age, income = rng.integers(18, 66, n), np.minimum(rng.lognormal(3.5, 0.7, n), 100)
    region, e = rng.integers(6, size=n), rng.normal(size=(2, n))
    level = (income / 33) ** 0.5 * np.exp(0.01 * (age - 40) + 0.08 * (region - 2.5))
    x = {"age": age, "income": income, "region": np.array(list("abcdef"))[region]}
    t = 30 * level**0.6 * np.exp(0.3 * e[0])
    return x, t, lambda t: 4 * np.log(t) + 10 * level + 2 * level * e[1]


@design()
def unit_effects(n, rng):
    unit, x = rng.integers(100, size=n), rng.normal(size=n)
    columns = {"unit": np.arange(100).astype(str)[unit], "x": x}
    return shared(columns, rng.normal(size=100)[unit] + 0.5 * x, rng)


@design(5.0, (3.0, 8.0), set_aside=True, additive=True)
def additive_skewed(n, rng):
    x, e = rng.lognormal(0, 0.7, (4, n)), rng.standard_t(5, n)
    t = rng.gamma(4, 1, n) + np.log(x[0]) + 0.8 * x[1]
    return x, t, lambda t: 0.3 * t + np.sqrt(x[0]) + 0.5 * x[1] + e


@design(doses=(1.0,), set_aside=True)
def eligibility(n, rng):
    age, income, kids = rng.integers(18, 80, n), rng.lognormal(3, 0.8, n), rng.poisson(1.2, n)
    eligible, e = (age < 55) & (income < 30) & (kids > 0), rng.normal(size=n)
    x = {"age": age, "income": income, "kids": kids, "other": rng.normal(size=n)}
    t = coin(0.15 + 0.6 * eligible, rng)
    return x, t, lambda t: 0.5 * t - 1.5 * eligible + 0.02 * age + 0.5 * np.log(income) + e


@design()
def two_indices(n, rng):
    x = correlated(12, n, rng)
    return shared(x, np.tanh(index(x[:6])) + np.maximum(index(x[6:9] - x[9:]), 0), rng)


@design(doses=(1.0, 2.0))
def city_centre(n, rng):
    x = rng.uniform(-2, 2, (4, n))
    return shared(x, 1.5 * (np.hypot(x[0], x[1]) < 1.2) + 0.3 * x[2], rng)


@design(doses=(1.0, 2.0))
def worst_of_four(n, rng):
    x = rng.normal(size=(6, n))
    return shared(x, x[:4].max(axis=0), rng)


@design(2.0, (1.0, 4.0), set_aside=True)
def visits(n, rng):
    """A count, whose effect is larger among those who have more."""
    x, e = correlated(6, n, rng), rng.normal(size=n)
    need = index(x) / np.sqrt(3)
    t = rng.poisson(np.exp(0.8 + 0.4 * need))
    return x, t, lambda t: t * (0.3 + 0.15 * need) + np.exp(0.5 * need) + e


@design()
def uneven_spread(n, rng):
    """The dose varies most where its effect is largest."""
    x, e = rng.normal(size=(4, n)), rng.normal(size=(2, n))
    t = 0.5 * x[0] + np.exp(0.3 * x[1]) * e[0]
    return x, t, lambda t: t * (0.5 + 0.3 * x[1]) + x[0] + e[1]


@design()
def missing_codes(n, rng):
    x = rng.normal(size=(4, n))
    unknown = rng.random((4, n)) < 0.06
    x[unknown] = 0  # a value that is not recorded would be a hidden confounder
    g = np.where(unknown, 1.0, 0.5 * x).sum(axis=0) + (unknown[0] | (x[1] > 1)) * x[2] / 2
    return shared(np.where(unknown, -999.0, x), g, rng)


@design()
def bonus_slopes(n, rng):
    """Some covariates count only above a cut-off in another, or within a group."""
    x, member = rng.normal(size=(5, n)), 1.0 * (rng.random(n) < 0.3)
    g = 0.8 * (x[0] > 0.3) * x[1] + 0.6 * member * x[2] + 0.5 * (x[3] < -0.5) * (1 + x[4])
    return shared(np.vstack([x, member]), g, rng)


@design(doses=(1.0, 2.0))
def healthy_range(n, rng):
    """Three measurements are near their norms together."""
    x = rng.normal(size=(6, n))
    near = (x[0] - 0.3) ** 2 + 0.5 * x[1] ** 2 + 1.5 * (x[2] + 0.2) ** 2 < 2
    return shared(x, 1.2 * near + 0.4 * np.abs(x[3]), rng)


@design()
def three_scores(n, rng):
    x = correlated(10, n, rng)
    first, second, third = index(x[:4]), index(x[3:6] - x[6:9]), x[9] - x[0]
    return shared(x, expit(2 * first) + 0.7 * np.abs(second) + 0.5 * np.sin(1.5 * third), rng)


@design(8.0, (4.0, 15.0), set_aside=True)
def advertising(n, rng):
    """Sales are a product of size, season and sector, and returns to the dose diminish."""
    size, month = rng.lognormal(0, 0.6, n), rng.integers(1, 13, n)
    sector, e = rng.integers(4, size=n), rng.normal(size=(2, n))
    level = size**0.7 * (1 + 0.2 * np.sin(month / 2)) * np.array([0.7, 1, 1.1, 1.5])[sector]
    x = {"size": size, "month": month, "sector": np.array(list("abcd"))[sector]}
    t = 8 * level**0.5 * np.exp(0.4 * e[0])
    return x, t, lambda t: 2 * np.sqrt(t) + 6 * level + 1.5 * level * e[1]


@design(doses=(1.0,))
def catchment(n, rng):
    """Those who live within reach of a clinic are treated more often, and differ."""
    east, north, x = rng.gamma(4, 1, n), rng.normal(0, 2, n), rng.normal(size=(3, n))
    near, e = np.abs(east - 3.5) + 0.8 * np.abs(north - 0.5) < 2.2, rng.normal(size=n)
    t = coin(expit(2 * near + 0.4 * x[0] - 1.2), rng)
    return np.vstack([east, north, x]), t, lambda t: 0.5 * t + 1.2 * near + np.sin(x[0]) + e


@design(doses=(1.0, 2.0))
def pensioners(n, rng):
    """Wealth counts from the age of 65, and hours of work before it."""
    age, wealth, hours = rng.uniform(40, 85, n), rng.lognormal(0, 0.6, n), rng.normal(size=n)
    x = {"age": age, "wealth": wealth, "hours": hours, "other": rng.normal(size=n)}
    return shared(x, np.where(age > 65, 1.5 * np.log(wealth) + 0.5, 0.6 * hours), rng)


@design(doses=(1.0,))
def districts(n, rng):
    """Each of 25 districts has its own level. Only the coordinates are recorded."""
    x, e, chart = rng.uniform(size=(4, n)), rng.normal(size=n), np.random.default_rng(1)
    centres, levels = chart.uniform(size=(25, 2)), chart.normal(size=25)
    level = levels[((x[:2].T[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)]
    return x, coin(expit(level), rng), lambda t: 0.5 * t + 0.7 * level + x[2] + e


@design(doses=(1.0, 2.0))
def growing_zone(n, rng):
    """A crop thrives where warmth and rain are in balance, and neither is extreme."""
    x = correlated(5, n, rng)
    warmth, rain = 14 + 4 * x[0], 700 * np.exp(0.3 * x[1])
    thrives = (rain > 42 * warmth) & (rain < 250 + 50 * warmth) & (rain + 30 * warmth > 850)
    thrives &= rain + 60 * warmth < 2000
    columns = {"soil": x[2], "warmth": warmth, "slope": np.abs(x[3]), "rain": rain, "size": x[4]}
    return shared(columns, 1.3 * thrives + 0.4 * x[2], rng)


@design(doses=(1.0,), set_aside=True)
def referral(n, rng):
    """A chart of age and blood pressure, with slanted lines, says who is at risk."""
    age, x, e = rng.integers(30, 86, n), rng.normal(size=(4, n)), rng.normal(size=n)
    pressure = np.round(105 + 0.4 * age + 14 * x[0])
    at_risk = (pressure > 165 - 0.7 * age) & (pressure > 60 + 0.8 * age) & (pressure + age < 225)
    columns = {"age": age, "weight": x[1], "pressure": pressure, "pulse": x[2], "sleep": x[3]}
    t = coin(expit(2.2 * at_risk + 0.3 * x[1] - 1.3), rng)
    return columns, t, lambda t: 0.5 * t + 1.5 * at_risk + 0.02 * age + 0.5 * x[1] + e


@design(doses=(1.0,))
def binary_responders(n, rng):
    """A few covariates decide who gains, and those who gain are treated more often."""
    x, e = correlated(10, n, rng), rng.normal(size=n)
    gain = 1 + 4 * (x[0] > 0.3) * (x[1] > -0.5) + 2 * np.sin(2 * x[2]) - x[3] * x[4]
    t = coin(0.06 + 0.7 * expit(2.5 * (x[0] > 0.3) + 1.5 * np.sin(2 * x[2]) + x[5] - 2), rng)
    return x, t, lambda t: t * gain + x[0] + np.abs(x[5]) + e


@design()
def dose_responders(n, rng):
    """The dose is higher and varies more among those who respond to it."""
    x, e = correlated(8, n, rng), rng.normal(size=(2, n))
    responds = (x[0] > 0) & (x[1] < 0.8)
    gain = 0.3 + 1.5 * responds + 0.6 * np.cos(2 * x[2])
    t = 0.7 * responds + 0.4 * x[2] + 0.4 * x[3] - 0.2 + (0.8 + 0.4 * responds) * e[0]
    return x, t, lambda t: t * gain + x[3] + 0.5 * x[0] + e[1]


@design(doses=(1.0,), set_aside=True)
def targeted_offer(n, rng):
    """An offer works on lapsed customers of some channels, and they are sent it more often."""
    days, spent = rng.gamma(2, 40, n), rng.lognormal(4, 0.7, n)
    channel, visits, e = rng.integers(5, size=n), rng.poisson(3, n), rng.normal(size=n)
    gain = (days > 60) * np.array([0, 3, 8, 1, 5])[channel] + 0.02 * spent * (visits > 3)
    x = {"days": days, "spent": spent, "channel": np.array(list("abcde"))[channel]}
    t = coin(0.05 + 0.8 * expit(0.015 * days + (channel == 2) + 0.2 * visits - 3), rng)
    return x | {"visits": visits}, t, lambda t: t * gain + np.sqrt(spent) - 0.01 * days + 1.5 * e


@design(doses=(10.0, 20.0), set_aside=True)
def tutoring(n, rng):
    """Most pupils have no hours. An hour helps average pupils of small schools most."""
    x, e = correlated(6, n, rng), rng.normal(size=n)
    gain = 0.05 + 0.3 * np.exp(-(x[0] ** 2)) * (x[1] < 0.3) + 0.05 * np.abs(x[2])
    t = coin(0.1 + 0.6 * expit(-x[0] - x[1] - 0.5), rng) * rng.gamma(6, 2.5 * np.exp(0.1 * x[2]))
    return x, t, lambda t: t * gain + 2 * x[0] + 0.5 * x[3] + e


@design(doses=(1.0, 2.0))
def tangled(n, rng):
    """A rule, a wave in an index and a product, all at once."""
    x = rng.normal(size=(15, n))
    return shared(x, 2.0 * ((x[0] > 0) & (x[1] > 0)) + np.sin(index(x)) + x[2] * x[3], rng)


@design(1.0, (0.5, 3.0))
def diminishing_returns(n, rng):
    """Each unit has its own elasticity."""
    x, e = rng.normal(size=(3, n)), rng.normal(size=(2, n))
    return x, np.exp(0.4 * x[0] + 0.6 * e[0]), lambda t: (2 + x[0] + x[1]) * np.log(t) + x[0] + e[1]


@design(doses=(-2.0, 2.0))
def index_gains(n, rng):
    """As sorted_on_gains, along an index of ten covariates."""
    x, e = rng.normal(size=(10, n)), rng.normal(size=(2, n))
    s = index(x)
    return x, s + e[0], lambda t: s + t * (0.5 + 0.5 * s) + e[1]


@design(doses=(1.0,), set_aside=True)
def readmission(n, rng):
    """Frail patients get a follow-up call more often, and it lowers the odds of coming back."""
    age, ward = np.round(18 + 80 * rng.beta(4, 2, n)), rng.choice(4, n, p=[0.45, 0.3, 0.2, 0.05])
    illnesses, alone = rng.poisson(age / 30), coin(expit(age / 25 - 3.5), rng)
    nights, u = rng.geometric(1 / (3 + 0.6 * illnesses)), rng.random(n)
    creatinine = np.round(rng.lognormal(0.06 * illnesses - 0.1, 0.35), 1)
    frailty = 0.6 * np.sqrt(illnesses) + 0.4 * np.log(nights) + 0.04 * np.maximum(age - 70, 0)
    frailty += 0.7 * np.clip(creatinine - 1.2, 0, 2) + np.array([0, -0.5, 0.4, 0.8])[ward] - 1.6
    x = {"age": age, "ward": labels(ward), "illnesses": illnesses, "alone": 1 * alone}
    x |= {"nights": nights, "creatinine": creatinine}
    chance = 0.05 + 0.85 * expit(frailty + 0.6 * alone - 0.8)
    odds = frailty + 0.3 * alone - 1.5
    return x, coin(chance, rng), lambda t: u < expit(odds - t * (0.3 + 0.3 * alone))


@design(doses=(1.0,), set_aside=True)
def job_training(n, rng):
    """Earnings, in thousands, are skewed and often zero. People enrol after theirs have dipped."""
    age, school = 18 + rng.binomial(42, rng.beta(1.5, 3, n)), rng.binomial(18, 0.68, n)
    married, u, e = coin(expit(age / 10 - 3.5), rng), rng.random(n), rng.normal(size=(3, n))
    wage = np.exp(3 + 0.08 * (school - 12) - ((age - 45) / 35) ** 2)
    earlier = np.round(coin(expit(wage / 10), rng) * wage * np.exp(0.6 * e[0]), 1)
    works = coin(0.45 + 0.4 * (earlier > 0), rng)
    last = np.round(works * wage * np.exp(0.4 * e[0] + 0.45 * e[1]), 1)
    x = {"age": age, "school": school, "married": 1 * married, "earlier": earlier, "last": last}
    dip = np.log((earlier + 5) / (last + 5))
    chance = 0.04 + 0.8 * expit(0.5 * dip - 0.04 * last - 0.03 * (age - 30) - 0.4 * married)
    odds = 1.3 * (last > 0) + 0.6 * (earlier > 0) + 0.3 * married - 0.4
    pay = (0.4 * wage + 0.4 * last + 0.2 * earlier) * np.exp(0.5 * e[2])
    return x, coin(chance, rng), lambda t: (u < expit(odds + 0.4 * t)) * pay * (1 + 0.06 * t)


@design(doses=(10.0, 20.0), set_aside=True)
def markdowns(n, rng):
    """Old, plentiful stock gets one of five discounts. Sales are an overdispersed count."""
    kind, weeks, stock = rng.integers(8, size=n), rng.geometric(0.08, n), rng.geometric(0.03, n)
    price, holiday = np.ceil(rng.lognormal(2.4 + 0.15 * kind, 0.5)) - 0.01, rng.random(n) < 0.15
    x = {"kind": labels(kind), "weeks": weeks, "stock": stock, "price": price}
    push = 0.6 * np.log(weeks) + 0.3 * np.log(stock) + 0.8 * holiday - 2.3
    t = np.array([0, 5, 10, 20, 30])[np.digitize(push + rng.logistic(size=n), [-0.6, 0, 0.9, 2])]
    odds = 0.3 * np.log(stock / price) + np.exp(-weeks / 8) + 0.5 * holiday + 0.3 * np.sin(2 * kind)
    elasticity = np.array([1.2, 2.2, 1.6, 1, 2.5, 1.8, 1.4, 2])[kind]
    shoppers = rng.logistic(size=(40, n)) + 0.5 * rng.normal(size=n) + 3.4 - odds
    x["holiday"] = 1 * holiday
    return x, t, lambda t: (shoppers < -elasticity * np.log1p(-t / 100)).sum(axis=0)


@design(doses=(50.0, 125.0))
def fertiliser(n, rng):
    """It comes in bags of 25 kg, or is not used. The yield levels off, and some harvests fail."""
    rain, ph = heaped(rng.gamma(12, 60, n), 10), np.round(rng.normal(6.1, 0.7, n), 1)
    area, soil = 0.25 + heaped(rng.lognormal(0, 0.8, n), 0.25), rng.integers(4, size=n)
    irrigated, market = coin(expit(np.log(area) - 1.3), rng), np.ceil(rng.gamma(2, 7, n))
    x = {"rain": rain, "ph": ph, "area": area, "soil": labels(soil), "irrigated": 1 * irrigated}
    water = np.minimum(rain + 300 * irrigated, 900) / 900
    best = 6 * water * np.exp(-(((ph - 6.4) / 2) ** 2)) * np.array([0.75, 0.9, 1, 1.15])[soil]
    means = 0.45 * (best - 4) + 0.3 * np.log(area) - 0.5 * np.log(market / 12)
    t = coin(expit(means + 0.9), rng) * 25 * (1 + rng.poisson(2.5 * np.exp(0.25 * means)))
    luck = rng.gamma(16, 1 / 16, n) * np.where(coin(0.15 - 0.12 * water, rng), 0.2, 1)
    return x | {"market": market}, t, lambda t: best * luck * (1 - 0.45 * np.exp(-t / 70))


@design(11.0, (9.0, 14.0), set_aside=True)
def loan_rates(n, rng):
    """Rates follow a score's bands, with discretion. A higher instalment brings more defaults."""
    score, income = np.round(500 + 350 * rng.beta(5, 3.5, n)), heaped(rng.lognormal(4, 0.5, n), 5)
    amount = np.clip(heaped(rng.lognormal(0.5 * np.log(income + 5) + 0.4, 0.6), 2.5), 1, 40)
    arrears, purpose = rng.poisson(np.exp((620 - score) / 80)), rng.choice(3, n, p=[0.6, 0.3, 0.1])
    long, u = coin(expit(amount / 8 - 2.5), rng), rng.random(n)
    x = {"score": score, "income": income, "amount": amount, "arrears": arrears}
    x |= {"term": 36 + 24 * long, "purpose": labels(purpose)}
    burden = np.minimum(amount / (income + 5), 1)
    listed = np.array([13, 12, 10.8, 9.8])[np.digitize(score, [640, 690, 750])] + 0.7 * long
    listed += 1.5 * burden + 0.4 * (arrears > 0) - 0.6
    t = heaped(listed * np.exp(0.22 * rng.normal(size=n)), 0.25)
    odds = (700 - score) / 80 + 1.8 * burden + 0.4 * np.sqrt(arrears) + 0.5 * (purpose == 2) - 2.8
    return x, t, lambda t: u < expit(odds + 0.3 * long + (0.06 + 0.12 * burden) * (t - 11))


@design(doses=(1.0,), set_aside=True)
def insulation(n, rng):
    """It saves a share of the heating, which is dear in old, large houses and in cold places."""
    built = heaped(2020 - np.minimum(rng.gamma(2.5, 22, n), 140), 10)
    kind, cold = rng.choice(4, n, p=[0.25, 0.3, 0.25, 0.2]), heaped(rng.normal(2600, 450, n), 50)
    area, people = np.round(rng.lognormal(4.1 + 0.25 * kind, 0.3)), 1 + rng.poisson(0.8 + kind / 3)
    owner, e = coin(0.35 + 0.17 * kind, rng), rng.standard_t(6, n)
    x = {"built": built, "kind": labels(kind), "cold": cold, "area": area, "people": people}
    leaks = np.interp(built, [1930, 1975, 2010], [1.4, 1.2, 0.55]) * (0.75 + 0.15 * kind)
    heating = 10 * leaks * (area / 90) ** 0.8 * cold / 2600
    chance = 0.03 + 0.8 * expit(1.3 * np.log(heating / 10) + 1.1 * owner - 1.7)
    rest, habits = 2 * people**0.7 + 0.5 * owner, 1 + 0.2 * np.maximum(e, -4)
    x["owner"] = 1 * owner
    return x, coin(chance, rng), lambda t: habits * (rest + heating * (1 - 0.13 * t * leaks))


@design(24.0, (18.0, 29.0), set_aside=True)
def class_size(n, rng):
    """Weak pupils and rural schools have smaller classes. Marks stop at 0 and at 100."""
    x, e = correlated(3, n, rng), rng.normal(size=n)
    reading, maths = np.clip(np.round(62 + 18 * x[:2]), 0, 100)
    parents, place = np.digitize(x[2], [-1, 0, 0.7, 1.4]), rng.choice(3, n, p=[0.2, 0.45, 0.35])
    meals, month = coin(expit(-0.6 * parents), rng), rng.integers(1, 13, n)
    columns = {"reading": reading, "maths": maths, "parents": parents, "place": labels(place)}
    columns |= {"meals": 1 * meals, "month": month}
    prior = (reading + 2 * maths) / 3
    usual = np.array([21.5, 25, 26])[place] - 3 * expit((45 - prior) / 6) - 0.8 * meals
    t = np.clip(np.round(usual + 4.5 * rng.normal(size=n)), 10, 34)
    mark = 66 + 32 * np.tanh((prior - 62) / 30) + 1.5 * parents - 3 * meals + 2 * place - month / 4
    slope = 0.3 + 0.25 * meals + 0.003 * (62 - prior)
    return columns, t, lambda t: np.clip(np.round(mark + slope * (24 - t) + 9 * e), 0, 100)


@design(1.0, (0.4, 0.8), set_aside=True)
def adherence(n, rng):
    """The dose is the share of days with pills, often all of them. Pressures are heaped."""
    age, bmi = np.round(30 + 60 * rng.beta(3, 2.5, n)), np.round(rng.lognormal(3.35, 0.17, n), 1)
    before = heaped(125 + 0.2 * age + rng.gamma(3, 6, n), 2)
    drugs, smoker = 1 + rng.poisson(age / 25), coin(expit(-age / 45), rng)
    plan, step = rng.integers(3, size=n), rng.choice([2, 10], n, p=[0.7, 0.3])
    x = {"age": age, "bmi": bmi, "before": before, "drugs": drugs, "smoker": 1 * smoker}
    care = 0.6 - ((age - 68) / 25) ** 2 - 0.5 * smoker - 0.15 * np.abs(drugs - 4) + 0.3 * plan
    care += (before - 155) / 40
    t = np.clip(np.round(90 * (0.75 + 0.13 * care + 0.3 * rng.normal(size=n))), 0, 90) / 90
    level = 40 + 0.65 * before + 0.15 * age + 12 * np.log(bmi / 28) + 3 * smoker - 1.5 * plan
    level += before / 16 * rng.standard_t(7, n)
    fall = 13 + 0.2 * (before - 155) - 0.25 * (bmi - 28)
    return x | {"plan": labels(plan)}, t, lambda t: heaped(level - fall * t**1.5, step)


@design(500.0, (250.0, 1500.0), set_aside=True)
def deductibles(n, rng):
    """The healthy choose higher ones. Spending, in thousands, is zero or has a long tail."""
    age, woman, income = rng.integers(19, 65, n), rng.integers(2, size=n), rng.integers(1, 7, n)
    chronic, region = rng.poisson(np.exp(age / 25 - 2.3)), rng.integers(12, size=n)
    health = np.digitize(0.7 * chronic - 0.1 * income + rng.normal(size=n), [-1, 0, 1, 2])
    x = {"age": age, "woman": woman, "income": income, "chronic": chronic, "health": health}
    need = 0.5 * np.log1p(chronic) + 0.05 * health**2 + 0.012 * (age - 40) + 0.15 * np.cos(region)
    need += 0.4 * woman * np.exp(-(((age - 31) / 7) ** 2))
    taste, u = 0.15 * income - need, rng.random(n)
    choice = np.digitize(taste + rng.logistic(size=n), [-1.1, 0, 0.8, 1.9])
    bill, deterred = np.exp(need + 0.9 * rng.normal(size=n)), 0.22 - 0.02 * income

    def spending(t):
        cut = deterred * np.log(t / 500)
        return (u < expit(0.7 + 1.5 * need - 2 * cut)) * bill * np.exp(-cut)

    return x | {"region": labels(region)}, np.array([250, 500, 1000, 1500, 2500])[choice], spending


@design(doses=(60.0, 180.0), set_aside=True)
def exercise_survey(n, rng):
    """Of 24 answers on five-point scales, half matter. Minutes are heaped; mood is from 0 to 10."""
    traits, age = correlated(4, n, rng), rng.integers(18, 86, n)
    answers = np.repeat(traits, 6, axis=0) + rng.normal(size=(24, n))
    answers = 1 + np.digitize(answers, [-2, -1, 0, 1.2])
    fit, sociable = (answers[:6].mean(axis=0) - 3.4), (answers[6:12].mean(axis=0) - 3.4)
    x = {f"q{j + 1}": row for j, row in enumerate(answers)} | {"age": age}
    keen = 0.8 * fit + 0.3 * sociable - (age - 50) / 50 - 0.4 * (answers[0] == 1)
    minutes = rng.gamma(2.5, 50 * np.exp(0.2 * keen))
    t = coin(expit(keen + 0.7), rng) * heaped(minutes, np.where(minutes < 100, 10, 30))
    mood = 6 + 0.7 * fit - 0.25 * np.minimum(fit, 0) ** 2 + 0.5 * sociable + ((age - 48) / 35) ** 2
    mood += 1.4 * rng.normal(size=n)
    gain = 0.7 - 0.2 * sociable
    return x, t, lambda t: np.clip(np.round(mood - gain * np.expm1(-t / 100)), 0, 10)

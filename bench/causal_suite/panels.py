"""Coverage with clusters, sampling weights and fixed effects.

``python -m bench.causal_suite.panels [replicates] [design ...]`` prints a row for each design: the
share of 95% intervals that cover, over all replicates and points, and the same without ``cluster=``
and ``weights=`` if ``--ignored`` is given.
"""

import argparse
import warnings
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import multivariate_normal

from streamsvd.causal import GaussianCopula, LocalPCE, RLearner

DOSES = np.array([-1.0, 0.5, 1.0])
STRATA = np.array([(0.5, 0.0), (1.0, 0.0), (1.0, 1.0)])
CONFOUNDERS = ["x", "z", "a", "b", "c", "d"]
BANDWIDTH, CORRELATION = 0.4, 0.5


def curve(t):
    return 0.5 * t + 0.3 * np.cos(1.5 * t) - 0.3


def memberships(n, n_clusters, rng):
    """Clusters whose sizes differ about fourfold."""
    sizes = rng.uniform(0.4, 1.6, n_clusters)
    return rng.choice(n_clusters, n, p=sizes / sizes.sum())


def shared_noise(cluster, share, rng):
    """Standard normal, with that `share` of its variance common to a cluster."""
    common = rng.normal(size=cluster.max() + 1)[cluster]
    return np.sqrt(share) * common + np.sqrt(1 - share) * rng.normal(size=len(cluster))


def surveyed(rows, score, rng):
    """A sample whose chances depend on the `score`, with the weights that undo that."""
    chance = 0.1 + 0.8 * expit(1.5 * score)
    return rows.assign(w=1 / chance)[rng.random(len(rows)) < chance]


def clustered_doses(n_clusters, dose_share, rng, n=4000):
    g = memberships(n, n_clusters, rng)
    x = shared_noise(g, 0.2, rng)
    t = 0.5 * x + shared_noise(g, dose_share, rng)
    return pd.DataFrame(
        {"g": g, "x": x, "t": t, "y": np.sin(x) + curve(t) + shared_noise(g, 0.4, rng)}
    )


def surveyed_doses(rng, n=6000):
    x, noise = rng.normal(size=(2, n))
    t = 0.5 * x + rng.normal(size=n)
    rows = pd.DataFrame({"x": x, "t": t, "y": np.sin(x) + curve(t) + noise})
    return surveyed(rows, 0.5 * noise * t + 0.5 * x, rng)


def panel_doses(n_units, n_periods, rng, n=4000):
    """Units and periods move the dose, the modifier and the outcome, and units have trends."""
    g, period = memberships(n, n_units, rng), rng.integers(n_periods, size=n)
    unit, shock = rng.normal(size=n_units)[g], rng.normal(size=n_periods)[period]
    x = 0.5 * unit + rng.normal(size=n)
    dose_trend, trend = rng.normal(size=(2, n_units))[:, g] * (2 * period / n_periods - 1)
    t = 0.5 * (x + unit + shock) + dose_trend + 0.7 * rng.normal(size=n)
    y = 2 * unit + shock + np.sin(x) + curve(t) + 0.3 * x * t + trend + 0.7 * rng.normal(size=n)
    return pd.DataFrame({"g": g, "period": period, "x": x, "t": t, "y": y})


def saturating(t):
    return 0.6 * np.tanh(1.5 * t)


def independent_doses(rng, n=3000):
    x, e, noise = rng.normal(size=(3, n))
    t = 0.5 * x + e
    return pd.DataFrame({"x": x, "t": t, "y": np.sin(x) + saturating(t) + noise})


def described_clusters(n_clusters, rng, n=3000):
    """Whole clusters share a dose and four covariates. One confounds, along a gentle curve."""
    g, (x, noise) = memberships(n, n_clusters, rng), rng.normal(size=(2, n))
    a, b, c, d, e, shock = rng.normal(size=(6, n_clusters))[:, g]
    t = 0.5 * a + e
    y = np.sin(x) + 0.5 * t + 2 * np.tanh(a / 2) + 0.3 * shock + noise
    return pd.DataFrame({"g": g, "x": x, "a": a, "b": b, "c": c, "d": d, "t": t, "y": y})


def lopsided_doses(rng, n=3000):
    """Of 12 clusters, the largest has some 15 times the rows of the least. Each has its slope."""
    sizes = 1.28 ** np.arange(12)
    g = rng.choice(12, n, p=sizes / sizes.sum())
    x = shared_noise(g, 0.2, rng)
    t = 0.5 * x + shared_noise(g, 0.3, rng)
    y = np.sin(x) + saturating(t) + rng.normal(0, 0.2, 12)[g] * t + shared_noise(g, 0.3, rng)
    return pd.DataFrame({"g": g, "x": x, "t": t, "y": y})


def attrition_doses(rng, n_units=40, n_periods=30):
    """Units enter late and leave early. Doses and errors are random walks."""
    shape = n_units, n_periods
    g, period = np.indices(shape).reshape(2, -1)
    walks = rng.normal(0, 0.25, (2, *shape)).cumsum(axis=2).reshape(2, -1)
    unit, shock, x = rng.normal(size=n_units)[g], np.sin(period), rng.normal(size=len(g))
    t = 0.4 * (unit + shock + x) + walks[0]
    y = 2 * unit + shock + np.sin(x) + saturating(t) + walks[1]
    first, length = rng.integers([[0], [3]], [[10], [n_periods]], (2, n_units))[:, g]
    rows = pd.DataFrame({"g": g, "period": period, "x": x, "t": t, "y": y})
    return rows[(first <= period) & (period < first + length)]


def staged_doses(rng, n=30_000):
    """A survey of 80 clusters with lognormal weights, which favours rows with large errors."""
    g = memberships(n, 80, rng)
    x, noise = shared_noise(g, 0.2, rng), shared_noise(g, 0.1, rng)
    t = 0.5 * x + shared_noise(g, 0.1, rng)
    chance = np.minimum(0.06 * np.exp(0.5 * noise * np.sign(t) + 0.8 * rng.normal(size=n)), 1)
    rows = pd.DataFrame({"g": g, "x": x, "t": t, "y": np.sin(x) + saturating(t) + noise})
    return rows.assign(w=1 / chance)[rng.random(n) < chance]


def masked_doses(rng, n=3000):
    """A product confounds the population. Rows are sampled by dose and outcome so that the sample
    shows no sign of it: the weights are the ratio of the two laws.
    """
    x, z, t, noise = rng.normal(size=(4, n))
    product = 0.8 * np.tanh(x) * np.tanh(z)
    weights = np.exp(product * (t + noise) - product**2)
    return pd.DataFrame({"x": x, "z": z, "t": t, "y": x + 0.5 * t + noise, "w": weights})


def masked_pattern(pattern, rng, n=4000):
    """As `masked_doses`, for a `pattern` of six confounders."""
    columns, (t, noise) = rng.normal(size=(6, n)), rng.normal(size=(2, n))
    shift = pattern(*columns)
    rows = pd.DataFrame(dict(zip(CONFOUNDERS, columns, strict=True)))
    return rows.assign(t=t, y=rows.x + 0.5 * t + noise, w=np.exp(shift * (t + noise) - shift**2))


def rule(x, z, a, b, c, d):
    return 0.8 * ((x > -0.5) & (z < 0.6) & (a > -0.6) & (b < 0.5)) - 0.2


def index(*columns):
    return 0.6 * np.cos(2 * sum(columns) / 6**0.5)


def regional_doses(rng, n=3000):
    """A product confounds where z is positive: half the population, but a tenth of the sample."""
    x, z, e, noise = rng.normal(size=(4, n))
    is_rare = rng.random(n) < 0.1
    z = np.where(is_rare, 1, -1) * np.abs(z)
    product = 0.6 * is_rare * x * z
    t = product + e
    rows = pd.DataFrame({"x": x, "z": z, "t": t, "y": product + 0.5 * t + noise})
    return rows.assign(w=np.where(is_rare, 9, 1))


def strata_rows(g, arm_share, rng):
    x = shared_noise(g, 0.2, rng)
    z = (0.4 * x + shared_noise(g, arm_share, rng) > 0).astype(int) if arm_share < 1 else g % 2
    m = 0.5 * x + 0.5 * z + shared_noise(g, 0.1, rng)
    noise = shared_noise(g, 0.3, rng)
    return pd.DataFrame({"g": g, "x": x, "z": z, "m": m, "y": x + z + m + noise, "noise": noise})


def clustered_strata(n_clusters, arm_share, rng, n=3000):
    return strata_rows(memberships(n, n_clusters, rng), arm_share, rng)


def surveyed_strata(rng, n=5000):
    rows = strata_rows(np.arange(n), 0, rng)
    return surveyed(rows, (rows.noise * (rows.z - 0.5) + 0.3 * rows.x).to_numpy(), rng)


def leveled_strata(n_levels, size, rng, uneven=False, skewed=False, sites=0):
    """Levels move the treatment, the intermediate and the outcome together, and so do any sites.

    The levels' part of the intermediate has variance 0.25, or with sites 0.5.
    """
    g = memberships(n_levels * size, n_levels, rng) if uneven else np.arange(n_levels).repeat(size)
    level, own = rng.normal(size=(2, n_levels))[:, g]
    x, e, noise = rng.normal(size=(3, len(g)))
    rows, odds, shift = pd.DataFrame({"g": g, "x": x}), 0.7 * level + 0.3 * own, 0.5 * level
    if sites:  # each level is spread over a few neighbouring sites
        rows["site"] = (g * sites // n_levels + rng.integers(4, size=len(g))) % sites
        place = rng.normal(size=sites)[rows.site]
        odds, shift = odds + 0.5 * place, shift + 0.5 * place
    z = (rng.random(len(g)) < expit(0.4 * x + odds)).astype(int)
    m = 0.5 * x + 0.5 * z + shift + e
    y = x + z + m + 3 * shift + 0.5 * own + noise
    return rows.assign(z=z, m=np.exp(m / 2) if skewed else m, y=y)


def strata_truth(shared=0.25):
    """(m1, m0) is normal, so the mean of m1 - m0 under the kernel has a closed form."""
    mean = np.array([0.5, 0.0])
    covariance = shared + np.array([[1, CORRELATION], [CORRELATION, 1]])
    gain = covariance @ np.linalg.inv(covariance + BANDWIDTH**2 * np.eye(2))
    return 1 + (mean + (STRATA - mean) @ gain.T) @ [1, -1]


def dose_fit(rows, modifiers=(), absorbed=(), truth=None, **sampling):
    model = RLearner(0.0).fit(
        rows,
        outcome="y",
        treatment="t",
        modifiers=modifiers,
        confounders=[*rows.columns.intersection(CONFOUNDERS), *absorbed],
        categorical=absorbed,
        **sampling,
    )
    found = model.effect({"x": 0.5}, grid=DOSES)
    return found, truth(DOSES) if truth else curve(DOSES) + 0.15 * DOSES * bool(absorbed)


def strata_fit(rows, n_bootstrap=0, **sampling):
    model = LocalPCE(GaussianCopula(CORRELATION), BANDWIDTH, n_bootstrap=n_bootstrap)
    roles = {"outcome": "y", "treatment": "z", "intermediate": "m", "covariates": "x"}
    return model.fit(rows, strata=STRATA, **roles, **sampling).effects_, strata_truth()


def skewed_truth(strata, bandwidth):
    """For the `leveled_strata` that are skewed, by quadrature."""
    m1, m0 = np.meshgrid(*[np.linspace(-7, 7, 401)] * 2)
    covariance = 0.5 + np.array([[1, CORRELATION], [CORRELATION, 1]])
    density = multivariate_normal([0.5, 0], covariance).pdf(np.dstack([m1, m0]))
    distances = [(np.exp(m1 / 2) - a) ** 2 + (np.exp(m0 / 2) - b) ** 2 for a, b in strata]
    return np.array(
        [
            np.average(1 + m1 - m0, weights=density * np.exp(-d / 2 / bandwidth**2))
            for d in distances
        ]
    )


def leveled_fit(rows, skewed=False):
    levels = list(rows.columns.intersection(["g", "site"]))
    strata, bandwidth = (np.exp(STRATA / 2), BANDWIDTH / 2) if skewed else (STRATA, BANDWIDTH)
    roles = {"outcome": "y", "treatment": "z", "intermediate": "m", "covariates": ["x", *levels]}
    model = LocalPCE(GaussianCopula(CORRELATION), bandwidth)
    found = model.fit(rows, strata=strata, categorical=levels, **roles).effects_
    truth = skewed_truth(strata, bandwidth) if skewed else strata_truth(0.25 + 0.25 * len(levels))
    return found, truth


CLUSTERED, WEIGHTED = {"cluster": "g"}, {"weights": "w"}
MODIFIED = partial(dose_fit, modifiers="x")
ONE_WAY = partial(MODIFIED, absorbed=["g", "period"])
SATURATING = partial(dose_fit, truth=saturating)
STRAIGHT = partial(dose_fit, truth=lambda t: 0.5 * t)
#: How to draw the rows, how to fit them, and what to say of their sampling.
DESIGNS = {
    "curve_30": (partial(clustered_doses, 30, 0.5), dose_fit, CLUSTERED),
    "curve_30_dosed_whole": (partial(clustered_doses, 30, 1.0), dose_fit, CLUSTERED),
    "curve_1000": (partial(clustered_doses, 1000, 0.5), dose_fit, CLUSTERED),
    "surface_30": (partial(clustered_doses, 30, 0.5), MODIFIED, CLUSTERED),
    "surface_1000": (partial(clustered_doses, 1000, 0.5), MODIFIED, CLUSTERED),
    "curve_weighted": (surveyed_doses, dose_fit, WEIGHTED),
    "surface_weighted": (surveyed_doses, MODIFIED, WEIGHTED),
    "effects_30": (partial(panel_doses, 30, 10), ONE_WAY, CLUSTERED),
    "effects_1000": (partial(panel_doses, 1000, 10), ONE_WAY, CLUSTERED),
    "effects_1000_by_600": (partial(panel_doses, 1000, 600), ONE_WAY, CLUSTERED),
    "strata_30": (partial(clustered_strata, 30, 0.2), strata_fit, CLUSTERED),
    "strata_30_treated_whole": (partial(clustered_strata, 30, 1), strata_fit, CLUSTERED),
    "strata_30_bootstrap": (
        partial(clustered_strata, 30, 1),
        partial(strata_fit, n_bootstrap=50),
        CLUSTERED,
    ),
    "strata_1000": (partial(clustered_strata, 1000, 1), strata_fit, CLUSTERED),
    "strata_weighted": (surveyed_strata, strata_fit, WEIGHTED),
    # These did not set the corrections for clusters and weights.
    "independent": (independent_doses, SATURATING, {}),
    "lopsided_12": (lopsided_doses, SATURATING, CLUSTERED),
    "attrition_40": (attrition_doses, partial(SATURATING, absorbed=["g", "period"]), CLUSTERED),
    "staged_80": (staged_doses, SATURATING, CLUSTERED | WEIGHTED),
    "masked": (masked_doses, STRAIGHT, WEIGHTED),
    "regional": (regional_doses, STRAIGHT, WEIGHTED),
    "masked_rule": (partial(masked_pattern, rule), STRAIGHT, WEIGHTED),
    "masked_index": (partial(masked_pattern, index), STRAIGHT, WEIGHTED),
    "described_30": (partial(described_clusters, 30), STRAIGHT, CLUSTERED),
    "described_200": (partial(described_clusters, 200), STRAIGHT, CLUSTERED),
    # Loc.PCE with a category of that many levels, and rows in each.
    "levels_1000_of_4": (partial(leveled_strata, 1000, 4), leveled_fit, {}),
    "levels_600_of_10": (partial(leveled_strata, 600, 10), leveled_fit, {}),
    "levels_600_of_50": (partial(leveled_strata, 600, 50), leveled_fit, {}),
    "levels_uneven": (partial(leveled_strata, 800, 8, uneven=True), leveled_fit, {}),
    "levels_skewed": (
        partial(leveled_strata, 600, 10, skewed=True),
        partial(leveled_fit, skewed=True),
        {},
    ),
    "levels_two_way": (partial(leveled_strata, 700, 20, sites=520), leveled_fit, {}),
}


def coverage(name, replicates, ignored):
    draw, fit, sampling = DESIGNS[name]
    errors, ses, covered = [], [], []
    for seed in range(replicates):
        found, truth = fit(draw(np.random.default_rng(seed)), **({} if ignored else sampling))
        errors.append(found.estimate - truth), ses.append(found.se)
        covered.append((found.lower <= truth) & (truth <= found.upper))
    bias = np.abs(np.nanmean(errors, axis=0)).max()
    error, se = np.sqrt(np.nanmean(np.square([errors, ses]), axis=(1, 2)))
    return f"| {name} | {np.mean(covered):.1%} | {bias:.3f} | {error:.3f} | {se:.3f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("replicates", type=int, nargs="?", default=150)
    parser.add_argument("designs", nargs="*", default=list(DESIGNS))
    parser.add_argument("--ignored", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| design | coverage | largest bias | error | standard error |\n|---|---|---|---|---|")
    for name in options.designs:
        print(coverage(name, options.replicates, options.ignored), flush=True)


if __name__ == "__main__":
    main()

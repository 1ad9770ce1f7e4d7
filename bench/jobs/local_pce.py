"""Loc.PCE has no public code, so the peer is the thesis's recipe written plainly in NumPy."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from dask.system import CPU_COUNT
from scipy.special import expit
from threadpoolctl import threadpool_limits

from bench.harness import best_of
from bench.thesis.pce_designs import ROLES, STRATA, draw
from streamsvd.causal import GaussianCopula, LocalPCE

TITLE = "Loc.PCE with standard errors: 100,000 rows, 6 strata"
BASELINE = "2-D quadrature a row, 100 bootstrap refits"
TARGETS = {BASELINE: 1000}
CORRELATION, BANDWIDTH, NODES = 0.5, 0.25, 16
REFITS, REFITS_TIMED = 100, 8


def prepare():
    pass


def rows():
    return draw("111", 100_000, np.random.default_rng(0))


def ours():
    table, model = rows(), LocalPCE(GaussianCopula(CORRELATION), BANDWIDTH, nuisances="pooled")
    seconds, _ = best_of(10, lambda: model.fit(table, strata=STRATA, **ROLES))
    return {"seconds": seconds, "first_estimate": model.effects_.estimate[0]}


def by_quadrature(table):
    """The thesis's estimator, with a Gauss-Hermite rule on the kernel in both dimensions."""
    z, m, y = (table[name].to_numpy(float) for name in "zmy")
    x = np.column_stack([np.ones(len(z)), table[ROLES["covariates"]]])
    alpha = np.zeros(x.shape[1])
    for _ in range(7):
        share = expit(x @ alpha)
        alpha += np.linalg.solve((x.T * (share * (1 - share))) @ x, x.T @ (z - share))
    beta, (squares,) = np.linalg.lstsq(np.column_stack([x, z]), m)[:2]
    gamma = np.linalg.lstsq(np.column_stack([x, z, m]), y)[0]
    sd, control, r = np.sqrt(squares / len(z)), x @ beta[:-1], CORRELATION
    residuals = (y - np.column_stack([x, z, m]) @ gamma) / (expit(x @ alpha) + z - 1)
    own = (m - control - beta[-1] * z) / sd
    nodes, weights = np.polynomial.hermite_e.hermegauss(NODES)
    nodes, weights = BANDWIDTH * nodes, weights / weights.sum()

    def density(u, v):
        return np.exp((2 * r * u * v - (u * u + v * v)) * (0.5 / (1 - r * r)))

    estimates = []
    for a1, a0 in STRATA:
        effects = gamma[-2] + gamma[-1] * (a1 - a0 + nodes[:, None] - nodes)
        numerator = denominator = 0.0
        for start in range(0, len(z), 200):
            part = slice(start, start + 200)
            t1 = (a1 + nodes - (control[part] + beta[-1])[:, None]) / sd
            t0 = (a0 + nodes - control[part, None]) / sd
            mass = density(t1[:, :, None], t0[:, None]).sum(axis=0) * np.outer(weights, weights)
            line = density(own[part, None], np.where(z[part, None], t0, t1)) @ weights
            gap = (m[part] - np.where(z[part], a1, a0)) / BANDWIDTH
            kernel = np.exp((own[part] ** 2 - gap**2) / 2) * sd / BANDWIDTH
            numerator += (mass * effects).sum() + (kernel * line) @ residuals[part]
            denominator += mass.sum()
        estimates.append(numerator / denominator)
    return estimates


def baseline():
    """Refits cost the same, so a few are timed, on every core, and the time is scaled to 101."""
    table = rows()
    resamples = [
        table.sample(frac=1, replace=True, random_state=b) for b in range(REFITS_TIMED - 1)
    ]
    with threadpool_limits(1), ThreadPoolExecutor(CPU_COUNT) as threads:
        start = time.perf_counter()
        estimates = list(threads.map(by_quadrature, [table, *resamples]))
        seconds = (time.perf_counter() - start) / REFITS_TIMED * (REFITS + 1)
    return {"seconds": seconds, "first_estimate": estimates[0][0], "fits_timed": REFITS_TIMED}


CONTENDERS = {"streamsvd": ours, BASELINE: baseline}

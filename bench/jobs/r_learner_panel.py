"""The target is a whole process under 1 GB, within twice the time of `r_learner_large`."""

import time

import numpy as np

import streamsvd as ss
from bench.causal_tables import FILE_ROWS, parquet_files, write_parquet
from bench.thesis.dose_designs import ADDITIVE
from streamsvd.causal import RLearner

TITLE = "R-learner with a million fixed effects and clustered errors: Parquet rows in random order"
MILLIONS, PEER_MILLIONS, UNITS = 100, 10, 1_000_000
CONFOUNDERS = ADDITIVE.roles["confounders"]


def draw(n, rng):
    """The rows of `r_learner_large`, with an effect of the unit on the dose and the outcome."""
    rows, unit = ADDITIVE.draw(n, rng), rng.integers(UNITS, size=n)
    level = np.random.default_rng(UNITS).random(UNITS)[unit]
    dosed = rows.assign(t=rows.t * (1 + level) / 2)
    y = rows.y - ADDITIVE.response(rows) + ADDITIVE.response(dosed) + 2 * level
    return dosed.assign(y=y, unit=unit)


def prepare():
    write_parquet("panel", MILLIONS, draw)


def figures(millions, seconds, estimate, se):
    case = f"{millions * FILE_ROWS:,} rows"
    return {"case": case, "seconds": seconds, "se": se, "error": estimate - ADDITIVE.truth[0]}


def fit(millions):
    return RLearner(0.0).fit(
        parquet_files("panel", millions),
        outcome="y",
        treatment="t",
        modifiers="x1",
        confounders=[*CONFOUNDERS, "unit"],
        categorical="unit",
        cluster="unit",
    )


def ours(sizes=(PEER_MILLIONS, MILLIONS)):
    rows = []
    with ss.config(memory_limit="1GB", progress=False):
        fit(1)  # loads the kernels
        for millions in sizes:
            start = time.perf_counter()
            effect = fit(millions).effect(ADDITIVE.points).iloc[0]
            rows.append(figures(millions, time.perf_counter() - start, effect.estimate, effect.se))
    return rows


def pyfixest():
    """It is told the effect's true form, and adjusts for cubics, so it has 18 columns."""
    import pandas as pd
    from pyfixest import feols

    cubics = [f"{x} + I({x}**2) + I({x}**3)" for x in ["x1", *CONFOUNDERS]]
    formula = f"y ~ t + t:x1 + I(t**2) + {' + '.join(cubics)} | unit"
    options = {"vcov": {"CRV1": "unit"}, "copy_data": False, "store_data": False, "lean": True}
    feols(formula, pd.read_parquet(parquet_files("panel", 1)[0]).head(100_000), **options)
    start = time.perf_counter()
    rows = pd.concat(map(pd.read_parquet, parquet_files("panel", PEER_MILLIONS)), ignore_index=True)
    model = feols(formula, rows.astype(dict.fromkeys(rows.columns.drop("unit"), float)), **options)
    seconds, (x1, t) = time.perf_counter() - start, ADDITIVE.points.iloc[0]
    terms = {"t": t, "t:x1": t * x1, "I(t ** 2)": t**2}
    contrast = pd.Series(terms).reindex(model.coef().index, fill_value=0).to_numpy()
    se = np.sqrt(contrast @ model._vcov @ contrast)
    return [figures(PEER_MILLIONS, seconds, contrast @ model.coef(), se)]


CONTENDERS = {"streamsvd": ours, "pyfixest": pyfixest}

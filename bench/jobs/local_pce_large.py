"""The target is a million rows a second or better, with the whole process under 1 GB."""

import time
from functools import partial

import numpy as np

import streamsvd as ss
from bench.causal_tables import FILE_ROWS, parquet_files, write_parquet
from bench.thesis.pce_designs import ROLES, draw
from streamsvd.causal import GaussianCopula, LocalPCE

TITLE = "Loc.PCE: 100,000,000 Parquet rows, 25 strata, under a 1 GB limit"
MILLIONS = 100
STRATA = np.array([(m1, m0) for m1 in np.linspace(0, 1, 5) for m0 in np.linspace(0, 1, 5)])


def prepare():
    write_parquet("pce", MILLIONS, partial(draw, "111"))


def ours():
    start = time.perf_counter()
    with ss.config(memory_limit="1GB", progress=False):
        model = LocalPCE(GaussianCopula(0.5), 0.25)
        effects = model.fit(parquet_files("pce", MILLIONS), strata=STRATA, **ROLES).effects_
    seconds = time.perf_counter() - start
    truth = 1 + (effects.m1 - effects.m0 + 2 * 0.25**2) / (1 + 2 * 0.25**2)
    return {
        "seconds": seconds,
        "rows_a_second": MILLIONS * FILE_ROWS / seconds,
        "passes": model.n_passes_,
        "largest_error_in_se": ((effects.estimate - truth) / effects.se).abs().max(),
    }


CONTENDERS = {"streamsvd": ours}

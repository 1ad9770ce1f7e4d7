"""The targets are a whole process under 1 GB, and time in proportion to the rows."""

import time

import streamsvd as ss
from bench.causal_tables import FILE_ROWS, parquet_files, write_parquet
from bench.thesis.dose_designs import ADDITIVE
from streamsvd.causal import RLearner

TITLE = "R-learner with intervals and all defaults: Parquet rows under a 1 GB limit"
MILLIONS = (10, 100)


def prepare():
    write_parquet("doses", max(MILLIONS), ADDITIVE.draw)


def ours():
    figures = []
    with ss.config(memory_limit="1GB", progress=False):
        ADDITIVE.fit(RLearner(0.0), parquet_files("doses", 1))  # loads the kernels
        for millions in MILLIONS:
            start = time.perf_counter()
            model = ADDITIVE.fit(RLearner(0.0), parquet_files("doses", millions))
            seconds, effect = time.perf_counter() - start, model.effect(ADDITIVE.points)
            figures.append(
                {
                    "case": f"{millions * FILE_ROWS:,} rows",
                    "seconds": seconds,
                    "rows_a_second": millions * FILE_ROWS / seconds,
                    "passes": model.n_passes_,
                    "error_in_se": (effect.estimate[0] - ADDITIVE.truth[0]) / effect.se[0],
                }
            )
    return figures


CONTENDERS = {"streamsvd": ours}

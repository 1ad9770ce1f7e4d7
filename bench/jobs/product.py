"""One sparse product, the inner loop of everything else."""

import os
import sys
from functools import partial
from pathlib import Path

import numpy as np

from bench import graphs
from bench.harness import best_of

TITLE = "G1 times a NumPy array of 16 float32 columns"
TARGETS = {"Intel MKL": 4, "SciPy": 15}


def prepare():
    graphs.store("G1")
    graphs.csr("G1")


def timed(multiply, nnz, repeats=7, aligned=True):
    from streamsvd.runtime.memory import pool

    allocate = pool.empty if aligned else np.empty  # peers get an aligned array too
    operand = allocate((graphs.SIZES["G1"][0], 16), np.float32)
    operand[:] = np.random.default_rng(0).standard_normal(operand.shape, np.float32)
    seconds, _ = best_of(repeats, lambda: multiply(operand))
    return {"seconds": seconds, "ns_an_entry": seconds / nnz * 1e9}


def cached(aligned=True):
    import streamsvd as ss

    A = ss.open(graphs.store("G1"))
    return timed(A.__matmul__, A.nnz, aligned=aligned)


def streamed():
    import streamsvd as ss
    from streamsvd.runtime.memory import pool

    A = ss.open(graphs.store("G1"))
    pool.cached = lambda owner, index, load: load()  # as for a store far beyond the limit
    return timed(A.__matmul__, A.nnz)


def mkl():
    os.environ["MKL_RT"] = str(next(Path(sys.prefix, "lib").glob("libmkl_rt*")))
    from sparse_dot_mkl import dot_product_mkl

    A = graphs.csr("G1")
    out = np.zeros((A.shape[0], 16), np.float32)
    return timed(lambda X: dot_product_mkl(A, X, out=out, out_scalar=0.0), A.nnz)


def scipy():
    A = graphs.csr("G1")
    return timed(A.__matmul__, A.nnz, repeats=3)


CONTENDERS = {
    "streamsvd": partial(cached, aligned=False),
    "streamsvd, aligned array": cached,
    "streamsvd, never cached": streamed,
    "Intel MKL": mkl,
    "SciPy": scipy,
}

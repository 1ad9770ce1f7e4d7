"""The bytes that a solve moves through scratch, which leaves the page cache before every stage.

They are counted in panels of 16 float32 columns, and the target is 70. With 8 blocks a gap follows
the last value wanted. With 10, that value is all but equal to the next two.
"""

import os
from functools import partial

import numpy as np

from bench import disk
from bench.harness import DATA

TITLE = "8 eigenvectors of a Laplacian of 4 million nodes, to 1e-3, under a limit of 1 GB"
N_NODES, N_EDGES = 4_000_000, 40_000_000
PANEL_BYTES = N_NODES * 16 * 4
CASES = {
    f"{count} blocks": count
    for count in (8, 10)
    if os.environ.get("STREAMSVD_BENCH_CASE", "") in f"{count} blocks"
}


def store(n_blocks):
    import streamsvd as ss

    path = DATA / f"spilled-{n_blocks}.zarr"
    if not path.exists():
        edges = ss.datasets.BlockModel(N_NODES, N_EDGES, n_blocks).edges()
        ss.read_edgelist(edges, directed=False, store=path)
    return path


def prepare():
    for n_blocks in CASES.values():
        store(n_blocks)


def solve(n_blocks):
    import streamsvd as ss

    A = ss.open(store(n_blocks))
    degrees = A @ np.ones(A.shape[0], np.float32)
    factors = (degrees + degrees.mean()) ** -0.5
    return ss.eigh(A.scale(factors, factors), 8, tol=1e-3, rng=0).n_passes


def ours():
    rows = []
    for case, n_blocks in CASES.items():
        figures, passes = disk.measured(partial(solve, n_blocks), "1GB")
        panels = (figures["GB_read"] + figures["GB_written"]) * 1e9 / PANEL_BYTES
        rows.append({"case": case, "panels": panels, "passes": passes} | figures)
    return rows


CONTENDERS = {"streamsvd": ours}

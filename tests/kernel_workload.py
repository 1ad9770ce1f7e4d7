"""Small jobs that together reach every kernel. `test_bounds.py` runs them with bounds checked.

Sizes are odd, so that tiles, blocks and vectors have ragged ends. Each new dtype or width costs
a compilation, so a job should use few.
"""

import importlib
import os
import pkgutil
import sys
import warnings
from pathlib import Path
from unittest import mock

import dask
import numpy as np
import pandas as pd
import scipy.sparse as sp
from numba.extending import is_jitted

import streamsvd as ss
from streamsvd import causal, inference
from streamsvd.datasets import BlockModel
from streamsvd.inference.graphs.clustering import unaided
from streamsvd.inference.graphs.multilevel import moves
from streamsvd.kernels import blocks, dense

CRAMPED = {"workspace": 1_500_000, "tile_side": 128, "chunk_entries": 1000}
rng = np.random.default_rng(0)


def edge_lists():
    ends = rng.integers(301, size=(5003, 2))
    names = {"dense": ends, "scattered": ends * 10**15, "text": np.char.add("é", ends.astype(str))}
    for name, ids in names.items():
        pd.DataFrame({"a": ids[:, 0], "b": ids[:, 1], "weight": 1.5}).to_csv(name, index=False)
        ss.read_edgelist(name, directed=name == "text")
    ss.read_edgelist("dense", directed=False, symmetrize="mean", duplicates="mean")
    pd.DataFrame(np.vstack([ends, ends[:, ::-1]]), columns=["a", "b"]).to_csv("both", index=False)
    ss.read_edgelist("both", directed=False, duplicates="count")
    ss.read_edgelist("text", bipartite=True, weight=None)
    for part in (ends[:4001] * 2, ends[4001:]):
        ss.read_edgelist(part, store="growing", append=True, duplicates="count", symmetrize="sum")
    Path("floats").write_text("1.0 1e+05\n2.5e1 -3.\n7 9e\n9e 1e+\n1e+ 1.0\n")
    ss.read_edgelist("floats", source=0, target=1, header=False, skip_footer=0, mixed_ids=True)


def operators():
    A = ss.as_operator(sp.random_array((301, 203), density=0.1, rng=rng, format="csr"))
    D = ss.as_operator(rng.normal(size=(301, 203)))
    single = ss.as_operator(A.to_scipy().astype(np.float32))
    ss.svd(single, 3, rng=0), ss.svd(single[:, 5::7], 3, rng=0)
    for B in (
        A,
        A.T,
        A + A / 2,
        A @ A.T,
        A[7::3, 1::2],
        A[::-1],
        ss.hstack([A, D]),
        D,
        D.T,
        D.center(),
    ):
        B @ np.ones((B.shape[1], 8)), B.var(axis=0), B.sum(axis=1), B.to_scipy()
    with dask.config.set({"streamsvd.workspace": 100_000}):
        A @ np.ones((203, 40))  # too wide for a whole stripe
    ss.as_operator(sp.csr_array(np.ones((3, 9001), np.float32))) @ np.ones(9001, np.float32)
    path = sp.diags_array([1, 1], offsets=[1, -1], shape=(301, 301), dtype=np.float32).tocsr()
    for form in path.tocsc(), ss.as_operator(path).add_diagonal(1):  # by rows, then by sums
        ss.eigh(form, 3, which="largest", rng=0)  # without a gap, so through a filter
    ss.svd(path[:, 50:], 3, rng=0), ss.svd(path[50:], 3, rng=0)
    np.save("wide.npy", rng.normal(size=(3, 1001)))
    ss.open("wide.npy").T[:100].to_numpy()


def thin_products():
    """Which of these the engine uses depends on the processor and on sizes far above ours."""
    block, out = rng.normal(size=(2051, 8)), np.zeros((2051, 8))
    dense.add_product(out, block, dense.cross_product(block, block))
    for part in block[:, 1:6], np.asfortranarray(block)[:, :5]:
        blocks.add_thin_product(part, np.ones((5, 8)), out)


def graphs():
    BlockModel(n_nodes=701, n_edges=7001, n_blocks=3).write("graph.txt")
    A = ss.read_edgelist("graph.txt")
    inference.connected_components(A)
    inference.SpectralClustering(3, random_state=0).fit(A)
    lonely = sp.block_diag([A.to_scipy(), sp.csr_array((3, 3))])
    thresholds = {"_LEAST_NODES_TO_SHARE": 0, "_LEAST_ENTRIES_TO_SHARE": 0}  # as for a large graph
    with mock.patch.multiple(moves, **thresholds), mock.patch.object(unaided, "_LARGE", 0):
        for resolution in None, 2.0:
            found = inference.SpectralClustering(resolution=resolution, random_state=0)
            found.fit(2 * ss.as_operator(lonely)).to_frame(details=True), found.describe()
    unstructured = sp.random_array((301, 301), density=0.05, rng=0)
    inference.SpectralClustering(random_state=0).fit(unstructured + unstructured.T)
    for plugin in "pooled", "graph":
        inference.SpectralEmbedding(3, plugin=plugin, random_state=0).fit(A).covariance()
    inference.SpectralEmbedding(3, method="diffusion", random_state=0).fit(A)


def low_rank():
    full = 3 + rng.normal(size=(301, 2)) @ rng.normal(size=(2, 203))
    full += 0.3 * rng.normal(size=full.shape)
    seen = rng.random(full.shape) < 0.3
    for R in sp.csr_array(full * seen), np.where(seen, full, np.nan):
        inference.PCA(2, standardize=True, tol=0.1, random_state=0).fit(R)
        inference.PCA(2, tol=0.1, random_state=0).fit(R[:, :9])
        model = inference.MatrixCompletion(2, max_iter=3, tol=0.5, random_state=0).fit(R)
        model.recommend([0, 300], n=3, by="rating"), model.predict_interval([0, 300], [202, 0])
    options = {"penalty": 1, "confidence": 4, "validation_fraction": 0, "random_state": 0}
    inference.Recommender(3, **options).fit(R).fold_in([0, 301], [202, 0]).recommend([0, 301])


def causal_effects():
    x, z, noise = rng.normal(size=3001), rng.integers(2, size=3001), rng.normal(size=(2, 3001))
    frame = pd.DataFrame({"x": x, "z": z, "t": x + z + noise[0], "y": x + noise.sum(axis=0)})
    curve = causal.RLearner(0.0, random_state=0)
    curve.fit(frame, outcome="y", treatment="t", confounders=["x"]).effect(t=1.0)
    uneven = frame.assign(y=frame.y + 3 * frame.t * (x > 0))  # trees learn who gains
    curve.fit(uneven, outcome="y", treatment="t", confounders=["x"])
    panel = frame.assign(unit=(frame.index % 600).astype(str), week=frame.index % 40)
    curve.fit(panel, outcome="y", treatment="t", confounders=["x"], cluster="unit")
    curve.fit(panel, outcome="y", treatment="t", confounders=["x", "unit"])
    chain = panel.assign(firm=(frame.index % 600 + z).astype(str))  # its links need a factor
    curve.fit(chain, outcome="y", treatment="t", confounders=["x", "unit", "firm"])
    roles = {"outcome": "y", "treatment": "z", "intermediate": "t", "covariates": ["x"]}
    for copula in causal.GaussianCopula(0.5), causal.FrankCopula(2.0):
        for rows in frame, frame.assign(t=np.exp(frame.t / 2)):  # a normal intermediate, and not
            causal.LocalPCE(copula).fit(rows, strata=[(1.5, 1)], **roles)
    causal.LocalPCE(copula).fit(panel, strata=[(1.5, 1)], cluster="week", **roles)


def kernels_not_compiled():
    """numba compiles a kernel on its first use, unless it is inlined and so checked in callers."""
    for package in ss, inference, causal:
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if found.name.endswith("__main__"):
                continue
            for name, value in vars(importlib.import_module(found.name)).items():
                own = is_jitted(value) and value.py_func.__module__ == found.name
                if own and not value.signatures and value.targetoptions.get("inline") != "always":
                    yield f"{found.name}.{name}"


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    warnings.simplefilter("ignore")  # the data are too few for good estimates
    for settings in CRAMPED, {}:
        with dask.config.set({f"streamsvd.{key}": value for key, value in settings.items()}):
            for job in edge_lists, operators, thin_products, graphs, low_rank, causal_effects:
                job()
    if missed := sorted(set(kernels_not_compiled())):
        sys.exit(
            f"These kernels never ran with their bounds checked: {', '.join(missed)}. Add a line "
            "to a job in tests/kernel_workload.py that reaches each of them on small data."
        )

"""The manual's single-cell recipe, from an h5ad file of counts to the scores, against scanpy.

scanpy has the whole matrix in memory and uses ``covariance_eigh``, its fastest solver here.
"""

import os
import time

import numpy as np
import pandas as pd
import scipy.sparse as sp

from bench.harness import DATA

CELLS = int(os.environ.get("STREAMSVD_BENCH_CELLS", 500_000))
GENES, KEPT, K, TYPES = 20_000, 2000, 50, 60
TITLE = f"{CELLS:,} cells x {GENES:,} genes, from counts in h5ad to {K} scores, under a 1 GB limit"
FILE = DATA / f"cells-{CELLS}.h5ad"
STORE = FILE.with_suffix(".zarr")


def scores_file(contender):
    return DATA / f"cells-{CELLS}-{contender}.npy"


def prepare():
    import streamsvd as ss

    if not FILE.exists():
        write_counts()
    if not STORE.exists():
        ss.open(FILE).to_zarr(STORE)


def write_counts():
    """About 600 molecules a cell, from types of unequal size that each raise some genes."""
    import anndata

    rng, blocks, step = np.random.default_rng(0), [], 10_000
    raised = rng.random((TYPES, GENES)) < 0.02
    weights = rng.lognormal(0, 1.5, GENES) * np.where(
        raised, rng.lognormal(2, 0.7, raised.shape), 1
    )
    places = np.arange(0.5, 1 << 18) / (1 << 18)
    genes = np.array([np.searchsorted(np.cumsum(row) / row.sum(), places) for row in weights], "i4")
    shares = 1 / np.arange(5, TYPES + 5)
    for _ in range(CELLS // step):
        depths = rng.lognormal(np.log(560), 0.4, step).astype(int)
        types = np.repeat(rng.choice(TYPES, step, p=shares / shares.sum()), depths)
        drawn = genes[types, rng.integers(len(places), size=len(types))]
        offsets = np.append(0, np.cumsum(depths)).astype("i4")
        blocks.append(sp.csr_matrix((np.ones(len(drawn), "f4"), drawn, offsets), (step, GENES)))
        blocks[-1].sum_duplicates()
    cells = anndata.AnnData(sp.vstack(blocks, "csr"))
    cells.obs_names = [f"cell-{at}" for at in range(CELLS)]
    cells.write_h5ad(FILE)


def ours(path=FILE):
    import streamsvd as ss
    from streamsvd.inference import PCA

    start = time.perf_counter()
    with ss.config(memory_limit="1GB"):
        counts = ss.open(path)
        opened = time.perf_counter() - start
        scaled = counts.scale(rows=1e4 / counts.sum(axis=1).clip(1))
        mean = pd.Series(scaled.mean(axis=0))
        dispersion = np.log(scaled.var(axis=0) / mean)
        alike = dispersion.groupby(pd.cut(np.log1p(mean), 20), observed=True)
        excess = ((dispersion - alike.transform("mean")) / alike.transform("std")).fillna(1)
        variable = excess[mean > 0].nlargest(KEPT).index.sort_values()
        pca = PCA(K, standardize=True, clip=10, random_state=0)
        scores = np.asarray(pca.fit_transform(scaled[:, variable].map(np.log1p)))
    seconds = time.perf_counter() - start
    np.save(scores_file("streamsvd"), scores)
    return {"seconds": seconds, "seconds_to_open": opened}


def with_scanpy():
    import scanpy as sc

    start = time.perf_counter()
    cells = sc.read_h5ad(FILE)
    sc.pp.normalize_total(cells, target_sum=1e4)
    sc.pp.log1p(cells)
    sc.pp.highly_variable_genes(cells, n_top_genes=KEPT, subset=True)
    sc.pp.scale(cells, max_value=10)
    sc.pp.pca(cells, K, svd_solver="covariance_eigh")
    seconds = time.perf_counter() - start
    np.save(scores_file("scanpy"), cells.obsm["X_pca"])
    ours = np.load(scores_file("streamsvd"))
    each = [np.corrcoef(a, b)[0, 1] for a, b in zip(ours.T, cells.obsm["X_pca"].T, strict=True)]
    return {"seconds": seconds, "least_correlation_with_ours": float(np.abs(each).min())}


CONTENDERS = {
    "streamsvd": ours,
    "streamsvd, from its store": lambda: ours(STORE),
    "scanpy": with_scanpy,
}
TARGETS = {"scanpy": 2}

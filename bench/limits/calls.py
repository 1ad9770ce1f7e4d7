"""What is measured in Python. Each function gets the input's path and the sizes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import streamsvd as ss


def more_edges(_, nodes, edges):
    """A store of as many other edges, to append to."""
    ss.datasets.BlockModel(nodes, edges, seed=1).write("earlier.txt")
    ss.read_edgelist("earlier.txt", store="graph.zarr")


def eigh(path, k, **_):
    ss.eigh(ss.read_edgelist(path), k, tol=0.1, rng=0).to_zarr("result.zarr")


def four_calls(path, **_):
    def solve(_):
        return ss.svd(ss.read_edgelist(path), 10, tol=0.1, rng=0).s

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(solve, range(4)))


def clustering(path, k, **_):
    ss.inference.SpectralClustering(k, random_state=0).fit(ss.read_edgelist(path))


def embedding(path, asked, n, **_):
    A = ss.read_edgelist(path)
    model = ss.inference.SpectralEmbedding(9, tol=0.1, random_state=0).fit(A)
    model.neighbours(A.row_ids[:asked], n)


def pca(path, k, **_):
    model = ss.inference.PCA(k, random_state=0)
    model.fit_transform(path)
    model.score(path)


def impute(path, **_):
    table = ss.read_table(path)
    ss.inference.PCA(4, random_state=0).fit(table).impute(table)


def truncated_svd(path, k, **_):
    ss.inference.TruncatedSVD(k, random_state=0).fit_transform(path)


def intervals(path, rows, columns, **_):
    model = ss.inference.MatrixCompletion(random_state=0).fit(_ratings(path))
    model.predict_interval(model.row_ids_[:rows, None], model.col_ids_[:columns])


def recommender(path, asked, n, **_):
    model = ss.inference.Recommender(32, random_state=0).fit(_ratings(path))
    model.recommend(model.row_ids_[:asked], n)
    model.similar(model.col_ids_[:100], n)


def frame(path, **_):
    ss.read_table(path).to_frame()


def r_learner(path, covariates, **_):
    names = [f"x{at}" for at in range(covariates)]
    model = ss.causal.RLearner(0.5, random_state=0)
    model.fit(path, outcome="y", treatment="t", modifiers=names[:1], confounders=names[1:])


def dose_curve(path, covariates, **_):
    names = [f"x{at}" for at in range(covariates)]
    ss.causal.RLearner(0.5, random_state=0).fit(path, outcome="y", treatment="t", confounders=names)


def local_pce(path, covariates, strata, **_):
    roles = {"outcome": "y", "treatment": "z", "intermediate": "m"}
    pairs = np.random.default_rng(0).random((strata, 2))
    model = ss.causal.LocalPCE(ss.causal.GaussianCopula(0.5), random_state=0)
    model.fit(path, covariates=[f"x{at}" for at in range(covariates)], strata=pairs, **roles)


def _ratings(path):
    return ss.read_edgelist(path, weight="rating", bipartite=True)

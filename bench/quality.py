"""``python -m bench.quality``: clusterings of public and generated graphs, beside Leiden's."""

import random
import warnings
from itertools import combinations

import igraph
import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.sparse.linalg import eigsh
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import kneighbors_graph

import streamsvd as ss
from bench.graphs import adjacency
from bench.harness import PUBLIC_DATA
from bench.lfr import LFR
from bench.thesis.two_blocks import print_header, print_row
from streamsvd.inference import SpectralClustering

# The defaults were chosen with the first set in view, and not the second.
TUNED_ON = {
    "polblogs": ("edges.txt", "labels.txt"),
    "football": ("edges.txt", "labels.txt"),
    "email-eu-core": ("email-Eu-core.txt", "eu-core.clusters"),
    "cora": ("cora.cites", "labels.csv"),
    "pubmed": ("edges.txt", "labels.txt"),
    "lastfm-asia": ("lastfm_asia_edges.csv", "lastfm_asia_target.csv"),
    "minnesota": ("edges.txt", None),
    "asoiaf": ("asoiaf-all-edges.csv", None),
    "wiki-vote": ("Wiki-Vote.txt", None),
    "konect-opsahl-usairport": ("out.opsahl-usairport", None),
}
SET_ASIDE = {
    "eurosis": ("edges.txt.gz", "labels.csv"),
    "internet-as": ("edges.txt.gz", "labels.csv"),
    "blogcatalog": ("edges.txt.gz", "labels.csv"),
    "dblp": ("edges.txt.gz", "labels.csv"),
    "digits": None,
    "citeseer-linqs": ("citeseer.cites", None),
    "ca-grqc": ("CA-GrQc.txt", None),
}
PLANTED = [
    LFR(130_000),
    LFR(10_000, sizes=(20, 100)),
    LFR(50_000, sizes=(20, 100)),
    LFR(750_000, sizes=(10, 50)),
]
SEEDS = range(5)


def load(name):
    """The graph, and its publishers' label for each node: the first, if it has several."""
    if name == "digits":
        points, truth = load_digits(return_X_y=True)
        return ss.as_operator(adjacency(kneighbors_graph(points, 10).nonzero(), len(truth))), truth
    edges, labels = (TUNED_ON | SET_ASIDE)[name]
    A = ss.read_edgelist(PUBLIC_DATA / name / edges)
    if labels is None:
        return A, None
    table = pd.read_csv(PUBLIC_DATA / name / labels, sep=r"[\s,]+", header=None, engine="python")
    published = table.astype(str).groupby(0)[1].first()
    return A, published[A.row_ids.astype(str)].to_numpy()


def modularity(matrix, labels):
    members = sp.csr_array((np.ones(len(labels)), (np.arange(len(labels)), labels - min(labels))))
    shares = members.T @ matrix @ members / matrix.sum()
    return shares.trace() - shares.sum(axis=0) @ shares.sum(axis=1)


def leiden(matrix, seed, n_iterations=-1):
    """By default it runs until nothing improves. igraph counts a loop twice."""
    upper = sp.triu(matrix + matrix.T).tocoo()
    graph = igraph.Graph(matrix.shape[0], np.column_stack(upper.coords))
    weights = np.where(upper.row == upper.col, 0.5, 1) * upper.data
    random.seed(seed)
    found = graph.community_leiden("modularity", weights=weights, n_iterations=n_iterations)
    return np.array(found.membership)


def plain(matrix, k, seed):
    """The regularised Laplacian, unit rows and K-means (Qin and Rohe 2013)."""
    scale = sp.diags_array((matrix.sum(axis=1) + matrix.sum() / matrix.shape[0]) ** -0.5)
    vectors = eigsh(scale @ matrix @ scale, k, which="LA", tol=1e-4, rng=seed)[1]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    return KMeans(k, n_init=3, random_state=seed).fit_predict(vectors)


def ours(A, k, seed, **options):
    return SpectralClustering(k, random_state=seed, **options).fit(A).labels_


def agreement(truth, runs):
    return np.nan if truth is None else np.mean([adjusted_rand_score(truth, run) for run in runs])


def cells(figures):
    return ("" if np.isnan(figure) else f"{figure:.3f}" for figure in figures)


def unaided(names):
    print_header("graph", "nodes", "clusters", "Leiden's", "Q", "Leiden's", "ARI", "Leiden's")
    rows = []
    for name in names:
        A, truth = load(name)
        matrix = A.to_scipy().astype(float)
        both = [ours(A, "auto", seed) for seed in SEEDS], [leiden(matrix, seed) for seed in SEEDS]
        counts = (f"{np.mean([run.max() + 1 for run in runs]):,.0f}" for runs in both)
        qualities = [np.mean([modularity(matrix, run) for run in runs]) for runs in both]
        rows.append(qualities + [agreement(truth, runs) for runs in both])
        print_row(name, f"{A.shape[0]:,}", *counts, *cells(rows[-1]))
    print_row("mean", "", "", "", *cells(np.nanmean(rows, axis=0)))


def numbered(names):
    print_header("graph", "K", "Algorithm 2", "plain regularised", "default", "seeds agree")
    rows, published = [], {"method": "adjacency", "solver": ss.BlockKrylov()}
    for name in names:
        A, truth = load(name)
        if truth is not None:
            k, matrix = len(set(truth)), A.to_scipy().astype(float)
            runs = [ours(A, k, seed) for seed in SEEDS]
            scores = (
                agreement(truth, [ours(A, k, 0, **published)]) if name in TUNED_ON else np.nan,
                agreement(truth, [plain(matrix, k, seed) for seed in SEEDS[:2]]),
                agreement(truth, runs),
            )
            rows.append([*scores, min(adjusted_rand_score(*two) for two in combinations(runs, 2))])
            print_row(name, k, *cells(rows[-1]))
    print_row("mean", "", *cells(np.mean(rows, axis=0)))


def planted():
    print_header("nodes", "sizes", "planted", "found", "Leiden's", "ARI", "Leiden's")
    for model in PLANTED:
        matrix = adjacency(model.edges(), model.n_nodes)
        both = ours(matrix, "auto", 0), leiden(matrix, 0, n_iterations=2)
        counts = (f"{labels.max() + 1:,}" for labels in (model.labels, *both))
        scores = cells(agreement(model.labels, [labels]) for labels in both)
        print_row(f"{model.n_nodes:,}", "{:,} to {:,}".format(*model.sizes), *counts, *scores)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ss.errors.TieWarning)
    for table in (unaided, numbered):
        for names in (TUNED_ON, SET_ASIDE):
            table(names)
    planted()

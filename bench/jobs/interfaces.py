"""Each feature from a file, through each way of calling it, on a small and a larger input."""

import subprocess
import sys
import warnings
from functools import partial

import numpy as np

from bench.harness import DATA, best_of

TITLE = "From a file to a result: in a warm Python process, as a command, and on two workers"
SIZES = {"small": 1_000, "large": 300_000}


def files(size):
    return [DATA / f"interfaces-{size}{ending}" for ending in (".txt", "-ratings.csv", ".npy")]


def prepare():
    import pandas as pd

    from streamsvd.datasets import BlockModel

    for size, n_rows in SIZES.items():
        edges, ratings, dense = files(size)
        if dense.exists():
            continue
        BlockModel(n_rows, 15 * n_rows, 6, seed=3).write(edges)
        rng = np.random.default_rng(0)
        matrix = rng.normal(size=(n_rows, 4)) @ rng.normal(size=(4, 300))
        matrix = (matrix + rng.normal(size=matrix.shape)).astype(np.float32)
        users, items = np.nonzero(rng.random(matrix.shape) < 0.05)
        table = pd.DataFrame({"user": users, "item": items, "weight": matrix[users, items]})
        table.to_csv(ratings, index=False)
        np.save(dense, matrix)


def through_python():
    import streamsvd as ss
    from streamsvd.inference import PCA, MatrixCompletion, SpectralClustering, SpectralEmbedding

    warnings.simplefilter("ignore")
    read, seed = ss.read_edgelist, {"random_state": 0}
    features = {
        "svd": lambda paths: ss.svd(read(paths[0]), 6, rng=0),
        "cluster": lambda paths: SpectralClustering(6, **seed).fit(read(paths[0])),
        "embed": lambda paths: SpectralEmbedding(6, **seed).fit(read(paths[0])),
        "complete": lambda paths: MatrixCompletion(4, **seed).fit(read(paths[1], bipartite=True)),
        "pca": lambda paths: PCA(4, **seed).fit(ss.open(paths[2])),
    }
    return [
        {"case": f"{name}, {size}", "seconds": best_of(2, partial(feature, files(size)))[0]}
        for size in SIZES
        for name, feature in features.items()
    ]


def through_commands():
    features = {
        "svd": (0, 6),
        "cluster": (0, 6),
        "embed": (0, 6),
        "complete": (1, 4),
        "pca": (2, 4),
    }
    rows = []
    for size in SIZES:
        for name, (file, k) in features.items():
            line = [sys.executable, "-m", "streamsvd", name, files(size)[file], "-k", str(k), "-q"]
            seconds, _ = best_of(2, partial(subprocess.run, line, check=True))
            rows.append({"case": f"{name}, {size}", "seconds": seconds})
    return rows


def through_workers():
    from distributed import Client, LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster, Client(cluster):
        return through_python()


CONTENDERS = {"Python": through_python, "command": through_commands, "workers": through_workers}

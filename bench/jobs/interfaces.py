"""Each feature from a file, through each way of calling it, on a small and a larger input."""

import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import chdir, contextmanager
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np

from bench.harness import DATA, best_of

TITLE = "From a file to a result: in a warm Python process, as a command, and on two workers"
SIZES = {"small": 1_000, "large": 300_000}
ENDINGS = {
    "edges": ".txt",
    "more edges": "-more.txt",
    "ratings": "-ratings.csv",
    "dense": ".npy",
    "gaps": "-gaps.npy",
    "panel": "-panel.parquet",
}
SEED = {"random_state": 0}


def file(kind, size):
    return DATA / f"interfaces-{size}{ENDINGS[kind]}"


def prepare():
    import pandas as pd

    from streamsvd.datasets import BlockModel

    for size, n_rows in SIZES.items():
        if file("panel", size).exists():
            continue
        BlockModel(n_rows, 15 * n_rows, 6, seed=3).write(file("edges", size))
        BlockModel(n_rows, n_rows // 7, 6, seed=4).write(file("more edges", size))
        rng = np.random.default_rng(0)
        matrix = rng.normal(size=(n_rows, 4)) @ rng.normal(size=(4, 300))
        matrix = (matrix + rng.normal(size=matrix.shape)).astype(np.float32)
        users, items = np.nonzero(rng.random(matrix.shape) < 0.05)
        table = pd.DataFrame({"user": users, "item": items, "weight": matrix[users, items]})
        table.to_csv(file("ratings", size), index=False)
        np.save(file("dense", size), matrix)
        np.save(
            file("gaps", size), np.where(rng.random((n_rows, 40)) < 0.2, np.nan, matrix[:, :40])
        )
        a, b, c, noise = rng.normal(size=(4, n_rows))
        unit = rng.integers(n_rows // 20, size=n_rows)
        t, z = a + rng.normal(size=n_rows), rng.random(n_rows) < 1 / (1 + np.exp(-b))
        m = z + a + rng.normal(size=n_rows)
        columns = {"a": a, "b": b, "c": c, "t": t, "z": z, "m": m, "unit": unit.astype(str)}
        outcome = np.sin(t) + a * b + z + m + np.cos(unit) + noise
        pd.DataFrame(columns | {"y": outcome}).to_parquet(file("panel", size))


class Feature(NamedTuple):
    """The same work twice: `call` takes the path of the `input`, which `command` has as ``{}``."""

    input: str
    call: Callable
    command: str


def features(size):
    import streamsvd as ss
    from streamsvd import causal, inference

    more_edges = file("more edges", size)

    def graph(estimator, *arguments, **options):
        return lambda path: estimator(*arguments, **options, **SEED).fit(ss.read_edgelist(path))

    def ratings(estimator, *arguments):
        read = partial(ss.read_edgelist, bipartite=True)
        return lambda path: estimator(*arguments, **SEED).fit(read(path))

    def append(path):
        ss.read_edgelist(path, store="graph.zarr", overwrite=True)
        ss.read_edgelist(more_edges, store="graph.zarr", append=True)

    def dose(path, **roles):
        model = causal.RLearner(reference=0, **SEED)
        return model.fit(ss.read_table(path), outcome="y", treatment="t", **roles)

    def pce(path):
        roles = {"outcome": "y", "treatment": "z", "intermediate": "m", "covariates": list("abc")}
        model = causal.LocalPCE(causal.GaussianCopula(0.5), **SEED)
        return model.fit(ss.read_table(path), strata=[(1, 0)], **roles)

    def pca(path):
        return inference.PCA(4, **SEED).fit(ss.open(path))

    clustering, embedding = inference.SpectralClustering, inference.SpectralEmbedding
    dosing = "dose {} --outcome y --treatment t --reference 0 --confounders a,b,c"
    return {
        "ingest and append": Feature(
            "edges",
            append,
            f"ingest {{}} graph.zarr --overwrite; ingest {more_edges} graph.zarr --append",
        ),
        "svd": Feature(
            "edges", lambda path: ss.svd(ss.read_edgelist(path), 6, rng=0), "svd {} -k 6"
        ),
        "cluster": Feature("edges", graph(clustering, 6), "cluster {} -k 6"),
        "cluster, multilevel": Feature(
            "edges", graph(clustering, resolution=1), "cluster {} --resolution 1"
        ),
        "embed": Feature("edges", graph(embedding, 6), "embed {} -k 6"),
        "embed, diffusion": Feature(
            "edges", graph(embedding, 32, method="diffusion"), "embed {} -k 32 --method diffusion"
        ),
        "complete": Feature("ratings", ratings(inference.MatrixCompletion, 4), "complete {} -k 4"),
        "recommend": Feature("ratings", ratings(inference.Recommender), "recommend {}"),
        "pca": Feature("dense", pca, "pca {} -k 4"),
        "pca with gaps": Feature("gaps", pca, "pca {} -k 4"),
        "dose": Feature("panel", partial(dose, confounders=list("abc")), dosing),
        "dose, panel": Feature(
            "panel",
            partial(dose, confounders=[*"abc", "unit"], cluster="unit"),
            f"{dosing},unit --cluster unit",
        ),
        "pce": Feature(
            "panel",
            pce,
            "pce {} --outcome y --treatment z --intermediate m --covariates a,b,c "
            "--copula gaussian:0.5 --stratum 1,0",
        ),
    }


def each_case(measure):
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(dir=DATA) as folder, chdir(folder):
        return [
            {"case": f"{name}, {size}"} | measure(feature, file(feature.input, size))
            for size in SIZES
            for name, feature in features(size).items()
        ]


def timed_call(feature, path):
    return {"seconds": best_of(2, partial(feature.call, path))[0]}


@contextmanager
def timing_tasks():
    """A list that gains the duration of every task."""
    from streamsvd.operators import compressed_rows
    from streamsvd.runtime import scheduler

    durations = []

    def timing(module, name):
        function = getattr(module, name)

        def timed(*arguments):
            seconds, result = best_of(1, partial(function, *arguments))
            durations.append(seconds)
            return result

        return mock.patch.object(module, name, timed)

    # With one thread, a filter's terms are called directly.
    with timing(scheduler, "_run_task"), timing(compressed_rows, "_term"):
        yield durations


def through_python():
    return each_case(timed_call)


def through_one_thread():
    """Also the share of the time that is outside tasks, which no number of threads shortens."""
    import streamsvd as ss

    def measure(feature, path):
        first, _ = best_of(1, partial(feature.call, path))
        with timing_tasks() as durations:
            seconds, _ = best_of(1, partial(feature.call, path))
        outside = f"{1 - sum(durations) / seconds:.0%}"
        return {"seconds": min(first, seconds), "outside_tasks": outside}

    with ss.config(threads=1):
        return each_case(measure)


def through_commands():
    def run(feature, path):
        for line in feature.command.split(";"):
            words = [word.format(path) for word in line.split()]
            subprocess.run([sys.executable, "-m", "streamsvd", *words, "-q"], check=True)

    return each_case(lambda *case: {"seconds": best_of(2, partial(run, *case))[0]})


def through_workers():
    from distributed import Client, LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster, Client(cluster):
        return through_python()


CONTENDERS = {
    "Python": through_python,
    "one thread": through_one_thread,
    "command": through_commands,
    "workers": through_workers,
}

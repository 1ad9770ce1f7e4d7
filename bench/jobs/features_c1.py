"""Features of a million nodes. The peers are timed with the graph already in memory.

A peer is stopped after `STREAMSVD_BENCH_PATIENCE` seconds, and its time is then a lower bound.
"""

import os
import signal
import time
from functools import partial

import numpy as np

from bench import features, graphs, lfr
from bench.harness import DATA

TITLE = "128 features of C1 from its store, in 2 GB"
TARGETS = {"ProNE": 2, "scikit-network": 2}
MODEL, K = lfr.MODELS["C1"], 128
PATIENCE = int(os.environ.get("STREAMSVD_BENCH_PATIENCE", 600))
SCORED = 20_000


def prepare():
    lfr.store("C1")


def keep(contender, ids, points):
    """The first ids are a random sample of the nodes."""
    np.savez(DATA / f"C1-features-{contender}.npz", ids=ids[:SCORED], points=points[:SCORED])


def ours():
    import streamsvd as ss
    from streamsvd.inference import SpectralEmbedding

    with ss.config(memory_limit="2GB"):
        start, A = time.perf_counter(), ss.open(lfr.store("C1"))
        found = SpectralEmbedding(K, method="diffusion", random_state=0).fit(A)
        seconds = time.perf_counter() - start
        keep("streamsvd", A.row_ids, found.embedding_)
    return {"seconds": seconds, "passes": found.n_passes_}


def peer(contender, method):
    def give_up(*_):
        raise TimeoutError

    matrix = graphs.adjacency(MODEL.edges(), MODEL.n_nodes)
    (DATA / f"C1-features-{contender}.npz").unlink(missing_ok=True)
    method(matrix[:5000, :5000], 2, 0)  # imports are not timed
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(PATIENCE)
    start = time.perf_counter()
    try:
        points = method(matrix, K, 0)
    except TimeoutError:
        return {"seconds": time.perf_counter() - start, "stopped": "unfinished"}
    signal.alarm(0)
    seconds = time.perf_counter() - start
    keep(contender, np.arange(MODEL.n_nodes), points)
    return {"seconds": seconds}


def score(contender):
    """With 1,500 classes, the classifier is the nearest of 10,000 labelled nodes."""
    from sklearn.neighbors import KNeighborsClassifier

    if not (path := DATA / f"C1-features-{contender}.npz").exists():
        return {}
    saved = np.load(path)
    points, labels = np.split(saved["points"], 2), np.split(MODEL.labels[saved["ids"]], 2)
    fitted = KNeighborsClassifier(1).fit(points[0], labels[0])
    return {"F1": f"{fitted.score(points[1], labels[1]):.3f}"}


CONTENDERS = {
    "streamsvd": ours,
    "ProNE": partial(peer, "ProNE", features.prone),
    "scikit-network": partial(peer, "scikit-network", features.scikit_network),
}

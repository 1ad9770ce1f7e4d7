"""Text to clusters as one process: our command, and the best in-memory pipeline."""

import time
from collections import Counter

import numpy as np

from bench import graphs
from bench.harness import DATA

LABELS = DATA / "labels.csv"


def command(name, *options):
    size = graphs.SIZES[name][1]
    return timed_command(graphs.text_file(name), size, "-k", str(graphs.N_BLOCKS), *options)


def timed_command(text, n_edges, *options):
    """Run ``streamsvd cluster``. Return the nanoseconds an edge that each kind of task took."""
    from streamsvd.cli import main
    from streamsvd.runtime.progress import Progress

    seconds, start = Counter(), Progress.start
    current = ["other", time.perf_counter()]

    def timed_start(self, stage, *rest):
        now = time.perf_counter()
        seconds[current[0]] += now - current[1]
        current[:] = stage, now
        start(self, stage, *rest)

    Progress.start = timed_start
    LABELS.unlink(missing_ok=True)
    arguments = [str(text), "-o", str(LABELS)]
    main(["cluster", *arguments, "--quiet", *options], standalone_mode=False)
    seconds[current[0]] += time.perf_counter() - current[1]
    each = {stage: total / n_edges * 1e9 for stage, total in seconds.most_common()}
    stages = " + ".join(f"{stage} {ns:.0f}" for stage, ns in each.items() if ns >= 1)
    return {"ns_an_edge": sum(each.values()), "of_which": stages}


def in_memory(name):
    import polars as pl
    from scipy.sparse.linalg import eigsh
    from sklearn.cluster import KMeans

    schema = {"source": pl.Int32, "target": pl.Int32}
    edges = pl.read_csv(graphs.text_file(name), separator="\t", has_header=False, schema=schema)
    ends = [column.to_numpy() for column in edges]
    del edges
    n_nodes = int(max(end.max() for end in ends)) + 1  # the ids are known to be positions
    matrix = graphs.adjacency(ends, n_nodes)
    del ends
    vectors = eigsh(graphs.regularised(matrix), graphs.N_BLOCKS, tol=1e-2, rng=0)[1]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)
    labels = KMeans(graphs.N_BLOCKS, n_init=1, random_state=0).fit_predict(vectors)
    pl.DataFrame({"id": np.arange(n_nodes), "cluster": labels}).write_csv(LABELS)


def agreement(model):
    """The adjusted Rand index of the labels last written, against the planted blocks."""
    import polars as pl
    from sklearn.metrics import adjusted_rand_score

    found = pl.read_csv(LABELS)
    planted = model.labels[found["id"].to_numpy()]
    return {"ARI": f"{adjusted_rand_score(planted, found['cluster'].to_numpy()):.4f}"}

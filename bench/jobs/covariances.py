"""What the covariances of all rows cost, beside the solve that they follow."""

import time
import warnings
from functools import partial

from bench import graphs

TITLE = "G1 adjacency embedding in 10 dimensions: covariances of all rows, beside the solve"
TARGETS = {"the solve": 1}
prepare = partial(graphs.store, "G1")


def measure(plugin):
    import streamsvd as ss
    from streamsvd.inference import SpectralEmbedding

    warnings.simplefilter("ignore")  # G1's hubs are outside the theory, at the same cost
    A, rounds = ss.open(graphs.store("G1")), []
    for _ in range(2):
        start = time.perf_counter()
        fitted = SpectralEmbedding(graphs.N_BLOCKS, plugin=plugin or "general", random_state=0)
        fitted.fit(A)
        if plugin:
            start = time.perf_counter()
            fitted.covariance()
        rounds.append(time.perf_counter() - start)
    return {"seconds": min(rounds)} | ({} if plugin else {"passes": fitted.n_passes_})


CONTENDERS = {
    "covariances": partial(measure, "general"),
    "covariances, graph plug-in": partial(measure, "graph"),
    "the solve": partial(measure, None),
}

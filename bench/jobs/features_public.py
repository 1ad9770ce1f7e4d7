"""Node features of labelled graphs. Small graphs are noisy, so theirs are means of five runs."""

import time
from functools import partial

import numpy as np

from bench import features
from bench.quality import TUNED_ON

TITLE = "Node features of the public graphs on which the defaults were chosen, in CPU seconds"
METHODS = {
    "streamsvd": features.diffusion,
    "ProNE": features.prone,
    "scikit-network": features.scikit_network,
}


def prepare():
    """The graphs are public files."""


def measure(method, name):
    ids, matrix = features.simple_graph(name)
    members, k = features.memberships(name, ids), features.dimensions(len(ids))
    runs, splits = (5, 10) if len(ids) < 5000 else (1, 3)
    seconds, f1, auc = [], [], []
    for seed in range(runs):
        rest, *pairs = features.hold_out(matrix, seed)
        auc.append(features.link_auc(method(rest, k, seed), *pairs))
        start = time.process_time()
        found = method(matrix, k, seed)
        seconds.append(time.process_time() - start)
        f1 += [features.micro_f1(found, members, splits * seed + at) for at in range(splits)]
    scores = {"F1": f"{np.mean(f1):.3f}", "AUC": f"{np.mean(auc):.3f}"}
    return {"case": f"{name}, {k} features", "seconds": min(seconds)} | scores


def contenders(graphs):
    def measure_all(method):
        return [measure(method, name) for name in features.FILES if name in graphs]

    return {name: partial(measure_all, method) for name, method in METHODS.items()}


CONTENDERS = contenders(TUNED_ON)

"""``python -m bench.continuity``: the nodes that keep their number after 1% more edges."""

import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp

import streamsvd as ss
from bench.quality import SET_ASIDE, TUNED_ON, load
from bench.thesis.two_blocks import print_header, print_row
from streamsvd.inference import SpectralClustering

SEEDS = range(3)
NUMBER = 10


def two_days(A, seed):
    """The graph without a random 1% of its edges, and with them. Some nodes are new."""
    upper = sp.triu(A.to_scipy()).tocoo()
    edges = pd.DataFrame({"source": upper.row, "target": upper.col, "weight": upper.data})
    edges = edges if A.weighted else edges.drop(columns="weight")
    return ss.read_edgelist(edges.sample(frac=0.99, random_state=seed)), ss.read_edgelist(edges)


def kept(before, after):
    both = before.to_frame().merge(after.to_frame(), on="id")
    return (both["cluster_x"] == both["cluster_y"]).mean()


def figures(days, k, seed):
    """The shares kept without a start and with one, and the start's gain in modularity."""
    model = partial(SpectralClustering, k, random_state=seed)
    before, cold = (model().fit(day) for day in days)
    warm = model().fit(days[1], start=before)
    return kept(before, cold), kept(before, warm), warm.modularity_ - cold.modularity_


def main(names):
    warnings.simplefilter("ignore")
    titles = "kept, no start", "kept", "gain in Q"
    print_header("graph", *titles, *(f"{title}, K = {NUMBER}" for title in titles))
    for name in names or TUNED_ON | SET_ASIDE:
        A = load(name)[0]
        pairs = [two_days(A, seed) for seed in SEEDS]
        row = [
            np.mean([figures(days, k, seed) for seed, days in enumerate(pairs)], axis=0)
            for k in ("auto", NUMBER)
        ]
        print_row(name, *(f"{figure:.3f}" for figure in np.concatenate(row)))


if __name__ == "__main__":
    main(sys.argv[1:])

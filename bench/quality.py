"""``python -m bench.quality``: adjusted Rand index on six public graphs, over five seeds."""

import re

import numpy as np
from sklearn.metrics import adjusted_rand_score

import streamsvd as ss
from bench.harness import PUBLIC_DATA
from bench.thesis.two_blocks import print_header, print_row
from streamsvd.inference import SpectralClustering

GRAPHS = {
    "polblogs": ("edges.txt", "labels.txt"),
    "football": ("edges.txt", "labels.txt"),
    "email-eu-core": ("email-Eu-core.txt", "eu-core.clusters"),
    "cora": ("cora.cites", "labels.csv"),
    "pubmed": ("edges.txt", "labels.txt"),
    "lastfm-asia": ("lastfm_asia_edges.csv", "lastfm_asia_target.csv"),
}
VARIANTS = {
    "Algorithm 2": {"method": "adjacency", "solver": ss.BlockKrylov()},
    "no refinement": {"max_refinements": 0},
    "default": {},
}
SEEDS = range(5)


def load(name):
    """The graph, and its publishers' label for each node."""
    edges, labels = (PUBLIC_DATA / name / file for file in GRAPHS[name])
    A = ss.read_edgelist(edges)
    published = dict(re.split(r"[\s,]+", line) for line in labels.read_text().splitlines())
    return A, [published[str(node)] for node in A.row_ids]


def score(A, truth, options):
    """Unlabelled nodes count as one more cluster."""
    fits = (SpectralClustering(len(set(truth)), random_state=s, **options).fit(A) for s in SEEDS)
    return np.mean([adjusted_rand_score(truth, fit.labels_) for fit in fits])


def main():
    print_header("graph", "nodes", "K", *VARIANTS)
    scores = []
    for name in GRAPHS:
        A, truth = load(name)
        scores.append([score(A, truth, options) for options in VARIANTS.values()])
        print_row(name, f"{len(truth):,}", len(set(truth)), *(f"{s:.3f}" for s in scores[-1]))
    print_row("mean", "", "", *(f"{s:.3f}" for s in np.mean(scores, axis=0)))


if __name__ == "__main__":
    main()

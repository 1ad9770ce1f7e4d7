"""Node features judged by what people use them for, and the peers that make them."""

import numpy as np
import pandas as pd
import scipy.sparse as sp

from bench.graphs import adjacency
from bench.harness import PUBLIC_DATA
from bench.quality import SET_ASIDE, TUNED_ON

FILES = {name: files for name, files in (TUNED_ON | SET_ASIDE).items() if files and files[1]}


def simple_graph(name):
    """The ids, and the adjacency matrix without direction, weights or loops."""
    import streamsvd as ss

    A = ss.read_edgelist(PUBLIC_DATA / name / (TUNED_ON | SET_ASIDE)[name][0])
    matrix = A.to_scipy()
    return A.row_ids, adjacency(sp.triu(matrix + matrix.T, 1).nonzero(), A.shape[0])


def memberships(name, ids):
    """Whether each node has each label. A node may have several."""
    path = PUBLIC_DATA / name / FILES[name][1]
    table = pd.read_csv(path, sep=r"[\s,]+", header=None, engine="python").astype(str)
    table = table[table[0].isin(ids.astype(str))]
    return pd.get_dummies(table[1]).groupby(table[0]).any().loc[ids.astype(str)].to_numpy()


def dimensions(n_nodes):
    return 128 if n_nodes > 5000 else 32 if n_nodes > 500 else 16


def micro_f1(features, members, seed):
    """Of logistic regression on half the nodes. Each of the rest gets as many labels as it has."""
    from sklearn.linear_model import LogisticRegression

    train, test = np.array_split(np.random.default_rng(seed).permutation(len(members)), 2)
    nodes, labels = members[train].nonzero()
    features = features.astype(np.float32)
    model = LogisticRegression(max_iter=1000).fit(features[train[nodes]], labels)
    ranked = model.classes_[np.argsort(-model.predict_proba(features[test]))]
    right = np.take_along_axis(members[test], ranked, axis=1)
    counts = members[test].sum(axis=1)
    return right[np.arange(ranked.shape[1]) < counts[:, None]].sum() / counts.sum()


def hold_out(matrix, seed):
    """The graph less a fifth of its edges, those edges, and as many pairs that are not edges.

    Nodes left with no edge are dropped, since no method can say anything of them.
    """
    rng, edges = np.random.default_rng(seed), np.array(sp.triu(matrix).nonzero())
    held = rng.random(edges.shape[1]) < 0.2
    known, n_nodes = np.unique(edges[:, ~held]), matrix.shape[0]
    rest, hidden = (adjacency(edges.T[part], n_nodes)[known][:, known] for part in (~held, held))
    links = np.array(sp.triu(hidden).nonzero())
    pairs = rng.integers(len(known), size=(2, 2 * links.shape[1]))
    absent = ((rest + hidden)[*pairs] == 0) & (pairs[0] != pairs[1])
    return rest, links, pairs[:, absent][:, : links.shape[1]]


def link_auc(features, links, others):
    """How often a held-out edge has a greater inner product than a pair that is no edge."""
    from sklearn.metrics import roc_auc_score

    first, second = features[np.hstack([links, others])]
    return roc_auc_score(np.arange(len(first)) < links.shape[1], np.sum(first * second, axis=1))


def diffusion(matrix, k, seed):
    from streamsvd.inference import SpectralEmbedding

    return SpectralEmbedding(k, method="diffusion", random_state=seed).fit_transform(matrix)


def prone(matrix, k, seed):
    """The two stages of nodevectors' ProNE, with the paper's settings."""
    from nodevectors import ProNE

    np.random.seed(seed)  # noqa: NPY002 (it takes no generator)
    matrix = sp.csr_matrix(matrix)
    first = ProNE.pre_factorization(matrix, k, exponent=0.75)
    return ProNE.chebyshev_gaussian(matrix, first, k, step=10, mu=0.2, theta=0.5)


def scikit_network(matrix, k, seed):
    from sknetwork.embedding import Spectral

    return Spectral(k).fit_transform(sp.csr_matrix(matrix, dtype=float))

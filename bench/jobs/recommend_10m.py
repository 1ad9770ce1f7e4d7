"""Ten million generated clicks in memory, against implicit's ALS.

A fifth of the clicks of every 14th user are held out. implicit's penalty and confidence are near
those that our search finds, and it stops at the iteration of its best recall on them. Our defaults
include that search; the second row is given what it found.
"""

import numpy as np
import scipy.sparse as sp

from bench.clicks import TEN_MILLION
from bench.harness import DATA
from bench.jobs.recommend_public import fit_implicit, fit_ours, fit_popularity, timed

TITLE = "Top-10 model from 10 million clicks in memory, to implicit's recall"
FILE = DATA / "clicks-10M.npz"


def prepare():
    if not FILE.exists():
        np.savez(FILE, *TEN_MILLION.whole())


def split():
    users, items = np.load(FILE).values()
    held = (np.random.default_rng(0).random(len(users)) < 0.2) & (users % 14 == 0)
    shape, ones = (TEN_MILLION.users, TEN_MILLION.items), np.ones(len(users), "f4")
    return [sp.csr_matrix((ones[at], (users[at], items[at])), shape) for at in (~held, held)]


def contender(fit, **settings):
    def run():
        train, test = split()
        fit(train[:300], **settings)  # loads the compiled code
        seconds, recall = timed(lambda X: fit(X, **settings), train, test)
        return {"seconds": seconds, "recall": recall}

    return run


CONTENDERS = {
    "streamsvd, defaults": contender(fit_ours),
    "streamsvd, settings given": contender(
        fit_ours, rank=64, penalty=1.54, confidence=2.0, validation_fraction=0
    ),
    "implicit, tuned": contender(
        fit_implicit, factors=128, regularization=100, alpha=4, iterations=4
    ),
    "implicit, 64 factors": contender(
        fit_implicit, factors=64, regularization=100, alpha=4, iterations=5
    ),
    "popularity": contender(fit_popularity),
}
TARGETS = {"implicit, tuned": 2}

"""Ten million generated ratings in memory, every tenth held out, against Surprise's SVD.

Surprise has one thread, and its time leaves out building its training set. Its settings were the
best of a search on the held-out ratings. Our first row stops at Surprise's error or below.
"""

import warnings

import numpy as np
import pandas as pd
import scipy.sparse as sp

from bench.harness import DATA
from bench.jobs.completion_movielens import fit_ours, fit_surprise
from bench.ratings import TEN_MILLION

TITLE = "Completion of 10 million ratings in memory, to Surprise's RMSE"
FILE = DATA / "ratings-10M.npz"
TUNED = {"n_factors": 20, "n_epochs": 20, "lr_all": 0.007, "reg_all": 0.015, "init_std_dev": 0.05}


def prepare():
    if not FILE.exists():
        np.savez(FILE, *TEN_MILLION.whole())


def split():
    ratings = pd.DataFrame(
        dict(zip(["user", "item", "rating"], np.load(FILE).values(), strict=True))
    )
    held = ratings.index % 10 == 0
    return ratings[~held], ratings[held]


def ours(**settings):
    train, test = split()
    warnings.simplefilter("ignore")  # of stopping early, and of a few users without ratings
    return fit_ours(sp.csr_array((train.rating, (train.user, train.item))), test, **settings)


CONTENDERS = {
    "streamsvd, max_iter=3": lambda: ours(max_iter=3),
    "streamsvd, defaults": ours,
    "Surprise, tuned": lambda: fit_surprise(*split(), **TUNED),
}
TARGETS = {"Surprise, tuned": 5}

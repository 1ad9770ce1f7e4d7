"""MovieLens small with every tenth row held out, from five offsets, against Surprise's SVD."""

import time

import numpy as np
import pandas as pd

from bench.harness import PUBLIC_DATA, best_of

TITLE = "Completion of MovieLens small, every tenth row held out"
FILE = PUBLIC_DATA / "movielens-small" / "ratings.csv"
OFFSETS = range(5)
# The best of a search on the first split's held-out rows.
TUNED = {"n_factors": 150, "n_epochs": 60, "lr_all": 0.01, "reg_all": 0.07, "init_std_dev": 0.02}


def prepare():
    if not FILE.exists():
        raise SystemExit(f"{FILE} is missing: set STREAMSVD_DATA to the folder of public data")


def splits():
    ratings = pd.read_csv(FILE, usecols=["userId", "movieId", "rating"])
    for offset in OFFSETS:
        held = ratings.index % 10 == offset
        yield f"from row {offset}", ratings[~held], ratings[held]


def rmse(estimates, truth):
    return np.sqrt(np.mean((np.asarray(estimates) - truth) ** 2))


def fit_surprise(train, test, **settings):
    """Its time to fit, once its own data structure is built, and its error."""
    import surprise

    data = surprise.Dataset.load_from_df(train, surprise.Reader(rating_scale=(0.5, 5)))
    trainset, start = data.build_full_trainset(), time.perf_counter()
    model = surprise.SVD(random_state=0, **settings).fit(trainset)
    seconds = time.perf_counter() - start
    estimates = [model.predict(*pair).est for pair in test.iloc[:, :2].to_numpy().tolist()]
    return {"seconds": seconds, "rmse": rmse(estimates, test.rating)}


def fit_ours(A, test, repeats=2, **settings):
    from streamsvd.inference import MatrixCompletion

    seconds, model = best_of(repeats, lambda: MatrixCompletion(random_state=0, **settings).fit(A))
    pairs = test.iloc[:, 0], test.iloc[:, 1]
    lower, upper = model.predict_interval(*pairs, level=0.9)
    figures = {"rmse": rmse(model.predict(*pairs), test.rating), "rank": model.rank_}
    return {"seconds": seconds, "coverage_90": test.rating.between(lower, upper).mean()} | figures


def ours():
    from streamsvd import read_edgelist

    return [
        {"case": case} | fit_ours(read_edgelist(train, bipartite=True, weight="rating"), test)
        for case, train, test in splits()
    ]


def surprise_with(**settings):
    return lambda: [{"case": case} | fit_surprise(*data, **settings) for case, *data in splits()]


CONTENDERS = {
    "streamsvd": ours,
    "Surprise, tuned": surprise_with(**TUNED),
    "Surprise, defaults": surprise_with(),
}

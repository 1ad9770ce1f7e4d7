"""Top-10 lists on public data, with a random fifth of the entries held out, against implicit's ALS.

Recall is a mean over three splits. implicit's settings are the best of a search on the held-out
entries of the first (`python -m bench.jobs.recommend_public` repeats it). It is given log(1 +
value) for confidence. All six data sets were in view while our defaults were chosen;
`recommend_set_aside` has others.
"""

import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp

from bench.harness import PUBLIC_DATA

TITLE = "Top-10 lists on public data, a fifth of the entries held out"
SPLITS = range(3)
TEXT = {"sep": r"\s+", "header": None, "comment": "%"}
FILES = {
    "filmtrust": ("filmtrust/ratings.txt", TEXT),
    "lastfm-plays": ("lastfm-plays/plays.tsv.gz", TEXT),
    "movielens-small": ("movielens-small/ratings.csv", {}),
    "wiki-vote": ("wiki-vote/Wiki-Vote.txt", {"sep": r"\s+"}),
    "email-eu-core": ("email-eu-core/email-Eu-core.txt", TEXT),
    "us-airports": ("konect-opsahl-usairport/out.opsahl-usairport", TEXT),
}
# Factors, regularization and alpha. The search for wiki-vote stopped at 128 factors.
TUNED = {
    "filmtrust": (128, 40, 5),
    "lastfm-plays": (256, 40, 8),
    "movielens-small": (256, 40, 12.8),
    "wiki-vote": (128, 40, 12.8),
    "email-eu-core": (256, 15.6, 5),
    "us-airports": (256, 25, 20.5),
}


def prepare():
    if not PUBLIC_DATA.is_dir():
        raise SystemExit("Set STREAMSVD_DATA to the folder of public data")


def split(name, file, seed):
    """Training values, and the held-out pairs; of filmtrust, those that are rated 3 or more."""
    path, options = file
    frame = pd.read_csv(PUBLIC_DATA / path, **options)
    frame = frame.drop_duplicates(list(frame.columns[:2]))
    users, items = (pd.factorize(frame.iloc[:, at])[0].astype(np.int32) for at in (0, 1))
    values = frame.iloc[:, 2].to_numpy("f4") if frame.shape[1] > 2 else np.ones(len(frame), "f4")
    held = np.random.default_rng(seed).random(len(frame)) < 0.2
    wanted = held & (values >= 3) if name == "filmtrust" else held
    shape = users.max() + 1, items.max() + 1
    return [sp.csr_matrix((values[at], (users[at], items[at])), shape) for at in (~held, wanted)]


def recall(left, right, train, test):
    """Recall@10 of the scores ``left @ right.T``, over users with entries on both sides."""
    users, shares = np.flatnonzero(np.diff(train.indptr) * np.diff(test.indptr)), []
    for block in np.array_split(users, len(users) // 200 + 1):
        scores, wanted = left[block] @ right.T, test[block].toarray() > 0
        scores[train[block].nonzero()] = -np.inf
        best = np.argpartition(scores, -10)[:, -10:]
        shares.append(np.take_along_axis(wanted, best, 1).sum(axis=1) / wanted.sum(axis=1))
    return np.concatenate(shares).mean()


def fit_ours(train, **settings):
    from streamsvd.inference import Recommender

    warnings.filterwarnings("ignore", ".*no positive entry")
    model = Recommender(random_state=0, **settings).fit(train)
    return model.row_factors_, model.col_factors_


def fit_implicit(train, factors, regularization, alpha, iterations=15):
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    if train.data.min() < train.data.max():
        train = train.log1p()
        train.data /= train.data.mean()
    with threadpool_limits(1, "blas"):  # as it asks, since it has threads of its own
        model = AlternatingLeastSquares(
            factors, regularization, alpha, iterations=iterations, random_state=0
        )
        model.fit(train, show_progress=False)
    return model.user_factors, model.item_factors


def fit_popularity(train):
    return np.ones((train.shape[0], 1)), train.getnnz(axis=0)[:, None]


def timed(fit, train, test):
    start = time.perf_counter()
    factors = fit(train)
    return time.perf_counter() - start, recall(*factors, train, test)


def on_each(files, fit):
    def cases():
        for name, file in files.items():
            runs = [timed(partial(fit, name), *split(name, file, seed)) for seed in SPLITS]
            seconds, recalls = np.transpose(runs)
            yield {"case": name, "seconds": seconds.min(), "recall": recalls.mean()}

    return lambda: list(cases())


def tune(name, file):
    """Change one of implicit's settings at a time, until no change raises the recall."""
    train, test = split(name, file, 0)
    strides, best, found = np.diag([2, 1.6, 1.6]).clip(1), (64, 40.0, 8.0), {}
    while True:
        around = [np.multiply(best, step**way) for step in strides for way in (0, 1, -1)]
        for settings in {(int(k), *np.round(rest, 1).tolist()) for k, *rest in around}:
            if settings not in found and 4 <= settings[0] <= 256:
                found[settings] = recall(*fit_implicit(train, *settings), train, test)
        if found[top := max(found, key=found.get)] <= found[best]:
            return best
        best = top


def contenders(files, tuned):
    return {
        "streamsvd": on_each(files, lambda _, train: fit_ours(train)),
        "implicit, tuned": on_each(files, lambda name, train: fit_implicit(train, *tuned[name])),
        "popularity": on_each(files, lambda _, train: fit_popularity(train)),
    }


CONTENDERS = contenders(FILES, TUNED)

if __name__ == "__main__":
    for data_set, file in FILES.items():
        print(data_set, tune(data_set, file), flush=True)

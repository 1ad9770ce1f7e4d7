"""A hundred million generated clicks, from a store, under a memory limit."""

import warnings

import numpy as np

from bench.clicks import HUNDRED_MILLION
from bench.harness import DATA

TITLE = "Top-10 model from 100 million clicks with the defaults, under a 1 GB limit, whole process"
STORE = DATA / "clicks-100M.zarr"


def prepare(clicks=HUNDRED_MILLION):
    from streamsvd.ingest.pipeline import ingest_blocks

    def block(index):
        users, items = clicks.block(index)
        return [(users, items, np.ones(len(users), "f4"))]

    if not STORE.exists():
        loaders = [lambda index=index: block(index) for index in range(clicks.n_blocks)]
        shape = clicks.users, clicks.items
        ingest_blocks(shape, loaders, n_entries=clicks.count, dtype="float32", store=STORE)


def ours():
    import streamsvd as ss
    from streamsvd.inference import Recommender

    warnings.filterwarnings("ignore", ".*(no positive entry|nothing to go on)")
    with ss.config(memory_limit="1GB"):
        model = Recommender(random_state=0).fit(ss.open(STORE))
        model.recommend(range(0, model.shape_[0], 100))
    scores = model.validation_
    figures = {"rank": model.rank_, "passes": model.n_passes_, "recall": scores.recall}
    return figures | {"popularity_recall": scores.popularity_recall}


CONTENDERS = {"streamsvd": ours}

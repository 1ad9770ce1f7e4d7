"""A hundred million generated ratings, from a store, under a memory limit."""

import warnings

from bench.harness import DATA
from bench.ratings import HUNDRED_MILLION

TITLE = "Completion of 100 million ratings with the defaults, under a 1 GB limit, whole process"
STORE = DATA / "ratings-100M.zarr"


def prepare(ratings=HUNDRED_MILLION, store=STORE):
    from streamsvd.ingest.pipeline import ingest_blocks

    if not store.exists():
        loaders = [lambda index=index: [ratings.block(index)] for index in range(ratings.n_blocks)]
        shape = ratings.users, ratings.items
        ingest_blocks(shape, loaders, n_entries=ratings.count, dtype="float32", store=store)


def ours(store=STORE, memory_limit="1GB"):
    import streamsvd as ss
    from streamsvd.inference import MatrixCompletion

    warnings.filterwarnings("ignore", ".*(no observed entry|nothing to go on)")
    with ss.config(memory_limit=memory_limit):
        model = MatrixCompletion(random_state=0).fit(ss.open(store))
        model.recommend(range(0, model.shape_[0], 100), by="rating")
    scores = model.validation_
    figures = {"rank": model.rank_, "passes": model.n_passes_, "rmse": scores.rmse}
    return figures | {"coverage_90": scores.coverage[0.9]}


CONTENDERS = {"streamsvd": ours}

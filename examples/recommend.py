"""Recommend films from a file of ratings, with intervals.

    python examples/recommend.py [ratings.csv]

The file has MovieLens's columns userId, movieId and rating. Without one, ratings are generated.
"""

import sys

import numpy as np
import pandas as pd

import streamsvd as ss
from streamsvd.inference import MatrixCompletion


def generated_ratings(n_users=2000, n_films=500):
    rng = np.random.default_rng(0)
    users, films = np.nonzero(rng.random((n_users, n_films)) < 0.08)
    tastes, traits = rng.normal(size=(n_users, 4)), rng.normal(0, 0.35, (n_films, 4))
    liking = rng.normal(3.3, 0.4, n_films)[films] + np.sum(tastes[users] * traits[films], axis=1)
    stars = np.clip(np.round(2 * rng.normal(liking, 0.5)) / 2, 0.5, 5)
    return pd.DataFrame({"userId": users, "movieId": films, "rating": stars})


source = sys.argv[1] if len(sys.argv) > 1 else generated_ratings()
R = ss.read_edgelist(source, bipartite=True, source="userId", target="movieId", weight="rating")
model = MatrixCompletion(random_state=0).fit(R)
print(f"Rank {model.rank_}. {model.validation_}.\n")

# A visitor who loves the three films that a typical user would, and is not in the file.
favourites = model.recommend("nobody in particular", n=3, allow_unseen=True)["column"]
model.fold_in("visitor", favourites, 5.0)

best = model.recommend([model.row_ids_[0], "visitor"], n=5)
best["lower"], best["upper"] = model.predict_interval(best["row"], best["column"], level=0.8)
print(best.round(2).to_string(index=False))

import numpy as np
import pandas as pd
import pytest

import streamsvd as ss
from streamsvd.inference import MatrixCompletion, Recommender
from streamsvd.inference.lowrank.questions import as_matrix


@pytest.mark.parametrize("kind", [MatrixCompletion, Recommender])
def test_a_wide_frame_of_entries_is_not_taken_for_the_matrix(kind):
    names = ["userId", "movie_id", "rating", "year", "month", "day", "price"]
    frame = pd.DataFrame(np.random.default_rng(0).integers(1, 50, (300, 7)), columns=names)
    with pytest.raises(ss.InputError, match="source='userId', target='movie_id'"):
        kind().fit(frame)


@pytest.mark.parametrize(
    ("names", "ends"),
    [
        ("user_name user_id movie_title movieId", "source='user_id', target='movieId'"),
        ("time user artist track_id", "source='user', target='artist'"),
        ("reviewerID asin", "source='reviewerID', target='asin'"),
        ("StockCode CustomerID", "source='CustomerID', target='StockCode'"),
    ],
)
def test_a_merged_frame_is_refused_with_its_columns_of_ids(names, ends):
    names = [*names.split(), *"abcdef"]
    values = np.random.default_rng(0).integers(1, 50, (300, len(names))).astype(float)
    values[::7] = np.nan
    with pytest.raises(ss.InputError, match=ends):
        Recommender().fit(pd.DataFrame(values, columns=names))


@pytest.mark.parametrize(
    "draw", [lambda rng, n: -rng.random(n), lambda rng, n: rng.poisson(0.2, n)]
)
def test_measurements_and_counts_of_words_may_have_such_names(draw):
    names = ["user", "item", "price", "sale", "shop", "cart"]
    frame = pd.DataFrame(draw(np.random.default_rng(0), (60, 6)), columns=names)
    assert list(as_matrix(frame).col_ids) == names

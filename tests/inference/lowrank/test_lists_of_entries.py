import numpy as np
import pandas as pd
import pytest

import streamsvd as ss
from streamsvd.inference import MatrixCompletion, Recommender


@pytest.mark.parametrize("kind", [MatrixCompletion, Recommender])
def test_a_wide_frame_of_entries_is_not_taken_for_the_matrix(kind):
    names = ["userId", "movie_id", "rating", "year", "month", "day", "price"]
    frame = pd.DataFrame(np.random.default_rng(0).integers(1, 50, (300, 7)), columns=names)
    with pytest.raises(ss.InputError, match="source='userId', target='movie_id'"):
        kind().fit(frame)

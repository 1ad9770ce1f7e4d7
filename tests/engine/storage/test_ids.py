import numpy as np
import pandas as pd
import pytest

from streamsvd.storage.ids import Ids, Positions, encode_text, find_ids


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["7", "-3", "0", str(2**63 - 1)], [7, -3, 0, 2**63 - 1]),
        ([7.0, 8], [7, 8]),
        (np.array([7, "8"], object), [7, 8]),
        (pd.Series(["7", None], dtype="string"), ["7", None]),
        ([1.5, 2.0], ["1.5", "2.0"]),
        (np.array([2**63], np.uint64), [str(2**63)]),
        *((["1", odd], ["1", odd]) for odd in ("007", "+7", "-0", "0x10", "7.0", " 7", "", "a")),
    ],
)
def test_ids_become_integers_only_if_nothing_is_lost(names, expected):
    assert repr(Ids.plain(names).array.tolist()) == repr(expected)


def test_given_ids_keep_their_types():
    assert Ids([7, "a"]).array.tolist() == [7, "a"]
    assert Ids(pd.Index([3, 1])).dtype == np.int64


@pytest.mark.parametrize(
    "ids", [Positions(3), Ids([0, 1, 2]), Ids(["0", "1", "2"]), encode_text("012")]
)
def test_numbers_and_text_find_each_other_by_spelling(ids):
    assert find_ids(ids, [2, "1", "01", "a", None, 2, 9]).tolist() == [2, 1, -1, -1, -1, 2, -1]

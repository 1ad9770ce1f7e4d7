import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import streamsvd as ss
from streamsvd.errors import InputError


def triples(A):
    coo = A.to_scipy().tocoo()
    return sorted(zip(A.row_ids[coo.row], A.col_ids[coo.col], coo.data, strict=True))


@pytest.mark.parametrize("kind", ["pandas", "dask", "parquet", "folder"])
@pytest.mark.parametrize("ids", ["int32", "str", "category"])
def test_tables_match_a_groupby(tmp_path, cramped, kind, ids):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 90, (1500, 3)), columns=["Weight", "dst", "src"])
    frame = frame.astype({"src": ids, "dst": ids, "Weight": "float32"})
    source = frame if kind == "pandas" else dd.from_pandas(frame, npartitions=3)
    if kind == "parquet":
        frame.to_parquet(source := tmp_path / "edges.parquet", row_group_size=1000)
    elif kind == "folder":
        source.to_parquet(source := tmp_path / "edges")
    with cramped():
        A = ss.read_edgelist(source, directed=True)
    sums = frame.groupby(["src", "dst"], observed=True).Weight.sum()
    assert triples(A) == sorted((*pair, weight) for pair, weight in sums.items())
    assert A.dtype == np.float32


@pytest.mark.parametrize(
    ("column", "ids"),
    [
        ([7, "seven"], ["7", "seven"]),
        (["1", "2"], ["1", "2"]),
        ([1.0, 2.0], [1, 2]),
        (np.array([1, 2**63], np.uint64), ["1", str(2**63)]),
        (pd.array([1, 2**62 + 1], "Int64"), [1, 2**62 + 1]),
    ],
)
def test_types_of_ids(column, ids):
    assert ss.read_edgelist(pd.DataFrame({"a": column, "b": column})).row_ids.tolist() == ids


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": [1, None], "b": [1, 2]}, "row 1.*'a' is nan"),
        ({"a": ["x", "y"], "b": ["x", ""]}, "row 1.*'b' is ''"),
        ({"a": [1, 1.5], "b": [1, 2]}, "'a' is 1.5"),
        ({"a": [1, 2], "b": [1, 2], "weight": [1, np.inf]}, "'weight' is inf"),
        ({"a": [1, 2], "b": [1, 2], "weight": ["1", "heavy"]}, "'weight' is 'heavy'"),
    ],
)
def test_bad_rows_stop_the_ingest_or_are_skipped(columns, message):
    with pytest.raises(InputError, match=message):
        ss.read_edgelist(pd.DataFrame(columns))
    A = ss.read_edgelist(pd.DataFrame(columns), on_bad_lines="skip")
    assert (A.shape, A.report["bad_lines"]) == ((1, 1), 1)


def test_bad_tables(tmp_path):
    with pytest.raises(InputError, match="weight=2"):
        ss.read_edgelist(pd.DataFrame([[1, 2, 3]]))
    with pytest.raises(InputError, match="has type bool"):
        ss.read_edgelist(pd.DataFrame({"a": [True], "b": [1]}))
    with pytest.raises(InputError, match="real numbers"):
        ss.read_edgelist(pd.DataFrame({"a": [1], "b": [1], "weight": pd.to_datetime([0])}))
    path = tmp_path / "edges.parquet"
    path.write_bytes(pd.DataFrame({"a": [1], "b": [2]}).to_parquet()[:-9])
    with pytest.raises(InputError, match=r"edges\.parquet.*Parquet"):
        ss.read_edgelist(path)


def test_a_store_is_reused_for_an_equal_frame_only(tmp_path):
    frame, store = pd.DataFrame({"a": [1, 2], "b": [2, 3]}), tmp_path / "store"
    first = ss.read_edgelist(frame, store=store)
    assert ss.read_edgelist(frame.copy(), store=store).report == first.report
    for other in (frame + 1, dd.from_pandas(frame)):
        with pytest.raises(InputError, match="overwrite=True"):
            ss.read_edgelist(other, store=store)

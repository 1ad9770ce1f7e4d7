import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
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


def _parquet(frame, folder):
    frame.to_parquet(folder / "edges.parquet")
    return folder / "edges.parquet"


def _polars(frame):
    return pytest.importorskip("polars").from_pandas(frame)


KINDS = {
    "pandas": lambda frame, _: frame,
    "dask": lambda frame, _: dd.from_pandas(frame, npartitions=2),
    "parquet": _parquet,
    "arrow": lambda frame, _: pa.table(frame),
    "reader": lambda frame, _: pa.table(frame).to_reader(2),
    "polars": lambda frame, _: _polars(frame),
    "lazy": lambda frame, _: _polars(frame).lazy(),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ids", ["str", "category"])
def test_every_kind_of_frame_has_the_same_checks(tmp_path, kind, ids):
    frame = pd.DataFrame({"TO": list("bca"), "From": list("abc")}, dtype=ids).assign(N=[30, 1, 2])

    def read(frame, **options):
        return ss.read_edgelist(KINDS[kind](frame, tmp_path), directed=True, **options)

    assert triples(read(frame, weight="n")) == [("a", "b", 30), ("b", "c", 1), ("c", "a", 2)]
    with pytest.raises(InputError, match="weight='N'"):
        read(frame)
    with pytest.raises(InputError, match="source='x', target='y'"):
        read(frame.set_axis(["x", "y", "z"], axis=1))
    for gap in (None, "NULL"):
        with pytest.raises(InputError, match=r"row 1.*on_bad_lines"):
            read(pd.DataFrame({"a": ["1", "2", "3"], "b": ["2", gap, "1"]}, dtype=ids))
    with pytest.raises(InputError, match="too many to skip"):
        read(frame.assign(N=[1, None, None]), weight="N", on_bad_lines="skip")


@pytest.mark.parametrize("kind", ["pandas", "dask", "parquet", "arrow"])
@pytest.mark.parametrize("name", [None, "edge"])
def test_an_index_is_never_an_end(tmp_path, kind, name):
    frame = pd.DataFrame({"a": [1, 2, 3], "b": [2, 3, 1]}, pd.Index([70, 80, 95], name=name))
    assert ss.read_edgelist(KINDS[kind](frame, tmp_path)).row_ids.tolist() == [1, 2, 3]
    with pytest.raises(InputError, match="two columns of ids"):
        ss.read_edgelist(KINDS[kind](frame[["a"]], tmp_path))


def test_ends_in_the_index_are_asked_about(tmp_path):
    counts = pd.DataFrame({"source": [7, 5, 8], "target": [5, 9, 9], "n": [3, 4, 1]}).set_index(
        "source"
    )
    for edges in (counts, _parquet(counts.set_axis(pd.RangeIndex(3, name="source")), tmp_path)):
        with pytest.raises(InputError, match="reset_index"):
            ss.read_edgelist(edges)
    with pytest.raises(InputError, match="source='source', target='target'"):
        ss.read_edgelist(path := _parquet(counts, tmp_path))
    for edges in (counts.reset_index(), path):
        A = ss.read_edgelist(edges, source="source", target="target", weight="n", directed=True)
        assert triples(A) == [(5, 9, 4), (7, 5, 3), (8, 9, 1)]


def test_an_array_with_a_column_for_each_edge():
    edges = np.array([[0, 1, 2, 3], [1, 2, 3, 0]])
    with pytest.raises(InputError, match=r"edges\.T"):
        ss.read_edgelist(edges)
    assert ss.read_edgelist(edges.T).nnz == 8


@pytest.mark.parametrize("by", ["source", "target", "weight"])
@pytest.mark.parametrize("ids", [[1, 2, 30], ["007", "a b", "c/d"]])
def test_partition_columns_are_columns(tmp_path, client, by, ids):
    frame = pd.DataFrame({"source": ids, "target": [*ids[1:], ids[0]], "weight": [0.5, 2, 2]})
    frame.to_parquet(tmp_path / "edges", partition_cols=[by])
    with client.as_current():
        A = ss.read_edgelist(tmp_path / "edges", directed=True)
    assert triples(A) == list(frame.itertuples(index=False, name=None))


def test_partitions_of_text_are_asked_about(tmp_path):
    for day in (1, 2):
        (tmp_path / f"day={day}").mkdir()
        (tmp_path / f"day={day}" / "part.csv").write_text(f"a,b\n{day},3\n")
    with pytest.raises(InputError, match="source='a', target='b', weight=None"):
        ss.read_edgelist(tmp_path)
    assert ss.read_edgelist(tmp_path, source="a", target="b", weight=None).nnz == 4


def test_a_delta_table_is_refused_and_an_arrow_data_set_is_read(tmp_path):
    path = _parquet(pd.DataFrame({"a": [1], "b": [2]}), tmp_path)
    (tmp_path / "_delta_log").mkdir()
    (tmp_path / "_delta_log" / f"{0:020}.json").write_text("{}")
    with pytest.raises(InputError, match="a Delta table"):
        ss.read_edgelist(tmp_path)
    assert triples(ss.read_edgelist(pyarrow.dataset.dataset(path))) == [(1, 2, 1), (2, 1, 1)]


def test_a_stream_within_little_memory_and_under_a_client(cramped, client):
    ends = np.random.default_rng(0).integers(300, size=(2, 5000))
    with cramped(), client.as_current():
        A = ss.read_edgelist(pa.table(list(ends), ["a", "b"]).to_reader(700), directed=True)
    assert triples(A) == sorted({(*pair, 1) for pair in ends.T.tolist()})


def test_a_dask_frame_of_numbers_with_named_ends_is_computed_once():
    frame, computed = pd.DataFrame({"to": [2.0, 3], "from": [1, 2], "weight": [0.5, 2]}), []

    def load(row):
        computed.append(row)
        return frame.iloc[[row]]

    lazy = dd.from_map(load, [0, 1], meta=frame[:0])
    assert triples(ss.read_edgelist(lazy, directed=True)) == [(1, 2, 0.5), (2, 3, 2)]
    assert sorted(computed) == [0, 1]
    with pytest.raises(InputError, match=r"(?s)0\.5.*weight='n'"):
        ss.read_edgelist(lazy.rename(columns={"weight": "n"}))


def test_advice_about_types_and_the_index(tmp_path):
    frame = pd.DataFrame({"a": [True], "b": [5]})
    with pytest.raises(InputError, match="Convert it to integers or text"):
        ss.read_edgelist(frame)
    assert triples(ss.read_edgelist(frame.astype(int), directed=True)) == [(1, 5, 1)]
    path = _parquet(pd.DataFrame({"a": [7, 4, 9], "b": [5, 5, 5]}).set_index("a"), tmp_path)
    with pytest.raises(InputError, match="unless source= and target= name it"):
        ss.read_edgelist(path)
    A = ss.read_edgelist(path, source="a", target="b", directed=True)
    assert triples(A) == [(4, 5, 1), (7, 5, 1), (9, 5, 1)]

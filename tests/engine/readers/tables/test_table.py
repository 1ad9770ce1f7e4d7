"""Tables give the same rows however they are saved, and never a misread one."""

import gzip

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import streamsvd as ss
from streamsvd.panels.arrays import load


def example(n=700):
    rng = np.random.default_rng(0)
    names = np.array(["Ann", 'say "hi"', "a,b;c", "two\nlines", "é", None], object)
    x = np.where(rng.random(n) < 0.1, np.nan, rng.normal(size=n))
    return pd.DataFrame({"n": np.arange(n), "x": x, "name": rng.choice(names, n), "flag": x > 0})


def written(frame, path, **options):
    frame.to_csv(path, index=False, **options)
    return path


def parquet(frame, folder, **options):
    frame.to_parquet(folder / "t.parquet", **options)
    return folder / "t.parquet"


def several(frame, folder):
    frame[:300].to_csv(folder / "a.csv", index=False)
    frame[300:][frame.columns[::-1]].to_csv(folder / "b.csv.gz", index=False)
    return str(folder / "*.csv*")


def partitioned(frame, folder):
    frame.assign(part=frame.n // 300).to_parquet(folder / "t", partition_cols=["part"])
    return folder / "t"


SOURCES = {
    "pandas": lambda frame, _: frame,
    "categories": lambda frame, _: frame.astype({"name": "category", "n": "Int64"}),
    "arrow": lambda frame, _: pa.table(frame),
    "dask": lambda frame, _: dd.from_pandas(frame, 3),
    "parquet": parquet,
    "row-groups": lambda frame, at: parquet(frame, at, row_group_size=90),
    "partitioned": partitioned,
    "csv": lambda frame, at: written(frame, at / "t.csv"),
    "several": several,
    "european": lambda frame, at: written(frame, at / "t.csv", sep=";", decimal=","),
    "excel": lambda frame, at: written(
        frame, at / "t.tsv", sep="\t", encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "quoted": lambda frame, at: written(frame, at / "t.csv", quoting=1),
}


def assert_is_frame(table, frame):
    def collect(block, start):
        assert_array_equal(block["n"], start + np.arange(len(block["n"])))
        return block["name"].to_pylist()

    assert table.kinds["name"] == "text" and table.shape[0] == len(frame)
    names = table.fold_rows("test", collect, ["n", "name"], row_bytes=1000)
    assert names == [None if pd.isna(name) else name for name in frame.name]
    panel = table.map_rows("test", lambda block, _: np.tile(block["x"], (40, 1)).T, ["x"], 40)
    assert_array_equal(load(panel)[:, 39], frame.x)
    assert_allclose(table[["flag", "n"]] @ np.array([2.0, 1.0]), 2 * frame.flag + frame.n)


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("workspace", [300_000, 10**8])
def test_sources_agree_with_pandas(name, workspace, tmp_path, cramped):
    frame = example()
    with cramped(workspace):
        assert_is_frame(ss.read_table(SOURCES[name](frame, tmp_path)), frame)


def test_tables_reach_workers(client, tmp_path):
    frame = example()
    with client.as_current():
        for name in "pandas", "dask", "parquet", "csv":
            assert_is_frame(ss.read_table(SOURCES[name](frame, tmp_path)), frame)


def test_one_row_group_is_shared_out(tmp_path):
    table = ss.read_table(parquet(pd.DataFrame({"n": np.arange(400_001)}), tmp_path))
    rows = table.fold_rows("test", lambda block, start: [block["n"] - start], ["n"])
    assert sum(map(len, rows)) == 400_001 and all(part[0] == 0 for part in rows)


@pytest.mark.parametrize("most_tasks", [1, 2, 3, 100])
def test_a_scan_has_few_tasks_whose_blocks_follow_each_other(most_tasks, tmp_path):
    pd.DataFrame({"n": np.arange(200_000)}).to_parquet(tmp_path / "t.parquet", row_group_size=9000)

    def numbers(blocks):
        return np.concatenate([block["N"] + (block["N"][0] - start) for block, start in blocks])

    with ss.config(threads=2):
        runs = ss.read_table(tmp_path / "t.parquet").scan_rows("test", numbers, ["N"], most_tasks)
    assert min(most_tasks, 4) <= len(runs) <= most_tasks
    assert_array_equal(np.concatenate(runs), np.arange(200_000))


def test_wide_parquet_is_gathered_in_groups_of_columns(tmp_path, cramped):
    M = np.random.default_rng(0).random((400, 150), np.float32)
    with cramped():
        table = ss.read_table(parquet(pd.DataFrame(M).add_prefix("c"), tmp_path))
        assert table.dtype == np.float32
        assert_array_equal(table.select(columns=slice(60, 140)).to_numpy(), M[:, 60:140])


def test_arrays_and_zarr_groups(tmp_path):
    M = np.arange(12.0).reshape(4, 3)
    assert_array_equal(ss.read_table(M, columns=[2, 0]).to_frame(), M[:, [2, 0]])
    group = zarr.open_group(tmp_path / "t.zarr")
    group["x"], group["y"] = M[:, 0], np.array(list("abcd"), np.dtypes.StringDType())
    table = ss.read_table(tmp_path / "t.zarr")
    assert table.to_frame().to_dict("list") == {"x": [0, 3, 6, 9], "y": list("abcd")}
    assert list(table.col_ids) == ["x"]


def read(tmp_path, text, /, **options):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(text.encode("latin-1")))
    return ss.read_table(tmp_path / "t.csv.gz", **options)


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1,2.5\nNA,4\n",
        "Survey of 2020\n\na,b\r1,2.5\r,\r,4",
        "# made by hand\na   b\n  1 2.5\nNA\t4 \n",
        "a;b;\n1;2,5;\n;;\n;4;\n",
        "sep=|\na|b\n1|2.5\nnull|4\n",
        'a, "b"\n1, "2.5"\n?, 4\n',
        '"a" "b"\n"1" 1 2.5\n"2" NA 4\n',
        ",a,b\n0,1,2.5\n1,,4\n",
    ],
)
def test_spellings(text, tmp_path):
    table = read(tmp_path, text)
    assert list(table.col_ids) == ["a", "b"]
    assert_array_equal(table.to_numpy(), [[1, 2.5], [np.nan, 4]])


def test_thousands(tmp_path):
    table = read(tmp_path, "a;b\n1.234.567,5;1.000\n-2;3\n", thousands=".")
    assert_array_equal(table.to_numpy(), [[1234567.5, 1000], [-2, 3]])


def test_na_is_a_name_unless_the_writer_quotes_text(tmp_path):
    assert read(tmp_path, "code,x\nNA,1\nDE,2\n").to_frame().code.tolist() == ["NA", "DE"]
    quoted = read(tmp_path, '"code","x"\n"NA",1\nNA,2\n"DE",3\n').to_frame()
    assert quoted.code.isna().tolist() == [False, True, False]


def test_a_late_word_is_not_dropped_or_misread(tmp_path, cramped):
    text = "x,y\n" + "007,1\n" * 5000 + "lost,2\n"
    with cramped():
        table = read(tmp_path, text)
        with pytest.raises(ss.InputError, match="'x' is mostly numbers, but 'lost'"):
            ss.svd(table, 1)
        assert table[["y"]].to_numpy().sum() == 5002
        assert read(tmp_path, text, missing=["lost"], numbers=["x"]).kinds["x"] == "number"
    assert read(tmp_path, text, text=["x"]).head(1).x[0] == "007"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,b\n1,2\n3\n4,5\n", {}, "line 3: '3'"),
        ("a,b\n1,2\n4,5\n3,4,5\n6,7\n", {}, "line 4: '3,4,5'"),
        ('a,b\n1,x\n2,y\n3,"z\n4,w\n', {}, "line 4.*never closed"),
        ("a,b\n1,x\n2,é\n", {}, "line 3.*encoding="),
        ("a,a\n1,2\n", {}, "Two columns are named 'a'"),
        ("a,b\n", {}, "No rows"),
        ("", {}, "no rows"),
        ("5.1,3.5,setosa\n4.9,3,virginica\n", {}, "header=True or header=False"),
        ("2019,2020\n4.9,3\n", {}, "header=True or header=False"),
        ("age,b\n1,2\n", {"columns": ["agee"]}, "Did you mean 'age'"),
        ("a\tb\n1,234\t1\n2,345\t2\n", {}, "'1,234'.*thousands="),
        ("a,b\nx,y\n", {}, "only text"),
    ],
)
def test_bad_files_are_refused(text, options, message, tmp_path):
    with pytest.raises(ss.InputError, match=message):
        ss.svd(read(tmp_path, text, **options), 1)


def test_a_bad_row_in_a_later_piece_has_its_line_number(tmp_path, cramped):
    (tmp_path / "t.csv").write_text("a,b\n" + "1,2\n" * 9000 + "3\n")
    with cramped(), pytest.raises(ss.InputError, match="line 9002"):
        ss.read_table(tmp_path / "t.csv")


def test_files_must_agree(tmp_path):
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "1.parquet")
    pd.DataFrame({"a": ["x"]}).to_parquet(tmp_path / "2.parquet")
    with pytest.raises(ss.InputError, match=r"2\.parquet holds text in column 'a'"):
        ss.read_table(tmp_path)


def test_public_tables(data_dir):
    cities = ss.read_table(data_dir / "world-cities/world_cities.csv").to_frame()
    assert len(cities) == 4428 and cities.country.nunique() > 150
    trial = ss.read_table(data_dir / "actg175/ACTG175.txt")
    assert trial.shape == (2139, 27) and trial.to_frame().cd496.isna().sum() == 797
    votes = ss.read_table(data_dir / "house-votes-84/HouseVotes84.csv").to_frame()
    assert votes.isna().sum().sum() == 392
    nhefs = data_dir / "nhefs/nhefs.csv"
    assert_allclose(ss.read_table(nhefs).to_numpy(), pd.read_csv(nhefs), rtol=1e-12)


@pytest.mark.parametrize("saved", [False, True])
def test_words_are_recoded_as_numbers(saved, tmp_path, client):
    votes = pd.DataFrame({"party": list("abab"), "v": ["y", "n", None, "y"], "age": [1, 2, 3, 4]})
    T = ss.read_table(written(votes, tmp_path / "t.csv") if saved else votes)
    codes, expected = {"y": 1, "n": 0}, [[1, 1], [0, 2], [np.nan, 3], [1, 4]]
    assert_array_equal(T.recode(codes, "v").to_numpy(), expected)
    with client.as_current():
        total = T.recode(codes, ["v"]).fold_rows("v", lambda block, _: np.nansum(block["v"]), ["v"])
    assert total == 2
    with pytest.raises(ss.InputError, match="'party' holds 'a'"):
        T.recode(codes).to_numpy()

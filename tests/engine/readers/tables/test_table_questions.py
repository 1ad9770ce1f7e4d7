"""A table is read rightly or asks, and following the question gives the right matrix."""

import ast
import re
from itertools import product
from pathlib import Path

import dask.dataframe as dd
import deltalake
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import streamsvd as ss
from streamsvd.cli import main
from streamsvd.inference import PCA

SMALL = Path(__file__).parents[3] / "fixtures" / "tables"
VALUES = np.random.default_rng(0).normal(size=(60, 2))
INDEXES = {
    "named": pd.Index(np.arange(60) ** 2 + 10**17 + 1, name="id"),
    "unnamed": pd.Index(np.arange(60)[::-1] * 7),
    "range": pd.RangeIndex(100, 220, 2),
    "text": pd.Index([f"{at:03}" for at in range(60)], name="code"),
    "dates": pd.date_range("2020-01-01", periods=60, name="day"),
    "levels": pd.MultiIndex.from_product([list("abc"), range(20)], names=["group", None]),
    "categories": pd.CategoricalIndex(list("abc") * 20),
    "intervals": pd.interval_range(0, 60),
    "default": pd.RangeIndex(60),
}


def parquet(frame, folder):
    frame.to_parquet(folder / "t.parquet", row_group_size=25)
    return folder / "t.parquet"


def two_files(frame, folder):
    frame.iloc[:25].to_parquet(folder / "1.parquet")
    frame.iloc[25:].rename(columns=str.upper).to_parquet(folder / "2.parquet")
    return folder


def csv(text, folder):
    (folder / "t.csv").write_text(text)
    return folder / "t.csv"


def hinted(source, pattern, **options):
    """The options that the error about `source` offers, each on its own."""
    with pytest.raises(ss.InputError, match=pattern) as asked:
        ss.read_table(source, **options).to_numpy()
    found = re.findall(r"(\w+)=(\[.*?\]|'.'|True|False)", str(asked.value))
    return [{name: ast.literal_eval(value)} for name, value in found]


CARRIERS = {
    "pandas": lambda frame, _: frame,
    "arrow": lambda frame, _: pa.table(frame),
    "reader": lambda frame, _: pa.table(frame).to_reader(25),
    "dask": lambda frame, _: dd.from_pandas(frame, 3, sort=False),
    "parquet": parquet,
    "files": two_files,
}


# Dask has no index of several levels.
@pytest.mark.parametrize(
    ("index", "carrier"),
    [pair for pair in product(INDEXES, CARRIERS) if pair != ("levels", "dask")],
)
def test_an_index_gives_ids_and_is_no_feature(index, carrier, tmp_path):
    frame = pd.DataFrame(VALUES, INDEXES[index], ["x", "y"])
    table = ss.read_table(CARRIERS[carrier](frame, tmp_path))
    assert table.columns == ("x", "y") and list(table.row_ids) == list(frame.index)
    assert list(table[20:30].row_ids) == list(frame.index[20:30])
    assert_array_equal(table.to_numpy(), VALUES)


def test_ids_reach_results_and_workers(tmp_path, client, cramped):
    frame = pd.DataFrame(VALUES, INDEXES["named"], ["x", "y"])
    exact = np.linalg.eigvalsh(frame.cov())[-1]
    written = csv(frame.rename_axis(None).to_csv(), tmp_path)
    with client.as_current(), cramped():
        for number, source in enumerate([parquet(frame, tmp_path), pa.table(frame), written]):
            table = ss.read_table(source)
            assert_allclose(PCA(1).fit(table).explained_variance_, exact)
            table.to_zarr(store := tmp_path / f"{number}.zarr")
            assert_array_equal(ss.open(store).row_ids, frame.index)
    assert_allclose(PCA(1).fit(pa.table(frame)).explained_variance_, exact)
    assert ss.read_table(tmp_path / "t.parquet", text=["id"]).head(1).id.item() == str(10**17 + 1)


@pytest.mark.parametrize(
    ("name", "shape", "ids"),
    [
        ("r_row_names.csv", (4, 3), ["north", "south", "east", "west"]),
        ("points.csv", (4, 3), [0, 1, 2, 3]),
        ("named_square.csv", (4, 4), [0, 1, 2, 3]),
        ("square_matrix.csv", (5, 5), [0, 1, 2, 3, 4]),
        ("pandas_index.csv", (3, 2), [0, 1, 2]),
    ],
)
def test_small_tables(name, shape, ids):
    table = ss.read_table(SMALL / name)
    frame = pd.read_csv(SMALL / name, header=None).iloc[-shape[0] :, -shape[1] :]
    assert_array_equal(table.to_numpy(), frame.astype(float))
    assert table.shape == shape and table.row_ids.tolist() == ids


@pytest.mark.parametrize("code", ["007", "9007199254740993", "-123456789012345678901"])
@pytest.mark.parametrize("line", ["{},1", '"{}",1', " {} ,1"])
def test_digits_are_not_altered_in_silence(code, line, tmp_path, cramped):
    path = csv("id,x\n" + "5,1\n" * 6000 + line.format(code), tmp_path)
    with cramped():
        as_text, as_numbers = hinted(path, code)
        assert ss.read_table(path).to_frame().id.iloc[-1] == code
        assert_array_equal(ss.read_table(path, **as_text).to_numpy(), np.ones((6001, 1)))
        assert ss.read_table(path, **as_numbers).to_numpy()[-1, 0] == float(code)


@pytest.mark.parametrize(
    ("value", "meanings"),
    [
        ("1,500", [1500, 1.5]),
        ("1\xa0234\xa0567", [1234567]),
        ("#DIV/0!", [np.nan]),
        ("-", [np.nan]),
    ],
)
def test_a_stray_value_among_numbers_is_a_question(value, meanings, tmp_path):
    path = csv("x\ty\n" + "1\t2\n" * 70 + f"{value}\t3\n", tmp_path)
    *as_numbers, as_text = hinted(path, "mostly numbers")
    assert_array_equal([ss.read_table(path, **hint)[-1, 0] for hint in as_numbers], meanings)
    assert ss.read_table(path, **as_text).to_frame().x.iloc[-1] == value


@pytest.mark.parametrize(
    ("text", "choice", "last"),
    [
        ("id,x,y\n007,1,5\n8,2,3\n9,4,4\n", 0, [4, 4]),
        ("id,x,y\n007,1,5\n8,2,3\n9,4,4\n", 1, [9, 4, 4]),
        ("id,x,y\na,1,5\nb,2,3\nc,4,4\nTotal,7,12\n", 0, [4, 4]),
        ("id,x,y\na,1,5\nb,2,3\nc,4,4\nTotal,7,12\n", 1, [7, 12]),
        ("x,y\n1,5\n2,3\n4,4\nlost,1\n", 0, [np.nan, 1]),
        ('x,y\n1,5\n2,3\n4,4\n"1,234,567",1\n', 0, [1234567, 1]),
    ],
)
def test_questions_can_be_answered_from_the_shell(text, choice, last, tmp_path):
    command = ["ingest", str(csv(text, tmp_path)), str(tmp_path / "t.zarr"), "--table"]
    asked = CliRunner().invoke(main, command)
    flags = re.findall(r"--(?:no-)?totals|--\w+ \S+(?=\.(?:\s|$))", asked.output)
    answered = CliRunner().invoke(main, command + flags[choice].split())
    assert (asked.exit_code, answered.exit_code) == (1, 0), answered.output
    assert_array_equal(ss.open(tmp_path / "t.zarr")[-1], last)


def test_row_names_name_the_scores(tmp_path):
    command = ["pca", str(SMALL / "r_row_names.csv"), "-o", str(tmp_path / "pc.csv"), "--drop", "Z"]
    assert CliRunner().invoke(main, command).exit_code == 0
    assert pd.read_csv(tmp_path / "pc.csv").id.tolist() == ["north", "south", "east", "west"]


@pytest.mark.parametrize("rows", ["007,01\n", "1,01\n007,02\n", "1,0\n007,x 01\n"])
def test_codes_in_a_text_column_do_not_hide_others(rows, tmp_path):
    assert hinted(csv("id,zip\n" + rows, tmp_path), "007", text=["zip"], header=True)


def test_numbers_that_lose_nothing_are_no_question(tmp_path):
    text = "day,a,b\n01/02/2020 08:00,0,1e20\n02/02/2020 09:00,00.5,20000000000000000\n"
    assert ss.read_table(csv(text, tmp_path)).to_numpy().tolist() == [[0, 1e20], [0.5, 2e16]]


@pytest.mark.parametrize("carrier", ["pandas", "parquet"])
def test_long_integers_in_typed_columns(carrier, tmp_path):
    source = CARRIERS[carrier](pd.DataFrame({"id": [1, 2**53 + 1], "x": [3, 2**60]}), tmp_path)
    as_text, as_numbers = hinted(source, "9007199254740993")
    assert ss.read_table(source, **as_text).to_frame().id[1] == "9007199254740993"
    assert ss.read_table(source, **as_numbers).to_numpy().tolist() == [[1, 3], [2**53, 2**60]]


def test_codes_in_folder_names_stay_codes(tmp_path):
    pd.DataFrame({"zip": ["007", "12"], "x": [1, 2]}).to_parquet(tmp_path, partition_cols=["zip"])
    assert ss.read_table(tmp_path).to_frame().zip.tolist() == ["007", "12"]


def test_names_match_in_any_case_unless_that_is_ambiguous(tmp_path):
    (tmp_path / "u.csv").write_text("AGE,ID\n5,6\n")
    table = ss.read_table([csv("Id,Age\n1,2\n", tmp_path), tmp_path / "u.csv"], text=["id"])
    assert table[["age"]].to_numpy().tolist() == [[2], [5]] and table.kinds["ID"] == "text"
    assert table.fold_rows("sum", lambda block, _: block["aGe"].sum(), ["aGe"]) == 7
    with pytest.raises(ss.InputError, match="one column for both"):
        table[["age", "AGE"]]
    twins = ss.read_table(csv("ab,AB\n1,2\n", tmp_path))
    assert twins[["AB"]].to_numpy().item() == 2
    with pytest.raises(ss.InputError, match="'ab' or 'AB'"):
        twins[["Ab"]]


@pytest.mark.parametrize("label", ["Total", "All regions", "", "World"])
@pytest.mark.parametrize("n_rows", [5, 1200])
@pytest.mark.parametrize(
    "saved",
    [parquet, lambda frame, at: csv(frame.to_csv(), at), CARRIERS["pandas"], CARRIERS["dask"]],
)
def test_a_last_row_of_totals_is_a_question(label, n_rows, saved, tmp_path, cramped):
    M = np.random.default_rng(0).integers(1, 100, (n_rows, 3))
    whole = np.vstack([M, M.sum(axis=0)])
    names = [f"r{at}" for at in range(n_rows)]
    path = saved(pd.DataFrame(whole, [*names, label], list("abc")), tmp_path)
    with cramped(4 * 10**6):
        without, kept = hinted(path, "totals")
        assert_array_equal(ss.read_table(path, **without).to_numpy(), M)
        assert list(ss.read_table(path, **without).row_ids) == names
        assert_array_equal(ss.read_table(path, **kept).to_numpy(), whole)


def test_totals_in_each_file_under_a_column_of_numbers(tmp_path):
    for name in "a.csv", "b.csv":
        (tmp_path / name).write_text("year,x\n2001,1\n2002,2\n2003,4\nTOTAL,7\n")
    without, missing, _ = hinted(tmp_path, "totals")
    rows = [[2001, 1], [2002, 2], [2003, 4]]
    assert ss.read_table(tmp_path, **without, **missing).to_numpy().tolist() == 2 * rows


@pytest.mark.parametrize("rows", ["group", ["group", "sex"]])
def test_the_margin_of_a_pivot_table_is_a_question(rows):
    frame = pd.DataFrame({"group": list("aabbcc"), "sex": list("fm") * 3, "n": range(1, 7)})
    pivot = frame.pivot_table("n", rows, aggfunc="sum", margins=True)
    with pytest.raises(ss.InputError, match="'All'"):
        PCA(1).fit(pivot)
    assert_array_equal(ss.read_table(pivot, totals=True).to_numpy(), pivot[:-1])


def test_votes_that_add_up_by_chance_are_no_question():
    votes = pl.DataFrame({"a": [1, -1] * 10 + [1, 1], "b": [1] * 22})
    assert ss.read_table(votes).shape == (22, 2)


@pytest.mark.parametrize("index", [list("abc"), [7, 8, 9]])
@pytest.mark.parametrize("columns", [[2019, 2020], [400.5, 380.5]])
def test_numbers_beside_an_empty_corner_may_be_names(index, columns, tmp_path):
    path = csv(pd.DataFrame(VALUES[:3], index, columns).to_csv(), tmp_path)
    as_names, as_row = hinted(path, "names or data")
    assert_array_equal(ss.read_table(path, **as_names).to_numpy(), VALUES[:3])
    assert ss.read_table(path, **as_row).shape[0] == 4


def test_a_first_line_that_shares_a_category_is_a_row(tmp_path):
    table = ss.read_table(csv("5.1,3.5,setosa\n4.9,3,virginica\n4,2,setosa\n", tmp_path))
    assert table.to_numpy().tolist() == [[5.1, 3.5], [4.9, 3], [4, 2]]
    assert hinted(csv("name,2019\na,1\nname,2019\nb,2\n", tmp_path), "names or data")


@pytest.mark.parametrize("heading", [",", ",Unnamed: 0", "Unnamed: 0.1,Unnamed: 0"])
def test_every_level_of_an_index_in_text_gives_ids(heading, tmp_path):
    table = ss.read_table(csv(f"{heading},x\n0,10,1.5\n1,20,2.5\n", tmp_path))
    assert table.to_numpy().tolist() == [[1.5], [2.5]]
    assert list(table.row_ids) == [("0", "10"), ("1", "20")]


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
def test_an_index_that_was_read_as_a_column_gives_ids(read, tmp_path):
    frame = pd.DataFrame(VALUES, INDEXES["unnamed"], ["x", "y"])
    again = read(csv(frame.to_csv(), tmp_path))
    A = ss.as_operator(again)
    assert_allclose(A.to_numpy(), VALUES)
    assert list(A.row_ids) == list(frame.index)
    assert ss.read_table(again, columns=list(again.columns)).shape == (60, 3)


def test_false_among_amounts_is_not_zero(tmp_path):
    path = csv("height,seen\n" + "10,1\n" * 5 + "FALSE,FALSE\n", tmp_path)
    as_gap, _ = hinted(path, "mostly numbers")
    assert np.isnan(ss.read_table(path, **as_gap)[-1, 0])
    assert ss.read_table(path, columns=["seen"])[-1, 0] == 0


@pytest.mark.parametrize("index", ["dates", "levels", "intervals"])
def test_rows_are_found_by_any_kind_of_id(index, tmp_path):
    frame = pd.DataFrame(VALUES, INDEXES[index], ["x", "y"])
    table, wanted = ss.read_table(frame), frame.index[[7, 3]]
    table.to_zarr(tmp_path / "t.zarr")
    same = ss.as_operator(VALUES).with_ids(frame.index.to_numpy())
    for A in table, same, ss.open(tmp_path / "t.zarr"):
        for ids in wanted, wanted.to_numpy(), list(wanted):
            assert_array_equal(A.select(row_ids=ids).to_numpy(), VALUES[[7, 3]])


def test_a_category_named_total_is_no_question(tmp_path):
    text = "sex,n\nf,1\nm,2\nTotal,3\nf,4\nm,5\nTotal,9\n"
    assert ss.read_table(csv(text, tmp_path)).shape == (6, 1)


@pytest.mark.parametrize("sep", [",", ", ", " ", "\t"])
def test_spaces_inside_quotes_are_data(sep, tmp_path):
    text = 'name|x\n"a"|1\n" a"|" 2"\n"a "|3\nb |4\n'.replace("|", sep)
    frame = ss.read_table(csv(text, tmp_path)).to_frame()
    assert frame.to_dict("list") == {"name": ["a", " a", "a ", "b"], "x": [1, 2, 3, 4]}


def test_a_delta_table_is_refused_by_name(tmp_path):
    (tmp_path / "t" / "_delta_log").mkdir(parents=True)
    (tmp_path / "t" / "_delta_log" / "0.json").write_text("{}")
    parquet(pd.DataFrame(VALUES, columns=["x", "y"]), tmp_path / "t")
    for source in tmp_path, tmp_path / "t", tmp_path / "t" / "*.parquet":
        with pytest.raises(ss.InputError, match=r"Delta table.*to_pyarrow_dataset"):
            ss.read_table(source)


def test_the_way_into_a_delta_table_gives_its_current_rows(tmp_path):
    for rows in VALUES[:20], VALUES[20:]:
        frame = pa.table({"x": rows[:, 0], "y": rows[:, 1]})
        deltalake.write_deltalake(tmp_path, frame, mode="overwrite")
    with pytest.raises(ss.InputError, match="Delta table") as asked:
        ss.read_table(tmp_path)
    advice = re.search(r"Pass (.*) in Python:", str(asked.value))[1]
    current = eval(advice, {"deltalake": deltalake, "path": tmp_path})
    assert_array_equal(ss.read_table(current).to_numpy(), VALUES[20:])


@pytest.mark.filterwarnings("ignore:serializing objects")
def test_the_way_into_a_frame_in_hdf5(tmp_path):
    pd.DataFrame(VALUES, INDEXES["named"], ["x", "y"]).to_hdf(tmp_path / "t.h5", key="rows")
    with pytest.raises(ss.InputError, match=r"pandas\.read_hdf"):
        ss.open(tmp_path / "t.h5")
    assert_array_equal(ss.as_operator(pd.read_hdf(tmp_path / "t.h5")).to_numpy(), VALUES)


@pytest.mark.parametrize("kind", [pl.String, pl.Categorical, pl.Enum(["y", "n"])])
@pytest.mark.parametrize(
    "form", [lambda x: x, pl.DataFrame.lazy, lambda x: pa.table(x).to_reader()]
)
def test_polars(kind, form, client):
    votes = pl.Series(["y", None, "n"] * 20, dtype=kind)
    frame = pl.DataFrame({"x": VALUES[:, 0], "y": VALUES[:, 1], "vote": votes})
    table = ss.read_table(form(frame))
    with client.as_current():
        recoded = table[::2].recode({"y": 1, "n": 0}).to_numpy()
    assert_array_equal(recoded, np.column_stack([VALUES, [1, np.nan, 0] * 20])[::2])
    exact = np.linalg.eigvalsh(np.cov(VALUES.T))[-1]
    assert_allclose(PCA(1).fit(form(frame.drop("vote"))).explained_variance_, exact)
    with pytest.raises(ss.InputError, match="'vote' is not numeric"):
        PCA(1).fit(form(frame))


@pytest.mark.parametrize(
    ("name", "n_rows"),
    [
        ("actg175/ACTG175.txt", 2139),
        ("bfi/bfi.csv", 2800),
        ("bwght/bwght.csv", 1388),
        ("gapminder/gapminder.csv.gz", 10545),
        ("house-votes-84/HouseVotes84.csv", 435),
        ("jobs2/jobs.csv", 899),
        ("movielens-small/ratings.csv", 100004),
        ("nhefs/nhefs.csv", 1629),
        ("nmes/nmes.csv", 9708),
        ("orange-juice/sales.parquet", 106139),
        ("un98/un98.csv", 207),
        ("world-cities/world_cities.csv", 4428),
    ],
)
def test_public_tables_agree_with_pandas(data_dir, name, n_rows):
    path = data_dir / name
    if path.suffix == ".parquet":
        frame = pd.read_parquet(path)
    else:
        frame = pd.read_csv(path, sep=r"\s+" if path.suffix == ".txt" else ",")
    numbers = frame.select_dtypes(["number", "bool"]).drop(columns="Unnamed: 0", errors="ignore")
    table = ss.read_table(path)
    assert table.shape[0] == n_rows and list(table.col_ids) == list(numbers.columns)
    if numbers.shape[1]:
        assert_allclose(table.to_numpy(), numbers.astype(float), rtol=1e-12)

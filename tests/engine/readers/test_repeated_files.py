"""No reader counts a file twice."""

import os
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

import streamsvd as ss
from streamsvd.cli import main
from streamsvd.readers.text.files import find_files
from streamsvd.runtime.location import Location
from streamsvd.storage.outputs import file_identity

TEXT = "source,target,weight\n1,2,3\n2,3,4\n"


@pytest.fixture(autouse=True)
def parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("parts")
    for name in "ab":
        Path(f"parts/{name}.csv").write_text(TEXT)


def append(files):
    ss.read_edgelist(pd.read_csv("parts/a.csv"), store="store.zarr")
    return ss.read_edgelist(files, store="store.zarr", append=True)


@pytest.mark.parametrize("read", [ss.read_edgelist, ss.read_table, append])
@pytest.mark.parametrize("again", ["parts/a.csv", "parts/../parts/a.csv", "parts/*.csv", "parts"])
def test_a_file_that_is_named_twice_is_refused(read, again):
    with pytest.raises(ss.InputError, match=r"a\.csv is in the input twice, so"):
        read(["parts/a.csv", again])


@pytest.mark.posix
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_is_named_with_its_file(link):
    link(os.path.abspath("parts/a.csv"), "parts/latest.csv")
    outcome = CliRunner().invoke(main, ["ingest", "parts", "store.zarr"])
    assert outcome.exit_code == 1 and not os.path.exists("store.zarr")
    assert "a.csv is in the input twice, the second time as" in outcome.output
    assert "latest.csv" in outcome.output


def test_copies_and_empty_files_are_no_repeats():
    Path("empty.csv").touch()
    assert ss.read_edgelist(["empty.csv", "parts", "empty.csv"]).to_numpy()[0, 1] == 6


def test_the_members_of_an_archive_are_told_apart():
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.writestr("a.csv", TEXT), archive.writestr("b.csv", TEXT)
    assert len(find_files("zip://*::all.zip")) == 2
    with pytest.raises(ss.InputError, match="in the input twice"):
        find_files(["zip://*::all.zip", "zip://b.csv::./all.zip"])


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("s3://bucket/a.csv", "s3a://bucket/a.csv", True),
        ("s3://bucket/a.csv", "gs://bucket/a.csv", False),
        ("http://127.0.0.1/get?part=1", "http://127.0.0.1/get?part=2", False),
        ("abfs://one@account/a.csv", "abfs://other@account/a.csv", False),
    ],
)
def test_which_urls_are_one_file(one, other, same):
    assert (file_identity(Location(one)) == file_identity(Location(other))) == same

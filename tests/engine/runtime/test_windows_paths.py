"""Windows' rules for paths, which `ntpath` applies on any system."""

import ntpath
from types import SimpleNamespace

import pandas as pd
import pytest

import streamsvd as ss
from streamsvd.runtime import location
from streamsvd.runtime.location import Location


@pytest.fixture
def windows(monkeypatch):
    system = SimpleNamespace(name="nt", sep="\\", path=ntpath, fspath=str)
    monkeypatch.setattr(location, "os", system)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("file:///C:/data/x.csv", "C:/data/x.csv"),
        ("file://C:/data/x.csv", "C:/data/x.csv"),
        ("file://localhost/C:/my%20data/x.csv", "C:/my data/x.csv"),
        ("file://server/share/x.csv", "//server/share/x.csv"),
        (r"C:\data\year=2020\x.parquet", "C:/data/year=2020/x.parquet"),
        (r"C:\data\*\..\x.csv", "C:/data/x.csv"),
    ],
)
def test_paths_and_file_urls(windows, given, meant):
    assert str(Location.of(given)) == meant
    assert Location.of("C:/").beside(meant.replace("/", "\\")) == Location.of(given)


def test_a_missing_drive_is_refused(windows):
    with pytest.raises(ss.InputError, match="no drive Q:/"):
        Location.of(r"Q:\scratch\here").free_bytes()


@pytest.mark.parametrize("name", ["my data", "100%20"])
def test_partition_folders_behind_a_file_url(tmp_path, name):
    frame = pd.DataFrame({"x": [1.0, 2.0], "year": [2020, 2021]})
    frame.to_parquet(tmp_path / name, partition_cols=["year"])
    for url in ((tmp_path / name).as_uri(), f"file://{tmp_path / name}"):
        assert ss.read_table(url).to_frame()["year"].tolist() == [2020, 2021]

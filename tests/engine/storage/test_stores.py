"""A store is whole, or says what is wrong with it."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

import streamsvd as ss
from streamsvd.runtime.location import Location
from streamsvd.runtime.memory import pool
from streamsvd.storage.group import Store, write_store

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def graph(tmp_path, cramped):
    edges = np.unique(ss.datasets.BlockModel(300, 2500, 3).edges(), axis=0)
    lines = [f"n{a} n{b} {1 + (a + b) % 5}" for a, b in edges]
    (tmp_path / "edges.txt").write_text("\n".join(["source target weight", *lines]))
    with cramped(1 << 30):
        ss.read_edgelist(tmp_path / "edges.txt", directed=True, store=tmp_path / "graph.zarr")
    return tmp_path / "graph.zarr"


def use_everything(path):
    pool.shrink_to(-1)  # sound copies of the chunks may be cached
    A = ss.open(path)
    for side in (A, A.T):
        side @ np.ones(A.shape[0])
        for power in (0, 1):
            side.row_sums(power).read(0, A.shape[0])
    return A.row_ids


def write_numbers(path, value, overwrite=False):
    with write_store(Location.of(path), "numbers", overwrite=overwrite) as writer:
        writer.add("x", np.full(10, value))


def numbers(path):
    return Store(Location.of(path)).load("x")[0]


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 3] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "flipped": flip_a_bit,
    "deleted": Path.unlink,
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-3]),
    "emptied": lambda file: file.write_bytes(b""),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_is_named(graph, damage):
    for file in sorted(path for path in graph.rglob("*") if path.is_file()):
        content = file.read_bytes()
        DAMAGE[damage](file)
        place = str(file.relative_to(graph.parent))
        with pytest.raises(ss.StoreError, match=place):
            Store(Location.of(graph)).verify()
        if file.name != "zarr.json" or file.parent == graph:  # readers use no other metadata
            with pytest.raises(ss.StoreError, match=place.removesuffix("/zarr.json")):
                use_everything(graph)
        file.write_bytes(content)
    Store(Location.of(graph)).verify()


def test_chunks_that_changed_places_are_caught(graph):
    shutil.copy(graph / "matrix/entries/c.0.0", graph / "matrix/entries/c.1.0")
    with pytest.raises(ss.StoreError, match="not the one"):
        use_everything(graph)


def test_a_newer_format_is_refused(graph):
    group = json.loads((graph / "zarr.json").read_text())
    group["attributes"]["streamsvd"]["version"] += 1
    (graph / "zarr.json").write_text(json.dumps(group))
    with pytest.raises(ss.StoreError, match="Upgrade"):
        ss.open(graph)


def test_zarr_reads_the_documented_format(graph):
    group = zarr.open_group(graph, mode="r")
    about = group.attrs["streamsvd"]["attributes"]
    height, width = about["tile_shapes"]["matrix"]
    entries, values, offsets = (
        group[f"matrix/{name}"][:] for name in ("entries", "values", "offsets")
    )
    dense = np.zeros(about["shape"])
    for i, j in np.ndindex(len(offsets), offsets.shape[1] - 1):
        tile = slice(offsets[i, j], offsets[i, j + 1])
        dense[i * height + entries[tile, 0], j * width + entries[tile, 1]] = values[tile]
    assert (dense == ss.open(graph).to_scipy().toarray()).all()
    assert (group["matrix/sums"][:] == dense.sum(axis=1)).all()


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space")])
def test_a_failed_overwrite_leaves_the_old_store_and_nothing_else(tmp_path, failure):
    write_numbers(tmp_path / "x.zarr", 1)
    with (
        pytest.raises((KeyboardInterrupt, ss.ResourceError)),
        write_store(Location.of(tmp_path / "x.zarr"), "numbers", overwrite=True) as writer,
    ):
        writer.add("x", np.zeros(10))
        raise failure
    assert numbers(tmp_path / "x.zarr") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["x.zarr"]


def test_a_second_writer_is_refused(tmp_path):
    with write_store(Location.of(tmp_path / "x.zarr"), "numbers") as writer:
        writer.add("x", np.full(10, 1))
        with pytest.raises(ss.StoreError, match="Another writer"):
            write_numbers(tmp_path / "x.zarr", 2, overwrite=True)
        with pytest.raises(ss.StoreError, match="unfinished"):
            ss.open(tmp_path / "x.zarr")
    assert numbers(tmp_path / "x.zarr") == 1


def test_only_our_own_stores_are_replaced(tmp_path):
    write_numbers(tmp_path / "x.zarr", 1)
    with pytest.raises(ss.InputError, match="overwrite"):
        write_numbers(tmp_path / "x.zarr", 2)
    write_numbers(tmp_path / "x.zarr", 2, overwrite=True)
    assert numbers(tmp_path / "x.zarr") == 2
    zarr.create_group(tmp_path / "theirs.zarr", attributes={"made with": "streamsvd"})
    for theirs in (tmp_path, tmp_path / "theirs.zarr", tmp_path / "x.zarr/zarr.json"):
        with pytest.raises(ss.InputError, match="left alone"):
            write_numbers(theirs, 3, overwrite=True)


def test_a_store_replaced_under_a_reader_is_not_mixed_with_the_old(tmp_path):
    write_numbers(tmp_path / "x.zarr", 1)
    opened = Store(Location.of(tmp_path / "x.zarr"))
    write_numbers(tmp_path / "x.zarr", 2, overwrite=True)
    with pytest.raises(ss.StoreError, match="open it again"):
        opened.load("x")


def test_version_1_stores_open():
    A = ss.open(FIXTURES / "graph-v1.zarr")
    A.store.verify()
    expected = {("ann", "bob"): 2.5, ("bob", "zoë"): 1.0, ("zoë", "ann"): 0.0, ("zoë", "zoë"): 4.0}
    for matrix in (A.to_scipy().tocoo(), A.T.to_scipy().T.tocoo()):
        pairs = zip(A.row_ids[matrix.row], A.col_ids[matrix.col], strict=True)
        assert dict(zip(pairs, matrix.data, strict=True)) == expected
    result = ss.open(FIXTURES / "svd-v1.zarr")
    assert list(result.row_ids) == list(A.row_ids)
    np.testing.assert_allclose(result.U * result.s @ result.Vt, A.to_scipy().toarray(), atol=1e-5)


def test_files_that_appear_in_the_target_are_kept_and_so_is_the_work(tmp_path):
    (tmp_path / "out").mkdir()
    with (
        pytest.raises(ss.InputError, match="Other files appeared"),
        write_store(Location.of(tmp_path / "out"), "numbers") as writer,
    ):
        writer.add("x", np.full(10, 1))
        (tmp_path / "out/notes.txt").write_text("mine")
    (aside,) = tmp_path.glob("out.*")
    assert numbers(aside) == 1
    aside.rename(tmp_path / "out.streamsvd-replaced")
    with pytest.raises(ss.InputError, match="left alone"):
        write_numbers(tmp_path / "out", 2, overwrite=True)
    assert (tmp_path / "out/notes.txt").read_text() == "mine"


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_group_that_contains_a_store_is_not_one(tmp_path):
    zarr.create_group(tmp_path / "project.zarr")
    write_numbers(tmp_path / "project.zarr/x", 1)
    zarr.consolidate_metadata(tmp_path / "project.zarr")
    with pytest.raises(ss.InputError, match="left alone"):
        write_numbers(tmp_path / "project.zarr", 2, overwrite=True)


@pytest.mark.posix
def test_a_link_is_written_through(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "disk")
    for value in (1, 2):
        write_numbers(tmp_path / "link", value, overwrite=True)
        assert numbers(tmp_path / "disk") == value
    assert (tmp_path / "link").is_symlink()


def test_remote_writes_recover_and_never_expand_wildcards(s3, monkeypatch):
    bucket, options = s3
    write = Location.write

    def stop_before_the_marker(self, *buffers):
        if self.url == f"{bucket}/run1.zarr/zarr.json":
            raise KeyboardInterrupt
        write(self, *buffers)

    with ss.config(storage_options=options):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Location, "write", stop_before_the_marker)
            write_numbers(f"{bucket}/run1.zarr", 1)
        write_numbers(f"{bucket}/run1.zarr", 2)
        with pytest.raises(ss.InputError, match="without"):
            write_numbers(f"{bucket}/run*.zarr", 3, overwrite=True)
        assert numbers(f"{bucket}/run1.zarr") == 2
        assert Location.of(f"{bucket}/run1.zarr").names() == ["x", "zarr.json"]

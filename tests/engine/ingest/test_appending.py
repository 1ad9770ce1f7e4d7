"""Appending against one ingest of everything, and what it must refuse."""

import os
import shutil
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import streamsvd as ss
from streamsvd.cli import main
from streamsvd.errors import InputError, StoreError
from streamsvd.ingest import appending
from streamsvd.kernels.joining import merge_segments
from streamsvd.storage import group
from streamsvd.storage.arrays import ChunkedArray

RELEASED = Path(__file__).parents[2] / "fixtures" / "v1"
KINDS = {"undirected": {}, "directed": {"directed": True}, "bipartite": {"bipartite": True}}
COUNTS = "records", "edges", "loops", "merged_repeats"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "graph.zarr"


def edges(*rows):
    return pd.DataFrame(rows, columns=["source", "target", "weight"][: len(rows[0])])


def random_days(rng, ids, weighted, sizes=(300, 40, 500), n_nodes=400):
    """Each day draws on more nodes, whose ids sort anywhere. Hubs make repeats and loops."""
    names = rng.permutation(n_nodes) - 50
    names = {
        "dense": names,
        "scattered": names * 10**15,
        "text": np.char.add("é", names.astype(str)),
    }
    days = []
    for day, size in enumerate(sizes, 1):
        nodes = (rng.random((2, size)) ** 3 * n_nodes * day / len(sizes)).astype(int)
        days.append(pd.DataFrame(dict(zip(["source", "target"], names[ids][nodes], strict=True))))
        if weighted:
            days[-1]["weight"] = rng.integers(-400, 4000, size) / 4
    return days


def assert_same(A, B, rtol=0):
    assert_array_equal(A.row_ids, B.row_ids)
    assert_array_equal(A.col_ids, B.col_ids)
    assert (A.dtype, A.nnz, A.symmetric) == (B.dtype, B.nnz, B.symmetric)
    for one, other in [(A, B), (A.T, B.T)]:
        assert_allclose(one.to_numpy(), other.to_numpy(), rtol, 1e3 * rtol)
        assert_allclose(one.sum(axis=1), other.sum(axis=1), rtol, 1e3 * rtol)
    assert [A.report[key] for key in COUNTS] == [B.report[key] for key in COUNTS]


def check_days(days, store, **options):
    for day in days:
        A = ss.read_edgelist(day, store=store, append=True, **options)
    rtol = 1e-13 * (options.get("duplicates") == "mean")
    assert_same(A, ss.read_edgelist(pd.concat(days), **options), rtol)
    return A


def content(store):
    return {file: file.read_bytes() for file in store.parent.rglob("*") if file.is_file()}


def assert_refused(store, new, message, **options):
    before = content(store)
    with pytest.raises(InputError, match=message):
        ss.read_edgelist(new, store=store, append=True, **options)
    assert content(store) == before


@pytest.mark.parametrize("duplicates", ["auto", "sum", "count", "mean", "max", "last"])
@pytest.mark.parametrize("kind", KINDS)
def test_appends_equal_one_ingest(store, kind, duplicates):
    rng = np.random.default_rng([*kind.encode(), *duplicates.encode()])
    weighted = duplicates not in ("auto", "count") or (duplicates, kind) == ("auto", "undirected")
    days = random_days(rng, rng.choice(["dense", "scattered", "text"]), weighted)
    with dask.config.set({"streamsvd.tile_side": 64, "streamsvd.chunk_entries": 300}):
        check_days(days, store, duplicates=duplicates, **KINDS[kind]).store.verify()


@pytest.mark.parametrize("rule", ["sum", "max"])
def test_directions_that_combine_as_repeats_do(store, rule):
    days = random_days(np.random.default_rng(0), "dense", True)
    check_days(days, store, duplicates=rule, symmetrize=rule)


@pytest.mark.parametrize(("ids", "weighted"), [("dense", False), ("text", True)])
def test_under_a_limit_with_tiles_larger_than_a_task(store, cramped, ids, weighted):
    days = random_days(np.random.default_rng(1), ids, weighted, (3000, 100, 2000))
    with cramped(400_000):
        check_days(days, store, directed=weighted)


def test_on_workers(store, client):
    days = random_days(np.random.default_rng(2), "text", False, (300, 200))
    with client.as_current():
        check_days(days, store)


def test_tiles_grow_with_the_matrix(store):
    A = check_days(random_days(np.random.default_rng(3), "dense", False, (20, 900)), store)
    assert A.store.attributes["tile_shapes"]["matrix"][0] > 64


def test_new_ids_may_fill_whole_tiles_before_between_and_after(store, cramped):
    ids = np.arange(-400, 1400)
    new = pd.DataFrame({"source": ids, "target": ids[::-1]})
    with cramped():
        check_days([edges((0, 1), (1, 1000), (1000, 1000)), new], store, directed=True)


def test_chunks_leave_the_cache_only_after_their_last_read(store, monkeypatch):
    days = random_days(np.random.default_rng(4), "dense", True, (6000, 100), 4000)
    released, read_late, load = [], [], ChunkedArray.load_chunk

    def load_chunk(array, index):
        read_late.append(array.chunk_file(index) in released)
        return load(array, index)

    def release_pages(array, chunks):
        released.extend(map(array.chunk_file, chunks))

    monkeypatch.setattr(ChunkedArray, "load_chunk", load_chunk)
    monkeypatch.setattr(ChunkedArray, "release_pages", release_pages)
    with dask.config.set({"streamsvd.tile_side": 64, "streamsvd.chunk_entries": 300}):
        for day in days:
            ss.read_edgelist(day, store=store, append=True, bipartite=True, duplicates="mean")
    assert {Path(file.path).parent.name for file in released} >= {"entries", "values", "repeats"}
    assert len(set(released)) == len(released) and not any(read_late)


@pytest.mark.parametrize("seed", range(3))
def test_segments_merge_as_a_stable_sort_would(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        sizes = rng.choice([1, 2, 3, 20, 200], rng.integers(1, 6))
        segments = [np.sort(rng.permutation(300)[:n]) + rng.choice([0, 0, 250]) for n in sizes]
        keys, stops = np.concatenate(segments).astype(np.uint64), sizes.cumsum()
        merged, sources = np.empty(len(keys) + 1, np.uint64), np.empty(len(keys) + 1, np.int64)
        merge_segments(keys, stops - sizes, stops, merged, sources)
        assert_array_equal(merged[1:], np.sort(keys))
        assert_array_equal(sources[1:], np.argsort(keys, kind="stable"))


def test_lists_that_are_their_own_mirror_image(store):
    first = edges((1, 2, 3.0), (2, 1, 3.0), (2, 2, 1.0))
    check_days([first, edges((1, 2, 1.0), (2, 1, 1.0), (0, 2, 5), (2, 0, 5), (2, 2, 4))], store)
    assert_refused(store, edges((7, 8, 1.0)), "1 of 1 edges are not")


def test_a_list_that_may_have_become_its_own_mirror_image_is_a_question(store):
    first, second = edges((1, 2, 3.0), (2, 3, 1.0)), edges((2, 1, 3.0), (3, 2, 1.0))
    ss.read_edgelist(first, store=store)
    assert_refused(store, second, "symmetrize='sum'")
    A = ss.read_edgelist(second, store=store, append=True, symmetrize="sum")
    assert_same(A, ss.read_edgelist(pd.concat([first, second]), symmetrize="sum"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bipartite": True}, r"The pair \(1, 2\) is in .* already. To allow repeats"),
        ({"duplicates": "error"}, "To allow repeats"),
        ({"symmetrize": "mean"}, "the weight of each direction"),
        ({"symmetrize": "sum", "duplicates": "last"}, "the weight of each direction"),
    ],
)
def test_rules_under_which_only_new_pairs_can_join(store, options, message):
    check_days([edges((1, 2, 3.0), (3, 4, 1.0)), edges((0, 4, 2.0), (9, 1, 1))], store, **options)
    assert_refused(store, edges((5, 6, 1.0), (1, 2, 1.0)), message, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"directed": False}, "It is directed, not undirected: pass directed=True"),
        ({"duplicates": "max"}, "It has duplicates='auto' and this has duplicates='max'"),
        ({"weight": None}, "had weights"),
        ({"dtype": "float32"}, "dtype is float64, not float32"),
        ({"source": "target", "target": "source"}, "would go the other way"),
        ({"overwrite": True}, "cannot go with overwrite"),
    ],
)
def test_other_options_are_refused_with_the_difference(store, options, message):
    ss.read_edgelist(edges((1, 2, 3.0)), store=store, directed=True)
    assert_refused(store, edges((2, 3, 1.0)), message, **{"directed": True} | options)


def test_text_cannot_join_integers_but_integers_can_join_text(store, tmp_path):
    (words := tmp_path / "words.txt").write_text("1 2\n2 x\nx y\n")
    (numbers := tmp_path / "numbers.txt").write_text("10 2\n2 3\n")
    ss.read_edgelist(numbers, store=store)
    assert_refused(store, words, "line 2(.|\n)*The store's ids are integers", header=False)
    assert_refused(store, edges(("a", "b")), "The store's ids are integers")
    options = {"store": tmp_path / "text.zarr", "append": True, "header": False}
    ss.read_edgelist(words, mixed_ids=True, **options)
    assert list(ss.read_edgelist(numbers, **options).row_ids) == ["1", "10", "2", "3", "x", "y"]


def test_only_a_store_of_edges_in_order_can_grow(store):
    ss.as_operator(np.eye(3)).to_zarr(store)
    assert_refused(store, edges((1, 2)), "not made from an edge list")
    A = ss.read_edgelist(edges((1, 2)))
    A.with_ids([9, 8], [9, 8]).to_zarr(store, overwrite=True)
    assert_refused(store, edges((1, 3)), "not in ascending order|not made from an edge list")


def test_input_that_the_store_has_read_is_noticed(store, tmp_path):
    (days := tmp_path / "days").mkdir()
    (first := days / "1.txt").write_text("1 2\n2 3\n")
    options = {"duplicates": "count", "directed": True}
    ss.read_edgelist(days, store=store, **options)
    (days / "2.txt").write_text("1 2\n3 1\n")
    for _ in range(2):
        with pytest.warns(UserWarning, match="not added again"):
            A = ss.read_edgelist(days, store=store, append=True, **options)
        assert_same(A, ss.read_edgelist(days, **options))
    assert_refused(store, shutil.copy(first, tmp_path / "copy.txt"), "has read already", **options)
    first.write_text("1 2\n2 3\n3 4\n")
    assert_refused(store, first, "has grown", **options)
    ss.read_edgelist(edges((5, 6)), store=store, append=True, **options)
    assert_refused(store, edges((5, 6)), "this frame already", **options)
    with pytest.raises(InputError, match="have been appended"):
        ss.read_edgelist(days, store=store, **options)


def test_a_first_line_whose_ids_the_store_knows_is_no_header(store, tmp_path):
    ss.read_edgelist(edges(("ann", "bob"), ("bob", "eve")), store=store)
    (day := tmp_path / "day.txt").write_text(
        "ann eve\n" + "".join(f"hub n{c}\n" for c in "abcdefg")
    )
    assert ss.read_edgelist(day, store=store, append=True).report["edges"] == 10


@pytest.mark.parametrize("kind", ["undirected", "weighted", "directed", "bipartite"])
def test_stores_of_the_first_release_grow(store, kind):
    old = ss.open(shutil.copytree(RELEASED / f"sparse-{kind}.zarr", store))
    cells = pd.DataFrame(old.to_numpy(), old.row_ids, old.col_ids)
    ends = [ids[0] + ids[0] + ids[-1] * 50 for ids in (old.row_ids, old.col_ids[::-1])]
    new = edges((ends[0], old.col_ids[0], 1.0), (old.row_ids[0], ends[1], 1.0))
    new = new if old.weighted else new.drop(columns="weight")
    A = ss.read_edgelist(new, store=store, append=True, **KINDS.get(kind, {}))
    found = pd.DataFrame(A.to_numpy(), A.row_ids, A.col_ids)
    assert_array_equal(found.loc[cells.index, cells.columns], cells)
    assert found.loc[ends[0], cells.columns[0]] == found.loc[cells.index[0], ends[1]] == 1
    assert A.nnz == old.nnz + 2 * (1 + bool(old.symmetric))


def test_means_whose_counts_were_not_kept(store):
    options = {"duplicates": "mean", "directed": True}
    A = ss.read_edgelist(edges((1, 2, 1.0), (1, 2, 2.0)), store=store.with_name("new"), **options)
    with group.write_store(group.Location.of(store), "sparse") as writer:  # as version 1 had it
        writer.attributes |= A.store.attributes
        del writer.attributes["history"]
        for name in A.store:
            if not name.endswith("repeats"):
                writer.add(name, A.store[name])
    for weight in (1.0, 5.0):
        B = ss.read_edgelist(edges((2, 1, weight)), store=store, append=True, **options)
    assert B.to_numpy().tolist() == [[0, 1.5], [3, 0]]
    assert_refused(store, edges((1, 2, 6.0)), "whose number was not kept", **options)


@pytest.mark.parametrize("step", ["write_ids", "second move"])
def test_a_writer_that_dies_loses_nothing(store, monkeypatch, step):
    first, second = edges((1, 2), (2, 3)), edges((0, 3))
    ss.read_edgelist(first, store=store)
    snapshot, rename = store.parent / "as killed", os.rename

    def die(*_):
        for path in store.parent.glob("graph.zarr*"):
            if path.is_dir():
                shutil.copytree(path, snapshot / path.name)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if step == "write_ids":
            patch.setattr(appending, "write_ids", die)
        else:
            patch.setattr(os, "rename", lambda a, b: (die if "unfinished" in a else rename)(a, b))
        ss.read_edgelist(second, store=store, append=True)
    assert_same(ss.open(store), ss.read_edgelist(first))
    A = ss.read_edgelist(second, store=snapshot / store.name, append=True)
    assert_same(A, ss.read_edgelist(pd.concat([first, second])))
    assert os.listdir(snapshot) == [store.name]


@pytest.mark.parametrize("ids", ["dense", "text"])
def test_results_from_before_stay_usable(store, ids):
    first, second = random_days(np.random.default_rng(4), ids, False, (300, 300))
    expected = ss.read_edgelist(first).row_ids
    result = ss.eigh(ss.read_edgelist(first, store=store), 2, rng=0)
    unread = ss.open(store)
    ss.read_edgelist(second, store=store, append=True)
    result.to_zarr(saved := store.with_name("result.zarr"))
    assert_array_equal(ss.open(saved).row_ids, expected)
    with pytest.raises(StoreError, match="open it again"):
        unread.to_scipy()


def test_the_command(store, tmp_path):
    def ingest(name, text, *options):
        (tmp_path / name).write_text(text)
        return CliRunner().invoke(main, ["ingest", str(tmp_path / name), str(store), *options])

    assert ingest("1.txt", "1 2\n2 3\n", "--append", "--directed").exit_code == 0
    assert "pass --directed" in ingest("2.txt", "0 2\n", "--append").output
    assert "pass --directed" in ingest("2.txt", "0 2\n", "--append", "--dry-run").output
    assert "--overwrite" in ingest("2.txt", "0 2\n", "--append", "--overwrite").output
    assert ingest("2.txt", "0 2\n", "--append", "--directed").exit_code == 0
    assert ss.open(store).nnz == 3

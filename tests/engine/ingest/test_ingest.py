"""Stores, checkpoints, failures, limits and clusters."""

import errno
import gc
import gzip
import os
import signal
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import click
import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import streamsvd as ss
from streamsvd.cli.reading import reading_options
from streamsvd.errors import InputError, ResourceError, StoreError
from streamsvd.ingest.sorting import Merging, sort_sizes
from streamsvd.readers.edges.edgelist import edge_recipe
from streamsvd.readers.edges.options import EdgeOptions
from streamsvd.readers.text.files import find_files
from streamsvd.runtime import scheduler
from streamsvd.runtime.location import Location

STAGES = ["parse", "ids-nodes", "relabel", "sort", "write"]


@pytest.fixture
def edges(tmp_path):
    rows = np.random.default_rng(0).integers(0, 300, (3000, 3))
    path = tmp_path / "edges.csv"
    path.write_text("from,to,weight\n" + "".join(f"n{a},n{b},{w}\n" for a, b, w in rows))
    return path


def same(A, B):
    return A.row_ids.tolist() == B.row_ids.tolist() and (A.to_scipy() != B.to_scipy()).nnz == 0


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file() and "lock" not in path.name]


def fail_in(monkeypatch, stage, error):
    write = Location.write

    def failing(self, *buffers):
        write(self, *buffers)
        if f"/{stage}/" in self.url:
            raise error

    monkeypatch.setattr(Location, "write", failing)


def test_a_store_is_reused_only_for_the_same_input_and_options(edges, tmp_path):
    store = tmp_path / "store"
    first = ss.read_edgelist(edges, store=store)
    written = (store / "zarr.json").stat().st_mtime_ns
    assert same(ss.read_edgelist(edges, store=store), first)
    assert (store / "zarr.json").stat().st_mtime_ns == written
    with pytest.raises(InputError, match=r"differs in directed.*overwrite=True"):
        ss.read_edgelist(edges, store=store, directed=True)
    edges.write_text("1 2\n")
    with pytest.raises(InputError, match="differs in inputs"):
        ss.read_edgelist(edges, store=store)
    assert ss.read_edgelist(edges, store=store, overwrite=True).shape == (2, 2)
    with pytest.raises(InputError, match="left alone"):
        ss.read_edgelist(edges, store=tmp_path, overwrite=True)


def test_without_a_store_scratch_lasts_as_long_as_the_matrix(edges, tmp_path):
    with ss.config(scratch=tmp_path / "scratch"):
        transposed = ss.read_edgelist(edges, directed=True).T
    gc.collect()
    assert transposed.to_scipy().nnz == transposed.nnz
    del transposed
    gc.collect()
    assert not files_in(tmp_path / "scratch")


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("error", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), ResourceError)],
)
def test_a_failure_keeps_the_old_store_and_leaves_nothing(
    edges, tmp_path, monkeypatch, stage, error, raised
):
    store = tmp_path / "store"
    old, before = ss.read_edgelist(edges, store=store, directed=True), files_in(tmp_path)
    fail_in(monkeypatch, stage, error)
    with ss.config(scratch=tmp_path / "scratch"), pytest.raises(raised):
        ss.read_edgelist(edges, store=store, overwrite=True)
    assert files_in(tmp_path) == before
    assert same(ss.open(store), old)


KILLED = """
import os, signal, sys
import dask, streamsvd as ss
from streamsvd.runtime import scheduler
from streamsvd.runtime.location import Location

edges, folder, *stages = sys.argv[1:]
ss.read_edgelist(edges)  # the children share what this imports and compiles
write = Location.write
for stage in stages:
    if (child := os.fork()) == 0:
        def dying(self, *buffers):
            write(self, *buffers)
            if f"/{stage}/" in self.url:
                os.kill(os.getpid(), signal.SIGKILL)
        Location.write = dying
        dask.config.set({"streamsvd.workspace": 300_000, "streamsvd.tile_side": 128})
        ss.config(checkpoint=f"{folder}/{stage}.checkpoint")
        ss.read_edgelist(edges, store=f"{folder}/{stage}.zarr")
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks a process for each stage")
def test_a_killed_ingest_continues_after_its_last_stage(edges, tmp_path):
    command = [sys.executable, "-c", KILLED, edges, tmp_path, *STAGES]
    codes = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert codes == [str(-signal.SIGKILL)] * len(STAGES)
    expected = ss.read_edgelist(edges)
    for finished, stage in zip([None, *STAGES], STAGES, strict=False):
        store, checkpoint = tmp_path / f"{stage}.zarr", tmp_path / f"{stage}.checkpoint"
        with pytest.raises(StoreError, match="unfinished"):
            ss.open(store)
        with ss.config(checkpoint=checkpoint):
            with pytest.raises(StoreError, match="another job"):
                ss.read_edgelist(edges, store=store, directed=True)
            A = ss.read_edgelist(edges, store=store)  # under another plan, too
        assert same(A, expected)
        assert A.report.get("resumed_after") == finished
        assert A.report["merged_repeats"] == expected.report["merged_repeats"]
        assert not files_in(checkpoint)


def test_a_damaged_checkpoint_is_refused(edges, tmp_path, monkeypatch):
    with ss.config(checkpoint=tmp_path / "checkpoint"):
        fail_in(monkeypatch, "sort", KeyboardInterrupt())
        with pytest.raises(KeyboardInterrupt):
            ss.read_edgelist(edges)
        monkeypatch.undo()
        run = next(tmp_path.glob("checkpoint/*/relabel/*"))
        run.write_bytes(run.read_bytes()[:-1])
        with pytest.raises(StoreError, match="relabel are damaged"):
            ss.read_edgelist(edges)


def test_work_that_cannot_fit_is_refused_at_once(edges, monkeypatch):
    estimate = edge_recipe(find_files(edges), EdgeOptions(directed=True))
    assert estimate.records == pytest.approx(3000, rel=0.05)
    monkeypatch.setattr(Location, "free_bytes", lambda _: estimate.scratch_bytes / 2)
    with pytest.raises(ResourceError, match=r"ingest needs about .* of disk"):
        ss.read_edgelist(edges)
    with ss.config(memory_limit="4GB"), pytest.raises(ResourceError, match="Raise `memory_limit`"):
        sort_sizes(10**13, Merging(weighted=False))


def test_every_task_can_be_run_again(edges, monkeypatch, cramped):
    expected, run_task = ss.read_edgelist(edges), scheduler._run_task
    monkeypatch.setattr(scheduler, "_run_task", lambda *task: [run_task(*task), run_task(*task)][1])
    with cramped():
        A = ss.read_edgelist(edges)
    monkeypatch.undo()
    assert same(A, expected)
    assert A.report["records"] == 3000


def test_workers_give_the_same_matrix(edges, client, cramped):
    expected, frame = ss.read_edgelist(edges), pd.read_csv(edges)
    with client.as_current():
        with cramped(1_500_000):
            assert same(ss.read_edgelist(edges), expected)
        assert same(ss.read_edgelist(frame), expected)
        assert same(ss.read_edgelist(dd.from_pandas(frame, npartitions=2)), expected)
        edges.write_text("1 2\n2 3\n")
        assert ss.read_edgelist(edges).row_ids.tolist() == [1, 2, 3]
        edges.write_text("1 2\n3\n")
        with pytest.raises(InputError, match="line 2"):
            ss.read_edgelist(edges)


def test_input_scratch_and_store_on_s3(edges, s3):
    url, options = s3
    options = options | {"secret": "hunter2"}
    filesystem, expected = fsspec.filesystem("s3", **options), ss.read_edgelist(edges)
    lines = edges.read_bytes().splitlines(keepends=True)
    filesystem.pipe(f"{url}/in/a.csv", b"".join(lines[:1000]))
    filesystem.pipe(f"{url}/in/b.csv.gz", gzip.compress(b"".join(lines[:1] + lines[1000:])))
    filesystem.pipe(f"{url}/edges.parquet", pd.read_csv(edges).to_parquet())
    assert same(ss.read_edgelist(f"{url}/edges.parquet", storage_options=options), expected)
    with ss.config(scratch=f"{url}/scratch", storage_options=options):
        for _ in ("made", "reused"):
            A = ss.read_edgelist(f"{url}/in/*", store=f"{url}/store")
    assert same(A, expected)
    filesystem.invalidate_cache()
    assert not filesystem.find(f"{url}/scratch")
    assert b"hunter2" not in b"".join(filesystem.cat(filesystem.find(f"{url}/store")).values())


def test_a_token_in_a_url_is_neither_saved_nor_shown(edges, tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            A = ss.read_edgelist(f"{url}/edges.csv?token=hunter2", store=tmp_path / "store")
            with pytest.raises(InputError, match="gone") as refused:
                ss.read_edgelist(f"{url}/gone.csv?token=hunter2")
        finally:
            server.shutdown()
    assert same(A, ss.read_edgelist(edges))
    assert "hunter2" not in str(refused.value) + (tmp_path / "store/zarr.json").read_text()


def test_command_line_options_become_keyword_arguments():
    @click.command()
    @reading_options
    def command(**options):
        return options

    def parsed(line):
        return CliRunner().invoke(command, line, standalone_mode=False).return_value

    assert parsed("") == {}
    assert parsed("--bipartite --source 1 --target item --weight none --no-header") == {
        "bipartite": True,
        "source": 1,
        "target": "item",
        "weight": None,
        "header": False,
    }

"""No secret is written or shown. The servers are our own, on loopback."""

import os
import pickle
import subprocess
import sys
import traceback
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import cloudpickle
import dask
import numpy as np
import pandas as pd
import pytest
import zarr
from click.testing import CliRunner
from moto.s3.models import S3Backend
from numpy.testing import assert_allclose

import streamsvd as ss
from streamsvd.cli import main
from streamsvd.inference import PCA
from streamsvd.runtime import credentials, dispatch
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import run

SECRET = "sesame-0123456789"
M = np.random.default_rng(0).normal(size=(400, 6)) * 0.5 ** np.arange(6)


@pytest.fixture
def private(s3):
    """A bucket with `M` in several forms, and options whose secret can be searched for."""
    bucket, options = s3[0], s3[1] | {"secret": SECRET}
    frame = pd.DataFrame(M, columns=list("abcdef"))
    frame.to_csv(f"{bucket}/m.csv", index=False, storage_options=options)
    frame.to_parquet(f"{bucket}/m.parquet", storage_options=options)
    zarr.create_array(f"{bucket}/m.zarr", data=M, chunks=(200, 6), storage_options=options)
    ss.as_operator(M).to_zarr(f"{bucket}/store.zarr", storage_options=options)
    return bucket, options


def file_watcher():
    """A function that starts watching a process, and at its second call returns what it saw."""

    def toggle():
        if (watch := vars(sys).pop("watched_files", None)) is not None:
            watch("os.remove", ())
            return watch.contents

        def watch(event, arguments):
            if watch.closed:
                return
            if event == "open" and isinstance(arguments[0], str | os.PathLike):
                if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                    watch.paths.add(arguments[0])
            elif event == "os.rename":
                watch.paths.add(arguments[1])
            if event in ("os.rename", "os.remove", "shutil.rmtree"):
                for path in list(watch.paths):
                    with suppress(OSError):
                        watch.contents.add(Path(path).read_bytes())
                watch.closed = not arguments

        watch.paths, watch.contents, watch.closed = set(), set(), False
        sys.watched_files = watch
        sys.addaudithook(watch)

    return toggle


@pytest.mark.parametrize("remote_scratch", [False, True])
def test_no_byte_that_a_run_writes_holds_a_secret(
    client, private, tmp_path, monkeypatch, remote_scratch
):
    bucket, options = private
    uploaded, put = [], S3Backend.put_object

    def spy(*arguments, **named):
        key = put(*arguments, **named)
        uploaded.append(key.value)
        return key

    monkeypatch.setattr(S3Backend, "put_object", spy)
    monkeypatch.setattr(dispatch, "_LARGEST_IN_GRAPH", 0)  # every task goes through scratch
    place = f"{bucket}/work" if remote_scratch else str(tmp_path)
    settings = {"scratch": f"{place}/scratch", "checkpoint": f"{place}/progress"}
    toggle = file_watcher()
    toggle(), client.run(toggle)
    try:
        with client.as_current(), ss.config(storage_options=options, **settings):
            own_array = zarr.open(f"{bucket}/m.zarr", mode="r", storage_options=options)
            table = ss.read_table(f"{bucket}/m.csv")
            for A in table, ss.as_operator(own_array), ss.open(f"{bucket}/store.zarr"):
                assert_allclose(A.T @ np.ones(400), M.sum(axis=0))
            assert_allclose(A.to_dask().compute(scheduler=client), M)
            PCA(2).fit(ss.read_table(f"{bucket}/m.parquet"))
            ss.svd(A, 2, rng=0).to_zarr(f"{place}/result.zarr")
            root = Location.of(bucket)
            (found,) = run("answer", lambda name: root / name, ["m.csv"])
            assert found.exists()
            client.dump_cluster_state(str(tmp_path / "state"), exclude=(), format="yaml")
            assert SECRET not in repr(dask.config.config)
    finally:
        on_disk = [*toggle(), *(one for seen in client.run(toggle).values() for one in seen)]
    written = b"".join(on_disk + uploaded)
    assert b"_run_task" in written and b"zarr_format" in written  # it saw tasks and stores
    assert SECRET.encode() not in written


def test_a_pickle_holds_no_secret_and_works_where_there_are_credentials(private, monkeypatch):
    bucket, options = private
    opened = [ss.open(f"{bucket}/{name}", options) for name in ("m.zarr", "store.zarr")]
    opened.append(ss.read_table(f"{bucket}/m.parquet", storage_options=options))
    pickles = [cloudpickle.dumps(A) for A in opened]
    assert SECRET.encode() not in b"".join(pickles)
    for pickled in pickles:
        assert_allclose(pickle.loads(pickled).to_numpy(), M)
    for name in ("_by_handle", "_by_content"):  # as in another process
        monkeypatch.setattr(credentials, name, {})
    for pickled in pickles:
        with pytest.raises(ss.InputError, match="holds no credentials"):
            pickle.loads(pickled)
        with ss.config(storage_options=options):
            assert_allclose(pickle.loads(pickled).to_numpy(), M)


@pytest.mark.parametrize(
    "url", ["ftp://me:{}@127.0.0.1/x", "http://{}@127.0.0.1/x", "zip://x::http://127.0.0.1/a?t={}"]
)
def test_a_secret_in_a_url_stays_out_of_pickles_and_settings(url):
    location = Location.of(url.format(SECRET))
    assert SECRET.encode() not in pickle.dumps(location)
    assert pickle.loads(pickle.dumps(location)).url == location.url
    with ss.config(scratch=location.url, checkpoint=location.url):
        assert SECRET not in repr(dask.config.config)


@pytest.fixture(params=[404, 403, 500])
def failing(request):
    """A URL, with a password and a token, for each name on a server that answers with an error."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(request.param)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://me:{SECRET}@127.0.0.1:{server.server_port}/{{}}?token={SECRET}/%2B"
        server.shutdown()


def test_no_error_shows_a_password_or_a_token(failing):
    readers = ss.open, ss.as_operator, ss.read_table, ss.read_edgelist, ss.read_mtx, ss.read_result
    for ending in "npy", "npz", "zarr", "h5", "h5ad", "nc", "mtx", "csv", "parquet":
        url = failing.format(f"x.{ending}")
        for reader in readers:
            with pytest.raises((OSError, ValueError)) as failure:
                reader(url)
            assert SECRET not in "".join(traceback.format_exception(failure.value)), (url, reader)
        for line in ["info", url], ["svd", url, "-k", "1"]:
            outcome = CliRunner().invoke(main, line, catch_exceptions=False)
            assert outcome.exit_code == 1 and SECRET not in outcome.output


@pytest.fixture
def spill_everything():
    def spill(dask_worker):
        while dask_worker.data.fast:
            dask_worker.data.evict()
        files = Path(dask_worker.local_directory, "storage").iterdir()
        return b"".join(file.read_bytes() for file in files)

    return spill


def test_a_returned_dask_array_brings_its_secret_only_to_a_cluster(
    private, request, spill_everything
):
    from distributed import Client

    array = ss.open(f"{private[0]}/m.zarr", private[1]).to_dask()
    pickled = cloudpickle.dumps(array)
    assert SECRET.encode() not in pickled
    assert_allclose(pickle.loads(pickled).compute(scheduler="sync"), M)
    with Client(request.getfixturevalue("cluster"), set_as_default=False) as client:
        assert_allclose(client.compute(array).result(), M)
        assert SECRET.encode() not in cloudpickle.dumps(array)
        # The array's source is a value in its graph, which a worker that is short of room spills.
        (source,) = (value for value in dict(array.dask).values() if hasattr(value, "read"))
        held = client.submit(lambda: source)
        assert held.exception() is None
        spilled = b"".join(client.run(spill_everything).values())
        assert b"Parcel" in spilled and SECRET.encode() not in spilled
        rows = client.submit(lambda found: found.read(slice(0, 200), slice(0, 6)), held)
        assert_allclose(rows.result(), M[:200])


def test_options_from_the_environment_leave_dasks_configuration():
    code = """
import dask
from streamsvd.runtime.settings import setting
print(dask.config.config, setting("storage_options") == {"secret": input()}, sep="\\n")
"""
    env = os.environ | {"DASK_STREAMSVD__STORAGE_OPTIONS__SECRET": SECRET}
    shown = subprocess.check_output([sys.executable, "-c", code], env=env, input=SECRET, text=True)
    assert SECRET not in shown and shown.endswith("True\n")

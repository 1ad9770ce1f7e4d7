"""Real clusters and a real S3 server, all on loopback."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import streamsvd as ss
from streamsvd.cli import main
from streamsvd.runtime.cluster import connect
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import run

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
SECRET = "sesame-0123456789"


@pytest.fixture
def edges(tmp_path):
    ss.datasets.BlockModel(3000, 60_000, 4, within=0.9, tail=None).write(tmp_path / "edges.txt")
    return tmp_path / "edges.txt"


def same_result(found, expected):
    assert_allclose(found.values, expected.values, rtol=1e-5)
    assert_allclose(found.to_frame(), expected.to_frame(), atol=1e-4)


@pytest.mark.parametrize("function", [ss.svd, ss.eigh])
@pytest.mark.parametrize("solver", [None, ss.RsRSVD(power=2, n_sketches=2)])
def test_workers_agree_with_threads(client, cramped, edges, function, solver):
    def solve():
        A = ss.read_edgelist(edges, directed=function is ss.svd)
        return function(A, k=4, solver=solver, rng=0)

    with cramped(1 << 26):
        expected = solve()
        with client.as_current():
            same_result(solve(), expected)


def test_tasks_and_spans_are_named(client, edges, capsys):
    matrix = ss.read_edgelist(edges).to_scipy()
    with client.as_current(), ss.config(progress=True):
        ss.eigh(ss.read_edgelist(edges), k=4, rng=0)
        ss.eigh(matrix, k=4, rng=0)

    def traffic(dask_scheduler):
        prefixes = dask_scheduler.task_prefixes.values()
        spans = {span.name for span in dask_scheduler.extensions["spans"].spans.values()}
        return {prefix.name for prefix in prefixes}, spans

    names, spans = client.run_on_scheduler(traffic)
    assert {"parse", "sort", "product", "orthogonalise"} <= names
    assert ("eigh", "product") in spans
    assert re.search(r"eigh: \w+, pass \d", capsys.readouterr().err)


def test_a_task_outlives_the_death_of_every_worker(tmp_path):
    def die_once(item):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return item

    with LocalCluster(n_workers=1, threads_per_worker=1, **LOOPBACK) as cluster, Client(cluster):
        assert run("fragile", die_once, [1, 2]) == [1, 2]


def test_places_that_workers_cannot_see_are_refused(client, edges):
    private = f"memory://{uuid.uuid4().hex}"  # each process has its own
    A = ss.read_edgelist(edges, store=f"{private}/graph.zarr")
    with client.as_current():
        with pytest.raises(ss.ResourceError, match="cannot see the store"):
            ss.eigh(A, k=2)
        with ss.config(scratch=private), pytest.raises(ss.ResourceError, match="see the scratch"):
            ss.read_edgelist(edges)


def test_a_workers_limit_drives_the_plan(client, edges):
    A = ss.read_edgelist(edges)
    with client.as_current():
        planned = ss.plan(A, k=4)
    assert (planned.memory_limit, planned.memory_bytes) == (1_500_000_000, 0)


def test_the_command_line_uses_separate_scheduler_and_worker_programs(edges, tmp_path):
    dask, file = Path(sys.executable).with_name("dask"), tmp_path / "scheduler.json"
    shared = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file]
    programs = [
        subprocess.Popen([dask, "scheduler", "--port", "0", *shared]),
        subprocess.Popen([dask, "worker", "--nthreads", "2", "--no-nanny", *shared], cwd="/"),
    ]
    try:
        deadline = time.monotonic() + 60
        while not (file.exists() and file.read_text()) and time.monotonic() < deadline:
            time.sleep(0.1)
        address = json.loads(file.read_text())["address"]
        arguments = ["svd", str(edges), "-k", "4", "-o", str(tmp_path / "out.zarr")]
        outcome = CliRunner().invoke(main, [*arguments, "--scheduler", address])
        assert outcome.exit_code == 0, outcome.output
        with Client(address, set_as_default=False) as client:
            assert "product" in client.run_on_scheduler(
                lambda dask_scheduler: [*dask_scheduler.task_prefixes]
            )
    finally:
        for program in programs:
            program.kill()
            program.wait()
    same_result(ss.open(tmp_path / "out.zarr"), ss.svd(ss.read_edgelist(edges), k=4, rng=0))


def test_our_own_cluster_listens_on_loopback_only():
    with connect(None, None) as client:
        processes = [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]
        sockets = [socket for process in processes for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}
        assert client.dashboard_link.startswith("http://127.0.0.1:")


def test_a_job_runs_from_object_storage_and_leaks_no_secret(client, s3, edges, caplog):
    bucket, options = s3
    options = options | {"secret": SECRET}
    root = Location.of(bucket, options)
    (root / "edges.txt").write(edges.read_bytes())
    expected = ss.eigh(ss.read_edgelist(edges), k=4, rng=0)
    with client.as_current(), ss.config(scratch=f"{bucket}/scratch", storage_options=options):
        for directed in (True, False):  # the second replaces the first
            A = ss.read_edgelist(
                f"{bucket}/edges.txt", store=f"{bucket}/g.zarr", directed=directed, overwrite=True
            )
        result = ss.eigh(A, k=4, rng=0)
        result.to_zarr(f"{bucket}/vectors.zarr")
        same_result(ss.open(f"{bucket}/vectors.zarr"), expected)
        with pytest.raises(FileNotFoundError) as failure:
            run("fail", Location.read, [root / "absent"])
    assert root.names() == ["edges.txt", "g.zarr", "scratch", "vectors.zarr"]
    written = b"".join(root.filesystem.cat(root.path, recursive=True, on_error="omit").values())
    assert SECRET.encode() not in written
    shown = [A, A.report, A.store.location, failure.value, caplog.text, client.get_worker_logs()]
    assert SECRET not in repr([*shown, client.get_scheduler_logs(), client.get_events()])


def test_a_password_in_a_url_is_never_shown():
    location = Location.of(f"ftp://user:{SECRET}@127.0.0.1/edges.txt?token={SECRET}")
    assert str(location) == "ftp://127.0.0.1/edges.txt"
    assert SECRET not in repr(location)


def test_arrays_in_memory_reach_the_workers_through_scratch(client):
    matrix = np.random.default_rng(0).normal(size=(30_000, 60)) * 0.8 ** np.arange(60)
    with client.as_current():
        result = ss.svd(matrix, k=3, rng=0)
    assert_allclose(result.s, np.linalg.svd(matrix, compute_uv=False)[:3])

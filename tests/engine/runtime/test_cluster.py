"""Real clusters and a real S3 server, all on loopback."""

import functools
import json
import os
import platform
import re
import socket
import subprocess
import sys
import time
import uuid

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from sklearn.metrics import adjusted_rand_score

import streamsvd as ss
from streamsvd.cli import main
from streamsvd.inference import SpectralClustering
from streamsvd.runtime.cluster import connect
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import current_plan, run
from streamsvd.storage.mapped import MappedArray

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
    assert re.search(r"Finding eigenvectors .* 100% .* passes", capsys.readouterr().err)


def test_a_task_outlives_the_death_of_every_worker(tmp_path):
    def die_once(item):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            psutil.Process().kill()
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


@pytest.fixture
def programs(tmp_path):
    """The address of a scheduler with one worker, both programs of their own, and its process."""
    dask, file = [sys.executable, "-m", "dask"], tmp_path / "scheduler.json"
    shared = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file]
    started = [
        subprocess.Popen([*dask, "scheduler", "--port", "0", *shared]),
        subprocess.Popen([*dask, "worker", "--nthreads", "2", "--no-nanny", *shared], cwd="/"),
    ]
    try:
        deadline = time.monotonic() + 60
        while not (file.exists() and file.read_text()) and time.monotonic() < deadline:
            time.sleep(0.1)
        yield json.loads(file.read_text())["address"], started[0]
    finally:
        for program in started:
            program.kill()
            program.wait()


def test_the_command_line_uses_separate_programs_and_says_when_they_die(programs, edges, tmp_path):
    address, scheduler = programs
    arguments = ["svd", str(edges), "-k", "4", "--scheduler", address, "-o"]
    outcome = CliRunner().invoke(main, [*arguments, str(tmp_path / "out.zarr")])
    assert outcome.exit_code == 0, outcome.output
    same_result(ss.open(tmp_path / "out.zarr"), ss.svd(ss.read_edgelist(edges), k=4, rng=0))

    def products(dask_scheduler):
        return dask_scheduler.task_prefixes["product"].state_counts["memory"]

    endless = [*arguments, tmp_path / "lost.zarr", "--solver", "rs-rsvd", "--power", "400"]
    with Client(address, set_as_default=False) as client:
        before = client.run_on_scheduler(products)
        command = subprocess.Popen(
            [sys.executable, "-m", "streamsvd", *endless], stderr=subprocess.PIPE, text=True
        )
        while client.run_on_scheduler(products) == before and command.poll() is None:
            time.sleep(0.1)
    scheduler.kill()
    (line,) = command.communicate(timeout=100)[1].splitlines()
    assert line.startswith("Error: The connection to the Dask scheduler was lost.")
    assert command.returncode == 1
    assert not list(tmp_path.glob("lost*"))


def test_an_adaptive_cluster_gets_its_first_worker_however_long_that_takes(monkeypatch):
    monkeypatch.setattr("streamsvd.runtime.cluster._QUIET_WAIT", 0.01)
    with LocalCluster(n_workers=0, threads_per_worker=1, **LOOPBACK) as cluster, Client(cluster):
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=10)
        with pytest.warns(UserWarning, match="no workers yet"):
            assert os.getpid() not in run("where", lambda _: os.getpid(), [1, 2])


@pytest.mark.parametrize("function", [ss.svd, ss.eigh])
def test_several_machines_share_no_mapped_file(client, cramped, edges, monkeypatch, function):
    def solve():
        A = ss.read_edgelist(edges, directed=function is ss.svd)
        in_memory = np.random.default_rng(0).normal(size=(3000, 20))
        labels = SpectralClustering(4, random_state=0).fit(A).labels_
        return function(A, k=4, rng=0), ss.svd(in_memory, k=2, rng=0), labels

    with cramped(1 << 26):
        *expected, labels = solve()
        monkeypatch.setattr(socket, "gethostname", Elsewhere())
        monkeypatch.delattr(MappedArray, "__init__")
        with client.as_current():
            assert not current_plan().one_machine
            *found, found_labels = solve()
    for pair in zip(found, expected, strict=True):
        same_result(*pair)
    assert adjusted_rand_score(found_labels, labels) > 0.99


class Elsewhere:
    """Names another machine in this process, and the real one in a worker."""

    def __call__(self):
        return "elsewhere"

    def __reduce__(self):
        return functools.partial, (platform.node,)


def test_our_own_cluster_listens_on_loopback_only():
    with connect(None, None) as client:
        processes = [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]
        sockets = [one for process in processes for one in process.net_connections()]
        assert {one.laddr.ip for one in sockets if one.status == "LISTEN"} == {"127.0.0.1"}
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

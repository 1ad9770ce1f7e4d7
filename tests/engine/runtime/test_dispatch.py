"""The shortcuts that make stages on workers quick, none of which may lose anything."""

import gc
import os
import threading
import time

import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster, get_worker
from distributed.core import Status

from streamsvd.panels.algebra import filled
from streamsvd.panels.arrays import load
from streamsvd.panels.sweeps import Output, materialise, sweep
from streamsvd.runtime import dispatch, memory
from streamsvd.runtime.scheduler import job, run

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(autouse=True)
def every_stage_is_brief(monkeypatch):
    monkeypatch.setattr(dispatch, "_BRIEF_SECONDS", 1e6)


def n_scheduled(client, name):
    def count(dask_scheduler):
        return dask_scheduler.task_prefixes[name].state_counts["memory"]

    return client.run_on_scheduler(count)


def test_repeats_skip_the_scheduler_and_keep_their_workers(client):
    with client.as_current(), job("repeating"):
        rounds = [run("again", lambda item: (item, os.getpid()), range(4)) for _ in range(3)]
    assert n_scheduled(client, "again") == 4
    assert rounds[1] == rounds[2]
    items, processes = zip(*rounds[2], strict=True)
    assert items == (0, 1, 2, 3)
    assert set(processes) == set(client.run(os.getpid).values())


def test_an_error_arrives_as_itself(client):
    with client.as_current(), job("failing"):
        assert run("invert", lambda item: 1 / item, [1, 2]) == [1, 0.5]
        with pytest.raises(ZeroDivisionError):
            run("invert", lambda item: 1 / item, [1, 0])


@pytest.mark.linux
def test_a_task_reuses_freed_memory_and_leaves_the_workers_allocator_as_it_was(client):
    def count_faults(megabytes_held):
        import resource

        _held = [np.empty(1 << 13) for _ in range(16 * megabytes_held)]
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(50):
            [np.ones(1 << 17) for _ in range(30)]
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    with client.as_current():
        # With some of these, the temporaries reach into a second of glibc's heaps.
        in_tasks = run("fault", count_faults, [0, 16, 32, 48])
    assert 4 * max(in_tasks) < client.submit(count_faults, 0).result()


def test_a_local_task_leaves_the_clients_allocator_alone(client, monkeypatch):
    changes = []
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")  # as starting a nanny does
    monkeypatch.setattr(memory, "_mallopt", lambda: lambda *change: changes.append(change))
    with client.as_current():
        run("here", int, [1, 2], local=True)
    assert not changes


@pytest.fixture
def in_process():
    """The default client of a cluster that a test may spoil, with two workers in this process."""
    options = {"n_workers": 2, "threads_per_worker": 1, "processes": False, "protocol": "tcp"}
    with LocalCluster(**options, **LOOPBACK) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.parametrize("state", ["paused", "busy"])
def test_a_worker_that_cannot_start_leaves_its_tasks_to_the_scheduler(in_process, state):
    worker = in_process.cluster.workers[0]
    with job("declining"):
        run("declined", int, range(4))
        if state == "paused":
            worker.memory_manager.memory_pause_fraction = False
            in_process.sync(set_status, worker, Status.paused)
        else:
            hold = in_process.submit(hold_until_a_task_waits, workers=[worker.address])
            wait_until(lambda: worker.state.executing_count or hold.done())
        assert run("declined", int, range(4)) == [0, 1, 2, 3]
    assert n_scheduled(in_process, "declined") == 6


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)


def hold_until_a_task_waits():
    wait_until(lambda: get_worker().state.ready)


async def set_status(worker, status):
    worker.status = status


@pytest.mark.parametrize("watcher", ["idle timeout", "adaptive"])
def test_a_cluster_that_shuts_down_when_idle_sees_every_task(in_process, watcher):
    if watcher == "adaptive":
        in_process.cluster.adapt(minimum=2, maximum=2)
    else:
        in_process.cluster.scheduler.idle_timeout = 3600
    with job("watched"):
        for _ in range(3):
            run("seen", int, [1, 2])
    assert n_scheduled(in_process, "seen") == 6


@pytest.mark.parametrize("straight", [False, True])
def test_a_dropped_worker_neither_holds_up_a_stage_nor_spoils_its_panel(
    in_process, tmp_path, monkeypatch, straight
):
    def copy_late(rows, out):
        if not (tmp_path / "began").exists():
            (tmp_path / "began").touch()
            wait_until((tmp_path / "go").exists)
        out[...] = rows

    def drop():
        wait_until((tmp_path / "began").exists)
        in_process.sync(scheduler.remove_worker, first.address, close=False, stimulus_id="hung")

    monkeypatch.setattr(dispatch, "_PATIENCE", 0.05)
    scheduler, workers = in_process.cluster.scheduler, in_process.cluster.workers.values()
    first = min(workers, key=lambda worker: worker.address)
    with job("dropping"):
        ones = materialise("copy" if straight else "fill", filled((100, 8), 1))
        threading.Thread(target=drop).start()
        try:
            (copy,) = sweep("copy", copy_late, [ones], [Output(8, float)]).panels
            del ones
            gc.collect()
            twos = materialise("fill", filled((100, 8), 2))
        finally:
            (tmp_path / "go").touch()
        first.executor.shutdown()
        assert (load(copy) == 1).all() and (load(twos) == 2).all()


def test_a_death_repeats_no_finished_task_and_a_watcher_sees_every_one(tmp_path):
    def die_once(item):
        if item == "fatal" and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            psutil.Process().kill()
        with open(tmp_path / "log", "a") as log:
            print(item, file=log)
        return item

    with (
        LocalCluster(n_workers=1, threads_per_worker=1, **LOOPBACK) as cluster,
        Client(cluster) as client,
    ):
        with job("dying"):
            for items in (["first"], ["before", "fatal", "after"]):
                assert run("fragile", die_once, items) == items
        ran = (tmp_path / "log").read_text().split()
        assert sorted(ran) == ["after", "before", "fatal", "first"]

        client.get_task_stream()
        with job("watched"):
            for _ in range(3):
                run("seen", int, [1, 2])
        assert n_scheduled(client, "seen") == 6

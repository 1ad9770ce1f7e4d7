"""The shortcuts that make stages on workers quick, none of which may lose anything."""

import os

import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster

from streamsvd.runtime import dispatch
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
    def count_faults(_=None):
        import resource

        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(50):
            [np.ones(1 << 17) for _ in range(30)]
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    with client.as_current():
        in_tasks = run("fault", count_faults, [0, 1])
    assert 4 * max(in_tasks) < client.submit(count_faults).result()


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

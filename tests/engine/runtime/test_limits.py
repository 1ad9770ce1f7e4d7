"""The memory limit and scratch hold wherever a call is made."""

import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace

import joblib
import numpy as np
import psutil
import pytest

import streamsvd as ss
from streamsvd.runtime import machine, turns
from streamsvd.runtime.scheduler import current_plan, job
from streamsvd.runtime.scratch import Scratch, scratch_place


def test_joblibs_processes_follow_the_settings_as_they_change(tmp_path):
    def seen():
        return current_plan().memory_limit, str(scratch_place())

    def in_pool():
        return set(joblib.Parallel(2)(joblib.delayed(seen)() for _ in range(4)))

    half = psutil.virtual_memory().total / 2
    assert all(limit < half for limit, _ in in_pool())  # and the pool is running from here on
    for limit in (10**9, 2 * 10**9):
        with ss.config(memory_limit=limit, scratch=tmp_path / str(limit)):
            assert in_pool() == {(limit, str(tmp_path / str(limit)))}
    assert {place for _, place in in_pool()} == {str(scratch_place())}


def test_a_process_pool_follows_the_limit():
    spawn = multiprocessing.get_context("spawn")
    with ss.config(memory_limit="900MB", threads=1), ProcessPoolExecutor(1, spawn) as pool:
        plan = pool.submit(current_plan).result()
    assert (plan.memory_limit, plan.threads) == (900_000_000, 1)


def test_a_users_task_plans_within_its_worker(client):
    plan = client.submit(current_plan, pure=False).result()
    assert plan.memory_limit <= 1_500_000_000
    assert (plan.threads, plan.on_cluster) == (1, False)


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/user/job", "user/job/memory.max"),
        ("0::/user/job", "user/job/memory.high"),
        ("0::/user/job", "user/memory.high"),
        ("0::/", "memory.high"),
        ("4:memory:/slurm/job", "memory/slurm/memory.limit_in_bytes"),
    ],
)
def test_control_groups_bound_the_default(tmp_path, monkeypatch, membership, file):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / file).write_text("2000000000\n")
    (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(machine, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    assert machine.granted_memory() == 2 * 10**9
    assert current_plan().memory_limit < 2 * 10**9


@pytest.mark.parametrize(
    "given", [{"MEM_PER_NODE": "2048"}, {"MEM_PER_CPU": "512", "CPUS_ON_NODE": "4"}]
)
def test_slurm_bounds_the_default(monkeypatch, given):
    for name, value in given.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert machine.granted_memory() == 2 << 30
    assert current_plan().memory_limit < 2 << 30


@pytest.mark.linux
@pytest.mark.parametrize("name", ["ram", "ram/user/tmp", "link/tmp"])
def test_scratch_anywhere_under_a_ram_disk_is_noticed(tmp_path, monkeypatch, name):
    (tmp_path / "ram/user/tmp").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "ram/user")
    kinds = {"/": "ext4", str(tmp_path / "ram"): "tmpfs"}
    mounts = [SimpleNamespace(mountpoint=point, fstype=kind) for point, kind in kinds.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / name))
    assert str(scratch_place()) == "/var/tmp"
    assert not machine.is_in_ram(str(tmp_path / "ramble"))
    with ss.config(scratch=tmp_path / name), pytest.warns(UserWarning, match="RAM disk"):
        Scratch("test")


def test_calls_under_a_limit_take_turns(monkeypatch):
    monkeypatch.setattr(turns, "_PATIENCE", 60)
    running, counts = set(), []

    def call(number):
        with job("call"):
            running.add(number)
            time.sleep(0.02)
            counts.append(len(running))
            running.remove(number)

    with ss.config(memory_limit="8GB"), ThreadPoolExecutor(4) as threads:
        list(threads.map(call, range(8)))
    assert counts == [1] * 8


def test_a_call_that_waits_for_another_threads_call_ends(monkeypatch):
    monkeypatch.setattr(turns, "_PATIENCE", 0.1)
    values = []
    inner = threading.Thread(target=lambda: values.extend(ss.svd(np.diag([3.0, 2, 1]), 1).s))
    with ss.config(memory_limit="8GB"), job("outer"):
        inner.start()
        inner.join(60)
        assert values == pytest.approx([3])

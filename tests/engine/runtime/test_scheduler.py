import signal
import threading
import time
import weakref

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info

import streamsvd as ss
from streamsvd.runtime.scheduler import job, run, run_on_chunks


def test_products_inside_tasks_keep_their_own_operands():
    matrix = sp.random_array((50, 40), density=0.2, rng=0)
    A, operands = ss.as_operator(matrix), np.random.default_rng(0).normal(size=(4, 40, 3))
    for found, X in zip(run("nested", A.__matmul__, operands), operands, strict=True):
        assert_allclose(found, matrix @ X)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_brief_stage_keeps_its_order_and_leaves_no_task_running(failing):
    ended = []

    def task(item):
        if item == failing:
            raise ZeroDivisionError
        time.sleep(0.02)
        ended.append(item)

    with ss.config(threads=2):
        assert run("brief", abs, [-1, -2], brief=True) == [1, 2]
        with pytest.raises(ZeroDivisionError):
            run("brief", task, [0, 1], brief=True)
    assert ended == [1 - failing]


def test_overlapping_jobs_restore_the_blas_threads():
    before, started, go_on = threadpool_info(), threading.Event(), threading.Event()

    def second():
        with job("second"):
            started.set()
            go_on.wait()

    thread = threading.Thread(target=second)
    with job("first"):
        thread.start()
        started.wait()
    go_on.set()
    thread.join()
    assert threadpool_info() == before


def test_a_call_inside_someone_elses_task_runs_there(client):
    def task(scale):
        from distributed import get_client

        get_client()
        return ss.svd(scale * np.diag([3.0, 2, 1]), 1).s[0]

    assert_allclose([future.result(60) for future in client.map(task, [1, 2])], [3, 6])


def test_a_run_on_chunks_keeps_their_order_and_is_one_pass():
    x = da.arange(24, chunks=12).reshape(4, 6).rechunk((2, 3))

    def corner(chunk, number):
        return number, int(chunk[0, 0])

    with job("test") as running:
        assert run_on_chunks("look", corner, x, first_only=True) == [(0, 0)]
        assert run_on_chunks("read", corner, x) == [(0, 0), (1, 3), (2, 12), (3, 15)]
    assert running.passes == 1


@pytest.mark.parametrize("later_stages", [0, 1])
def test_ctrl_c_within_a_finalizer_still_stops_the_job(later_stages):
    ran = []
    with pytest.raises(KeyboardInterrupt), job("test"):
        weakref.finalize(np.zeros(1), signal.default_int_handler, signal.SIGINT, None)
        for _ in range(later_stages):
            run("next", ran.append, [1, 2])
    assert not ran
    assert run("later", abs, [-1]) == [1]

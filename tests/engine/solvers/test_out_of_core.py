"""Spilling, the plan, and resuming."""

import os
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import streamsvd as ss
from streamsvd.runtime import location, plan
from streamsvd.runtime.checkpoint import Checkpoint
from streamsvd.runtime.scratch import process_root

CASES = {
    "eigh": lambda A, D: ss.eigh(A, k=4, rng=0),
    "svd": lambda A, D: ss.svd(D, k=4, rng=0),
    "two-sided": lambda A, D: ss.svd(D, k=4, tol=0, rng=0),
    "rs-rsvd eigh": lambda A, D: ss.eigh(A, k=4, solver=ss.RsRSVD(None, 2), rng=0),
    "rs-rsvd svd": lambda A, D: ss.svd(D, k=4, solver=ss.RsRSVD(None, 2), rng=0),
    "fixed power": lambda A, D: ss.svd(D, k=4, solver=ss.RsRSVD(2, 2), rng=0),
}


@pytest.fixture
def graphs(tmp_path, cramped):
    ss.datasets.BlockModel(1500, 40_000, 4, within=0.9, tail=None).write(tmp_path / "edges.txt")
    with cramped(1 << 30):
        return [
            ss.read_edgelist(tmp_path / "edges.txt", directed=directed, store=tmp_path / name)
            for directed, name in [(False, "A.zarr"), (True, "D.zarr")]
        ]


@pytest.mark.parametrize("case", CASES)
def test_spilling_gives_the_in_memory_answer(graphs, cramped, tmp_path, case):
    expected = CASES[case](*graphs)
    with cramped(40_000), ss.config(scratch=tmp_path / "scratch"):
        spilled = CASES[case](*graphs)
        vectors = [*spilled][case.endswith("eigh")]
        assert isinstance(vectors, da.Array)
        assert_allclose(spilled.values, expected.values, rtol=1e-5)
        assert_allclose(vectors.compute(), [*expected][case.endswith("eigh")], atol=2e-4)
        assert len(process_root().names()) == len(spilled.panels)


@pytest.mark.parametrize("case", CASES)
def test_a_solve_resumes_after_any_pass(graphs, tmp_path, monkeypatch, case):
    expected, save = CASES[case](*graphs), Checkpoint.save

    def save_then_stop(self, state):
        save(self, state)
        if state:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_then_stop)
    with ss.config(checkpoint=tmp_path / "progress"):
        for _ in range(100):
            try:
                resumed = CASES[case](*graphs)
                break
            except KeyboardInterrupt:
                assert (tmp_path / "progress/solve-1").exists()
    assert resumed.n_passes < expected.n_passes
    assert_array_equal(resumed.to_frame(), expected.to_frame())
    assert not os.listdir(tmp_path / "progress")


KILLED = """
import os, signal, sys, streamsvd as ss
from streamsvd.runtime.checkpoint import Checkpoint
save = Checkpoint.save
def die_before_the_record(self, state):
    if state.get("facts", {}).get("step") == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    save(self, state)
Checkpoint.save = die_before_the_record
ss.config(checkpoint="progress", scratch="scratch")
import dask; dask.config.set({"streamsvd.workspace": 40_000})
ss.eigh(ss.open("A.zarr"), k=4, rng=0)
"""


@pytest.mark.posix
def test_a_killed_solve_resumes_and_another_is_refused(graphs, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path).returncode == -9
    abandoned = set(os.listdir(tmp_path / "scratch"))
    A, expected = graphs[0], CASES["eigh"](*graphs)
    edited = A.to_scipy()
    edited[0, edited.indices[0]] = edited[edited.indices[0], 0] = 2
    with ss.config(checkpoint=tmp_path / "progress", scratch=tmp_path / "scratch"):
        for call, difference in [
            (lambda: ss.eigh(A, k=5, rng=0), "the problem"),
            (lambda: ss.eigh(A, k=4, rng=1), "the seed"),
            (lambda: ss.eigh(edited, k=4, rng=0), "the data"),
        ]:
            with pytest.raises(ss.StoreError, match=difference):
                call()
        resumed = ss.eigh(A, k=4, rng=0)
        process_root()
    assert resumed.n_passes == expected.n_passes - 3 + 1  # one pass checks the data
    assert_allclose(resumed.eigenvectors, expected.eigenvectors, atol=1e-4)
    assert abandoned
    assert not abandoned & set(os.listdir(tmp_path / "scratch"))


def test_work_that_cannot_fit_is_refused_with_the_amount(graphs, cramped, monkeypatch):
    with ss.config(memory_limit="200MB"), pytest.raises(ss.ResourceError, match=r"at least \d"):
        ss.svd(graphs[0], k=2)
    with cramped():
        planned = ss.plan(graphs[0], k=4, solver=ss.RsRSVD(3, 8, 12), symmetric=True)
        assert (planned.passes, planned.width) == (4, 96)
        assert planned.scratch_bytes > 2 * 1500 * 96 * 4
        monkeypatch.setattr(location.Location, "free_bytes", lambda self: 1000)
        with pytest.raises(ss.ResourceError, match=r"needs about .* of disk"):
            ss.svd(graphs[0], k=4)


def test_the_default_limit_respects_a_container(graphs, monkeypatch):
    resident = plan.psutil.Process().memory_info().rss
    monkeypatch.setattr(plan, "granted_memory", lambda: resident + 10**9)
    assert resident < ss.plan(graphs[0], k=2).memory_limit < resident + 10**9


def test_settings_persist_or_last_for_a_block(graphs):
    with ss.config(memory_limit="30GB"):
        with ss.config(memory_limit=20 * 10**9, threads=1):
            assert ss.plan(graphs[0], k=2).resources.threads == 1
        assert ss.plan(graphs[0], k=2).memory_limit == 30 * 10**9
    with pytest.raises(ss.InputError, match="such as '2GB'"):
        ss.config(memory_limit="plenty")


def test_import_is_light():
    code = (
        "import sys, streamsvd as ss; ss.svd; print({'sklearn', 'distributed'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_generated_graphs_follow_their_model(tmp_path):
    model = ss.datasets.BlockModel(1000, 100_000, 10, within=0.7)
    edges = model.edges()
    model.write(tmp_path / "edges.txt.gz")
    assert_array_equal(np.loadtxt(tmp_path / "edges.txt.gz", int), edges)
    assert_array_equal(model.edges(500, 600), edges[500:600])
    assert (np.bincount(model.labels) == 100).all()
    assert_allclose(np.mean(np.diff(model.labels[edges]) == 0), 0.73, atol=0.01)


def test_a_checkpoint_survives_another_plan(tmp_path, monkeypatch, cramped):
    matrix = np.random.default_rng(0).normal(size=(20_000, 100)).astype(np.float32)
    with ss.config(checkpoint=tmp_path):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr("streamsvd.solvers.api.leading_signs", lambda _: 1 / 0)
            ss.svd(matrix, 2, rng=0)
        with ss.config(threads=1), cramped(1 << 21):
            resumed = ss.svd(matrix, 2, rng=0)
    assert resumed.n_passes < 6
    assert_allclose(resumed.s, np.linalg.svd(matrix, compute_uv=False)[:2], rtol=1e-4)

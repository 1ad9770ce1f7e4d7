"""Progress names stages, only moves forward, and leaves warnings whole."""

import re
import sys
import threading
import time
import warnings

import numba
import numpy as np

import streamsvd as ss
from streamsvd.errors import warn
from streamsvd.runtime import dashboard, progress
from streamsvd.runtime.scheduler import job, run


def screen(printed):
    """The lines that a terminal is left with."""
    lines = []
    for line in printed.split("\n"):
        shown = ""
        for piece in line.split("\r"):
            shown = piece + shown[len(piece) :]
        lines.append(shown.rstrip())
    return [line for line in lines if line]


def test_a_job_leaves_a_line_for_each_stage_and_none_runs_backwards(tmp_path, capsys, monkeypatch):
    def noting(self):
        advance(self)
        states.append((self._stage, self._stage.share or 0, self._stage.passes))

    states, advance = [], progress.Progress.advance
    monkeypatch.setattr(progress.Progress, "advance", noting)
    ss.datasets.BlockModel(300, 4000, 3).write(path := tmp_path / "edges.txt")
    with ss.config(progress=True), progress.keeping_lines(), job("test") as running:
        with running.progress.solving("Counting", None):
            for passes, residual in [(1, 1e-2), (3, 1e-4), (2, 1e-1), (4, 1e-6)]:
                running.passes = passes
                running.progress.converge(residual, 1e-8)
                run("count", abs, range(2))
        result = ss.eigh(ss.read_edgelist(path), k=3, rng=0)
    counting = [(share, passes) for stage, share, passes in states if stage.words == "Counting"]
    np.testing.assert_allclose(
        np.transpose(counting),
        [[0.25] * 2 + [0.5] * 4 + [0.75] * 2, [0.5, 1, 2.5, 3, 3, 3, 3.5, 4]],
    )
    lines = [line for line in screen(capsys.readouterr().err) if "Compiling" not in line]
    names = [re.split(r"  ", line)[0] for line in lines]
    assert names[1:4] == ["Counting", "Reading the input", "Numbering the ids"]
    assert re.match(rf"Finding eigenvectors .* 100% .*, {result.n_passes} passes", lines[-1])


def test_pca_says_that_it_estimates_covariances_only_where_there_are_gaps(capsys):
    X = np.random.default_rng(0).normal(size=(60, 4))
    with ss.config(progress=True):
        ss.inference.PCA(2, clip=2).fit(X)
        assert "Estimating covariances" not in capsys.readouterr().err
        X[::7, 1] = np.nan
        ss.inference.PCA(2).fit(X)
        assert "Estimating covariances" in capsys.readouterr().err


def test_a_stage_within_another_is_not_shown_and_python_leaves_no_lines(capsys):
    with ss.config(progress=True), job("test"), progress.stage("Outer"), progress.stage("Inner"):
        run("count", abs, range(2))
    printed = capsys.readouterr().err
    assert "Outer" in printed and "Inner" not in printed
    assert screen(printed) == []


def test_a_stage_without_tasks_appears_by_itself(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_is_wanted", lambda: True)
    monkeypatch.setattr(progress, "_SECONDS_UNSEEN", 0.05)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_DRAWS", 0.01)
    printed, deadline = "", time.monotonic() + 30
    with job("test"), progress.stage("Thinking"):
        while "Thinking" not in printed:
            assert time.monotonic() < deadline
            time.sleep(0.01)
            printed += capsys.readouterr().err
    for thread in threading.enumerate():
        if thread.name == "streamsvd-progress":
            thread.join(30)
            assert not thread.is_alive()


def test_a_warning_gets_a_line_of_its_own(capsys):
    with warnings.catch_warnings(action="always"), ss.config(progress=True):
        warnings.showwarning = lambda message, *_: print(message, file=sys.stderr)
        with job("test"), progress.stage("Working"):
            warn("Look.")
    assert screen(capsys.readouterr().err) == ["Look."]


def test_the_dashboard_holds_a_bar_for_the_whole_solve(client, monkeypatch):
    def counts(dask_scheduler):
        states = [
            task.state for key, task in dask_scheduler.tasks.items() if "whole-solve" in str(key)
        ]
        return states.count("memory"), len(states)

    def becomes(expected):
        deadline = time.monotonic() + 30
        while client.run_on_scheduler(counts) != expected:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    monkeypatch.setattr(dashboard, "_SECONDS_UNSEEN", 0)
    with client.as_current(), job("test") as running, running.progress.solving("Solving", None):
        for residual, steps in [(1, 0), (1e-3, 7), (1e-1, 7), (1e-9, 19)]:
            running.progress.converge(residual, 1e-8)
            assert run("count", abs, [-1, -2]) == [1, 2]
            becomes((steps, 20))
    becomes((0, 0))


def test_a_function_without_a_module_still_compiles():
    assert numba.njit(eval("lambda x: x + 1", {}))(1) == 2

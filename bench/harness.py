"""Run contenders in processes of their own, and measure them from outside.

A job is a module in `bench.jobs` with:

``TITLE``
    One line that names the workload.
``prepare()``
    Writes the inputs into `DATA` unless they are there. Not timed.
``CONTENDERS``
    A dict from a name to a function without arguments; ours comes first. The function returns
    a dict of figures, such as ``error`` and ``passes``. With ``seconds`` among them that is its
    time; without, the whole process is timed. A job with several cases returns a list of such
    dicts, each with a ``case``.
``TARGETS`` (optional)
    A dict from a peer's name to the speed-up wanted over it.
``score(contender)`` (optional)
    More figures about what that contender just wrote, from a process that is not timed.
``ROUNDS`` (optional)
    How many processes to run for each contender. The fastest counts.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DATA = Path(os.environ.get("STREAMSVD_BENCH_DIR", Path(tempfile.gettempdir()) / "streamsvd-bench"))
PUBLIC_DATA = Path(os.environ.get("STREAMSVD_DATA", Path(__file__).parents[2] / "shared" / "data"))
RESULTS = Path(__file__).parent / "results"


def best_of(repeats, function):
    """Return the shortest time of `repeats` calls, and the last call's result."""
    times = []
    for _ in range(repeats):
        result = None
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def load(job):
    return importlib.import_module(f"bench.jobs.{job}")


def peak_bytes(usage):
    """The peak resident memory of a child, from what `os.wait4` says of it."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_process(job, contender, *arguments):
    """Run one contender, ``prepare`` or ``score``. Return its rows, or None if it failed."""
    with tempfile.NamedTemporaryFile("r") as figures:
        start = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, "-m", "bench.harness", job, contender, figures.name, *arguments]
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            return None
        rows = json.load(figures) or {}
    measured = {"contender": contender, "seconds": seconds, "peak_mb": peak_bytes(usage) / 1e6}
    return [measured | row for row in (rows if isinstance(rows, list) else [rows])]


def run_job(job, only=()):
    """Time a job's contenders (all, or those named in `only`) and save the rows."""
    module = load(job)
    DATA.mkdir(parents=True, exist_ok=True)
    if in_process(job, "prepare") is None:
        raise SystemExit(f"{job}: its inputs could not be prepared")
    rows = []
    for contender in only or module.CONTENDERS:
        runs = [in_process(job, contender) for _ in range(getattr(module, "ROUNDS", 1))]
        if None in runs:
            print(f"{job}: {contender} failed", file=sys.stderr)
        else:
            best = min(runs, key=lambda run: sum(row["seconds"] for row in run))
            scores = in_process(job, "score", contender)[0] if hasattr(module, "score") else {}
            rows += [scores | row for row in best]
    result = {"title": module.TITLE, "targets": getattr(module, "TARGETS", {}), "rows": rows}
    if not only:
        RESULTS.mkdir(exist_ok=True)
        (RESULTS / f"{job}.json").write_text(json.dumps(result, indent=1) + "\n")
    return result


if __name__ == "__main__":
    job_name, function_name, output, *given = sys.argv[1:]
    job_module = load(job_name)
    called = job_module.CONTENDERS.get(function_name) or getattr(job_module, function_name)
    figures = called(*given)
    Path(output).write_text(
        json.dumps(figures if isinstance(figures, dict | list) else None, default=float)
    )

"""One case in a process of its own, and the table of all those that have been saved.

A child's peak starts from its parent's, so this process imports nothing large.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.harness import DATA, RESULTS, peak_bytes
from bench.limits.rows import ROWS, SUFFIXES

LIMIT_MB = 600
SAVED = RESULTS / "limits.json"
USUAL, COLD = "usual", "cold"
_CALL = """
import json, sys
from bench.limits import {module}
{module}.{function}(sys.argv[1], **json.loads(sys.argv[2]))
"""


def cases(row):
    return [USUAL, *row.axes, COLD]


def measure(row, case):
    """The peak and the CPU time. A cold run has the first axis at ten times its size."""
    larger = row.axes[:1] if case == COLD else [case]
    sizes, options = (
        {name: 10 * size if name in larger else size for name, size in given.items()}
        for given in (row.sizes, row.options)
    )
    path = _input(row.data, sizes)
    if " " in row.work:
        covariates = ",".join(f"x{at}" for at in range(1, sizes.get("covariates", 0)))
        words = [
            word.format(input=path, covariates=covariates, **options) for word in row.work.split()
        ]
        command = [sys.executable, "-m", "streamsvd", *words]
    else:
        command = _call("calls", row.work, path, sizes | options)
    with tempfile.TemporaryDirectory(dir=DATA) as folder, open(f"{folder}/log", "w+") as log:
        settings = {"DASK_STREAMSVD__MEMORY_LIMIT": f"{LIMIT_MB}MB"}
        settings["PYTHONPATH"] = str(Path(__file__).parents[2])
        if row.before:
            preparing = _call("calls", row.before, path, sizes)
            subprocess.run(preparing, cwd=folder, env=os.environ | settings, check=True)
        if case == COLD:
            settings["NUMBA_CACHE_DIR"] = f"{folder}/kernels"
        child = subprocess.Popen(
            command, cwd=folder, env=os.environ | settings, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(child.pid, 0)
        log.seek(0)
        found = {"peak_mb": round(peak_bytes(usage) / 1e6)}
        found["cpu_seconds"] = round(usage.ru_utime + usage.ru_stime, 1)
        return found | ({"error": log.read().strip().rpartition("\n")[2]} if status else {})


def saved():
    return json.loads(SAVED.read_text()) if SAVED.exists() else {}


def save(name, case, found):
    results = saved()
    results.setdefault(name, {})[case] = found
    unfinished = SAVED.with_suffix(f".{os.getpid()}.partial")
    unfinished.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    unfinished.replace(SAVED)


def markdown():
    lines = [
        "| run | usual size | usual | at ten times the | cold |",
        "|---|---|--:|---|--:|",
    ]
    results = saved()
    for name, row in ROWS.items():
        peaks = {case: _shown(results.get(name, {}).get(case)) for case in cases(row)}
        sizes = ", ".join(f"{axis} {size:,}" for axis, size in (row.sizes | row.options).items())
        larger = ", ".join(f"{axis} {peaks[axis]}" for axis in row.axes)
        lines.append(f"| {row.title} | {sizes} | {peaks[USUAL]} | {larger} | {peaks[COLD]} |")
    return "\n".join(lines)


def _shown(found):
    if found is None:
        return "not run"
    if "error" not in found:
        return str(found["peak_mb"])
    return f"{found['peak_mb']} ({'refused' if 'memory limit' in found['error'] else 'failed'})"


def _input(data, sizes):
    name = "-".join(["limits", data, *(f"{axis}{size}" for axis, size in sorted(sizes.items()))])
    path = DATA / (name + SUFFIXES.get(data, ".csv"))
    if not path.exists():
        unfinished = path.with_stem(f"{name}-{os.getpid()}")
        subprocess.run(_call("inputs", data, unfinished, sizes), check=True)
        unfinished.rename(path)
    return path


def _call(module, function, path, sizes):
    code = _CALL.format(module=module, function=function)
    return [sys.executable, "-c", code, str(path), json.dumps(sizes)]

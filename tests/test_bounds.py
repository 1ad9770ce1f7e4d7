"""Every kernel runs with its bounds checked. numba reads that setting once, so in a new process."""

import os
import subprocess
import sys
from pathlib import Path

WORKLOAD = Path(__file__).with_name("kernel_workload.py")
# Each kernel is called with its last good index, and then with those just outside.
BAD_INDICES = """
import numpy as np, pytest
from streamsvd.kernels.jit import kernel
from streamsvd.kernels.parsing_words import load_word, store_word
from streamsvd.kernels.vectors import element, load, prefetch, store, zeros

LANES, numbers, text = (0,) * 4, np.zeros((5, 2)), np.zeros(10, np.uint8)
for function, array, last in [
    (lambda x, at: element(x, at), numbers, 9),
    (lambda x, at: store(x, 0, load(x, at, LANES)), numbers, 6),
    (lambda x, at: store(x, at, zeros(x, LANES)), numbers, 6),
    (lambda x, at: load_word(x, at), text, 2),
    (lambda x, at: store_word(x, at, 0), text, 2),
    (lambda x, at: x[np.uint64(at)], text, 9),
]:
    compiled = kernel(function)
    compiled(array, 0), compiled(array, last)
    for wrong in -1, last + 1:
        with pytest.raises(IndexError):
            compiled(array, wrong)
kernel(lambda x: prefetch(x, 1000))(numbers)
"""
KEEP_PLACED = """
import numpy as np, sys
from streamsvd.kernels.entries import keep_placed

index, places = np.array([int(sys.argv[1])], np.int32), np.zeros(8, np.int32)[:4]
keep_placed(index, places, 0, index.copy(), np.ones(1))
"""


def python(*arguments, checked=True, **variables):
    # Without optimisation, compiling takes about half as long.
    variables |= {"NUMBA_BOUNDSCHECK": str(int(checked)), "NUMBA_OPT": "0"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_every_kernel_stays_within_bounds(tmp_path):
    done = python(WORKLOAD, tmp_path)
    assert done.returncode == 0, done.stderr


def test_bad_indices_are_caught():
    done = python("-c", BAD_INDICES)
    assert done.returncode == 0, done.stderr


def test_a_cached_kernel_does_not_escape_the_checks(tmp_path):
    cache = {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert python("-c", KEEP_PLACED, "3", checked=False, **cache).returncode == 0
    assert list(tmp_path.rglob("*keep_placed*"))
    assert "IndexError" in python("-c", KEEP_PLACED, "4", **cache).stderr

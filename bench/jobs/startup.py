"""What a process pays before its first answer."""

import os
import subprocess
import sys
import tempfile
from functools import partial

from bench.harness import DATA, best_of
from bench.jobs.interfaces import file
from bench.jobs.interfaces import prepare as prepare

TITLE = "Starting up: a whole process, on 1,000 nodes"
PEER = """
import sys, numpy as np, scipy.sparse as sp, scipy.sparse.linalg as la, sklearn.cluster as sk
ends = np.loadtxt(sys.argv[1], int).T
A = sp.coo_array((np.ones(ends.shape[1]), ends), (ends.max() + 1,) * 2)
sk.KMeans(6).fit(la.eigsh(A + A.T, 6)[1])
"""


def timed(case, *arguments, repeats=3, **environment):
    line = [sys.executable, *arguments]
    start = partial(subprocess.run, line, check=True, cwd=DATA, env=os.environ | environment)
    return {"case": case, "seconds": best_of(repeats, start)[0]}


def ours():
    command = ["-m", "streamsvd", "cluster", file("edges", "small"), "-k", "6", "-q"]
    with tempfile.TemporaryDirectory() as empty:
        return [
            timed("import the solver", "-c", "from streamsvd import svd"),
            timed("text to clusters", *command),
            timed("the same, first run ever", *command, repeats=1, NUMBA_CACHE_DIR=empty),
        ]


def peer():
    return [
        timed("import the solver", "-c", "from scipy.sparse.linalg import svds"),
        timed("text to clusters", "-c", PEER, file("edges", "small")),
    ]


CONTENDERS = {"streamsvd": ours, "SciPy + scikit-learn": peer}

"""The resident memory of whole processes, as the system reports it. `bench.limits` has more."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

pytestmark = pytest.mark.linux

LIMIT = 500e6
START = f"""
import numpy as np
import streamsvd as ss
from streamsvd import engine

ss.config(memory_limit={LIMIT:.0f})
"""


@pytest.fixture
def peak_of(tmp_path):
    """The peak of a script, read while it waits at its end. `wait4` would count ours too."""

    def run(code):
        command = [sys.executable, "-c", f"{START}{code}\nprint('done', flush=True)\ninput()"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as child:
            assert child.stdout.readline() == "done\n"
            status = Path(f"/proc/{child.pid}/status").read_text()
            child.communicate("\n")
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])

    return run


FOUR_CALLS = """
import time
from concurrent.futures import ThreadPoolExecutor

def call(_):
    with engine.job("call") as running:
        running.plan.require_locally(130e6, "This call")
        time.sleep(0.1)
        held = np.ones(130_000_000, np.uint8)
        time.sleep(0.2)
        del held

with ThreadPoolExecutor(4) as threads:
    list(threads.map(call, range(4)))
"""
WITHOUT_TURNS = """
import contextlib, streamsvd.runtime.turns
streamsvd.runtime.turns.Turns.take = contextlib.nullcontext
"""


def test_four_calls_that_each_take_their_whole_plan_stay_within_the_limit(peak_of):
    assert peak_of(FOUR_CALLS) < LIMIT < peak_of(WITHOUT_TURNS + FOUR_CALLS)


GROWTH = """
def panel(size):
    return engine.materialise("fill", engine.gaussian(size // 64, 8, np.float64, 0))

with engine.job("grow") as running:
    while engine.pool.resident < running.plan.buffer_bytes - 2e6:
        engine.pool.cached("tiles", engine.pool.resident, lambda: panel(2**20).array)
    unforeseen = []
    for _ in range(int((400e6 - engine.pool.outside) / 10e6)):
        unforeseen.append(np.ones(10_000_000, np.uint8))
        unforeseen.append(panel(2**21))
"""


def test_caches_and_panels_give_way_to_what_no_plan_foresaw(peak_of):
    assert peak_of(GROWTH) < LIMIT


def test_a_wide_text_table(peak_of, tmp_path):
    header = ",".join(f"x{at}" for at in range(30_000))
    cells = np.random.default_rng(0).integers(10**6, 10**7, (20, 30_000))
    np.savetxt(tmp_path / "wide.csv", cells, "%d", ",", header=header, comments="")
    assert peak_of(f"assert ss.read_table('wide.csv').to_numpy().sum() == {cells.sum()}") < LIMIT


LONG_TEXT = """
table = ss.read_table("notes.parquet", totals=False)
assert table.fold_rows("count", lambda block, _: len(block["note"]), ["note"]) == 40_000
assert len(table.head(1000).note[999]) == 20_000
try:
    table.to_frame()
except ss.ResourceError as error:
    assert "GB" in str(error)
"""


def test_long_text_that_is_stored_once(peak_of, tmp_path):
    notes = pa.DictionaryArray.from_arrays(np.zeros(40_000, np.int32), ["x" * 20_000])
    pq.write_table(pa.table({"note": notes}), tmp_path / "notes.parquet", store_schema=False)
    assert peak_of(LONG_TEXT) < LIMIT


MANY_PAIRS = """
ss.config(memory_limit="600MB")
rng = np.random.default_rng(0)
X = np.where(rng.random((40, 30)) < 0.7, rng.normal(size=(40, 1)) * rng.normal(size=30), np.nan)
model = ss.inference.MatrixCompletion(1, tol=0.5, standardize=False).fit(X)
lower, upper = model.predict_interval(np.arange(2000)[:, None] % 40, np.arange(3000) % 30)
assert (lower[-1, -1], upper[-1, -1]) == model.predict_interval(39, 29)
try:
    model.predict(np.zeros((10**5, 1), int), np.zeros(10**5, int))
except ss.ResourceError as error:
    assert "10,000,000,000 pairs" in str(error)
"""


def test_intervals_for_many_pairs(peak_of):
    assert peak_of(MANY_PAIRS) < 600e6


MANY_FEATURES = """
from streamsvd.inference import PCA

ss.config(memory_limit="600MB")
rng = np.random.default_rng(0)
X = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 20_000)) + rng.normal(size=(40, 20_000))
for seen in 1, 0.6:
    PCA(2, random_state=0).fit(np.where(rng.random(X.shape) < seen, X, np.nan))
"""


def test_many_features_need_nothing_of_their_number_squared(peak_of):
    assert peak_of(MANY_FEATURES) < 600e6  # their covariance matrix would take 3.2 GB


CAUSAL_SEARCHES = """
import pandas as pd, pytest

def study(rows, covariates):
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(rows, covariates))).add_prefix("x")
    hidden = x.x0 * x.x1 + np.sin(2 * x.x2) + np.sin(2 * x.x3)
    m = hidden + rng.normal(size=rows)
    y, z = m + hidden + rng.normal(size=rows), rng.integers(2, size=rows)
    return x.assign(m=m, y=y, z=z), list(x)

ss.config(memory_limit="550MB")
table, names = study(200_000, 5)
roles = {"outcome": "y", "treatment": "z", "intermediate": "m", "covariates": names}
model = ss.causal.LocalPCE(ss.causal.GaussianCopula(0.5), random_state=0)
model.fit(table, strata=[(0, 0)], **roles)
table, names = study(20_000, 150)
with pytest.raises(ss.ResourceError, match="use fewer covariates"):
    ss.causal.RLearner(0.0).fit(table, outcome="y", treatment="m", confounders=names)
"""


def test_the_causal_searches_hold_the_limit_or_are_refused_within_it(peak_of):
    assert peak_of(CAUSAL_SEARCHES) < 550e6

"""Copies keep their scratch files, and a pickle either lasts or is refused."""

import copy
import gc
import pickle

import cloudpickle
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import streamsvd as ss
from streamsvd.panels.arrays import to_dask
from streamsvd.runtime.scheduler import job
from streamsvd.storage.mapped import MappedArray

M = np.random.default_rng(0).integers(1, 9, (300, 4)).astype(float)
FRAME = pd.DataFrame(M, columns=list("abcd"))
ROWS, COLUMNS = np.indices(M.shape).reshape(2, -1)
EDGES = pd.DataFrame({"row": ROWS, "column": COLUMNS, "weight": M.ravel()})


def csv():
    FRAME.to_csv("m.csv", index=False)
    return ss.read_table("m.csv")


def edges(**options):
    return ss.read_edgelist(EDGES, bipartite=True, weight="weight", **options)


MAKERS = {
    "csv": csv,
    "rows of a table": lambda: csv()[:300],
    "columns of a table": lambda: csv()[list("abcd")],
    "pandas": lambda: ss.as_operator(FRAME),
    "dask frame": lambda: ss.as_operator(dd.from_pandas(FRAME, 2)),
    "dask array": lambda: ss.as_operator(da.from_array(M, 100)),
    "our dask array": lambda: ss.as_operator(csv().to_dask()),
    "scipy": lambda: ss.as_operator(sp.csr_array(M)),
    "edges": edges,
    "transposed": lambda: edges().T.T,
    "reordered": lambda: edges()[::-1][::-1],
    "sum": lambda: (edges() + edges()) / 2,
    "stack": lambda: ss.vstack([csv()[:100], csv()[100:]]),
    "store": lambda: edges(store="g.zarr"),
}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ss.config(scratch="scratch"):
        yield tmp_path / "scratch"


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_deep_copy_outlives_the_original(make, cramped, scratch):
    with cramped():
        A = make()
        assert_allclose(A.to_numpy(), M)
        A = copy.deepcopy(A)
        gc.collect()
        assert_allclose(A.to_numpy(), M)
    del A
    gc.collect()
    assert not list(scratch.glob("*/*"))


def test_the_file_of_a_copied_panel_is_not_reused():
    with job("test"):
        panel = MappedArray((10,), float)
        panel.write(0, np.ones(10))
        panel = copy.deepcopy(panel)
        MappedArray((10,), float).write(0, np.zeros(10))
        assert panel.read(0, 10).all()


@pytest.mark.parametrize("name", MAKERS)
def test_a_pickle_works_in_another_process_or_is_refused(client, name):
    A = MAKERS[name]()
    with client.as_current():  # which leaves copies for the workers in scratch
        assert_allclose(A.T @ np.ones(300), M.sum(axis=0))
    if name not in ("pandas", "dask array", "scipy", "store"):
        for dumps in pickle.dumps, cloudpickle.dumps:
            with pytest.raises(ss.InputError, match="Save it with to_zarr"):
                dumps(A)
        A.to_zarr("saved.zarr")
        A = ss.open("saved.zarr")
    pickled = cloudpickle.dumps(A)
    del A
    gc.collect()
    assert_allclose(client.submit(lambda: pickle.loads(pickled).to_numpy()).result(), M)


def test_dask_arrays_that_read_scratch_compute_on_workers(client):
    panel = MappedArray(M.shape, float)
    panel.write(0, M)
    for array in to_dask(panel), csv().to_dask():
        assert_allclose((array + 0).compute(scheduler=client), M)
        with client.as_current():
            assert_allclose(ss.as_operator(array).to_numpy(), M)

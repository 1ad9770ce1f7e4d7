"""Every solver and estimator gives the threaded answer when a worker dies in mid-pass."""

import logging
import os
import signal
import sys

import cloudpickle
import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from distributed import Client, LocalCluster, WorkerPlugin
from numpy.testing import assert_allclose

import streamsvd as ss
from streamsvd.causal import GaussianCopula, LocalPCE, RLearner
from streamsvd.inference import PCA, MatrixCompletion, SpectralClustering, SpectralEmbedding

EDGES = ss.datasets.BlockModel(1000, 20_000, 4, within=0.9, tail=None).edges()


def graph():
    return ss.read_edgelist(pd.DataFrame(EDGES, columns=["source", "target"]))


def gappy():
    rng = np.random.default_rng(0)
    full = rng.normal(size=(600, 2)) @ rng.normal(size=(2, 200)) + 0.1 * rng.normal(size=(600, 200))
    return np.where(rng.random(full.shape) < 0.3, full, np.nan)


def table():
    x, z, t, m, noise = np.random.default_rng(0).normal(size=(5, 5000))
    return pd.DataFrame({"x": x, "z": z > 0, "t": t + x, "m": m + x, "y": x + t + m + noise})


def completion():
    ratings = sp.csr_array(np.nan_to_num(gappy()))
    return MatrixCompletion(2, max_iter=2, random_state=0).fit(ratings).predict([0, 5], [1, 7])


def principal_effect():
    roles = {"outcome": "y", "treatment": "z", "intermediate": "m", "covariates": ["x"]}
    return LocalPCE(GaussianCopula(0.5)).fit(table(), strata=[(0.5, 0)], **roles).effects_


def dose_effect():
    fitted = RLearner(reference=0).fit(table(), outcome="y", treatment="t", modifiers=["x"])
    return fitted.effect({"x": [0.0]}, t=0.5)[["estimate", "se"]]


# Each job, and the kind of task in which a worker dies; "" is the job's first.
JOBS = {
    "ingest": (lambda: graph().to_scipy().toarray(), "sort"),
    "block Krylov": (lambda: ss.eigh(graph(), 4, rng=0).eigenvectors, "orthogonalise"),
    "rs-RSVD": (lambda: ss.svd(graph(), 4, solver=ss.RsRSVD(1, 2), rng=0).U, "product"),
    "clustering": (lambda: SpectralClustering(4, random_state=0).fit(graph()).labels_, "cluster"),
    "embedding": (lambda: SpectralEmbedding(4, random_state=0).fit(graph()).embedding_, "product"),
    "completion": (completion, ""),
    "PCA": (lambda: PCA(2, random_state=0).fit(gappy()).components_, ""),
    "Loc.PCE": (principal_effect, ""),
    "R-learner": (dose_effect, ""),
}


class DieWhenArmed(WorkerPlugin):
    """Kills its worker once a task has done its work, and before anyone hears of that."""

    def __init__(self, trigger):
        self.trigger = trigger

    def transition(self, key, start, finish, **_):
        try:
            if finish == "memory" and str(key).startswith(self.trigger.read_text()):
                self.trigger.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        except FileNotFoundError:
            pass


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """A client and its trigger file. A nanny replaces each dead worker, which joins in mid-job."""
    trigger = tmp_path_factory.mktemp("trigger") / "armed"
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    sizes = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "2GB"}
    # Dask gives up a worker that is absent 15 seconds after it died, even if it died again.
    patient = dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
    with patient, LocalCluster(**sizes, **loopback, silence_logs=logging.CRITICAL) as cluster:
        client = Client(cluster, set_as_default=False)
        client.register_plugin(DieWhenArmed(trigger))
        yield client, trigger
        client.close()


@pytest.mark.posix
@pytest.mark.parametrize("name", JOBS)
def test_a_dying_worker_changes_nothing(fragile, cramped, name):
    (client, trigger), (job, fatal_task) = fragile, JOBS[name]
    with cramped(1 << 26):
        expected = job()
        client.wait_for_workers(2)
        trigger.write_text(fatal_task)
        with client.as_current():
            found = job()
    assert not trigger.exists()
    assert_allclose(found, expected, atol=1e-4)

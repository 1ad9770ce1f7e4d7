"""A fit that was stopped goes on from its checkpoint, to the answer of one that was not."""

import os
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import streamsvd as ss
from streamsvd.causal import GaussianCopula, LocalPCE, RLearner
from streamsvd.engine import Journal, Location, MemoryArray, job
from streamsvd.inference import MatrixCompletion, Recommender
from streamsvd.runtime.checkpoint import Checkpoint
from streamsvd.storage.group import write_store

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def ratings(changed=False):
    rng = np.random.default_rng(0)
    tastes = rng.normal(size=(150, 2)) @ rng.normal(size=(2, 120))
    rows, columns = np.nonzero(tastes + rng.normal(size=tastes.shape) > 1)
    values = 3 + tastes[rows, columns] + rng.normal(0, 0.3, len(rows))
    values[7] += 1e-9 * changed
    return sp.coo_array((values, (rows, columns)), tastes.shape)


def study(changed=False):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.random(1500), "z": rng.integers(2, size=1500)})
    rows["site"] = rng.choice(["north", "south"], 1500)
    rows["m"] = rows.x + rows.z + rng.normal(size=1500)
    rows["y"] = rows.m + rows.z + rng.normal(size=1500)
    rows.loc[7, "site"] = (
        {"north": "south", "south": "north"}[rows.site[7]] if changed else rows.site[7]
    )
    return rows


def completion(changed=False, other=False, seed=0):
    model = MatrixCompletion(tol=0.02 if other else 0.01, random_state=seed).fit(ratings(changed))
    return model, model.predict_interval(np.arange(150)[:, None], np.arange(120))


def ranking(changed=False, other=False, seed=0):
    model = Recommender(4, confidence=3 + other, random_state=seed).fit(ratings(changed))
    return model, model.row_factors_ @ model.col_factors_.T


def doses(changed=False, other=False, seed=0):
    model = RLearner(0.5, random_state=seed)
    confounders = ["site"] + ["z"] * other
    model.fit(study(changed), outcome="y", treatment="m", modifiers="x", confounders=confounders)
    return model, model.effect(pd.DataFrame({"x": [0.2, 0.7], "m": [0, 2]}))[["estimate", "se"]]


def principal(changed=False, other=False, seed=0):
    roles = {"outcome": "y", "treatment": "z", "intermediate": "m", "covariates": ["x", "site"]}
    model = LocalPCE(GaussianCopula(0.5), random_state=seed)
    model.fit(study(changed), strata=[(1.5, 0.5 + other)], **roles)
    return model, model.effects_[["estimate", "se"]]


FITS = pytest.mark.parametrize("fit", [completion, ranking, doses, principal])


@pytest.fixture
def folder(tmp_path):
    with ss.config(checkpoint=tmp_path):
        yield tmp_path


def stopped(fit, saves, **given):
    """Run `fit` until it is about to record a step, after that many. Whether it got that far."""
    save, left = Checkpoint.save, iter(range(saves, -1, -1))

    def save_or_stop(self, state):
        if state and not next(left):
            raise KeyboardInterrupt
        save(self, state)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoint, "save", save_or_stop)
        try:
            return fit(**given)
        except KeyboardInterrupt:
            return None


@FITS
def test_a_fit_that_is_stopped_again_and_again_ends_as_an_unbroken_one(fit, tmp_path):
    whole, expected = fit()
    saves = {completion: 5, ranking: 9}.get(fit, 1)
    with ss.config(checkpoint=tmp_path):
        attempts = (stopped(fit, saves) for _ in range(20))
        assert next(attempts) is None
        resumed, found = next(filter(None, attempts))
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)
    assert resumed.n_passes_ - 1 < whole.n_passes_  # one pass recognises the data
    assert not os.listdir(tmp_path)


@FITS
def test_a_checkpoint_of_other_data_settings_or_seed_is_refused(fit, folder):
    assert stopped(fit, 1) is None
    for difference in {"changed": True}, {"other": True}, {"seed": 1}:
        with pytest.raises(ss.StoreError, match="belongs to another job"):
            fit(**difference)


def test_a_fit_without_a_seed_goes_on_with_the_one_that_it_drew(folder):
    def seeds():
        with job("fit"):
            journal = Journal.of("fit", dict, None)
            return (
                journal.step("first", lambda: journal.seed),
                journal.step("second", list),
                journal,
            )

    assert stopped(seeds, 1) is None
    drawn, _, journal = seeds()
    assert journal.seed == drawn


def test_a_spilled_fit_on_workers_resumes(folder, client, cramped):
    def fit():
        model = MatrixCompletion(2, max_iter=2, validation_fraction=0, random_state=0)
        return model.fit(ratings()).row_factors_

    expected = fit()
    with cramped():
        assert stopped(fit, 2) is None
    with client.as_current():
        np.testing.assert_allclose(fit(), expected, atol=1e-3)


def test_a_checkpoint_holds_only_data(folder):
    def fit():
        with job("fit"):
            journal = Journal.of("fit", dict, 0)
            return journal.step("first", list), journal.step("second", list)

    assert stopped(fit, 1) is None
    for step in list(folder.glob("*/step-*")):
        with write_store(Location.of(step), "step", overwrite=True) as writer:
            writer.add("state", MemoryArray(np.frombuffer(pickle.dumps(os.getcwd), np.uint8)))
    with pytest.raises(ss.StoreError, match="no part of a fit"):
        fit()

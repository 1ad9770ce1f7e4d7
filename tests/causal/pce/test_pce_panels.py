"""Loc.PCE with clusters and sampling weights, against tables whose rows are repeated."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.linear_model import LinearRegression

from streamsvd import InputError
from streamsvd.causal import GaussianCopula, LocalPCE

ROLES = {"outcome": "y", "treatment": "z", "intermediate": "m", "strata": [(1.5, 1.0), (1.0, 1.0)]}


def trial(n=800, skewed=False):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    z = (0.5 * x + rng.normal(size=n) > 0) * 1
    m = 0.4 * x + 0.3 * z + 0.6 * rng.normal(size=n)
    m = np.exp(m) if skewed else m + 1
    columns = {"row": np.arange(n), "x": x, "z": z, "m": m, "y": x + z + m + rng.normal(size=n)}
    return pd.DataFrame(columns | {"w": 1 + 2 * (columns["y"] * z > 2.5)})


def fit(rows, parameters=None, covariates="x", **options):
    model = LocalPCE(GaussianCopula(0.5), 0.4, **parameters or {})
    return model.fit(rows, covariates=covariates, **ROLES, **options)


@pytest.mark.parametrize(("nuisances", "tolerance"), [("by_arm", 1e-6), ("flexible", 0.02)])
def test_whole_weights_equal_repeated_rows_in_clusters(nuisances, tolerance):
    rows, parameters = trial(skewed=nuisances == "flexible"), {"nuisances": nuisances}
    weighted = fit(rows.assign(w=1000.0 * rows.w), parameters, weights="w")
    repeated = fit(rows.loc[rows.index.repeat(rows.w)], parameters, cluster="row")
    assert (weighted.models_["transform"] == "none").all() == (nuisances == "by_arm")
    assert_allclose(weighted.effects_.estimate, repeated.effects_.estimate, atol=tolerance)
    assert_allclose(weighted.effects_.se, repeated.effects_.se, rtol=0.04)  # less the correction
    assert (weighted.effects_.estimate - fit(rows, parameters).effects_.estimate > 0.15).all()


@pytest.mark.parametrize("skewed", [False, True])
def test_copies_in_a_cluster_change_neither_the_models_nor_the_bootstrap(skewed):
    rows = trial(400, skewed)
    once = fit(rows)
    copied = fit(rows.loc[rows.index.repeat(8)], {"n_bootstrap": 100}, cluster="row")
    pd.testing.assert_frame_equal(copied.models_, once.models_)
    assert_allclose(copied.effects_.se, once.effects_.se, rtol=0.25)


def test_few_clusters_get_students_t_on_workers_and_in_small_blocks(client, cramped):
    rows = trial().assign(site=lambda rows: (rows.row % 12).astype(str))
    expected = fit(rows, cluster="site", weights="w").effects_
    assert_allclose(expected.upper - expected.estimate, stats.t.ppf(0.975, 11) * expected.se)
    with cramped(), client.as_current():
        assert_allclose(fit(rows, cluster="site", weights="w").effects_, expected, rtol=1e-8)


def test_what_cannot_be_adjusted_for_is_refused():
    rows = trial(1200).assign(site=lambda rows: rows.row % 10, person_id=lambda rows: rows.row)
    with pytest.raises(InputError, match="'z' names a single cluster where"):
        fit(rows, cluster="z")
    with pytest.raises(InputError, match=r"'person_id' .* look like ids"):
        fit(rows, covariates="person_id")
    with pytest.raises(InputError, match=r"'person_id' has more than 500 .* pass it as cluster="):
        fit(rows, covariates="person_id", categorical="person_id")
    with pytest.raises(InputError, match="level of 'site' that occurs in only one fold"):
        learner = {"outcome_model": LinearRegression()}
        fit(rows, learner, covariates="site", categorical="site", cluster="site")


def test_confounding_that_only_the_weights_show_is_adjusted_for():
    rng = np.random.default_rng(0)
    (x, v, m, noise), z = rng.normal(size=(4, 6000)), rng.integers(2, size=6000)
    product = 0.8 * np.tanh(x) * np.tanh(v)
    # These weights move the noise's mean by the product, and the treatment's logit by twice that.
    weights = np.exp(product * noise - product**2 / 2) / (1 + np.exp(2 * product * (1 - 2 * z)))
    rows = pd.DataFrame({"x": x, "v": v, "z": z, "m": m + 1, "y": z + noise, "w": weights})
    found = fit(rows, covariates=["x", "v"], weights="w").effects_
    told = fit(rows.assign(p=product), {"nuisances": "by_arm"}, "p", weights="w").effects_
    assert_allclose(found.estimate, told.estimate, atol=0.04)  # the product's bias is about 0.18

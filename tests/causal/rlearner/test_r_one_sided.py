"""A dose that some kinds of row never have, or always have."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from streamsvd import InputError
from streamsvd.causal import OverlapWarning, RLearner

ROLES = {"outcome": "y", "treatment": "t", "confounders": ["a", "site"]}


def sites(kind="number", n_sites=4, share_untreated=0.0):
    """A quarter of the sites treat nobody, and the others all but `share_untreated`."""
    rng = np.random.default_rng(0)
    (a, noise, errors), site = rng.normal(size=(3, 3000)), rng.integers(n_sites, size=3000)
    t = 1 + np.exp(0.3 * a + 0.3 * noise)
    t = t if kind == "number" else t.round().clip(max=3)
    t *= (site % 4 > 0) & (rng.random(3000) >= share_untreated)
    rows = pd.DataFrame({"a": a, "site": site.astype(str), "t": t, "y": t + a + errors})
    return rows.assign(t=t.astype(int).astype(str)) if kind == "text" else rows


@pytest.mark.parametrize(
    ("kind", "n_sites"), [("number", 4), ("few", 4), ("text", 4), ("number", 700)]
)
def test_a_reference_that_covariates_determine_is_refused(kind, n_sites):
    with pytest.raises(InputError, match=r"determine which rows have the reference, 't' = '?0"):
        RLearner("0" if kind == "text" else 0).fit(sites(kind, n_sites), **ROLES)


def test_another_reference_gives_the_effect_and_a_warning():
    with pytest.warns(OverlapWarning, match=r"2\d% of rows .* that nearly always has 't' = 0"):
        found = RLearner(1.8).fit(sites(), **ROLES).effect(t=2.5)
    assert abs(found.estimate[0] - 0.7) < 2.5 * found.se[0] < 0.3


@pytest.mark.parametrize(("kind", "n_sites"), [("number", 4), ("few", 4), ("few", 48)])
def test_rows_that_only_ever_have_the_reference_are_counted_in_a_warning(kind, n_sites):
    with pytest.warns(OverlapWarning, match=r"2\d% of rows .* nearly always, has 't' = 0"):
        found = RLearner(0).fit(sites(kind, n_sites, 0.2), **ROLES).effect(t=2.0)
    assert abs(found.estimate[0] - 2) < 3 * found.se[0]


def test_a_band_of_a_covariate_that_is_never_treated_is_found():
    rows = sites("few", share_untreated=0.2).query("site != '0'")
    rows = rows.assign(t=rows.t * (rows.a.abs() > 0.4))
    with pytest.warns(OverlapWarning, match=r"3\d% of rows"):
        RLearner(0).fit(rows, **ROLES)


@pytest.mark.filterwarnings("error::streamsvd.causal.OverlapWarning")
def test_small_sites_that_treat_nobody_by_chance_are_no_cause_for_a_warning():
    rows = sites("few", 300)
    t = 1.0 * (np.random.default_rng(1).random(len(rows)) < 0.1)
    found = RLearner(0).fit(rows.assign(t=t, y=rows.y - rows.t + t), **ROLES).effect(t=1.0)
    assert abs(found.estimate[0] - 1) < 2.5 * found.se[0]


def test_rows_that_are_not_eligible_gain_as_similar_rows_do():
    rng = np.random.default_rng(0)
    a, errors = rng.normal(size=(2, 4000))
    eligible, gain = rng.random(4000) < expit(a - 0.5), 2 + a
    t = 1.0 * (eligible & (rng.random(4000) < expit(0.7 + 0.5 * a)))
    rows = pd.DataFrame({"a": a, "site": 1 * eligible, "t": t, "y": gain * t + a + errors})
    with pytest.warns(OverlapWarning, match=r"6\d% of rows"):
        found = RLearner(0, random_state=0).fit(rows, **ROLES).effect(t=1.0)
    assert abs(found.estimate[0] - gain.mean()) < 2.5 * found.se[0] < 0.25


def test_barred_rows_count_by_their_weights():
    rows = sites("few", share_untreated=0.2)
    barred = rows.site == "0"
    rows = rows.assign(w=np.where(barred, 10, 1))[~barred | (rows.index % 10 == 0)]
    with pytest.warns(OverlapWarning, match=r"2\d% of rows"):
        RLearner(0).fit(rows, weights="w", **ROLES)


def test_a_reference_matches_a_level_that_was_rounded_to_float32():
    rows = sites("few", share_untreated=0.2).query("site != '0'")
    rows = rows.assign(t=(0.1 + rows.t / 10).astype(np.float32))
    found = RLearner(0.1).fit(rows, **ROLES).effect(t=0.4)
    assert abs(found.estimate[0] - 3) < 2.5 * found.se[0]
    rows = sites("few")
    with pytest.raises(InputError, match="determine which rows have the reference"):
        RLearner(0.1).fit(rows.assign(t=(0.1 + rows.t / 10).astype(np.float32)), **ROLES)

"""A reference that some kinds of row never have, or always have."""

import numpy as np
import pandas as pd
import pytest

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
    with pytest.raises(InputError, match=r"determine which rows have 't' = '?0"):
        RLearner("0" if kind == "text" else 0).fit(sites(kind, n_sites), **ROLES)


def test_another_reference_gives_the_effect_among_the_treated():
    found = RLearner(1.8).fit(sites(), **ROLES).effect(t=2.5)
    assert abs(found.estimate[0] - 0.7) < 2.5 * found.se[0] < 0.3


@pytest.mark.parametrize("kind", ["number", "few"])
def test_rows_that_only_ever_have_the_reference_are_counted_in_a_warning(kind):
    with pytest.warns(OverlapWarning, match=r"2\d% of rows .* has the reference 0"):
        found = RLearner(0).fit(sites(kind, share_untreated=0.2), **ROLES).effect(t=2.0)
    assert abs(found.estimate[0] - 2) < 2.5 * found.se[0]

"""Summaries, warnings, grids and plots, as a reader sees them."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

from streamsvd.causal import OverlapWarning, RLearner

SITE = "<b>$a$&</b>"


@pytest.fixture(autouse=True)
def no_figures_left():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def rows():
    """Where deal is 0, shown is never 1."""
    rng, n = np.random.default_rng(0), 3000
    deal = rng.random(n) < 0.6
    rows = pd.DataFrame({"deal": deal * 1, "shown": deal * rng.integers(2, size=n)})
    rows = rows.assign(site=rng.choice([SITE, "b"], n), se=rng.random(n), dose=rng.random(n))
    return rows.assign(y=rows.dose * (1 + rows.deal) + rng.normal(0, 0.2, n))


def fit(rows, modifiers, **roles):
    model = RLearner(0.5, nuisance_features=False)
    return model.fit(rows, outcome="y", treatment="dose", modifiers=modifiers, **roles)


def test_a_summary_is_text_html_and_a_frame(rows):
    model = fit(rows, ["site", "deal"])
    summary = pickle.loads(pickle.dumps(model.summary(0.9)))
    assert isinstance(summary, str) and repr(summary) == summary and SITE in summary
    page = summary._repr_html_()
    assert SITE not in page and "&lt;b&gt;$a$&amp;&lt;/b&gt;" in page and page.count("<table") == 3
    frame = summary.to_frame()
    assert frame.groupby(["site", "deal"]).size().tolist() == [3] * 4
    assert_frame_equal(frame.loc[:, "estimate":], model.effect(frame, level=0.9))


def test_strata_share_one_warning_for_each_cause(rows):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        far = rows.assign(site=rows.index % 3, dose=rows.dose.mask(rows.index < 3, 1e4))
        model = fit(far, "site", categorical="site")
    (message,) = (str(warning.message) for warning in caught)
    assert message.startswith("1 of 1,000 rows where site = 0 are left out")
    assert message.endswith("2 more of the 3 strata: site = 1; site = 2.")
    assert model.summary().warnings == [message]


def test_a_grid_carries_its_modifiers(rows):
    asked = pd.DataFrame({"site": ["b", "new"], "se": [0.3, 0.6]}, index=[5, 3])
    with pytest.warns(OverlapWarning):
        found = fit(rows, ["site", "se"]).effect(asked, grid=[0.2, 0.8])
    assert list(found)[:6] == ["row", "site", "se_", "t", "estimate", "se"]
    assert found.site.tolist() == ["b", "b", "new", "new"]
    assert found.se_.tolist() == [0.3, 0.3, 0.6, 0.6]


def test_a_combination_without_rows_is_flagged_and_sets_no_limit(rows):
    model = fit(rows, ["deal", "shown"])
    with pytest.warns(OverlapWarning, match="1 of 2"):
        assert model.effect({"deal": [0, 1], "shown": 1}, 0.9).outside.tolist() == [True, False]
    ax = model.plot_curves(uniform=True)
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert len(labels) == 4 and "deal = 0, shown = 1 (too few rows)" in labels
    assert 0.9 < max(np.abs(ax.get_ylim())) < 1.5


def test_every_stratum_is_drawn_together_or_apart(rows):
    model = fit(rows.assign(site=rows.index % 11), "site", categorical="site")
    assert len(model.plot_curves().get_legend().get_texts()) == 11
    axes = model.plot_curves(slope=True, ax=pyplot.subplots(3, 4)[1])
    assert [ax.get_title() for ax in axes.flat] == [*(f"site = {n}" for n in range(11)), ""]
    doses, curve = axes[0, 2].lines[1].get_data()
    drawn = np.isfinite(curve)
    assert_allclose(curve[drawn], model.slope({"site": 2}, grid=doses[drawn]).estimate)

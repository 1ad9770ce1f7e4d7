"""The search recovers planted rules and indices, and finds none in noise."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from streamsvd import ResourceError
from streamsvd.causal.data.rows import Batch
from streamsvd.causal.splines import regression
from streamsvd.causal.splines.learned import Index
from streamsvd.causal.splines.projection import Projection
from streamsvd.causal.splines.search import Formula, grow
from streamsvd.causal.splines.sparse_rows import SparseRows
from streamsvd.causal.splines.variables import Variable
from streamsvd.runtime.plan import Plan


def learned(signal, seed=0, noise=None):
    """The first column learned, on new rows, and the signal there; None if there is none."""
    rng = np.random.default_rng(seed)
    x, fresh = rng.normal(size=(2, 6, 3000))
    sample, new = (Batch.of(dict(zip("abcdef", part, strict=True)), 0) for part in (x, fresh))
    variables = [
        Variable.of_numbers(name, v, v.min(), v.max()) for name, v in sample.columns.items()
    ]
    formula = Formula(tuple(variables), {(j,): 4 for j in range(6)})
    target = signal(x) + np.sin(x[5]) + (noise or rng.standard_normal)(3000)
    columns = grow(formula, sample, target[None], 300, 4).learned.columns
    return (columns[0][1](new), signal(fresh)) if columns else None


@pytest.mark.parametrize(
    "signal",
    [
        lambda x: 2.0 * (x[0] > 0.5),
        lambda x: 2.0 * ((x[0] > 0) & (x[1] < 0.3)),
        lambda x: 2.0 * ((x[0] > -0.5) & (x[1] < 0.3) & (x[2] > -1)),
        lambda x: 2.0 * (x[0] + x[1] - x[2] > 0.5),
        lambda x: 3.0 * (np.hypot(x[0], x[1] - 0.3) < 1.2),
        lambda x: 3.0 * (np.abs(x[0]) + 0.8 * np.abs(x[1] - 0.3) < 1.3),
        lambda x: 3.0 * ((x[1] > 0.2 * x[3] - 0.8) & (x[1] + 1.3 * np.abs(x[3]) < 1.4)),
        lambda x: 3.0 * ((x[0] + x[2] > 0) & (x[0] - 0.5 * x[2] > -0.3)),
    ],
)
def test_a_step_is_placed_to_within_a_few_rows(signal):
    column, truth = learned(signal)
    assert abs(np.corrcoef(column, truth)[0, 1]) > 0.98


def test_the_cut_at_which_a_slope_changes_is_found():
    column, _ = learned(lambda x: 1.5 * (x[0] > 0.3) * x[1])
    _, rule = learned(lambda x: x[0] > 0.3)
    assert np.mean(column == rule) > 0.995


def test_an_index_without_a_linear_trace_is_found():
    column, truth = learned(lambda x: x[:4].sum(axis=0) ** 2 / 4)
    assert np.corrcoef(column**2, truth)[0, 1] > 0.98


@pytest.mark.parametrize("seed", range(3))
def test_heavy_tailed_noise_teaches_nothing(seed):
    rng = np.random.default_rng(seed)
    assert learned(lambda x: x[0], seed, lambda n: rng.standard_t(2.5, n)) is None


def test_a_gain_equals_that_of_refitting():
    rng = np.random.default_rng(0)
    design, block = np.vstack([np.ones(200), rng.normal(size=(3, 200))]), rng.normal(size=(2, 200))
    target = block[0] + design[1] + rng.normal(size=200)
    before, after = (np.linalg.lstsq(m.T, target)[1][0] for m in (design, np.r_[design, block]))
    gain = Projection(SparseRows.of(design), target[None]).gain(SparseRows.of(block))
    assert_allclose(gain.total, 200 * (before - after) / before, rtol=1e-5)


def large_sample(n_columns):
    x = np.random.default_rng(0).normal(size=(n_columns, 150_000))
    sample = Batch.of({f"x{j}": column for j, column in enumerate(x)}, 0)
    return [Variable.of_numbers(n, v, v.min(), v.max()) for n, v in sample.columns.items()], sample


def test_the_search_of_a_huge_table_takes_bounded_rows_and_asks_for_their_room(
    monkeypatch, cramped
):
    variables, sample = large_sample(2)
    targets, searched = np.random.default_rng(1).normal(size=(2, len(sample))), []
    monkeypatch.setattr(
        regression, "grow", lambda formula, rows, *_, **__: searched.append(len(rows)) or formula
    )
    options = {"intervals": None, "with_interactions": True, "with_features": True}
    regression.choose_sieves(variables, sample, targets, 10**9, **options)
    assert searched == [62_500]
    monkeypatch.undo()
    monkeypatch.setattr("streamsvd.runtime.plan._LEAST_FOR_A_THREAD", 1)
    with cramped(50_000_000), pytest.raises(ResourceError, match="62,500 rows"):
        regression.choose_sieves(variables, sample, targets, 10**9, **options)


def test_an_index_never_expands_a_whole_sample():
    variables, sample = large_sample(20)
    sieve = Formula(tuple(variables), {(j,): 3 for j in range(20)}).sieve
    weights = np.random.default_rng(1).normal(size=sieve.size)
    expected = sieve(sample).times(weights[:, None])[:, 0] + 2
    tracemalloc.start()
    found = Index(sieve, weights, 2, (-np.inf, np.inf), False)(sample)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(found, expected, atol=1e-6)
    assert peak < 8 * sieve.entries * len(sample) / 2


@pytest.mark.parametrize("is_survey", [False, True])
def test_no_step_of_the_choice_takes_much_more_than_it_asked_for(monkeypatch, is_survey):
    rng, n_rows = np.random.default_rng(0), 10_000
    x = rng.normal(size=(8, n_rows))
    sample = Batch.of({f"x{j}": column for j, column in enumerate(x)}, 0)
    variables = [Variable.of_numbers(n, v, v.min(), v.max()) for n, v in sample.columns.items()]
    if is_survey:
        sample = replace(sample, weights=rng.uniform(0.5, 1.5, n_rows), clusters=x[7].round(2))
    hidden = 2 * (x[0] > 0) * (x[1] > 0) + np.sin(x[4:].sum(axis=0)) + x[2] * x[3]
    options = {"intervals": None, "with_interactions": True, "with_features": True}
    allowed, excesses = [], []

    def ask(plan, size, purpose):
        held, peak = tracemalloc.get_traced_memory()
        excesses.extend(peak - last for last in allowed[-1:])
        allowed.append(held + size)
        tracemalloc.reset_peak()

    def choose(rows):
        targets = hidden[rows] + rng.normal(size=(2, n_rows))[:, rows]
        regression.choose_sieves(variables, sample.take(rows), targets, n_rows, **options)

    choose(slice(2000))  # loads the kernels
    monkeypatch.setattr(Plan, "require_more", ask)
    tracemalloc.start()
    choose(slice(None))
    ask(None, 0, "")
    tracemalloc.stop()
    assert max(excesses) < 6e6

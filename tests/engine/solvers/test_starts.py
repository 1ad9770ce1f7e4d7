"""Solves that start from an earlier result."""

import numpy as np
import pytest
import scipy.sparse as sp
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import streamsvd as ss
from streamsvd.cli.commands import svd as svd_command
from streamsvd.panels.matching import match_ids
from streamsvd.runtime.checkpoint import Checkpoint
from streamsvd.storage.ids import Ids

pytestmark = pytest.mark.filterwarnings("ignore::streamsvd.TieWarning")

MODEL = ss.datasets.BlockModel(3000, 101_000, 4, within=0.9, tail=None)


def two_days(directed=False):
    """The second has 1% more edges, has lost nodes 0 to 9, and has gained the last ten."""
    edges = MODEL.edges()
    before, after = edges[:100_000], edges[edges.min(axis=1) >= 10]
    days = before[before.max(axis=1) < 2990], after
    return [ss.read_edgelist(day, directed=directed) for day in days]


@pytest.mark.parametrize("solve, directed", [(ss.eigh, False), (ss.svd, False), (ss.svd, True)])
def test_a_start_saves_passes_and_gives_the_signs(solve, directed):
    before, after = two_days(directed)
    earlier = solve(before, 4, rng=0)
    cold, warm = solve(after, 4, rng=1), solve(after, 4, rng=1, start=earlier)
    assert warm.converged
    assert warm.n_passes <= cold.n_passes - 2
    assert_allclose(warm.values, cold.values, rtol=1e-5)
    old, new = (result.to_frame().set_index("id") for result in (earlier, warm))
    assert ((old * new).sum() > 0.5).all()
    turned = solve(after, 4, rng=1, start=-old.reindex(new.index, fill_value=0).to_numpy())
    assert_allclose(turned.to_frame().set_index("id"), -new, atol=1e-3)


@pytest.mark.parametrize("which", ["largest", "magnitude", "negative", "svd"])
@pytest.mark.parametrize("noise", [1.0, 6.0, 7.99])
@pytest.mark.parametrize("new", [[8.01], [30.0], [100.0, 8.5], [20.0] * 6])
def test_a_new_direction_orthogonal_to_an_exact_start_is_found(which, noise, new):
    new = np.multiply(new, -1 if which == "negative" else 1)
    values = np.r_[12, 11, 9, 8, new, np.linspace(-noise, noise, 1500)]
    matrix, start = sp.diags_array(values.astype(np.float32)).tocsr(), np.eye(len(values), 4)
    if which == "svd":
        found = ss.svd(
            sp.vstack([matrix, 0 * matrix[:1]]), 4, rng=0, start=np.eye(len(values) + 1, 4)
        )
    else:
        found = ss.eigh(matrix, 4, which=which.replace("negative", "magnitude"), start=start, rng=0)
    assert_allclose(found.values, values[np.argsort(-abs(values))[:4]], rtol=2e-4)


@pytest.mark.parametrize("columns", [1, 4, 9])
@pytest.mark.parametrize("fill", [np.ones, np.random.default_rng(0).standard_normal])
def test_a_poor_start_costs_only_a_few_passes(columns, fill):
    A = two_days()[0]
    cold, warm = (ss.eigh(A, 4, rng=0, start=s) for s in (None, fill((A.shape[0], columns))))
    assert_allclose(warm.values, cold.values, rtol=1e-5)
    assert warm.n_passes <= cold.n_passes + 4


def test_a_saved_start_under_a_memory_limit_and_on_workers(tmp_path, cramped, client):
    before, after = (A.with_ids(*[[f"n{i}" for i in A.row_ids]] * 2) for A in two_days())
    ss.eigh(before, 4, rng=0).to_parquet(tmp_path / "earlier")
    earlier = ss.read_result(tmp_path / "earlier")
    expected = ss.eigh(after, 4, rng=0, start=earlier)
    for setting in (cramped, client.as_current):
        with setting():
            found = ss.eigh(after, 4, rng=0, start=earlier)
            assert found.n_passes == expected.n_passes
            assert_allclose(np.asarray(found.eigenvectors), expected.eigenvectors, atol=1e-4)


def test_a_warm_solve_resumes_after_any_pass(tmp_path, monkeypatch):
    before, after = two_days()
    earlier, save = ss.eigh(before, 4, rng=0), Checkpoint.save
    expected = ss.eigh(after, 4, rng=0, start=earlier)

    def save_then_stop(self, state):
        save(self, state)
        if state:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_then_stop)
    with ss.config(checkpoint=tmp_path):
        for _ in range(expected.n_passes - 1):
            with pytest.raises(KeyboardInterrupt):
                ss.eigh(after, 4, rng=0, start=earlier)
        resumed = ss.eigh(after, 4, rng=0, start=earlier)
    assert_array_equal(resumed.eigenvectors, expected.eigenvectors)


@pytest.mark.parametrize("spell", [int, str])
def test_ids_are_matched_in_parts(cramped, spell):
    rng = np.random.default_rng(0)
    earlier, today = rng.permutation(5000)[:4000], rng.permutation(5000)[:4500]
    place = {name: at for at, name in enumerate(earlier)}
    with cramped():
        found = match_ids(Ids(earlier), Ids([spell(i) for i in today]))
    assert found.read(0, 4500).tolist() == [place.get(name, -1) for name in today]


def test_a_start_that_cannot_be_meant_is_refused():
    A = two_days()[0]
    strangers = ss.eigh(A.with_ids(-1 - A.row_ids, -1 - A.row_ids), 2, rng=0)
    for start, message in [
        (strangers, "no id in common"),
        ("factors.zarr", "read_result"),
        (np.ones((7, 2)), "7 rows"),
        (np.full(A.shape[0], np.nan), "NaN"),
    ]:
        with pytest.raises(ss.InputError, match=message):
            ss.eigh(A, 2, start=start)


def test_the_command_saves_passes_with_an_earlier_result(tmp_path):
    MODEL.write(tmp_path / "edges.txt")
    first, second, passes = str(tmp_path / "first.zarr"), str(tmp_path / "second.zarr"), []
    for output, more in (first, []), (second, ["--start", first]):
        arguments = [str(tmp_path / "edges.txt"), "-k", "4", "-o", output, *more]
        assert CliRunner().invoke(svd_command, arguments).exit_code == 0
        passes.append(ss.read_result(output).n_passes)
    assert passes[1] < passes[0]

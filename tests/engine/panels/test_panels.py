import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import streamsvd as ss
from streamsvd.operators.reads import Fold
from streamsvd.panels.arrays import as_panel, load, to_array, to_dask
from streamsvd.panels.orthogonal import extend, orthonormalise
from streamsvd.panels.rearranging import stack, take, take_rows
from streamsvd.panels.sweeps import Output, lazy, map_rows
from streamsvd.runtime.scheduler import job


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    width=st.integers(1, 9),
    rank=st.integers(0, 9),
    decay=st.sampled_from([1, 1e-1, 1e-3, 1e-6]),
    inside=st.sampled_from([0, 1, 1e8]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_extend_factors_any_panel(seed, width, rank, decay, inside, dtype):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(60, 6)))[0].astype(dtype)
    Y = rng.normal(size=(60, rank)) * decay ** np.arange(rank) @ rng.normal(size=(rank, width))
    Y = (Y + inside * basis @ rng.normal(size=(6, width))).astype(dtype)
    block, overlap, triangle = extend([as_panel(basis)], as_panel(Y), seed)
    Q, eps = np.hstack([basis, load(block)]).astype(float), np.finfo(dtype).eps
    assert_allclose(Q.T @ Q, np.eye(6 + width), atol=50 * eps)
    assert_allclose(Q @ np.vstack([overlap, triangle]), Y, atol=50 * eps * abs(Y).max())
    assert not np.tril(triangle, -1).any()


def test_a_square_panel_of_ones_gets_a_whole_basis():
    Q, R = orthonormalise(as_panel(np.ones((12, 12))))
    assert_allclose(load(Q).T @ load(Q), np.eye(12), atol=1e-13)
    assert_allclose(load(Q) @ R, 1)


@pytest.mark.parametrize("scratch", [None, "memory://scratch"])
def test_spilled_panels_read_like_arrays(cramped, scratch):
    rows = np.random.default_rng(0).normal(size=(5000, 6))
    positions = np.array([0, 17, 17, 2048, 4999])
    with cramped(), ss.config(scratch=scratch):
        doubled = map_rows("double", lambda block: 2 * block, as_panel(rows))
        assert (doubled.read(100, 3000) == 2 * rows[100:3000]).all()
        assert (take_rows(doubled, positions[::-1]) == 2 * rows[positions[::-1]]).all()
        both = stack(take(doubled, slice(4000, 5000)), as_panel(rows))
        assert (both.read(990, 1010) == np.vstack([2 * rows[4990:], rows[:10]])).all()
        unread = to_array(doubled)
    folder = doubled.location
    del doubled
    assert isinstance(unread, da.Array)
    assert (unread[4000:10:-7, 2].compute() == 2 * rows[4000:10:-7, 2]).all()
    assert (unread[33].compute() == 2 * rows[33]).all()
    assert folder.exists()


@pytest.mark.parametrize("workspace", [30_000, 1 << 30])
def test_a_fold_sees_every_entry_once(cramped, tmp_path, workspace):
    rng = np.random.default_rng(0)
    matrix = sp.random_array((900, 1100), density=0.02, rng=rng)
    L, R = rng.normal(size=(900, 4)), rng.normal(size=(1100, 4))

    def visit(entries, block):
        left, right = block.row_data["left"], block.column_data["right"]
        fitted = np.sum(left[entries.rows] * right[entries.columns], axis=1)
        np.add.at(block.sums[:, 0], entries.rows, entries.values * fitted)
        return len(fitted)

    def finish(sums, data, out):
        out[:] = sums[:, 0] + data["left"][:, 0]

    with cramped(1 << 30):
        A = ss.as_operator(matrix)
    for operator, dense, left, right in [(A, matrix, L, R), (A.T, matrix.T, R, L)]:
        panels = {"left": as_panel(left)}, {"right": as_panel(np.asfortranarray(right))}
        fold = Fold("fit", visit, Output(40, float), *panels, finish, [Output(None, float)])
        with cramped(workspace):
            (out,), count = operator.fold(fold)
        assert count == matrix.nnz
        assert_allclose(load(out), (dense * (left @ right.T)).sum(axis=1) + left[:, 0], atol=1e-12)


def test_a_scratch_file_is_reused_only_when_no_view_of_it_lives(cramped):
    def filled(value):
        return map_rows("fill", lambda block: block + value, as_panel(np.zeros((5000, 6))))

    with cramped(), job("test"):
        view, dropped = filled(1).read(0, 10), filled(2).location
        again = filled(3)
        assert again.location == dropped
        assert (view == 1).all()
        assert (again.read(0, 5000) == 3).all()


@pytest.mark.parametrize(
    "wrap", [lambda panel: panel, stack, lambda panel: take(panel, slice(0, panel.shape[0]))]
)
@pytest.mark.parametrize(
    "read",
    [
        load,
        lambda panel: take_rows(panel, np.arange(0, panel.shape[0], 1000)),
        lambda panel: load(map_rows("copy", np.asarray, panel)),
        lambda panel: to_dask(panel).compute(scheduler="synchronous"),
    ],
)
def test_a_narrow_view_of_a_wide_panel_is_read_in_small_blocks(wrap, read):
    wide, sizes = np.broadcast_to(np.arange(4096.0), (20_000, 4096)), []

    def second_column(rows):
        sizes.append(rows.nbytes)
        return rows[:, 1]

    assert (read(wrap(lazy(second_column, as_panel(wide)))) == 1).all()
    assert max(sizes) <= 32 << 20

"""Operators behave as a NumPy or SciPy user expects."""

import copy
import gc
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as sla
from numpy.testing import assert_allclose, assert_array_equal

import streamsvd as ss
from streamsvd.operators.reads import Fold
from streamsvd.runtime.scheduler import job
from streamsvd.storage.arrays import ChunkedArray, MemoryArray

M = np.random.default_rng(0).poisson(0.7, (30, 12)).astype(float)
ROWS, COLUMNS = [f"r{at}" for at in range(30)], [f"c{at}" for at in range(12)]


@pytest.fixture(params=[np.asarray, sp.csr_array])
def A(request):
    return ss.as_operator(request.param(M))


@pytest.fixture
def named(A):
    return A.with_ids(ROWS, COLUMNS)


@pytest.mark.parametrize(
    "expression",
    [
        "A[:7]",
        "A[-5:, 2:9:3]",
        "A[::-1]",
        "A[:, M[0] > 0]",
        "A[[4, 1, -1]][:, [3, 0]]",
        "A[np.ix_([4, 1], [3, 0, 5])]",
        "A[..., :2]",
        "A[3]",
        "A[:, -1]",
        "A[4, 5]",
        "A[np.int64(4), [5, 2]]",
        "2 * A / 8",
        "-abs(-A) ** 2",
        "A / (1 + A.sum(axis=1))[:, None]",
        "np.arange(12) * A",
        "A @ np.zeros((12, 0))",
        "np.zeros((0, 30)) @ A",
        "A - A.mean(axis=0)",
        "A - A.mean(1)[:, None]",
        "3 - A",
        "A + M",
        "M - 2 * A",
        "A[:10] + A[10:20]",
        "sum([A, A, A])",
        "A.T @ A",
        "A @ A.T",
        "(A @ A.T)[:3]",
        "A.dot(np.ones(12))",
        "A.mean()",
        "A.var()",
        "A.var(axis=0, ddof=1)",
        "A.std(axis=-1)",
    ],
)
def test_expressions_agree_with_numpy_after_pickling(A, expression):
    found, expected = (eval(expression, {"np": np, "M": M, "A": x}) for x in (A, M))
    found = pickle.loads(pickle.dumps(found))
    assert np.shape(found) == np.shape(expected)
    assert_allclose(np.asarray(found), expected, atol=1e-12)


def test_a_series_is_a_vector_whatever_the_words_in_its_index(A):
    words = ["read", "source", "dask", "columns", "shape", "tocsr", *"abcdef"]
    weights = pd.Series(np.arange(1.0, 13), words)
    plain = weights.to_numpy()
    assert_allclose(A[:, weights > 4], M[:, 4:])
    assert_allclose(A.scale(columns=weights) / weights, M)
    assert_allclose(A * weights - weights, M * plain - plain)
    assert_allclose(A @ weights, M @ plain)


def test_scipy_matrices_are_terms_and_factors(A):
    S = sp.csr_array(M)
    for found, expected in (A + S, 2 * M), (S - A, 0 * M), (A @ S.T, M @ M.T):
        assert isinstance(found, ss.Operator)
        assert_allclose(found.to_numpy(), expected)


def test_scipy_solvers_take_an_operator(A):
    exact = np.linalg.svd(M, compute_uv=False)
    assert_allclose(np.sort(sla.svds(A, 3, rng=0)[1])[::-1], exact[:3])
    assert_allclose(sla.eigsh(A.T @ A, 1)[0], exact[0] ** 2)
    x = np.arange(12.0)
    assert_allclose(sla.lsqr(A, M @ x, atol=1e-12, btol=1e-12)[0], x, atol=1e-6)


def test_means_and_variances_skip_missing_cells_and_survive_large_offsets():
    gappy = np.where(M == 2, np.nan, M + 1e9)
    gappy[:, 3] = np.nan
    A = ss.as_operator(gappy)
    with pytest.warns(RuntimeWarning):
        means, variances = np.nanmean(gappy, axis=0), np.nanvar(gappy, axis=0)
    assert_allclose(A.mean(axis=0), means)
    assert_allclose(A.var(axis=0), variances, rtol=1e-6)
    assert_allclose(A.var(), np.nanvar(gappy), rtol=1e-6)


@pytest.mark.parametrize("workspace", [20_000, 10**8])
def test_gaps_survive_a_sort_in_memory_or_in_scratch(workspace, cramped):
    gappy, S = np.where(M == 2, np.nan, M), sp.csr_array(np.hstack([M, M]))
    A, whole = ss.hstack([sp.csr_array(M), gappy]), np.hstack([M, gappy])
    with cramped(workspace):
        for found, expected in (A[::-1], whole[::-1]), (A + S, whole + S):
            assert_array_equal(found.to_numpy(), expected)
            assert_allclose(found.mean(axis=1), np.nanmean(expected, axis=1))


def test_numbers_agree_with_ids_of_the_same_spelling(A):
    numbered = A.with_ids(col_ids=np.arange(12) + 5)
    frame = pd.DataFrame(M, columns=np.arange(12) + 5)
    assert_array_equal(ss.vstack([numbered, frame]).col_ids, numbered.col_ids)
    with pytest.raises(ss.InputError, match="5 where another has '05'"):
        ss.vstack([numbered, frame.rename(columns={5: "05"})])


@pytest.mark.parametrize(
    "function",
    [
        lambda values, weights: 2,
        lambda values, weights: weights,
        lambda values, weights: np.broadcast_to(2.0, values.shape),
        lambda values, weights: np.stack([values * 0 + 2, values], axis=-1)[..., 0],
    ],
)
def test_an_edit_may_return_anything_that_broadcasts(A, function):
    edited = A.edit(function, {"weights": MemoryArray(np.full(30, 2.0))})
    expected = np.where(A.traits.dense | (M != 0), 2.0, 0)
    assert_allclose(edited @ np.arange(12), expected @ np.arange(12))
    assert_allclose(edited[:, ::3].to_numpy(), expected[:, ::3])


@pytest.mark.parametrize(
    "read",
    [
        lambda A, short: A.apply(short),
        lambda A, short: A.gram(short),
        lambda A, short: A.edit(np.add, rows={"short": short}),
        lambda A, short: A.edit(np.add, columns={"short": short}),
        lambda A, short: A.fold(Fold("test", print, rows={"short": short})),
        lambda A, short: A.fold(Fold("test", print, columns={"short": short})),
        lambda A, short: A.sweep_rows("test", print, [short]),
        lambda A, short: A.sweep_rows("test", print, columns={"short": short}),
    ],
)
def test_a_panel_of_the_wrong_length_never_reaches_a_kernel(A, read):
    with pytest.raises(ss.InputError, match="rows, not 5"):
        read(A, MemoryArray(np.ones((5, 1))))


def test_a_stack_of_sparse_and_dense_keeps_zeros_and_gaps_apart(tmp_path):
    gappy = np.where(M == 2, np.nan, M)
    A, whole = ss.hstack([sp.csr_array(M), gappy]), np.hstack([M, gappy])
    assert_allclose(A.mean(axis=1), np.nanmean(whole, axis=1))
    assert_allclose(A.map(np.sqrt).var(axis=0), np.nanvar(np.sqrt(whole), axis=0))
    assert_array_equal(A[::-1].to_numpy(), whole[::-1])
    assert A.nnz == np.count_nonzero(M) + np.count_nonzero(M != 2)
    assert_allclose(A[:, :12] @ np.ones(12), M.sum(axis=1))
    with pytest.raises(ss.InputError, match="NaN"):
        A @ np.ones(24)
    with pytest.raises(ss.InputError, match="NaN"):
        A.to_zarr(tmp_path / "zeros_for_gaps.zarr")


def test_selection_by_id_follows_the_order_given(named):
    part = named.select(row_ids=["r7", "r2"], col_ids=pd.Index(["c1", "c11", "c0"]))
    assert (list(part.row_ids), list(part.col_ids)) == (["r7", "r2"], ["c1", "c11", "c0"])
    assert_array_equal(part.to_numpy(), M[[7, 2]][:, [1, 11, 0]])


def test_ids_follow_stacks_sums_and_products(named, A):
    assert list(ss.vstack([named[20:], named[:2]]).row_ids) == ROWS[20:] + ROWS[:2]
    assert list(ss.hstack([A, named]).row_ids) == ROWS
    assert_array_equal(ss.vstack([A[:3], A[:3]]).row_ids, np.arange(6))
    assert list((A + named).col_ids) == COLUMNS
    square = named @ named.T
    assert square.symmetric and list(square.col_ids) == ROWS
    assert (A[:12] + A[:12].T).is_symmetric()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda A: A + A[1:], "equally many, not 30 and 29"),
        (lambda A: A + A[::-1], "'r0' where another has 'r29'"),
        (lambda A: A @ A, "equally many, not 12 and 30"),
        (lambda A: A @ A.T[::-1], "'c0' where another has 'c11'"),
        (lambda A: ss.vstack([A, A[:, ::-1]]), r"B.select\(col_ids=A.col_ids\)"),
        (lambda A: ss.hstack([A, A[1:]]), "equally many"),
        (lambda A: ss.vstack(A), "a list"),
        (lambda A: ss.vstack([]), "a list"),
        (lambda A: A.select(row_ids=["r1", "R2"]), "No row has the id 'R2'.*'r0'"),
        (lambda A: A.select(col_ids=["c1", "c1"]), "'c1' is given twice"),
        (lambda A: ss.vstack([A, A]).select(row_ids="r1"), "Several rows have the id 'r1'"),
        (lambda A: A.select([1], row_ids=["r1"]), "not both"),
        (lambda A: A["r1":"r3"], "select by id"),
        (lambda A: A[[1, 2], [3, 4]], r"A\[rows\]\[:, columns\]"),
        (lambda A: A[1, 2, 3], "two axes"),
        (lambda A: A[30], "out of range"),
        (lambda A: A * A, "use @"),
        (lambda A: A * np.ones(30), r"\(12,\) or \(30, 1\)"),
        (lambda A: A / 0, "is zero"),
        (lambda A: A + pd.DataFrame(M), "as_operator"),
        (lambda A: A.with_ids(["one"]), "30 ids are needed"),
        (lambda A: A.mean(axis=2), "axis must be"),
        (lambda A: A.gram_operator().map(np.abs), "map needs the matrix's entries"),
        (lambda A: A.gram_operator().var(0), "var needs the matrix's entries"),
        (lambda A: A.gram_operator().to_scipy(), "only products"),
    ],
)
def test_mistakes_are_refused_at_the_call(named, step, message):
    with pytest.raises(ss.InputError, match=message):
        step(named)


def test_tables_keep_their_text_under_row_selections_and_stacks(tmp_path):
    frame = pd.DataFrame({"x": np.arange(90_000.0), "word": ["a", "b", "c"] * 30_000})
    frame.to_parquet(tmp_path / "t.parquet", row_group_size=7_000)
    T, mask = ss.read_table(tmp_path / "t.parquet"), frame.x % 7 < 2
    both = ss.vstack([T[mask], T[5:8]])
    expected = pd.concat([frame[mask], frame[5:8]])
    assert both.to_frame().to_dict("list") == expected.to_dict("list")
    assert_array_equal(both.to_numpy()[:, 0], expected.x)
    assert T[["word"]].columns == ("word",)
    with pytest.raises(ss.InputError, match="could be a row or the column '0'"):
        ss.read_table(M)[[0, 1]]


@pytest.mark.parametrize("kept", [slice(None, None, 5), slice(None, None, -5)])
def test_a_selection_skips_tiles_and_a_solve_copies_a_small_one(
    kept, cramped, tmp_path, monkeypatch
):
    S = sp.random_array((1280, 1280), density=0.05, rng=0, format="csr")
    with cramped():
        ss.as_operator(S).to_zarr(tmp_path / "s.zarr")
    loads, load_chunk = [], ChunkedArray.load_chunk

    def counted(array, index):
        loads.append(
            array.location.url.endswith("/entries") and str(tmp_path) in array.location.url
        )
        return load_chunk(array, index)

    monkeypatch.setattr(ChunkedArray, "load_chunk", counted)
    monkeypatch.setattr(ChunkedArray, "cache_chunks", lambda array: array)
    A, n_chunks = ss.open(tmp_path / "s.zarr"), S.nnz / 1000
    for rows, columns in (slice(300, 350), slice(None)), (slice(None), slice(300, 350)):
        loads.clear()
        assert_allclose(A[rows, columns].sum(), S[rows, columns].sum())
        assert sum(loads) < 0.3 * n_chunks
    loads.clear()
    with job("test") as running:
        found = ss.svd(A[:, kept], 5, rng=0)
    assert_allclose(found.s, np.linalg.svd(S[:, kept].toarray(), compute_uv=False)[:5])
    assert running.passes > 20 and sum(loads) < 4 * n_chunks


def test_a_selection_is_a_view_of_an_array_between_calls():
    array = M.copy()
    part = ss.as_operator(array)[:, ::3]
    before = ss.svd(part, 1, rng=0).s
    array *= 2
    assert_allclose(ss.svd(part, 1, rng=0).s, 2 * before)


def test_a_deep_copy_outlives_the_original_in_scratch(cramped):
    with cramped(5_000):
        twin = copy.deepcopy(ss.as_operator(sp.coo_array(np.tile(M, (9, 9)))))
    gc.collect()
    assert_array_equal(twin.to_numpy(), np.tile(M, (9, 9)))

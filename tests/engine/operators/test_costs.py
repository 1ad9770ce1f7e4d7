"""Lazy operations do no more work, and hold no more memory, than their answers need."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import streamsvd as ss
from streamsvd.operators.lazy.choices import choose
from streamsvd.operators.source import Source, Traits
from streamsvd.operators.sparse import Tiled
from streamsvd.panels.sweeps import Output, lazy
from streamsvd.runtime.memory import pool

S = sp.random_array((400, 300), density=0.1, rng=0, format="csr")


@pytest.fixture
def A():
    return ss.as_operator(S)


@pytest.fixture
def copies(A, monkeypatch):
    """The shape of each sparse matrix that is tiled after `A`."""
    made, start = [], Tiled.__init__

    def noted(self, tiles, transpose, *others):
        if tiles.entries is not A.source.tiles.entries and not any(
            tiles.entries is seen.entries for seen in made
        ):
            made.append(tiles)
        start(self, tiles, transpose, *others)

    monkeypatch.setattr(Tiled, "__init__", noted)
    return lambda: [tiles.shape for tiles in made]


@pytest.mark.parametrize("step", [3, -3])
def test_a_solve_copies_only_the_outermost_selection(A, copies, step):
    found = ss.svd(A[::3].map(np.sqrt)[:, ::step], 3, rng=0).s
    assert_allclose(found, np.linalg.svd(np.sqrt(S.toarray()[::3, ::step]))[1][:3])
    assert copies() == [(134, 100)]


def test_converting_a_selection_makes_no_copy_on_the_way(A, copies):
    assert (A[:, ::3].to_scipy() != S[:, ::3]).nnz == 0
    assert copies() == []


def test_a_long_sum_is_sorted_once(A, copies):
    total = sum(A / day for day in range(1, 600)).T + A.T
    assert_allclose(total.to_numpy(), S.T.toarray() * (1 + sum(1 / np.arange(1, 600))))
    assert len(copies()) == 1


def test_a_stack_may_grow_in_a_loop():
    grown = row = ss.as_operator(np.arange(3.0)[None])
    for _ in range(599):
        grown = ss.vstack([grown, row])
    assert_allclose(grown.sum(axis=0), 600 * np.arange(3))


def test_sums_of_a_product_do_not_multiply_it_out(A, copies):
    assert_allclose((2 * (A @ A.T)).sum(axis=1), 2 * (S @ S.T).sum(axis=1))
    assert copies() == []
    tall = ss.as_operator(np.ones((3_000_000, 1), np.float32))  # the product would be 36 TB
    assert (tall @ tall.T).mean() == 1


def test_part_of_a_product_is_multiplied_out_alone(A, copies):
    for product, expected in (A @ A.T, S @ S.T), ((A @ A.T[:, 1:]).T, S[1:] @ S.T):
        assert_allclose(product[[7, 2]][:, 5:].to_numpy(), expected.toarray()[[7, 2], 5:])
    assert max(min(shape) for shape in copies()) == 2
    tall = ss.as_operator(np.ones((3_000_000, 1), np.float32))
    assert (tall @ tall.T)[:3, -4:].var() == 0


def test_a_few_positions_take_little_memory_among_many():
    tracemalloc.start()
    before, places = pool.pinned, choose([200_000_000, 7, -1], 2**28, "rows").places
    peak = tracemalloc.get_traced_memory()[1] + pool.pinned - before
    tracemalloc.stop()
    assert peak < 2**20
    assert_array_equal(places.read(6, 9), [-1, 1, -1])
    assert_array_equal(places.read(2**28 - 2, 2**28), [-1, 2])


@pytest.mark.parametrize("seed", range(5))
def test_places_undo_positions_in_any_span(seed):
    rng, length = np.random.default_rng(seed), 200_001
    positions, expected = rng.permutation(length)[: 10**seed], np.full(length, -1)
    expected[positions] = np.arange(len(positions))
    places = choose(positions, length, "rows").places
    for start, stop in (0, length), (65_536, 131_072), sorted(rng.integers(length, size=2)):
        assert_array_equal(places.read(start, stop), expected[start:stop])


def test_a_permutation_computes_each_row_of_a_product_once():
    n, computed = 300_000, []

    def doubled(rows):
        computed.append(len(rows))
        return 2 * rows

    class Doubling(Source):
        def product(self, X):
            return lazy(doubled, X, out=Output(X.shape[1], X.dtype))

    order, x = np.random.default_rng(0).permutation(n), np.arange(float(n))
    A = ss.Operator(Doubling((n, n), float, Traits(has_entries=False)))
    assert_array_equal(A[order] @ x, 2 * x[order])
    assert sum(computed) == n


@pytest.mark.parametrize("form", ["selected", "reordered", "stacked", "empty"])
def test_text_ids_are_written_a_block_at_a_time(form, tmp_path, monkeypatch):
    n, chosen = 300_001, slice(None, 0, -1) if form == "reordered" else slice(1, None)
    names = np.array(["" if form == "empty" else f"é{row}" for row in range(n)], object)
    ss.as_operator(np.ones((n, 1))).with_ids(names).to_zarr(tmp_path / "whole")
    A, reads = ss.open(tmp_path / "whole"), []
    part = ss.vstack([A[1:9], A[9:]]) if form == "stacked" else A[chosen]
    read = type(part.row_labels).read

    def noted(panel, start, stop):
        reads.append(stop - start)
        return read(panel, start, stop)

    monkeypatch.setattr(type(part.row_labels), "read", noted)
    part.to_zarr(tmp_path / "part")
    assert 0 < max(reads) < n / 4
    assert_array_equal(ss.open(tmp_path / "part").row_ids, names[chosen])

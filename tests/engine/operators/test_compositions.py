"""Random lazy operations over every source: all three reads agree with the dense matrix."""

from contextlib import nullcontext
from typing import NamedTuple

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_allclose
from scipy.sparse.linalg import aslinearoperator

import streamsvd as ss
from streamsvd.operators.reads import Fold
from streamsvd.panels.arrays import load
from streamsvd.panels.sweeps import Output
from streamsvd.runtime.scheduler import job
from streamsvd.storage.arrays import MemoryArray
from streamsvd.storage.ids import Positions


def in_store(matrix, path):
    ss.as_operator(matrix).to_zarr(path.with_suffix(".zarr"))
    return path.with_suffix(".zarr")


def in_npy(M, path):
    np.save(path.with_suffix(".npy"), M)
    return path.with_suffix(".npy")


def in_zarr(M, path, **options):
    return zarr.create_array(path, data=M, chunks=(37, 29), **options)


SOURCES = {
    "array": lambda M, path: M,
    "fortran": lambda M, path: np.asfortranarray(M),
    "integers": lambda M, path: M.astype(np.int8),
    "npy": in_npy,
    "plain zarr": lambda M, path: in_zarr(M, path, compressors=None, fill_value=7),
    "compressed zarr": lambda M, path: in_zarr(M, path, fill_value=7),
    "dense store": in_store,
    "dask": lambda M, path: da.from_array(M, chunks=(61, 47)),
    "table": lambda M, path: pd.DataFrame(M),
    "csr": lambda M, path: sp.csr_array(M),
    "csc": lambda M, path: sp.csc_array(M),
    "sparse store": lambda M, path: in_store(sp.csr_array(M), path),
    "linear operator": lambda M, path: aslinearoperator(M),
}


class Pair(NamedTuple):
    A: ss.Operator
    M: np.ndarray


class Builder:
    """Makes an operator and an array by the same random steps."""

    def __init__(self, seed, folder):
        self.rng, self.folder, self.steps = np.random.default_rng(seed), folder, []

    def source(self, shape, kind=None):
        kind = kind or self.rng.choice(list(SOURCES)[:-1])
        M = self.rng.integers(-3, 4, shape) * (self.rng.random(shape) < 0.2).astype(float)
        self.steps.append(kind)
        made = SOURCES[kind](M, self.folder / f"matrix{len(self.steps)}")
        return Pair(ss.as_operator(made).without_ids(), M)

    def choice(self, length):
        rng = self.rng
        mask = np.append(rng.random(length - 1) < rng.choice([0.2, 0.9]), True)
        some = rng.permutation(length)[: length * 3 // 4 + 1]
        slices = slice(None), slice(None, None, 2), slice(length // 3, None), slice(None, None, -1)
        return [mask, some, np.sort(some), *slices][rng.integers(7)]

    def step(self, A, M):
        rng, (n, m) = self.rng, M.shape
        names = ["T", "scale", "select", "select", "diagonal", "map", "sum", "stack", "stack"]
        name = rng.choice([*names, "product", rng.choice(["center", "low rank"])])
        self.steps.append(name)
        left, right = rng.normal(size=(n, 1)), rng.normal(size=m)
        if name == "scale":
            return [(left * A, left * M), (A * right, M * right), (-A / 4, -M / 4)][rng.integers(3)]
        if name == "select":
            rows, columns = self.choice(n), self.choice(m)
            return A.select(rows, columns), M[rows][:, columns]
        if name == "diagonal" and n == m:
            return A.add_diagonal(right), M + np.diag(right)
        if name == "map" and A.traits.has_entries:
            return A.map(np.tanh), np.tanh(M)
        if name == "center":
            return A.center(), M - M.mean(axis=0)
        if name == "low rank":
            return A.add_low_rank(left, right), M + left * right
        if name == "sum":
            B, N = self.source((n, m))
            return A - B, M - N
        if name == "product":
            B, N = self.source((m, rng.integers(1, 60)))
            return A @ B, M @ N
        if name == "stack" and rng.integers(2):
            B, N = self.source((rng.integers(1, 200), m))
            return ss.vstack([B, A, B]), np.vstack([N, M, N])
        if name == "stack":
            B, N = self.source((n, rng.integers(1, 200)))
            return ss.hstack([A, B]), np.hstack([M, N])
        return A.T, M.T

    def chain(self, kind, n_steps):
        shape = [(300, 40), (30, 280), (150, 150)][self.rng.integers(3)]
        pair = self.source(shape, kind)
        for _ in range(n_steps):
            pair = Pair(*self.step(*pair))
        return pair


def assert_products_agree(A, M, rng):
    X, Y = rng.normal(size=(M.shape[1], 3)), rng.normal(size=len(M))
    assert_allclose(A @ X, M @ X, atol=1e-8)
    assert_allclose(Y @ A, Y @ M, atol=1e-8)
    assert_allclose(A.gram_operator() @ X, M.T @ (M @ X), atol=1e-6)
    assert_allclose(A.mean(axis=0), M.mean(axis=0), atol=1e-9)
    assert_allclose(np.asarray(A), M, atol=1e-9)


def assert_fold_agrees(A, M):
    """The visitor rebuilds each row, and checks that indices, corner and data say one thing."""

    def visit(entries, block):
        rows, columns = block.corner[0] + entries.rows, block.corner[1] + entries.columns
        assert (block.row_data["number"][entries.rows] == rows).all()
        assert (block.column_data["number"][entries.columns, 0] == columns).all()
        block.sums[entries.rows, columns] = entries.values
        return [rows * M.shape[1] + columns]

    def finish(sums, data, out):
        out[...] = sums + data["number"][:, None]

    wide = np.arange(M.shape[1])[:, None] * np.ones(8)  # so that columns come in several windows
    data = {"number": Positions(len(M))}, {"number": MemoryArray(np.asfortranarray(wide))}
    whole = Output(M.shape[1], float)
    (out,), seen = A.fold(Fold("test", visit, whole, *data, finish, [whole]))
    assert_allclose(load(out) - np.arange(len(M))[:, None], M, atol=1e-9)
    cells = np.concatenate(seen or [[]])
    assert len(np.unique(cells)) == len(cells) == A.nnz


def assert_sweep_agrees(A, M):
    def add_numbers(block, numbers, out):
        out[...] = block + numbers[:, None]
        return block.sum(axis=0)

    (out,), total = A.sweep_rows(
        "test", add_numbers, [Positions(len(M))], [Output(M.shape[1], float)]
    )
    assert_allclose(load(out) - np.arange(len(M))[:, None], M, atol=1e-9)
    assert_allclose(total, M.sum(axis=0), atol=1e-8)


def assert_all_agree(A, M, rng):
    # In one job a small selection is copied on its second read; in separate calls it never is.
    with job("test") if rng.integers(2) else nullcontext():
        assert_products_agree(A, M, rng)
        if A.traits.has_entries:
            assert_fold_agrees(A, M)
            assert_sweep_agrees(A, M)
            assert_allclose(A.var(axis=1), M.var(axis=1), atol=1e-8)
            assert_allclose(A.to_scipy().toarray(), M, atol=1e-9)


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("seed", range(8))
def test_chains_agree_with_numpy(kind, seed, cramped, tmp_path):
    builder = Builder([seed, list(SOURCES).index(kind)], tmp_path)
    with cramped(400_000 if seed % 4 == 0 else 10**8):
        A, M = builder.chain(kind, 1 + seed // 2)
        print(builder.steps)
        assert_all_agree(A, M, builder.rng)


@pytest.mark.parametrize("kind", ["npy", "csc", "sparse store"])
def test_chains_agree_on_workers(kind, client, cramped, tmp_path):
    builder = Builder(len(kind), tmp_path)
    with client.as_current(), cramped(10**7):
        assert_all_agree(*builder.chain(kind, 3), builder.rng)


@pytest.mark.parametrize("kind", ["array", "csr", "sparse store"])
def test_chains_agree_when_scratch_cannot_be_mapped(kind, cramped, tmp_path):
    """As on several machines, where spilled panels are chunks."""
    builder = Builder(len(kind), tmp_path)
    with ss.config(scratch="memory://chains"), cramped(400_000):
        assert_all_agree(*builder.chain(kind, 3), builder.rng)


@pytest.mark.parametrize("seed", range(12))
def test_chains_are_stored_and_handed_to_dask(seed, cramped, tmp_path):
    builder = Builder(seed, tmp_path)
    with cramped(10**8):
        A, M = builder.chain(None, 3)
        A.to_zarr(tmp_path / "copy.zarr")
        assert_allclose(ss.open(tmp_path / "copy.zarr").to_numpy(), M, atol=1e-9)
        if A.traits.has_entries:
            computed = A.to_dask().compute()
            assert_allclose(computed if A.traits.dense else computed.todense(), M, atol=1e-9)

import h5py
import numpy as np
import pytest
import scipy.sparse as sp

import streamsvd as ss
from streamsvd.operators.compressed import Compressed
from streamsvd.operators.stored import SparseMatrix
from streamsvd.runtime.scheduler import job
from streamsvd.storage.arrays import MemoryArray
from streamsvd.storage.mapped import MappedArray


def uneven(seed):
    """Rows in any order of columns, with an empty stretch and a crowded one."""
    rng = np.random.default_rng(seed)
    shape = rng.integers(300, 900, 2)
    rates = np.repeat([0.02, 0, 0.1, 0.01], [100, 140, 30, shape[0]])[: shape[0], None]
    M = sp.csr_array(rng.integers(1, 9, shape) * (rng.random(shape) < rates))
    for row in range(0, shape[0], 2):
        span = slice(*M.indptr[row : row + 2])
        M.indices[span], M.data[span] = M.indices[span][::-1].copy(), M.data[span][::-1].copy()
    return M


def arrays(M, index=np.int32):
    panels = map(MemoryArray, (M.indptr.astype(index), M.indices.astype(index), M.data))
    return Compressed(M.shape, int(M.format == "csc"), *panels, "M")


def assert_reads_as(A, dense):
    for side, expected in (A, dense), (A.T, dense.T):
        X = np.random.default_rng(0).normal(size=(expected.shape[1], 3))
        np.testing.assert_allclose(np.asarray(side @ X), expected @ X, atol=1e-3)
        np.testing.assert_allclose(np.asarray(side.var(axis=1)), expected.var(axis=1), rtol=1e-5)
    assert A.nnz == np.count_nonzero(dense)


@pytest.mark.parametrize(("seed", "index"), list(enumerate([np.int32, np.int64, ">i4", np.uint32])))
def test_lines_become_tiles_without_a_sort(seed, index, cramped):
    M = uneven(seed).T if seed % 2 else uneven(seed)
    given = arrays(M, index)
    with cramped(800_000), job("test"):
        A = ss.Operator(given.cut_into_tiles())
        assert_reads_as(A, M.toarray())
    np.testing.assert_array_equal(given.indices.array, M.indices)
    np.testing.assert_array_equal(A.to_scipy().toarray(), M.toarray())


def test_repeats_and_small_tiles_are_left_to_the_sort(cramped):
    M = uneven(0)
    with job("test"):
        assert arrays(M).cut_into_tiles() is None
    M.indices[-1] = M.indices[-2]
    with cramped(800_000), job("test"):
        assert arrays(M).cut_into_tiles() is None
        assert_reads_as(SparseMatrix(arrays(M).sorted()), M.toarray())


@pytest.mark.parametrize(
    ("part", "value", "message"), [("data", np.nan, "NaN"), ("indices", 5000, "has an entry")]
)
def test_a_bad_entry_is_named_by_its_place_in_the_whole(part, value, message, cramped):
    M = uneven(1).astype(float)
    getattr(M, part)[M.indptr[250]] = value
    with cramped(800_000), job("test"), pytest.raises(ss.InputError, match=f"{message}.*row 250,"):
        arrays(M).cut_into_tiles()


def test_workers_cut_the_tiles_of_a_file(client, cramped, tmp_path):
    M = uneven(2)
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.attrs.update({"encoding-type": "csr_matrix", "shape": M.shape})
        file["indptr"], file["indices"], file["data"] = M.indptr, M.indices, M.data
    with client.as_current(), cramped(250_000):
        A = ss.open(tmp_path / "m.h5")
        assert isinstance(A.source.tiles.entries, MappedArray)
        assert_reads_as(A, M.toarray())

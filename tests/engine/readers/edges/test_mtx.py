import gzip

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from numpy.testing import assert_array_equal

import streamsvd as ss
from streamsvd.errors import InputError
from streamsvd.ingest.pipeline import ingest_blocks
from streamsvd.operators.stored import SparseMatrix


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@pytest.mark.parametrize("form", ["array", "real", "integer", "pattern"])
def test_matches_scipy(tmp_path, cramped, form, symmetry):
    rng = np.random.default_rng(0)
    shape = (90, 70) if form == "array" else (300, 200)
    M = 100 * rng.normal(size=shape) * (rng.random(shape) < (1 if form == "array" else 0.03))
    M = M.astype(int) if form == "integer" else M
    if symmetry != "general":
        M = M[: shape[1]]
        M = M + M.T if symmetry == "symmetric" else M - M.T
    path, field = tmp_path / "m.mtx", "real" if form == "array" else form
    scipy.io.mmwrite(
        path, M if form == "array" else sp.coo_array(M), field=field, symmetry=symmetry
    )
    with cramped():
        A = ss.read_mtx(path)
    expected = sp.coo_array(scipy.io.mmread(path)).toarray()
    assert_array_equal(A.to_scipy().toarray(), expected)
    assert_array_equal(A.T.to_scipy().toarray(), expected.T)


def test_public_matrices(data_dir):
    refused = {"skew_fp64.mtx": "line 4.*finite", "young1c.mtx": "Complex"}
    paths = sorted(data_dir.glob("*/*.mtx*"))
    assert len(paths) == 14
    for path in paths:
        if path.name in refused:
            with pytest.raises(InputError, match=refused[path.name]):
                ss.read_mtx(path)
            continue
        expected = [[1.3, 3.4], [3.4, 7.7]] if path.stem == "fullrsa" else scipy.io.mmread(path)
        A = ss.read_mtx(path)
        assert_array_equal(A.to_scipy().toarray(), sp.coo_array(expected).toarray())
        assert not sp.issparse(expected) or A.nnz == expected.nnz


def test_repeats_add_and_a_matrix_may_have_no_entries(tmp_path):
    banner, path = b"%%MatrixMarket matrix coordinate real general\r\n", tmp_path / "m.mtx.gz"
    path.write_bytes(gzip.compress(banner + b"1 2 2\r\n1 02 1.5\r\n1 2 1"))
    assert ss.read_mtx(path, dtype="float32").to_scipy().toarray().tolist() == [[0, 2.5]]
    path.write_bytes(gzip.compress(banner + b"2 3 0\n"))
    assert (ss.read_mtx(path) @ np.ones(3)).tolist() == [0, 0]


@pytest.mark.parametrize("symmetry", ["general", "symmetric"])
def test_repeats_in_a_pattern_add(symmetry, tmp_path, cramped, client):
    path, store = tmp_path / "m.mtx", tmp_path / "m.zarr"
    banner = f"%%MatrixMarket matrix coordinate pattern {symmetry}\n"
    path.write_text(banner + "3 3 2\n2 1\n3 3\n")
    assert not ss.read_mtx(path).weighted
    path.write_text(banner + "3 3 5\n2 1\n3 3\n2 1\n3 2\n3 3\n")
    expected = scipy.io.mmread(path).toarray()
    with cramped(), ss.config(checkpoint=tmp_path / "progress"):
        for _ in "built", "reused":
            assert_array_equal(ss.read_mtx(path, store=store).to_numpy(), expected)
    with client.as_current():
        assert_array_equal(ss.read_mtx(path).to_numpy(), expected)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("coordinate real general\n2 2 2\n1 1 1\n", "line 2 declares 2 entries, but 1 follow"),
        ("coordinate real general\n2 2 1\n1 1 1\n2 2 1\n", "declares 1 entries, but 2 follow"),
        (f"coordinate real general\n2 2 {10**17}\n1 1 1\n", "truncated"),
        ("coordinate real general\n2 2 1\n0 1 1\n", "line 3.*row.*from 1 to 2"),
        ("coordinate real general\n2 2 1\n1 1.5 1\n", "line 3.*column"),
        ("coordinate real general\n2 2 1\n1 1\n", "line 3.*2 fields"),
        ("coordinate real general\n2 2\n", "rows, columns and entries"),
        ("coordinate real general\n", "ends before"),
        (f"coordinate real general\n2 {2**31} 0\n", "2,147,483,647"),
        ("array real symmetric\n2 3\n", "square"),
        ("array pattern general\n1 1\n", "line 1"),
    ],
)
def test_bad_files(tmp_path, rest, message):
    (tmp_path / "m.mtx").write_text(f"%%MatrixMarket matrix {rest}")
    with pytest.raises(InputError, match=message):
        ss.read_mtx(tmp_path / "m.mtx")


def test_blocks_of_positions(cramped):
    rng = np.random.default_rng(0)
    rows, columns = rng.integers(0, 200, (2, 6000), np.int32)
    values = rng.integers(-5, 5, 6000)
    loaders = [lambda i=i: [(rows[i::3], columns[i::3], values[i::3])] for i in range(3)]
    with cramped():
        A = SparseMatrix(ingest_blocks((200, 250), loaders, n_entries=100, dtype="float32"))
    expected = sp.coo_array((values, (rows, columns)), (200, 250))
    assert_array_equal(A.to_scipy().toarray(), expected.toarray())
    with pytest.raises(InputError, match="outside the shape"):
        ingest_blocks((100, 250), loaders, n_entries=6000, dtype="float32")

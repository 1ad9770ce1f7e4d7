"""Every source of a matrix gives that matrix, or an error that says what is wrong."""

from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse as sp
import sparse
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import mmread
from scipy.sparse.linalg import aslinearoperator, svds

import streamsvd as ss
from streamsvd.panels.arrays import load


def example(shape, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=shape) * (rng.random(shape) < 0.3)


def npy(M, folder):
    np.save(folder / "m.npy", M)
    return folder / "m.npy"


def in_zarr(M, folder, chunks, **options):
    zarr.create_array(folder / "m.zarr", data=M, chunks=chunks, **options)
    return folder / "m.zarr"


def in_hdf5(M, folder, **options):
    with h5py.File(folder / "m.h5", "w") as file:
        file.create_dataset("values", data=M, **options)
    return folder / "m.h5"


def anndata(matrix, path, indptr=None):
    is_zarr = path.suffix == ".zarr"
    root = zarr.open_group(path, mode="w") if is_zarr else h5py.File(path, "w")
    X = root.create_group("X")
    X.attrs.update({"encoding-type": f"{matrix.format}_matrix", "shape": list(matrix.shape)})
    X["indptr"] = matrix.indptr if indptr is None else indptr
    X["indices"], X["data"] = matrix.indices, matrix.data
    for axis, length in zip(("obs", "var"), matrix.shape, strict=True):
        frame, names = root.create_group(axis), [f"{axis}{at}" for at in range(length)]
        frame.attrs["_index"] = "name"
        frame["name"] = np.array(names, np.dtypes.StringDType() if is_zarr else object)
    if not is_zarr:
        root.close()
    return path


def repeated_entries(M, _):
    rows = sp.csr_array(M / 2)
    doubled = sp.hstack([rows, rows], format="csr")
    return sp.csr_array((doubled.data, doubled.indices % M.shape[1], doubled.indptr), M.shape)


def memmap_view(M, folder):
    return np.load(npy(np.pad(M, ((2, 0), (200, 3))), folder), mmap_mode="r")[2:, 200:-3]


def saved(A, folder):
    ss.as_operator(A).to_zarr(folder / "saved.zarr")
    return folder / "saved.zarr"


def npz(M, folder):
    sp.save_npz(folder / "m.npz", sp.csc_array(M))
    return folder / "m.npz"


SOURCES = {
    "array": lambda M, _: M,
    "list": lambda M, _: M.tolist(),
    "strided": lambda M, _: np.repeat(M[::-1], 2, axis=1)[::-1, ::2],
    "npy": npy,
    "npy-fortran-big-endian": lambda M, at: npy(np.asfortranarray(M, ">f8"), at),
    "memmap": lambda M, at: np.load(npy(M.T, at), mmap_mode="r").T,
    "memmap-view": memmap_view,
    "zarr3": lambda M, at: in_zarr(M, at, (70, 90)),
    "zarr3-plain": lambda M, at: in_zarr(M, at, (70, 33), compressors=None),
    "zarr3-shards": lambda M, at: in_zarr(M, at, (50, 50), shards=(100, 100)),
    "zarr2-object": lambda M, at: zarr.open(in_zarr(M, at, (999, 24), zarr_format=2), mode="r"),
    "zarr2-plain-fortran": lambda M, at: in_zarr(
        M, at, (999, 7), zarr_format=2, compressors=None, order="F"
    ),
    "hdf5": in_hdf5,
    "hdf5-gzip": lambda M, at: in_hdf5(M, at, chunks=(32, 32), compression="gzip"),
    "dask": lambda M, _: da.from_array(M, chunks=(77, 50)) * 1,
    "dask-unknown-chunks": lambda M, _: da.from_array(M, 99)[da.ones(len(M), chunks=99) > 0],
    "dask-zarr": lambda M, at: da.from_zarr(str(in_zarr(M, at, (64, 64)))),
    "dask-scipy": lambda M, _: da.from_array(M, 150).map_blocks(sp.csr_matrix),
    "dask-undeclared": lambda M, _: da.from_array(M, 150).map_blocks(sp.csr_array, meta=M[:0]),
    "frame": lambda M, _: pd.DataFrame(M),
    "csr": lambda M, _: sp.csr_array(M),
    "csc": lambda M, _: sp.csc_matrix(M),
    "coo": lambda M, _: sp.coo_array(M),
    "lil": lambda M, _: sp.lil_array(M),
    "repeats": repeated_entries,
    "npz": npz,
    "gcxs": lambda M, _: sparse.GCXS.from_scipy_sparse(sp.csr_matrix(M)),
    "pydata-coo": lambda M, _: sparse.COO.from_scipy_sparse(sp.coo_matrix(M)),
    "h5ad": lambda M, at: anndata(sp.csr_array(M), at / "m.h5ad"),
    "anndata-zarr": lambda M, at: anndata(sp.csc_array(M), at / "m.zarr"),
    "dense-store": saved,
    "sparse-store": lambda M, at: saved(sp.csr_array(M), at),
}


def assert_is_matrix(A, M):
    X, Y = example((M.shape[1], 3), 1), example((len(M), 2), 2)
    assert A.shape == M.shape
    assert_allclose(A @ X, M @ X, atol=1e-10)
    assert_allclose(A.T @ Y, M.T @ Y, atol=1e-10)
    assert_allclose(A.gram_operator() @ X, M.T @ (M @ X), atol=1e-9)
    assert_allclose(load(A.row_sums(2)), (M**2).sum(axis=1))


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize(("shape", "workspace"), [((300, 40), 10**8), ((45, 420), 100_000)])
def test_sources_agree_with_numpy(name, shape, workspace, tmp_path, cramped):
    M = example(shape)
    with cramped(workspace):
        assert_is_matrix(ss.as_operator(SOURCES[name](M, tmp_path)), M)


@pytest.mark.parametrize("seed", range(8))
def test_any_chunking_gives_the_matrix(seed, tmp_path, cramped):
    rng = np.random.default_rng(seed)
    M = example(rng.permutation([rng.integers(1, 60), rng.integers(100, 500)]), seed)
    chunks = tuple(int(rng.integers(size // 6 + 1, size + 9)) for size in M.shape)
    plain = {"compressors": None, "zarr_format": 2, "order": "CF"[seed % 2]} if seed % 3 else {}
    rows = rng.permutation(len(M))[: len(M) // 2 + 1]
    with cramped(150_000):
        A = ss.open(in_zarr(M + 1, tmp_path, chunks, **plain))
        assert_is_matrix(A, M + 1)
        assert_is_matrix(A.select(rows).T, M[rows].T + 1)
        assert_array_equal(A.to_numpy(), M + 1)


def test_sources_reach_workers(client, tmp_path):
    M = example((900, 60))
    with client.as_current():
        for name in ("array", "npy", "zarr3", "hdf5-gzip", "frame", "dask-scipy"):
            (folder := tmp_path / name).mkdir()
            assert_is_matrix(ss.as_operator(SOURCES[name](M, folder)), M)
        persisted = client.persist(da.from_array(M.T, 200) + 0)
        assert_is_matrix(ss.as_operator(persisted).map(np.abs), np.abs(M.T))


def test_object_storage(s3):
    (url, options), M = s3, example((40, 300))
    for name, codecs in ("plain", None), ("packed", "auto"):
        place = f"{url}/{name}.zarr"
        zarr.create_array(
            place, data=M, chunks=(25, 200), compressors=codecs, storage_options=options
        )
        assert_allclose(ss.open(place, options) @ np.ones(300), M.sum(axis=1))


def test_linear_operators_go_both_ways():
    M = example((60, 25))
    exact = np.linalg.svd(M, compute_uv=False)[:3]
    assert_allclose(ss.svd(aslinearoperator(M), 3, rng=0).s, exact)
    out = ss.as_operator(sp.csr_array(M)).to_linear_operator()
    assert_allclose(svds(out, 3, rng=0)[1][::-1], exact)


@pytest.mark.parametrize("make", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("shape", [(300, 40), (40, 300)])
def test_conversions_out(make, shape, cramped):
    M = example(shape)
    with cramped(10**6):
        for A, expected in (
            (ss.as_operator(make(M)), M),
            (ss.as_operator(make(M)).T.scale(2), 2 * M.T),
        ):
            assert_array_equal(A.to_numpy(), expected)
            assert_array_equal(A.to_scipy().toarray(), expected)
            computed = A.to_dask()[3:].compute()
            assert isinstance(computed, np.ndarray if make is np.asarray else sparse.COO)
            assert_array_equal(sparse.asnumpy(computed), expected[3:])
        assert_allclose(A.center().to_numpy(), expected - expected.mean(axis=0), atol=1e-12)


def test_ids_are_read_and_saved(tmp_path):
    M = example((30, 8))
    A = ss.open(anndata(sp.csr_array(M), tmp_path / "cells.h5ad"))
    frame = pd.DataFrame(M, A.row_ids, A.col_ids)
    for number, source in enumerate([A, ss.as_operator(frame)]):
        source.select(rows=[4, 2]).T.to_zarr(first := tmp_path / f"{number}.zarr")
        ss.open(first).to_zarr(copy := tmp_path / f"copy{number}.zarr")
        again = ss.open(copy)
        assert list(again.col_ids) == ["obs4", "obs2"] and again.row_ids[7] == "var7"
        assert_array_equal(again.to_numpy(), M[[4, 2]].T)
        with pytest.raises(ss.InputError, match="overwrite"):
            source.to_zarr(first)


def test_a_sorted_file_is_saved_with_its_ids_without_a_second_sort(tmp_path, cramped, monkeypatch):
    M = example((400, 300))
    with cramped():
        monkeypatch.setattr("streamsvd.operators.compressed.maps_scratch", lambda: False)
        A = ss.open(anndata(sp.csr_array(M), tmp_path / "cells.h5ad"))
        monkeypatch.delattr("streamsvd.operators.conversion.sort_entries")
        A.to_zarr(first := tmp_path / "cells.zarr")
        ss.open(first).with_ids(np.arange(400) + 7).to_zarr(second := tmp_path / "numbered.zarr")
    for path, row in (first, "obs5"), (second, 12):
        again = ss.open(path)
        again.store.verify()
        assert (again.row_ids[5], again.col_ids[299]) == (row, "var299")
        assert_is_matrix(again, M)


def test_ids_of_one_side_are_not_given_to_the_other(tmp_path):
    A = ss.open(saved(ss.as_operator(sp.eye_array(4)).select(rows=[3, 2, 1, 0]), tmp_path))
    assert A.row_ids.tolist() == [3, 2, 1, 0] and A.col_ids.tolist() == [0, 1, 2, 3]


def test_a_web_server_that_ignores_ranges(tmp_path):
    M = example((40, 10))
    in_zarr(M, tmp_path, (15, 10), compressors=None)
    npy(M, tmp_path)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert_is_matrix(ss.open(f"{url}/m.zarr"), M)
            (tmp_path / "rows.dat").write_text("a,b\n1,2\n")
            assert ss.read_table(f"{url}/rows.dat?raw=1").shape == (1, 2)
            with pytest.raises(ss.InputError, match="Download it first"):
                ss.open(f"{url}/m.npy").to_numpy()
        finally:
            server.shutdown()


def test_public_matrices_through_lazy_operators(data_dir):
    (path,) = (data_dir / "10x-v3").rglob("*.mtx.gz")
    counts = mmread(path).toarray().T
    logged = np.log1p(counts * 1e4 / counts.sum(axis=1, keepdims=True))
    cells = ss.as_operator(path).T
    A = cells.scale(rows=1e4 / (cells @ np.ones(507))).map(np.log1p).center()
    exact = np.linalg.svd(logged - logged.mean(axis=0), compute_uv=False)[:5]
    assert_allclose(ss.svd(A, 5, rng=0).s, exact, rtol=1e-5)


def test_saved_results_open(tmp_path):
    result = ss.svd(example((30, 8)), 2, rng=0)
    result.to_zarr(tmp_path / "r.zarr")
    result.to_parquet(tmp_path / "r")
    for name in "r.zarr", "r":
        assert_array_equal(ss.open(tmp_path / name).U, result.U)
        with pytest.raises(ss.InputError, match="saved result"):
            ss.as_operator(tmp_path / name)


@pytest.mark.parametrize("codecs", [None, "auto"])
def test_lost_and_damaged_zarr_chunks(codecs, tmp_path):
    M = example((40, 10))
    path = in_zarr(M, tmp_path, (10, 10), compressors=codecs)
    A, chunk = ss.open(path), path / "c" / "1" / "0"
    chunk.write_bytes(chunk.read_bytes()[:-9])
    with pytest.raises(ss.StoreError, match="damaged"):
        A @ np.ones(10)
    chunk.unlink()
    with pytest.raises(ss.StoreError, match="gone"):
        A @ np.ones(10)
    with pytest.warns(UserWarning, match="lacks 1 of its 4 chunks, such as c/1/0"):
        A = ss.open(path)
    M[10:20] = 0
    assert_is_matrix(A, M)


def damaged(**parts):
    matrix = sp.csr_array(np.ones((3, 2)))
    for name, values in parts.items():
        setattr(matrix, name, np.array(values, getattr(matrix, name).dtype))
    return matrix


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones((2, 2), complex), "complex"),
        (sp.csr_array(np.ones((2, 2), complex)), "complex"),
        (np.ones(3), "two dimensions"),
        (dd.from_pandas(pd.Series([1.0, 2.0])), "two dimensions"),
        (pa.chunked_array([[1.0, 2.0]]), "two dimensions"),
        (np.ones((0, 3)), "neither empty"),
        ([["a", "b"]], "not numbers"),
        ([[1, 2], [3]], "not a matrix"),
        ({1: 2}, "not a matrix"),
        (damaged(indptr=[0, 4, 2, 6]), r"indptr\[2\] is 2"),
        (damaged(indptr=[0, 2, -(2**31), 6]), "overflowed"),
        (damaged(indices=[0, 1, 0, 2, 0, 1]), "row 1, column 2"),
        (damaged(data=[1, 1, 1, 1, np.nan, 1]), "NaN or infinity at row 2, column 0"),
        (np.array([[1, 2, np.inf], [1, 2, 3]]), "infinity at row 0, column 2"),
        (np.array([[1, 2], [1, 2], [np.nan, 3]]), "NaN at row 2, column 0"),
        (np.ma.masked_equal([[1, 2], [3, 4]], 2), "NaN at row 0, column 1"),
        (sparse.COO(np.zeros((2, 0), int), [], shape=(2, 2), fill_value=1.0), "fill_value"),
    ],
)
def test_bad_matrices_are_refused(x, message):
    with pytest.raises(ss.InputError, match=message):
        ss.svd(x, 1)


def test_bad_files_are_refused(tmp_path):
    path = npy(np.ones((9, 9)), tmp_path)
    path.write_bytes(path.read_bytes()[:-8])
    (tmp_path / "edges.csv").write_text("1,2\n")
    cells = anndata(damaged(), tmp_path / "m.h5ad", indptr=[0, 4, 2, 6])
    for file, message in (
        (path, "cut short"),
        (tmp_path / "edges.csv", "read_edgelist"),
        (cells, "indptr"),
    ):
        with pytest.raises(ss.InputError, match=message):
            ss.open(file)
    with pytest.raises(ss.InputError, match="it holds: X, obs, var"):
        ss.open(cells, key="counts")
    with pytest.raises(FileNotFoundError):
        ss.open(tmp_path / "typo.zarr")


def test_input_is_left_as_it_was_and_stored_zeros_stay():
    matrix = sp.csr_array(([100, 0, 100], [1, 0, 1], [0, 3]), (1, 2), dtype=np.int8)
    out = ss.as_operator(matrix).to_scipy()
    assert out.data.tolist() == [0, 200] and matrix.indices.tolist() == [1, 0, 1]

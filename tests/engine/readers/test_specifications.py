"""Files that use the rarer parts of their formats."""

import warnings
from pathlib import Path
from types import SimpleNamespace

import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import streamsvd as ss
from streamsvd.inference import MatrixCompletion
from streamsvd.runtime.location import Location
from streamsvd.storage.group import Store

M = np.arange(1.0, 61.0).reshape(12, 5)


@pytest.mark.parametrize("codecs", [None, "auto"])
def test_zarr_2_without_a_fill_value(codecs, tmp_path):
    options = {"chunks": (4, 5), "zarr_format": 2, "fill_value": None, "compressors": codecs}
    stored = zarr.create_array(tmp_path / "m.zarr", data=M, **options)
    (tmp_path / "m.zarr" / "1.0").unlink()
    with pytest.warns(UserWarning, match="lacks 1 of its 3"):
        assert_array_equal(ss.open(tmp_path / "m.zarr").to_numpy(), stored[:])


@pytest.mark.posix
@pytest.mark.parametrize("codecs", [None, "auto"])
def test_chunks_that_a_listing_misses_are_read(codecs, tmp_path):
    options = {"data": M, "chunks": (4, 5), "compressors": codecs}
    zarr.create_array(tmp_path / "m.zarr", **options)
    (tmp_path / "m.zarr" / "c").rename(tmp_path / "elsewhere")
    (tmp_path / "m.zarr" / "c").symlink_to(tmp_path / "elsewhere")
    zarr.create_array(tmp_path / "c", **options)
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("error")
        patch.chdir(tmp_path)
        for source in tmp_path / "m.zarr", zarr.open("c", mode="r"):
            assert_array_equal(ss.as_operator(source).to_numpy(), M)


@pytest.mark.parametrize("shards", [None, (4, 5)])
def test_a_remote_chunk_that_vanishes_is_an_error(s3, shards):
    url, options = s3
    stored = zarr.create_array(
        f"{url}/m.zarr", data=M, chunks=(2, 5), shards=shards, storage_options=options
    )
    opened = ss.open(f"{url}/m.zarr", options), ss.as_operator(stored)
    fsspec.filesystem("s3", **options).rm(f"{url}/m.zarr/c/1/0")
    for A in opened:
        with pytest.raises(ss.StoreError, match=r"c/1/0 was there.*gone"):
            A.to_numpy()


def test_hdf5_links_lead_to_their_own_files(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["group/m"] = M
    with h5py.File(tmp_path / "links.h5", "w") as file:
        file["other"] = np.zeros((100, 100))
        file["m"] = h5py.ExternalLink("data.h5", "group/m")
        file["group"] = h5py.ExternalLink("data.h5", "group")
        layout = h5py.VirtualLayout(M.shape, M.dtype)
        layout[:] = h5py.VirtualSource("data.h5", "group/m", M.shape)
        file.create_virtual_dataset("virtual", layout)
    remote = fsspec.filesystem("memory")
    remote.pipe(url := f"memory://{tmp_path.name}/links.h5", (tmp_path / "links.h5").read_bytes())
    keys = "m", "group/m", "virtual"
    for key in keys:
        assert_array_equal(ss.open(tmp_path / "links.h5", key=key).to_numpy(), M)
    (tmp_path / "data.h5").unlink()
    for key in keys:
        for place in tmp_path / "links.h5", url:
            with pytest.raises(ss.InputError, match=r"data\.h5, which cannot be reached"):
                ss.open(place, key=key)


def test_a_backed_anndata_has_the_names_that_it_has_now(tmp_path):
    with h5py.File(tmp_path / "m.h5ad", "w") as file:
        file["X"], file["var/_index"] = M, np.array(list("abcde"), "S")
    names = {"obs_names": pd.RangeIndex(12).astype(str), "var_names": pd.Index(list("vwxyz"))}
    backed = SimpleNamespace(isbacked=True, is_view=False, filename=tmp_path / "m.h5ad", **names)
    assert list(ss.as_operator(backed).col_ids) == list("vwxyz")


def test_xarray_opens_our_stores(tmp_path):
    A = ss.as_operator(M).with_ids(np.arange(12) * 3, list("abcde"))
    result = ss.svd(A, 2, rng=0)
    A.to_zarr(tmp_path / "dense")
    result.to_zarr(tmp_path / "svd")
    ss.eigh(M @ M.T, 2, rng=0).to_zarr(tmp_path / "eigh")
    ss.as_operator(A.to_scipy()).to_zarr(tmp_path / "sparse")
    MatrixCompletion(1, random_state=0).fit(np.where(M % 7, M, np.nan)).save(tmp_path / "model")
    trees = {
        path.name: xr.open_datatree(path, engine="zarr", consolidated=False)
        for path in tmp_path.iterdir()
    }
    assert_array_equal(trees["dense"]["values"], M)
    assert trees["dense"]["row_ids"].dims == trees["dense"]["values"].dims[:1]
    rebuilt = xr.dot(trees["svd"]["U"] * trees["svd"]["s"], trees["svd"]["V"], dim="component")
    np.testing.assert_allclose(rebuilt, M)
    assert trees["sparse"]["matrix/values"].sum() == M.sum()


def test_stores_of_both_versions_verify():
    fixtures = Path(__file__).parents[2] / "fixtures"
    stores = [Store(Location.of(path)) for path in fixtures.rglob("*.zarr")]
    for store in stores:
        store.verify()
    assert {store.version for store in stores} == {1, 2}
    A = ss.open(fixtures / "dense-v2.zarr")
    assert_array_equal(A.to_numpy(), np.arange(6).reshape(3, 2))
    assert (list(A.row_ids), list(A.col_ids)) == ([10, 20, 30], ["a", "é"])

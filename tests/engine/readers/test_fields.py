"""Fields, packed arrays and 10x counts give the matrix that their own libraries read."""

import gzip
import re

import dask.array as da
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import xarray as xr
import zarr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import streamsvd as ss
from streamsvd.cli import main
from streamsvd.inference import PCA

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32767}


def field(shape=(40, 6, 9)):
    values = np.round(280 + 5 * np.random.default_rng(0).normal(size=shape), 2)
    values[:, 2] = np.nan
    days = pd.date_range("2001-01-01", periods=shape[0])
    return xr.DataArray(values, {"time": days}, ("time", "lat", "lon")[: len(shape)], "t")


def netcdf(x, folder, engine, **encoding):
    x.to_netcdf(folder / "f.nc", engine=engine, encoding={"t": encoding})
    return folder / "f.nc"


def in_zarr(x, folder, version, **encoding):
    encoding["chunks"] = (7, 4, 5)[: x.ndim]
    x.to_zarr(folder / "f.zarr", zarr_format=version, encoding={"t": encoding})
    return folder / "f.zarr"


def undecoded(x, folder, **options):
    return xr.open_dataarray(netcdf(x, folder, "scipy", **PACKED), mask_and_scale=False, **options)


FIELDS = {
    "memory": lambda x, _: x,
    "dataset": lambda x, _: x.to_dataset(),
    "dask": lambda x, _: x.chunk(time=9, lat=4),
    "classic": lambda x, at: netcdf(x, at, "scipy", **PACKED),
    "netcdf4": lambda x, at: netcdf(x, at, "h5netcdf", zlib=True, **PACKED),
    "lazy": lambda x, at: xr.open_dataarray(netcdf(x, at, "netcdf4", _FillValue=1e20)),
    "undecoded": undecoded,
    "undecoded-memory": lambda x, at: undecoded(x, at).load(),
    "undecoded-dask": lambda x, at: undecoded(x, at, chunks={"time": 9}),
    "zarr2": lambda x, at: in_zarr(x, at, 2, **PACKED),
    "zarr3": lambda x, at: in_zarr(x, at, 3, **PACKED),
    "zarr3-float-fill": lambda x, at: in_zarr(x, at, 3, _FillValue=-9999.0),
    "zarr3-plain": lambda x, at: in_zarr(x, at, 3, compressors=None),
}


@pytest.mark.parametrize("name", FIELDS)
@pytest.mark.parametrize("shape", [(40, 6, 9), (50, 30)])
def test_a_field_has_its_first_dimension_as_rows(name, shape, tmp_path, cramped):
    x = field(shape)
    with cramped():
        A = ss.as_operator(FIELDS[name](x, tmp_path))
        expected = x.values.reshape(len(x), -1)
        assert_allclose(A.to_numpy(), expected)
        assert_allclose(A[:, 11:29].T.to_numpy(), expected[:, 11:29].T)
    assert list(A.row_ids) == list(x.indexes["time"])
    assert_array_equal(A.col_ids, np.arange(expected.shape[1]))


def test_fields_reach_workers(client, tmp_path):
    x = field()
    with client.as_current():
        for name in "classic", "netcdf4", "zarr2", "dask":
            (folder := tmp_path / name).mkdir()
            A = ss.as_operator(FIELDS[name](x, folder))
            assert_allclose(A.sum(axis=1), np.nansum(x, axis=(1, 2)))


def test_packed_arrays_outside_xarray(tmp_path):
    x = field()
    expected = x.values.reshape(40, -1)
    path = in_zarr(x.assign_coords(lat=range(6)), tmp_path, 2, **PACKED)
    assert_allclose(ss.read_table(path).to_numpy(), expected)
    hdf5 = netcdf(x, tmp_path, "h5netcdf", **PACKED).rename(tmp_path / "f.h5")
    for A in ss.open(path / "t"), ss.as_operator(zarr.open(path)["t"]), ss.open(hdf5, key="t"):
        assert_allclose(A.to_numpy(), expected)
    stored = zarr.create_array(tmp_path / "m.zarr", data=np.eye(3), attributes={"add_offset": 5})
    assert_array_equal(ss.as_operator(stored).to_numpy(), np.eye(3) + 5)
    assert_array_equal(ss.as_operator(da.from_zarr(stored)).to_numpy(), np.eye(3))


def test_several_fields_are_a_question(tmp_path):
    x = field((8, 5)).assign_coords(lat=list("abcde"))
    both = xr.Dataset({"t": x, "u": -x})
    both.to_netcdf(tmp_path / "f.nc")
    both.to_zarr(tmp_path / "f.zarr")
    with pytest.raises(ss.InputError, match=r"dataset\['t'\]"):
        ss.as_operator(both)
    for path in tmp_path / "f.nc", tmp_path / "f.zarr":
        with pytest.raises(ss.InputError, match=r"u \(time x lat\)") as asked:
            ss.open(path)
        name = re.search(r"key='(\w+)'", str(asked.value))[1]
        A = ss.open(path, key=name)
        assert_array_equal(A.to_numpy(), both[name])
        assert list(A.col_ids) == list("abcde")
        assert "--key " in CliRunner().invoke(main, ["pca", str(path)]).output
        scores = ["pca", str(path), "--key", name, "-o", f"{path}.csv"]
        assert CliRunner().invoke(main, scores).exit_code == 0
        assert pd.read_csv(f"{path}.csv").id[0].startswith("2001-01-01")


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "i4", "i8"])
@pytest.mark.parametrize("notes", [{}, {"scale_factor": 0.5}, {"missing_value": 2}])
def test_cells_that_were_never_written_are_missing(dtype, notes, tmp_path):
    with netCDF4.Dataset(tmp_path / "f.nc", "w") as file:
        dimensions = [file.createDimension(name, 2) for name in "xy"]
        file.createVariable("t", dtype, dimensions)[0] = [1, 2]
        file["t"].setncatts(notes)
        expected = file["t"][:].astype(float).filled(np.nan)
    assert np.isnan(expected[1]).all()
    assert_array_equal(ss.open(tmp_path / "f.nc").to_numpy(), expected)


@pytest.mark.parametrize(
    ("form", "lost"), [("CLASSIC", 4), ("64BIT_OFFSET", 4), ("64BIT_DATA", 3000)]
)
@pytest.mark.parametrize("unlimited", [[], ["time"]])
def test_a_truncated_classic_file_is_refused(form, lost, unlimited, tmp_path):
    x, path = field(), tmp_path / "f.nc"
    with netCDF4.Dataset(path, "w", format=f"NETCDF3_{form}") as file:
        for name, size in x.sizes.items():
            file.createDimension(name, None if name in unlimited else size)
        file.createVariable("t", "f8", x.dims)[:] = x.values
    assert ss.open(path).shape == (40, 54)
    (tmp_path / "cut.nc").write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(ss.InputError, match="cut short"):
        ss.open(tmp_path / "cut.nc")


def test_a_field_in_a_group(tmp_path):
    x = field((8, 5))
    x.to_netcdf(tmp_path / "f.nc", group="ocean")
    with pytest.raises(ss.InputError, match="key='group/name'"):
        ss.open(tmp_path / "f.nc")
    assert_array_equal(ss.open(tmp_path / "f.nc", key="ocean/t").to_numpy(), x)


@pytest.mark.parametrize("version", [2, 3])
def test_columns_from_xarray_are_unpacked_and_their_coordinate_gives_ids(version, tmp_path):
    x = field((8, 5))
    columns = xr.Dataset({"t": x[:, 0], "u": x[:, 3].shift(time=1)})
    columns.to_zarr(tmp_path / "c.zarr", zarr_format=version, encoding=dict.fromkeys("tu", PACKED))
    columns.to_netcdf(tmp_path / "c.nc")
    with pytest.raises(ss.InputError, match="Dataset to `read_table`"):
        ss.open(tmp_path / "c.nc")
    for source in xr.load_dataset(tmp_path / "c.nc"), tmp_path / "c.zarr":
        table = ss.read_table(source)
        assert_allclose(table.to_numpy(), columns.to_dataframe())
        assert list(table.row_ids) == list(x.indexes["time"])
    for source in x.to_dataset(), in_zarr(x, tmp_path, version, **PACKED):
        assert_allclose(ss.read_table(source).to_numpy(), x)


def test_sea_temperatures(data_dir):
    path = data_dir / "sst/sst_ndjfm_anom.nc"
    with scipy.io.netcdf_file(path, mmap=False) as file:
        cells = file.variables["sst"][:].reshape(50, -1)
    A, sea = ss.open(path), cells[0] < 1e19
    assert_array_equal(A.to_numpy(), np.where(sea, cells, np.nan))
    exact = np.linalg.eigvalsh(np.cov(cells[:, sea].T))[::-1][:2]
    assert_allclose(PCA(2, random_state=0).fit(A[:, sea]).explained_variance_, exact, rtol=1e-6)


COUNTS = np.random.default_rng(0).poisson(0.7, (6, 4))
CELLS, GENES = [f"AC{at}-1" for at in range(6)], [f"ENSG0{at}" for at in range(4)]


def tenx_folder(folder, types, prefix=""):
    scipy.io.mmwrite(folder / f"{prefix}matrix.mtx", sp.coo_array(COUNTS.T))
    (folder / f"{prefix}barcodes.tsv.gz").write_bytes(gzip.compress("\n".join(CELLS).encode()))
    rows = [[gene, "NA", *types[at : at + 1]] for at, gene in enumerate(GENES)]
    name = "features.tsv" if types else "genes.tsv"
    (folder / f"{prefix}{name}").write_text("".join("\t".join(row) + "\n" for row in rows))
    return folder


def tenx_file(folder, types):
    matrix = sp.csc_array(COUNTS.T)
    with h5py.File(folder / "counts.h5", "w") as file:
        group = file.create_group("matrix" if types else "hg19")
        for name in "data", "indices", "indptr", "shape":
            group[name] = getattr(matrix, name)
        group["barcodes"] = np.array(CELLS, "S")
        group["features/id" if types else "genes"] = np.array(GENES, "S")
        if types:
            group["features/feature_type"] = np.array(types, "S")
    return folder / "counts.h5"


@pytest.mark.parametrize("write", [tenx_folder, tenx_file])
@pytest.mark.parametrize("types", [[], ["Gene Expression"] * 4])
def test_10x_counts_are_cells_by_genes(write, types, tmp_path):
    A = ss.open(write(tmp_path, types))
    assert_array_equal(A.to_numpy(), COUNTS)
    assert (list(A.row_ids), list(A.col_ids)) == (CELLS, GENES)


@pytest.mark.parametrize("write", [tenx_folder, tenx_file])
def test_10x_features_of_several_types_are_a_question(write, tmp_path):
    path = write(tmp_path, ["Gene Expression"] * 3 + ["Antibody Capture"])
    with pytest.raises(ss.InputError, match="several types") as asked:
        ss.open(path)
    keys = re.findall(r"key='(.*?)'", str(asked.value))
    for key, columns in zip(keys, (slice(3), slice(3, 4), slice(4)), strict=True):
        A = ss.open(path, key=key)
        assert_array_equal(A.to_numpy(), COUNTS[:, columns])
        assert list(A.col_ids) == GENES[columns]


def test_10x_samples_in_one_folder(tmp_path):
    assert ss.open(tenx_folder(tmp_path, [], "GSM1_")).shape == (6, 4)
    with pytest.raises(ss.InputError, match="key='GSM1'"):
        ss.open(tenx_folder(tmp_path, [], "GSM2_"))
    assert_array_equal(ss.open(tmp_path, key="GSM1").to_numpy(), COUNTS)
    (tmp_path / "GSM2_genes.tsv").write_text("a\nb\n")
    with pytest.raises(ss.InputError, match="list 2 features"):
        ss.open(tmp_path, key="GSM2")


def test_public_10x_counts(data_dir):
    A = ss.open(data_dir / "10x-v3/filtered_feature_bc_matrix.h5")
    counts = scipy.io.mmread(data_dir / "10x-v3/matrix.mtx.gz").toarray()
    assert_array_equal(A.to_numpy(), counts.T)
    assert (A.row_ids[0], A.col_ids[0]) == ("AAACCCAAGGAGAGTA-1", "ENSG00000279493")

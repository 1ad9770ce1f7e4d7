"""The manual's recipes, run as written, against dense arithmetic and against scanpy."""

import re
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import xarray as xr
from matplotlib import pyplot
from numpy.testing import assert_allclose
from sklearn import decomposition

import streamsvd as ss

PAGE = (Path(__file__).parents[3] / "docs" / "recipes.md").read_text()
MADE_UP_CELLS, CELLS, BACK, TEXT, MADE_UP_FIELD, FIELD = re.findall(
    r"^```py\w*\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL
)


def run(*blocks, **given):
    names = {}
    exec(MADE_UP_CELLS, names)
    names |= given
    for block in blocks:
        exec(block, names)
    pyplot.close("all")
    return names


def least_correlation(first, second):
    pairs = zip(np.transpose(first), np.transpose(second), strict=True)
    return min(abs(np.corrcoef(*pair)[0, 1]) for pair in pairs)


def test_cells_get_the_scores_of_the_dense_steps():
    found = run(CELLS)
    counts = found["counts"].to_numpy()
    logs = np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True))[:, found["variable"]]
    clipped = ((logs - logs.mean(axis=0)) / logs.std(axis=0)).clip(-10, 10)
    assert clipped.shape == (600, 2000) and (clipped == 10).any()
    expected = decomposition.PCA(30, svd_solver="full").fit_transform(clipped)
    assert_allclose(found["scores"], expected, atol=1e-4)
    assert found["scores"].index[7] == "AC-7"


def test_cells_get_scanpys_scores_back_in_anndata(tmp_path, monkeypatch):
    sc = pytest.importorskip("scanpy")
    monkeypatch.chdir(tmp_path)
    cells = sc.AnnData(sp.csr_matrix(run()["counts"].to_scipy(), dtype=float))
    cells.obs_names = [f"AC-{600 - at}" for at in range(600)]
    with pytest.importorskip("anndata").settings.override(allow_write_nullable_strings=True):
        cells.write_h5ad("cells.h5ad")
    ours = run(CELLS, BACK, counts=ss.open("cells.h5ad"))["cells"]
    sc.pp.normalize_total(cells, target_sum=1e4)
    sc.pp.log1p(cells)
    sc.pp.highly_variable_genes(cells, n_top_genes=2000, subset=True)
    sc.pp.scale(cells, max_value=10)
    sc.pp.pca(cells, 30)
    assert least_correlation(ours.obsm["X_pca"], cells.obsm["X_pca"]) > 0.999


def test_lsa_finds_the_topics():
    found = run(TEXT)
    assert "stocks" in found["nearest"]
    assert found["words"][:, 0].tolist() == ["cats", "stocks"]


@pytest.mark.parametrize("source", ["made up", "sea temperatures", "sea temperatures in Dask"])
def test_patterns_are_those_of_the_sea_alone(source, request):
    if source == "made up":
        field = run(MADE_UP_FIELD)["field"]
    else:
        path = request.getfixturevalue("data_dir") / "sst" / "sst_ndjfm_anom.nc"
        field = xr.open_dataset(path, chunks={} if "Dask" in source else None)["sst"]
    with pytest.warns(UserWarning, match="no observed entry"):
        found = run(FIELD, field=field)
    cells = found["weighted"].values.reshape(len(field), -1)
    sea = ~np.isnan(cells[0])
    expected = decomposition.PCA(3, svd_solver="full").fit(cells[:, sea])
    patterns = found["patterns"].values.reshape(3, -1)
    assert np.isnan(patterns[:, ~sea]).all()
    assert_allclose(patterns[:, sea], expected.components_, atol=1e-5)
    assert_allclose(found["series"], expected.transform(cells[:, sea]), atol=1e-4)

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.exceptions import NotFittedError

import streamsvd as ss
from streamsvd.inference import PCA, TruncatedSVD

FIXTURES = Path(__file__).parents[2] / "fixtures"


def table(n_rows=120, n_columns=8, missing=0.0):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 3)) @ rng.normal(size=(3, n_columns)) + 2
    X += 0.1 * rng.normal(size=X.shape)
    return np.where(rng.random(X.shape) < missing, np.nan, X)


def named(X):
    return pd.DataFrame(X, [f"r{at}" for at in range(len(X))]).add_prefix("c")


def with_unobserved():
    X = table(missing=0.1)
    X[3], X[:, 7], X[::2, 0], X[1::2, 1] = np.nan, np.nan, np.nan, np.nan
    return named(X)


CASES = {
    "complete": (PCA(0.9, whiten=True), table().astype("f4")),
    "all components": (PCA(), named(table())),
    "clipped": (PCA(2, standardize=True, clip=2), sp.csr_array(table().clip(2) - 2)),
    "gaps": (PCA(3, standardize=True), with_unobserved()),
    "wide gaps": (PCA(3, tol=0.01), table(60, 300, missing=0.2)),
    "hollow": (PCA(2, method="hollow"), table(missing=0.2)),
    "svd": (TruncatedSVD(2, random_state=np.random.default_rng(0)), named(table())),
}


@pytest.mark.filterwarnings("ignore:.*(no observed entry|never observed together)")
@pytest.mark.parametrize("case", CASES)
def test_a_loaded_fit_is_the_fit(case, tmp_path):
    model, X = CASES[case]
    model.fit(X).save(tmp_path / "fit.zarr")
    again = type(model).load(tmp_path / "fit.zarr")
    assert vars(again).keys() == vars(model).keys()
    assert again.get_params() == model.get_params() | {"random_state": None}
    for name in (name for name in vars(model) if name.endswith("_")):
        expected, found = np.asarray(getattr(model, name)), np.asarray(getattr(again, name))
        np.testing.assert_array_equal(found, expected, strict=True)
    np.testing.assert_array_equal(again.transform(X), model.transform(X))
    if isinstance(model, PCA) and not sp.issparse(X):
        np.testing.assert_array_equal(again.impute(X), model.impute(X))
        assert again.score(X) == model.score(X)


def test_saving_and_loading_refuse_the_wrong_thing(tmp_path):
    with pytest.raises(NotFittedError):
        PCA().save(tmp_path / "fit.zarr")
    assert not list(tmp_path.iterdir())
    with pytest.raises(ss.InputError, match="TruncatedSVD"):
        PCA.load(FIXTURES / "truncated-svd-v1.zarr")


@pytest.mark.parametrize(
    ("name", "kind", "X"),
    [
        ("pca-v1", PCA, with_unobserved()),
        ("pca-wide-v1", PCA, table(60, 300, missing=0.2)),
        ("truncated-svd-v1", TruncatedSVD, named(table())),
    ],
)
def test_version_1_opens(name, kind, X):
    expected = np.loadtxt(FIXTURES / f"{name}.csv", delimiter=",")
    scores = kind.load(FIXTURES / f"{name}.zarr").transform(X[:10])
    np.testing.assert_allclose(scores, expected, atol=1e-7)

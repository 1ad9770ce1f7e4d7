"""The dense path: its kernel, its accuracy against LAPACK, and its memory."""

import subprocess
import sys

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose

import streamsvd as ss
from streamsvd.operators import products


@pytest.mark.parametrize(("dtype", "width"), [("f4", 13), ("f4", 32), ("f8", 13)])
def test_the_thin_kernel_agrees_with_blas(dtype, width, monkeypatch):
    monkeypatch.setattr(products, "_LEAST_CELLS_FOR_A_KERNEL", 0)
    rng = np.random.default_rng(0)
    whole = rng.normal(size=(2301, 1103)).astype(dtype)
    for M in whole, np.asfortranarray(whole)[3:, 2:], whole[:9, :5]:
        A, exact, error = ss.as_operator(M), M.astype(float), 3e4 * np.finfo(dtype).eps
        X, Y = (rng.normal(size=(size, width)).astype(dtype) for size in M.shape[::-1])
        assert_allclose(A @ X, exact @ X, atol=error / 10)
        assert_allclose(A.T @ Y, exact.T @ Y, atol=error / 10)
        assert_allclose(A.gram_operator() @ X, exact.T @ (exact @ X), atol=10 * error)


SPECTRA = {
    "steep": 0.1 ** np.arange(120),
    "slow": 1 / np.arange(1, 121) ** 0.1,
    "tied": np.repeat([3.0, 2, 1], [3, 3, 114]),
    "deficient": np.repeat([1.0, 0.5, 0], [1, 2, 117]),
    "zero": np.zeros(120),
}


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("scale", "wide", "k"), [(1e-25, 0, 6), (1e25, 1, 6), (1e-25, 1, 120), (1e25, 0, 120)]
)
def test_svd_matches_lapack(spectrum, dtype, scale, wide, k):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(size, 120)))[0] for size in (400, 120))
    M = (scale * (left * SPECTRA[spectrum]) @ right.T).astype(dtype)
    M = M.T.copy() if wide else M
    U, s, Vt = (part.astype(float) for part in ss.svd(M, k, rng=0))
    exact = np.linalg.svd(M.astype(float), compute_uv=False)[:k]
    tol, floor = (1e-4 if dtype == "f4" else 1e-8), 100 * float(np.finfo(dtype).eps) * exact[0]
    assert_allclose(s, exact, rtol=tol, atol=floor)
    assert (np.linalg.norm(M.T @ U - Vt.T * s, axis=0) <= 2 * np.maximum(tol * s, floor)).all()
    assert_allclose(U.T @ U, np.eye(k), atol=tol)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_files_larger_than_the_workspace_stay_within_the_limit(tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "m.npy", "w+", "f4", (1000, 150_000))
    mapped[0] = 1
    columns = zarr.create_array(
        tmp_path / "m.zarr", shape=(10**6, 150), chunks=(10**6, 5), dtype="f4"
    )
    for start in range(0, 150, 5):
        columns[:, start : start + 5] = 1
    script = """
import re, numpy as np, streamsvd as ss
ss.config(memory_limit="560MB")
for source in np.load("m.npy", mmap_mode="r").T, "m.zarr":
    A = ss.as_operator(source)
    print((A.gram_operator() @ np.ones(A.shape[1], "f4"))[0])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    *products, peak = map(float, output.split())
    assert_allclose(products, [150_000, 150e6], rtol=1e-5)
    assert peak * 1024 < 560e6

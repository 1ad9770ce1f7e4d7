import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_array_equal

import streamsvd as ss
from streamsvd.panels.arrays import as_panel
from streamsvd.storage.export import write_columns
from streamsvd.storage.ids import encode_text, find_ids


@pytest.fixture
def ratings():
    rng = np.random.default_rng(0)
    cells = rng.choice(3000 * 300, 20_000, replace=False)
    users = [f'<user "{cell // 300}", é>' for cell in cells]
    frame = pd.DataFrame({"source": users, "target": cells % 300 * 7, "weight": rng.random(20_000)})
    return ss.read_edgelist(frame, bipartite=True)


@pytest.mark.parametrize("form", ["zarr", "parquet", "pickle"])
@pytest.mark.parametrize("spilled", [False, True])
def test_results_come_back_with_their_ids(tmp_path, cramped, ratings, form, spilled):
    with cramped(200_000 if spilled else 1 << 30):
        result = ss.svd(ratings, k=12, solver=ss.RsRSVD(1, 1), rng=0)
        if form != "pickle":
            getattr(result, f"to_{form}")(tmp_path / "out")
    back = (
        pickle.loads(pickle.dumps(result)) if form == "pickle" else ss.read_result(tmp_path / "out")
    )
    assert isinstance(result.U, np.ndarray)
    for name in ("U", "s", "Vt", "row_ids", "col_ids"):
        assert_array_equal(getattr(back, name), getattr(result, name), strict=True)
    assert_array_equal(back.row_ids, ratings.row_ids)
    assert (back.n_passes, back.details) == (result.n_passes, result.details)
    if form == "zarr":
        assert_array_equal(zarr.open_group(tmp_path / "out", mode="r")["U"][:], result.U)
    if form != "pickle":
        with pytest.raises(ss.InputError, match="overwrite"):
            getattr(result, f"to_{form}")(tmp_path / "out")


def test_csv_keeps_names_and_disarms_formulas(tmp_path):
    names = ["a,b", 'say "hi"', "two\nlines", "@alice", "-x-ray", "007", "=1+1", "@SUM(A1)", "+a|b"]
    columns = {"id": encode_text(names), "=x": as_panel(np.ones((9, 1)))}
    with pytest.warns(UserWarning, match="3 value"):
        write_columns(tmp_path / "out.csv", columns)
    back = pd.read_csv(tmp_path / "out.csv")
    assert list(back) == ["id", "'=x_0"]
    assert list(back["id"]) == [*names[:6], "'=1+1", "'@SUM(A1)", "'+a|b"]
    write_columns(tmp_path / "out.parquet", columns)
    assert list(pd.read_parquet(tmp_path / "out.parquet")["id"]) == names


def test_ids_are_found_by_value_or_plain_spelling():
    assert list(find_ids(encode_text(["007", "7", "NA"]), [7, "NA", "8", "007"])) == [1, 2, -1, 0]
    big = as_panel(np.array([5, 2**62, 2**62 + 1]))
    assert list(find_ids(big, [2**62 + 1, 5, 6])) == [2, 0, -1]
    assert list(find_ids(big, ["5", "05", "x"])) == [0, -1, -1]


def test_notebook_forms_escape_text(tmp_path):
    (tmp_path / "edges.txt").write_text("1 2\n2 3\n")
    A = ss.read_edgelist(tmp_path / "edges.txt", store=tmp_path / "<b>.zarr")
    assert "&lt;b&gt;.zarr" in A._repr_html_()
    assert "<b>" not in A._repr_html_()
    assert "passes" in ss.svd(A, k=2)._repr_html_()


def test_parquet_results_are_never_stale_or_mixed(tmp_path):
    matrix = np.diag([3.0, 2, 1])
    ss.svd(matrix, 2).to_parquet(tmp_path)
    opened = ss.read_result(tmp_path)
    ss.svd(2 * matrix, 2).to_parquet(tmp_path, overwrite=True)
    with pytest.raises(ss.StoreError, match="replaced"):
        opened.to_frame()
    with pytest.raises(ss.InputError, match="overwrite"):
        ss.eigh(matrix, 1).to_parquet(tmp_path)
    ss.eigh(matrix, 1).to_parquet(tmp_path, overwrite=True)
    assert list(ss.read_result(tmp_path).eigenvalues) == [3]


def test_a_result_whose_second_file_fails_leaves_the_earlier_one_whole(tmp_path):
    class Unreadable:
        shape, dtype = (3, 1), np.dtype(float)

        def read(self, start, stop):
            raise OSError("lost")

    earlier, later = (ss.svd(np.diag([size, 2.0, 1]), 1) for size in (3, 4))
    earlier.to_parquet(tmp_path)
    with pytest.raises(OSError, match="lost"):
        replace(later, panels=(later.left, Unreadable())).to_parquet(tmp_path, overwrite=True)
    assert ss.read_result(tmp_path).s == pytest.approx([3])
    assert len(list(tmp_path.iterdir())) == 2

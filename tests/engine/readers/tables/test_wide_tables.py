"""Text tables that are kept by row, or in many files, hold what pandas reads."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import streamsvd as ss
from streamsvd.operators.table import parts
from streamsvd.readers.tables import writers


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    cells = np.where(rng.random((12, 600)) < 0.1, np.nan, rng.normal(size=(12, 600)).round(3))
    frame = pd.DataFrame(cells, [f"cell, {row}" for row in range(12)]).add_prefix("x")
    frame.insert(300, "kind", ["a", "b c", None] * 4)
    return frame.assign(flag=[True, False] * 6)


@pytest.mark.parametrize("marks", [{}, {"sep": ";", "decimal": ","}])
@pytest.mark.parametrize("columns", [slice(295, 305), slice(None)])
def test_numbers_text_and_row_names(frame, tmp_path, cramped, monkeypatch, marks, columns):
    monkeypatch.setattr(writers, "_MOST_CHUNKS", 1)
    (frame := frame.iloc[:, columns]).to_csv(tmp_path / "wide.csv", **marks)
    with cramped():
        table = ss.read_table(tmp_path / "wide.csv")
    numbers = frame.drop(columns="kind").astype(float)
    assert_array_equal(table.to_numpy(), numbers)
    assert list(table.row_ids) == list(frame.index)
    some = table[["x301", "kind", "x297"]][np.arange(12) % 5 > 0].to_frame()
    pd.testing.assert_frame_equal(some, frame.loc[some.index, some.columns], check_dtype=False)


def test_workers_read_a_wide_table(frame, tmp_path, client):
    frame.to_csv(tmp_path / "wide.csv")
    with client.as_current():
        sums = ss.read_table(tmp_path / "wide.csv")[["x5", "x599"]].map(np.nan_to_num).sum(axis=0)
    np.testing.assert_allclose(sums, frame[["x5", "x599"]].sum())


@pytest.mark.parametrize(("odd", "message"), [("007", "codes or ids"), ("n.d.", "mostly numbers")])
def test_one_odd_cell_is_asked_about(frame, tmp_path, cramped, odd, message):
    frame = frame.astype({"x77": object})
    frame.loc["cell, 10", "x77"] = odd
    frame.to_csv(tmp_path / "wide.csv")
    with cramped(), pytest.raises(ss.InputError, match=f"'x77'.*{message}"):
        ss.read_table(tmp_path / "wide.csv").to_numpy()


@pytest.mark.parametrize("read", [ss.read_table, ss.read_edgelist])
def test_a_footer_that_cannot_fit_is_refused_before_it_is_parsed(
    frame, tmp_path, cramped, monkeypatch, read
):
    frame.to_parquet(tmp_path / "wide.parquet", row_group_size=1)
    monkeypatch.setattr(parts, "_FOOTER_GROWTH", 1000)
    monkeypatch.delattr("pyarrow.parquet.ParquetFile")
    with cramped(), pytest.raises(ss.ResourceError, match="larger row groups"):
        read(tmp_path / "wide.parquet")

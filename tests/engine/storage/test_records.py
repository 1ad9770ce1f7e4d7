import copy
import gc
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import streamsvd as ss
from streamsvd.runtime.location import Location
from streamsvd.storage.arrays import MemoryArray
from streamsvd.storage.records import Form, Record, RecordFormat


@dataclass
class Curve:
    knots: tuple
    weights: object


@dataclass
class Spline:
    """`Curve` in a later release."""

    breaks: tuple
    weights: object
    degree: int = 2


FORMAT = RecordFormat("fit", [Form("Curve", Curve, ("knots", "weights"))])


@pytest.fixture
def saved(tmp_path):
    curve = Curve((0.0, np.float32(1.5)), np.eye(3, dtype=np.float32).T)
    state = {("a", 1): curve, "array": [None, np.True_, np.float32("nan")], 0.5: {"tuple": -np.inf}}
    panels = {"side/names": np.array(["zoë", ""], object), "side/offsets": np.arange(4.0)}
    panels = {name: MemoryArray(array) for name, array in panels.items()}
    location = Location.of(tmp_path / "fit.zarr")
    FORMAT.write(location, Record({"sizes": np.arange(2)}, panels, state), overwrite=False)
    return location


def test_a_record_comes_back_with_its_types(saved):
    record = FORMAT.read(saved)
    assert record.facts["sizes"] == [0, 1]
    panels = {name: list(panel.read(0, panel.shape[0])) for name, panel in record.panels.items()}
    assert panels == {"side/names": ["zoë", ""], "side/offsets": [0, 1, 2, 3]}
    curve = record.state.pop(("a", 1))
    assert curve.knots == (0.0, 1.5)
    assert_array_equal(curve.weights, np.eye(3, dtype=np.float32), strict=True)
    assert repr(record.state) == "{'array': [None, True, nan], 0.5: {'tuple': -inf}}"


def test_renamed_classes_and_fields_read_the_old_keys(saved):
    form = Form("Curve", Spline, ("knots", "weights", "degree"), {"knots": "breaks"})
    spline = RecordFormat("fit", [form], version=2).read(saved).state["a", 1]
    assert (type(spline), spline.breaks, spline.degree) == (Spline, (0.0, 1.5), 2)


def test_a_field_without_a_key_is_refused_at_once():
    with pytest.raises(TypeError, match="do not match"):
        RecordFormat("fit", [Form("Curve", Spline, ("breaks", "weights"))])


def test_other_kinds_classes_and_newer_versions_are_refused(saved):
    with pytest.raises(ss.InputError, match="holds 'fit'"):
        RecordFormat("other").read(saved)
    with pytest.raises(ss.StoreError, match="'Curve', which is no part"):
        RecordFormat("fit").read(saved)
    RecordFormat("fit", version=2).write(saved, Record(), overwrite=True)
    with pytest.raises(ss.StoreError, match="Upgrade"):
        FORMAT.read(saved)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_result_outlives_its_scratch(cramped, duplicate):
    with cramped(20_000):
        result = ss.svd(np.random.default_rng(0).normal(size=(3000, 6)), 4, rng=0).leading(3)
        assert hasattr(result.U, "dask")
    expected, other = np.array(result.U), duplicate(result)
    del result
    gc.collect()
    assert_array_equal(other.U, expected)

"""Fields: arrays of two or more dimensions, maybe packed, as xarray and NetCDF hold them.

The first dimension gives the rows. The others give the columns, with the last varying fastest.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from streamsvd.checks import require_matrix
from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Operator
from streamsvd.operators.dense.chunks import DecodedChunks

# The attributes by which the CF conventions turn stored numbers into values, and those values
# of them that change nothing.
_PACKING = {
    "scale_factor": 1,
    "add_offset": 0,
    "_FillValue": math.nan,
    "missing_value": math.nan,
    "_Unsigned": None,
}
NUMBERS_ONLY = {"decode_times": False, "decode_timedelta": False}


def import_xarray(what: object) -> Any:
    try:
        import xarray
    except ImportError:
        raise InputError(f"Reading {what} needs xarray: pip install 'streamsvd[xarray]'.") from None
    return xarray


def matrix_shape(shape: Sequence[int], dtype: Any, what: object) -> tuple[int, ...]:
    flat = (shape[0], math.prod(shape[1:])) if len(shape) > 2 else tuple(shape)
    require_matrix(flat, dtype, what)
    return flat


def packing_of(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that say how to unpack an array, or nothing if it holds its own values."""
    packing = {name: attributes[name] for name in _PACKING if attributes.get(name) is not None}
    for name, value in packing.items():
        if isinstance(value, bytes):
            packing[name] = value.decode()
        elif np.size(value) == 1 and np.ndim(value):  # as NetCDF keeps a number in HDF5
            packing[name] = np.ravel(value)[0]
    idle = all(str(value).removesuffix(".0") == str(_PACKING[at]) for at, value in packing.items())
    return {} if idle else packing


def from_windows(
    array: Any,
    chunks: Sequence[int] | None,
    window: Callable[..., Array],
    packing: Mapping[str, Any],
    what: object,
) -> Operator:
    """A field with the shape and dtype of `array`, of which ``window(*slices)`` reads a part."""
    shape, inner = matrix_shape(array.shape, array.dtype, what), math.prod(array.shape[2:])
    dtype = unpacked_dtype(array.dtype, packing, what) if packing else array.dtype

    def read(rows: slice, columns: slice) -> Array:
        first, last = columns.start // inner, math.ceil(columns.stop / inner)
        lines = window(rows, slice(first, last)).reshape(rows.stop - rows.start, -1)
        cells = lines[:, columns.start - first * inner : columns.stop - first * inner]
        return unpacked(cells, packing) if packing else cells

    # Unchunked data is read by whole rows, unless that would put a wide field in one band.
    height, width = chunks[:2] if chunks else (1, 1 if inner > 1 else shape[1])
    return Operator(DecodedChunks(shape, (height, width * inner), dtype, read))


def unpacked_dtype(stored: np.dtype[Any], packing: Mapping[str, Any], what: object) -> Any:
    """Refuses a `packing` that cannot be applied."""
    import_xarray(f"{what}, which has {' and '.join(packing)},")
    try:
        return unpacked(np.zeros(1, stored), packing).dtype
    except (ValueError, TypeError):
        raise InputError(f"{what} cannot be unpacked with {packing}.") from None


def unpacked(cells: Array, packing: Mapping[str, Any]) -> Array:
    import xarray

    notes = dict(packing)
    # xarray warns of two marks for a gap, so it is given only one.
    fill = notes.pop("_FillValue", None) if "missing_value" in notes else None
    packed = xarray.Dataset({"cells": (("row", "column")[: cells.ndim], cells, notes)})
    values = np.asarray(xarray.decode_cf(packed)["cells"].values)
    return values if fill is None else np.where(cells == fill, np.nan, values)


def from_field(field: Any, read_array: Callable[[Any], Operator], what: object) -> Operator:
    """A `DataArray`. `read_array` takes its data, if that is in memory or in Dask."""
    variable, packing = field.variable, packing_of(field.attrs)
    shape = matrix_shape(field.shape, field.dtype, what)
    if variable.chunks is None and not variable._in_memory:  # `data` would load the whole file
        chunks = field.encoding.get("preferred_chunks")
        sides = chunks and [chunks.get(name, 1) for name in field.dims]
        A = from_windows(field, sides, lambda *spans: variable[spans].values, packing, what)
    else:
        data = variable.data.reshape(shape)
        if packing and variable.chunks:
            data = data.map_blocks(unpacked, packing)
        elif packing:
            data = unpacked(data, packing)
        A = read_array(data)
    return with_coordinates(A, field)


def with_coordinates(A: Operator, field: Any) -> Operator:
    """Several dimensions have no one coordinate, so their columns keep their positions as ids."""
    named = field.dims if field.ndim == 2 else field.dims[:1]
    return A.with_ids(*(coordinate_ids(field, name) for name in named))


def coordinate_ids(field: Any, name: str) -> Any:
    import xarray

    if name not in field.indexes:
        return None
    notes = field[name].attrs
    if " since " in str(notes.get("units")) or {"scale_factor", "add_offset"} & set(notes):
        with suppress(ValueError, OverflowError):  # "months since" has no dates, only its numbers
            alone = xarray.Dataset(coords={name: field[name].variable})
            return xarray.decode_cf(alone, decode_timedelta=False).indexes[name]
    return field.indexes[name]


def choose_field(dataset: Any, key: str | None, what: object, choice: str = "key={!r}") -> Any:
    """The variable `key` of a `Dataset`, or else its only field. `choice` spells how to ask."""
    edges = {
        notes.get(role)
        for variable in dataset.variables.values()
        for notes in (variable.attrs, variable.encoding)
        for role in ("bounds", "climatology")
    }
    fields = [
        name
        for name, variable in dataset.data_vars.items()
        if variable.ndim > 1 and variable.dtype.kind in "biufc" and name not in edges
    ]
    if key in dataset.variables or (key is None and len(fields) == 1):
        return dataset[key or fields[0]]
    if not fields:
        raise InputError(
            f"{what} has no variable of two or more dimensions. If one is in a group, pass "
            "key='group/name'. If they are columns, give xarray's Dataset to `read_table`."
        )
    listed = ", ".join(f"{name} ({' x '.join(map(str, dataset[name].dims))})" for name in fields)
    problem = "holds several fields" if key is None else f"has no {key!r}"
    raise InputError(f"{what} {problem}. Pass one, as in {choice.format(fields[0])}: {listed}.")


def open_zarr_dataset(group: Any, what: object) -> Any:
    """A Zarr group whose arrays name their dimensions."""
    place = {"group": group.path or None, "consolidated": False, "chunks": None}
    return import_xarray(what).open_zarr(group.store, **place, **NUMBERS_ONLY)

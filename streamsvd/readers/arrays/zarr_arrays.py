"""Zarr arrays that other programs wrote, in format 2 or 3."""

import base64
from functools import partial
from typing import Any

import numpy as np

from streamsvd.errors import InputError, StoreError
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Operator
from streamsvd.operators.dense.chunks import ChunkFiles, PlainChunks, regular_cuts
from streamsvd.panels.sweeps import lazy
from streamsvd.readers.arrays import fields
from streamsvd.readers.arrays.anndata import from_group
from streamsvd.runtime.cluster import require_visible
from streamsvd.runtime.location import Location
from streamsvd.runtime.protocols import SFTP, protocols_of
from streamsvd.storage.arrays import Panel


def open_zarr(location: Location) -> Any:
    import zarr

    from streamsvd.readers.arrays.zarr_store import LocationStore, RemoteStore

    url = location.url
    try:
        if protocols_of(url)[0] in SFTP or (location.is_web and "?" in url):
            return zarr.open(LocationStore(location), mode="r")
        return zarr.open(url if location.is_local else RemoteStore.at(location), mode="r")
    except (ValueError, KeyError, TypeError) as error:
        cause = str(error).replace(url, str(location))
        raise StoreError(f"The Zarr metadata of {location} cannot be read: {cause}") from None


def from_zarr(node: Any, location: Location | None = None, key: str | None = None) -> Operator:
    """An array, or the matrix `key` of a group. `location` is where `node` is, if known."""
    location = _visible_place(node, location)

    def place(name: str) -> Location | None:
        return location / name if location and name else location

    def vector(name: str) -> "ZarrVector":
        # A lost chunk of indptr fails its own check, since it must rise.
        return ZarrVector(node[name], place(name) or name, zeros_expected=name.endswith("indptr"))

    def dense(name: str) -> Operator:
        array = node[name] if name else node
        return _dense(array, place(name), _packing(array))

    if hasattr(node, "shape"):
        if key is not None:
            raise InputError(f"key= is for groups, but {location or 'this'} is a Zarr array.")
        return dense("")
    what = location or "The Zarr group"
    if not has_fields(node, key):
        return from_group(node, key, what, vector, dense)
    group, slash, name = (key or "").rpartition("/")
    dataset = fields.open_zarr_dataset(node[group] if group else node, what)
    field = fields.choose_field(dataset, name or None, what)
    return fields.with_coordinates(dense(f"{group}{slash}{field.name}"), field)


def from_stored_values(array: Any) -> Operator:
    """An array's numbers as they are stored, which is how Dask reads them."""
    return _dense(array, _visible_place(array, None), {})


def has_fields(root: Any, key: str | None = None) -> bool:
    """Whether xarray wrote the group that holds `key`: all its arrays name their dimensions."""
    parent = (key or "").rpartition("/")[0]
    group = root.get(parent) if parent else root
    if not hasattr(group, "arrays") or {"streamsvd", "encoding-type"} & set(root.attrs):
        return False
    named = [
        "_ARRAY_DIMENSIONS" in array.attrs or getattr(array.metadata, "dimension_names", None)
        for _, array in group.arrays()
        if array.ndim
    ]
    return bool(named) and all(named)


def _visible_place(node: Any, location: Location | None) -> Location | None:
    from zarr.storage import LocalStore

    if location is None and isinstance(node.store, LocalStore):
        location = Location.of(node.store.root / node.path)
    if location is not None:
        require_visible(location, "the Zarr store")
    return location


def _packing(array: Any) -> dict[str, Any]:
    """xarray keeps `_FillValue` as format 2's fill value, and in format 3 as base64 if a float."""
    attributes = dict(array.attrs)
    if "_ARRAY_DIMENSIONS" in attributes and array.metadata.zarr_format == 2:
        attributes.setdefault("_FillValue", array.fill_value)
    if isinstance(fill := attributes.get("_FillValue"), str):
        is_encoded = fill.endswith("=")
        attributes["_FillValue"] = (
            np.frombuffer(base64.b64decode(fill), "<f8")[0] if is_encoded else float(fill)
        )
    return fields.packing_of(attributes)


class ZarrVector:
    """A Zarr array as a panel."""

    def __init__(self, array: Any, what: object, zeros_expected: bool = False) -> None:
        from streamsvd.readers.arrays.zarr_chunks import absent_chunks, guarded

        self.array = guarded(array, absent_chunks(array, what, zeros_expected), what)
        self.shape, self.what = tuple(array.shape), what
        self.dtype = np.dtype(object if array.dtype.kind in "OSUT" else array.dtype)

    def read(self, start: int, stop: int) -> Array:
        rows = _decoded(self.array, self.what, slice(start, stop))
        return (rows.astype(str) if rows.dtype.kind == "S" else rows).astype(self.dtype, copy=False)


def zarr_column(array: Any, what: object) -> Panel:
    """A column of a table, unpacked."""
    stored = ZarrVector(array, what)
    if stored.dtype.kind not in "iuf" or not (packing := _packing(array)):
        return stored
    fields.unpacked_dtype(stored.dtype, packing, what)
    return lazy(partial(fields.unpacked, packing=packing), stored)


def _dense(array: Any, location: Location | None, packing: dict[str, Any]) -> Operator:
    from streamsvd.readers.arrays.zarr_chunks import absent_chunks, fill_of, guarded

    what = location or "The Zarr array"
    fields.matrix_shape(array.shape, array.dtype, what)
    absent = absent_chunks(array, what)
    plain = None if packing or array.ndim > 2 else _plain_form(array)
    if location is None or plain is None or not location.sends_parts:
        window = partial(_decoded, guarded(array, absent, what), what)
        return fields.from_windows(array, array.chunks, window, packing, what)
    dtype, order = plain
    pattern = array.metadata.encode_chunk_key((0, 1)).replace("0", "{0}").replace("1", "{1}")
    layout = ChunkFiles(location, pattern, order, 0, array.chunks, absent, fill_of(array))
    return Operator(PlainChunks(regular_cuts(array.shape, array.chunks), dtype, layout))


def _plain_form(array: Any) -> tuple[np.dtype[Any], str] | None:
    """The dtype and order of the chunk files, if they hold nothing but the numbers."""
    if array.metadata.zarr_format == 2:
        return None if array.compressors or array.filters else (array.dtype, array.order)
    if [type(codec).__name__ for codec in array.metadata.codecs] != ["BytesCodec"]:
        return None
    endian = array.metadata.codecs[0].to_dict().get("configuration", {}).get("endian")
    return array.dtype.newbyteorder(">" if endian == "big" else "<"), "C"


def _decoded(array: Any, what: object, *window: slice) -> Array:
    try:
        return np.asarray(array[window])
    except (ValueError, RuntimeError, EOFError, OSError) as error:
        if isinstance(error, StoreError) or getattr(error, "errno", None) is not None:
            raise
        rows = f"rows {window[0].start:,} to {window[0].stop - 1:,}"
        raise StoreError(f"{what} has a damaged chunk within {rows}: {error}") from None

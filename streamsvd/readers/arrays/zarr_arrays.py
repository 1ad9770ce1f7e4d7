"""Zarr arrays that other programs wrote, in format 2 or 3."""

import math
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np

from streamsvd.checks import require_matrix
from streamsvd.errors import InputError, StoreError, warn
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Operator
from streamsvd.operators.dense.chunks import (
    ChunkFiles,
    DecodedChunks,
    PlainChunks,
    gone,
    regular_cuts,
)
from streamsvd.readers.arrays.anndata import from_group
from streamsvd.runtime.cluster import require_visible
from streamsvd.runtime.location import Location


def open_zarr(location: Location) -> Any:
    import zarr

    options = None if location.is_local else location.options or None
    try:
        return zarr.open(location.url, mode="r", storage_options=options)
    except (ValueError, KeyError, TypeError) as error:
        cause = str(error).replace(location.url, str(location))
        raise StoreError(f"The Zarr metadata of {location} cannot be read: {cause}") from None


def from_zarr(node: Any, location: Location | None = None, key: str | None = None) -> Operator:
    """An array, or the matrix `key` of a group. `location` is where `node` is, if known."""
    from zarr.storage import LocalStore

    if location is None and isinstance(node.store, LocalStore):
        location = Location.of(node.store.root / node.path)
    if location is not None:
        require_visible(location, "the Zarr store")

    def place(name: str) -> Location | None:
        return location / name if location and name else location

    def vector(name: str) -> "ZarrVector":
        # A lost chunk of indptr fails its own check, since it must rise.
        return ZarrVector(node[name], place(name) or name, zeros_expected=name.endswith("indptr"))

    def dense(name: str) -> Operator:
        return _dense(node[name] if name else node, place(name))

    if hasattr(node, "shape"):
        if key is not None:
            raise InputError(f"key= is for groups, but {location or 'this'} is a Zarr array.")
        return dense("")
    return from_group(node, key, location or "The Zarr group", vector, dense)


class ZarrVector:
    """A Zarr array as a panel."""

    def __init__(self, array: Any, what: object, zeros_expected: bool = False) -> None:
        self.array, self.shape, self.what = array, tuple(array.shape), what
        self.dtype = np.dtype(object if array.dtype.kind in "OSUT" else array.dtype)
        if not zeros_expected:
            _absent_chunks(array, what)

    def read(self, start: int, stop: int) -> Array:
        rows = _decoded(self.array, self.what, slice(start, stop))
        return (rows.astype(str) if rows.dtype.kind == "S" else rows).astype(self.dtype, copy=False)


def _dense(array: Any, location: Location | None) -> Operator:
    what = location or "The Zarr array"
    require_matrix(array.shape, array.dtype, what)
    absent, plain = _absent_chunks(array, what), _plain_form(array)
    # Web servers may not list their files, or send parts of them.
    if location is None or plain is None or location.is_web:

        def read(rows: slice, columns: slice) -> Array:
            window = _decoded(array, what, rows, columns)
            if location is not None and location.is_local:
                _require_files(array, location, absent, rows, columns)
            return window

        return Operator(DecodedChunks(array.shape, array.chunks, array.dtype, read))
    dtype, order = plain
    pattern = array.metadata.encode_chunk_key((0, 1)).replace("0", "{0}").replace("1", "{1}")
    layout = ChunkFiles(location, pattern, order, 0, array.chunks, absent, array.fill_value)
    return Operator(PlainChunks(regular_cuts(array.shape, array.chunks), dtype, layout))


def _plain_form(array: Any) -> tuple[np.dtype[Any], str] | None:
    """The dtype and order of the chunk files, if they hold nothing but the numbers."""
    if array.metadata.zarr_format == 2:
        return None if array.compressors or array.filters else (array.dtype, array.order)
    if [type(codec).__name__ for codec in array.metadata.codecs] != ["BytesCodec"]:
        return None
    endian = array.metadata.codecs[0].to_dict().get("configuration", {}).get("endian")
    return array.dtype.newbyteorder(">" if endian == "big" else "<"), "C"


def _absent_chunks(array: Any, what: object) -> frozenset[Any]:
    """Zarr does not write a chunk that is all fill value, so a lost one looks the same."""
    from zarr.core.sync import sync
    from zarr.storage import MemoryStore

    async def keys() -> set[str]:
        return {key.removeprefix(prefix) async for key in array.store.list_prefix(prefix)}

    prefix = f"{array.path}/" if array.path else ""
    stored: set[str] = set()
    if not isinstance(array.store, MemoryStore):
        with suppress(FileNotFoundError, PermissionError):
            stored = sync(keys())
    if not stored:  # a listing would at least show the metadata
        return frozenset()
    files = array.shards or array.chunks
    grid = [range(math.ceil(size / step)) for size, step in zip(array.shape, files, strict=True)]
    key_of = array.metadata.encode_chunk_key
    absent = [index for index in product(*grid) if key_of(index) not in stored]
    if absent:
        total = math.prod(map(len, grid))
        lacking = (
            f"{what} lacks {len(absent):,} of its {total:,} chunks, such as {key_of(absent[0])}"
        )
        if array.fill_value is None:
            raise StoreError(f"{lacking}, and has no fill value to stand for them.")
        warn(
            f"{lacking}. They are read as its fill value, {array.fill_value}, which is right if "
            "they held nothing else, and wrong if they were lost or the write did not finish.",
        )
    return frozenset(absent)


def _require_files(array: Any, folder: Location, absent: frozenset[Any], *window: slice) -> None:
    sides = zip(window, array.shards or array.chunks, strict=True)
    for index in product(*(range(span.start // n, math.ceil(span.stop / n)) for span, n in sides)):
        file = folder / array.metadata.encode_chunk_key(index)
        if index not in absent and not file.exists():
            raise gone(file)


def _decoded(array: Any, what: object, *window: slice) -> Array:
    try:
        return np.asarray(array[window])
    except (ValueError, RuntimeError, EOFError, OSError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise
        rows = f"rows {window[0].start:,} to {window[0].stop - 1:,}"
        raise StoreError(f"{what} has a damaged chunk within {rows}: {error}") from None

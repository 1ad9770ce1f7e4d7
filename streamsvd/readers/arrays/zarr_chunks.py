"""Telling the Zarr chunks that were never written from those that are lost while in use."""

import asyncio
import math
from contextlib import suppress
from itertools import product
from typing import Any

import zarr
from zarr.core.sync import sync
from zarr.storage import MemoryStore, StorePath, WrapperStore

from streamsvd.errors import warn
from streamsvd.operators.dense.chunks import gone

# Enough to hide a server's latency, without a request for every chunk being open at once.
_REQUESTS_AT_ONCE = 64


def fill_of(array: Any) -> Any:
    """Format 2 allows no fill value. The zarr package then leaves out chunks of zeros."""
    return 0 if array.fill_value is None else array.fill_value


def absent_chunks(array: Any, what: object, expected: bool = False) -> frozenset[Any]:
    """Zarr does not write a chunk that is all fill value, so a lost one looks the same."""
    files = array.shards or array.chunks
    grid = [range(math.ceil(size / step)) for size, step in zip(array.shape, files, strict=True)]
    absent = sync(_not_stored(array, list(product(*grid))))
    if absent and not expected and not isinstance(array.store, MemoryStore):
        warn(
            f"{what} lacks {len(absent):,} of its {math.prod(map(len, grid)):,} chunks, such as "
            f"{array.metadata.encode_chunk_key(absent[0])}. They are read as its fill value, "
            f"{fill_of(array)}, which is right if they held nothing else, and wrong if they were "
            "lost or the write did not finish.",
        )
    return frozenset(absent)


async def _not_stored(array: Any, chunks: list[Any]) -> list[Any]:
    """A listing is quick but may leave files out, as behind a link, so each gap is asked for."""
    listed: set[str] = set()
    with suppress(FileNotFoundError, PermissionError):
        listed = {key async for key in array.store.list_prefix(_prefix(array))}
    unlisted, absent = [index for index in chunks if _key(array, index) not in listed], []
    for start in range(0, len(unlisted), _REQUESTS_AT_ONCE):
        some = unlisted[start : start + _REQUESTS_AT_ONCE]
        found = await asyncio.gather(*(array.store.exists(_key(array, index)) for index in some))
        absent += [index for index, exists in zip(some, found, strict=True) if not exists]
    return absent


def guarded(array: Any, absent: frozenset[Any], what: object) -> Any:
    """The same array, which fails on a chunk that has gone, where Zarr gives the fill value."""
    store = _GuardedStore(array.store)
    store.absent = frozenset(_key(array, index) for index in absent)
    store.what, store.prefix = str(what), _prefix(array)
    return zarr.Array(zarr.AsyncArray(array.metadata, StorePath(store, array.path)))


class _GuardedStore(WrapperStore[Any]):
    absent: frozenset[str]
    what: str
    prefix: str

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        content = await super().get(key, prototype, byte_range)
        if content is None and key not in self.absent:
            raise gone(f"{self.what}/{key.removeprefix(self.prefix)}")
        return content


def _prefix(array: Any) -> str:
    return f"{array.path}/" if array.path else ""


def _key(array: Any, index: tuple[int, ...]) -> str:
    return f"{_prefix(array)}{array.metadata.encode_chunk_key(index)}"

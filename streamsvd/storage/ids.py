"""Row and column ids: positions, 64-bit integers or text."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvd.kernels.spans import Array
from streamsvd.storage.arrays import MemoryArray, Panel
from streamsvd.storage.group import Store, StoreWriter

_BLOCK = 1 << 16


@dataclass(frozen=True)
class Positions:
    """The panel 0, 1, 2, ...: the ids of a matrix that has none, and a sweep's row numbers."""

    length: int
    dtype = np.dtype(np.int64)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,)

    def read(self, start: int, stop: int) -> Array:
        return np.arange(start, stop, dtype=np.int64)


@dataclass(frozen=True)
class TextIds:
    """Strings as in Arrow: id ``i`` is the UTF-8 in ``text[offsets[i]:offsets[i + 1]]``."""

    offsets: Panel
    text: Panel
    dtype = np.dtype(object)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.offsets.shape[0] - 1,)

    def read(self, start: int, stop: int) -> Array:
        strings: Array = self.read_arrow(start, stop).to_numpy(zero_copy_only=False)
        return strings

    def read_arrow(self, start: int, stop: int) -> Any:
        import pyarrow as pa

        offsets = self.offsets.read(start, stop + 1)
        text = self.text.read(int(offsets[0]), int(offsets[-1]))
        buffers = [None, pa.py_buffer(offsets - offsets[0]), pa.py_buffer(text)]
        return pa.Array.from_buffers(pa.large_string(), stop - start, buffers)


def write_ids(writer: StoreWriter, name: str, ids: Panel) -> None:
    """Store `ids` as the array `name`, or text as `name`/offsets and `name`/text."""
    if ids.dtype.kind in "iu":
        writer.add(name, ids)
        return
    text = ids if isinstance(ids, TextIds) else encode_text(ids.read(0, ids.shape[0]))
    writer.add(f"{name}/offsets", text.offsets)
    writer.add(f"{name}/text", text.text)


def read_ids(store: Store, name: str, length: int) -> Panel:
    """The ids stored as `name`, or positions if there are none."""
    if f"{name}/text" in store:
        return TextIds(store[f"{name}/offsets"], store[f"{name}/text"])
    return store[name] if name in store else Positions(length)


def encode_text(names: Any) -> TextIds:
    """Strings in memory (anything else is written with `str`) as a panel of ids."""
    encoded = [str(name).encode() for name in names]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return TextIds(MemoryArray(offsets), MemoryArray(np.frombuffer(b"".join(encoded), np.uint8)))


def find_ids(ids: Panel, wanted: Any) -> Array:
    """The position of each of `wanted` among `ids`, or -1. One read of `ids` at most.

    Numbers match text ids by their spelling, so ``7`` finds ``"7"`` but not ``"007"``.
    """
    import pandas as pd

    keys = pd.Index(np.atleast_1d(wanted) if np.ndim(wanted) == 0 else wanted)
    if ids.dtype.kind not in "iu":
        keys = keys.astype(str)
    elif keys.dtype.kind not in "iuf":
        keys = pd.Index([_integer_if_plain(key) for key in keys])
    codes, distinct = keys.factorize()
    found = np.full(len(distinct) + 1, -1, np.int64)  # the last is for missing keys
    for start, block in _blocks(ids):
        matches = distinct.get_indexer(block)
        found[matches[matches >= 0]] = start + np.flatnonzero(matches >= 0)
    positions: Array = found[codes]
    return positions


def _integer_if_plain(key: Any) -> Any:
    plain = isinstance(key, str) and key.removeprefix("-").isdecimal() and str(int(key)) == key
    return int(key) if plain else key


def _blocks(ids: Panel) -> Iterator[tuple[int, Array]]:
    step = _BLOCK if ids.dtype.hasobject else 4 * _BLOCK
    for start in range(0, ids.shape[0], step):
        yield start, ids.read(start, min(start + step, ids.shape[0]))

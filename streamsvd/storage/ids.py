"""Row and column ids: positions, 64-bit integers or text."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvd.kernels.spans import Array, cut
from streamsvd.storage.arrays import ChunkedArray, MemoryArray, Panel
from streamsvd.storage.group import Store, StoreWriter

# Ids that are handled at a time. As Python strings they take about 6 MB.
_BLOCK = 1 << 16
_DATES = "date", "datetime", "datetime64"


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
    side: str | None = None  # see `read_ids`
    dtype = np.dtype(object)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.offsets.shape[0] - 1,)

    def read(self, start: int, stop: int) -> Array:
        strings: Array = self.read_arrow(start, stop).to_numpy(zero_copy_only=False)
        return strings

    def read_arrow(self, start: int, stop: int) -> Any:
        offsets = self.offsets.read(start, stop + 1)
        text = self.text.read(int(offsets[0]), int(offsets[-1]))
        return arrow_text(offsets - offsets[0], text)


def arrow_text(offsets: Array, text: Array) -> Any:
    """A ``large_string`` array over these buffers, which are neither copied nor checked."""
    import pyarrow as pa

    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


class Ids(MemoryArray):
    """Ids in memory, from a pandas index, an array or a list: integers, or else objects."""

    def __init__(self, names: Any) -> None:
        ids = np.asarray(names)
        if ids.dtype.kind in "mM":  # as objects, NumPy's nanoseconds would be integers
            import pandas as pd

            names = pd.Index(ids)
        # NumPy would turn the 7 in [7, "a"] into text, and pad every name to the longest.
        super().__init__(ids if ids.dtype.kind in "iuO" else np.asarray(names, object))

    @classmethod
    def plain(cls, names: Any) -> "Ids":
        """As int64 if that loses no fraction or spelling, or else as text with None for gaps."""
        import pandas as pd
        import pyarrow as pa

        ids = pd.Series(names).infer_objects()
        if ids.dtype.kind in "iuf" and (ids % 1 == 0).all() and (ids.abs() < 2**63).all():
            return cls(ids.to_numpy(np.int64))
        return cls(integers_if_plain(pa.array(ids.astype("string"))))


def integers_if_plain(text: Any) -> Any:
    """Arrow strings as NumPy's int64 if that keeps every spelling. Anything else stays as it is."""
    if not isinstance(text, np.ndarray) and not text.null_count:
        with suppress(ValueError):
            integers = text.cast("int64")
            if integers.cast(text.type).equals(text):
                return integers.to_numpy()
    return text


def write_ids(writer: StoreWriter, name: str, ids: Panel) -> None:
    """Store `ids` as the array `name`, or text as `name`/offsets and `name`/text."""
    if ids.dtype.kind in "iu":
        writer.add(name, ids)
    elif isinstance(ids, TextIds):
        writer.add(f"{name}/offsets", ids.offsets)
        writer.add(f"{name}/text", ids.text)
    else:  # read twice, since the size of the text must be known before it is written
        offsets = writer.create(f"{name}/offsets", (ids.shape[0] + 1,), np.int64)
        _write_pieces(offsets, _text_offsets(ids))
        size = int(offsets.read(ids.shape[0], ids.shape[0] + 1)[0])
        text = (block.text.read(0, block.text.shape[0]) for block in _encoded_blocks(ids))
        _write_pieces(writer.create(f"{name}/text", (size,), np.uint8), text)


def _encoded_blocks(ids: Panel) -> Iterator[TextIds]:
    for span in cut(slice(0, ids.shape[0]), _BLOCK):
        yield encode_text(ids.read(span.start, span.stop))


def _text_offsets(ids: Panel) -> Iterator[Array]:
    yield (ends := np.zeros(1, np.int64))
    for block in _encoded_blocks(ids):
        yield (ends := ends[-1] + block.offsets.read(1, block.offsets.shape[0]))


def _write_pieces(array: ChunkedArray, pieces: Iterable[Array]) -> None:
    """Fill `array` from consecutive pieces of any length."""
    start, held = 0, np.empty(0, array.dtype)
    for piece in pieces:
        held = np.concatenate([held, piece])
        whole = len(held) - len(held) % array.chunk_rows
        array.write(start, held[:whole])
        start, held = start + whole, held[whole:]
    array.write(start, held)


def read_ids(store: Store, name: str, length: int) -> Panel:
    """The ids stored as `name`, or positions if there are none.

    Those of a bipartite graph have a `side`, since user 7 is not film 7.
    """
    structure = store.attributes.get("report", {}).get("structure")
    is_bipartite = structure == "bipartite" or store.attributes.get("two_sides")
    side = name if is_bipartite else None
    if f"{name}/text" in store:
        return TextIds(store[f"{name}/offsets"], store[f"{name}/text"], side)
    if name not in store:
        return Positions(length)
    ids = store[name]
    ids.side = side
    return ids


def encode_text(names: Any) -> TextIds:
    """Strings in memory (anything else is written with `str`) as a panel of ids."""
    encoded = [str(name).encode() for name in names]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return TextIds(MemoryArray(offsets), MemoryArray(np.frombuffer(b"".join(encoded), np.uint8)))


def find_ids(ids: Panel, wanted: Any) -> Array:
    """The position of each of `wanted` among `ids`, or -1. One read of `ids` at most.

    Numbers match text ids by their spelling, so ``7`` finds ``"7"`` but not ``"007"``. Dates
    match dates, and text that spells them in the ISO way.
    """
    import pandas as pd

    keys = pd.Index(np.atleast_1d(wanted) if np.ndim(wanted) == 0 else wanted, tupleize_cols=False)
    comparable: Callable[[Any], Any] = np.asarray
    if ids.dtype.kind not in "iu":
        comparable = _as_instants if keys.inferred_type in _DATES else _as_text
        keys = pd.Index(comparable(np.asarray(keys, object)))
    elif keys.dtype.kind not in "iuf":
        keys = pd.Index([_as_spelled(key) for key in keys])
    codes, distinct = keys.factorize()
    found = np.full(len(distinct) + 1, -1, np.int64)  # the last is for missing keys
    step = _BLOCK if ids.dtype.hasobject else 4 * _BLOCK
    for start in range(0, ids.shape[0], step):
        matches = distinct.get_indexer(comparable(ids.read(start, min(start + step, ids.shape[0]))))
        found[matches[matches >= 0]] = start + np.flatnonzero(matches >= 0)
    positions: Array = found[codes]
    return positions


def _as_text(names: Array) -> Any:
    """Ids as a store spells them. A missing one stays missing."""
    import pandas as pd

    if pd.api.types.infer_dtype(names) == "string":
        return names
    spelled = np.fromiter(map(str, names), object, len(names))
    spelled[pd.isna(names)] = None
    return spelled


def _as_instants(names: Array) -> Any:
    import pandas as pd

    return pd.to_datetime(names, errors="coerce", utc=True, format="ISO8601")


def _as_spelled(key: Any) -> Any:
    """One key among others of any type, which `integers_if_plain` cannot take."""
    plain = isinstance(key, str) and key.removeprefix("-").isdecimal() and str(int(key)) == key
    return int(key) if plain else key

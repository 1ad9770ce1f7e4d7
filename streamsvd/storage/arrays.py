"""Arrays that are read and written by runs of rows: in memory, in scratch or in a store."""

import math
import os
import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, Protocol, TypeGuard

import google_crc32c
import numpy as np
from numpy.typing import DTypeLike

from streamsvd.errors import StoreError
from streamsvd.kernels.spans import Array, length, overlaps, within
from streamsvd.runtime.cluster import require_visible
from streamsvd.runtime.documents import write_json
from streamsvd.runtime.location import Location
from streamsvd.runtime.memory import pool
from streamsvd.runtime.scheduler import current_plan
from streamsvd.runtime.scratch import Scratch, require_space, scratch_place
from streamsvd.storage.mapped import MappedArray

# A chunk is read whole: large enough that opening its file costs little, and small beside a task.
CHUNK_BYTES = 1 << 21


class Panel(Protocol):
    """A tall array, of one or two dimensions, that is seen a run of rows at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def read(self, start: int, stop: int) -> Array:
        """Rows ``start:stop``, both within range. The caller must not change them."""


def is_panel(value: Any) -> TypeGuard[Panel]:
    # The class is asked, because a pandas Series has an attribute for each word in its index.
    return hasattr(type(value), "read") and hasattr(value, "shape") and hasattr(value, "dtype")


def row_bytes(panel: Panel) -> int:
    """The memory that one row of `panel` takes once it is read."""
    # A Python string with its pointer; an estimate, as are the lengths of names.
    return math.prod(panel.shape[1:]) * (96 if panel.dtype == object else panel.dtype.itemsize)


def bytes_behind(panel: Panel) -> int:
    """What else is held to read one row, if the panel is computed from others."""
    return int(getattr(panel, "bytes_behind", 0))


def bytes_to_read(panel: Panel) -> int:
    """The memory that one row takes while it is read. Blocks are sized by this."""
    return row_bytes(panel) + bytes_behind(panel)


def total_bytes(panel: Panel) -> int:
    return panel.shape[0] * row_bytes(panel)


def default_chunk_rows(shape: tuple[int, ...], dtype: DTypeLike) -> int:
    size = max(math.prod(shape[1:]) * np.dtype(dtype).itemsize, 1)
    return max(min(CHUNK_BYTES // size, shape[0]), 1)


class MemoryArray:
    """A NumPy array as a panel. Workers get it through a copy in scratch, made once."""

    def __init__(self, array: Array) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self._copies: dict[Location, Panel] = {}

    def read(self, start: int, stop: int) -> Array:
        return self.array[start:stop]

    @contextmanager
    def writing(self, start: int, stop: int) -> Iterator[Array]:
        yield self.array[start:stop]

    def for_workers(self) -> Panel:
        if self.array.nbytes < 1 << 16 or self.dtype.hasobject:
            return self
        if (place := scratch_place()) not in self._copies:
            copy = in_scratch(self.shape, self.dtype)
            for start in range(0, len(self.array), copy.chunk_rows):
                copy.write(start, self.array[start : start + copy.chunk_rows])
            self._copies = {place: copy}
        return self._copies[place]

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryArray, (self.array,)


class ChunkedArray:
    """An uncompressed Zarr v3 array, chunked by rows, with a CRC32C after each chunk.

    Chunks are read here and not through `zarr`, which copies each one twice and reads a lost
    chunk as zeros. `checksums`, once the array is complete, ties each chunk to its place.
    """

    def __init__(
        self,
        location: Location,
        shape: Sequence[int],
        dtype: DTypeLike,
        chunk_rows: int | None = None,
        checksums: Sequence[int] | None = None,
    ) -> None:
        self.location, self.dtype = location, np.dtype(dtype)
        self.shape = tuple(int(size) for size in shape)
        self.chunk_rows = int(chunk_rows or default_chunk_rows(self.shape, dtype))
        self.checksums = checksums
        self.token = uuid.uuid4().hex
        self.keep_alive: object = None  # the owner of the folder, if that is temporary
        self.side: str | None = None  # see `read_ids`
        self._cached = False

    @property
    def n_chunks(self) -> int:
        return math.ceil(self.shape[0] / self.chunk_rows) if row_bytes(self) else 0

    def chunk_file(self, index: int) -> Location:
        return self.location / (f"c.{index}" + ".0" * (len(self.shape) - 1))

    def cache_chunks(self) -> "ChunkedArray":
        """Keep chunks in memory once read, as far as the plan allows."""
        self._cached = True
        weakref.finalize(self, pool.forget, self.token).atexit = False
        return self

    @cached_property
    def edges(self) -> Array:
        """Where chunks start, and the last ends. Zarr pads that one to the size of the others."""
        return np.arange(self.n_chunks + 1) * self.chunk_rows

    def read(self, start: int, stop: int) -> Array:
        span = slice(start, max(start, stop))
        parts = list(overlaps(self.edges, span))
        if len(parts) == 1:
            return self.chunk(parts[0][0])[within(*parts[0][1:])]
        rows = pool.empty((length(span), *self.shape[1:]), self.dtype)
        for index, shared, whole in parts:
            rows[within(shared, span)] = self.chunk(index)[within(shared, whole)]
        return rows

    def chunk(self, index: int) -> Array:
        if self._cached:
            return pool.cached(self.token, index, lambda: self.load_chunk(index))
        return self.load_chunk(index)

    def load_chunk(self, index: int) -> Array:
        file = self.chunk_file(index)
        rows = pool.empty(
            (int(self.edges[index + 1] - self.edges[index]), *self.shape[1:]), self.dtype
        )
        payload, tail = _bytes_of(rows), bytearray(5)
        replaced = " If the store was replaced or appended to after it was opened, open it again."
        hint = "" if self.checksums is None else replaced
        try:
            size = file.read_into(payload, tail)
        except FileNotFoundError:
            raise StoreError(f"Chunk {file} is missing.{hint}") from None
        if size != len(payload) + 4:
            length_wanted = len(payload) + 4
            raise StoreError(
                f"Chunk {file} is damaged: it is not {length_wanted} bytes long.{hint}"
            )
        found = google_crc32c.value(payload)
        if found != int.from_bytes(tail, "little"):
            raise StoreError(f"Chunk {file} is damaged: its checksum does not match.")
        if self.checksums is not None and found != self.checksums[index]:
            raise StoreError(f"Chunk {file} is not the one that was written there.{hint}")
        return rows

    def release_pages(self, chunks: range) -> None:
        """Let the system reuse the memory in which it caches chunks that are not needed again."""
        if not (self.location.is_local and hasattr(os, "posix_fadvise")):
            return
        for index in chunks:
            with suppress(OSError), self.chunk_file(index).open() as file:  # it is only advice
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def write(self, start: int, rows: Array) -> None:
        """Write whole chunks from row `start`. Only the array's last may be short."""
        span = slice(start, start + len(rows))
        for index, shared, whole in overlaps(self.edges, span):
            assert shared.start == whole.start and shared.stop == min(whole.stop, self.shape[0])
            chunk = np.ascontiguousarray(rows[within(shared, span)], self.dtype)
            if lacking := whole.stop - shared.stop:
                chunk = np.concatenate([chunk, np.zeros((lacking, *self.shape[1:]), self.dtype)])
            payload = _bytes_of(chunk)
            checksum = google_crc32c.value(payload).to_bytes(4, "little")
            self.chunk_file(index).write(payload, checksum)

    @contextmanager
    def writing(self, start: int, stop: int) -> Iterator[Array]:
        rows = pool.empty((stop - start, *self.shape[1:]), self.dtype)
        yield rows
        self.write(start, rows)

    def metadata(self, dimensions: Sequence[str] = ()) -> dict[str, Any]:
        grid = [self.chunk_rows, *(max(size, 1) for size in self.shape[1:])]
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.shape),
            "data_type": self.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": grid}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": False if self.dtype == bool else 0,
            "codecs": [
                {"name": "bytes", "configuration": {"endian": "little"}},
                {"name": "crc32c"},
            ],
        } | ({"dimension_names": list(dimensions)} if dimensions else {})

    def write_metadata(self, dimensions: Sequence[str] = ()) -> None:
        self.location.make_folder()
        write_json(self.location / "zarr.json", self.metadata(dimensions))

    def for_workers(self) -> Panel:
        require_visible(self.location / "zarr.json", "the store")
        return self


class ScratchArray(ChunkedArray):
    """A temporary array in chunks, which any machine that sees scratch can read and write."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, edges: Array | None) -> None:
        require_space(math.prod(shape) * np.dtype(dtype).itemsize, "Spilling a panel")
        folder = Scratch("panel")
        super().__init__(folder.location, shape, dtype)
        self.keep_alive = folder
        if edges is not None and self.n_chunks:
            self.edges = edges

    def for_workers(self) -> Panel:
        return self


WritableArray = MemoryArray | MappedArray | ScratchArray
"""A panel whose rows are stored, in memory or in scratch. `new_array` makes one."""


def new_array(shape: tuple[int, ...], dtype: DTypeLike, edges: Array) -> WritableArray:
    """An uninitialised array, in memory if the plan has room and otherwise in scratch.

    It must be written in the runs of rows between `edges`.
    """
    if current_plan().holds_panel(math.prod(shape) * np.dtype(dtype).itemsize):
        return MemoryArray(pool.empty(shape, dtype))
    return in_scratch(shape, dtype, edges)


def in_scratch(
    shape: tuple[int, ...], dtype: DTypeLike, edges: Array | None = None
) -> MappedArray | ScratchArray:
    """`new_array`, for a caller that knows that many more are to come."""
    return MappedArray(shape, dtype) if maps_scratch() else ScratchArray(shape, dtype, edges)


def maps_scratch() -> bool:
    """Mappings of one file agree within a machine, but not across a network filesystem."""
    return current_plan().one_machine and scratch_place().is_local and os.name == "posix"


def _bytes_of(rows: Array) -> Array:
    return rows.reshape(-1).view(np.uint8)

"""Temporary arrays in files that all processes of one machine map from the page cache."""

import math
import mmap
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from streamsvd.kernels.spans import Array
from streamsvd.runtime.disks import writing_to
from streamsvd.runtime.memory import pool
from streamsvd.runtime.scheduler import Job, job
from streamsvd.runtime.scratch import Scratch, require_space

# Rows that are copied at a time: large enough to pay for opening the file.
_RUN_BYTES = 1 << 23


class MappedArray:
    """A panel in one scratch file, of which only the rows in use are mapped and resident.

    A job reuses the files of the panels that it has dropped: their pages are in the cache already,
    which makes filling them several times faster.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self._row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        self.chunk_rows = max(_RUN_BYTES // max(self._row_bytes, 1), 1)
        size = shape[0] * self._row_bytes
        with job("spill") as running:
            self._folder = _file_of(size, running)
        self.location = self._folder.location / "rows"
        lent = weakref.ref(running), running.dispatcher.n_losses, size, self._folder
        weakref.finalize(self, _give_back, *lent).atexit = False

    def __deepcopy__(self, _: object) -> "MappedArray":
        return self  # its file is reused once this object has gone

    def read(self, start: int, stop: int) -> Array:
        shape = (stop - start, *self.shape[1:])
        if not math.prod(shape):
            return np.empty(shape, self.dtype)
        skip = start * self._row_bytes % mmap.ALLOCATIONGRANULARITY
        with open(self.location.path, "r+b", buffering=0) as file:
            length, offset = skip + shape[0] * self._row_bytes, start * self._row_bytes - skip
            mapping = _Mapping(file.fileno(), length, offset=offset)
        mapping.panel = self
        return np.frombuffer(mapping, self.dtype, offset=skip).reshape(shape)

    def write(self, start: int, rows: Array) -> None:
        with writing_to(self.location.path), open(self.location.path, "r+b") as file:
            file.seek(start * self._row_bytes)
            file.write(np.ascontiguousarray(rows, self.dtype).reshape(-1).view(np.uint8).data)

    @contextmanager
    def writing(self, start: int, stop: int) -> Iterator[Array]:
        # Writing to a mapping would first read the old rows from disk, and die if that were full.
        rows = pool.empty((stop - start, *self.shape[1:]), self.dtype)
        yield rows
        self.write(start, rows)


class _Mapping(mmap.mmap):
    #: Keeps the file from being reused while any view of it lives.
    panel: Any


def _file_of(size: int, running: Job) -> Scratch:
    """A folder with a file of `size` bytes."""
    spares = running.spare_files
    for position in reversed(range(len(spares))):
        if spares[position][0] == size:
            return spares.pop(position)[1]
    if size > sum(spare_size for spare_size, _ in spares) / 16:
        spares.clear()  # the job has moved on to panels of another shape
    require_space(size, "Spilling a panel")
    folder = Scratch("panel")
    path = (folder.location / "rows").path
    with writing_to(path), open(path, "wb") as file:
        file.truncate(size)
    return folder


def _give_back(owner: "weakref.ref[Job]", n_losses: int, size: int, folder: Scratch) -> None:
    """Unless a worker has been lost since it was taken, which may still be reading or writing."""
    running = owner()
    if running is not None and not running.finished and running.dispatcher.n_losses == n_losses:
        running.spare_files.append((size, folder))

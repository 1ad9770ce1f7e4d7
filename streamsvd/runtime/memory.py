"""This process's large buffers: counted against the plan, reused, and lent to a cache."""

import ctypes
import math
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
import psutil
from numpy.typing import DTypeLike

from streamsvd.kernels.spans import Array

_CACHE_LINE = 64
_POOLED_FROM = 1 << 18
# From glibc's malloc.h, and its own default and greatest thresholds.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_USUAL_TOP_PAD = 1 << 17
_USUAL_MMAP_THRESHOLD, _LARGEST_FROM_THE_HEAP = 1 << 17, 1 << 25
_reusing: list[int] = []
_reusing_lock = threading.Lock()


class Pool:
    """Hands out aligned buffers and takes them back when their last view is dropped.

    Touching fresh memory costs more than most sweeps over it, so returned buffers are kept as
    spares. Spares and cached chunks give way whenever a new buffer would pass `capacity`,
    which the blocks that tasks work on may pass by `slack`. `outside` is the rest of the process's
    resident memory, as it was last measured.
    """

    def __init__(self) -> None:
        self.capacity = self.slack = self.outside = 0
        self.job: Hashable = None
        self._lock = threading.RLock()
        self._mapped = 0
        self._spares: list[mmap.mmap] = []
        self._cache: dict[tuple[Hashable, int], tuple[Array, Hashable]] = {}
        self._cached = 0

    def __reduce__(self) -> str:
        return "pool"  # a function that is sent to a worker uses the worker's own

    @property
    def resident(self) -> int:
        return self._mapped

    @property
    def pinned(self) -> int:
        """Bytes in use that cannot be given back."""
        return self._mapped - self._cached - sum(map(len, self._spares))

    def measure_outside(self) -> int:
        self.outside = _process(os.getpid()).memory_info().rss - self._mapped
        return self.outside

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """An uninitialised array that starts on a cache line."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _POOLED_FROM:
            raw = np.empty(size + _CACHE_LINE, np.uint8)
            skip = -raw.ctypes.data % _CACHE_LINE
            return raw[skip : skip + size].view(dtype).reshape(shape)
        buffer = self._take(size)
        owner = np.frombuffer(buffer, np.uint8)
        weakref.finalize(owner, self._spares.append, buffer).atexit = False
        return owner[:size].view(dtype).reshape(shape)

    def cached(self, owner: Hashable, index: int, load: Callable[[], Array]) -> Array:
        """Return a chunk from the cache, or `load` it and keep it if there is room.

        A job never evicts its own chunks for later ones: under a repeated scan, that would
        discard each chunk just before it is wanted again.
        """
        with self._lock:
            if (owner, index) in self._cache:
                chunk = self._cache[owner, index][0]
                self._cache[owner, index] = chunk, self.job
                return chunk
        chunk = load()
        with self._lock:
            if self._mapped > self.capacity and self._cache:
                oldest = next(iter(self._cache))
                if self._cache[oldest][1] != self.job:
                    self.forget(oldest[0])
                    self.shrink_to(self.capacity)
            if self._mapped <= self.capacity and (owner, index) not in self._cache:
                self._cache[owner, index] = chunk, self.job
                self._cached += _pooled_size(chunk)
        return chunk

    def forget(self, owner: Hashable) -> None:
        with self._lock:
            for key in [key for key in list(self._cache) if key[0] == owner]:
                self._evict(key)

    def shrink_to(self, size: float) -> None:
        """Give back spares, then cached chunks, until at most `size` bytes are held."""
        with self._lock:
            while self._mapped > size and (self._spares or self._cache):
                if self._spares:
                    self._mapped -= len(self._spares.pop(0))
                else:
                    self._evict(next(reversed(self._cache)))

    def keep_spares(self, size: float) -> None:
        self.shrink_to(self.pinned + self._cached + size)

    def _evict(self, key: tuple[Hashable, int]) -> None:
        if (entry := self._cache.pop(key, None)) is not None:
            self._cached -= _pooled_size(entry[0])

    def _take(self, size: int) -> mmap.mmap:
        with self._lock:
            # The latest spare is the likeliest to be in the processor's cache.
            largest = size * (2 if size > 1 << 24 else 1.125)
            for position in reversed(range(len(self._spares))):
                if size <= len(self._spares[position]) <= largest:
                    return self._spares.pop(position)
            # A small buffer is likely a task's block, but many small panels add up too.
            if size > 1 << 24:
                self.shrink_to(self.capacity - size)
            elif self._mapped + size > self.capacity:
                self.keep_spares(1 << 24)
                self.shrink_to(self.capacity + self.slack - size)
            self._mapped += size
        if sys.platform == "win32":
            return mmap.mmap(-1, size)
        buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(OSError, AttributeError):  # only Linux has huge pages
            buffer.madvise(mmap.MADV_HUGEPAGE)
        return buffer


@cache
def _process(number: int) -> psutil.Process:
    return psutil.Process(number)


def _pooled_size(array: Array) -> int:
    return array.nbytes if array.nbytes >= _POOLED_FROM else 0


def return_freed_memory() -> None:
    """Hand the allocators' free lists back to the system, where they stop counting as resident."""
    if "pyarrow" in sys.modules:
        sys.modules["pyarrow"].default_memory_pool().release_unused()
    if sys.platform == "linux":
        with suppress(AttributeError):  # only glibc has it
            ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def reusing_freed_memory(size: int) -> Iterator[None]:
    """In a task on a worker: let glibc keep up to `size` freed bytes for the next temporaries.

    Dask's nanny has it return each at once, and faulting them in again doubles NumPy's time.
    """
    nannys = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not nannys.isdigit() or (set_option := _mallopt()) is None:
        yield
        return
    with _reusing_lock:
        _reusing.append(size)
        set_option(_M_MMAP_THRESHOLD, min(size // 2, _LARGEST_FROM_THE_HEAP))
        set_option(_M_TRIM_THRESHOLD, size)
        # A thread's memory comes in heaps of 64 MB, and only padding keeps an emptied one.
        set_option(_M_TOP_PAD, size)
    try:
        yield
    finally:
        with _reusing_lock:
            _reusing.remove(size)
            if not _reusing:
                set_option(_M_MMAP_THRESHOLD, _USUAL_MMAP_THRESHOLD)
                set_option(_M_TOP_PAD, _USUAL_TOP_PAD)
                set_option(_M_TRIM_THRESHOLD, int(nannys))


@cache
def _mallopt() -> Callable[[int, int], int] | None:
    return getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None


pool = Pool()
"""This process's buffers. ``pool.empty(shape, dtype)`` gives an array that the plan counts."""

"""Getting a folder's files onto the disk while the rest are being computed, and off it again."""

import errno
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

# A flush mostly waits for the disk, and one at a time falls behind the writers.
_AT_ONCE = 8
_LEAST_PAUSE = 0.05
# Listing a folder of many files takes at most this share of the time.
_LISTING_SHARE = 0.05
# What some network and virtual filesystems answer.
_CANNOT_FLUSH_FOLDERS = (errno.EINVAL, errno.ENOTSUP, errno.EBADF)


@contextmanager
def flushing(folder: str) -> Iterator[None]:
    """When the block succeeds, every file in `folder` is on the disk, and so is its name."""
    done = threading.Event()

    def flush_early(file: str) -> None:
        if not done.is_set():
            _flush(file)

    def keep_up() -> None:
        flushed, pause = set[str](), _LEAST_PAUSE
        while not done.wait(pause):
            start = time.perf_counter()
            new = _whole_files(folder) - flushed
            pause = max((time.perf_counter() - start) / _LISTING_SHARE, _LEAST_PAUSE)
            list(threads.map(flush_early, new))
            flushed |= new

    with ThreadPoolExecutor(1 + _AT_ONCE) as threads:
        early = threads.submit(keep_up)
        try:
            yield
        finally:
            done.set()
            wait([early])
        early.result()  # the system reports a failed write only once
        # All of them, since a repeated task has replaced its files. Clean ones cost little.
        list(threads.map(_flush, _whole_files(folder)))
        list(threads.map(flush_folder, [place for place, _, _ in os.walk(folder)]))


def flush_folder(folder: str) -> None:
    """Put the names in `folder` on the disk, which flushing the files themselves does not do."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Windows opens no folder
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_FLUSH_FOLDERS:
            raise
    finally:
        os.close(descriptor)


def delete_files(folder: str) -> None:
    """Delete what can be of the files in `folder`. Each may wait for the disk, as a flush does."""
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        for file in _whole_files(folder):
            threads.submit(os.remove, file)


def _whole_files(folder: str) -> set[str]:
    return {
        os.path.join(place, name)
        for place, _, names in os.walk(folder)
        for name in names
        if not name.endswith(".partial")
    }


def _flush(file: str) -> None:
    with open(file, "r+b") as written:
        os.fsync(written.fileno())

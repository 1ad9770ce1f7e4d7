"""What a job would ask of the disk on a machine with no memory to spare. Linux only."""

import os
import resource
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil

from bench.harness import DATA, peak_bytes

SLOW_DISK = 500e6  # bytes a second


def drop_from_cache(folder):
    for file in Path(folder).rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError), open(file, "rb") as stream:
            os.fdatasync(stream.fileno())  # only clean pages can be dropped
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measured(work, memory_limit, stores=(), cold=True):
    """Call `work`. If `cold`, scratch and the `stores` leave the page cache before every stage.

    Returns the figures, in which the bytes are the system's own count, and what `work` returned.
    """
    import streamsvd as ss
    from streamsvd.runtime.progress import Progress

    start, process = Progress.start, psutil.Process()

    def cold_start(*arguments):
        for folder in (scratch, *stores) if cold else ():
            drop_from_cache(folder)
        start(*arguments)

    with (
        tempfile.TemporaryDirectory(dir=DATA) as scratch,
        ss.config(memory_limit=memory_limit, scratch=scratch),
        mock.patch.object(Progress, "start", cold_start),
    ):
        before, began = process.io_counters(), time.perf_counter()
        found = work()
        figures, after = {"seconds": time.perf_counter() - began}, process.io_counters()
    # Now, because checking the answer is not held to the limit.
    figures["peak_mb"] = peak_bytes(resource.getrusage(resource.RUSAGE_SELF)) / 1e6
    if cold:
        read, written = after.read_bytes - before.read_bytes, after.write_bytes - before.write_bytes
        figures |= {"GB_read": read / 1e9, "GB_written": written / 1e9}
        figures["seconds_to_move_them_at_500_MB/s"] = (read + written) / SLOW_DISK
    return figures, found

"""One writer at a time for a store or a checkpoint."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from streamsvd.errors import StoreError
from streamsvd.runtime.disks import writing_to
from streamsvd.runtime.location import Location

LOCK_SUFFIX = ".streamsvd-lock"


@contextmanager
def exclusive(location: Location) -> Iterator[None]:
    """Hold the lock beside `location`, or raise `StoreError` if someone else does.

    A local lock ends with its process. One on an object store has to be deleted after a crash.
    """
    lock = location.with_suffix(LOCK_SUFFIX)
    busy = f"Another writer is at work on {location}. Wait for it, or use another place."
    if lock.is_local:
        import filelock

        Location(os.path.dirname(lock.path)).make_folder()
        held = filelock.FileLock(lock.path, blocking=False, thread_local=False)
        try:
            with writing_to(lock.path):
                held.acquire()
        except filelock.Timeout:
            raise StoreError(busy) from None
        try:
            yield
        finally:
            with suppress(OSError):
                os.remove(lock.path)
            held.release()
        return
    try:
        lock.filesystem.pipe_file(lock.path, b"locked", mode="create")
    except FileExistsError:
        raise StoreError(f"{busy} If that writer has died, delete {lock}.") from None
    try:
        yield
    finally:
        lock.remove()

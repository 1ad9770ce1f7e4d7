"""Saying which disk is full."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from streamsvd.errors import ResourceError
from streamsvd.runtime.machine import mount_of


@contextmanager
def writing_to(path: str) -> Iterator[None]:
    """A failed write names no file, and a job may be writing to three disks."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        path = str(error.filename or path)
        disk = "The storage" if "://" in path else f"The disk at {mount_of(path)[0]}"
        problem = "filled up" if error.errno == errno.ENOSPC else "reached your quota"
        raise ResourceError(
            f"{disk} {problem} while {path} was written. Make room, or use another disk."
        ) from None

"""Settings for the processes of a pool, such as joblib's, which does not pass them on.

A pool's processes outlive the call that started them, so their environment would be out of date.
They read what their parent has set now from a small file of its own.
"""

import atexit
import json
import multiprocessing
import os
import re
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import psutil

_lock = threading.Lock()


def bequeath(settings: Mapping[str, Any]) -> None:
    """Make `settings`, which must hold no secret, those of this process's children."""
    with _lock, suppress(OSError):  # a process with no temporary folder can still work alone
        file = _file_of(os.getpid())
        if not settings:
            file.unlink(missing_ok=True)
            return
        handle, unfinished = tempfile.mkstemp(prefix=file.name, dir=file.parent)
        try:
            with open(handle, "w") as stream:
                json.dump(settings, stream)
            os.replace(unfinished, file)
        finally:
            Path(unfinished).unlink(missing_ok=True)


def inherited() -> dict[str, Any]:
    """What the process that started this one through `multiprocessing` or joblib has set."""
    parent = multiprocessing.parent_process()
    if parent is not None and parent.pid is not None:
        with suppress(OSError, psutil.Error), open(_file_of(parent.pid)) as stream:
            # Anyone can put a file in the temporary folder.
            if os.name != "posix" or os.fstat(stream.fileno()).st_uid == os.getuid():
                return dict(json.load(stream))
    return {}


def pool_size() -> int:
    """How many processes like this one its parent runs, or 1 outside a pool."""
    return 1 if multiprocessing.parent_process() is None else _siblings(int(time.monotonic()))


@lru_cache(maxsize=1)
def _siblings(second: int) -> int:
    """Listing the machine's processes is too slow to do for every job."""
    own, count = psutil.Process(), 0
    for process in psutil.Process(own.ppid()).children():
        with suppress(psutil.Error):
            count += _command(process) == _command(own)
    return max(count, 1)


def _command(process: psutil.Process) -> str:
    """The commands of a pool's processes differ only in their numbers."""
    return re.sub(r"\d+", "", " ".join(process.cmdline()))


def _file_of(pid: int) -> Path:
    started = round(psutil.Process(pid).create_time())  # the ids of processes are reused
    return Path(tempfile.gettempdir(), f"streamsvd-settings-{pid}-{started}")


atexit.register(bequeath, {})

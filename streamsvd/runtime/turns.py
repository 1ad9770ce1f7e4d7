"""Calls from several threads share one memory limit by taking turns."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE = 2.0
_IDLE_SHARE = 0.1


class Turns:
    """A lock that is given up for lost if the process falls idle while someone holds it.

    The holder may then be waiting for the very call that wants a turn, as when a user's operator
    or learner calls us from threads of its own.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @contextmanager
    def take(self) -> Iterator[None]:
        while True:
            lock, before = self._lock, time.process_time()
            if lock.acquire(timeout=_PATIENCE):
                break
            if lock is self._lock and time.process_time() - before < _IDLE_SHARE * _PATIENCE:
                self._lock = threading.Lock()
        try:
            yield
        finally:
            lock.release()

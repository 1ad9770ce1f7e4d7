"""Ctrl-C that is never lost. Python drops what is raised within a finalizer or a collection."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def remembering_interrupts() -> Iterator[list[BaseException]]:
    """A list of the interrupts that were dropped. One that is still there is raised at the end."""
    dropped: list[BaseException] = []
    if threading.current_thread() is not threading.main_thread():  # signals go only to that
        yield dropped
        return
    report = sys.unraisablehook

    def remember(unraisable: Any) -> None:
        if isinstance(unraisable.exc_value, KeyboardInterrupt | SystemExit):
            dropped.append(unraisable.exc_value.with_traceback(None))
        else:
            report(unraisable)

    sys.unraisablehook = remember
    try:
        yield dropped
    finally:
        sys.unraisablehook = report
    if dropped:
        raise dropped.pop()

"""A fit that stops before its long passes, having made every refusal that its survey allows."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Rehearsal:
    """The most bytes that any stage needs at once, and the passes still to come."""

    memory: int = 0
    passes: str = ""


class _Rehearsed(Exception):
    pass


_current: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)


def rehearse(fit: Callable[[], object]) -> Rehearsal:
    rehearsal = Rehearsal()
    token = _current.set(rehearsal)
    try:
        with suppress(_Rehearsed):
            fit()
    finally:
        _current.reset(token)
    return rehearsal


def note_need(size: int) -> None:
    if rehearsal := _current.get():
        rehearsal.memory = max(rehearsal.memory, size)


def end_if_rehearsing(passes: str) -> None:
    """A fit calls this once it is known to have room, with the passes that it would go on to."""
    if rehearsal := _current.get():
        rehearsal.passes = passes
        raise _Rehearsed

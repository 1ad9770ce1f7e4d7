"""Sources that are read from a copy, which is made when it is first needed."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from numpy.typing import DTypeLike

from streamsvd.errors import ResourceError
from streamsvd.operators.dense.cells import DENSE
from streamsvd.operators.products import multiply
from streamsvd.operators.source import CellReader, EntryReader, Source, Traits, Walk
from streamsvd.runtime.scheduler import job
from streamsvd.storage.arrays import Panel

Original = TypeVar("Original", bound=Source)
_in_passing = ContextVar("streamsvd_in_passing", default=False)


@contextmanager
def in_passing() -> Iterator[None]:
    """Reads that serve a copy of the whole, for which it would not pay to copy its parts first."""
    token = _in_passing.set(True)
    try:
        yield
    finally:
        _in_passing.reset(token)


class _Made(list[Source]):
    """A copy that may be in scratch. Tasks use it, but a pickle makes its own."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Made, ()

    def by_reference(self) -> tuple[Any, ...]:
        return _Made, (list(self),)


class Deferred(Source):
    """The source that `make` gives, once. Products come from `lazy` instead, if there is one."""

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        make: Callable[[], Source],
        traits: Traits = DENSE,
        lazy: Source | None = None,
    ) -> None:
        super().__init__(shape, dtype, traits)
        self._make, self._lazy, self._flipped = make, lazy, False
        self._made = _Made()  # shared with the transpose

    @property
    def T(self) -> Source:
        transpose = copy.copy(self)
        transpose.shape, transpose._flipped = self.shape[::-1], not self._flipped
        return transpose

    @property
    def lazy(self) -> Source | None:
        return self._lazy and self._turned(self._lazy)

    def cells(self, walk: Walk) -> CellReader:
        return self.current().cells(walk)

    def entries(self, walk: Walk) -> EntryReader:
        return self.current().entries(walk)

    def product(self, X: Panel) -> Panel:
        return multiply(self.lazy or self.current(), X)

    def known_sums(self, power: int) -> Panel | None:
        return None if (lazy := self.lazy) is None else lazy.known_sums(power)

    def current(self) -> Source:
        if not self._made:
            self._made.append(self._make())
        return self._turned(self._made[0])

    def _turned(self, A: Source) -> Source:
        return A.T if self._flipped else A


class CopiedOnReturn(Deferred):
    """`A`, which is dear to read. A job that comes back to it makes a copy, and reads that.

    The copy ends with the job, since `A` may be a view of an array that its owner changes.
    """

    def __init__(self, A: Original, make_copy: Callable[[Original], Source]) -> None:
        super().__init__(A.shape, A.stored, partial(make_copy, A), A.traits, A)
        self.A: Source = A

    def product(self, X: Panel) -> Panel:
        return multiply(self.current(), X)

    def current(self) -> Source:
        with job("copy") as running:
            copies = running.copies
            if not _in_passing.get():
                if self.A not in copies:
                    copies[self.A] = None
                elif copies[self.A] is None:
                    copies[self.A] = self.A
                    with suppress(ResourceError):  # with no room, the work is only slower
                        copies[self.A] = self._make()
            return self._turned(copies.get(self.A) or self.A)

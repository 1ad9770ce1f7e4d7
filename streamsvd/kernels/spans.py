"""The array type, and arithmetic on spans: slices with explicit bounds."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]


def length(span: slice) -> int:
    return int(span.stop - span.start)


def cut(span: slice, step: int) -> list[slice]:
    return [slice(low, min(low + step, span.stop)) for low in range(span.start, span.stop, step)]


def within(part: slice, whole: slice) -> slice:
    """`part`, counted from the start of `whole`."""
    return slice(part.start - whole.start, part.stop - whole.start)

"""The array type, and arithmetic on spans: slices with explicit bounds."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
"""A NumPy array of any dtype."""


def length(span: slice) -> int:
    return int(span.stop - span.start)


def cut(span: slice, step: int) -> list[slice]:
    return [slice(low, min(low + step, span.stop)) for low in range(span.start, span.stop, step)]


def within(part: slice, whole: slice) -> slice:
    """`part`, counted from the start of `whole`."""
    return slice(part.start - whole.start, part.stop - whole.start)


def overlaps(edges: Array, span: slice) -> Iterator[tuple[int, slice, slice]]:
    """For each interval between `edges` that meets `span`: its number, what they share, itself."""
    first, last = np.searchsorted(edges, (span.start, span.stop - 1), "right") - 1
    for number, (low, high) in enumerate(pairwise(edges[first : last + 2].tolist()), int(first)):
        if length(shared := slice(max(low, span.start), min(high, span.stop))) > 0:
            yield number, shared, slice(low, high)

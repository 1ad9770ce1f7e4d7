"""Digits that would not survive as a number: codes such as 007, and very long integers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamsvd.kernels.spans import Array
from streamsvd.operators.table.rows import EXACT_INTEGERS

# Text is searched in pieces whose temporary arrays stay in the processor's cache.
_CACHED_BYTES = 1 << 16


def first_code(strings: Any) -> str | None:
    """The first of these Arrow strings whose digits a float64 would change."""
    if not len(strings):
        return None
    strings = pc.ascii_trim_whitespace(strings)
    maybe = pc.or_(pc.starts_with(strings, "0"), pc.greater(pc.binary_length(strings), 15))
    strings = strings.filter(maybe)
    for found in strings.filter(pc.match_substring_regex(strings, r"^(0\d+|[+-]?\d{16,300})$")):
        code: str = found.as_py()
        if code.startswith("0") or float(code) != int(code):
            return code
    return None


def maybe_codes(
    fields: Mapping[str, Any], names: Sequence[str], content: bytes, separator: str
) -> list[str]:
    """Those of `names`, parsed from `content` as numbers, whose spelling needs a second look."""
    if names and (padded := _count_padded(content, separator)):
        for column in fields.values():
            if column.type == pa.string():
                zeros = column.filter(pc.starts_with(column, "0"))
                codes = pc.and_(pc.ascii_is_decimal(zeros), pc.not_equal(zeros, "0"))
                padded -= pc.sum(codes).as_py() or 0
        if padded:
            return list(names)
    return [name for name in names if _is_beyond_exact(fields[name])]


def _is_beyond_exact(numbers: Any) -> bool:
    # The buffers are read as they are, since `to_numpy` would import pandas, and copy for a gap.
    return any(
        (np.abs(np.frombuffer(part.buffers()[1], float, len(part))) >= EXACT_INTEGERS).any()
        for part in numbers.chunks
        if len(part)
    )


def _count_padded(content: bytes, separator: str) -> int:
    """How many words such as 007 a block of lines has. This costs a fraction of parsing it."""
    text, count = np.frombuffer(content, np.uint8), 0

    def is_edge(some: Array) -> Array:
        return np.asarray((some <= ord('"')) | (some == ord(separator)))

    def is_digit(some: Array) -> Array:
        return some - np.uint8(ord("0")) < 10

    found = [np.flatnonzero(re.match(rb"0\d", content) is not None)]
    for start in range(0, len(text), _CACHED_BYTES):
        some = text[start : start + _CACHED_BYTES + 2]
        begins = (some[1:-1] == ord("0")) & is_digit(some[2:]) & is_edge(some[:-2])
        if begins.any():
            found.append(start + 1 + np.flatnonzero(begins))
    ends = np.concatenate(found) + 2
    while len(ends):
        following = text[ends]
        count += int(np.count_nonzero(is_edge(following)))
        ends = ends[is_digit(following)] + 1
    return count

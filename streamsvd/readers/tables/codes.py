"""Digits that would not survive as a number: codes such as 007, and very long integers."""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from streamsvd.operators.table.rows import EXACT_INTEGERS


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


def is_beyond_exact(numbers: Any) -> bool:
    ends = pc.min_max(numbers).as_py().values()
    return any(abs(end or 0) >= EXACT_INTEGERS for end in ends)


def may_hold_padded_digits(content: bytes, separator: str) -> bool:
    """Whether a block has a field such as 007. This costs a fraction of parsing it."""
    text = np.frombuffer(b"\n" + content + b"\n", np.uint8)
    is_edge = (text <= ord('"')) | (text == ord(separator))
    is_digit = text - np.uint8(ord("0")) < 10
    ends = np.flatnonzero(is_edge[:-2] & (text[1:-1] == ord("0")) & is_digit[2:]) + 3
    while len(ends):
        if is_edge[ends].any():
            return True
        ends = ends[is_digit[ends]] + 1
    return False

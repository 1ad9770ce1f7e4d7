"""How numbers, and the gaps among them, are spelled in text."""

import re
from typing import Any

import numpy as np

from streamsvd.kernels.spans import Array

#: What stands for a missing value among numbers.
MISSING_NUMBERS = (
    *("", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN"),
    *("null", "NULL", "None", ".", "?", "\\N"),
)
#: Numbers as people spell them: with either decimal mark, thousands, a currency or a percent sign.
LIKE_A_NUMBER = (
    r"^['(+\-\x{2212}$€£ ]*(\d+|\d{1,3}([.,'\x{2019}\x{a0}\x{202f} ]\d{3})+)([.,]\d+)?"
    r"([eE][+-]?\d+)?[\x{a0} ]?[%€)-]?$"
)


def number_pattern(marks: str) -> str:
    """A finite number with one of `marks` as its decimal mark, for Python and for Arrow."""
    return f"[+-]?([0-9]+([{marks}][0-9]*)?|[{marks}][0-9]+)([eE][+-]?[0-9]+)?"


_NUMBER = re.compile(number_pattern(".,"))


def is_number(field: str) -> bool:
    """Whether a field is a number with a point or a comma. A last comma is a separator."""
    return _NUMBER.fullmatch(field) is not None and field[-1] != ","


def decimal_numbers(strings: Any) -> Array:
    """Arrow strings as float64, with NaN for those that are not numbers."""
    import pyarrow as pa
    import pyarrow.compute as pc

    try:
        numbers = strings.cast(pa.float64())
    except pa.ArrowInvalid:
        valid = pc.match_substring_regex(strings, f"^{number_pattern('.')}$")
        numbers = pc.if_else(valid, pc.ascii_ltrim(strings, "+"), None).cast(pa.float64())
    return np.asarray(numbers.to_numpy(zero_copy_only=False))

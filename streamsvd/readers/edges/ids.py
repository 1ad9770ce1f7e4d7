"""What text and columns share: how ids are spelt, and how many bad lines may be skipped."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streamsvd.errors import InputError
from streamsvd.ingest.parts import text_buffers
from streamsvd.kernels.parsing_wholes import read_wholes
from streamsvd.kernels.spans import Array
from streamsvd.readers.edges.samples import FirstRows
from streamsvd.readers.text.numbers import MISSING_NUMBERS, is_number

SKIP_ADVICE = "Correct it, or pass on_bad_lines='skip'."
TOO_MANY_ADVICE = "So many lines cannot be read that the columns may not be what they seem."

SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")

_NULLS = (*MISSING_NUMBERS, *SPREADSHEET_ERRORS, "-", "none", "Null", "nil", "inf", "-inf", "Inf")
_NEVER_A_NAME = "\\N"


def numeric_ends(sample: FirstRows, columns: Sequence[int]) -> list[bool]:
    """For each column, whether it starts with numbers, among which a word like NA is a gap."""
    rows = sample.rows[:-1] or sample.rows  # the last may be a footer
    some = any(is_number(row[at]) for row in rows for at in columns)
    return [some and all(is_number(row[at]) or row[at] in _NULLS for row in rows) for at in columns]


def null_ids(text: Any, numeric: bool) -> Array:
    """Which of these Arrow strings stand for a missing id."""
    import pyarrow as pa
    import pyarrow.compute as pc

    found = (
        pc.is_in(text, pa.array(_NULLS, text.type)) if numeric else pc.equal(text, _NEVER_A_NAME)
    )
    return np.asarray(found)


def one_spelling(text: Any, decimal_comma: bool) -> tuple[Any, Array]:
    """Arrow strings with ``2.0`` as ``2``, or int64 if all are whole; and which are not whole."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if decimal_comma:  # three zeros may be thousands
        text = pc.replace_substring_regex(text, r"^(-?\d+),00?$", r"\1")
    numbers, whole = np.empty(len(text), np.int64), np.empty(len(text), bool)
    offsets, content = text_buffers(text)
    respelt = read_wholes(offsets, np.require(content, requirements="W"), numbers, whole)
    if whole.all():
        return numbers, ~whole
    if respelt:
        text = pc.if_else(whole, pa.array(numbers).cast(text.type), text)
    return text, ~whole


def too_many(bad: int, good: int) -> bool:
    """Whether so large a share of lines is bad that the rest cannot be trusted."""
    return bad > good or (bad > 2 and 10 * bad > bad + good)


def require_few_skipped(place: object, counts: Mapping[str, int]) -> None:
    bad, good = counts.get("bad_lines", 0), counts.get("records", 0)
    if too_many(bad, good):
        raise InputError(
            f"{place}: {bad:,} of {bad + good:,} lines cannot be read, which is too many to skip. "
            "Read it without on_bad_lines= to see why, and correct or filter it first."
        )

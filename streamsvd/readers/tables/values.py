"""Whether a column of a text file holds numbers, words, or something to ask about."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamsvd.operators.table.rows import altered_digits
from streamsvd.readers.tables.codes import first_code
from streamsvd.readers.tables.layout import TableLayout
from streamsvd.readers.text.numbers import LIKE_A_NUMBER, MISSING_NUMBERS, number_pattern

_TRUE, _FALSE = ("true", "True", "TRUE"), ("false", "False", "FALSE")
# A column with this share of numbers, and no more distinct words, was meant as numbers.
_MOSTLY, _FEW_WORDS = 0.75, 8
# Characters. A longer value is no misspelt number, and a message cuts it short.
_LONGEST_SHOWN = 40


@dataclass(frozen=True)
class Words:
    """Of a column's values: how many there are and look like numbers, and some that do not.

    `code` is a value whose digits would change if it were read as a number.
    """

    filled: int = 0
    like_numbers: int = 0
    words: frozenset[str] = frozenset()
    example: str = ""
    file: str = ""
    code: str = ""

    def __add__(self, other: "Words") -> "Words":
        words = self.words if len(self.words) > _FEW_WORDS else self.words | other.words
        counts = self.filled + other.filled, self.like_numbers + other.like_numbers
        first = self if self.example else other
        return Words(*counts, words, first.example, first.file, self.code or other.code)

    @property
    def is_doubtful(self) -> bool:
        return self.like_numbers >= _MOSTLY * self.filled and len(self.words) <= _FEW_WORDS


def doubts_about(words: dict[str, Words]) -> dict[str, str]:
    """The error for each column that was kept as text, but may have been meant as numbers."""
    codes = {name: tally.code for name, tally in words.items() if tally.code and not tally.example}
    return {name: altered_digits(name, code) for name, code in codes.items()} | {
        name: f"Column {name!r} is mostly numbers, but {tally.example[:_LONGEST_SHOWN]!r} in "
        f"{tally.file} is not one. {_advice(tally.example)} If the column is text, read the table "
        f"with text={[name]}."
        for name, tally in words.items()
        if tally.example and tally.is_doubtful
    }


def _advice(example: str) -> str:
    if grouped := re.fullmatch(r"[+-]?\d{1,3}([,.'\s])\d{3}(\1\d{3})*([.,]\d+)?", example):
        mark = grouped[1].strip() or " "
        advice = f"If {mark!r} sets off thousands, read the table with thousands={mark!r}."
        is_decimal = re.fullmatch(r"[+-]?\d+[,.]\d+", example)
        return advice + f" If it is the decimal mark, pass decimal={mark!r}." * bool(is_decimal)
    if len(example) > _LONGEST_SHOWN:
        return "If it is in the wrong column, mend its row."
    if re.search("[1-9]", example):
        return "If it is a number, remove its unit or sign, or give the decimal= mark."
    return f"If that means a missing value, read the table with missing={[example]}."


def as_numbers(
    strings: Any, layout: TableLayout, is_text: bool, is_amount: bool
) -> tuple[Any, Words]:
    """`strings` as numbers, or None and their tally. Numbers are not wanted if `is_text`."""
    values = nulled(strings, MISSING_NUMBERS)
    if layout.thousands:
        mark = "[ \xa0\u202f]" if layout.thousands == " " else re.escape(layout.thousands)
        grouped = pc.match_substring_regex(values, rf"^[+-]?\d{{1,3}}({mark}\d{{3}})+($|\D)")
        values = pc.if_else(grouped, pc.replace_substring_regex(values, mark, ""), values)
    counts = pc.value_counts(values.drop_null())
    distinct, repeats = counts.field("values"), counts.field("counts")
    pattern = f"^(?i)({number_pattern(layout.decimal)}|[+-]?inf(inity)?)$"
    flags = pc.is_in(distinct, pa.array(_TRUE + _FALSE))
    numeric = pc.match_substring_regex(distinct, pattern)
    # Among amounts, FALSE may mean "none" as well as 0.
    is_boolean = pc.any(flags).as_py() and _are_bits(distinct.filter(numeric))
    understood = pc.or_(numeric, flags) if is_boolean else numeric
    wrong = distinct.filter(pc.invert(understood))
    code = None if is_amount or len(wrong) else first_code(distinct)
    if len(wrong) or is_text or code:
        alike = pc.match_substring_regex(distinct, LIKE_A_NUMBER)
        counted = len(values) - values.null_count, pc.sum(repeats.filter(alike)).as_py() or 0
        words = frozenset(distinct.filter(pc.invert(alike))[: _FEW_WORDS + 1].to_pylist())
        example = wrong[0].as_py() if len(wrong) else ""
        return None, Words(*counted, words, example, str(layout.file), code or "")
    if is_boolean:
        for spellings, number in ((_TRUE, "1"), (_FALSE, "0")):
            values = pc.if_else(pc.is_in(values, pa.array(spellings)), number, values)
    return pc.replace_substring(values, layout.decimal, ".").cast(pa.float64()), Words()


def plain_numbers(strings: Any, layout: TableLayout, is_amount: bool) -> Any:
    """The cells of several columns as numbers, or None if any column needs a look of its own."""
    if layout.decimal == "." and not layout.thousands:
        values = nulled(strings, MISSING_NUMBERS)
        with suppress(pa.ArrowInvalid):
            numbers = values.cast(pa.float64())
            return numbers if is_amount or not first_code(values) else None
    return as_numbers(strings, layout, False, is_amount)[0]


def _are_bits(numbers: Any) -> bool:
    return bool(pc.all(pc.match_substring_regex(numbers, r"^[01]([.,]0*)?$"), min_count=0).as_py())


def nulled(strings: Any, markers: Sequence[str]) -> Any:
    return pc.if_else(pc.is_in(strings, pa.array(markers)), pa.scalar(None, pa.string()), strings)

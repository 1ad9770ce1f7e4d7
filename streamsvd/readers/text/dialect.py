"""How a delimited text file is spelled, judged from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Sequence

from streamsvd.errors import InputError
from streamsvd.readers.text.numbers import is_number

# Stands for any run of spaces and tabs.
WHITESPACE = " "
# Of MovieLens, and for edge lists only.
DOUBLE_COLON = "::"

# The likelier a character is to occur within a field, the later it comes.
_SEPARATORS = ("\t", ";", "|", ",", WHITESPACE)
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "whitespace": WHITESPACE, "\\s+": WHITESPACE}


def checked_separator(sep: str) -> str:
    """The character that a user's `sep` argument means."""
    separator = _SEPARATOR_NAMES.get(sep, sep)
    if not (isinstance(separator, str) and re.fullmatch(r'(?![\w"])[\x01\t\x1c-~]', separator)):
        raise InputError(
            f"sep must be one punctuation character, 'tab' or 'whitespace', not {sep!r}."
        )
    return separator


def split_fields(line: str, separator: str) -> list[str]:
    """The fields of one line, without their quotes and the spaces around them."""
    if separator == DOUBLE_COLON:
        return [field.strip(" \t") for field in line.split(separator)]
    if separator == WHITESPACE:
        line = line.replace("\t", " ").strip(" ")
    try:
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # a field too long for the csv module
        fields = [line]
    return [field.strip(" \t") for field in fields]


def filled_width(fields: Sequence[str]) -> int:
    """How many fields there are, not counting empty ones at the end."""
    width = len(fields)
    while width and not fields[width - 1]:
        width -= 1
    return width


def is_blank(line: str) -> bool:
    """Whether a line is empty, or is a spreadsheet's empty row."""
    return not line.strip(' \t,;|"')


def usual_width(rows: Sequence[Sequence[str]]) -> int:
    """The commonest number of fields. A tie goes to later rows, since titles come first."""
    return Counter(map(len, reversed(rows))).most_common(1)[0][0]


def find_separator(lines: Sequence[str]) -> str:
    """The separator that cuts most of `lines` into the same number of fields, two or more.

    `lines` holds no comments or blank lines. With a single column, the answer is a comma.
    """
    text = "\n".join(lines)
    scores = {",": (0.0, False)}
    for separator in _SEPARATORS:
        if separator in text or (separator == WHITESPACE and "\t" in text):
            rows = [split_fields(line, separator) for line in lines]
            rows = [row for row in rows if filled_width(row) > 1]
            if rows:
                width = usual_width(rows)
                regular = [row for row in rows if len(row) == width]
                all_numbers = all(map(is_number, filter(None, regular[-1])))
                # Rows of other widths count for half, so that a bad line is reported as one.
                scores.pop(separator, None)
                scores[separator] = len(rows) + len(regular), all_numbers
    best = max(score for score, _ in scores.values())
    # A title or a bad line must not hand the choice to spaces that are within fields.
    slack = 2 * min(len(lines) // 4, 3)
    close = [sep for sep, (score, _) in scores.items() if score and score >= best - slack]
    numeric = [separator for separator in close if scores[separator][1]]
    if numeric:
        return max(numeric, key=lambda separator: scores[separator][0])
    return close[0] if close else ","

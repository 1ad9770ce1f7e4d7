"""The one sniffer: a file's first rows, and how much the top one looks like a header."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

from streamsvd.errors import InputError
from streamsvd.readers.text.dialect import checked_separator, find_separator, is_blank, split_fields
from streamsvd.readers.text.files import InputFile
from streamsvd.readers.text.lines import Line, line_error
from streamsvd.readers.text.numbers import is_number

Row = list[str]

#: Lines above the data that may be titles or a header.
MOST_TITLES = 10
# The lines by which a file is judged. Once they pass these bytes, the lesser number will do.
_MOST_LINES, _LEAST_LINES, _MOST_BYTES = 200, 9, 1 << 20
_LINE_0 = Line(0, 0, 0, "")
_EXCEL_HINT = re.compile(r'"?sep=(\W)"?')


@dataclass
class Head:
    """The first `lines` of a file that are neither skipped, comments nor blank, and their `rows`.

    Attributes
    ----------
    sep
        The separator, if the user or the file stated it.
    terminator
        A character that ends each line without being part of its last field, or nothing.
    skipped
        The last of the lines that were skipped unread. If there are none, it is line 0.
    """

    file: InputFile
    sep: str | None
    separator: str = ","
    terminator: str = ""
    skipped: Line = _LINE_0
    lines: list[Line] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    comments: list[Line] = field(default_factory=list)
    blanks: list[Line] = field(default_factory=list)

    def split(self, terminators: str = "", maybe_comments: str = "") -> None:
        """Find the separator and any of the `terminators`, and cut the lines into rows.

        Lines that start with one of `maybe_comments` have no say in the separator.
        """
        texts = [line.text for line in self.lines]
        ends = {text.rstrip(" \t")[-1] for text in texts[min((len(texts) - 1) // 2, MOST_TITLES) :]}
        mark = ends.pop() if len(ends) == 1 and ends <= set(terminators) else ""
        bare = [text.rstrip(" \t").removesuffix(mark) for text in texts] if mark else texts
        sure = [text for text in bare if not text.startswith(tuple(maybe_comments))]
        self.separator = self.sep or find_separator(sure or bare)
        self.terminator = "" if mark == self.separator else mark
        self.rows = [
            split_fields(text, self.separator) for text in (bare if self.terminator else texts)
        ]

    def counts_to(self, number: int) -> Counter[str]:
        """The kinds of line down to line `number`, where the data begins."""
        passed = {"comments": self.comments, "blank_lines": self.blanks}
        counts = Counter(kind for kind in passed for line in passed[kind] if line.number <= number)
        return counts + Counter(header_lines=number - counts.total())

    def error(self, row: int, problem: str) -> InputError:
        return line_error(self.file, self.lines[row].number, self.lines[row].text, problem)


def read_head(
    file: InputFile,
    lines: Iterable[Line],
    sep: str | None,
    skip_lines: int = 0,
    comment_marks: str = "",
) -> Head:
    """Take the first of a file's `lines`. The caller then has them `split`, if there are any."""
    head, size = Head(file, sep and checked_separator(sep)), 0
    for line in lines:
        if line.number == 1:  # a byte-order mark is no part of the line
            head.skipped = replace(_LINE_0, stop=line.start)
        if line.number <= skip_lines:
            head.skipped = line
        elif is_blank(line.text):
            head.blanks.append(line)
        elif line.text.lstrip(" \t").startswith(tuple(comment_marks)):
            head.comments.append(line)
        elif not head.lines and (hint := _EXCEL_HINT.fullmatch(line.text)):
            head.skipped, head.sep = line, head.sep or checked_separator(hint[1])
        else:
            head.lines.append(line)
            size += len(line.text)
            if len(head.lines) >= (_MOST_LINES if size < _MOST_BYTES else _LEAST_LINES):
                break
    return head


class HeaderSigns(IntEnum):
    """How much a row looks like column names. Each reader says how much is enough for it."""

    #: Only numbers and gaps.
    NONE = 0
    #: Numbers beside words, or rising whole numbers, as years and positions are.
    FAINT = 1
    #: Only words, above words.
    WORDS = 2
    #: Some numbers, but a word above a column of numbers; or the numbering that pandas writes.
    LIKELY = 3
    #: Only words, one of them above a column of numbers.
    SURE = 4


def header_signs(top: Row, below: Sequence[Row], gaps: Sequence[str] = ("",)) -> HeaderSigns:
    """Judge `top` by the rows `below` it, none of which is shorter. `gaps` are missing values."""

    def is_value(field: str) -> bool:
        return is_number(field) or field in gaps

    above_numbers = any(
        not is_value(name) and any(map(is_number, column)) and all(map(is_value, column))
        for name, *column in zip(top, *below, strict=False)
    )
    if not any(map(is_number, top)):
        return HeaderSigns.SURE if above_numbers else HeaderSigns.WORDS
    if above_numbers or top == ["", *map(str, range(len(top) - 1))]:
        return HeaderSigns.LIKELY
    counted = [int(name) for name in top if name.isdecimal()]
    rising = len(counted) == len(top) > 1 and counted == sorted(set(counted))
    alike = all(value.isdecimal() for row in below for value in row)
    if all(map(is_value, top)) and not (rising and (not alike or counted[-1] == len(top) - 1)):
        return HeaderSigns.NONE
    return HeaderSigns.FAINT


def ask_for_header(head: Head, row: int) -> InputError:
    return head.error(row, "This may be column names or data. Pass header=True or header=False.")

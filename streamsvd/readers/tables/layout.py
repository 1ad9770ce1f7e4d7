"""How a table in a text file is laid out, judged from its first lines."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from streamsvd.errors import InputError
from streamsvd.readers.text.dialect import (
    WHITESPACE,
    checked_separator,
    count_titles,
    filled_width,
    find_separator,
    is_blank,
    is_number,
    split_fields,
    usual_width,
)
from streamsvd.readers.text.files import InputFile
from streamsvd.readers.text.lines import Line, head_lines, line_error

#: What stands for a missing value among numbers.
MISSING_NUMBERS = (
    *("", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN"),
    *("null", "NULL", "None", ".", "?", "\\N"),
)
NOT_UTF8 = "This is not UTF-8. Pass the encoding, such as encoding='cp1252'."
LONGEST_ROW = 1 << 23
_HEAD_LINES, _HEAD_BYTES = 60, 1 << 20


@dataclass(frozen=True)
class TextOptions:
    """The arguments of `read_table` that concern text files."""

    sep: str | None
    header: bool | None
    decimal: str | None
    thousands: str | None
    missing: tuple[str, ...]


@dataclass(frozen=True)
class TextLayout:
    """`names` has an entry for each field, which is empty for padding. Rows begin at `first`.

    `quotes_text` says that the writer quotes all text, as R does, so a bare NA is missing.
    """

    file: InputFile
    separator: str
    decimal: str
    thousands: str | None
    names: tuple[str, ...]
    row_names: bool
    quotes_text: bool
    first: Line


def find_layout(file: InputFile, options: TextOptions) -> TextLayout:
    lines = list(islice(_records(head_lines(file, LONGEST_ROW)), _HEAD_LINES))
    hint = re.fullmatch(r'"?sep=(.)"?', lines[0].text) if lines else None  # Excel's convention
    lines = lines[bool(hint) :]
    if not lines:
        raise InputError(f"{file} has no rows.")
    sep = options.sep or (hint and hint[1])
    separator = checked_separator(sep) if sep else _separator([line.text for line in lines])
    while len(lines) > 1 and _is_comment(lines[0], lines[1], separator):
        del lines[0]
    rows = [split_fields(line.text, separator) for line in lines]
    titles = _count_titles(rows)
    lines, rows = lines[titles:], rows[titles:]
    # R leaves out the name of its column of row names.
    if len(rows) > 1 and all(len(row) == len(rows[0]) + 1 and row[-1] for row in rows[1:]):
        rows[0] = ["", *rows[0]]
    header = _has_header(file, lines[0], rows) if options.header is None else options.header
    if header and len(rows) == 1:
        raise line_error(file, lines[0].number, lines[0].text, "No rows follow this header.")
    names = _names(file, lines[0], rows) if header else tuple(map(str, range(len(rows[0]))))
    # A column with neither a name nor values is a spreadsheet's padding.
    used = [any(len(row) <= at or row[at] for row in rows) for at in range(len(names))]
    names = tuple(name if keep else "" for name, keep in zip(names, used, strict=True))
    implied = {".": ",", ",": "."}.get(options.thousands or "")
    decimal = options.decimal or implied or _decimal_mark(rows[header:], separator)
    quotes_text = header and lines[0].text.count('"') >= 2 * len(list(filter(None, rows[0])))
    row_names = header and not rows[0][0] and bool(names[0])
    marks = separator, decimal, options.thousands
    return TextLayout(file, *marks, names, row_names, quotes_text, lines[header])


def _records(lines: Iterable[Line]) -> Iterator[Line]:
    """Lines that are not blank, each joined to those that its open quotes run on to."""
    held: Line | None = None
    for count, line in enumerate(lines):
        if held is not None:
            line = Line(held.number, held.start, line.stop, f"{held.text} {line.text}")
        held = line if line.text.count('"') % 2 and _ends_in_quotes(line.text) else None
        if held is None and not is_blank(line.text):
            yield line
        if line.stop > _HEAD_BYTES and count > 8:
            break
    if held is not None:
        yield held


def _ends_in_quotes(text: str) -> bool:
    return re.search(r'(^|[,;|\t ])"([^"]|"")*+$', text) is not None


def _separator(lines: Sequence[str]) -> str:
    separator = find_separator([line for line in lines if not line.startswith("#")] or lines)
    # One column of names with spaces, or of decimal commas, under a header without either.
    lone = len(split_fields(lines[0], separator)) == 1 and all(map(is_number, lines[1:]))
    return ";" if lone else separator


def _is_comment(line: Line, below: Line, separator: str) -> bool:
    """A header may begin with a column named ``#``."""
    fields, others = (split_fields(one.text, separator) for one in (line, below))
    like_header = separator != WHITESPACE and len(fields) == len(others) > 1
    return line.text.startswith("#") and not (like_header and any(map(is_number, others)))


def _count_titles(rows: Sequence[Sequence[str]]) -> int:
    """Rows above the header. A header that is shorter than its rows is no title."""
    titles = count_titles(rows)
    width = usual_width([row[: filled_width(row)] for row in rows])
    above = titles and filled_width(rows[titles - 1]) >= max(width - 1, 2)
    return titles - bool(above and any(map(is_number, rows[titles])))


def _has_header(file: InputFile, line: Line, rows: Sequence[Sequence[str]]) -> bool:
    top, below = rows[0], [row for row in rows[1:] if len(row) == len(rows[0])]
    columns = list(zip(top, *below, strict=True))
    numeric = [
        column
        for column in columns
        if any(map(is_number, column[1:])) and all(map(_is_value, column[1:]))
    ]
    if list(top) == ["", *map(str, range(len(top) - 1))]:
        return True  # as pandas writes a frame whose columns have no names
    if not any(map(is_number, top)) or not all(_is_value(column[0]) for column in numeric):
        return True
    counted = [int(field) for field in top if field.isdecimal()]
    # Rising whole numbers may be years or positions, unless the rows below are alike.
    rising = len(counted) == len(top) > 1 and counted == sorted(set(counted))
    whole = all(field.isdecimal() for row in below for field in row)
    if all(map(_is_value, top)) and not (rising and (not whole or counted[-1] == len(top) - 1)):
        return False
    problem = "This may be column names or a row. Pass header=True or header=False."
    raise line_error(file, line.number, line.text, problem)


def _is_value(field: str) -> bool:
    return is_number(field) or field in MISSING_NUMBERS


def _names(file: InputFile, line: Line, rows: Sequence[Sequence[str]]) -> tuple[str, ...]:
    names = [name.replace("\xa0", " ").strip() for name in rows[0]]
    if any("\ufffd" in name for name in names):
        raise line_error(file, line.number, line.text, NOT_UTF8)
    name, count = Counter(filter(None, names)).most_common(1)[0]
    if count > 1:
        raise line_error(file, line.number, line.text, f"Two columns are named {name!r}.")
    return tuple(name or f"unnamed_{at}" for at, name in enumerate(names))


def _decimal_mark(rows: Sequence[Sequence[str]], separator: str) -> str:
    """A comma if numbers have one, unless it may be what sets off thousands."""
    numbers = [field for row in rows for field in row if is_number(field)]
    commas = [number for number in numbers if "," in number]
    points = [number for number in numbers if "." in number]
    thousands = all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", number) for number in commas)
    return "," if len(commas) > len(points) and (separator == ";" or not thousands) else "."

"""How a table in a text file is laid out, judged from its first lines."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from streamsvd.errors import InputError
from streamsvd.readers.tables.indexes import nameless_columns
from streamsvd.readers.text.dialect import WHITESPACE, filled_width, is_blank, usual_width
from streamsvd.readers.text.files import InputFile
from streamsvd.readers.text.lines import Line, head_lines
from streamsvd.readers.text.numbers import MISSING_NUMBERS, is_number
from streamsvd.readers.text.sniffing import (
    Head,
    HeaderSigns,
    Row,
    ask_for_header,
    header_signs,
    read_head,
)

NOT_UTF8 = "This is not UTF-8. Pass the encoding, such as encoding='cp1252'."
# A row is held whole, and a quote that is never closed would make one of the rest of the file.
LONGEST_ROW = 1 << 23
# Enough rows to judge the layout by, or fewer if they are very wide.
_HEAD_LINES, _HEAD_BYTES = 60, 1 << 20
_OPEN_QUOTE = re.compile(r'(^|[,;|\t ])"([^"]|"")*+$')


@dataclass(frozen=True)
class TextOptions:
    """The arguments of `read_table` that concern text files."""

    sep: str | None
    header: bool | None
    decimal: str | None
    thousands: str | None
    missing: tuple[str, ...]
    numbers: tuple[str, ...]
    totals: bool | None


@dataclass(frozen=True)
class TableLayout:
    """`names` has an entry for each field, which is empty for padding. Rows begin at `first`.

    `row_names` are the leading columns that hold an index.
    `quotes_text` says that the writer quotes all text, as R does, so a bare NA is missing.
    """

    file: InputFile
    separator: str
    decimal: str
    thousands: str | None
    names: tuple[str, ...]
    row_names: tuple[str, ...]
    quotes_text: bool
    first: Line

    @cached_property
    def positions(self) -> dict[str, int]:
        return {name: at for at, name in enumerate(self.names)}


def find_layout(file: InputFile, options: TextOptions) -> TableLayout:
    head = read_head(
        file, islice(_records(head_lines(file, LONGEST_ROW)), _HEAD_LINES), options.sep
    )
    if not head.lines:
        raise InputError(f"{file} has no rows.")
    head.split(maybe_comments="#")
    # One column of names with spaces, or of decimal commas, under a header without either.
    if (
        not head.sep
        and len(head.rows[0]) == 1
        and all(is_number(line.text) for line in head.lines[1:])
    ):
        head.sep = ";"
        head.split()
    top = _find_top(head)
    rows, separator = head.rows[top:], head.separator
    # R leaves out the name of its column of row names.
    if len(rows) > 1 and all(len(row) == len(rows[0]) + 1 and row[-1] for row in rows[1:]):
        rows[0] = ["", *rows[0]]
    header = _has_header(head, top, rows) if options.header is None else options.header
    if header and len(rows) == 1:
        raise head.error(top, "No rows follow this header.")
    names = _names(head, top, rows[0]) if header else tuple(map(str, range(len(rows[0]))))
    # A column with neither a name nor values is a spreadsheet's padding.
    used = [any(len(row) <= at or row[at] for row in rows) for at in range(len(names))]
    names = tuple(name if keep else "" for name, keep in zip(names, used, strict=True))
    implied = {".": ",", ",": "."}.get(options.thousands or "")
    decimal = options.decimal or implied or _decimal_mark(rows[header:], separator)
    quotes_text = header and head.lines[top].text.count('"') >= 2 * len(list(filter(None, rows[0])))
    n_levels = len(nameless_columns(rows[0])) if header else 0
    row_names = tuple(filter(None, names[:n_levels]))
    marks = separator, decimal, options.thousands
    return TableLayout(file, *marks, names, row_names, quotes_text, head.lines[top + header])


def _records(lines: Iterable[Line]) -> Iterator[Line]:
    """Lines that are not blank, each joined to those that its open quotes run on to."""
    held: Line | None = None
    for count, line in enumerate(lines):
        if held is not None:
            line = Line(held.number, held.start, line.stop, f"{held.text} {line.text}")
        held = line if line.text.count('"') % 2 and _OPEN_QUOTE.search(line.text) else None
        if held is None and not is_blank(line.text):
            yield line
        if line.stop > _HEAD_BYTES and count > 8:
            break
    if held is not None:
        yield held


def _find_top(head: Head) -> int:
    """The first row that is neither a comment nor a title, which has words in too few fields."""
    top = 0
    while top + 1 < len(head.rows) and _is_comment(head, top):
        top += 1
    rows = head.rows[top:]
    width = usual_width([row[: filled_width(row)] for row in rows])
    titles = next(
        at for at, row in enumerate(rows) if filled_width(row) >= width or is_number(row[0])
    )
    # A header that is shorter than its rows is no title.
    above = titles and filled_width(rows[titles - 1]) >= max(width - 1, 2)
    return top + titles - bool(above and any(map(is_number, rows[titles])))


def _is_comment(head: Head, at: int) -> bool:
    """A header may begin with a column named ``#``."""
    row, below = head.rows[at : at + 2]
    like_header = head.separator != WHITESPACE and len(row) == len(below) > 1
    return head.lines[at].text.startswith("#") and not (like_header and any(map(is_number, below)))


def _has_header(head: Head, top: int, rows: Sequence[Row]) -> bool:
    """Most tables have one, so words are enough."""
    below = [row for row in rows[1:] if len(row) == len(rows[0])]
    signs = header_signs(rows[0], below, MISSING_NUMBERS)
    if signs > HeaderSigns.FAINT:
        return True
    if signs == HeaderSigns.FAINT and not _shares_a_word(rows[0], below):
        raise ask_for_header(head, top)
    # Under an empty corner may be row names, and beside it years or wavelengths.
    if below and not rows[0][0] and any(rows[0]) and all(row[0] for row in below):
        raise ask_for_header(head, top)
    return False


def _shares_a_word(first: Row, below: Sequence[Row]) -> bool:
    """Whether a word recurs in its column, as a category does and a name does not."""
    words = [at for at, field in enumerate(first) if not is_number(field)]
    words = [at for at in words if first[at] not in MISSING_NUMBERS]
    return any(row[at] == first[at] for row in below if row != first for at in words)


def _names(head: Head, top: int, row: Row) -> tuple[str, ...]:
    names = [name.replace("\xa0", " ").strip() for name in row]
    if any("\ufffd" in name for name in names):
        raise head.error(top, NOT_UTF8)
    name, count = Counter(filter(None, names)).most_common(1)[0]
    if count > 1:
        raise head.error(top, f"Two columns are named {name!r}.")
    return tuple(name or f"unnamed_{at}" for at, name in enumerate(names))


def _decimal_mark(rows: Sequence[Sequence[str]], separator: str) -> str:
    """A comma if numbers have one, unless it may be what sets off thousands."""
    numbers = [field for row in rows for field in row if is_number(field)]
    commas = [number for number in numbers if "," in number]
    points = [number for number in numbers if "." in number]
    thousands = all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", number) for number in commas)
    return "," if len(commas) > len(points) and (separator == ";" or not thousands) else "."

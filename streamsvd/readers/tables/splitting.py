"""A block of a text table, split row by row."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress

from streamsvd.readers.tables.layout import NOT_UTF8, TableLayout
from streamsvd.readers.text.dialect import WHITESPACE, filled_width
from streamsvd.readers.text.lines import line_error


def careful_rows(layout: TableLayout, content: bytes, line: int) -> list[list[str]]:
    """A block read row by row, which drops blank rows and says what is wrong with a bad one."""
    width, least, rows = len(layout.names), filled_width(layout.names), []
    padding = [position for position, name in enumerate(layout.names) if not name]
    for number, text, row in _split_rows(layout, content, line):
        if not any(map(str.strip, row)):
            continue
        surplus = row[width:] + [row[position] for position in padding if position < len(row)]
        if len(row) >= least and not any(map(str.strip, surplus)):
            if layout.quotes_text and '"NA"' not in text:
                row = ["" if value == "NA" else value for value in row]
            rows.append((row + [""] * width)[:width] if len(row) != width else row)
        elif not text.startswith("#"):
            problem = (
                f"This row has {len(row)} field(s), which do not match the table's "
                f"{width - len(padding)} columns. Mend or remove it, or pass sep= if the "
                "separator was misjudged."
            )
            raise line_error(layout.file, number, text.rstrip("\r\n"), problem)
    return rows


def _split_rows(
    layout: TableLayout, content: bytes, line: int
) -> Iterator[tuple[int, str, list[str]]]:
    """The number and text of each row's first line, and the row's fields."""
    try:
        lines = io.StringIO(content.decode(), newline="").readlines()
    except UnicodeDecodeError as error:
        before = content[: error.start + 1].splitlines()
        shown = before[-1].decode(errors="replace")
        raise line_error(layout.file, line + len(before) - 1, shown, NOT_UTF8) from None
    if layout.separator == WHITESPACE:
        lines = [text.replace("\t", " ").strip(" \r\n") + "\n" for text in lines]
    # An open quote swallows the extra line.
    reader, at = csv.reader([*lines, "\n"], delimiter=layout.separator, skipinitialspace=True), 0
    with suppress(csv.Error):  # a field beyond the csv module's limit
        for row in reader:
            if reader.line_num > len(lines):
                break
            yield line + at, lines[at], row
            at = reader.line_num
    if at < len(lines):
        raise line_error(layout.file, line + at, lines[at].rstrip(), "A quote is never closed.")

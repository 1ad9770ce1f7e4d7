"""Tables in text files, parsed once into typed columns in scratch."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streamsvd.errors import InputError
from streamsvd.operators.table.parts import ParquetPart, parquet_writer
from streamsvd.operators.table.rows import altered_digits, require_columns
from streamsvd.operators.table.table import Table
from streamsvd.panels.rearranging import stack
from streamsvd.panels.sweeps import add_up
from streamsvd.readers.tables.codes import first_code, is_beyond_exact, may_hold_padded_digits
from streamsvd.readers.tables.indexes import ColumnIds
from streamsvd.readers.tables.layout import (
    LONGEST_ROW,
    NOT_UTF8,
    TableLayout,
    TextOptions,
    find_layout,
)
from streamsvd.readers.tables.totals import refuse_totals, without_totals
from streamsvd.readers.text.dialect import WHITESPACE, filled_width
from streamsvd.readers.text.files import InputFile
from streamsvd.readers.text.lines import Piece, cut_into_pieces, line_blocks, line_error
from streamsvd.readers.text.numbers import LIKE_A_NUMBER, MISSING_NUMBERS, number_pattern
from streamsvd.runtime.location import Location
from streamsvd.runtime.memory import return_freed_memory
from streamsvd.runtime.scheduler import current_plan, run
from streamsvd.runtime.scratch import Scratch, require_space
from streamsvd.storage.ids import integers_if_plain

_TRUE, _FALSE = ("true", "True", "TRUE"), ("false", "False", "FALSE")
# A column with this share of numbers, and no more distinct words, was meant as numbers.
_MOSTLY, _FEW_WORDS = 0.75, 8
_IRREGULAR_SPACING = re.compile(rb"\t|  |^ | \r?$", re.MULTILINE)


@dataclass(frozen=True)
class _Words:
    """Of a column's values: how many there are and look like numbers, and some that do not.

    `code` is a value whose digits would change if it were read as a number.
    """

    filled: int = 0
    like_numbers: int = 0
    words: frozenset[str] = frozenset()
    example: str = ""
    file: str = ""
    code: str = ""

    def __add__(self, other: "_Words") -> "_Words":
        words = self.words if len(self.words) > _FEW_WORDS else self.words | other.words
        counts = self.filled + other.filled, self.like_numbers + other.like_numbers
        first = self if self.example else other
        return _Words(*counts, words, first.example, first.file, self.code or other.code)

    @property
    def is_doubtful(self) -> bool:
        return self.like_numbers >= _MOSTLY * self.filled and len(self.words) <= _FEW_WORDS


class _ParsedPiece(NamedTuple):
    sizes: list[int]
    words: dict[str, _Words]
    error: InputError | None = None
    integer_ids: bool = False


def read_text_table(
    files: Sequence[InputFile], options: TextOptions, columns: Sequence[str] | None, text: list[str]
) -> Table:
    """One pass; or two, if text turns up late in a column that began as numbers."""
    layouts = [find_layout(file, options) for file in files]
    names = [name for name in layouts[0].names if name]
    chosen = require_columns(columns or names, names, files[0])
    ids = names[0] if all(layout.row_names for layout in layouts) else None
    parsed = list(dict.fromkeys([*chosen, *filter(None, [ids])]))
    layouts[1:] = [_respelled(layout, parsed) for layout in layouts[1:]]
    for layout in [] if columns else layouts[1:]:
        require_columns(filter(None, layout.names), names, files[0])
    require_space(2 * sum(file.size or 0 for file in files), "Parsing the table")
    declared = {*require_columns(text, names, files[0]), *names[: layouts[0].row_names]}
    amounts = set(require_columns(options.numbers, names, files[0]))
    plan, scratch = current_plan(), Scratch("table")
    block_bytes = min(max(plan.task_bytes // 64, 1 << 10), 1 << 21)
    parser = _Parser(tuple(parsed), options.missing, block_bytes, declared, amounts, ids, declared)
    size = plan.share(sum(file.size or 0 for file in files), 4 * block_bytes, rounds=4)
    pieces = [
        (layout, piece)
        for layout in layouts
        for piece in cut_into_pieces(layout.file, layout.first.start, size)
    ]
    parser = replace(parser, text=declared | parser.first_words(*pieces[0]))
    while True:
        outputs = [scratch.location / str(number) for number in range(len(pieces))]
        results = run("parse", parser.parse, list(zip(pieces, outputs, strict=True)))
        errors = [result.error for result in results if result.error]
        words = reduce(add_up, (result.words for result in results))
        if errors and len(pieces) == len(layouts):
            raise errors[0]
        if errors:  # a cut may have fallen within quotes, and only whole files have line numbers
            pieces = [(layout, Piece(layout.file, layout.first.start)) for layout in layouts]
        elif set(words) <= parser.text:
            break
        else:
            parser = replace(parser, text=parser.text | set(words))
    return_freed_memory()
    parts = [
        ParquetPart(output, result.sizes, scratch=scratch)
        for output, result in zip(outputs, results, strict=True)
    ]
    kinds = {name: "text" if name in parser.text else "number" for name in parser.columns}
    doubts, row_labels = _doubts(words), None
    if ids is not None:
        whole = all(result.integer_ids for result in results)
        dtype = np.dtype(np.int64 if whole else object)
        row_labels = stack(*(ColumnIds(part, [ids], dtype) for part in parts))
    table = Table(parts, {name: kinds[name] for name in chosen}, np.float64, row_labels, doubts)
    by_file: dict[int, list[ParquetPart]] = {id(layout): [] for layout in layouts}
    for (layout, _), part in zip(pieces, parts, strict=True):
        by_file[id(layout)].append(part)
    if options.totals is None:
        for file, own in zip(files, by_file.values(), strict=True):
            refuse_totals(own, kinds, list(doubts), file)
    return without_totals(table, list(by_file.values())) if options.totals else table


def _respelled(layout: TableLayout, names: Sequence[str]) -> TableLayout:
    """A later file must have the `names` of the first, in any letter case."""
    own = require_columns(names, list(filter(None, layout.names)), layout.file)
    spellings = dict(zip(own, names, strict=True))
    return replace(layout, names=tuple(spellings.get(name, name) for name in layout.names))


def _doubts(words: dict[str, _Words]) -> dict[str, str]:
    """The error for each column that was kept as text, but may have been meant as numbers."""
    codes = {name: tally.code for name, tally in words.items() if tally.code and not tally.example}
    return {name: altered_digits(name, code) for name, code in codes.items()} | {
        name: f"Column {name!r} is mostly numbers, but {tally.example!r} in {tally.file} is not "
        f"one. {_advice(tally.example)} If the column is text, read the table with text={[name]}."
        for name, tally in words.items()
        if tally.example and tally.is_doubtful
    }


def _advice(example: str) -> str:
    if grouped := re.fullmatch(r"[+-]?\d{1,3}([,.'\s])\d{3}(\1\d{3})*([.,]\d+)?", example):
        mark = grouped[1].strip() or " "
        advice = f"If {mark!r} sets off thousands, read the table with thousands={mark!r}."
        is_decimal = re.fullmatch(r"[+-]?\d+[,.]\d+", example)
        return advice + f" If it is the decimal mark, pass decimal={mark!r}." * bool(is_decimal)
    if re.search("[1-9]", example):
        return "If it is a number, remove its unit or sign, or give the decimal= mark."
    return f"If that means a missing value, read the table with missing={[example]}."


@dataclass(frozen=True)
class _Parser:
    """`text` names the columns taken for text, and `declared` those that are so beyond doubt.

    In `amounts`, 007 is 7. The column `ids` holds the row names.
    """

    columns: tuple[str, ...]
    missing: tuple[str, ...]
    block_bytes: int
    declared: set[str]
    amounts: set[str]
    ids: str | None
    text: set[str] = field(default_factory=set)

    def first_words(self, layout: TableLayout, piece: Piece) -> set[str]:
        """The columns that have text in the first rows."""
        whole = Piece(piece.file, piece.start)
        content = next(_record_blocks(whole, 1 << 14))
        return set(self._typed(layout, content, layout.first.number)[1])

    def parse(self, task: tuple[tuple[TableLayout, Piece], Location]) -> _ParsedPiece:
        (layout, piece), output = task
        types = [pa.string() if name in self.text else pa.float64() for name in self.columns]
        schema = pa.schema(zip(self.columns, types, strict=True))
        sizes: list[int] = []
        words: dict[str, _Words] = {}
        line, integer_ids = layout.first.number, self.ids is not None
        try:
            with parquet_writer(output, schema) as writer:
                for content in _record_blocks(piece, self.block_bytes):
                    arrays, found = self._typed(layout, content, line)
                    words = add_up(words, found)
                    line += content.count(b"\n") or content.count(b"\r")
                    if len(arrays[0]) and set(words) <= self.text:
                        writer.write_table(pa.Table.from_arrays(arrays, schema=schema), 1 << 26)
                        sizes.append(len(arrays[0]))
                        if integer_ids:
                            row_names = arrays[self.columns.index(self.ids)]
                            integer_ids = isinstance(integers_if_plain(row_names), np.ndarray)
        except InputError as error:
            return _ParsedPiece([], {}, error)
        return _ParsedPiece(sizes, words, None, integer_ids)

    def _typed(
        self, layout: TableLayout, content: bytes, line: int
    ) -> tuple[list[Any], dict[str, _Words]]:
        """A block's columns, and a tally for each that is not numbers."""
        fields = self._quickly(layout, content, numbers=True)
        if fields and (unsure := self._maybe_codes(layout, content, fields)):
            text = self._quickly(layout, content, numbers=False)
            fields = text and fields | {
                name: text[name] for name in unsure if first_code(text[name])
            }
        fields = fields or self._quickly(layout, content, numbers=False)
        fields = fields or _carefully(layout, content, line)
        arrays, words = [], {}
        for name in self.columns:
            array = fields[name]
            if array.type == pa.string():
                spelled, array = array, pc.utf8_trim_whitespace(array)
                array = _nulled(array, ("", *self.missing))
                if name not in self.declared:
                    numbers, tally = _as_numbers(
                        array, layout, name in self.text, name in self.amounts
                    )
                    if numbers is None:
                        words[name] = tally
                    array = array if numbers is None else numbers
                if array.type == pa.string() and b'"' in content:
                    array = _with_quoted_spaces(array, spelled, content, layout.separator)
            arrays.append(array)
        return arrays, words

    def _maybe_codes(
        self, layout: TableLayout, content: bytes, fields: dict[str, Any]
    ) -> list[str]:
        """The columns read as numbers whose spelling needs a second look."""
        unsure = [
            name for name in self.columns if name not in self.text and name not in self.amounts
        ]
        if unsure and may_hold_padded_digits(content, layout.separator):
            return unsure
        return [name for name in unsure if is_beyond_exact(fields[name])]

    def _quickly(self, layout: TableLayout, content: bytes, numbers: bool) -> dict[str, Any] | None:
        """Arrow's reading of a block, with or without `numbers` parsed, if the block is regular."""
        quotes = content.count(b'"') if b'"' in content else 0
        if quotes % 2 or (layout.separator == WHITESPACE and _IRREGULAR_SPACING.search(content)):
            return None
        if (quotes and f'{layout.separator} "'.encode() in content) or (numbers and self.missing):
            return None
        names = [name or f"\n{at}" for at, name in enumerate(layout.names)]
        parsed = set(self.columns) - self.text if numbers else set()
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(content),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(content) + 1, column_names=names
                ),
                pyarrow.csv.ParseOptions(delimiter=layout.separator, newlines_in_values=quotes > 0),
                pyarrow.csv.ConvertOptions(
                    column_types={n: pa.float64() if n in parsed else pa.string() for n in names},
                    null_values=["", "NA"]
                    if layout.quotes_text or not numbers
                    else MISSING_NUMBERS,
                    strings_can_be_null=layout.quotes_text,
                    quoted_strings_can_be_null=False,
                    decimal_point=layout.decimal,
                ),
            )
        except pa.ArrowInvalid:
            return None
        fields = dict(zip(names, table.combine_chunks().columns, strict=True))
        padding = [_empty(fields[name]) for name in names if name not in layout.names]
        if not all(pc.all(empty).as_py() for empty in padding) or _has_empty_row(table):
            return None
        return fields


def _carefully(layout: TableLayout, content: bytes, line: int) -> dict[str, Any]:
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
    columns = zip(*rows, strict=True) if rows else [()] * width
    pairs = zip(layout.names, columns, strict=True)
    return {name: pa.array(values, pa.string()) for name, values in pairs}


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


def _record_blocks(piece: Piece, block_bytes: int) -> Iterator[bytes]:
    """Blocks of whole lines, joined where a quoted field runs on from one into the next."""
    held = b""
    for buffer, size in line_blocks(piece, block_bytes, LONGEST_ROW):
        content = held + memoryview(buffer)[:size]
        is_open = b'"' in content and content.count(b'"') % 2 and len(held) < LONGEST_ROW
        held = content if is_open else b""
        if not is_open:
            yield content
    if held:
        yield held


def _with_quoted_spaces(trimmed: Any, spelled: Any, content: bytes, separator: str) -> Any:
    """Spaces around a field are padding, but those within its quotes are data."""
    if not pc.any(pc.not_equal(trimmed, spelled)).as_py():
        return trimmed
    edges = " \t" if separator == WHITESPACE else re.escape(separator)
    quoted = re.findall(rf'(?<![^{edges}\r\n]) *"((?:[^"]|"")*+)"', content.decode())
    padded = {text.replace('""', '"') for text in quoted if text != text.strip()}
    is_data = pc.and_(pc.is_in(spelled, pa.array(padded, pa.string())), trimmed.is_valid())
    return pc.if_else(is_data, spelled, trimmed)


def _as_numbers(
    strings: Any, layout: TableLayout, is_text: bool, is_amount: bool
) -> tuple[Any, _Words]:
    """`strings` as numbers, or None and their tally. Numbers are not wanted if `is_text`."""
    values = _nulled(strings, MISSING_NUMBERS)
    if layout.thousands:
        mark = "[ \xa0\u202f]" if layout.thousands == " " else re.escape(layout.thousands)
        grouped = pc.match_substring_regex(values, rf"^[+-]?\d{{1,3}}({mark}\d{{3}})+($|\D)")
        values = pc.if_else(grouped, pc.replace_substring_regex(values, mark, ""), values)
    counts = pc.value_counts(values.drop_null())
    distinct, repeats = counts.field("values"), counts.field("counts")
    pattern = f"^(?i)({number_pattern(layout.decimal)}|[+-]?inf(inity)?)$"
    flags = pc.is_in(distinct, pa.array(_TRUE + _FALSE))
    wrong = distinct.filter(pc.invert(pc.or_(pc.match_substring_regex(distinct, pattern), flags)))
    code = None if is_amount else first_code(distinct)
    if len(wrong) or is_text or code:
        alike = pc.match_substring_regex(distinct, LIKE_A_NUMBER)
        counted = len(values) - values.null_count, pc.sum(repeats.filter(alike)).as_py() or 0
        words = frozenset(distinct.filter(pc.invert(alike))[: _FEW_WORDS + 1].to_pylist())
        example = wrong[0].as_py()[:40] if len(wrong) else ""
        return None, _Words(*counted, words, example, str(layout.file), code or "")
    if pc.any(flags).as_py():
        for spellings, number in ((_TRUE, "1"), (_FALSE, "0")):
            values = pc.if_else(pc.is_in(values, pa.array(spellings)), number, values)
    return pc.replace_substring(values, layout.decimal, ".").cast(pa.float64()), _Words()


def _nulled(strings: Any, markers: Sequence[str]) -> Any:
    return pc.if_else(pc.is_in(strings, pa.array(markers)), pa.scalar(None, pa.string()), strings)


def _empty(column: Any) -> Any:
    if column.type != pa.string():
        return column.is_null()
    return pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True)


def _has_empty_row(table: Any) -> bool:
    if any(column.type != pa.string() and not column.null_count for column in table.columns):
        return False
    return bool(pc.any(reduce(pc.and_, map(_empty, table.columns))).as_py())

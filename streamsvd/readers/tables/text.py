"""Tables in text files, parsed once into typed columns in scratch."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streamsvd.errors import InputError
from streamsvd.operators.table.rows import require_columns
from streamsvd.operators.table.table import Table
from streamsvd.panels.rearranging import stack
from streamsvd.panels.sweeps import add_up
from streamsvd.readers.tables.codes import first_code, maybe_codes
from streamsvd.readers.tables.indexes import ColumnIds
from streamsvd.readers.tables.layout import (
    LONGEST_ROW,
    TableLayout,
    TextOptions,
    find_layout,
)
from streamsvd.readers.tables.splitting import careful_rows
from streamsvd.readers.tables.totals import refuse_totals, without_totals
from streamsvd.readers.tables.values import Words, as_numbers, doubts_about, nulled, plain_numbers
from streamsvd.readers.tables.writers import BlockFormat, ParsedFile, Typed
from streamsvd.readers.text.dialect import WHITESPACE
from streamsvd.readers.text.files import InputFile
from streamsvd.readers.text.lines import Piece, cut_into_pieces, line_blocks
from streamsvd.readers.text.numbers import MISSING_NUMBERS
from streamsvd.runtime.location import Location
from streamsvd.runtime.memory import return_freed_memory
from streamsvd.runtime.scheduler import current_plan, run
from streamsvd.runtime.scratch import Scratch, require_space
from streamsvd.storage.ids import integers_if_plain

_IRREGULAR_SPACING = re.compile(rb"\t|  |^ | \r?$", re.MULTILINE)
# Beyond this a block has so few rows that the work for each column outweighs that for each cell.
_WIDE = 512
# A run of columns that is not all numbers is halved until it is this short.
_FEW_COLUMNS = 8

_Tallies = dict[str, Words]


class _ParsedPiece(NamedTuple):
    files: list[ParsedFile]
    words: _Tallies
    error: InputError | None = None
    integer_ids: bool = False


def read_text_table(
    files: Sequence[InputFile], options: TextOptions, columns: Sequence[str] | None, text: list[str]
) -> Table:
    """One pass; or two, if text turns up late in a column that began as numbers."""
    layouts = [find_layout(file, options) for file in files]
    names = [name for name in layouts[0].names if name]
    chosen = require_columns(columns or names, names, files[0])
    levels = layouts[0].row_names if all(layout.row_names for layout in layouts) else ()
    ids = levels[0] if levels else None
    parsed = list(dict.fromkeys([*chosen, *levels]))
    layouts[1:] = [_respelled(layout, parsed) for layout in layouts[1:]]
    for layout in [] if columns else layouts[1:]:
        require_columns(filter(None, layout.names), names, files[0])
    require_space(2 * sum(file.size or 0 for file in files), "Parsing the table")
    declared = {*require_columns(text, names, files[0]), *layouts[0].row_names}
    amounts = set(require_columns(options.numbers, names, files[0]))
    plan, scratch = current_plan(), Scratch("table")
    block_bytes = min(plan.items_a_task(64, least=1 << 10), 1 << 21)
    is_wide = max(len(layout.names) for layout in layouts) > _WIDE
    parser = _Parser(tuple(parsed), options.missing, block_bytes, is_wide, declared, amounts, ids)
    parser, results = _parse_all(parser, layouts, scratch)
    by_file = [
        [parser.format.part(file, scratch) for result in own for file in result.files]
        for own in results
    ]
    pieces = list(chain.from_iterable(results))
    if not (parts := list(chain.from_iterable(by_file))):
        raise InputError(f"{files[0]} has no rows.")
    kinds = {name: "text" if name in parser.text else "number" for name in parser.columns}
    doubts, row_labels = doubts_about(_words_in(pieces)), None
    if ids is not None:
        whole = len(levels) == 1 and all(piece.integer_ids for piece in pieces)
        dtype = np.dtype(np.int64 if whole else object)
        row_labels = stack(*(ColumnIds(part, levels, dtype) for part in parts))
    table = Table(parts, {name: kinds[name] for name in chosen}, np.float64, row_labels, doubts)
    if options.totals is None:
        for file, own in zip(files, by_file, strict=True):
            refuse_totals(own, kinds, list(doubts), file)
    return without_totals(table, by_file) if options.totals else table


def _parse_all(
    parser: "_Parser", layouts: Sequence[TableLayout], scratch: Scratch
) -> tuple["_Parser", list[list[_ParsedPiece]]]:
    """The parser that knows every column of text, and the pieces that it made of each file."""
    total = sum(layout.file.size or 0 for layout in layouts)
    size = current_plan().share(total, 4 * parser.block_bytes, rounds=4)
    pieces = [
        (layout, piece)
        for layout in layouts
        for piece in cut_into_pieces(layout.file, layout.first.start, size)
    ]
    parser = replace(parser, text=parser.declared)
    parser = replace(parser, text=parser.text | parser.first_words(*pieces[0]))
    while True:
        outputs = [scratch.location / str(number) for number in range(len(pieces))]
        results = run("parse", parser.parse, list(zip(pieces, outputs, strict=True)))
        errors = [result.error for result in results if result.error]
        words = _words_in(results)
        if errors and len(pieces) == len(layouts):
            raise errors[0]
        if errors:  # a cut may have fallen within quotes, and only whole files have line numbers
            pieces = [(layout, Piece(layout.file, layout.first.start)) for layout in layouts]
        elif set(words) <= parser.text:
            break
        else:
            parser = replace(parser, text=parser.text | set(words))
    return_freed_memory()
    by_file: dict[int, list[_ParsedPiece]] = {id(layout): [] for layout in layouts}
    for (layout, _), result in zip(pieces, results, strict=True):
        by_file[id(layout)].append(result)
    return parser, list(by_file.values())


def _words_in(pieces: Sequence[_ParsedPiece]) -> _Tallies:
    return reduce(add_up, (piece.words for piece in pieces))


def _respelled(layout: TableLayout, names: Sequence[str]) -> TableLayout:
    """A later file must have the `names` of the first, in any letter case."""
    own = require_columns(names, list(filter(None, layout.names)), layout.file)
    spellings = dict(zip(own, names, strict=True))
    return replace(layout, names=tuple(spellings.get(name, name) for name in layout.names))


@dataclass(frozen=True)
class _Parser:
    """`text` names the columns taken for text, and `declared` those that are so beyond doubt.

    In `amounts`, 007 is 7. The column `ids` holds the row names.
    """

    columns: tuple[str, ...]
    missing: tuple[str, ...]
    block_bytes: int
    is_wide: bool
    declared: set[str]
    amounts: set[str]
    ids: str | None
    text: set[str] = field(default_factory=set)

    def first_words(self, layout: TableLayout, piece: Piece) -> set[str]:
        """The columns that have text in the first rows."""
        whole = Piece(piece.file, piece.start)
        content = next(_record_blocks(whole, 1 << 14))
        return set(self._typed(layout, content, layout.first.number)[1])

    @cached_property
    def format(self) -> BlockFormat:
        return BlockFormat.of(self.columns, self.text, self.is_wide)

    def parse(self, task: tuple[tuple[TableLayout, Piece], Location]) -> _ParsedPiece:
        (layout, piece), output = task
        words: dict[str, Words] = {}
        integer_ids = self.ids is not None

        def blocks() -> Iterator[Typed]:
            nonlocal words, integer_ids
            line = layout.first.number
            for content in _record_blocks(piece, self.block_bytes):
                block, found = self._typed(layout, content, line)
                words = add_up(words, found)
                line += _count(content, b"\n") or _count(content, b"\r")
                if block.n_rows and set(words) <= self.text:
                    yield block
                    if integer_ids and self.ids is not None:
                        row_names = integers_if_plain(block.columns[self.ids])
                        integer_ids = isinstance(row_names, np.ndarray)

        try:
            files = self.format.write(output, blocks())
        except InputError as error:
            return _ParsedPiece([], {}, error)
        return _ParsedPiece(files, words, None, integer_ids)

    def _typed(self, layout: TableLayout, content: bytes, line: int) -> tuple[Typed, _Tallies]:
        """A block, and a tally for each column that is not numbers."""
        if self.is_wide:
            return self._typed_together(layout, content, line)
        fields = self._quickly(layout, content, numbers=True)
        checked = list(set(self.columns) - self.text - self.amounts)
        if fields and (unsure := maybe_codes(fields, checked, content, layout.separator)):
            text = self._quickly(layout, content, numbers=False)
            fields = text and fields | {
                name: text[name] for name in unsure if first_code(text[name])
            }
        fields = fields or self._quickly(layout, content, numbers=False)
        fields = fields or _by_column(layout, careful_rows(layout, content, line))
        words: _Tallies = {}
        columns = {n: self._column(n, fields[n], layout, content, words) for n in self.columns}
        return Typed(len(fields[self.columns[0]]), columns), words

    def _typed_together(
        self, layout: TableLayout, content: bytes, line: int
    ) -> tuple[Typed, _Tallies]:
        """`_typed`, with no work for each column of numbers, since there are few rows."""
        rows, names = careful_rows(layout, content, line), list(self.format.numeric)
        cells = pa.array(list(chain.from_iterable(rows)), pa.string())
        firsts = np.arange(len(rows))[:, None] * len(layout.names)
        numbers, words = np.empty((len(rows), len(names))), _Tallies()

        def alone(name: str) -> Any:
            own = cells.take(firsts[:, 0] + layout.positions[name])
            return self._column(name, own, layout, content, words)

        def convert(low: int, high: int) -> None:
            places = firsts + np.array([layout.positions[name] for name in names[low:high]])
            own = nulled(pc.utf8_trim_whitespace(cells.take(places.ravel())), ("", *self.missing))
            found = plain_numbers(own, layout, self.amounts.issuperset(names[low:high]))
            if found is None and high - low > _FEW_COLUMNS:
                convert(low, (low + high) // 2)
                convert((low + high) // 2, high)
            elif found is not None:
                numbers[:, low:high] = found.to_numpy(zero_copy_only=False).reshape(places.shape)
            else:
                for at in range(low, high):
                    if (column := alone(names[at])).type != pa.string():
                        numbers[:, at] = column.to_numpy(zero_copy_only=False)

        if names:
            convert(0, len(names))
        return Typed(len(rows), {name: alone(name) for name in self.format.textual}, numbers), words

    def _column(
        self, name: str, spelled: Any, layout: TableLayout, content: bytes, words: _Tallies
    ) -> Any:
        """One column as numbers, or else as text, whose tally goes in `words`."""
        if spelled.type != pa.string():
            return spelled
        array = nulled(pc.utf8_trim_whitespace(spelled), ("", *self.missing))
        if name not in self.declared:
            numbers, tally = as_numbers(array, layout, name in self.text, name in self.amounts)
            if numbers is not None:
                return numbers
            words[name] = tally
        is_quoted = b'"' in content
        return (
            _with_quoted_spaces(array, spelled, content, layout.separator) if is_quoted else array
        )

    def _quickly(self, layout: TableLayout, content: bytes, numbers: bool) -> dict[str, Any] | None:
        """Arrow's reading of a block, with or without `numbers` parsed, if the block is regular."""
        quotes = _count(content, b'"')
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
        padding = [_empty(fields[name]) for name in names if name not in layout.positions]
        if not all(pc.all(empty).as_py() for empty in padding) or _has_empty_row(table):
            return None
        return fields


def _by_column(layout: TableLayout, rows: list[list[str]]) -> dict[str, Any]:
    columns = zip(*rows, strict=True) if rows else [()] * len(layout.names)
    pairs = zip(layout.names, columns, strict=True)
    return {name: pa.array(values, pa.string()) for name, values in pairs}


def _record_blocks(piece: Piece, block_bytes: int) -> Iterator[bytes]:
    """Blocks of whole lines, joined where a quoted field runs on from one into the next."""
    held = b""
    for buffer, size in line_blocks(piece, block_bytes, LONGEST_ROW):
        content = held + memoryview(buffer)[:size]
        is_open = _count(content, b'"') % 2 and len(held) < LONGEST_ROW
        held = content if is_open else b""
        if not is_open:
            yield content
    if held:
        yield held


def _with_quoted_spaces(trimmed: Any, spelled: Any, content: bytes, separator: str) -> Any:
    """Spaces around a field are padding, but those within its quotes are data."""
    if not pc.any(pc.not_equal(pc.binary_length(trimmed), pc.binary_length(spelled))).as_py():
        return trimmed
    edges = " \t" if separator == WHITESPACE else re.escape(separator)
    quoted = re.findall(rf'(?<![^{edges}\r\n]) *"((?:[^"]|"")*+)"', content.decode())
    padded = {text.replace('""', '"') for text in quoted if text != text.strip()}
    is_data = pc.and_(pc.is_in(spelled, pa.array(padded, pa.string())), trimmed.is_valid())
    return pc.if_else(is_data, spelled, trimmed)


def _count(content: bytes, byte: bytes) -> int:
    """Several times as fast as `bytes.count`."""
    if byte not in content:
        return 0
    return int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord(byte)))


def _empty(column: Any) -> Any:
    if column.type != pa.string():
        return column.is_null()
    return pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True)


def _has_empty_row(table: Any) -> bool:
    if any(column.type != pa.string() and not column.null_count for column in table.columns):
        return False
    return bool(pc.any(reduce(pc.and_, map(_empty, table.columns))).as_py())

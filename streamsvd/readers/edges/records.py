"""The parse stage for text: lines become blocks of ids and weights, or an error with its place."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from streamsvd.errors import InputError
from streamsvd.ingest.parts import (
    Edges,
    Parsed,
    combined,
    kept_ids,
    write_parts,
)
from streamsvd.kernels import parsing
from streamsvd.kernels.spans import Array
from streamsvd.readers.edges.ids import (
    SKIP_ADVICE,
    TOO_MANY_ADVICE,
    null_ids,
    one_spelling,
    require_few_skipped,
    too_many,
)
from streamsvd.readers.text.dialect import DOUBLE_COLON, WHITESPACE
from streamsvd.readers.text.files import InputFile
from streamsvd.readers.text.lines import (
    LONGEST_LINE,
    Piece,
    cut_into_pieces,
    line_blocks,
    line_error,
)
from streamsvd.readers.text.numbers import decimal_numbers
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import current_plan, run
from streamsvd.storage.ids import arrow_text

_BAD_WEIGHT = "Its weight is not a finite number."
# Lines that are read beyond a bad one, so that the advice on a huge file comes in seconds.
_LINES_TO_JUDGE_BY = 10**7
_LINE = re.compile(rb"[^\r\n]*")


@dataclass(frozen=True)
class RecordLayout:
    """Where the records of one file begin, and how they are spelled.

    Attributes
    ----------
    start, lines_before
        The bytes and the lines that come before the first record.
    separator, written_with
        What cuts the fields, which may be any space where the first lines have tabs; and what
        those lines have.
    terminator
        A character that ends each line without being part of its last field, or nothing.
    decimal
        ``"."``, ``","``, or both if the file may use either.
    id_names
        What the header calls the ids.
    numeric_ids
        For each column of ids, whether it starts with numbers.
    shape
        If given, ids are positions from 1 within it.
    end
        Where a footer begins, if there is one.
    """

    file: InputFile
    start: int
    lines_before: int
    width: int
    id_columns: tuple[int, ...]
    weight_column: int | None
    separator: str = WHITESPACE
    written_with: str = WHITESPACE
    terminator: str = ""
    comments: str = "%"
    decimal: str = "."
    id_names: Sequence[str] = ()
    numeric_ids: Sequence[bool] = ()
    shape: tuple[int, int] | None = None
    skip_bad: bool = False
    end: int | None = None


class _BadLine(InputError):
    """A line that cannot be read, whose number counts from the start of its piece."""


def parse_text(layouts: Sequence[RecordLayout], folder: Location) -> Parsed:
    """Parse files into parts in `folder`."""
    size, total = current_plan().part_bytes, sum(layout.file.size or 0 for layout in layouts)
    share = current_plan().share(total, min(size, 1 << 21), 8 * size, rounds=4)
    items = [
        (layout, piece)
        for layout in layouts
        for piece in cut_into_pieces(layout.file, layout.start, share, layout.end)
    ]
    results = run("parse", partial(_parse, folder, size), list(enumerate(items)))

    before, marks, files = 0, set[str](), list[Counter[str]]()
    for (layout, piece), result in zip(items, results, strict=True):
        if piece.exact:
            before, marks = layout.lines_before, set()
            files.append(Counter())
        for kind, (number, text) in result["examples"].items():
            result["examples"][kind] = str(layout.file), before + number, text
            if kind in ".," and (marks := marks | {kind}) == {".", ","}:
                problem = (
                    "Some weights have a point and others a comma, so one of the two may group "
                    "thousands. Remove that one, and pass decimal='.' or decimal=','."
                )
                raise line_error(layout.file, before + number, text, problem)
        before += result["counts"]["lines"]
        files[-1].update(result["counts"], parts=len(result["parts"]))
    for layout, counts in zip(layouts, files, strict=True):
        require_few_skipped(layout.file, counts)
    parsed = combined(results)
    parsed["counts"]["lines"] += sum(layout.lines_before for layout in layouts)
    parsed["files"] = list(map(dict, files))
    return parsed


def _parse(folder: Location, size: int, item: tuple[int, tuple[RecordLayout, Piece]]) -> Parsed:
    index, (layout, piece) = item
    reader = _BlockParser(layout, size)
    try:
        parts = write_parts(reader.blocks(piece), folder, str(index), size)
    except _BadLine as bad:
        _raise_first_error(layout, size, bad if piece.exact else None)
    return Parsed(parts=parts, counts=reader.counts, examples=reader.examples)


def _raise_first_error(layout: RecordLayout, size: int, bad: _BadLine | None) -> NoReturn:
    """Only a reader that starts from the top knows line numbers, and which fault comes first."""
    whole = Piece(layout.file, layout.start, end=layout.end)
    if bad is None:
        try:
            for _ in _BlockParser(layout, size).blocks(whole):
                pass
        except _BadLine as first:
            bad = first
        else:
            raise InputError(f"{layout.file} changed while it was being read.") from None
    number, text, problem, skippable = bad.args
    if skippable and layout.shape is None:
        problem += f" {_advice(layout, whole, size, number)}"
    raise line_error(layout.file, layout.lines_before + number, text, problem) from None


def _advice(layout: RecordLayout, whole: Piece, size: int, number: int) -> str:
    """What to do about the first bad line, going by how many more follow it."""
    reader = _BlockParser(replace(layout, skip_bad=True), size)
    with suppress(InputError):
        for _ in reader.blocks(whole):
            if reader.counts["lines"] > number + _LINES_TO_JUDGE_BY:
                break
    if too_many(reader.counts["bad_lines"], reader.counts["records"]):
        return TOO_MANY_ADVICE
    if number == 1 and not layout.id_names:
        return f"If it is a title or a count, pass skip_lines={layout.lines_before + 1}."
    return SKIP_ADVICE


class _BlockParser:
    """Reads one piece. A column is read as integers until it holds something else."""

    def __init__(self, layout: RecordLayout, part_size: int) -> None:
        self.layout, self.block_bytes = layout, min(max(part_size // 8, 64), 1 << 20)
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, tuple[int, str]] = {}
        columns = [at for at in (*layout.id_columns, layout.weight_column) if at is not None]
        self._slots = np.full(layout.width, -1)
        self._slots[columns] = range(len(columns))
        self._as_text = np.zeros(len(columns), bool)
        self._classes = _character_classes(layout)
        self._buffer, self._starts = bytearray(), np.empty(0, np.int32)

    def blocks(self, piece: Piece) -> Iterator[Edges]:
        tallies = np.zeros(6, np.int64)
        for buffer, size in line_blocks(piece, self.block_bytes):
            if buffer is not self._buffer:
                self._buffer, self._starts = buffer, np.empty(len(buffer) // 2, np.int32)
                numbers = np.empty((len(self._as_text), len(buffer) // 2), np.int64)
                strings = np.empty((len(self._as_text), len(buffer)), np.uint8)
            fault = None
            while True:
                status, offset, detail = parsing.tokenize(
                    np.frombuffer(buffer, np.uint8),
                    size,
                    self._classes,
                    self._slots,
                    self._as_text,
                    self.layout.skip_bad,
                    LONGEST_LINE,
                    numbers,
                    strings,
                    self._starts,
                    tallies,
                )
                if status == parsing.DONE:
                    break
                if status == parsing.NEEDS_TEXT:
                    self._as_text[detail] = True
                else:  # an earlier line may have a fault that the tokenizer cannot see
                    # To skip half of a field that spans lines would leave the other half.
                    skippable = status in (parsing.RAGGED, parsing.EMPTY_FIELD)
                    fault = self._bad_line(offset, self._describe(status, detail), skippable)
                    size = offset

            records, comments, blanks, bad_lines, first_bad, edgelike = tallies.tolist()
            columns = [
                arrow_text(column[: records + 1], text) if is_text else column[1 : records + 1]
                for column, text, is_text in zip(numbers, strings, self._as_text, strict=True)
            ]
            self._note("bad line", first_bad)
            self._note("edgelike comment", edgelike)
            edges, kept = self._checked(columns)
            if fault is not None:
                raise fault
            self.counts.update(
                lines=records + comments + blanks + bad_lines,
                records=kept,
                comments=comments,
                blank_lines=blanks,
                bad_lines=bad_lines + records - kept,
            )
            yield edges

    def _checked(self, columns: list[Any]) -> tuple[Edges, int]:
        """The block's edges and their number, less those that are to be skipped."""
        layout, faults = self.layout, {}
        ids, weights = columns[: len(layout.id_columns)], None
        if layout.weight_column is not None:
            weights = self._numbers(columns[-1])
            faults[_BAD_WEIGHT] = ~np.isfinite(weights)
        for side, column in enumerate(ids):
            if layout.shape is not None:
                numbers, length = self._numbers(column), layout.shape[side]
                inside = (numbers >= 1) & (numbers <= length) & (numbers == np.round(numbers))
                name = ("row", "column")[side]
                faults[f"Its {name} is not a whole number from 1 to {length:,}."] = ~inside
                ids[side] = np.where(inside, numbers - 1, 0).astype(np.int64, copy=False)
            elif not isinstance(column, np.ndarray):
                self._require_utf8(column)
                missing = null_ids(column, layout.numeric_ids[side])
                faults[f"Its {('source', 'target')[side]} is missing."] = missing
        if layout.id_names and not any(isinstance(column, np.ndarray) for column in ids):
            repeated = _equal(ids, layout.id_names)
            faults["It repeats the header, as when files are joined."] = repeated
        firsts = [(int(bad.argmax()), problem) for problem, bad in faults.items() if bad.any()]
        if not firsts:
            return Edges(self._spelt_once(ids, self._starts), weights), len(columns[0])
        record, problem = min(firsts)
        if not layout.skip_bad:
            if problem == _BAD_WEIGHT and layout.shape is None:
                mark = {".": ",", ",": "."}.get(layout.decimal)
                if mark and mark in self._line_at(self._starts[record])[1].replace(
                    layout.separator, ""
                ):
                    problem += f" If {mark!r} is the decimal mark, pass decimal={mark!r}."
            raise self._bad_line(self._starts[record], problem, skippable=True)
        self._note("bad line", self._starts[record])
        good = ~np.any(list(faults.values()), axis=0)
        starts = self._starts[: len(good)][good]
        ids = self._spelt_once([kept_ids(column, good) for column in ids], starts)
        self._as_text[:] = False
        return Edges(ids, None if weights is None else weights[good]), int(good.sum())

    def _spelt_once(self, ids: list[Any], starts: Array) -> list[Any]:
        """The ids with each whole number spelt plainly. Those that stay text are counted."""
        firsts = []
        for side, column in enumerate(ids):
            if not isinstance(column, np.ndarray):
                has_commas = "," in self.layout.decimal and self.layout.numeric_ids[side]
                ids[side], is_text = one_spelling(column, has_commas)
                self.counts[f"text ids {side}"] += int(np.count_nonzero(is_text))
                if is_text.any():
                    firsts.append(starts[is_text.argmax()])
                    self._note(f"text ids {side}", firsts[-1])
        self._note("text id", min(firsts, default=-1))
        return ids

    def _numbers(self, column: Any) -> Array:
        if isinstance(column, np.ndarray):
            return column
        import pyarrow.compute as pc

        if self.layout.decimal == ".,":
            for mark in ".,":
                if mark not in self.examples:
                    first = pc.index(pc.match_substring(column, mark), True).as_py()
                    self._note(mark, self._starts[first] if first >= 0 else -1)
        if self.layout.decimal == ",":
            column = pc.replace_substring(column, ".", "?")
        if "," in self.layout.decimal:
            column = pc.replace_substring(column, ",", ".")
        return decimal_numbers(column)

    def _require_utf8(self, column: Any) -> None:
        try:
            column.validate(full=True)
        except ValueError:
            for record, raw in enumerate(column.cast("large_binary").to_pylist()):
                if raw.decode(errors="ignore").encode() != raw:
                    problem = "It is not UTF-8. Pass the encoding, such as encoding='cp1252'."
                    raise self._bad_line(self._starts[record], problem) from None

    def _describe(self, status: int, detail: int) -> str:
        if status == parsing.TOO_LONG:
            return f"It is longer than {LONGEST_LINE:,} bytes, which is the limit."
        if status == parsing.RAGGED:
            separator = self.layout.separator.replace(WHITESPACE, "whitespace")
            fields = f"{detail} field{'s' * (detail != 1)}"
            problem = f"It has {fields}, not {self.layout.width}, with sep={separator!r}."
        elif status == parsing.BAD_QUOTE:
            problem = (
                "A quoted field must close just before a separator or the end of its line. If "
                "fields span lines, read the file with pandas and pass the frame."
            )
        else:
            problem = f"Its {'id' if detail < len(self.layout.id_columns) else 'weight'} is empty."
        return problem

    def _line_at(self, offset: int) -> tuple[int, str]:
        ends = [self._buffer.count(end, 0, offset) for end in (b"\n", b"\r", b"\r\n")]
        text = _LINE.match(self._buffer, offset, offset + 1000)[0]  # type: ignore[index]
        return self.counts["lines"] + ends[0] + ends[1] - ends[2] + 1, text.decode(errors="replace")

    def _bad_line(self, offset: int, problem: str, skippable: bool = False) -> _BadLine:
        return _BadLine(*self._line_at(int(offset)), problem, skippable)

    def _note(self, kind: str, offset: int) -> None:
        if offset >= 0 and kind not in self.examples:
            self.examples[kind] = self._line_at(int(offset))


def _equal(columns: Sequence[Any], names: Sequence[str]) -> Array:
    import pyarrow.compute as pc

    return np.asarray(pc.and_(*map(pc.equal, columns, names)))


def _character_classes(layout: RecordLayout) -> Array:
    classes = np.zeros(256, np.uint8)
    classes[list(b" \t")] = parsing.SPACE
    classes[list(b"\r\n")] = parsing.LINE_END
    classes[list(layout.comments.encode())] = parsing.COMMENT
    classes[list(layout.terminator.encode())] = parsing.TERMINATOR
    if layout.separator == WHITESPACE:
        classes[list(b" \t")] |= parsing.SEPARATOR
    elif layout.separator == DOUBLE_COLON:
        classes[ord(":")] = parsing.SEPARATOR | parsing.SPACE
    else:
        classes[ord(layout.separator)] = parsing.SEPARATOR
    return classes

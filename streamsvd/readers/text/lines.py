"""Cutting text files into pieces for tasks, and pieces into blocks of whole lines."""

import codecs
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from streamsvd.errors import InputError
from streamsvd.readers.text.dialect import is_blank
from streamsvd.readers.text.files import InputFile

# A line is held whole, so a file without line ends must fail before it fills the memory.
LONGEST_LINE = 1 << 20
# Bytes that stay addressable after each block, for a parser that reads a word at a time.
PADDING = 16

# A guess, for estimating the lines of a compressed file without reading it.
_USUAL_COMPRESSION = 3
_LINE_END = re.compile(rb"\r\n|\n|\r")


@dataclass(frozen=True)
class Line:
    """A line without its line end. It is line `number`, from 1, and spans `start` to `stop`."""

    number: int
    start: int
    stop: int
    text: str


@dataclass(frozen=True)
class Piece:
    """The lines of `file` that begin in the bytes from `start` to `stop` (None for the end).

    Offsets count decompressed bytes. `exact` says that a line begins at `start`, and `end` is
    where a footer does.
    """

    file: InputFile
    start: int = 0
    stop: int | None = None
    exact: bool = True
    end: int | None = None


def cut_into_pieces(
    file: InputFile, start: int, piece_bytes: int, end: int | None = None
) -> list[Piece]:
    """Share out the lines from the one at byte `start`. A compressed file stays in one piece."""
    if not file.is_seekable or file.size is None:
        return [Piece(file, start, end=end)]
    size = (file.size if end is None else end) - start
    count = max(-(-size // piece_bytes), 1)
    cuts = [start + size * index // count for index in range(count)]
    stops = [*cuts[1:], None]
    return [
        Piece(file, cut, stop, cut == start, end) for cut, stop in zip(cuts, stops, strict=True)
    ]


def line_blocks(
    piece: Piece, block_bytes: int = 1 << 20, longest_line: int = LONGEST_LINE
) -> Iterator[tuple[bytearray, int]]:
    """Yield ``(buffer, size)``, where ``buffer[:size]`` is whole lines, each with a line end.

    The buffer is reused for the next block. Lines may end in LF, CRLF or CR.
    """
    file = piece.file
    start = piece.start if piece.exact else _next_line(file, piece.start, longest_line)
    stop = piece.end if piece.stop is None else _next_line(file, piece.stop, longest_line)
    if file.is_seekable and file.size is not None:
        block_bytes = min(block_bytes, file.size + 1)
    buffer, held, position = bytearray(block_bytes + PADDING + 1), 0, start
    with file.open() as stream:
        if file.is_seekable:
            stream.seek(start)
        else:
            for skipped in range(0, start, block_bytes):
                stream.read(min(block_bytes, start - skipped))
        while True:
            if held > block_bytes // 2:
                block_bytes *= 2
                buffer = buffer + bytearray(block_bytes // 2)
            room = block_bytes - held if stop is None else min(block_bytes - held, stop - position)
            added = stream.readinto(memoryview(buffer)[held : held + room]) if room > 0 else 0
            if not added:
                break
            held, position = held + added, position + added
            # A final CR is held back, because its LF may be in the next read.
            size = buffer.rfind(b"\n", 0, held) + 1
            size = max(size, buffer.rfind(b"\r", size, held - 1) + 1)
            if size:
                yield buffer, size
                buffer[: held - size] = buffer[size:held]
                held -= size
            if held > longest_line + 1:
                raise _too_long(file, position - held, longest_line)
    if held:
        buffer[held] = ord("\n")
        yield buffer, held + 1


def head_lines(file: InputFile, longest_line: int = LONGEST_LINE) -> Iterator[Line]:
    """The lines of a file one by one, without a byte-order mark. Slow: meant for its head."""
    number, offset = 0, 0
    for buffer, size in line_blocks(Piece(file), 1 << 14, longest_line):
        for raw in bytes(buffer[:size]).splitlines(keepends=True):
            number, start, offset = number + 1, offset, offset + len(raw)
            if raw.startswith(codecs.BOM_UTF8):  # on any line, if files were joined
                raw, start = raw[3:], start + 3
            if b"\0" in raw:
                raise InputError(
                    f"{file} is not UTF-8 text: line {number} holds a zero byte. If it is text, "
                    "pass its encoding, such as encoding='utf-16'. If it is an archive, unpack it."
                )
            yield Line(number, start, offset, raw.rstrip(b"\r\n").decode(errors="replace"))


def footer_start(file: InputFile, count: int) -> int:
    """Where the last `count` lines that are not blank begin. A compressed file is read through."""
    near_end = max((file.size or 0) - (count + 1) * LONGEST_LINE, 0) * file.is_seekable
    offset = near_end and _next_line(file, near_end, LONGEST_LINE)
    starts = deque([offset], maxlen=count)
    for buffer, size in line_blocks(Piece(file, offset)):
        lines, end = bytes(buffer[:size]).splitlines(keepends=True), offset + size
        found: list[int] = []
        while lines and len(found) < count:
            end -= len(line := lines.pop())
            if not is_blank(line.decode(errors="replace").strip()):
                found.append(end)
        starts.extend(reversed(found))
        offset += size
    return starts[0]


def estimate_lines(file: InputFile, line_bytes: float) -> float:
    """About how many lines a file has, given the mean size of its first ones."""
    size = file.size or 0
    if file.format != "plain":
        return _USUAL_COMPRESSION * size / line_bytes
    if file.is_seekable and size > 1 << 24:  # in a sorted file, the first ids are the shortest
        middle = file.location.read(size // 2, size // 2 + (1 << 16))
        return size * len(middle.splitlines()) / len(middle)
    return size / line_bytes


def line_error(file: object, number: int, text: str, problem: str) -> InputError:
    """An error that shows a line, and then says `problem`, which should end with the way out."""
    shown = repr(text[:120]) + ("..." if len(text) > 120 else "")
    return InputError(f"{file}, line {number}: {shown}. {problem}")


def _next_line(file: InputFile, offset: int, longest_line: int) -> int:
    """Where the first line begins at or after `offset`, which is not zero."""
    for window in (1 << 12, longest_line + 3):
        content = file.location.read(offset - 1, offset - 1 + window)
        end = _LINE_END.search(content)
        if len(content) < window:
            return offset - 1 + (end.end() if end else len(content))
        if end and end.end() < window:
            return offset - 1 + end.end()
    raise _too_long(file, offset, longest_line)


def _too_long(file: InputFile, offset: int, longest_line: int) -> InputError:
    return InputError(
        f"{file} has a line of more than {longest_line:,} bytes, which is the limit, around byte "
        f"{offset:,}. Check that it is a text file with one record on each line."
    )

"""Edges or entries in scratch: parts of a bounded size, with a compact file for each column."""

import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from streamsvd.ingest.sorting import Block
from streamsvd.kernels.sorting_bits import pack, rank, unpack
from streamsvd.kernels.spans import Array
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import shared_in_process, stop_if_cancelled
from streamsvd.storage.ids import arrow_text

# Entries in the block, bytes of packed numbers, and bytes of text or -1 for integers.
_BLOCK_HEADER = struct.Struct("<qqq")
# Numbers that are packed with one width, so that a rare large one widens only its own stretch.
_STRIDE = 4096


class Edges(NamedTuple):
    """A block of edges. A column of ids is an int64 array or an Arrow ``large_string`` array."""

    ids: Sequence[Any]
    weights: Array | None


class ParsedPart(NamedTuple):
    """For each column of ids: its bytes of text, and its least and greatest integer."""

    name: str
    size: int
    text_bytes: list[int]
    lowest: list[int]
    highest: list[int]


class Parsed(TypedDict):
    """What a parser made and saw: lines counted by kind, and examples as (file, number, text).

    For text, `files` has the counts of each file.
    """

    parts: list[ParsedPart]
    counts: dict[str, int]
    examples: dict[str, Any]
    files: NotRequired[list[dict[str, int]]]


def combined(results: Iterable[Parsed]) -> Parsed:
    """The results of tasks, in the order of the input, as one."""
    parts, counts, examples = list[ParsedPart](), Counter[str](), dict[str, Any]()
    for result in results:
        parts += result["parts"]
        counts.update(result["counts"])
        examples = result["examples"] | examples
    return Parsed(parts=parts, counts=counts, examples=examples)


def write_parts(
    blocks: Iterable[Edges], folder: Location, prefix: str, size: int
) -> list[ParsedPart]:
    """Save `blocks`, whose buffers may be reused, in parts of about `size` bytes in memory."""
    parts: list[ParsedPart] = []
    files: dict[str, list[Any]] = {}
    held = 0

    def flush() -> None:
        for suffix, buffers in files.items():
            (folder / f"{parts[-1].name}.{suffix}").write(*buffers)
        files.clear()

    for ids, weights in blocks:
        stop_if_cancelled()  # one task may read the whole of a compressed file
        count = len(ids[0] if weights is None else weights)
        if not count:
            continue
        if not files:
            name, columns, held = f"{prefix}-{len(parts)}", len(ids), 0
            parts.append(
                ParsedPart(name, 0, [0] * columns, [2**63] * columns, [-(2**63)] * columns)
            )
        part = parts[-1] = parts[-1]._replace(size=parts[-1].size + count)
        for column, block in enumerate(ids):
            files.setdefault(str(column), []).extend(encoded(block))
            held += block.nbytes
            if isinstance(block, np.ndarray):
                part.lowest[column] = min(part.lowest[column], int(block.min()))
                part.highest[column] = max(part.highest[column], int(block.max()))
            else:
                part.text_bytes[column] += len(text_buffers(block)[1])
        if weights is not None:
            files.setdefault("weights", []).append(weights.astype(np.float64))
            held += weights.nbytes
        if held >= size:
            flush()
    flush()
    return parts


def kept_ids(column: Any, keep: Array) -> Any:
    return column[keep] if isinstance(column, np.ndarray) else column.filter(keep)


def encoded(block: Any) -> list[Any]:
    """One block of a column, as buffers to write. Text is its lengths and then its bytes."""
    numbers, text = block, None
    if not isinstance(block, np.ndarray):
        offsets, content = text_buffers(block)
        numbers, text = np.diff(offsets), content.tobytes()
    packed = pack(np.require(numbers, np.int64, ["C", "W"]).view(np.uint64), _STRIDE, False)[0]
    header = _BLOCK_HEADER.pack(len(block), len(packed), -1 if text is None else len(text))
    return [header, packed.tobytes(), text or b""]


def read_blocks(file: Location, start: int = 0, stop: int | None = None) -> Iterator[Any]:
    """The `encoded` blocks in a file, or in its bytes from `start` to `stop`."""
    content = np.empty((file.size() if stop is None else stop) - start + 8, np.uint8)
    size, position = file.read_into(content[:-8], start=start), 0
    while position < size:
        count, packed_bytes, text_bytes = _BLOCK_HEADER.unpack_from(content.data, position)
        position += _BLOCK_HEADER.size
        numbers = np.empty(count + 1, np.int64)
        unpack(content[position:], _STRIDE, False, numbers[1:].view(np.uint64))
        position += packed_bytes
        if text_bytes < 0:
            yield numbers[1:]
        else:
            numbers[0] = 0
            yield arrow_text(numbers.cumsum(), content[position:][:text_bytes])
            position += text_bytes


@dataclass(frozen=True)
class Lookup:
    """The column files in `folder` hold positions or, with a `bitmap`, ids to look up in it."""

    folder: Location
    bitmap: Location | None = None
    lowest: int = 0

    def positions(self, part: ParsedPart, column: int) -> Iterator[Array]:
        """For use within a task."""
        loaded: dict[Location, tuple[Array, Array]] = shared_in_process(dict)
        if self.bitmap is not None and self.bitmap not in loaded:
            words = np.frombuffer(self.bitmap.read(), np.uint64)
            marks = np.bitwise_count(words)
            loaded[self.bitmap] = words, marks.cumsum(dtype=np.uint32) - marks
        for block in read_blocks(self.folder / f"{part.name}.{column}"):
            if self.bitmap is not None:
                rank(block, self.lowest, *loaded[self.bitmap])
            yield block


def read_entries(
    rows: Lookup, columns: Lookup, weights: Location | None, part: ParsedPart
) -> Iterator[Block]:
    """A part as blocks for the sort. `weights` is the folder that has them, if there are any."""
    values, start = None if weights is None else read_weights(weights, part), 0
    for row, column in zip(rows.positions(part, 0), columns.positions(part, 1), strict=True):
        yield row, column, None if values is None else values[start : start + len(row)]
        start += len(row)


def read_weights(folder: Location, part: ParsedPart) -> Array:
    weights = np.empty(part.size)
    (folder / f"{part.name}.weights").read_into(weights)
    return weights


def text_buffers(strings: Any) -> tuple[Array, Array]:
    """The offsets, from zero, and the bytes of a ``large_string`` array without nulls."""
    _, offset_buffer, text = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(strings) + 1, 8 * strings.offset)
    return offsets - offsets[0], np.frombuffer(text, np.uint8)[offsets[0] : offsets[-1]]

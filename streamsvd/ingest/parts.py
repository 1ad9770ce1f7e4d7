"""Parsed edges in scratch: parts of a bounded size, with a compact file for each column."""

import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from streamsvd.ingest.stages import task_budget
from streamsvd.kernels.sorting_bits import pack, unpack
from streamsvd.kernels.spans import Array
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import stop_if_cancelled

# Entries in the block, bytes of packed numbers, and bytes of text or -1 for integers.
_BLOCK_HEADER = struct.Struct("<qqq")
_STRIDE = 4096


class Edges(NamedTuple):
    """A block of edges. A column of ids is an int64 array or an Arrow ``large_string`` array."""

    ids: Sequence[Any]
    weights: Array | None


class Part(NamedTuple):
    """For each column of ids: its bytes of text, and its least and greatest integer."""

    name: str
    size: int
    text_bytes: list[int]
    lowest: list[int]
    highest: list[int]


class Parsed(TypedDict):
    """What a parser made and saw: lines counted by kind, and examples as (file, number, text)."""

    parts: list[Part]
    counts: dict[str, int]
    examples: dict[str, Any]


def combined(results: Iterable[Parsed]) -> Parsed:
    """The results of tasks, in the order of the input, as one."""
    parts, counts, examples = list[Part](), Counter[str](), dict[str, Any]()
    for result in results:
        parts += result["parts"]
        counts.update(result["counts"])
        examples = result["examples"] | examples
    return Parsed(parts=parts, counts=counts, examples=examples)


def part_bytes() -> int:
    """The size of a part in memory."""
    return min(task_budget() // 16, 1 << 23)


def write_parts(blocks: Iterable[Edges], folder: Location, prefix: str, size: int) -> list[Part]:
    """Save `blocks`, whose buffers may be reused, in parts of about `size` bytes in memory."""
    parts: list[Part] = []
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
            parts.append(Part(name, 0, [0] * columns, [2**63] * columns, [-(2**63)] * columns))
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
    if isinstance(block, np.ndarray):
        packed = pack(np.require(block, np.int64, ["C", "W"]).view(np.uint64), _STRIDE, False)[0]
        return [_BLOCK_HEADER.pack(len(block), len(packed), -1), packed.tobytes()]
    offsets, text = text_buffers(block)
    packed = pack(np.diff(offsets).view(np.uint64), _STRIDE, False)[0]
    return [
        _BLOCK_HEADER.pack(len(block), len(packed), len(text)),
        packed.tobytes(),
        text.tobytes(),
    ]


def read_blocks(file: Location) -> Iterator[Any]:
    content = np.empty(file.size() + 8, np.uint8)
    size, position = file.read_into(content[:-8]), 0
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


def with_weights(
    blocks: Iterable[tuple[Array, Array]], folder: Location | None, part: Part
) -> Iterator[tuple[Array, Array, Array | None]]:
    """Add to the blocks of a part's two columns their weights, if `folder` has any."""
    weights, start = None if folder is None else read_weights(folder, part), 0
    for rows, columns in blocks:
        yield rows, columns, None if weights is None else weights[start : start + len(rows)]
        start += len(rows)


def read_weights(folder: Location, part: Part) -> Array:
    weights = np.empty(part.size)
    (folder / f"{part.name}.weights").read_into(weights)
    return weights


def arrow_text(offsets: Array, text: Array) -> Any:
    """A ``large_string`` array over these buffers, which are neither copied nor checked."""
    import pyarrow as pa

    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


def text_buffers(strings: Any) -> tuple[Array, Array]:
    """The offsets, from zero, and the bytes of a ``large_string`` array without nulls."""
    _, offset_buffer, text = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(strings) + 1, 8 * strings.offset)
    return offsets - offsets[0], np.frombuffer(text, np.uint8)[offsets[0] : offsets[-1]]

"""The dictionary for text and for scattered integers, which need not fit in memory.

Each group of parts gets a sorted dictionary of its own. These are merged a range of ids at a
time, which tells each group the final position of each of its ids.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamsvd.readers.parts import Part, encoded, read_blocks, text_buffers
from streamsvd.readers.stages import batches, task_budget
from streamsvd.runtime.location import Location
from streamsvd.runtime.memory import Array, return_freed_memory
from streamsvd.runtime.scheduler import current_plan, run

# Memory for an id and for each byte of its text, if no id is repeated and Arrow's hash table and
# buffers have just doubled.
_ID_BYTES, _TEXT_FACTOR = 120, 5
_DIGITS = 20


class _Local(NamedTuple):
    """A group's dictionary, saved in blocks: their first ids, places and costs in memory."""

    firsts: list[Any]
    places: list[int]
    costs: list[int]


def build_dictionary(
    parsed: Location, parts: Sequence[Part], columns: Sequence[int], is_text: bool, folder: Location
) -> dict[str, Any]:
    """Write the sorted ids in shards, and each part's `columns` as positions, into `folder`."""
    workers = current_plan().workers
    costs = [_part_cost(part, columns, is_text) for part in parts]
    budget = min(task_budget(), max(sum(costs) // workers + max(costs), 1 << 24), 1 << 32)
    groups = [
        [f"{parts[index].name}.{column}" for index in group for column in columns]
        for group in batches(costs, budget)
    ]
    block_cost = min(max(budget // (8 * len(groups)), 1 << 10), 1 << 20)
    current_plan().require(
        400 * sum(costs) / block_cost + 64 * len(groups) ** 2, "The dictionary of ids"
    )
    steps = _Steps(parsed, folder, pa.large_string() if is_text else pa.int64())
    encode = partial(steps.encode, block_cost)
    dictionaries = run("relabel", encode, list(enumerate(groups)), task_bytes=budget)

    blocks = sorted(
        (first, cost)
        for one in dictionaries
        for first, cost in zip(one.firsts, one.costs, strict=True)
    )
    costs = [cost for _, cost in blocks]
    share = min(budget * 3 // 4, max(sum(costs) // workers + block_cost, 1 << 22))
    cuts = sorted({blocks[batch.start][0] for batch in batches(costs, share)})
    ranges = [
        (shard, low, high, [_span(one, low, high) for one in dictionaries])
        for shard, (low, high) in enumerate(zip(cuts, [*cuts[1:], None], strict=True))
    ]
    merged = run("relabel", steps.merge, ranges, task_bytes=budget)
    counts, text_bytes, bounds = map(list, zip(*merged, strict=True))

    bases, bounds_by_group = np.cumsum([0, *counts]), np.array(bounds).T
    items = [
        (index, names, bounds_by_group[index : index + 2]) for index, names in enumerate(groups)
    ]
    run("relabel", partial(steps.translate, bases), items, task_bytes=budget)
    for name in folder.names():
        if name.startswith(("local-", "codes-", "ranks-")):
            (folder / name).remove()
    if not is_text:
        return {"counts": counts}
    (folder / f"starts-{len(counts)}").write(np.zeros(1, np.int64))
    return {"counts": counts, "text_bytes": text_bytes}


def _part_cost(part: Part, columns: Sequence[int], is_text: bool) -> int:
    text = [part.text_bytes[column] or is_text * _DIGITS * part.size for column in columns]
    return len(columns) * part.size * _ID_BYTES + _TEXT_FACTOR * sum(text)


def _span(dictionary: _Local, low: Any, high: Any) -> tuple[int, int]:
    """The bytes of the blocks that may hold ids from `low` up to `high`."""
    first = max(bisect_right(dictionary.firsts, low) - 1, 0)
    last = len(dictionary.firsts) if high is None else bisect_left(dictionary.firsts, high)
    return dictionary.places[first], dictionary.places[last]


@dataclass(frozen=True)
class _Steps:
    parsed: Location
    folder: Location
    id_type: Any

    def encode(self, block_cost: int, item: tuple[int, list[str]]) -> _Local:
        """Save a group's sorted ids, and its columns as places among them."""
        group, names = item
        files = [list(map(self._typed, read_blocks(self.parsed / name))) for name in names]
        lengths = [len(blocks) for blocks in files]
        coded = pa.chunked_array(
            [block for blocks in files for block in blocks]
        ).dictionary_encode()
        del files
        ids, chunks = coded.chunk(0).dictionary, coded.iterchunks()
        order = pc.sort_indices(ids).to_numpy()
        places = np.empty(len(ids), np.int64)
        places[order] = np.arange(len(ids))
        for name, length in zip(names, lengths, strict=True):
            blocks = (places.take(next(chunks).indices.to_numpy()) for _ in range(length))
            _write_column(self.folder / f"codes-{name}", blocks)
        ids = ids.take(order)
        del coded, chunks, order, places

        ends = _ID_BYTES * np.arange(len(ids) + 1)
        if self.id_type != pa.int64():
            ends += _TEXT_FACTOR * text_buffers(ids)[0]
        cuts = np.unique([*ends.searchsorted(np.arange(0, ends[-1], block_cost)), len(ids)])
        saved = [
            pa.record_batch([ids[start:stop]], ["id"]).serialize()
            for start, stop in zip(cuts, cuts[1:], strict=False)
        ]
        (self.folder / f"local-{group}").write(*saved)
        firsts, bytes_at = ids.take(cuts[:-1]).to_pylist(), np.cumsum([0, *map(len, saved)])
        del ids, saved
        _release(ends[-1])
        return _Local(firsts, bytes_at.tolist(), np.diff(ends[cuts]).tolist())

    def merge(self, item: tuple[int, Any, Any, list[tuple[int, int]]]) -> tuple[int, int, Array]:
        """Save one shard of the ids, and the rank within it of each group's ids in turn."""
        shard, low, high, spans = item
        pieces = [self._between(group, span, low, high) for group, span in enumerate(spans)]
        bounds = np.cumsum([0, *map(len, pieces)])
        coded = pa.concat_arrays(pieces).dictionary_encode()
        del pieces
        order = pc.sort_indices(coded.dictionary).to_numpy()
        ranks = np.empty(len(order), np.uint32)
        ranks[order] = np.arange(len(order))
        (self.folder / f"ranks-{shard}").write(ranks.take(coded.indices.to_numpy()))
        ids = coded.dictionary.take(order)
        if self.id_type == pa.int64():
            content = ids.to_numpy()
        else:
            offsets, content = text_buffers(ids)
            (self.folder / f"starts-{shard}").write(offsets[:-1])
        (self.folder / f"ids-{shard}").write(content)
        count, size = len(ids), content.nbytes
        del coded, order, ids, content
        _release(bounds[-1] * _ID_BYTES)
        return count, size, bounds

    def translate(self, bases: Array, item: tuple[int, list[str], Array]) -> None:
        _, names, (starts, stops) = item
        positions, used = np.empty(np.sum(stops - starts), np.uint32), 0
        for shard in np.flatnonzero(stops > starts):
            ranks = positions[used : used + stops[shard] - starts[shard]]
            (self.folder / f"ranks-{shard}").read_into(ranks, start=4 * int(starts[shard]))
            ranks += bases[shard].astype(np.uint32)
            used += len(ranks)
        for name in names:
            blocks = map(positions.take, read_blocks(self.folder / f"codes-{name}"))
            _write_column(self.folder / name, blocks)

    def _typed(self, block: Any) -> Any:
        # A plain integer has one spelling, so it can become text again without the file.
        return pa.array(block).cast(self.id_type) if isinstance(block, np.ndarray) else block

    def _between(self, group: int, span: tuple[int, int], low: Any, high: Any) -> Any:
        content = (self.folder / f"local-{group}").read(*span) if span[1] > span[0] else b""
        schema = pa.schema([("id", self.id_type)])
        messages = pa.ipc.MessageReader.open_stream(content)
        blocks = [pa.ipc.read_record_batch(message, schema)[0] for message in messages]
        ids = pa.chunked_array(blocks, self.id_type).combine_chunks()
        start = bisect_left(ids, low, key=_value)
        return ids[start : None if high is None else bisect_left(ids, high, key=_value)]


def _value(scalar: Any) -> Any:
    return scalar.as_py()


def _write_column(file: Location, blocks: Any) -> None:
    file.write(*(buffer for block in blocks for buffer in encoded(block)))


def _release(cost: int) -> None:
    """Arrow and NumPy have allocators of their own, and neither can use what the other keeps."""
    if cost > 1 << 24:
        return_freed_memory()

"""The dictionary for text and for scattered integers, which need not fit in memory.

Each task numbers the ids that it meets, and saves them sorted whenever its memory is full. These
local dictionaries are merged a range of ids at a time, which gives each of their ids a position.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamsvd.ingest.parts import ParsedPart, encoded, read_blocks, text_buffers
from streamsvd.ingest.stages import batches
from streamsvd.kernels.parsing_ids import IdTable
from streamsvd.kernels.spans import Array
from streamsvd.runtime.location import Location
from streamsvd.runtime.memory import return_freed_memory
from streamsvd.runtime.scheduler import current_plan, run, stop_if_cancelled
from streamsvd.storage.ids import arrow_text

# Memory for an id and for each byte of it, while it is numbered, sorted and saved.
_ID_BYTES, _TEXT_FACTOR = 96, 4
# The longest that a 64-bit integer is as text.
_DIGITS = 20


class _Local(NamedTuple):
    """The dictionary of some column `files`, in blocks with their first ids, places and costs."""

    files: list[str]
    firsts: list[Any]
    places: list[int]
    costs: list[int]


def build_dictionary(
    parsed: Location,
    parts: Sequence[ParsedPart],
    columns: Sequence[int],
    is_text: bool,
    folder: Location,
) -> dict[str, Any]:
    """Write the sorted ids in shards, and each part's `columns` as positions, into `folder`."""
    plan, id_bytes = current_plan(), _DIGITS if is_text else 8
    files = [
        (f"{part.name}.{column}", _cost(part.size, part.text_bytes[column] or id_bytes * part.size))
        for part in parts
        for column in columns
    ]
    costs = [cost for _, cost in files]
    budget = min(plan.sort_bytes, sum(costs), 1 << 33)
    # The driver holds an id for each block, and a merge reads a block of every dictionary.
    n_blocks = min(math.isqrt(plan.result_bytes // 200), 8 * math.ceil(sum(costs) / budget))
    block_cost = budget // max(n_blocks, 16) + 1
    id_type = pa.large_string() if is_text else pa.int64()
    steps = _Steps(parsed, folder, id_type, budget, min(block_cost, 1 << 22))
    share = max(min(sum(costs) // plan.workers + max(costs), 64 * budget), min(budget, 1 << 25))
    groups = [files[group] for group in batches(costs, share)]
    made = run("relabel", steps.encode, groups, task_bytes=budget)
    dictionaries = [one for some in made for one in some]
    if (excess := 2 * len(dictionaries) * steps.block_cost / budget) > 1:
        plan.require(plan.workspace * excess ** (2 / 3), "The dictionary of ids")

    blocks = sorted(
        pair for one in dictionaries for pair in zip(one.firsts, one.costs, strict=True)
    )
    costs = [cost for _, cost in blocks]
    share = min(budget // 2, max(sum(costs) // plan.workers + steps.block_cost, 1 << 22))
    cuts = sorted({blocks[batch.start][0] for batch in batches(costs, share)})
    ranges = [
        (shard, low, high, [_span(one, low, high) for one in dictionaries])
        for shard, (low, high) in enumerate(pairwise([*cuts, None]))
    ]
    merged = run("relabel", steps.merge, ranges, task_bytes=budget)
    counts, text_bytes, bounds = zip(*merged, strict=True)

    items = list(
        zip([one.files for one in dictionaries], pairwise(np.array(bounds).T), strict=True)
    )
    run("relabel", partial(steps.translate, np.cumsum([0, *counts])), items, task_bytes=budget)
    for name in folder.names():
        if name.startswith(("local-", "order-", "codes-", "ranks-")):
            (folder / name).remove()
    if not is_text:
        return {"counts": counts}
    (folder / f"starts-{len(counts)}").write(np.zeros(1, np.int64))
    return {"counts": counts, "text_bytes": text_bytes}


def _cost(n_ids: Any, text_bytes: Any) -> Any:
    return _ID_BYTES * n_ids + _TEXT_FACTOR * text_bytes


def _span(dictionary: _Local, low: Any, high: Any) -> tuple[str, int, int]:
    """The file and the bytes of the blocks that may hold ids from `low` up to `high`."""
    first = max(bisect_right(dictionary.firsts, low) - 1, 0)
    last = len(dictionary.firsts) if high is None else bisect_left(dictionary.firsts, high)
    return f"local-{dictionary.files[0]}", dictionary.places[first], dictionary.places[last]


@dataclass(frozen=True)
class _Steps:
    parsed: Location
    folder: Location
    id_type: Any
    budget: int
    block_cost: int

    def encode(self, files: Sequence[tuple[str, int]]) -> list[_Local]:
        """Rewrite column files as numbers in local dictionaries, and save those."""
        dictionaries, table, names = [], IdTable(), list[str]()
        for name, cost in files:
            stop_if_cancelled()
            if names and _cost(table.count, table.text_bytes) + cost > self.budget:
                dictionaries.append(self._save(table, names))
                names = []
                return_freed_memory()
            blocks = (table.number(*self._buffers(ids)) for ids in read_blocks(self.parsed / name))
            _write_column(self.folder / f"codes-{name}", blocks)
            names.append(name)
        return [*dictionaries, self._save(table, names)]

    def merge(
        self, item: tuple[int, Any, Any, list[tuple[str, int, int]]]
    ) -> tuple[int, int, Array]:
        """Save one shard of the ids, and the rank within it of each dictionary's ids in turn."""
        shard, low, high, spans = item
        return_freed_memory()
        table = IdTable()
        numbers = [table.number(*self._buffers(self._between(span, low, high))) for span in spans]
        ids, order = self._sorted(table)
        ranks = np.empty(len(order), np.uint32)
        ranks[order] = np.arange(len(order))
        (self.folder / f"ranks-{shard}").write(*map(ranks.take, numbers))
        offsets, content = self._buffers(ids)
        (self.folder / f"ids-{shard}").write(content)
        if self.id_type != pa.int64():
            (self.folder / f"starts-{shard}").write(offsets[:-1])
        return len(ids), len(content), np.cumsum([0, *map(len, numbers)])

    def translate(self, bases: Array, item: tuple[list[str], tuple[Array, Array]]) -> None:
        """Rewrite the column files of one dictionary as positions."""
        names, (starts, stops) = item
        order = np.frombuffer((self.folder / f"order-{names[0]}").read(), np.uint32)
        positions, used = np.empty(len(order), np.uint32), 0
        for shard in np.flatnonzero(stops > starts):
            ranks = np.empty(stops[shard] - starts[shard], np.uint32)
            (self.folder / f"ranks-{shard}").read_into(ranks, start=4 * int(starts[shard]))
            positions[order[used : used + len(ranks)]] = ranks + bases[shard]
            used += len(ranks)
        for name in names:
            blocks = (positions[codes] for codes in read_blocks(self.folder / f"codes-{name}"))
            _write_column(self.folder / name, blocks)

    def _buffers(self, ids: Any) -> tuple[Array, Array]:
        if self.id_type == pa.int64():
            return np.arange(0, 8 * len(ids) + 1, 8), np.asarray(ids).view(np.uint8)
        # A plain integer has one spelling, so it can become text again without the file.
        return text_buffers(
            pa.array(ids).cast(self.id_type) if isinstance(ids, np.ndarray) else ids
        )

    def _sorted(self, table: IdTable) -> tuple[Any, Array]:
        """Empty `table`. Return its ids in ascending order, and the numbers that they had."""
        offsets, text = table.drain()
        return_freed_memory()  # Arrow's allocator cannot use what NumPy's keeps, nor the reverse
        ids = (
            pa.array(text.view(np.int64))
            if self.id_type == pa.int64()
            else arrow_text(offsets, text)
        )
        order = pc.sort_indices(ids).to_numpy().astype(np.uint32)
        return ids.take(order), order

    def _save(self, table: IdTable, names: list[str]) -> _Local:
        ids, order = self._sorted(table)
        (self.folder / f"order-{names[0]}").write(order)
        ends = _cost(np.arange(len(ids) + 1), self._buffers(ids)[0])
        cuts = np.unique([*ends.searchsorted(np.arange(0, ends[-1], self.block_cost)), len(ids)])
        plain = ids.to_numpy() if self.id_type == pa.int64() else ids
        saved = [b"".join(encoded(plain[low:high])) for low, high in pairwise(cuts)]
        (self.folder / f"local-{names[0]}").write(*saved)
        places = np.cumsum([0, *map(len, saved)]).tolist()
        return _Local(names, ids.take(cuts[:-1]).to_pylist(), places, np.diff(ends[cuts]).tolist())

    def _between(self, span: tuple[str, int, int], low: Any, high: Any) -> Any:
        name, start, stop = span
        blocks = list(read_blocks(self.folder / name, start, stop))
        ids = pa.chunked_array(blocks, self.id_type).combine_chunks()
        first = bisect_left(ids, low, key=_value)
        return ids[first : None if high is None else bisect_left(ids, high, key=_value)]


def _value(scalar: Any) -> Any:
    return scalar.as_py()


def _write_column(file: Location, blocks: Iterable[Array]) -> None:
    file.write(*(buffer for block in blocks for buffer in encoded(block)))

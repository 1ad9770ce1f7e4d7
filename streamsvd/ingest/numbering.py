"""Numbering ids in ascending order: through a bitmap if they are dense, or else a dictionary."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamsvd.errors import InputError
from streamsvd.ingest.parts import Edges, Lookup, ParsedPart, read_blocks, write_parts
from streamsvd.ingest.pipeline import require_supported
from streamsvd.ingest.stages import Stages, batches
from streamsvd.kernels.sorting_bits import list_marked, mark
from streamsvd.kernels.spans import Array, cut
from streamsvd.panels.sweeps import materialise
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import current_plan, run
from streamsvd.storage.arrays import Panel
from streamsvd.storage.ids import TextIds

# A shard has up to a million ids, so listing one takes 8 MB at most.
_WORDS_A_SHARD = 1 << 14


class Numbering(NamedTuple):
    """The ids of one side of the matrix, and the way to the positions of the parsed edges."""

    ids: Panel
    lookup: Lookup


def number_ids(
    stages: Stages, side: str, parts: Sequence[ParsedPart], columns: Sequence[int]
) -> Numbering:
    """Number the ids in `columns` of the parsed `parts`, in the stage ``ids-{side}``."""
    parsed, folder = stages.folder / "parse", stages.folder / f"ids-{side}"
    found = stages.run(f"ids-{side}", partial(_number, parsed, parts, columns))
    counts = found["counts"]
    require_supported(sum(counts))
    if "text_bytes" not in found:
        ids: Panel = _Shards(folder, "ids", counts, np.dtype(np.int64))
    else:
        # Each shard lists where its ids start. One more holds the end of the last.
        bases = np.cumsum([0, *found["text_bytes"]]).tolist()
        offsets = _Shards(folder, "starts", [*counts, 1], np.dtype(np.int64), bases)
        ids = TextIds(offsets, _Shards(folder, "ids", found["text_bytes"], np.dtype(np.uint8)))
    if "lowest" not in found:
        return Numbering(ids, Lookup(folder))
    return Numbering(ids, Lookup(parsed, folder / "bitmap", found["lowest"]))


def number_with_stored(
    stages: Stages, side: str, parts: Sequence[ParsedPart], columns: Sequence[int], stored: Panel
) -> tuple[Numbering, Panel]:
    """`number_ids` for those ids and the `stored` ones, and the new positions of the latter."""
    plan = current_plan()
    read = stored.read_arrow if isinstance(stored, TextIds) else stored.read

    def as_loops(span: slice) -> Iterator[Edges]:
        for block in cut(span, min(max(plan.part_bytes // 128, 64), 1 << 16)):
            yield Edges([read(block.start, block.stop)] * (max(columns) + 1), None)

    def save(span: slice) -> list[ParsedPart]:
        return write_parts(as_loops(span), parsed, f"{side}-{span.start}", plan.part_bytes)

    def save_positions(shard: int) -> None:
        blocks = numbering.lookup.positions(own[shard], columns[0])
        (folder / f"positions-{shard}").write(*(block.astype(np.int32) for block in blocks))

    parsed, folder, count = stages.folder / "parse", stages.folder / f"ids-{side}", stored.shape[0]
    with stages.timed("ids"):
        spans = cut(slice(0, count), plan.share(count, 1 << 18))
        own = [part for some in run("relabel", save, list(spans)) for part in some]
    numbering = number_ids(stages, side, [*own, *parts], columns)
    with stages.timed("ids"):
        run("relabel", save_positions, range(len(own)))
        shards = _Shards(folder, "positions", [part.size for part in own], np.dtype(np.int32))
        positions = materialise("relabel", shards)
        for span in cut(slice(0, count), 1 << 18):
            if (np.diff(positions.read(max(span.start - 1, 0), span.stop)) <= 0).any():
                raise InputError("The store's ids are not in ascending order, so none can join.")
    return numbering, positions


def _number(
    parsed: Location, parts: Sequence[ParsedPart], columns: Sequence[int], folder: Location
) -> dict[str, Any]:
    lowest = min(part.lowest[column] for part in parts for column in columns)
    highest = max(part.highest[column] for part in parts for column in columns)
    is_text = any(part.text_bytes[column] for part in parts for column in columns)
    plan, sizes = current_plan(), [part.size for part in parts]
    words = (highest - lowest) // 64 + 1
    room = min(plan.sort_bytes, plan.result_bytes // 2) // 64
    if is_text or words > min(room, max(sum(sizes), 1 << 16)):
        from streamsvd.ingest.dictionary import build_dictionary

        return build_dictionary(parsed, parts, columns, is_text, folder)

    share = plan.share(sum(sizes), max(1 << 18, words), max(1 << 26, 8 * words), rounds=2)
    groups = [
        [parsed / f"{part.name}.{column}" for part in parts[group] for column in columns]
        for group in batches(sizes, share)
    ]
    bitmap = np.zeros(words, np.uint64)
    for file in run("relabel", partial(_mark, lowest, words, folder), groups):
        bitmap |= np.frombuffer(file.read(), np.uint64)
        file.remove()
    (folder / "bitmap").write(bitmap)
    counts = []
    for shard, start in enumerate(range(0, words, _WORDS_A_SHARD)):
        marks = bitmap[start : start + _WORDS_A_SHARD]
        ids = np.empty(np.bitwise_count(marks).sum(), np.int64)
        list_marked(marks, lowest + 64 * start, ids)
        (folder / f"ids-{shard}").write(ids)
        counts.append(len(ids))
    return {"counts": counts, "lowest": lowest}


def _mark(lowest: int, words: int, folder: Location, files: Sequence[Location]) -> Location:
    bitmap = np.zeros(words, np.uint64)
    for file in files:
        for block in read_blocks(file):
            mark(block, lowest, bitmap)
    result = folder / f"bitmap-{files[0].url.rpartition('/')[2]}"
    result.write(bitmap)
    return result


@dataclass(frozen=True)
class _Shards:
    """A panel whose rows are in the files ``{name}-0``, ``{name}-1``..., each plus its base."""

    folder: Location
    name: str
    counts: Sequence[int]
    dtype: np.dtype[Any]
    bases: Sequence[int] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self.counts),)

    def read(self, start: int, stop: int) -> Array:
        rows, first = np.empty(stop - start, self.dtype), 0
        for shard, count in enumerate(self.counts):
            low, high = max(start, first), min(stop, first + count)
            if low < high:
                part, file = rows[low - start : high - start], self.folder / f"{self.name}-{shard}"
                file.read_into(part, start=(low - first) * self.dtype.itemsize)
                if self.bases is not None:
                    part += self.bases[shard]
            first += count
        return rows

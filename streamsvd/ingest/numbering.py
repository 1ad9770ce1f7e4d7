"""Numbering ids in ascending order: through a bitmap if they are dense, or else a dictionary."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamsvd.ingest.parts import Lookup, ParsedPart, read_blocks
from streamsvd.ingest.pipeline import require_supported
from streamsvd.ingest.stages import Stages, batches
from streamsvd.kernels.sorting_bits import list_marked, mark
from streamsvd.kernels.spans import Array
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import current_plan, run
from streamsvd.storage.arrays import Panel
from streamsvd.storage.ids import TextIds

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

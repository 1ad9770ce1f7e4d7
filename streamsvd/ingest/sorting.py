"""The external sort: blocks of entries become sorted runs without repeats, in both orientations.

A symmetric matrix is sorted as its upper triangle, and the lower one is made from the result.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from streamsvd.errors import InputError
from streamsvd.ingest.runs import Runs, Window, write_run
from streamsvd.kernels import sorting as kernels
from streamsvd.kernels.spans import Array
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import current_plan, run

Block = tuple[Array, Array, Array | None]
Loader = Callable[[], Iterable[Block]]

# Sums of the same repeats, taken in another order, may differ by rounding.
_MIRROR_TOLERANCE = 1e-13


class RepeatedEntry(InputError):
    """Raised by a task with a row and a column, for the reader to put into words."""


@dataclass(frozen=True)
class Merging:
    """How entries become a matrix.

    Attributes
    ----------
    weighted
        Whether values are stored. A block without any has ones.
    repeats
        ``"sum"``, ``"mean"``, ``"max"``, ``"last"`` or ``"error"``.
    symmetric
        Whether an entry stands for its mirror image too.
    directions
        How an entry and its mirror image combine: ``"auto"``, ``"sum"``, ``"mean"`` or ``"max"``.
        With None they are repeats like any others.
    gaps
        Whether a value may be NaN, as in a working copy of a matrix with missing cells.
    """

    weighted: bool
    repeats: str = "sum"
    symmetric: bool = False
    directions: str | None = None
    gaps: bool = False

    @property
    def value_columns(self) -> int:
        """Until all repeats have met, a mean is a sum and a count."""
        return self.weighted * (2 if self.repeats == "mean" else 1)

    @property
    def keeps_counts(self) -> bool:
        """Whether the values are means, whose counts are stored so that more can join them."""
        return self.value_columns == 2 and self.directions is None

    @property
    def entry_bytes(self) -> int:
        """The most memory that a task of any stage needs for each of its entries."""
        return 96 if self.weighted else 48


def merge_rule(name: str) -> int:
    return {"max": kernels.LARGEST, "last": kernels.LAST}.get(name, kernels.ADD)


def sort_sizes(n_entries: int, merging: Merging) -> tuple[int, int]:
    """Entries in a task, and between a run's samples. Refuses what the limit cannot sort."""
    plan = current_plan()
    # Small tasks stay in cache, but each reads from every run, so they grow with the input.
    wanted = plan.share(n_entries, 1 << 17, max(math.isqrt(n_entries << 16), 1 << 20))
    capacity = max(min(wanted, plan.sort_bytes // merging.entry_bytes), 64)
    n_runs = 2 * math.ceil((n_entries + 1) / capacity)
    stride = min(max(capacity // (32 * n_runs), 16), 4096)
    # The driver holds every sample, and each task's place in each run.
    index_bytes = 64 * (2 * n_entries // stride) + 48 * n_runs**2
    if index_bytes > 0.3 * plan.workspace:
        # With room for a task of c entries, that is about 10^4 (n / c)^2 bytes.
        entry_bytes = merging.entry_bytes * plan.threads / 0.6
        needed = (3e4 * (n_entries * entry_bytes) ** 2) ** (1 / 3)
        plan.require(needed, f"Sorting about {n_entries:,} entries")
    return capacity, stride


@dataclass(frozen=True)
class Sorter:
    """The two stages of the sort. Each returns JSON, and its tasks can be run again."""

    shape: tuple[int, int]
    tile: tuple[int, int]
    merging: Merging
    capacity: int
    stride: int

    @property
    def bits(self) -> kernels.Bits:
        height, width = (side.bit_length() - 1 for side in self.tile)
        n_rows, n_cols = (max(length - 1, 0) for length in self.shape)
        return (n_rows >> height).bit_length(), (n_cols >> width).bit_length(), height, width

    @property
    def T(self) -> "Sorter":
        return replace(self, shape=self.shape[::-1], tile=self.tile[::-1])

    @property
    def task_bytes(self) -> int:
        return self.capacity * self.merging.entry_bytes

    def make_runs(self, groups: Sequence[Sequence[Loader]], folder: Location) -> dict[str, Any]:
        """Sort what each group of loaders yields, `capacity` entries at a time."""
        task = partial(self._runs_of, folder)
        results = run("relabel", task, list(enumerate(groups)), task_bytes=self.task_bytes)
        return {
            "runs": [made for runs, _ in results for made in runs],
            "stride": self.stride,
            "tile": self.tile,
            "records": sum(records for _, records in results),
        }

    def merge_runs(self, runs: Runs, folder: Location) -> dict[str, Any]:
        """Merge repeats and directions, and write each range of keys and its transpose."""
        windows = list(enumerate(runs.even_windows(self.capacity)))
        results = run(
            "sort", partial(self._merge, runs, folder), windows, task_bytes=self.task_bytes
        )
        return {
            "matrix": [made for result in results for made in result["matrix"]],
            "transpose": [made for result in results for made in result["transpose"]],
            "stride": self.stride,
            "diagonal": sum(result["diagonal"] for result in results),
            "mirrored": sum(result["mirrored"] for result in results),
        }

    def _runs_of(
        self, folder: Location, item: tuple[int, Sequence[Loader]]
    ) -> tuple[list[tuple[str, int]], int]:
        number, loaders = item
        fold, sided = self.merging.symmetric, self.merging.directions is not None
        keys = np.empty(self.capacity, np.uint64)
        values = np.empty((self.capacity, self.merging.value_columns))
        runs: list[tuple[str, int]] = []
        used = records = 0

        def flush() -> None:
            kernels.sort_entries(keys[:used], values[:used])
            merged = self._without_repeats(keys[:used], values[:used])
            runs.extend(self._write(folder, f"{number}-{len(runs)}", *merged))

        for rows, columns, weights in (block for loader in loaders for block in loader()):
            records, start = records + len(rows), 0
            while start < len(rows):
                count = min(len(rows) - start, self.capacity - used)
                part, room = slice(start, start + count), slice(used, used + count)
                kernels.make_keys(rows[part], columns[part], self.bits, fold, sided, keys[room])
                values[room] = 1
                if weights is not None and self.merging.weighted:
                    values[room, 0] = weights[part]
                start, used = start + count, used + count
                if used == self.capacity:
                    flush()
                    used = 0
        flush()
        return runs, records

    def _merge(self, runs: Runs, folder: Location, item: tuple[int, Window]) -> dict[str, Any]:
        number, window = item
        keys, values = self._without_repeats(*runs.read(window)[:2])
        if self.merging.keeps_counts:
            values[:, 0] /= values[:, 1]
        elif values.shape[1] == 2:
            values = values[:, :1] / values[:, 1:]
        mirrored = 0
        if self.merging.directions is not None:
            keys, values, mirrored = self._joined_directions(keys, values)
        matrix = self._write(folder, f"matrix-{number}", keys, values)
        kept, diagonal = kernels.transpose_keys(keys, values, self.bits, not self.merging.symmetric)
        kernels.sort_entries(keys[:kept], values[:kept])
        return {
            "matrix": matrix,
            "transpose": self._write(folder, f"transpose-{number}", keys[:kept], values[:kept]),
            "diagonal": diagonal,
            "mirrored": mirrored,
        }

    def _without_repeats(self, keys: Array, values: Array) -> tuple[Array, Array]:
        if self.merging.repeats == "error":
            if not (repeats := keys[1:] == keys[:-1]).any():
                return keys, values
            key = int(keys[repeats.argmax()])
            sided = self.merging.directions is not None
            row, column = kernels.key_position(key >> sided, self.bits)
            raise RepeatedEntry(*((column, row) if sided and key & 1 else (row, column)))
        count = kernels.merge_repeats(keys, values, merge_rule(self.merging.repeats))
        return keys[:count], values[:count]

    def _joined_directions(self, keys: Array, values: Array) -> tuple[Array, Array, int]:
        """Also count the pairs that were listed both ways with one weight."""
        keys >>= np.uint64(1)
        pairs = np.flatnonzero(keys[1:] == keys[:-1])
        one, other = values[pairs], values[pairs + 1]
        with np.errstate(all="ignore"):  # a sum that overflowed is reported when it is written
            equal = np.abs(one - other) <= _MIRROR_TOLERANCE * np.abs(one)
        if self.merging.directions == "mean":
            values[pairs], values[pairs + 1] = one / 2, other / 2
        count = kernels.merge_repeats(keys, values, merge_rule(self.merging.directions or ""))
        return keys[:count], values[:count], int(equal.all(axis=1).sum())

    def _write(
        self, folder: Location, name: str, keys: Array, values: Array
    ) -> list[tuple[str, int]]:
        if not len(keys):
            return []
        write_run(folder / name, keys, values, self.stride)
        return [(name, len(keys))]

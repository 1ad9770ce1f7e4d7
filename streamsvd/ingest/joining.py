"""The merge of a stored matrix with new sorted entries, a stripe after another.

The stored entries are read twice and never copied to scratch. The first pass finds the new entries
that are stored already, which says where each stripe will start.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from streamsvd.ingest.runs import Runs, Window
from streamsvd.ingest.shifted import Shifted
from streamsvd.ingest.sorting import RepeatedEntry, merge_rule
from streamsvd.ingest.streams import Fragment, RowStream, join_fragments
from streamsvd.ingest.writing import as_stored, repeat_counts
from streamsvd.kernels import joining, sorting
from streamsvd.kernels.spans import Array
from streamsvd.runtime.location import Location
from streamsvd.runtime.memory import pool
from streamsvd.runtime.scheduler import current_plan, run, stop_if_cancelled
from streamsvd.storage.group import StoreWriter
from streamsvd.storage.tiles import TileArrays, create_tiles

# Stored entries that are merged at a time, so that they stay in cache.
_AT_A_TIME = 1 << 19
# Tasks for each worker. Neighbouring tasks both read the stripe between them, so they are few.
_ROUNDS = 4


class StoredAlready(NamedTuple):
    """How many new entries are stored already, how many of those are loops, and where one is."""

    entries: int
    loops: int
    example: tuple[int, int] | None


class _Stretch(NamedTuple):
    """A `window` of new entries within one `stripe`: how many are `added`, and which are not."""

    stripe: int
    window: Window
    added: int
    shared: StoredAlready


@dataclass(frozen=True)
class Joined:
    """`stored` and `new` entries, of which an entry of both is merged by the rule `repeats`.

    Stripe ``i`` starts at entry ``starts[i]``. With `halve`, new values off the diagonal are
    halved. The stored values have the same columns as the new ones.
    """

    stored: Shifted
    new: Runs
    repeats: str
    stretches: Sequence[_Stretch]
    starts: Array
    halve: bool = False

    @classmethod
    def of(cls, stored: Shifted, new: Runs, repeats: str) -> "Joined":
        """The first pass."""
        sorter, sizes = stored.sorter, stored.stripe_sizes()
        shift = np.uint64(sum(sorter.bits[1:]))
        lows = np.array([window.low for window in new.even_windows(sorter.capacity // 4)])
        cuts = np.union1d(np.arange(len(sizes) + 1, dtype=np.uint64) << shift, lows)
        windows, stripes = new.windows(cuts[:-1], cuts[1:]), (cuts[:-1] >> shift).astype(np.int64)
        costs = (sizes / np.bincount(stripes))[stripes] + new.total / len(windows)
        pattern = replace(stored, tiles=replace(stored.tiles, values=None))
        items = [windows[group] for group in _shares(costs)]
        found = run("count", partial(_look_up, pattern, new), items, task_bytes=sorter.task_bytes)
        stretches = [stretch for some in found for stretch in some]
        np.add.at(sizes, stripes, [stretch.added for stretch in stretches])
        return cls(stored, new, repeats, stretches, np.append(0, sizes.cumsum()))

    @property
    def shared(self) -> StoredAlready:
        entries, loops, examples = zip(*(one.shared for one in self.stretches), strict=True)
        return StoredAlready(sum(entries), sum(loops), next(filter(None, examples), None))

    def write(
        self, writer: StoreWriter, dtype: np.dtype[Any], folder: Location, transpose: bool
    ) -> None:
        """The second pass."""
        sorter = self.stored.sorter
        form = sorter.shape, sorter.tile, int(self.starts[-1])
        weights, counted = dtype if sorter.merging.weighted else None, sorter.merging.keeps_counts
        arrays = create_tiles(writer, *form, weights, transpose=transpose, repeats=counted)
        stripes = [list(some) for _, some in groupby(self.stretches, lambda one: one.stripe)]
        items = [stripes[group] for group in _shares(np.diff(self.starts) + sorter.tile[0])]
        task = partial(replace(self, stretches=())._write_stripes, arrays, folder)
        left = run("write", task, items, task_bytes=sorter.task_bytes)
        fragments = {name: [part for some in left for part in some[name]] for name in left[0]}
        joins = [
            partial(join_fragments, getattr(arrays, name), fragments[name]) for name in fragments
        ]
        run("write", operator.call, joins)

    def _write_stripes(
        self, arrays: TileArrays, folder: Location, stripes: Sequence[Sequence[_Stretch]]
    ) -> dict[str, list[Fragment]]:
        first, height = stripes[0][0].stripe, self.stored.sorter.tile[0]
        starts = {"offsets": first, "counts": first * height, "sums": first * height}
        streams = {
            name: RowStream(array, starts.get(name, int(self.starts[first])), folder)
            for name, array in arrays._asdict().items()
            if array is not None
        }
        own = replace(self, stored=self.stored.for_task())
        for stretches in stripes:
            own._write_stripe(stretches, arrays, streams)
            own.stored.release(first, stretches[0].stripe)
        return {name: stream.close() for name, stream in streams.items()}

    def _write_stripe(
        self, stretches: Sequence[_Stretch], arrays: TileArrays, streams: dict[str, RowStream]
    ) -> None:
        sorter, stripe = self.stored.sorter, stretches[0].stripe
        _, across, height, width = bits = sorter.bits
        n_rows = min(sorter.tile[0], sorter.shape[0] - (stripe << height))
        counts, sums = np.zeros(n_rows, np.int64), np.zeros(n_rows)
        tiles = np.arange(arrays.offsets.shape[1], dtype=np.uint64) + np.uint64(stripe << across)
        edges, offsets = (
            tiles << np.uint64(height + width),
            np.full(len(tiles), self.starts[stripe]),
        )
        for stretch in stretches:
            for keys, values in self._merged(stretch, int(edges[-1])):
                stop_if_cancelled()
                weights = None
                if arrays.values is not None:
                    streams["values"].put(weights := as_stored(values[:, 0], arrays.values.dtype))
                if arrays.repeats is not None:
                    streams["repeats"].put(repeat_counts(values[:, 1]))
                entries = pool.empty(keys.shape, np.uint32)
                joining.tile_entries(keys, weights, bits, entries, counts, sums)
                streams["entries"].put(entries.view(np.uint16).reshape(-1, 2))
                offsets += keys.searchsorted(edges)
        streams["offsets"].put(offsets[None])
        streams["counts"].put(counts)
        streams["sums"].put(counts.astype(float) if arrays.values is None else sums)

    def _merged(self, stretch: _Stretch, end: int) -> Iterator[tuple[Array, Array]]:
        """The keys and values of a stretch in order, a few at a time. The stripe has an `end`."""
        sorter, (low, high, _) = self.stored.sorter, stretch.window
        new_keys, new_values, _ = self.new.read(stretch.window)
        if self.halve:
            sorting.halve_off_diagonal(new_keys, new_values, sorter.bits)
        tile, room = sorter.tile[0] * sorter.tile[1], max(sorter.capacity // 2, sorter.tile[1])
        n_tiles = len(self.stored.columns.before) - 1
        per_tile = (self.starts[stretch.stripe + 1] - self.starts[stretch.stripe]) / n_tiles
        step = max(int(min(_AT_A_TIME, room / 2) / max(per_tile, 1)), 1) * tile
        last = min(int(high), end)
        spans = [(start, min(start + step, last)) for start in range(int(low), last, step)][::-1]
        while spans:
            start, stop = span = spans.pop()
            part = slice(*new_keys.searchsorted(np.array(span, np.uint64)))
            if (found := self._merge(span, room, new_keys[part], new_values[part])) is None:
                spans += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
            else:
                yield self._without_repeats(*found) if stretch.shared.entries else found

    def _merge(
        self, span: tuple[int, int], room: int, new_keys: Array, new_values: Array
    ) -> tuple[Array, Array] | None:
        """None if more than `room` stored entries are in the `span` of keys."""
        bits, n_columns = self.stored.sorter.bits, new_values.shape[1]
        chunk = getattr(self.stored.tiles.entries, "chunk_rows", 0)
        size = room + max(chunk, len(new_keys)) + 1
        keys, spare = pool.empty((size,), np.uint64), pool.empty((chunk,), np.uint64)
        values = pool.empty((size, n_columns), np.float64)
        sources = pool.empty((size,), np.int64) if n_columns else None
        edges, used = [np.zeros(1, np.int64)], 0
        for moved, stored in self.stored.pieces(*span):
            reach = (int(moved.columns[-1]) >> bits[3]) - (int(moved.columns[0]) >> bits[3])
            stops = np.empty(len(moved.starts) + reach, np.int64)
            count = joining.gather_moved(moved, bits, span, spare, keys[used:], sources, stops)
            edges.append(stops[:count] + used)
            added = int(stops[count - 1]) if count else 0
            if stored is not None and sources is not None:
                values[used : used + added] = stored[sources[:added]]
            if (used := used + added) > room:
                return None

        bounds, total = np.concatenate(edges), used + len(new_keys)
        order = np.argsort(keys[bounds[:-1]])
        starts, stops = bounds[order], bounds[order + 1]
        if len(new_keys):
            keys[used:total], values[used:total] = new_keys, new_values
            starts, stops = np.append(starts, used), np.append(stops, total)
        merged = pool.empty((size,), np.uint64)
        joining.merge_segments(keys, starts, stops, merged, sources)
        kept = slice(1, total + 1)
        return merged[kept], values[kept] if sources is None else values[sources[kept]]

    def _without_repeats(self, keys: Array, values: Array) -> tuple[Array, Array]:
        rule = merge_rule(self.repeats)
        if self.repeats == "mean":
            pairs, rule = np.flatnonzero(keys[1:] == keys[:-1]), sorting.LAST
            (old, n_old), (new, n_new) = values[pairs].T, values[pairs + 1].T
            if not n_old.all():
                key = int(keys[pairs[n_old.argmin()]])
                raise RepeatedEntry(*sorting.key_position(key, self.stored.sorter.bits))
            both = n_old + n_new
            values[pairs + 1] = np.column_stack([(old * n_old + new * n_new) / both, both])
        count = sorting.merge_repeats(keys, values, rule)
        return keys[:count], values[:count]


def _shares(costs: Array) -> list[slice]:
    """Tasks of about equal cost, with none left over for one worker to run while others wait."""
    tasks = (costs.cumsum() - costs / 2) // current_plan().share(costs.sum(), 1, rounds=_ROUNDS)
    edges = [0, *(np.flatnonzero(np.diff(tasks)) + 1).tolist(), len(costs)]
    return list(map(slice, edges, edges[1:]))


def _look_up(stored: Shifted, new: Runs, windows: Sequence[Window]) -> list[_Stretch]:
    bits, stored, stretches = stored.sorter.bits, stored.for_task(), []
    for window in windows:
        stop_if_cancelled()
        keys = new.read(window)[0]
        is_stored = np.zeros(len(keys), bool)
        for moved, _ in stored.pieces(int(keys[0]), int(keys[-1]) + 1) if len(keys) else ():
            joining.find_stored(moved, bits, keys, is_stored)
        shared = keys[is_stored]
        example = sorting.key_position(int(shared[0]), bits) if len(shared) else None
        _, loops = sorting.transpose_keys(shared, np.empty((len(shared), 0)), bits, True)
        found = StoredAlready(len(shared), loops, example)
        stripe = int(window.low) >> sum(bits[1:])
        stretches.append(_Stretch(stripe, window, len(keys) - len(shared), found))
    return stretches

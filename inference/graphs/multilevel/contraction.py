"""The graph of a partition's communities, by a distribution sort that spills if it must."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, MemoryArray

from . import loops
from .loops import Rows
from .network import BYTES_A_NODE, Band, Network, cut_bands, pack


class _Merged(NamedTuple):
    """One band's share of the new rows, and the community that each of them belongs to."""

    band: Band
    names: engine.Panel


def contract(network: Network, labels: Array, count: int) -> Network:
    """A node for each of `count` labels, with the weight within it as a loop.

    Each band is merged by itself, and then each new band from its stretch of all of those.
    """
    plan = engine.current_plan()

    def spills(n_entries: int) -> bool:
        size = 8 * n_entries + BYTES_A_NODE * count + network.reserved
        is_small = n_entries <= plan.items_a_task(64)  # takes an eighth of one task's memory
        return not is_small and not plan.holds_panel(size)

    def merge_band(rows: Rows) -> tuple[Rows, Array]:
        columns = engine.pool.empty(rows.indices.shape, np.int32)
        loops.look_up(labels, rows.indices, columns)
        names = labels[rows.first : rows.first + len(rows.indptr) - 1]
        return _merge(rows._replace(indices=columns), names, count)

    def keep(rows: Rows) -> _Merged:
        merged, names = merge_band(rows)
        return _Merged(pack(merged, spilling), _keep_names(names, spilling))

    spilling = spills(min(network.n_entries, len(network.bands) * count**2))
    if len(network.bands) == 1:
        band = pack(merge_band(network.bands[0].read())[0], spilling)
        return replace(network, bands=[band])

    shares, lengths = network.map("merge", keep), np.zeros(count, np.int64)
    for band, names in shares:
        lengths[names.read(0, band.n_rows)] += np.diff(band.packed.read(0, band.n_rows + 1))
    spans = list(cut_bands(MemoryArray(lengths), int(lengths.sum())))
    edges = [start for start, _, _ in spans] + [count]
    cuts = [np.searchsorted(names.read(0, band.n_rows), edges) for band, names in shares]
    spilling = spills(min(int(lengths.sum()), count**2))

    def gather(number: int) -> Band:
        stretches = [
            _stretch(share, cut[number], cut[number + 1])
            for share, cut in zip(shares, cuts, strict=True)
            if cut[number] < cut[number + 1]
        ]
        names, sizes, indices, weights = map(np.concatenate, zip(*stretches, strict=True))
        indptr = np.append(0, np.cumsum(sizes)).astype(np.int32)
        merged, _ = _merge(Rows(0, indptr, indices, weights), names, count)
        return pack(merged._replace(first=edges[number]), spilling)

    bands = engine.run("merge", gather, range(len(spans)), local=True)
    return replace(network, bands=bands)


def _merge(rows: Rows, names: Array, count: int) -> tuple[Rows, Array]:
    """One row for each distinct name, in order; and those names."""
    sorted_rows = np.sort(names.astype(np.int64) << 32 | np.arange(len(names)))
    indptr = np.empty(len(names) + 1, np.int32)
    indices, weights = engine.pool.empty((2, len(rows.indices) + 1), np.int32)
    out = Rows(0, indptr, indices, weights.view(np.float32))
    n_rows = loops.merge_rows(rows, sorted_rows, count, out)
    ordered, size = (sorted_rows >> 32).astype(np.int32), indptr[n_rows]
    distinct = ordered[np.diff(ordered, prepend=-1) > 0]
    return Rows(0, indptr[: n_rows + 1], indices[:size], out.weights[:size]), distinct


def _keep_names(names: Array, spills: bool) -> engine.Panel:
    if not spills:
        return MemoryArray(names)
    kept = engine.in_scratch(names.shape, names.dtype)
    kept.write(0, names)
    return kept


def _stretch(share: _Merged, start: int, stop: int) -> tuple[Array, ...]:
    """The names, lengths, indices and weights of some rows: copies, so that no file stays open."""
    band = share.band
    indptr = band.packed.read(start, stop + 1)
    low, high = (band.n_rows + 1 + int(end) for end in indptr[[0, -1]])
    indices = band.packed.read(low, high)
    weights = band.packed.read(low + band.n_entries, high + band.n_entries).view(np.float32)
    return share.names.read(start, stop).copy(), np.diff(indptr), indices.copy(), weights.copy()

"""Bringing the rows of an earlier panel into the order of today's ids."""

from streamsvd.kernels.spans import Array, cut
from streamsvd.panels.arrays import first_difference
from streamsvd.panels.rearranging import take
from streamsvd.panels.sweeps import Memo, Output, materialise, sweep_bands
from streamsvd.runtime.scheduler import job
from streamsvd.storage.arrays import Panel, row_bytes
from streamsvd.storage.ids import Positions, find_ids

# What a hash table and its temporaries take for each id, beside the id itself.
_TABLE_BYTES = 96


def match_ids(earlier: Panel, ids: Panel) -> Panel:
    """For each of `ids`, its position among the `earlier` ids, or -1 if it is new.

    Ids match as in `find_ids`. `earlier` is read once for each memory-sized part of `ids`.
    """

    def on_part(rows: slice, _: Memo, out: Array) -> None:
        out[...] = find_ids(earlier, ids.read(rows.start, rows.stop))

    with job("match") as running:
        if earlier.shape == ids.shape and first_difference(earlier, ids) is None:
            return Positions(ids.shape[0])
        room = min(running.plan.free_bytes, running.plan.result_bytes) // 2
        height = max(room // (2 * row_bytes(ids) + _TABLE_BYTES), 1024)
        parts = [cut(slice(0, ids.shape[0]), height)]
        return sweep_bands("match", on_part, parts, [Output(None, "int64")], local=True).panels[0]


def match_rows(panel: Panel, earlier: Panel, ids: Panel) -> Panel:
    """`panel`, whose rows have the `earlier` ids, with a row for each of `ids`: zeros if new."""
    with job("match"):
        positions = match_ids(earlier, ids)
        if isinstance(positions, Positions):
            return panel
        return materialise("match", take(panel, positions))

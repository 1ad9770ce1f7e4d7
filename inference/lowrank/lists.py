"""The best columns for each of some rows, a block of scores at a time."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, MemoryArray, Need, Panel, Pattern

from .sides import Side

if TYPE_CHECKING:
    import pandas as pd

# A line of a list: with the temporaries that make it, and as its four columns.
_BYTES_A_LINE, _BYTES_A_SAVED_LINE = 120, 32
# A block of scores is 1 MB of float32, and so stays in cache while its best are taken.
_COLUMNS, _ROWS = 4096, 64
# Rows in a task, at most, so that long lists of rows are shared evenly.
_MOST_ROWS = 4096
# With the copies that `Pattern.lookup` makes to sort them by row.
_BYTES_A_SEEN_ENTRY = 48

#: For rows that are distinct and ascending, CSR offsets and columns, as `Pattern.lookup` gives.
Lookup = Callable[[Array], tuple[Array, Array]]


@dataclass(frozen=True)
class Lists:
    """Columns in the order of their factors' inner products with a row's.

    Attributes
    ----------
    seen, skips_own
        A row passes over the columns that it has seen, and with `skips_own` over the one with its
        own id. Columns without any entry are always passed over.
    among
        The ascending positions of the only columns that may be listed.
    estimates
        Gives the ``estimate`` of pairs of positions, which a table shows in place of ``score``.
    """

    rows: Side
    columns: Side
    seen: Lookup = Pattern().lookup
    skips_own: bool = False
    among: Array | None = None
    estimates: Callable[[Array, Array], Array] | None = None

    def frame(self, ids: Array, rows: Array, n: int) -> "pd.DataFrame":
        """The lists of `rows`, which are called `ids`, in that order."""
        import pandas as pd

        size = _BYTES_A_LINE * min(n, len(self.columns)) * len(ids)
        purpose = "This table (write_recommendations has no limit)"
        engine.current_plan().require_locally(size, purpose)
        table = self._lines(rows, n)
        table["row"] = ids[table["row"]]
        table["column"] = engine.take_rows(self.columns.ids, table["column"])
        return pd.DataFrame(table)

    @engine.stage("Writing the recommendations")
    def write(
        self, path: str | os.PathLike[str], n: int, overwrite: bool, ids: Panel, rows: Panel
    ) -> None:
        """Write what `frame` gives, through panels that spill if they must."""
        engine.require_needs([lists_need(path, rows.shape[0], n := min(n, len(self.columns)))])
        step = engine.current_plan().items_a_task(_BYTES_A_LINE * n)

        def lines_from(start: int) -> dict[str, Array]:
            lines = self._lines(rows.read(start, min(start + step, rows.shape[0])), n)
            return lines | {"row": lines["row"] + start}

        table = kept_in_panels(map(lines_from, range(0, max(rows.shape[0], 1), step)))
        table["row"] = engine.take(ids, table["row"])
        table["column"] = engine.take(self.columns.ids, table["column"])
        engine.write_columns(path, table, overwrite=overwrite)

    def best(self, rows: Array, n: int) -> tuple[Array, Array]:
        """``(len(rows), n)`` positions of columns, the best first, and their scores.

        `rows` are distinct and ascending. Where a row runs out of columns, the position is -1.
        """
        best, scores = np.full((len(rows), n), -1, np.int64), np.full((len(rows), n), -np.inf)
        own = self._own_columns(rows)

        def rank(bounds: tuple[int, int]) -> None:
            part = slice(*bounds)
            self._rank(rows[part], own[part], best[part], scores[part])

        sizes = (
            _BYTES_A_SEEN_ENTRY * self.rows.take("counts", rows)
            + 32 * n
            + 2 * engine.row_bytes(self.columns.panels["factors"])
        )
        engine.run("recommend", rank, _blocks(sizes), local=True)
        return best, scores

    def _lines(self, rows: Array, n: int) -> dict[str, Array]:
        """A table's columns, of which ``row`` is an index into `rows`."""
        distinct, inverse = np.unique(rows, return_inverse=True)
        best, scores = (part[inverse] for part in self.best(distinct, min(n, len(self.columns))))
        asked, places = np.nonzero(best >= 0)
        lines = {"row": asked, "rank": places + 1, "column": best[asked, places]}
        if self.estimates is None:
            return lines | {"score": scores[asked, places]}
        return lines | {"estimate": self.estimates(rows[asked], lines["column"])}

    def _own_columns(self, rows: Array) -> Array:
        """The column that stands for the same thing as each row, or -1."""
        own = rows.copy() if self.skips_own else np.full(len(rows), -1)
        if (folded_in := own >= len(self.columns)).any():
            ids = engine.take_rows(self.rows.ids, rows[folded_in])
            own[folded_in] = engine.find_ids(self.columns.ids, ids)
        return own

    def _rank(self, rows: Array, own: Array, best: Array, scores: Array) -> None:
        factors, counts = (self.columns.panels[name] for name in ("factors", "counts"))
        offsets, skipped = self.seen(rows)
        left = self.rows.take("factors", rows)
        for first in range(0, len(self.columns), _COLUMNS):
            window = first, min(first + _COLUMNS, len(self.columns))
            barred = counts.read(*window) == 0
            if self.among is not None:
                wanted = self.among[slice(*np.searchsorted(self.among, window))]
                barred |= np.bincount(wanted - first, minlength=len(barred)) == 0
            if barred.all():
                continue
            right = factors.read(*window)
            for low in range(0, len(rows), _ROWS):
                part = slice(low, low + _ROWS)
                new, heaps = left[part] @ right.T, (scores[part], best[part])
                _offer(new, first, barred, offsets[low:], skipped, own[part], *heaps)
        order = np.lexsort((best, -scores))
        for found in best, scores:
            found[...] = np.take_along_axis(found, order, axis=1)


def lists_need(path: str | os.PathLike[str], n_rows: int, n: int) -> Need:
    size = _BYTES_A_SAVED_LINE * n_rows * n
    return Need("table of lists", _BYTES_A_LINE * n, size, size, path)


def kept_in_panels(blocks: Iterable[dict[str, Array]]) -> dict[str, Panel]:
    """Blocks of a table's columns, of which only one need be in memory."""

    def kept(column: Array) -> Panel:
        return engine.materialise("keep", engine.lazy(np.asarray, MemoryArray(column)))

    parts = [{name: kept(column) for name, column in block.items()} for block in blocks]
    return {name: engine.stack(*(part[name] for part in parts)) for name in parts[0]}


def _blocks(sizes: Array) -> list[tuple[int, int]]:
    """Runs of rows whose `sizes`, in bytes, fit a task."""
    plan = engine.current_plan()
    # A run may overshoot by one row, so each byte counts twice.
    budget, most = plan.items_a_task(2), plan.share(len(sizes), _ROWS, _MOST_ROWS)
    turns = np.cumsum(np.maximum(sizes, budget / most)) // budget
    return list(pairwise([0, *(np.flatnonzero(np.diff(turns)) + 1), len(sizes)]))


@engine.kernel
def _offer(
    new: Array,
    first_column: int,
    barred: Array,
    offsets: Array,
    skipped: Array,
    own: Array,
    scores: Array,
    columns: Array,
) -> None:
    """Offer `new` scores to each row's heap of `scores` and `columns`, whose root is the worst."""
    width, size = new.shape[1], scores.shape[1]
    for row in range(len(new)):
        offered, heap, names = new[row], scores[row], columns[row]
        for column in skipped[offsets[row] : offsets[row + 1]]:
            if first_column <= column < first_column + width:
                offered[column - first_column] = -np.inf
        if first_column <= own[row] < first_column + width:
            offered[own[row] - first_column] = -np.inf
        for column in range(width):
            score = offered[column]
            if score > heap[0] and not barred[column]:
                place = 0
                while 2 * place + 1 < size:
                    child = 2 * place + 1
                    if child + 1 < size and heap[child + 1] < heap[child]:
                        child += 1
                    if heap[child] >= score:
                        break
                    heap[place], names[place], place = heap[child], names[child], child
                heap[place], names[place] = score, first_column + column

"""The best columns for each of some rows, a block of scores at a time."""

from functools import partial
from itertools import pairwise

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, MemoryArray, Output, Panel, Pattern

from .model import Model

BYTES_A_LINE = 120
_COLUMNS, _ROWS = 4096, 64
_MOST_ROWS = 4096
_BYTES_A_SEEN_ENTRY = 48


def recommendations(model: Model, seen: Pattern | None, rows: Array, n: int) -> dict[str, Array]:
    """Lines of a table: ``row`` (an index into `rows`), ``rank``, ``column`` and ``estimate``."""
    distinct, inverse = np.unique(rows, return_inverse=True)
    best = _best_columns(model, seen, distinct, min(n, model.columns.ids.shape[0]))[inverse]
    asked, places = np.nonzero(best >= 0)
    columns = best[asked, places]
    estimates = np.clip(model.means(rows[asked], columns), *model.bounds)
    return {"row": asked, "rank": places + 1, "column": columns, "estimate": estimates}


def all_recommendations(model: Model, seen: Pattern | None, n: int) -> dict[str, Panel]:
    """That table for every row, with ids, as panels that spill if they must."""
    n_rows, parts = model.rows.ids.shape[0], []
    step = max(engine.current_plan().task_bytes // (BYTES_A_LINE * n), 1)
    for start in range(0, n_rows, step):
        lines = recommendations(model, seen, np.arange(start, min(start + step, n_rows)), n)
        lines["row"] += start
        parts.append(
            {
                name: engine.materialise("keep", engine.lazy(np.asarray, MemoryArray(column)))
                for name, column in lines.items()
            }
        )
    table = {name: engine.stack(*(part[name] for part in parts)) for name in parts[0]}
    for name, side in (("row", model.rows), ("column", model.columns)):
        table[name] = engine.lazy(
            partial(engine.take_rows, side.ids), table[name], out=Output(None, side.ids.dtype)
        )
    return table


def _best_columns(model: Model, seen: Pattern | None, rows: Array, n: int) -> Array:
    """``(len(rows), n)`` positions of columns, the best first; -1 where a row runs out.

    `rows` are distinct and ascending. Columns in `seen`, columns without any entry, and a
    symmetric matrix's diagonal are passed over.
    """
    best = np.full((len(rows), n), -1, np.int64)
    factors, counts = (model.columns.panels[name] for name in ("factors", "counts"))

    def rank(bounds: tuple[int, int]) -> None:
        block, columns = rows[slice(*bounds)], best[slice(*bounds)]
        offsets, skipped = (seen or Pattern()).lookup(block)
        left = model.rows.take("factors", block).astype(np.float64)
        scores = np.full(columns.shape, -np.inf)
        own = block if model.symmetric else np.full(len(block), -1)
        for first in range(0, factors.shape[0], _COLUMNS):
            window = first, min(first + _COLUMNS, factors.shape[0])
            right, empty = factors.read(*window).astype(np.float64), counts.read(*window) == 0
            for low in range(0, len(block), _ROWS):
                part = slice(low, low + _ROWS)
                new = left[part] @ right.T
                new[:, empty] = -np.inf
                _offer(new, first, offsets[low:], skipped, own[part], scores[part], columns[part])
        columns[...] = np.take_along_axis(columns, np.lexsort((columns, -scores)), axis=1)

    sizes = (
        _BYTES_A_SEEN_ENTRY * model.rows.take("counts", rows)
        + 32 * n
        + 2 * engine.row_bytes(factors)
    )
    engine.run("recommend", rank, _blocks(sizes), local=True)
    return best


def _blocks(sizes: Array) -> list[tuple[int, int]]:
    """Runs of rows whose `sizes`, in bytes, fit a task."""
    budget = engine.current_plan().task_bytes / 2
    turns = np.cumsum(np.maximum(sizes, budget / _MOST_ROWS)) // budget
    return list(pairwise([0, *(np.flatnonzero(np.diff(turns)) + 1), len(sizes)]))


@engine.kernel
def _offer(
    new: Array,
    first_column: int,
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
            if score > heap[0]:
                place = 0
                while 2 * place + 1 < size:
                    child = 2 * place + 1
                    if child + 1 < size and heap[child + 1] < heap[child]:
                        child += 1
                    if heap[child] >= score:
                        break
                    heap[place], names[place], place = heap[child], names[child], child
                heap[place], names[place] = score, first_column + column

"""A last row that sums the rows above it, as spreadsheets add."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array
from streamsvd.operators.table.parts import Part
from streamsvd.operators.table.rows import Columns, batches
from streamsvd.operators.table.table import Table
from streamsvd.storage.arrays import Panel

_LABEL = re.compile(
    r"\W*((grand |overall )?(totals?|sums?|summe|gesamt|totale?|totaal)|all)\b.{0,30}", re.I
)
_SURE_LABEL = re.compile(r"\W*(grand )?totals?\W*", re.I)
# Every table is checked, so only this much of its end is read unless the last row stands out.
_TAIL_ROWS, _MOST_NUMBERS, _MOST_LABELS = 1000, 64, 4
# Each row was rounded for print, and so was the sum.
_ROUNDING, _LABELLED_ROUNDING = 1e-4, 0.02


def without_totals(table: Table, files: Sequence[Sequence[Part]]) -> Table:
    """`table` without the last row of each file. `files` has the parts of each."""
    sizes = [size for parts in files if (size := sum(part.n_rows for part in parts))]
    kept = np.ones(table.shape[0], bool)
    kept[np.cumsum(sizes) - 1] = False
    rows: Table = table[kept]
    return rows


def refuse_totals(
    parts: Sequence[Part],
    kinds: Mapping[str, str],
    doubtful: Sequence[str],
    file: object,
    ids: Panel | None = None,
) -> None:
    """Ask about the last row of `parts`. Only one that stands out costs a pass."""
    parts = [part for part in parts if part.n_rows]
    numbers = [name for name in kinds if kinds[name] == "number"][:_MOST_NUMBERS]
    texts = [name for name in kinds if kinds[name] == "text"][:_MOST_LABELS]
    n_rows = sum(part.n_rows for part in parts)
    if not numbers or n_rows < 3:
        return
    tail = _tail(parts, {name: kinds[name] for name in numbers + texts})
    words = {name: [word for batch in tail for word in batch[name].to_pylist()] for name in texts}
    if ids is not None and ids.dtype.hasobject:
        last_ids = ids.read(max(n_rows - _TAIL_ROWS, 0), n_rows)
        words[""] = [str(name[0] if isinstance(name, tuple) else name) for name in last_ids]
    # A word that other rows have too is a category.
    labels = {
        name: column[-1]
        for name, column in words.items()
        if _LABEL.fullmatch(column[-1] or "") and column.count(column[-1]) == 1
    }
    values = np.column_stack([np.concatenate([batch[name] for batch in tail]) for name in numbers])
    last, above = values[-1], np.nan_to_num(values[:-1], posinf=0, neginf=0)
    filled = np.isfinite(last) & (last != 0)
    telling = filled & (np.count_nonzero(above, axis=0) >= (2 if labels else 3))
    if not labels:  # small numbers of both signs often add up by chance
        telling &= np.abs(last) > np.abs(above).max(axis=0)
    # In a few rows, so may any one column.
    needed = 1 if labels else max(filled.sum() / 2, 1 if n_rows > 8 else 2)
    if not any(map(_SURE_LABEL.fullmatch, labels.values())):
        sums = above.sum(axis=0)
        if len(values) < n_rows:
            if not labels and (telling & (np.abs(last) > 0.99 * np.abs(sums))).sum() < needed:
                return
            sums = Table(parts, kinds).fold_rows("totals", _sums, numbers) - last
        tolerance = _LABELLED_ROUNDING if labels else _ROUNDING
        if (telling & np.isclose(sums, last, tolerance, 0)).sum() < needed:
            return
    shown = [*map(repr, labels.values()), *(f"{value:g}" for value in last[:6])]
    stray = [word for name, word in labels.items() if name in doubtful]
    raise InputError(
        f"The last row of {file} ({', '.join(shown)}) looks like totals of the rows above it. Read "
        f"the table with totals=True{f' and missing={stray}' if stray else ''} to leave it out, or "
        "with totals=False if it is a row like any other."
    )


def _tail(parts: Sequence[Part], kinds: Mapping[str, str]) -> list[Columns]:
    tail: list[Columns] = []
    wanted = _TAIL_ROWS
    for part in reversed(parts):
        if count := min(wanted, part.n_rows):
            tail[:0] = batches(part, kinds, slice(part.n_rows - count, part.n_rows), 1 << 14)
            wanted -= count
    return tail


def _sums(block: Columns, _: int) -> Array:
    return np.array([np.nansum(column) for column in block.values()])

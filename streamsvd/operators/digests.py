"""A number that tells one data set from another, however it is stored or cut into blocks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Operator
from streamsvd.operators.reads import Block, Fold
from streamsvd.operators.source import Entries
from streamsvd.operators.table.rows import Columns
from streamsvd.operators.table.table import Table


def entries_digest(A: Operator) -> list[int]:
    """A fingerprint of the shape and the entries. A stored zero counts, and a gap does not."""

    def visit(entries: Entries, block: Block) -> int:
        rows, columns, values = entries.moved(*block.corner)
        return _sum_of_hashes(rows.astype(np.int64) * A.shape[1] + columns, values.astype(float))

    return [*A.shape, (A.fold(Fold("digest", visit)).total or 0) % 2**64]


def columns_digest(table: Table, names: Sequence[str]) -> list[int]:
    """A fingerprint of some columns of a table, and the order of its rows."""

    def visit(block: Columns, start: int) -> int:
        places = np.arange(start, start + len(block[names[0]])) * len(names)
        cells = (_as_numbers(block[name]) for name in names)
        return sum(_sum_of_hashes(places + at, values) for at, values in enumerate(cells))

    return [table.shape[0], (table.fold_rows("digest", visit, names, row_bytes=64) or 0) % 2**64]


def _as_numbers(column: Any) -> Array:
    from pandas.util import hash_array

    if isinstance(column, np.ndarray):
        return np.where(np.isnan(column), np.nan, column)  # NaN has many spellings
    return np.asarray(hash_array(column.to_numpy(zero_copy_only=False)))


def _sum_of_hashes(places: Array, values: Array) -> int:
    from pandas.util import hash_array

    return int(hash_array(hash_array(places + 1) ^ values.view(np.uint64)).sum(dtype=np.uint64))

"""Operators over the observed entries of a matrix: those that are stored and are not NaN."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Block, Entries, Fold, Operator, Panel, Reader, Source, Walk

# Two ids, a value, and room for a time and one more.
_LIST_COLUMNS = 5


@dataclass(frozen=True)
class Split:
    """The entries whose uniform draw, fixed by seed and position, is in ``[low, high)``."""

    seed: int = 0
    low: float = 0.0
    high: float = 1.0


class Observed(Operator):
    """``(A - shift) / unit`` where `A` is observed and within `split`, and zero elsewhere.

    Folds see float64 values. If `symmetric`, an entry and its mirror image fall on the same side
    of every split. Entries above `ceiling` are left out.
    """

    def __init__(
        self,
        A: Operator,
        shift: float = 0.0,
        unit: float = 1.0,
        split: Split | None = None,
        symmetric: bool | None = None,
        ceiling: float = np.inf,
    ) -> None:
        split, self.shift, self.unit = split or Split(), shift, unit
        rule = _Rule(
            int(split.seed), float(split.low), float(split.high), float(shift), 1 / float(unit)
        )
        source = _ObservedEntries(
            engine.as_entries(A.source),
            rule._replace(mirrored=bool(symmetric), ceiling=float(ceiling)),
        )
        super().__init__(source, A.row_labels, A.col_labels, symmetric)


class _Rule(NamedTuple):
    seed: int
    low: float
    high: float
    shift: float
    factor: float
    mirrored: bool = False
    transposed: bool = False
    ceiling: float = np.inf


class _ObservedEntries(Source):
    def __init__(self, A: Source, rule: _Rule) -> None:
        super().__init__(A.shape, A.dtype, A.traits.reweighted)
        self.A, self.rule = A, rule

    @property
    def T(self) -> Source:
        turned = self.rule._replace(transposed=not self.rule.transposed)
        return self if self.rule.mirrored else _ObservedEntries(self.A.T, turned)

    def entries(self, walk: Walk) -> Reader[Iterator[Entries]]:
        reader, rule = self.A.entries(walk), self.rule

        def read(rows: slice, columns: slice, memo: dict[Any, Any]) -> Iterator[Entries]:
            for piece in reader.read(rows, columns, memo):
                values = engine.pool.empty(piece.values.shape, np.float64)
                if count := _keep_observed(*piece, values, rows.start, columns.start, rule):
                    yield piece._replace(values=values).take(slice(count))

        return replace(reader, read=read)


def is_shaped_like_a_list(A: Operator) -> bool:
    """Whether it is so tall and narrow that each row may be one entry of another matrix."""
    return A.shape[1] <= _LIST_COLUMNS < A.shape[0] / 2


def collect(data: Operator) -> Entries:
    """All of `data`'s entries in memory, in one pass, sorted by row and column."""
    parts = data.fold(Fold("collect", lambda entries, block: [_kept(entries, block)])).total
    parts = parts or [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
    rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
    order = np.lexsort((columns, rows))
    return Entries(rows[order], columns[order], values[order])


def _kept(entries: Entries, block: Block) -> list[Array]:
    rows, columns, values = entries.moved(*block.corner)
    return [rows.astype(np.int64), columns.astype(np.int64), values.copy()]


def unobserved_ids(ids: Panel, counts: Panel) -> Array:
    """The ids whose count of observed entries is zero."""
    parts = engine.reduce_rows("unobserved", lambda names, seen: [names[seen == 0]], ids, counts)
    return np.concatenate(parts)


@engine.kernel
def _keep_observed(
    rows: Array,
    columns: Array,
    values: Array,
    kept_values: Array,
    first_row: int,
    first_column: int,
    rule: _Rule,
) -> int:
    seed, low, high, shift, factor, mirrored, transposed, ceiling = rule
    if low <= 0 and high >= 1 and ceiling == np.inf:
        for entry in range(len(rows)):
            kept_values[entry] = (np.float64(values[entry]) - shift) * factor
        return len(rows)
    count = np.uint64(0)
    for entry in range(len(rows)):
        i, j = first_row + np.int64(rows[entry]), first_column + np.int64(columns[entry])
        if i > j if mirrored else transposed:
            i, j = j, i
        draw = engine.random_uniform(seed, (i << 31) + j)  # type: ignore[arg-type]
        # Written whether kept or not, as a branch on random draws would be mispredicted.
        rows[count], columns[count] = rows[entry], columns[entry]
        kept_values[count] = (np.float64(values[entry]) - shift) * factor
        count += np.uint64((low <= draw) & (draw < high) & (values[entry] <= ceiling))
    return np.int64(count)  # type: ignore[return-value]

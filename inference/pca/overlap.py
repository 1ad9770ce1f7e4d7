"""Which features are observed together."""

from dataclasses import dataclass

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Block, Entries, Fold, Operator, Output

from .features import Features

# Their pairs are counted, at the square of this for each row.
_MOST_WATCHED = 256
# In standard errors. The largest of all the watched pairs' deviations is about 4 by chance.
_BEYOND_CHANCE = 6


@dataclass(frozen=True)
class Overlap:
    """`together` counts the rows that hold each pair of the features `watched`.

    `groups` has each feature's first relative: no chain of rows leads from one group to another.
    """

    watched: Array
    together: Array
    groups: Array

    def unobserved_pairs(self, seen: Array) -> Array:
        """Positions of features that are `seen`, but never together: ``(pairs, 2)``."""
        pairs = self.watched[np.argwhere(np.triu(self.together == 0))]
        firsts = np.unique(self.groups[seen])
        apart = np.column_stack([np.full(len(firsts) - 1, firsts[0]), firsts[1:]])
        return np.unique(np.vstack([pairs, apart]), axis=0)

    def looks_independent(self, n_samples: int) -> bool:
        """Whether each pair is together about as often as if gaps fell by chance."""
        rates = np.diag(self.together) / n_samples
        spreads = np.sqrt(rates * (1 - rates))
        excess = np.triu(self.together - n_samples * np.outer(rates, rates), 1)
        allowed = _BEYOND_CHANCE * (np.sqrt(n_samples) * np.outer(spreads, spreads) + 1)
        return bool((np.abs(excess) <= allowed).all())


def find_overlap(A: Operator, features: Features) -> Overlap:
    """One pass, or two if the features might fall into groups.

    Of many features, the rarest and some evenly spaced ones are watched.
    """
    counts = features.moments.counts
    watched = seen = np.flatnonzero(counts)
    if len(seen) > _MOST_WATCHED:
        rarest = seen[np.argsort(counts[seen], kind="stable")[: _MOST_WATCHED // 2]]
        watched = np.union1d(rarest, seen[:: -(-2 * len(seen) // _MOST_WATCHED)])
    present = A.select(columns=watched).edit(lambda values: values == values)

    def count(block: Array) -> Array:
        return np.asarray(block.T @ block, np.float64)

    together = present.sweep_rows("overlap", count, least_rows=4 * len(watched)).total
    if counts[seen].min() + counts.max() > features.n_samples:
        return Overlap(watched, together, np.full(len(counts), seen[0]))
    return Overlap(watched, together, _groups(A))


def _groups(A: Operator) -> Array:
    size = A.shape[1]

    def visit(entries: Entries, block: Block) -> Array:
        parents = np.arange(size)
        _join_within_rows(entries.rows, entries.columns, block.corner[1], block.sums, parents)
        return parents

    fold = Fold("groups", visit, Output(1, np.float64), finish=lambda *_: None, combine=_merged)
    return _merged(np.arange(size), A.fold(fold).total)


@engine.kernel
def _root(parents: Array, at: int) -> int:
    while parents[at] != at:
        parents[at] = parents[parents[at]]
        at = parents[at]
    return at


@engine.kernel
def _join(parents: Array, first: int, second: int) -> None:
    first, second = _root(parents, first), _root(parents, second)
    parents[max(first, second)] = min(first, second)


@engine.kernel
def _join_within_rows(
    rows: Array, columns: Array, first_column: int, anchors: Array, parents: Array
) -> None:
    """`anchors` has one more than a column of each row, or zero until one is met."""
    for entry in range(len(rows)):
        row, column = rows[entry], first_column + columns[entry]
        if anchors[row, 0]:
            _join(parents, int(anchors[row, 0]) - 1, column)
        else:
            anchors[row, 0] = column + 1


@engine.kernel
def _merged(first: Array, second: Array) -> Array:
    """Each feature's first relative by either forest."""
    parents = first.copy()
    for at in range(len(parents)):
        _join(parents, at, second[at])
    for at in range(len(parents)):
        parents[at] = parents[parents[at]]
    return parents

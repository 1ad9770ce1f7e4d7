"""The first pass of either estimator: counts, ranges, levels and a sample, group by group."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamsvd import engine
from streamsvd.engine import Array, InputError

from .clusters import MOST_GROUPS, lowest_keys
from .features import Scatter, features_of
from .rows import Batch, Key, Level, show
from .study import Study

MOST_LEVELS = 500
_LEAST_SAMPLE = 2000
_ROWS_AT_FIRST_SIGHT = 1000


@dataclass(frozen=True)
class Group:
    """What the survey found in one arm or stratum.

    `sample` is uniform within the group. It has the group's share of the table's sample, and at
    least 2,000 rows if there are that many, so that a rare group can still be modelled.

    If any column may be absorbed, `keys` has the `lowest_keys` of each category, and `narrow`
    names the columns that are exact in single precision.
    """

    count: int
    ranges: dict[str, tuple[float, float]]
    levels: dict[str, Counter[Level]]
    scatter: Scatter
    pieces: list[Batch]
    keys: dict[str, Array]
    narrow: frozenset[str]

    def n_levels(self, name: str) -> int:
        """Exact up to 4,096, and beyond that to about 2%, from how close the lowest keys lie."""
        keys = self.keys[name]
        return len(keys) if len(keys) <= MOST_GROUPS else round(MOST_GROUPS / keys[-1])

    @property
    def sample(self) -> Batch:
        return self.pieces[0]


@engine.stage("Surveying the rows")
def survey(
    study: Study,
    by: Sequence[str],
    most_groups: int,
    advice: str,
    scatter_of: Sequence[str] = (),
    absorbable: Sequence[str] = (),
) -> dict[Key, Group]:
    """One pass. The groups come sorted by their keys. `advice` is for when there are too many.

    Only the `absorbable` columns may have more than `MOST_LEVELS`, and then have no `levels`.
    """
    size, n_rows = study.settings.sample_size, study.table.shape[0]
    study.require_room(
        f"A sample of {size:,} rows (`sample_size`)", held=min(n_rows, size) * study.row_bytes
    )
    categories = [name for name in study.names if name in study.categories]
    seed, rate = study.folds.seed, size / n_rows

    def visit(block: Batch) -> dict[Key, Group]:
        groups: dict[Key, Group] = {}
        for key, rows in block.grouped(by):
            numeric = [name for name in rows.columns if name not in categories]
            ranges = {name: (float(rows[name].min()), float(rows[name].max())) for name in numeric}
            counts = {name: _level_counts(rows, name) for name in categories}
            levels = _listed(counts, absorbable)
            listed = [name for name in scatter_of if name in levels or name in numeric]
            scatter = Scatter.of(rows, features_of(listed, levels))
            keys = {name: _lowest(rows, name, levels) for name in categories if absorbable}
            narrow = frozenset(name for name in rows.columns if keys and _is_narrow(rows[name]))
            # The block's memory may be reused, so the sample is a copy. Grouping has made one.
            sample = rows if rate >= 1 and by else rows.thinned(seed, _LEAST_SAMPLE, rate, True)
            group = Group(len(rows), ranges, levels, scatter, [sample], keys, narrow)
            groups = combine(groups, {key: group})
        return groups

    def combine(groups: dict[Key, Group], later: dict[Key, Group]) -> dict[Key, Group]:
        groups = groups.copy()
        for key, group in later.items():
            groups[key] = (
                pooled(groups[key], group, seed, rate, absorbable) if key in groups else group
            )
        if len(groups) > most_groups:
            some = ", ".join("/".join(map(show, key)) for key in list(groups)[:3])
            raise InputError(
                f"{' and '.join(map(repr, by))} has more than {most_groups} values "
                f"({some}, ...). {advice}"
            )
        return groups

    groups = study.total("survey", visit, combine)
    if not groups:
        raise InputError(f"No row has values in all of {', '.join(study.names)}.")
    for group in groups.values():
        sample = Batch.join(group.pieces)
        group.pieces[:] = [sample if rate >= 1 else sample.thinned(seed, _LEAST_SAMPLE, rate)]
    return dict(sorted(groups.items()))


def pooled(a: Group, b: Group, seed: int, rate: float, absorbable: Sequence[str] = ()) -> Group:
    ranges = {
        name: (min(low, b.ranges[name][0]), max(high, b.ranges[name][1]))
        for name, (low, high) in a.ranges.items()
    }
    counts = {name: a.levels[name] + b.levels[name] for name in a.levels if name in b.levels}
    levels = _listed(counts, absorbable)
    count, pieces = a.count + b.count, a.pieces + b.pieces
    if sum(map(len, pieces)) > 2 * max(rate * count, _LEAST_SAMPLE):
        pieces = [Batch.join(pieces).thinned(seed, _LEAST_SAMPLE, rate)]
    scatter = a.scatter + b.scatter
    if len(levels) < len(a.levels | b.levels):
        scatter = scatter.over([f for f in scatter.features if f[1] is None or f[0] in levels])
    keys = {name: lowest_keys(own, b.keys[name]) for name, own in a.keys.items()}
    return Group(count, ranges, levels, scatter, pieces, keys, a.narrow & b.narrow)


def _lowest(rows: Batch, name: str, levels: dict[str, Counter[Level]]) -> Array:
    if name in levels:
        values = list(levels[name])
        rows = Batch.of({name: (pa.array if isinstance(values[0], str) else np.array)(values)}, 0)
    return lowest_keys(rows.keys(name))


def _is_narrow(values: object) -> bool:
    return isinstance(values, np.ndarray) and bool((values.astype(np.float32) == values).all())


def _level_counts(rows: Batch, name: str) -> Counter[Level]:
    """All of them, or enough to show that there are too many."""
    codes, levels = rows.take(slice(_ROWS_AT_FIRST_SIGHT)).factorize(name)
    if len(levels) <= MOST_LEVELS:
        codes, levels = rows.factorize(name)
    return Counter(dict(zip(levels, np.bincount(codes).tolist(), strict=True)))


def _listed(
    counts: dict[str, Counter[Level]], absorbable: Sequence[str]
) -> dict[str, Counter[Level]]:
    for name, levels in counts.items():
        if len(levels) > MOST_LEVELS and name not in absorbable:
            raise InputError(
                f"Column {name!r} has more than {MOST_LEVELS} categories, as only a column that is "
                "adjusted for may. Merge rare categories, or leave it out."
            )
    return {name: levels for name, levels in counts.items() if len(levels) <= MOST_LEVELS}

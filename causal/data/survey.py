"""The first pass of either estimator: counts, ranges, levels and a sample, group by group."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array
from streamsvd.operators.table.table import Table
from streamsvd.runtime.scheduler import current_plan

from .features import Moments, features_of
from .rows import SAMPLE_STREAM, Block, Columns, Level, Rows, show

Key = tuple[Level, ...]

MOST_LEVELS = 500
_LEAST_SAMPLE = 2000


@dataclass(frozen=True)
class Group:
    """What the survey found in one arm or stratum.

    `sample` is uniform within the group. It has the group's share of the table's sample, and at
    least 2,000 rows if there are that many, so that a rare group can still be modelled.
    """

    count: int
    ranges: dict[str, tuple[float, float]]
    levels: dict[str, Counter[Level]]
    moments: Moments | None
    pieces: list[Rows]

    @property
    def sample(self) -> Rows:
        return self.pieces[0]


@dataclass(frozen=True)
class Survey:
    """What to collect. `too_many` is the error's advice once `most_groups` is exceeded."""

    columns: Columns
    by: Sequence[str]
    most_groups: int
    too_many: str
    seed: int
    sample_size: int
    moments_of: Sequence[str] = ()

    def run(self, table: Table) -> dict[Key, Group]:
        """One pass. The groups come sorted by their keys."""
        n_rows = table.shape[0]
        current_plan().require(
            min(n_rows, self.sample_size) * self.columns.row_bytes,
            f"A sample of {self.sample_size:,} rows (sample_size)",
        )
        rate = self.sample_size / n_rows
        groups: dict[Key, Group] = table.fold_rows(
            "survey",
            partial(self._visit, rate),
            self.columns.names,
            combine=partial(self._combine, rate),
            row_bytes=self.columns.row_bytes,
        )
        if not groups:
            raise InputError(f"No row has values in all of {', '.join(self.columns.names)}.")
        for group in groups.values():
            sample = Rows.join(group.pieces)
            group.pieces[:] = [sample if rate >= 1 else self._thinned(sample, rate)]
        return dict(sorted(groups.items()))

    def _visit(self, rate: float, block: Block, start: int) -> dict[Key, Group]:
        groups: dict[Key, Group] = {}
        for key, rows in self.columns.complete_rows(block, start).grouped(self.by):
            self._check_groups([*groups, key])
            ranges, levels = {}, {}
            for name in self.columns.names:
                if name in self.columns.categories:
                    codes, found = rows.factorize(name)
                    levels[name] = Counter(
                        dict(zip(found, np.bincount(codes).tolist(), strict=True))
                    )
                else:
                    ranges[name] = (float(rows[name].min()), float(rows[name].max()))
            _check_levels(levels)
            features = features_of(self.moments_of, levels)
            moments = Moments.of(rows, features) if features else None
            # Grouping has copied the rows, so a small table's need no second copy.
            sample = rows if rate >= 1 and self.by else self._thinned(rows, rate)
            groups[key] = Group(len(rows), ranges, levels, moments, [sample])
        return groups

    def _combine(
        self, rate: float, left: dict[Key, Group], right: dict[Key, Group]
    ) -> dict[Key, Group]:
        groups = left | right
        self._check_groups(list(groups))
        for key in left.keys() & right.keys():
            a, b = left[key], right[key]
            ranges = {
                name: (min(low, b.ranges[name][0]), max(high, b.ranges[name][1]))
                for name, (low, high) in a.ranges.items()
            }
            levels = {name: counts + b.levels[name] for name, counts in a.levels.items()}
            _check_levels(levels)
            count, pieces = a.count + b.count, a.pieces + b.pieces
            if sum(map(len, pieces)) > 2 * max(rate * count, _LEAST_SAMPLE):
                pieces = [self._thinned(Rows.join(pieces), rate)]
            moments = a.moments + b.moments if a.moments and b.moments else None
            groups[key] = Group(count, ranges, levels, moments, pieces)
        return groups

    def _thinned(self, rows: Rows, rate: float) -> Rows:
        """The rows whose random keys are low, which no cut into blocks can change."""
        keys = rows.uniforms(self.seed + SAMPLE_STREAM)
        wanted: Array = keys < rate
        if np.count_nonzero(wanted) < _LEAST_SAMPLE:
            last = min(_LEAST_SAMPLE, len(rows)) - 1
            wanted = keys <= np.partition(keys, last)[last]
        return rows.take(np.flatnonzero(wanted))  # a copy: the block's memory may be reused

    def _check_groups(self, keys: list[Key]) -> None:
        if len(keys) > self.most_groups:
            some = ", ".join("/".join(map(show, key)) for key in keys[:3])
            raise InputError(
                f"{' and '.join(map(repr, self.by))} has more than {self.most_groups} values "
                f"({some}, ...). {self.too_many}"
            )


def copies_of_sums(n_rows: int) -> int:
    """How many partial sums a pass holds at once: one a task, and two more a running task."""
    plan = current_plan()
    tasks = min(4 * plan.workers, n_rows // 32_768 + 1)
    return tasks + 2 * min(plan.threads, tasks)


def _check_levels(levels: dict[str, Counter[Level]]) -> None:
    for name, counts in levels.items():
        if len(counts) > MOST_LEVELS:
            raise InputError(
                f"Column {name!r} has more than {MOST_LEVELS} categories. If it holds numbers, "
                "store them as numbers; otherwise merge rare categories or leave it out."
            )

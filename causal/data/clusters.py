"""Clusters of rows, and the groups of them over which scores are added up.

Up to `MOST_GROUPS` clusters are each a group. More are dealt into groups at random: a group of
whole clusters is independent of the others too, so the variance keeps its expectation, and memory
does not grow with the clusters.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from streamsvd.engine import Array, InputError

from .rows import Batch

MOST_GROUPS = 4096
#: The numbers that a pass may keep for all groups together.
GROUP_CELLS = 1 << 21
_LEAST_GROUPS = 256


def lowest_keys(*keys: Array) -> Array:
    """The distinct `keys`, as far as they fill the groups and show whether there are more."""
    joined = np.concatenate(keys)
    return np.unique(joined)[: MOST_GROUPS + 1].copy()


@dataclass(frozen=True)
class Clusters:
    """The clusters that `column` names. `keys` are the `lowest_keys` of its values."""

    column: str
    keys: Array
    n_groups: int

    @classmethod
    def of(cls, column: str, keys: Array) -> "Clusters":
        if len(keys) < 2:
            raise _single(column, "")
        return cls(column, keys, min(len(keys), MOST_GROUPS))

    @classmethod
    def of_single_rows(cls) -> "Clusters":
        """For rows that are independent, where sums by group are an easy way to a variance."""
        return cls("", np.empty(0), MOST_GROUPS)

    @property
    def are_groups(self) -> bool:
        """Whether each group is one cluster."""
        return len(self.keys) == self.n_groups

    def for_width(self, width: int) -> "Clusters":
        """In few enough groups to keep `width` sums for each."""
        return replace(self, n_groups=min(self.n_groups, max(GROUP_CELLS // width, _LEAST_GROUPS)))

    def groups(self, rows: Batch) -> Array:
        if rows.clusters is None:
            return (rows.uniforms(0) * self.n_groups).astype(np.intp)
        if len(self.keys) > MOST_GROUPS:
            return (rows.clusters * self.n_groups).astype(np.intp)
        return np.asarray(np.searchsorted(self.keys, rows.clusters) % self.n_groups)

    def sums(self, rows: Batch, values: Array) -> Array:
        """From `values` of shape (count, rows), sums of shape (groups, count)."""
        return sums_by_code(self.groups(rows), values.T, self.n_groups)

    def count_in(self, rows: Batch) -> int:
        """The groups that have any of these rows."""
        return int(np.count_nonzero(np.bincount(self.groups(rows))))

    def require_several(self, count: int, label: str) -> None:
        if count < 2:
            raise _single(self.column, label)


def _single(column: str, label: str) -> InputError:
    return InputError(
        f"Column {column!r} names a single cluster{label}, and standard errors come from the "
        "differences between clusters. Cluster by a finer column."
    )


def sums_by_code(codes: Array, values: Array, count: int) -> Array:
    """The sums of the rows of `values` that have each code below `count`."""
    parts = np.ones(len(codes)), codes, np.arange(len(codes) + 1)
    return np.asarray(sparse.csc_array(parts, shape=(count, len(codes))) @ values)


def spread_of_sums(sums: Array, sizes: Array) -> Array:
    """The covariance of the total of the groups' `sums`, whose means are as their `sizes`."""
    centred = sums - np.outer(sizes / sizes.sum(), sums.sum(axis=0))
    count = int(np.count_nonzero(sizes))
    return np.asarray(centred.T @ centred * (count / max(count - 1, 1)))


def cluster_codes(rows: Batch) -> Array | None:
    """The clusters of some rows in memory, numbered from 0."""
    return None if rows.clusters is None else np.unique(rows.clusters, return_inverse=True)[1]


def share_between(codes: Array, values: Array) -> float:
    """Of the variance of the `values`. It is 0 if no cluster has several rows to show that."""
    means = np.bincount(codes, values) / np.bincount(codes)
    if len(means) == len(values) or not np.ptp(values):
        return 0.0
    within = np.sum((values - means[codes]) ** 2) / (len(values) - len(means))
    return float(1 - within / values.var())


def design_effect(codes: Array | None, terms: Array) -> float:
    """How many times clustering multiplies the variance of the sums of `terms`, shaped (rows,
    count). A chi-squared statistic of those sums is that many times too large. At least 1.
    """
    if codes is None:
        return 1.0
    centred = terms - terms.mean(axis=0)
    between = np.sum(sums_by_code(codes, centred, codes.max() + 1) ** 2)
    return float(max(between / max(np.sum(centred**2), 1e-300), 1))

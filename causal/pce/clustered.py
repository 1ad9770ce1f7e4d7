"""Loc.PCE's terms by cluster, and each cluster's part in the estimates' errors."""

from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array

from ..data.clusters import Clusters

_MOST_SHARE = 0.9


class GroupTerms(NamedTuple):
    """Sums for each group of clusters, which is the last axis.

    `terms` are indexed (copula, stratum, term): the numerator, the density, and the absolute
    weight in each arm. `scores` are those of the models' parameters.
    """

    sizes: Array
    terms: Array
    scores: Array

    @classmethod
    def zeros(cls, clusters: Clusters, cases: tuple[int, int], size: int) -> "GroupTerms":
        count = clusters.n_groups
        return cls(np.zeros(count), np.zeros((*cases, 4, count)), np.zeros((size, count)))

    def add_scores(self, groups: Array, weights: Array, scores: Array) -> None:
        _add_by_group(groups, weights[None], self.sizes[None])
        _add_by_group(groups, scores, self.scores)

    def add_terms(self, groups: Array, copula: int, strata: slice, terms: list[Array]) -> None:
        """Each of the four `terms` has shape (strata, rows)."""
        for position, values in enumerate(terms):
            _add_by_group(groups, values, self.terms[copula, strata, position])

    def influences(self, effect: Array, loading: Array) -> tuple[Array, Array]:
        """Indexed (copula, stratum, group), with cross-products that are the effects' covariance.
        Then the factor by which their correction for few clusters widens each standard error.

        As in a jackknife, a group is measured against the others alone: those of its own arm, near
        the stratum.
        """
        numerator, density = self.terms[:, :, 0], self.terms[:, :, 1]
        plain = numerator - effect[..., None] * density + loading @ self.scores
        plain -= plain.sum(axis=-1, keepdims=True) * (self.sizes / self.sizes.sum())
        plain /= density.sum(axis=-1, keepdims=True)
        masses = self.terms[:, :, 1:]
        shares = (masses / (masses.sum(axis=-1, keepdims=True) + 1e-300)).max(axis=2)
        corrected = plain / (1 - np.minimum(shares, _MOST_SHARE)) * np.sqrt(1 - 1 / self.n_groups)
        return corrected, np.linalg.norm(corrected, axis=-1) / np.linalg.norm(plain, axis=-1)

    @property
    def n_groups(self) -> int:
        """Those with any rows."""
        return int(np.count_nonzero(self.sizes))

    @property
    def imbalance(self) -> Array:
        """Indexed (copula, stratum, arm): the variance of the arm's weights less the density."""
        density, weights = self.terms[:, :, 1:2], self.terms[:, :, 2:]
        balance = weights.sum(axis=-1, keepdims=True) / density.sum(axis=-1, keepdims=True)
        return np.asarray(np.sum((weights - balance * density) ** 2, axis=-1))


def groups_for(clusters: Clusters | None, n_cases: int, size: int) -> Clusters | None:
    """With room for the sums of that many strata in all, and of `size` parameters."""
    return None if clusters is None else clusters.for_width(2 * (4 * n_cases + size))


@engine.kernel
def _add_by_group(groups: Array, values: Array, out: Array) -> None:
    for line in range(len(values)):
        for row in range(len(groups)):
            out[line, groups[row]] += values[line, row]

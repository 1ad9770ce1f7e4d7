"""The R-learner's scores by cluster, and the covariance that they give."""

from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array

from ..data.clusters import GROUP_CELLS, Clusters
from ..data.features import block_diagonal
from ..data.study import Study
from .solve import SieveFit

# If the other clusters have less than this share of a direction's squares, they have none.
_LEAST_OF_OTHERS = 1e-6


class ClusterSums(NamedTuple):
    """For each group of clusters: its weight, the sum of d e, and for a jackknife that of d d'.

    After the effect's columns, d may have orthonormal ones that the jackknife is to refit too.
    """

    sizes: Array
    scores: Array
    grams: Array | None

    @classmethod
    def zeros(cls, clusters: Clusters, size: int, jackknife: bool) -> "ClusterSums":
        count = clusters.n_groups
        grams = np.zeros((count, size, size)) if jackknife else None
        return cls(np.zeros(count), np.zeros((count, size)), grams)

    def add(self, groups: Array, weights: Array, slots: Array, d: Array, errors: Array) -> None:
        """`d` is for the coefficients in `slots`. It and `errors` have the roots of the weights."""
        self.sizes[:] += np.bincount(groups, weights, len(self.sizes))
        grams = np.empty((0, 0, 0)) if self.grams is None else self.grams
        _add_to_groups(groups, slots.astype(np.uint32), d, errors, self.scores, grams)

    @property
    def n_groups(self) -> int:
        """Those with any rows."""
        return int(np.count_nonzero(self.sizes))

    def degrees_of_freedom(self, fit: SieveFit) -> int:
        """One less than the groups. With `grams` they count by their leverage, so that a few
        large clusters, or the few that are treated, do not pass for many.
        """
        if self.grams is None:
            return self.n_groups - 1
        size = fit.basis.size
        return _freedom(np.tensordot(self.grams[:, :size, :size], fit.bread)[:, None])

    def local_freedom(self, fit: SieveFit) -> int:
        """As `degrees_of_freedom`, for a typical step between neighbouring doses. Few clusters may
        have rows in one small part of a surface, and a band must hold there too.
        """
        if self.grams is None:
            return self.n_groups - 1
        size = fit.basis.size
        # The coefficients themselves all share the error at the lowest dose.
        differences = np.diff(fit.bread.reshape(*fit.basis.shape, size), axis=1, prepend=0)
        steps = differences.reshape(size, size)
        return _freedom(np.einsum("gij,ij->gi", steps @ self.grams[:, :size, :size], steps))

    def influences(self, fit: SieveFit, n_rows: int, lost: int) -> Array:
        """Rows whose cross-products are the covariance of the coefficients.

        With `grams`, each is how far the fit moves without that cluster (CR3). Otherwise it is
        the first-order move (CR1). Either allows for `lost` degrees of freedom of the nuisances,
        less those that have columns here.
        """
        count, size = self.n_groups, fit.basis.size
        spare, refitted = n_rows - size, self.scores.shape[1] - size
        inflation = spare / max(spare - (lost - refitted), 1)
        if self.grams is None:
            inflation *= (n_rows - 1) / spare * count / (count - 1)
            return np.asarray(self.scores @ fit.bread * np.sqrt(inflation))
        scale = np.sqrt(np.maximum(np.diag(fit.bread), 1e-300))
        values, vectors = np.linalg.eigh(fit.bread / np.outer(scale, scale))
        root = scale[:, None] * vectors * np.sqrt(np.maximum(values, 0))
        whitened = np.linalg.lstsq(root, fit.coefficients.ravel())[0]
        whole = block_diagonal([root, np.eye(refitted)])
        leverages, axes = np.linalg.eigh(whole.T @ self.grams @ whole)
        along = np.einsum("gij,gi->gj", axes, self.scores @ whole)
        along /= np.maximum(1 - leverages, _LEAST_OF_OTHERS)
        # What rests on one cluster alone is lost with it, although its residuals show no error.
        along = np.where(1 - leverages < _LEAST_OF_OTHERS, whitened @ axes[:, :size], along)
        moves = np.einsum("gij,gj->gi", axes[:, :size], along) @ root.T
        return np.asarray(moves * np.sqrt(inflation * (count - 1) / count))


def _freedom(shares: Array) -> int:
    """Satterthwaite's, from each group's share in some variances: the median of those."""
    with np.errstate(invalid="ignore"):
        even = shares / shares.sum(axis=0)
    return max(round(np.nanmedian(1 / np.sum(even**2, axis=0))) - 1, 1)


def noise_groups(clusters: Clusters | None, sizes: list[int]) -> Clusters:
    """For tuning on fine bases of these `sizes`, which needs fewer groups than errors do."""
    return (clusters or Clusters.of_single_rows()).for_width(8 * sum(max(k, 100) for k in sizes))


def variance_groups(clusters: Clusters, sizes: list[int]) -> tuple[Clusters, bool]:
    """The groups for strata with bases of these `sizes`, and whether a jackknife has room."""
    groups = clusters.for_width(sum(sizes))
    return groups, groups.are_groups and jackknife_cells(groups, sizes) <= GROUP_CELLS


def jackknife_cells(clusters: Clusters, sizes: list[int]) -> int:
    """The numbers in the scores and the grams of `ClusterSums` of these `sizes`."""
    return clusters.n_groups * sum(k * (k + 1) for k in sizes)


def require_cluster_room(study: Study, sizes: list[int]) -> None:
    """For the `noise_groups` and the `variance_groups` of any bases up to these `sizes`."""
    clusters = study.clusters or Clusters.of_single_rows()
    groups = clusters if study.clusters else noise_groups(None, sizes)
    cells = groups.for_width(sum(sizes)).n_groups * sum(sizes)
    if clusters.are_groups:  # a smaller basis may have room for the jackknife
        cells = max(cells, min(jackknife_cells(clusters, sizes), GROUP_CELLS))
    purpose = f"Summing by cluster for up to {sum(sizes):,} coefficients (lower `n_intervals`)"
    study.require_room(purpose, summed=8 * cells)


@engine.kernel(fastmath={"contract"})
def _add_to_groups(
    groups: Array, slots: Array, d: Array, errors: Array, scores: Array, grams: Array
) -> None:
    for row in range(len(groups)):
        score, values, error = scores[groups[row]], d[row], errors[row]
        for column in range(len(slots)):
            score[slots[column]] += values[column] * error
        if len(grams):
            for column in range(len(slots)):
                line, value = grams[groups[row], slots[column]], values[column]
                for other in range(len(slots)):
                    line[slots[other]] += value * values[other]

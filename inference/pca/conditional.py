"""Rows with gaps under a full covariance matrix: what the gaps are, given the other entries."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Operator, Output, Panel

from .features import Scaling, sweep_gappy_rows


class Normal(NamedTuple):
    mean: Array
    covariance: Array


class GappyRows:
    """Rows with NaN, sorted once so that those with the same gaps share an inverse."""

    def __init__(self, rows: Array) -> None:
        self.gaps = np.ascontiguousarray(np.isnan(rows))
        self.values = np.ascontiguousarray(np.where(self.gaps, 0, rows))
        order = np.lexsort(np.packbits(self.gaps, axis=1).T)
        thin = 2 * self.gaps.sum(axis=1)[order] > rows.shape[1]
        self._full, self._thin = order[~thin], order[thin]

    def completed(self, model: Normal) -> tuple[Array, Array]:
        """The rows less the mean, with expected values in the gaps; and their summed covariance.

        Each row inverts the smaller of two matrices: the precision of its gaps, or the
        covariance of its entries.
        """
        (mean, covariance), gaps, thin = model, self.gaps, self._thin
        rows, precision = (self.values - mean) * ~gaps, np.linalg.inv(covariance)
        doubt = _solve_subsets(precision, gaps, self._full, rows @ -precision, rows)
        if len(thin):
            known = _solve_subsets(covariance, ~gaps, thin, rows, rows)
            rows[thin] = rows[thin] @ covariance
            doubt += len(thin) * covariance - covariance @ known @ covariance
        return rows, doubt

    def moments(self, model: Normal) -> tuple[int, Array, Array]:
        """The count, and the expected sums of the rows and of their squares, about the mean."""
        rows, doubt = self.completed(model)
        return len(rows), rows.sum(axis=0), rows.T @ rows + doubt


@dataclass(frozen=True)
class FullCovariance:
    """The features `used`, after `scaling`, are `normal`. The others stay at their means."""

    normal: Normal
    used: Array
    scaling: Scaling

    def impute(self, A: Operator) -> Panel:
        """Dense `A` with its gaps filled, in one pass."""

        def fill(block: Array, out: Array) -> None:
            out[...] = self._filled(block)

        return sweep_gappy_rows(A, "impute", fill, outputs=[Output(A.shape[1], A.dtype)]).panels[0]

    def project(self, A: Operator, scaling: Scaling, vectors: Panel) -> Panel:
        """`A` imputed, after `scaling`, times `vectors`, in one pass."""
        weights = engine.load(vectors) / scaling.scales[:, None]

        def multiply(block: Array, out: Array) -> None:
            out[...] = (self._filled(block) - scaling.means) @ weights

        outputs = [Output(weights.shape[1], np.float64)]
        return sweep_gappy_rows(A, "scores", multiply, outputs=outputs).panels[0]

    def standardised(self, block: Array) -> Array:
        means, scales, _ = (part[self.used] for part in self.scaling)
        return np.asarray((block[:, self.used] - means) / scales)

    def _filled(self, block: Array) -> Array:
        expected = np.tile(self.scaling.means, (len(block), 1))
        if len(self.used):
            rows, _ = GappyRows(self.standardised(block)).completed(self.normal)
            expected[:, self.used] += (rows + self.normal.mean) * self.scaling.scales[self.used]
        return np.where(np.isnan(block), expected, block)


@engine.kernel(fastmath={"contract", "reassoc"})
def _solve_subsets(matrix: Array, chosen: Array, rows: Array, right: Array, out: Array) -> Array:
    """Solve ``matrix[s, s] out[row, s] = right[row, s]``, where `s` is ``chosen[row]``.

    Returns the sum of the inverses, each in its place. `out` may be `right`.
    """
    side = len(matrix)
    total, work = np.zeros((side, side)), np.empty((side, side))
    index, given, pivots = np.empty(side, np.uint64), np.empty(side), np.empty(side)
    start = 0
    while start < len(rows):
        pattern, stop, size = chosen[rows[start]], start + 1, np.uint64(0)
        while stop < len(rows) and _same(chosen[rows[stop]], pattern):
            stop += 1
        for column in range(side):
            index[size] = column
            size += np.uint64(pattern[column])
        for a in range(size):
            for b in range(size):
                work[a, b] = matrix[index[a], index[b]]
        _invert(work, size, pivots)
        for a in range(size):
            for b in range(size):
                total[index[a], index[b]] += (stop - start) * work[a, b]
        for row in rows[start:stop]:
            for a in range(size):
                given[a] = right[row, index[a]]
            for a in range(size):
                value = 0.0
                for b in range(size):
                    value += work[a, b] * given[b]
                out[row, index[a]] = value
        start = stop
    return total


@engine.kernel
def _same(first: Array, second: Array) -> bool:
    differences = 0
    for at in range(len(first)):
        differences += first[at] != second[at]
    return differences == 0


@engine.kernel(fastmath={"contract"})
def _invert(work: Array, size: np.uint64, line: Array) -> None:
    """Gauss-Jordan elimination of the positive definite corner of `work`, in place."""
    for pivot in range(size):
        inverse = 1 / work[pivot, pivot]
        work[pivot, pivot] = 1
        for b in range(size):
            line[b] = work[pivot, b] * inverse
        for a in range(size):
            factor = work[a, pivot]
            work[a, pivot] = 0
            for b in range(size):
                work[a, b] -= factor * line[b]
        for b in range(size):
            work[pivot, b] = line[b]

"""A least-squares fit to a sample, which says what further columns would add to it."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, lapack

from streamsvd.engine import Array

from ..data.clusters import design_effect
from .sparse_rows import SparseRows, symmetric

_RIDGE = 1e-4
# The design grows in parts of about this many entries, so that only the last is ever copied.
_PART_ENTRIES = 32
_DIRECTIONS_AT_ONCE = 16


class Gain(NamedTuple):
    """What a block of columns adds. The block times `rotation`, less the design times `shared`,
    is orthonormal and orthogonal to the design, and `scores` are its products with the residuals.
    Clusters make its test statistics `inflation` times too large.
    """

    block: SparseRows
    rotation: Array
    shared: Array
    scores: Array
    inflation: float = 1.0

    @property
    def total(self) -> float:
        """The fall in the squared residuals: chi-squared on `scores.size` if the block is noise."""
        return float(np.sum(self.scores**2)) / self.inflation


class Projection:
    """`targets` have shape (count, rows): first the outcome, and then what it is adjusted for.

    `residuals`, of shape (rows, count), are uncorrelated and have variance 1. The outcome's is
    last, and is free of the others. `whitening` maps the targets to that scale, without any that
    the design fits exactly. `clusters` are the rows' `cluster_codes`.
    """

    def __init__(self, design: SparseRows, targets: Array, clusters: Array | None = None) -> None:
        self._clusters, self.is_narrow = clusters, False
        self._targets = np.roll(targets - targets.mean(axis=1, keepdims=True), -1, axis=0)
        self._parts, self._gram = [design], _gram(design)
        self._cross = _cross(design, SparseRows.of(self._targets))
        self._solve()

    @property
    def size(self) -> int:
        """The design's columns."""
        return len(self._gram)

    def extend(self, block: SparseRows) -> None:
        del self._root
        between = self._design_cross(block)
        self._gram = np.block([[self._gram, between], [between.T, _gram(block)]])
        self._cross = np.vstack([self._cross, _cross(block, SparseRows.of(self._targets))])
        if len(self._parts[-1].index) < _PART_ENTRIES:
            block = SparseRows.side_by_side([self._parts.pop(), block])
        self._parts.append(block)
        self._solve()

    def narrow(self, wanted: bool) -> None:
        """Keep only the first and the last of the `residuals`, or all of them again."""
        self.is_narrow = wanted
        self._solve()

    def unexplained(self, first: int) -> Array:
        """The whitened targets, less only the part of the design's columns from `first` on."""
        coefficients = self._coefficients.copy()
        coefficients[:first] = 0
        found = (self._targets.T - self._design_times(coefficients)) @ self.whitening
        return np.asarray(found - found.mean(axis=0))

    def gain(self, block: SparseRows) -> Gain:
        reduced, own = self._root @ self._design_cross(block), _gram(block)
        values, vectors = np.linalg.eigh(own - reduced.T @ reduced)
        new = values > max(1e-5 * own.diagonal().max(), 100 * _RIDGE)
        rotation = vectors[:, new] / np.sqrt(values[new])
        scores = rotation.T @ _cross(block, self._residual_rows)
        gain = Gain(block, rotation, self._root.T @ (reduced @ rotation), scores)
        if self._clusters is None or not gain.total:
            return gain
        # A cluster that decides much of the block's fit must not pass its own noise for signal.
        fitted = self.fitted(gain)
        shares = np.bincount(self._clusters, np.sum(fitted**2, axis=1)) / gain.total
        errors = self.residuals - fitted * (1 - shares[self._clusters, None])
        terms = np.sum(fitted * errors, axis=1, keepdims=True)
        return gain._replace(inflation=design_effect(self._clusters, terms))

    def fitted(self, gain: Gain) -> Array:
        """The part of the residuals that the block explains."""
        return self._new_part(gain, gain.scores)

    def partial(self, gain: Gain, mix: Array) -> Array:
        """A `mix` of the residuals after the block is fitted, plus the block's own part."""
        moved = self._design_times(gain.shared @ (gain.scores @ mix)[:, None])[:, 0]
        return np.asarray(self.residuals @ mix + moved)

    def held_out(self, gain: Gain) -> float:
        """The gain when each row is predicted without itself, in units of the noise where the
        block acts. A block that fits a few wild rows has none.
        """
        leverage, errors = np.zeros(len(self.residuals)), self.residuals.copy()
        for start in range(0, len(gain.scores), _DIRECTIONS_AT_ONCE):
            some = slice(start, start + _DIRECTIONS_AT_ONCE)
            directions = self._new_part(gain, np.eye(len(gain.scores))[:, some])
            leverage += np.einsum("ij,ij->i", directions, directions)
            errors -= directions @ gain.scores[some]
        errors /= 1 - np.minimum(leverage, 0.9)[:, None]
        noise = np.maximum(np.average(errors**2, axis=0, weights=leverage), 0.5)
        found = float(np.sum((self.residuals**2 - errors**2).sum(axis=0) / noise))
        # Holding out a row costs about 2 a coefficient, and so should holding out a cluster.
        return found / gain.inflation - 2 * gain.scores.size * (1 - 1 / gain.inflation)

    def _new_part(self, gain: Gain, mix: Array) -> Array:
        """A `mix` of the orthonormal directions that the block adds to the design."""
        found = gain.block.times(gain.rotation @ mix)
        found -= self._design_times(gain.shared @ mix)
        return found

    def _design_cross(self, block: SparseRows) -> Array:
        return np.vstack([_cross(part, block) for part in self._parts])

    def _design_times(self, matrix: Array) -> Array:
        end = self._parts[0].size
        found = self._parts[0].times(matrix[:end])
        for part in self._parts[1:]:
            found += part.times(matrix[end : (end := end + part.size)])
        return found

    def _solve(self) -> None:
        self._root = lapack.dtrtri(ridge_factor(self._gram, _RIDGE), lower=1, overwrite_c=1)[0]
        self._coefficients = self._root.T @ (self._root @ self._cross)
        residuals = self._targets.T - self._design_times(self._coefficients)
        covariance = residuals.T @ residuals / len(residuals)
        whitening = np.empty((len(covariance), 0))
        for column, variance in zip(np.eye(len(covariance)), self._targets.var(1), strict=True):
            column = column - whitening @ (whitening.T @ covariance @ column)
            if (left := column @ covariance @ column) > 1e-7 * variance > 0:
                whitening = np.column_stack([whitening, column / np.sqrt(left)])
        if self.is_narrow and whitening.shape[1] > 2:
            whitening = whitening[:, [0, -1]]
        self.whitening, self.residuals = whitening, residuals @ whitening
        self._residual_rows = SparseRows.of(self.residuals.T)


def ridge_factor(gram: Array, ridge: Array | float) -> Array:
    """The lower Cholesky factor with `ridge` on the diagonal, for the memory of one copy."""
    copy = gram.copy().T
    copy[np.diag_indices(len(copy))] += ridge
    return np.asarray(cholesky(copy, lower=True, overwrite_a=True, check_finite=False))


def noise_limit(df: float) -> float:
    """What a chi-squared statistic seldom passes."""
    return float(df + 3 * np.sqrt(2 * df))


def _cross(left: SparseRows, right: SparseRows) -> Array:
    out = np.zeros((left.size, right.size))
    left.add_cross(right, out)
    return out


def _gram(rows: SparseRows) -> Array:
    return symmetric(_cross(rows, rows))

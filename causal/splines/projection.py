"""A least-squares fit to a sample, which says what further columns would add to it."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from streamsvd.engine import Array

from ..data.clusters import design_effect
from .sparse_rows import SparseRows, symmetric

_RIDGE = 1e-4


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
        self._clusters = clusters
        self._targets = np.roll(targets - targets.mean(axis=1, keepdims=True), -1, axis=0)
        self.design, self._gram = design, _gram(design)
        self._cross = _cross(design, SparseRows.of(self._targets))
        self._solve()

    def extend(self, block: SparseRows) -> None:
        between = _cross(self.design, block)
        self._gram = np.block([[self._gram, between], [between.T, _gram(block)]])
        self._cross = np.vstack([self._cross, _cross(block, SparseRows.of(self._targets))])
        self.design = SparseRows.side_by_side([self.design, block])
        self._solve()

    def unexplained(self, first: int) -> Array:
        """The whitened targets, less only the part of the design's columns from `first` on."""
        coefficients = self._coefficients.copy()
        coefficients[:first] = 0
        found = (self._targets.T - self.design.times(coefficients)) @ self.whitening
        return np.asarray(found - found.mean(axis=0))

    def gain(self, block: SparseRows) -> Gain:
        reduced, own = self._root @ _cross(self.design, block), _gram(block)
        values, vectors = np.linalg.eigh(own - reduced.T @ reduced)
        new = values > max(1e-5 * own.diagonal().max(), 100 * _RIDGE)
        rotation = vectors[:, new] / np.sqrt(values[new])
        scores = rotation.T @ _cross(block, self._residual_rows)
        gain = Gain(block, rotation, self._root.T @ (reduced @ rotation), scores)
        if self._clusters is None or not gain.total:
            return gain
        # A cluster that decides much of the block's fit must not pass its own noise for signal.
        fitted = self.directions(gain) @ scores
        shares = np.bincount(self._clusters, np.sum(fitted**2, axis=1)) / gain.total
        errors = self.residuals - fitted * (1 - shares[self._clusters, None])
        terms = np.sum(fitted * errors, axis=1, keepdims=True)
        return gain._replace(inflation=design_effect(self._clusters, terms))

    def directions(self, gain: Gain) -> Array:
        """The block's new part, orthonormal: shape (rows, its degrees of freedom)."""
        return np.asarray(gain.block.times(gain.rotation) - self.design.times(gain.shared))

    def partial(self, gain: Gain, mix: Array) -> Array:
        """A `mix` of the residuals after the block is fitted, plus the block's own part."""
        moved = self.design.times(gain.shared @ (gain.scores @ mix)[:, None])[:, 0]
        return np.asarray(self.residuals @ mix + moved)

    def held_out(self, gain: Gain) -> float:
        """The gain when each row is predicted without itself, in units of the noise where the
        block acts. A block that fits a few wild rows has none.
        """
        directions = self.directions(gain)
        leverage = np.einsum("ij,ij->i", directions, directions)
        errors = self.residuals - directions @ gain.scores
        errors /= 1 - np.minimum(leverage, 0.9)[:, None]
        noise = np.maximum(np.average(errors**2, axis=0, weights=leverage), 0.5)
        found = float(np.sum((self.residuals**2 - errors**2).sum(axis=0) / noise))
        # Holding out a row costs about 2 a coefficient, and so should holding out a cluster.
        return found / gain.inflation - 2 * gain.scores.size * (1 - 1 / gain.inflation)

    def _solve(self) -> None:
        identity = np.eye(len(self._gram))
        factor = np.linalg.cholesky(self._gram + _RIDGE * identity)
        self._root = solve_triangular(factor, identity, lower=True, check_finite=False)
        self._coefficients = self._root.T @ (self._root @ self._cross)
        residuals = self._targets.T - self.design.times(self._coefficients)
        covariance = residuals.T @ residuals / len(residuals)
        whitening = np.empty((len(covariance), 0))
        for column, variance in zip(np.eye(len(covariance)), self._targets.var(1), strict=True):
            column = column - whitening @ (whitening.T @ covariance @ column)
            if (left := column @ covariance @ column) > 1e-7 * variance > 0:
                whitening = np.column_stack([whitening, column / np.sqrt(left)])
        self.whitening, self.residuals = whitening, residuals @ whitening
        self._residual_rows = SparseRows.of(self.residuals.T)


def noise_limit(df: float) -> float:
    """What a chi-squared statistic seldom passes."""
    return float(df + 3 * np.sqrt(2 * df))


def _cross(left: SparseRows, right: SparseRows) -> Array:
    out = np.zeros((left.size, right.size))
    left.add_cross(right, out)
    return out


def _gram(rows: SparseRows) -> Array:
    return symmetric(_cross(rows, rows))

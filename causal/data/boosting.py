"""Small boosted trees, each of which asks the same question at every node of one depth.

Such trees predict without a branch, so a pass over all rows can afford them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array

from .features import least_squares

_TREES, _DEPTH, _RATE = 120, 4, 0.15
# A leaf is shrunk as if it had this many more rows with nothing to fit.
_PRIOR_ROWS = 3
# The cuts crowd towards the ends, where functions bend most.
_CUT_SHARES = (1 - np.cos(np.pi * np.arange(1, 32) / 32)) / 2
_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Trees:
    """`features` and `cuts` have shape (trees, depth), and `leaves` (trees, 2 ** depth)."""

    features: Array
    cuts: Array
    leaves: Array

    def __call__(self, values: Array) -> Array:
        """The sum of the trees at `values` of shape (features, rows)."""
        return _predicted(np.ascontiguousarray(values), self.features, self.cuts, self.leaves)


@dataclass(frozen=True)
class Binned:
    """Each feature's `cuts`. `bins`, of shape (rows, features), counts those below each value."""

    cuts: Array
    bins: Array

    @classmethod
    def of(cls, values: Array) -> "Binned":
        """From `values` of shape (features, rows)."""
        cuts = np.full((len(values), len(_CUT_SHARES) + 1), np.inf)
        bins = np.empty(values.shape[::-1], np.uint8)
        for own, row, out in zip(cuts, values, bins.T, strict=True):
            edges = np.unique(np.quantile(row, _CUT_SHARES, method="lower"))
            own[: len(edges)], out[:] = edges, np.searchsorted(edges, row)
        return cls(cuts, bins)

    def where(self, wanted: Array) -> "Binned":
        return Binned(self.cuts, self.bins[wanted])


def boost(binned: Binned, target: Array, regressors: Sequence[Array], beside: Array) -> list[Trees]:
    """For each regressor, trees whose sum is its slope in a least-squares fit.

    The regressors `beside` them, of shape (count, rows), have slopes that all rows share.
    """
    solver = least_squares(beside)
    shape, residuals = (len(regressors), _TREES), target.copy()
    features, edges = np.empty((2, *shape, _DEPTH), np.intp)
    leaves, counts = np.empty((*shape, 2**_DEPTH)), np.isfinite(binned.cuts).sum(axis=1)
    priors = [_PRIOR_ROWS * (each @ each) / max(len(each), 1) + 1e-300 for each in regressors]
    for tree in range(_TREES):
        residuals -= (solver @ residuals) @ beside
        for k, (regressor, prior) in enumerate(zip(regressors, priors, strict=True)):
            # As complex numbers, a row's score and weight take one addition.
            pairs = regressor * (residuals + 1j * regressor)
            nodes = _split(binned.bins, counts, pairs, prior, features[k, tree], edges[k, tree])
            scores, weights = (np.bincount(nodes, p, 2**_DEPTH) for p in (pairs.real, pairs.imag))
            leaves[k, tree] = _RATE * scores / (weights + prior)
            residuals -= leaves[k, tree][nodes] * regressor
    return list(map(Trees, features, binned.cuts[features, edges], leaves))


@engine.kernel
def _split(
    bins: Array, counts: Array, pairs: Array, prior: float, features: Array, edges: Array
) -> Array:
    """Fill in one tree's `features` and `edges`, and return the rows' leaves."""
    nodes, width = np.zeros(len(bins), np.intp), len(_CUT_SHARES) + 1
    sums = np.zeros((2 ** (_DEPTH - 1), len(counts), width), np.complex128)
    for row in range(len(bins)):
        _add_row(sums[0], bins[row], pairs[row])
    for depth in range(_DEPTH):
        count = 1 << depth
        feature, edge = _best_cut(sums[:count], counts, prior)
        features[depth], edges[depth] = feature, edge
        above = 0
        for row in range(len(bins)):
            nodes[row] += count * (bins[row, feature] > edge)
            above += bins[row, feature] > edge
        if depth == _DEPTH - 1:
            break
        # The rows of the smaller side are added up, and the other side follows by subtraction.
        is_fewer = 2 * above < len(bins)
        for row in range(len(bins)):
            if (nodes[row] >= count) == is_fewer:
                _add_row(sums[nodes[row] | count], bins[row], pairs[row])
        lower, upper = sums[:count].ravel(), sums[count : 2 * count].ravel()
        for slot in range(len(lower)):
            added, rest = upper[slot], lower[slot] - upper[slot]
            lower[slot], upper[slot] = (rest, added) if is_fewer else (added, rest)
    return nodes


@engine.kernel(inline="always")
def _add_row(sums: Array, bins: Array, pair: complex) -> None:
    for feature in range(len(bins)):
        sums[feature, bins[feature]] += pair


@engine.kernel
def _best_cut(sums: Array, counts: Array, prior: float) -> tuple[int, int]:
    best, found, gains = -1.0, (0, 0), np.empty(sums.shape[2])
    for feature in range(len(counts)):
        gains[:] = 0
        for node in range(len(sums)):
            own, left, right = sums[node, feature], 0j, 0j
            for edge in range(counts[feature] + 1):
                right += own[edge]
            for edge in range(counts[feature]):
                left, right = left + own[edge], right - own[edge]
                gains[edge] += left.real**2 / (left.imag + prior)
                gains[edge] += right.real**2 / (right.imag + prior)
        for edge in range(counts[feature]):
            if gains[edge] > best:
                best, found = gains[edge], (feature, edge)
    return found


@engine.kernel
def _predicted(values: Array, features: Array, cuts: Array, leaves: Array) -> Array:
    out, nodes = np.zeros(values.shape[1]), np.empty(_ROWS_AT_ONCE, np.uint64)
    for start in range(0, len(out), _ROWS_AT_ONCE):
        part = out[start : start + _ROWS_AT_ONCE]
        for tree in range(len(leaves)):
            nodes[:] = 0
            for depth in range(_DEPTH - 1, -1, -1):
                own, cut = values[features[tree, depth]][start:], cuts[tree, depth]
                for row in range(len(part)):
                    nodes[row] += nodes[row] + np.uint64(own[row] > cut)
            own = leaves[tree]
            for row in range(len(part)):
                part[row] += own[nodes[row]]
    return out

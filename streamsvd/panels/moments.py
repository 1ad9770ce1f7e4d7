"""Counts, means and sums of squares that can be pooled without losing accuracy."""

from typing import NamedTuple

import numpy as np

from streamsvd.kernels.spans import Array

# With a mean this many times its spread, a float32 product would lose a digit or more.
_LARGE_MEAN = 10


class Moments(NamedTuple):
    """How many values there are, their mean, and their sum of squares about it."""

    counts: Array
    means: Array
    squares: Array

    @classmethod
    def of(cls, values: Array) -> "Moments":
        """Those of a vector, or of each column of a matrix."""
        means = values.sum(axis=0, dtype=np.float64) / max(len(values), 1)
        offsets = values - means
        squares = np.einsum("i...,i...->...", offsets, offsets)
        return cls(np.full(means.shape, float(len(values))), means, squares)

    def pooled(self, other: "Moments") -> "Moments":
        counts, step = self.counts + other.counts, other.means - self.means
        share = other.counts / np.maximum(counts, 1)
        squares = self.squares + other.squares + step**2 * self.counts * share
        return Moments(counts, self.means + step * share, squares)

    def cancels(self) -> bool:
        """Whether some mean is so large beside its spread that taking it off costs digits."""
        return bool((self.counts * self.means**2 > _LARGE_MEAN**2 * self.squares).any())

"""Each feature's count, mean and variance, in one pass; and the matrix that they standardise."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, InputError, MemoryArray, Moments, Operator, Panel

_BYTES_A_FEATURE = 96


@dataclass(frozen=True)
class Features:
    """`row_counts` has each sample's observed entries; `n_samples` counts those with any."""

    moments: Moments
    row_counts: Panel | None
    n_samples: int

    @property
    def complete(self) -> bool:
        return self.row_counts is None

    def variances(self, lost: int) -> Array:
        """With `lost` degrees of freedom taken off each count."""
        return np.asarray(self.moments.squares / np.maximum(self.moments.counts - lost, 1))


class Scaling(NamedTuple):
    """Features become ``(x - means) / scales``. `spreads` are their standard deviations."""

    means: Array
    scales: Array
    spreads: Array

    def complete(self, A: Operator) -> Operator:
        """`A` standardised, lazily. An absent entry is a zero, and products refuse NaN."""
        scales = self.scales if (self.scales != 1).any() else None
        if not self.means.any():
            return A if scales is None else A / scales
        return A.center(Moments(np.ones(len(self.means)), self.means, self.spreads**2), scales)

    def observed(self, A: Operator, gap: float = np.nan) -> Operator:
        """The stored entries of `A` standardised, with `gap` for NaN. Absent ones stay absent."""
        data = {"means": MemoryArray(self.means), "factors": MemoryArray(1 / self.scales)}
        return A.edit(partial(engine.standardise, gap=gap), columns=data)

    def filled(self, A: Operator) -> Operator:
        """`observed`, with zeros in the gaps, for products."""
        return self.observed(A, gap=0.0)


def describe(A: Operator, absent_is_missing: bool) -> Features:
    """One pass, or two for sparse data with gaps."""
    n_rows, n_features = A.require_entries("PCA").shape
    engine.current_plan().require_locally(
        _BYTES_A_FEATURE * n_features, f"PCA of {n_features:,} features"
    )
    panel, row_counts = A.T.row_moments(absent_is_zero=not absent_is_missing)
    moments = Moments(*engine.load(panel).T.copy())
    if not np.isfinite(moments.squares.sum()):
        raise InputError("The data holds infinity, or values too large to square.")
    if (moments.counts == n_rows).all():
        return Features(moments, None, n_rows)
    if not (A.traits.dense or absent_is_missing):
        raise InputError(
            "This matrix has both NaN and sparse parts, and PCA cannot take the one for missing "
            "and the other for zero. Fill the gaps, or pass absent='missing'."
        )
    row_counts = row_counts or A.row_sums(0)
    return Features(moments, row_counts, engine.reduce_rows("count", np.count_nonzero, row_counts))

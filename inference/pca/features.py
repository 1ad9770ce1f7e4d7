"""Each feature's count, mean and variance, in one pass; and the matrix that they standardise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, InputError, MemoryArray, Moments, Operator, Output, Panel, Swept

# A dozen float64 arrays: its moments, its scaling, and their temporaries.
BYTES_A_FEATURE = 96


@dataclass(frozen=True)
class Features:
    """`row_counts` has each sample's observed entries; `n_samples` counts those with any."""

    moments: Moments
    row_counts: Panel | None
    n_samples: int
    dtype: np.dtype[Any]

    @property
    def complete(self) -> bool:
        return self.row_counts is None

    @property
    def only_empty_lines(self) -> bool:
        """Whether every gap is in a sample or a feature with no entry, as land is on a sea map."""
        return bool(np.isin(self.moments.counts, (0, self.n_samples)).all())

    def variances(self, lost: int) -> Array:
        """With `lost` degrees of freedom taken off each count."""
        return np.asarray(self.moments.squares / np.maximum(self.moments.counts - lost, 1))

    @property
    def varying(self) -> Array:
        """Which features differ by more than rounding, in their sums or in their own dtype."""
        counts, means, _ = self.moments
        rounding = np.maximum(counts * np.finfo(np.float64).eps, 2 * np.finfo(self.dtype).eps)
        return np.asarray(np.sqrt(self.variances(0)) > rounding * np.abs(means))

    def scaling(self, standardize: bool) -> "Scaling":
        """By the observed entries. As in `StandardScaler`, a constant feature is divided by 1."""
        spreads = np.sqrt(self.variances(0))
        scales = np.where(self.varying & bool(standardize), spreads, 1)
        return Scaling(self.moments.means, scales, spreads)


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


@engine.stage("Measuring the features")
def describe(A: Operator, absent_is_missing: bool) -> Features:
    """One pass, or two for sparse data with gaps."""
    n_rows, n_features = A.require_entries("PCA").shape
    engine.current_plan().require_locally(
        BYTES_A_FEATURE * n_features, f"PCA of {n_features:,} features"
    )
    panel, row_counts = A.T.row_moments(absent_is_zero=not absent_is_missing)
    moments = Moments(*engine.load(panel).T.copy())
    if not np.isfinite(moments.squares.sum()):
        raise InputError("The data holds infinity, or values too large to square.")
    if (moments.counts == n_rows).all():
        return Features(moments, None, n_rows, A.dtype)
    if not (A.traits.dense or absent_is_missing):
        raise InputError(
            "This matrix has both NaN and sparse parts, and PCA cannot take the one for missing "
            "and the other for zero. Fill the gaps, or pass absent='missing'."
        )
    row_counts = row_counts or A.row_sums(0)
    n_samples = engine.reduce_rows("count", np.count_nonzero, row_counts)
    return Features(moments, row_counts, n_samples, A.dtype)


def sweep_gappy_rows(
    A: Operator,
    name: str,
    function: Callable[..., Any],
    inputs: Sequence[Panel] = (),
    outputs: Sequence[Output] = (),
    combine: Callable[[Any, Any], Any] = engine.add_up,
) -> Swept:
    """`Operator.sweep_rows`, with NaN for the entries that sparse data does not store."""
    work_bytes, dense = 48 * A.shape[1], A.traits.dense

    def on_block(block: Array, *others: Array) -> Any:
        return function(block if dense else np.where(block == 0, np.nan, block), *others)

    if not dense:  # a stored zero must differ from an absent entry
        tiny = np.finfo(A.dtype).tiny
        A = A.edit(lambda values: np.where(values == 0, tiny, values))
    return A.sweep_rows(name, on_block, inputs, outputs, combine=combine, work_bytes=work_bytes)

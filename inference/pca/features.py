"""Each feature's count, mean and variance, in one pass; and the matrix that they standardise."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamsvd.errors import InputError
from streamsvd.kernels.jit import kernel
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Entries, Fold, Operator
from streamsvd.operators.dense.cells import empty_like
from streamsvd.operators.dense.matrix import DenseMatrix
from streamsvd.operators.lazy.updates import LowRankUpdate
from streamsvd.operators.lazy.wrapping import checked_panel
from streamsvd.panels.arrays import load
from streamsvd.panels.sweeps import Output, lazy, reduce_rows
from streamsvd.runtime.scheduler import current_plan
from streamsvd.storage.arrays import MemoryArray, Panel

from ..lowrank.observed import Observed, Residuals

_BYTES_A_FEATURE = 96
# With a mean this many times its feature's spread, a float32 product would lose a digit or more.
_LARGE_MEAN = 10


class Moments(NamedTuple):
    """For each feature: observed entries, their mean, and their sum of squares about it."""

    counts: Array
    means: Array
    squares: Array

    def pooled(self, other: "Moments") -> "Moments":
        counts, step = self.counts + other.counts, other.means - self.means
        share = other.counts / np.maximum(counts, 1)
        squares = self.squares + other.squares + step**2 * self.counts * share
        return Moments(counts, self.means + step * share, squares)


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
        if isinstance(A, DenseMatrix):
            return self._dense(A, np.nan)
        cancels = bool((np.abs(self.means) > _LARGE_MEAN * self.spreads).any())
        if (self.scales != 1).any():
            A = A.scale(columns=(1 / self.scales).astype(A.dtype))
        if not self.means.any():
            return A
        minus_ones = checked_panel(-1.0, A.shape[0], "ones", columns=True)
        return LowRankUpdate(
            A, minus_ones, MemoryArray((self.means / self.scales)[:, None]), cancels
        )

    def observed(self, A: Operator) -> Operator:
        """The observed entries of `A` standardised, and zeros in the gaps. Folds skip the gaps."""
        untouched = lazy(
            lambda rows: rows * [0.0, 1.0], checked_panel(1.0, A.shape[0], "ones", columns=True)
        )
        table = MemoryArray(np.column_stack([self.means, 1 / self.scales]))
        return Residuals(Observed(A), untouched, table, A.dtype)

    def filled(self, A: Operator) -> Operator:
        """The same matrix as `observed`, in the form whose products are fastest."""
        return self._dense(A, 0.0) if isinstance(A, DenseMatrix) else self.observed(A)

    def _dense(self, A: DenseMatrix, gap: float) -> DenseMatrix:
        def standardised(window: Array, means: Array, factors: Array) -> Array:
            out = empty_like(window)
            if out.flags.c_contiguous:
                _standardise(np.ascontiguousarray(window), means, factors, gap, False, out)
            else:
                _standardise(np.ascontiguousarray(window.T), means, factors, gap, True, out.T)
            return out

        columns = [MemoryArray(self.means), MemoryArray(1 / self.scales)]
        return A.edit(standardised, columns=columns)


def describe(A: Operator, absent_is_missing: bool) -> Features:
    """One pass, or two for sparse data with gaps."""
    n_rows, n_features = A.shape
    current_plan().require_locally(_BYTES_A_FEATURE * n_features, f"PCA of {n_features:,} features")
    if isinstance(A, DenseMatrix):
        moments, row_counts = _of_dense(A)
    else:
        moments = _of_sparse(A)
        if not absent_is_missing:
            zeros = np.zeros(n_features)
            moments = moments.pooled(Moments(n_rows - moments.counts, zeros, zeros))
    if not np.isfinite(moments.squares.sum()):
        raise InputError("The data holds infinity, or values too large to square.")
    if (moments.counts == n_rows).all():
        return Features(moments, None, n_rows)
    if not isinstance(A, DenseMatrix):
        row_counts = A.row_sums(0)
    return Features(moments, row_counts, reduce_rows("count", np.count_nonzero, row_counts))


def _of_dense(A: DenseMatrix) -> tuple[Moments, Panel]:
    def of_block(block: Array, by_column: bool) -> tuple[Moments, Array]:
        """The moments along one axis, and the counts along the other."""
        if not block.flags.c_contiguous and block.T.flags.c_contiguous:
            block, by_column = block.T, not by_column
        scan = _scan_columns if by_column else _scan_rows
        sums, others = scan(np.ascontiguousarray(block))
        return _from_shifted(*sums), others

    def of_samples(block: Array, row_counts: Array) -> Moments:
        moments, row_counts[:] = of_block(block, by_column=True)
        return moments

    def of_features(block: Array, out: Array) -> Array:
        moments, row_counts = of_block(block, by_column=False)
        out[...] = np.transpose(moments)
        return row_counts

    if A.shape[0] >= A.shape[1]:
        outputs = [Output(None, np.float64)]
        swept = A.sweep_rows("describe", of_samples, outputs=outputs, combine=Moments.pooled)
        return swept.total, swept.panels[0]
    swept = A.T.sweep_rows("describe", of_features, outputs=[Output(3, np.float64)])
    return Moments(*load(swept.panels[0]).T.copy()), MemoryArray(swept.total)


def _of_sparse(A: Operator) -> Moments:
    def visit(entries: Entries, sums: Array) -> None:
        _scan_entries(entries.rows, entries.values, sums)

    (sums,), _ = A.T.fold(Fold("describe", visit, Output(4, np.float64)))
    return _from_shifted(*load(sums).T.copy())


def _from_shifted(counts: Array, shifts: Array, sums: Array, squares: Array) -> Moments:
    """Sums are taken about each feature's first value, so that a large mean costs no accuracy."""
    with np.errstate(all="ignore"):
        excess = sums / np.maximum(counts, 1)
        return Moments(counts, shifts + excess, np.maximum(squares - sums * excess, 0))


@kernel
def _scan_entries(rows: Array, values: Array, sums: Array) -> None:
    for entry in range(len(rows)):
        row = np.uint32(rows[entry])
        if sums[row, 0] == 0:
            sums[row, 1] = values[entry]
        value = values[entry] - sums[row, 1]
        sums[row, 0] += 1
        sums[row, 2] += value
        sums[row, 3] += value * value


@kernel(fastmath={"contract", "reassoc"})
def _scan_columns(block: Array) -> tuple[Array, Array]:
    out, others = np.zeros((4, block.shape[1])), np.empty(len(block))
    counts, shifts, sums, squares = out[0], out[1], out[2], out[3]
    for column in range(block.shape[1]):
        for row in range(len(block)):
            if block[row, column] == block[row, column]:
                shifts[column] = block[row, column]
                break
    for row in range(len(block)):
        line, observed = block[row], 0.0
        for column in range(len(line)):
            seen = line[column] == line[column]
            value = line[column] - shifts[column] if seen else 0.0
            counts[column] += seen
            sums[column] += value
            squares[column] += value * value
            observed += seen
        others[row] = observed
    return out, others


@kernel(fastmath={"contract", "reassoc"})
def _scan_rows(block: Array) -> tuple[Array, Array]:
    out, others = np.zeros((4, len(block))), np.zeros(block.shape[1])
    for row in range(len(block)):
        line, count, shift, total, squares = block[row], 0.0, 0.0, 0.0, 0.0
        for column in range(len(line)):
            if line[column] == line[column]:
                shift = line[column]
                break
        for column in range(len(line)):
            seen = line[column] == line[column]
            value = line[column] - shift if seen else 0.0
            count += seen
            total += value
            squares += value * value
            others[column] += seen
        out[0, row], out[1, row], out[2, row], out[3, row] = count, shift, total, squares
    return out, others


@kernel
def _standardise(
    cells: Array, means: Array, factors: Array, gap: float, by_row: bool, out: Array
) -> None:
    for row in range(len(cells)):
        line, target = cells[row], out[row]
        if by_row:
            mean, factor = means[row], factors[row]
            for at in range(len(line)):
                target[at] = (line[at] - mean) * factor if line[at] == line[at] else gap
        else:
            for at in range(len(line)):
                value = (line[at] - means[at]) * factors[at]
                target[at] = value if line[at] == line[at] else gap

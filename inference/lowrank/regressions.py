"""A small Bayesian regression for every row of a matrix, on that row's observed entries.

Entry ``(i, j)`` less an offset ``b_j`` is modelled as ``theta_i' f_j`` plus noise. A fold adds up
each row's normal equations from a table with one row of *terms* for each column; `solve` then
gives the mean and covariance of each ``theta_i``. Matrices are packed as in `moments`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Block, Entries, Fold, Output, Panel, simd

from .moments import pack, trace_weights

_DOUBLES = simd.lanes_of(8)
_CACHE_LINE = 64
# Entries between the request for a row of terms and its use. Few, as each is many cache lines.
_LOOK_AHEAD = 6
# 1 MB of float64, which stays in cache.
_SLICE_NUMBERS = 1 << 17


class Equations(NamedTuple):
    """For each row, ``sum_j w_j E(y_j - theta' f_j)^2 = squares - 2 theta' h + theta' H theta``."""

    H: Array
    h: Array
    squares: Array
    counts: Array


@dataclass(frozen=True)
class TermLayout:
    """Where things are in a row of terms, and in a row of their sums, for `size` coefficients.

    Terms are ``w E[f f'], w cov(f, b), w var(b) | w f | b, w``, each part starting a cache line.
    Sums add up the first part, the second times ``y - b``, and ``1, w (y - b)^2``.
    """

    size: int
    dtype: Any

    @property
    def packed(self) -> int:
        return self.size * (self.size + 1) // 2

    @property
    def parts(self) -> tuple[int, int]:
        second = _whole_lines(self.packed + self.size + 1, self.dtype)
        return second, second + _whole_lines(self.size, self.dtype)

    @property
    def output(self) -> Output:
        return Output(self.parts[1] + _whole_lines(2, self.dtype), self.dtype)

    def terms(
        self, means: Array, covariances: Array | None, weights: Array, offsets: bool
    ) -> Array:
        """A block of terms. With `offsets`, the last coefficient is ``b`` and ``f`` ends in 1."""
        out = engine.pool.empty(self.output.shape(len(means)), self.dtype)
        _fill_terms(means, covariances, weights, offsets, *self.parts, out)
        return out

    def fold(self, name: str, terms: Panel) -> Fold:
        """The fold that adds up each row's normal equations."""

        def visit(entries: Entries, block: Block) -> None:
            table, lanes = block.column_data["terms"], _line_lanes(self.dtype)
            _add_terms(*entries, table, *self.parts, block.sums, lanes)

        return Fold(name, visit, self.output, columns={"terms": terms})

    def equations(self, sums: Array) -> Equations:
        (second, third), packed, size = self.parts, self.packed, self.size
        h = sums[:, second : second + size].astype(np.float64) - sums[:, packed : packed + size]
        squares = sums[:, third + 1].astype(np.float64) + sums[:, packed + size]
        return Equations(sums, h, squares, self.counts(sums))

    def counts(self, sums: Array) -> Array:
        return sums[:, self.parts[1]].astype(np.float64)

    def slices(self, n_rows: int) -> list[slice]:
        """Runs of rows whose matrices stay in cache."""
        step = max(_SLICE_NUMBERS // self.packed, 1)
        return [slice(at, at + step) for at in range(0, n_rows, step)]

    @property
    def solving_bytes(self) -> int:
        """The least that a task needs."""
        return 64 * self.packed

    def require_room(self, purpose: str) -> None:
        """Refuse solves that cannot fit."""
        engine.current_plan().require_for_each_task(self.solving_bytes, purpose)


def solve(
    equations: Equations, noise: Array, precision: Array, prior_means: Array | float = 0.0
) -> tuple[Array, Array, Array]:
    """Each row's posterior mean, packed covariance and expected sum of squared residuals.

    `noise` is each row's noise variance, and `precision` the prior's.
    """
    H, h, squares, _ = equations
    size = h.shape[1]
    prior_means = np.broadcast_to(prior_means, h.shape)
    means = h / noise[:, None] + prior_means @ precision
    covariances = engine.pool.empty((len(h), size * (size + 1) // 2), np.float64)
    _invert_and_multiply(H, 1 / noise, pack(precision), means, covariances)
    # The normal equations give theta' H theta and trace(H C) without another look at H.
    pull = np.einsum("ij,ij->i", means @ precision, prior_means - means)
    freedom = size - covariances @ (pack(precision) * trace_weights(size))
    misfit = squares - np.einsum("ij,ij->i", means, h) + noise * (pull + freedom)
    return means, covariances, np.maximum(misfit, 0)


def _line_lanes(dtype: Any) -> simd.Lanes:
    """The lanes of a vector as long as a cache line."""
    return simd.lanes_of(_CACHE_LINE // np.dtype(dtype).itemsize)


def _whole_lines(width: int, dtype: Any) -> int:
    """`width`, rounded up to whole cache lines."""
    return width + -width % len(_line_lanes(dtype))


@engine.kernel
def _fill_terms(
    means: Array,
    covariances: Array | None,
    weights: Array,
    offsets: bool,
    second: int,
    third: int,
    out: Array,
) -> None:
    size = means.shape[1]
    factors, packed = size - offsets, size * (size + 1) // 2
    f = np.ones(size)
    for row in range(len(means)):
        terms, weight = out[row], weights[row]
        terms[packed:] = 0
        for a in range(factors):
            f[a] = means[row, a]
        place = np.uint64(0)
        for a in range(size):
            terms[second + a] = weight * f[a]
            for b in range(np.uint64(a + 1)):
                moment = f[a] * f[b]
                if covariances is not None and a < factors:
                    moment += covariances[row, place]
                terms[place] = weight * moment
                place += np.uint64(1)
        terms[third + 1] = weight
        if offsets:
            terms[third] = means[row, factors]
        if covariances is not None and offsets:
            for a in range(factors):
                terms[packed + a] = weight * covariances[row, packed - size + a]
            terms[packed + size] = weight * covariances[row, packed - 1]


@engine.kernel
def _add_terms(
    rows: Array,
    columns: Array,
    values: Array,
    terms: Array,
    second: int,
    third: int,
    sums: Array,
    lanes: simd.Lanes,
) -> None:
    width, last, flat = terms.shape[1], len(rows) - 1, sums.reshape(-1)
    for entry in range(len(rows)):
        later = simd.element(columns, min(entry + _LOOK_AHEAD, last)) * width
        source, target = columns[entry] * width, rows[entry] * width
        simd.prefetch(terms, later + third)
        residual = values[entry] - simd.element(terms, source + third)
        for lane in range(0, second, len(lanes)):
            simd.prefetch(terms, later + lane)
            term = simd.load(terms, source + lane, lanes)
            simd.store(
                sums, target + lane, simd.add_scaled(simd.load(sums, target + lane, lanes), 1, term)
            )
        for lane in range(second, third, len(lanes)):
            simd.prefetch(terms, later + lane)
            term = simd.load(terms, source + lane, lanes)
            simd.store(
                sums,
                target + lane,
                simd.add_scaled(simd.load(sums, target + lane, lanes), residual, term),
            )
        flat[np.uint64(target + third)] += 1
        weight = simd.element(terms, source + third + 1)
        flat[np.uint64(target + third + 1)] += weight * residual * residual


@engine.kernel(fastmath={"contract"})
def _invert_and_multiply(
    H: Array, gains: Array, precision: Array, vectors: Array, inverses: Array
) -> None:
    """Invert each ``gain * H + precision``, and multiply its row of `vectors` by the inverse.

    Gauss-Jordan elimination in place, with the vector as one more column. LAPACK's overhead
    would be several times the work on matrices this small.
    """
    size, step = np.uint64(vectors.shape[1]), len(_DOUBLES)
    width = (vectors.shape[1] // step + 1) * step
    work, floors = np.zeros((vectors.shape[1], width)), np.empty(size)
    for row in range(len(H)):
        place, gain = np.uint64(0), gains[row]
        for a in range(size):
            for b in range(a + np.uint64(1)):
                work[a, b] = work[b, a] = gain * H[row, place] + precision[place]
                place += np.uint64(1)
            work[a, size], floors[a] = vectors[row, a], 1e-14 * work[a, a]
        for pivot in range(size):
            inverse, source = 1 / max(work[pivot, pivot], floors[pivot]), np.int64(pivot) * width
            for a in range(size):
                factor, target = -work[a, pivot] * inverse, np.int64(a) * width
                if a != pivot:
                    for lane in range(0, width, step):
                        total = simd.load(work, target + lane, _DOUBLES)
                        term = simd.load(work, source + lane, _DOUBLES)
                        simd.store(work, target + lane, simd.add_scaled(total, factor, term))
                    work[a, pivot] = factor
            for lane in range(source, source + width, step):
                term = simd.load(work, lane, _DOUBLES)
                simd.store(work, lane, simd.add_scaled(simd.zeros(work, _DOUBLES), inverse, term))
            work[pivot, pivot] = inverse
        place = np.uint64(0)
        for a in range(size):
            for b in range(a + np.uint64(1)):
                inverses[row, place] = work[a, b]
                place += np.uint64(1)
            vectors[row, a] = work[a, size]

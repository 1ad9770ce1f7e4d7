"""The normal equations of the held levels, and conjugate gradients for them.

Their matrix is the Laplacian of a graph in which a worker who moves links the firms that she was
in. The links stay in scratch, so there may be any number of them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Scratch, simd

from .elimination import Factor, Stars
from .rows import Batch
from .sorting import read_scratch
from .study import Study

MOST_STEPS = 5000
#: The vectors of each column that `Links.solve` holds.
VECTORS = 4
# For the squared error of a column's fitted values, against the column's own squares.
_TOLERANCE = 1e-13
_FEW_STEPS = 25


def stars_of(groups: Array, nodes: Array, weights: Array) -> Stars:
    """For each of the `groups` of rows, its distinct `nodes` with their total weights."""
    pairs, positions = np.unique(groups.astype(np.int64) << 32 | nodes, return_inverse=True)
    starts = np.append(np.flatnonzero(np.diff(pairs >> 32, prepend=-1)), len(pairs))
    return Stars(starts, (pairs & 0xFFFFFFFF).astype(np.int32), np.bincount(positions, weights))


@dataclass(frozen=True)
class Links:
    """`files` has the name of each, its stars and their members.

    Columns are solved for `width` at a time, which is a power of two.
    """

    scratch: Scratch
    files: list[tuple[str, int, int]]
    factor: Factor
    width: int

    @classmethod
    def of(
        cls, study: Study, count: int, width: int, stars_in: Callable[[Batch], list[Stars]]
    ) -> "Links":
        """Among `count` nodes. One pass over the rows, and a few dozen over the links."""
        scratch = Scratch("links")

        def write(block: Batch) -> list[tuple[str, int, int]]:
            if not (parts := stars_in(block)):
                return []
            sizes = np.concatenate([[0], *(np.diff(part.starts) for part in parts)])
            nodes, weights = (np.concatenate([part[at] for part in parts]) for at in (1, 2))
            name = str(block.index[0])
            (scratch.location / name).write(np.cumsum(sizes).data, nodes.data, weights.data)
            return [(name, len(sizes) - 1, len(nodes))]

        degrees = np.zeros(count)
        links = cls(scratch, study.write_rows("links", write), Factor.diagonal(degrees), width)
        for starts, nodes, weights in links._parts():
            totals = np.repeat(np.add.reduceat(weights, starts[:-1]), np.diff(starts))
            degrees += np.bincount(nodes, weights * (totals - weights) / totals, count)
        links = replace(links, factor=Factor.diagonal(degrees))
        # Where levels are well linked, a factor would make steps dearer and no fewer.
        if links.solve(links._probe(), np.array([degrees.sum() / 1000]), _FEW_STEPS) is not None:
            return links
        n_edges = sum(n_members - n_stars for _, n_stars, n_members in links.files)
        return replace(links, factor=Factor.of(links._parts(), degrees, n_edges))

    def solve(
        self, totals: Array, squares: Array, most_steps: int = MOST_STEPS
    ) -> tuple[Array, Array] | None:
        """The solutions and their residuals, or None if they take more than `most_steps`.

        `totals` have shape (nodes, at most `width`). Their columns had those sums of `squares`.
        """
        count, width = len(squares), self.width
        lanes, limits = simd.lanes_of(width), np.pad(_TOLERANCE * squares, (0, width - count))
        solution, residual, direction, other = _aligned_zeros((VECTORS, len(totals), width))
        residual[:, :count], before = totals, np.zeros(width)
        for _ in range(most_steps):
            other[:] = residual
            self.factor.solve(other)
            size = _column_products(residual, other, lanes)
            if not (active := size > limits).any():
                return solution[:, :count], residual[:, :count]
            _add_columns(direction, size / np.where(before > 0, before, np.inf), other, lanes)
            direction, other, before = other, direction, size * active
            self._multiply(direction, other)
            length = size / np.where(active, _column_products(direction, other, lanes), np.inf)
            _add_columns(direction, length, solution, lanes)
            _add_columns(other, -length, residual, lanes)
        return None

    def _probe(self) -> Array:
        """One column of totals whose solution is random."""
        draws, totals = np.zeros((2, count := len(self.factor.inverses), self.width))
        draws[:, 0] = engine.uniforms(0, 0, count) - 0.5
        self._multiply(draws, totals)
        return totals[:, :1].copy()

    def _multiply(self, values: Array, out: Array) -> None:
        out[:] = 0
        for stars in self._parts():
            _add_product(*stars, values, out, simd.lanes_of(values.shape[1]))

    def _parts(self) -> Iterator[Stars]:
        for name, n_stars, size in self.files:
            engine.stop_if_cancelled()
            stars = Stars(np.empty(n_stars + 1, np.int64), np.empty(size, np.int32), np.empty(size))
            read_scratch(self.scratch, name, *stars)
            yield stars


def _aligned_zeros(shape: tuple[int, ...]) -> Array:
    """A node's numbers then share one cache line."""
    zeros = engine.pool.empty(shape, float)
    zeros[:] = 0
    return zeros


@engine.kernel
def _add_product(
    starts: Array, nodes: Array, weights: Array, values: Array, out: Array, lanes: simd.Lanes
) -> None:
    """Each member gets its weight times its difference from the star's mean."""
    width = len(lanes)
    for star in range(len(starts) - 1):
        sums, total = simd.zeros(values, lanes), 0.0
        for member in range(starts[star], starts[star + 1]):
            ahead = nodes[min(member + 16, len(nodes) - 1)] * width
            simd.prefetch(values, ahead)
            simd.prefetch(out, ahead)
            own = simd.load(values, nodes[member] * width, lanes)
            sums, total = simd.add_scaled(sums, weights[member], own), total + weights[member]
        for member in range(starts[star], starts[star + 1]):
            at = nodes[member] * width
            apart = simd.add_scaled(simd.load(values, at, lanes), -1 / total, sums)
            simd.store(out, at, simd.add_scaled(simd.load(out, at, lanes), weights[member], apart))


@engine.kernel
def _column_products(left: Array, right: Array, lanes: simd.Lanes) -> Array:
    sums = np.zeros(len(lanes))
    for row in range(len(left)):
        for column in range(len(lanes)):
            sums[column] += left[row, column] * right[row, column]
    return sums


@engine.kernel
def _add_columns(values: Array, factors: Array, out: Array, lanes: simd.Lanes) -> None:
    for row in range(len(out)):
        for column in range(len(lanes)):
            out[row, column] += factors[column] * values[row, column]

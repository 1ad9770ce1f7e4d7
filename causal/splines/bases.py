"""B-spline bases in one variable, and sums of their tensor products."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from streamsvd import engine
from streamsvd.engine import Array, InputError

from ..data.features import block_diagonal
from ..data.rows import Batch, Level
from .sparse_rows import SparseRows

# "auto", "uniform", or the knots of some columns.
Knots = str | Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class Axis:
    """Functions of one column that add up to 1.

    Degree 2 is quadratic B-splines on `knots`, ends included; degree 1 interpolates between the
    few values that a column takes; degree 0 is indicators of the levels in `knots`. Each of the
    `atoms`, values that many rows share, has an indicator of its own, after the splines.
    """

    name: str
    degree: int
    knots: tuple[Level, ...]
    atoms: tuple[float, ...] = ()

    @property
    def size(self) -> int:
        return len(self.knots) + (self.degree == 2) + len(self.atoms)

    @property
    def points(self) -> Array:
        """Numbers at which the functions' values determine any sum of them."""
        steps = np.arange(4 * len(self.knots) - 3) / 4
        between = np.interp(steps, np.arange(len(self.knots)), self._knot_array)
        return np.append(between if self.degree == 2 else self._knot_array, self.atoms)

    @property
    def own_values(self) -> tuple[Level, ...]:
        """The values of which the last functions are indicators."""
        return self.atoms if self.degree == 2 else self.knots

    def __call__(self, rows: Batch) -> SparseRows:
        if self.degree:
            return self.at(rows[self.name])
        codes = rows.codes(self.name, self.knots)[None]
        return SparseRows(np.maximum(codes, 0).astype(np.uint32), (codes >= 0) * 1.0, self.size)

    def at(self, values: Array) -> SparseRows:
        """The basis at numbers. Beyond the knots, the end polynomials continue."""
        shape = (self.degree + 1, len(values))
        index, value = np.empty(shape, np.uint32), np.empty(shape)
        _splines(np.array(values, float), self._knot_array, index, value)
        for slot, atom in enumerate(self.atoms, self.size - len(self.atoms)):
            # As for any other value, the row's entries are consecutive functions.
            hits, back = values == atom, np.arange(self.degree, -1, -1)[:, None]
            index[:, hits], value[:, hits] = slot - back, back == 0
        return SparseRows(index, value, self.size)

    def matching(self, value: Level) -> Level:
        """One of a few numbers that is the `value` rounded to float32, or else the value."""
        near = (
            knot for knot in self.knots if self.degree == 1 and knot == np.float32(value).item()
        )
        return next(near, value)

    def places(self, values: Array) -> Array:
        """Numbers on a line that no code distorts.

        An atom beyond the knots is a code, unless it is 0, and goes to the middle. Few values may
        hold a code unnoticed, so they count by rank.
        """
        knots = self._knot_array
        if self.degree == 1:
            return np.asarray(np.interp(values, knots, np.arange(len(knots))))
        codes = [atom for atom in self.atoms if atom and not knots[0] <= atom <= knots[-1]]
        return np.where(np.isin(values, codes), np.median(knots), values)

    def refinement(self, coarse: "Axis") -> Array:
        """W such that the coarse basis is this one times W. The knots must be nested."""
        matrix = np.eye(self.size, coarse.size)
        if coarse != self:
            points = replace(self, degree=2, atoms=()).points
            fine, wanted = (replace(axis, atoms=()).at(points).dense() for axis in (self, coarse))
            solved = np.linalg.lstsq(fine, wanted)[0]
            solved[np.abs(solved) < 1e-14] = 0
            matrix = block_diagonal([solved, np.eye(len(self.atoms))])
        return matrix

    def straightened(self) -> "Axis":
        """With a line in place of any splines."""
        ends = self.knots[0], self.knots[-1]
        return replace(self, degree=1, knots=ends) if self.degree == 2 else self

    @cached_property
    def _knot_array(self) -> Array:
        return np.array(self.knots, float)


@dataclass(frozen=True)
class Sieve:
    """Terms side by side, each the tensor product of its axes; the empty term is the constant.

    If `reduced`, every axis loses its first function, which makes the terms independent.
    """

    terms: tuple[tuple[Axis, ...], ...]
    reduced: bool = False

    @property
    def term_sizes(self) -> list[int]:
        return [math.prod(axis.size - self.reduced for axis in term) for term in self.terms]

    @property
    def size(self) -> int:
        return sum(self.term_sizes)

    @cached_property
    def entries(self) -> int:
        """Stored entries in a row."""
        return sum(math.prod(axis.degree + 1 for axis in term) for term in self.terms)

    @property
    def tile_rows(self) -> int:
        """How many rows of a large sample to expand at once."""
        return 1_000_000 // self.entries | 1

    def __call__(self, rows: Batch) -> SparseRows:
        shared = {axis for term in self.terms if len(term) > 1 for axis in term}
        kept: dict[Axis, SparseRows] = {}

        def basis(axis: Axis) -> SparseRows:
            if (found := kept.get(axis)) is None:
                found = axis(rows).without_first() if self.reduced else axis(rows)
                kept.update({axis: found} if axis in shared else {})
            return found

        parts = (
            reduce(SparseRows.kronecker, map(basis, term))
            if term
            else SparseRows.of(np.ones((1, len(rows))))
            for term in self.terms
        )
        if len(self.terms) == 1:
            return next(parts)
        return SparseRows.side_by_side(parts, (self.entries, len(rows)))

    def refinement(self, coarse: "Sieve") -> Array:
        """As `Axis.refinement`, for a sieve with the same terms on fewer knots."""
        first, blocks = int(self.reduced), []
        constant: Array = np.ones((1, 1))
        for term, other in zip(self.terms, coarse.terms, strict=True):
            factors = [matrix[first:, first:] for matrix in map(Axis.refinement, term, other)]
            blocks.append(reduce(np.kron, factors, constant))
        return block_diagonal(blocks)

    def straightened(self) -> "Sieve":
        return replace(self, terms=tuple(tuple(map(Axis.straightened, t)) for t in self.terms))


@dataclass(frozen=True)
class EffectBasis:
    """b(x) times psi(t). The first function of psi is left out of the coefficients."""

    modifiers: Sieve
    dose: Axis

    @property
    def shape(self) -> tuple[int, int]:
        return self.modifiers.size, self.dose.size - 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def line(self) -> Array:
        """The coefficients of a numeric dose itself, in units of its knots' span, at every x."""
        knots = np.array(self.dose.knots, float)
        points = np.r_[knots, (knots[1:] + knots[:-1]) / 2, self.dose.atoms]
        along = np.linalg.lstsq(self.dose.at(points).dense(), points - knots[0])[0] / np.ptp(knots)
        return self.at_every_x(along)

    def at_every_x(self, along: Array) -> Array:
        """The coefficients of one function of the dose, given by its weights on all of psi."""
        size = self.modifiers.size
        constant = np.eye(1, size)[0] if self.modifiers.reduced else np.ones(size)
        return np.kron(constant, along[1:] - along[0])

    def refinement(self, coarse: "EffectBasis", first: int = 1) -> sparse.csr_array:
        """As `Axis.refinement`, but sparse. With ``first=0``, psi keeps its first function."""
        dose = self.dose.refinement(coarse.dose)[first:, first:]
        modifiers = self.modifiers.refinement(coarse.modifiers)
        if len(modifiers) == 1:  # SciPy's product would cost a small fit a tenth of its time
            return sparse.csr_array(modifiers * dose)
        return sparse.kron(sparse.csr_array(modifiers), sparse.csr_array(dose), format="csr")


def dose_basis(doses: ArrayLike, knots: ArrayLike) -> Array:
    """The quadratic B-splines on `knots`, ends included, at `doses`: shape (doses, knots + 1).

    These are the targets to predict out of fold for ``RLearner(treatment_model=[columns])``.
    """
    return Axis("", 2, checked_knots(knots, "the dose")).at(np.ravel(doses)).dense()


def checked_knots(knots: ArrayLike, name: str) -> tuple[float, ...]:
    values = np.ravel(np.asarray(knots, float))
    if len(values) < 2 or not (np.isfinite(values).all() and (np.diff(values) > 0).all()):
        raise InputError(f"The knots of {name} must be two or more increasing numbers: {knots!r}.")
    return tuple(values.tolist())


@engine.kernel(fastmath={"contract"})
def _splines(x: Array, knots: Array, index: Array, value: Array) -> None:
    last = len(knots) - 1
    for row in range(len(x)):
        # A count, because a binary search mispredicts a branch at every step.
        cell = 0
        for knot in range(1, last):
            cell += x[row] >= knots[knot]
        low, high = knots[cell], knots[cell + 1]
        rise = (x[row] - low) / (high - low)
        index[0, row], index[1, row] = cell, cell + 1
        if len(value) == 2:
            value[0, row], value[1, row] = 1 - rise, rise
        else:
            before = (1 - rise) * (high - x[row]) / (high - knots[max(cell - 1, 0)])
            after = rise * (x[row] - low) / (knots[min(cell + 2, last)] - low)
            value[0, row], value[1, row], value[2, row] = before, 1 - before - after, after
            index[2, row] = cell + 2

"""Restarted block Krylov, for eigenpairs and singular triplets."""

from dataclasses import dataclass

import numpy as np

from streamsvd.checks import require_count
from streamsvd.errors import NotFiniteError
from streamsvd.operators.base import Operator
from streamsvd.panels.algebra import combine_columns, identity
from streamsvd.panels.arrays import load
from streamsvd.panels.orthogonal import orthonormalise
from streamsvd.solvers.filtered import solve_with_filters
from streamsvd.solvers.lanczos import (
    BasisSize,
    Squared,
    Symmetric,
    TooSteepError,
    TwoSided,
    iterate,
)
from streamsvd.solvers.problem import Problem, Solution
from streamsvd.solvers.warm import WARM, solve_from, warm_blocks
from streamsvd.storage.arrays import MemoryArray, Panel

_ROWS_THAT_MAY_SPILL = 1 << 21


@dataclass(frozen=True)
class BlockKrylov:
    """Block Lanczos from a Gaussian sketch, fully reorthogonalised, with thick restarts.

    Each step is one pass for a symmetric matrix. For any other it is one read of dense data or
    two of sparse data, with the basis on the short side; where squaring would cost accuracy, the
    solve switches to a basis on each side. Memory is about ten blocks, or 4 `k` columns if that
    is more.

    Parameters
    ----------
    width
        Columns in a block. By default a little above `k`, for few passes; but at most 16 for a
        local sparse matrix, where more passes of fewer columns take less time.
    """

    width: int | None = None

    def __post_init__(self) -> None:
        if self.width is not None:
            require_count("width", self.width, 1)

    def footprint(self, A: Operator, k: int) -> tuple[int, int]:
        blocks, size = BasisSize.of(self._width(A, k), k), min(A.shape)
        if _is_small(size, blocks):
            return size, 3 * size
        return blocks.width, blocks.width * (blocks.most + blocks.kept + 1)

    def eigh(self, problem: Problem) -> Solution:
        form = Symmetric(problem, problem.A)
        return _from_earlier(form) or self._solve(form)

    def svd(self, problem: Problem) -> Solution:
        A = problem.A
        if A.symmetric:
            found = self.eigh(problem)
            (right,) = combine_columns([found.left], np.diag(np.where(found.values < 0, -1.0, 1.0)))
            following = found.next_value and abs(found.next_value)
            return found._replace(values=np.abs(found.values), right=right, next_value=following)
        wide = A.shape[0] < A.shape[1]
        tall = A.T if wide else A
        try:
            solution, start = self._through_gram(problem, tall), None
        except (NotFiniteError, TooSteepError) as error:
            solution, start = None, getattr(error, "start", None)
        solution = solution or self._solve(TwoSided(problem, tall), start)
        assert solution.right is not None
        return solution._replace(left=solution.right, right=solution.left) if wide else solution

    def _width(self, A: Operator, k: int) -> int:
        # A row of one cache line is gathered as fast as any narrower one. But panels so tall may
        # go to scratch, and there every column counts.
        is_tall = min(A.shape) >= _ROWS_THAT_MAY_SPILL
        narrow = 8 if (A.dtype == np.float64 and k <= 32) or (is_tall and k <= 8) else 16
        return self.width or (min(_above(k), narrow) if A.traits.cheap_passes else _above(k))

    def _solve(self, form: Symmetric, start: Panel | None = None) -> Solution:
        problem, size = form.problem, form.A.shape[1]
        width = self._width(form.A, problem.k)
        if (problem.recorder.stage or "").endswith(f"{form.name} {_above(problem.k)}"):
            width = _above(problem.k)
        while not _is_small(size, blocks := BasisSize.of(width, problem.k)):
            usable = start is not None and start.shape[1] == width
            first = start if start and usable else problem.sketch(size, width)
            may_filter = form.sides == 1 and form.A.traits.cheap_passes
            found = (solve_with_filters if may_filter else iterate)(form, first, blocks)
            if not (found.converged and _may_lack_copies(form, found, width)):
                return found
            width = _above(problem.k)
        return _direct_triplets(form) if form.sides == 2 else _direct_eigenpairs(form)

    def _through_gram(self, problem: Problem, A: Operator) -> Solution | None:
        if (problem.recorder.stage or "").startswith(TwoSided.name):
            return None
        form = Squared(problem, A)
        squared = _from_earlier(form) or self._solve(form)
        basis, triangle = orthonormalise(A.apply(squared.left), problem.seed)
        # A V has orthogonal columns already, up to rounding: the triangle is all but diagonal.
        values = np.sqrt(np.maximum(squared.values, 0))
        following = None if squared.next_value is None else max(squared.next_value, 0) ** 0.5
        assert squared.residuals is not None
        drift = np.linalg.norm(triangle - np.diag(values), axis=0)
        if squared.converged and np.any(drift > problem.allowed(values, values[0])):
            return None
        residuals = np.maximum(squared.residuals, drift)
        return Solution(values, basis, squared.left, residuals, squared.converged, following)


def _from_earlier(form: Symmetric) -> Solution | None:
    """The solution, if the problem has a start that leads to it sooner."""
    problem, earlier = form.problem, form.problem.earlier
    if earlier is None or earlier.left.shape[1] < problem.k:
        return None
    if _is_small(form.A.shape[1], warm_blocks(problem.k)):
        return None
    if not (problem.recorder.stage or WARM).startswith(WARM):
        return None
    vectors = earlier.left
    if isinstance(form, Squared) and form.A is problem.A:
        vectors = earlier.right or form.A.T.apply(vectors)
    return solve_from(form, vectors)


def _above(k: int) -> int:
    """A width a little above `k` that fills whole vectors."""
    wanted = k + max(2, k // 8)
    return 8 if wanted <= 8 else -(-wanted // 16) * 16


def _is_small(size: int, blocks: BasisSize) -> bool:
    return size < (blocks.most + 2) * blocks.width


def _may_lack_copies(form: Symmetric, found: Solution, width: int) -> bool:
    """A block finds at most `width` copies of a value. Were that many found, before the last?"""
    values, residuals = found.values, np.asarray(found.residuals)
    if isinstance(form, Squared):
        values = np.sqrt(values)
    for first, value in enumerate(values if len(values) > width else []):
        copies = np.abs(values - value) <= 2 * (residuals + residuals[first])
        if copies.sum() >= width and not copies[-1]:
            return True
    return False


def _direct_eigenpairs(form: Symmetric) -> Solution:
    problem, size = form.problem, form.A.shape[1]
    problem.job.plan.require(40 * size**2, f"Finding {problem.k} of {size} values")
    matrix = load(form.multiply(0, identity(size, problem.A.dtype))).astype(np.float64)
    values, vectors, _ = form.decompose(matrix)
    wanted = vectors[:, : problem.k]
    misfit = np.linalg.norm(matrix @ wanted - wanted * values[: problem.k], axis=0)
    left = MemoryArray(np.ascontiguousarray(wanted, problem.A.dtype))
    return problem.solution(values, left, None, *form.judge(values, misfit))


def _direct_triplets(form: Symmetric) -> Solution:
    problem, A = form.problem, form.A
    basis, triangle = orthonormalise(A.apply(identity(A.shape[1], A.dtype)), problem.seed)
    values, left, right = form.decompose(triangle)
    vectors = MemoryArray(np.ascontiguousarray(right[:, : problem.k], A.dtype))
    (U,) = combine_columns([basis], left[:, : problem.k])
    return problem.solution(values, U, vectors, *form.judge(values, np.zeros(problem.k)))

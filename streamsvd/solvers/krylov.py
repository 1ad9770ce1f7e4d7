"""Restarted block Krylov, for eigenpairs and singular triplets."""

from dataclasses import dataclass

import numpy as np

from streamsvd.errors import NotFiniteError
from streamsvd.operators.base import Operator
from streamsvd.panels.algebra import combine_columns, identity
from streamsvd.panels.arrays import load
from streamsvd.panels.orthogonal import extend, orthonormalise
from streamsvd.runtime.memory import Array
from streamsvd.solvers.problem import Problem, Solution, require_count
from streamsvd.storage.arrays import MemoryArray, Panel


@dataclass(frozen=True)
class BlockKrylov:
    """Block Lanczos from a Gaussian sketch, fully reorthogonalised, with thick restarts.

    Each step is one pass for a symmetric matrix. For any other it is one read of dense data or
    two of sparse data, with the basis on the short side; where squaring would cost accuracy, the
    solve switches to a basis on each side.

    Parameters
    ----------
    width
        Columns in a block, at least `k`. By default a little above `k`.
    max_blocks
        Blocks kept before a restart. Memory is about ``1.5 * max_blocks + 2`` blocks.
    """

    width: int | None = None
    max_blocks: int = 6

    def __post_init__(self) -> None:
        require_count("max_blocks", self.max_blocks, 3)

    def footprint(self, shape: tuple[int, int], k: int) -> tuple[int, int]:
        width = self._width(k)
        if self._is_small(min(shape), k):
            return min(shape), 3 * min(shape)
        return width, width * (self.max_blocks + self.max_blocks // 2 + 1)

    def eigh(self, problem: Problem) -> Solution:
        return self._eigenpairs(_Symmetric(problem), problem.A.shape[0])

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
        except (NotFiniteError, _TooSteepError) as error:
            solution, start = None, getattr(error, "start", None)
        solution = solution or self._two_sided(problem, tall, start)
        assert solution.right is not None
        return solution._replace(left=solution.right, right=solution.left) if wide else solution

    def _width(self, k: int) -> int:
        if self.width is not None:
            require_count("width", self.width, k)
            return self.width
        wanted = k + max(2, k // 8)
        return 8 if wanted <= 8 else -(-wanted // 16) * 16

    def _is_small(self, size: int, k: int) -> bool:
        return size < (self.max_blocks + 2) * self._width(k)

    def _eigenpairs(self, form: "_Symmetric", size: int) -> Solution:
        problem = form.problem
        if not self._is_small(size, problem.k):
            return _iterate(form, problem.sketch(size, self._width(problem.k)), self.max_blocks)
        problem.job.plan.require(40 * size**2, f"Finding {problem.k} of {size} values")
        matrix = load(form.multiply(0, identity(size, problem.A.dtype))).astype(np.float64)
        if not np.isfinite(matrix).all():
            raise NotFiniteError
        values, vectors, _ = form.decompose(matrix)
        wanted = vectors[:, : problem.k]
        misfit = np.linalg.norm(matrix @ wanted - wanted * values[: problem.k], axis=0)
        residuals, converged = form.judge(values, misfit, trusted=True)
        left = MemoryArray(np.ascontiguousarray(wanted, problem.A.dtype))
        return _solution(problem, values, left, None, residuals, converged)

    def _through_gram(self, problem: Problem, A: Operator) -> Solution | None:
        if problem.recorder.stage == _TwoSided.name:
            return None
        squared = self._eigenpairs(_Squared(problem, A), A.shape[1])
        basis, triangle = orthonormalise(A.apply(squared.left), problem.seed)
        # A V has orthogonal columns already, up to rounding: the triangle is all but diagonal.
        values = np.sqrt(np.maximum(squared.values, 0))
        following = None if squared.next_value is None else max(squared.next_value, 0) ** 0.5
        assert squared.residuals is not None
        drift = np.linalg.norm(triangle - np.diag(values), axis=0)
        residuals = np.maximum(squared.residuals, drift)
        return Solution(values, basis, squared.left, residuals, squared.converged, following)

    def _two_sided(self, problem: Problem, A: Operator, start: Panel | None) -> Solution:
        form, size = _TwoSided(problem, A), A.shape[1]
        if not self._is_small(size, problem.k):
            start = start or problem.sketch(size, self._width(problem.k))
            return _iterate(form, start, self.max_blocks)
        basis, triangle = orthonormalise(A.apply(identity(size, A.dtype)), problem.seed)
        values, left, right = form.decompose(triangle)
        residuals, converged = form.judge(values, np.zeros(problem.k), trusted=True)
        vectors = MemoryArray(np.ascontiguousarray(right[:, : problem.k], A.dtype))
        (U,) = combine_columns([basis], left[:, : problem.k])
        return _solution(problem, values, U, vectors, residuals, converged)


class _TooSteepError(Exception):
    """Products with A'A can bring the last value that is wanted no closer."""

    #: The best vectors so far, for the two-sided form to finish.
    start: Panel | None = None


class _Symmetric:
    """How `_iterate` sees a symmetric matrix: one basis serves both sides."""

    name, sides = "symmetric", 1
    # A random start can have small residuals by luck, as when the matrix is nearly the identity.
    fewest_steps = 3

    def __init__(self, problem: Problem, A: Operator | None = None) -> None:
        self.problem, self.A = problem, A or problem.A

    def multiply(self, side: int, X: Panel) -> Panel:
        return self.problem.symmetric_product(X)

    def decompose(self, projected: Array) -> tuple[Array, Array, Array]:
        values, vectors = np.linalg.eigh((projected + projected.T) / 2)
        order = self.problem.order(values)
        return values[order], vectors[:, order], vectors[:, order]

    def judge(self, values: Array, misfit: Array, trusted: bool) -> tuple[Array, bool]:
        """Residuals of the wanted values, and whether they end the solve."""
        problem, norm = self.problem, np.abs(values).max()
        residuals = misfit + problem.rounding * norm
        return residuals, problem.is_met(values[: problem.k], residuals, norm) and trusted


class _Squared(_Symmetric):
    """A'A, judged by the residuals of the singular triplets that it stands for."""

    name = "squared"

    def multiply(self, side: int, X: Panel) -> Panel:
        return self.A.gram(X)

    def judge(self, values: Array, misfit: Array, trusted: bool) -> tuple[Array, bool]:
        problem = self.problem
        singular = np.sqrt(np.maximum(values[: problem.k], 0))
        rounding = problem.rounding * values[0]
        allowed = singular * problem.allowed(singular, singular[0])
        stalled = 2 * rounding > allowed[-1] and np.all(misfit <= np.maximum(allowed, rounding))
        underflows = values[0] * problem.eps**2 < np.finfo(self.A.dtype).tiny
        if stalled or underflows or not singular.all():
            raise _TooSteepError
        residuals = (misfit + rounding) / singular
        return residuals, problem.is_met(singular, residuals, singular[0]) and trusted


class _TwoSided(_Symmetric):
    """Golub-Kahan: products with A and A' alternate, each growing the other side's basis."""

    name, sides, fewest_steps = "two-sided", 2, 4

    def multiply(self, side: int, X: Panel) -> Panel:
        return (self.A.T if side else self.A).apply(X)

    def decompose(self, projected: Array) -> tuple[Array, Array, Array]:
        left, values, right = np.linalg.svd(projected, full_matrices=False)
        return values, left, right.T


def _iterate(form: _Symmetric, start: Panel, max_blocks: int) -> Solution:
    """The loop that all forms share.

    The last block of the `source` basis is multiplied and orthogonalised against the `target`
    basis. Then ``A source = target projected + block triangle E'``, where E' picks that last
    block, so the residual of every Ritz vector is known without another sweep.
    """
    problem, k, width = form.problem, form.problem.k, start.shape[1]
    if saved := problem.recorder.restore(form.name):
        step, near, split = (saved.facts[name] for name in ("step", "near", "split"))
        bases, projected = [saved.panels[:split], saved.panels[split:]], saved.matrix
        del saved
    else:
        step, near, projected = 0, 0, np.zeros((width if form.sides == 1 else 0, width))
        bases = [[orthonormalise(start, problem.seed)[0]], []]
    while True:
        side = step % form.sides
        step += 1
        source, target = bases[side], bases[step % form.sides]
        seed = problem.seed + 100 * step
        block, overlap, triangle = extend(target, form.multiply(side, source[-1]), seed, near)
        projected[:, -width:] = overlap
        coupling = np.zeros((width, projected.shape[1]))
        coupling[:, -width:] = triangle
        near = max(len(source) - 1, 0)
        if target:
            values, on_target, on_source = form.decompose(projected)
            misfit = np.linalg.norm(coupling @ on_source[:, :k], axis=0)
            try:
                residuals, converged = form.judge(values, misfit, step >= form.fewest_steps)
            except _TooSteepError as error:
                (error.start,) = combine_columns(target, on_target[:, :width])
                raise
            if converged or problem.out_of_passes:
                break
        if len(target) >= max_blocks:
            kept = max_blocks // 2
            for basis, rotation in [(target, on_target), (source, on_source)][: form.sides]:
                basis[:] = combine_columns(basis, *np.hsplit(rotation[:, : kept * width], kept))
            projected, near = np.diag(values[: kept * width]), 0
            coupling = coupling @ on_source[:, : kept * width]
        target.append(block)
        projected = np.vstack([projected, coupling])
        if form.sides == 1:
            projected = np.hstack([projected, np.zeros((len(projected), width))])
        else:
            projected = projected.T.copy()
        problem.recorder.save(
            form.name, bases[0] + bases[1], projected, step=step, near=near, split=len(bases[0])
        )
    del block
    vectors = combine_columns(target, on_target[:, :k])
    if form.sides == 2:
        vectors.insert(1 - side, combine_columns(source, on_source[:, :k])[0])
    right = vectors[1] if form.sides == 2 else None
    return _solution(problem, values, vectors[0], right, residuals, converged)


def _solution(
    problem: Problem,
    values: Array,
    left: Panel,
    right: Panel | None,
    residuals: Array,
    converged: bool,
) -> Solution:
    following = float(values[problem.k]) if len(values) > problem.k else None
    return Solution(values[: problem.k], left, right, residuals, converged, following)

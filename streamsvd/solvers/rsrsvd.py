"""Repeated-sampling randomized SVD: Algorithm 1 of the thesis, in a stable form."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvd.checks import require_count
from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Operator
from streamsvd.panels.algebra import (
    column_norms,
    combine_columns,
    cross,
    side_by_side,
    take_columns,
)
from streamsvd.panels.orthogonal import orthonormalise
from streamsvd.solvers.problem import Problem, Solution
from streamsvd.storage.arrays import Panel


@dataclass(frozen=True)
class RsRSVD:
    """Draw several Gaussian sketches ``G``, and keep the best after `power` products.

    The best has the largest k-th singular value of ``A^power G`` for `eigh`, or of
    ``(A A')^power A G`` for `svd`; its k leading left singular vectors are the answer. All
    sketches ride in one product, so their number costs memory but no passes. A fixed `power`
    takes ``power + 1`` passes in `eigh` and ``2 power + 2`` in `svd`.

    Parameters
    ----------
    power
        By default, the least power whose residuals meet the tolerance. Measuring them costs
        `svd` one more pass, and `eigh` none.
    n_sketches
        By default ``ceil(log n)``.
    width
        Columns in each sketch, at least `k`. By default ``k + 10``.
    """

    power: int | None = None
    n_sketches: int | None = None
    width: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("power", 0), ("n_sketches", 1), ("width", 1)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), least)

    def footprint(self, A: Operator, k: int) -> tuple[int, int]:
        columns = math.prod(self._layout(A.shape, k))
        return columns, 3 * columns

    def eigh(self, problem: Problem) -> Solution:
        if problem.which != "magnitude":
            raise InputError(
                "RsRSVD finds the eigenvalues of largest magnitude. For which='largest', use "
                "BlockKrylov."
            )
        if self.power is not None:
            require_count("power", self.power, 1)
        sketches = _Sketches(problem, *self._layout(problem.A.shape, problem.k))
        while self.power is None or sketches.products < self.power:
            product = problem.symmetric_product(sketches.block)
            if self.power is None and sketches.products:
                # This product holds A U for the vectors of the power before.
                best, rotation = sketches.choose()
                (image,) = combine_columns([sketches.part(product, best)], rotation)
                solution = _eigenpairs(problem, sketches, image, sketches.products)
                if (solution.converged and sketches.products > 1) or problem.out_of_passes:
                    return solution
            sketches.absorb(product)
        return _eigenpairs(problem, sketches, problem.A.apply(sketches.vectors()), self.power)

    def svd(self, problem: Problem) -> Solution:
        A = problem.A
        sketches = _Sketches(problem, *self._layout(A.shape, problem.k))
        if self.power is not None:
            while sketches.products < 2 * self.power + 1:
                sketches.absorb((A.T if sketches.products % 2 else A).apply(sketches.block))
            U = sketches.vectors()
            right, triangle = orthonormalise(A.T.apply(U), problem.seed)
            return _triplets(U, right, triangle, sketches.details(self.power))[0]
        if not sketches.products:
            sketches.absorb(A.apply(sketches.block))
        while True:
            (best, rotation), U = sketches.choose(), sketches.vectors()
            details = sketches.details(sketches.products // 2)
            triangle = sketches.absorb(A.T.apply(sketches.block), save=False)[best]
            product = A.apply(sketches.block)
            solution, on_right = _triplets(U, sketches.bases[best], triangle @ rotation, details)
            weights = np.vstack([on_right, -np.diag(solution.values)])
            (misfit,) = combine_columns([sketches.part(product, best), solution.left], weights)
            residuals = np.maximum(column_norms(misfit), problem.rounding * solution.values[0])
            converged = problem.is_met(solution.values, residuals, solution.values[0])
            if (converged and details["power"] > 0) or problem.out_of_passes:
                return solution._replace(residuals=residuals, converged=converged)
            sketches.absorb(product)

    def _layout(self, shape: tuple[int, int], k: int) -> tuple[int, int]:
        if self.width is not None:
            require_count("width", self.width, k)
        count = self.n_sketches or max(math.ceil(math.log(max(shape))), 1)
        return count, min(self.width or k + 10, *shape)


class _Sketches:
    """After t products, sketch b is exactly ``exp(log_scales[b]) * bases[b] @ triangles[b]``.

    Without the QR after each product, the sketch would lose its smaller directions to rounding.
    """

    def __init__(self, problem: Problem, count: int, width: int) -> None:
        self.problem, self.width = problem, width
        if saved := problem.recorder.restore("sketches"):
            self.bases, self.triangles = saved.panels, saved.matrix.reshape(count, width, width)
            self.products: int = saved.facts["products"]
            self.log_scales = np.array(saved.facts["log_scales"])
            self.block = side_by_side(self.bases)
        else:
            # The first bases are not orthonormalised: that would change which sketch wins.
            self.block = problem.sketch(problem.A.shape[1], count * width)
            self.bases = [self.part(self.block, index) for index in range(count)]
            self.triangles = np.tile(np.eye(width), (count, 1, 1))
            self.products, self.log_scales = 0, np.zeros(count)

    def part(self, block: Panel, index: int) -> Panel:
        return take_columns(block, slice(index * self.width, (index + 1) * self.width))

    def absorb(self, product: Panel, save: bool = True) -> Array:
        """Take in the product with `block`. Return each sketch's triangular factor of it."""
        self.products += 1
        seed, count = self.problem.seed + 100 * self.products, len(self.bases)
        self.bases, self.block = [], product
        factors = np.empty_like(self.triangles)
        for index in range(count):
            basis, factors[index] = orthonormalise(self.part(product, index), seed)
            self.bases.append(basis)
        self.block = side_by_side(self.bases)
        self.triangles = factors @ self.triangles
        largest = np.abs(self.triangles).max(axis=(1, 2))
        largest[largest == 0] = 1
        self.triangles /= largest[:, None, None]
        self.log_scales = self.log_scales + np.log(largest)
        if save:
            facts = {"products": self.products, "log_scales": self.log_scales.tolist()}
            stacked = self.triangles.reshape(-1, self.width)
            self.problem.recorder.save("sketches", self.bases, stacked, **facts)
        return factors

    def choose(self) -> tuple[int, Array]:
        """The best sketch, and the rotation from its basis to its leading singular vectors."""
        best = int(np.argmax(self._scores()))
        return best, self._svd(best)[0][:, : self.problem.k]

    def vectors(self) -> Panel:
        best, rotation = self.choose()
        return combine_columns([self.bases[best]], rotation)[0]

    def details(self, power: int) -> dict[str, Any]:
        scores = self._scores()
        return {"power": power, "sketch": int(np.argmax(scores)), "scores": scores.tolist()}

    def _scores(self) -> Array:
        """The log of each sketch's k-th singular value."""
        kth = [self._svd(index)[1][self.problem.k - 1] for index in range(len(self.bases))]
        with np.errstate(divide="ignore"):
            return np.asarray(self.log_scales + np.log(kth))

    def _svd(self, index: int) -> Any:
        from scipy.linalg import svd

        # Divide and conquer would lose the small singular values of a graded triangle.
        return svd(self.triangles[index], lapack_driver="gesvd")


def _eigenpairs(problem: Problem, sketches: _Sketches, image: Panel, power: int) -> Solution:
    """Signed eigenvalues within the best sketch's vectors U, from ``image = A U``."""
    U = sketches.vectors()
    values, rotation = problem.eigenpairs(cross([U], image))
    vectors, misfit = combine_columns(
        [U, image],
        np.vstack([rotation, np.zeros_like(rotation)]),
        np.vstack([-rotation * values, rotation]),
    )
    residuals = column_norms(misfit)
    converged = problem.is_met(values, residuals, abs(values[0]))
    return Solution(values, vectors, None, residuals, converged, None, sketches.details(power))


def _triplets(
    U: Panel, right: Panel, small: Array, details: dict[str, Any]
) -> tuple[Solution, Array]:
    """The SVD of ``U U' A`` from ``A' U = right @ small``, and the rotation of `right`."""
    on_right, values, on_left = np.linalg.svd(small, full_matrices=False)
    (left,), (V,) = combine_columns([U], on_left.T), combine_columns([right], on_right)
    return Solution(values, left, V, None, None, None, details), on_right

"""The block Lanczos loop, and the three forms in which it sees a matrix."""

from typing import NamedTuple

import numpy as np

from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Operator
from streamsvd.panels.algebra import combine_columns
from streamsvd.panels.orthogonal import extend, orthonormalise
from streamsvd.solvers.problem import Problem, Solution
from streamsvd.storage.arrays import Panel


class BasisSize(NamedTuple):
    """The basis: `most` blocks of `width` columns, of which a restart leaves `kept`."""

    width: int
    kept: int
    most: int

    def at_first(self, k: int) -> "BasisSize":
        """A smaller basis, which solves an easy problem in as few passes and in less memory."""
        kept = -(-(k + 4) // self.width)
        return BasisSize(self.width, kept, min(max(2 * kept, 4), self.most))


class TooSteepError(Exception):
    """Products with A'A can bring the last value that is wanted no closer."""

    #: The best vectors so far, for the two-sided form to finish.
    start: Panel | None = None


class Symmetric:
    """One basis serves both sides."""

    name, sides = "symmetric", 1
    # A random start can have small residuals by luck, as when the matrix is nearly the identity.
    fewest_steps = 3
    judges_every_step = False

    def __init__(self, problem: Problem, A: Operator) -> None:
        self.problem, self.A = problem, A
        #: What the form has learned on the way, which a checkpoint keeps.
        self.notes: dict[str, float] = {}

    def multiply(self, side: int, X: Panel) -> Panel:
        return self.problem.symmetric_product(X)

    def decompose(self, projected: Array) -> tuple[Array, Array, Array]:
        values, vectors = self.problem.eigenpairs(projected)
        return values, vectors, vectors

    def judge(self, values: Array, misfit: Array) -> tuple[Array, bool]:
        """Residuals of the wanted values, and whether they are small enough."""
        problem, norm = self.problem, np.abs(values).max()
        residuals = misfit + problem.rounding * norm
        return residuals, problem.is_met(values[: problem.k], residuals, norm)

    def may_stop(self, values: Array, step: int) -> bool:
        """Whether small residuals now mean that these are the leading values."""
        return step >= self.fewest_steps


class Squared(Symmetric):
    """A'A, judged by the residuals of the singular triplets that it stands for."""

    name = "squared"

    def multiply(self, side: int, X: Panel) -> Panel:
        return self.A.gram(X)

    def judge(self, values: Array, misfit: Array) -> tuple[Array, bool]:
        problem = self.problem
        singular = np.sqrt(np.maximum(values[: problem.k], 0))
        rounding = problem.rounding * values[0]
        allowed = singular * problem.allowed(singular, singular[0])
        stalled = 2 * rounding > allowed[-1] and np.all(misfit <= np.maximum(allowed, rounding))
        underflows = values[0] * problem.eps**2 < np.finfo(self.A.dtype).tiny
        if stalled or underflows or not singular.all():
            raise TooSteepError
        residuals = (misfit + rounding) / singular
        return residuals, problem.is_met(singular, residuals, singular[0])


class TwoSided(Symmetric):
    """Golub-Kahan: products with A and A' alternate, each growing the other side's basis."""

    name, sides, fewest_steps = "two-sided", 2, 4

    def multiply(self, side: int, X: Panel) -> Panel:
        return (self.A.T if side else self.A).apply(X)

    def decompose(self, projected: Array) -> tuple[Array, Array, Array]:
        left, values, right = np.linalg.svd(projected, full_matrices=False)
        return values, left, right.T


def iterate(form: Symmetric, start: Panel, blocks: BasisSize) -> Solution:
    """Grow the bases from `start` until the residuals are small.

    The last block of the `source` basis is multiplied and orthogonalised against the `target`
    basis. Then ``A source = target projected + block triangle E'``, where E' picks that last
    block, so the residual of every Ritz vector is known without another sweep.
    """
    problem, k, width = form.problem, form.problem.k, blocks.width
    early = blocks.at_first(k) if form.A.traits.cheap_passes and width >= 8 else blocks
    stage = f"{form.name} {width}"
    if saved := problem.recorder.restore(stage):
        step, near, split = (saved.facts[name] for name in ("step", "near", "split"))
        bases, projected = [saved.panels[:split], saved.panels[split:]], saved.matrix
        form.notes = saved.facts.get("notes", {})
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
        sizes = early if step < 3 * early.most * form.sides else blocks
        near, full = len(source) - 1, len(target) >= sizes.most
        # Decomposing a large projected matrix can cost more than the step that it might save.
        due = 20 * len(projected) ** 2 < max(start.shape[0] * width, 1e5)
        due = due or step % 4 == 0 or form.judges_every_step
        if min(projected.shape) >= k and (due or full or problem.out_of_passes):
            values, on_target, on_source = form.decompose(projected)
            misfit = np.linalg.norm(coupling @ on_source[:, :k], axis=0)
            try:
                residuals, converged = form.judge(values, misfit)
            except TooSteepError as error:
                (error.start,) = combine_columns(target, on_target[:, :width])
                raise
            converged = form.may_stop(values, step) and converged
            if converged or problem.out_of_passes:
                break
        if full:
            kept = sizes.kept * width
            for basis, rotation in [(target, on_target), (source, on_source)][: form.sides]:
                basis[:] = combine_columns(basis, *np.hsplit(rotation[:, :kept], sizes.kept))
            projected, coupling, near = np.diag(values[:kept]), coupling @ on_source[:, :kept], 0
        target.append(block)
        projected = np.vstack([projected, coupling])
        if form.sides == 1:
            projected = np.hstack([projected, np.zeros((len(projected), width))])
        else:
            projected = projected.T.copy()
        facts = {"step": step, "near": near, "split": len(bases[0]), "notes": form.notes}
        problem.recorder.save(stage, bases[0] + bases[1], projected, **facts)
    del block
    vectors = combine_columns(target, on_target[:, :k])
    if form.sides == 2:
        vectors.insert(1 - side, combine_columns(source, on_source[:, :k])[0])
    right = vectors[1] if form.sides == 2 else None
    return problem.solution(values, vectors[0], right, residuals, converged)

"""The block Lanczos loop, and the three forms in which it sees a matrix."""

import math
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Operator
from streamsvd.operators.recurrence import (
    TermWeights,
    gram_polynomial_product,
    gram_product,
    is_quicker_by_rows,
    polynomial_product,
)
from streamsvd.panels.algebra import combine_columns
from streamsvd.panels.orthogonal import extend
from streamsvd.solvers.problem import Problem, Solution
from streamsvd.storage.arrays import Panel

# One step seldom divides the residuals by this much.
_BEYOND_ONE_STEP = 200
# In a block of fewer cells, judging a step costs a good part of taking it.
_CELLS_OF_A_QUICK_STEP = 1 << 20


class BasisSize(NamedTuple):
    """The basis: `most` blocks of `width` columns, of which a restart leaves `kept`."""

    width: int
    kept: int
    most: int

    @classmethod
    def of(cls, width: int, k: int) -> "BasisSize":
        kept = max(math.ceil(1.25 * k / width) + 1, 3)
        return cls(width, kept, 2 * kept)

    def at_first(self, k: int) -> "BasisSize":
        """A smaller basis, which solves an easy problem in as few passes and in less memory."""
        kept = -(-(k + 4) // self.width)
        return BasisSize(self.width, kept, min(max(2 * kept, 4), self.most))


class Ritz(NamedTuple):
    """The Ritz pairs after a step, the most wanted first. The bases change at the next step."""

    step: int
    values: Array
    misfit: Array
    target: list[Panel]
    on_target: Array
    source: list[Panel]
    on_source: Array
    #: The product of Ritz vector i is its multiple, plus ``block @ on_block[:, i]``.
    block: Panel
    on_block: Array

    @property
    def is_whole(self) -> bool:
        """Whether a one-sided basis has had no restart."""
        return len(self.target) == self.step


class TooSteepError(Exception):
    """Products with A'A can bring the last value that is wanted no closer."""

    #: The best vectors so far, for the two-sided form to finish.
    start: Panel | None = None


class Symmetric:
    """One basis serves both sides."""

    name, sides = "symmetric", 1
    # A random start can have small residuals by luck, as when the matrix is nearly the identity.
    fewest_steps = 3
    passes_a_product, least_value = 1, -math.inf

    def __init__(self, problem: Problem, A: Operator) -> None:
        self.problem, self.A = problem, A
        #: What the form has learned on the way, which a checkpoint keeps.
        self.notes: dict[str, Any] = {}
        #: Converged vectors, to which the basis is kept orthogonal.
        self.locked: list[Panel] = []
        #: Steps whose Ritz pairs are wanted, whatever they cost.
        self.watched: Container[int] = ()
        self.resumes = True

    @property
    def k(self) -> int:
        return self.problem.k

    @property
    def out_of_passes(self) -> bool:
        return self.problem.out_of_passes

    @property
    def is_mirrored(self) -> bool:
        """Whether values at both ends of the spectrum are wanted."""
        return self.problem.which == "magnitude" and self.least_value < 0

    def stage(self, blocks: BasisSize) -> str:
        """Its name in a checkpoint."""
        return f"{self.name} {blocks.width}"

    def is_due(self, step: int, size: int, width: int) -> bool:
        """Decomposing a large projected matrix can cost more than the step that it might save."""
        if step in self.watched:
            return True
        cannot_end = step < self.fewest_steps or step == self.notes.get("hopeless step")
        is_quick = self.A.traits.cheap_passes and self.A.shape[1] * width < _CELLS_OF_A_QUICK_STEP
        if cannot_end and is_quick:
            return False
        cheap = 20 * size**2 < max(self.A.shape[1] * width, 1e5)
        return size >= self.k and (cheap or step % 4 == 0)

    def note_progress(self, step: int) -> None:
        """Call this once the pairs of `step` have been judged."""
        if self.problem.shortfall > _BEYOND_ONE_STEP:
            self.notes["hopeless step"] = step + 1

    def multiply(self, side: int, X: Panel) -> Panel:
        if is_quicker_by_rows(self.A.source, X):
            product = self.multiply_polynomial(X, [TermWeights(1, 0, 0)])
            return self.problem.checked_product(X, product)
        return self.problem.symmetric_product(X)

    def multiply_polynomial(self, X: Panel, recurrence: Sequence[TermWeights]) -> Panel:
        return polynomial_product(self.A.source, X, recurrence)

    def decompose(self, projected: Array) -> tuple[Array, Array, Array]:
        values, vectors = self.problem.eigenpairs(projected)
        return values, vectors, vectors

    def judge(self, values: Array, misfit: Array) -> tuple[Array, bool]:
        """Residuals of the wanted values, and whether they are small enough."""
        problem, norm = self.problem, np.abs(values).max()
        residuals = misfit + problem.rounding * norm
        return residuals, problem.is_met(values[: problem.k], residuals, norm)

    def allowed_misfit(self, value: float, norm: float) -> float:
        return float(self.problem.allowed(np.array(value), norm)) - self.problem.rounding * norm

    def verdict(self, ritz: Ritz) -> tuple[Array, bool]:
        """`judge`, for a step of `grow`."""
        try:
            residuals, converged = self.judge(ritz.values, ritz.misfit[: self.k])
        except TooSteepError as error:
            width = ritz.target[-1].shape[1]
            (error.start,) = combine_columns(ritz.target, ritz.on_target[:, :width])
            raise
        self.note_progress(ritz.step)
        return residuals, converged and ritz.step >= self.fewest_steps


class Squared(Symmetric):
    """A'A, judged by the residuals of the singular triplets that it stands for."""

    name, passes_a_product, least_value = "squared", 2, 0.0

    def multiply(self, side: int, X: Panel) -> Panel:
        return gram_product(self.A.source, X)

    def multiply_polynomial(self, X: Panel, recurrence: Sequence[TermWeights]) -> Panel:
        return gram_polynomial_product(self.A.source, X, recurrence)

    def allowed_misfit(self, value: float, norm: float) -> float:
        singular = math.sqrt(max(value, 0))
        allowed = singular * float(self.problem.allowed(np.array(singular), math.sqrt(norm)))
        return allowed - self.problem.rounding * norm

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
    """Grow the bases from `start` until the residuals are small."""
    for ritz in grow(form, start, blocks):
        if len(ritz.values) >= form.k:
            residuals, converged = form.verdict(ritz)
            if converged or form.out_of_passes:
                break
    return answer(form, ritz, residuals, converged)


def answer(form: Symmetric, ritz: Ritz, residuals: Array, converged: bool) -> Solution:
    vectors = combine_columns(ritz.target, ritz.on_target[:, : form.k])
    if form.sides == 2:
        (other,) = combine_columns(ritz.source, ritz.on_source[:, : form.k])
        vectors.insert(ritz.step % 2, other)
    right = vectors[1] if form.sides == 2 else None
    return form.problem.solution(ritz.values, vectors[0], right, residuals, converged)


def grow(form: Symmetric, start: Panel | None, blocks: BasisSize) -> Iterator[Ritz]:
    """Lanczos steps without end, from `start` or the checkpoint. Those that are due are yielded.

    The last block of the `source` basis is multiplied and orthogonalised against the `target`
    basis. Then ``A source = target projected + block triangle E'``, where E' picks that last
    block, so the residual of every Ritz vector is known without another sweep.
    """
    problem, width, stage = form.problem, blocks.width, form.stage(blocks)
    if saved := form.resumes and problem.recorder.restore(stage):
        step, near, split = (saved.facts[name] for name in ("step", "near", "split"))
        form.notes, n_locked = saved.facts.get("notes", {}), saved.facts.get("locked", 0)
        form.locked, panels = saved.panels[:n_locked], saved.panels[n_locked:]
        bases, projected = [panels[:split], panels[split:]], saved.matrix
        del saved, panels
    else:
        assert start is not None
        step, near, projected = 0, 0, np.zeros((width if form.sides == 1 else 0, width))
        bases = [[extend(form.locked, start, problem.seed).block], []]
    del start
    early = blocks.at_first(form.k) if form.A.traits.cheap_passes and width >= 8 else blocks
    while True:
        side = step % form.sides
        step += 1
        source, target = bases[side], bases[step % form.sides]
        seed, skipped, known = problem.seed + 100 * step, 0, None
        if form.sides == 2:
            skipped = near
        elif step > 1:  # by symmetry, the last step has shown all but the diagonal block
            skipped, known = near + len(form.locked), projected[-width:, near * width : -width].T
        block, overlap, triangle = extend(
            [*form.locked, *target], form.multiply(side, source[-1]), seed, skipped, known
        )
        projected[:, -width:] = overlap[len(overlap) - len(projected) :]
        coupling = np.zeros((width, projected.shape[1]))
        coupling[:, -width:] = triangle
        sizes = early if step < 3 * early.most * form.sides else blocks
        near, full = len(source) - 1, len(target) >= sizes.most
        due = full or form.out_of_passes or form.is_due(step, min(projected.shape), width)
        if due and len(projected):
            values, on_target, on_source = form.decompose(projected)
            on_block = coupling @ on_source
            misfit = np.linalg.norm(on_block, axis=0)
            yield Ritz(step, values, misfit, target, on_target, source, on_source, block, on_block)
        if full:
            kept = sizes.kept * width
            for basis, rotation in [(target, on_target), (source, on_source)][: form.sides]:
                basis[:] = combine_columns(basis, *np.hsplit(rotation[:, :kept], sizes.kept))
            projected, coupling, near = np.diag(values[:kept]), on_block[:, :kept], 0
        target.append(block)
        projected = np.vstack([projected, coupling])
        if form.sides == 1:
            projected = np.hstack([projected, np.zeros((len(projected), width))])
        else:
            projected = projected.T.copy()
        facts = {"step": step, "near": near, "split": len(bases[0]), "locked": len(form.locked)}
        panels = [*form.locked, *bases[0], *bases[1]]
        problem.recorder.save(stage, panels, projected, notes=form.notes, **facts)
        del panels

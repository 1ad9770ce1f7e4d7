"""What a solver is asked, what it answers, and when it may stop."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from streamsvd.errors import InputError, NotFiniteError
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Operator
from streamsvd.panels.algebra import gaussian
from streamsvd.runtime.scheduler import Job
from streamsvd.solvers.resume import Recorder
from streamsvd.solvers.starts import Earlier
from streamsvd.storage.arrays import Panel


@dataclass
class Problem:
    """One solve: the request, and the record of its passes."""

    A: Operator
    k: int
    which: str
    tol: float
    max_passes: float
    seed: int
    job: Job
    recorder: Recorder
    first_pass: int
    earlier: Earlier | None = None
    #: Whether the user set `max_passes`. The default bounds work, so cheap passes extend it.
    counts_every_pass: bool = True
    history: list[tuple[int, float]] = field(default_factory=list)

    @cached_property
    def eps(self) -> float:
        return float(np.finfo(self.A.dtype).eps)

    @cached_property
    def rounding(self) -> float:
        """The residual, over the norm, that rounding in panels and in LAPACK can hide."""
        return 12 * self.eps + 50 * float(np.finfo(np.float64).eps)

    @property
    def n_passes(self) -> int:
        return self.job.passes - self.first_pass

    @property
    def out_of_passes(self) -> bool:
        return self.n_passes >= self.max_passes

    @property
    def shortfall(self) -> float:
        """The worst residual over what it is allowed, when they were last judged."""
        return self.history[-1][1] / (self.tol or self.eps)

    def sketch(self, n_rows: int, width: int) -> Panel:
        return gaussian(n_rows, width, self.A.dtype, self.seed)

    def eigenpairs(self, projected: Array) -> tuple[Array, Array]:
        """Of a small matrix that is symmetric up to rounding; the most wanted first."""
        if not np.isfinite(projected).all():
            raise NotFiniteError
        values, vectors = np.linalg.eigh((projected + projected.T) / 2)
        order = np.argsort(-(values if self.which == "largest" else np.abs(values)), kind="stable")
        return values[order], vectors[:, order]

    def allowed(self, values: Array, norm: float) -> Array:
        """The residual allowed for each value of a matrix whose largest is `norm`."""
        return np.maximum(self.tol * np.abs(values), 100 * self.eps * norm)

    def is_met(self, values: Array, residuals: Array, norm: float) -> bool:
        """Record how far the solve has come, and say whether that is far enough."""
        allowed = self.allowed(values, norm)
        worst = float((residuals / np.where(allowed > 0, allowed, 1)).max()) * (
            self.tol or self.eps
        )
        self.history.append((self.n_passes, worst))
        self.job.progress.converge(worst, self.tol or self.eps)
        return bool((residuals <= allowed).all())

    def solution(
        self, values: Array, left: Panel, right: Panel | None, residuals: Array, converged: bool
    ) -> "Solution":
        """The answer, from all the `values` of a projected matrix."""
        following = float(values[self.k]) if len(values) > self.k else None
        return Solution(values[: self.k], left, right, residuals, converged, following)

    def symmetric_product(self, X: Panel) -> Panel:
        return self.checked_product(X, self.A.apply(X))

    def checked_product(self, X: Panel, Y: Panel) -> Panel:
        """``Y = A X``. The first, whose `X` is random, shows if `A` is symmetric at no cost."""
        A = self.A
        if A.symmetric is None:
            A.judge_symmetry(X, Y) if X.shape[1] >= min(4, X.shape[0]) else A.is_symmetric()
        require_symmetric(A)
        return Y


class Solution(NamedTuple):
    """Values in order, with their vectors. An eigenproblem has no `right`."""

    values: Array
    left: Panel
    right: Panel | None
    residuals: Array | None
    converged: bool | None
    next_value: float | None = None
    details: dict[str, Any] | None = None


class Solver(Protocol):
    """What ``solver=`` takes: `BlockKrylov` or `RsRSVD`."""

    def eigh(self, problem: Problem) -> Solution: ...

    def svd(self, problem: Problem) -> Solution: ...

    def footprint(self, A: Operator, k: int) -> tuple[int, int]:
        """The width of a product, and the most columns that are kept at once."""


def require_symmetric(A: Operator) -> None:
    if A.symmetric is False:
        raise InputError(
            f"eigh needs a symmetric matrix, and this {A.shape[0]} x {A.shape[1]} one is not. "
            "Use svd, or read the edge list as undirected."
        )

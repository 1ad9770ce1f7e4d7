"""`svd` and `eigh`."""

import math
from typing import Any, Literal

import numpy as np

from streamsvd.checks import require_choice, require_count
from streamsvd.errors import ConvergenceWarning, InputError, NotFiniteError, TieWarning, warn
from streamsvd.operators.base import Operator
from streamsvd.panels.algebra import combine_columns, draw_seed
from streamsvd.readers.opening import as_operator
from streamsvd.runtime.checkpoint import checkpoint
from streamsvd.runtime.scheduler import job
from streamsvd.solvers.costs import estimate
from streamsvd.solvers.krylov import BlockKrylov
from streamsvd.solvers.problem import Problem, Solver, require_symmetric
from streamsvd.solvers.rank import solve_for_rank
from streamsvd.solvers.results import EighResult, Result, SVDResult
from streamsvd.solvers.resume import Recorder
from streamsvd.solvers.signs import leading_signs, matching_signs
from streamsvd.solvers.starts import Earlier, Start, earlier_vectors

MAX_PASSES = 1000
"""The default of a solve's `max_passes`."""


def svd(
    A: Any,
    k: int | Literal["auto", "elbow"],
    *,
    tol: float | None = None,
    solver: Solver | None = None,
    max_passes: int | None = None,
    rng: Any = None,
    start: Start | None = None,
) -> SVDResult:
    """The `k` largest singular values of `A`, with their vectors.

    Parameters
    ----------
    A
        An operator, or anything that `as_operator` takes.
    k
        From 1 to ``min(A.shape)``. ``"auto"`` keeps the values that noise could not have made,
        and ``"elbow"`` those before the Zhu-Ghodsi elbow, among the first 20.
    tol
        The solve stops when every residual is at most ``max(tol * s[i], 100 * eps * s[0])``. By
        default 1e-4 for float32 and 1e-8 for float64.
    solver
        `BlockKrylov` (the default) or `RsRSVD`.
    max_passes
        The most times to read the matrix. By default 1,000, or more where a polynomial filter makes
        passes cheaper. Running out gives a `ConvergenceWarning` and ``converged=False``.
    rng
        A seed or a NumPy generator.
    start
        An earlier result, whose rows are matched by id; or the array ``U``, or the pair
        ``(U, V)``, matched by position. A good start saves passes, and a poor one costs a few.
        The vectors take their signs from it.

    Returns
    -------
    SVDResult
        Unpacks as ``U, s, Vt``. The largest entry of each column of `U` is positive.
    """
    with job("svd"):
        operator = as_operator(A)
        return _solve(SVDResult, operator, k, "magnitude", tol, solver, max_passes, rng, start)


def eigh(
    A: Any,
    k: int | Literal["auto", "elbow"],
    *,
    which: Literal["magnitude", "largest"] = "magnitude",
    tol: float | None = None,
    solver: Solver | None = None,
    max_passes: int | None = None,
    rng: Any = None,
    start: Start | None = None,
) -> EighResult:
    """`k` eigenvalues of the symmetric matrix `A`, with their vectors.

    `which` orders them by descending ``"magnitude"``, or by descending value (``"largest"``).
    The other parameters are those of `svd`.

    Returns
    -------
    EighResult
        Unpacks as ``eigenvalues, eigenvectors``. The largest entry of each vector is positive.
    """
    require_choice("which", which, ("magnitude", "largest"))
    with job("eigh"):
        operator = as_operator(A)
        require_symmetric(operator)
        return _solve(EighResult, operator, k, which, tol, solver, max_passes, rng, start)


def default_tolerance(dtype: np.dtype[Any]) -> float:
    """The `tol` that `svd` and `eigh` use for a matrix of this dtype."""
    return 1e-4 if dtype == np.float32 else 1e-8


def _solve(
    kind: type[Result],
    A: Operator,
    k: Any,
    which: str,
    tol: float | None,
    solver: Solver | None,
    max_passes: int | None,
    rng: Any,
    start: Start | Earlier | None,
) -> Result:
    earlier = None if start is None else earlier_vectors(start, A, len(kind.vector_names))
    if isinstance(k, str) and k in ("auto", "elbow"):

        def leading(count: int, accuracy: float | None) -> Result:
            return _solve(kind, A, count, which, accuracy or tol, solver, max_passes, rng, earlier)

        return solve_for_rank(A, k, leading)
    tol = default_tolerance(A.dtype) if tol is None else tol
    solver, most = solver or BlockKrylov(), MAX_PASSES if max_passes is None else max_passes
    _check(A, k, tol, solver, most)
    identity = {"the problem": [kind.kind, which, int(k), float(tol), repr(solver)]}
    identity["the data"] = [*A.shape, A.dtype.name]
    identity["the seed"] = [int(rng) if isinstance(rng, int | np.integer) else None]
    with job(kind.kind) as running, checkpoint("solve", identity) as saved:
        (plan := estimate(A, k, solver)).require()
        first_pass = running.passes
        recorder = Recorder(saved, A, draw_seed(rng))
        if kind is EighResult and recorder.stage:
            A.is_symmetric()  # a resumed solve has no random block to judge that by
        problem = Problem(
            A, int(k), which, tol, most, recorder.seed, running, recorder, first_pass, earlier
        )
        problem.counts_every_pass = max_passes is not None
        words = "Finding singular vectors" if kind is SVDResult else "Finding eigenvectors"
        with running.progress.solving(words, plan.passes):
            found = solver.svd(problem) if kind is SVDResult else solver.eigh(problem)
        if np.abs(found.values).max() > np.finfo(A.dtype).max:
            raise NotFiniteError
        if earlier is not None and earlier.left.shape[1]:
            flips = np.diag(matching_signs(found.left, earlier.left))
        else:
            flips = np.diag(leading_signs(found.left))
        vectors = [
            combine_columns([side], flips)[0] if (flips < 0).any() else side
            for side in (found.left, found.right)
            if side is not None
        ]
    result = kind(
        values=found.values.astype(A.dtype),
        panels=tuple(vectors),
        labels=(A.row_labels, A.col_labels)[: len(vectors)],
        residuals=found.residuals,
        n_passes=problem.n_passes,
        converged=found.converged,
        history=tuple(problem.history),
        next_value=found.next_value,
        details=found.details or {},
    )
    _warn(problem, result, fixed_power=getattr(solver, "power", None) is not None)
    return result


def _check(A: Operator, k: Any, tol: float, solver: Any, max_passes: int) -> None:
    whole = isinstance(k, int | np.integer) and not isinstance(k, bool)
    if not whole or not 1 <= k <= min(A.shape):
        raise InputError(
            f"k must be 'auto', 'elbow' or an integer from 1 to {min(A.shape)} for a "
            f"{A.shape[0]} x {A.shape[1]} matrix, not {k!r}."
        )
    if not (isinstance(tol, int | float | np.floating) and 0 <= tol < math.inf):
        raise InputError(f"tol must be a number of at least 0, not {tol!r}.")
    if isinstance(solver, type) or not hasattr(solver, "footprint"):
        raise InputError(f"solver must be BlockKrylov() or RsRSVD(), not {solver!r}.")
    require_count("max_passes", max_passes, 1)


def _warn(problem: Problem, result: SVDResult | EighResult, fixed_power: bool) -> None:
    if result.converged is False and not fixed_power:
        warn(
            f"After {result.n_passes} passes the worst relative residual is "
            f"{result.history[-1][1]:.1e}, against a tolerance of {problem.tol:g}. "
            "Raise `max_passes` or `tol`.",
            ConvergenceWarning,
        )
    elif result.next_value is not None and result.residuals is not None:
        last, following = float(result.values[-1]), result.next_value
        gap = last - following if problem.which == "largest" else abs(last) - abs(following)
        rounding = 100 * problem.eps * np.abs(result.values).max()
        if gap <= min(result.residuals[-1], 1e-6 * abs(last)) and abs(last) > rounding:
            warn(
                f"Values {problem.k} and {problem.k + 1} are tied at {last:.6g}, so the last "
                "vectors are one choice among many. A different `k` avoids this.",
                TieWarning,
            )

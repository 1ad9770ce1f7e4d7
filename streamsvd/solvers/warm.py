"""Lanczos from earlier vectors, and the proof that it has missed no new direction.

Good vectors have small residuals whatever else the matrix has gained. So random columns ride beside
them, and the solve goes on until those would have shown any value above the last one wanted.
"""

import math
import sys

import numpy as np

from streamsvd.kernels.spans import Array
from streamsvd.panels.algebra import side_by_side, take_columns
from streamsvd.solvers.lanczos import BasisSize, Symmetric, answer, grow
from streamsvd.solvers.problem import Solution
from streamsvd.storage.arrays import Panel

WARM = "warm"
_FEWEST_RANDOM = 4
# The chance of random columns so nearly orthogonal to a new direction that the bound is void.
_RISK = 1e-3
# A proof that needs more steps than this takes longer than a solve from nothing.
_MOST_STEPS = 20


def warm_blocks(k: int) -> BasisSize:
    wanted = k + _FEWEST_RANDOM
    return BasisSize(8 if wanted <= 8 else -(-wanted // 16) * 16, 2, 5)


def solve_from(plain: Symmetric, earlier: Panel) -> Solution | None:
    """The solution, or None as soon as it is clear that `earlier` will save nothing."""
    problem, k, blocks = plain.problem, plain.k, warm_blocks(plain.k)
    form = type(plain)(problem, plain.A)
    form.name, form.watched = WARM, range(sys.maxsize)
    random = problem.sketch(earlier.shape[0], blocks.width - k)
    for ritz in grow(form, side_by_side([take_columns(earlier, slice(0, k)), random]), blocks):
        residuals, converged = form.judge(ritz.values, ritz.misfit[:k])
        needed = _steps_needed(form, ritz.values, *random.shape)
        converged = converged and ritz.step >= needed
        if converged or form.out_of_passes:
            break
        if ritz.step >= form.fewest_steps and needed > _MOST_STEPS:
            return None
    return answer(form, ritz, residuals, converged)


def _steps_needed(form: Symmetric, values: Array, n_rows: int, n_random: int) -> float:
    """The steps by which a hidden value as large as the last would have lifted the one after it.

    Chebyshev's polynomial bounds its growth (Kuczynski and Wozniakowski, 1992).
    """
    sizes = np.abs(values) if form.is_mirrored else values
    last, following = float(sizes[form.k - 1]), float(sizes[form.k])
    lowest = form.notes["lowest"] = min(form.notes.get("lowest", math.inf), float(values.min()))
    if following >= form.notes.setdefault("last at first", last):
        return math.inf  # the start is poor, or something new has overtaken it
    if form.is_mirrored and lowest < 0:
        lowest = -following
    spread = max(following - lowest, form.problem.eps * abs(last), sys.float_info.min)
    rate = math.asinh(math.sqrt((last - following) / spread))
    # All but `_RISK` of the time, a chi-square variable is at least this.
    least = 2 * math.exp(2 / n_random * (math.log(_RISK) + math.lgamma(n_random / 2 + 1)))
    for steps in range(form.fewest_steps, _MOST_STEPS + 1):
        restarts = (steps - 3) // 3  # each may halve the growth
        if (2 * steps - 1) * rate - restarts * math.log(2) >= math.asinh(math.sqrt(n_rows / least)):
            return steps
    return math.inf

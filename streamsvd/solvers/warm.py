"""Lanczos from earlier vectors, and the proof that it has missed no new direction.

Good vectors have small residuals whatever else the matrix has gained. So random columns ride beside
them, and the solve goes on until those would have shown any value above the last one wanted.
"""

import math

import numpy as np

from streamsvd.kernels.spans import Array
from streamsvd.panels.algebra import side_by_side, take_columns
from streamsvd.solvers.lanczos import BasisSize, Symmetric, iterate
from streamsvd.solvers.problem import Solution
from streamsvd.storage.arrays import Panel

_FEWEST_RANDOM = 4
# The chance of random columns so nearly orthogonal to a new direction that the bound is void.
_RISK = 1e-3
# A proof that needs more steps than this takes longer than a solve from nothing.
_MOST_STEPS = 20


class _NoShortcutError(Exception):
    """The start is poor, something new has overtaken it, or no gap follows it."""


def warm_blocks(k: int) -> BasisSize:
    wanted = k + _FEWEST_RANDOM
    return BasisSize(8 if wanted <= 8 else -(-wanted // 16) * 16, 2, 5)


def solve_from(form: Symmetric, earlier: Panel) -> Solution | None:
    """The solution, or None as soon as it is clear that `earlier` will save nothing."""
    problem, blocks = form.problem, warm_blocks(form.problem.k)
    random = problem.sketch(earlier.shape[0], blocks.width - problem.k)
    start = side_by_side([take_columns(earlier, slice(0, problem.k)), random])
    try:
        return iterate(Warm(form, random.shape[1]), start, blocks)
    except _NoShortcutError:
        return None


class Warm(Symmetric):
    """A one-sided `form` whose first block ends in `n_random` random columns."""

    name, judges_every_step = "warm", True

    def __init__(self, form: Symmetric, n_random: int) -> None:
        super().__init__(form.problem, form.A)
        self.form = form
        # All but `_RISK` of the time, a chi-square variable is at least this.
        least = 2 * math.exp(2 / n_random * (math.log(_RISK) + math.lgamma(n_random / 2 + 1)))
        self.growth_needed = math.asinh(math.sqrt(form.A.shape[1] / least))

    def multiply(self, side: int, X: Panel) -> Panel:
        return self.form.multiply(side, X)

    def judge(self, values: Array, misfit: Array) -> tuple[Array, bool]:
        return self.form.judge(values, misfit)

    def may_stop(self, values: Array, step: int) -> bool:
        """Whether a hidden value as large as the last would have lifted the one after it.

        Chebyshev's polynomial bounds its growth (Kuczynski and Wozniakowski, 1992).
        """
        k = self.problem.k
        sizes = values if self.problem.which == "largest" else np.abs(values)
        last, following = float(sizes[k - 1]), float(sizes[k])
        at_first = self.notes.setdefault("last at first", last)
        lowest = self.notes["lowest"] = min(self.notes.get("lowest", math.inf), float(values.min()))
        if step < self.fewest_steps:
            return False
        if self.problem.which == "magnitude" and lowest < 0:
            lowest = -following
        spread = max(following - lowest, self.problem.eps * abs(last), np.finfo(float).tiny)
        rate = math.asinh(math.sqrt((last - following) / spread))

        def is_proved(steps: int) -> bool:
            restarts = max(steps - 3, 0) // 3  # each may halve the growth
            return (2 * steps - 1) * rate - restarts * math.log(2) >= self.growth_needed

        hopeless = following >= at_first or not is_proved(_MOST_STEPS)
        if hopeless and not self.problem.out_of_passes:
            raise _NoShortcutError
        return not hopeless and is_proved(step)

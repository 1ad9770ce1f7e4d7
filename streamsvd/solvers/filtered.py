"""Lanczos on a polynomial of the matrix, for spectra without a gap where products are cheap.

Plain steps come first, and show where the spectrum lies. Whenever a filter promises much less work,
the solve locks the leading pairs that have converged and starts again from its best vectors. A last
product with the matrix itself gives the values and the residuals.
"""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from streamsvd.errors import NotFiniteError
from streamsvd.kernels.dense import set_product
from streamsvd.kernels.spans import Array
from streamsvd.operators.recurrence import stored_entries
from streamsvd.panels.algebra import combine_columns, cross, side_by_side
from streamsvd.panels.orthogonal import extend
from streamsvd.panels.sweeps import Output, materialise, sweep
from streamsvd.runtime.memory import pool
from streamsvd.solvers.chebyshev import Costs, Filter, Outlook
from streamsvd.solvers.lanczos import (
    BasisSize,
    Ritz,
    Symmetric,
    TooSteepError,
    answer,
    grow,
    iterate,
)
from streamsvd.solvers.problem import Solution
from streamsvd.storage.arrays import Panel

_FEWEST_STEPS = 4
# By now, values before a clear gap have risen out of the rest, and would gain little from a filter.
_SURVEY_STEPS = 8
_CLEAR_GAP = 0.25
# Where a step costs this many products, a filter does no harm even to those, and need not wait.
_CHEAP_PRODUCTS = 6
# A true residual is seldom more than this part of its bound, over the filter's degree.
_USUAL_SHARE = 0.6
_ASSUMED_ENTRIES_A_ROW = 40
# A filter that has taken so many steps tries whether a few power steps would finish the solve.
_SLOW_STEPS, _POLISHES = 32, 3


def solve_with_filters(form: Symmetric, start: Panel, blocks: BasisSize) -> Solution:
    """The leading pairs of a one-sided `form`, through as many filters as pay."""
    stage = _Filtered(form, blocks)
    resumed = form.problem.recorder.stage == stage.stage(blocks)
    found: Solution | _Filtered | None = stage if resumed else _plain_steps(form, start, blocks)
    del stage
    with suppress(NotFiniteError, TooSteepError):
        while isinstance(found, _Filtered):
            found = found.run()
    if isinstance(found, Solution):
        return found
    del found
    # The spectrum was not as it seemed, or rounding in the filter kept the residuals too large.
    form.notes, form.resumes = {}, False
    return iterate(form, start, blocks)


def _plain_steps(form: Symmetric, start: Panel, blocks: BasisSize) -> "Solution | _Filtered":
    costs = _costs(form, blocks)
    survey = min(_SURVEY_STEPS, blocks.at_first(form.k).most)  # before any restart
    patience = _FEWEST_STEPS
    if costs.step <= _CHEAP_PRODUCTS * costs.product:
        # A second block of values rises later, and a short survey may not have seen its gap.
        unseen = form.k > blocks.width and survey < _SURVEY_STEPS
        patience = _SURVEY_STEPS + _FEWEST_STEPS * unseen
    form.notes, form.watched = {"patience": patience}, (survey,)
    for ritz in grow(form, start, blocks):
        if ritz.is_whole or "lowest" not in form.notes:  # a restart forgets this end
            ends = (ritz.values - 2 * ritz.misfit)[np.argsort(ritz.values)]
            form.notes["lowest"] = float(ends[0])
            form.notes["norm"] = float(np.abs(ritz.values).max())
            form.notes["bulk"] = float(ends[min(blocks.width, len(ends) - 1)])
        if len(ritz.values) >= form.k:
            residuals, converged = form.verdict(ritz)
            if converged or form.out_of_passes:
                break
        form.notes["last"], has_gap = _last_by_density(form, ritz, survey)
        if has_gap and "patience" in form.notes:  # plain steps should finish within this many
            form.notes["patience"] = 4 * form.k // blocks.width + 12
        if ritz.step >= form.notes.get("patience", math.inf):
            outlook = _outlook(form, form.notes, blocks.width, ritz.values, ritz.misfit)
            if outlook and (following := _next_stage(form, form, blocks, outlook, ritz)):
                return following
    return answer(form, ritz, residuals, converged)


class _Filtered(Symmetric):
    """A polynomial of the `plain` form. Without a `start`, it is the one in the checkpoint."""

    def __init__(self, plain: Symmetric, blocks: BasisSize, start: Panel | None = None) -> None:
        super().__init__(plain.problem, plain.A)
        self.plain, self.blocks, self.name = plain, blocks, f"filtered {plain.name}"
        # The list hands the start over, so that it is freed with the first restart.
        self.resumes, self._start = start is None, [start]

    @property
    def filter(self) -> Filter:
        return Filter(*self.notes["filter"])

    @property
    def k(self) -> int:
        return self.problem.k - len(self.notes["locked values"])

    @property
    def out_of_passes(self) -> bool:
        return not self._has_passes_for(self.filter.degree + 1)

    def _has_passes_for(self, products: int) -> bool:
        needed = products * self.plain.passes_a_product
        return self.problem.n_passes + needed <= self.problem.max_passes

    def multiply(self, side: int, X: Panel) -> Panel:
        if not self.problem.counts_every_pass:
            costs, degree = _costs(self.plain, self.blocks), self.filter.degree
            spared = degree - costs.of_step(degree) / costs.of_step(1)
            self.problem.max_passes += spared * self.plain.passes_a_product
        return self.plain.multiply_polynomial(X, self.filter.recurrence())

    def is_due(self, step: int, size: int, width: int) -> bool:
        if size < self.k + min(self.k // 2, 3 * width):
            return step == 2  # to see whether the filter's range is as expected
        return step % 2 == 0 or super().is_due(step, size, width)

    def run(self) -> "Solution | _Filtered | None":
        """Go on to the answer or to a better filter; or give up."""
        k, plain, blocks = self.problem.k, self.plain, self.blocks
        for ritz in grow(self, self._start.pop(), blocks):
            values, bounds = self._estimates(ritz)
            likely = bounds[:k] * self.notes["share"]
            norm = self.notes["norm"]  # which a negative value that is not wanted may set
            complete, with_norm = len(values) >= k, np.append(values, norm)
            if complete and (plain.judge(with_norm, likely)[1] or self.out_of_passes):
                found = _measured(plain, self._vectors(ritz), values[k:], norm)
                if self.out_of_passes or (found.converged and self._locked_rightly(values)):
                    return found
                if found.converged or self.notes["share"] >= 1:
                    break
                self.notes["share"] *= 4
                del found
            elif complete and self._may_polish(ritz):
                found = _measured(plain, self._polished(ritz), values[k:], norm)
                if found.converged and self._locked_rightly(values):
                    return found
                del found
            if complete:
                self.note_progress(ritz.step)
            if not ritz.is_whole and abs(ritz.values[self.k - 1]) <= 1:
                break  # the filter lifts too few values
            # A value seen below the interval is only a sign of where the spectrum ends.
            seen = float(self.filter.sources(np.minimum(ritz.values.min(), -1)))
            self.notes["lowest"] = min(self.notes["lowest"], 2 * seen - self.filter.low)
            outlook = _outlook(plain, self.notes, blocks.width, values, bounds)
            assert outlook is not None
            fits = outlook.still_fits(self.filter, k - self.k)
            informed = ritz.step >= _FEWEST_STEPS and self.k <= 2 * blocks.width
            if not fits or informed or not ritz.is_whole:
                following = _next_stage(plain, self, blocks, outlook, ritz)
                if following or not fits:
                    return following
        return None

    def _estimates(self, ritz: Ritz) -> tuple[Array, Array]:
        """The matrix's own values, with bounds on their residuals but for rounding."""
        values = self.filter.sources(ritz.values)
        if self.plain.is_mirrored:
            reach, lifted = np.abs(values) - self.filter.low, np.abs(ritz.values)
        else:
            values = np.maximum(values, self.filter.high)
            reach, lifted = values - self.filter.low, ritz.values
        bounds = reach * np.minimum(ritz.misfit / np.maximum(lifted - 1, 1e-30), 1)
        bounds[lifted <= 1] = reach[lifted <= 1] / self.notes["share"]
        values = np.concatenate([self.notes["locked values"], values])
        return values, np.concatenate([self.notes["locked misfit"], bounds])

    def _locked_rightly(self, values: Array) -> bool:
        """Copies beyond a block's width come late, and may push a locked value out."""
        sizes = np.abs(values) if self.plain.is_mirrored else values
        last = float(sizes[self.problem.k - 1])
        slack = self.plain.allowed_misfit(last, max(np.abs(values).max(), self.notes["norm"]))
        return bool(sizes[: self.problem.k].min() >= last - slack)

    def _vectors(self, ritz: Ritz) -> Panel:
        """The locked vectors, and the others filtered once more, which needs no product."""
        wanted, n_locked = slice(0, self.k), self.problem.k - self.k
        images = [ritz.on_target[:, wanted] * ritz.values[wanted], ritz.on_block[:, wanted]]
        basis = np.linalg.qr(np.concatenate(images))[0]
        weights = np.eye(n_locked + len(basis), self.problem.k)
        weights[n_locked:, n_locked:] = basis
        return combine_columns([*self.locked, *ritz.target, ritz.block], weights)[0]

    def _may_polish(self, ritz: Ritz) -> bool:
        with_a_step = (_POLISHES + 1) * (self.filter.degree + 1)
        return ritz.step % _SLOW_STEPS == 0 and self._has_passes_for(with_a_step)

    def _polished(self, ritz: Ritz) -> Panel:
        """The locked vectors, and the others after power steps.

        Lanczos works on at telling a tight cluster's vectors apart, which `tol` may not need.
        Meanwhile it leaves traces of distant values in them, and these make up the residuals.
        """
        (vectors,) = combine_columns(ritz.target, ritz.on_target[:, : self.k])
        for _ in range(_POLISHES):
            vectors = extend(self.locked, self.multiply(0, vectors), self.problem.seed).block
        return materialise("polish", side_by_side([*self.locked, vectors]))


def _last_by_density(form: Symmetric, ritz: Ritz, step: int) -> tuple[float | None, bool]:
    """A size that `k` values or more are likely to exceed, long before the basis can hold them.

    The first block is random, so its weight on a Ritz vector estimates how many values that one
    stands for. They lie on either side of it, as far as the next block of Ritz values. Also says
    whether a clear gap shows near value `k`.
    """
    n_rows, width = ritz.block.shape
    if form.k <= width or ritz.step != step or not ritz.is_whole:
        return None, False
    counts = np.cumsum(np.sum(ritz.on_target[:width] ** 2, axis=0)) * n_rows / width
    place = int(np.searchsorted(counts, 1.2 * form.k)) + width // 2
    sizes = np.abs(ritz.values) if form.is_mirrored else ritz.values
    if place >= len(sizes):
        return None, False
    before = int(np.searchsorted(counts, 0.7 * form.k))
    gap = sizes[before] - ritz.misfit[before] - sizes[place]
    spread = sizes[place] - ritz.values.min()
    return float(sizes[place]), bool(gap > _CLEAR_GAP * spread)


def _outlook(
    plain: Symmetric, notes: dict[str, Any], width: int, values: Array, misfit: Array
) -> Outlook | None:
    """From Ritz values of the matrix itself; None if they say nothing yet of the last one."""
    k, last = plain.k, notes["last"]
    sizes = np.abs(values) if plain.is_mirrored else values
    if len(sizes) > k + width and (last is None or sizes[k - 1] >= last):
        last, beyond = float(sizes[k - 1]), float(sizes[k + width - 1])
    elif last is not None:
        below = sizes[min(int(np.count_nonzero(sizes >= last)) + width, len(sizes)) - 1]
        beyond = last - float(last - below) * min(width / k, 1)
    else:
        return None
    lowest = None if plain.is_mirrored else max(notes["lowest"], plain.least_value)
    allowed = plain.allowed_misfit(last, float(max(np.abs(values).max(), -(lowest or 0))))
    bulk = None if lowest is None else max(notes.get("bulk", lowest), lowest)
    return Outlook(
        sizes[:k], misfit[:k], last, beyond, lowest, bulk, allowed, plain.problem.eps, k, width
    )


def _costs(plain: Symmetric, blocks: BasisSize) -> Costs:
    A, width = plain.A, blocks.width
    entries = stored_entries(A.source) or _ASSUMED_ENTRIES_A_ROW * A.shape[0]
    costs = Costs.of(A.shape, entries, width * A.dtype.itemsize, blocks.kept * width * 3 // 2)
    return costs._replace(product=costs.product * plain.passes_a_product)


def _next_stage(
    plain: Symmetric, current: Symmetric, blocks: BasisSize, outlook: Outlook, ritz: Ritz
) -> _Filtered | None:
    """Lanczos with a better filter than the `current` one, if there is any."""
    problem, width, costs = plain.problem, blocks.width, _costs(plain, blocks)
    left = (problem.max_passes - problem.n_passes) // plain.passes_a_product
    in_use = current.filter if isinstance(current, _Filtered) else None
    earlier = current.notes.get("locked values", [])
    choice = outlook.better_filter(in_use, len(earlier), costs, left, problem.counts_every_pass)
    if choice is None:
        return None
    chosen, n_locked = choice
    to_lock, others = np.hsplit(ritz.on_target, [n_locked - len(earlier)])
    # Every vector that is wanted has a part in the new first block.
    used = others[:, : max(int(np.count_nonzero(outlook.values[n_locked:] >= outlook.last)), width)]
    folded = used @ np.eye(width)[np.arange(used.shape[1]) % width]
    start, *locked = combine_columns(ritz.target, folded, *([to_lock] if to_lock.size else []))
    following = _Filtered(plain, blocks, start)
    following.locked = [*current.locked, *locked]
    signs = np.sign(ritz.values[: to_lock.shape[1]]) if plain.is_mirrored else 1
    following.notes = {
        "filter": chosen,
        "locked values": [*earlier, *(signs * outlook.values[len(earlier) : n_locked]).tolist()],
        "locked misfit": outlook.residuals[:n_locked].tolist(),
        "lowest": current.notes["lowest"],
        "norm": current.notes["norm"],
        "last": outlook.last,
        "share": _USUAL_SHARE / chosen.degree,
    }
    return following


def _measured(form: Symmetric, vectors: Panel, further: Array, norm: float) -> Solution:
    """The pairs within the orthonormal `vectors`, with residuals from a product of their own."""
    image = form.multiply(0, vectors)
    values, rotation, _ = form.decompose(cross([vectors], image))
    weights = np.vstack([-rotation * values, rotation])

    def on_block(rows: Array, images: Array, out: Array) -> Array:
        misfit = pool.empty(out.shape, out.dtype)
        set_product(out, [rows], rotation)
        set_product(misfit, [rows, images], weights)
        return np.asarray(np.einsum("ij,ij->j", misfit, misfit, dtype=np.float64))

    output = Output(vectors.shape[1], vectors.dtype)
    swept = sweep(
        "rotate", on_block, [vectors, image], [output], work_bytes=output.row_bytes, spread=True
    )
    values = np.append(values, further[:1])
    residuals, converged = form.judge(np.append(values, norm), np.sqrt(swept.total))
    return form.problem.solution(values, swept.panels[0], None, residuals, converged)

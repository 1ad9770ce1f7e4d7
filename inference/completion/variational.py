"""The default fit: offsets, a randomized SVD of what they leave, then variational sweeps."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Journal, Panel, RsRSVD, Solver, TieWarning

from ..lowrank.moments import pack
from ..lowrank.observed import Observed
from ..lowrank.sides import Counts, Side
from .model import Model
from .posterior import LEAST_NOISE, Posterior, starting, update
from .survey import Survey

# With two columns for the offsets, these fill whole vectors of 16.
RANKS = FIRST_RANK, _, LAST_RANK = 14, 30, 62
# The first offsets are drawn towards zero as if by this many entries.
_OFFSET_SHRINKAGE = 5
# A variance below this is rounding error.
_EXACT = 100 * LEAST_NOISE
# In units of the least variance that a factor has when the data supports it.
_FADED = 0.06
# A factor that explains less than this share of the noise variance moves the error by 0.5%.
_WORTH_MORE = 0.01


@dataclass(frozen=True)
class State:
    """`calm` counts the latest sweeps that hardly changed the noise variance."""

    rows: Posterior
    columns: Posterior
    sweeps: int = 0
    converged: bool = False
    calm: int = 0

    @property
    def rank(self) -> int:
        return self.columns.rank

    @property
    def noise(self) -> float:
        return self.columns.noise

    def swept(self, data: Observed) -> "State":
        """After one more sweep, which is two passes."""
        rows = update(data, self.rows, self.columns)
        columns = update(data.T, self.columns, rows)
        return replace(self, rows=rows, columns=columns, sweeps=self.sweeps + 1)

    def axes(self) -> tuple[Array, Array, Array]:
        """The variance that each principal factor explains, and each side's way to them."""
        of_rows, of_columns = (_root(side.spread[:-1, :-1]) for side in (self.rows, self.columns))
        left, strengths, right = np.linalg.svd(of_rows @ of_columns)
        return strengths**2, of_columns @ right.T, of_rows @ left

    def pruned(self, least: float) -> "State":
        """Without the factors that explain less variance than `least`."""
        variances, on_rows, on_columns = self.axes()
        kept = variances >= least
        if kept.all():
            return self
        balance = variances[kept] ** -0.25
        rows = self.rows.rotated(on_rows[:, kept] * balance)
        return replace(self, rows=rows, columns=self.columns.rotated(on_columns[:, kept] * balance))


@dataclass(frozen=True)
class Variational:
    """The settings of one fit. A `rank` of None is chosen from the data."""

    facts: Survey
    rank: int | None
    max_rank: int
    tol: float
    max_iter: int
    solver: Solver | None
    journal: Journal

    def fit(self, data: Observed) -> State:
        sides = _no_factors(self.facts.rows), _no_factors(self.facts.columns)
        offsets, room = self.swept(data, State(*sides)), self.rank or min(FIRST_RANK, self._most)
        while True:
            state = self.settled(data, partial(self._with_factors, data, offsets, room))
            if self.rank is not None or room >= self._most or not _fills(state, room):
                return state
            room = min(2 * room + 2, self._most)

    def caution(self, state: State) -> str | None:
        """What to say if `max_rank` held the fit back."""
        capped = self.rank is None and self.max_rank < self.facts.filling.highest_rank
        if capped and _fills(state, self.max_rank):
            return (
                f"All {state.rank} factors are strong, so the matrix may have more. "
                "Raise `max_rank` to try."
            )
        return None

    @property
    def _most(self) -> int:
        return min(self.max_rank, self.facts.filling.highest_rank)

    def settled(self, data: Observed, start: Callable[[], State]) -> State:
        """Sweep until the noise variance has twice in a row changed by less than `tol`."""

        def is_done(state: State) -> bool:
            return state.sweeps >= self.max_iter or state.calm >= 2

        state = self.journal.repeat("settle", start, partial(self._advanced, data), is_done)
        return replace(state, converged=state.calm >= 2, calm=0)

    def swept(self, data: Observed, state: State) -> State:
        return self.journal.step("sweep", partial(state.swept, data))

    def _advanced(self, data: Observed, state: State) -> State:
        noise, variances = state.noise, state.axes()[0]
        state = state.swept(data)
        # While the misfit of strong factors passes for noise, weak ones fade, and they come
        # back once it is gone.
        reviving = state.sweeps > 1 and _is_reviving(variances, state)
        steady = abs(state.noise - noise) - LEAST_NOISE < self.tol * noise
        calm = state.calm + 1 if steady and not reviving else 0
        falling = state.sweeps < 2 or reviving or (state.noise < 0.8 * noise and not calm)
        if self.rank is None and not falling:
            state = state.pruned(max(self._faded * state.noise, _EXACT))
        return replace(state, calm=calm)

    @property
    def _faded(self) -> float:
        facts = self.facts
        return _FADED * math.sqrt(facts.rows.nonempty * facts.columns.nonempty) / facts.n_observed

    def _with_factors(self, data: Observed, offsets: State, rank: int) -> State:
        """A start from the singular vectors of the residuals, scaled against uneven sampling."""
        sides = offsets.rows, offsets.columns
        weights = [_sampling_weights(side.counts, self.facts.n_observed) for side in sides]
        rows = {"a": engine.lazy(np.ravel, sides[0].means), "s": weights[0]}
        columns = {"b": engine.lazy(np.ravel, sides[1].means), "t": weights[1]}
        residuals = data.edit(_weighted_residuals, rows, columns, np.float32)
        solver = self.solver or RsRSVD(power=1, n_sketches=1, width=rank + 2 + -(rank + 2) % 16)
        with warnings.catch_warnings(action="ignore", category=TieWarning):
            found = engine.svd(residuals, rank, tol=0.01, solver=solver, rng=self.journal.seed)
        directions = engine.scale_rows(found.right, weights[1])
        variance = math.sqrt(offsets.noise / (2 * rank))
        sizes = math.sqrt(variance * self.facts.columns.nonempty) / engine.column_norms(directions)

        def start(side: Posterior, means: Panel) -> Posterior:
            variances = np.append(np.full(rank, variance), side.prior.covariance[-1, -1])
            return starting(side.counts, means, variances, offsets.noise / 2)

        means = engine.map_rows(
            "start", lambda y, b: np.hstack([y * sizes, b]), directions, sides[1].means
        )
        return State(start(sides[0], sides[0].means), start(sides[1], means))


def as_model(state: State, data: Observed, facts: Survey) -> Model:
    """The state in the form that predicts."""
    left, right = (
        as_side(state.rows, data.row_labels, 0),
        as_side(state.columns, data.col_labels, 1),
    )
    if facts.symmetric:
        # The mean of the estimates for (i, j) and (j, i).
        left, right = _joined(left, right, 0.5), _joined(right, left, 1.0)
    # Each side's figure divides by the other's shrunken ratios, which can only lower it.
    scaling = data.shift, data.unit, max(state.rows.noise, state.columns.noise)
    return Model("variational", state.rank, left, right, *scaling, facts.symmetric, facts.bounds)


def factors_of(axis: int, means: Array) -> Array:
    """``(x, a, 1)`` for rows and ``(y, 1, b)`` for columns, whose product is the estimate."""
    return np.insert(means, means.shape[1] - axis, 1, axis=1)


def as_side(posterior: Posterior, ids: Panel, axis: int) -> Side:
    prior = posterior.prior
    panels = {
        "factors": engine.map_rows("factors", partial(factors_of, axis), posterior.means),
        "means": engine.materialise("factors", posterior.means),
        "covariances": engine.materialise("factors", posterior.covariances),
        "noise": posterior.ratios,
        "counts": posterior.counts.panel,
    }
    unseen = {
        "factors": factors_of(axis, prior.trend[:1]),
        "means": prior.trend[:1],
        "covariances": pack(prior.covariance)[None],
        "noise": np.ones(1),
        "counts": np.zeros(1),
    }
    return Side(ids, panels, unseen)


def _joined(side: Side, other: Side, weight: float) -> Side:
    def join(first: Array, second: Array) -> Array:
        return np.asarray(weight * np.hstack([first, second]))

    factors = engine.map_rows("factors", join, side.panels["factors"], other.panels["factors"])
    unseen = join(side.unseen["factors"], other.unseen["factors"])
    return Side(side.ids, {**side.panels, "factors": factors}, {**side.unseen, "factors": unseen})


def _no_factors(counts: Counts) -> Posterior:
    zeros = engine.lazy(lambda rows: np.zeros((len(rows), 1)), counts.panel)
    return starting(counts, zeros, np.array([1 / _OFFSET_SHRINKAGE]), 1.0)


def _weighted_residuals(values: Array, a: Array, b: Array, s: Array, t: Array) -> Array:
    return np.asarray((values - a - b) * s * t)


def _sampling_weights(counts: Counts, n_observed: int) -> Panel:
    typical = n_observed / counts.nonempty
    return engine.lazy(lambda entries: (entries + typical) ** -0.5, counts.panel)


def _is_reviving(variances_before: Array, state: State) -> bool:
    """Whether some factor's variance has doubled, by more than rounding could explain."""
    least = np.maximum(2 * variances_before, 1e-24)
    return state.noise > _EXACT and bool(np.any(state.axes()[0] > least))


def _root(covariance: Array) -> Array:
    values, vectors = np.linalg.eigh(covariance)
    return np.asarray((vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T)


def _fills(state: State, room: int) -> bool:
    """Whether there are that many factors, and even the weakest is worth having."""
    return state.rank == room and bool(state.axes()[0][-1] > _WORTH_MORE * state.noise)

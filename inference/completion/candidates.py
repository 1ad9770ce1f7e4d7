"""The models that the default method may try on a matrix, and its choice among them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Entries, Operator, Panel

from ..lowrank.observed import Observed, Split
from .covariance import columns_apart, fit_covariance, is_affordable
from .model import Model
from .posterior import Prior
from .units import least_deviation, reciprocal_deviations, standardised, units_of
from .variational import LAST_RANK, State, Variational, as_model

# By how many standard errors a model must do better on held-out entries to displace another.
_DISPLACING = 2.0
# So few columns cannot show that they have fewer factors.
_FEW_COLUMNS = 5


class Completion(NamedTuple):
    """`prior` is the rows'. `caution` is a warning that holds if this one is chosen."""

    model: Model
    prior: Prior
    sweeps: int
    converged: bool
    caution: str | None = None


class Entrant(NamedTuple):
    """A fit to the training entries, and the way from there to a fit to them all."""

    trial: Completion
    finish: Callable[[], Completion]


@dataclass(frozen=True)
class Contest:
    """`training` is None if nothing is held out."""

    A: Operator
    method: Variational
    training: Split | None
    held_out: Entries | None

    def winner(self, standardize: bool | Literal["auto"]) -> Entrant:
        facts, method = self.method.facts, self.method
        best = self._either_scale() if standardize == "auto" else self._factors(standardize)
        size = self.A.shape[1]
        free = method.rank is None and method.max_rank >= min(size, LAST_RANK)
        narrow = facts.is_table and is_affordable(facts) and not facts.symmetric
        if standardize is False or not (free and narrow):
            return best
        full, (apart, unlinked) = self._covariance(), columns_apart(Observed(self.A))
        usual = best.trial.model.standardised or size <= _FEW_COLUMNS
        if len(apart) and (usual or unlinked):
            engine.warn(
                "Some columns, such as {!r} and {!r}, are never observed together. Only other "
                "columns can say how they are related.".format(*apart[0].tolist())
            )
        if unlinked:  # factors would link them at random, and no held-out entry would show it
            return full
        needed = -_DISPLACING if usual else _DISPLACING
        return full if self._lead(full, best, _squared_gain) > needed else best

    def _either_scale(self) -> Entrant:
        verdict = self.method.facts.scales
        best = self._factors(own_units=verdict != "shared")
        if verdict == "doubtful" or (verdict == "mixed" and self._noise_may_be_shared(best)):
            shared = self._factors(own_units=False)
            needed = 0 if self.method.facts.is_table else _DISPLACING
            if self._lead(best, shared, _relative_gain) < needed:
                best = shared
        return best

    def _noise_may_be_shared(self, fit: Entrant) -> bool:
        """Whether no column varies much less than the errors of all, as if they had one scale.

        The columns of a matrix with few factors and little noise differ greatly in size.
        """
        if self.held_out is None:
            return False
        model, (rows, columns, truth) = fit.trial.model, self.held_out
        squares = np.nan_to_num(model.estimates(rows, columns) - truth) ** 2
        return bool(np.sqrt(squares.mean()) < 2 * least_deviation(model.columns.panels["units"]))

    def _factors(self, own_units: bool) -> Entrant:
        data, units = self._prepared(self.training, own_units)
        state = self.method.fit(data)
        trial = self._completion(state, data, units)._replace(caution=self.method.caution(state))

        def finish() -> Completion:
            everything, units = self._prepared(None, own_units)
            final = self.method.swept(everything, state)
            if own_units:  # the held-out entries have moved them a little
                final = self.method.settled(everything, partial(replace, final, sweeps=0))
                final = replace(final, sweeps=state.sweeps + final.sweeps + 1)
            return self._completion(final, everything, units)

        return Entrant(trial, finish if self.training else lambda: trial)

    def _covariance(self) -> Entrant:
        def fitted(split: Split | None = None) -> Completion:
            data, units = self._prepared(split, own_units=True)
            fit = partial(fit_covariance, data, self.method.facts)
            return self._completion(self.method.journal.step("covariance", fit), data, units)

        trial = fitted(self.training)
        return Entrant(trial, fitted if self.training else lambda: trial)

    def _prepared(self, split: Split | None, own_units: bool) -> tuple[Observed, Panel | None]:
        facts = self.method.facts
        if not own_units:
            return Observed(self.A, facts.mean, facts.deviation, split, facts.symmetric), None
        units = units_of(self.A, split, facts.extremes)
        return Observed(standardised(self.A, units), split=split, symmetric=False), units

    def _completion(self, state: State, data: Observed, units: Panel | None) -> Completion:
        model = as_model(state, data, self.method.facts)
        model = model if units is None else model.in_units(units)
        return Completion(model, state.rows.prior, state.sweeps, state.converged)

    def _lead(
        self, first: Entrant, second: Entrant, gain: Callable[[Array, Array], Array]
    ) -> float:
        """The mean `gain` of `first` over `second`, in standard errors. `first` has units."""
        if self.held_out is None:
            return 0.0
        rows, columns, truth = self.held_out
        weights = reciprocal_deviations(first.trial.model.columns.take("units", columns))
        errors = (side.trial.model.estimates(rows, columns) - truth for side in (first, second))
        gains = gain(*(np.abs(error[weights > 0]) * weights[weights > 0] for error in errors))
        return float(gains.sum() / np.sqrt(np.sum(gains**2) + 1e-300))


def _squared_gain(own: Array, other: Array) -> Array:
    return np.asarray(other**2 - own**2)


def _relative_gain(own: Array, other: Array) -> Array:
    """Bounded, so that errors of millions of deviations do not hide their own significance."""
    return np.asarray((other - own) / (other + own + 1e-300))

"""The models that the default method may try on a matrix, and its choice among them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from streamsvd.engine import Array, Entries, Operator, Panel

from ..lowrank.observed import Observed, Split
from .model import Model
from .posterior import Prior
from .units import least_deviation, reciprocal_deviations, standardised, units_of
from .variational import State, Variational, as_model

# By how many standard errors a model must do better on held-out entries to displace another.
_DISPLACING = 2.0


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
        if standardize != "auto":
            return self._factors(own_units=standardize)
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
        facts = self.method.facts

        def prepared(split: Split | None) -> tuple[Observed, Panel | None]:
            if not own_units:
                return Observed(self.A, facts.mean, facts.deviation, split, facts.symmetric), None
            units = units_of(self.A, split, facts.extremes)
            return Observed(standardised(self.A, units), split=split, symmetric=False), units

        def completion(state: State, data: Observed, units: Panel | None) -> Completion:
            model = as_model(state, data, facts)
            model = model if units is None else model.in_units(units)
            return Completion(model, state.rows.prior, state.sweeps, state.converged, caution)

        def finish() -> Completion:
            everything, units = prepared(None)
            final = state.swept(everything)
            if own_units:  # the held-out entries have moved them a little
                final = self.method.settled(everything, replace(final, sweeps=0))
                final = replace(final, sweeps=state.sweeps + final.sweeps + 1)
            return completion(final, everything, units)

        data, units = prepared(self.training)
        state = self.method.fit(data)
        caution = self.method.caution(state)
        trial = completion(state, data, units)
        return Entrant(trial, finish if self.training else lambda: trial)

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


def _relative_gain(own: Array, other: Array) -> Array:
    """Bounded, so that errors of millions of deviations do not hide their own significance."""
    return np.asarray((other - own) / (other + own + 1e-300))

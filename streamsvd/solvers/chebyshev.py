"""The Chebyshev filter, and the choice of one from what Lanczos steps have shown so far.

Costs come from the matrix's size and never from a clock, so one seed gives one result.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamsvd.kernels.spans import Array
from streamsvd.operators.recurrence import TermWeights

# The degrees are odd, so that a value below the interval can never pass for a leading one.
_DEGREES = (3, 5, 7, 9, 13, 17, 23, 31, 45, 63)
# A filter is placed so that it lifts the last value wanted to at least cosh of this.
_LIFT = 2.5
_WIDEST_RANGE = 1e7
# Starting again loses what the basis knew, so a new filter must promise clearly less work.
_WORTH_A_CHANGE = 0.75
# Early estimates of the products that remain are too low by up to this factor.
_OPTIMISM = 4


class Filter(NamedTuple):
    """Chebyshev's polynomial: within 1 from `low` to `high`, and growing fastest outside."""

    low: float
    high: float
    degree: int

    def at(self, value: float) -> float:
        """Its size at a value outside the interval, and 1 within it."""
        position = abs(2 * value - self.high - self.low) / (self.high - self.low)
        return math.cosh(min(self.degree * math.acosh(max(position, 1)), 100))

    def sources(self, filtered: Array) -> Array:
        """The values that it turns into `filtered`; for those within 1, the interval's end."""
        positions = np.cosh(np.arccosh(np.maximum(np.abs(filtered), 1)) / self.degree)
        half = (self.high - self.low) / 2
        return np.asarray(self.low + half + half * np.copysign(positions, filtered))

    def recurrence(self) -> list[TermWeights]:
        scale = 2 / (self.high - self.low)
        shift = -scale * (self.high + self.low) / 2
        return [
            TermWeights(scale, shift, 0),
            *[TermWeights(2 * scale, 2 * shift, -1)] * (self.degree - 1),
        ]


class Costs(NamedTuple):
    """Nanoseconds for one product within a filter, and for the rest of a Lanczos step."""

    product: float
    step: float

    @classmethod
    def of(cls, shape: tuple[int, int], n_entries: int, row_bytes: int, basis: int) -> "Costs":
        """For blocks of `row_bytes` and a `basis` of so many columns. Only the ratio matters."""
        lines = max(row_bytes / 64, 0.75)
        latency = 0.7 if max(shape) * row_bytes < 1 << 22 else 1.4
        product = 30_000 + lines * latency * (n_entries + 2.5 * sum(shape))
        return cls(product, 1_000_000 + lines * shape[1] * (15 + basis))

    def of_step(self, degree: int) -> float:
        return self.step + degree * self.product


@dataclass(frozen=True)
class Outlook:
    """What is known of the spectrum. Where both its ends are wanted, values are magnitudes.

    Attributes
    ----------
    values, residuals
        Of the wanted pairs that have been seen, the largest first.
    last, beyond
        Estimates from below of the last value wanted, and of the one a block further on.
    lowest
        The other end of the spectrum, or None if it mirrors the filter's upper end.
    bulk
        That end without a block of outliers. Plain steps soon remove those; a filter never does.
    allowed
        The residual that the last value may have.
    """

    values: Array
    residuals: Array
    last: float
    beyond: float
    lowest: float | None
    bulk: float | None
    allowed: float
    eps: float
    k: int
    width: int

    def better_filter(
        self, current: Filter | None, n_locked: int, costs: Costs, products_left: float, firm: bool
    ) -> tuple[Filter, int] | None:
        """A filter that is worth starting again for, and how many pairs to lock before it.

        If the limit on products is `firm`, plain steps go on wherever they are likelier to meet it.
        """
        if self.allowed <= 0:
            return None
        settled = self.residuals[:-1] <= self.allowed / 2
        lockable = max(int(np.argmin(np.append(settled, False))), n_locked)
        best, least = None, self._cost_to_beat(current, n_locked, costs)
        # Estimates waver, so two filters could take turns for ever if the degree might fall.
        least_degree = current.degree if current and self.still_fits(current, n_locked) else 0
        affordable = math.inf
        if firm and current is None:
            affordable = max(products_left / _OPTIMISM, self._steps(None))
        for degree in _DEGREES:
            if degree < least_degree or (candidate := self._placed(degree)) is None:
                continue
            locked = next((n for n in (n_locked, lockable) if self._fits(candidate, n)), None)
            if locked is None or degree * (self._filling(locked) + 4) >= products_left:
                continue
            steps = self._steps(candidate) + self._filling(locked)
            cost = steps * costs.of_step(degree) + costs.step
            if cost < least and steps * degree <= affordable:
                best, least = (candidate, locked), cost
        return best

    def still_fits(self, current: Filter, n_locked: int) -> bool:
        """Whether the spectrum has stayed about within what the filter was made for."""
        below = 1 if self.lowest is None else current.at(self.lowest)
        in_range = current.at(self.values[n_locked]) * self.eps < 2 * self._room(current)
        return in_range and below < 10 * current.at(self.last)

    def _cost_to_beat(self, current: Filter | None, n_locked: int, costs: Costs) -> float:
        if current is not None and not self.still_fits(current, n_locked):
            return math.inf
        steps = _WORTH_A_CHANGE * self._steps(current)
        if len(self.values) < self.k or self.last > self.values[-1]:
            steps += self._filling(n_locked)
        return steps * costs.of_step(1 if current is None else current.degree)

    def _placed(self, degree: int) -> Filter | None:
        position = math.cosh(_LIFT / degree)
        if self.lowest is None:
            low, high = -self.last / position, self.last / position
        else:
            low, high = self.lowest, self.lowest + 2 * (self.last - self.lowest) / (position + 1)
        return Filter(low, high, degree) if high - low > self.allowed else None

    def _room(self, through: Filter) -> float:
        """The error in filtered values that leaves the last pair accurate enough.

        An error is spread over a whole basis, so at most half of it reaches one vector.
        """
        return 2 * self.allowed / (self.last - through.low) * (through.at(self.last) - 1)

    def _fits(self, candidate: Filter, n_locked: int) -> bool:
        """Whether the largest filtered values, and their rounding, are small enough."""
        first, room = self.values[n_locked], self._room(candidate)
        top = first + min(self.residuals[n_locked] / 2, first - self.beyond)
        if candidate.at(max(top, self.last)) > min(room / self.eps, _WIDEST_RANGE):
            return False
        # A locked value is lifted too, and gets through by the square of its vector's error.
        for value, residual in zip(self.values[:n_locked], self.residuals, strict=False):
            error = self.eps + residual / max(value - self.beyond, residual, self.allowed)
            if candidate.at(value) > min(room / error**2, _WIDEST_RANGE):
                return False
        return True

    def _filling(self, n_locked: int) -> float:
        """The steps before a basis holds all that is wanted, with as much to spare."""
        return 2 * max((self.k - n_locked) / self.width, 1)

    def _steps(self, through: Filter | None) -> float:
        """An estimate of the Lanczos steps that remain."""
        # Values further down are further from their limits, so the gap will shrink.
        beyond = self.last - max((self.last - self.beyond) / 2, self.allowed)
        if through is None:
            lowest = -abs(beyond) if self.bulk is None else self.bulk
            gap = (self.last - beyond) / max(beyond - lowest, self.allowed)
        else:
            below = 1 if self.lowest is None else through.at(self.lowest)
            gap = (through.at(self.last) - through.at(beyond)) / (through.at(beyond) + below)
        rate = math.acosh(1 + 2 * max(gap, 1e-9))
        rate = math.log(math.cosh(min(4 * rate, 100))) / 4  # restarts cost a slow solve most
        worst = self.residuals.max() if len(self.values) == self.k else abs(self.last)
        return math.log(max(worst / self.allowed, 1)) / rate

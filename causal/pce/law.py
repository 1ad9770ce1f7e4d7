"""The law of the intermediate in one arm, and its maximum likelihood fit.

With g and H increasing, H((g(M) - mean) / sd) is standard normal. The mean and the logarithm of
the sd are linear in their columns. g transforms the intermediate, and H the noise.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from streamsvd.engine import Array

from ..data.features import pseudo_inverse, spans

_KNOT_SHARES = np.array([0.005, 0.04, 0.13, 0.3, 0.5, 0.7, 0.87, 0.96, 0.995])
_MOST_STEPS = 40
# At a bound or a tie, the likelihood would raise a log slope without end.
_STEEPEST = 6
_GOLDEN = (5**0.5 - 1) / 2
_LOG_SD_LIMITS = (-9, 5)


@dataclass(frozen=True)
class Warp:
    """An increasing function, whose log slope is linear between `knots` and constant beyond.

    At the middle knot it is 0 with slope 1; `parameters` are the log slopes at the others. With
    no knots it is the identity.
    """

    knots: Array
    parameters: Array

    @classmethod
    def identity(cls) -> "Warp":
        return cls(np.empty(0), np.empty(0))

    def on(self, knots: Array) -> "Warp":
        """With the same slopes on more knots."""
        logs = np.interp(knots, self.knots, self._logs) if len(self.knots) else 0 * knots
        return Warp(knots, np.delete(logs, len(knots) // 2))

    def __call__(self, x: Array) -> tuple[Array, Array | float]:
        """The values, and the log slopes."""
        if not len(self.knots):
            return x, 0.0
        start, value, log, growth = self._cells.take(_cell_of(x, self.knots), axis=1)
        rise = growth * (x - start)
        return value + np.exp(log) * np.expm1(rise) / growth, log + rise

    def derivatives(self, x: Array) -> "WarpDerivatives":
        if not len(self.knots):
            return WarpDerivatives(0.0, np.empty((0, len(x))), np.empty((0, len(x))))
        middle, cell = len(self.knots) // 2, _cell_of(x, self.knots)
        whole = self._within(np.arange(1, len(self.knots)), self.knots[1:])[0]
        at_knots = np.column_stack([np.zeros((len(whole), 2)), whole.cumsum(axis=1)])
        values, logs = self._within(cell, x)
        values += (at_knots - at_knots[:, [middle + 1]]).take(cell, axis=1)
        free = np.delete(np.arange(len(self.knots)), middle)
        moves = np.abs(self.parameters[:, None]) < _STEEPEST
        return WarpDerivatives(self._cells[3, cell], values[free] * moves, logs[free] * moves)

    def inverse(self, y: Array) -> Array:
        if not len(self.knots):
            return y
        starts, values, logs, growths = self._cells
        cell = _cell_of(y, values[1:])
        growth = growths[cell]
        rise = np.log1p(growth * (y - values[cell]) * np.exp(-logs)[cell])
        return np.asarray(starts[cell] + rise / growth)

    def _within(self, cell: Array, x: Array) -> tuple[Array, Array]:
        """By each knot's log slope: the derivatives of the rise from the start of the `cell` to
        `x`, and of the log slope at `x`. Both have shape (knots, points).
        """
        start, _, log, growth = self._cells.take(cell, axis=1)
        share = (x - start) / np.r_[np.inf, np.diff(self.knots), np.inf][cell]
        rise, tangent = growth * (x - start), np.exp(log) * (x - start)
        # The means of exp(rise s) and of s exp(rise s) over [0, 1], which cancel near a rise of 0.
        rise[np.abs(rise) < 1e-8] = 1e-8
        mean = np.expm1(rise) / rise
        later = tangent * share * (mean + (1 - mean) / rise)
        (values, logs), points = np.zeros((2, len(self.knots), len(x))), np.arange(len(x))
        left, right = np.maximum(cell - 1, 0), np.minimum(cell, len(self.knots) - 1)
        values[right, points], logs[right, points] = later, share
        values[left, points], logs[left, points] = tangent * mean - later, 1 - share
        return values, logs

    @property
    def _logs(self) -> Array:
        logs, middle = self.parameters.clip(-_STEEPEST, _STEEPEST), len(self.knots) // 2
        return np.concatenate([logs[:middle], [0], logs[middle:]])

    @cached_property
    def _cells(self) -> Array:
        """For each cell, outer ones too: its start, the value and log slope there, its growth."""
        logs, widths = self._logs, np.diff(self.knots)
        growth = np.concatenate([[0], np.diff(logs) / widths, [0]])
        growth[np.abs(growth) < 1e-30] = 1e-30
        rises = np.exp(logs[:-1]) * np.expm1(growth[1:-1] * widths) / growth[1:-1]
        values = np.append(0, np.cumsum(rises))
        starts = np.array([self.knots, values - values[len(values) // 2], logs])
        return np.vstack([np.column_stack([starts[:, 0], starts]), growth])


class WarpDerivatives(NamedTuple):
    """Of the log slope by x, and of the values and the log slopes by each parameter."""

    growth: Array | float
    values: Array
    logs: Array


def _cell_of(x: Array, edges: Array) -> Array:
    """How many `edges` lie below each point. For so few, counting is faster than searching."""
    return np.asarray(np.less.outer(edges, x).sum(axis=0, dtype=np.uint8), np.intp)


class Intermediates(NamedTuple):
    """Intermediates, with the columns of their mean and of their log sd: shapes (count, rows)."""

    row_numbers: Array
    values: Array
    mean_columns: Array
    spread_columns: Array
    weights: Array | None = None

    def where(self, wanted: Array | slice) -> "Intermediates":
        numbers, values, means, spreads = (part[..., wanted] for part in self[:4])
        weights = None if self.weights is None else self.weights[wanted]
        return Intermediates(numbers, values, means, spreads, weights)

    def tiles(self, width: int) -> Iterator["Intermediates"]:
        """Runs of rows, for work that makes `width` numbers of each."""
        return map(self.where, spans(len(self.values), width))

    def weighted(self, values: Array) -> Array:
        return values if self.weights is None else values * self.weights


@dataclass(frozen=True)
class Law:
    """g is `transform`, after the logarithm of the distance from `origin` if there is one."""

    beta: Array
    delta: Array
    transform: Warp
    noise: Warp
    origin: float | None = None

    @classmethod
    def normal(cls, seen: Intermediates, origin: float | None = None) -> "Law":
        """Least squares, with a constant spread. The first of each set of columns is 1."""
        delta, columns = np.zeros(len(seen.spread_columns)), seen.mean_columns
        law = cls(np.empty(0), delta, Warp.identity(), Warp.identity(), origin)
        values = law.transformed(seen.values)[0]
        beta = pseudo_inverse(columns @ columns.T) @ (columns @ values)
        delta[0] = np.log(max(np.std(values - beta @ columns), 1e-6))
        return replace(law, beta=beta)

    @property
    def n_shapes(self) -> int:
        return len(self.transform.parameters) + len(self.noise.parameters)

    @property
    def size(self) -> int:
        return len(self.beta) + len(self.delta) + self.n_shapes

    @property
    def is_transformed(self) -> bool:
        return self.origin is not None or len(self.transform.knots) > 0

    def moved(self, step: Array) -> "Law":
        """The parameters are beta, delta, and those of the transform and of the noise."""
        beta, delta, shapes = np.split(step, np.cumsum([len(self.beta), len(self.delta)]))
        return replace(self.reshaped(shapes), beta=self.beta + beta, delta=self.delta + delta)

    def reshaped(self, step: Array) -> "Law":
        transform, noise = (
            Warp(warp.knots, warp.parameters + part) if part.any() else warp
            for warp, part in zip(
                (self.transform, self.noise),
                np.split(step, [len(self.transform.parameters)]),
                strict=True,
            )
        )
        return replace(self, transform=transform, noise=noise)

    def placed(self, seen: Intermediates) -> tuple[Array, Array]:
        """Each row's mean and log sd."""
        log_sd = np.clip(self.delta @ seen.spread_columns, *_LOG_SD_LIMITS)
        return self.beta @ seen.mean_columns, log_sd

    def transformed(self, values: Array) -> tuple[Array, Array | float]:
        """g, and its log slope."""
        warped, log_slope = self.transform(logged := self._logged(values))
        return warped, log_slope if self.origin is None else log_slope - logged

    def normal_scores(self, values: Array, mean: Array, log_sd: Array) -> tuple[Array, Array]:
        """With the log density, less a constant."""
        warped, outer_slope = self.transformed(values)
        scores, inner_slope = self.noise((warped - mean) * np.exp(-log_sd))
        return scores, outer_slope + inner_slope - log_sd - scores**2 / 2

    def quantiles(self, scores: Array, mean: Array, log_sd: Array) -> Array:
        """The intermediate of each row at each normal score, shared or its own: (rows, scores)."""
        warped = mean[:, None] + np.exp(log_sd)[:, None] * self.noise.inverse(scores)
        found = self.transform.inverse(warped)
        return found if self.origin is None else self.origin + np.exp(np.minimum(found, 30))

    def log_densities(self, seen: Intermediates) -> Array:
        return self.normal_scores(seen.values, *self.placed(seen))[1]

    def likelihood(self, seen: Intermediates) -> float:
        with np.errstate(all="ignore"):  # a wild trial step is just unlikely
            total = seen.weighted(self.log_densities(seen)).sum()
        return float(total) if np.isfinite(total) else -np.inf

    def scores(self, seen: Intermediates) -> Array:
        """The derivatives of each row's log density: shape (parameters, rows)."""
        mean, log_sd = self.placed(seen)
        values, precision = self._logged(seen.values), np.exp(-log_sd)
        errors = (self.transform(values)[0] - mean) * precision
        normal, log_slope = self.noise(errors)
        outer, inner = self.transform.derivatives(values), self.noise.derivatives(errors)
        by_error = inner.growth - normal * np.exp(log_slope)
        return np.vstack(
            [
                seen.mean_columns * (-by_error * precision),
                seen.spread_columns * (-by_error * errors - 1),
                outer.logs + outer.values * (by_error * precision),
                inner.logs - inner.values * normal,
            ]
        )

    def information(self, seen: Intermediates) -> Array:
        """Fisher's, from two quantiles of each row that the rows spread evenly between them.

        The rows' own scores would not do: that of a row alone in its level is 0.
        """
        total = np.zeros((self.size, self.size))
        for tile in seen.tiles(self.size):
            shares = (tile.row_numbers[:, None] * _GOLDEN + [0.25, 0.75]) % 1
            drawn = self.quantiles(ndtri(np.clip(shares, 1e-4, 1 - 1e-4)), *self.placed(tile))
            for values in drawn.T:
                scores = self.scores(tile._replace(values=values))
                total += tile.weighted(scores) @ scores.T
        return total / 2

    def ascent(self, seen: Intermediates, information: Array | None = None) -> tuple[Array, float]:
        """A step of Fisher scoring, and twice the gain that it promises.

        It is damped until no log slope moves far: a law knows little of a tail that it lacks.
        """
        tiles = seen.tiles(self.size)
        total = np.sum([tile.weighted(self.scores(tile)).sum(axis=1) for tile in tiles], axis=0)
        information = self.information(seen) if information is None else information
        shapes = np.arange(len(total)) >= len(total) - self.n_shapes
        for damping in 4.0 ** np.arange(12):
            step = pseudo_inverse(information + np.diag(damping * shapes)) @ total
            if np.abs(step * shapes).max() <= 0.7:
                break
        return step, float(step @ total)

    def fitted(self, seen: Intermediates, tolerance: float = 0.3) -> "Law":
        law, reached = self, self.likelihood(seen)
        for count in range(_MOST_STEPS):
            if count % 3 == 0:  # it costs two steps, and changes slowly
                information = law.information(seen)
            step, promised = law.ascent(seen, information)
            if promised < tolerance:
                break
            # The top of the parabola that has the promised slope, and the full step's gain.
            gained = law.moved(step).likelihood(seen) - reached
            best = np.clip(promised / 2 / max(promised - gained, 1e-9), 0.1, 2)
            for share in (best, 1, best / 4, best / 30):
                if (found := (trial := law.moved(share * step)).likelihood(seen)) > reached:
                    break
            else:
                break
            law, reached = trial, found
        return law

    def richer(self, seen: Intermediates) -> "list[Law]":
        """This law with more knots in either warp, at quantiles of what that warp is given."""
        values = self._logged(seen.values)
        mean, log_sd = self.placed(seen)
        errors = (self.transform(values)[0] - mean) * np.exp(-log_sd)
        laws = []
        for stride in (4, 2, 1):
            knots = np.unique(np.quantile(values, _KNOT_SHARES[::stride]))
            if len(knots) > max(len(self.transform.knots), 2):
                warp = self.transform.on(knots)
                # The new warp is 0 at another place, which the mean's constant makes up for.
                shift = np.median(warp(values)[0] - self.transform(values)[0])
                beta = self.beta + shift * (np.arange(len(self.beta)) == 0)
                laws.append(replace(self, transform=warp, beta=beta))
            knots = np.unique(np.quantile(errors, _KNOT_SHARES[::stride]))
            if len(knots) > max(len(self.noise.knots), 2):
                laws.append(replace(self, noise=self.noise.on(knots - knots[len(knots) // 2])))
        return laws

    def _logged(self, values: Array) -> Array:
        """What the `transform` is given."""
        return values if self.origin is None else np.log(np.maximum(values - self.origin, 1e-300))

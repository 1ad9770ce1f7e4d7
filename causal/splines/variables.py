"""Where a column's values lie, and the knots that follow from that."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamsvd.engine import Array, InputError

from ..data.rows import Level
from ..data.survey import Group
from .bases import Axis, Knots, checked_knots

# A numeric column with at most this many values gets a free coefficient for each.
FEW_VALUES = 12
# A value with this share of the rows gets its own coefficient. That costs a confounder little.
_ATOM_SHARE, _CONFOUNDER_ATOM_SHARE = 0.1, 0.02
_MOST_ATOMS = 10
_LEAST_CODE_ROWS = 5
_GRID = np.linspace(0, 1, 961)


@dataclass(frozen=True)
class Variable:
    """A column within one stratum.

    `fixed` is its axis if there is nothing to tune. Otherwise `quantiles` has the quantiles on an
    even grid, with no tie counted as more than a small share, from `low` to `high`. Any of
    the `atoms` may lie beyond those, as a code such as -999 does, or a dose of none.
    """

    name: str
    fixed: Axis | None
    typical: tuple[Level, ...]
    low: float = 0.0
    high: float = 0.0
    quantiles: Any = None
    n_values: int = 0
    atoms: tuple[float, ...] = ()
    even: bool = False

    @classmethod
    def of(
        cls, name: str, group: Group, knots: Knots, *, spare: int = 0, in_effect: bool = False
    ) -> "Variable":
        """`knots` is the estimator's parameter. The range leaves out isolated extremes, but no
        more than `spare` of the sample's rows at each end.
        """
        if name in group.levels:
            commonest = sorted(group.levels[name].items(), key=lambda item: (-item[1], item[0]))
            axis = Axis(name, 0, tuple(sorted(group.levels[name])))
            return cls(name, axis, tuple(level for level, _ in commonest))
        sample, (low, high) = group.sample[name], group.ranges[name]
        return cls.of_numbers(name, sample, low, high, knots, spare=spare, in_effect=in_effect)

    @classmethod
    def of_numbers(
        cls,
        name: str,
        sample: Array,
        low: float,
        high: float,
        knots: Knots = "auto",
        *,
        spare: int = 0,
        in_effect: bool = False,
    ) -> "Variable":
        """As `of`, from a sample of a column that runs from `low` to `high`."""
        values, counts = np.unique(sample, return_counts=True)
        shares = np.cumsum(counts) / counts.sum()
        typical = tuple(dict.fromkeys(values[np.searchsorted(shares, [0.5, 0.1, 0.9])].tolist()))
        given = None if isinstance(knots, str) else knots.get(name)
        if len(values) <= FEW_VALUES and given is None:
            levels = tuple(sorted({low, high, *values.tolist()}))
            return cls(name, Axis(name, int(low < high), levels), typical, low, high)

        atoms: tuple[float, ...] = ()
        if given is None:
            share = _ATOM_SHARE if in_effect else _CONFOUNDER_ATOM_SHARE
            common = counts >= max(share, 3 / len(values)) * counts.sum()
            common[np.argsort(-counts, kind="stable")[_MOST_ATOMS:]] = False
            codes = _codes(values, counts)
            atoms = tuple(values[common | codes].tolist())
            values, counts = values[~codes], counts[~codes]
            least, most = _reach(values, counts, spare)
            inside = (values >= least) & (values <= most)
            values, counts = values[inside], counts[inside]
            low = float(values[0]) if codes[0] or low < least else low
            high = float(values[-1]) if codes[-1] or high > most else high
        weights = np.minimum(counts, max(counts[counts < counts.max()].sum() / 24, 1))
        ranks = np.cumsum(weights) - weights / 2
        quantiles = np.interp(ranks[0] + _GRID * (ranks[-1] - ranks[0]), ranks, values)
        quantiles[[0, -1]] = low, high
        fixed = None
        if given is not None:
            fixed = Axis(name, 2, checked_knots(given, repr(name)))
        elif not (np.diff(quantiles) > 0).all():
            raise InputError(f"Column {name!r} varies only by rounding errors. Round or drop it.")
        return cls(
            name, fixed, typical, low, high, quantiles, len(values), atoms, knots == "uniform"
        )

    @property
    def is_continuous(self) -> bool:
        return self.quantiles is not None

    @property
    def is_category(self) -> bool:
        return self.fixed is not None and self.fixed.degree == 0

    @property
    def varies(self) -> bool:
        return self.fixed is None or self.fixed.size > 1

    @property
    def most_intervals(self) -> int:
        return max(self.n_values - len(self.atoms) - 2, 1)

    @property
    def bulk(self) -> tuple[float, float]:
        """About the 1st and 99th percentiles."""
        return float(self.quantiles[10]), float(self.quantiles[-11])

    def effect_axis(self, intervals: Iterable[int]) -> Axis:
        """An axis that contains the splines on each of these numbers of intervals.

        Knots are equally spaced, except that thin tails and gaps count for less than their length.
        """
        if self.fixed is not None:
            return self.fixed
        edges = self.quantiles[::20]
        lengths = np.diff(edges)
        if not self.even:
            lengths = np.minimum(lengths, 3 * np.median(lengths))
        measure = np.append(0, np.cumsum(lengths))
        shares = sorted({step / count for count in intervals for step in range(count + 1)})
        knots = np.interp(np.array(shares) * measure[-1], measure, edges)
        return Axis(self.name, 2, tuple(knots.tolist()), self.atoms)

    def nuisance_axis(self, intervals: int) -> Axis:
        """Knots at quantiles that crowd towards the ends, where regressions bend most.

        With no intervals, a number enters as a line.
        """
        if not intervals and not self.is_category:
            return Axis(self.name, 1, (self.low, self.high), self.atoms)
        if self.even or self.fixed is not None:
            return self.effect_axis([intervals])
        steps = np.arange(intervals + 1) / intervals
        shares = steps / 4 + 3 / 8 * (1 - np.cos(np.pi * steps))
        knots = np.interp(shares, _GRID, self.quantiles)
        return Axis(self.name, 2, tuple(knots.tolist()), self.atoms)

    def ranks(self, values: Array) -> Array:
        """Roughly uniform on [0, 1]."""
        if self.is_continuous:
            return np.asarray(np.interp(values, self.quantiles[::20], _GRID[::20]))
        assert self.fixed is not None
        knots = np.array(self.fixed.knots, float)
        return np.asarray(np.interp(values, knots, np.linspace(0, 1, len(knots))))

    def keeps(self, values: Array) -> Array:
        """Whether each value is no isolated extreme. The margin is for rows beyond the sample."""
        margin = 0.1 * (self.bulk[1] - self.bulk[0])
        inside = (values >= self.low - margin) & (values <= self.high + margin)
        return np.asarray(inside | np.isin(values, self.atoms))

    def limits(self, n_rows: int) -> tuple[float, float]:
        """The range that counts as inside the data: a sample seldom reaches its own bounds."""
        margin = 1e-7 * max(abs(self.low), abs(self.high))  # a level may be rounded to float32
        if self.is_continuous:
            margin = (0.02 + 5 / n_rows) * (self.bulk[1] - self.bulk[0])
        return self.low - margin, self.high + margin

    def free(self) -> "Variable":
        """As a confounder: knots given for the effect do not bind the nuisances."""
        return replace(self, fixed=None) if self.is_continuous else self


def _codes(values: Array, counts: Array) -> Array:
    """Which of the sorted `values` are repeated, and lie at an end far from all the others."""
    first, last = 0, len(values) - 1
    while last - first >= FEW_VALUES - 2:
        rest = values[last - 1] - values[first + 1]
        if counts[first] >= _LEAST_CODE_ROWS and values[first + 1] - values[first] > rest / 2:
            first += 1
        elif counts[last] >= _LEAST_CODE_ROWS and values[last] - values[last - 1] > rest / 2:
            last -= 1
        else:
            break
    return np.asarray((values < values[first]) | (values > values[last]))


def _reach(values: Array, counts: Array, spare: int) -> tuple[float, float]:
    """The bounds of isolated extremes: twice the span of all but `spare` rows at each end."""
    ranks = [spare, counts.sum() - 1 - spare]
    low, high = values[np.searchsorted(np.cumsum(counts), ranks, "right") % len(values)]
    if not spare or np.count_nonzero((values >= low) & (values <= high)) < FEW_VALUES - 2:
        return -np.inf, np.inf
    return low - 2 * (high - low), high + 2 * (high - low)

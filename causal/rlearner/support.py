"""Where a stratum has data: ranges, and counts of rows by modifier and dose."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvd.engine import Array

from ..data.rows import Batch, Level
from ..splines.bases import Axis
from ..splines.variables import Variable

_LEAST_NEARBY = 3


@dataclass(frozen=True)
class Extent:
    """One column's bins, the limits of its data, and values to show it at."""

    bins: Axis
    limits: tuple[float, float]
    grid: tuple[Level, ...]
    typical: tuple[Level, ...]

    @classmethod
    def of(cls, variable: Variable, n_rows: int) -> "Extent":
        """Bins are equal, but the outer ones also take what lies in a long tail."""
        if variable.fixed is not None and not variable.is_continuous:
            bins, grid = variable.fixed, variable.fixed.knots
        else:
            low, high = variable.bulk
            reach = (high - low) / 2
            ends = max(variable.low, low - reach), min(variable.high, high + reach)
            edges = np.linspace(*ends, (12 if n_rows < 5000 else 24) + 1)
            bins = Axis(variable.name, 2, tuple(edges.tolist()), variable.atoms)
            grid = tuple(sorted({*np.linspace(low, high, 101).tolist(), *variable.atoms}))
        return cls(bins, variable.limits(n_rows), grid, variable.typical)

    @property
    def name(self) -> str:
        return self.bins.name

    @property
    def n_bins(self) -> int:
        return self.bins.size - 2 * (self.bins.degree == 2)

    def contains(self, rows: Batch) -> Array:
        if self.bins.degree == 0:
            return np.asarray(rows.codes(self.name, self.bins.knots) >= 0)
        values = rows[self.name]
        inside = (values >= self.limits[0]) & (values <= self.limits[1])
        return np.asarray(inside | np.isin(values, self.bins.atoms))

    def bin_of(self, rows: Batch) -> Array:
        """For rows that it `contains`. Atoms have the last bins."""
        if self.bins.degree == 0:
            return rows.codes(self.name, self.bins.knots)
        values, knots = rows[self.name], np.array(self.bins.knots)
        if self.bins.degree == 1:
            return np.asarray(np.searchsorted((knots[1:] + knots[:-1]) / 2, values))
        position = (values - knots[0]) * (1 / (knots[1] - knots[0]))
        found: Array = np.clip(position, 0, len(knots) - 2).astype(np.intp)
        for slot, atom in enumerate(self.bins.atoms, len(knots) - 1):
            found[values == atom] = slot
        return found

    def neighbours(self) -> Array:
        """Which bins count as near each other."""
        near = np.eye(self.n_bins)
        if self.bins.degree == 2:
            steps = np.arange(len(self.bins.knots) - 1)
            near[: len(steps), : len(steps)] = np.abs(steps[:, None] - steps) <= 1
        return near


@dataclass(frozen=True)
class Support:
    """`counts` has a row for each bin of each modifier in turn, then one for all the rows."""

    modifiers: tuple[Extent, ...]
    dose: Extent
    counts: Any = None

    @classmethod
    def of(cls, modifiers: Sequence[Variable], dose: Variable, n_rows: int) -> "Support":
        return cls(tuple(Extent.of(x, n_rows) for x in modifiers), Extent.of(dose, n_rows))

    def count(self, rows: Batch) -> Array:
        along, width = self.dose.bin_of(rows), self.dose.n_bins
        tables = [
            np.bincount(extent.bin_of(rows) * width + along, minlength=extent.n_bins * width)
            for extent in self.modifiers
        ]
        return np.concatenate([*tables, np.bincount(along, minlength=width)]).reshape(-1, width)

    def tables(self) -> list[Array]:
        return np.split(self.counts, np.cumsum([x.n_bins for x in self.modifiers], dtype=int))

    def covers(self, rows: Batch) -> Array:
        """Whether each row's modifiers lie within the data."""
        inside = np.ones(len(rows), bool)
        for extent in self.modifiers:
            inside &= extent.contains(rows)
        return inside

    def thin_doses(self, rows: Batch) -> Array:
        """Shape (rows, dose bins): whether hardly any similar row had a dose near that bin."""
        *by_modifier, overall = self._thin()
        thin = np.repeat(overall, len(rows), axis=0)
        for extent, table in zip(self.modifiers, by_modifier, strict=True):
            thin |= table[extent.bin_of(rows)]
        return thin

    def thin_shares(self, reference: Batch) -> tuple[float, float]:
        """The share of rows that cannot be compared at the reference, and at a random dose."""
        tables, thin = self.tables(), self._thin()
        total = tables[-1].sum()
        shares = np.array([t.sum(axis=1) @ mask for t, mask in zip(tables, thin, strict=True)])
        shares = shares / total
        at_reference = shares[:, self.dose.bin_of(reference)[0]].max()
        return float(at_reference), float((shares @ tables[-1][0]).max() / total)

    def _thin(self) -> list[Array]:
        across = [*(extent.neighbours() for extent in self.modifiers), np.ones((1, 1))]
        return [
            near @ table @ self.dose.neighbours() < _LEAST_NEARBY
            for near, table in zip(across, self.tables(), strict=True)
        ]

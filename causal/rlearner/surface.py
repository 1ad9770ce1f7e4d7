"""A fitted effect surface: all that predictions need, without the data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from streamsvd.engine import Array

from ..data.rows import Batch, Key, Level
from ..reporting import standard_errors
from ..splines.bases import EffectBasis
from ..splines.sparse_rows import SparseRows
from .support import Support

# The estimate, the standard error and the outside flag beyond the fitted data.
NO_ESTIMATE = (np.nan, np.nan, 1.0)


def as_column(values: Any) -> Any:
    """Doses as `Batch` holds them."""
    values = np.asarray(values)
    if values.dtype.kind in "OUT":
        return pa.array(values, pa.string(), from_pandas=True)
    return values.astype(float)


@dataclass(frozen=True)
class Surface:
    """One stratum's fit for intervals, with its covariance, and its fit for prediction.

    Critical values are Student's on `degrees_of_freedom`, which is None without clusters. Where
    clusters may span strata, `influences` has each group of clusters' part in the coefficients'
    error, shaped (groups, coefficients): see `Effects.covariance_between`.
    """

    reference: Level
    support: Support
    basis: EffectBasis
    coefficients: Array
    covariance: Array
    chosen_basis: EffectBasis
    chosen_coefficients: Array
    degrees_of_freedom: int | None = None
    influences: Array | None = None

    def doses(self, values: Sequence[Level] | Array) -> Batch:
        return Batch(np.arange(len(values)), {self.basis.dose.name: as_column(values)})

    def contrasts(self, doses: Batch, basis: EffectBasis) -> SparseRows:
        """psi(t) - psi(t0), without the first function."""
        return basis.dose(doses).less(basis.dose(self.doses([self.reference]))).without_first()

    def evaluate(self, rows: Batch, doses: Batch, chosen: bool = False) -> Array:
        """Estimate, standard error and the outside flag of each row at its own dose."""
        out = np.tile(NO_ESTIMATE, (len(rows), 1))
        inside = self.support.covers(rows) & self.support.dose.contains(doses)
        rows, doses = rows.where(inside), doses.where(inside)
        basis = self.chosen_basis if chosen else self.basis
        design = basis.modifiers(rows).kronecker(self.contrasts(doses, basis))
        coefficients = self.chosen_coefficients if chosen else self.coefficients
        out[inside, 0] = design.times(coefficients.reshape(-1, 1))[:, 0]
        if not chosen:
            out[inside, 1] = standard_errors(design.quadratic_forms(self.covariance))
        out[inside, 2] = self.thin(rows)[np.arange(len(rows)), self.support.dose.bin_of(doses)]
        # At the reference the effect is zero by definition, not by cancellation.
        out[np.flatnonzero(inside)[doses.codes(basis.dose.name, [self.reference]) == 0], :2] = 0
        return out

    def thin(self, rows: Batch) -> Array:
        """Shape (rows, dose bins): whether the dose or the reference lacks similar rows."""
        thin = self.support.thin_doses(rows)
        return np.asarray(thin | thin[:, self.support.dose.bin_of(self.doses([self.reference]))])

    def best_doses(self, rows: Batch, candidates: Sequence[Level], sign: float) -> Array:
        """Each row's position in `candidates`, among those that the data support, or -1."""
        best, doses = np.full(len(rows), -1), self.doses(candidates)
        allowed = np.flatnonzero(self.support.dose.contains(doses))
        inside = np.flatnonzero(self.support.covers(rows))
        if len(allowed) and len(inside):
            rows, doses, basis = rows.take(inside), doses.take(allowed), self.chosen_basis
            curves = self.chosen_coefficients @ self.contrasts(doses, basis).dense().T
            gains = basis.modifiers(rows).times(sign * curves)
            gains[self.support.thin_doses(rows)[:, self.support.dose.bin_of(doses)]] = -np.inf
            best[inside] = np.where(gains.max(axis=1) > -np.inf, allowed[gains.argmax(axis=1)], -1)
        return best


@dataclass(frozen=True)
class Effects:
    """The surfaces of all strata. `kinds` says whether each column is "number" or "text"."""

    outcome: str
    treatment: str
    modifiers: list[str]
    strata: list[str]
    kinds: dict[str, str]
    surfaces: dict[Key, Surface]

    @property
    def columns(self) -> list[str]:
        return self.strata + self.modifiers

    @property
    def degrees_of_freedom(self) -> float:
        """For critical values: the least of any stratum, and infinite without clusters."""
        return min(surface.degrees_of_freedom or np.inf for surface in self.surfaces.values())

    def covariance_between(self, first: Key, second: Key) -> Array:
        """Of two strata's coefficients. Different strata are independent but for their clusters."""
        one, other = self.surfaces[first], self.surfaces[second]
        if first == second:
            return one.covariance
        if one.influences is None or other.influences is None:
            return np.zeros((one.basis.size, other.basis.size))
        return np.asarray(one.influences.T @ other.influences)

    @property
    def dose_grid(self) -> list[Level]:
        """The treatment's levels, or about 100 doses over the bulk of the data."""
        doses = [surface.support.dose for surface in self.surfaces.values()]
        values: list[Any] = sorted({value for dose in doses for value in dose.grid})
        if len(doses) == 1 or all(dose.bins.degree < 2 for dose in doses):
            return values
        atoms = {atom for dose in doses for atom in dose.bins.atoms}
        return sorted({*np.linspace(values[0], values[-1], 101).tolist(), *atoms})

    def split(self, rows: Batch) -> Iterator[tuple[Key, Surface, Batch]]:
        """Short runs of rows, each within a stratum that was fitted."""
        for key, members in rows.grouped(self.strata):
            if (surface := self.surfaces.get(key)) is not None:
                for tile in members.tiles(max(50_000 // surface.basis.modifiers.entries, 200) | 1):
                    yield key, surface, tile

"""A fitted effect surface: all that predictions need, without the data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from scipy.special import stdtr, stdtrit

from streamsvd import engine
from streamsvd.engine import Array, InputError

from ..data.rows import Batch, Key, Level
from ..reporting import standard_errors
from ..simultaneous import count_draws, level_for_each, normal_draws
from ..splines.bases import Axis, EffectBasis
from ..splines.sparse_rows import SparseRows
from .support import Support

# What is asked at a dose: the effect against the reference, or its derivative in t or in log t.
Measure = Literal["effect", "slope", "log slope"]
# The estimate, the standard error, the outside flag and the degrees of freedom beyond the data.
NO_ESTIMATE = (np.nan, np.nan, 1.0, np.inf)
# A product of dense matrices takes about this many terms in the time that a gather takes one.
_DENSE_GAIN = 10
# A variance this many times that of a well-known coefficient comes from the solver's ridge.
_UNKNOWN = 1e8


def as_column(values: Any) -> Any:
    """Doses as `Batch` holds them."""
    values = np.asarray(values)
    if values.dtype.kind in "OUT":
        return pa.array(values, pa.string(), from_pandas=True)
    return values.astype(float)


@dataclass(frozen=True)
class FinerFit:
    """What takes the place of a `Surface`'s fit where its basis is too coarse for slopes."""

    basis: EffectBasis
    coefficients: Array
    covariance: Array


@dataclass(frozen=True)
class Surface:
    """One stratum's fit for intervals, with its covariance, and its fit for prediction.

    Critical values are Student's on `degrees_of_freedom`, which is None without clusters. A band
    takes the `local_freedom` of a small part of the surface. Where clusters may span strata,
    `influences` has each group of clusters' part in the coefficients' error, shaped (groups,
    coefficients): see `Effects.covariance_of`.

    `exposure` is the residual sum of squares times the inverse Gram matrix of the loss, which
    bounds what an omitted variable can do to the coefficients. Release 0.1.0 did not save it.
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
    exposure: Array | None = None
    finer: FinerFit | None = None
    local_freedom: int | None = None

    def for_measure(self, measure: Measure) -> "Surface":
        if measure == "effect" or self.finer is None:
            return self
        return replace(self, **vars(self.finer), exposure=None, finer=None)

    def doses(self, values: Sequence[Level] | Array) -> Batch:
        return Batch(np.arange(len(values)), {self.basis.dose.name: as_column(values)})

    def contrasts(self, doses: Batch, basis: EffectBasis) -> SparseRows:
        """psi(t) - psi(t0), without the first function."""
        return basis.dose(doses).less(basis.dose(self.doses([self.reference]))).without_first()

    def along(self, doses: Batch, measure: Measure) -> SparseRows:
        """What multiplies b(x) in the `measure`, at doses that it `answers`."""
        if measure == "effect":
            return self.contrasts(doses, self.basis)
        values = doses[self.basis.dose.name]
        slopes = _derivatives(self.basis.dose, values)
        if measure == "log slope":
            slopes.value[...] *= values
        return slopes.without_first()

    def answers(self, doses: Batch, measure: Measure) -> Array:
        """Whether the data cover each dose. A value that stands apart has no slope."""
        dose = self.support.dose
        if measure == "effect":
            return dose.contains(doses)
        values = doses[dose.name]
        inside = (values >= dose.limits[0]) & (values <= dose.limits[1])
        return np.asarray(inside & (values > 0) if measure == "log slope" else inside)

    def evaluate(self, rows: Batch, doses: Batch, measure: Measure = "effect") -> Array:
        """The four columns of `NO_ESTIMATE`, for each row at its own dose."""
        out = np.tile(NO_ESTIMATE, (len(rows), 1))
        inside, rows, doses = self._inside(rows, doses, measure)
        across, along = self.basis.modifiers(rows), self.along(doses, measure)
        out[inside, 0] = _bilinear(across, self.coefficients, along)
        variances = _quadratic_forms(across, along, self.covariance)
        out[inside, 1] = standard_errors(variances)
        # Each modifier may have rows at a dose, and yet their combination have none.
        is_unknown = self.is_unknown(variances, np.sum(along.value**2, axis=0))
        out[inside, 2] = self.thin_at(rows, doses, measure) | is_unknown
        out[:, 3] = self.degrees_of_freedom or np.inf
        if measure == "effect":  # zero by definition, not by cancellation
            at_reference = doses.codes(self.basis.dose.name, [self.reference]) == 0
            out[np.flatnonzero(inside)[at_reference], :2] = 0
        return out

    def is_unknown(self, variances: Array, squared_weights: Array) -> Array:
        """Whether estimates rest on coefficients that no rows determine."""
        well_known = np.quantile(self.covariance.diagonal(), 0.1)
        return np.asarray(variances > _UNKNOWN * well_known * squared_weights)

    def predict(self, rows: Batch, doses: Batch) -> Array:
        """As `evaluate`, from the chosen basis and without a standard error."""
        out, basis = np.tile(NO_ESTIMATE, (len(rows), 1)), self.chosen_basis
        inside, rows, doses = self._inside(rows, doses, "effect")
        across, along = basis.modifiers(rows), self.contrasts(doses, basis)
        out[inside, 0] = _bilinear(across, self.chosen_coefficients, along)
        out[inside, 2] = self.thin_at(rows, doses, "effect")
        return out

    def weights(self, rows: Batch, doses: Batch, measure: Measure) -> tuple[Array, Array]:
        """Which rows have an estimate, and for each of those its weights on the coefficients."""
        inside, rows, doses = self._inside(rows, doses, measure)
        return inside, _dense_kronecker(self.basis.modifiers(rows), self.along(doses, measure))

    def bias_scales(self, weights: Array) -> Array:
        """For each row of `weights`: the largest bias from a confounder of unit strength."""
        if self.exposure is None:
            raise InputError(
                "This fit was saved by release 0.1.0, which did not keep the sums that bound a "
                "hidden confounder's effect. Fit it again to use sensitivity()."
            )
        return standard_errors(_dense_forms(weights, self.exposure))

    def thin(self, rows: Batch, measure: Measure) -> Array:
        """Shape (rows, dose bins): whether the dose, or an effect's reference, lacks like rows."""
        thin = self.support.thin_doses(rows)
        if measure == "effect":
            thin = thin | thin[:, self.support.dose.bin_of(self.doses([self.reference]))]
        return thin

    def thin_at(self, rows: Batch, doses: Batch, measure: Measure) -> Array:
        """`thin` for each row at its own dose."""
        return self.thin(rows, measure)[np.arange(len(rows)), self.bins_of(doses, measure)]

    def bins_of(self, doses: Batch, measure: Measure) -> Array:
        """The bins whose rows inform the `measure`. Rows at an atom say nothing of the slope."""
        extent = self.support.dose
        if measure != "effect":
            extent = replace(extent, bins=replace(extent.bins, atoms=()))
        return extent.bin_of(doses)

    def _inside(self, rows: Batch, doses: Batch, measure: Measure) -> tuple[Array, Batch, Batch]:
        inside = self.support.covers(rows) & self.answers(doses, measure)
        return inside, rows.where(inside), doses.where(inside)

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
    """The surfaces of all strata. `kinds` says whether each column is "number" or "text".

    `cluster` and `weights` are the fit's columns of those, if it had any.
    """

    outcome: str
    treatment: str
    modifiers: list[str]
    strata: list[str]
    kinds: dict[str, str]
    surfaces: dict[Key, Surface]
    cluster: str | None = None
    weights: str | None = None

    @property
    def columns(self) -> list[str]:
        return self.strata + self.modifiers

    @property
    def reference(self) -> Level:
        return next(iter(self.surfaces.values())).reference

    @property
    def dose_grid(self) -> list[Level]:
        """The treatment's levels, or about 100 doses over the bulk of the data."""
        doses = [surface.support.dose for surface in self.surfaces.values()]
        values: list[Any] = sorted({value for dose in doses for value in dose.grid})
        if len(doses) == 1 or all(dose.bins.degree < 2 for dose in doses):
            return values
        atoms = {atom for dose in doses for atom in dose.bins.atoms}
        return sorted({*np.linspace(values[0], values[-1], 101).tolist(), *atoms})

    @property
    def degrees_of_freedom(self) -> float:
        """For critical values: the least of any stratum, and infinite without clusters."""
        return min(surface.degrees_of_freedom or np.inf for surface in self.surfaces.values())

    def level_in_band(self, largest: Array, count: int, level: float) -> float:
        """`level_for_each`, raised so that it has the critical value of a usual local freedom."""
        each, freedom = level_for_each(largest, count, level), self.degrees_of_freedom
        local = np.median([surface.local_freedom or np.inf for surface in self.surfaces.values()])
        if count < 2 or local >= freedom:
            return each
        tail = stdtr(freedom, stdtrit(local, (1 - each) / 2))
        return float(1 - 2 * max(tail, np.finfo(float).eps))

    def for_measure(self, measure: Measure) -> "Effects":
        """With the fits that estimate this `measure`."""
        surfaces = {key: surface.for_measure(measure) for key, surface in self.surfaces.items()}
        return replace(self, surfaces=surfaces)

    def covariance_of(self, weights: Mapping[Key, Array]) -> Array:
        """Of estimates that add up, over strata, `weights` (estimates, size) times coefficients.

        Different strata are independent but for their clusters.
        """
        return self._second_moments(weights, lambda left, right: left @ right.T)

    def variances_of(self, weights: Mapping[Key, Array]) -> Array:
        """The diagonal of `covariance_of`."""
        return self._second_moments(weights, np.vecdot)

    def _second_moments(
        self, weights: Mapping[Key, Array], product: Callable[[Array, Array], Array]
    ) -> Array:
        total, earlier = np.zeros(()), None
        for key, part in weights.items():
            surface = self.surfaces[key]
            total = total + product(part @ surface.covariance, part)
            if surface.influences is not None and len(weights) > 1:
                by_group = part @ surface.influences.T
                if earlier is not None:
                    between = product(earlier, by_group)
                    total = total + between + between.T
                earlier = engine.add_up(earlier, by_group)
        return total

    def simulated_errors(self, n_estimates: int) -> dict[Key, Array]:
        """Draws of the errors of every stratum's coefficients, each of shape (size, draws)."""
        count = count_draws([fit.basis.size for fit in self.surfaces.values()], n_estimates)
        return {
            key: normal_draws(surface.covariance, count, stream, surface.influences)
            for stream, (key, surface) in enumerate(self.surfaces.items(), 1)
        }

    def split(self, rows: Batch) -> Iterator[tuple[Key, Surface, Batch]]:
        """Short runs of rows, each within a stratum that was fitted."""
        for key, members in rows.grouped(self.strata):
            if (surface := self.surfaces.get(key)) is not None:
                for tile in members.tiles(max(50_000 // surface.basis.modifiers.entries, 200) | 1):
                    yield key, surface, tile


def _derivatives(axis: Axis, values: Array) -> SparseRows:
    """Of the splines at `values`. At a knot of degree 1, it is that of the piece to the right."""
    knots = np.array(axis.knots, float)
    cell = np.searchsorted(knots[1:-1], values, side="right")
    low, high = knots[cell], knots[cell + 1]
    if axis.degree == 1:
        rates = [-np.ones(len(values)), np.ones(len(values))]
    else:
        before = -2 * (high - values) / (high - knots[np.maximum(cell - 1, 0)])
        after = 2 * (values - low) / (knots[np.minimum(cell + 2, len(knots) - 1)] - low)
        rates = [before, -before - after, after]
    index = cell + np.arange(axis.degree + 1)[:, None]
    return SparseRows(index.astype(np.uint32), np.array(rates) / (high - low), axis.size)


def _bilinear(across: SparseRows, coefficients: Array, along: SparseRows) -> Array:
    return np.asarray(np.einsum("ij,ij->i", across.times(coefficients), along.dense()))


def _quadratic_forms(across: SparseRows, along: SparseRows, matrix: Array) -> Array:
    """Of the Kronecker product of each row of `across` with the same row of `along`."""
    if _DENSE_GAIN * (len(across.index) * len(along.index)) ** 2 < matrix.size:
        return across.kronecker(along).quadratic_forms(matrix)
    doses = along.dense()
    if len(doses) > 1 and (doses == doses[0]).all():
        blocks = matrix.reshape(across.size, along.size, across.size, along.size)
        return _dense_forms(across.dense(), np.einsum("iaj,a->ij", blocks @ doses[0], doses[0]))
    return _dense_forms(_dense_kronecker(across, along), matrix)


def _dense_kronecker(across: SparseRows, along: SparseRows) -> Array:
    products = across.dense()[:, :, None] * along.dense()[:, None]
    return products.reshape(across.n_rows, across.size * along.size)


def _dense_forms(weights: Array, matrix: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", weights @ matrix, weights))

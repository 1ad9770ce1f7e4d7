"""Tests that the effect is zero, is linear in the dose, or is the same for every unit.

Each hypothesis is a subspace of the coefficients. A test looks at a few smooth departures from it:
low powers of the dose, times low powers or the levels of the modifiers. The statistic is the
largest t among them. A Wald test of all the coefficients would lose its size where tuning has
chosen the basis, or clusters are few; these departures hardly depend on the basis.
"""

from collections.abc import Iterator
from functools import reduce

import numpy as np
import pandas as pd
from scipy.linalg import solve_triangular
from scipy.special import stdtr

from streamsvd import engine
from streamsvd.engine import Array

from ..data.rows import Key
from ..reporting import standard_errors
from ..simultaneous import largest_errors_of, p_value_of_least
from ..splines.bases import Axis, Sieve
from .surface import Effects, Surface

# For each stratum involved, weights of shape (contrasts, size) on its coefficients.
Contrasts = dict[Key, Array]

_DOSE_POWERS, _MODIFIER_POWERS = 4, 2
# A contrast that rests on a row or two can have a tiny sandwich variance by chance.
_LEAST_OF_EVEN = 0.5


@engine.job("tests")
def hypothesis_tests(effects: Effects) -> pd.DataFrame:
    """A row for each hypothesis that the fit's basis can depart from."""
    largest = max(surface.basis.size for surface in effects.surfaces.values())
    engine.current_plan().require_locally(40 * largest**2, f"Testing {largest:,} coefficients")
    contrasts: dict[str, list[Contrasts]] = {"no effect": [], "linear": [], "no heterogeneity": []}
    curves = {}
    for key, surface in effects.surfaces.items():
        departures = _Departures(surface)
        contrasts["no effect"].append({key: departures.from_zero()})
        contrasts["linear"].append({key: departures.from_lines()})
        contrasts["no heterogeneity"].append({key: departures.from_one_curve()})
        curves[key] = departures.common_curve()
    contrasts["no heterogeneity"] += _between_strata(effects, curves)
    found = {name: _test(effects, parts) for name, parts in contrasts.items()}
    rows = [(name, *result) for name, result in found.items() if result]
    columns = ["hypothesis", "statistic", "contrasts", "p_value"]
    return pd.DataFrame(rows, columns=columns).set_index("hypothesis")


class _Departures:
    """One stratum's contrasts. In the metric of the loss, they draw on where the data are."""

    def __init__(self, surface: Surface) -> None:
        # A fit of release 0.1.0 has no clusters, so its covariance serves as well.
        metric = surface.covariance if surface.exposure is None else surface.exposure
        self.scale = np.sqrt(np.maximum(metric.diagonal(), 1e-300))
        correlations = metric / self.scale / self.scale[:, None]
        self.root = np.linalg.cholesky(correlations + 1e-12 * np.eye(len(metric)))
        self.shape, self.is_numeric = surface.basis.shape, surface.basis.dose.degree > 0
        self.across = _modifier_shapes(surface.basis.modifiers)
        self.along = _less_first(_shapes(surface.basis.dose, _DOSE_POWERS))

    def from_zero(self) -> Array:
        return self._beyond(np.empty((len(self.root), 0)), np.kron(self.across, self.along))

    def from_lines(self) -> Array:
        """Each unit's effect may be a line of its own."""
        lines = np.kron(np.eye(self.shape[0]), self.along[:, :1])
        curves = self.along[:, 1:] if self.is_numeric else self.along[:, :0]
        return self._beyond(lines, np.kron(self.across, curves))

    def from_one_curve(self) -> Array:
        return self._beyond(self._curves(), np.kron(self.across[:, 1:], self.along))

    def common_curve(self) -> Array:
        """The matrix that takes the coefficients to those of the one curve that fits best."""
        basis, triangle = np.linalg.qr(self._whitened(self._curves()))
        return np.asarray(solve_triangular(triangle, self._as_weights(basis)))

    def _curves(self) -> Array:
        return np.kron(self.across[:, :1], np.eye(self.shape[1]))

    def _beyond(self, allowed: Array, departures: Array) -> Array:
        """Weights that measure each departure, less what is allowed and the earlier departures."""
        basis = np.linalg.qr(self._whitened(np.hstack([allowed, departures])))[0]
        return self._as_weights(basis[:, allowed.shape[1] :])

    def _whitened(self, columns: Array) -> Array:
        return np.asarray(solve_triangular(self.root, columns / self.scale[:, None], lower=True))

    def _as_weights(self, whitened: Array) -> Array:
        return np.asarray(solve_triangular(self.root.T, whitened).T / self.scale)


def _shapes(axis: Axis, most_powers: int) -> Array:
    """Columns of coefficients: the constant, then powers and atoms, or else levels."""
    functions = np.eye(axis.size)
    if axis.degree == 0:
        return np.column_stack([np.ones(axis.size), functions[:, 1:]])
    knots, n_splines = np.array(axis.knots, float), axis.size - len(axis.atoms)
    # Greville's abscissae: the coefficients with which the splines add up to the line t.
    sites = np.r_[knots[0], (knots[1:] + knots[:-1]) / 2, knots[-1]] if axis.degree == 2 else knots
    scaled = (np.r_[sites, axis.atoms] - knots.mean()) / knots.std()
    powers = np.vander(scaled, min(most_powers + 1, n_splines), increasing=True)
    return np.hstack([powers, functions[:, n_splines:]])


def _less_first(shapes: Array) -> Array:
    """The `_shapes` but the constant, in a basis that has lost its first function."""
    return np.asarray(shapes[1:, 1:] - shapes[0, 1:])


def _modifier_shapes(sieve: Sieve) -> Array:
    """Columns of coefficients of b(x). The first is the constant."""
    blocks, start = [], 0
    constant: Array = np.ones((1, 1))
    for term, size in zip(sieve.terms, sieve.term_sizes, strict=True):
        factors = [_shapes(axis, _MODIFIER_POWERS) for axis in term]
        factors = [_less_first(shapes) for shapes in factors] if sieve.reduced else factors
        block = reduce(np.kron, factors, constant)
        blocks.append(np.pad(block, ((start, sieve.size - start - size), (0, 0))))
        start += size
    return np.hstack(blocks)


def _between_strata(effects: Effects, curves: dict[Key, Array]) -> Iterator[Contrasts]:
    """Each stratum's curve less that of the largest, over the doses at which both have rows."""
    main, *others = sorted(curves, key=lambda key: -effects.surfaces[key].support.counts[-1].sum())
    for other in others:
        pair = {key: effects.surfaces[key] for key in (main, other)}
        grid = sorted({dose for surface in pair.values() for dose in surface.support.dose.grid})
        counts = np.array([_rows_near(surface, grid) for surface in pair.values()])
        shared = np.flatnonzero(counts.min(axis=0) > 0)
        doses, precision = [grid[at] for at in shared], 1 / (1 / counts[:, shared]).sum(axis=0)
        if len(doses) < 2:
            continue
        axis = min((surface.basis.dose for surface in pair.values()), key=lambda axis: axis.size)
        shapes = axis(pair[main].doses(doses)).dense() @ _shapes(axis, _DOSE_POWERS)
        root = np.sqrt(precision)[:, None]
        basis, triangle = np.linalg.qr(root * shapes)
        distinct = np.abs(triangle.diagonal()) > 1e-8 * np.abs(triangle[0, 0])
        weights = (root * basis)[:, distinct][:, 1:].T
        yield {
            key: sign * weights @ fit.contrasts(fit.doses(doses), fit.basis).dense() @ curves[key]
            for sign, (key, fit) in zip((1, -1), pair.items(), strict=True)
        }


def _rows_near(surface: Surface, grid: list[str | float]) -> Array:
    """The rows in the bin of each dose; none beyond the bulk of the stratum's doses."""
    extent, doses = surface.support.dose, surface.doses(grid)
    inside = extent.contains(doses)
    if extent.bins.degree == 2:
        values = doses[extent.name]
        inside &= (values >= min(extent.grid)) & (values <= max(extent.grid))
    else:
        inside &= doses.codes(extent.name, extent.grid) >= 0
    counts = np.zeros(len(grid))
    counts[inside] = surface.support.counts[-1][extent.bin_of(doses.where(inside))]
    return counts


def _variances_under_even_noise(surface: Surface, weights: Array) -> Array:
    if surface.exposure is None:
        return np.zeros(len(weights))
    return np.asarray(surface.bias_scales(weights) ** 2 / surface.support.counts[-1].sum())


def _test(effects: Effects, parts: list[Contrasts]) -> tuple[float, int, float] | None:
    """The largest t, the number of contrasts and the p-value; None without a contrast."""
    edges = np.cumsum([0, *(len(next(iter(part.values()))) for part in parts)])
    if not (count := int(edges[-1])):
        return None
    weights = {key: np.zeros((count, fit.basis.size)) for key, fit in effects.surfaces.items()}
    for part, low, high in zip(parts, edges, edges[1:], strict=False):
        for key, block in part.items():
            weights[key][low:high] = block
    estimates = sum(w @ effects.surfaces[key].coefficients.ravel() for key, w in weights.items())
    covariance = effects.covariance_of(weights)
    even = sum(_variances_under_even_noise(effects.surfaces[key], w) for key, w in weights.items())
    se = standard_errors(np.maximum(covariance.diagonal(), _LEAST_OF_EVEN * even))
    statistic = float(np.max(np.abs(estimates) / np.where(se > 0, se, np.inf)))
    least = 2 * stdtr(effects.degrees_of_freedom, -statistic)
    return statistic, count, p_value_of_least(largest_errors_of(covariance), count, least)

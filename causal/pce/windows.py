"""The kernel-weighted stratum density of each row, and its derivatives (thesis, chapter 3).

A window has one entry for each stratum a and row. Arms are indexed 0 (control) and 1 (treated),
and the four scalars that the derivatives refer to are nu_0, nu_1, log s_0 and log s_1.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array

from .copulas import CLAYTON, FGM, FRANK, GAUSSIAN, Copula

# A window's channels: D, w, the centres p_0 and p_1, then four derivatives each of log D, log w,
# p_0 and p_1.
DENSITY, WEIGHT, CENTRE, D_DENSITY, D_WEIGHT, D_CENTRE, CHANNELS = 0, 1, 2, 4, 8, 12, 20

_NODES_FOR_OUTCOME = 8
_STEP = 1e-5
_TINY = 1e-300


@dataclass(frozen=True)
class StratumWindows:
    """Strata of shape (count, 2), a bandwidth, and a copula with its quadrature's size."""

    strata: Array
    bandwidth: float
    copula: Copula
    n_nodes: int = 16

    def __call__(self, means: Array, sds: Array, arm: Array, observed: Array) -> Array:
        """Shape (strata, rows, CHANNELS), for `means` of shape (2, rows)."""
        return self._evaluate(means, sds, arm, observed, with_masses=False)[0]

    def nodes(self, means: Array, sds: Array, arm: Array, observed: Array) -> tuple[Array, Array]:
        """Points and masses, of shape (2, strata, rows, nodes), that average over each margin."""
        window, masses = self._evaluate(means, sds, arm, observed, with_masses=True)
        h2, variances = self.bandwidth**2, sds[:, None, None] ** 2
        if self.copula.family == GAUSSIAN:
            abscissae, weights = gauss_hermite(_NODES_FOR_OUTCOME)
            centres = np.moveaxis(window[..., CENTRE : CENTRE + 2], -1, 0)
            shared = self.copula.parameter**2 * variances.prod()
            spread = h2 - h2 * h2 / (variances + h2 - shared / (variances[::-1] + h2))
            masses = np.broadcast_to(weights, (*centres.shape, len(weights)))
        else:
            abscissae = gauss_hermite(self.n_nodes)[0]
            centres = (means[:, None] * h2 + self.strata.T[..., None] * variances) / (
                variances + h2
            )
            spread = variances * h2 / (variances + h2)
        return centres[..., None] + np.sqrt(spread)[..., None] * abscissae, masses

    def _evaluate(
        self, means: Array, sds: Array, arm: Array, observed: Array, with_masses: bool
    ) -> tuple[Array, Array]:
        window = engine.pool.empty((len(self.strata), len(arm), CHANNELS), float)
        given = (self.strata, self.bandwidth, self.copula.parameter, means, sds, arm, observed)
        if self.copula.family == GAUSSIAN:
            _closed_form(*given, window)
            return window, np.empty(0)
        masses = np.empty((2, len(self.strata), len(arm) if with_masses else 0, self.n_nodes))
        _quadrature(*given, self.copula.family, *gauss_hermite(self.n_nodes), window, masses)
        return window, masses


def conditional_masses(copula: Copula, scores: Array, grid: Array) -> Array:
    """For each of one arm's normal `scores`, the chances of the other's on an even `grid`."""
    if copula.family == GAUSSIAN:
        squares = (grid - copula.parameter * scores[:, None]) ** 2 / (1 - copula.parameter**2)
        masses = np.exp(-np.minimum(squares, 400) / 2)
    else:
        masses = _density_table(copula.family, copula.parameter, scores, grid)
        masses = np.maximum(masses * np.exp(-(grid**2) / 2), _TINY)
    return np.asarray(masses / masses.sum(axis=1, keepdims=True))


@cache
def gauss_hermite(count: int) -> tuple[Array, Array]:
    abscissae, weights = np.polynomial.hermite_e.hermegauss(count)
    return abscissae, weights / weights.sum()


@engine.kernel(fastmath={"contract", "arcp"})
def _closed_form(
    strata: Array,
    h: float,
    r: float,
    means: Array,
    sds: Array,
    arm: Array,
    observed: Array,
    window: Array,
) -> None:
    h2, v0, v1, cov = h * h, sds[0] ** 2, sds[1] ** 2, r * sds[0] * sds[1]
    determinant = (v0 + h2) * (v1 + h2) - cov * cov
    p00, p11, p01 = (v1 + h2) / determinant, (v0 + h2) / determinant, -cov / determinant
    peak = 1 / (2 * math.pi * math.sqrt(determinant))
    unexplained = sds * sds * (1 - r * r)
    precision = 1 / (unexplained + h2)
    weight_peak = np.sqrt(precision) / (2 * math.pi * h)
    inverse_sds = 1 / sds
    for stratum in range(len(strata)):
        for row in range(len(arm)):
            out = window[stratum, row]
            d0, d1 = strata[stratum, 0] - means[0, row], strata[stratum, 1] - means[1, row]
            g0, g1 = p00 * d0 + p01 * d1, p01 * d0 + p11 * d1
            out[DENSITY] = peak * math.exp(-0.5 * (d0 * g0 + d1 * g1))
            out[CENTRE] = strata[stratum, 0] - h2 * g0
            out[CENTRE + 1] = strata[stratum, 1] - h2 * g1
            out[D_DENSITY], out[D_DENSITY + 1] = g0, g1
            out[D_DENSITY + 2] = v0 * (g0 * g0 - p00) + cov * (g0 * g1 - p01)
            out[D_DENSITY + 3] = v1 * (g1 * g1 - p11) + cov * (g0 * g1 - p01)
            for j in range(2):
                left, right = (h2 * p00, h2 * p01) if j == 0 else (h2 * p01, h2 * p11)
                at = D_CENTRE + 4 * j
                out[at], out[at + 1] = left, right
                out[at + 2] = left * (2 * v0 * g0 + cov * g1) + right * cov * g0
                out[at + 3] = left * cov * g1 + right * (2 * v1 * g1 + cov * g0)

            own = arm[row]
            other = 1 - own
            pull = r * sds[other] * inverse_sds[own]
            shift = pull * (observed[row] - means[own, row])
            miss = strata[stratum, other] - means[other, row] - shift
            ratio, gap = miss * precision[other], observed[row] - strata[stratum, own]
            out[WEIGHT] = weight_peak[other] * math.exp(-0.5 * (gap * gap / h2 + miss * ratio))
            out[D_WEIGHT + own], out[D_WEIGHT + other] = -ratio * pull, ratio
            out[D_WEIGHT + 2 + own] = -ratio * shift
            out[D_WEIGHT + 2 + other] = (
                ratio * shift + (ratio * ratio - precision[other]) * unexplained[other]
            )


@engine.kernel
def _margin(family: int, theta: float, score: float) -> tuple[float, float]:
    """The parts of the density that depend on one normal score alone: an argument and a factor."""
    u = max(0.5 * math.erfc(-score / math.sqrt(2)), _TINY)
    if family == FGM:
        return 1 - 2 * u, 1.0
    if family == FRANK:
        decay = math.expm1(-theta * u)
        return decay, math.exp(-theta * u)
    exponent = min(-theta * math.log(u), 600.0)  # beyond this the margin has no mass
    return math.expm1(exponent), exponent * (1 + 1 / theta)


@engine.kernel(fastmath={"contract", "arcp"})
def _densities(
    family: int, theta: float, argument: float, factor: float, others: Array, out: Array
) -> None:
    """The copula's density between one `_margin` and each column of `others`."""
    if family == FGM:
        for k in range(len(out)):
            out[k] = 1 + theta * argument * others[0, k]
    elif family == CLAYTON:
        for k in range(len(out)):
            joint = (2 + 1 / theta) * math.log1p(argument + others[0, k])
            out[k] = (1 + theta) * math.exp(factor + others[1, k] - joint)
    else:
        whole = -math.expm1(-theta)
        for k in range(len(out)):
            out[k] = theta * whole * factor * others[1, k] / (whole - argument * others[0, k]) ** 2


@engine.kernel
def _density_table(family: int, theta: float, scores: Array, grid: Array) -> Array:
    others, table = np.empty((2, len(grid))), np.empty((len(scores), len(grid)))
    for node in range(len(grid)):
        others[0, node], others[1, node] = _margin(family, theta, grid[node])
    for row in range(len(scores)):
        argument, factor = _margin(family, theta, scores[row])
        _densities(family, theta, argument, factor, others, table[row])
    return table


@engine.kernel(fastmath={"contract", "reassoc"})
def _quadrature(
    strata: Array,
    h: float,
    theta: float,
    means: Array,
    sds: Array,
    arm: Array,
    observed: Array,
    family: int,
    abscissae: Array,
    weights: Array,
    window: Array,
    masses: Array,
) -> None:
    """Gauss-Hermite quadrature over the kernel merged with each margin.

    With m = nu + s t, the parameters enter through the kernel alone, so derivatives are moments
    under the same nodes, and the copula is never differentiated in two dimensions.
    """
    count = len(weights)
    # For each arm and node: m - a, the derivatives of the log kernel, and the copula's margin.
    offset, slopes = np.empty((2, count)), np.empty((2, 2, count))
    margins, density = np.empty((2, 2, count)), np.empty(count)
    mass, crossed, merged = np.empty((2, count)), np.empty((2, count)), np.empty(2)
    for stratum in range(len(strata)):
        centre = strata[stratum]
        for row in range(len(arm)):
            out, mean = window[stratum, row], means[:, row]
            for z in range(2):
                distance = centre[z] - mean[z]
                merged[z] = _place_nodes(h, sds[z], distance, abscissae, offset[z], slopes[z])
                for j in range(count):
                    score = (distance + offset[z, j]) / sds[z]
                    margins[z, 0, j], margins[z, 1, j] = _margin(family, theta, score)
            integral = _integrate(family, theta, weights, margins, offset, density, mass, crossed)
            out[DENSITY] = merged[0] * merged[1] * integral
            if masses.shape[2]:
                for z in range(2):
                    for j in range(count):
                        masses[z, stratum, row, j] = mass[z, j]
            _fill_moments(centre, mean, offset, slopes, mass, crossed, density, out)

            own = arm[row]
            other, score = 1 - own, (observed[row] - mean[own]) / sds[own]
            integral, rise = _integrate_other(
                family, theta, weights, score, margins[other], density
            )
            gap = (observed[row] - centre[own]) / h
            nearness = math.exp(-0.5 * gap * gap) / (math.sqrt(2 * math.pi) * h)
            out[WEIGHT] = nearness * merged[other] * integral
            out[D_WEIGHT + own], out[D_WEIGHT + 2 + own] = -rise / sds[own], -rise * score
            for kind in range(2):
                out[D_WEIGHT + 2 * kind + other] = _dot(density, slopes[other, kind])


@engine.kernel(inline="always")
def _place_nodes(
    h: float, sd: float, distance: float, abscissae: Array, offset: Array, slopes: Array
) -> float:
    """Fill one arm's `offset` and `slopes`, and return the mass of its kernel times its margin."""
    h2 = h * h
    total = sd**2 + h2
    for j in range(len(abscissae)):
        offset[j] = step = sd * h / math.sqrt(total) * abscissae[j] - h2 * distance / total
        slopes[0, j], slopes[1, j] = -step / h2, -step * (distance + step) / h2
    return math.exp(-0.5 * distance**2 / total) / math.sqrt(2 * math.pi * total)


@engine.kernel(inline="always")
def _integrate(
    family: int,
    theta: float,
    weights: Array,
    margins: Array,
    offset: Array,
    density: Array,
    mass: Array,
    crossed: Array,
) -> float:
    """The copula's integral over both arms' nodes. `density` is scratch.

    Fills each node's share of it, `mass`, and that times the other arm's mean offset, `crossed`.
    """
    count = len(weights)
    for k in range(count):
        mass[1, k], crossed[1, k] = 0.0, 0.0
    for j in range(count):
        _densities(family, theta, margins[0, 0, j], margins[0, 1, j], margins[1], density)
        along, moment = 0.0, 0.0
        for k in range(count):
            joint = weights[j] * weights[k] * density[k]
            along += joint
            moment += joint * offset[1, k]
            mass[1, k] += joint
            crossed[1, k] += joint * offset[0, j]
        mass[0, j], crossed[0, j] = along, moment
    integral: float = max(mass[0].sum(), _TINY)
    for z in range(2):
        for j in range(count):
            mass[z, j] /= integral
            crossed[z, j] /= integral
    return integral


@engine.kernel(inline="always")
def _fill_moments(
    centre: Array,
    mean: Array,
    offset: Array,
    slopes: Array,
    mass: Array,
    crossed: Array,
    scratch: Array,
    out: Array,
) -> None:
    """The window's centres, their derivatives, and those of log D."""
    lean = (_dot(mass[0], offset[0]), _dot(mass[1], offset[1]))
    for z in range(2):
        out[CENTRE + z] = centre[z] + lean[z]
        for j in range(len(scratch)):
            scratch[j] = mass[z, j] * offset[z, j]
        for kind in range(2):
            slope, scalar = slopes[z, kind], 2 * kind + z
            out[D_DENSITY + scalar] = average = _dot(mass[z], slope)
            direct = out[CENTRE + z] - mean[z] if kind else 1.0
            out[D_CENTRE + 4 * z + scalar] = direct + _dot(scratch, slope) - lean[z] * average
            out[D_CENTRE + 4 * (1 - z) + scalar] = _dot(crossed[z], slope) - lean[1 - z] * average


@engine.kernel(inline="always")
def _integrate_other(
    family: int, theta: float, weights: Array, score: float, margins: Array, shares: Array
) -> tuple[float, float]:
    """The copula's integral over the other arm's nodes, at a row's own `score`, and the derivative
    of its logarithm in that score. Fills the nodes' `shares` of the integral.
    """
    rise = 0.0
    for side in (1.0, -1.0, 0.0):  # a central difference, and last the value itself
        argument, factor = _margin(family, theta, score + side * _STEP)
        _densities(family, theta, argument, factor, margins, shares)
        integral = max(_dot(weights, shares), _TINY)
        rise += side * math.log(integral) / (2 * _STEP)
    for k in range(len(weights)):
        shares[k] *= weights[k] / integral
    return integral, rise


@engine.kernel(fastmath={"contract", "reassoc"})
def _dot(left: Array, right: Array) -> float:
    total = 0.0
    for index in range(len(left)):
        total += left[index] * right[index]
    return total

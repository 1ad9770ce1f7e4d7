"""Half a sweep of variational alternating least squares: every row, given the columns.

A standardised entry is ``x_i' y_j + a_i + b_j`` plus normal noise of variance
``noise * ratio_i * ratio_j``. A row's coefficients are ``(x_i, a_i)``.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Operator, Output, Panel

from ..lowrank.moments import pack, unpack
from ..lowrank.regressions import TermLayout, solve
from ..lowrank.sides import Counts

# Keeps the regressions solvable when the factors fit exactly.
LEAST_NOISE = 1e-12
# A row that happens to fit well must not outweigh more than ten usual ones.
_LEAST_RATIO = 0.1
# In entries. The least still shrinks a short row's noise, and the most makes all noise equal.
_LEAST_STEADINESS, _MOST_STEADINESS = 4.0, 1e6


class Prior(NamedTuple):
    """What one side's rows have in common, learned from them.

    Coefficients are normal with `covariance` about ``(1, log(count)) @ trend``, where the count
    is kept within `span`. Each row's noise ratio is shrunk to 1 as by `steadiness` entries.
    """

    trend: Array
    covariance: Array
    span: tuple[float, float]
    steadiness: float = _MOST_STEADINESS

    def features(self, counts: Array) -> Array:
        activity = np.log(np.clip(counts, *self.span) / self.span[0])
        return np.column_stack([np.ones(len(counts)), activity])

    def ratios(self, noise: float, misfits: Array) -> Array:
        """Noise ratios from rows of (entries, sum of squared residuals)."""
        shrunk = (self.steadiness + misfits[:, 1] / noise) / (self.steadiness + misfits[:, 0])
        return np.asarray(np.maximum(shrunk, _LEAST_RATIO))


@dataclass(frozen=True)
class Posterior:
    """One side's coefficients. `spread` is the covariance of `means` over the observed entries."""

    counts: Counts
    prior: Prior
    means: Panel
    covariances: Panel
    ratios: Panel
    noise: float
    spread: Array

    @property
    def rank(self) -> int:
        return self.means.shape[1] - 1

    def rotated(self, rotation: Array) -> "Posterior":
        """With factors ``x' rotation``, which may be fewer."""
        W = np.zeros(np.add(rotation.shape, 1))
        W[:-1, :-1], W[-1, -1] = rotation, 1
        trend, covariance = self.prior.trend @ W, W.T @ self.prior.covariance @ W
        narrow = W.astype(self.covariances.dtype)
        return replace(
            self,
            prior=self.prior._replace(trend=trend, covariance=covariance),
            means=engine.lazy(lambda rows: rows @ W, self.means),
            covariances=engine.lazy(
                lambda rows: pack(narrow.T @ unpack(rows) @ narrow), self.covariances
            ),
            spread=W.T @ self.spread @ W,
        )


class _Totals(NamedTuple):
    """Sums over the rows that have entries. With z = (1, activity, coefficients):"""

    products: Array  # z z'
    weighted_products: Array  # z z' times the row's entries
    covariances: Array
    misfit: float
    squared_misfit: float  # misfit^2 / entries


def starting(counts: Counts, means: Panel, variances: Array, noise: float) -> Posterior:
    """Coefficients that are taken to be exactly `means`, under a prior of the given variances."""
    size = len(variances)
    prior = Prior(np.zeros((2, size)), np.diag(variances), (counts.fewest, counts.most))
    packed = TermLayout(size, np.float32).packed
    zeros = engine.lazy(lambda rows: np.zeros((len(rows), packed), np.float32), counts.panel)
    ones = engine.lazy(np.ones_like, counts.panel)
    return Posterior(counts, prior, means, zeros, ones, noise, np.diag(variances))


def update(data: Operator, rows: Posterior, columns: Posterior) -> Posterior:
    """New `rows`, with their prior and the noise learned again, in one pass."""
    means, covariances, misfits, totals = regress(data, rows, columns)
    n_rows, n_entries = totals.products[0, 0], totals.weighted_products[0, 0]
    noise = max(totals.misfit / n_entries, LEAST_NOISE)

    trend, covariance = _learned_prior(totals)

    # Equal noise would give each row's mean square a relative variance of 2 / entries.
    excess = totals.squared_misfit / noise**2 - n_entries - 2 * n_rows
    steadiness = 2 * n_entries / max(excess, 2 * n_entries / _MOST_STEADINESS)
    prior = Prior(trend, covariance, rows.prior.span, max(steadiness, _LEAST_STEADINESS))

    moments = totals.weighted_products / n_entries
    spread = moments[2:, 2:] - np.outer(moments[0, 2:], moments[0, 2:])
    ratios = engine.map_rows("noise", partial(prior.ratios, noise), misfits)
    return Posterior(rows.counts, prior, means, covariances, ratios, noise, spread)


def _learned_prior(totals: _Totals) -> tuple[Array, Array]:
    """The trend and covariance of the coefficients. A slope that chance explains is dropped."""
    n_rows, size = totals.products[0, 0], len(totals.products) - 2
    moments = totals.products[1:, 1:] / n_rows
    means = totals.products[0, 1:] / n_rows
    centred = moments - np.outer(means, means)
    variance, linked = max(centred[0, 0], 1e-9), centred[0, 1:]
    about_mean = centred[1:, 1:] + unpack(totals.covariances[None])[0] / n_rows
    about_mean += 1e-12 * np.trace(moments[1:, 1:]) * np.eye(size)
    # Without a slope this is at most chi-squared with `size` degrees of freedom.
    evidence = n_rows * linked @ np.linalg.solve(about_mean, linked) / variance
    chance = size + 4 * np.sqrt(2 * size)
    kept = 1 - chance / evidence if evidence > chance else 0
    slope = kept * linked / variance
    covariance = about_mean - kept * (2 - kept) * np.outer(linked, linked) / variance
    return np.array([means[1:] - means[0] * slope, slope]), (covariance + covariance.T) / 2


def regress(
    data: Operator, rows: Posterior, columns: Posterior
) -> tuple[Panel, Panel, Panel, _Totals]:
    """Means, covariances and misfits of the rows under their present prior and noise ratios."""
    noise, prior = columns.noise, rows.prior
    # float32 is twice as fast, and serves while its rounding over the longest row is below noise.
    single = noise > 1e-3 and noise > 1e-6 * rows.counts.most
    layout = TermLayout(columns.rank + 1, np.float32 if single else np.float64)
    layout.require_room(f"A completion of rank {columns.rank}")
    precision = np.linalg.inv(prior.covariance)

    def terms(means: Array, covariances: Array, ratios: Array) -> Array:
        return layout.terms(means, covariances, 1 / ratios, offsets=True)

    def solve_slice(sums: Array, counts: Array, ratios: Array, *outputs: Array) -> _Totals:
        equations, features = layout.equations(sums), prior.features(counts)
        means, covariances, misfit = solve(
            equations, noise * ratios, precision, features @ prior.trend
        )
        entries, used = equations.counts, np.sign(equations.counts)
        misfit *= used
        outputs[0][...], outputs[1][...] = means, covariances
        outputs[2][:, 0], outputs[2][:, 1] = entries, misfit
        z = np.hstack([features, means])
        return _Totals(
            (z.T * used) @ z,
            (z.T * entries) @ z,
            used @ covariances,
            misfit.sum(),
            misfit**2 @ (1 / np.maximum(entries, 1)),
        )

    def finish(sums: Array, known: Mapping[str, Array], *outputs: Array) -> Any:
        blocks, parts = (sums, known["counts"], known["ratios"], *outputs), layout.slices(len(sums))
        return engine.combined(solve_slice(*(block[at] for block in blocks)) for at in parts)

    table = engine.lazy(
        terms, columns.means, columns.covariances, columns.ratios, out=layout.output
    )
    outputs = [Output(layout.size, np.float64), Output(layout.packed, layout.dtype)]
    outputs.append(Output(2, np.float64))
    known = {"counts": rows.counts.panel, "ratios": rows.ratios}
    swept = data.fold(
        layout.fold("regress", table)._replace(rows=known, finish=finish, outputs=outputs)
    )
    means, covariances, misfits = swept.panels
    return means, covariances, misfits, swept.total

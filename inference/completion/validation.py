"""Intervals, and how they and the estimates fare on entries that a fit did not see."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from streamsvd.engine import Array, Entries

from .model import Model
from .units import MEAN, reciprocal_deviations

# They are kept in memory, and this many already fix the RMSE to about 0.2%.
MOST_HELD_OUT = 100_000
_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class Validation:
    """The error on held-out entries, measured before they joined the fit.

    Attributes
    ----------
    n_entries
        How many were held out.
    rmse, baseline_rmse
        Root mean squared error of the model, and of predicting the mean.
    coverage
        For levels from 0.1 to 0.99, the share that fell within their intervals for a new rating.
    standardized
        Whether each column has its own units. Errors are then in its standard deviations, and the
        baseline is its own mean.
    """

    n_entries: int
    rmse: float
    baseline_rmse: float
    coverage: dict[float, float]
    standardized: bool = False

    def __str__(self) -> str:
        unit, mean = (" sd", "each column's mean") if self.standardized else ("", "the mean")
        return (
            f"RMSE {self.rmse:.4g}{unit} on {self.n_entries:,} held-out entries ({mean} gives "
            f"{self.baseline_rmse:.4g}); 90% intervals cover {self.coverage[0.9]:.1%}"
        )


def interval(
    means: Array, variances: Array, level: float, bounds: tuple[Array | float, Array | float]
) -> tuple[Array, Array]:
    reach = NormalDist().inv_cdf((1 + level) / 2) * np.sqrt(variances)
    return np.clip(means - reach, *bounds), np.clip(means + reach, *bounds)


def validate(model: Model, held_out: Entries, mean: float) -> tuple[Validation | None, float]:
    """The scores of `model`, and the noise variance: its own, or else what its errors imply."""
    weights, centres = np.ones(len(held_out.values)), np.full(len(held_out.values), mean)
    if model.standardised:  # an error in a constant column has no size
        units = model.columns.take("units", held_out.columns)
        weights = reciprocal_deviations(units)
        scored = weights > 0
        held_out, weights, centres = held_out.take(scored), weights[scored], units[scored, MEAN]
        if not scored.any():
            return None, 0.0
    rows, columns, truth = held_out
    (means, variances, noise), limits = model.moments(rows, columns), model.limits(columns)
    squared_error = float(np.mean((weights * (np.clip(means, *limits) - truth)) ** 2))
    if model.noise is None:
        noise = np.full_like(noise, max(squared_error - variances.mean(), 0))

    def covered(level: float) -> float:
        lower, upper = interval(means, variances + noise, level, limits)
        return float(np.mean((lower <= truth) & (truth <= upper)))

    baseline = float(np.sqrt(np.mean((weights * (truth - centres)) ** 2)))
    coverage = {level: covered(level) for level in _LEVELS}
    scores = Validation(len(truth), squared_error**0.5, baseline, coverage, model.standardised)
    return scores, float(noise.mean())

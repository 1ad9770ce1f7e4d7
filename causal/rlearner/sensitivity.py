"""Bounds on effects under a hidden confounder of a stated strength.

An estimate is a weighted sum of the outcome's residuals. By Cauchy and Schwarz, a variable that
explains the share `outcome` of what the fit leaves of the outcome, and at most the share
`treatment` of any function of the dose given the covariates, moves it by at most

    sqrt(outcome * treatment / (1 - treatment)) * sqrt(residual squares * squared weights).

For a linear effect this is the omitted variable bias of Cinelli and Hazlett (2020).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, InputError

from ..data.rows import Batch
from ..reporting import intervals, standard_errors
from .queries import DENSE_ROWS, Columns, Question, for_each_row
from .segments import Average, Segments
from .surface import NO_ESTIMATE, Effects, Surface


@dataclass(frozen=True)
class Confounder:
    """The partial R-squared of a hidden variable with the outcome and with the treatment."""

    outcome: float
    treatment: float

    @classmethod
    def of(cls, strength: float | tuple[float, float]) -> "Confounder":
        shares = np.asarray(strength)
        is_numeric = shares.dtype.kind in "fiu" and shares.shape in ((), (2,))
        if not (is_numeric and ((shares >= 0) & (shares < 1)).all()):
            raise InputError(
                f"strength is {strength!r}; give a share of variance from 0 to below 1, such as "
                "0.05, or two: of the outcome and of the treatment."
            )
        return cls(*np.broadcast_to(shares, 2).tolist())

    def bounds(
        self, estimate: Array, se: Array, scale: Array, level: float, freedom: Array | float
    ) -> Columns:
        """`scale` is `Surface.bias_scales`, and `freedom` the degrees of freedom."""
        bias = scale * np.sqrt(self.outcome * self.treatment / (1 - self.treatment))
        plain = intervals(estimate, se, level, freedom)
        with np.errstate(invalid="ignore", divide="ignore"):
            # The root r of r^2 / (1 - r) = (estimate / scale)^2.
            robustness = 2 / (1 + np.sqrt(1 + 4 * (scale / estimate) ** 2))
        return {
            "estimate": estimate,
            "se": se,
            "bias": bias,
            "lower": plain["lower"] - bias,
            "upper": plain["upper"] + bias,
            "robustness": robustness,
        }


@engine.job("sensitivity")
def row_bounds(effects: Effects, question: Question, confounder: Confounder, level: float) -> Any:
    def answer(surface: Surface, rows: Batch, doses: Batch) -> Array:
        scales = np.full(len(rows), np.nan)
        for low in range(0, len(rows), DENSE_ROWS):
            span = slice(low, low + DENSE_ROWS)
            inside, weights = surface.weights(rows.take(span), doses.take(span), question.measure)
            scales[span][inside] = surface.bias_scales(weights)
        return np.column_stack([surface.evaluate(rows, doses, question.measure), scales])

    def columns(values: Array) -> Columns:
        estimate, se, outside, freedom, scale = values.T
        return confounder.bounds(estimate, se, scale, level, freedom) | {"outside": outside > 0}

    return for_each_row(effects, question, answer, (*NO_ESTIMATE, np.nan), columns)


@engine.job("sensitivity")
def average_bounds(
    effects: Effects, question: Question, confounder: Confounder, level: float
) -> Any:
    """The confounder may be that strong in every stratum, so the strata's biases add."""

    def columns(average: Average) -> Columns:
        known = np.where(np.isnan(average.estimate), np.nan, 1)
        scale = sum(effects.surfaces[key].bias_scales(w) for key, w in average.weights.items())
        se = known * standard_errors(effects.variances_of(average.weights))
        freedom = effects.degrees_of_freedom
        return confounder.bounds(average.estimate, se, known * scale, level, freedom)

    return Segments.of(effects, question, []).frame(columns)

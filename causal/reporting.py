"""What both estimators report: intervals, warnings and maps of effects."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from streamsvd import engine
from streamsvd.engine import Array

_MOST_NAMED = 10


class OverlapWarning(UserWarning):
    """Few rows or none inform part of what was asked for."""


class BiasWarning(UserWarning):
    """The bias may be as large as the standard error, so intervals may cover too seldom."""


def intervals(
    estimate: Array, se: Array, level: float, degrees_of_freedom: Array | float = np.inf
) -> dict[str, Array]:
    """By Student's t, which with infinite degrees of freedom is the normal law."""
    distinct, positions = np.unique(degrees_of_freedom, return_inverse=True)
    reach = -stdtrit(distinct, (1 - level) / 2)[positions] * se
    return {"estimate": estimate, "se": se, "lower": estimate - reach, "upper": estimate + reach}


def once_for_each_cause(by_stratum: Mapping[str, Mapping[str, Warning]]) -> list[Warning]:
    """The first stratum's warning of each cause, which names the other strata that have it."""
    merged = []
    for cause in dict.fromkeys(cause for found in by_stratum.values() for cause in found):
        first, *others = (name for name, found in by_stratum.items() if cause in found)
        warning = by_stratum[first][cause]
        if others:
            listed = "; ".join(others[:_MOST_NAMED] + ["..."] * (len(others) > _MOST_NAMED))
            also = f"So too in {len(others)} more of the {len(by_stratum)} strata: {listed}."
            warning = type(warning)(f"{warning} {also}")
        merged.append(warning)
    return merged


def standard_errors(variance: Array) -> Array:
    return np.asarray(np.sqrt(np.maximum(variance, 0)))


def fit_view(ax: Any, shown: pd.DataFrame) -> None:
    """Set the vertical limits by zero and these intervals, whatever else is drawn."""
    low, high = min(0, shown.lower.min()), max(0, shown.upper.max())
    if low < high:
        ax.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))


def draw_surface(ax: Any, x: Array, y: Array, effects: Array, label: str, reach: float) -> None:
    """A map of `effects`, shaped (y, x), that is white at zero and grey without an estimate.

    The colours run from -`reach` to `reach`.
    """
    reach = reach if reach > 0 else 1.0
    ax.set_facecolor("0.8")
    mesh = ax.pcolormesh(x, y, effects, cmap="RdBu_r", vmin=-reach, vmax=reach, shading="nearest")
    beyond = "both" if (np.abs(effects) > reach).any() else "neither"
    ax.figure.colorbar(mesh, ax=ax, label=engine.literal(label), extend=beyond)

"""What both estimators report: intervals, warnings, summaries and maps of effects."""

from statistics import NormalDist
from typing import Any

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, InputError


class OverlapWarning(UserWarning):
    """Few rows or none inform part of what was asked for."""


class BiasWarning(UserWarning):
    """The bias may be as large as the standard error, so intervals may cover too seldom."""


class Summary(str):
    """Text that a notebook or a prompt shows as it prints."""

    def __repr__(self) -> str:
        return str(self)


def normal_quantile(level: float) -> float:
    if not (isinstance(level, float | int) and 0 < level < 1):
        raise InputError(f"level is {level!r}; it must lie between 0 and 1, such as 0.95.")
    return NormalDist().inv_cdf(0.5 + level / 2)


def intervals(estimate: Any, se: Any, level: float) -> dict[str, Any]:
    reach = normal_quantile(level) * se
    return {"estimate": estimate, "se": se, "lower": estimate - reach, "upper": estimate + reach}


def standard_errors(variance: Array) -> Array:
    return np.asarray(np.sqrt(np.maximum(variance, 0)))


def draw_surface(ax: Any, x: Array, y: Array, effects: Array, label: str) -> None:
    """A map of `effects`, shaped (y, x), that is white at zero and grey without an estimate."""
    reach = np.abs(np.nan_to_num(effects)).max() or 1.0
    ax.set_facecolor("0.8")
    mesh = ax.pcolormesh(x, y, effects, cmap="RdBu_r", vmin=-reach, vmax=reach, shading="nearest")
    ax.figure.colorbar(mesh, ax=ax, label=engine.literal(label))

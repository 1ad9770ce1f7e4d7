"""Plots of a fitted `LocalPCE`."""

from typing import Any

import numpy as np
import pandas as pd

from streamsvd import engine
from streamsvd.engine import Array, InputError

from ..reporting import draw_surface, fit_view
from .copulas import Copula
from .fit import PrincipalEffects
from .joint import SAME_STRATUM, effects_at

# A standard error this many times the median sets no limit to an axis or to the colours.
_DWARFING = 5
_FAILED = {"marker": "x", "color": "black", "s": 60, "zorder": 3, "label": "fails a check"}


def surface(fit: PrincipalEffects, copula: Copula | None, ax: Any) -> Any:
    frames = _by_copula(fit, fit.effects)
    name = next(iter(frames)) if copula is None else str(copula)
    if name not in frames:
        raise InputError(f"{name} was not fitted; these were: {', '.join(frames)}.")
    strata = frames[name].drop_duplicates(["m1", "m0"])
    grid = strata.pivot(index="m1", columns="m0", values="estimate")
    if min(grid.shape) < 2:
        raise InputError("A surface needs a grid of strata. Fit without `strata` to get one.")
    ax = engine.axes_or_new(ax)
    reach = strata.estimate[strata.se <= _DWARFING * strata.se.median()].abs().max()
    draw_surface(
        ax, grid.columns.to_numpy(), grid.index.to_numpy(), grid.to_numpy(), _label(fit), reach
    )
    if (failed := strata[_failed(fit, strata)]).size:
        ax.scatter(failed.m0, failed.m1, **_FAILED)
        ax.legend()
    ax.axline((grid.columns[0],) * 2, slope=1, color="0.3", linestyle=":", linewidth=1)
    ax.set(xlabel=_axis(fit, "m0"), ylabel=_axis(fit, "m1"), title=f"Copula {name}")
    return ax


def dissociative(fit: PrincipalEffects, uniform: bool, ax: Any) -> Any:
    chosen = fit.effects[_same(fit.effects.m1, fit.effects.m0, fit)]
    if chosen.empty:
        raise InputError("No fitted stratum has m1 = m0. Add some to `strata`.")
    ax = _slice(fit, chosen, uniform, ax)
    ax.set(
        xlabel=engine.literal(f"{fit.intermediate} in either arm (m1 = m0)"), title="Dissociative"
    )
    return ax


def associative(fit: PrincipalEffects, m0: float | None, uniform: bool, ax: Any) -> Any:
    effects = fit.effects
    if m0 is None:
        commonest = effects.m0.mode()
        m0 = commonest[len(commonest) // 2]
    chosen = effects[_same(effects.m0, m0, fit)]
    if chosen.empty:
        fitted = ", ".join(f"{value:g}" for value in np.unique(effects.m0))
        raise InputError(f"No fitted stratum has m0 = {m0:g}; these do: {fitted}.")
    ax = _slice(fit, chosen, uniform, ax)
    ax.axvline(m0, color="0.3", linestyle=":", linewidth=1)
    ax.set(xlabel=_axis(fit, "m1"), title=f"Associative, m0 = {m0:.4g}")
    return ax


def overlap(fit: PrincipalEffects, ax: Any) -> Any:
    ax = engine.axes_or_new(ax)
    for arm in ("control", "treated"):
        ax.stairs(fit.overlap[arm], np.linspace(0, 1, 101), fill=True, alpha=0.5, label=arm)
    ax.set(xlabel=engine.literal(f"propensity of {fit.treatment}"), ylabel="rows", title="Overlap")
    ax.legend()
    return ax


def _slice(fit: PrincipalEffects, chosen: pd.DataFrame, uniform: bool, ax: Any) -> Any:
    """With `uniform`, the band is over the strata that are drawn."""
    ax = engine.axes_or_new(ax)
    chosen = effects_at(fit, chosen.drop_duplicates(["m1", "m0"]), fit.level, uniform)
    ax.axhline(0, color="0.3", linewidth=0.8)
    frames = _by_copula(fit, chosen.sort_values("m1", kind="stable"))
    nudge = 0.012 * np.ptp(chosen.m1.to_numpy())  # keeps the copulas' intervals apart
    marked: list[tuple[float, float]] = []
    for position, (name, frame) in enumerate(frames.items()):
        x = frame.m1 + nudge * (position - (len(frames) - 1) / 2)
        reach = frame.upper - frame.estimate
        ax.errorbar(x, frame.estimate, reach, marker="o", markersize=4, capsize=2, label=name)
        failed = _failed(fit, frame)
        marked += zip(x[failed], frame.estimate[failed], strict=True)
    if marked:
        ax.scatter(*zip(*marked, strict=True), **_FAILED)
    fit_view(ax, chosen[~(chosen.se > _DWARFING * chosen.se.median())])
    kind = "uniform band" if uniform else "interval"
    ax.set_ylabel(engine.literal(f"{_label(fit)}, {100 * fit.level:g}% {kind}"))
    ax.legend(title="copula")
    return ax


def _failed(fit: PrincipalEffects, effects: Any) -> Array:
    return np.asarray(fit.diagnostics.failed[effects.index] != "")


def _by_copula(fit: PrincipalEffects, effects: Any) -> dict[str, Any]:
    if "copula" not in effects:
        return {str(fit.copulas[0]): effects}
    return dict(list(effects.groupby("copula", sort=False)))


def _same(left: Any, right: Any, fit: PrincipalEffects) -> Array:
    return np.asarray(np.abs(left - right) <= SAME_STRATUM * fit.bandwidth)


def _label(fit: PrincipalEffects) -> str:
    return f"{fit.estimand} effect on {fit.outcome}"


def _axis(fit: PrincipalEffects, which: str) -> str:
    return engine.literal(
        f"{fit.intermediate} if {'treated' if which == 'm1' else 'not treated'} ({which})"
    )

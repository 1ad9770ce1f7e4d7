"""Plots of a fitted `LocalPCE`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array
from streamsvd.plotting import axes_or_new, literal

from .copulas import Copula

if TYPE_CHECKING:
    from .estimator import LocalPCE


def draw_surface(ax: Any, x: Array, y: Array, effects: Array, label: str) -> None:
    """A map of `effects`, shaped (y, x), that is white at zero and grey without an estimate."""
    reach = np.abs(np.nan_to_num(effects)).max() or 1.0
    ax.set_facecolor("0.8")
    mesh = ax.pcolormesh(x, y, effects, cmap="RdBu_r", vmin=-reach, vmax=reach, shading="nearest")
    ax.figure.colorbar(mesh, ax=ax, label=literal(label))


def surface(model: "LocalPCE", copula: Copula | None, ax: Any) -> Any:
    frames = _by_copula(model, model.effects_)
    name = next(iter(frames)) if copula is None else str(copula)
    if name not in frames:
        raise InputError(f"{name} was not fitted; these were: {', '.join(frames)}.")
    grid = (
        frames[name]
        .drop_duplicates(["m1", "m0"])
        .pivot(index="m1", columns="m0", values="estimate")
    )
    if min(grid.shape) < 2:
        raise InputError("A surface needs a grid of strata. Fit without `strata` to get one.")
    ax = axes_or_new(ax)
    draw_surface(ax, grid.columns.to_numpy(), grid.index.to_numpy(), grid.to_numpy(), _label(model))
    ax.axline((grid.columns[0],) * 2, slope=1, color="0.3", linestyle=":", linewidth=1)
    ax.set(xlabel=_axis(model, "m0"), ylabel=_axis(model, "m1"), title=f"Copula {name}")
    return ax


def dissociative(model: "LocalPCE", ax: Any) -> Any:
    effects = model.effects_
    chosen = effects[_same(effects.m1, effects.m0, model)]
    if chosen.empty:
        raise InputError("No fitted stratum has m1 = m0. Add some to `strata`.")
    ax = _slice(model, chosen, ax)
    ax.set(xlabel=literal(f"{model.intermediate_} in either arm (m1 = m0)"), title="Dissociative")
    return ax


def associative(model: "LocalPCE", m0: float | None, ax: Any) -> Any:
    effects = model.effects_
    if m0 is None:
        commonest = effects.m0.mode()
        m0 = commonest[len(commonest) // 2]
    chosen = effects[_same(effects.m0, m0, model)]
    if chosen.empty:
        fitted = ", ".join(f"{value:g}" for value in np.unique(effects.m0))
        raise InputError(f"No fitted stratum has m0 = {m0:g}; these do: {fitted}.")
    ax = _slice(model, chosen, ax)
    ax.axvline(m0, color="0.3", linestyle=":", linewidth=1)
    ax.set(xlabel=_axis(model, "m1"), title=f"Associative, m0 = {m0:.4g}")
    return ax


def overlap(model: "LocalPCE", ax: Any) -> Any:
    ax = axes_or_new(ax)
    for arm in ("control", "treated"):
        ax.stairs(model.overlap_[arm], np.linspace(0, 1, 101), fill=True, alpha=0.5, label=arm)
    ax.set(xlabel=literal(f"propensity of {model.treatment_}"), ylabel="rows", title="Overlap")
    ax.legend()
    return ax


def _slice(model: "LocalPCE", chosen: Any, ax: Any) -> Any:
    ax = axes_or_new(ax)
    ax.axhline(0, color="0.3", linewidth=0.8)
    frames = _by_copula(model, chosen.sort_values("m1", kind="stable"))
    nudge = 0.012 * np.ptp(chosen.m1.to_numpy())  # keeps the copulas' intervals apart
    for position, (name, frame) in enumerate(frames.items()):
        x = frame.m1 + nudge * (position - (len(frames) - 1) / 2)
        reach = frame.upper - frame.estimate
        ax.errorbar(x, frame.estimate, reach, marker="o", markersize=4, capsize=2, label=name)
    ax.set_ylabel(literal(f"{_label(model)}, {100 * model.level:g}% interval"))
    ax.legend(title="copula")
    return ax


def _by_copula(model: "LocalPCE", effects: Any) -> dict[str, Any]:
    if "copula" not in effects:
        return {str(model.copula): effects}
    return dict(list(effects.groupby("copula", sort=False)))


def _same(left: Any, right: Any, model: "LocalPCE") -> Array:
    return np.asarray(np.abs(left - right) <= 1e-3 * model.bandwidth_)


def _label(model: "LocalPCE") -> str:
    return f"{model.estimand_} effect on {model.outcome_}"


def _axis(model: "LocalPCE", which: str) -> str:
    return literal(
        f"{model.intermediate_} if {'treated' if which == 'm1' else 'not treated'} ({which})"
    )

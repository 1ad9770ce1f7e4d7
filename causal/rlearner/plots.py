"""Plots of a fitted `RLearner`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from streamsvd import engine
from streamsvd.engine import Array, InputError

from ..data.rows import Level, describe_group
from ..reporting import draw_surface, fit_view
from .joint import level_of_band
from .queries import Question, as_frame, row_effects, row_predictions, without_overlap_warnings
from .support import Extent
from .surface import Effects, Surface
from .typical import MOST_CURVES, typical_rows

_LEGEND_INSIDE = 4


def curves(effects: Effects, x: Any, level: float, uniform: bool, ax: Any) -> Any:
    """What is extrapolated, or far less sure than the rest, is dotted and sets no limit."""
    rows = as_frame(x)
    if x is None:
        rows = pd.concat(typical_rows(effects).values(), ignore_index=True)
    elif not isinstance(rows, pd.DataFrame) or len(rows) > MOST_CURVES:
        raise InputError(f"Give a DataFrame or dict of at most {MOST_CURVES} rows, one a curve.")
    grid, extent = effects.dose_grid, _largest(effects, {})[1].support.dose
    if extent.bins.degree == 2:  # a band closes at the reference
        grid = sorted({*grid, effects.reference})
    question = Question(rows if rows.shape[1] else rows.assign(row=0.0), None, grid)
    with without_overlap_warnings():
        each = level_of_band(effects, question, level) if uniform else level
        found = row_effects(effects, question, each)
    atoms = {atom for fit in effects.surfaces.values() for atom in fit.support.dose.bins.atoms}
    apart = np.array([extent.bins.degree < 2 or dose in atoms for dose in grid])
    ax = engine.axes_or_new(ax, figsize=(6.4 + 2 * (len(rows) > _LEGEND_INSIDE), 4.8))
    along = _positions(extent, grid, ax.xaxis)
    ax.axhline(0, color="0.3", linewidth=0.8)
    found["sure"] = _is_sure(found)
    varying = [name for name in effects.columns if len(rows) == 1 or rows[name].nunique() > 1]
    for (row, curve), color in zip(found.groupby("row"), _colors(len(rows)), strict=True):
        label = _listed({name: rows[name].iloc[row] for name in varying})
        style: dict[str, Any] = {"color": color, "label": label}
        if not apart.all():
            smooth, t = curve[~apart], along[~apart]
            solid = smooth[["estimate", "lower", "upper"]].where(smooth.sure, axis=0)
            ax.plot(t, solid.estimate, **style)
            ax.plot(t, smooth.estimate.where(_near(smooth.sure)), color=color, linestyle=":")
            ax.fill_between(t, solid.lower, solid.upper, color=color, alpha=0.2, lw=0)
            del style["label"]
        if apart.any():
            points, nudge = curve[apart], 0.01 * np.ptp(along) * (row - (len(rows) - 1) / 2)
            reach = points.upper - points.estimate
            ax.errorbar(along[apart] + nudge, points.estimate, reach, fmt="o", capsize=2, **style)
    fit_view(ax, found[found.sure])
    kind = "uniform band" if uniform else "interval"
    ax.set_ylabel(engine.literal(f"{_label(effects)}, {100 * level:g}% {kind}"))
    ax.set_title(
        _listed({name: rows[name].iloc[0] for name in effects.columns if name not in varying}),
        wrap=True,
    )
    if len(rows) > _LEGEND_INSIDE and varying:
        columns = 1 + (len(rows) - 1) // MOST_CURVES
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", ncols=columns)
    elif varying:
        ax.legend()
    return ax


def surface(effects: Effects, modifier: str | None, at: Mapping[str, Level], ax: Any) -> Any:
    stratum, fitted = _largest(effects, at)
    if not fitted.support.modifiers:
        raise InputError("A surface needs a modifier that is not a stratum. Use plot_curves().")
    across, along = _extent(fitted, modifier), fitted.support.dose
    held = {x.name: x.typical[0] for x in fitted.support.modifiers} | stratum
    held = {name: value for name, value in (held | dict(at)).items() if name != across.name}
    rows = pd.DataFrame(held | {across.name: across.grid})
    with without_overlap_warnings():
        found = row_predictions(effects, Question(rows, None, along.grid))
    values = found.estimate.mask(found.outside).to_numpy().reshape(len(across.grid), -1)
    ax = engine.axes_or_new(ax)
    x, y = _positions(along, along.grid, ax.xaxis), _positions(across, across.grid, ax.yaxis)
    draw_surface(ax, x, y, values, _label(effects))
    ax.set_title(_listed(held))
    return ax


def overlap(effects: Effects, modifier: str | None, at: Mapping[str, Level], ax: Any) -> Any:
    (stratum, fitted), ax = _largest(effects, at), engine.axes_or_new(ax)
    support = fitted.support
    x, columns = _bins(support.dose, ax.xaxis)
    if support.modifiers:
        across = _extent(fitted, modifier)
        counts = support.tables()[support.modifiers.index(across)] @ columns
        ax.set_facecolor("0.8")
        y, lines = _bins(across, ax.yaxis)
        counts = np.ma.masked_equal(lines.T @ counts, 0)
        mesh = ax.pcolormesh(x, y, counts, norm="log", shading="nearest")
        ax.figure.colorbar(mesh, ax=ax, label="rows (grey: none)")
    else:
        ax.bar(x, support.counts[-1] @ columns, width=0.9 * np.diff(x).min())
        ax.set_ylabel("rows")
    if support.dose.bins.degree:
        ax.axvline(fitted.reference, color="C3", linestyle="--", label="reference")
        ax.legend()
    where = f" where {describe_group(list(stratum), tuple(stratum.values()))}" if stratum else ""
    ax.set_title(engine.literal(f"Overlap{where}"))
    return ax


def _is_sure(found: pd.DataFrame) -> pd.Series:
    """Inside the data, with an error that would not dwarf the estimates and the usual error."""
    inside = found[~found.outside & (found.se > 0)]
    usual = inside.se.median()
    extent = inside.estimate[inside.se <= usual].abs().max()
    return ~found.outside & ~(found.se > max(5 * usual, extent / 3))


def _near(sure: pd.Series) -> Array:
    """Within a few steps of a sure dose, or anywhere on a curve that has none."""
    near = sure.rolling(11, center=True, min_periods=1).max() > 0
    return np.asarray(near | (not sure.any()))


def _colors(count: int) -> list[Any]:
    """The usual ten, and then their pale companions."""
    from matplotlib import colormaps

    return [f"C{n}" if n < 10 else colormaps["tab20"]((2 * n + n // 10) % 20) for n in range(count)]


def _largest(effects: Effects, at: Mapping[str, Level]) -> tuple[dict[str, Level], Surface]:
    """The levels and the fit of the stratum with the most rows among those that agree with `at`."""
    matching = [
        (dict(zip(effects.strata, key, strict=True)), fitted)
        for key, fitted in effects.surfaces.items()
        if key == tuple(map(at.get, effects.strata, key))
    ]
    if not matching or not set(at) <= set(effects.columns):
        raise InputError(f"at={dict(at)!r} does not match the fit's modifiers and strata.")
    return max(matching, key=lambda pair: pair[1].support.counts[-1].sum())


def _extent(fitted: Surface, modifier: str | None) -> Extent:
    for extent in fitted.support.modifiers:
        if modifier in (None, extent.name):
            return extent
    names = ", ".join(extent.name for extent in fitted.support.modifiers)
    raise InputError(f"modifier is {modifier!r}; choose from {names}.")


def _positions(extent: Extent, values: Any, axis: Any) -> Any:
    """Where `values` go on a Matplotlib axis, which gets its label and any category names."""
    axis.set_label_text(engine.literal(extent.name))
    if extent.bins.degree:
        if extent.bins.size == 2:
            axis.set_ticks(extent.bins.knots)
        return np.array(values)
    axis.set_ticks(range(len(values)), [engine.literal(_short(value)) for value in values])
    return np.arange(len(values))


def _bins(extent: Extent, axis: Any) -> tuple[Any, Any]:
    """The bins' centres, and the matrix that adds each atom's count to any bin around it."""
    if extent.bins.degree < 2:
        return _positions(extent, extent.bins.knots, axis), np.eye(extent.n_bins)
    edges, (low, high) = np.array(extent.bins.knots), extent.limits
    centres = (edges[1:] + edges[:-1]) / 2
    homes = [
        centres[np.searchsorted(edges[1:-1], atom)] if low <= atom <= high else atom
        for atom in extent.bins.atoms
    ]
    shown, slots = np.unique([*centres, *homes], return_inverse=True)
    return _positions(extent, shown, axis), np.eye(len(shown))[slots]


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _listed(values: Mapping[str, Any]) -> str:
    return engine.literal(", ".join(f"{name} = {_short(value)}" for name, value in values.items()))


def _label(effects: Effects) -> str:
    return f"effect on {effects.outcome} against {_short(effects.reference)}"

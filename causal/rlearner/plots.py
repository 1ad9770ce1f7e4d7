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
from .surface import Effects, Measure, Surface
from .typical import MOST_CURVES, typical_curves

_LEGEND_INSIDE, _MOST_IN_TITLE = 4, 3


def curves(effects: Effects, x: Any, measure: Measure, level: float, uniform: bool, ax: Any) -> Any:
    """What is extrapolated, or far less sure than the rest, has no band and sets no limit."""
    rows = typical_curves(effects, None, measure).x if x is None else as_frame(x)
    rows = pd.DataFrame({"row": [0.0]}) if rows is None else rows
    if not isinstance(rows, pd.DataFrame) or len(rows) > MOST_CURVES:
        raise InputError(f"Give a DataFrame or dict of at most {MOST_CURVES} rows, one a curve.")
    grid, extent = effects.dose_grid, _largest(effects, {})[1].support.dose
    if extent.bins.degree == 2:  # a band closes at the reference
        grid = sorted({*grid, effects.reference})
    question = Question(rows, None, grid, measure)
    with without_overlap_warnings():
        each = level_of_band(effects, question, level) if uniform else level
        found = row_effects(effects, question, each)
    found["sure"] = _is_sure(found)
    what = _label(effects) if measure == "effect" else f"slope of {effects.outcome}"
    label = engine.literal(f"{what}, {100 * level:g}% {'uniform band' if uniform else 'interval'}")
    if not np.iterable(ax):
        ax = engine.axes_or_new(ax, figsize=(6.4 + 2 * (len(rows) > _LEGEND_INSIDE), 4.8))
        _draw_curves(ax, effects, rows, found, measure)
        ax.set_ylabel(label)
        return ax
    strata = rows.groupby(effects.strata or np.zeros(len(rows)), sort=False).indices.values()
    if len(axes := np.array(ax).ravel()) < len(strata):
        raise InputError(f"ax has {len(axes)} axes, but these curves are of {len(strata)} strata.")
    for own, members in zip(axes, strata, strict=False):
        _draw_curves(own, effects, rows.iloc[members], found[found.row.isin(members)], measure)
    axes[0].figure.supylabel(label, fontsize="medium")
    return ax


def _draw_curves(
    ax: Any, effects: Effects, rows: pd.DataFrame, found: pd.DataFrame, measure: Measure
) -> None:
    """`found` has the curve of each of the `rows` in turn."""
    extent, count = _largest(effects, {})[1].support.dose, len(rows)
    along = _positions(extent, found.t[: len(found) // count], ax.xaxis)
    # Intervals at separate doses are moved apart, so that none hides another.
    nudge = np.ptp(along) * min(0.02, 0.2 / count) * (extent.bins.degree < 2)
    ax.axhline(0, color="0.3", linewidth=0.8)
    varying = [name for name in effects.columns if rows[name].nunique() > 1]
    for row, (_, curve) in enumerate(found.groupby("row")):
        curve = curve.assign(along=along + nudge * (row - (count - 1) / 2))
        values = {name: rows[name].iloc[row] for name in effects.columns}
        label = _listed({name: values[name] for name in varying})
        label += "" if (curve.sure & (curve.se > 0)).any() else " (too few rows)"
        fitted = effects.surfaces.get(tuple(values[name] for name in effects.strata))
        atoms = fitted.support.dose.bins.atoms if fitted and measure == "effect" else ()
        apart = curve.t.isin(atoms) | (extent.bins.degree < 2)
        _draw_curve(ax, curve[~apart], curve[apart], _color(row), label)
    fit_view(ax, found[found.sure])
    held = [name for name in effects.columns if name not in varying]
    title = _listed({name: rows[name].iloc[0] for name in held[:_MOST_IN_TITLE]})
    ax.set_title(title + ", ..." * (len(held) > _MOST_IN_TITLE), fontsize="medium")
    if count > _LEGEND_INSIDE and varying:
        columns = 1 + (count - 1) // 20
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", ncols=columns)
    elif any(ax.get_legend_handles_labels()[1]):
        ax.legend(fontsize="small")


def _draw_curve(
    ax: Any, smooth: pd.DataFrame, points: pd.DataFrame, color: Any, label: str
) -> None:
    """The part that is not sure is dotted, or has hollow markers."""
    if len(smooth):
        solid = smooth[["estimate", "lower", "upper"]].where(smooth.sure, axis=0)
        ax.plot(smooth.along, solid.estimate, color=color, label=label)
        ax.plot(smooth.along, smooth.estimate.where(_near(smooth.sure)), color=color, linestyle=":")
        ax.fill_between(smooth.along, solid.lower, solid.upper, color=color, alpha=0.2, lw=0)
    if len(points):
        sure, unsure = points[points.sure], points[~points.sure]
        style = {"color": color, "markersize": 4 if len(smooth) else 6}
        named = None if len(smooth) else label
        reach = sure.upper - sure.estimate
        ax.errorbar(sure.along, sure.estimate, reach, fmt="o", capsize=2, label=named, **style)
        ax.plot(unsure.along, unsure.estimate, "o", fillstyle="none", **style)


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
        sure = _is_sure(row_effects(effects, Question(rows, None, along.grid), 0.95))
    values = found.estimate.mask(found.outside).to_numpy().reshape(len(across.grid), -1)
    ax = engine.axes_or_new(ax)
    x, y = _positions(along, along.grid, ax.xaxis), _positions(across, across.grid, ax.yaxis)
    draw_surface(ax, x, y, values, _label(effects), found.estimate[sure].abs().max())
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
    """Within a few steps of a sure dose."""
    return np.asarray(sure.rolling(7, center=True, min_periods=1).max() > 0)


def _color(position: int) -> Any:
    """The usual ten, and then their pale companions."""
    from matplotlib import colormaps

    return f"C{position}" if position % 20 < 10 else colormaps["tab20"]((2 * position + 1) % 20)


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

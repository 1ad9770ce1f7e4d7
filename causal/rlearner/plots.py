"""Plots of a fitted `RLearner`, and the typical rows that they and its summary show."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from streamsvd import engine
from streamsvd.engine import InputError

from ..data.rows import Level, describe_group
from ..reporting import OverlapWarning, draw_surface
from .queries import as_frame, row_effects
from .support import Extent
from .surface import Effects, Surface

_MOST_CURVES = 10


def typical_rows(effects: Effects) -> pd.DataFrame:
    """Each stratum at its medians; with one stratum, the first modifier low, middling and high."""
    rows = []
    for key, fitted in effects.surfaces.items():
        extents = fitted.support.modifiers
        row = dict(zip(effects.strata, key, strict=True)) | {x.name: x.typical[0] for x in extents}
        varied = extents[0].typical[:3] if extents and len(effects.surfaces) == 1 else ()
        rows += [row | {extents[0].name: value} for value in sorted(varied)] or [row]
    return pd.DataFrame(rows, index=range(len(rows)))


def typical_effects(effects: Effects, reference: Level, level: float) -> pd.DataFrame:
    doses = [dose for dose in effects.dose_grid if dose != reference]
    if len(doses) > 12:
        doses = sorted(_largest(effects, {})[1].support.dose.typical[:3])
        doses = [dose for dose in doses if dose != reference] or effects.dose_grid[50:51]
    rows = typical_rows(effects)
    found = _quietly(effects, rows, doses, level).rename(columns={"t": effects.treatment})
    shown = rows.iloc[np.repeat(rows.index, len(doses))].reset_index(drop=True)
    return pd.concat([shown, found.drop(columns="row")], axis=1)


def curves(effects: Effects, reference: Level, x: Any, level: float, ax: Any) -> Any:
    rows = typical_rows(effects).head(_MOST_CURVES) if x is None else as_frame(x)
    if not isinstance(rows, pd.DataFrame) or len(rows) > _MOST_CURVES:
        raise InputError(f"Give a DataFrame or dict of at most {_MOST_CURVES} rows, one a curve.")
    grid, extent = effects.dose_grid, _largest(effects, {})[1].support.dose
    found, ax = _quietly(effects, rows, grid, level), engine.axes_or_new(ax)
    atoms = {atom for fit in effects.surfaces.values() for atom in fit.support.dose.bins.atoms}
    apart = np.array([extent.bins.degree < 2 or dose in atoms for dose in grid])
    along = _positions(extent, grid, ax.xaxis)
    ax.axhline(0, color="0.3", linewidth=0.8)
    for row, curve in found.groupby("row"):
        label = _listed({name: rows[name].iloc[row] for name in effects.columns})
        style: dict[str, Any] = {"color": f"C{row}", "label": label}
        if not apart.all():
            smooth, t = curve[~apart], along[~apart]
            solid = smooth.mask(smooth.outside, axis=0)
            ax.plot(t, solid.estimate, **style)
            ax.plot(t, smooth.estimate, color=style["color"], linestyle=":")
            ax.fill_between(t, solid.lower, solid.upper, color=style["color"], alpha=0.2, lw=0)
            del style["label"]
        if apart.any():
            points, nudge = curve[apart], 0.01 * np.ptp(along) * (row - (len(rows) - 1) / 2)
            reach = points.upper - points.estimate
            ax.errorbar(along[apart] + nudge, points.estimate, reach, fmt="o", capsize=2, **style)
    ax.set_ylabel(engine.literal(f"{_label(effects, reference)}, {100 * level:g}% interval"))
    if effects.columns:
        ax.legend()
    return ax


def surface(
    effects: Effects, reference: Level, modifier: str | None, at: Mapping[str, Level], ax: Any
) -> Any:
    stratum, fitted = _largest(effects, at)
    if not fitted.support.modifiers:
        raise InputError("A surface needs a modifier that is not a stratum. Use plot_curves().")
    across, along = _extent(fitted, modifier), fitted.support.dose
    held = {x.name: x.typical[0] for x in fitted.support.modifiers} | stratum
    held = {name: value for name, value in (held | dict(at)).items() if name != across.name}
    found = _quietly(effects, pd.DataFrame(held | {across.name: across.grid}), along.grid, None)
    values = found.estimate.mask(found.outside).to_numpy().reshape(len(across.grid), -1)
    ax = engine.axes_or_new(ax)
    x, y = _positions(along, along.grid, ax.xaxis), _positions(across, across.grid, ax.yaxis)
    draw_surface(ax, x, y, values, _label(effects, reference))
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


def _quietly(effects: Effects, rows: pd.DataFrame, grid: Any, level: float | None) -> Any:
    with warnings.catch_warnings():  # the flags are shown instead
        warnings.simplefilter("ignore", OverlapWarning)
        return row_effects(
            effects, rows if rows.shape[1] else rows.assign(row=0.0), None, grid, level
        )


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


def _label(effects: Effects, reference: Level) -> str:
    return f"effect on {effects.outcome} against {_short(reference)}"

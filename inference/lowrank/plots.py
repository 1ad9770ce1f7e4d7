"""Plots for `MatrixCompletion` and `PCA`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array

# The colours of the palette tab20.
_MOST_GROUPS = 20


def plot_calibration(coverage: Mapping[float, float], n_entries: int, ax: Any = None) -> Any:
    ax = engine.axes_or_new(ax, figsize=(4.6, 4.4))
    grid = np.linspace(0, 1, 101)
    reach = 1.96 * np.sqrt(grid * (1 - grid) / n_entries)
    label = "exact, within sampling error"
    ax.fill_between(grid, grid - reach, grid + reach, color="0.8", label=label)
    ax.plot(grid, grid, color="0.6", linewidth=0.8)
    ax.plot(list(coverage), list(coverage.values()), "o", label=f"{n_entries:,} held-out entries")
    ax.set(xlim=(0, 1.02), ylim=(0, 1.02), xlabel="stated level", ylabel="share covered")
    ax.legend(loc="upper left", frameon=False)
    return ax


def plot_explained_variance(ratios: Array, ax: Any = None) -> Any:
    ax = engine.axes_or_new(ax, figsize=(5.6, 3.8))
    numbers = np.arange(len(ratios))
    ax.bar(numbers, ratios, label="each")
    ax.plot(numbers, np.cumsum(ratios), ".-", color="C1", label="cumulative")
    ax.set(xlabel="component", ylabel="share of variance", xlim=(-0.6, len(ratios) - 0.4))
    ax.locator_params(axis="x", nbins=6, integer=True, min_n_ticks=1)
    ax.xaxis.set_major_formatter(lambda at, _: f"pc_{round(at)}")
    ax.yaxis.set_major_formatter("{x:.0%}")
    ax.legend(frameon=False)
    return ax


def strongest_features(loadings: Array, count: int) -> Array:
    """The positions of `count` features: each component's largest in turn, grouped by component."""
    sizes = np.abs(loadings)
    in_turn = np.argsort(-sizes, axis=0, kind="stable")[:count].ravel()
    chosen = in_turn[np.sort(np.unique(in_turn, return_index=True)[1])[:count]]
    homes = sizes[chosen].argmax(axis=1)
    return np.asarray(chosen[np.lexsort((-loadings[chosen, homes], homes))])


def plot_loadings(loadings: Array, names: Array, titles: list[str], ax: Any = None) -> Any:
    """A grid with a row for each feature and a column for each component."""
    ax = engine.axes_or_new(ax, figsize=(3.2 + 0.6 * len(titles), 1.4 + 0.22 * len(names)))
    reach = np.abs(loadings).max() or 1
    grid = ax.imshow(loadings, cmap="RdBu_r", vmin=-reach, vmax=reach, aspect="auto")
    ax.set_xticks(range(len(titles)), titles, fontsize="small")
    ax.set_yticks(range(len(names)), map(engine.literal, names), fontsize="small")
    ax.set(xlabel="component, and its share of variance")
    ax.figure.colorbar(grid, ax=ax, label="loading")
    return ax


def plot_scores(points: Array, titles: list[str], groups: Array | None, ax: Any = None) -> Any:
    """Scores coloured by category, or along a scale if `groups` are many numbers."""
    import pandas as pd

    ax = engine.axes_or_new(ax, figsize=(5.6, 4.4))
    style = {"s": float(np.clip(12_000 / len(points), 2, 20)), "alpha": 0.7, "linewidths": 0}
    if groups is None:
        ax.scatter(*points.T, **style)
    elif groups.dtype.kind in "iuf" and len(np.unique(groups)) > _MOST_GROUPS:
        ax.figure.colorbar(ax.scatter(*points.T, c=groups, **style), ax=ax)
    else:
        codes, names = pd.factorize(groups, sort=True, use_na_sentinel=False)
        colours = "tab10" if len(names) <= 10 else "tab20"
        top = 10 if len(names) <= 10 else _MOST_GROUPS
        dots = ax.scatter(
            *points.T, c=codes % top, cmap=colours, vmin=-0.5, vmax=top - 0.5, **style
        )
        if len(names) <= _MOST_GROUPS:
            handles = dots.legend_elements(num=None)[0]
            ax.legend(
                handles,
                map(engine.literal, names),
                loc="upper left",
                bbox_to_anchor=(1, 1),
                frameon=False,
            )
    ax.set(xlabel=titles[0], ylabel=titles[1])
    return ax

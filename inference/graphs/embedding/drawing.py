"""The picture of an embedding: a sample of its nodes, on axes that spread them out."""

from typing import Any

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, InputError, Panel

# More points would only hide each other, and t-SNE takes long for each.
_MOST_POINTS, _MOST_MAPPED = 20_000, 5_000
# Those of the palette tab20.
_MOST_COLOURS = 20
# An axis turns logarithmic if three quarters of the nodes lie within this share of the farthest.
_SPECK = 0.05


def sample(n_nodes: int, wanted: Array, mapped: bool) -> Array:
    """Distinct positions: some at random, and then the rest of those `wanted`."""
    count = min(n_nodes, _MOST_MAPPED if mapped else _MOST_POINTS)
    chosen = np.random.default_rng(0).choice(n_nodes, count, replace=False)
    return np.concatenate([chosen, np.setdiff1d(wanted, chosen)])


def labels_of(labels: Any, ids: Panel, positions: Array) -> Array:
    """The labels of some nodes, from a Series indexed by id or from one for each node."""
    if hasattr(labels, "reindex") and not engine.is_counted(labels.index):
        labels = labels.reindex(engine.take_rows(ids, positions))
        if labels.isna().all():
            raise InputError("The index of labels holds none of the graph's ids.")
        return np.asarray(labels.to_numpy())
    if len(labels) != ids.shape[0]:
        raise InputError(f"labels has {len(labels)} entries for {ids.shape[0]} nodes.")
    return engine.take_rows(engine.as_panel(labels), positions)


def plot_points(
    points: Array,
    plane: list[int] | None,
    labels: Array | None = None,
    ellipses: dict[str, Array] | None = None,
    level: float = 0.95,
    names: dict[int, Any] | None = None,
    ax: Any = None,
) -> Any:
    """Two dimensions of `points`, or without a `plane` a map of all. `names` are keyed by row."""
    ax = engine.axes_or_new(ax)
    if plane is None:
        points = _map(points)
        ax.set(xticks=[], yticks=[], xlabel="t-SNE map: only nearness has meaning")
    else:
        points = points[:, plane]
        for axis, dimension, values in zip("xy", plane, points.T, strict=True):
            _scale_axis(ax, axis, f"x_{dimension}", np.abs(values))
    _scatter(ax, points, labels)
    ax.autoscale_view()
    _draw_ellipses(ax, ellipses or {}, level)
    for row, name in (names or {}).items():
        ax.plot(*points[row], "k.", markersize=5)
        ax.annotate(engine.literal(name), points[row], (3, 3), textcoords="offset points", size=8)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    return ax


def _map(points: Array) -> Array:
    from sklearn.manifold import TSNE

    perplexity = min(30, (len(points) - 1) / 3)
    return np.asarray(
        TSNE(perplexity=perplexity, max_iter=500, random_state=0).fit_transform(points)
    )


def _scale_axis(ax: Any, axis: str, title: str, sizes: Array) -> None:
    farthest = sizes.max()
    lower, upper = np.quantile(sizes, [0.4, 0.75])
    if upper < _SPECK * farthest:
        # Below a hundred-thousandth of the farthest, coordinates are the solver's error.
        linear = 10 ** np.ceil(np.log10(max(lower, 1e-5 * farthest)))
        getattr(ax, f"set_{axis}scale")("symlog", linthresh=linear)
        ax.tick_params(axis=axis, labelsize=8)
        title += f" (logarithmic beyond ±{linear:g})"
    ax.set(**{f"{axis}label": title})


def _scatter(ax: Any, points: Array, labels: Array | None) -> None:
    """The commonest labels have a colour each, and the rest are grey."""
    import pandas as pd
    from matplotlib import colormaps

    given = np.zeros(len(points)) if labels is None else labels
    groups, names = pd.factorize(given, sort=True)
    counts = np.bincount(groups[groups >= 0], minlength=len(names))
    palette = np.array(colormaps["tab20"](np.r_[0:20:2, 1:20:2]))
    if len(names) > _MOST_COLOURS or (groups < 0).any():
        palette = palette[np.ptp(palette[:, :3], axis=1) > 0]
    coloured = np.sort(np.argsort(-counts, kind="stable")[: len(palette)])
    colours = np.tile([0.75, 0.75, 0.75, 1], (len(names) + 1, 1))
    colours[coloured] = palette[: len(coloured)]
    size = float(np.clip(15_000 / len(points), 2, 20))
    ax.scatter(*points.T, size, colours[groups], alpha=0.7, lw=0, rasterized=True)
    if labels is not None:
        for group in coloured:
            ax.plot([], [], "o", c=colours[group], label=engine.literal(names[group]))
        if not np.isin(groups, coloured).all():
            ax.plot([], [], "o", c=colours[-1], label="other")


def _draw_ellipses(ax: Any, ellipses: dict[str, Array], level: float) -> None:
    """As polygons, which bend with a logarithmic axis."""
    from matplotlib.patches import Polygon

    turn = np.linspace(0, 2 * np.pi, 720)
    for number, (x, y, width, height, angle) in enumerate(zip(*ellipses.values(), strict=True)):
        upright = (width * np.cos(turn) + 1j * height * np.sin(turn)) / 2
        outline = complex(x, y) + upright * np.exp(1j * np.radians(angle))
        label = None if number else f"{100 * level:g}% ellipses"
        ax.add_patch(Polygon(np.c_[outline.real, outline.imag], fill=False, lw=0.8, label=label))
        ax.plot(x, y, "k.", markersize=3)

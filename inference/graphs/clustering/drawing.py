"""A picture of the graph of the clusters."""

from typing import Any

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array

from .results import Communities

# Between these numbers, clusters are shown down to a share of the size of the largest.
_LEAST_SHOWN, _MOST_SHOWN, _LEAST_SHARE = 20, 60, 0.02
_LINKS_A_CLUSTER, _MOST_COLOURS = 3, 9
_STEPS = 400
# Radii, where the distance between linked clusters is about 1.
_LARGEST, _SMALLEST = 0.5, 0.11


def plot_clusters(found: Communities, ax: Any = None) -> Any:
    """The largest clusters, each with its heaviest links, coloured by the next coarser level."""
    ax = engine.axes_or_new(ax, figsize=(8, 7))
    from matplotlib import colormaps
    from matplotlib.collections import LineCollection
    from matplotlib.patches import Circle

    visible = np.count_nonzero(found.sizes >= _LEAST_SHARE * found.sizes[0])
    sizes = found.sizes[: np.clip(visible, _LEAST_SHOWN, _MOST_SHOWN)]
    links = _heaviest_links(np.abs(found.clusters.leading(len(sizes))))
    radii = np.maximum(_LARGEST * np.sqrt(sizes / sizes[0]), _SMALLEST)
    places = _layout(links, radii)
    ends = np.argwhere(np.triu(links))
    widths = 0.3 + 6 * links[ends[:, 0], ends[:, 1]]
    ax.add_collection(LineCollection(list(places[ends]), linewidths=widths, colors="0.7", zorder=1))

    above = found.levels.get("coarser_1")
    groups = np.zeros(len(sizes), int) if above is None else above.names[: len(sizes)]
    palette = colormaps["Set3"]
    colours = [palette(at) for at in (4, 5, 6, 3, 2, 0, 7, 9, 11)] + ["0.88"]
    for number, (place, radius) in enumerate(zip(places, radii, strict=True)):
        colour = colours[min(groups[number], _MOST_COLOURS)]
        ax.add_patch(Circle(place, radius, facecolor=colour, edgecolor="0.3", lw=0.6, zorder=2))
        name = found.names[number]
        ax.text(*place, name, ha="center", va="center_baseline", size=5 + 12 * radius, zorder=3)

    title = f"{len(found.sizes):,} cluster{'s' * (len(found.sizes) > 1)}"
    if len(sizes) < len(found.sizes):
        share = sizes.sum() / found.sizes.sum()
        title = f"The {len(sizes)} largest of {title}, with {share:.0%} of the nodes"
    key = f"Area: nodes, {sizes[0]:,} in cluster {found.names[0]}. "
    key += "Lines: each cluster's heaviest links."
    ax.set(title=title, xlabel=key + " Colour: coarser_1." * (above is not None), aspect="equal")
    ax.set(xticks=[], yticks=[], frame_on=False)
    ax.autoscale_view()
    return ax


def _heaviest_links(weights: Array) -> Array:
    """Without direction or loops, as shares of the heaviest."""
    links = (weights + weights.T) * (1 - np.eye(len(weights)))
    kept = np.argsort(np.argsort(-links, axis=1), axis=1) < _LINKS_A_CLUSTER
    return np.asarray(links * (kept | kept.T) / (links.max() or 1))


def _layout(links: Array, radii: Array) -> Array:
    """Links pull, all discs push, and a pull to the middle keeps separate pieces in view."""
    turns = np.arange(len(radii)) * np.pi * (3 - np.sqrt(5))
    places = np.sqrt(np.arange(len(radii)))[:, None] * np.c_[np.cos(turns), np.sin(turns)]
    contact = radii[:, None] + radii + 0.35
    for heat in np.geomspace(1, 0.005, _STEPS):
        offsets = places[:, None] - places
        distances = np.maximum(np.linalg.norm(offsets, axis=2), 1e-3)
        push = 0.6 * contact**2 / distances + 30 * np.maximum(contact - distances, 0)
        pull = 1.5 * np.sqrt(links) * distances
        forces = (offsets * ((push - pull) / distances)[..., None]).sum(axis=1) - 0.5 * places
        places = places + heat * forces / np.maximum(np.linalg.norm(forces, axis=1), 1)[:, None]
    return np.asarray(places)

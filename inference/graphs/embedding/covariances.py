"""Which estimate of the covariances an embedding gets, and the ellipses that they give."""

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, InputError, Panel

from ..graph import Graph
from .options import require_ellipses
from .plugins import plug_in
from .positions import Embedding
from .refits import refit

# The formula holds while the next value is at most this share of the last.
_CLEAR_GAP = 1 / 3
# A great hub makes a gap of its own. Its star fits its edges exactly, so the formula sees no noise.
_MOST_STAR_LIKENESS = 0.5


def chosen_plugin(found: Embedding, plugin: str) -> str:
    """`plugin`, or what ``"auto"`` stands for."""
    require_ellipses(found.options.method, plugin)
    if plugin != "auto":
        return plugin
    clear = abs(found.solve.next_value or 0) <= _CLEAR_GAP * abs(found.solve.values[-1])
    if not clear or found.options.method != "adjacency":
        return "refits"
    return "pooled" if found.star_likeness.max() <= _MOST_STAR_LIKENESS else "refits"


@engine.stage("Estimating covariances")
def covariances(found: Embedding, graph: Graph, plugin: str, side: int) -> dict[str, Panel]:
    """Packed covariances by `key`: of this side, and of the other where that costs no more."""
    values = np.abs(found.solve.values)
    if values[-1] <= 100 * np.finfo(graph.A.dtype).eps * values[0]:
        raise InputError(
            f"The matrix has rank below {len(values)}, so the last dimension is arbitrary and "
            "has no covariance. Lower `n_components`."
        )
    with engine.job("covariance"):
        if plugin == "refits":
            return {key(plugin, -at): panel for at, panel in enumerate(refit(found, graph))}
        return {key(plugin, side): plug_in(found, graph, side, plugin)}


def key(plugin: str, side: int) -> str:
    return f"{'column' if side else 'row'}_covariances_{plugin}"


def ellipse_shapes(centres: Array, matrices: Array, level: float) -> dict[str, Array]:
    """The arguments of matplotlib's `Ellipse`, for points and covariances in a plane."""
    variances, axes = np.linalg.eigh(matrices.astype(float))
    quantile = -2 * np.log1p(-level)  # of chi-square with two degrees of freedom
    height, width = 2 * np.sqrt(quantile * np.maximum(variances, 0)).T
    angle = np.degrees(np.arctan2(axes[:, 1, 1], axes[:, 0, 1])) % 180
    x, y = centres.T
    return {"x": x, "y": y, "width": width, "height": height, "angle": angle}

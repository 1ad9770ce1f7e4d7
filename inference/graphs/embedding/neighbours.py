"""The nearest points to some nodes, from one read of all points."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array

from ...lowrank.lists import Lists
from ...lowrank.sides import Side
from .positions import Embedding

if TYPE_CHECKING:
    import pandas as pd


def nearest(found: Embedding, positions: Array, n: int, side: int, among: int) -> "pd.DataFrame":
    """The `n` nodes of the side `among` that lie nearest to each of these of `side`."""

    def as_side(index: int, asking: bool) -> Side:
        points = found.points[index]
        placed = engine.lazy(lambda rows: np.asarray(rows.any(axis=1)), points)
        panels = {"factors": engine.lazy(partial(_lifted, asking), points), "counts": placed}
        return Side(found.ids[index], panels, dict.fromkeys(panels, np.zeros(())))

    with engine.job("neighbours"):
        lists = Lists(as_side(side, True), as_side(among, False), skips_own=side == among)
        positions = positions[lists.rows.take("counts", positions)]
        table = lists.frame(engine.take_rows(found.ids[side], positions), positions, n)
    table["distance"] = np.sqrt(np.maximum(-2 * table.pop("score"), 0))
    return table.rename(columns={"row": "id", "column": "neighbour"})


def _lifted(asking: bool, points: Array) -> Array:
    """Rows whose inner product is minus half the squared distance. It cancels, hence float64."""
    lifted = np.ones((len(points), points.shape[1] + 2))
    wide = lifted[:, 2:]
    wide[...] = points
    lifted[:, int(asking)] = -0.5 * np.einsum("ij,ij->i", wide, wide)
    return lifted

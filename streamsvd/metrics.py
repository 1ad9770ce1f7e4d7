"""Distances between subspaces, given by orthonormal columns."""

from typing import Any

import numpy as np

from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array
from streamsvd.panels.arrays import as_panel
from streamsvd.panels.sweeps import Output, lazy, reduce_rows
from streamsvd.runtime.scheduler import job
from streamsvd.storage.arrays import Panel


def d2(U1: Any, U2: Any) -> float:
    """The distance between the subspaces that two sets of orthonormal columns span.

    It is the least spectral norm of ``U1 - U2 W`` over orthogonal `W`.

    It lies between the sine of the largest principal angle and 1.41 times that, so a value near
    1.41 means that a direction is wholly missed. `U1` and `U2` are ``(n, k)`` arrays or panels.
    """
    with job("distance"):
        gram = reduce_rows("distance", lambda rows: rows.T @ rows, _difference(U1, U2))
    return float(np.sqrt(max(np.linalg.eigvalsh(gram)[-1], 0)))


def d2inf(U1: Any, U2: Any) -> float:
    """The distance between two subspaces in the row where they differ most.

    It is the largest row norm of ``U1 - U2 W``, at the rotation `W` that `d2` uses.

    This is an upper bound on the least such norm over all orthogonal `W`.
    """

    def longest(rows: Array) -> float:
        return float(np.linalg.norm(rows, axis=1).max())

    with job("distance"):
        return float(reduce_rows("distance", longest, _difference(U1, U2), combine=max))


def _difference(U1: Any, U2: Any) -> Panel:
    """Formed itself, because the cosines of the angles cannot resolve less than 1e-8."""
    first, second = as_panel(U1), as_panel(U2)
    if first.shape != second.shape or len(first.shape) != 2:
        raise InputError(
            f"Need two (n, k) arrays of one shape, not {first.shape} and {second.shape}."
        )
    overlap = reduce_rows("distance", lambda a, b: b.T.astype(float) @ a, first, second)
    left, _, right = np.linalg.svd(overlap)
    rotation = left @ right
    return lazy(lambda a, b: a - b @ rotation, first, second, out=Output(first.shape[1], float))

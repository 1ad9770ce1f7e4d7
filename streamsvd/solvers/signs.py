"""The rules that fix the sign of each vector."""

import numpy as np

from streamsvd.kernels.dense import column_extremes
from streamsvd.kernels.spans import Array
from streamsvd.panels.algebra import column_norms, cross
from streamsvd.panels.sweeps import reduce_rows
from streamsvd.storage.arrays import Panel

_NEARLY = 0.999
_LEAST_COSINE = 0.1


def matching_signs(vectors: Panel, earlier: Panel) -> Array:
    """Signs that turn each unit vector towards the `earlier` one in its place.

    One that has changed places follows the nearest, and a new one has its `leading_signs`.
    """
    norms = column_norms(earlier)
    cosines = cross([earlier], vectors) / np.where(norms > 0, norms, 1)[:, None]
    chosen = cosines[np.abs(cosines).argmax(axis=0), range(vectors.shape[1])]
    own = np.diag(cosines)
    chosen[: len(own)] = np.where(np.abs(own) > _LEAST_COSINE, own, chosen[: len(own)])
    known = np.abs(chosen) > _LEAST_COSINE
    return np.where(known, np.sign(chosen), 1.0 if known.all() else leading_signs(vectors))


def leading_signs(vectors: Panel) -> Array:
    """The sign of each column's largest entry, or of the first within 0.1% of that size.

    The allowance keeps rounding from choosing between entries that a symmetry makes equal.
    """
    high, low = reduce_rows("signs", column_extremes, vectors, combine=np.maximum)
    threshold = _NEARLY * np.maximum(high, low)
    if (np.minimum(high, low) < threshold).all():
        return np.where(high > low, 1.0, -1.0)

    def first_large(rows: Array) -> Array:
        large = np.abs(rows) >= threshold
        return np.asarray(np.sign(rows[large.argmax(axis=0), range(len(high))]) * large.any(axis=0))

    signs = reduce_rows("signs", first_large, vectors, combine=lambda a, b: np.where(a, a, b))
    return np.where(signs < 0, -1.0, 1.0)

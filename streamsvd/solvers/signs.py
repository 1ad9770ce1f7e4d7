"""The rule that fixes the sign of each vector."""

import numpy as np

from streamsvd.kernels.dense import column_extremes
from streamsvd.kernels.spans import Array
from streamsvd.panels.sweeps import reduce_rows
from streamsvd.storage.arrays import Panel

_NEARLY = 0.999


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

"""Products of tall, thin blocks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def cross_product(left: Array, right: Array) -> Array:
    """``left' right`` as float64."""
    return left.astype(np.float64).T @ right.astype(np.float64)


def add_product(out: Array, block: Array, weights: Array) -> None:
    """``out += block @ weights``."""
    out += block @ weights.astype(block.dtype)

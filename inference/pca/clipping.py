"""Pulling outlying values in, while sparse data stays sparse."""

from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, MemoryArray, Operator, Output, Panel

from .features import Features


class Bounds(NamedTuple):
    """The lowest and the highest value of each feature."""

    low: Array
    high: Array

    @classmethod
    def of(cls, features: Features, deviations: float) -> "Bounds":
        reach = np.where(features.varying, deviations * np.sqrt(features.variances(0)), np.inf)
        return cls(features.moments.means - reach, features.moments.means + reach)

    @property
    def shifts(self) -> Array:
        """What zero is clipped to."""
        return np.asarray(np.clip(0, self.low, self.high))

    def clipped(self, A: Operator) -> Operator:
        """`A` within the bounds, less `shifts`, which keeps zero at zero."""
        sides = {name: MemoryArray(side.astype(A.dtype)) for name, side in self._asdict().items()}
        return A.edit(_clip, columns=sides)

    def restored(self, A: Operator, imputed: Panel) -> Panel:
        """`A` as it is, with the values in its gaps that were `imputed` after clipping."""

        def fill(block: Array, guesses: Array, out: Array, shifts: Array) -> None:
            out[...] = np.where(np.isnan(block), guesses + shifts, block)

        outputs, shifts = [Output(A.shape[1], A.dtype)], {"shifts": MemoryArray(self.shifts)}
        return A.sweep_rows("impute", fill, [imputed], outputs, columns=shifts).panels[0]


def _clip(values: Array, low: Array, high: Array) -> Array:
    out = np.clip(values, low, high, out=engine.pool.empty(values.shape, values.dtype))
    out -= np.clip(0, low, high)
    np.copyto(out, values, where=np.isinf(values))  # so that infinity is still refused
    return out

"""Panels one under another."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvd.kernels.spans import Array
from streamsvd.storage.arrays import Panel


@dataclass(frozen=True)
class _Stacked:
    parts: tuple[Panel, ...]
    dtype: np.dtype[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])

    def read(self, start: int, stop: int) -> Array:
        pieces = []
        for part in self.parts:
            low, high = np.clip([start, stop], 0, part.shape[0]).tolist()
            piece = part.read(low, high)
            as_text = self.dtype.hasobject and not piece.dtype.hasobject
            pieces.append((piece.astype(str) if as_text else piece).astype(self.dtype))
            start, stop = start - part.shape[0], stop - part.shape[0]
        return np.concatenate(pieces)


def stack(*panels: Panel) -> Panel:
    """In the first panel's dtype, except that ids become text if any are text."""
    parts = tuple(
        part
        for panel in panels
        for part in (panel.parts if isinstance(panel, _Stacked) else [panel])
    )
    kinds = {part.dtype.kind for part in parts}
    dtype = object if kinds & set("OUT") else np.int64 if kinds <= set("iu") else parts[0].dtype
    return _Stacked(parts, np.dtype(dtype))

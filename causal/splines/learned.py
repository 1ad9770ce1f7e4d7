"""Columns learned from a sample, which a regression then treats as covariates."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from streamsvd.engine import Array

from ..data.features import Feature, encode
from ..data.rows import Batch
from .bases import Sieve


@dataclass(frozen=True)
class Box:
    """1 where every feature is above its cut, or at most its cut if `above` is false; else 0."""

    features: tuple[Feature, ...]
    cuts: tuple[float, ...]
    above: tuple[bool, ...]

    def __call__(self, rows: Batch) -> Array:
        inside = np.ones(len(rows), bool)
        for feature, cut, above in zip(self.features, self.cuts, self.above, strict=True):
            inside &= (encode(rows, [feature])[0] > cut) == above
        return inside.astype(float)


@dataclass(frozen=True)
class Index:
    """A weighted sum of a sieve's functions, held within `limits`. A `step` is its logistic."""

    sieve: Sieve
    weights: Array
    offset: float
    limits: tuple[float, float]
    step: bool

    def __call__(self, rows: Batch) -> Array:
        tiles = rows.tiles(self.sieve.tile_rows) if len(rows) else [rows]
        sums = [self.sieve(tile).times(self.weights[:, None])[:, 0] for tile in tiles]
        values = np.concatenate(sums) + self.offset
        # Rounding keeps sums of discrete columns tied, whatever their order.
        values = np.clip(values, *self.limits).round(6)
        return np.asarray(expit(values) if self.step else values)


@dataclass(frozen=True)
class Polygon:
    """1 within an area of two columns and 0 outside it, with a logistic slope at each side.

    The sides are where `weights` times a row's distances from the `centre` reach the `offsets`.
    """

    names: tuple[str, ...]
    centre: Array
    weights: Array
    offsets: Array

    def __call__(self, rows: Batch) -> Array:
        points = np.array([rows[name] for name in self.names]) - self.centre[:, None]
        return np.asarray(expit(self.offsets[:, None] - self.weights @ points).prod(axis=0))


@dataclass(frozen=True)
class LearnedColumns:
    """By name. Each may use those before it."""

    columns: tuple[tuple[str, Box | Index | Polygon], ...] = ()

    def __len__(self) -> int:
        return len(self.columns)

    def __call__(self, rows: Batch) -> Batch:
        """The rows with these columns added."""
        for name, column in self.columns:
            rows = rows.with_columns({name: column(rows)})
        return rows

"""Columns as a dense design matrix, its streamed moments, and the regressions built on them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from streamsvd.kernels.spans import Array

from .rows import Level, Rows, show

# A numeric column is (name, None); the indicator of one category is (name, level).
Feature = tuple[str, Level | None]

_COLLINEAR = 1e-11


def features_of(names: Iterable[str], levels: Mapping[str, Iterable[Level]]) -> list[Feature]:
    """Numeric columns as they are, and an indicator for every level of the others."""
    return [
        (name, level)
        for name in names
        for level in (sorted(levels[name]) if name in levels else [None])
    ]


def describe(feature: Feature) -> str:
    name, level = feature
    return repr(name) if level is None else f"{name!r} = {show(level)}"


def encode(rows: Rows, features: Sequence[Feature]) -> Array:
    """The matrix of shape (features, rows)."""
    matrix = np.zeros((len(features), len(rows)))
    slots: dict[str, dict[Level, int]] = {}
    for slot, (name, level) in enumerate(features):
        if level is None:
            matrix[slot] = rows[name]
        else:
            slots.setdefault(name, {})[level] = slot
    for name, slot_of in slots.items():
        codes = rows.codes(name, list(slot_of))
        known = np.flatnonzero(codes >= 0)
        matrix[np.array(list(slot_of.values()))[codes[known]], known] = 1.0
    return matrix


@dataclass(frozen=True)
class Moments:
    """Means and centred cross-products, which add up across blocks that saw different levels."""

    features: list[Feature]
    count: int
    mean: Array
    scatter: Array

    @classmethod
    def of(cls, rows: Rows, features: list[Feature]) -> "Moments":
        # Sums are taken about the first row: near enough to the mean, and exact for a constant.
        origin = encode(rows.take(slice(1)), features)
        total, products = np.zeros(len(features)), np.zeros((len(features), len(features)))
        for tile in rows.tiles(max(200_000 // len(features), 500)):
            shifted = encode(tile, features)
            shifted -= origin
            total += shifted.sum(axis=1)
            products += shifted @ shifted.T
        step = total / len(rows)
        return cls(features, len(rows), origin[:, 0] + step, products - np.outer(total, step))

    def over(self, features: list[Feature]) -> "Moments":
        """The moments of `features`. A level never seen is a column of zeros."""
        slot = {feature: position for position, feature in enumerate(self.features)}
        source = [slot.get(feature, -1) for feature in features]
        scatter = np.pad(self.scatter, (0, 1))[np.ix_(source, source)]
        return Moments(features, self.count, np.append(self.mean, 0.0)[source], scatter)

    def __add__(self, other: "Moments") -> "Moments":
        features = list(dict.fromkeys(self.features + other.features))
        left, right = self.over(features), other.over(features)
        count, step = left.count + right.count, right.mean - left.mean
        between = np.outer(step, step) * (left.count * right.count / count)
        mean = left.mean + step * (right.count / count)
        return Moments(features, count, mean, left.scatter + right.scatter + between)

    @property
    def sd(self) -> Array:
        return np.asarray(np.sqrt(np.abs(np.diag(self.scatter)) / max(self.count - 1, 1)))


@dataclass(frozen=True)
class Standardized:
    """A constant, and then features centred and scaled."""

    features: list[Feature]
    centre: Array
    scale: Array

    @classmethod
    def of(cls, moments: Moments) -> "Standardized":
        return cls(moments.features, moments.mean, np.where(moments.sd > 0, moments.sd, 1.0))

    def __call__(self, rows: Rows) -> Array:
        matrix = np.ones((1 + len(self.features), len(rows)))
        np.subtract(encode(rows, self.features), self.centre[:, None], out=matrix[1:])
        matrix[1:] /= self.scale[:, None]
        return matrix

    def gram(self, moments: Moments) -> Array:
        """The cross-products of this matrix over the rows that `moments` describes."""
        moments = moments.over(self.features)
        mean = np.append(1.0, (moments.mean - self.centre) / self.scale)
        scatter = np.pad(moments.scatter / np.outer(self.scale, self.scale), (1, 0))
        return np.asarray(scatter + moments.count * np.outer(mean, mean))


def pseudo_inverse(gram: Array) -> Array:
    """The inverse of a Gram matrix of scaled columns, on the span that they have."""
    return np.linalg.pinv(gram, rtol=_COLLINEAR, hermitian=True)


def expit(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(np.minimum(-x, 700))))


def fit_logistic(
    design: Array, response: Array, weights: Array, ridge: Array | None = None
) -> tuple[Array, bool]:
    """Newton's method for a `design` of shape (features, rows). Says whether it converged."""
    penalty = np.zeros(len(design)) if ridge is None else ridge
    coefficients = np.zeros(len(design))
    share = np.average(response, weights=weights)
    coefficients[0] = np.log(share / (1 - share))
    for _ in range(25):
        fitted = expit(coefficients @ design)
        weighted = design * np.sqrt(weights * fitted * (1 - fitted))
        score = design @ (weights * (response - fitted)) - penalty * coefficients
        step = pseudo_inverse(weighted @ weighted.T + np.diag(penalty)) @ score
        moved = step @ design
        # The error left is about the square of the step. Under separation the likelihood
        # flattens, but the logits go on moving.
        if np.abs(moved).max() < 1e-3:
            return coefficients + step, True
        coefficients += step / max(1.0, float(np.sqrt(np.average(moved**2, weights=weights))) / 3)
    return coefficients, False

"""Columns as a dense design matrix, its streamed scatter, and the regressions built on them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from streamsvd.engine import Array

from .rows import Batch, Level, show

# A numeric column is (name, None); the indicator of one category is (name, level).
Feature = tuple[str, Level | None]

_COLLINEAR = 1e-11
_SETTLED_DIGITS = 10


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


def encode(rows: Batch, features: Sequence[Feature]) -> Array:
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
class Scatter:
    """Means and centred cross-products, which add up across blocks that saw different levels.

    `count` is the rows, or their total weight.
    """

    features: list[Feature]
    count: float
    mean: Array
    products: Array

    @classmethod
    def of(cls, rows: Batch, features: list[Feature]) -> "Scatter":
        # Sums are taken about the first row: near enough to the mean, and exact for a constant.
        origin = encode(rows.take(slice(1)), features)
        total, products = np.zeros(len(features)), np.zeros((len(features), len(features)))
        for tile in rows.tiles(max(200_000 // max(len(features), 1), 500)):
            shifted = encode(tile, features)
            shifted -= origin
            total += tile.weighted(shifted).sum(axis=1)
            shifted = tile.weighted(shifted, 0.5)
            products += shifted @ shifted.T
        count = float(rows.weights_or_ones.sum())
        step = total / count
        return cls(features, count, origin[:, 0] + step, products - np.outer(total, step))

    def over(self, features: list[Feature]) -> "Scatter":
        """The scatter of `features`. A level never seen is a column of zeros."""
        slot = {feature: position for position, feature in enumerate(self.features)}
        source = [slot.get(feature, -1) for feature in features]
        products = np.pad(self.products, (0, 1))[np.ix_(source, source)]
        return Scatter(features, self.count, np.append(self.mean, 0.0)[source], products)

    def __add__(self, other: "Scatter") -> "Scatter":
        features = list(dict.fromkeys(self.features + other.features))
        left, right = self.over(features), other.over(features)
        count, step = left.count + right.count, right.mean - left.mean
        between = np.outer(step, step) * (left.count * right.count / count)
        mean = left.mean + step * (right.count / count)
        return Scatter(features, count, mean, left.products + right.products + between)


@dataclass(frozen=True)
class Standardized:
    """A constant, and then features centred and scaled."""

    features: list[Feature]
    centre: Array
    scale: Array

    @classmethod
    def of(cls, scatter: Scatter) -> "Standardized":
        sd = np.sqrt(np.abs(np.diag(scatter.products)) / max(scatter.count - 1, 1))
        scale = settled(np.where(sd > 0, sd, 1.0))
        centre = np.round(scatter.mean / scale, _SETTLED_DIGITS) * scale
        return cls(scatter.features, np.where(sd > 0, centre, scatter.mean), scale)

    def __call__(self, rows: Batch) -> Array:
        matrix = np.ones((1 + len(self.features), len(rows)))
        np.subtract(encode(rows, self.features), self.centre[:, None], out=matrix[1:])
        matrix[1:] /= self.scale[:, None]
        return matrix

    def gram(self, scatter: Scatter) -> Array:
        """The cross-products of this matrix over the rows that `scatter` describes."""
        scatter = scatter.over(self.features)
        mean = np.append(1.0, (scatter.mean - self.centre) / self.scale)
        centred = np.pad(scatter.products / np.outer(self.scale, self.scale), (1, 0))
        return np.asarray(centred + scatter.count * np.outer(mean, mean))


def settled(values: Array | float) -> Array:
    """Sums over a table, without the last digits, which depend on how it was cut into blocks.

    A search for rules and indices would magnify those until the memory limit changed its result.
    """
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.round(fractions, _SETTLED_DIGITS), exponents))


def pseudo_inverse(gram: Array) -> Array:
    """The inverse of a Gram matrix of scaled columns, on the span that they have."""
    return np.linalg.pinv(gram, rtol=_COLLINEAR, hermitian=True)


def least_squares(regressors: Array) -> Array:
    """What maps a target to its slopes on `regressors`, of shape (count, rows) and in any units."""
    lengths = np.maximum(np.linalg.norm(regressors, axis=1, keepdims=True), 1e-300)
    scaled = regressors / lengths
    return np.asarray(pseudo_inverse(scaled @ scaled.T) @ scaled / lengths)


def block_diagonal(blocks: Sequence[Array]) -> Array:
    """As SciPy's ``block_diag``, whose overhead slows a small bootstrap by a fifth."""
    shape = sum(map(len, blocks)), sum(block.shape[1] for block in blocks)
    out, row, column = np.zeros(shape), 0, 0
    for block in blocks:
        out[row : row + len(block), column : column + block.shape[1]] = block
        row, column = row + len(block), column + block.shape[1]
    return out


def spans(n_rows: int, width: int) -> Iterator[slice]:
    """Runs of rows of `width` numbers, short enough that copies of one take little memory."""
    height = max(250_000 // max(width, 1), 500)
    return (slice(start, start + height) for start in range(0, max(n_rows, 1), height))


def weighted_gram(design: Array, weights: Array) -> Array:
    """The cross-products of a `design` of shape (features, rows). No weight may be negative."""
    parts = (design[:, span] * np.sqrt(weights[span]) for span in spans(len(weights), len(design)))
    return np.asarray(sum(part @ part.T for part in parts))


def fit_logistic(
    design: Array, response: Array, weights: Array, ridge: Array | None = None
) -> tuple[Array, bool]:
    """Newton's method for a `design` of shape (features, rows). Says whether it converged."""
    penalty = np.zeros(len(design)) if ridge is None else ridge
    coefficients = np.zeros(len(design))
    coefficients[0] = logit(np.average(response, weights=weights))
    for _ in range(25):
        fitted = expit(coefficients @ design)
        information = weighted_gram(design, weights * fitted * (1 - fitted))
        score = design @ (weights * (response - fitted)) - penalty * coefficients
        step = pseudo_inverse(information + np.diag(penalty)) @ score
        moved = step @ design
        # The error left is about the square of the step. Under separation the likelihood
        # flattens, but the logits go on moving.
        if np.abs(moved).max() < 1e-3:
            return coefficients + step, True
        coefficients += step / max(1.0, float(np.sqrt(np.average(moved**2, weights=weights))) / 3)
    return coefficients, False

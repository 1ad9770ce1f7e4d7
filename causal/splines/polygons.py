"""The search for an area with slanted sides, in two numbers such as a map's coordinates.

A rule's rectangle is the start. It becomes an octagon with soft sides, which Gauss-Newton steps
move as they sharpen. Sides that do not pay for themselves are dropped.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product

import numpy as np
from scipy.special import expit

from streamsvd.engine import Array

from ..data.rows import Batch
from .learned import Box, Polygon
from .projection import Gain, Projection
from .sparse_rows import SparseRows

_FIRST_SIDES, _FIRST_STEEPNESS = 8, 4.0
_MOST_SHARPENINGS, _STEPS = 9, 4
_CELLS = 10
_DAMPINGS = (0.01, 0.3, 10)
# Nothing but the rows on a side's slope could place it.
_ROWS_ON_SLOPE = 5
_LEAST_VALUES, _MOST_NUMBERS = 8, 4


@dataclass(frozen=True)
class _Outline:
    """Each side has a normal at one of the `angles`, and lies at one of the `distances` from the
    origin of the `points`: two columns less their `centre`, after a `whitening`.
    """

    points: Array
    centre: Array
    whitening: Array
    angles: Array
    distances: Array
    steepness: float

    @classmethod
    def around(cls, values: Array, within: Array) -> "_Outline | None":
        """A soft octagon; None if the rows `within` it have no extent."""
        own = values[:, within]
        if not own.size or (own.std(axis=1) <= 1e-9 * values.std(axis=1)).any():
            return None
        centre, scale = own.mean(axis=1), own.std(axis=1)
        correlations = 0.99 * np.corrcoef(own / scale[:, None]) + 0.01 * np.eye(2)
        whitening = np.linalg.inv(np.linalg.cholesky(correlations)) / scale
        points = whitening @ (values - centre[:, None])
        angles = np.arange(_FIRST_SIDES) * (2 * np.pi / _FIRST_SIDES)
        start = cls(points, centre, whitening, angles, np.empty(0), _FIRST_STEEPNESS)
        reach = np.quantile(start.normals @ points[:, within], 0.98, axis=1)
        return replace(start, distances=reach + 1 / _FIRST_STEEPNESS)

    def column(self, names: tuple[str, ...]) -> Polygon:
        weights = self.steepness * self.normals @ self.whitening
        return Polygon(names, self.centre, weights, self.steepness * self.distances)

    @cached_property
    def normals(self) -> Array:
        return np.column_stack([np.cos(self.angles), np.sin(self.angles)])

    @cached_property
    def sides(self) -> Array:
        """How far within each side each row is, from 0 to 1."""
        return np.asarray(
            expit(self.steepness * (self.distances[:, None] - self.normals @ self.points))
        )

    @cached_property
    def inside(self) -> Array:
        return np.asarray(self.sides.prod(axis=0))

    def derivatives(self) -> Array:
        """Of `inside`, by the angles and then the distances."""
        outward = self.steepness * self.inside * (1 - self.sides)
        along = self.normals[:, ::-1] * [1, -1] @ self.points
        return np.vstack([outward * along, outward])

    def moved(self, step: Array) -> "_Outline":
        turns, shifts = np.split(step, 2)
        return replace(self, angles=self.angles + turns, distances=self.distances + shifts)

    def without(self, side: int) -> "_Outline":
        angles, distances = np.delete([self.angles, self.distances], side, axis=1)
        return replace(self, angles=angles, distances=distances)


_Scored = tuple[_Outline, Gain]


class PolygonSearch:
    """`price` is the gain that a side could have by chance."""

    def __init__(self, sample: Batch, fit: Projection, price: float) -> None:
        self._sample, self._fit, self._price = sample, fit, price

    def near(self, box: Box, unexplained: Array) -> tuple[Polygon, Gain] | None:
        """In the two numbers whose cuts by the `box` gain most; None if they show no area."""
        cuts: dict[str, list[Array]] = {}
        for (name, level), cut, above in zip(box.features, box.cuts, box.above, strict=True):
            if level is None and len(np.unique(self._sample[name])) >= _LEAST_VALUES:
                cuts.setdefault(name, []).append((self._sample[name] > cut) == above)
        pairs = list(combinations(list(cuts)[:_MOST_NUMBERS], 2))
        if not pairs:
            return None
        names = max(
            pairs, key=lambda pair: self._gain(np.all(cuts[pair[0]] + cuts[pair[1]], 0)).total
        )
        # Beside additive terms, a rule gains the same from either side of a number's only cut.
        own = [cuts[name] for name in names]
        bands = [[np.all(met, 0)] if len(met) > 1 else [met[0], ~met[0]] for met in own]
        values = np.array([self._sample[name] for name in names])
        areas = [first & second for first, second in product(*bands)]
        starts = (_Outline.around(values, a) for a in (*areas, *_extremes(values, unexplained)))
        placed = (self._placed(*self._scored(start)) for start in starts if start)
        if (best := max(placed, key=self._worth, default=None)) is None:
            return None
        outline, gain = self._sharpened(best)
        # What gains nothing from a sharper edge is a smooth surface, and splines fit that better.
        return (outline.column(names), gain) if outline.steepness > _FIRST_STEEPNESS else None

    def _sharpened(self, best: _Scored) -> _Scored:
        for _ in range(_MOST_SHARPENINGS):
            outline = replace(best[0], steepness=2 * best[0].steepness)
            on_slope = 4 * outline.inside @ (1 - outline.inside)
            if on_slope < _ROWS_ON_SLOPE * len(outline.angles):
                break
            sharper = self._pruned(self._placed(outline, best[1]))
            if self._worth(sharper) < self._worth(best):
                break
            best = sharper
        return best

    def _pruned(self, best: _Scored) -> _Scored:
        while len(best[0].angles) > 2:
            outline, gain = best
            target, sides = self._partial(gain), range(len(outline.angles))
            others = [np.delete(outline.sides, side, axis=0).prod(axis=0) for side in sides]
            weakest = int(np.argmax([_explained(inside, target) for inside in others]))
            fewer = self._placed(outline.without(weakest), gain)
            if self._worth(fewer) < self._worth(best):
                break
            best = fewer
        return best

    def _placed(self, outline: _Outline, gain: Gain) -> _Scored:
        """Descend with the rest of the regression held as it is beside the `gain`'s area."""
        target = self._partial(gain)
        for _ in range(_STEPS):
            if (moved := _descended(outline, target)) is None:
                break
            outline = moved
        return self._scored(outline)

    def _partial(self, gain: Gain) -> Array:
        """The residual after the area is fitted, plus the area itself."""
        if not gain.total:
            return np.zeros(len(self._sample))
        found = self._fit.partial(gain, gain.scores[0] / np.linalg.norm(gain.scores))
        return np.asarray(found - found.mean())

    def _scored(self, outline: _Outline) -> _Scored:
        return outline, self._gain(outline.inside)

    def _gain(self, inside: Array) -> Gain:
        return self._fit.gain(SparseRows.of(inside[None] * 1.0))

    def _worth(self, scored: _Scored) -> float:
        return scored[1].total - self._price * len(scored[0].angles)


def _extremes(values: Array, targets: Array) -> tuple[Array, Array]:
    """The rows in the cells of a grid where the `targets` are clearly low, and clearly high."""
    edges = np.quantile(values, np.arange(1, _CELLS) / _CELLS, axis=1).T
    across, along = map(np.searchsorted, edges, values)
    cells = across * _CELLS + along
    roots = np.sqrt(np.maximum(np.bincount(cells), 1))
    scores = np.array([np.bincount(cells, target) for target in targets.T]) / roots
    mixed = np.linalg.svd(scores, full_matrices=False)[2][0]
    return (mixed < mixed.min() / 2)[cells], (mixed > mixed.max() / 2)[cells]


def _explained(inside: Array, target: Array) -> float:
    """Of the centred `target`'s sum of squares."""
    return float((inside @ target) ** 2 / max(inside.var() * len(inside), 1e-9))


def _descended(outline: _Outline, target: Array) -> _Outline | None:
    """After one damped Gauss-Newton step; None if that gains next to nothing."""
    inside = outline.inside - outline.inside.mean()
    height = inside @ target / max(inside @ inside, 1e-9)
    columns = height * outline.derivatives()
    gram, cross = columns @ columns.T, columns @ (target - height * inside)
    typical, before = gram.diagonal().mean() + 1e-9, _explained(inside, target)
    for damping in _DAMPINGS:
        moved = outline.moved(np.linalg.solve(gram + damping * typical * np.eye(len(gram)), cross))
        if _explained(moved.inside, target) > before + 0.2:
            return moved
    return None

"""K-means and K-medians: centres from a weighted sample of a panel's rows, then one sweep."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Output, Panel, Positions

# A descent ends when a step lowers the cost by less than this share: labels then hardly change.
_SETTLED, _MOST_STEPS = 1e-4, 100
# A swap costs a whole descent, and the likeliest come first, so a few failures end the search.
_FAILED_SWAPS, _MOST_SPLITS = 2, 16
# Further starts are skipped when this many have reached the best cost again.
_REPEATS_THAT_CONVINCE = 2
# A sample of this many bytes is never cut, so small graphs get the same labels under any limit.
_ALWAYS_ROOM = 96 << 20


class Sample(NamedTuple):
    """Rows of a panel. Each stands for `weights` rows, and has an `importance`."""

    points: Array
    weights: Array
    importance: Array


class Partition(NamedTuple):
    """A label for each node, or -1, and the size of each cluster."""

    labels: Panel
    sizes: Array


def least_sample(n_clusters: int) -> int:
    return 100 * n_clusters


def sample_bytes(size: int, width: int, n_clusters: int) -> int:
    return 24 * size * (width + n_clusters)


def draw_sample(points: Panel, importance: Panel, n_clusters: int, seed: int, size: int) -> Sample:
    """Draw half of the rows evenly and half by importance; none whose importance is 0.

    With leverage as importance, a small cluster is sampled as well as a large one. The sample is
    smaller than `size` if memory is short, down to the `least_sample`.
    """
    size = max(size, least := least_sample(n_clusters))
    count, total = engine.reduce_rows(
        "sample", lambda rows: ((rows > 0).sum(), rows.sum(dtype=float)), importance
    )
    room = max(engine.current_plan().local_room, _ALWAYS_ROOM)
    while size > least and sample_bytes(min(size, count), points.shape[1], n_clusters) > room:
        size = max(size // 2, least)

    def pick(positions: Array, block: Array) -> list[tuple[Array, ...]]:
        chance = (block > 0).astype(float)
        if count > size:
            chance = np.minimum(size / 2 * (chance / count + block / total), 1)
        kept = np.flatnonzero(engine.uniforms(seed, positions[0], len(block)) < chance)
        rows = points.read(int(positions[0]), int(positions[-1]) + 1)
        return [(rows[kept], 1 / chance[kept], block[kept])]

    inputs, work_bytes = [Positions(points.shape[0]), importance], 40 + 16 * points.shape[1]
    parts = engine.sweep("sample", pick, inputs, work_bytes=work_bytes).total
    return Sample(*(np.concatenate(part, dtype=np.float64) for part in zip(*parts, strict=True)))


def assign(points: Panel, importance: Panel, centres: Array) -> Partition:
    """Label each row with its nearest centre, or -1 where its importance is 0. One sweep."""
    k = len(centres)

    def on_block(rows: Array, counted: Array, labels: Array) -> Array:
        labels[:] = nearest(rows, centres)
        labels[counted == 0] = -1
        return np.bincount(labels + 1, minlength=k + 1)[1:]

    work_bytes = 32 + 8 * (k + points.shape[1])
    outputs = [Output(None, np.int32)]
    swept = engine.sweep("cluster", on_block, [points, importance], outputs, work_bytes=work_bytes)
    return Partition(swept.panels[0], swept.total)


def nearest(points: Array, centres: Array) -> Array:
    centres = centres.astype(points.dtype)
    return _nearest_two(points @ centres.T, (centres**2).sum(axis=1))[0]


def find_centres(
    points: Array, weights: Array, k: int, rng: np.random.Generator, n_init: int, medians: bool
) -> Array:
    """The best of up to `n_init` starts; fewer once the same optimum keeps coming back."""
    search = _Search(points, weights, (points**2).sum(axis=1), medians)
    best, repeats = search.from_new_seeds(k, rng), 0
    for _ in range(n_init - 1):
        found = search.from_new_seeds(k, rng)
        if abs(found.cost - best.cost) <= 10 * _SETTLED * best.cost + search.rounding:
            repeats += 1
        elif found.cost < best.cost:
            repeats = 0
        best = min(best, found, key=lambda fit: fit.cost)
        if repeats == _REPEATS_THAT_CONVINCE:
            break
    return search.with_swaps(best).centres


def steady_centres(sample: Sample, weights: Array, k: int, medians: bool) -> Array:
    """Centres that owe nothing to chance, from the start of Damle, Minden and Ying (2019).

    On a real graph, each random start ends in another optimum of nearly the same cost.
    """
    search = _Search(sample.points, weights, (sample.points**2).sum(axis=1), medians)
    return search.with_swaps(search.from_pivots(sample.importance, k)).centres


class _Optimum(NamedTuple):
    centres: Array
    labels: Array
    losses: Array
    second_losses: Array
    cost: float


@dataclass(frozen=True)
class _Search:
    """A point's loss is its weight times its distance (`medians`) or squared distance."""

    points: Array
    weights: Array
    squares: Array
    medians: bool

    @property
    def rounding(self) -> float:
        return float(self._losses(1e-13 * self.squares).sum())

    def from_new_seeds(self, k: int, rng: np.random.Generator) -> _Optimum:
        """Greedy k-means++: each seed is the best of several draws."""
        chosen = [_draw(self.weights, 1, rng)[0]]
        losses = self._losses_to(np.array(chosen))[0]
        for _ in range(k - 1):
            candidates = _draw(losses, 2 + int(math.log(k)), rng)
            after = np.minimum(self._losses_to(candidates), losses)
            best = np.argmin(after.sum(axis=1))
            chosen.append(candidates[best])
            losses = after[best]
        return self._descend(self.points[chosen])

    def from_pivots(self, importance: Array, k: int) -> _Optimum:
        """Seeds as in QR with pivoting and, once they span the rows, the farthest from any."""
        left, basis = self.squares * importance, np.empty((0, self.points.shape[1]))
        chosen, losses, floor = [], np.full(len(left), np.inf), 1e-9 * left.max()
        for _ in range(k):
            spanned = left.max() <= floor
            chosen.append(np.argmax(losses if spanned else left))
            losses = np.minimum(losses, self._losses_to(np.array(chosen[-1:]))[0])
            if not spanned:
                direction = self.points[chosen[-1]] - basis @ self.points[chosen[-1]] @ basis
                basis = np.vstack([basis, direction / np.linalg.norm(direction)])
                left = left - importance * (self.points @ basis[-1]) ** 2
        return self._descend(self.points[chosen])

    def with_swaps(self, best: _Optimum) -> _Optimum:
        """Give up a centre that is little missed to split a wide cluster, while that helps.

        With many clusters, every start leaves some merged and others split.
        """
        k, failures = len(best.centres), 0
        while failures < min(_FAILED_SWAPS, k - 1):
            if not failures:
                missed = np.bincount(best.labels, best.second_losses - best.losses, k)
                costliest = np.argsort(-self._excess_losses(best))[:_MOST_SPLITS]
                gains, steps = zip(*(self._split(best, label) for label in costliest), strict=True)
            spare = np.argsort(missed)[failures]
            chosen = np.argmax(np.where(costliest == spare, -1, gains))
            wide, step, centres = costliest[chosen], steps[chosen], best.centres.copy()
            centres[[spare, wide]] = centres[wide] + [step, -step]
            found = self._descend(centres)
            improved = found.cost < best.cost * (1 - _SETTLED) - self.rounding
            best, failures = (found, 0) if improved else (best, failures + 1)
        return best

    def _excess_losses(self, fit: _Optimum) -> Array:
        """Each cluster's loss, beyond that of a typical cluster of its weight."""
        k = len(fit.centres)
        losses, weights = (np.bincount(fit.labels, part, k) for part in (fit.losses, self.weights))
        return np.asarray(losses - weights * np.median(losses[weights > 0] / weights[weights > 0]))

    def _split(self, fit: _Optimum, label: int) -> tuple[float, Array]:
        """A cluster's sum of squares along its longest axis, and its spread as a step along it."""
        members = fit.labels == label
        offsets, weights = self.points[members] - fit.centres[label], self.weights[members]
        values, axes = np.linalg.eigh((offsets.T * weights) @ offsets)
        squares = max(values[-1], 0)
        return squares, axes[:, -1] * math.sqrt(squares / (weights.sum() or 1))

    def _descend(self, centres: Array) -> _Optimum:
        """Lloyd's steps, or Weiszfeld's, which start from the means: they cannot leave a seed."""
        fit = self._evaluate(centres)
        for step in range(_MOST_STEPS):
            pull = self.weights
            if self.medians and step:
                pull = pull / np.maximum(fit.losses / pull, 1e-12)
            previous = fit.cost if step else math.inf
            fit = self._evaluate(_weighted_means(self.points, pull, fit.labels, fit.centres))
            if fit.cost >= previous * (1 - _SETTLED):
                break
        return fit

    def _evaluate(self, centres: Array) -> _Optimum:
        labels, *closest = _nearest_two(self.points @ centres.T, (centres**2).sum(axis=1))
        losses, second_losses = (self._losses(part + self.squares) for part in closest)
        return _Optimum(centres, labels, losses, second_losses, float(losses.sum()))

    def _losses_to(self, chosen: Array) -> Array:
        squared = -2 * self.points[chosen] @ self.points.T
        squared += self.squares
        squared += self.squares[chosen, None]
        return self._losses(squared)

    def _losses(self, squared_distances: Array) -> Array:
        clipped = np.maximum(squared_distances, 0)
        return np.asarray(self.weights * (np.sqrt(clipped) if self.medians else clipped))


def _draw(chances: Array, count: int, rng: np.random.Generator) -> Array:
    cumulative = np.cumsum(chances)
    return np.asarray(np.searchsorted(cumulative, rng.random(count) * cumulative[-1]))


@engine.kernel
def _nearest_two(products: Array, centre_squares: Array) -> tuple[Array, Array, Array]:
    """The nearest centre, and ``|c|^2 - 2 x'c`` for it and for the next."""
    labels = np.empty(len(products), np.int32)
    first, second = np.empty(len(products)), np.empty(len(products))
    for row in range(len(products)):
        label, low, next_low = 0, np.inf, np.inf
        for centre in range(products.shape[1]):
            value = centre_squares[centre] - 2 * products[row, centre]
            label = centre if value < low else label
            next_low = min(next_low, max(value, low))
            low = min(low, value)
        labels[row], first[row], second[row] = label, low, next_low
    return labels, first, second


@engine.kernel
def _weighted_means(points: Array, weights: Array, labels: Array, previous: Array) -> Array:
    sums, totals = np.zeros(previous.shape), np.zeros(len(previous))
    for row in range(len(points)):
        label, weight = np.uint32(labels[row]), weights[row]
        totals[label] += weight
        for column in range(points.shape[1]):
            sums[label, column] += weight * points[row, column]
    for centre in range(len(sums)):
        for column in range(points.shape[1]):
            mean = sums[centre, column] / totals[centre]
            sums[centre, column] = mean if totals[centre] > 0 else previous[centre, column]
    return sums

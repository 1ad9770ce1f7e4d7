"""The covariance matrix of a few features with gaps, by EM.

A *penalty* is a number of imagined rows in which the features are uncorrelated. It is a ridge on
the regression of every gap, and is chosen on held-out rows.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from streamsvd import engine
from streamsvd.engine import Array, Operator, Positions

from .conditional import FullCovariance, GappyRows, Normal
from .estimates import Estimate
from .features import Features, sweep_gappy_rows

#: Up to this many features, gaps are filled from the whole covariance matrix.
NARROW = 100
# Beyond that, it needs rows enough to estimate it, and gaps few enough to invert for each row.
_MOST_FEATURES, _ROWS_A_FEATURE, _GAPS_A_ROW = 256, 1.5, 64
# EM takes most of its steps on a sample of this size, in memory, where a step is no pass.
_SAMPLED_CELLS, _SAMPLED_ROWS = 300_000, 20_000
# Half a decade apart. The search starts at the tenth, which is about three rows.
_PENALTIES = 10.0 ** np.arange(-4, 4.1, 0.5)
_FIRST_PENALTY = 9
# Folds are used until they hold so many rows, which are tried with other gaps so often.
_FOLDS, _ENOUGH_HELD_OUT, _ENOUGH_TRIALS = 5, 600, 3000
# The share by which a step up, or down, must lower the held-out squared error. Too light a penalty
# does the more harm, since rows with gaps are often unlike those that could be held out.
_WORTHWHILE = {1: 0.001, -1: 0.03}
# Penalties can be compared long before their fits have settled.
_ROUGH_TOLERANCE, _ROUGH_STEPS = 0.01, 40
# Steps on the sample, steps over all rows, and steps from which Anderson's method extrapolates.
_MOST_STEPS, _MOST_PASSES, _REMEMBERED_STEPS = 1000, 100, 10

#: The expected count, sums and squares of all rows about a model's mean.
Expectation = Callable[[Normal], tuple[int, Array, Array]]


def is_affordable(features: Features) -> bool:
    """Whether data with gaps, in more than `NARROW` features, can still have a full covariance."""
    size, n_samples = int(features.varying.sum()), features.n_samples
    if size > _MOST_FEATURES or n_samples < _ROWS_A_FEATURE * size:
        return False
    observed = np.count_nonzero(features.moments.counts)

    def work(counts: Array) -> float:
        return float(np.sum((observed - counts[counts > 0].astype(float)) ** 3))

    assert features.row_counts is not None
    total = engine.reduce_rows("gaps", work, features.row_counts)
    return bool(total <= n_samples * _GAPS_A_ROW**3)


def estimate_by_em(A: Operator, features: Features, tol: float) -> Estimate:
    """One pass gathers rows. If those are not all of them, each further step is a pass."""
    scaling, used = features.scaling(standardize=True), np.flatnonzero(features.varying)
    size, n_samples = len(used), features.n_samples
    model = FullCovariance(Normal(np.zeros(size), np.eye(size)), used, scaling)
    covariance, means, converged = np.zeros((0, 0)), scaling.means.copy(), True
    if size:
        wanted, counts = min(_SAMPLED_CELLS // size, _SAMPLED_ROWS), features.moments.counts[used]
        rows = _sample(A, model, counts, wanted)
        penalty, normal = _choose_penalty(rows, model.normal)
        expect: Expectation = GappyRows(rows).moments
        normal = _maximise(expect, normal, penalty, tol, _MOST_STEPS)[0]
        # Shrinking helps to fill gaps, but biases variances, so they get less where rows allow.
        penalty *= min(2 * size / counts.min(), 1)
        lighter, found, converged = _maximise(expect, normal, penalty, tol, _MOST_STEPS)
        if len(rows) == wanted:
            expect = partial(_streamed_moments, A, model)
            # The first step undoes the bias of the sample, and would mislead the extrapolation.
            lighter = _maximise(expect, lighter, penalty, tol, most_steps=1)[0]
            # Steps far smaller than the sampling error are not worth a pass each.
            tol *= max(150 / np.sqrt(counts.min()), 1)
            normal, found, converged = _maximise(expect, lighter, penalty, tol, _MOST_PASSES)
        model = replace(model, normal=normal)
        covariance = found.covariance * n_samples / (n_samples - 1)
        means[used] += normal.mean * scaling.scales[used]
    units = scaling._replace(means=means)
    # Any number of features may be constant, so the matrix of them all is dense only if small.
    places = np.repeat(used, size), np.tile(used, size)
    whole = sp.csr_array((covariance.ravel(), places), (A.shape[1],) * 2)
    Q = whole.toarray() if A.shape[1] <= _MOST_FEATURES else engine.as_operator(whole)
    return Estimate(Q, whole.diagonal(), units, model, converged)


def from_complete_rows(covariance: Array, features: Features) -> FullCovariance:
    """The model for later rows with gaps, given the `covariance` of complete ones, in any units.

    The penalty minimises the generalised cross-validation error of each feature given the rest.
    """
    used, n = np.flatnonzero(features.varying), features.n_samples
    spreads = np.sqrt(np.diag(covariance)[used])
    correlation = covariance[np.ix_(used, used)] / np.outer(spreads, spreads)
    values, vectors = np.linalg.eigh(correlation)
    values = np.maximum(values, 0)
    gains = 1 / (values[:, None] + _PENALTIES / n)
    misfits = (vectors**2 @ (values[:, None] * gains**2) / (vectors**2 @ gains) ** 2).sum(axis=0)
    penalty = _PENALTIES[np.argmin(misfits / np.maximum(n - values @ gains, 1e-9) ** 2)]
    found = Normal(np.zeros(len(used)), vectors * values @ vectors.T)
    return FullCovariance(_shrunk(found, n, penalty), used, features.scaling(standardize=True))


def _sample(A: Operator, model: FullCovariance, counts: Array, wanted: int) -> Array:
    """Up to `wanted` rows, in order. Those that hold a rarely observed feature come first."""

    def lowest(keys: Array, rows: Array) -> tuple[Array, Array]:
        kept = np.sort(np.argsort(keys, kind="stable")[:wanted])
        return keys[kept], rows[kept]

    def draw(block: Array, positions: Array) -> tuple[Array, Array]:
        block = model.standardised(block)
        rarest = np.where(np.isnan(block), np.inf, counts).min(axis=1)
        keys, some = rarest * engine.uniforms(0, positions[0], len(block)), np.isfinite(rarest)
        return lowest(keys[some], block[some])

    def merge(*parts: tuple[Array, Array]) -> tuple[Array, Array]:
        return lowest(*map(np.concatenate, zip(*parts, strict=True)))

    _, rows = sweep_gappy_rows(A, "sample", draw, [Positions(A.shape[0])], combine=merge).total
    return np.asarray(rows)


def _streamed_moments(
    A: Operator, model: FullCovariance, normal: Normal
) -> tuple[int, Array, Array]:
    def on_block(block: Array) -> tuple[int, Array, Array]:
        rows = model.standardised(block)
        return GappyRows(rows[~np.isnan(rows).all(axis=1)]).moments(normal)

    count, sums, squares = sweep_gappy_rows(A, "covariance", on_block).total
    return count, sums, squares


def _choose_penalty(rows: Array, start: Normal) -> tuple[float, Normal]:
    """Walk from a mild penalty while held-out rows, given the gaps of others, are better filled."""
    rng, gaps = np.random.default_rng(0), np.isnan(rows)
    folds = np.array_split(rng.permutation(len(rows)), min(_FOLDS, len(rows)))
    folds = folds[: -(-_ENOUGH_HELD_OUT // len(folds[0]))]
    trials = []
    for held in folds:
        truth = np.tile(rows[held], (max(_ENOUGH_TRIALS // len(folds) // len(held), 1), 1))
        hidden = gaps[rng.integers(len(rows), size=len(truth))]
        # One more gap in each row keeps a trial useful where gaps are few or all alike.
        hidden[np.arange(len(truth)), rng.integers(rows.shape[1], size=len(truth))] = True
        test = GappyRows(np.where(hidden, np.nan, truth))
        trials.append((GappyRows(np.delete(rows, held, 0)), test, np.where(hidden, truth, np.nan)))

    def attempt(at: int, starts: list[Normal]) -> tuple[float, list[Normal]]:
        error, fits = 0.0, []
        for (train, test, truth), first in zip(trials, starts, strict=True):
            fit = _maximise(train.moments, first, _PENALTIES[at], _ROUGH_TOLERANCE, _ROUGH_STEPS)[0]
            # A feature is tried as often as it is seen, but matters as often as it is missing.
            errors = np.nansum((test.completed(fit)[0] + fit.mean - truth) ** 2, axis=0)
            error += (errors / (1 - gaps.mean(axis=0) + 1 / len(rows))).sum()
            fits.append(fit)
        return error, fits

    best = _FIRST_PENALTY
    least, fits = attempt(best, [start] * len(trials))
    for step, gain in _WORTHWHILE.items():
        while 0 <= best + step < len(_PENALTIES):
            error, others = attempt(best + step, fits)
            if not error < (1 - gain) * least:
                break
            best, least, fits = best + step, error, others
        if best != _FIRST_PENALTY:
            break
    return float(_PENALTIES[best]), fits[0]


def _maximise(
    expect: Expectation, model: Normal, penalty: float, tol: float, most_steps: int
) -> tuple[Normal, Normal, bool]:
    """The penalised model, the mean and covariance that it expects of the rows, and if it settled.

    EM crawls where most rows lack a feature, so steps are extrapolated by Anderson's method. That
    works on the covariance's logarithm, where every point is valid and changes are relative.
    """
    point, size = _as_point(model), len(model.mean)
    images: list[Array] = []
    moves: list[Array] = []
    for _ in range(most_steps):
        count, sums, squares = expect(model)
        shift = sums / count
        found = Normal(model.mean + shift, squares / count - np.outer(shift, shift))
        stepped = _shrunk(found, count, penalty)
        image = _as_point(stepped)
        move = image - point
        if moves and np.linalg.norm(move) > 2 * np.linalg.norm(moves[-1]):
            point, images, moves = images[-1], [], []  # the leap went astray: take the plain step
        else:
            images = [*images[-_REMEMBERED_STEPS:], image]
            moves = [*moves[-_REMEMBERED_STEPS:], move]
            weights = np.linalg.lstsq(np.diff(moves, axis=0).T, move, rcond=1e-8)[0]
            leap = weights @ np.diff(images, axis=0)
            # Where EM crawls, its own move says little of how far there is to go.
            if np.abs([move, leap]).max() <= (tol if len(moves) > 2 else tol / 100):
                return stepped, found, True
            point = image - leap / max(np.abs(leap).max(), 1)
        model = Normal(point[:size], _of_spectrum(np.exp, point[size:].reshape(size, size)))
    return stepped, found, False


def _shrunk(found: Normal, count: int, penalty: float) -> Normal:
    identity = np.eye(len(found.mean))
    return Normal(found.mean, (count * found.covariance + penalty * identity) / (count + penalty))


def _as_point(model: Normal) -> Array:
    logarithm = _of_spectrum(lambda values: np.log(np.maximum(values, 1e-12)), model.covariance)
    return np.append(model.mean, logarithm)


def _of_spectrum(function: Callable[[Array], Array], matrix: Array) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    return np.asarray(vectors * function(values) @ vectors.T)

"""The R-learner's built-in nuisance regression: its terms, and its cross-fitted coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from streamsvd.runtime.memory import Array

from .rows import Folds, Rows
from .sieves import Sieve
from .sparse_rows import SparseRows, symmetric
from .variables import Variable

Interactions = dict[tuple[int, ...], int]

_MOST_INTERACTION_COLUMNS = 700
_MOST_INTERACTION_ENTRIES = 200
_MOST_VARIABLES_FOR_TRIPLES = 12
_FREQUENCIES = 6
# From this many rows, a second, smaller basis is carried along to measure the nuisances' bias.
CHECKED_FROM = 20_000


@dataclass(frozen=True)
class FoldSums:
    """For each fold, u'u (above the diagonal) and u'targets."""

    grams: Array
    crosses: Array

    @classmethod
    def zeros(cls, folds: Folds, sieve: Sieve, n_targets: int) -> "FoldSums":
        shape = (folds.count, sieve.size)
        return cls(np.zeros((*shape, sieve.size)), np.zeros((*shape, n_targets)))

    def add(self, design: SparseRows, targets: SparseRows, folds: Array) -> None:
        design.add_cross(design, self.grams, folds)
        design.add_cross(targets, self.crosses, folds)

    def __add__(self, other: "FoldSums") -> "FoldSums":
        return FoldSums(self.grams + other.grams, self.crosses + other.crosses)

    def coefficients(self, sieve: Sieve, smaller: Sieve | None = None) -> Array:
        """For each fold, the fit to all the others: on `smaller`, but written in `sieve`."""
        gram, cross = self.grams.sum(axis=0), self.crosses.sum(axis=0)
        lift = None if smaller is None else sieve.refinement(smaller)
        fits = []
        for own_gram, own_cross in zip(self.grams, self.crosses, strict=True):
            left, right = symmetric(gram - own_gram), cross - own_cross
            if smaller is None or lift is None:
                fits.append(_ridge_solve(sieve, left, right))
            else:
                fits.append(lift @ _ridge_solve(smaller, lift.T @ left @ lift, lift.T @ right))
        return np.array(fits)


def choose_sieves(
    variables: Sequence[Variable],
    sample: Rows,
    targets: Array,
    n_rows: int,
    intervals: int | None,
    with_interactions: bool,
) -> tuple[Sieve, Sieve | None]:
    """The basis for a stratum of `n_rows`, and the smaller one that checks it.

    Every variable has splines on about ``n_rows**0.2`` intervals. Products of two or three are
    added, and refined, for as long as the sample's residuals in `targets` show them.
    """
    checked = n_rows >= CHECKED_FROM
    if intervals is None:
        intervals = 2 * round(n_rows**0.2 / 2) if checked else round(n_rows**0.2)
        while intervals > 1 and _sieve(variables, intervals, {}).size > n_rows / 10:
            intervals -= 1
    room = _sieve(variables, intervals, {}).size + _MOST_INTERACTION_COLUMNS
    room = min(room, n_rows // 10)
    found: Interactions = {}
    if with_interactions and len(variables) > 1:
        found = _interactions(variables, sample, targets, intervals, room)
    if not checked:
        return _sieve(variables, intervals, found), None
    # The table has the power to be biased by what the sample could not detect: go one step finer.
    finer = dict(found)
    for term, count in found.items():
        if _sieve(variables, intervals, finer | {term: 2 * count}).size <= room:
            finer[term] = 2 * count
    halved = {term: max(count // 2, 1) for term, count in finer.items()}
    divisor = max(count for count in range(1, intervals // 2 + 2) if intervals % count == 0)
    fewer = 1 if intervals == 2 else divisor
    return _sieve(variables, intervals, finer), _sieve(variables, fewer, halved)


def _sieve(variables: Sequence[Variable], intervals: int, interactions: Interactions) -> Sieve:
    terms = {(position,): intervals for position in range(len(variables))} | interactions
    axes = [tuple(variables[j].nuisance_axis(count) for j in term) for term, count in terms.items()]
    return Sieve(tuple(axes) or ((),))


def _ridge_solve(sieve: Sieve, gram: Array, cross: Array) -> Array:
    # Every term spans the constant, so some ridge is needed. Products get more, a twentieth of a
    # row, because correlated variables leave their corners nearly empty.
    ridges = [0.05 if len(term) > 1 else 1e-5 for term in sieve.terms]
    ridge = np.repeat(ridges, sieve.term_sizes) + 1e-11 * np.diag(gram).max()
    return np.asarray(cho_solve(cho_factor(gram + np.diag(ridge), check_finite=False), cross))


def _interactions(
    variables: Sequence[Variable], sample: Rows, targets: Array, intervals: int, room: int
) -> Interactions:
    probes = np.array([_probes(variable, sample) for variable in variables])
    most_entries = 3 * len(variables) + _MOST_INTERACTION_ENTRIES
    found: Interactions = {}

    def grow(scores: dict[tuple[int, ...], float]) -> bool:
        # Noise passes this about once in a hundred fits. Correlated variables echo a strong term
        # faintly, so weak ones wait for the next round.
        tests = len(scores) * _FREQUENCIES**2 * len(targets)
        least = max(2 * np.log(tests) + 5, 0.1 * max(scores.values()))
        before = dict(found)
        for term in sorted(scores, key=lambda term: -scores[term]):
            if scores[term] < least:
                break
            trial = found | {term: 2 * found.get(term, 0) or 1}
            sieve = _sieve(variables, intervals, trial)
            if trial[term] <= 8 and sieve.size <= room and sieve.entries <= most_entries:
                found.update(trial)
        return found != before

    for _ in range(8):
        residuals = _residuals(_sieve(variables, intervals, found), sample, targets)
        if not grow(_pair_scores(probes, residuals)) and not (
            3 <= len(variables) <= _MOST_VARIABLES_FOR_TRIPLES
            and grow(_triple_scores(probes, residuals))
        ):
            break
    return found


def _residuals(sieve: Sieve, sample: Rows, targets: Array) -> Array:
    """Scaled so that their products with a probe are z-scores. Shape (targets, rows)."""
    design = sieve(sample)
    gram, cross = np.zeros((sieve.size, sieve.size)), np.zeros((sieve.size, len(targets)))
    design.add_cross(design, gram)
    design.add_cross(SparseRows.of(targets), cross)
    residuals = targets - design.times(_ridge_solve(sieve, symmetric(gram), cross)).T
    norms = np.linalg.norm(residuals, axis=1, keepdims=True)
    return np.asarray(residuals / np.maximum(norms, 1e-300), np.float32, order="C")


def _probes(variable: Variable, sample: Rows) -> Array:
    """Standardised cosines of the rank, or indicators of the commonest levels."""
    steps = np.arange(_FREQUENCIES, dtype=np.float32)[:, None]
    if variable.fixed is not None and variable.fixed.degree == 0:
        probes = (sample.codes(variable.name, variable.typical) == steps).astype(np.float32)
    else:
        probes = np.cos((steps + 1) * (np.pi * variable.ranks(sample[variable.name])).astype("f"))
    probes -= probes.mean(axis=1, keepdims=True)
    # The floor keeps one row of a rare level from passing for a pattern.
    return np.asarray(probes / np.maximum(probes.std(axis=1, keepdims=True), 0.1))


def _largest_scores(probes: Array, weights: Array) -> Array:
    """For each two variables, the largest squared z-score of a product of their probes."""
    flat = probes.reshape(-1, probes.shape[-1])
    scores = np.max([((flat * weight) @ flat.T) ** 2 for weight in weights], axis=0)
    return np.asarray(scores.reshape(probes.shape[:2] * 2).max(axis=(1, 3)))


def _pair_scores(probes: Array, residuals: Array) -> dict[tuple[int, ...], float]:
    scores = _largest_scores(probes, residuals)
    return {pair: float(scores[pair]) for pair in combinations(range(len(probes)), 2)}


def _triple_scores(probes: Array, residuals: Array) -> dict[tuple[int, ...], float]:
    smooth, found = probes[:, :2], {}
    for first in range(len(probes) - 2):
        weights = (smooth[first][:, None] * residuals).reshape(-1, residuals.shape[1])
        scores = _largest_scores(smooth[first + 1 :], weights)
        for j, k in combinations(range(len(scores)), 2):
            found[first, first + 1 + j, first + 1 + k] = float(scores[j, k])
    return dict(found.items())

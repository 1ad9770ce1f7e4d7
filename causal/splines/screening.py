"""Tests of a sample's residuals for patterns that a regression has missed."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from streamsvd.engine import Array

from ..data.clusters import cluster_codes, design_effect
from ..data.rows import Batch
from .variables import Variable

# Positions of one, two or three variables.
Term = tuple[int, ...]
# For each target, a squared z-score, or 0 where noise could have given it.
Patterns = dict[Term, Array]

_FREQUENCIES = 6
_MOST_BINS = 128
_TILE = 4000
_MOST_VARIABLES_FOR_TRIPLES = 16


class Screen:
    """Probes of the variables over one sample."""

    def __init__(self, variables: Sequence[Variable], sample: Batch) -> None:
        n_bins = int(np.clip(len(sample) // 30, 2, _MOST_BINS))
        self._bins, self._clusters = {}, cluster_codes(sample)
        self._probes = np.empty((len(variables), _FREQUENCIES, len(sample)), np.float32)
        steps = np.arange(_FREQUENCIES, dtype=np.float32)[:, None]
        for position, (variable, probes) in enumerate(zip(variables, self._probes, strict=True)):
            if variable.is_category:  # the commonest levels
                probes[:] = sample.codes(variable.name, variable.typical) == steps
            else:
                ranks = variable.ranks(sample[variable.name])
                np.cos((steps + 1) * (np.pi * ranks).astype(np.float32), out=probes)
                if variable.is_continuous:
                    self._bins[position] = np.minimum(ranks * n_bins, n_bins - 1).astype(np.uint8)
            probes -= probes.mean(axis=1, keepdims=True)
            # The floor keeps one row of a rare level from passing for a pattern.
            probes /= np.maximum(probes.std(axis=1, keepdims=True), 0.1)

    def patterns(self, residuals: Array) -> Iterator[Patterns]:
        """Those in single variables, then pairs, then triples; each is sought only if asked for.

        `residuals` has shape (targets, rows), and each target has length 1.
        """
        yield self._singles(residuals)
        count, narrow = len(self._probes), residuals.astype(np.float32, order="C")
        scores = _largest_scores(self._probes, narrow)
        pairs: Patterns = {pair: scores[:, *pair] for pair in combinations(range(count), 2)}
        yield self._significant(pairs, residuals)
        smooth = self._probes[:, :2]
        triples: Patterns = {}
        for first in range(count - 2 if count <= _MOST_VARIABLES_FOR_TRIPLES else 0):
            later = smooth[first + 1 :]
            scores = np.maximum(*(_largest_scores(later, narrow * row) for row in smooth[first]))
            for j, k in combinations(range(len(later)), 2):
                triples[first, first + 1 + j, first + 1 + k] = scores[:, j, k]
        yield self._significant(triples, residuals)

    def _significant(self, scores: Patterns, residuals: Array) -> Patterns:
        # Noise passes this about once in a hundred fits.
        least = 2 * np.log(max(sum(map(len, scores.values())), 1) * _FREQUENCIES**2) + 5
        scores = {
            term: part / self._inflation(term, residuals)
            for term, part in scores.items()
            if part.max() > least
        }
        return {term: part * (part > least) for term, part in scores.items() if part.max() > least}

    def _inflation(self, term: Term, residuals: Array) -> Array | float:
        """For each target, the design effect of the term's smoothest probes."""
        if self._clusters is None:
            return 1.0
        probes = self._probes[term[0], : 3 if len(term) > 1 else _FREQUENCIES]
        for position in term[1:]:
            probes = (probes[:, None] * self._probes[position, :3]).reshape(-1, probes.shape[1])
        return np.array([design_effect(self._clusters, (probes * row).T) for row in residuals])

    def _singles(self, residuals: Array) -> Patterns:
        """A chi-squared test of the mean residual in narrow bins, less its degrees of freedom."""
        found: Patterns = {}
        for position, bins in self._bins.items():
            sums, squares = (
                np.array([np.bincount(bins, row) for row in part])
                for part in (residuals, residuals**2)
            )
            counts = np.bincount(bins)
            # A bin's own variance allows for uneven noise, and the pooled one for heavy tails.
            variances = np.maximum(squares, np.maximum(counts, 1) / len(bins))
            df = np.count_nonzero(counts)
            excess = (sums**2 / variances).sum(axis=1) / self._inflation(
                (position,), residuals
            ) - df
            if (significant := excess > 4 * np.sqrt(2 * df) + 8).any():
                found[position,] = excess * significant
        return found


def _largest_scores(probes: Array, residuals: Array) -> Array:
    """For each target and two variables, the largest squared z-score of a product of probes."""
    flat = probes.reshape(-1, probes.shape[-1])
    scores = np.zeros((len(residuals), len(flat), len(flat)))
    for start in range(0, flat.shape[1], _TILE):
        part = flat[:, start : start + _TILE]
        scores += [(part * row) @ part.T for row in residuals[:, start : start + _TILE]]
    scores **= 2
    return np.asarray(scores.reshape(len(scores), *probes.shape[:2] * 2).max(axis=(2, 4)))

"""Tests of a sample's residuals for patterns that a regression has missed."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

import numpy as np

from streamsvd.engine import Array

from ..data.clusters import cluster_codes, design_effect
from ..data.rows import Batch
from .room import require_room
from .variables import Variable

# Positions of one, two or three variables.
Term = tuple[int, ...]
# For each target, a squared z-score, or 0 where noise could have given it.
Patterns = dict[Term, Array]

_FREQUENCIES = 6
_MOST_BINS = 128
_TILE = 4000
_STEPS = np.arange(_FREQUENCIES, dtype=np.float32)[:, None]
_MOST_VARIABLES_FOR_TRIPLES = 16


class Screen:
    """Probes of the variables over one sample. They are made as they are needed, from one number
    a row: an angle, or the position of a level.
    """

    def __init__(self, variables: Sequence[Variable], sample: Batch) -> None:
        n_bins = int(np.clip(len(sample) // 30, 2, _MOST_BINS))
        self._bins, self._clusters = {}, cluster_codes(sample)
        require_room((5 * len(variables) + 100) * len(sample), len(sample))
        self._is_category = np.array([variable.is_category for variable in variables])
        self._places = np.empty((len(variables), 1, len(sample)), np.float32)
        self._means = np.zeros((len(variables), _FREQUENCIES, 1), np.float32)
        self._scales = np.ones_like(self._means)
        for position, variable in enumerate(variables):
            if variable.is_category:  # the commonest levels
                self._places[position] = sample.codes(variable.name, variable.typical)
            else:
                ranks = variable.ranks(sample[variable.name])
                self._places[position] = np.pi * ranks
                if variable.is_continuous:
                    self._bins[position] = np.minimum(ranks * n_bins, n_bins - 1).astype(np.uint8)
            (probes,) = self._probes([position])
            self._means[position] = probes.mean(axis=1, keepdims=True)
            # The floor keeps one row of a rare level from passing for a pattern.
            self._scales[position] = 1 / np.maximum(probes.std(axis=1, keepdims=True), 0.1)

    def patterns(self, residuals: Array) -> Iterator[Patterns]:
        """Those in single variables, then pairs, then triples; each is sought only if asked for.

        `residuals` has shape (targets, rows), and each target has length 1.
        """
        count, _, n_rows = self._places.shape
        width, for_triples = count * _FREQUENCIES, count * (count <= _MOST_VARIABLES_FOR_TRIPLES)
        a_row = 16 * len(residuals) + 8 * for_triples
        require_room(a_row * n_rows + width * (12 * _TILE + 10 * len(residuals) * width), n_rows)
        yield self._singles(residuals)
        narrow = residuals.astype(np.float32, order="C")
        spans = [slice(start, start + _TILE) for start in range(0, n_rows, _TILE)]
        scores = _largest_scores((self._probes(slice(None), s), narrow[:, s]) for s in spans)
        pairs: Patterns = {pair: scores[:, *pair] for pair in combinations(range(count), 2)}
        yield self._significant(pairs, residuals)
        smooth = self._probes(slice(for_triples), count=2)
        triples: Patterns = {}
        for first in range(for_triples - 2):
            later = smooth[first + 1 :]
            tiled = ((later[..., s], narrow[:, s] * smooth[first, :, None, s]) for s in spans)
            scores = _largest_scores(tiled).reshape(2, -1, len(later), len(later)).max(axis=0)
            for j, k in combinations(range(len(later)), 2):
                triples[first, first + 1 + j, first + 1 + k] = scores[:, j, k]
        yield self._significant(triples, residuals)

    def _probes(
        self, which: slice | list[int], span: slice = slice(None), count: int = _FREQUENCIES
    ) -> Array:
        """The first `count` of some variables: shape (variables, count, rows)."""
        places, is_category = self._places[which, :, span], self._is_category[which]
        probes = (_STEPS[:count] + 1) * places
        np.cos(probes, out=probes)
        probes[is_category] = places[is_category] == _STEPS[:count]
        probes -= self._means[which, :count]
        probes *= self._scales[which, :count]
        return np.asarray(probes)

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
        probes, *others = self._probes(list(term), count=3 if len(term) > 1 else _FREQUENCIES)
        require_room((100 + 24 * 3 ** len(term)) * len(self._clusters), len(self._clusters))
        for other in others:
            probes = (probes[:, None] * other).reshape(-1, probes.shape[1])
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


def _largest_scores(tiles: Iterable[tuple[Array, Array]]) -> Array:
    """For each target and two variables, the largest squared z-score of a product of probes.

    Each of the `tiles` has the probes and the residuals of some rows.
    """
    scores = np.empty(0)
    for probes, residuals in tiles:
        flat, rows = (part.reshape(-1, part.shape[-1]) for part in (probes, residuals))
        scores = scores if scores.size else np.zeros((len(rows), len(flat), len(flat)))
        for total, row in zip(scores, rows, strict=True):
            total += (flat * row) @ flat.T
    scores **= 2
    return np.asarray(scores.reshape(len(scores), *probes.shape[:2] * 2).max(axis=(2, 4)))

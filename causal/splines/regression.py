"""The built-in nuisance regression: its terms, and its cross-fitted coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve

from streamsvd.engine import Array

from ..data.clusters import cluster_codes, share_between
from ..data.features import pseudo_inverse
from ..data.rows import Batch, Folds
from .bases import Sieve
from .learned import LearnedColumns
from .neighbours import shared_by_neighbours
from .projection import ridge_factor
from .room import require_room
from .screening import Patterns, Screen, Term
from .search import Formula, Terms, grow
from .sparse_rows import SparseRows, packed_size, unpacked
from .variables import Variable

_MOST_ADDED_COLUMNS = 700
_MOST_ADDED_ENTRIES = 200
_MOST_INTERVALS, _MOST_PRODUCT_INTERVALS = 128, 8
# From this many rows, a second, smaller basis is carried along to measure the nuisances' bias.
CHECKED_FROM = 20_000
_MOST_OWN_WEIGHT = 0.5
# A column describes clusters if this share of its variance is between them.
_DESCRIBES, _FEW_CLUSTERS = 0.9, 100
_TILE_BYTES = 24_000_000  # for expanding a sieve's `tile_rows`
_MOST_SEARCHED_ENTRIES = 2_500_000
_SEARCH_ENTRIES = 40  # a row, since a search adds terms as it goes and holds candidates for them


class FoldSums(NamedTuple):
    """For each fold, u'u (as a packed triangle) and u'targets."""

    grams: Array
    crosses: Array

    @classmethod
    def zeros(cls, folds: Folds, sieve: Sieve, n_targets: int) -> "FoldSums":
        grams = np.zeros((folds.count, packed_size(sieve.size)))
        return cls(grams, np.zeros((folds.count, sieve.size, n_targets)))

    @staticmethod
    def bytes_of(folds: Folds, sieve: Sieve, n_targets: int) -> int:
        return 8 * folds.count * (packed_size(sieve.size) + sieve.size * n_targets)

    @staticmethod
    def bytes_to_solve(sieve: Sieve) -> int:
        """Beside the sums: one fold's Gram matrix, its factor, and a triangle or two."""
        return 28 * sieve.size**2

    def add(
        self, design: SparseRows, targets: SparseRows, folds: Array, weights: Array | None
    ) -> None:
        if weights is not None:
            design, targets = design.scaled(roots := np.sqrt(weights)), targets.scaled(roots)
        design.add_packed_gram(self.grams, folds)
        design.add_cross(targets, self.crosses, folds)

    def pooled(self, sieve: Sieve) -> tuple[Array, Array]:
        """The fit to all rows, and the inverse Gram matrix that `left_out` needs."""
        gram = unpacked(self.grams.sum(axis=0), sieve.size)
        inverse = _ridge_solve(sieve, gram, np.eye(sieve.size))
        return inverse @ self.crosses.sum(axis=0), inverse

    def coefficients(self, sieve: Sieve, smaller: Sieve | None = None) -> Array:
        """For each fold, the fit to all the others: on `smaller`, but written in `sieve`."""
        gram, cross = self.grams.sum(axis=0), self.crosses.sum(axis=0)
        lift = np.empty(0) if smaller is None else sieve.refinement(smaller)

        def without(fold: int) -> Array:
            left, right = unpacked(gram - self.grams[fold], sieve.size), cross - self.crosses[fold]
            if smaller is None:
                return _ridge_solve(sieve, left, right)
            left = lift.T @ left
            return np.asarray(lift @ _ridge_solve(smaller, left @ lift, lift.T @ right))

        return np.array([without(fold) for fold in range(len(self.grams))])


def left_out(design: SparseRows, inverse: Array, rows: Batch) -> Array:
    """What turns each residual of the fit to all rows into that of the fit without its row.

    A row that decides most of its own fit, as one alone in its level does, has no honest
    prediction. The cap leaves its residual near zero, so that it does not count.
    """
    leverage = rows.weighted(design.quadratic_forms(inverse))
    return np.asarray(1 / (1 - np.minimum(leverage, _MOST_OWN_WEIGHT)))


@dataclass(frozen=True)
class Choice:
    """The basis, the smaller one that checks it, and the confounding that it is known to miss.

    `doubt` is about how many standard errors of bias the `learned` columns may leave. Rows that
    are close in the two columns `shared_nearby` still have related outcomes and doses.
    """

    sieve: Sieve
    smaller: Sieve | None = None
    missed: str | None = None
    determines_dose: bool = False
    learned: LearnedColumns = field(default_factory=LearnedColumns)
    doubt: float = 0.0
    shared_nearby: tuple[str, ...] = ()

    def design(self, rows: Batch) -> SparseRows:
        return self.sieve(self.learned(rows))

    def beside(self, held: Sieve) -> "Choice":
        """With the `held` terms in both bases."""
        smaller = self.smaller and Sieve(self.smaller.terms + held.terms)
        return replace(self, sieve=Sieve(self.sieve.terms + held.terms), smaller=smaller)

    def unexplained(self, rows: Batch, targets: Array) -> Array:
        """The `targets`, of shape (count, rows), less their fit to these rows."""
        centred = targets - targets.mean(axis=1, keepdims=True)  # the ridge would shrink a mean
        return _unexplained(self.sieve, self.learned(rows), centred)


def choose_sieves(
    variables: Sequence[Variable],
    sample: Batch,
    targets: Array,
    n_rows: int,
    *,
    intervals: int | None,
    with_interactions: bool,
    with_features: bool,
    searches_all: bool = False,
) -> Choice:
    """For a stratum of `n_rows`. `targets` are the sample's outcome, then functions of its dose.

    Every variable starts with splines on about ``n_rows**0.2`` intervals. Rules and indices are
    learned from what those miss. Then splines are refined, and products of two or three variables
    added, for as long as the residuals show a need. Rules and indices are sought in a part of a
    large sample, unless it `searches_all`.
    """
    if not variables:
        return Choice(Sieve(((),)))
    terms, count = _first_terms(variables, n_rows, intervals)
    of_clusters = {} if intervals else _terms_of_clusters(variables, sample, terms)
    others = [variable for j, variable in enumerate(variables) if (j,) not in of_clusters]
    if of_clusters and _has_few_dosed_clusters(sample, targets[1]):
        held = _sieve(variables, of_clusters)
        choice = choose_sieves(
            others,
            sample,
            _unexplained(held, sample, targets),
            n_rows,
            intervals=None,
            with_interactions=with_interactions,
            with_features=with_features,
            searches_all=searches_all,
        )
        return choice.beside(held)
    formula = Formula(
        tuple(variables), terms | of_clusters, most_intervals=intervals or _MOST_INTERVALS
    )
    start, checked = formula.sieve, n_rows >= CHECKED_FROM
    room = min(start.size + _MOST_ADDED_COLUMNS, n_rows // 10)
    if 2 * start.size > n_rows:  # the caller refuses this
        return Choice(start)
    if with_features:
        few = _searched_rows(sample, n_rows, start, searches_all)
        room = max(room, start.size + min(n_rows // 40, _MOST_ADDED_COLUMNS))
        formula = _grown(formula, sample.take(few), targets[:, few], room, max(count, 4), checked)
        require_room(8 * (len(formula.learned) + 8) * len(sample) + _TILE_BYTES, len(sample))
        sample = formula.learned(sample)
    most = _Limits(room, start.entries + _MOST_ADDED_ENTRIES, n_rows, intervals, with_interactions)
    refinement = _Refinement(formula, most, Screen(formula.variables, sample), targets)
    if (left := refinement.settle(replace(sample, weights=None))) is None:
        return Choice(refinement.formula.sieve, determines_dose=True)
    # The rows as they are have more power, but sampling by dose or outcome can hide a pattern.
    if sample.weights is not None:
        refinement.settle(sample)
    if checked:  # the table has the power to be biased by what the sample could not detect
        refinement.refine_products()
    if nearby := shared_by_neighbours(others, sample, targets, refinement.residuals):
        refinement.cover(tuple(j for j, v in enumerate(variables) if v.name in nearby))
    formula = refinement.formula
    fewer = {term: _largest_divisor(count) for term, count in formula.terms.items()}
    return Choice(
        formula.sieve,
        formula.with_terms(fewer).sieve if checked else None,
        _worst_missed(formula.variables, left, len(sample), n_rows),
        learned=formula.learned,
        doubt=formula.doubt * n_rows**0.5,
        shared_nearby=nearby,
    )


class _Limits(NamedTuple):
    """The most `columns` of a basis and `entries` in its rows, and what bounds its intervals."""

    columns: int
    entries: int
    n_rows: int
    intervals: int | None
    with_interactions: bool

    def of_term(self, variables: Sequence[Variable], term: Term) -> int:
        if len(term) > 1:
            return _MOST_PRODUCT_INTERVALS * self.with_interactions
        return _limit(variables[term[0]], self.n_rows, self.intervals)


@dataclass
class _Refinement:
    """A `formula` that gains finer splines and products, as the `screen` finds patterns.

    `residuals` are those that it screened last.
    """

    formula: Formula
    most: _Limits
    screen: Screen
    targets: Array
    residuals: Array = field(init=False)

    def settle(self, rows: Batch) -> Patterns | None:
        """Refine the terms. Returns the patterns left, or None if nothing is left of the dose."""
        while True:
            self.residuals = residuals = _residuals(self.formula.sieve, rows, self.targets)
            if not residuals[1:].any() and np.ptp(self.targets[1:], axis=1).any():
                return None
            left: Patterns = {}
            for patterns in self.screen.patterns(residuals):
                left |= patterns
                if self._refine_strongest(patterns):
                    break
            else:
                return left

    def refine_products(self) -> None:
        """Take each product one step finer."""
        for term in [term for term in self.formula.terms if len(term) > 1]:
            self._refine(term, 2 * self.most.of_term(self.formula.variables, term))

    def cover(self, pair: Term) -> None:
        """The finest product that has room, for a pattern whose form no search has found."""
        if not self.most.with_interactions:
            return
        limits = (
            _limit(self.formula.variables[j], self.most.n_rows, self.most.intervals) for j in pair
        )
        for count in range(min(limits) // 2 * 2, self.formula.terms.get(pair, 0), -2):
            if self._take(pair, count):
                return

    def _refine_strongest(self, patterns: Patterns) -> bool:
        """Correlated variables echo a strong term faintly, so weak ones wait a round."""
        least = 0.0
        for term in sorted(patterns, key=lambda term: -patterns[term].max()):
            most = self.most.of_term(self.formula.variables, term)
            if patterns[term].max() >= least and self._refine(term, most):
                least = least or 0.1 * patterns[term].max()
        return least > 0

    def _refine(self, term: Term, most_intervals: int) -> bool:
        finer = 2 * self.formula.terms.get(term, 0) or 1
        return finer <= most_intervals and self._take(term, finer)

    def _take(self, term: Term, count: int) -> bool:
        trial = self.formula.with_terms({term: count})
        if trial.sieve.size > self.most.columns or trial.sieve.entries > self.most.entries:
            return False
        self.formula = trial
        return True


def most_searched_rows(entries: int) -> int:
    """How many rows of so many `entries` a search may take, whatever the size of the table."""
    return _MOST_SEARCHED_ENTRIES // max(entries, _SEARCH_ENTRIES)


def _searched_rows(sample: Batch, n_rows: int, start: Sieve, searches_all: bool) -> Array | slice:
    """The positions in the sample at which rules and indices are sought."""
    # A rule's error falls as 1 / rows, so this many keep it below the standard error.
    wanted = max(CHECKED_FROM, min(int(25 * n_rows**0.5), most_searched_rows(start.entries)))
    if searches_all or wanted >= len(sample):
        return slice(None)
    return np.linspace(0, len(sample), wanted, endpoint=False).astype(np.intp)


def _worst_missed(
    variables: Sequence[Variable], left: Patterns, n_sampled: int, n_rows: int
) -> str | None:
    """The term, if any, whose pattern in both the outcome and the dose biases the effect."""
    in_errors = {t: np.sqrt(z[0] * z[1:].max() * n_rows) / n_sampled for t, z in left.items()}
    worst = max(in_errors, key=lambda term: in_errors[term], default=None)
    return " x ".join(variables[j].name for j in worst) if worst and in_errors[worst] > 1 else None


def _grown(
    formula: Formula, rows: Batch, targets: Array, room: int, intervals: int, is_large: bool
) -> Formula:
    """The rows as they are have more power, but sampling by dose or outcome can hide a pattern."""
    # Both sides together place a step better, and the bias that they bring fades with rows.
    grown = partial(grow, room=room, index_intervals=intervals, apart=not is_large, narrows=True)
    formula = grown(formula, rows, targets)
    if rows.weights is None:
        return formula
    rows = formula.learned(rows)
    weighted = rows.weighted(_unexplained(formula.sieve, rows, targets))
    larger = grown(formula, rows, weighted)
    return replace(larger, doubt=formula.doubt + larger.doubt)


def most_columns(variables: Sequence[Variable], n_rows: int, intervals: int | None) -> int:
    """The largest basis that `choose_sieves` can give, whatever the sample shows."""
    first = _sieve(variables, _first_terms(variables, n_rows, intervals)[0]).size
    return first + min(n_rows // 10, _MOST_ADDED_COLUMNS) if variables else 1


def _first_terms(
    variables: Sequence[Variable], n_rows: int, intervals: int | None
) -> tuple[Terms, int]:
    """A spline for each variable, and the intervals of those that can fill them."""
    checked = n_rows >= CHECKED_FROM
    count = intervals or (2 * round(n_rows**0.2 / 2) if checked else round(n_rows**0.2))
    terms: Terms = {(j,): min(count, _limit(v, n_rows, intervals)) for j, v in enumerate(variables)}
    while not intervals and count > 1 and _sieve(variables, terms).size > n_rows / 10:
        count -= 1
        terms = {term: min(count, own) for term, own in terms.items()}
    return terms, count


def _terms_of_clusters(variables: Sequence[Variable], sample: Batch, terms: Terms) -> Terms:
    """Fewer intervals, or lines, for what describes whole clusters: it has one value for each."""
    if (codes := cluster_codes(sample)) is None:
        return {}
    own: Terms = {
        (j,): terms[j,]
        for j, variable in enumerate(variables)
        if not variable.is_category and share_between(codes, sample[variable.name]) > _DESCRIBES
    }
    while any(own.values()) and _sieve(variables, own).size > (codes.max() + 1) / 10:
        own = {term: min(count, max(own.values()) - 1) for term, count in own.items()}
    return own


def _has_few_dosed_clusters(sample: Batch, dose: Array) -> bool:
    """A search among what describes such clusters would only learn which had which dose."""
    codes = cluster_codes(sample)
    return codes is not None and codes.max() < _FEW_CLUSTERS and share_between(codes, dose) > 0.5


def _limit(variable: Variable, n_rows: int, intervals: int | None) -> int:
    """An interval with few rows, or few distinct values, predicts wildly for the fold left out."""
    return intervals or max(min(variable.n_values // 4, n_rows // 100, _MOST_INTERVALS), 1)


def _largest_divisor(count: int) -> int:
    return max((part for part in range(1, count) if count % part == 0), default=min(count, 1))


def _sieve(variables: Sequence[Variable], terms: Terms) -> Sieve:
    return Formula(tuple(variables), terms).sieve


def _ridge_solve(sieve: Sieve, gram: Array, cross: Array) -> Array:
    # Every term spans the constant, so some ridge is needed. Products get more, a twentieth of a
    # row, because correlated variables leave their corners nearly empty.
    ridges = [0.05 if len(term) > 1 else 1e-5 for term in sieve.terms]
    ridge = np.repeat(ridges, sieve.term_sizes) + 1e-11 * np.diag(gram).max()
    return np.asarray(cho_solve((ridge_factor(gram, ridge), True), cross))


def _unexplained(sieve: Sieve, sample: Batch, targets: Array) -> Array:
    """The `targets` less their fit, with any weights."""
    working = 32 * len(targets) * len(sample) + _TILE_BYTES
    require_room(working + 21 * sieve.size**2, len(sample))
    numbered = replace(sample, index=np.arange(len(sample)))
    tiles = list(numbered.tiles(sieve.tile_rows))
    sums = FoldSums.zeros(Folds(1, 0), sieve, len(targets))
    for tile in tiles:
        own = SparseRows.of(targets[:, tile.index])
        sums.add(sieve(tile), own, np.zeros(len(tile), np.intp), tile.weights)
    coefficients = _ridge_solve(sieve, unpacked(sums.grams[0], sieve.size), sums.crosses[0])
    fitted = np.concatenate([sieve(tile).times(coefficients) for tile in tiles])
    return np.asarray(targets - fitted.T)


def _residuals(sieve: Sieve, sample: Batch, targets: Array) -> Array:
    """Times any weights, and of length 1. The outcome's also leaves out what the dose explains."""
    residuals = _unexplained(sieve, sample, targets)
    products = sample.weighted(residuals) @ residuals.T
    residuals[0] -= products[0, 1:] @ pseudo_inverse(products[1:, 1:]) @ residuals[1:]
    residuals = sample.weighted(residuals)
    # What is left of an exact fit is rounding error, whose patterns mean nothing.
    lengths = np.linalg.norm(residuals, axis=1, keepdims=True)
    exact = lengths <= 1e-5 * np.linalg.norm(targets, axis=1, keepdims=True)
    return np.asarray(residuals / np.where(exact, np.inf, lengths))

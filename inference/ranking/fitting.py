"""A whole fit: a split, a search without the held-out entries, and sweeps over everything."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Journal, Need, Operator, Panel, Positions

from ..lowrank.ceilings import MaxRank, ceiling, require_max_rank
from ..lowrank.observed import Observed, Split
from .als import Factors, Objective, Penalties, axes_of, first_factors, padded
from .holdout import Holdout, Marks, Recall
from .model import Interest, column_side, liked, row_side
from .picks import Picks, strength_of
from .trials import TRIAL_SWEEPS, Attempt, Trials

Auto = Literal["auto"]

# The search halves or doubles this, and each doubling costs twice as much.
_FIRST_RANK = 64
_CEILINGS = _FIRST_RANK, 128, 256
_FIRST = {"penalty": 1.1, "confidence": 5.0}
# They start from the best trial, and have only the held-out entries to take in.
_LAST_SWEEPS = 2
# A third would add about 1% to the recall, and a third to the time.
_TRIAL_SWEEPS_IF_LARGE = 2
# The multiplications in a pass that make a fit of about a second.
_CHEAP = 5e8
# The share that the weaker half of the factors must add for the rank to double, by whether the data
# is large. The next doubling adds between a seventh and a half of that, at twice the cost.
_WORTH_DOUBLING = {False: 0.02, True: 0.1}
# Fewer rows cannot compare settings. Each is scored against every column, so more are dear.
_FEWEST_SCORED_ROWS, _MOST_SCORED_ROWS = 20, 4000
# The scored rows' entries are kept in memory.
_MOST_SCORED_ENTRIES = 400_000
# Beyond twice this many entries, penalties are chosen on a sample of the rows that has this many.
_SAMPLED_ENTRIES = 1_000_000
# For each entry, with room for the factors to stay in memory beside the copy.
_BYTES_TO_COPY = 24


@dataclass(frozen=True)
class RankingSettings:
    """The parameters of `Recommender`, checked."""

    rank: int | Auto = "auto"
    max_rank: MaxRank = "auto"
    penalty: float | Auto = "auto"
    confidence: float | Auto = "auto"
    validation_fraction: float = 0.1

    def __post_init__(self) -> None:
        if self.rank != "auto":
            engine.require_count("rank, unless it is 'auto',", self.rank, 1)
        require_max_rank(self.max_rank)
        if self.penalty != "auto":
            engine.require_between("penalty, unless it is 'auto',", self.penalty, 1e-4, 1e4)
        if self.confidence != "auto":
            engine.require_between("confidence, unless it is 'auto',", self.confidence, 0, 1e4)
        engine.require_between("validation_fraction", self.validation_fraction, 0, 0.5)

    @property
    def first_rank(self) -> int:
        return _FIRST_RANK if self.rank == "auto" else self.rank

    @property
    def free(self) -> list[str]:
        return [name for name in _FIRST if getattr(self, name) == "auto"]

    def largest_rank(self, shape: tuple[int, int]) -> int:
        most = ceiling(self.max_rank, _CEILINGS, partial(_fit_bytes, shape))
        return min(most if self.rank == "auto" else self.rank, *shape)

    def need(self, shape: tuple[int, int]) -> Need:
        rank = self.largest_rank(shape)
        sizes = 40 * rank**2, _fit_bytes(shape, rank)
        if self.rank != "auto":
            return Need(f"ranking of rank {rank}", *sizes)
        return Need(f"ranking of rank up to {rank}", *sizes, advice="Or lower `max_rank`.")


def _fit_bytes(shape: tuple[int, int], rank: int) -> int:
    """A step reads three arrays of factors and writes three, beside the start and best fit."""
    return 8 * 4 * padded(rank) * sum(shape)


def fit(A: Operator, settings: RankingSettings, journal: Journal) -> Interest:
    """Fit a matrix of tiles."""
    engine.require_needs([settings.need(A.shape)])
    given = {name: float(getattr(settings, name)) for name in _FIRST if name not in settings.free}
    penalties = Penalties(**_FIRST | given, strength=strength_of(A))
    picks, most = Picks.of(A), settings.largest_rank(A.shape)
    rank = min(settings.first_rank, most)
    square = engine.are_one_set(A.row_labels, A.col_labels)
    symmetric = square and A.is_symmetric()
    skips_own = symmetric or A.row_labels is A.col_labels

    validation, personal = None, True
    if trials := _trials(picks, settings, journal, symmetric, skips_own):
        best = _best_trial(trials, rank, most, penalties, settings)
        validation, personal = _against_popularity(trials, best.marks)
        rank, penalties, sweeps = best.rank, best.penalties, _LAST_SWEEPS
        start: Callable[[], Factors] = [best.factors].pop  # which lets go of them
        del trials, best
    else:
        start = partial(first_factors, picks, rank, journal.seed)
        sweeps = TRIAL_SWEEPS + _LAST_SWEEPS
    objective = Objective.of(picks, penalties)
    with engine.stage("Fitting all the entries"):
        X, Y = objective.swept(start, sweeps, journal, "last")

    return Interest(
        rank=rank,
        rows=row_side(A.row_labels, X, liked(A), rank, personal),
        columns=column_side(A.col_labels, Y, liked(A.T), rank, A.shape[0]),
        penalties=penalties,
        of_rows=objective.of_rows,
        of_columns=objective.of_columns,
        axes=axes_of(Y, picks.col_counts, objective.of_columns),
        personal=personal,
        skips_own=skips_own,
        validation=validation,
    )


def _trials(
    picks: Picks, settings: RankingSettings, journal: Journal, symmetric: bool, skips_own: bool
) -> Trials | None:
    """None if too few rows have held-out entries to say anything."""
    A, share, seed = picks.matrix, settings.validation_fraction, journal.seed
    if not share:
        return None
    training = Observed(A, split=Split(seed, low=share), symmetric=symmetric)
    held_out = Observed(A, split=Split(seed, high=share), symmetric=symmetric)

    def scored(counts: Array) -> float:
        return float(np.sum(1 - (1 - share) ** counts - share**counts, where=counts > 0))

    expected = max(engine.reduce_rows("sample", scored, picks.row_counts), 1)
    rate = min(_MOST_SCORED_ROWS / expected, _MOST_SCORED_ENTRIES / picks.n_entries)
    rate = max(rate, 10 * _FEWEST_SCORED_ROWS / expected)
    holdout = Holdout.of(training, held_out, _some_rows(picks.row_counts, rate, seed), skips_own)
    if len(holdout.rows) < _FEWEST_SCORED_ROWS:
        return None
    # A copy halves the time of a sweep, which otherwise draws the split again in each pass.
    copied = picks.n_entries <= 2 * _SAMPLED_ENTRIES or engine.current_plan().holds_panel(
        _BYTES_TO_COPY * picks.n_entries
    )
    return Trials(Picks.of(engine.tiled(training) if copied else training), holdout, journal)


@engine.stage("Tuning on held-out entries")
def _best_trial(
    trials: Trials, rank: int, most: int, penalties: Penalties, settings: RankingSettings
) -> Attempt:
    free, large = settings.free, trials.picks.n_entries > 2 * _SAMPLED_ENTRIES
    if large:
        trials = replace(trials, sweeps=_TRIAL_SWEEPS_IF_LARGE)
    if large and free:
        sample = _on_a_sample(trials)
        first = sample.trial(min(rank, *sample.picks.matrix.shape), penalties)
        penalties = sample.climbed(first, free, revisits=False).penalties
        del sample, first
    free = [] if large else free
    best = trials.climbed(trials.trial(rank, penalties), free)
    if settings.rank != "auto":
        return best
    if (best := trials.shrunk(best, free)).rank < rank:
        return best
    cost = most * (trials.picks.n_entries + most * sum(trials.picks.matrix.shape) / 8)
    if rank < most and cost < _CHEAP:
        return trials.shrunk(trials.widest(best, most), free)
    best = trials.grown(best, most, _WORTH_DOUBLING[large])
    return trials.climbed(best, free) if best.rank > rank else best


def _on_a_sample(trials: Trials) -> Trials:
    """The same search on a copy of some of the rows, among which are those that are scored."""
    picks, holdout, journal = trials.picks, trials.holdout, trials.journal
    drawn = _some_rows(picks.row_counts, _SAMPLED_ENTRIES / picks.n_entries, journal.seed)
    rows = np.union1d(drawn, holdout.rows)
    sample = Picks.of(engine.tiled(picks.matrix.select(rows)))
    renumbered = replace(holdout, rows=np.searchsorted(rows, holdout.rows))
    return Trials(sample, renumbered, journal, trials.sweeps)


def _some_rows(counts: Panel, rate: float, seed: int) -> Array:
    """Each row that has entries, with probability `rate`. A higher rate only adds to them."""

    def drawn(entries: Array, positions: Array) -> list[Array]:
        draws = engine.uniforms(seed + 1, int(positions[0]), len(positions))
        return [positions[(draws < rate) & (entries > 0)]]

    return np.concatenate(engine.reduce_rows("sample", drawn, counts, Positions(counts.shape[0])))


def _against_popularity(trials: Trials, marks: Marks) -> tuple[Recall, bool]:
    """The recall to report, and whether personal lists are any better than popular columns."""
    picks = trials.picks
    counts = liked(picks.matrix.T)
    ones = engine.lazy(lambda rows: np.ones((len(rows), 1), np.float32), picks.row_counts)
    ranks = engine.lazy(lambda entries: entries[:, None].astype(np.float32), counts)
    popularity = trials.holdout.marks(Factors(ones, ranks), counts)
    personal = not popularity.beats(marks)
    candidates = int(engine.reduce_rows("count", np.count_nonzero, counts))
    recall = trials.holdout.summary(marks if personal else popularity, popularity, candidates)
    return recall, personal

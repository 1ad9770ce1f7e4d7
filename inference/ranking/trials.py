"""The search for a rank and penalties, on held-out entries."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Journal

from .als import Factors, Objective, Penalties, first_factors
from .holdout import Holdout, Marks
from .picks import Picks, Strength

# From the SVD's start, enough to tell settings apart.
TRIAL_SWEEPS = 3
_STRIDES = {"penalty": 1.4, "confidence": 2.5}
_RANGES = {"penalty": (0.02, 20.0), "confidence": (0.2, 300.0)}
# A change must gain this many standard errors, and this share of the gain so far.
_ERRORS, _SHARE = 0.75, 0.003
# The standard errors by which fewer factors must gain, or the share of the scores' variance that
# the others may hold, for them to be kept.
_CLEARLY, _FADED = 2.0, 0.002
# Once leading factors lose this share, fewer still are not scored.
_HOPELESS = 0.02


class Attempt(NamedTuple):
    rank: int
    penalties: Penalties
    factors: Factors
    marks: Marks


@dataclass(frozen=True)
class Trials:
    """Fits to `picks`, scored on `holdout`. All of one rank start alike and take as many sweeps."""

    picks: Picks
    holdout: Holdout
    journal: Journal
    sweeps: int = TRIAL_SWEEPS
    _starts: dict[int, Factors] = field(default_factory=dict)

    def trial(self, rank: int, penalties: Penalties) -> Attempt:
        def start() -> Factors:
            if rank not in self._starts:
                self._starts.clear()
                self._starts[rank] = first_factors(self.picks, rank, self.journal.seed)
            return self._starts[rank]

        objective, label = Objective.of(self.picks, penalties), f"{rank} {_key(penalties)}"
        factors = objective.swept(start, self.sweeps, self.journal, label)
        return Attempt(rank, penalties, factors, self._marks(factors))

    def climbed(self, best: Attempt, free: list[str], revisits: bool = True) -> Attempt:
        """The best that is reached by changing one of the `free` settings at a time.

        Unless it `revisits` them, the earlier settings stay as they are once a later one has moved.
        """
        tried = {_key(best.penalties)}
        while free:
            for penalties, unsettled in _neighbours(best.penalties, free):
                if _key(penalties) not in tried:
                    tried.add(_key(penalties))
                    found = self.trial(best.rank, penalties)
                    if found.marks.beats(best.marks, _ERRORS, _SHARE):
                        best, free = found, free if revisits else unsettled
                        break
            else:
                break
        return best

    def shrunk(self, best: Attempt, free: list[str]) -> Attempt:
        """With fewer factors, if the others have faded or a fit without them is clearly better."""
        sizes = engine.column_norms(best.factors.columns) * engine.column_norms(best.factors.rows)
        left_out = 1 - np.cumsum(sizes**2) / max(np.sum(sizes**2), 1e-300)
        rank = best.rank
        while rank > 1 and left_out[rank // 2 - 1] < _FADED:
            rank //= 2
        if rank < best.rank:
            best = self.trial(rank, best.penalties)
        rank, marks = best.rank, best.marks
        for fewer in (best.rank >> halvings for halvings in range(1, best.rank.bit_length())):
            if (found := self._leading(best, fewer)).beats(marks, _CLEARLY):
                rank, marks = fewer, found
            elif marks.beats(found, _CLEARLY, _HOPELESS):
                break
        if rank == best.rank:
            return best
        smaller = self.climbed(self.trial(rank, best.penalties), free)
        return best if best.marks.beats(smaller.marks) else smaller

    def grown(self, best: Attempt, most: int, share: float) -> Attempt:
        """With a rank that is doubled, up to `most`, while the weaker half adds that `share`."""
        while best.rank < most:
            if not best.marks.beats(self._leading(best, best.rank // 2), share=share):
                break
            larger = self.trial(min(2 * best.rank, most), best.penalties)
            if not larger.marks.beats(best.marks):
                break
            best = larger
        return best

    def widest(self, best: Attempt, most: int) -> Attempt:
        """With `most` factors, unless that is clearly worse.

        On little data they are cheap, and gain more often than held-out entries can show.
        """
        larger = self.trial(most, best.penalties)
        return best if best.marks.beats(larger.marks, _CLEARLY) else larger

    def _leading(self, trial: Attempt, rank: int) -> Marks:
        """Those of its strongest factors alone."""
        sides = (engine.take_columns(side, slice(rank)) for side in trial.factors)
        return self._marks(Factors(*sides))

    def _marks(self, factors: Factors) -> Marks:
        return self.holdout.marks(factors, self.picks.col_counts)


def _neighbours(penalties: Penalties, free: list[str]) -> Iterator[tuple[Penalties, list[str]]]:
    """Each comes with the part of `free` that starts at the setting that it changes."""
    for place, name in enumerate(free):
        (low, high), value = _RANGES[name], getattr(penalties, name)
        for changed in value / _STRIDES[name], value * _STRIDES[name]:
            if low <= changed <= high:
                yield penalties._replace(**{name: changed}), free[place:]
    yield penalties._replace(strength=Strength()), free


def _key(penalties: Penalties) -> tuple[float, float, bool]:
    is_binary = penalties.strength.mean is None
    return round(penalties.penalty, 6), round(penalties.confidence, 6), is_binary

"""The search for a rank and penalties, on held-out entries."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from streamsvd import engine

from .als import Factors, Objective, Penalties, first_factors, padded
from .holdout import Holdout, Marks
from .picks import Picks, Strength

TRIAL_SWEEPS = 3
_STRIDES = {"penalty": 1.5, "confidence": 2.5}
_RANGES = {"penalty": (0.02, 20.0), "confidence": (0.2, 300.0)}
# A change must gain this many standard errors, and this share of the gain so far.
_ERRORS, _SHARE = 0.75, 0.003
# The rank doubles while the weaker half of the factors adds this share.
_WORTH_DOUBLING = 0.02


class Trial(NamedTuple):
    rank: int
    penalties: Penalties
    factors: Factors
    marks: Marks


@dataclass(frozen=True)
class Trials:
    """Fits to `picks`, scored on `holdout`. All of one rank start alike and take as many sweeps."""

    picks: Picks
    holdout: Holdout
    seed: int
    _starts: dict[int, Factors] = field(default_factory=dict)

    def trial(self, rank: int, penalties: Penalties) -> Trial:
        if rank not in self._starts:
            self._starts.clear()
            self._starts[rank] = first_factors(self.picks, rank, self.seed)
        factors = Objective.of(self.picks, penalties).swept(self._starts[rank], TRIAL_SWEEPS)
        return Trial(rank, penalties, factors, self._marks(factors))

    def climbed(self, best: Trial, free: list[str]) -> Trial:
        """The best that is reached by changing one of the `free` settings at a time."""
        tried = {_key(best.penalties)}
        while True:
            for penalties in _neighbours(best.penalties, free):
                if _key(penalties) not in tried:
                    tried.add(_key(penalties))
                    found = self.trial(best.rank, penalties)
                    if found.marks.beats(best.marks, _ERRORS, _SHARE):
                        best = found
                        break
            else:
                return best

    def resized(self, best: Trial, most: int) -> Trial:
        """With a rank that is halved while that costs nothing, or doubled while that pays."""
        rank = best.rank
        while rank > 1 and not best.marks.beats(self._marks(_leading(best.factors, rank // 2))):
            rank //= 2
        if rank < best.rank:
            smaller = self.trial(rank, best.penalties)
            return best if best.marks.beats(smaller.marks, _ERRORS, _SHARE) else smaller
        while best.rank < most:
            half = self._marks(_leading(best.factors, best.rank // 2))
            if not best.marks.beats(half, share=_WORTH_DOUBLING):
                break
            larger = self.trial(min(2 * best.rank, most), best.penalties)
            if not larger.marks.beats(best.marks):
                break
            best = larger
        return best

    def _marks(self, factors: Factors) -> Marks:
        return self.holdout.marks(factors, self.picks.col_counts)


def _neighbours(penalties: Penalties, free: list[str]) -> Iterator[Penalties]:
    for name in free:
        (low, high), value = _RANGES[name], getattr(penalties, name)
        for changed in value / _STRIDES[name], value * _STRIDES[name]:
            if low <= changed <= high:
                yield penalties._replace(**{name: changed})
    yield penalties._replace(strength=Strength())


def _key(penalties: Penalties) -> tuple[float, float, Strength]:
    return round(penalties.penalty, 6), round(penalties.confidence, 6), penalties.strength


def _leading(factors: Factors, rank: int) -> Factors:
    sides = (engine.take_columns(side, slice(rank)) for side in factors)
    return Factors(*(engine.widen(side, padded(rank)) for side in sides))

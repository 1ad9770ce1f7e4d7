"""What a model remembers of its entries, without their values."""

from dataclasses import dataclass, field

import scipy.sparse as sp

from streamsvd import engine
from streamsvd.engine import Operator, Pattern

from ..lowrank.observed import Observed


@dataclass(frozen=True)
class History:
    """The columns that each row has `seen`, and those of them whose value was not positive."""

    seen: Pattern = field(default_factory=Pattern)
    disliked: Pattern = field(default_factory=Pattern)

    @classmethod
    def of(cls, A: Operator, n_liked: int) -> "History":
        """From a matrix of tiles with that many positive entries."""
        seen = Pattern.of(A, A.nnz)
        if n_liked == A.nnz:
            return cls.without_dislikes(seen, A.shape)
        return cls(seen, Pattern.of(Observed(A, ceiling=0), A.nnz - n_liked))

    @classmethod
    def without_dislikes(cls, seen: Pattern, shape: tuple[int, int]) -> "History":
        return cls(seen, Pattern.of(engine.as_operator(sp.coo_array(shape)), 0))

    def above(self, other: "History") -> "History":
        return History(self.seen.above(other.seen), self.disliked.above(other.disliked))

"""How lists fare on entries that a fit did not see."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from streamsvd import engine
from streamsvd.engine import Array, MemoryArray, Operator, Panel, Positions

from ..lowrank.lists import Lists
from ..lowrank.observed import collect
from ..lowrank.sides import Side
from .als import Factors

# The default length of a list.
_LISTED = 10
# Settings are compared on longer lists than are reported, which are less noisy.
_DEPTH = 50


@dataclass(frozen=True)
class Recall:
    """The share of a row's held-out entries that are in its top 10, as a mean over rows.

    It was measured before they joined the fit. They also chose the settings, so it is a little
    optimistic.

    Attributes
    ----------
    n_rows, n_entries
        How many rows were scored, and how many held-out entries they had.
    recall, standard_error
        Of the model's lists.
    popularity_recall, chance_recall
        Of listing the columns with the most entries, and of listing any.
    """

    n_rows: int
    n_entries: int
    recall: float
    standard_error: float
    popularity_recall: float
    chance_recall: float

    def __str__(self) -> str:
        return (
            f"recall@10 {self.recall:.3f} on {self.n_entries:,} held-out entries of "
            f"{self.n_rows:,} rows (popularity gives {self.popularity_recall:.3f})"
        )


class Marks(NamedTuple):
    """Each scored row's normalised discounted cumulative gain, and its recall."""

    gains: Array
    recalls: Array

    def beats(self, other: "Marks", errors: float = 0.0, share: float = 0.0) -> bool:
        """Whether it gains more, by that many standard `errors` and that `share`."""
        better = self.gains - other.gains
        least = max(errors * _standard_error(better), share * other.gains.mean())
        return bool(better.mean() > least)


@dataclass(frozen=True)
class Holdout:
    """Some `rows`, in ascending order, with the entries that a fit sees and those it does not."""

    rows: Array
    seen: sp.csr_array
    hidden: sp.csr_array

    @classmethod
    def of(cls, training: Operator, held_out: Operator, rows: Array, skips_own: bool) -> "Holdout":
        """Those of `rows` that have positive entries on both sides of the split. Two passes."""
        seen, hidden = (_in_memory(part.select(rows)) for part in (training, held_out))
        hidden = hidden > 0
        kept = np.flatnonzero((seen > 0).sum(axis=1) * hidden.sum(axis=1))
        seen.data[:] = 1
        if skips_own:
            seen += sp.csr_array((np.ones(len(rows)), (np.arange(len(rows)), rows)), seen.shape)
        return cls(rows[kept], seen[kept], hidden[kept])

    def marks(self, factors: Factors, counts: Panel) -> Marks:
        """Score `factors`, whose rows are those of the matrix, with the columns' `counts`."""
        left = engine.take_rows(factors.rows, self.rows)
        own = {"factors": MemoryArray(left), "counts": MemoryArray(np.diff(self.seen.indptr))}
        rows = Side(Positions(len(left)), own, dict.fromkeys(own, np.zeros(1)))
        columns = Side(
            Positions(counts.shape[0]), {"factors": factors.columns, "counts": counts}, {}
        )
        best, _ = Lists(rows, columns, self._lookup).best(np.arange(len(left)), _DEPTH)
        listed = np.repeat(np.arange(len(best)), _DEPTH), best.ravel()
        hits = self.hidden[listed].reshape(best.shape) & (best >= 0)
        wanted, discounts = np.diff(self.hidden.indptr), 1 / np.log2(np.arange(_DEPTH) + 2)
        ideal = np.cumsum(discounts)[np.minimum(wanted, _DEPTH) - 1]
        return Marks(hits @ discounts / ideal, hits[:, :_LISTED].sum(axis=1) / wanted)

    def summary(self, marks: Marks, popularity: Marks, n_candidates: int) -> Recall:
        unseen = np.maximum(n_candidates - np.diff(self.seen.indptr), _LISTED)
        return Recall(
            n_rows=len(self.rows),
            n_entries=int(self.hidden.nnz),
            recall=float(marks.recalls.mean()),
            standard_error=_standard_error(marks.recalls),
            popularity_recall=float(popularity.recalls.mean()),
            chance_recall=float(np.mean(_LISTED / unseen)),
        )

    def _lookup(self, rows: Array) -> tuple[Array, Array]:
        part = self.seen[rows]
        return part.indptr.astype(np.int64), part.indices.astype(np.int32, copy=False)


def _in_memory(A: Operator) -> sp.csr_array:
    rows, columns, values = collect(A)
    return sp.csr_array((values, (rows, columns)), A.shape)


def _standard_error(values: Array) -> float:
    return float(values.std() / np.sqrt(len(values)))

"""The stages of ``complete`` and ``recommend``, for their plans."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from streamsvd import engine
from streamsvd.engine import InputError, Need, Operator

NO_GAPS = "--predictions needs --pairs, unless INPUT is a table with gaps."
# A line of a file of ids, as a frame, as arrays and as positions.
_BYTES_AN_ID = 64
_BYTES_TO_SORT, _BYTES_IN_TILES = 52, 16


@dataclass(frozen=True)
class Wanted:
    """A command's outputs, and the files of `rows` and of `pairs` that they are about."""

    model: str | None
    lists: str | None
    n: int
    rows: str | None = None
    predictions: str | None = None
    pairs: str | None = None

    def of_completion(self, A: Operator, rank: int | str, by_interest: bool) -> Iterator[Need]:
        from ..completion.variational import FIRST_RANK, fit_need, model_bytes
        from ..ranking.als import ranking_need
        from ..ranking.fitting import RankingSettings

        fills_gaps = self.predictions and not self.pairs
        if fills_gaps and not A.traits.dense:
            raise InputError(NO_GAPS)
        count = rank if isinstance(rank, int) else FIRST_RANK
        yield fit_need(A.shape, count)
        size = model_bytes(A.shape, count)
        if self.lists and by_interest:
            counts = A.source.known_sums(0)  # none if counting would take a pass
            n_entries = 0 if counts is None else engine.reduce_rows("count", np.sum, counts)
            yield Need("copy of the pattern", panels=_BYTES_TO_SORT * n_entries).beside(size)
            kept = size + _BYTES_IN_TILES * n_entries
            yield ranking_need(A.shape, RankingSettings().first_rank).beside(kept)
        yield from (need.beside(size) for need in self.of_answers(A.shape))
        if self.model:
            yield Need("saved model", panels=size, written=size, output=self.model)
        if fills_gaps:
            yield self._predictions(math.prod(A.shape) - A.nnz).beside(size)

    def of_ranking(self, A: Operator, rank: int | str) -> Iterator[Need]:
        from ..ranking.als import ranking_need
        from ..ranking.fitting import RankingSettings

        count = rank if isinstance(rank, int) else RankingSettings().first_rank
        yield ranking_need(A.shape, count)
        size = 4 * (min(count, *A.shape) + 5) * sum(A.shape)
        if self.model:
            yield Need("saved model", panels=size, written=size, output=self.model)
        yield from (need.beside(size) for need in self.of_answers(A.shape))

    def of_answers(self, shape: tuple[int, int]) -> Iterator[Need]:
        """What is asked of a fitted model."""
        from ..lowrank.lists import lists_need

        if self.lists:
            n_rows = _lines(self.rows) if self.rows else shape[0]
            yield Need("list of rows", _BYTES_AN_ID * n_rows * bool(self.rows))
            yield lists_need(self.lists, n_rows, min(self.n, shape[1]))
        if self.pairs:
            yield Need("list of pairs", 2 * _BYTES_AN_ID * (n_pairs := _lines(self.pairs)))
            yield self._predictions(n_pairs)

    def _predictions(self, n_pairs: int) -> Need:
        from ..completion.predictions import predictions_need

        return predictions_need(str(self.predictions), n_pairs)


def _lines(path: str) -> int:
    return engine.read_table(path, header=False, totals=False).shape[0]

"""The stages of ``complete`` and ``recommend``, for their plans."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from streamsvd import engine
from streamsvd.engine import InputError, Need, Operator

if TYPE_CHECKING:
    from ..completion.fitting import CompletionSettings
    from ..ranking.fitting import RankingSettings

NO_GAPS = "--predictions needs --pairs, unless INPUT is a table with gaps."
# A line of a file of ids, as a frame, as arrays and as positions.
_BYTES_AN_ID = 64
# For each entry of the pattern: while it is sorted both ways, and once it is in tiles.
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

    def of_completion(
        self, A: Operator, settings: "CompletionSettings", by_interest: bool
    ) -> Iterator[Need]:
        from ..completion.fitting import model_bytes
        from ..completion.interest import interest_need
        from ..completion.survey import Filling

        fills_gaps = self.predictions and not self.pairs
        if fills_gaps and not A.traits.dense:
            raise InputError(NO_GAPS)
        filling = Filling.known(A)
        yield settings.need(A.shape, filling)
        size = model_bytes(A.shape, settings.largest_rank(A.shape, filling))
        if self.lists and by_interest:
            n_entries = filling.entries if filling else 0
            yield Need("copy of the pattern", panels=_BYTES_TO_SORT * n_entries).beside(size)
            kept = size + _BYTES_IN_TILES * n_entries
            yield interest_need(A.shape).beside(kept)
        yield from (need.beside(size) for need in self.of_answers(A.shape))
        if self.model:
            yield Need("saved model", panels=size, written=size, output=self.model)
        if fills_gaps:
            yield self._predictions(math.prod(A.shape) - A.nnz).beside(size)

    def of_ranking(self, A: Operator, settings: "RankingSettings") -> Iterator[Need]:
        yield settings.need(A.shape)
        size = 4 * (settings.largest_rank(A.shape) + 5) * sum(A.shape)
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

"""A wide table's rows, kept one after another.

Parquet spends memory and time on each column of each block, however few rows the block has.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvd.errors import StoreError
from streamsvd.kernels.spans import Array, cut
from streamsvd.operators.dense.cells import BLOCK_CELLS
from streamsvd.operators.table.parts import ParquetPart, Part
from streamsvd.runtime.location import Location
from streamsvd.runtime.scratch import Scratch
from streamsvd.storage.arrays import Panel

#: The only column of a wide table's Parquet file, which has a list of text for each row.
TEXT = "text"


@dataclass(frozen=True)
class NumberRows:
    """A panel of the `chosen` columns of a file of float64 rows that are `width` long."""

    file: Location
    n_rows: int
    width: int
    chosen: Array
    scratch: Scratch | None
    dtype: np.dtype[Any] = np.dtype(np.float64)  # noqa: RUF009, it cannot change

    @property
    def shape(self) -> tuple[int, ...]:
        return self.n_rows, len(self.chosen)

    def read(self, start: int, stop: int) -> Array:
        out = np.empty((stop - start, len(self.chosen)), self.dtype)
        for part in cut(slice(0, len(out)), max(BLOCK_CELLS // self.width, 1)) if out.size else []:
            rows = np.empty((part.stop - part.start, self.width))
            offset = (start + part.start) * self.width * rows.itemsize
            if self.file.read_into(rows.ravel(), start=offset) < rows.nbytes:
                raise StoreError(f"{self.file} has been cut short. Read the table again.")
            out[part] = rows[:, self.chosen]
        return out


@dataclass(frozen=True)
class WidePart(Part):
    """Numbers in `file` and text in `words`. Each column has its position in one or the other."""

    file: Location
    numeric: Mapping[str, int]
    words: ParquetPart
    textual: Mapping[str, int]

    @property
    def n_rows(self) -> int:
        return self.words.n_rows

    def as_panel(self, columns: Sequence[str], dtype: np.dtype[Any]) -> Panel | None:
        return self._numbers(columns, dtype) if self.numeric.keys() >= set(columns) else None

    def batches(self, columns: Sequence[str], rows: slice, step: int) -> Iterator[Sequence[Any]]:
        names = [name for name in columns if name in self.numeric]
        numbers, start = self._numbers(names, np.dtype(np.float64)), rows.start
        for (lists,) in self.words.batches([TEXT], rows, step):
            cells, count = lists.flatten(), len(lists)
            found = dict(zip(names, numbers.read(start, start + count).T, strict=True))
            firsts, start = np.arange(count) * len(self.textual), start + count
            yield [
                found[name] if name in found else cells.take(firsts + self.textual[name])
                for name in columns
            ]

    def _numbers(self, columns: Sequence[str], dtype: np.dtype[Any]) -> NumberRows:
        chosen, width = np.array([self.numeric[name] for name in columns], int), len(self.numeric)
        return NumberRows(self.file, self.n_rows, width, chosen, self.words.scratch, dtype)

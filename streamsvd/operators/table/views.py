"""Parts of a table that are lazy views of other parts."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from streamsvd.errors import InputError
from streamsvd.operators.table.parts import Part
from streamsvd.operators.table.rows import as_arrow
from streamsvd.panels.rearranging import take
from streamsvd.panels.sweeps import lazy
from streamsvd.storage.arrays import Panel


@dataclass(frozen=True)
class _View(Part):
    part: Part

    @property
    def n_rows(self) -> int:
        return self.part.n_rows

    @property
    def grain(self) -> int:
        return max(self.part.grain * self.n_rows // self.part.n_rows, 1)

    @property
    def column_bytes(self) -> int:
        return self.part.column_bytes

    @property
    def opening_bytes(self) -> int:
        return self.part.opening_bytes

    def prepared(self) -> Part:
        return replace(self, part=self.part.prepared())


@dataclass(frozen=True)
class RecodedPart(_View):
    """Another part, in whose `columns` each word stands for its number in `codes`."""

    columns: frozenset[str]
    codes: Mapping[str, float]

    def batches(self, columns: Sequence[str], rows: slice, step: int) -> Iterator[Sequence[Any]]:
        for arrays in self.part.batches(columns, rows, step):
            yield [
                self._numbers(name, array) if name in self.columns else array
                for name, array in zip(columns, arrays, strict=True)
            ]

    def _numbers(self, name: str, array: Any) -> Any:
        import pyarrow as pa
        import pyarrow.compute as pc

        words = as_arrow(array).cast(pa.string())
        places = pc.index_in(words, pa.array(list(self.codes), pa.string()))
        if places.null_count > words.null_count:
            unknown = words.filter(pc.is_null(places)).drop_null()[0].as_py()
            raise InputError(
                f"Column {name!r} holds {unknown!r}, which has no code among {list(self.codes)}. "
                "Give it one (NaN for missing), or leave the column out."
            )
        return pa.array(list(self.codes.values()), pa.float64()).take(places)


@dataclass(frozen=True)
class RoundedPart(_View):
    """Another part, whose `columns` are float64 even where that rounds an integer."""

    columns: frozenset[str]

    def batches(self, columns: Sequence[str], rows: slice, step: int) -> Iterator[Sequence[Any]]:
        for arrays in self.part.batches(columns, rows, step):
            yield [
                as_arrow(array).cast("float64", safe=False) if name in self.columns else array
                for name, array in zip(columns, arrays, strict=True)
            ]


@dataclass(frozen=True)
class RenamedPart(_View):
    """Another part, which calls some columns by the `names` that they map to."""

    names: Mapping[str, str]

    def batches(self, columns: Sequence[str], rows: slice, step: int) -> Iterator[Sequence[Any]]:
        return self.part.batches([self.names.get(name, name) for name in columns], rows, step)


@dataclass(frozen=True)
class _SomeRows(_View):
    """The rows of another part at rising `positions`."""

    positions: Panel

    @property
    def n_rows(self) -> int:
        return self.positions.shape[0]

    def batches(self, columns: Sequence[str], rows: slice, step: int) -> Iterator[Sequence[Any]]:
        top, last = (int(self.positions.read(at, at + 1)[0]) for at in (rows.start, rows.stop - 1))
        done = rows.start
        for arrays in self.part.batches(columns, slice(top, last + 1), step):
            count = len(arrays[0])
            coming = self.positions.read(done, min(done + count, rows.stop)) - top
            if len(kept := coming[coming < count]):
                yield [array.take(kept) for array in arrays]
            top, done = top + count, done + len(kept)


def some_rows(parts: Sequence[Part], positions: Panel) -> list[Part]:
    """The rows at rising `positions`, which count through all the parts."""

    def first_from(row: int) -> int:
        everything = range(positions.shape[0])
        return bisect_left(everything, row, key=lambda at: positions.read(at, at + 1)[0])

    views: list[Part] = []
    for part, stop in zip(parts, accumulate(part.n_rows for part in parts), strict=True):
        own = take(positions, slice(first_from(top := stop - part.n_rows), first_from(stop)))
        views.append(_SomeRows(part, lazy(partial(np.add, -top), own)))
    return views

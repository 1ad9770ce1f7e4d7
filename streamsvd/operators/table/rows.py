"""A table's columns, and the route of a pass over its rows."""

import difflib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, chain, groupby
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array, cut, length
from streamsvd.operators.dense.cells import PanelCells
from streamsvd.operators.lazy.stacks import stacked
from streamsvd.operators.reads import sweep_blocks
from streamsvd.operators.source import Source
from streamsvd.operators.table.parts import Part
from streamsvd.operators.traversal import Route, one_pass, rows_a_task
from streamsvd.panels.rearranging import stack
from streamsvd.panels.sweeps import Combine, Memo, Output, Swept, add_up, block_height
from streamsvd.runtime.memory import return_freed_memory
from streamsvd.runtime.scheduler import current_plan, job, run, stop_if_cancelled

#: Some rows of a table: for each column, float64 numbers or an Arrow string array.
Columns = dict[str, Any]

# For a cell as it is decoded and converted. Text is a guess.
CELL_BYTES = {"number": 32, "text": 128}
# Fewer would not pay for opening a file and decoding its dictionaries.
_LEAST_ROWS_A_TASK = 1 << 15
#: Below this, float64 holds every integer.
EXACT_INTEGERS = 2**53


class ColumnKinds(dict[str, str]):
    """The kind of each column, which is also found under its name in another letter case."""

    def __missing__(self, name: str) -> str:
        if len(alike := _by_folded_name(self).get(str(name).casefold(), [])) != 1:
            raise KeyError(name)
        return self[alike[0]]


@dataclass(frozen=True)
class TableRows:
    """`doubts` has the error for each column of text that was probably meant as numbers."""

    parts: Sequence[Part]
    kinds: Mapping[str, str]
    doubts: Mapping[str, str]

    @property
    def n_rows(self) -> int:
        return sum(part.n_rows for part in self.parts)

    def sweep(
        self,
        name: str,
        function: Callable[..., Any],
        columns: Sequence[str],
        outputs: Sequence[Output] = (),
        combine: Combine = add_up,
        row_bytes: int = 0,
    ) -> Swept:
        """One pass of ``function(batch, first_row, *output_blocks)``."""
        with self._pass(name, columns, row_bytes, sum(out.row_bytes for out in outputs)) as route:
            return sweep_blocks(name, route, function, (), outputs, combine=combine)

    def scan(
        self,
        name: str,
        function: Callable[[Iterator[tuple[Columns, int]]], Any],
        columns: Sequence[str],
        most_tasks: int,
        row_bytes: int,
    ) -> list[Any]:
        """One pass of ``function(batches)``, each with its first row, for each task."""
        with self._pass(name, columns, row_bytes, 0) as (blocks, shares, task_bytes):

            def read(bands: Iterable[slice]) -> Iterator[tuple[Columns, int]]:
                memo: Memo = {}
                for rows, batch in (block for band in bands for block in blocks(band, memo)):
                    stop_if_cancelled()
                    yield batch, rows.start

            def run_of(band: slice) -> int:
                return int(band.start + band.stop) * most_tasks // (2 * self.n_rows + 1)

            runs = [list(bands) for _, bands in groupby(chain(*shares), run_of)]
            with one_pass(name):
                return run(name, lambda bands: function(read(bands)), runs, task_bytes=task_bytes)

    @contextmanager
    def _pass(
        self, name: str, given: Sequence[str], row_bytes: int, written: int
    ) -> Iterator[Route]:
        if not given:
            raise InputError("A pass over a table needs at least one column.")
        names = dict(zip(given, require_columns(given, list(self.kinds)), strict=True))
        self._require_certain(names.values())
        with job(name):
            yield self._route(names, row_bytes, written)
        if self.n_rows > 1 << 20:
            return_freed_memory()

    def as_matrix(self, columns: Sequence[str], dtype: DTypeLike) -> Source:
        self._require_certain(self.kinds)

        def gather(batch: Columns, _: int, out: Array) -> None:
            out[...] = np.array(list(batch.values()), dtype).T

        ready = [part.as_panel(columns, np.dtype(dtype)) for part in self.parts]
        if ready and None not in ready:
            return PanelCells(stack(*filter(None, ready)))
        most = current_plan().items_a_task(self._column_bytes(), least=16)
        groups = [columns[part] for part in cut(slice(0, len(columns)), most)]
        with one_pass("gather"):
            swept = [self.sweep("gather", gather, at, [Output(len(at), dtype)]) for at in groups]
        return stacked([PanelCells(group.panels[0]) for group in swept], 1)

    def _route(self, names: Mapping[str, str], row_bytes: int, written: int) -> Route:
        """`names` maps the columns as the caller spells them to the table's own."""
        kinds = {name: self.kinds[name] for name in names.values()}
        plan, decoding = current_plan(), len(kinds) * self._column_bytes()
        decoding += max((part.opening_bytes for part in self.parts), default=0)
        plan.require_for_each_task(decoding, f"Reading {len(kinds):,} columns at once")
        size = row_bytes + written + sum(CELL_BYTES[kind] for kind in kinds.values())
        step = block_height(size, min(plan.task_bytes // 2, 1 << 26))
        parts = [part.prepared() for part in self.parts]
        tops = np.array([0, *accumulate(part.n_rows for part in parts)])
        spans = _spans(parts, plan.count_tasks())
        stops = np.array([span.stop for share in spans for span in share])

        def blocks(band: slice, memo: Memo) -> Iterator[tuple[slice, Columns]]:
            """A span is decoded once from its start, however many bands it has."""
            if memo.get("at") != band.start:
                number = int(np.searchsorted(tops, band.start, "right")) - 1
                stop, top = stops[np.searchsorted(stops, band.start, "right")], tops[number]
                rows = slice(int(band.start - top), int(stop - top))
                memo.update(at=band.start, stop=stop, rest=None)
                memo["batches"] = batches(parts[number], kinds, rows, step)
            while (start := memo["at"]) < band.stop:
                batch = memo["rest"] or next(memo["batches"])
                count, room = len(next(iter(batch.values()))), band.stop - start
                memo["rest"] = (
                    {name: batch[name][room:] for name in batch} if count > room else None
                )
                memo["at"] += min(count, room)
                yield slice(start, memo["at"]), {key: batch[names[key]][:room] for key in names}
            if band.stop == memo["stop"]:
                memo.clear()

        height = max(rows_a_task(self.n_rows, 0, written), step) if written else self.n_rows
        shares = [[band for span in share for band in cut(span, height)] for share in spans]
        return Route(blocks, shares, decoding + plan.task_bytes // 2)

    def _column_bytes(self) -> int:
        return max((part.column_bytes for part in self.parts), default=0)

    def _require_certain(self, columns: Iterable[str]) -> None:
        for column in columns:
            if column in self.doubts:
                raise InputError(self.doubts[column])


def batches(part: Part, kinds: Mapping[str, str], rows: slice, step: int) -> Iterator[Columns]:
    for arrays in part.batches(list(kinds), rows, step):
        pairs = zip(kinds.items(), arrays, strict=True)
        yield {name: _converted(array, kind, name) for (name, kind), array in pairs}


def require_columns(
    names: Iterable[str], known: Sequence[str], where: object = "The table"
) -> list[str]:
    """`names` as `known` spells them. Another letter case will do if only one column has it."""
    present, folded = set(known), _by_folded_name(known)
    found, spellings = [], dict[str, str]()
    for name in names:
        alike = [name] if name in present else folded.get(str(name).casefold(), [])
        if len(alike) != 1:
            close = alike or difflib.get_close_matches(name, known, 1)
            hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
            raise InputError(f"{where} has no column {name!r}.{hint} It has: {some(known, 30)}.")
        if (other := spellings.setdefault(alike[0], name)) != name:
            raise InputError(f"{where} has one column for both {other!r} and {name!r}.")
        found.append(alike[0])
    return found


def _by_folded_name(names: Iterable[str]) -> dict[str, list[str]]:
    folded: dict[str, list[str]] = {}
    for name in names:
        folded.setdefault(name.casefold(), []).append(name)
    return folded


def some(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _spans(parts: Sequence[Part], n_tasks: int) -> list[list[slice]]:
    """For each task, its spans of rows, none of which crosses from one part to the next."""
    n_rows = sum(part.n_rows for part in parts)
    share = max(math.ceil(n_rows / n_tasks), _LEAST_ROWS_A_TASK)
    share = math.ceil(n_rows / math.ceil(n_rows / share)) if n_rows else share  # all alike
    shares: list[list[slice]] = []
    taken, top = share, 0
    for part in parts:
        grain = part.grain
        # A task must decode a row group from its start, so one is split only to fill workers.
        pieces = max(round(grain / max(4 * share, _LEAST_ROWS_A_TASK)), 1)
        step = math.ceil(grain / pieces) if grain > share else share // grain * grain
        for rows in cut(slice(top, top := top + part.n_rows), step):
            if taken + length(rows) > share:
                shares.append([])
                taken = 0
            shares[-1].append(rows)
            taken += length(rows)
    return shares


def _converted(array: Any, kind: str, name: str) -> Any:
    if isinstance(array, np.ndarray) and kind == "number" and array.dtype.kind not in "iu":
        return np.ascontiguousarray(array, np.float64)
    import pyarrow as pa

    array = as_arrow(array)
    if kind == "text":
        return array.cast(pa.string())
    numbers = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if pa.types.is_integer(array.type) or getattr(array.type, "scale", None) == 0:
        for at in np.flatnonzero(np.abs(numbers) >= EXACT_INTEGERS):
            if (exact := int(array[at].as_py())) != int(numbers[at]):
                raise InputError(altered_digits(name, str(exact)))
    return numbers


def as_arrow(array: Any) -> Any:
    """One of a part's columns as a plain Arrow array."""
    import pyarrow as pa

    if isinstance(array, np.ndarray):
        return pa.array(array.astype(array.dtype.newbyteorder("="), copy=False), from_pandas=True)
    if isinstance(array, pa.ChunkedArray):
        return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    return array


def altered_digits(name: str, example: str) -> str:
    return (
        f"Column {name!r} holds {example}, which as a number would be {float(example):.0f}. If "
        f"these are codes or ids, read the table with text={[name]}. If they are amounts, read it "
        f"with numbers={[name]}."
    )

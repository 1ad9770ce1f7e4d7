"""Tables: dense operators with named, typed columns."""

import difflib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array, cut, length
from streamsvd.operators.dense.cells import Cells, PanelCells, side_by_side
from streamsvd.operators.dense.chunks import DeferredCells, ScratchChunks, write_chunk
from streamsvd.operators.dense.matrix import DenseMatrix
from streamsvd.operators.table.parts import MatrixPart, ParquetPart, Part, RecodedPart
from streamsvd.panels.sweeps import Combine, add_up, block_height, skipping_none
from streamsvd.runtime.memory import pool, return_freed_memory
from streamsvd.runtime.scheduler import count_pass, current_plan, job, run
from streamsvd.runtime.scratch import Scratch, require_space
from streamsvd.storage.arrays import MemoryArray, Panel

Block = dict[str, Any]

# For a cell as it is decoded and converted. Text is a guess.
_CELL_BYTES = {"number": 32, "text": 128}
_LEAST_ROWS_A_TASK = 1 << 15
# A Parquet column's dictionary, and its current page before and after decompression.
_PAGES_BYTES = 3 << 20


class Table(DenseMatrix):
    """Rows with named columns of numbers or text. `read_table` makes these.

    As a matrix it is its numeric columns, whose names are `col_ids`; they are gathered on first
    use, in memory or in scratch. ``table[["a", "b"]]`` is a table of some columns.

    Attributes
    ----------
    columns
        The names of all columns.
    kinds
        ``"number"`` or ``"text"`` for each name.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        kinds: Mapping[str, str],
        dtype: Any = np.float64,
        row_labels: Panel | None = None,
        doubts: Mapping[str, str] | None = None,
    ) -> None:
        self.columns, self.kinds = tuple(kinds), dict(kinds)
        self._rows = _Rows([part for part in parts if part.n_rows], self.kinds, doubts or {})
        numeric = [name for name in kinds if kinds[name] == "number"]
        shape = sum(part.n_rows for part in parts), len(numeric)
        cells: Cells = DeferredCells(shape, dtype, partial(self._rows.as_matrix, numeric, dtype))
        if isinstance(parts[0], MatrixPart) and numeric == list(parts[0].positions):
            cells = parts[0].cells
        super().__init__(cells, row_labels, MemoryArray(np.array(numeric, object)))

    def __getitem__(self, columns: str | Iterable[str]) -> "Table":
        names = [columns] if isinstance(columns, str) else list(map(str, columns))
        require_columns(names, self.columns)
        kinds = {name: self.kinds[name] for name in names}
        return Table(self._rows.parts, kinds, self.dtype, self.row_labels, self._rows.doubts)

    __iter__ = None  # or Python would try table[0], table[1], ...

    def with_text(self, columns: Iterable[str]) -> "Table":
        """The same table, with `columns` taken as text."""
        names = list(columns)
        require_columns(names, self.columns)
        doubts = {name: doubt for name, doubt in self._rows.doubts.items() if name not in names}
        kinds = self.kinds | dict.fromkeys(names, "text")
        return Table(self._rows.parts, kinds, self.dtype, self.row_labels, doubts)

    def recode(self, codes: Mapping[str, Any], columns: Iterable[str] | None = None) -> "Table":
        """The same table with words as numbers, lazily: ``recode({"y": 1, "n": 0})``.

        `columns` are by default all those of text. Gaps stay gaps; any other word is an error.
        """
        text = [name for name in self.columns if self.kinds[name] == "text"]
        names = text if columns is None else [columns] if isinstance(columns, str) else [*columns]
        require_columns(names, text, "The table's text")
        try:
            numbers = {str(word): float(code) for word, code in codes.items()}
        except (TypeError, ValueError):
            raise InputError(f"Each code must be a number, unlike one of {codes!r}.") from None
        parts = [RecodedPart(part, frozenset(names), numbers) for part in self._rows.parts]
        kinds = self.kinds | dict.fromkeys(names, "number")
        return Table(parts, kinds, self.dtype, self.row_labels, self._rows.doubts)

    def fold_rows(
        self,
        name: str,
        function: Callable[[Block, int], Any],
        columns: Iterable[str],
        combine: Combine = add_up,
        row_bytes: int = 0,
    ) -> Any:
        """``function(block, start)`` for every block of rows, combined in row order. One pass.

        `block` maps each of `columns` to float64 numbers with NaN for missing, or to an Arrow
        string array with nulls; none may be changed. `start` is the number of its first row, and
        `row_bytes` the function's own memory for each row.
        """
        with job(name):
            count_pass()
            return self._rows.fold(name, function, list(columns), combine, row_bytes)

    def map_rows(
        self,
        name: str,
        function: Callable[[Block, int], Array],
        columns: Iterable[str],
        width: int,
        row_bytes: int = 0,
    ) -> Panel:
        """The float64 panel whose rows are ``function(block, start)``. See `fold_rows`."""
        with job(name):
            count_pass()
            cells = self._rows.map(name, function, list(columns), width, row_bytes, np.float64)
        return cells.panel if isinstance(cells, PanelCells) else _CellsPanel(cells)

    def head(self, n: int = 5) -> Any:
        """The first `n` rows as a DataFrame."""
        return self._frame(min(n, self.shape[0]))

    def to_frame(self) -> Any:
        """The whole table as a DataFrame, which must fit in memory."""
        return self._frame(self.shape[0])

    def _frame(self, n_rows: int) -> Any:
        import pandas as pd
        import pyarrow as pa

        with job("load") as running:
            size = n_rows * sum(_CELL_BYTES[kind] for kind in self.kinds.values())
            running.plan.require_locally(size, "A DataFrame of this table")
            tables: list[Any] = []
            left = n_rows
            for part in self._rows.parts:
                if (count := min(left, part.n_rows)) > 0:
                    part.prepare()
                    blocks = _blocks(part, self.kinds, slice(0, count), min(count, 1 << 16))
                    tables += map(pa.table, blocks)
                    left -= count
        frame = (
            pa.concat_tables(tables).to_pandas() if tables else pd.DataFrame(columns=self.columns)
        )
        return frame.set_axis(self.row_labels.read(0, len(frame)))

    def facts(self) -> dict[str, str]:
        facts = {"rows": f"{self.shape[0]:,}"}
        for kind, title in (("number", "numbers"), ("text", "text")):
            if names := [name for name in self.columns if self.kinds[name] == kind]:
                facts[title] = f"[{_some(names, 12)}]"
        return facts


def require_columns(
    names: Sequence[str], known: Sequence[str], where: object = "The table"
) -> None:
    """Refuse a name that is not among `known`."""
    present = set(known)
    for name in names:
        if name not in present:
            close = difflib.get_close_matches(name, known, 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise InputError(f"{where} has no column {name!r}.{hint} It has: {_some(known, 30)}.")


@dataclass(frozen=True)
class _Rows:
    """`doubts` has the error for each column of text that was probably meant as numbers."""

    parts: Sequence[Part]
    kinds: Mapping[str, str]
    doubts: Mapping[str, str]

    def fold(
        self,
        name: str,
        function: Callable[[Block, int], Any],
        columns: Sequence[str],
        combine: Combine,
        row_bytes: int,
    ) -> Any:
        if not columns:
            raise InputError("A pass over a table needs at least one column.")
        require_columns(columns, list(self.kinds))
        self._require_certain(columns)
        kinds, combine = {column: self.kinds[column] for column in columns}, skipping_none(combine)
        size = row_bytes + sum(_CELL_BYTES[kind] for kind in kinds.values())
        step = block_height(size, min(current_plan().task_bytes // 2, 1 << 26))
        plan, decoding = current_plan(), len(kinds) * self._column_bytes()
        plan.require(plan.threads * decoding, f"Reading {len(kinds):,} columns at once")
        parts, starts = self.parts, np.cumsum([0, *(part.n_rows for part in self.parts)])

        def on_spans(spans: list[tuple[int, slice]]) -> Any:
            total = None
            for index, rows in spans:
                start = int(starts[index]) + rows.start
                for block in _blocks(parts[index], kinds, rows, step):
                    total = combine(total, function(block, start))
                    start += len(block[columns[0]])
            return total

        totals = run(name, on_spans, self._shares(), task_bytes=decoding + plan.task_bytes // 2)
        if starts[-1] > 1 << 20:
            return_freed_memory()
        return reduce(combine, totals, None)

    def map(
        self,
        name: str,
        function: Callable[[Block, int], Array],
        columns: Sequence[str],
        width: int,
        row_bytes: int,
        dtype: Any,
    ) -> Cells:
        n_rows, size = sum(part.n_rows for part in self.parts), width * np.dtype(dtype).itemsize
        if current_plan().holds_panel(n_rows * size):
            whole = pool.empty((n_rows, width), dtype)

            def fill(block: Block, start: int) -> None:
                rows = function(block, start)
                whole[start : start + len(rows)] = rows.reshape(-1, width)

            self.fold(name, fill, columns, add_up, row_bytes + size)
            return PanelCells(MemoryArray(whole))
        require_space(n_rows * size, "Spilling a panel")
        scratch = Scratch("panel")

        def write(block: Block, start: int) -> list[int]:
            write_chunk(scratch.location, (start, 0), np.asarray(function(block, start), dtype))
            return [start]

        starts = self.fold(name, write, columns, add_up, row_bytes + size)
        return ScratchChunks(
            [np.array([*starts, n_rows]), np.array([0, width])], dtype, "C", scratch
        )

    def as_matrix(self, columns: Sequence[str], dtype: Any) -> Cells:
        self._require_certain(self.kinds)
        count_pass()

        def stacked(block: Block, start: int) -> Array:
            return np.array(list(block.values()), dtype).T

        most = max(current_plan().task_bytes // max(self._column_bytes(), 1), 16)
        groups = [columns[part] for part in cut(slice(0, len(columns)), most)]
        return side_by_side([self.map("gather", stacked, at, len(at), 0, dtype) for at in groups])

    def _column_bytes(self) -> int:
        """What decoding holds for each column, however few rows are asked for."""
        sources = (part.part if isinstance(part, RecodedPart) else part for part in self.parts)
        files = (part for part in sources if isinstance(part, ParquetPart))
        return max((min(_PAGES_BYTES, 24 * max(part.sizes)) for part in files), default=0)

    def _require_certain(self, columns: Iterable[str]) -> None:
        for column in columns:
            if column in self.doubts:
                raise InputError(self.doubts[column])

    def _shares(self) -> list[list[tuple[int, slice]]]:
        """For each task, its parts and their rows."""
        workers, n_rows = current_plan().workers, sum(part.n_rows for part in self.parts)
        share = max(math.ceil(n_rows / (4 * workers)), _LEAST_ROWS_A_TASK)
        share = math.ceil(n_rows / math.ceil(n_rows / share)) if n_rows else share  # all alike
        shares: list[list[tuple[int, slice]]] = []
        taken = share
        for index, part in enumerate(self.parts):
            grain = part.prepare()
            # A task must decode a row group from its start, so one is split only to fill workers.
            pieces = max(round(grain / max(4 * share, _LEAST_ROWS_A_TASK)), 1)
            step = math.ceil(grain / pieces) if grain > share else share // grain * grain
            for rows in cut(slice(0, part.n_rows), step):
                if taken + length(rows) > share:
                    shares.append([])
                    taken = 0
                shares[-1].append((index, rows))
                taken += length(rows)
        return shares


@dataclass(frozen=True)
class _CellsPanel:
    cells: Cells

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cells.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.cells.dtype

    def read(self, start: int, stop: int) -> Array:
        if stop <= start:
            return np.empty((0, self.shape[1]), self.dtype)
        return self.cells.reader()(slice(start, stop), slice(0, self.shape[1]))


def _blocks(part: Part, kinds: Mapping[str, str], rows: slice, step: int) -> Iterable[Block]:
    for arrays in part.batches(list(kinds), rows, step):
        pairs = zip(kinds.items(), arrays, strict=True)
        yield {name: _converted(array, kind) for (name, kind), array in pairs}


def _converted(array: Any, kind: str) -> Any:
    if isinstance(array, np.ndarray) and kind == "number":
        return np.ascontiguousarray(array, np.float64)
    import pyarrow as pa

    if isinstance(array, np.ndarray):
        array = pa.array(array, from_pandas=True)
    elif isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if kind == "text":
        return array.cast(pa.string())
    return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _some(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (
        f" and {len(names) - most:,} more" if len(names) > most else ""
    )

"""Tables: dense operators with named, typed columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from streamsvd.checks import require_count
from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Operator
from streamsvd.operators.lazy.choices import are_same, choose, either
from streamsvd.operators.lazy.deferred import Deferred
from streamsvd.operators.source import Source
from streamsvd.operators.table.parts import MatrixPart, Part
from streamsvd.operators.table.rows import (
    CELL_BYTES,
    ColumnKinds,
    Columns,
    TableRows,
    batches,
    require_columns,
    some,
)
from streamsvd.operators.table.views import RecodedPart, RoundedPart, some_rows
from streamsvd.panels.rearranging import take
from streamsvd.panels.sweeps import Combine, Output, add_up
from streamsvd.runtime.scheduler import job
from streamsvd.storage.arrays import MemoryArray, Panel


class Table(Operator):
    """Rows with named columns of numbers or text. `read_table` makes these.

    As a matrix it is its numeric columns, whose names are `col_ids`; they are gathered on first
    use, in memory or in scratch. ``table[["a", "b"]]`` is a table of some columns, and
    ``table[mask]`` or ``table[:100]`` a table of some rows.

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
        self.columns, self.kinds = tuple(kinds), ColumnKinds(kinds)
        self._rows = TableRows([part for part in parts if part.n_rows], self.kinds, doubts or {})
        numeric = [name for name in kinds if kinds[name] == "number"]
        gather = partial(self._rows.as_matrix, numeric, dtype)
        source: Source = Deferred((self._rows.n_rows, len(numeric)), dtype, gather)
        only = parts[0]
        if len(parts) == 1 and isinstance(only, MatrixPart) and numeric == list(only.positions):
            source = only.source
        super().__init__(source, row_labels, MemoryArray(np.array(numeric, object)))

    @classmethod
    def joined(cls, tables: Sequence["Table"], row_labels: Panel) -> "Table":
        """Tables with the same columns, one under another."""
        parts = [part for table in tables for part in table._rows.parts]
        doubts = {name: doubt for table in tables for name, doubt in table._rows.doubts.items()}
        dtype = np.result_type(*(table.dtype for table in tables))
        return cls(parts, tables[0].kinds, dtype, row_labels, doubts)

    def __getitem__(self, index: Any) -> Any:
        """Names choose columns. Positions and masks choose as for any operator."""
        if isinstance(index, str):
            index = [index]
        elif not (hasattr(index, "shape") or isinstance(index, tuple)) and np.iterable(index):
            index = list(index)
        listed = np.iterable(index) and not hasattr(index, "dask")
        if not isinstance(first := next(iter(index), None) if listed else None, str):
            if isinstance(index, list) and type(first) is int and str(first) in self.kinds:
                raise InputError(
                    f"{first} could be a row or the column {str(first)!r}. Write the names as "
                    "text, or choose rows with select(rows=...)."
                )
            return super().__getitem__(index)
        names = require_columns(map(str, index), self.columns)
        kinds = {name: self.kinds[name] for name in names}
        return Table(self._rows.parts, kinds, self.dtype, self.row_labels, self._rows.doubts)

    def select(
        self, rows: Any = None, columns: Any = None, *, row_ids: Any = None, col_ids: Any = None
    ) -> Operator:
        """As `Operator.select`. Rows chosen in their own order give a table, with its text."""
        if col_ids is None and (columns is None or are_same(columns, slice(None))):
            with job("select"):
                rows, row_ids = either(rows, row_ids, self.row_labels, "row"), None
                if (chosen := choose(rows, self.shape[0], "rows")) is None:
                    return self
            if chosen.rising:
                parts = some_rows(self._rows.parts, chosen.positions)
                labels = take(self.row_labels, chosen.positions)
                return Table(parts, self.kinds, self.dtype, labels, self._rows.doubts)
        return super().select(rows, columns, row_ids=row_ids, col_ids=col_ids)

    def with_text(self, columns: Iterable[str]) -> "Table":
        """The same table, with `columns` taken as text."""
        names = require_columns(columns, self.columns)
        doubts = {name: doubt for name, doubt in self._rows.doubts.items() if name not in names}
        kinds = self.kinds | dict.fromkeys(names, "text")
        return Table(self._rows.parts, kinds, self.dtype, self.row_labels, doubts)

    def with_rounding(self, columns: Iterable[str]) -> "Table":
        """The same table, where integers beyond 2^53 in `columns` are rounded and not refused."""
        names = frozenset(require_columns(columns, list(self.col_ids), "The table's numbers"))
        parts = [RoundedPart(part, names) for part in self._rows.parts]
        return Table(parts, self.kinds, self.dtype, self.row_labels, self._rows.doubts)

    def recode(self, codes: Mapping[str, Any], columns: Iterable[str] | None = None) -> "Table":
        """The same table with words as numbers, lazily: ``recode({"y": 1, "n": 0})``.

        `columns` are by default all those of text. Gaps stay gaps; any other word is an error.
        """
        text = [name for name in self.columns if self.kinds[name] == "text"]
        names = text if columns is None else [columns] if isinstance(columns, str) else [*columns]
        names = require_columns(names, text, "The table's text")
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
        function: Callable[[Columns, int], Any],
        columns: Iterable[str],
        combine: Combine = add_up,
        row_bytes: int = 0,
    ) -> Any:
        """``function(block, start)`` for every block of rows, combined in row order. One pass.

        `block` maps each of `columns` to float64 numbers with NaN for missing, or to an Arrow
        string array with nulls; none may be changed. `start` is the number of its first row, and
        `row_bytes` the function's own memory for each row.
        """
        return self._rows.sweep(name, function, list(columns), (), combine, row_bytes).total

    def scan_rows(
        self,
        name: str,
        function: Callable[[Iterator[tuple[Columns, int]]], Any],
        columns: Iterable[str],
        most_tasks: int,
        row_bytes: int = 0,
    ) -> list[Any]:
        """``function(blocks)`` for each of at most `most_tasks` runs of rows, in order. One pass.

        `blocks` gives each ``(block, start)`` of `fold_rows` in turn, so that large sums can be
        added to in place.
        """
        require_count("most_tasks", most_tasks, 1)
        return self._rows.scan(name, function, list(columns), most_tasks, row_bytes)

    def map_rows(
        self,
        name: str,
        function: Callable[[Columns, int], Array],
        columns: Iterable[str],
        width: int,
        row_bytes: int = 0,
    ) -> Panel:
        """The float64 panel whose rows are ``function(block, start)``. See `fold_rows`."""

        def fill(batch: Columns, start: int, out: Array) -> None:
            out[...] = function(batch, start).reshape(-1, width)

        outputs = [Output(width, np.float64)]
        return self._rows.sweep(name, fill, list(columns), outputs, add_up, row_bytes).panels[0]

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
            size = n_rows * sum(CELL_BYTES[kind] for kind in self.kinds.values())
            running.plan.require_locally(size, purpose := "A DataFrame of this table")
            tables: list[Any] = []
            done = size = 0
            for part in self._rows.parts:
                count = min(n_rows - done, part.n_rows)
                for block in batches(part, self.kinds, slice(0, count), 1 << 16) if count else []:
                    tables.append(pa.table(block))
                    # The length of text is known only as it is read. pandas may copy it all.
                    done, size = done + len(tables[-1]), size + 2 * tables[-1].nbytes
                    needed = size if running.plan.allows_locally(size) else size * n_rows / done
                    running.plan.require_locally(needed, purpose)
        frame = (
            pa.concat_tables(tables).to_pandas() if tables else pd.DataFrame(columns=self.columns)
        )
        return frame.set_axis(self.row_labels.read(0, len(frame)))

    def facts(self) -> dict[str, str]:
        facts = {"rows": f"{self.shape[0]:,}"}
        for kind, title in (("number", "numbers"), ("text", "text")):
            if names := [name for name in self.columns if self.kinds[name] == kind]:
                facts[title] = f"[{some(names, 12)}]"
        return facts

"""Where a table's rows are kept: in Parquet, in Arrow memory, in panels or in a matrix."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np

from streamsvd.errors import InputError
from streamsvd.kernels.spans import cut
from streamsvd.operators.dense.cells import BLOCK_CELLS
from streamsvd.operators.source import CellReader, Source, Walk
from streamsvd.panels.sweeps import Memo
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import current_plan
from streamsvd.runtime.scratch import Scratch, require_space
from streamsvd.storage.arrays import Panel
from streamsvd.storage.export import replacing

# A Parquet column's dictionary, and its current page before and after decompression.
_PAGES_BYTES = 3 << 20
# A Parquet footer takes this many times its length once it is parsed.
_FOOTER_GROWTH = 8
# Text that is decoded at a time, however long its values are.
_BATCH_TEXT_BYTES = 1 << 22
# Writers leave longer text out of a chunk's statistics.
_LONGEST_STATED = 4096


class Part(ABC):
    """Consecutive rows of a table."""

    @property
    @abstractmethod
    def n_rows(self) -> int: ...

    @abstractmethod
    def batches(self, columns: Sequence[str], rows: slice, step: int) -> Iterator[Sequence[Any]]:
        """The `columns` for `rows`, at most `step` rows at a time, as NumPy or Arrow arrays."""

    def as_panel(self, columns: Sequence[str], dtype: np.dtype[Any]) -> Panel | None:
        """The numbers in `columns`, if they lie in rows already and need no gathering."""
        return None

    def prepared(self) -> "Part":
        """Made ready for one pass."""
        return self

    @property
    def grain(self) -> int:
        """How many rows are best left to one task together."""
        return 1

    @property
    def column_bytes(self) -> int:
        """What decoding holds for each column, however few rows are asked for."""
        return 0

    @property
    def opening_bytes(self) -> int:
        """What a reader holds, however few columns are asked for."""
        return 0


@dataclass(frozen=True)
class ParquetPart(Part):
    """A Parquet file whose row groups have `sizes` rows. `constants` come from folder names."""

    file: Location
    sizes: Sequence[int]
    constants: Mapping[str, Any] = field(default_factory=dict)
    scratch: Scratch | None = None
    footer_length: int = 0

    @property
    def n_rows(self) -> int:
        return sum(self.sizes)

    @property
    def grain(self) -> int:
        return max(self.sizes)

    @property
    def column_bytes(self) -> int:
        return min(_PAGES_BYTES, 24 * self.grain)

    @property
    def opening_bytes(self) -> int:
        return _FOOTER_GROWTH * self.footer_length

    def batches(self, columns: Sequence[str], rows: slice, step: int) -> Iterator[Sequence[Any]]:
        import pyarrow as pa

        bounds = np.cumsum([0, *self.sizes])
        first, last = np.searchsorted(bounds, (rows.start, rows.stop - 1), "right") - 1
        stored, position = [name for name in columns if name not in self.constants], bounds[first]
        with open_parquet(self.file) as file:
            text = _text_leaves(file.schema, set(stored))
            # One group at a time: given several, Arrow keeps the buffers of those it has left.
            for group in range(first, last + 1):
                height = min(step, _rows_of_text(file.metadata.row_group(group), text))
                for batch in file.iter_batches(height, [group], stored, use_threads=False):
                    low, position = max(rows.start - position, 0), position + len(batch)
                    count = len(batch) - low - max(position - rows.stop, 0)
                    if count > 0:
                        yield [
                            pa.repeat(self.constants[name], count)
                            if name in self.constants
                            else batch.column(name).slice(low, count)
                            for name in columns
                        ]
                    if position >= rows.stop:
                        return
        raise InputError(f"{self.file} has changed since it was opened. Read it again.")


def _text_leaves(schema: Any, names: set[str]) -> list[int]:
    leaves = [at for at, name in enumerate(schema.names) if name in names]
    return [at for at in leaves if schema.column(at).physical_type == "BYTE_ARRAY"]


def _rows_of_text(group: Any, leaves: Sequence[int]) -> int:
    """How many of a row group's rows may be decoded at once, for the length of their text."""
    size = 1.0
    for chunk in map(group.column, leaves):
        size += chunk.total_uncompressed_size / max(group.num_rows, 1)
        if chunk.has_dictionary_page:  # which holds each value only once
            stated = chunk.statistics
            is_stated = stated is not None and stated.has_min_max
            size += max(len(stated.min_raw), len(stated.max_raw)) if is_stated else _LONGEST_STATED
    return max(int(_BATCH_TEXT_BYTES / size), 1)


@contextmanager
def open_parquet(file: Location, is_new: bool = False) -> Iterator[Any]:
    """A `ParquetFile` that streams its pages, so a row group need not fit in memory.

    Its footer must, and that is checked first if the file `is_new` to the plan.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    options = {"pre_buffer": False, "page_checksum_verification": True}
    try:
        if file.is_local:
            stream, buffer_size = pa.OSFile(file.path), 1 << 16
        else:
            stream, buffer_size = file.filesystem.open(file.path, cache_type="none"), 1 << 20
        with stream:
            if is_new:
                _require_room_for_footer(file, stream)
            yield pq.ParquetFile(stream, buffer_size=buffer_size, **options)
    except (OSError, pa.ArrowInvalid) as error:
        cause = str(error).replace(file.url, str(file)).strip().rstrip(".")
        raise InputError(f"{file} cannot be read as Parquet: {cause}.") from None


def _require_room_for_footer(file: Location, stream: IO[bytes]) -> None:
    stream.seek(0, os.SEEK_END)  # which over SFTP returns nothing
    stream.seek(max(stream.tell() - 8, 0))
    if (tail := stream.read(8))[4:] == b"PAR1":  # or else Arrow says what is wrong
        size = _FOOTER_GROWTH * int.from_bytes(tail[:4], "little")
        purpose = f"The footer of {file} (which larger row groups would shrink)"
        current_plan().require_for_each_task(size, purpose)


@contextmanager
def parquet_writer(file: Location, schema: Any) -> Iterator[Any]:
    """A writer of a temporary file, which is quick to write and appears whole or not at all."""
    import pyarrow.parquet as pq

    plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    with replacing(file) as stream, pq.ParquetWriter(stream, schema, **plain) as writer:
        yield writer


def write_part(file: Location, table: Any) -> ParquetPart:
    """An Arrow table as a temporary file."""
    groups = cut(slice(0, len(table)), max(BLOCK_CELLS // table.num_columns, 1024))
    with parquet_writer(file, table.schema) as writer:
        for rows in groups:
            writer.write_table(table[rows], row_group_size=len(table))
    return ParquetPart(file, [rows.stop - rows.start for rows in groups])


class ArrowPart(Part):
    """An Arrow table in memory. Workers get it through a copy in scratch, made once."""

    def __init__(self, table: Any) -> None:
        self.table = table
        self._copy: ParquetPart | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrowPart, (self.table,)

    @property
    def n_rows(self) -> int:
        return len(self.table)

    def batches(self, columns: Sequence[str], rows: slice, step: int) -> Iterator[Sequence[Any]]:
        chosen = self.table.select(columns)
        return (chosen[part].columns for part in cut(rows, step))

    def for_workers(self) -> Part:
        if self._copy is None or not self._copy.file.exists():
            require_space(self.table.nbytes, "Sharing the table with the workers")
            scratch = Scratch("table")
            self._copy = replace(write_part(scratch.location / "rows", self.table), scratch=scratch)
        return self._copy


@dataclass(frozen=True)
class PanelsPart(Part):
    """A panel for each column, best read `height` rows at a time."""

    panels: Mapping[str, Panel]
    height: int

    @property
    def n_rows(self) -> int:
        return next(iter(self.panels.values())).shape[0]

    @property
    def grain(self) -> int:
        return self.height

    def batches(self, columns: Sequence[str], rows: slice, step: int) -> Iterator[Sequence[Any]]:
        for band in cut(rows, max(step // self.height, 1) * self.height):
            arrays = [self.panels[name].read(band.start, band.stop) for name in columns]
            for part in cut(slice(0, band.stop - band.start), step):
                yield [array[part] for array in arrays]


@dataclass(frozen=True)
class MatrixPart(Part):
    """A dense matrix, with the position of each named column."""

    source: Source
    positions: Mapping[str, int]

    @property
    def n_rows(self) -> int:
        return self.source.shape[0]

    def prepared(self) -> Part:
        return _ReadyMatrix(self.source.cells(Walk()), self.source.shape, self.positions)

    def batches(self, columns: Sequence[str], rows: slice, step: int) -> Iterator[Sequence[Any]]:
        return self.prepared().batches(columns, rows, step)


@dataclass(frozen=True)
class _ReadyMatrix(Part):
    reader: CellReader
    shape: tuple[int, int]
    positions: Mapping[str, int]

    @property
    def n_rows(self) -> int:
        return self.shape[0]

    @property
    def grain(self) -> int:
        return self.reader.grain[0]

    def batches(self, columns: Sequence[str], rows: slice, step: int) -> Iterator[Sequence[Any]]:
        memo: Memo = {}
        for part in cut(rows, min(step, max(BLOCK_CELLS // self.reader.extent[1], 1))):
            window = self.reader.read(part, slice(0, self.shape[1]), memo)
            yield [window[:, self.positions[name]] for name in columns]

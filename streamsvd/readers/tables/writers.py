"""Where the parsed blocks of a text table go: by column, or for a wide table by row."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamsvd.kernels.spans import Array
from streamsvd.operators.table.parts import ParquetPart, Part, parquet_writer
from streamsvd.operators.table.wide import TEXT, WidePart
from streamsvd.runtime.location import Location
from streamsvd.runtime.scratch import Scratch
from streamsvd.storage.export import replacing

# Whoever writes or reads a Parquet file holds about a kilobyte for each column of each row group.
_MOST_CHUNKS = 4096


class Typed(NamedTuple):
    """A block: some `columns` as Arrow arrays, and if the table is wide, its `numbers` apart."""

    n_rows: int
    columns: dict[str, Any]
    numbers: Array | None = None


class ParsedFile(NamedTuple):
    file: Location
    sizes: list[int]


@dataclass(frozen=True)
class BlockFormat:
    """Each column's position among those of its kind."""

    numeric: Mapping[str, int]
    textual: Mapping[str, int]
    is_wide: bool

    @classmethod
    def of(cls, columns: Sequence[str], text: set[str], is_wide: bool) -> "BlockFormat":
        kinds = ([name for name in columns if (name in text) == kind] for kind in (False, True))
        numeric, textual = ({name: at for at, name in enumerate(names)} for names in kinds)
        return cls(numeric, textual, is_wide)

    def write(self, stem: Location, blocks: Iterable[Typed]) -> list[ParsedFile]:
        """The blocks, in as many files as keep each one's footer small."""
        width = 1 if self.is_wide else len(self.numeric) + len(self.textual)
        write, files = self._by_row if self.is_wide else self._by_column, list[ParsedFile]()
        for first in (remaining := iter(blocks)):
            file = stem.with_suffix(f"-{len(files)}")
            some = chain([first], islice(remaining, _MOST_CHUNKS // width))
            files.append(ParsedFile(file, write(file, some)))
        return files

    def part(self, written: ParsedFile, scratch: Scratch) -> Part:
        part = ParquetPart(written.file, written.sizes, scratch=scratch)
        if self.is_wide:
            return WidePart(_numbers_beside(written.file), self.numeric, part, self.textual)
        return part

    def _by_column(self, file: Location, blocks: Iterable[Typed]) -> list[int]:
        types = dict.fromkeys(self.numeric, pa.float64()) | dict.fromkeys(self.textual, pa.string())
        schema, sizes = pa.schema(types), []
        with parquet_writer(file, schema) as writer:
            for block in blocks:
                arrays = [block.columns[name] for name in types]
                writer.write_table(pa.Table.from_arrays(arrays, schema=schema), 1 << 26)
                sizes.append(block.n_rows)
        return sizes

    def _by_row(self, file: Location, blocks: Iterable[Typed]) -> list[int]:
        schema, sizes = pa.schema({TEXT: pa.list_(pa.string())}), []
        with parquet_writer(file, schema) as writer, replacing(_numbers_beside(file)) as stream:
            for n_rows, columns, numbers in blocks:
                assert numbers is not None
                cells = pa.chunked_array([columns[name] for name in self.textual], pa.string())
                by_row = np.arange(len(cells)).reshape(-1, n_rows).T.ravel()
                offsets = np.arange(n_rows + 1, dtype=np.int32) * len(self.textual)
                lists = pa.ListArray.from_arrays(offsets, cells.combine_chunks().take(by_row))
                writer.write_table(pa.Table.from_arrays([lists], schema=schema), 1 << 26)
                stream.write(numbers.tobytes())
                sizes.append(n_rows)
        return sizes


def _numbers_beside(file: Location) -> Location:
    return file.with_suffix(".numbers")

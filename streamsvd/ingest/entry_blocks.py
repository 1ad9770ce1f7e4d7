"""Sparse layouts of any size, fed to the external sort as blocks of entries."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamsvd.checks import float_dtype
from streamsvd.errors import InputError
from streamsvd.ingest.pipeline import ingest_blocks
from streamsvd.kernels.spans import Array, cut
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import current_plan
from streamsvd.storage.arrays import Panel
from streamsvd.storage.group import Store

_BLOCK = 1 << 19
_MOST_A_LOADER = 1 << 24

Block = tuple[Array, Array, Array]


class EntryFile(NamedTuple):
    """Entries in scratch: `count` int32 rows, then as many columns, then values."""

    file: Location
    size: int
    dtype: np.dtype[Any]

    @classmethod
    def write(cls, file: Location, rows: Array, columns: Array, values: Array) -> "EntryFile":
        file.write(rows.astype(np.int32), columns.astype(np.int32), np.ascontiguousarray(values))
        return cls(file, len(values), values.dtype)

    def blocks(self) -> Iterator[Block]:
        for part in cut(slice(0, self.size), _BLOCK):
            arrays = [np.empty(part.stop - part.start, kind) for kind in ("i4", "i4", self.dtype)]
            for number, array in enumerate(arrays):
                self.file.read_into(
                    array, start=4 * self.size * number + array.itemsize * part.start
                )
            yield arrays[0], arrays[1], arrays[2]


def file_loaders(files: Sequence[EntryFile]) -> list[Any]:
    """Loaders that each take several files, since the sort pays for every loader."""
    total = sum(file.size for file in files)
    step = max(len(files) * _share(total) // max(total, 1), 1)
    return [partial(_chained, files[part]) for part in cut(slice(0, max(len(files), 1)), step)]


def sort_coordinates(shape: tuple[int, int], *panels: Panel) -> Store:
    """Tiles in scratch, from panels of rows, columns and values."""
    values = panels[2]
    parts = cut(slice(0, values.shape[0]), _share(values.shape[0]))
    loaders = [partial(_coordinate_blocks, panels, part) for part in parts]
    return sort_loaders(shape, loaders, values.shape[0], values.dtype)


def sort_compressed(shape: tuple[int, int], axis: int, *panels: Panel, what: object) -> Store:
    """Tiles in scratch, from panels of indptr, indices and data: CSR if `axis` is 0, else CSC."""
    indptr, indices, data = panels
    n_entries, starts = data.shape[0], [0]
    require_lengths(shape[axis], *panels, what=what)
    share = _share(n_entries)
    for part in cut(slice(0, shape[axis]), _BLOCK):
        pointers = indptr.read(part.start, part.stop + 1)
        require_pointers(pointers, n_entries, what, part.start)
        starts += (part.start + 1 + np.flatnonzero(np.diff(pointers // share))).tolist()
    stops = [*starts[1:], shape[axis]]
    loaders = [
        partial(_compressed_blocks, indptr, indices, data, axis, slice(start, stop))
        for start, stop in zip(starts, stops, strict=True)
    ]
    return sort_loaders(shape, loaders, n_entries, data.dtype)


def require_pointers(indptr: Array, n_entries: int, what: object, first: int = 0) -> None:
    """Refuse a stretch of `indptr`, from item `first`, that falls or leaves the entries."""
    wrong = (indptr < 0) | (indptr > n_entries)
    wrong[1:] |= indptr[1:] < indptr[:-1]
    wrong[0] |= first == 0 and indptr[0] != 0
    if wrong.any():
        at = int(np.argmax(wrong))
        overflowed = indptr[at] < 0 and indptr.itemsize < 8
        raise InputError(
            f"{what} is damaged: indptr[{first + at}] is {indptr[at]}, but indptr must rise from 0 "
            f"to the number of entries, {n_entries:,}."
            + (" It has overflowed 32 bits; write it again as int64." if overflowed else "")
        )


def require_lengths(n_lines: int, *panels: Panel, what: object) -> None:
    indptr, indices, data = panels
    if indptr.shape != (n_lines + 1,) or indices.shape != data.shape or len(data.shape) != 1:
        raise InputError(f"{what} is damaged: its indptr, indices and data differ in length.")
    if indptr.dtype.kind not in "iu" or indices.dtype.kind not in "iu":
        raise InputError(f"{what} is damaged: its indptr and indices must be integers.")
    if (last := int(indptr.read(n_lines, n_lines + 1)[0])) != data.shape[0]:
        raise InputError(
            f"{what} is damaged: indptr ends at {last:,}, but there are {data.shape[0]:,} entries."
            + (" It has overflowed; write it again as int64." if data.shape[0] >> 31 else "")
        )


def sort_loaders(
    shape: tuple[int, int], loaders: Sequence[Any], n_entries: int, dtype: Any
) -> Store:
    return ingest_blocks(shape, loaders, n_entries=n_entries, dtype=float_dtype(dtype))


def _share(n_entries: int) -> int:
    return min(max(n_entries // current_plan().workers + 1, _BLOCK), _MOST_A_LOADER)


def _chained(files: Sequence[EntryFile]) -> Iterator[Block]:
    return (block for file in files for block in file.blocks())


def _coordinate_blocks(panels: Sequence[Panel], entries: slice) -> Iterator[tuple[Array, ...]]:
    for part in cut(entries, _BLOCK):
        yield tuple(panel.read(part.start, part.stop) for panel in panels)


def _compressed_blocks(
    indptr: Panel, indices: Panel, data: Panel, axis: int, lines: slice
) -> Iterator[Block]:
    for band in cut(lines, _BLOCK):
        pointers = indptr.read(band.start, band.stop + 1).astype(np.int64)
        for part in cut(slice(int(pointers[0]), int(pointers[-1])), _BLOCK):
            counts = np.diff(np.clip(pointers, part.start, part.stop)).astype(np.intp)
            major = np.repeat(np.arange(band.start, band.stop, dtype=np.int32), counts)
            minor, values = (panel.read(part.start, part.stop) for panel in (indices, data))
            yield (minor, major, values) if axis else (major, minor, values)

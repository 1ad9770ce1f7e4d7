"""Sparse layouts of any size, fed to the external sort as blocks of entries."""

import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from streamsvd.checks import float_dtype
from streamsvd.errors import InputError
from streamsvd.ingest.parts import Edges, Lookup, ParsedPart, read_entries, write_parts
from streamsvd.ingest.pipeline import ingest_blocks
from streamsvd.ingest.sorting import Block
from streamsvd.kernels.spans import Array, cut
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import current_plan
from streamsvd.storage.arrays import Panel
from streamsvd.storage.group import Store

# Entries that are read at a time: some megabytes, however large the matrix is.
_BLOCK = 1 << 19
# Bounds the work that is lost if a task must be run again.
_MOST_A_LOADER = 1 << 24


def write_entries(folder: Location, rows: Array, columns: Array, values: Array) -> list[ParsedPart]:
    """Inside a task: save entries in `folder`, for `sort_written`."""
    size = current_plan().part_bytes
    spans = cut(slice(0, len(rows)), max(size // 24, 1024))
    blocks = (Edges([rows[span], columns[span]], values[span]) for span in spans)
    return write_parts(blocks, folder, uuid.uuid4().hex, size)


def sort_written(
    shape: tuple[int, int], folder: Location, parts: Sequence[ParsedPart], **options: Any
) -> Store:
    """Tiles from what `write_entries` saved. `options` are those of `ingest_blocks`."""
    sizes, saved = [part.size for part in parts], Lookup(folder)
    loaders = [partial(read_entries, saved, saved, folder, part) for part in parts]
    return ingest_blocks(shape, loaders, n_entries=sizes, **options)


def sort_coordinates(shape: tuple[int, int], *panels: Panel) -> Store:
    """Tiles in scratch, from panels of rows, columns and values."""
    values = panels[2]
    parts = cut(
        slice(0, values.shape[0]), current_plan().share(values.shape[0], _BLOCK, _MOST_A_LOADER)
    )
    loaders = [partial(_coordinate_blocks, panels, part) for part in parts]
    return ingest_blocks(shape, loaders, n_entries=values.shape[0], dtype=float_dtype(values.dtype))


def sort_compressed(shape: tuple[int, int], axis: int, *panels: Panel, what: object) -> Store:
    """Tiles in scratch, from panels of indptr, indices and data: CSR if `axis` is 0, else CSC."""
    indptr, indices, data = panels
    n_entries, starts = data.shape[0], [0]
    require_lengths(shape[axis], *panels, what=what)
    share = current_plan().share(n_entries, _BLOCK, _MOST_A_LOADER)
    for part in cut(slice(0, shape[axis]), _BLOCK):
        pointers = indptr.read(part.start, part.stop + 1)
        require_pointers(pointers, n_entries, what, part.start)
        starts += (part.start + 1 + np.flatnonzero(np.diff(pointers // share))).tolist()
    loaders = [
        partial(_compressed_blocks, indptr, indices, data, axis, slice(start, stop))
        for start, stop in pairwise([*starts, shape[axis]])
    ]
    return ingest_blocks(shape, loaders, n_entries=n_entries, dtype=float_dtype(data.dtype))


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


def _coordinate_blocks(panels: Sequence[Panel], entries: slice) -> Iterator[Block]:
    for part in cut(entries, _BLOCK):
        rows, columns, values = (panel.read(part.start, part.stop) for panel in panels)
        yield rows, columns, values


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

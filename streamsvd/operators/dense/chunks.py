"""Dense matrices that are kept as a grid of chunks."""

import math
import os
import uuid
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from streamsvd.errors import InputError, StoreError
from streamsvd.kernels.blocks import read_segments
from streamsvd.kernels.spans import Array, cut, length, overlaps, within
from streamsvd.operators.dense.cells import BLOCK_CELLS, DENSE
from streamsvd.operators.source import CellReader, Reader, Source, Walk, transposed
from streamsvd.panels.sweeps import Memo
from streamsvd.runtime.cluster import require_visible
from streamsvd.runtime.location import Location
from streamsvd.runtime.memory import pool
from streamsvd.runtime.scheduler import current_plan, run
from streamsvd.runtime.scratch import Scratch, require_space

# Below these sizes, the call costs more than the bytes that it moves.
_BYTES_A_SEGMENT = 17 << 9  # not a power of two, at which all lines would share a cache set
_BYTES_A_FILE = 1 << 18

Index = tuple[int, int]
Window = Callable[[slice, slice], Array]


def regular_cuts(shape: Sequence[int], chunk: Sequence[int]) -> list[Array]:
    return [
        np.append(np.arange(0, size, step), size) for size, step in zip(shape, chunk, strict=True)
    ]


class ChunkGrid(Source):
    """Chunks whose edges along each axis are `cuts`.

    A task reads a band across the matrix at a time. If the chunks lie so that a band is too large
    or too scattered, the matrix is first copied to scratch in a better layout, once.
    """

    def __init__(self, cuts: Sequence[Array], dtype: Any) -> None:
        super().__init__(tuple(edges[-1] for edges in cuts), dtype, DENSE)
        self.cuts = cuts
        self.chunk = [int(np.diff(edges).max()) for edges in cuts]
        self._copy: Source | None = None

    @abstractmethod
    def read(self, rows: slice, columns: slice) -> Array:
        """Any window."""

    @abstractmethod
    def band(self, walk: Walk) -> int | None:
        """How many rows (or columns) to read at once, or None if no number would do."""

    def grain(self) -> Sequence[int]:
        """The least window that is read without waste."""
        return self.chunk

    def cells(self, walk: Walk) -> CellReader:
        if self._copy is not None or (band := self.band(walk)) is None:
            self._copy = self._copy or self._copied(walk.axis or 0)
            return self._copy.cells(walk)
        if band == 1 and isinstance(self, PlainChunks):
            return Reader(lambda rows, columns, _: self.read(rows, columns), self.shape)
        if walk.axis == 0:
            return _in_bands(self.read_band, self.shape, band)
        turned = _in_bands(lambda *spans: self.read_band(*spans[::-1]).T, self.shape[::-1], band)
        return transposed(turned, flips=False)

    def read_band(self, rows: slice, columns: slice) -> Array:
        return self.read(rows, columns)

    def overlaps(self, rows: slice, columns: slice) -> Iterator[tuple[Index, slice, slice]]:
        """The chunks that a window meets, each with the rows and columns that it supplies."""
        sides = map(overlaps, self.cuts, (rows, columns))
        for (row, row_part, _), (column, column_part, _) in product(*sides):
            yield (row, column), row_part, column_part

    def _copied(self, axis: int) -> Source:
        """A copy in slabs that are as large as memory allows, each laid out along `axis`."""
        plan, slab, size = current_plan(), list(self.grain()), self.stored.itemsize
        needed = 4 * math.prod(slab) * size
        plan.require(needed, f"A chunk of {slab[0]:,} x {slab[1]:,}")
        for side in (1 - axis, axis):
            fitting = max(plan.task_bytes // (4 * math.prod(slab) * size), 1)
            slab[side] = min(slab[side] * fitting, self.shape[side])
        copy = ScratchChunks(regular_cuts(self.shape, slab), self.stored, "CF"[axis])
        slabs = list(copy.overlaps(slice(0, self.shape[0]), slice(0, self.shape[1])))

        def write(group: slice) -> None:
            for _, rows, columns in slabs[group]:
                corner = rows.start, columns.start
                write_chunk(copy.layout.folder, corner, self.read(rows, columns), "CF"[axis])

        at_once = min(max(plan.workspace // needed, 1), plan.threads)
        tasks = plan.count_tasks() if at_once == plan.threads else at_once
        groups = cut(slice(0, len(slabs)), math.ceil(len(slabs) / tasks))
        run("rechunk", write, groups, task_bytes=needed * at_once // plan.threads)
        return copy


class DecodedChunks(ChunkGrid):
    """Chunks that a library must decode whole. ``read(rows, columns)`` returns any window."""

    def __init__(self, shape: Sequence[int], chunk: Sequence[int], dtype: Any, read: Window):
        super().__init__(regular_cuts(shape, chunk), dtype)
        self._read, self._token = read, uuid.uuid4().hex
        weakref.finalize(self, pool.forget, self._token).atexit = False

    def read(self, rows: slice, columns: slice) -> Array:
        return self._read(rows, columns)

    def read_band(self, rows: slice, columns: slice) -> Array:
        """Decoding takes far longer than a product, so bands are kept as far as the plan allows."""

        def decoded() -> Array:
            band = pool.empty((length(rows), length(columns)), self.stored)
            band[...] = self._read(rows, columns)
            return band

        corners = (rows.start, rows.stop, columns.start, columns.stop)
        return pool.cached(self._token, sum(at << 64 * n for n, at in enumerate(corners)), decoded)

    def band(self, walk: Walk) -> int | None:
        if (axis := walk.axis) is None:
            return None
        across, size = self.shape[1 - axis], self.stored.itemsize
        band = self.chunk[axis] * max(BLOCK_CELLS // (self.chunk[axis] * across), 1)
        band = min(band, self.shape[axis])
        # Decoding takes about three more copies of what is read.
        return band if band * (4 * across * size + walk.extra_bytes) <= walk.budget else None


@dataclass(frozen=True)
class ChunkFiles:
    """Where plain chunks are: in the file `pattern` within `folder`, after `offset` bytes.

    `padded` is the shape in which every chunk is stored, if those at the edges are not cut short.
    A chunk in `absent` has no file and holds `fill`.
    """

    folder: Location
    pattern: str
    order: str = "C"
    offset: int = 0
    padded: Sequence[int] | None = None
    absent: frozenset[Index] = frozenset()
    fill: Any = 0


class PlainChunks(ChunkGrid):
    """Uncompressed chunks, of which any part can be read straight into a buffer."""

    def __init__(self, cuts: Sequence[Array], dtype: Any, layout: ChunkFiles) -> None:
        super().__init__(cuts, dtype)
        self.layout, self._major = layout, "CF".index(layout.order)

    def file(self, index: Index) -> Location:
        folder, pattern = self.layout.folder, self.layout.pattern
        return folder / pattern.format(*index) if pattern else folder

    def grain(self) -> Sequence[int]:
        grain = list(self.chunk)
        lines = max(BLOCK_CELLS // grain[1 - self._major], 1)
        grain[self._major] = min(lines, grain[self._major])
        return grain

    def band(self, walk: Walk) -> int | None:
        axis, local, size = walk.axis, self.layout.folder.is_local, self.stored.itemsize
        if axis is None or (axis != self._major and not (local and os.name == "posix")):
            return 1 if local or isinstance(self, ScratchChunks) else None
        across, files = self.shape[1 - axis], len(self.cuts[1 - axis]) - 1
        wanted = (_BYTES_A_FILE if local else 64 * _BYTES_A_FILE) * files // (across * size)
        if axis != self._major:
            wanted = max(wanted, _BYTES_A_SEGMENT // size)
        wanted = min(wanted, self.chunk[axis])
        if wanted * across <= BLOCK_CELLS:
            return 1
        fitting = max(walk.budget // (2 * (across * size + walk.extra_bytes)), 1)
        scattered = 4 * fitting < wanted and local and not isinstance(self, ScratchChunks)
        return None if scattered else min(wanted, fitting)

    def read(self, rows: slice, columns: slice) -> Array:
        flip = slice(None, None, -1 if self._major else 1)
        lines, across = [rows, columns][flip]
        window = pool.empty((length(lines), length(across)), self.stored)
        for index, *parts in self.overlaps(rows, columns):
            corner = [int(edges[at]) for edges, at in zip(self.cuts, index, strict=True)]
            stored = self.layout.padded or [
                edges[at + 1] - edges[at] for edges, at in zip(self.cuts, index, strict=True)
            ]
            target = window[within(parts[flip][0], lines), within(parts[flip][1], across)]
            if index in self.layout.absent:
                target[...] = self.layout.fill
                continue
            line, first = [part.start - at for part, at in zip(parts, corner, strict=True)][flip]
            self._read_lines(self.file(index), int(stored[flip][1]), line, first, target)
        return window.T if self._major else window

    def _read_lines(self, file: Location, width: int, line: int, first: int, out: Array) -> None:
        """Fill `out` from a file with lines of `width` cells, from cell `first` of `line` on."""
        size, (count, used) = self.stored.itemsize, out.shape
        start = self.layout.offset + line * width * size
        try:
            if used == width and out.flags.c_contiguous:
                whole = _read_into(file, out, start) == out.nbytes
            elif (width - used) * size > 1024 and file.is_local and os.name == "posix":
                with open(file.path, "rb", buffering=0) as stream:
                    place = start + first * size, width * size
                    whole = read_segments(stream.fileno(), *place, out)
            else:
                whole = True
                for part in cut(slice(0, count), max(BLOCK_CELLS // width, 1)):
                    lines = pool.empty((length(part), width), self.stored)
                    at = start + part.start * width * size
                    needed = lines.nbytes - (width - first - used) * size
                    whole &= _read_into(file, lines, at) >= needed
                    out[part] = lines[:, first : first + used]
        except FileNotFoundError:
            raise gone(file) from None
        if not whole:
            raise StoreError(f"{file} is damaged: it is shorter than its shape requires.")

    def for_workers(self) -> Source:
        require_visible(self.layout.folder, "the matrix")
        return self


class ScratchChunks(PlainChunks):
    """Temporary chunks, to be filled with `write_chunk`. They last as long as this object."""

    def __init__(
        self, cuts: Sequence[Array], dtype: Any, order: str = "C", scratch: Scratch | None = None
    ) -> None:
        if scratch is None:
            size = math.prod(int(edges[-1]) for edges in cuts) * np.dtype(dtype).itemsize
            require_space(size, "A working copy of the matrix")
        self.scratch = scratch or Scratch("matrix")
        super().__init__(cuts, dtype, ChunkFiles(self.scratch.location, "", order))

    def file(self, index: Index) -> Location:
        return self.layout.folder / f"{self.cuts[0][index[0]]}.{self.cuts[1][index[1]]}"

    def for_workers(self) -> Source:
        return self


def _read_into(file: Location, out: Array, start: int) -> int:
    if file.is_local:
        return file.read_into(out.view(np.uint8), start=start)
    content = np.frombuffer(file.read(start, start + out.nbytes), np.uint8)
    if len(content) > out.nbytes:
        raise InputError(f"The server of {file} does not send parts of files. Download it first.")
    out.view(np.uint8).reshape(-1)[: len(content)] = content
    return len(content)


def gone(file: object) -> StoreError:
    return StoreError(f"{file} was there when the matrix was opened, but is gone.")


def write_chunk(folder: Location, corner: Index, chunk: Array, order: str = "C") -> None:
    """Write the chunk of `ScratchChunks` whose first cell is at `corner`."""
    if chunk.size:
        lines = np.ascontiguousarray(chunk if order == "C" else chunk.T)
        (folder / f"{corner[0]}.{corner[1]}").write(lines.view(np.uint8))


def _in_bands(read_band: Window, shape: tuple[int, int], height: int) -> CellReader:
    """A reader of whole bands of `height` rows, of which a task keeps the latest."""

    def read(rows: slice, columns: slice, memo: Memo) -> Array:
        parts = []
        for start in range(rows.start - rows.start % height, rows.stop, height):
            band = slice(start, min(start + height, shape[0]))
            if start not in memo:
                memo.clear()
                memo[start] = read_band(band, slice(0, shape[1]))
            part = slice(max(rows.start, start), min(rows.stop, band.stop))
            parts.append(memo[start][within(part, band), columns])
            if part.stop < rows.stop:  # a view would keep this band alive beside the next
                parts[-1] = parts[-1].copy(order="K")
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return Reader(read, shape, (height, 1))

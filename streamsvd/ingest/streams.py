"""Filling a chunked array from tasks whose stretches of rows do not end where chunks do."""

import uuid
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

import numpy as np

from streamsvd.kernels.spans import Array
from streamsvd.runtime.location import Location
from streamsvd.runtime.memory import pool
from streamsvd.storage.arrays import ChunkedArray


class Fragment(NamedTuple):
    """The rows from `start` up to `stop`, which are part of one chunk."""

    start: int
    stop: int
    file: Location


class RowStream:
    """Writes consecutive rows from `start`. Chunks that it fills only in part go to `folder`."""

    def __init__(self, array: ChunkedArray, start: int, folder: Location) -> None:
        self._array, self._folder, self._start, self._stop = array, folder, start, start
        self._held = pool.empty((array.chunk_rows, *array.shape[1:]), array.dtype)
        self._fragments: list[Fragment] = []

    def put(self, rows: Array) -> None:
        step = self._array.chunk_rows
        while len(rows):
            part, rows = np.split(rows, [step - self._stop % step])
            held, self._stop = self._stop - self._start, self._stop + len(part)
            if len(part) == step:
                self._flush(part)
                continue
            self._held[held : held + len(part)] = part
            if not self._stop % step:
                self._flush(self._held[: held + len(part)])

    def close(self) -> list[Fragment]:
        if self._stop > self._start:
            self._flush(self._held[: self._stop - self._start])
        return self._fragments

    def _flush(self, rows: Array) -> None:
        if len(rows) == self._array.chunk_rows:
            self._array.write(self._start, rows)
        else:
            file = self._folder / uuid.uuid4().hex
            file.write(rows.reshape(-1))
            self._fragments.append(Fragment(self._start, self._stop, file))
        self._start = self._stop


def join_fragments(array: ChunkedArray, fragments: Iterable[Fragment]) -> None:
    """Write the chunks that the streams shared, from all their fragments in order."""
    for _, group in groupby(fragments, lambda fragment: fragment.start // array.chunk_rows):
        first = (parts := list(group))[0].start
        with array.writing(first, parts[-1].stop) as rows:
            for start, stop, file in parts:
                file.read_into(rows[start - first : stop - first].reshape(-1))

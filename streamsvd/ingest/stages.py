"""The stages of an ingest: their folders, their times, and resuming after the last one done."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import google_crc32c
import numpy as np

from streamsvd.errors import StoreError
from streamsvd.runtime.checkpoint import Checkpoint
from streamsvd.runtime.location import Location
from streamsvd.runtime.progress import stage
from streamsvd.runtime.scheduler import run

# Each stage's words for its progress, and the tasks that measure it.
_SHOWN = {
    "parse": ("Reading the input", "parse"),
    "ids": ("Numbering the ids", None),
    "relabel": ("Sorting the entries", "relabel"),
    "sort": ("Merging the sorted entries", "sort"),
    "count": ("Comparing with the store", "count"),
    "write": ("Storing the matrix", None),
}


class Stages:
    """Each stage writes into a folder of its own, and returns JSON that describes the files."""

    def __init__(self, folder: Location, checkpoint: Checkpoint | None = None) -> None:
        self.folder, self._checkpoint = folder, checkpoint
        self._done: dict[str, Any] = dict(checkpoint.state) if checkpoint else {}
        self.seconds: dict[str, float] = {}
        self.resumed = list(self._done)
        for name, done in self._done.items():
            if done["checksums"] is not None and _checksums(folder / name) != done["checksums"]:
                raise StoreError(
                    f"The checkpoint's files in {folder / name} are damaged. Delete {folder} to "
                    "start again."
                )

    def run(
        self, name: str, compute: Callable[[Location], Any], uses_up: Sequence[str] = ()
    ) -> Any:
        """The result of the stage `name`. Once it is done, the stages it `uses_up` are deleted."""
        with self.timed(name):
            if name not in self._done:
                result = compute(self.fresh_folder(name))
                checksums = _checksums(self.folder / name) if self._checkpoint else None
                self._done[name] = {"result": result, "checksums": checksums}
                for earlier in self._done.keys() & uses_up:
                    self._done[earlier]["checksums"] = None
                if self._checkpoint:
                    self._checkpoint.save(self._done)
            for earlier in uses_up:
                (self.folder / earlier).remove()
        return self._done[name]["result"]

    def fresh_folder(self, name: str) -> Location:
        folder = self.folder / name
        folder.remove()
        folder.make_folder()
        return folder

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Add the block's time to the first word of `name`."""
        start, kind = time.perf_counter(), name.partition("-")[0]
        with stage(*_SHOWN[kind]):
            yield
        self.seconds[kind] = round(self.seconds.get(kind, 0) + time.perf_counter() - start, 4)


def batches(sizes: Sequence[float], capacity: float) -> list[slice]:
    """Group neighbouring items up to `capacity` in all. A larger item stands alone."""
    starts, total = [0], 0.0
    for index, size in enumerate(sizes):
        if total and total + size > capacity:
            starts.append(index)
            total = 0.0
        total += size
    return [slice(*ends) for ends in pairwise([*starts, len(sizes)])] if len(sizes) else []


def _checksums(folder: Location) -> list[int]:
    # A machine that lost power may not have written everything that the record speaks of.
    names = folder.names() if folder.exists() else []
    return run("verify", _checksum, [folder / name for name in names if "partial" not in name])


def _checksum(file: Location) -> int:
    buffer, checksum = np.empty(1 << 22, np.uint8), 0
    for start in range(0, file.size(), len(buffer)):
        checksum = google_crc32c.extend(checksum, buffer[: file.read_into(buffer, start=start)])
    return checksum

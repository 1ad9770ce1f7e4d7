"""Where a store may be put, and how it takes that place without losing what was there."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from streamsvd.errors import InputError, StoreError
from streamsvd.runtime.disks import writing_to
from streamsvd.runtime.flushing import delete_files, flush_folder, flushing
from streamsvd.runtime.location import Location
from streamsvd.runtime.locks import exclusive
from streamsvd.storage.manifest import (
    MARKER,
    MATRIX_KINDS,
    REPLACED,
    UNFINISHED,
    is_store,
    read_manifest,
)
from streamsvd.storage.outputs import (
    require_not_input,
    require_overwrite,
    require_writable_folder,
)

_MOVING = "streamsvd-moving"
# What file browsers leave behind, and what stands for a folder in an object store.
_LITTER = re.compile(r"(^|/)(\.DS_Store|Thumbs\.db|desktop\.ini|\._[^/]*|)$")


@contextmanager
def staged(location: Location, kind: str, overwrite: bool) -> Iterator[Location]:
    """An empty folder beside `location`, which takes that place when the block succeeds."""
    location = location.for_writing()
    _require_folder(location)  # the lock is written there too
    with exclusive(location):
        staging = location.with_suffix(UNFINISHED)
        _move_back(location)
        _require_nothing_lost(location, overwrite, kind)
        staging.remove()
        with writing_to(str(location)):
            try:
                staging.make_folder()
                # The old data goes only once the new would survive a power cut.
                is_replacing = staging.is_local and is_store(location)
                with flushing(staging.path) if is_replacing else nullcontext():
                    yield staging
            except BaseException:
                staging.remove()
                raise
            _publish(staging, location, location.with_suffix(REPLACED))


def recover_store(location: Location) -> None:
    """Put back the store that a writer had moved aside when it died."""
    location = location.for_writing()
    if location.with_suffix(REPLACED).exists():
        with exclusive(location):
            _move_back(location)


def _move_back(location: Location) -> None:
    replaced = location.with_suffix(REPLACED)
    if is_store(replaced) and not is_store(location) and _is_vacant(location):
        _move(replaced, location)  # a writer died between its two moves


def require_writable(location: Location, overwrite: bool, kind: str = "sparse") -> None:
    """Refuse a place where a store of this `kind` would destroy anything but its predecessor."""
    location = location.for_writing()
    _require_folder(location)
    _require_nothing_lost(location, overwrite, kind)


def _require_folder(location: Location) -> None:
    if location.is_local and os.path.ismount(location.path):
        raise InputError(f"{location} is a mount point. Name a new folder inside it.")
    require_writable_folder(location)


def _require_nothing_lost(location: Location, overwrite: bool, kind: str) -> None:
    if is_store(location):
        if kind not in MATRIX_KINDS:
            require_not_input(location / MARKER, kind, location)
        require_overwrite(location, overwrite)
        if stranger := _stranger_in(location):
            raise InputError(
                f"{location} holds {stranger}, which is no part of the store and would be lost. "
                "Move it out, or write somewhere else."
            )
    elif not _is_vacant(location):
        raise InputError(f"{location} exists and is not a streamsvd store, so it is left alone.")


def _stranger_in(store: Location) -> str | None:
    """A file or link within `store` that we did not write."""
    try:
        arrays = list(read_manifest(store)["arrays"])
    except StoreError:
        array = group = r"[^/]+(/[^/]+)?"  # a damaged store's files are known only by their names
    else:
        array = "|".join(map(re.escape, arrays))
        group = "|".join(re.escape(name.rpartition("/")[0]) for name in arrays)
    ours = re.compile(rf"(({array}|{group})/)?zarr\.json|({array})/c(\.\d+)+|{_MOVING}")
    paths = _local_files(store.path) if store.is_local else store.filesystem.find(store.path)
    names = (path[len(store.path) :].lstrip("/") for path in paths)
    others = (name for name in names if not ours.fullmatch(name))
    return next((name for name in others if not _LITTER.search(name)), None)


def _local_files(folder: str) -> Iterator[str]:
    """Files and links. Unlike fsspec's listing, it asks the disk nothing about each one."""
    for entry in list(os.scandir(folder)):
        path = f"{folder}/{entry.name}"
        yield from _local_files(path) if entry.is_dir(follow_symlinks=False) else [path]


def _is_vacant(location: Location) -> bool:
    """Whether it is absent, empty, or what an interrupted `_move` left."""
    if not location.exists() or (location / _MOVING).exists():
        return True
    return bool(location.filesystem.isdir(location.path)) and not location.names()


def _publish(staging: Location, location: Location, replaced: Location) -> None:
    """A finished store that cannot take its place is kept beside it."""
    replaced.remove()
    try:
        # Looked for again, since a file may have been put there during hours of writing.
        if is_store(location) and not _stranger_in(location):
            _replace(staging, location, replaced)
            return
        if _is_vacant(location):
            _move(staging, location)
            return
        problem = f"Other files appeared in {location}"
    except OSError as error:
        if not is_store(staging):
            raise
        problem = f"{location} could not be replaced ({error.strerror or error})"
    aside = location.with_suffix(f".{uuid.uuid4().hex[:8]}")
    try:
        _move(staging, aside)
    except OSError:  # Windows moves no folder in which another program has a file open
        aside = staging
    raise InputError(f"{problem}, so the new store is {aside}.")


def _replace(staging: Location, location: Location, replaced: Location) -> None:
    _move(location, replaced)
    try:
        _move(staging, location)
    except BaseException:
        _move(replaced, location)
        raise
    if location.is_local:
        flush_folder(os.path.dirname(location.path))  # or a power cut could undo the two moves
    with suppress(OSError):
        (replaced / MARKER).remove()  # first, so that a half-deleted store is never moved back
    if replaced.is_local:
        delete_files(replaced.path)
    replaced.remove()


def _move(source: Location, target: Location) -> None:
    """Move a store to a vacant place."""
    if source.is_local:
        if target.exists():
            os.rmdir(target.path)  # Windows does not rename onto an empty folder
        os.rename(source.path, target.path)
        return
    # Object stores cannot rename. While a place has no marker, a flag says that it is ours.
    filesystem, marker = source.filesystem, source / MARKER
    target.remove()
    (target / _MOVING).write(b"unfinished")
    files = sorted(set(filesystem.find(source.path)) - {marker.path, (source / _MOVING).path})
    if files:
        filesystem.copy(files, [target.path + file.removeprefix(source.path) for file in files])
    (target / MARKER).write(marker.read())
    (target / _MOVING).remove()
    (source / _MOVING).write(b"unfinished")
    marker.remove()
    source.remove()

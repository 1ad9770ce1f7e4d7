"""Scratch folders, which last as long as the object that owns them."""

import atexit
import os
import socket
import tempfile
import threading
import uuid
import weakref
import zlib
from contextlib import ExitStack, suppress
from functools import cache
from types import SimpleNamespace
from typing import Any, Self

from streamsvd.errors import InputError, ResourceError, StoreError, warn
from streamsvd.runtime.disks import writing_to
from streamsvd.runtime.location import Location
from streamsvd.runtime.locks import LOCK_SUFFIX, exclusive
from streamsvd.runtime.machine import is_in_ram
from streamsvd.runtime.settings import format_size, setting

# Locks on a shared filesystem may hold only within a machine, so each clears up its own.
_PREFIX = f"streamsvd-scratch-{zlib.crc32(socket.gethostname().encode()):08x}-"
_roots: dict[tuple[int, Location], Location] = {}
_roots_lock = threading.Lock()


class Transient:
    """Its holder can be copied and sent to tasks, but not pickled, since that would not last."""

    def __reduce__(self) -> tuple[Any, ...]:
        raise InputError(
            "This data is in scratch files, which go with this process, so a pickle of it would "
            "not last. Save it with to_zarr (or read it with store=), and pickle what open gives."
        )

    def by_reference(self) -> tuple[Any, ...]:
        """How it is pickled for a task: as a copy that owns nothing."""
        return SimpleNamespace, ()

    def __deepcopy__(self, _: object) -> Self:
        return self  # so that a folder lasts as long as any copy of its owner


class Scratch(Transient):
    """A new empty folder, deleted with this object."""

    def __init__(self, name: str) -> None:
        self.location = process_root() / f"{name}-{uuid.uuid4().hex[:12]}"
        self.location.make_folder()
        self._finalizer = weakref.finalize(self, _remove, self.location, os.getpid())

    def by_reference(self) -> tuple[Any, ...]:
        return SimpleNamespace, (), {"location": self.location}

    def remove(self) -> None:
        self._finalizer()

    def __enter__(self) -> Location:
        return self.location

    def __exit__(self, *_: object) -> None:
        self.remove()


def scratch_place() -> Location:
    place = Location.of(setting("scratch") or _temporary_disk_folder(tempfile.gettempdir()))
    return place if place.is_local else place.for_writing()


def require_space(needed: float, purpose: str, place: Location | None = None) -> None:
    """Refuse work that needs more of `place` (by default, scratch) than is free."""
    advice = "Set `scratch` to a larger disk" if place is None else "Write to a larger disk"
    place = place or scratch_place()
    free = place.free_bytes()
    if needed > free:
        raise ResourceError(
            f"{purpose} needs about {format_size(needed)} of disk, but {place} has "
            f"{format_size(free)} free. {advice}, or make room."
        )


def process_root() -> Location:
    """This process's own folder within scratch."""
    place = scratch_place()
    with _roots_lock:
        root = _roots.get((os.getpid(), place))
        if root is None or (root.is_local and not root.exists()):
            root = _roots[os.getpid(), place] = _claim_root(place)
    return Location(root.url, place.options)


def _claim_root(place: Location) -> Location:
    root = place / f"{_PREFIX}{uuid.uuid4().hex[:12]}"
    held = ExitStack()
    if root.is_local:
        if is_in_ram(place.path):
            warn(
                f"The scratch folder {place} is on a RAM disk, so what spills there takes memory "
                "beyond the limit. Set `scratch` to a folder on a disk."
            )
        held.enter_context(exclusive(root))
        with writing_to(root.path):
            os.mkdir(root.path, 0o700)  # the temporary folder is shared with other users
        _remove_abandoned(place)
    atexit.register(_release, root, held, os.getpid())
    return root


def _release(root: Location, held: ExitStack, owner: int) -> None:
    if os.getpid() == owner:
        with held:
            _remove(root, owner)


def _remove(location: Location, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's files alone
        with suppress(Exception):  # at exit, a remote filesystem may be gone already
            location.remove()


def _remove_abandoned(place: Location) -> None:
    """Delete the folders of killed processes, which are those whose lock is free."""
    for name in place.names():
        if name.startswith(_PREFIX) and name.endswith(LOCK_SUFFIX):
            folder = place / name.removesuffix(LOCK_SUFFIX)
            with suppress(StoreError, OSError), exclusive(folder):
                folder.remove()


@cache
def _temporary_disk_folder(folder: str) -> str:
    """Spilling to a folder that lives in RAM would save nothing."""
    spare = "/var/tmp"
    usable = is_in_ram(folder) and os.access(spare, os.W_OK) and not is_in_ram(spare)
    return spare if usable else folder

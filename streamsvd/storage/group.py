"""Stores: versioned Zarr groups that appear whole or not at all."""

import errno
import hashlib
import json
import os
import re
import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from numpy.typing import DTypeLike

from streamsvd.errors import InputError, StoreError
from streamsvd.kernels.spans import Array
from streamsvd.runtime.cluster import require_visible
from streamsvd.runtime.disks import writing_to
from streamsvd.runtime.documents import read_json, sealed, unsealed, write_json
from streamsvd.runtime.flushing import delete_files, flushing
from streamsvd.runtime.location import Location
from streamsvd.runtime.locks import exclusive
from streamsvd.runtime.progress import stage
from streamsvd.runtime.scheduler import job, run
from streamsvd.runtime.scratch import Scratch, require_space
from streamsvd.storage.arrays import ChunkedArray, MemoryArray, Panel, total_bytes
from streamsvd.storage.outputs import (
    note_input,
    require_not_input,
    require_overwrite,
    require_writable_folder,
)

FORMAT_VERSION = 2
_MARKER = "zarr.json"
_UNFINISHED = ".streamsvd-unfinished"
_REPLACED = ".streamsvd-replaced"
_MOVING = "streamsvd-moving"
_MATRICES = ("sparse", "dense")
# What file browsers leave behind, and what stands for a folder in an object store.
_LITTER = re.compile(r"(^|/)(\.DS_Store|Thumbs\.db|desktop\.ini|\._[^/]*|)$")
# By kind of store, the dimensions that its arrays share. Any other is named after its array.
_IDS = {"row_ids": ("row",), "col_ids": ("column",)}
_DIMENSIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "dense": _IDS | {"values": ("row", "column")},
    "svd": _IDS | {"U": ("row", "component"), "s": ("component",), "V": ("column", "component")},
    "eigh": _IDS | {"eigenvalues": ("component",), "eigenvectors": ("row", "component")},
}

# The arrays of stores that something in this process may still read, and who opened each.
_in_use: weakref.WeakKeyDictionary[ChunkedArray, str] = weakref.WeakKeyDictionary()


class Store:
    """A complete store, opened for reading.

    Attributes
    ----------
    kind
        What it holds, such as ``"sparse"``.
    attributes
        The JSON that its writer attached.
    """

    def __init__(self, location: Location, kind: str | None = None, keep_alive: object = None):
        manifest = _manifest(location)
        self.location, self.keep_alive = location, keep_alive
        self.kind: str = manifest["kind"]
        self.attributes: dict[str, Any] = manifest["attributes"]
        self.version: int = manifest["version"]
        self._arrays: dict[str, dict[str, Any]] = manifest["arrays"]
        self._token = uuid.uuid4().hex
        if kind not in (None, self.kind):
            raise InputError(f"{location} holds {self.kind!r}, not {kind!r}.")
        if self.kind in _MATRICES and keep_alive is None:
            note_input(location / _MARKER)

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __getitem__(self, name: str) -> ChunkedArray:
        array = ChunkedArray(self.location / name, **self._arrays[name])
        array.keep_alive = self.keep_alive
        # Named by content, so that workers find their cached chunks when a store is reopened.
        array.token = hashlib.sha256(
            repr((array.location, self._arrays[name])).encode()
        ).hexdigest()
        _in_use[array] = self._token
        return array

    def copy_out(self, names: str) -> None:
        """Let the arrays that match `names`, and are in use in this process, outlive the store.

        From now on they read from a copy in scratch. Those that this `Store` gave do not.
        """
        others = [array for array, opener in list(_in_use.items()) if opener != self._token]
        for name in filter(re.compile(names).fullmatch, self):
            source = self[name]
            users = [array for array in others if _is_same(array, source)]
            if users:
                folder = Scratch("panel")
                copy = ChunkedArray(folder.location, source.shape, source.dtype, source.chunk_rows)
                copy.write_metadata()
                run("write", partial(_copy_chunks, source, copy), _chunk_ranges(copy))
                for array in users:
                    array.location, array.keep_alive = copy.location, folder

    def load(self, name: str) -> Array:
        """A small array, whole."""
        array = self[name]
        return array.read(0, array.shape[0])

    @property
    def nbytes(self) -> int:
        return sum(total_bytes(self[name]) for name in self)

    def verify(self) -> None:
        """Read every file, and raise `StoreError` at the first that is damaged."""
        with stage("Checking every file"), job("verify"):
            for group in {name.rpartition("/")[0] for name in self} - {""}:
                _require_json(self.location / group / _MARKER, _group({}))
            for name in self:
                array = self[name]
                dimensions = _dimensions(self.kind, name, array) if self.version > 1 else []
                _require_json(array.location / _MARKER, array.metadata(dimensions))
                run("verify", partial(_read_chunks, array), _chunk_ranges(array))


class StoreWriter:
    """A store in the making. See `write_store`."""

    def __init__(self, location: Location, kind: str) -> None:
        self.location, self.kind = location, kind
        self.attributes: dict[str, Any] = {}
        self.arrays: dict[str, ChunkedArray] = {}
        self._groups: set[str] = set()

    def create(
        self, name: str, shape: Sequence[int], dtype: DTypeLike, chunk_rows: int | None = None
    ) -> ChunkedArray:
        """An array for tasks to `write`, chunk by chunk. A name may have one slash."""
        array = ChunkedArray(self.location / name, shape, dtype, chunk_rows)
        require_space(total_bytes(array), f"Writing {name}", self.location)
        array.write_metadata(_dimensions(self.kind, name, array))
        if (group := name.rpartition("/")[0]) and group not in self._groups:
            self._groups.add(group)
            write_json(self.location / group / _MARKER, _group({}))
        self.arrays[name] = array
        return array

    def add(self, name: str, panel: Panel | Array) -> ChunkedArray:
        """Copy a numeric panel or array in, block by block."""
        source = panel if hasattr(panel, "read") else MemoryArray(panel)
        array = self.create(name, source.shape, source.dtype.newbyteorder("="))
        run(
            "write",
            partial(_copy_chunks, source, array),
            _chunk_ranges(array),
            local=isinstance(source, MemoryArray),
        )
        return array

    def _seal(self) -> None:
        arrays = {
            name: {
                "shape": array.shape,
                "dtype": array.dtype.name,
                "chunk_rows": array.chunk_rows,
                "checksums": _stored_checksums(array),
            }
            for name, array in self.arrays.items()
        }
        manifest = {
            "version": FORMAT_VERSION,
            "kind": self.kind,
            "attributes": self.attributes,
            "arrays": arrays,
        }
        write_json(self.location / _MARKER, _group({"streamsvd": sealed(manifest)}))


@contextmanager
def write_store(location: Location, kind: str, *, overwrite: bool = False) -> Iterator[StoreWriter]:
    """Build a store beside `location`, and move it there when the block succeeds.

    Whatever was at `location` is untouched until then, and only a store of ours is ever replaced.
    """
    location = location.for_writing()
    require_writable_folder(location)  # the lock is written there too
    with job("write"), exclusive(location):
        staging, replaced = location.with_suffix(_UNFINISHED), location.with_suffix(_REPLACED)
        _move_back(location)
        require_writable(location, overwrite, kind)
        staging.remove()
        with writing_to(str(location)):
            try:
                staging.make_folder()
                (staging / "probe").write(b"seen")
                require_visible(staging / "probe", "the folder to write")
                (staging / "probe").remove()
                writer = StoreWriter(staging, kind)
                # The old data goes only once the new would survive a power cut.
                is_replacing = staging.is_local and is_store(location)
                with flushing(staging.path) if is_replacing else nullcontext():
                    yield writer
                    writer._seal()
            except BaseException:
                staging.remove()
                raise
            _publish(staging, location, replaced)


def recover_store(location: Location) -> None:
    """Put back the store that a writer had moved aside when it died."""
    location = location.for_writing()
    if location.with_suffix(_REPLACED).exists():
        with exclusive(location):
            _move_back(location)


def _move_back(location: Location) -> None:
    replaced = location.with_suffix(_REPLACED)
    if is_store(replaced) and not is_store(location) and _is_vacant(location):
        _move(replaced, location)  # a writer died between its two moves


def is_store(location: Location) -> bool:
    """Whether `location` is one of our stores, sound or not."""
    marker = location / _MARKER
    text = marker.read() if marker.exists() else b""
    try:
        return isinstance(json.loads(text)["attributes"]["streamsvd"], dict)
    except (KeyError, TypeError):
        return False
    except ValueError:
        return b'"attributes": {\n  "streamsvd": {' in text[:100]


def require_writable(location: Location, overwrite: bool, kind: str = "sparse") -> None:
    """Refuse a place where a store of this `kind` would destroy anything but its predecessor."""
    location = location.for_writing()
    if location.is_local and os.path.ismount(location.path):
        raise InputError(f"{location} is a mount point. Name a new folder inside it.")
    require_writable_folder(location)
    if is_store(location):
        if kind not in _MATRICES:
            require_not_input(location / _MARKER, kind, location)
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
        arrays = list(_manifest(store)["arrays"])
    except StoreError:
        array = group = r"[^/]+(/[^/]+)?"  # a damaged store's files are known only by their names
    else:
        array = "|".join(map(re.escape, arrays))
        group = "|".join(re.escape(name.rpartition("/")[0]) for name in arrays)
    ours = re.compile(rf"(({array}|{group})/)?zarr\.json|({array})/c(\.\d+)+|{_MOVING}")
    names = (path[len(store.path) :].lstrip("/") for path in store.filesystem.find(store.path))
    others = (name for name in names if not ours.fullmatch(name))
    return next((name for name in others if not _LITTER.search(name)), None)


def _is_vacant(location: Location) -> bool:
    """Whether it is absent, empty, or what an interrupted `_move` left."""
    if not location.exists() or (location / _MOVING).exists():
        return True
    return bool(location.filesystem.isdir(location.path)) and not location.names()


def _manifest(location: Location) -> dict[str, Any]:
    marker = location / _MARKER
    if not marker.exists():
        if (replaced := location.with_suffix(_REPLACED)).exists():
            raise StoreError(f"A writer died while replacing {location}; it is now {replaced}.")
        if location.exists() or location.with_suffix(_UNFINISHED).exists():
            raise StoreError(f"{location} is unfinished or not a store: {marker} is missing.")
        raise FileNotFoundError(errno.ENOENT, "No such store", str(location))
    group = read_json(marker)
    try:
        manifest = group["attributes"]["streamsvd"]
        newer = manifest["version"] > FORMAT_VERSION
    except (KeyError, TypeError):
        raise StoreError(f"{marker} is damaged, or not of a streamsvd store.") from None
    if newer:
        raise StoreError(
            f"{marker} declares format version {manifest['version']}, but this streamsvd reads "
            f"up to {FORMAT_VERSION}. Upgrade streamsvd."
        )
    if (group.get("zarr_format"), group.get("node_type")) != (3, "group"):
        raise StoreError(f"{marker} is damaged.")
    return unsealed(manifest, marker)


def _dimensions(kind: str, name: str, array: ChunkedArray) -> list[str]:
    """xarray opens only arrays whose dimensions have names, each name with one length."""
    is_column = kind == "columns" and "/" not in name
    shared = ("row",) if is_column else _DIMENSIONS.get(kind, {}).get(name, ())
    own = [f"{name.replace('/', '_')}_axis_{axis}" for axis in range(len(array.shape))]
    return [*shared, *own[len(shared) :]]


def _is_same(one: ChunkedArray, other: ChunkedArray) -> bool:
    if one.checksums != other.checksums or one.location.is_local != other.location.is_local:
        return False
    resolved = os.path.realpath if one.location.is_local else str
    return resolved(one.location.url) == resolved(other.location.url)


def _require_json(file: Location, expected: dict[str, Any]) -> None:
    if read_json(file) != expected:
        raise StoreError(f"{file} is damaged.")


def _group(attributes: dict[str, Any]) -> dict[str, Any]:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def _publish(staging: Location, location: Location, replaced: Location) -> None:
    """A finished store that cannot take its place is kept beside it."""
    replaced.remove()
    try:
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
    filesystem, marker = source.filesystem, source / _MARKER
    target.remove()
    (target / _MOVING).write(b"unfinished")
    files = sorted(set(filesystem.find(source.path)) - {marker.path, (source / _MOVING).path})
    if files:
        filesystem.copy(files, [target.path + file.removeprefix(source.path) for file in files])
    (target / _MARKER).write(marker.read())
    (target / _MOVING).remove()
    (source / _MOVING).write(b"unfinished")
    marker.remove()
    source.remove()


def _stored_checksums(array: ChunkedArray) -> list[int]:
    files = [array.chunk_file(index) for index in range(array.n_chunks)]
    start = total_bytes(array) // max(array.shape[0], 1) * array.chunk_rows
    if array.location.is_local:
        tails = [file.read(start) for file in files]
    else:
        paths = [file.path for file in files]
        tails = array.location.filesystem.cat_ranges(paths, start, start + 4, on_error="raise")
    return [int.from_bytes(tail, "little") for tail in tails]


def _chunk_ranges(array: ChunkedArray, most: int = 64) -> list[range]:
    step = max(array.n_chunks // most, 8)
    return [range(array.n_chunks)[low : low + step] for low in range(0, array.n_chunks, step)]


def _read_chunks(array: ChunkedArray, chunks: range) -> None:
    for index in chunks:
        array.load_chunk(index)


def _copy_chunks(source: Panel, target: ChunkedArray, chunks: range) -> None:
    for index in chunks:
        start = index * target.chunk_rows
        target.write(start, source.read(start, min(start + target.chunk_rows, target.shape[0])))

"""The one place that decides whether an output would destroy data.

It judges by the files themselves, since links, patterns and spellings give one file many names.
"""

import os
import posixpath
import re
import sys
from collections.abc import Hashable, Sequence
from itertools import permutations

from streamsvd.errors import InputError
from streamsvd.runtime.location import Location
from streamsvd.runtime.protocols import family_of, protocols_of

# A fit does not remember its files, so the process does.
_inputs: set[Hashable] = set()
_written: dict[Hashable, str] = {}


def note_input(file: Location) -> None:
    _inputs.add(_version(file))


def note_written(file: Location, role: str) -> None:
    _written[_version(file)] = role


def require_not_input(file: Location, role: str, shown: Location | None = None) -> None:
    """Refuse to replace a file that this process has read.

    An output that it wrote itself in the same `role`, and then read back, may be written again.
    """
    version = _version(file)
    if version in _inputs and _written.get(version) != role:
        raise InputError(
            f"{shown or file} is an input, and would be lost. Choose another output, or delete "
            "it first."
        )


def require_file_place(file: Location, overwrite: bool, role: str = "result") -> None:
    """Refuse a place where a single file cannot be written, or would destroy data."""
    if file.is_local:
        folder = os.path.dirname(file.path)
        if not os.path.isdir(folder):
            raise InputError(f"Cannot write {file}: there is no folder {folder}.")
    require_writable_folder(file)
    if file.exists():
        if file.is_folder():
            raise InputError(f"{file} is a folder, so it is left alone.")
        require_not_input(file, role)
        require_overwrite(file, overwrite)


def require_writable_folder(output: Location) -> None:
    """Refuse a local output that could not be made, with any folders that it lacks."""
    if output.is_local:
        folder = Location(os.path.dirname(output.path)).nearest_existing()
        if not os.path.isdir(folder):
            raise InputError(f"Cannot write {output}: {folder} is not a folder.")
        if not os.access(folder, os.W_OK):
            raise InputError(f"Cannot write {output}: the folder {folder} is read-only.")


def require_overwrite(existing: Location, overwrite: bool) -> None:
    if not overwrite:
        raise InputError(f"{existing} exists. Pass overwrite=True to replace it.")


def require_apart(outputs: Sequence[Location], inputs: Sequence[Location]) -> None:
    """Refuse outputs that coincide or nest, or that are or hold one of `inputs`."""
    lineages = [(output, _lineage(output)) for output in outputs]
    for (first, outer), (second, inner) in permutations(lineages, 2):
        if outer[0] == inner[0]:
            raise InputError(f"Two outputs have the same name, or are one file: {first}.")
        if outer[0] in inner:
            raise InputError(f"The output {second} is inside the output {first}. Keep them apart.")
    for source in inputs:
        around = _lineage(source)
        for output, (own, *_) in lineages:
            if own in around:
                what = "is" if own == around[0] else f"holds {source}, which is"
                raise InputError(f"{output} {what} an input, and would be lost. Choose another.")


def _lineage(location: Location) -> list[Hashable]:
    """What identifies the file, then each folder around it."""
    host, path = _address(location)
    paths = [path]
    while (parent := posixpath.dirname(paths[-1])) != paths[-1]:
        paths.append(parent)
    return [(host, name) if host else _local_identity(name) for name in paths]


def _address(location: Location) -> tuple[str, str]:
    """The server (or "" for this machine) and the path of the file at the end of any chain."""
    url = str(location)
    if not location.is_local:
        protocol = protocols_of(url)[-1]
        path = re.split(rf"(?:^|::){re.escape(protocol)}://", url)[-1]
        if protocol != "file":
            return family_of(protocol), posixpath.normpath("/" + path.lstrip("/"))
        url = path
    return "", Location.of(url).for_writing().path


def _local_identity(path: str) -> Hashable:
    status = os.stat(path) if os.path.exists(path) else None
    if status is not None and status.st_ino:  # some network drives give every file 0
        return status.st_dev, status.st_ino
    return path.casefold() if sys.platform in ("darwin", "win32") else path


def _version(file: Location) -> Hashable:
    """Tells a file from a later one that took its place."""
    host, path = _address(file)
    if host or not os.path.exists(path):
        return host, path
    status = os.stat(path)
    return _local_identity(path), status.st_size, status.st_mtime_ns

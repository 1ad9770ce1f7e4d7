"""The one place that decides whether an output can be written, and would destroy no data.

It judges by the files themselves, since links, patterns and spellings give one file many names.
"""

import os
import posixpath
import re
import sys
import uuid
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import permutations

from streamsvd.errors import InputError
from streamsvd.runtime.location import Location
from streamsvd.runtime.protocols import family_of, protocols_of

# A fit does not remember its files, so the process does.
_inputs: set[Hashable] = set()
_written: dict[Hashable, str] = {}
_may_probe = ContextVar("may_probe", default=True)
_AZURE_CONTAINER = re.compile(r"(?:^|::)(?:abfss?|az)://([^/:@]+)@")


@contextmanager
def only_looking() -> Iterator[None]:
    """Within it no check writes to a server, so none can tell whether writing is allowed."""
    token = _may_probe.set(False)
    try:
        yield
    finally:
        _may_probe.reset(token)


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


def require_writable_folder(output: Location, shown: Location | None = None) -> None:
    """Refuse an output that could not be made. A local one may lack some of its folders."""
    obstacle = _local_obstacle if output.is_local else _remote_obstacle
    if problem := obstacle(output):
        raise InputError(f"Cannot write {shown or output}: {problem}.")


def require_folder_place(folder: Location) -> None:
    """Refuse a folder, which its writer makes if need be, that could take no files."""
    # A server with real folders cannot be tried until the folder is there.
    if folder.is_local or folder.filesystem.async_impl or folder.exists():
        require_writable_folder(folder / "file", folder)


def _local_obstacle(output: Location) -> str | None:
    folder = Location(os.path.dirname(output.path)).nearest_existing()
    if not os.path.isdir(folder):
        return f"{folder} is not a folder"
    return None if os.access(folder, os.W_OK) else f"the folder {folder} is read-only"


def _remote_obstacle(output: Location) -> str | None:
    """A server says what it allows only when asked to do it, so write and delete an empty file."""
    if output.is_web:
        return "an address on the web can only be read"
    # Named as a writer names its unfinished file, so that the same permissions apply.
    probe = output.for_writing().with_suffix(f".{uuid.uuid4().hex[:8]}.partial")
    try:
        if _may_probe.get():
            probe.write(b"")
            probe.remove()
        else:
            _look_for_folder(output)
    except FileNotFoundError:
        return "its bucket or folder does not exist"
    except PermissionError as error:
        return f"the server does not let these credentials write and delete there ({error})"
    except Exception as error:  # each remote filesystem has its own kinds
        return str(error).rstrip(".") or type(error).__name__
    return None


def _look_for_folder(output: Location) -> None:
    """Raise `FileNotFoundError` without its bucket, or its folder where folders are real."""
    filesystem, path = output.filesystem, output.path
    with suppress(PermissionError):  # credentials may reach only a part of a bucket
        filesystem.info(
            path.partition("/")[0] if filesystem.async_impl else posixpath.dirname(path)
        )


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


def file_identity(file: Location) -> Hashable:
    """What all the names of one file have in common, and no other file has."""
    if file.is_local:
        return _local_identity(file.path)
    member, _, archive = file.url.rpartition("::file://")
    if member:
        return member, _local_identity(archive)
    protocol, _, address = file.url.partition("://")  # a query or a login may choose the file
    return family_of(protocol), address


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
        if family_of(protocol) == "abfs":
            path = _azure_path(location, path)
        if protocol != "file":
            return family_of(protocol), posixpath.normpath("/" + path.lstrip("/"))
        url = path
    return "", Location.of(url).for_writing().path


def _azure_path(location: Location, shown: str) -> str:
    """``account/container/path``. The `shown` path lacks a ``container@``, as it does a login."""
    if container := _AZURE_CONTAINER.search(location.url):
        host, _, path = shown.partition("/")
        return f"{host.partition('.')[0]}/{container[1]}/{path}"
    options = location.options.get(protocols_of(location.url)[-1], location.options)
    return f"{options.get('account_name', '')}/{shown}"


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

"""Settings, kept in `dask.config` under ``streamsvd``."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import dask.config
from dask.utils import parse_bytes

from streamsvd.errors import InputError
from streamsvd.runtime import family
from streamsvd.runtime.credentials import HANDLE_PREFIX, URL_SECRET, are_public, hold, recall

_UNCHANGED: Any = object()
_INHERITED = ("memory_limit", "scratch", "threads")
_MAYBE_SECRET = ("storage_options", "scratch", "checkpoint")


def config(
    *,
    memory_limit: int | str | None = _UNCHANGED,
    scratch: str | os.PathLike[str] | None = _UNCHANGED,
    checkpoint: str | os.PathLike[str] | None = _UNCHANGED,
    storage_options: dict[str, Any] | None = _UNCHANGED,
    threads: int | None = _UNCHANGED,
    progress: bool | None = _UNCHANGED,
) -> AbstractContextManager[Any]:
    """Change settings from now on, or for the length of a ``with`` block.

    ``None`` restores a setting's default. The processes that joblib or `multiprocessing` starts
    follow `memory_limit`, `threads` and a `scratch` folder.

    Parameters
    ----------
    memory_limit
        Bound on each process's peak resident memory, imports included: bytes, or text such as
        ``"2GB"``. By default, what the process holds plus 70% of what the machine or container
        has free. On a cluster, each worker's own limit applies too.
    scratch
        Folder or fsspec URL for whatever does not fit in memory. By default the system's
        temporary folder. On a cluster, every worker must see it.
    checkpoint
        Folder or URL in which ingests, solves and fits record their progress, so that a run that
        was killed continues when it is started again.
    storage_options
        fsspec options for URLs that are given none of their own, such as scratch. Give them by
        protocol, as in ``{"s3": {"anon": True}}``. Otherwise they go to the protocol that their
        names belong to, or else to that of scratch, or else to any object store.
    threads
        Tasks run at once without a cluster. By default one for each core.
    progress
        Whether to show progress bars. By default, on a terminal and in notebooks.
    """
    given = {name: value for name, value in locals().items() if value is not _UNCHANGED}
    if given.get("memory_limit") is not None:
        _as_bytes(given["memory_limit"])
    if given.get("threads") is not None and not (isinstance(threads, int) and threads > 0):
        raise InputError(f"threads must be a positive integer, not {threads!r}.")
    return _Changes({f"streamsvd.{name}": _sealed(name, value) for name, value in given.items()})


def _sealed(name: str, value: Any) -> Any:
    """Dask copies its configuration to workers, job scripts and dumps of a cluster's state."""
    if name in ("scratch", "checkpoint") and value is not None:
        place = os.fspath(value)
        return hold({name: place}).handle if "://" in place and URL_SECRET.search(place) else place
    if name == "storage_options" and isinstance(value, Mapping) and not are_public(value):
        return hold({name: dict(value)}).handle
    return value


def _stored(name: str) -> Any:
    """Dask's value. A secret that it took from the environment or a file is moved out of it."""
    value = dask.config.get(f"streamsvd.{name}", None)
    if name in _MAYBE_SECRET and str(sealed := _sealed(name, value)).startswith(HANDLE_PREFIX):
        if sealed != value:
            dask.config.set({f"streamsvd.{name}": sealed})
        return sealed
    return value


class _Changes(dask.config.set):  # type: ignore[misc]
    def __init__(self, changes: dict[str, Any]) -> None:
        super().__init__(changes)
        _tell_children()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        _tell_children()

    def __repr__(self) -> str:
        return "<streamsvd settings changed>"


def _tell_children() -> None:
    values = {name: setting(name) for name in _INHERITED}
    values["memory_limit"] = configured_memory_limit()
    if "://" in str(values["scratch"]).removeprefix("file://"):
        del values["scratch"]  # they would lack its credentials
    family.bequeath({name: value for name, value in values.items() if value is not None})


def setting(name: str, default: Any = None) -> Any:
    value = _stored(name)
    if isinstance(value, str) and value.startswith(HANDLE_PREFIX):
        secret = recall(value)
        value = secret and secret.options[name]
    if value is None and name in _INHERITED:
        value = family.inherited().get(name)
    return default if value is None else value


def configured_memory_limit() -> int | None:
    limit = setting("memory_limit")
    return None if limit is None else _as_bytes(limit)


def _as_bytes(limit: int | str) -> int:
    try:
        size = int(parse_bytes(limit))
    except (ValueError, AttributeError):
        size = 0
    if size < 10**6:  # surely meant as megabytes or gigabytes
        raise InputError(f"memory_limit must be a size such as '2GB', not {limit!r}.")
    return size


def format_size(size: float) -> str:
    """Bytes as text, in the decimal units in which ``memory_limit="2GB"`` is read."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= 0.9995 * factor:
            return f"{size / factor:.3g} {unit}"
    return f"{size:.0f} bytes"


for _name in _MAYBE_SECRET:
    _stored(_name)

"""A file or folder, local or behind fsspec, that never shows its credentials."""

import os
import re
import shutil
import threading
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Any
from urllib.parse import unquote

from streamsvd.errors import InputError
from streamsvd.runtime.credentials import URL_SECRET, Secret, are_public, concealing, hold
from streamsvd.runtime.disks import writing_to
from streamsvd.runtime.protocols import SFTP, link_options, protocols_of


@dataclass(frozen=True)
class Location:
    """An absolute local path or a URL. Neither its printed form nor its pickle holds a secret."""

    url: str = field(repr=False)
    options: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.is_local:  # Windows takes either slash, and fsspec and partition folders use /
            object.__setattr__(self, "url", self.url.replace(os.sep, "/"))

    @classmethod
    def of(
        cls, path: "str | os.PathLike[str] | Location", options: dict[str, Any] | None = None
    ) -> "Location":
        if isinstance(path, Location):
            return path
        url = _without_file_scheme(os.fspath(path))
        inner, chained, last = url.rpartition("::")
        if chained and "://" in inner and "://" not in last and "[" not in inner:
            url = f"{inner}::file://{cls.of(last).url}"
        if "://" not in url:
            # Absolute, because workers have working directories of their own.
            return cls(os.path.abspath(os.path.expanduser(url)))
        location = cls(url.rstrip("/"), link_options(url, options))
        location.secret()  # from now on, messages are searched for it
        return location

    def __str__(self) -> str:
        if self.is_local:
            return self.url
        return re.sub(r"://[^/]*@", "://", self.url).partition("?")[0]

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        if (secret := self.secret()) is None:
            return Location, (self.url, self.options)
        return _rejoined, (URL_SECRET.split(self.url), secret)

    def secret(self) -> Secret | None:
        pieces = () if self.is_local else tuple(URL_SECRET.findall(self.url))
        return hold(self.options, pieces) if pieces or not are_public(self.options) else None

    def __truediv__(self, name: str) -> "Location":
        return self.with_suffix(name if self.name.endswith("://") else f"/{name}")

    def with_suffix(self, suffix: str) -> "Location":
        before, path, after = self._pieces
        return Location(before + path + suffix + after, self.options)

    def beside(self, path: str) -> "Location":
        """Another `path` of the same filesystem."""
        if self.is_local:
            return Location(path)
        before, own, after = self._pieces
        root = own.removesuffix(self.path.lstrip("/"))  # the scheme, and any host and password
        return Location(before + root + path.lstrip("/") + after, self.options)

    @property
    def _pieces(self) -> tuple[str, str, str]:
        """The URL that names the file, and what a chain or a query puts before and after it."""
        if self.is_local:
            return "", self.url, ""
        pieces = re.fullmatch(
            r"((?:\w+::)*)(https?://[^?]*|.*?(?=::\w+(?:://|::)|$))(.*)", self.url
        )
        assert pieces is not None
        return pieces[1], pieces[2], pieces[3]

    @property
    def name(self) -> str:
        """The part that ends in the file's extension."""
        return self._pieces[1]

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def is_web(self) -> bool:
        return self.name.startswith(("http://", "https://"))

    @property
    def sends_parts(self) -> bool:
        """Many web servers ignore range requests, and an archive is unpacked from its start."""
        return not (self.is_web or self._pieces[2])

    @cached_property
    def _by_thread(self) -> threading.local:
        return threading.local()

    @property
    def _resolved(self) -> tuple[Any, str]:
        """Each thread has its own, because a connection such as SFTP's cannot be shared."""
        import fsspec

        if not hasattr(self._by_thread, "resolved"):
            # Other processes write here too, so a remembered listing would be stale. SFTP
            # remembers none, and refuses the option.
            lists = not self.is_local and protocols_of(self.url)[0] not in SFTP
            options = ({"use_listings_cache": False} if lists else {}) | self.options
            self._by_thread.resolved = fsspec.core.url_to_fs(self.url, **options)
        filesystem, path = self._by_thread.resolved
        return filesystem, path

    @property
    def filesystem(self) -> Any:
        return self._resolved[0]

    @property
    def path(self) -> str:
        """The path within `filesystem`."""
        return self.url if self.is_local else self._resolved[1]

    def for_writing(self) -> "Location":
        """The place itself, behind any link, if it is safe to write and delete there."""
        if self.is_local:
            return Location(os.path.realpath(self.url))
        if re.search(r"[*?\[]", self.path):  # fsspec would delete whatever they match
            raise InputError(f"Cannot write to {self}: choose a name without *, ? or [.")
        return self

    @concealing()
    def exists(self) -> bool:
        return os.path.exists(self.url) if self.is_local else self.filesystem.exists(self.path)

    @concealing()
    def is_folder(self) -> bool:
        """Whether it can be listed, which an address on the web is not taken to be."""
        if self.is_local:
            return os.path.isdir(self.url)
        return not self.is_web and bool(self.filesystem.isdir(self.path))

    def is_file(self) -> bool:
        return self.exists() and not self.is_folder()

    @concealing()
    def size(self) -> int:
        return os.path.getsize(self.url) if self.is_local else self.filesystem.size(self.path)

    @concealing()
    def names(self) -> list[str]:
        """The names in this folder."""
        if self.is_local:
            return sorted(os.listdir(self.url))
        paths = self.filesystem.ls(self.path, detail=False)
        # S3's console makes a folder as an empty object, which is listed within that folder.
        paths = [path for path in paths if path != f"{self.path}/"]
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    @concealing()
    def open(self) -> IO[bytes]:
        return open(self.url, "rb") if self.is_local else self.filesystem.open(self.path, "rb")

    @concealing()
    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        if stop is not None and stop <= start:  # S3 refuses an empty range
            return b""
        if not self.is_local:
            content: bytes = self.filesystem.cat_file(self.path, start=start or None, end=stop)
            return content
        with self.open() as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def read_into(self, *buffers: Any, start: int = 0) -> int:
        """Fill contiguous `buffers` in turn from byte `start`. Return the bytes read."""
        views = [memoryview(buffer).cast("B") for buffer in buffers if len(buffer)]
        if self.is_local:
            with open(self.url, "rb") as file:
                file.seek(start)
                return sum(file.readinto(view) for view in views)
        content = memoryview(self.read(start, start + sum(map(len, views))))
        used = 0
        for view in views:
            part = content[used : used + len(view)]
            view[: len(part)] = part
            used += len(part)
        return used

    @concealing()
    def write(self, *buffers: Any) -> None:
        """Write contiguous `buffers` as one file, which appears whole or not at all."""
        if not self.is_local:
            self.filesystem.pipe_file(self.path, b"".join(buffers))
            return
        unfinished = f"{self.url}.{uuid.uuid4().hex[:8]}.partial"
        try:
            with writing_to(self.url), open(unfinished, "wb") as file:
                file.writelines(buffers)
            os.replace(unfinished, self.url)
        except BaseException:
            with suppress(OSError):
                os.remove(unfinished)
            raise

    @concealing()
    def make_folder(self) -> None:
        if self.is_local:
            with writing_to(self.url):
                os.makedirs(self.url, exist_ok=True)
        elif not self.filesystem.async_impl:  # object stores have no folders to make
            self.filesystem.makedirs(self.path, exist_ok=True)

    @concealing()
    def remove(self) -> None:
        """Delete this file or folder, if it is there."""
        if not self.exists():
            return
        if not self.is_local:
            self.filesystem.rm(self.path, recursive=True)
        elif os.path.isdir(self.url):
            shutil.rmtree(self.url, ignore_errors=True)
        else:
            os.remove(self.url)

    def free_bytes(self) -> float:
        """Room left on the disk that holds this path. An object store has no end."""
        return shutil.disk_usage(self.nearest_existing()).free if self.is_local else float("inf")

    def disk(self) -> int | str:
        """What the places on one disk have in common."""
        return os.stat(self.nearest_existing()).st_dev if self.is_local else str(self)

    def nearest_existing(self) -> str:
        """This local path if it exists, or else the nearest one around it that does."""
        folder = self.url
        while not os.path.exists(folder):
            if folder == os.path.dirname(folder):
                raise InputError(f"Cannot write to {self}: there is no drive {folder}.")
            folder = os.path.dirname(folder)
        return folder


def _rejoined(public: list[str], secret: Secret | None) -> Location:
    if secret is not None:
        pieces = zip(public, (*secret.text, ""), strict=True)
        return Location("".join(shown + hidden for shown, hidden in pieces), secret.options)
    location = Location.of("".join(public))
    if len(public) > 1 or not location.options:
        raise InputError(
            f"This pickle refers to {location}, but holds no credentials. Open the URL again in "
            "this process, or set storage_options with streamsvd.config before loading it."
        )
    return location


def _without_file_scheme(url: str) -> str:
    if not url.startswith("file://"):
        return url
    path = re.sub(r"^file://(localhost(?=/))?", "", url)
    if os.name == "nt":  # file:///C:/x is on a drive, and file://server/share/x on the network
        path = re.sub(r"^(?![A-Za-z][:|]|[/.~])", "//", re.sub(r"^/([A-Za-z])[:|]", r"\1:", path))
    # pathlib escapes a space as %20, but a name may also hold a % of its own.
    escaped = re.match(r".*%[^/]*", path)
    return path if escaped and os.path.exists(escaped[0]) else unquote(path)

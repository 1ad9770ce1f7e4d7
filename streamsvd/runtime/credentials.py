"""Credentials stay in this process's memory. Pickles and settings hold only a random handle."""

import re
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from streamsvd.errors import StreamSVDError

HANDLE_PREFIX = "streamsvd-secret-"
#: A password with its user's name, a token in place of both, or a query string.
URL_SECRET = re.compile(
    r"(?<=://)[^/]*:[^/]*@|(?:(?<=http://)|(?<=https://))[^/]*@|\?.*=.*|\?[\w-]{8,}$"
)
_IN_MESSAGE = re.compile(r"(?<=://)[^/\s]*@|(?P<path>://[^\s'\"?]*)\?[^\s'\"]+")
_PUBLIC_OPTIONS = ("profile", "project", "region_name", "account_name", "username")

_by_handle: dict[str, "Secret"] = {}
_by_content: dict[str, list["Secret"]] = {}
_lock = threading.RLock()


@dataclass(frozen=True, eq=False)
class Secret:
    """Storage `options` and pieces of `text`, such as those of a URL. See `hold`."""

    handle: str
    options: dict[str, Any] = field(repr=False)
    text: tuple[str, ...] = field(repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return recall, (self.handle,)


def hold(options: dict[str, Any], text: tuple[str, ...] = ()) -> Secret:
    with _lock:
        alike = _by_content.get(repr((options, text)), [])
        # A worker may have equal options from two clients, and answers each with its own handle.
        found = [one for one in alike if one.options is options]
        found = found or [one for one in alike if one.options == options]
        return found[0] if found else adopt(HANDLE_PREFIX + uuid.uuid4().hex, options, text)


def adopt(handle: str, options: dict[str, Any], text: tuple[str, ...]) -> Secret:
    with _lock:
        if handle not in _by_handle:
            _by_handle[handle] = Secret(handle, options, text)
            _by_content.setdefault(repr((options, text)), []).append(_by_handle[handle])
        return _by_handle[handle]


def recall(handle: str) -> Secret | None:
    """None in a process that was not given the secret."""
    return _by_handle.get(handle)


def are_public(options: Mapping[str, Any]) -> bool:
    """Whether storage options, such as ``{"anon": True}``, are sure to hold no secret."""
    return all(
        are_public(value)
        if isinstance(value, dict)
        else isinstance(value, bool | None)
        or name in _PUBLIC_OPTIONS
        or (name == "endpoint_url" and not URL_SECRET.search(value))
        for name, value in options.items()
    )


def concealed(message: str) -> str:
    """`message` without the passwords and query strings of the URLs that this process was given."""
    pieces = {piece for secret in list(_by_handle.values()) for piece in secret.text}
    if not pieces:
        return message
    for piece in sorted(pieces, key=len, reverse=True):
        message = message.replace(piece, "")
    return _IN_MESSAGE.sub(r"\g<path>", message)  # a library may have spelled them anew


@contextmanager
def concealing() -> Iterator[None]:
    """Libraries put whole URLs in their errors. Such an error is replaced, with its causes."""
    try:
        yield
    except Exception as error:
        if all(concealed(message) == message for message in _messages(error)):
            raise
        is_plain = isinstance(error, OSError) and type(error).__module__ == "builtins"
        kind = type(error) if is_plain or isinstance(error, StreamSVDError) else OSError
        name = "" if kind is type(error) else f"{type(error).__name__}: "
        raise kind(name + concealed(str(error))) from None


def _messages(error: BaseException | None) -> Iterator[str]:
    """What a traceback would show."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield str(error)
        error = error.__cause__ if error.__suppress_context__ else error.__context__

"""Finding input files, and reading them through their compression."""

import bz2
import errno
import glob
import hashlib
import json
import lzma
import os
import re
import stat
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from isal import igzip  # twice as fast as zlib, and a gzip file is read by one task

from streamsvd.errors import InputError
from streamsvd.runtime.location import Location
from streamsvd.storage.outputs import file_identity, note_input

_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "parquet": rb"PAR1[\x00-\x08\x0e-\x1f]",
    "zip": rb"PK\x03\x04",
}
_VERSION_FIELDS = (
    "ETag",
    "etag",
    "generation",
    "mtime",
    "LastModified",
    "updated",
    "created",
    "CRC",
)
# Tables whose folders also hold the files of earlier versions, and a way to read each.
_LOGGED_TABLES = {
    "_delta_log": "a Delta table. Pass deltalake.DeltaTable(path).to_pyarrow_dataset() in Python",
    ".hoodie": "a Hudi table. Export it as plain Parquet",
}
# Markers, checksums and the like, and what stands for a folder in an object store.
_NOT_DATA = re.compile(r"/(\.|_(?![^/]*=))|(/|_\$folder\$)$")


@dataclass(frozen=True)
class InputFile:
    """One file to read. It can be pickled, and printing it shows no credentials.

    Attributes
    ----------
    size
        Bytes as stored, or None if the server does not say.
    format
        ``"plain"``, ``"gzip"``, ``"bz2"``, ``"xz"``, ``"zstd"`` or ``"parquet"``, going by the
        first bytes.
    version
        Text that changes whenever the file does, or None if the filesystem offers none.
    encoding
        Of the text. None means UTF-8.
    """

    location: Location
    size: int | None
    format: str
    version: str | None
    encoding: str | None = None

    def __str__(self) -> str:
        return str(self.location)

    @property
    def partitions(self) -> list[tuple[str, str]]:
        """The key and value of each folder above it that is named ``key=value``."""
        return re.findall(r"/([^/=]+)=([^/]*)(?=/)", str(self))

    @property
    def is_seekable(self) -> bool:
        """Whether tasks can share the text out by byte ranges."""
        return self.format == "plain" and self.encoding is None and self.location.sends_parts

    @contextmanager
    def open(self) -> Iterator[Any]:
        """A stream of the text as UTF-8. A damaged file raises `InputError` as it is read.

        Do nothing but read inside the block, because any error is put down to this file.
        """
        with _reading(self.location, self.format), ExitStack() as stack:
            stream = stack.enter_context(_open_stream(self.location))
            if self.format != "plain":
                stream = stack.enter_context(_decompressed(stream, self.format))
            if self.encoding is not None:
                import pyarrow as pa

                stream = pa.transcoding_input_stream(
                    pa.input_stream(stream), self.encoding, "utf-8"
                )
            yield stream


def find_files(
    source: Any, storage_options: dict[str, Any] | None = None, encoding: str | None = None
) -> list[InputFile]:
    """Expand a path, URL, folder or glob, or a list of them. Matches come sorted by name.

    A folder or a wildcard leaves out names that start with ``.`` or ``_``, as Spark and Arrow do.
    A file that is reached twice is refused.
    """
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources or not all(isinstance(one, str | os.PathLike | Location) for one in sources):
        raise InputError(
            "Expected a path, URL or glob, or a list of them that is not empty, not this "
            f"{type(source).__name__}."
        )
    if encoding is not None:
        try:
            is_utf8 = "é".encode(encoding, "replace").endswith("é".encode())
        except LookupError:
            raise InputError(f"encoding={encoding!r} is not a known text encoding.") from None
        encoding = None if is_utf8 else encoding
    locations = [Location.of(one, storage_options) for one in sources]
    for location in locations:
        if location.name.lower().endswith(".zarr"):
            raise InputError(
                f"{location} is a Zarr store, and not a file of rows. Use `streamsvd.open` on it."
            )
    files = [_describe(match, encoding) for location in locations for match in _expand(location)]
    _refuse_repeated(files)
    return files


def require_file(location: Location) -> None:
    if not location.exists():
        raise FileNotFoundError(errno.ENOENT, "No such file", str(location))


def _refuse_repeated(files: Sequence[InputFile]) -> None:
    """Leaving one out would be a guess: order can matter, and links may stand for equal parts."""
    first_names: dict[Hashable, InputFile] = {}
    for file in files:
        first = first_names.setdefault(file_identity(file.location), file)
        if first is not file and file.size != 0:
            again = "" if str(first) == str(file) else f", the second time as {file}"
            raise InputError(
                f"{first} is in the input twice{again}, so its rows would count twice. Choose "
                "names, folders and patterns that reach each file once."
            )


def _expand(location: Location) -> list[Location]:
    if os.path.isfile(location.url) or location.is_web:
        return [location]
    with _reading(location):
        filesystem, path = location.filesystem, location.path
        is_pattern = glob.has_magic(path) and not filesystem.exists(path)
        if not is_pattern and not filesystem.exists(path):
            raise FileNotFoundError
        if not is_pattern and not location.is_folder():
            return [location]
        root = re.split(r"/?[^/]*[*?\[]", path)[0] if is_pattern else path
        matches = sorted(filesystem.glob(path)) if is_pattern else [path]
        if _is_data(path, root):  # unless the pattern itself asks for such names
            matches = [name for name in matches if _is_data(name, root)]
        _refuse_logged_table(location.beside(root))
        paths = [name for match in matches for name in _files_in(location.beside(match))]
    if not paths:
        raise InputError(f"{location} {'matches no file' if is_pattern else 'holds no files'}.")
    return [location.beside(name) for name in dict.fromkeys(paths)]


def _is_data(path: str, root: str) -> bool:
    return path == root or not _NOT_DATA.search("/" + path[len(root) :].lstrip("/"))


def _files_in(match: Location) -> list[str]:
    if not match.is_folder():
        return [match.path]
    if match.is_local:  # fsspec does not follow links to folders
        walk = os.walk(match.path, followlinks=True)
        inside = [
            f"{folder}/{name}".replace(os.sep, "/") for folder, _, names in walk for name in names
        ]
    else:
        inside = match.filesystem.find(match.path)
    for name in inside:
        for log in _LOGGED_TABLES:
            if f"/{log}/" in name[len(match.path) :]:
                _refuse_logged_table(match.beside(name.rpartition(f"/{log}/")[0]))
    return sorted(name for name in inside if _is_data(name, match.path))


def _refuse_logged_table(folder: Location) -> None:
    for log, advice in _LOGGED_TABLES.items():
        with suppress(PermissionError):
            if (folder / log).exists():
                raise InputError(
                    f"{folder} is {advice}: its files also hold rows that were changed or deleted."
                )


def _describe(location: Location, encoding: str | None) -> InputFile:
    with _reading(location):
        version: str | None
        if location.is_local:
            status = os.stat(location.url)
            if not stat.S_ISREG(status.st_mode):
                raise InputError(f"{location} is a pipe or a device. Save it to a file first.")
            size, version = status.st_size, str(status.st_mtime_ns)
        else:
            info = location.filesystem.info(location.path)
            versions = [str(info[name]) for name in _VERSION_FIELDS if info.get(name)]
            size, version = info.get("size"), versions[0] if versions else None
        with _open_stream(location, block_size=1 << 10) as stream:
            start = stream.read(16)
    found = next((name for name, sign in _SIGNATURES.items() if re.match(sign, start)), "plain")
    if found == "zip":
        raise InputError(
            f"{location} is a zip archive or a workbook. Read an archive's files as "
            f"'zip://*::{location}', and save a workbook as CSV."
        )
    note_input(location)
    return InputFile(location, size, found, version, encoding)


def _open_stream(location: Location, block_size: int = 1 << 22) -> Any:
    if location.is_local:
        return location.open()
    # fsspec's own block size for S3 is 50 MB, which each task would hold.
    return location.filesystem.open(
        location.path, "rb", block_size=0 if location.is_web else block_size
    )


def _decompressed(stream: Any, compression: str) -> Any:
    if compression == "zstd":  # not in the standard library before Python 3.14
        import pyarrow as pa

        return pa.CompressedInputStream(stream, compression)
    modules: dict[str, Any] = {"gzip": igzip, "bz2": bz2, "xz": lzma}
    return modules[compression].open(stream)


@contextmanager
def _reading(location: Location, compression: str = "plain") -> Iterator[None]:
    """Turn failures into errors that name the file, without the URL that may hold a token."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{location} does not exist.") from None
    except UnicodeError as error:
        raise InputError(f"{location} is not in the encoding given: {error}.") from None
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each decompressor and each remote filesystem has its own kinds
        cause = re.sub(r"(?<=://)[^/\s]*@|\?[^\s'\"]+", "", str(error)).rstrip(".")
        damaged = compression != "plain" and getattr(error, "errno", None) is None
        problem = f"is a damaged or truncated {compression} file" if damaged else "cannot be read"
        raise InputError(f"{location} {problem}: {cause}.") from None


def is_parquet(files: Sequence[InputFile]) -> bool:
    """Whether the files are Parquet, and not text. A mixture is refused, but for empty files."""
    parquet = [file for file in files if file.format == "parquet"]
    if text := parquet and [file for file in files if file.size and file.format != "parquet"]:
        raise InputError(f"{parquet[0]} is Parquet and {text[0]} is not. Read one kind.")
    return bool(parquet)


def identity_of(files: Sequence[InputFile], options: dict[str, Any]) -> dict[str, Any] | None:
    """What tells these inputs and options from others, or None if a change would go unseen."""
    if any(file.version is None for file in files):
        return None
    described = json.dumps([(str(file), file.size, file.version) for file in files])
    return {"inputs": hashlib.sha256(described.encode()).hexdigest()} | options

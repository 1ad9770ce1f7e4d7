"""Stores: versioned Zarr groups that appear whole or not at all."""

import hashlib
import os
import re
import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from numpy.typing import DTypeLike

from streamsvd.errors import InputError, StoreError
from streamsvd.kernels.spans import Array
from streamsvd.runtime.cluster import require_visible
from streamsvd.runtime.documents import read_json, sealed, write_json
from streamsvd.runtime.location import Location
from streamsvd.runtime.progress import stage
from streamsvd.runtime.scheduler import job, run
from streamsvd.runtime.scratch import Scratch, require_space
from streamsvd.storage.arrays import ChunkedArray, MemoryArray, Panel, total_bytes
from streamsvd.storage.manifest import FORMAT_VERSION, MARKER, MATRIX_KINDS, read_manifest
from streamsvd.storage.outputs import note_input
from streamsvd.storage.placing import staged

#: By kind of store, the estimator whose fit it is.
ESTIMATORS = {
    "clustering": "SpectralClustering",
    "embedding": "SpectralEmbedding",
    "completion": "MatrixCompletion",
    "recommender": "Recommender",
    "pca": "PCA",
    "truncated-svd": "TruncatedSVD",
    "local-pce": "LocalPCE",
    "r-learner": "RLearner",
}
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
        manifest = read_manifest(location)
        self.location, self.keep_alive = location, keep_alive
        self.kind: str = manifest["kind"]
        self.attributes: dict[str, Any] = manifest["attributes"]
        self.version: int = manifest["version"]
        self._arrays: dict[str, dict[str, Any]] = manifest["arrays"]
        self._token = uuid.uuid4().hex
        if kind is not None and kind != self.kind:
            raise InputError(f"{location} holds {_in_words(self.kind)}, not {_in_words(kind)}.")
        if self.kind in MATRIX_KINDS and keep_alive is None:
            note_input(location / MARKER)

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
                _require_json(self.location / group / MARKER, _group({}))
            for name in self:
                array = self[name]
                dimensions = _dimensions(self.kind, name, array) if self.version > 1 else []
                _require_json(array.location / MARKER, array.metadata(dimensions))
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
            write_json(self.location / group / MARKER, _group({}))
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
        write_json(self.location / MARKER, _group({"streamsvd": sealed(manifest)}))


def _in_words(kind: str) -> str:
    if kind in ESTIMATORS:
        return f"a fitted {ESTIMATORS[kind]}"
    return f"a {kind} matrix" if kind in MATRIX_KINDS else repr(kind)


@contextmanager
def write_store(location: Location, kind: str, *, overwrite: bool = False) -> Iterator[StoreWriter]:
    """Build a store beside `location`, and move it there when the block succeeds.

    Whatever was at `location` is untouched until then, and only a store of ours is ever replaced.
    """
    with job("write"), staged(location, kind, overwrite) as staging:
        (staging / "probe").write(b"seen")
        require_visible(staging / "probe", "the folder to write")
        (staging / "probe").remove()
        writer = StoreWriter(staging, kind)
        yield writer
        writer._seal()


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


def _stored_checksums(array: ChunkedArray) -> list[int]:
    files = [array.chunk_file(index) for index in range(array.n_chunks)]
    start = total_bytes(array) // max(array.shape[0], 1) * array.chunk_rows
    if array.location.is_local:
        tails = [file.read(start) for file in files]
    else:
        paths = [file.path for file in files]
        tails = array.location.filesystem.cat_ranges(paths, start, start + 4, on_error="raise")
    return [int.from_bytes(tail, "little") for tail in tails]


def _chunk_ranges(array: ChunkedArray) -> list[range]:
    """About 64 tasks at most, each with enough chunks to be worth scheduling."""
    step = max(array.n_chunks // 64, 8)
    return [range(array.n_chunks)[low : low + step] for low in range(0, array.n_chunks, step)]


def _read_chunks(array: ChunkedArray, chunks: range) -> None:
    for index in chunks:
        array.load_chunk(index)


def _copy_chunks(source: Panel, target: ChunkedArray, chunks: range) -> None:
    for index in chunks:
        start = index * target.chunk_rows
        target.write(start, source.read(start, min(start + target.chunk_rows, target.shape[0])))

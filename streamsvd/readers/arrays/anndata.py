"""Matrices in HDF5 files, and AnnData's layout in those and in Zarr."""

import errno
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvd.checks import float_dtype, require_matrix
from streamsvd.errors import InputError, StoreError
from streamsvd.ingest.entry_blocks import require_lengths, require_pointers, sort_compressed
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Operator
from streamsvd.operators.dense.chunks import ChunkFiles, DecodedChunks, PlainChunks, regular_cuts
from streamsvd.operators.scipy_sparse import fits_in_memory, tiles_of
from streamsvd.operators.stored import SparseMatrix
from streamsvd.runtime.cluster import require_visible
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import job
from streamsvd.storage.arrays import Panel

# The annotations that name the rows and the columns of each kind of matrix.
_AXES = {
    "X": ("obs", "var"),
    "layers": ("obs", "var"),
    "raw": ("obs", "raw/var"),
    "obsm": ("obs", None),
    "obsp": ("obs", "obs"),
    "varm": ("var", None),
    "varp": ("var", "var"),
}


def from_h5py(node: Any) -> Operator:
    """An h5py dataset, group or file."""
    node.file.flush()
    return open_hdf5(Location.of(node.file.filename), node.name.strip("/") or None)


def open_hdf5(location: Location, key: str | None = None) -> Operator:
    if not location.exists():
        raise FileNotFoundError(errno.ENOENT, "No such file", str(location))
    require_visible(location, "the HDF5 file")
    with _hdf5(location) as file:

        def vector(name: str) -> _Dataset:
            return _Dataset(location, name, file[name].shape, file[name].dtype)

        def dense(name: str) -> Operator:
            stored = file[name]
            shape, dtype, offset = stored.shape, stored.dtype, stored.id.get_offset()
            require_matrix(shape, dtype, f"{name} in {location}")
            if stored.chunks is None and offset is not None:
                layout = ChunkFiles(location, "", offset=offset)
                return Operator(PlainChunks(regular_cuts(shape, shape), dtype, layout))
            chunk = stored.chunks or (1, shape[1])
            return Operator(DecodedChunks(shape, chunk, dtype, vector(name).window))

        return from_group(file, key, location, vector, dense)


def from_group(
    group: Any,
    key: str | None,
    what: object,
    vector: Callable[[str], Panel],
    dense: Callable[[str], Operator],
) -> Operator:
    """The matrix `key` of an h5py or Zarr group. The functions open its arrays by name."""
    if key is None:
        names = [] if _sparse_format(group) else list(group)
        key = "" if _sparse_format(group) else names[0] if len(names) == 1 else "X"
    if key and key not in group:
        raise InputError(f"{what} has no {key!r}. Pass key=; it holds: {', '.join(sorted(group))}.")
    node = group[key] if key else group
    A: Operator
    if hasattr(node, "shape"):
        A = dense(key)
    elif kind := _sparse_format(node):
        panels = [vector(f"{key}/{name}".lstrip("/")) for name in ("indptr", "indices", "data")]
        shape = tuple(map(int, node.attrs.get("shape", node.attrs.get("h5sparse_shape", ()))))
        A = _from_compressed(shape, int(kind == "csc"), panels, f"{key} in {what}" if key else what)
    else:
        raise InputError(f"{key!r} in {what} is not a matrix. It holds: {', '.join(sorted(node))}.")
    axes = _AXES.get(key.partition("/")[0], (None, None))
    return A.with_ids(*(_names(group, *pair) for pair in zip(axes, A.shape, strict=True)))


def _sparse_format(node: Any) -> str | None:
    kind = node.attrs.get("encoding-type", node.attrs.get("h5sparse_format", ""))
    kind = (kind.decode() if isinstance(kind, bytes) else kind).removesuffix("_matrix")
    return kind if kind in ("csr", "csc") else None


def _from_compressed(shape: Any, axis: int, panels: list[Panel], what: object) -> Operator:
    import scipy.sparse

    data = panels[2]
    require_matrix(shape, data.dtype, what)
    with job("read"):
        if not fits_in_memory(data.shape[0] + shape[axis], float_dtype(data.dtype), copies=3):
            return SparseMatrix(sort_compressed(shape, axis, *panels, what=what))
        require_lengths(shape[axis], *panels, what=what)
        indptr, indices, values = (panel.read(0, panel.shape[0]) for panel in panels)
        require_pointers(indptr, len(values), what)
        make = scipy.sparse.csc_array if axis else scipy.sparse.csr_array
        values = values.astype(float_dtype(data.dtype), copy=False)
        return Operator(tiles_of(make((values, indices, indptr), shape), what))


def _names(group: Any, axis: str | None, length: int) -> Array | None:
    """The index of the data frame `axis`, if it is there."""
    if axis is None or axis not in group:
        return None
    frame = group[axis]
    if hasattr(frame, "shape"):  # before AnnData 0.7, a frame was one array of records
        index = frame[:][frame.dtype.names[0]] if frame.dtype.names else None
    else:
        index = frame.get(frame.attrs.get("_index", "_index"))
        index = index if index is None or hasattr(index, "shape") else index.get("values")
    if index is None or index.shape != (length,):
        return None
    names = (name.decode() if isinstance(name, bytes) else name for name in index[:].tolist())
    return np.fromiter(names, object, length)


@dataclass(frozen=True)
class _Dataset:
    """A dataset as a panel, which unlike h5py's own can be sent to workers."""

    file: Location
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def read(self, start: int, stop: int) -> Array:
        return self.window(slice(start, stop))

    def window(self, *spans: slice) -> Array:
        with _hdf5(self.file) as file:
            return np.asarray(file[self.name][spans])


@contextmanager
def _hdf5(location: Location) -> Iterator[Any]:
    try:
        import h5py
    except ImportError:
        raise InputError(f"Reading {location} needs h5py: pip install 'streamsvd[h5]'.") from None
    with ExitStack() as stack:
        source = location.path if location.is_local else stack.enter_context(location.open())
        try:
            yield stack.enter_context(h5py.File(source, "r"))
        except OSError as error:
            if error.errno is not None:
                raise
            raise StoreError(f"{location} is damaged, or is not HDF5: {error}") from None

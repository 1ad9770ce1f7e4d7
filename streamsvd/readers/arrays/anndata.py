"""Matrices in HDF5 files, and the layouts of AnnData and 10x in those and in Zarr."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from streamsvd.checks import float_dtype, require_matrix
from streamsvd.errors import InputError, StoreError
from streamsvd.ingest.entry_blocks import require_lengths, require_pointers
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Operator
from streamsvd.operators.compressed import Compressed
from streamsvd.operators.dense.chunks import ChunkFiles, PlainChunks, regular_cuts
from streamsvd.operators.scipy_sparse import fits_in_memory, tiles_of
from streamsvd.operators.stored import SparseMatrix
from streamsvd.readers.arrays import fields, tenx
from streamsvd.readers.text.files import require_file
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
    require_file(location)
    require_visible(location, "the HDF5 file")
    with _hdf5(location) as file:

        def vector(name: str) -> _Dataset:
            _require_sources(file, name, location)
            return _Dataset(location, name, file[name].shape, file[name].dtype)

        def dense(name: str) -> Operator:
            panel, stored, what = vector(name), file[name], f"{name} in {location}"
            shape = fields.matrix_shape(stored.shape, stored.dtype, what)
            offset, packing = stored.id.get_offset(), fields.packing_of(stored.attrs)
            # Behind an external link, the offset is into another file.
            in_place = stored.chunks is None and stored.file == file and not stored.external
            if in_place and offset is not None and not packing:
                layout = ChunkFiles(location, "", offset=offset)
                return Operator(PlainChunks(regular_cuts(shape, shape), stored.dtype, layout))
            return fields.from_windows(stored, stored.chunks, panel.window, packing, what)

        for name in [key] if key else file:
            _require_links(file, name, location)
        return from_group(file, key, location, vector, dense)


def _require_links(file: Any, name: str, location: Location) -> None:
    """Given a stream, HDF5 follows an external link into that same stream."""
    steps = name.strip("/").split("/")
    for path in accumulate(steps, "{}/{}".format):
        target = getattr(file.get(path, getlink=True), "filename", None)
        if target and not (location.is_local and file.get(path) is not None):
            raise InputError(
                f"{path} in {location} is a link to {target}, which cannot be reached from there. "
                "Open that file, or put both in one local folder."
            )


def _require_sources(file: Any, name: str, location: Location) -> None:
    """HDF5 reads a missing source of a virtual dataset as its fill value."""
    _require_links(file, name, location)
    stored = file[name]
    for source in {at.file_name for at in stored.virtual_sources()} if stored.is_virtual else ():
        beside = os.path.join(os.path.dirname(stored.file.filename), source)
        if source != "." and not (location.is_local and any(map(os.path.exists, (beside, source)))):
            raise InputError(
                f"{name} in {location} takes its values from {source}, which cannot be reached "
                "from there. Put both in one local folder."
            )


def from_group(
    group: Any,
    key: str | None,
    what: object,
    vector: Callable[[str], Panel],
    dense: Callable[[str], Operator],
) -> Operator:
    """The matrix `key` of an h5py or Zarr group. The functions open its arrays by name."""
    if "matrix" in group and tenx.is_10x_group(group["matrix"]) and key not in set(group):
        return _from_10x(group, "matrix", key, what, vector)
    if key is None:
        names = [] if _sparse_format(group) else list(group)
        key = "" if _sparse_format(group) else names[0] if len(names) == 1 else "X"
    if key and key not in group:
        raise InputError(
            f"{what} has no {key!r}. Pass key= for one; it holds: {', '.join(sorted(group))}."
        )
    node = group[key] if key else group
    if tenx.is_10x_group(node):
        return _from_10x(group, key, "matrix", what, vector)
    if "pandas_type" in node.attrs:
        raise InputError(f"{key!r} in {what} is a frame. In Python, pandas.read_hdf reads it.")
    A: Operator
    if hasattr(node, "shape"):
        A = dense(key)
    elif kind := _sparse_format(node):
        panels = [vector(f"{key}/{name}".lstrip("/")) for name in ("indptr", "indices", "data")]
        shape = tuple(map(int, node.attrs.get("shape", node.attrs.get("h5sparse_shape", ()))))
        A = _from_compressed(shape, int(kind == "csc"), panels, f"{key} in {what}" if key else what)
    else:
        inside = ", ".join(f"{key}/{name}" for name in sorted(node))
        raise InputError(
            f"{key!r} in {what} is not a matrix. Pass key= for one; it holds: {inside}."
        )
    axes = _AXES.get(key.partition("/")[0], (None, None))
    return A.with_ids(*(_names(group, *pair) for pair in zip(axes, A.shape, strict=True)))


def _from_10x(
    group: Any, name: str, kind: str | None, what: object, vector: Callable[[str], Panel]
) -> Operator:
    """Genes x cells by columns is cells x genes by rows. Before version 3, all were genes."""
    node = group[name]
    panels = [vector(f"{name}/{part}") for part in ("indptr", "indices", "data")]
    A = _from_compressed(tuple(node["shape"][:].tolist())[::-1], 0, panels, what)
    genes = node["genes"] if "genes" in node else node["features/id"]
    A = A.with_ids(_text(node["barcodes"]), _text(genes))
    if "genes" in node:
        return A
    return tenx.of_one_type(A, _text(node["features/feature_type"]), kind, what)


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
            arrays = Compressed(shape, axis, panels[0], panels[1], data, what)
            tiled = arrays.cut_into_tiles()
            return Operator(tiled) if tiled else SparseMatrix(arrays.sorted())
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
    return None if index is None or index.shape != (length,) else _text(index)


def _text(index: Any) -> Array:
    names = (name.decode() if isinstance(name, bytes) else name for name in index[:].tolist())
    return np.fromiter(names, object, index.shape[0])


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

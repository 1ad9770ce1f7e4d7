"""Matrices in NumPy's arrays and files, and dense ones in our own stores."""

import mmap
import os
import zipfile
from typing import Any

import numpy as np

from streamsvd.checks import float_dtype, require_matrix
from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Operator
from streamsvd.operators.dense.cells import cells_in_memory
from streamsvd.operators.dense.chunks import ChunkFiles, DecodedChunks, PlainChunks, regular_cuts
from streamsvd.operators.source import Source, Transposed
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import current_plan
from streamsvd.storage.group import Store
from streamsvd.storage.ids import read_ids


def from_array(x: Any) -> Operator:
    try:
        array = np.asarray(x)
        if array.dtype == object and not any(isinstance(item, str) for item in array.flat):
            array = array.astype(np.float64)
    except (ValueError, TypeError) as error:
        raise InputError(f"This is not a matrix of numbers: {error}") from None
    require_matrix(array.shape, array.dtype, "The array")
    if np.ma.is_masked(x):
        array = x.astype(float_dtype(array.dtype), copy=False).filled(np.nan)
    return Operator(_mapped_cells(array) or cells_in_memory(array))


def open_npy(location: Location) -> Operator:
    with location.open() as file:
        try:
            old = np.lib.format.read_magic(file) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            )
            shape, fortran, dtype = read(file)
        except ValueError as error:
            raise InputError(f"{location} is not a .npy file: {error}.") from None
        offset = file.tell()
    require_matrix(shape, dtype, location)
    if (size := location.size()) < (needed := offset + shape[0] * shape[1] * dtype.itemsize):
        raise InputError(f"{location} is cut short: it has {size:,} bytes of {needed:,}.")
    layout = ChunkFiles(location, "", "CF"[fortran], offset)
    return Operator(PlainChunks(regular_cuts(shape, shape), dtype, layout))


def load_npz(location: Location) -> Any:
    import scipy.sparse

    with location.open() as file:
        try:
            size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            current_plan().require_locally(size, f"Loading {location}")
            file.seek(0)
            return scipy.sparse.load_npz(file)
        except (ValueError, KeyError, zipfile.BadZipFile):
            raise InputError(
                f"{location} is not a sound file from scipy.sparse.save_npz."
            ) from None


def _mapped_cells(array: Array) -> Source | None:
    """A memmap's cells, read from its file, because mapped pages would count as resident."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)) or root.mode == "c":
        return None
    lines = array if array.strides[1] == array.itemsize else array.T
    width, rest = divmod(lines.strides[0], array.itemsize)
    if lines.strides[1] != array.itemsize or rest or width < lines.shape[1]:
        return None
    if root.filename is None or not os.path.isfile(root.filename):
        return None
    file = Location.of(os.path.realpath(root.filename))
    offset = root.offset + array.ctypes.data - root.ctypes.data
    # The name may belong to another file by now.
    for row in {0, len(lines) // 2, len(lines) - 1}:
        sample, start = lines[row, :1024].tobytes(), offset + row * lines.strides[0]
        if file.read(start, start + len(sample)) != sample:
            return None
    layout = ChunkFiles(file, "", offset=offset, padded=(len(lines), width))
    cells = PlainChunks(regular_cuts(lines.shape, lines.shape), array.dtype, layout)
    return cells if lines is array else Transposed(cells, flips=False)


def from_dense_store(store: Store) -> Operator:
    values = store["values"]

    def read(rows: slice, columns: slice) -> Array:
        return values.read(rows.start, rows.stop)[:, columns]

    cells = DecodedChunks(values.shape, (values.chunk_rows, values.shape[1]), values.dtype, read)
    rows = read_ids(store, "row_ids", values.shape[0])
    return Operator(cells, rows, read_ids(store, "col_ids", values.shape[1]))

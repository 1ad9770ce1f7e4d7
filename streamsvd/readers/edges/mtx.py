"""Reading Matrix Market files."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from streamsvd.errors import InputError
from streamsvd.ingest.parts import Lookup, ParsedPart, read_entries, read_weights
from streamsvd.ingest.pipeline import (
    Prepared,
    Recipe,
    StorePath,
    checked_dtype,
    ingest,
    require_supported,
)
from streamsvd.ingest.sorting import Block, Merging, RepeatedEntry
from streamsvd.ingest.stages import Stages
from streamsvd.kernels.spans import Array
from streamsvd.operators.stored import SparseMatrix
from streamsvd.readers.edges.records import RecordLayout, parse_text
from streamsvd.readers.text.files import InputFile, find_files, identity_of
from streamsvd.readers.text.lines import estimate_lines, head_lines, line_error
from streamsvd.runtime.cluster import require_visible
from streamsvd.runtime.location import Location

_BANNER = re.compile(
    r"%%?matrixmarket\s+matrix\s+(?:(coordinate)\s+(pattern)|(coordinate|array)\s+"
    r"(real|double|integer|unsigned-integer|complex))\s+"
    r"(general|symmetric|skew-symmetric|hermitian)"
)


def read_mtx(
    path: Any,
    *,
    store: StorePath = None,
    overwrite: bool = False,
    dtype: DTypeLike | None = None,
    storage_options: dict[str, Any] | None = None,
) -> SparseMatrix:
    """Read a Matrix Market file as a sparse matrix, within the memory limit.

    The file may be in coordinate or array form; real, integer or pattern; general, symmetric or
    skew-symmetric; and compressed. Repeated entries add, and zeros stay stored.

    Parameters
    ----------
    path
        A path or an fsspec URL.
    store, overwrite, storage_options
        As for `read_edgelist`.
    dtype : {"float32", "float64"}, optional
        By default, float32 for a pattern and otherwise float64.
    """
    file, *others = find_files(path, storage_options)
    if others:
        raise InputError(f"A Matrix Market matrix is one file, not {1 + len(others)}, from {file}.")
    name = None if dtype is None else checked_dtype(dtype).name
    identity = identity_of([file], {"format": "Matrix Market", "dtype": name})
    destination = store, overwrite, storage_options
    try:
        built = ingest(partial(mtx_recipe, file, name), identity, *destination)
    except RepeatedEntry:  # a pattern needs values after all, which is rare
        identity = identity and identity | {"repeats": "sum"}
        built = ingest(partial(mtx_recipe, file, name, repeats=True), identity, *destination)
    return SparseMatrix(built)


@dataclass(frozen=True)
class _Header:
    layout: RecordLayout
    shape: tuple[int, int]
    declared: int
    symmetry: str


def _read_header(file: InputFile) -> _Header:
    lines = (line for line in head_lines(file) if line.text.strip())
    first = next(lines, None)
    if first is None:
        raise InputError(f"{file} is empty.")
    banner = _BANNER.fullmatch(first.text.strip().lower())
    if banner is None:
        problem = "Expected a line such as '%%MatrixMarket matrix coordinate real general'."
        raise line_error(file, first.number, first.text, problem)
    form, kind, symmetry = filter(None, banner.groups())
    if kind == "complex":
        raise line_error(file, first.number, first.text, "Complex matrices are not supported.")

    line = next((line for line in lines if not line.text.lstrip().startswith("%")), None)
    if line is None:
        raise InputError(f"{file} ends before the line that gives its size.")
    sizes, expected = line.text.split(), ["rows", "columns", "entries"][: 2 + (form != "array")]
    if len(sizes) != len(expected) or not all(re.fullmatch("[0-9]{1,19}", size) for size in sizes):
        problem = f"Expected the numbers of {', '.join(expected[:-1])} and {expected[-1]}."
        raise line_error(file, line.number, line.text, problem)
    shape = int(sizes[0]), int(sizes[1])
    require_supported(max(shape))
    if not all(shape) or (symmetry != "general" and shape[0] != shape[1]):
        problem = f"A {symmetry} matrix must be square." if all(shape) else "The matrix is empty."
        raise line_error(file, line.number, line.text, problem)

    if form == "coordinate":
        declared = int(sizes[2])
    elif symmetry == "general":
        declared = math.prod(shape)
    else:
        declared = math.comb(shape[0] + (symmetry != "skew-symmetric"), 2)
    ids = (0, 1) if form == "coordinate" else ()
    weight = None if kind == "pattern" else len(ids)
    width = len(ids) + (weight is not None)
    layout = RecordLayout(file, line.stop, line.number, width, ids, weight, shape=shape)
    return _Header(layout, shape, declared, symmetry)


def mtx_recipe(file: InputFile, dtype: DTypeLike | None, repeats: bool = False) -> Recipe:
    """How to read a Matrix Market file. A pattern stores no values, unless it has `repeats`."""
    require_visible(file.location, "the input")
    header = _read_header(file)
    has_values, skew = header.layout.weight_column is not None, header.symmetry == "skew-symmetric"
    weighted, symmetric = (
        has_values or skew or repeats,
        header.symmetry in ("symmetric", "hermitian"),
    )
    merging = Merging(weighted, "sum" if weighted else "error", symmetric)
    stored = checked_dtype(dtype or (np.float64 if has_values else np.float32))
    # A count that the file is too small for should be reported as wrong, not as too large.
    records = min(header.declared, estimate_lines(file, 2 * header.layout.width))
    prepare = partial(_prepare, header)
    return Recipe(prepare, merging, stored, int(records * (1 + skew)), shape=header.shape)


def _prepare(header: _Header, stages: Stages) -> Prepared:
    parsed = stages.run("parse", partial(parse_text, [header.layout]))
    parts, file = [ParsedPart(*part) for part in parsed["parts"]], header.layout.file
    sizes = [part.size for part in parts]
    if sum(sizes) != header.declared:
        cause = "It may be truncated." if sum(sizes) < header.declared else "Correct the count."
        raise InputError(
            f"{file}, line {header.layout.lines_before} declares {header.declared:,} entries, but "
            f"{sum(sizes):,} follow. {cause}"
        )
    loaders = [
        partial(_load, header, stages.folder / "parse", part, start)
        for part, start in zip(parts, accumulate(sizes, initial=0), strict=False)
    ]
    copies = 1 + (header.symmetry == "skew-symmetric")
    report: dict[str, Any] = {"input": str(file), "structure": header.symmetry}
    report |= {"lines": parsed["counts"]["lines"], "records": header.declared}
    return Prepared(header.shape, loaders, [copies * size for size in sizes], report)


def _load(header: _Header, folder: Location, part: ParsedPart, start: int) -> Iterator[Block]:
    blocks: Any
    if header.layout.id_columns:
        weights = None if header.layout.weight_column is None else folder
        blocks = read_entries(Lookup(folder), Lookup(folder), weights, part)
    else:
        blocks = [(*_array_positions(header, start, part.size), read_weights(folder, part))]
    for row, column, values in blocks:
        yield row, column, values
        if header.symmetry == "skew-symmetric":
            off = row != column
            yield column[off], row[off], -(np.ones(len(row)) if values is None else values)[off]


def _array_positions(header: _Header, start: int, count: int) -> tuple[Array, Array]:
    """Values are listed by columns: whole ones, or from the diagonal or just below it."""
    (n_rows, n_columns), places = header.shape, np.arange(start, start + count)
    if header.symmetry == "general":
        return places % n_rows, places // n_rows
    ends = np.cumsum(n_rows - np.arange(n_columns) - (header.symmetry == "skew-symmetric"))
    columns = ends.searchsorted(places, "right")
    return n_rows - (ends[columns] - places), columns

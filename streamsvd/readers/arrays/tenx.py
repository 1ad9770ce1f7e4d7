"""The counts that 10x Genomics' Cell Ranger writes, as cells x genes."""

import re
from collections import Counter
from typing import Any

import numpy as np

from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Operator
from streamsvd.readers.edges.mtx import read_mtx
from streamsvd.readers.text.files import find_files
from streamsvd.readers.text.lines import head_lines
from streamsvd.runtime.location import Location

_EVERY_TYPE = "matrix"


def is_10x_group(node: Any) -> bool:
    names = "barcodes", "data", "indices", "indptr", "shape"
    return not hasattr(node, "shape") and all(name in node for name in names)


def tenx_files(folder: Location) -> list[list[Location]]:
    """The matrix, barcodes and features of each sample. Archives give each sample a prefix."""
    if not folder.is_folder():
        return []
    names = {re.sub(r"\.gz$", "", name): name for name in folder.names()}
    prefixes = [name.removesuffix("matrix.mtx") for name in names if name.endswith("matrix.mtx")]
    parts = "matrix.mtx", "barcodes.tsv", "features.tsv", "genes.tsv"
    samples = [[names[at + part] for part in parts if at + part in names] for at in prefixes]
    return [[folder / name for name in sample[:3]] for sample in samples]


def open_10x_folder(folder: Location, key: str | None = None) -> Operator:
    """`key` is the prefix of a sample, a type of feature, or ``"prefix/type"``."""
    samples = {
        files[0].name.rpartition("/")[2].partition("matrix.mtx")[0].rstrip("_.-"): files
        for files in tenx_files(folder)
    }
    sample, _, kind = (key or "").partition("/")
    if len(samples) == 1 and not (sample and sample in samples):
        sample, kind = next(iter(samples)), key or ""
    if sample not in samples:
        raise InputError(
            f"{folder} holds several samples. Pass one, as in key={next(iter(samples))!r}: "
            f"{', '.join(samples)}."
        )
    matrix, *lists = samples[sample]
    if len(lists) < 2:
        raise InputError(
            f"{folder} needs barcodes.tsv and features.tsv (or genes.tsv) beside its matrix. "
            f"Without ids, open {matrix}, which has a row for each gene."
        )
    cells, genes = (
        [line.text.split("\t") for line in head_lines(find_files(file)[0]) if line.text]
        for file in lists
    )
    A = read_mtx(matrix).T
    if A.shape != (len(cells), len(genes)):
        raise InputError(
            f"{matrix} has {A.shape[1]:,} rows and {A.shape[0]:,} columns, but the files beside "
            f"it list {len(genes):,} features and {len(cells):,} barcodes."
        )
    A = A.with_ids(*(np.array([row[0] for row in rows], object) for rows in (cells, genes)))
    # In a list of peaks, the third field is a position.
    typed = all(len(row) > 2 and not row[2].isdecimal() for row in genes)
    types = np.array([row[2] if typed else "Gene Expression" for row in genes], object)
    return of_one_type(A, types, kind or None, folder, f"{sample}/" if len(samples) > 1 else "")


def of_one_type(
    A: Operator, types: Array, key: str | None, what: object, prefix: str = ""
) -> Operator:
    """Antibodies, guides and peaks are counted on other scales than genes, so the user chooses."""
    counts = Counter(types)
    if key == _EVERY_TYPE or (len(counts) == 1 and key in (None, *counts)):
        return A
    if key in counts:
        return A.select(columns=types == key)
    choices = ", ".join(f"key={prefix + kind!r} for {count:,}" for kind, count in counts.items())
    problem = "holds several types of feature" if key is None else f"has no {key!r}"
    raise InputError(f"{what} {problem}. Pass {choices}, or key={prefix + _EVERY_TYPE!r} for all.")

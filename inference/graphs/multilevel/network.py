"""A graph as bands of whole rows, in memory or in scratch: the form in which nodes are moved."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TypeVar

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, MemoryArray, Operator, Panel, Walk

from ..graph import Graph
from . import loops
from .loops import Rows

Result = TypeVar("Result")

#: What the calling process holds for each node while nodes move.
BYTES_A_NODE = 20
_MOST_ROWS = 1 << 16
_BYTES_AN_ENTRY = 32


@dataclass(frozen=True)
class Band:
    """Rows from `first`. One int32 panel holds their indptr, indices and float32 weights."""

    first: int
    n_rows: int
    n_entries: int
    packed: Panel

    def read(self) -> Rows:
        return _unpack(self, self.packed.read(0, self.packed.shape[0]))


@dataclass(frozen=True)
class Network:
    """A weighted graph, whose weights are in multiples of `unit`, and add up to `total`.

    Its contractions leave `reserved` bytes of memory free, for the nodes of the finest level.
    """

    bands: list[Band]
    total: float
    unit: float = 1.0
    reserved: int = 0

    @property
    def n_nodes(self) -> int:
        return self.bands[-1].first + self.bands[-1].n_rows

    @property
    def n_entries(self) -> int:
        return sum(band.n_entries for band in self.bands)

    def map(self, name: str, function: Callable[[Rows], Result]) -> list[Result]:
        """`function` of each band, on the threads of this process."""
        return engine.run(name, lambda band: function(band.read()), self.bands, local=True)

    def volumes(self, labels: Array | None = None, size: int | None = None) -> Array:
        """The weight in the rows of each of `size` labels; by default, in each row."""
        volumes = engine.pool.empty((size or self.n_nodes,), np.float64)
        volumes[:], labels = 0, singletons(self.n_nodes) if labels is None else labels
        for band in self.bands:
            loops.add_volumes(band.read(), labels, volumes)
        return volumes

    def diagonal(self) -> Array:
        diagonal = np.zeros(self.n_nodes)
        self.map("loops", lambda rows: loops.add_loops(rows, diagonal))
        return diagonal

    def entries(self) -> Iterator[tuple[Array, Array, Array]]:
        """Each band's rows, columns and weights."""
        for band in self.bands:
            first, indptr, indices, weights = band.read()
            rows = np.repeat(np.arange(band.n_rows, dtype=np.int32) + first, np.diff(indptr))
            yield rows, indices, weights if len(weights) else np.ones(len(rows), np.float32)


def filled_labels(n_nodes: int, label: int) -> Array:
    labels = engine.pool.empty((n_nodes,), np.int32)
    labels[:] = label
    return labels


def singletons(n_nodes: int) -> Array:
    """Labels that put each node in a community of its own."""
    labels = engine.pool.empty((n_nodes,), np.int32)
    for start in range(0, n_nodes, _MOST_ROWS):
        labels[start : start + _MOST_ROWS] = np.arange(start, min(start + _MOST_ROWS, n_nodes))
    return labels


@engine.stage("Listing each node's neighbours")
def read_network(graph: Graph, directed: bool = False, sample: bool = False) -> Network:
    """Copy the edges, in both directions unless `directed`. One pass for each direction.

    With `sample`, only some leading rows are read, as one band.
    """
    A, weights = graph.A, graph.weights
    both = graph.kind != "undirected" and not directed
    # Each part of the nodes has the operators that hold its rows, and where their columns start.
    parts = [[(A, 0), (A.T, 0)] if both else [(A, 0)]]
    if graph.bipartite:
        parts = [[(A, A.shape[0])], [(A.T, 0)] if both else []]
    # A power of two changes no digit, and brings any weights within the range of float32.
    unit = 2.0 ** round(math.log2(weights.squares / weights.total))
    n_entries, width = A.nnz * (1 + both), 1 + A.weighted
    with engine.job("rows") as running:
        running.plan.require_locally(BYTES_A_NODE * graph.n_nodes, "Moving the nodes")
        size = 4 * width * n_entries + BYTES_A_NODE * graph.n_nodes
        spills, first = not running.plan.holds_panel(size), 0
        bands: list[Band] = []
        for terms, n_rows in zip(parts, A.shape, strict=False):
            counts = _counts([term for term, _ in terms], n_rows)
            new = []
            for start, stop, count in cut_bands(counts, n_entries, sample):
                packed = _allocate(stop - start + 1 + width * count, spills)
                new.append(Band(first + start, stop - start, count, packed))
                if sample:
                    break
            readers = [(_reader(term), term.shape[1], shift) for term, shift in terms]
            fill = partial(_fill, readers, counts, first, 1 / unit)
            engine.run("rows", fill, new)
            bands, first = bands + new, first + n_rows
            if sample:
                break
        running.passes += 0 if sample else 1 + both
    return Network(bands, weights.total * (1 + both) / unit, unit, BYTES_A_NODE * graph.n_nodes)


def network_of(rows: Array, columns: Array, weights: Array, n_nodes: int) -> Network:
    """A small graph from its entries."""
    order = np.argsort(rows, kind="stable")
    indptr = np.searchsorted(rows[order], np.arange(n_nodes + 1))
    band = pack(Rows(0, indptr, columns[order], weights[order].astype(np.float32)), False)
    return Network([band], float(weights.sum(dtype=float)))


def cut_bands(counts: Panel, n_entries: int, tall: bool = False) -> Iterator[tuple[int, int, int]]:
    """The start, stop and entries of bands that fit a task and, unless `tall`, share work well."""
    plan = engine.current_plan()
    most = min(plan.items_a_task(_BYTES_AN_ENTRY, least=1 << 11), 1 << 22)
    if not tall:
        most = min(most, max(n_entries // (10 * plan.threads), 1 << 18))
    for top in range(0, counts.shape[0], _MOST_ROWS):
        block = counts.read(top, min(top + _MOST_ROWS, counts.shape[0]))
        ends = np.append(0, np.cumsum(block, dtype=np.int64))
        marks = np.linspace(0, ends[-1], math.ceil(ends[-1] / most) + 1)[1:-1]
        for start, stop in pairwise(
            sorted({0, *np.searchsorted(ends, marks).tolist(), len(block)})
        ):
            yield top + start, top + stop, int(ends[stop] - ends[start])


def pack(rows: Rows, spills: bool) -> Band:
    parts = rows.indptr, rows.indices, rows.weights.view(np.int32)
    packed = _allocate(sum(map(len, parts)), spills)
    with packed.writing(0, packed.shape[0]) as target:
        np.concatenate(parts, out=target)
    return Band(rows.first, len(rows.indptr) - 1, len(rows.indices), packed)


def _allocate(size: int, spills: bool) -> engine.WritableArray:
    if spills:
        return engine.in_scratch((size,), np.int32)
    return MemoryArray(engine.pool.empty((size,), np.int32))


def _unpack(band: Band, packed: Array) -> Rows:
    start, stop = band.n_rows + 1, band.n_rows + 1 + band.n_entries
    return Rows(band.first, packed[:start], packed[start:stop], packed[stop:].view(np.float32))


def _counts(terms: Sequence[Operator], n_rows: int) -> Panel:
    counts = [term.row_sums(0) for term in terms]
    return engine.lazy(lambda rows, *each: sum(each, 0 * rows), engine.Positions(n_rows), *counts)


def _reader(A: Operator) -> engine.EntryReader:
    return engine.as_entries(A.source).entries(Walk(0, 8, 0.5))


def _fill(
    readers: Sequence[tuple[engine.EntryReader, int, int]],
    counts: Panel,
    first: int,
    scale: float,
    band: Band,
) -> None:
    span = slice(band.first - first, band.first - first + band.n_rows)
    assert isinstance(band.packed, engine.WritableArray)
    with band.packed.writing(0, band.packed.shape[0]) as packed:
        _, indptr, indices, weights = _unpack(band, packed)
        indptr[0], indptr[1:] = 0, np.cumsum(counts.read(span.start, span.stop))
        free = indptr.copy()
        for reader, n_columns, shift in readers:
            for piece in reader.read(span, slice(0, n_columns), {}):
                loops.place_entries(*piece, shift, scale, free, indices, weights)

"""The clusters of an earlier fit: reading them, matching them by id, and keeping their numbers."""

import os
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, InputError, Location, Panel, RecordFormat

from ..graph import Graph
from .kmeans import Partition
from .results import Communities, Level
from .saving import FORMAT, tables_of
from .tables import ClusterTables

Labelled = dict[str, Panel]

# Pairs of an old and a new cluster that are kept for each cluster. Only a start that says nothing
# about the graph has more.
_PAIRS_A_CLUSTER, _LEAST_PAIRS = 16, 1 << 16


class EarlierClusters(NamedTuple):
    """A `partition` of today's nodes, with -1 for new ones. Its cluster i had ``numbers[i]``.

    `used` has the numbers of all earlier clusters, even those whose nodes have gone.
    """

    partition: Partition
    numbers: Array
    used: Array

    @classmethod
    def of(cls, sides: list[Labelled], graph: Graph) -> "EarlierClusters":
        """From the tables of `read_start`."""
        ids = [graph.A.row_labels, graph.A.col_labels][: 1 + graph.bipartite]
        if len(sides) > len(ids):
            raise InputError("start is the fit of a bipartite graph, and this is not one.")
        most = graph.n_nodes + sum(table["cluster"].shape[0] for table in sides)
        used = np.flatnonzero(_sizes(engine.stack(*(table["cluster"] for table in sides)), most))
        matched = [_matched(table, today) for table, today in zip(sides, ids, strict=False)]
        matched += [engine.lazy(_unknown, engine.Positions(n.shape[0])) for n in ids[len(sides) :]]
        labels = engine.materialise("start", engine.stack(*matched))
        sizes = _sizes(labels, most)
        if not len(numbers := np.flatnonzero(sizes)):
            raise InputError("start has no labelled id in common with the graph.")
        ranks = np.append(np.cumsum(sizes > 0) - 1, -1).astype(np.int32)
        return cls(Partition(Level(labels, ranks).labels, sizes[numbers]), numbers, used)

    def load(self) -> Array:
        return engine.load(self.partition.labels)

    def numbers_for(self, found: Communities, reuse: bool) -> Array:
        """Each cluster takes the number of the earlier one with which it shares most nodes.

        The others take the lowest numbers that are free: with `reuse`, even if they have just
        become so.
        """
        numbers, taken = np.full(len(found.sizes), -1, np.int32), np.zeros(len(self.numbers), bool)
        for old, new in zip(*self._pairs(found), strict=True):
            if not taken[old] and numbers[new] < 0:
                numbers[new], taken[old] = self.numbers[old], True
        busy, lacking = self.numbers[taken] if reuse else self.used, numbers < 0
        free = np.setdiff1d(np.arange(len(busy) + len(numbers)), busy)
        numbers[lacking] = free[: lacking.sum()]
        return numbers

    def _pairs(self, found: Communities) -> tuple[Array, Array]:
        """Earlier and present clusters that share nodes, from those that share most."""
        k, n_nodes = len(found.sizes), found.labels.shape[0]
        most = max(_PAIRS_A_CLUSTER * (k + len(self.numbers)), _LEAST_PAIRS)
        pairs: Array = np.empty(0, np.int64)
        counts: Array = np.empty(0)
        for start in range(0, n_nodes, step := engine.block_height(128)):
            rows = start, min(start + step, n_nodes)
            old, new = self.partition.labels.read(*rows), found.labels.read(*rows)
            keys = (old.astype(np.int64) * k + new)[(old >= 0) & (new >= 0)]
            keys, more = np.unique(keys, return_counts=True)
            pairs, places = np.unique(np.append(pairs, keys), return_inverse=True)
            counts = np.bincount(places, np.append(counts, more))
            order = np.argsort(-counts, kind="stable")[:most]
            pairs, counts = pairs[order], counts[order]
        return pairs // k, pairs % k


def read_start(start: Any) -> list[Labelled]:
    """The ``cluster`` of each row, and perhaps of each column, with its ``id`` if that is known."""
    if isinstance(start, str | os.PathLike):
        if not engine.is_store(place := Location.of(start)):
            return [_read_table(start)]
        if (kind := engine.Store(place).kind) == "columns":
            table = dict(RecordFormat(kind).read(place).panels)
            engine.require_columns(["id", "cluster"], list(table))
            return [table]
        start = tables_of(FORMAT.read(place))
    if isinstance(start, ClusterTables):
        return [start.nodes(side) for side in (0, -1)[: len(start.ids)]]
    if hasattr(start, "columns"):
        return [_read_table(start)]
    if hasattr(start, "to_frame") and hasattr(start, "index"):  # a pandas Series, by its index
        return [_read_table(start.rename_axis("id").rename("cluster").reset_index())]
    labels = engine.as_panel(start)
    if len(labels.shape) != 1 or labels.dtype.kind not in "iu":
        raise InputError(
            "start must be a fitted SpectralClustering, the path of a saved one, a table with "
            "the columns id and cluster, or an array with a whole number for each node."
        )
    return [{"cluster": labels}]


def _read_table(source: Any) -> Labelled:
    """As edges from ids to clusters, so that ids are read as those of a graph are."""
    columns: dict[str, Any] = {"source": "id", "target": "cluster", "weight": None}
    text: dict[str, Any] = {"header": True, "comments": None, "skip_footer": 0, "mixed_ids": True}
    try:
        links = engine.read_edgelist(source, bipartite=True, dtype="float64", **columns, **text)
    except InputError as error:
        problem = "start could not be read as a table with the columns id and cluster."
        raise InputError(f"{problem} {error}") from None
    if links.col_labels.dtype.kind != "i":
        raise InputError("The clusters in start must be whole numbers.")
    if links.nnz > links.shape[0]:
        raise InputError("An id has more than one cluster in start.")
    numbers = engine.lazy(lambda block: block[:, None].astype(float), links.col_labels)
    labels = engine.lazy(lambda block: block[:, 0].astype(np.int64), links.apply(numbers))
    ids = links.row_labels
    is_text = isinstance(source, str | os.PathLike) and ".parquet" not in str(source).lower()
    return {"id": engine.unescaped(ids) if is_text else ids, "cluster": labels}


def _matched(table: Labelled, ids: Panel) -> Panel:
    labels = table["cluster"]
    if "id" not in table and labels.shape != ids.shape:
        raise InputError(
            f"start has {labels.shape[0]:,} labels for {ids.shape[0]:,} nodes. An array is matched "
            "by position; give the earlier fit, or its table, to match nodes by id."
        )
    # A new id gets 0, and so -1.
    raised = engine.map_rows("start", lambda block: block.astype(np.int32) + 1, labels)
    found = engine.match_rows(raised, table["id"], ids) if "id" in table else raised
    return engine.lazy(partial(np.add, np.int32(-1)), found)


def _unknown(rows: Array) -> Array:
    return np.full(len(rows), -1, np.int32)


def _sizes(labels: Panel, most: int) -> Array:
    sizes = np.zeros(0, np.int64)
    for start in range(0, labels.shape[0], step := engine.block_height(32)):
        block = labels.read(start, min(start + step, labels.shape[0]))
        if block.min() < -1 or block.max() > most:
            raise InputError(f"The clusters in start must be numbered from 0 to {most:,}, or -1.")
        more = np.bincount(block[block >= 0].astype(np.int64), minlength=len(sizes))
        sizes = more + np.pad(sizes, (0, len(more) - len(sizes)))
    return sizes

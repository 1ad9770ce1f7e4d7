"""A partition as a degree-corrected block model: its summaries, and its refinement."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Block, Entries, Fold, Output, Panel

from ..graph import Graph
from ..multilevel.planted import label_cost
from .cluster_graph import ClusterGraph
from .kmeans import Partition

# Each round keeps this much of the old memberships, or neighbours would swap labels for ever.
_DAMPING = 0.3
_SETTLED_SHARE = 1e-3
# One rate is given up if it moves this many times the nodes that separate rates do.
_UPHEAVAL = 4


def block_matrix(graph: Graph, partition: Partition) -> Array:
    """The weight from each cluster to each, with unlabelled nodes as one more. One pass."""
    size = len(partition.sizes) + 1

    def visit(entries: Entries, block: Block) -> Array:
        totals = np.zeros((size, size))
        _add_blocks(*entries, block.row_data["label"], block.column_data["label"], totals)
        return totals

    rows, columns = graph.sides(partition.labels)
    fold = Fold("blocks", visit, rows={"label": rows}, columns={"label": columns})
    return np.asarray(graph.A.fold(fold).total)


def modularity(blocks: Array) -> float:
    """From `block_matrix`."""
    return ClusterGraph.from_blocks(blocks).modularity


def modularity_of(graph: Graph, partition: Partition) -> float:
    """One pass."""
    return modularity(block_matrix(graph, partition))


def n_edges(graph: Graph) -> float:
    """How many edges of weight 1 would carry as much evidence as the graph's do."""
    return graph.weights.total * _overall_worth(graph) / (1 + (graph.kind == "undirected"))


def evidence(graph: Graph, blocks: Array, sizes: Array) -> float:
    """The nats that a `block_matrix` saves in describing the edges, less those spent on labels."""

    def entropy(shares: Array) -> float:
        return -float(shares[shares > 0] @ np.log(shares[shares > 0]))

    shares = (blocks + blocks.T) / (2 * blocks.sum())
    information = 2 * entropy(shares.sum(axis=1)) - entropy(shares)
    return n_edges(graph) * information - label_cost(np.append(sizes, graph.n_nodes - sizes.sum()))


def log_likelihood(graph: Graph, partition: Partition) -> float:
    """Of the edges and the labels together, up to a constant. One pass."""
    return evidence(graph, block_matrix(graph, partition), partition.sizes)


class _Round(NamedTuple):
    partition: Partition
    members: Panel
    confidence: Panel
    moved: int
    reached: int


def refine(
    graph: Graph, partition: Partition, max_rounds: int, keep_all: bool = True
) -> tuple[Partition, Panel | None, int]:
    """Variational EM: each node takes the memberships that best explain its neighbours'.

    A round is one product. Unlabelled nodes join once a neighbour has, and with `keep_all` no
    cluster is left empty. Returns the new partition, each node's probability of its own cluster
    given its neighbours', and the number of rounds.

    All pairs of clusters share one rate of linking: with rates of their own, clusters drift from
    communities to roles, such as the hubs of several communities. They do get their own if one
    rate contradicts the starting partition.
    """
    if not max_rounds:
        return partition, None, 0
    k, dtype = len(partition.sizes), graph.A.dtype
    width = engine.vector_width(k, dtype)
    # Against the graph's heavy edges, a node with only light ones would seem to have no evidence.
    cells = max(graph.A.shape) * (1 + graph.directed)
    worth = engine.lazy(partial(_edge_worth, cells), graph.degrees, graph.square_degrees)
    members = engine.lazy(
        partial(_one_hot, width, dtype), partition.labels, out=Output(width, dtype)
    )
    for rounds in range(1, max_rounds + 1):
        counts = graph.neighbour_sums(members)
        blocks = engine.cross([members], counts)[:k, :k] * _overall_worth(graph) + 0.5
        step = partial(_step, counts, members, partition, worth, keep_all)
        if rounds == 1:
            pooled = _pooling_is_sound(blocks)
        found = step(_log_rates(blocks, pooled))
        if rounds == 1 and pooled and found.moved - found.reached > _UPHEAVAL:
            rival = step(_log_rates(blocks, False))
            if found.moved - found.reached > _UPHEAVAL * (rival.moved - rival.reached + 1):
                pooled, found = False, rival
            del rival
        partition, members = found.partition, found.members
        del counts, step
        if found.moved <= _SETTLED_SHARE * graph.n_nodes and not found.reached:
            break
    return partition, found.confidence, rounds


def _step(
    counts: Panel,
    members: Panel,
    partition: Partition,
    worth: Panel,
    keep_all: bool,
    log_rates: Array,
) -> _Round:
    k, width = len(log_rates), members.shape[1]
    weights = np.zeros((width, width))
    weights[:k, :k] = log_rates.T
    prior, fixed = np.log(partition.sizes + 1.0), np.zeros(k, bool)
    outputs = [Output(None, np.int32), Output(width, members.dtype), Output(None, np.float32)]
    inputs = [counts, worth, members, partition.labels]
    while True:
        update = partial(_update, weights, prior, fixed)
        (labels, new_members, confidence), (sizes, moved, reached) = engine.sweep(
            "refine", update, inputs, outputs, work_bytes=16 * width
        )
        emptied = (sizes == 0) & (partition.sizes > 0)
        if not (keep_all and emptied.any()):
            return _Round(Partition(labels, sizes), new_members, confidence, moved, reached)
        fixed = fixed | emptied


def _edge_worth(cells: int, total: Any, squares: Any) -> Any:
    """The mean of some entries over their variance: how many edges a unit of weight counts as."""
    typical = np.where(total > 0, squares, 1) / np.where(total > 0, total, 1)
    return 1 / np.maximum(typical - total / cells, 1e-6 * typical)


def _overall_worth(graph: Graph) -> float:
    cells = graph.A.shape[0] * graph.A.shape[1]
    return float(_edge_worth(cells, graph.weights.total, graph.weights.squares))


def _log_rates(blocks: Array, pooled: bool) -> Array:
    """For each cluster, the log of the share of its edges that end in each cluster."""
    if pooled:
        expected, own = np.outer(blocks.sum(1), blocks.sum(1)), np.eye(len(blocks), dtype=bool)
        blocks = np.where(own, blocks, expected * blocks[~own].sum() / expected[~own].sum())
    return np.asarray(np.log(blocks / blocks.sum(axis=1, keepdims=True)))


def _pooling_is_sound(blocks: Array) -> bool:
    """Whether, under one rate, the typical node of nearly every cluster would stay in it."""
    preferred = np.argmax(blocks @ _log_rates(blocks, True).T, axis=1)
    return bool(blocks[preferred != np.arange(len(blocks))].sum() < 0.1 * blocks.sum())


def _one_hot(width: int, dtype: np.dtype[np.floating], labels: Array) -> Array:
    out = engine.pool.empty((len(labels), width), dtype)
    out[...] = 0
    _mark(labels, out)
    return out


def _update(rates: Array, prior: Array, fixed: Array, counts: Array, *blocks: Array) -> Any:
    scores, sizes = engine.pool.empty(counts.shape, counts.dtype), np.zeros(len(prior), np.int64)
    engine.add_product(scores, counts, rates, fresh=True)
    return sizes, *_update_rows(scores, prior, fixed, sizes, *blocks)


@engine.kernel
def _mark(labels: Array, out: Array) -> None:
    for row in range(len(labels)):
        if labels[row] >= 0:
            out[row, labels[row]] = 1


@engine.kernel
def _update_rows(
    scores: Array,
    prior: Array,
    fixed: Array,
    sizes: Array,
    worth: Array,
    members: Array,
    labels: Array,
    new_labels: Array,
    new_members: Array,
    confidence: Array,
) -> tuple[int, int]:
    k, moved, reached = len(prior), 0, 0
    odds = np.empty(k)
    for row in range(len(labels)):
        label, confidence[row] = labels[row], 0
        for cluster in range(members.shape[1]):
            new_members[row, cluster] = members[row, cluster]
        # A node with no labelled neighbour scores 0 everywhere.
        if scores[row, 0] != 0 and not (label >= 0 and fixed[label]):
            best, total = -np.inf, 0.0
            for cluster in range(k):
                odds[cluster] = scores[row, cluster] * worth[row] + prior[cluster]
                best = max(best, odds[cluster])
            for cluster in range(k):
                behind = odds[cluster] - best
                odds[cluster] = 0.0 if behind < -12 else 1.0 if behind == 0 else np.exp(behind)
                total += odds[cluster]
            kept = _DAMPING if label >= 0 else 0.0
            best, scale = 0.0, (1 - kept) / total
            for cluster in range(k):
                share = kept * members[row, cluster] + scale * odds[cluster]
                new_members[row, cluster] = share
                label = cluster if share > best else label
                best = max(best, share)
            confidence[row] = odds[label] / total
            moved += label != labels[row]
            reached += labels[row] < 0
        new_labels[row] = label
        if label >= 0:
            sizes[label] += 1
    return moved, reached


@engine.kernel
def _add_blocks(
    rows: Array, columns: Array, values: Array, row_labels: Array, column_labels: Array, out: Array
) -> None:
    for entry in range(len(rows)):
        source = row_labels[np.uint32(rows[entry])]
        out[source, column_labels[np.uint32(columns[entry])]] += values[entry]

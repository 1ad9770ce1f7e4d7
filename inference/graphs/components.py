"""Connected components, with the edges out of core."""

from itertools import pairwise
from typing import Any

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Block, Entries, Fold, Operator, Output, Panel

from .graph import Graph


def connected_components(A: Any, *, bipartite: bool | None = None) -> Any:
    """The component of each node, named by the position of one of its nodes.

    Direction is ignored, and a stored zero is no edge. For a bipartite graph the result lists the
    rows and then the columns. It takes about four passes (at most ``log2(n) + 1``), twice as many
    if `A` is not symmetric, and 4 bytes a node in the calling process. `bipartite` is as for
    `SpectralClustering`.
    """
    with engine.job("components"):
        return engine.to_array(find_components(Graph(engine.as_operator(A), bipartite))[0])


def largest_component(A: Any, *, bipartite: bool | None = None) -> Operator:
    """The subgraph on the component with the most nodes, under the same ids. Nothing is copied.

    The cost is that of `connected_components`.
    """
    with engine.job("components"):
        graph = Graph(engine.as_operator(A), bipartite)
        components, largest = find_components(graph)
        rows, columns = graph.sides(engine.lazy(lambda block: block == largest, components))
        kept = engine.to_array(rows)
        return graph.A.select(kept, engine.to_array(columns) if graph.bipartite else kept)


@engine.stage("Finding connected components")
def find_components(graph: Graph) -> tuple[Panel, int]:
    """Each node's component, and the largest.

    As in Boruvka's algorithm, a pass finds for each node one neighbour in another component, so
    the number of unfinished components at least halves.
    """
    with engine.job("components") as running:
        running.plan.require_locally(4 * graph.n_nodes, "Finding the components")
        # A root holds its component's size, negated; any other node holds its parent.
        parents = engine.pool.empty((graph.n_nodes,), np.int32)
        parents[:] = -1
        edges = np.append(np.arange(0, len(parents), engine.block_height(16)), len(parents))
        spans = list(pairwise(edges.tolist()))
        while True:
            components = engine.new_array(parents.shape, np.int32, edges)
            for start, stop in spans:
                with components.writing(start, stop) as block:
                    _fill_roots(parents, start, block)
            others = graph.over_edges(_other_components, components, np.maximum)
            if not sum(_join(parents, start, others.read(start, stop)) for start, stop in spans):
                return components, int(np.argmin(parents))


def _other_components(A: Operator, own: Panel, theirs: Panel) -> Panel:
    """For each row, one more than a neighbouring component, or 0 if there is none."""

    def visit(entries: Entries, block: Block) -> None:
        _note_others(*entries, block.sums, block.row_data["own"], block.column_data["theirs"])

    fold = Fold("components", visit, Output(1, np.int32), {"own": own}, {"theirs": theirs})
    return A.fold(fold).panels[0]


@engine.kernel
def _note_others(
    rows: Array, columns: Array, values: Array, found: Array, own: Array, theirs: Array
) -> None:
    for entry in range(len(rows)):
        row, other = np.uint32(rows[entry]), theirs[np.uint32(columns[entry])]
        if other != own[row] and values[entry] != 0:
            found[row, 0] = max(found[row, 0], other + 1)


@engine.kernel
def _root(parents: Array, node: int) -> int:
    while parents[node] >= 0:
        if parents[parents[node]] >= 0:
            parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@engine.kernel
def _fill_roots(parents: Array, start: int, out: Array) -> None:
    for row in range(len(out)):
        out[row] = _root(parents, start + row)


@engine.kernel
def _join(parents: Array, start: int, others: Array) -> int:
    joined = 0
    for row in range(len(others)):
        if others[row, 0]:
            large, small = _root(parents, start + row), _root(parents, others[row, 0] - 1)
            if large != small:
                if parents[large] > parents[small]:
                    large, small = small, large
                parents[large] += parents[small]
                parents[small] = large
                joined += 1
    return joined

"""A matrix seen as a graph: undirected, directed or bipartite."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from streamsvd import engine
from streamsvd.engine import Array, Entries, Fold, InputError, Operator, Panel, Positions, Table


class Weights(NamedTuple):
    """Totals over the stored entries."""

    total: float
    squares: float
    n_negative: int


class Graph:
    """The nodes of a bipartite graph are the rows, then the columns.

    A matrix is bipartite if it was read as such, or its rows and columns differ in their ids. A
    dense rectangle is more often points or edges, so it needs `bipartite` to be stated.
    Construction takes a pass for the degrees, and one for symmetry, unless they are stored.
    """

    def __init__(self, A: Operator, bipartite: bool | None = None) -> None:
        square = A.shape[0] == A.shape[1]
        A.require_entries("A graph")
        if A.traits.dense and not bipartite:
            A = _as_adjacency(A)
        if bipartite is None:
            bipartite = not engine.are_one_set(A.row_labels, A.col_labels)
        elif not (bipartite or square):
            raise InputError(f"A {A.shape[0]} x {A.shape[1]} matrix can only be a bipartite graph.")
        if 0 in A.shape:
            raise InputError("The graph has no nodes.")
        self.A, self.bipartite = A, bipartite
        self.directed = not bipartite and not A.is_symmetric()
        self.n_nodes = sum(A.shape) if bipartite else A.shape[0]
        self.positions = Positions(self.n_nodes)

    @property
    def kind(self) -> str:
        return "bipartite" if self.bipartite else "directed" if self.directed else "undirected"

    @cached_property
    def weights(self) -> Weights:
        """One pass, unless the graph is known to be unweighted."""

        def visit(entries: Entries, _: object) -> Weights:
            values = entries.values.astype(np.float64)
            return Weights(float(values.sum()), float(values @ values), int((values < 0).sum()))

        if self.A.weighted:
            found: Weights = self.A.fold(Fold("weights", visit)).total or Weights(0, 0, 0)
        else:
            found = Weights(count := self.A.nnz, count, 0)
        engine.require_finite(np.array(found))
        return found

    @cached_property
    def degrees(self) -> Panel:
        """The weight at each node, whichever way its edges point."""
        return self.over_edges(lambda A, *_: A.row_sums(), self.positions, np.add)

    @cached_property
    def square_degrees(self) -> Panel:
        """Each node's sum of squared weights."""
        if not self.A.weighted:
            return self.degrees
        return self.over_edges(lambda A, *_: A.row_sums(2), self.positions, np.add)

    def require_edges(self) -> None:
        if self.weights.squares == 0:
            raise InputError("The graph has no edges.")

    def require_no_negatives(self, instead: str) -> None:
        if self.weights.n_negative:
            raise InputError(
                f"Negative values in data: {self.weights.n_negative:,} entries are below zero, and "
                f"a Laplacian needs weights of at least 0. For a signed graph, use {instead}."
            )

    def sides(self, nodes: Panel) -> tuple[Panel, Panel]:
        """A panel over the nodes, as one for the matrix's rows and one for its columns."""
        if not self.bipartite:
            return nodes, nodes
        n_rows = self.A.shape[0]
        return engine.take(nodes, slice(0, n_rows)), engine.take(nodes, slice(n_rows, self.n_nodes))

    def over_edges(
        self,
        product: Callable[[Operator, Panel, Panel], Panel],
        nodes: Panel,
        merge: Callable[[Array, Array], Array],
    ) -> Panel:
        """``product(A, *sides(nodes))`` for edges in both directions, which `merge` combines."""
        rows, columns = self.sides(nodes)
        forward = product(self.A, rows, columns)
        if self.kind == "undirected":
            return forward
        backward = product(self.A.T, columns, rows)
        return (
            engine.stack(forward, backward)
            if self.bipartite
            else engine.lazy(merge, forward, backward)
        )

    def neighbour_sums(self, nodes: Panel) -> Panel:
        return self.over_edges(lambda A, _, X: A.apply(X), nodes, np.add)

    def without_direction(self) -> Operator:
        """``A + A'`` for a directed graph, and otherwise `A`."""
        if not self.directed:
            return self.A
        A = Operator(self.A.source, self.A.row_labels, self.A.row_labels)
        return A + A.T


def require_regularization(value: object) -> None:
    if not (isinstance(value, int | float | np.number) and 0 <= value < np.inf):
        raise InputError(f"regularization must be a number of at least 0, not {value!r}.")


def degree_factors(degrees: Panel, regularization: float, dtype: DTypeLike) -> Panel:
    """The diagonal of ``D^(-1/2)`` in `regularised_laplacian`, with 0 for a node without edges."""
    require_regularization(regularization)
    total, connected = engine.reduce_rows("degrees", lambda d: (d.sum(), (d > 0).sum()), degrees)
    shift = regularization * total / connected

    def inverse_root(block: Array) -> Array:
        return (1 / np.sqrt(np.where(block > 0, block + shift, np.inf))).astype(dtype)

    return engine.map_rows("degrees", inverse_root, degrees)


def regularised_laplacian(
    A: Operator, row_degrees: Panel, column_degrees: Panel, regularization: float, sign: int = 1
) -> Operator:
    """``D^(-1/2) A D^(-1/2)``, where D is degree plus `regularization` times the mean degree."""
    rows = columns = degree_factors(row_degrees, regularization, A.dtype)
    if column_degrees is not row_degrees:
        columns = degree_factors(column_degrees, regularization, A.dtype)
    return A.scale(rows, columns) if sign > 0 else -A.scale(rows, columns)


def two_sided_laplacian(graph: Graph, regularization: float) -> Operator:
    """The regularised Laplacian that keeps direction: out-degrees on the left, in on the right."""
    if graph.directed:
        degrees = graph.A.row_sums(), graph.A.T.row_sums()
    else:
        degrees = graph.sides(graph.degrees)
    return regularised_laplacian(graph.A, *degrees, regularization)


def _as_adjacency(A: Operator) -> Operator:
    """A dense matrix that is square. The names of its columns serve rows that have none."""
    n_rows, n_cols = A.shape
    if n_rows == n_cols:
        unnamed = isinstance(A.row_labels, Positions) and isinstance(A, Table)
        return Operator(A.source, A.col_labels, A.col_labels, A.symmetric) if unnamed else A
    edges = "X.T" if n_rows == 2 < n_cols else "X"
    raise InputError(
        f"A graph needs a square adjacency matrix, and this is a dense {n_rows:,} x {n_cols:,}.\n"
        f"If it is a list of edges, read it with read_edgelist({edges}).\n"
        "If its rows are points, join them in Python with "
        "sklearn.neighbors.kneighbors_graph(X, 10).\n"
        "If each row and each column is a node, pass bipartite=True."
    )

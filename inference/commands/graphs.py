"""The commands ``cluster``, ``embed`` and ``demo``."""

import time
from dataclasses import fields
from typing import Any

import click
import numpy as np

from streamsvd import engine
from streamsvd.cli import common
from streamsvd.cli.reading import reading_options
from streamsvd.datasets import BlockModel
from streamsvd.engine import InputError, Operator, Panel, Scratch, Solver

from ..graphs.clustering import options as choices
from ..graphs.clustering.communities import find_communities
from ..graphs.clustering.drawing import plot_clusters
from ..graphs.clustering.options import ClusteringOptions
from ..graphs.clustering.results import Communities
from ..graphs.clustering.tables import ClusterTables
from ..graphs.components import largest_component
from ..graphs.embedding import positions
from ..graphs.graph import Graph
from .outputs import check_outputs, save_plot

_LISTED = 12
_output = click.option("-o", "--output", metavar="FILE", help="A .csv, .tsv, .parquet or .zarr.")


def _graph_options(command: common.Command) -> common.Command:
    return common.with_options(
        command,
        click.option("--regularization", default=1.0, help="Mean degrees added to each [1]."),
        click.option("--largest-component", "largest", is_flag=True, help="Leave the others out."),
        reading_options,
        common.solving_options,
    )


@click.command()
@common.inputs_argument
@click.option(
    "-k", "n_clusters", type=common.Rank("auto", "elbow"), default="auto", help="Clusters [auto]."
)
@click.option("--resolution", type=float, help="In place of -k: higher gives smaller clusters.")
@_output
@click.option("--column-output", metavar="FILE", help="The same for a bipartite graph's columns.")
@click.option("--details", is_flag=True, help="Add each node's confidence, and the other levels.")
@click.option("--describe", metavar="FILE", help="Write a row for each cluster.")
@click.option("--plot", metavar="PICTURE", help="Draw the graph of the clusters.")
@common.choice_option("--method", choices.METHODS, "adjacency is Algorithm 2 of the thesis.")
@click.option("--dimensions", "n_components", type=click.IntRange(1), help="Eigenvectors [k].")
@common.choice_option("--assign-labels", choices.ASSIGNMENTS)
@common.choice_option("--which", choices.ORDERS, "Eigenvalues.")
@click.option("--max-refinements", type=click.IntRange(0), help="Block-model rounds at most [20].")
@click.option("--tol", type=float, default=1e-3, show_default=True)
@_graph_options
def cluster(
    inputs: tuple[str, ...],
    output: str | None,
    column_output: str | None,
    details: bool,
    describe: str | None,
    plot: str | None,
    seed: int,
    **reading: Any,
) -> None:
    """Find the communities of a graph: edge lists, a Matrix Market file or a store.

    The output has columns id and cluster. Clusters are numbered by descending size, and -1 marks
    a node with no edge.
    """
    names = {field.name for field in fields(ClusteringOptions)} - {"bipartite"}
    given = {name: reading.pop(name) for name in names & set(reading)}
    options = ClusteringOptions(bipartite=reading.get("bipartite"), random_state=seed, **given)
    outputs = [output, column_output]
    check_outputs({}, plot, reading["overwrite"], *inputs)
    with engine.job("cluster") as running:
        A = _open_graph(inputs, [*outputs, describe], **reading)
        first_pass, graph = running.passes, Graph(A, options.bipartite)
        if column_output and not graph.bipartite:
            raise InputError("--column-output is for bipartite graphs, and this is not one.")
        found = find_communities(graph, options)
        tables = ClusterTables.of(graph, found)
        _write(outputs, [tables.nodes(side, details) for side in (0, -1)])
        if describe:
            engine.write_columns(describe, tables.clusters())
        if plot:
            save_plot(plot_clusters(found).figure, plot)
    facts = _describe(graph, found) | {"passes": str(running.passes - first_pass)}
    others = {name: path for name, path in (("described", describe), ("plot", plot)) if path}
    common.say(common.aligned(facts | _written(outputs, graph.bipartite) | others))


@click.command()
@common.inputs_argument
@click.option(
    "-k", "n_components", type=common.Rank("auto", "elbow"), default="2", help="Dimensions [2]."
)
@_output
@click.option("--column-output", metavar="FILE", help="The same for receivers, or columns.")
@common.choice_option("--method", positions.METHODS)
@click.option("--scaled", is_flag=True, help="Multiply by the square roots of the values.")
@click.option("--covariance", is_flag=True, help="Add the columns cov_I_J, for J <= I.")
@common.choice_option("--plugin", positions.PLUGINS)
@click.option("--tol", type=float, default=1e-4, show_default=True)
@_graph_options
def embed(
    inputs: tuple[str, ...],
    output: str | None,
    column_output: str | None,
    covariance: bool,
    plugin: str,
    seed: int,
    **reading: Any,
) -> None:
    """Give each node of a graph a point in k dimensions, and optionally its covariance.

    The output has columns id, x_0, x_1, ... For a directed graph it holds the senders' points.
    """
    names = ("n_components", "method", "scaled", "regularization", "tol", "solver")
    options, outputs = {name: reading.pop(name) for name in names}, [output, column_output]
    if covariance:
        positions.require_ellipses(options["method"], plugin)

    def table(side: int) -> dict[str, Panel]:
        columns = {"id": found.solve.labels[side], "x": found.points(side)}
        if covariance:
            packed = found.covariances(side, plugin)
            columns |= {f"cov_{row}": _triangle_row(packed, row) for row in range(found.solve.k)}
        return columns

    with engine.job("embed") as running:
        A = _open_graph(inputs, outputs, **reading)
        found = positions.embed_graph(A, bipartite=reading.get("bipartite"), rng=seed, **options)
        _write(outputs, [table(side) if outputs[side] else {} for side in (0, -1)])
    facts = {
        "graph": _size(found.graph),
        "values": common.abridged(found.solve.values, _LISTED, ".4g"),
    }
    facts["passes"] = str(running.passes)
    common.say(common.aligned(facts | _written(outputs, found.graph.kind != "undirected")))


@click.command()
@click.option("--nodes", type=click.IntRange(1), default=100_000, show_default=True)
@click.option("--edges", type=click.IntRange(1), help="Lines of text [20 for each node].")
@click.option("-k", "n_clusters", type=click.IntRange(1), default=10, show_default=True)
@_output
@common.solving_options
def demo(
    nodes: int,
    edges: int | None,
    n_clusters: int,
    output: str | None,
    overwrite: bool,
    solver: Solver | None,
    seed: int,
) -> None:
    """Generate an edge list with known communities, then read it and find them."""
    common.check_outputs([output], overwrite, ())
    model = BlockModel(nodes, edges or 20 * nodes, n_clusters, seed=seed)
    with Scratch("demo") as folder:
        common.say(
            f"Writing {model.n_edges:,} edges among {nodes:,} nodes in {n_clusters} communities."
        )
        text = (folder / "edges.txt").url
        model.write(text)
        common.say(f"Running the same as: streamsvd cluster edges.txt -k {n_clusters}\n")
        start = time.perf_counter()
        options = ClusteringOptions(n_clusters, solver=solver, random_state=seed)
        graph = Graph(common.load_input(text))
        found = find_communities(graph, options)
        _write([output], [ClusterTables.of(graph, found).nodes(0)])
        seconds = time.perf_counter() - start
    agreement = f"{_rand_index(graph, found, model):.4f} (adjusted Rand index; 1 is perfect)"
    common.say(
        common.aligned(
            _describe(graph, found) | {"seconds": f"{seconds:.1f}", "agreement": agreement}
        )
    )


def _open_graph(
    inputs: tuple[str, ...],
    outputs: list[str | None],
    overwrite: bool,
    largest: bool,
    **reading: Any,
) -> Operator:
    common.check_outputs(outputs, overwrite, inputs)
    A = common.load_input(inputs, **reading)
    return largest_component(A, bipartite=reading.get("bipartite")) if largest else A


def _write(outputs: list[str | None], tables: list[dict[str, Panel]]) -> None:
    for output, table in zip(outputs, tables, strict=False):
        if output is not None:
            engine.write_columns(output, table)


def _triangle_row(packed: Panel, row: int) -> Panel:
    first = row * (row + 1) // 2
    return engine.take_columns(packed, slice(first, first + row + 1))


def _size(graph: Graph) -> str:
    nodes = " + ".join(f"{size:,}" for size in graph.A.shape[: 1 + graph.bipartite])
    return f"{graph.kind}, {nodes} nodes"


def _describe(graph: Graph, found: Communities) -> dict[str, str]:
    facts = {
        "graph": _size(graph),
        "clusters": f"{len(found.sizes):,}",
        "sizes": common.abridged(found.sizes, _LISTED, ","),
        "unlabelled": f"{found.n_unlabelled:,}",
        "modularity": f"{np.nan if graph.weights.n_negative else found.clusters.modularity:.4f}",
    }
    if found.resolution is not None:
        facts["resolution"] = f"{found.resolution:.3g}"
    if counts := found.level_counts:
        facts["levels"] = "  ".join(f"{name}: {count:,}" for name, count in counts.items())
    return facts


def _written(outputs: list[str | None], two_sides: bool) -> dict[str, str]:
    facts = {"output": outputs[0] or "none: give -o FILE to keep the result"}
    if two_sides or outputs[1]:
        facts["column output"] = outputs[1] or "none: give --column-output FILE for the other side"
    return facts


def _rand_index(graph: Graph, found: Communities, model: BlockModel) -> float:
    """From a table of counts, so that the labels are never in memory together."""
    ids, size, step = graph.A.row_labels, model.n_blocks + 1, 1 << 18
    counts = np.zeros(size * size)
    for start in range(0, ids.shape[0], step):
        rows = start, min(start + step, ids.shape[0])
        cells = model.labels[ids.read(*rows)] * size + found.labels.read(*rows) + 1
        counts += np.bincount(cells, minlength=size * size)
    table = counts.reshape(size, size)
    both, first, second, every = (
        np.sum(part * (part - 1)) for part in (table, table.sum(0), table.sum(1), table.sum())
    )
    chance = first * second / every
    return float((both - chance) / ((first + second) / 2 - chance)) if both < every else 1.0

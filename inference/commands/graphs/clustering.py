"""The commands ``cluster`` and ``demo``."""

from typing import Any

import click
import numpy as np

from streamsvd import engine
from streamsvd.cli import common
from streamsvd.cli.help import explained_command
from streamsvd.cli.outputs import check_outputs, save_plot
from streamsvd.cli.summary import summarise, what_was_read
from streamsvd.datasets import BlockModel
from streamsvd.engine import InputError, Scratch, Solver

from ...graphs.clustering import options as choices
from ...graphs.clustering.communities import find_communities, plan_communities
from ...graphs.clustering.drawing import plot_clusters
from ...graphs.clustering.earlier import read_start
from ...graphs.clustering.options import ClusteringOptions
from ...graphs.clustering.results import Communities
from ...graphs.clustering.tables import ClusterTables
from ...graphs.graph import Graph
from .shared import (
    LISTED,
    graph_options,
    graph_used,
    open_graph,
    other_side,
    output_option,
    take_options,
    write_tables,
)


@explained_command(
    topic="Graphs",
    short_help="Find the communities of a graph.",
    common="--output -k --resolution --plot --directed --bipartite --weight --memory-limit "
    "--overwrite",
    groups={
        "More outputs": "--details --describe --column-output",
        "Method": "--start --largest-component --multilevel --method --regularization "
        "--dimensions --which --assign-labels --max-refinements",
    },
    examples={
        "Let the graph choose the number of communities": "edges.txt -o labels.csv",
        "Find six, and describe and draw them": "edges.txt -k 6 -o six.csv --describe clusters.csv "
        "--plot clusters.png",
        "Group users and films together": "ratings.csv -o users.csv --column-output films.csv "
        "--bipartite --weight rating",
    },
)
@common.inputs_argument
@click.option(
    "-k",
    "n_clusters",
    type=common.Rank("auto", "elbow"),
    default="auto",
    show_default=True,
    help="How many clusters.",
)
@click.option("--resolution", type=float, help="In place of -k: higher gives smaller clusters.")
@click.option("--start", metavar="FILE", help="An earlier output or saved fit, to stay close to.")
@output_option
@click.option("--column-output", metavar="FILE", help="Like -o, for a bipartite graph's targets.")
@click.option(
    "--details", is_flag=True, help="Add each node's confidence, and coarser and finer clusters."
)
@click.option("--describe", metavar="FILE", help="Write a row for each cluster.")
@click.option(
    "--plot", metavar="PICTURE", help="Draw the graph of the clusters: .png, .pdf or .svg."
)
@common.choice_option("--method", choices.METHODS, "adjacency is Algorithm 2 of the thesis.")
@click.option(
    "--dimensions",
    "n_components",
    type=click.IntRange(1),
    help="How many eigenvectors. [default: as -k]",
)
@common.choice_option(
    "--assign-labels", choices.ASSIGNMENTS, "How nodes are grouped by their eigenvectors."
)
@common.choice_option(
    "--which",
    choices.ORDERS,
    "Which eigenvalues. magnitude also finds groups that avoid themselves.",
)
@click.option(
    "--max-refinements",
    type=click.IntRange(0),
    help="The most rounds of block-model refinement. [default: 20]",
)
@click.option(
    "--multilevel/--no-multilevel",
    default=True,
    help="Whether to move nodes between clusters, which takes more memory. [default: yes]",
)
@common.tol_option(1e-3)
@graph_options
def cluster(
    inputs: tuple[str, ...],
    output: str | None,
    start: str | None,
    column_output: str | None,
    details: bool,
    describe: str | None,
    plot: str | None,
    overwrite: bool,
    seed: int,
    **reading: Any,
) -> None:
    """Find the communities of a graph: edge lists, a Matrix Market file or a store.

    The output has columns id and cluster. Clusters are numbered by descending size, or as they
    were in --start, and -1 marks a node with no edge.
    """
    options = take_options(ClusteringOptions, reading, seed)
    outputs = [output, column_output]
    named = {"labels": output, "labels of columns": column_output, "clusters": describe}
    check_outputs(named, plot, overwrite, *inputs, start)

    with engine.job("cluster") as running:
        earlier = None if start is None else read_start(start)
        A, read = open_graph(inputs, **reading)
        graph = Graph(A, options.bipartite)
        if column_output and not graph.bipartite:
            raise InputError("--column-output is for bipartite graphs, and this is not one.")
        stages = engine.require_needs(
            engine.vectors_need(A, 1, path, slice(side, side + 1))
            for side, path in enumerate(outputs)
        )
        common.end_if_dry_run(
            lambda: A.facts() | plan_communities(graph, options, start is not None) | stages
        )
        found = find_communities(graph, options, earlier)
        tables = ClusterTables.of(graph, found)
        write_tables(outputs, [tables.nodes(side, details) for side in (0, -1)])
        if describe:
            engine.write_columns(describe, tables.clusters())
        if plot:
            save_plot(plot_clusters(found).figure, plot)
    facts = _describe(graph, found) | other_side(column_output, graph.bipartite)
    summarise(read | graph_used(graph, read), facts, named | {"plot": plot}, running.passes)


@explained_command(
    topic="First steps",
    short_help="See it work: make up a graph, and find its communities.",
    common="--nodes --edges -k --output --memory-limit --dashboard",
    examples={"Try a small graph, and keep the labels": "--nodes 2000 -k 4 -o found.csv"},
)
@click.option(
    "--nodes", type=click.IntRange(1), default=100_000, show_default=True, help="How many nodes."
)
@click.option("--edges", type=click.IntRange(1), help="How many edges. [default: 20 for each node]")
@click.option(
    "-k",
    "n_clusters",
    type=click.IntRange(1),
    default=10,
    show_default=True,
    help="How many communities.",
)
@output_option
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
    check_outputs({"labels": output}, None, overwrite)
    model = BlockModel(nodes, edges or 20 * nodes, n_clusters, seed=seed)
    with Scratch("demo") as folder:
        common.say(
            f"Writing {model.n_edges:,} edges among {nodes:,} nodes in {n_clusters} communities."
        )
        text = (folder / "edges.txt").url
        model.write(text)
        common.say(f"Running the same as: streamsvd cluster edges.txt -k {n_clusters}\n")
        options = ClusteringOptions(n_clusters, solver=solver, random_state=seed)
        with engine.job("cluster") as running:
            graph = Graph(common.load_input(text))
            found = find_communities(graph, options)
            write_tables([output], [ClusterTables.of(graph, found).nodes(0)])
    agreement = f"{_rand_index(graph, found, model):.4f} (adjusted Rand index; 1 is perfect)"
    facts = _describe(graph, found) | {"agreement": agreement}
    summarise(what_was_read(["edges.txt"], graph.A), facts, {"labels": output}, running.passes)


def _describe(graph: Graph, found: Communities) -> dict[str, str]:
    facts = {
        "clusters": f"{len(found.sizes):,}",
        "sizes": common.abridged(found.sizes, LISTED, ","),
        "unlabelled": f"{found.n_unlabelled:,}",
        "modularity": f"{np.nan if graph.weights.n_negative else found.clusters.modularity:.4f}",
    }
    if found.resolution is not None:
        facts["resolution"] = f"{found.resolution:.3g}"
    if counts := found.level_counts:
        facts["levels"] = "  ".join(f"{name}: {count:,}" for name, count in counts.items())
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

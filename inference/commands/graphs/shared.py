"""What the graph commands share: their options, their input and their tables."""

from dataclasses import fields
from typing import Any, TypeVar

import click

from streamsvd import engine
from streamsvd.cli import common
from streamsvd.cli.reading import reading_options
from streamsvd.cli.summary import what_was_read
from streamsvd.engine import Operator, Panel

from ...graphs.clustering.options import ClusteringOptions
from ...graphs.components import largest_component
from ...graphs.embedding.options import EmbeddingOptions
from ...graphs.graph import Graph

Options = TypeVar("Options", ClusteringOptions, EmbeddingOptions)
#: The sizes or values that fit on a line of a summary.
LISTED = 12
output_option = click.option(
    "-o",
    "--output",
    metavar="FILE",
    help="Write a row for each node: .csv, .tsv, .parquet or .zarr.",
)


def graph_options(command: common.Command) -> common.Command:
    return common.with_options(
        command,
        click.option(
            "--regularization",
            default=1.0,
            show_default=True,
            help="Add this many mean degrees to each degree.",
        ),
        click.option(
            "--largest-component",
            "largest",
            is_flag=True,
            help="Use only the largest connected component.",
        ),
        reading_options,
        common.solving_options,
    )


def take_options(kind: type[Options], given: dict[str, Any], seed: int) -> Options:
    """Take the estimator's options out of `given`. ``bipartite`` stays, as the reader needs it."""
    names = {field.name for field in fields(kind)} & set(given) - {"bipartite"}
    own = {name: given.pop(name) for name in names}
    return kind(bipartite=given.get("bipartite"), random_state=seed, **own)


def open_graph(
    inputs: tuple[str, ...], largest: bool, **reading: Any
) -> tuple[Operator, dict[str, str]]:
    """The graph, and what to say of the input."""
    A = common.load_input(inputs, **reading)
    read, bipartite = what_was_read(inputs, A), reading.get("bipartite")
    return largest_component(A, bipartite=bipartite) if largest else A, read


def write_tables(outputs: list[str | None], tables: list[dict[str, Panel]]) -> None:
    for output, table in zip(outputs, tables, strict=False):
        if output is not None:
            engine.write_columns(output, table)


def graph_used(graph: Graph, read: dict[str, str]) -> dict[str, str]:
    """Its kind and size, unless what was `read` says the same."""
    nodes = " + ".join(f"{size:,}" for size in graph.A.shape[: 1 + graph.bipartite])
    used = f"{graph.kind}, {nodes} nodes"
    return {} if read.get("graph", "").startswith(used) else {"graph used": used}


def other_side(column_output: str | None, two_sides: bool) -> dict[str, str]:
    advice = {"other side": "not kept: give --column-output FILE for it"}
    return advice if two_sides and not column_output else {}

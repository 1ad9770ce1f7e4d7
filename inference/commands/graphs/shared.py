"""What the graph commands share: their options, their input and their tables."""

from typing import Any

import click

from streamsvd import engine
from streamsvd.cli import common
from streamsvd.cli.reading import reading_options
from streamsvd.engine import Operator, Panel

from ...graphs.components import largest_component
from ...graphs.graph import Graph

LISTED = 12
output_option = click.option(
    "-o", "--output", metavar="FILE", help="A .csv, .tsv, .parquet or .zarr."
)


def graph_options(command: common.Command) -> common.Command:
    return common.with_options(
        command,
        click.option("--regularization", default=1.0, help="Mean degrees added to each [1]."),
        click.option("--largest-component", "largest", is_flag=True, help="Leave the others out."),
        reading_options,
        common.solving_options,
    )


def open_graph(
    inputs: tuple[str, ...],
    outputs: list[str | None],
    overwrite: bool,
    largest: bool,
    **reading: Any,
) -> Operator:
    common.check_outputs(outputs, overwrite, inputs)
    A = common.load_input(inputs, **reading)
    return largest_component(A, bipartite=reading.get("bipartite")) if largest else A


def write_tables(outputs: list[str | None], tables: list[dict[str, Panel]]) -> None:
    for output, table in zip(outputs, tables, strict=False):
        if output is not None:
            engine.write_columns(output, table)


def kind_and_size(graph: Graph) -> str:
    nodes = " + ".join(f"{size:,}" for size in graph.A.shape[: 1 + graph.bipartite])
    return f"{graph.kind}, {nodes} nodes"


def written_sides(outputs: list[str | None], two_sides: bool) -> dict[str, str]:
    facts = {"output": outputs[0] or "none: give -o FILE to keep the result"}
    if two_sides or outputs[1]:
        facts["column output"] = outputs[1] or "none: give --column-output FILE for the other side"
    return facts

"""The command ``embed``."""

from typing import Any

import click

from streamsvd import engine
from streamsvd.cli import common
from streamsvd.engine import Panel

from ...graphs.embedding import positions
from .shared import (
    LISTED,
    graph_options,
    kind_and_size,
    open_graph,
    output_option,
    write_tables,
    written_sides,
)


@click.command()
@common.inputs_argument
@click.option(
    "-k", "n_components", type=common.Rank("auto", "elbow"), default="2", help="Dimensions [2]."
)
@output_option
@click.option("--column-output", metavar="FILE", help="The same for receivers, or columns.")
@common.choice_option("--method", positions.METHODS)
@click.option("--scaled", is_flag=True, help="Multiply by the square roots of the values.")
@click.option("--covariance", is_flag=True, help="Add the columns cov_I_J, for J <= I.")
@common.choice_option("--plugin", positions.PLUGINS)
@click.option("--tol", type=float, default=1e-4, show_default=True)
@graph_options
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
        A = open_graph(inputs, outputs, **reading)
        found = positions.embed_graph(A, bipartite=reading.get("bipartite"), rng=seed, **options)
        write_tables(outputs, [table(side) if outputs[side] else {} for side in (0, -1)])
    facts = {
        "graph": kind_and_size(found.graph),
        "values": common.abridged(found.solve.values, LISTED, ".4g"),
    }
    facts["passes"] = str(running.passes)
    common.say(common.aligned(facts | written_sides(outputs, found.graph.kind != "undirected")))


def _triangle_row(packed: Panel, row: int) -> Panel:
    first = row * (row + 1) // 2
    return engine.take_columns(packed, slice(first, first + row + 1))

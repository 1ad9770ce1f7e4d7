"""The command ``embed``."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import click
import numpy as np

from streamsvd import engine
from streamsvd.cli import common
from streamsvd.cli.help import explained_command
from streamsvd.cli.outputs import check_outputs, save_plot
from streamsvd.cli.summary import summarise
from streamsvd.engine import InputError, Location, Need, Operator, Panel

from ...graphs.embedding import covariances, drawing, saving
from ...graphs.embedding import options as choices
from ...graphs.embedding.options import EmbeddingOptions
from ...graphs.embedding.positions import Embedding, Placed, embed_graph
from ...graphs.graph import Graph
from ...lowrank.moments import variances_need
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
    short_help="Give each node of a graph a point, to plot or to learn from.",
    common="--output -k --method --plot --directed --bipartite --weight --memory-limit --overwrite",
    groups={
        "More outputs": "--covariance --column-output --model",
        "Method": "--start --largest-component --scaled --regularization --plugin",
    },
    examples={
        "Make features to classify nodes or predict links": "edges.txt -o features.parquet "
        "--method diffusion",
        "Place nodes in the plane, with their uncertainty": "edges.txt -k 2 -o points.csv "
        "--covariance",
    },
)
@common.inputs_argument
@common.choice_option("--method", choices.METHODS, "diffusion gives features to learn from.")
@click.option(
    "-k",
    "n_components",
    type=common.Rank("auto", "elbow"),
    help="How many dimensions. [default: 2; for diffusion, up to 128 by the graph's size]",
)
@output_option
@click.option("--plot", metavar="PICTURE", help="Draw a sample of the points: .png, .pdf or .svg.")
@click.option("--column-output", metavar="FILE", help="Like -o, for the targets of edges.")
@click.option("--model", metavar="MODEL.zarr", help="Save the fit, for --start or for Python.")
@click.option("--start", metavar="MODEL.zarr", help="An earlier fit, whose orientation to keep.")
@click.option("--scaled", is_flag=True, help="Multiply by the square roots of the values.")
@click.option(
    "--covariance",
    is_flag=True,
    help="Add each point's covariance: cov_I_J is that of x_I and x_J.",
)
@common.choice_option("--plugin", choices.PLUGINS, "How covariances are estimated.")
@common.tol_option(1e-4)
@graph_options
def embed(
    inputs: tuple[str, ...],
    output: str | None,
    plot: str | None,
    column_output: str | None,
    model: str | None,
    start: str | None,
    covariance: bool,
    overwrite: bool,
    seed: int,
    **reading: Any,
) -> None:
    """Give each node of a graph a point in k dimensions.

    To classify nodes, predict links or find similar nodes, use --method diffusion. The default
    method has the thesis's theory, and with --covariance says how well each point is known.

    The output has columns id, x_0, x_1, ... For a directed graph it holds the senders' points.
    """
    options = take_options(EmbeddingOptions, reading, seed)
    if covariance:
        choices.require_ellipses(options.method, options.plugin)
    if plot and options.n_components == 1:
        raise click.UsageError("--plot needs two dimensions or more; raise -k.")
    if model and not model.lower().endswith(".zarr"):
        raise click.UsageError("--model saves the fit, and ends in .zarr.")
    outputs = [output, column_output]
    named = {"points": output, "points of columns": column_output, "fit": model}
    check_outputs(named, plot, overwrite, *inputs, start)
    with engine.job("embed") as running:
        earlier = _read_start(start) if start else None
        A, read = open_graph(inputs, needs=partial(_needs, options, covariance, outputs), **reading)
        options.dimensions(A.shape)  # refuses too many before any pass
        graph = Graph(A, options.bipartite)
        found = embed_graph(graph, options, earlier)
        known: dict[str, Panel] = {}
        table = partial(_table, found, graph, known if covariance else None)
        write_tables(outputs, [table(side) if outputs[side] or model else {} for side in (0, -1)])
        if model:
            parameters = engine.plain_parameters(vars(options))
            record = saving.as_record(found, known, parameters, running.passes)
            saving.FORMAT.write(Location.of(model), record, overwrite)
        if plot:
            save_plot(_figure(found), plot)
    facts = {"dimensions": str(found.solve.k)}
    facts["values"] = common.abridged(found.solve.values, LISTED, ".4g")
    facts |= other_side(column_output, len(found.points) == 2)
    summarise(read | graph_used(graph, read), facts, named | {"plot": plot}, running.passes)


def _needs(
    options: EmbeddingOptions, covariance: bool, outputs: list[str | None], A: Operator
) -> Iterator[Need]:
    numbers = k = options.n_components or options.default_dimensions(A.shape)
    if options.method == "diffusion":  # the basis, and the features that it becomes
        yield Need("diffusion", panels=2 * A.dtype.itemsize * k * max(A.shape))
    else:
        yield engine.solve_need(A, k, options.solver)
    if covariance and isinstance(k, int):
        numbers = k + k * (k + 1) // 2
        yield variances_need(k, k)
    for side, path in enumerate(outputs):
        need = engine.vectors_need(A, numbers, path, slice(side, side + 1))
        yield replace(need, panels=need.written if path else 0)


def _table(
    found: Embedding, graph: Graph, known: dict[str, Panel] | None, side: int
) -> dict[str, Panel]:
    """One side's points. Unless `known` is None it has their covariances, which are kept there."""
    side = side if len(found.points) == 2 else 0
    columns = {"id": found.ids[side], "x": found.points[side]}
    if known is None:
        return columns
    plugin = covariances.chosen_plugin(found, found.options.plugin)
    if (name := covariances.key(plugin, side)) not in known:
        known.update(covariances.covariances(found, graph, plugin, side))
    return columns | {f"cov_{row}": _triangle_row(known[name], row) for row in range(found.solve.k)}


def _figure(found: Embedding) -> Any:
    """The first two dimensions, or a map of diffusion features, which have no leading ones."""
    points = found.points[0]
    if points.shape[1] < 2:
        raise InputError("--plot needs two dimensions, and the graph has one. Pass -k 2.")
    is_mapped = found.options.method == "diffusion" and points.shape[1] > 2
    shown = engine.take_rows(points, drawing.sample(points.shape[0], np.empty(0, int), is_mapped))
    return drawing.plot_points(shown, None if is_mapped else [0, 1]).figure


def _read_start(path: str) -> Placed:
    place = Location.of(path)
    if not engine.is_store(place) or engine.Store(place).kind != saving.FORMAT.kind:
        raise InputError(f"--start takes what an earlier --model saved, and {place} is not that.")
    return saving.from_record(saving.FORMAT.read(place))[0].placed


def _triangle_row(packed: Panel, row: int) -> Panel:
    first = row * (row + 1) // 2
    return engine.take_columns(packed, slice(first, first + row + 1))

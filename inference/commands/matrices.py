"""The command ``complete``."""

from typing import Any

import click

from streamsvd import engine
from streamsvd.cli import common
from streamsvd.cli.reading import reading_options
from streamsvd.engine import (
    Ids,
    InputError,
    Location,
    MemoryArray,
    Solver,
    Store,
)

from .outputs import check_outputs, written


@click.command()
@common.inputs_argument
@click.option("-k", "--rank", type=common.Rank("auto"), default="auto", show_default=True)
@click.option("-o", "--output", metavar="MODEL.zarr", help="Save the model.")
@click.option("--recommendations", metavar="FILE", help="Write every row's best unseen columns.")
@click.option("-n", type=click.IntRange(1), default=10, help="Recommendations for each row [10].")
@click.option("--pairs", metavar="FILE", help="A table that starts with row and column ids.")
@click.option("--predictions", metavar="FILE", help="Write estimates and intervals for --pairs.")
@click.option(
    "--level",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.95,
    help="Of the intervals [0.95].",
)
@common.choice_option(
    "--kind", ["rating", "mean"], "Intervals for a new rating, or for the true entry."
)
@common.choice_option(
    "--method", ["variational", "one-shot"], "one-shot is Algorithm 3 of the thesis."
)
@click.option("--plot", metavar="PICTURE", help="Draw the intervals' calibration.")
@reading_options
@common.solving_options
def complete(
    inputs: tuple[str, ...],
    rank: Any,
    output: str | None,
    recommendations: str | None,
    n: int,
    pairs: str | None,
    predictions: str | None,
    level: float,
    kind: Any,
    method: Any,
    plot: str | None,
    overwrite: bool,
    solver: Solver | None,
    seed: int,
    **reading: Any,
) -> None:
    """Estimate the missing entries of a matrix, such as ratings.

    INPUT is a weighted edge list (rows, columns and values; bipartite unless --undirected or
    --directed is given), a matrix file, or a model that -o saved. FILEs end in .csv, .tsv,
    .parquet or .zarr.
    """
    from ..completion import MatrixCompletion, saving

    if (pairs is None) != (predictions is None):
        raise click.UsageError("--pairs and --predictions go together.")
    if output and not output.lower().endswith(".zarr"):
        raise click.UsageError(
            "-o saves the model, and ends in .zarr. For a table, use --recommendations, or --pairs "
            "with --predictions."
        )
    outputs = {"model": output, "recommendations": recommendations, "predictions": predictions}
    check_outputs(outputs, plot, overwrite, *inputs, *filter(None, [pairs]))
    with engine.job("complete"):
        wanted = _read_pairs(pairs, reading) if pairs else None
        place = Location.of(inputs[0])
        if len(inputs) == 1 and engine.is_store(place) and Store(place).kind == saving.FORMAT.kind:
            common.end_if_dry_run(lambda: {"model": inputs[0], "passes": "none"})
            model = MatrixCompletion.load(inputs[0])
        else:
            A = common.load_input(
                inputs, **({} if "directed" in reading else {"bipartite": True}) | reading
            )
            model = MatrixCompletion(rank, method=method, solver=solver, random_state=seed).fit(A)
        if output:
            model.save(output, overwrite=overwrite)
        if recommendations:
            model.write_recommendations(recommendations, n, overwrite=overwrite)
        if predictions and wanted:
            lower, upper = model.predict_interval(*wanted, level=level, kind=kind)
            columns = {"row": wanted[0], "column": wanted[1], "estimate": model.predict(*wanted)}
            columns |= {"lower": lower, "upper": upper}
            engine.write_columns(
                predictions, {name: MemoryArray(columns[name]) for name in columns}
            )
        if plot:
            model.plot_calibration().figure.savefig(plot)
    shape = "{:,} x {:,}".format(*model.shape_) + ", symmetric" * model.symmetric_
    facts = {"matrix": f"{shape}, {model.n_observed_:,} observed", "rank": model.rank_}
    facts |= {"passes": model.n_passes_, "validation": model.validation_ or "too few entries"}
    common.say(common.aligned(facts | written(outputs | {"plot": plot})))


def _read_pairs(path: str, reading: dict[str, Any]) -> tuple[Any, Any]:
    """The columns that hold the training ids' names, or else the first two."""
    names = engine.read_table(path).columns
    if len(names) < 2:
        raise InputError(f"{path} needs a column of row ids and a column of column ids.")
    given = reading.get("source"), reading.get("target")
    chosen = [str(name) for name in given] if set(given) <= set(names) else list(names[:2])
    frame = engine.read_table(path, columns=chosen, text=chosen).to_frame()
    return Ids.plain(frame[chosen[0]]).array, Ids.plain(frame[chosen[1]]).array

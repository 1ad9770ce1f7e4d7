"""The command ``complete``."""

from functools import partial
from typing import Any, Literal

import click

from streamsvd import engine
from streamsvd.cli import common
from streamsvd.cli.help import explained_command
from streamsvd.cli.outputs import check_outputs, save_plot
from streamsvd.cli.reading import reading_options
from streamsvd.cli.summary import summarise, what_was_read
from streamsvd.engine import Array, InputError, Panel, Solver

from .entries import RATINGS, id_panels, open_entries, read_pairs, refuse_refitting, saved_kind
from .needs import NO_GAPS, Wanted


@explained_command(
    topic="Matrices, tables and ratings",
    short_help="Estimate missing ratings or a table's gaps, with intervals.",
    common="--predictions --pairs --recommendations -n --output --rank --weight --memory-limit "
    "--overwrite",
    groups={
        "Estimates": "--level --kind --by --allow-unseen --plot",
        "Method": "--max-rank --standardize --max-iter --method",
    },
    examples={
        "Fit ratings, and save the model": "ratings.csv -o model.zarr",
        "Estimate some users' ratings of some films with it": "model.zarr --pairs wanted.csv "
        "--predictions estimates.csv",
        "Fill the gaps of a table": "survey.csv --predictions gaps.csv",
    },
)
@common.inputs_argument
@click.option(
    "-k",
    "--rank",
    type=common.Rank("auto"),
    default="auto",
    show_default=True,
    help="How many factors.",
)
@click.option(
    "--max-rank",
    type=common.Rank(),
    default="auto",
    show_default=True,
    help="The most factors for -k auto: 62, or fewer for a huge matrix.",
)
@click.option(
    "--standardize/--no-standardize",
    default=None,
    help="Whether each column has units of its own. [default: detected]",
)
@click.option(
    "--max-iter",
    type=click.IntRange(1),
    default=100,
    show_default=True,
    help="The most rounds of fitting.",
)
@click.option("-o", "--output", metavar="MODEL.zarr", help="Save the model.")
@click.option("--recommendations", metavar="FILE", help="Write every row's best unseen columns.")
@click.option(
    "-n",
    type=click.IntRange(1),
    default=10,
    show_default=True,
    help="How many recommendations for each row.",
)
@common.choice_option("--by", ["interest", "rating"], "The order of the recommendations.")
@click.option(
    "--pairs",
    metavar="FILE",
    help="A table of the row and column ids to estimate. [default: a table's gaps]",
)
@click.option("--allow-unseen", is_flag=True, help="Accept --pairs that are mostly of new ids.")
@click.option("--predictions", metavar="FILE", help="Write estimates and intervals for --pairs.")
@click.option(
    "--level",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.95,
    show_default=True,
    help="The intervals' coverage.",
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
    max_rank: int | Literal["auto"],
    standardize: bool | None,
    max_iter: int,
    output: str | None,
    recommendations: str | None,
    n: int,
    by: Any,
    pairs: str | None,
    allow_unseen: bool,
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
    --directed is given), a table with gaps, a matrix file, or a model that -o saved. FILEs end in
    .csv, .tsv, .parquet or .zarr.
    """
    from ..completion import MatrixCompletion, saving
    from ..completion.predictions import find_gaps
    from ..lowrank.questions import require_known

    if pairs and not predictions:
        raise click.UsageError("--pairs needs --predictions.")
    if output and not output.lower().endswith(".zarr"):
        raise click.UsageError(
            "-o saves the model, and ends in .zarr. For a table, use --recommendations, or --pairs "
            "with --predictions."
        )
    outputs = {"model": output, "recommendations": recommendations, "predictions": predictions}
    check_outputs(outputs, plot, overwrite, *inputs, *filter(None, [pairs]))
    wanted = Wanted(output, recommendations, n, predictions=predictions, pairs=pairs)
    with engine.job("complete") as running:
        if saved_kind(inputs) == saving.FORMAT.kind:
            refuse_refitting("rank", "max_rank", "standardize", "max_iter", "method", "solver")
            if predictions and not pairs:
                raise InputError(NO_GAPS)
            model, A = MatrixCompletion.load(inputs[0]), None
            common.require_plan({"model": inputs[0]}, wanted.of_answers(model.shape_))
            names, read = model.id_columns_, what_was_read(inputs)
        else:
            model = MatrixCompletion(
                rank,
                method=method,
                standardize="auto" if standardize is None else standardize,
                max_rank=max_rank,
                max_iter=max_iter,
                solver=solver,
                random_state=seed,
            )
            settings = model._settings()
            needs = partial(wanted.of_completion, settings=settings, by_interest=by == "interest")
            A, read = open_entries(inputs, reading, needs, RATINGS, has_gaps=True)
            names = A.report.get("id_columns", ())
        if "source" in reading and not names:
            names = str(reading["source"]), str(reading.get("target"))
        asked: Panel | tuple[Array, Array] | None = None
        if pairs:
            known = id_panels(model if A is None else A)
            asked = read_pairs(pairs, names, known)
            if not allow_unseen:
                require_known(known[0], asked[0], "row")
                require_known(known[1], asked[1], "column")
        elif predictions and A is not None:
            asked = find_gaps(A)
        if A is not None:
            model.fit(A)
        if recommendations:
            model.write_recommendations(recommendations, n, by=by, overwrite=overwrite)
        if output:  # after the lists, so that it keeps the ranking that they needed
            model.save(output, overwrite=overwrite)
        if predictions and asked is not None:
            model._write_predictions(predictions, asked, level, kind, allow_unseen)
        if plot:
            save_plot(model.plot_calibration().figure, plot)
    ways = "--predictions, --recommendations or -o"
    summarise(read, model._summary(), outputs | {"plot": plot}, running.passes, ways)

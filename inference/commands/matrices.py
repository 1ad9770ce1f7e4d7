"""The command ``complete``."""

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from streamsvd import engine
from streamsvd.cli import common
from streamsvd.cli.help import explained_command
from streamsvd.cli.outputs import check_outputs, save_plot
from streamsvd.cli.reading import reading_options
from streamsvd.cli.summary import summarise, what_was_read
from streamsvd.engine import Array, InputError, Operator, Panel

from .entries import (
    RATINGS,
    id_panels,
    length_option,
    open_entries,
    rank_options,
    read_pairs,
    refuse_refitting,
    saved_kind,
)
from .needs import NO_GAPS, Wanted

if TYPE_CHECKING:
    from ..completion import MatrixCompletion

_OF_THE_FIT = ("rank", "max_rank", "standardize", "max_iter", "method", "solver")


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
@rank_options(62)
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
@length_option("How many recommendations for each row.")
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
    output: str | None,
    recommendations: str | None,
    n: int,
    by: Any,
    pairs: str | None,
    allow_unseen: bool,
    predictions: str | None,
    level: float,
    kind: Any,
    plot: str | None,
    overwrite: bool,
    seed: int,
    **reading: Any,
) -> None:
    """Estimate the missing entries of a matrix, such as ratings.

    INPUT is a weighted edge list (rows, columns and values; bipartite unless --undirected or
    --directed is given), a table with gaps, a matrix file, or a model that -o saved. FILEs end in
    .csv, .tsv, .parquet or .zarr.
    """
    if pairs and not predictions:
        raise click.UsageError("--pairs needs --predictions.")
    if output and not output.lower().endswith(".zarr"):
        raise click.UsageError(
            "-o saves the model, and ends in .zarr. For a table, use --recommendations, or --pairs "
            "with --predictions."
        )
    outputs = {"model": output, "recommendations": recommendations, "predictions": predictions}
    check_outputs(outputs, plot, overwrite, *inputs, pairs)
    wanted = Wanted(output, recommendations, n, predictions=predictions, pairs=pairs)
    with engine.job("complete") as running:
        model, A, read = _open(inputs, reading, wanted, by == "interest", seed)
        asked = _asked(model if A is None else A, reading, wanted, allow_unseen)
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


def _open(
    inputs: tuple[str, ...], reading: dict[str, Any], wanted: Wanted, by_interest: bool, seed: int
) -> tuple["MatrixCompletion", Operator | None, dict[str, str]]:
    """The model, the matrix to fit unless the model was saved, and what to say was read."""
    from ..completion import MatrixCompletion, saving

    options = {name: reading.pop(name) for name in _OF_THE_FIT}
    if saved_kind(inputs) == saving.FORMAT.kind:
        refuse_refitting(*options)
        if wanted.predictions and not wanted.pairs:
            raise InputError(NO_GAPS)
        model = MatrixCompletion.load(inputs[0])
        common.require_plan({"model": inputs[0]}, wanted.of_answers(model.shape_))
        return model, None, what_was_read(inputs)
    if options["standardize"] is None:
        options["standardize"] = "auto"
    model = MatrixCompletion(random_state=seed, **options)
    needs = partial(wanted.of_completion, settings=model._settings(), by_interest=by_interest)
    return model, *open_entries(inputs, reading, needs, RATINGS, has_gaps=True)


def _asked(
    about: "Operator | MatrixCompletion",
    reading: dict[str, Any],
    wanted: Wanted,
    allow_unseen: bool,
) -> Panel | tuple[Array, Array] | None:
    """What to predict: pairs of ids, or the marks of a table's gaps."""
    from ..completion.predictions import find_gaps
    from ..lowrank.questions import require_known

    if not wanted.pairs:
        return find_gaps(about) if wanted.predictions and isinstance(about, Operator) else None
    names = about.report.get("id_columns", ()) if isinstance(about, Operator) else about.id_columns_
    if "source" in reading and not names:
        names = str(reading["source"]), str(reading.get("target"))
    known = id_panels(about)
    rows, columns = read_pairs(wanted.pairs, names, known)
    if not allow_unseen:
        require_known(known[0], rows, "row")
        require_known(known[1], columns, "column")
    return rows, columns

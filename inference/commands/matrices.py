"""The command ``complete``."""

from typing import Any

import click
import numpy as np

from streamsvd import engine
from streamsvd.cli import common
from streamsvd.cli.reading import reading_options
from streamsvd.engine import Array, InputError, MemoryArray, Operator, Solver

from .entries import RATINGS, id_panels, open_entries, read_pairs, saved_kind
from .outputs import check_outputs, save_plot, written


@click.command()
@common.inputs_argument
@click.option("-k", "--rank", type=common.Rank("auto"), default="auto", show_default=True)
@click.option("-o", "--output", metavar="MODEL.zarr", help="Save the model.")
@click.option("--recommendations", metavar="FILE", help="Write every row's best unseen columns.")
@click.option("-n", type=click.IntRange(1), default=10, help="Recommendations for each row [10].")
@common.choice_option("--by", ["interest", "rating"], "The order of the recommendations.")
@click.option("--pairs", metavar="FILE", help="A table of row and column ids [a table's gaps].")
@click.option("--allow-unseen", is_flag=True, help="--pairs may be mostly of new ids.")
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

    if pairs and not predictions:
        raise click.UsageError("--pairs needs --predictions.")
    if output and not output.lower().endswith(".zarr"):
        raise click.UsageError(
            "-o saves the model, and ends in .zarr. For a table, use --recommendations, or --pairs "
            "with --predictions."
        )
    outputs = {"model": output, "recommendations": recommendations, "predictions": predictions}
    check_outputs(outputs, plot, overwrite, *inputs, *filter(None, [pairs]))
    with engine.job("complete"):
        if saved_kind(inputs) == saving.FORMAT.kind:
            common.end_if_dry_run(lambda: {"model": inputs[0], "passes": "none"})
            model, A = MatrixCompletion.load(inputs[0]), None
            names = model.id_columns_
        else:
            A = open_entries(inputs, reading, RATINGS, has_gaps=True)
            names = A.report.get("id_columns", ())
        if "source" in reading and not names:
            names = str(reading["source"]), str(reading.get("target"))
        wanted = _gaps(A) if predictions and not pairs else None
        if pairs:
            wanted = read_pairs(pairs, names, id_panels(model if A is None else A))
        if A is not None:
            model = MatrixCompletion(rank, method=method, solver=solver, random_state=seed).fit(A)
        if recommendations:
            model.write_recommendations(recommendations, n, by=by, overwrite=overwrite)
        if output:  # after the lists, so that it keeps the ranking that they needed
            model.save(output, overwrite=overwrite)
        if predictions and wanted:
            estimates = model.predict(*wanted, allow_unseen=allow_unseen)
            lower, upper = model.predict_interval(*wanted, level, kind, allow_unseen=True)
            columns = {"row": wanted[0], "column": wanted[1], "estimate": estimates}
            columns |= {"lower": lower, "upper": upper}
            engine.write_columns(
                predictions, {name: MemoryArray(columns[name]) for name in columns}
            )
        if plot:
            save_plot(model.plot_calibration().figure, plot)
    shape = "{:,} x {:,}".format(*model.shape_) + ", symmetric" * model.symmetric_
    shape += ", each column in its own units" * model.standardized_
    facts = {"matrix": f"{shape}, {model.n_observed_:,} observed", "rank": model.rank_}
    facts |= {"passes": model.n_passes_, "validation": model.validation_ or "too few entries"}
    common.say(common.aligned(facts | written(outputs | {"plot": plot})))


def _gaps(A: Operator | None) -> tuple[Array, Array]:
    """The ids of a dense matrix's missing cells."""
    if A is None or not A.traits.dense:
        raise InputError("--predictions needs --pairs, unless INPUT is a table with gaps.")
    rows, columns = np.nonzero(np.isnan(A.to_numpy()))
    return engine.take_rows(A.row_labels, rows), engine.take_rows(A.col_labels, columns)
